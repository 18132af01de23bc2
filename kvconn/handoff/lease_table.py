"""A prefiller's live leases in shared memory, which decoders on its host read without asking.

A lease that the table lists holds. A lease that it lacks may still hold, because two leases can
share a slot, so the decoder then asks the prefiller.

Claims and releases of listed leases go back as one-way messages. No thread waits on their socket,
because waking one costs more than a short copy. Instead the prefiller reads them before it lets any
lease end.
"""

import mmap
import os
import socket
import struct
from contextlib import ExitStack, suppress

from kvconn.config.options import Options
from kvconn.copy import memory
from kvconn.errors import LIMIT_CAUSES, TransferError
from kvconn.handoff.protocol.messages import CLAIM, RELEASE, LeaseRequest
from kvconn.handoff.transports.shm.messages import Descriptor
from kvconn.net.connection import Connection
from kvconn.net.listener import Listener
from kvconn.net.serving import ATTACHED, Serving

SLOT = struct.Struct("16sd")  # A lease, and its deadline on the host's monotonic clock.
MAX_ONE_WAY_MESSAGES = 4096  # The most that are read at once. The socket holds fewer.

_TABLE_BYTES = (1 << 16) * SLOT.size  # A slot for each value of a lease's first two bytes.
_MAP_FLAGS = mmap.MAP_SHARED | mmap.MAP_POPULATE
_ONE_WAY_MESSAGE = struct.Struct("?16s16s")  # Whether it is a release, the nonce, and the lease.
_SEND_BUFFER_BYTES = 1 << 20


def _slot_offset(lease: bytes) -> int:
    return int.from_bytes(lease[:2], "little") * SLOT.size


class LeaseTable:
    """The prefiller's side: the table, and the socket on which one-way messages collect.

    Its Producer lets one thread at a time use it. The listener's threads only pass descriptors on.
    """

    def __init__(self, secret: bytes, options: Options) -> None:
        with ExitStack() as stack:
            self._fd = memory.create_shared_memory("kvconn-leases", _TABLE_BYTES, stack)
            self._memory = mmap.mmap(self._fd, _TABLE_BYTES, _MAP_FLAGS)

            kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
            receiver, sender = socket.socketpair(socket.AF_UNIX, kind)
            self._receiver = stack.enter_context(receiver)
            self._sender = stack.enter_context(sender)  # All decoders share this end.
            self._sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)

            listener = Listener(self._serve, secret, options)
            stack.callback(listener.close)
            self._resources = stack.pop_all()
        self.address = listener.address

    def publish(self, lease: bytes, deadline: float) -> None:
        # `pack_into` would zero the slot first, and a reader could see that during a renewal.
        offset = _slot_offset(lease)
        self._memory[offset : offset + SLOT.size] = SLOT.pack(lease, deadline)

    def remove(self, lease: bytes) -> None:
        offset = _slot_offset(lease)
        listed, _ = SLOT.unpack_from(self._memory, offset)
        if listed == lease:
            SLOT.pack_into(self._memory, offset, b"", 0)

    def take_one_way(self) -> list[LeaseRequest]:
        """Return the one-way messages that have collected.

        Claims come first, so that one decoder's release does not end a lease that another claims.
        """
        claims = []
        releases = []
        with suppress(OSError, struct.error):  # The socket raises once it is empty.
            for _ in range(MAX_ONE_WAY_MESSAGES):
                data = self._receiver.recv(_ONE_WAY_MESSAGE.size)
                is_release, nonce, lease = _ONE_WAY_MESSAGE.unpack(data)
                if is_release:
                    releases.append(LeaseRequest(RELEASE, nonce, lease))
                else:
                    claims.append(LeaseRequest(CLAIM, nonce, lease))
        return claims + releases

    def close(self) -> None:
        """Hang up on the decoders, which then no longer trust the table."""
        self._resources.close()

    def _serve(self, connection: Connection) -> Serving:
        connection.receive(Descriptor)
        connection.send(Descriptor(), self._fd)
        connection.send(Descriptor(), self._sender.fileno())
        yield ATTACHED  # The open connection shows the decoder that the table is still kept.


class LeaseTableView:
    """A decoder's side: a read-only mapping, and the connection that shows the prefiller alive.

    Its Consumer or Source lets one thread at a time use it.
    """

    def __init__(self, address: str, secret: bytes, timeout: float) -> None:
        self.address = address
        with ExitStack() as on_failure, ExitStack() as always:
            self._connection = Connection.dial(address, secret, timeout)
            on_failure.callback(self._connection.close)
            self._connection.send(Descriptor())
            table_fd = self._receive_fd()
            always.callback(os.close, table_fd)
            self._sender = on_failure.enter_context(socket.socket(fileno=self._receive_fd()))
            self._sender.setblocking(False)
            self._memory = mmap.mmap(table_fd, _TABLE_BYTES, _MAP_FLAGS, mmap.PROT_READ)
            on_failure.pop_all()

    @classmethod
    def open(cls, address: str, secret: bytes, timeout: float) -> "LeaseTableView | None":
        """Return a view, or None if the table is out of reach, as it is from another host.

        A timeout or a limit at either end raises, since a later try may succeed.
        """
        try:
            return cls(address, secret, timeout)
        except TransferError as error:
            if error.cause in LIMIT_CAUSES:
                raise
            return None

    def holds(self, lease: bytes, until: float = 0.0) -> bool:
        """Return whether a live prefiller lists the lease, with a deadline later than `until`."""
        listed, deadline = SLOT.unpack_from(self._memory, _slot_offset(lease))
        return listed == lease and deadline > until and self.alive()

    def send_one_way(self, request: LeaseRequest) -> bool:
        """Leave a claim or a release for the prefiller. Return False if there is no room."""
        data = _ONE_WAY_MESSAGE.pack(request.op == RELEASE, request.nonce, request.lease)
        try:
            return self._sender.send(data, socket.MSG_NOSIGNAL) > 0
        except OSError:
            return False

    def alive(self) -> bool:
        return self._connection.alive()

    def close(self) -> None:
        self._connection.close()
        self._sender.close()
        self._memory.close()

    def _receive_fd(self) -> int:
        self._connection.receive(Descriptor)
        return self._connection.receive_fd()
