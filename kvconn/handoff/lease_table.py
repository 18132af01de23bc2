"""Live leases, posted in shared memory: on one host, reading beats a round trip.

A lease that is on the board holds. One that is not may still hold, so the prefiller is asked.

Claims and releases of posted leases go back as notes, on a socket that nothing waits on, since to
wake a thread costs more than a short copy. The prefiller reads them before it lets a lease go.
"""

import mmap
import os
import socket
import struct
from contextlib import ExitStack, suppress

from kvconn.config.options import Options
from kvconn.copy import memory
from kvconn.handoff.protocol.messages import CLAIM, RELEASE, LeaseRequest
from kvconn.handoff.transports.shm.messages import Descriptor
from kvconn.net.connection import Connection
from kvconn.net.listener import Listener

_ENTRY = struct.Struct("16sd")  # the lease, and its deadline on the host's monotonic clock
_SLOTS = 1 << 16
_SIZE = _SLOTS * _ENTRY.size
_NOTE = struct.Struct("?16s16s")  # whether it is a release, the claim's nonce, and the lease
MAX_NOTES = 4096  # at one reading; the socket holds fewer


def _offset(lease: bytes) -> int:
    return int.from_bytes(lease[:2], "little") * _ENTRY.size


class LeaseTable:
    """The prefiller's side."""

    def __init__(self, secret: bytes, options: Options) -> None:
        self._stack = ExitStack()
        self._fd = memory.create_shared_memory("kvconn-leases", _SIZE, self._stack)
        self._memory = mmap.mmap(self._fd, _SIZE, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        pair = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._notes, self._their_end = map(self._stack.enter_context, pair)
        self._their_end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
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

    def take_notes(self) -> list[LeaseRequest]:
        """Claims come first, so that one decoder's release does not cut another short."""
        notes = []
        with suppress(OSError, struct.error):
            for _ in range(MAX_NOTES):
                release, nonce, lease = _NOTE.unpack(self._notes.recv(_NOTE.size))
                notes.append(LeaseRequest(RELEASE if release else CLAIM, nonce, lease))
        return sorted(notes, key=lambda note: note.op == RELEASE)

    def close(self) -> None:
        """Readers see the hang-up, and trust the board no longer."""
        self._stack.close()

    def _attend(self, link: Connection) -> None:
        link.receive(Descriptor)
        link.send(Descriptor(), self._fd)
        link.send(Descriptor(), self._their_end.fileno())
        link.wait()


class LeaseTableView:
    """A decoder's side."""

    def __init__(self, address: str, secret: bytes, timeout: float) -> None:
        with ExitStack() as failure, ExitStack() as always:
            self._link = Connection.dial(address, secret, timeout)
            failure.callback(self._link.close)
            self._link.send(Descriptor())
            self._link.receive(Descriptor)
            fd = self._link.receive_fd()
            always.callback(os.close, fd)
            self._link.receive(Descriptor)
            self._notes = failure.enter_context(socket.socket(fileno=self._link.receive_fd()))
            self._notes.setblocking(False)
            self._memory = mmap.mmap(fd, _SIZE, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
            failure.pop_all()

    def holds(self, lease: bytes, until: float = 0.0) -> bool:
        posted, deadline = _ENTRY.unpack_from(self._memory, _offset(lease))
        return posted == lease and deadline > until and self.alive()

    def tell(self, request: LeaseRequest) -> bool:
        """Leave a claim or a release as a note. False if there is no room for it."""
        note = _NOTE.pack(request.op == RELEASE, request.nonce, request.lease)
        try:
            return bool(self._notes.send(note, socket.MSG_NOSIGNAL))
        except OSError:
            return False

    def alive(self) -> bool:
        return self._link.alive()

    def close(self) -> None:
        self._link.close()
        self._notes.close()
        self._memory.close()
