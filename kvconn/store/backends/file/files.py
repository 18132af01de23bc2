"""Opening, reading and writing single files in a folder that may be slow, or shared by users."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kvconn.store.backends.progress import note_progress

# A disk is read and written in pieces of this size, so that a slow one shows its progress.
PIECE_BYTES = 1 << 20

_READ_AND_WRITE = 0o666
_GROUP_AND_OTHERS = 0o077


@contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    """Open a file, without following a symbolic link or waiting for a FIFO in its place."""
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, _READ_AND_WRITE)
    try:
        yield fd
    finally:
        os.close(fd)


def shared_mode(folder: str) -> int | None:
    """Return the mode that gives a file to all of a folder's users, or None if it is private."""
    mode = stat.S_IMODE(os.stat(folder).st_mode)
    return mode & _READ_AND_WRITE if mode & _GROUP_AND_OTHERS else None


def share(fd: int, mode: int | None) -> None:
    """Give a new file the `shared_mode` of its folder, which the umask may have narrowed."""
    if mode is not None:
        with suppress(OSError):  # It is another user's file, or the file system has no modes.
            os.fchmod(fd, mode)


def read_from_disk(fd: int, buffer: memoryview) -> int:
    """Read a file into `buffer`. Return its size, or more than the buffer's if it does not fit."""
    overflow = bytearray(1)
    size = 0
    # What the kernel has cached comes in one call, since each call waits for the GIL. That fails if
    # nothing is cached or the file system cannot tell, and not every Python has the flag.
    with suppress(OSError, AttributeError):
        size = os.preadv(fd, [buffer, overflow], 0, os.RWF_NOWAIT)
    while size <= len(buffer):
        piece = buffer[size : size + PIECE_BYTES] or memoryview(overflow)
        count = os.preadv(fd, [piece], size)
        if not count:
            break
        size += count
        note_progress()
    return size


def write_to_disk(data: memoryview, fd: int) -> None:
    for start in range(0, len(data), PIECE_BYTES):
        write_all(data[start : start + PIECE_BYTES], fd)
        note_progress()


def write_all(data: memoryview, fd: int) -> None:
    while data:
        written = os.write(fd, data)
        data = data[written:]
