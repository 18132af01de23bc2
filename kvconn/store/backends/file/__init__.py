"""The `file://` backend: a folder with one file for each entry, shared by a host's processes.

The folder `kvconn-store` holds these files. Engines of other releases use them at the same time,
so their names and meanings never change.

    NAME                an entry, whose modification time is its access time
    NAME.part-RANDOM    a temporary file, which is renamed to NAME once it is whole
    tally               the usage counter; see eviction.py
    expiry              it shows that entries may expire; see expiry.py
    pool-SIZE/          files that a GPU keeps pinned; see pinned.py
"""

import ctypes
import errno
import fcntl
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from kvconn.errors import Cause, Failure, StoreError, cause_of
from kvconn.store.backends.base import DirectAccess, name_of
from kvconn.store.backends.file import files
from kvconn.store.backends.file.eviction import LruQuota, NewEntry
from kvconn.store.backends.file.expiry import FolderExpiry
from kvconn.store.backends.file.pinned import Pin, PinnedFiles, erase_expired_files, free_pools
from kvconn.store.backends.file.scan import TEMP_INFIX, list_entries, remove_abandoned_files
from kvconn.store.backends.file.system_calls import SystemCalls
from kvconn.store.backends.progress import note_progress
from kvconn.store.header import NEVER, expiry_of

FOLDER = "kvconn-store"
MAX_DEFAULT_TMPFS_BYTES = 16 << 30
TMPFS_MAGIC = 0x01021994

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
UNREADABLE_FILE = (errno.EIO, errno.EISDIR, errno.ELOOP)  # One entry is bad, not the whole store.

NOT_PERMITTED = (
    "this user may not use its files; to share it, give its folder kvconn-store a common group and "
    "the mode 2770"
)


