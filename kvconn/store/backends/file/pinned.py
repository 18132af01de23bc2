"""Keeping a tmpfs folder's entries in files that a GPU has pinned, so that the CPU copies no KV.

Copying entries through the CPU takes a dozen cores to reach half the speed of PCIe, and pinning a
file takes longer than copying it. So the whole size limit is set aside at start-up as a pool of
blank files of one size, in the subfolder `pool-SIZE`, and each rank pins them once. An entry is a
second hard link to one of those files. To a process that has pinned nothing, it is an ordinary
entry.

A file's state is kept in the file system, where every process can see it:

    State       Links   Lock        Next state
    free        1       none        reserved, when a writer locks it in `reserve`
    reserved    1       exclusive   in use, by `commit`; free, if the writer gives up or dies
    in use      2       none        free, when any process evicts or deletes the entry

Each process that uses a pool holds a shared lock on the pool's folder, which keeps others from
freeing it.
"""

import ctypes
import fcntl
import hashlib
import mmap
import os
import random
import re
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from kvconn.executor import Executor
from kvconn.store.backends.base import key_of, name_of
from kvconn.store.backends.file.eviction import LruQuota, NewEntry
from kvconn.store.backends.file.expiry import FolderExpiry
from kvconn.store.backends.file.files import PIECE_BYTES, header_has_expired, opened, share
from kvconn.store.backends.file.system_calls import SystemCalls
from kvconn.store.backends.progress import note_progress
from kvconn.store.header import NEVER, expiry_of

SCAN_SECONDS = 1  # While the store is full, the least time between two scans for free files.
MAPPING_THREADS = 8
FULL_FRACTION = 0.9  # From this share of the pool on, a writer evicts to get free files.

# Pins the memory with a given address and size for as long as its context lasts.
Pin = Callable[[int, int], AbstractContextManager[object]]

_POOL_FOLDER = re.compile(r"pool-\d+")

# Python's own mmap would keep a descriptor open for each of the thousands of files.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_long
_libc.mmap.argtypes = (
    ctypes.c_long,  # address
    ctypes.c_size_t,  # length
    ctypes.c_int,  # protection
    ctypes.c_int,  # flags
    ctypes.c_int,  # descriptor
    ctypes.c_long,  # offset
)
_libc.munmap.argtypes = (ctypes.c_long, ctypes.c_size_t)
_MAP_FAILED = -1


class MappedFile(NamedTuple):
    """One of the pool's files, and where it is mapped in this process."""

    path: str
    address: int


class ReservedFile(NamedTuple):
    """A file that one writer has locked through `fd`, in order to fill it with an entry."""

    mapped: MappedFile
    inode: int
    fd: int


class PinnedEntry(NamedTuple):
    """An entry that lies in the pool. `header` is a copy of its first bytes."""

    address: int
    header: memoryview
    size: int


