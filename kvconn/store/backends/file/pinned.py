"""A folder's memory as files that are never freed, so that a GPU can keep them pinned.

Copying an entry through the CPU takes a dozen cores to reach half of PCIe, and pinning a file
takes longer still. So on tmpfs the size limit is set aside at start-up as blank files, and an entry
is a second link to one of them. Evicting it is the usual unlink, a file with one link is free, and
a lock on it claims it. To everyone else an entry is a file like any other.
"""

import ctypes
import fcntl
import hashlib
import mmap
import os
import random
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from kvconn.store.backends.base import key_of, name_of
from kvconn.store.backends.file.eviction import Draft, Space

SURVEY_SECONDS = 1
THREADS = 8

Pin = Callable[[int, int], AbstractContextManager[object]]

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_long  # Python's own mmap would keep a descriptor for each file
_libc.mmap.argtypes = ctypes.c_long, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_long, ctypes.c_size_t


class Berth(NamedTuple):
    path: str
    address: int


class Claim(NamedTuple):
    berth: Berth
    inode: int
    fd: int


class PinnedFiles:
    """Raises OSError or ValueError if there can be none. One thread claims, and any may locate.

    Headers go through descriptors, so that the CPU never meets SIGBUS in a file that was cut.
    """

    def __init__(self, folder: str, space: Space, size: int, pin: Pin) -> None:
        self._folder, self._space, self._size = folder, space, size
        count = space.limit // size
        if not count:
            raise ValueError(f"store_size is less than one entry, of {size:,} bytes")
        if 2 * count > int(Path("/proc/sys/vm/max_map_count").read_text()):
            raise ValueError(f"lower store_size, or raise vm.max_map_count to {2 * count}")
        home = self._home = f"{folder}pool-{size}/"
        paths = [home + name_of(hashlib.sha256(b"%d" % i).digest()) for i in range(count)]
        with ExitStack() as stack:
            failure = stack.enter_context(ExitStack())
            failure.callback(release, folder)
            os.makedirs(home, exist_ok=True)
            stack.callback(os.close, fd := os.open(home, os.O_DIRECTORY))
            fcntl.flock(fd, fcntl.LOCK_SH)
            if release(folder, keep=paths):
                raise ValueError("another model has pinned this folder; give each its own")
            system = os.statvfs(home)
            needed = size * (count - len(os.listdir(home)))
            if needed > (free := system.f_bavail * system.f_frsize):
                raise ValueError(f"store_size needs {needed:,} more bytes, and {free:,} are free")
            self._device, self._berths = os.fstat(fd).st_dev, self._map(paths, pin, stack)
            failure.pop_all()
            self._stack = stack.pop_all()
        self._survey()

    def locate(self, key: bytes, header_bytes: int) -> tuple[int, memoryview, int] | None:
        """The address, header and size of an entry, if it lies in the pool."""
        try:
            fd = os.open(self._folder + name_of(key), os.O_NONBLOCK)
        except OSError:
            return None
        try:
            status = os.fstat(fd)
            berth = self._berths.get(status.st_ino)
            if berth and (status.st_dev, status.st_size) == (self._device, self._size):
                return berth.address, memoryview(os.pread(fd, header_bytes, 0)), status.st_size
            return None
        finally:
            os.close(fd)

    @contextmanager
    def claim(self, stamps: Sequence[int]) -> Iterator[list[Claim]]:
        """A free file for each stamp, or none."""
        claims: list[Claim] = []
        free = self._space.freed
        try:
            while len(claims) < len(stamps) and (free or self._refill(stamps[len(claims) :])):
                if claim := self._try(free.popleft()):
                    claims.append(claim)
            if len(claims) < len(stamps):
                free.extend(claim.inode for claim in claims)
            yield claims if len(claims) == len(stamps) else []
        finally:
            for claim in claims:
                os.close(claim.fd)

    def commit(
        self,
        claims: Sequence[Claim],
        keys: Sequence[bytes],
        headers: Sequence[bytes],
        stamps: Sequence[int],
    ) -> None:
        drafts: deque[Draft] = deque()
        for claim, key, header, stamp in zip(claims, keys, headers, stamps, strict=True):
            os.pwrite(claim.fd, header, 0)
            os.utime(claim.fd, ns=(stamp, stamp))
            drafts.append(Draft(claim.berth.path, name_of(key), self._size, stamp))
        try:
            self._space.admit(drafts, os.link)
        finally:  # a key may have been taken meanwhile
            self._space.freed.extend(c.inode for c in claims if os.fstat(c.fd).st_nlink == 1)

    def close(self) -> None:
        self._stack.close()

    def _map(self, paths: Sequence[str], pin: Pin, stack: ExitStack) -> dict[int, Berth]:
        berths: dict[int, Berth] = {}
        stack.callback(lambda: [_libc.munmap(b.address, self._size) for b in berths.values()])

        def add(path: str) -> None:
            with ExitStack() as opened:
                fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
                opened.callback(os.close, fd)
                if os.fstat(fd).st_size < self._size:
                    os.posix_fallocate(fd, 0, self._size)
                flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_POPULATE
                if (address := _libc.mmap(0, self._size, *flags, fd, 0)) == -1:
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
                berths[os.fstat(fd).st_ino] = Berth(path, address)

        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(add, paths))
        for berth in berths.values():
            stack.enter_context(pin(berth.address, self._size))
        return berths

    def _try(self, inode: int) -> Claim | None:
        with suppress(OSError, KeyError), ExitStack() as stack:
            berth = self._berths[inode]
            stack.callback(os.close, fd := os.open(berth.path, os.O_WRONLY | os.O_NONBLOCK))
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = os.fstat(fd)
            if (status.st_ino, status.st_nlink, status.st_size) == (inode, 1, self._size):
                stack.pop_all()
                return Claim(berth, inode, fd)
        return None

    def _refill(self, stamps: Sequence[int]) -> bool:
        """Evict if the store is full. Failing that, look for files that others have freed."""
        if not os.path.isdir(self._home):
            return False
        if self._space.used() >= 0.9 * self._size * len(self._berths):
            self._space.vacate(len(stamps) * self._size, stamps[-1])
        if not self._space.freed and time.monotonic() - self._surveyed > SURVEY_SECONDS:
            self._survey()
        return bool(self._space.freed)

    def _survey(self) -> None:
        free = []
        for inode, berth in self._berths.items():
            with suppress(OSError):
                if os.stat(berth.path).st_nlink == 1:
                    free.append(inode)
        random.SystemRandom().shuffle(free)  # every rank finds the same
        self._space.freed.extend(free)
        self._surveyed = time.monotonic()


def release(folder: str, keep: Sequence[str] = ()) -> bool:
    """Free the pools' files but `keep`. True if a pool has to stay, because it is in use."""
    kept, in_use = set(keep), False
    for name in filter(re.compile(r"pool-\d+").fullmatch, os.listdir(folder)):
        home = f"{folder}{name}/"
        own = bool(keep) and keep[0].startswith(home)
        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, fd := os.open(home[:-1], os.O_DIRECTORY | os.O_NOFOLLOW))
            if not own:
                fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)  # or another is freeing it
                try:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    in_use = True
                    continue
            for file in os.listdir(home):
                if key_of(file) and home + file not in kept:
                    with suppress(FileNotFoundError):
                        os.unlink(home + file)
            if not own:
                os.rmdir(home)
    return in_use
