"""Live leases, posted in shared memory: on one host, reading beats a round trip.

A lease that is on the board holds. One that is not may still hold, so the prefiller is asked.
"""

import mmap
import os
import struct
from contextlib import ExitStack

from kvconn.backends.link import Link
from kvconn.backends.listener import Listener
from kvconn.backends.shm import memory
from kvconn.backends.shm.messages import Handle
from kvconn.options import Options

_ENTRY = struct.Struct("16sd")  # the lease, and its deadline on the host's monotonic clock
_SLOTS = 1 << 16
_SIZE = _SLOTS * _ENTRY.size


def _offset(lease: bytes) -> int:
    return int.from_bytes(lease[:2], "little") * _ENTRY.size


class Board:
    """The prefiller's side."""

    def __init__(self, secret: bytes, options: Options) -> None:
        self._stack = ExitStack()
        self._fd = memory.create("kvconn-leases", _SIZE, self._stack)
        self._memory = mmap.mmap(self._fd, _SIZE, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        listener = Listener(self._attend, secret, options)
        self._stack.callback(listener.close)
        self.address = listener.address

    def post(self, lease: bytes, deadline: float) -> None:
        # A slice, because pack_into zeroes the entry first and a reader could see that.
        offset = _offset(lease)
        self._memory[offset : offset + _ENTRY.size] = _ENTRY.pack(lease, deadline)

    def withdraw(self, lease: bytes) -> None:
        if _ENTRY.unpack_from(self._memory, _offset(lease))[0] == lease:
            _ENTRY.pack_into(self._memory, _offset(lease), b"", 0)

    def close(self) -> None:
        """Readers see the hang-up, and trust the board no longer."""
        self._stack.close()

    def _attend(self, link: Link) -> None:
        link.receive(Handle)
        link.send(Handle(), self._fd)
        link.wait()


class BoardView:
    """A decoder's side."""

    def __init__(self, address: str, secret: bytes, timeout: float) -> None:
        with ExitStack() as failure, ExitStack() as always:
            self._link = Link.dial(address, secret, timeout)
            failure.callback(self._link.close)
            self._link.send(Handle())
            self._link.receive(Handle)
            fd = self._link.receive_fd()
            always.callback(os.close, fd)
            self._memory = mmap.mmap(fd, _SIZE, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
            failure.pop_all()

    def holds(self, lease: bytes, until: float = 0.0) -> bool:
        posted, deadline = _ENTRY.unpack_from(self._memory, _offset(lease))
        return posted == lease and deadline > until and self.alive()

    def alive(self) -> bool:
        return self._link.alive()

    def close(self) -> None:
        self._link.close()
        self._memory.close()