class PinnedFiles:
    """This process's mappings of a pool's files, which stay pinned until `close`.

    One thread at a time may `reserve`, `commit` and `release`, and any may `locate`. The
    constructor raises OSError or ValueError if the folder cannot be pinned.

    The CPU reads and writes headers through descriptors. Through the mapping, it would get SIGBUS
    from a file that someone has truncated.
    """

    def __init__(
        self, folder: str, quota: LruQuota, expiry: FolderExpiry, size: int, pin: Pin
    ) -> None:
        self._folder = folder
        self._pool_folder = f"{folder}pool-{size}/"
        self._quota = quota
        self._system = quota.system
        self._expiry = expiry
        self._size = size
        self._files: dict[int, MappedFile] = {}  # By inode.
        self._reserved_count = 0
        names = _file_names(quota.limit, size)
        try:
            with ExitStack() as resources:
                self._device = self._lock_pool(resources)
                self._make_room(names)
                resources.callback(self._unmap_files)
                self._map_files(names)
                for file in self._files.values():
                    resources.enter_context(pin(file.address, size))
                self._resources = resources.pop_all()
        except BaseException:
            free_pools(folder)  # This frees the new pool too, unless another process uses it.
            raise
        self._scan_for_free_files()

    def locate(self, key: bytes, header_bytes: int) -> PinnedEntry | None:
        """Return where an entry is mapped, or None if it is absent or is not in the pool."""
        system = self._system
        try:
            fd = system.open(self._folder + name_of(key), os.O_RDONLY)
        except OSError:
            return None
        try:
            status = system.status_of(fd)
            file = self._files.get(status.inode)
            if not file or status.device != self._device or status.size != self._size:
                return None
            header = memoryview(system.read_start(fd, header_bytes))
            return PinnedEntry(file.address, header, status.size)
        finally:
            system.close(fd)

    def reserve(self, access_times: Sequence[int]) -> list[ReservedFile]:
        """Reserve a file for each new entry, or none if too few are free. `release` must follow.

        `access_times` are those of the new entries. Only older entries are evicted for them.
        """
        reserved: list[ReservedFile] = []
        free = self._quota.freed_inodes
        began = time.monotonic()
        with ExitStack() as on_failure:
            on_failure.callback(self.release, reserved)
            while len(reserved) < len(access_times):
                if not free and not self._find_free_files(access_times[len(reserved) :], began):
                    return []
                if file := self._try_reserve(free.popleft()):
                    reserved.append(file)
                    self._reserved_count += 1
            on_failure.pop_all()
        return reserved

    def commit(
        self,
        reserved: Sequence[ReservedFile],
        keys: Sequence[bytes],
        headers: Sequence[bytes],
        access_times: Sequence[int],
    ) -> None:
        """Turn reserved files, which already hold their KV, into entries that expire together."""
        if expiry_of(headers[0]) != NEVER:
            self._expiry.announce()
        entries = []
        for file, key, header, access_time in zip(
            reserved, keys, headers, access_times, strict=True
        ):
            self._system.write_start(file.fd, header)
            self._system.set_time_of(file.fd, access_time)
            entries.append(NewEntry(file.mapped.path, name_of(key), self._size, access_time))
        self._quota.admit(entries, self._system.link)

    def release(self, reserved: Sequence[ReservedFile]) -> None:
        """End a reservation, whether or not its files have been committed."""
        self._reserved_count -= len(reserved)
        for file in reserved:
            # A commit leaves a file free if there is no room, or if another writer took its key.
            if self._system.status_of(file.fd).links == 1:
                self._quota.freed_inodes.append(file.inode)
            self._system.close(file.fd)

    def close(self) -> None:
        """Unpin and unmap the files. They stay in the folder for the next engine."""
        self._resources.close()

    def _lock_pool(self, resources: ExitStack) -> int:
        """Make the pool's folder, mark it as in use, and return the number of its device."""
        os.makedirs(self._pool_folder, exist_ok=True)
        fd = os.open(self._pool_folder, os.O_DIRECTORY)
        resources.callback(os.close, fd)
        fcntl.flock(fd, fcntl.LOCK_SH)
        # Only a file's owner can give it an access time.
        if os.geteuid() not in (0, os.fstat(fd).st_uid):
            raise ValueError("another user has pinned this folder")
        return self._system.status_of(fd).device

    def _make_room(self, names: Sequence[str]) -> None:
        """Free what earlier engines have left, and raise unless the disk can hold all the files."""
        with suppress(OSError):  # An earlier engine may have had a larger store_size.
            _delete_pool_files(self._pool_folder, keep=set(names))
        if not free_pools(self._folder, spare=self._pool_folder):
            raise ValueError("another model has pinned this folder; give each its own")
        disk = os.statvfs(self._pool_folder)
        free = disk.f_bavail * disk.f_frsize
        needed = self._size * (len(names) - len(os.listdir(self._pool_folder)))
        if needed > free:
            raise ValueError(f"store_size needs {needed:,} more bytes, and {free:,} are free")

    def _map_files(self, names: Sequence[str]) -> None:
        executor = Executor("kvconn-pin", min(MAPPING_THREADS, len(names)))
        try:
            mappings = [executor.submit(self._map_file, self._pool_folder + name) for name in names]
            for mapping in mappings:
                mapping.result()
        finally:
            # After a failure, every thread must have ended before the files are unmapped.
            executor.cancel_waiting()
            executor.close()
            executor.join()

    def _map_file(self, path: str) -> None:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            status = os.fstat(fd)
            if status.st_size < self._size:
                share(fd, self._quota.sharing)
                os.posix_fallocate(fd, 0, self._size)
            protection = mmap.PROT_READ | mmap.PROT_WRITE
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            address = _libc.mmap(0, self._size, protection, flags, fd, 0)
            if address == _MAP_FAILED:
                code = ctypes.get_errno()
                raise OSError(code, os.strerror(code))
            self._files[status.st_ino] = MappedFile(path, address)
        finally:
            os.close(fd)

    def _unmap_files(self) -> None:
        for file in self._files.values():
            _libc.munmap(file.address, self._size)

    def _try_reserve(self, inode: int) -> ReservedFile | None:
        """Lock a file that seemed free. Another process may have taken or replaced it since."""
        file = self._files.get(inode)
        if not file:
            return None
        system = self._system
        try:
            fd = system.open(file.path, os.O_WRONLY)
        except OSError:
            return None
        with suppress(OSError):
            if system.try_lock(fd):
                status = system.status_of(fd)
                if status.inode == inode and status.links == 1 and status.size == self._size:
                    return ReservedFile(file, inode, fd)
        system.close(fd)
        return None

    def _find_free_files(self, access_times: Sequence[int], began: float) -> bool:
        """Look for files that other processes have freed, or evict. Return whether any seems free.

        `began` is when the reservation began. It needs at most one scan.
        """
        if not self._system.status(self._pool_folder):  # Someone has removed the store's folder.
            return False
        free = self._quota.freed_inodes
        taken_files = self._quota.used_bytes() / self._size + self._reserved_count
        is_full = taken_files >= FULL_FRACTION * len(self._files)
        if not is_full and self._scanned_at < began:
            self._scan_for_free_files()
        if not free:
            # Even below FULL_FRACTION, other writers may have reserved all the files that are left.
            self._quota.evict_bytes(len(access_times) * self._size, access_times[-1])
        if not free and self._scanned_at < began - SCAN_SECONDS:
            self._scan_for_free_files()
        return bool(free)

    def _scan_for_free_files(self) -> None:
        free = []
        for inode, file in self._files.items():
            with suppress(OSError):
                if os.stat(file.path).st_nlink == 1:
                    free.append(inode)
        # Every rank finds the same files, so each tries them in an order of its own. Engines give
        # all ranks one seed, which rules out the usual generator.
        random.SystemRandom().shuffle(free)
        self._quota.freed_inodes.extend(free)
        self._scanned_at = time.monotonic()


