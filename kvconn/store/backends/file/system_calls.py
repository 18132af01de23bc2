"""The short system calls that a store makes for every entry, which on tmpfs keep the GIL.

Those of `os` give the GIL up. While an engine's thread runs Python, each then costs both threads a
switch, which takes longer than the call. A load and its saves make about a thousand such calls.

No call here follows a symbolic link at the end of its path, or waits for a FIFO or a lock.
"""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Callable
from ctypes import c_char, c_long, c_size_t
from typing import NamedTuple

# These are constants of Linux, and the same on every architecture.
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_AT_EMPTY_PATH = 0x1000
_STATX_BASIC_STATS = 0x7FF

# Unlike a struct stat, a struct statx has one layout everywhere. These are the fields of Status.
_STATX = struct.Struct("=16xI12xQQ64xqI12xQ112x")
_StatxBuffer = c_char * _STATX.size
_TIMES = struct.Struct("4l")  # Two of struct timespec.
_NS_PER_SECOND = 10**9

_ADDED_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC
_NEW_FILE_MODE = 0o666
_FILE_START = c_long(0)


class Status(NamedTuple):
    """What the store needs to know of a file."""

    links: int
    inode: int
    size: int
    modified_seconds: int
    modified_nanoseconds: int
    device: int  # It may be compared only with that of another Status.

    @classmethod
    def of(cls, status: os.stat_result) -> "Status":
        modified = divmod(status.st_mtime_ns, _NS_PER_SECOND)
        return cls(status.st_nlink, status.st_ino, status.st_size, *modified, status.st_dev)

    @property
    def modified_ns(self) -> int:
        return self.modified_seconds * _NS_PER_SECOND + self.modified_nanoseconds


class SystemCalls:
    """Calls that raise OSError as those of `os` do. Any thread may make them.

    Pass `keep_gil` only for files in memory. A disk that hangs would otherwise stop the engine.
    """

    def __init__(self, keep_gil: bool) -> None:
        library = ctypes.PyDLL if keep_gil else ctypes.CDLL
        self._libc = library(None, use_errno=True)  # Declared argtypes would double a call's cost.
        self._has_statx = self._can_call_statx()

    def open(self, path: str, flags: int) -> int:
        return _call(self._libc.open, os.fsencode(path), flags | _ADDED_OPEN_FLAGS, _NEW_FILE_MODE)

    def close(self, fd: int) -> None:
        """Close a file that is not deleted. Freeing a deleted file's pages is not short."""
        self._libc.close(fd)

    def status(self, path: str) -> Status | None:
        """Return a file's status, or None if there is no such file."""
        if self._has_statx:
            return self._statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW)
        try:
            return Status.of(os.lstat(path))
        except FileNotFoundError:
            return None

    def status_of(self, fd: int) -> Status:
        if not self._has_statx:
            return Status.of(os.fstat(fd))
        status = self._statx(fd, b"", _AT_EMPTY_PATH)
        if status is None:
            raise _last_error()
        return status

    def read_start(self, fd: int, size: int) -> bytes:
        buffer = (c_char * size)()
        count = _call(self._libc.pread, fd, buffer, c_size_t(size), _FILE_START)
        return buffer.raw[:count]

    def write_start(self, fd: int, data: bytes) -> None:
        _call(self._libc.pwrite, fd, data, c_size_t(len(data)), _FILE_START)

    def try_lock(self, fd: int) -> bool:
        """Lock a file exclusively until it is closed, unless someone else has locked it."""
        try:
            _call(self._libc.flock, fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def set_time(self, path: str, time_ns: int | None) -> None:
        """Set a file's times of access and modification. None stands for the present."""
        times = None if time_ns is None else _pack_times(time_ns)
        _call(self._libc.utimensat, _AT_FDCWD, os.fsencode(path), times, _AT_SYMLINK_NOFOLLOW)

    def set_time_of(self, fd: int, time_ns: int) -> None:
        _call(self._libc.futimens, fd, _pack_times(time_ns))

    def link(self, path: str, new_path: str) -> None:
        _call(self._libc.link, os.fsencode(path), os.fsencode(new_path))

    def unlink(self, path: str) -> None:
        _call(self._libc.unlink, os.fsencode(path))

    def _can_call_statx(self) -> bool:
        """Older C libraries lack statx, and older kernels and some sandboxes refuse it."""
        try:
            return self._statx(_AT_FDCWD, b"/", 0) is not None
        except (AttributeError, OSError):
            return False

    def _statx(self, fd: int, path: bytes, flags: int) -> Status | None:
        # A save asks twice for each entry that is absent, and an exception costs more than a call.
        buffer = _StatxBuffer()
        if self._libc.statx(fd, path, flags, _STATX_BASIC_STATS, buffer) == 0:
            return Status._make(_STATX.unpack(buffer))
        if ctypes.get_errno() == errno.ENOENT:
            return None
        raise _last_error()


def _call(function: Callable[..., int], *args: object) -> int:
    while (result := function(*args)) < 0:
        if ctypes.get_errno() != errno.EINTR:
            raise _last_error()
    return result


def _last_error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))


def _pack_times(time_ns: int) -> bytes:
    timespec = divmod(time_ns, _NS_PER_SECOND)
    return _TIMES.pack(*timespec, *timespec)
