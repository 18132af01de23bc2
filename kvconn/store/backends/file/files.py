"""Opening, reading and writing single files in a folder that may be slow, or shared by users."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from kvconn.store.backends.file.system_calls import SystemCalls
from kvconn.store.backends.progress import note_progress
from kvconn.store.header import HEADER_BYTES, expiry_of, has_expired

# A disk is read and written in pieces of this size, so that a slow one shows its progress.
PIECE_BYTES = 1 << 20

_READ_AND_WRITE = 0o666
_READ_AND_WRITE_FOR_GROUP = 0o660


class Sharing(NamedTuple):
    """What a new file needs so that all of its folder's users can use it, whatever the umask."""

    mode: int  # These permissions are added to the file's.
    group: int | None  # The group that they are meant for, or None if they are for everyone.


@contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    """Open a file, without following a symbolic link or waiting for a FIFO in its place."""
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, _READ_AND_WRITE)
    try:
        yield fd
    finally:
        os.close(fd)


def sharing_of(folder: str) -> Sharing | None:
    """Return how to share a folder's files, or None if only its owner may write to it.

    Prompts can be recovered from entries. So a user who may merely list the folder, as everyone
    may after a plain `mkdir`, gets no more than the umask allows.
    """
    status = os.stat(folder)
    if status.st_mode & stat.S_IRWXO == stat.S_IRWXO:
        return Sharing(_READ_AND_WRITE, group=None)
    if status.st_mode & stat.S_IRWXG == stat.S_IRWXG:
        return Sharing(_READ_AND_WRITE_FOR_GROUP, status.st_gid)
    return None


def share(fd: int, sharing: Sharing | None) -> None:
    """Let the other users of a new file's folder read and write it."""
    if sharing is None:
        return
    # This fails for another user's file, outside the group, or if the file system has no modes.
    with suppress(OSError):
        status = os.fstat(fd)
        if sharing.group is not None and status.st_gid != sharing.group:
            os.fchown(fd, -1, sharing.group)
        os.fchmod(fd, stat.S_IMODE(status.st_mode) | sharing.mode)


def file_has_expired(path: str, system: SystemCalls) -> bool:
    """Return whether a file's header says so. Only a load judges a file that cannot be read."""
    try:
        fd = system.open(path, os.O_RDONLY)
        try:
            return header_has_expired(fd, system)
        finally:
            system.close(fd)
    except OSError:
        return False


def header_has_expired(fd: int, system: SystemCalls) -> bool:
    return has_expired(expiry_of(system.read_start(fd, HEADER_BYTES)))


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