def free_pools(folder: str, spare: str | None = None) -> bool:
    """Delete every pool except the folder `spare`. Return False if one stays because it is in use.

    Entries outlive their pool, since each has a link of its own.
    """
    in_use = False
    for pool_folder in _pool_folders(folder):
        if pool_folder != spare:
            with suppress(OSError):
                in_use |= not _free_pool(pool_folder)
    return not in_use


def erase_expired_files(folder: str, system: SystemCalls) -> None:
    """Overwrite the free files of every pool that still hold the KV of an expired entry."""
    for pool_folder in _pool_folders(folder):
        for name in _pool_files(pool_folder):
            note_progress()
            with suppress(OSError), opened(pool_folder + name, os.O_RDWR) as fd:
                _erase_if_expired(fd, system)


def _erase_if_expired(fd: int, system: SystemCalls) -> None:
    if not header_has_expired(fd, system):
        return
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # This raises if a writer has reserved the file.
    status = os.fstat(fd)
    if status.st_nlink != 1:
        return
    # Truncating the file would detach it from the memory that GPUs have pinned. The header goes
    # last, so that the next sweep finishes the work if this process dies.
    zeros = memoryview(bytes(PIECE_BYTES))
    for start in reversed(range(0, status.st_size, PIECE_BYTES)):
        os.pwrite(fd, zeros[: status.st_size - start], start)


def _pool_folders(folder: str) -> list[str]:
    return [f"{folder}{name}/" for name in os.listdir(folder) if _POOL_FOLDER.fullmatch(name)]


def _pool_files(pool_folder: str) -> list[str]:
    """Return the names of the files that kvconn has made in a pool's folder."""
    # A symbolic link in the folder's place could lead to the entries of another store.
    if os.path.islink(pool_folder.removesuffix("/")):
        return []
    return [name for name in os.listdir(pool_folder) if key_of(name)]


def _free_pool(pool_folder: str) -> bool:
    """Delete one pool, or return False if a process is using it."""
    # With a slash at the end of the path, O_NOFOLLOW would still follow a symbolic link.
    fd = os.open(pool_folder.removesuffix("/"), os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        # This raises if another process is already freeing the pool, which is not a use of it.
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        _delete_pool_files(pool_folder)
        os.rmdir(pool_folder)
        return True
    finally:
        os.close(fd)


def _delete_pool_files(pool_folder: str, keep: Collection[str] = ()) -> None:
    """Delete the files that kvconn has made in a pool's folder, except those named in `keep`."""
    for name in _pool_files(pool_folder):
        if name not in keep:
            with suppress(FileNotFoundError):
                os.unlink(pool_folder + name)


def _file_names(limit: int, size: int) -> list[str]:
    """Return the names of a pool's files, or raise if one process could not map them all."""
    count = limit // size
    if not count:
        raise ValueError(f"store_size is less than one entry, of {size:,} bytes")
    # Each file takes one mapping, and half of the process's mappings are left for the engine.
    if 2 * count > int(Path("/proc/sys/vm/max_map_count").read_text()):
        raise ValueError(f"lower store_size, or raise vm.max_map_count to {2 * count}")
    # They are named like entries, so that freeing a pool can tell them from anyone else's files.
    return [name_of(hashlib.sha256(b"%d" % number).digest()) for number in range(count)]