class FileStore:
    """A folder and its size limit. Any thread may use it, and no file stays open between calls."""

    batched = False

    def __init__(self, root: str, limit: int | None, timeout: float) -> None:
        self._folder = os.path.join(root, FOLDER, "")
        self._sharing: files.Sharing | None = None
        disk_bytes = self._prepare_folder(root)
        on_tmpfs = _is_tmpfs(root)
        self.direct: DirectAccess | None = self if on_tmpfs else None
        limit = limit or _default_limit(disk_bytes, on_tmpfs)
        self._system = SystemCalls(keep_gil=on_tmpfs)
        self._quota = LruQuota(self._folder, limit, timeout, self._sharing, self._system)
        self._expiry = FolderExpiry(
            self._folder,
            self._sharing,
            self._system,
            remove=self._quota.remove_if_expired,
            after_sweep=partial(erase_expired_files, self._folder, self._system),
        )
        # Memory is never slow, so there is no progress to show.
        self._read_file = _read_from_memory if on_tmpfs else files.read_from_disk
        self._write_file = files.write_all if on_tmpfs else files.write_to_disk

    def find(self, keys: Sequence[bytes], access_times: Sequence[int]) -> list[bool]:
        with as_store_errors():
            touch = self._touch_unless_expired if self._expiry.is_in_use() else self._touch
            wanted = zip(keys, access_times, strict=True)
            return [touch(self._path(key), access_time) for key, access_time in wanted]

    def get(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[int | None]:
        with as_store_errors():
            wanted = zip(keys, buffers, strict=True)
            return [_read(self._path(key), self._read_file, buffer) for key, buffer in wanted]

    def get_split(self, key: bytes, head: memoryview, rest: memoryview) -> int | None:
        with as_store_errors():
            return _read(self._path(key), _read_from_memory, head, rest)

    def put(
        self, keys: Sequence[bytes], values: Sequence[memoryview], access_times: Sequence[int]
    ) -> None:
        for key, value, access_time in zip(keys, values, access_times, strict=True):
            fill = partial(self._write_file, value)
            self.put_with(key, fill, len(value), access_time, expiry_of(value))

    def put_with(
        self, key: bytes, fill: Callable[[int], None], size: int, access_time: int, expires_at: int
    ) -> None:
        with as_store_errors():
            note_progress()
            try:
                self._write(key, fill, size, access_time)
            except FileNotFoundError:  # Someone has removed the folder.
                self._make_folder()
                self._write(key, fill, size, access_time)
            except OSError as error:
                if error.errno not in DISK_FULL:
                    raise
                remove_abandoned_files(self._folder)
                self._quota.evict_for_full_disk(size, access_time)
                self._write(key, fill, size, access_time)
            if expires_at != NEVER:
                self._expiry.announce()

    def delete(self, keys: Sequence[bytes]) -> None:
        with as_store_errors():
            self._quota.remove([name_of(key) for key in keys])

    def entries(self) -> Iterator[tuple[bytes, int]]:
        with as_store_errors():
            yield from list_entries(self._folder)

    def pin_files(self, size: int, pin: Pin) -> PinnedFiles:
        return PinnedFiles(self._folder, self._quota, self._expiry, size, pin)

    def release_storage(self) -> None:
        with as_store_errors():
            remove_abandoned_files(self._folder)
            # A pool that is still in use may hold KV that a later sweep has to erase.
            if free_pools(self._folder):
                self._expiry.forget()

    def pin(self, memory: memoryview) -> None:
        """Do nothing, because a file can be read into any memory."""

    def close(self) -> None:
        self._expiry.close()

    def _path(self, key: bytes) -> str:
        return self._folder + name_of(key)

    def _touch(self, path: str, access_time: int) -> bool:
        """Move an entry's access time forward, and return whether the entry exists."""
        note_progress()
        status = self._system.status(path)
        if status is None:
            return False
        if status.modified_ns >= access_time:
            return True
        try:
            self._set_access_time(path, access_time)
        except FileNotFoundError:
            return False
        except OSError:
            pass  # A file that cannot be changed is still a hit.
        return True

    def _touch_unless_expired(self, path: str, access_time: int) -> bool:
        return self._touch(path, access_time) and not files.file_has_expired(path, self._system)

    def _set_access_time(self, path: str, access_time: int) -> None:
        try:
            self._system.set_time(path, access_time)
        except PermissionError:
            # Only a file's owner may choose the time. Other writers get the present.
            self._system.set_time(path, None)

    def _prepare_folder(self, root: str) -> int:
        """Make the folder if there is room for it, and return the size of its file system."""
        try:
            self._make_folder()
            disk = os.statvfs(self._folder)
            self._sharing = files.sharing_of(self._folder)
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise ValueError(
                    f"cannot keep a store in {root!r}: {error.strerror}. Choose another folder."
                ) from None
            # A full disk must not stop the engine. A later write makes the folder.
            disk = os.statvfs(os.path.dirname(error.filename))
        return disk.f_blocks * disk.f_frsize

    def _make_folder(self) -> None:
        # The folder is private, because prompts can be recovered from their KV.
        os.makedirs(self._folder, mode=0o700, exist_ok=True)

    def _write(self, key: bytes, fill: Callable[[int], None], size: int, access_time: int) -> None:
        """Write a temporary file, and give it the entry's name once it is whole."""
        name = name_of(key)
        temp_path = self._folder + name + TEMP_INFIX + os.urandom(8).hex()
        with files.opened(temp_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX)  # This shows other processes that its writer lives.
                files.share(fd, self._sharing)
                fill(fd)
                os.utime(fd, ns=(access_time, access_time))
                self._quota.admit([NewEntry(temp_path, name, size, access_time)], os.rename)
            finally:
                with suppress(OSError):
                    os.unlink(temp_path)


@contextmanager
def as_store_errors() -> Iterator[None]:
    """Turn an error of the file system into a StoreError."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL:
            raise StoreError("its disk is full", cause=Cause.NO_ROOM) from None
        if isinstance(error, PermissionError):
            raise StoreError(NOT_PERMITTED) from None
        cause = cause_of(error)
        if cause == Cause.LOCAL_LIMIT:
            raise StoreError(Failure.of(error).message, cause=cause) from None
        raise StoreError(error.strerror or str(error), cause=cause) from None


def _default_limit(disk_bytes: int, on_tmpfs: bool) -> int:
    quarter = disk_bytes // 4
    if not quarter:  # A tmpfs without a size limit reports a size of zero.
        return MAX_DEFAULT_TMPFS_BYTES
    return min(quarter, MAX_DEFAULT_TMPFS_BYTES) if on_tmpfs else quarter


def _is_tmpfs(path: str) -> bool:
    status = (ctypes.c_long * 32)()  # Room for a struct statfs, whose first field is the type.
    failed = ctypes.CDLL(None).statfs(os.fsencode(path), status)
    return not failed and status[0] == TMPFS_MAGIC


def _read(path: str, read_file: Callable[..., int], *buffers: memoryview) -> int | None:
    """Read a file into `buffers`, and return the number of bytes, or None if it is absent."""
    note_progress()
    try:
        with files.opened(path, os.O_RDONLY) as fd:
            return read_file(fd, *buffers)
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno not in UNREADABLE_FILE:
            raise
        return 0  # The caller treats an empty entry as damaged.


def _read_from_memory(fd: int, *buffers: memoryview) -> int:
    overflow = bytearray(1)  # A file that does not fit thus reports more than the buffers hold.
    return os.preadv(fd, [*buffers, overflow], 0)
