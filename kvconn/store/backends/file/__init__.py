"""A folder with a file for each entry, shared by the processes of a host."""

import ctypes
import errno
import fcntl
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from kvconn.errors import StoreError
from kvconn.store.backends.base import DirectAccess, key_of, name_of
from kvconn.store.backends.file.eviction import Draft, Space, listing
from kvconn.store.backends.file.pinned import Pin, PinnedFiles, release

FOLDER = "kvconn-store"
DRAFT = ".part-"
UNLOCKED_DRAFT_SECONDS = 60
IN_MEMORY_BYTES = 16 << 30
TMPFS_MAGIC = 0x01021994
FULL = errno.ENOSPC, errno.EDQUOT
UNREADABLE = errno.EIO, errno.EISDIR, errno.ELOOP  # damage to one entry, not an outage


class FileStore:
    """A file's modification time is its stamp."""

    batched = False

    def __init__(self, root: str, limit: int | None, timeout: float) -> None:
        self._folder = os.path.join(root, FOLDER, "")
        try:
            self._make_folder()
            system = os.statvfs(self._folder)
        except OSError as error:
            if error.errno not in FULL:
                raise ValueError(
                    f"cannot keep a store in {root!r}: {error.strerror}. Choose another folder."
                ) from None
            system = os.statvfs(os.path.dirname(error.filename))
        self.in_memory = _is_tmpfs(root)
        self.direct: DirectAccess | None = self if self.in_memory else None
        quarter = system.f_blocks * system.f_frsize // 4 or IN_MEMORY_BYTES
        limit = limit or (min(quarter, IN_MEMORY_BYTES) if self.in_memory else quarter)
        self._space = Space(self._folder, limit, timeout)
        self._swept = False

    def find(self, keys: Sequence[bytes], stamps: Sequence[int]) -> list[bool]:
        with reported():
            return [
                self._touch(self._path(k), stamp) for k, stamp in zip(keys, stamps, strict=True)
            ]

    def get(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[int | None]:
        with reported():
            return [_read(self._path(k), buffer) for k, buffer in zip(keys, buffers, strict=True)]

    def get_split(self, key: bytes, head: memoryview, rest: memoryview) -> int | None:
        """As `get`, for an entry whose beginning belongs elsewhere."""
        with reported():
            return _read(self._path(key), head, rest)

    def put(
        self, keys: Sequence[bytes], values: Sequence[memoryview], stamps: Sequence[int]
    ) -> None:
        for key, value, stamp in zip(keys, values, stamps, strict=True):
            self.put_with(key, partial(write_all, value), len(value), stamp)

    def put_with(self, key: bytes, fill: Callable[[int], None], size: int, stamp: int) -> None:
        """As `put`, for an entry that `fill` writes to a descriptor. It may be called twice."""
        with reported():
            if not self._swept:
                self._swept = True
                self.sweep()
            try:
                self._write(key, fill, size, stamp)
            except FileNotFoundError:  # someone has removed the folder
                self._make_folder()
                self._write(key, fill, size, stamp)
            except OSError as error:
                if error.errno not in FULL:
                    raise
                self.sweep()
                self._space.shrink(size, stamp)
                self._write(key, fill, size, stamp)

    def delete(self, keys: Sequence[bytes]) -> None:
        with reported():
            self._space.remove([name_of(key) for key in keys])

    def entries(self) -> Iterator[tuple[bytes, int]]:
        with reported():
            for key, status in listing(self._folder):
                yield key, status.st_size

    def sweep(self) -> None:
        """Remove the drafts of writers that were killed. A live one holds a lock on its own."""
        with suppress(FileNotFoundError):
            for name in os.listdir(self._folder):
                entry, mark, _ = name.partition(DRAFT)
                if mark and key_of(entry):
                    with suppress(OSError), _opened(self._folder + name, os.O_RDONLY) as fd:
                        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                        status = os.fstat(fd)
                        if status.st_size or time.time() - status.st_ctime > UNLOCKED_DRAFT_SECONDS:
                            os.unlink(self._folder + name)

    def pin_files(self, size: int, pin: Pin) -> PinnedFiles:
        return PinnedFiles(self._folder, self._space, size, pin)

    def release_storage(self) -> None:
        self.sweep()
        with reported():
            release(self._folder)

    def pin(self, memory: memoryview) -> None:
        """Any memory will do."""

    def close(self) -> None:
        """No file stays open between calls."""

    def _path(self, key: bytes) -> str:
        return self._folder + name_of(key)

    def _make_folder(self) -> None:
        os.makedirs(self._folder, mode=0o700, exist_ok=True)  # prompts can be recovered from KV

    def _touch(self, path: str, stamp: int) -> bool:
        try:
            if os.stat(path).st_mtime_ns < stamp:
                os.utime(path, ns=(stamp, stamp))
        except FileNotFoundError:
            return False
        except OSError:  # another user's file, or a read-only store
            os.stat(path)
        return True

    def _write(self, key: bytes, fill: Callable[[int], None], size: int, stamp: int) -> None:
        draft = self._path(key) + DRAFT + os.urandom(8).hex()
        with _opened(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX)
                fill(fd)
                os.utime(fd, ns=(stamp, stamp))
                self._space.admit(deque([Draft(draft, name_of(key), size, stamp)]), os.rename)
            finally:
                with suppress(OSError):
                    os.unlink(draft)


def write_all(data: memoryview, fd: int) -> None:
    while data:
        data = data[os.write(fd, data) :]


def _is_tmpfs(path: str) -> bool:
    status = (ctypes.c_long * 32)()  # a struct statfs, which begins with the type
    return not ctypes.CDLL(None).statfs(os.fsencode(path), status) and status[0] == TMPFS_MAGIC


def _read(path: str, *buffers: memoryview) -> int | None:
    try:
        with _opened(path, os.O_RDONLY) as fd:
            return os.preadv(fd, [*buffers, bytearray(1)], 0)
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno not in UNREADABLE:
            raise
        return 0


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in FULL
        raise StoreError("its disk is full" if full else error.strerror or str(error)) from None
