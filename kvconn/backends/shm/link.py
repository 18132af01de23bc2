"""Signed messages and file descriptors between two ranks, over an abstract Unix socket."""

import contextlib
import hmac
import os
import select
import socket
from typing import Any

from kvconn.errors import TransferError
from kvconn.protocol import wire

NONCE_BYTES = 16


class Link:
    def __init__(
        self, connection: socket.socket, address: str, secret: bytes, timeout: float
    ) -> None:
        self._socket = connection
        self._socket.settimeout(timeout)
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        # Keys that depend on both sides' nonces make recorded or reflected messages useless.
        ours = os.urandom(NONCE_BYTES)
        self._socket.sendall(ours)
        theirs = self._read(NONCE_BYTES)
        if theirs == ours:
            raise TransferError("the peer is an echo")
        self._send_key = hmac.digest(secret, address.encode() + ours + theirs, "sha256")
        self._receive_key = hmac.digest(secret, address.encode() + theirs + ours, "sha256")

    @classmethod
    def dial(cls, address: str, secret: bytes, timeout: float) -> "Link":
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(timeout)
            try:
                connection.connect("\0" + address)
            except ConnectionRefusedError:
                raise TransferError(
                    "the prefiller's worker is gone, or is on another host or network namespace"
                ) from None
            link = cls(connection, address, secret, timeout)
            stack.pop_all()
        return link

    def send(self, message: tuple[Any, ...], fd: int | None = None) -> None:
        data = wire.seal(self._send_key, message)
        self._socket.sendall(len(data).to_bytes(4, "little") + data, socket.MSG_NOSIGNAL)
        if fd is not None:
            socket.send_fds(self._socket, [b"\0"], [fd], socket.MSG_NOSIGNAL)

    def receive(self, kind: type[wire.T]) -> wire.T:
        size = int.from_bytes(self._read(4), "little")
        if size > wire.MAX_BYTES:
            raise TransferError(f"the peer sent a message of {size} bytes")
        return wire.unseal(self._receive_key, kind, self._read(size))

    def receive_fd(self) -> int:
        """The descriptor that came with the last message. The caller closes it."""
        _, fds, _, _ = socket.recv_fds(self._socket, 1, 1)
        if not fds:
            raise TransferError("no descriptor came: the peer hung up, or `ulimit -n` is too low")
        os.set_inheritable(fds[0], False)
        return fds[0]

    def wait(self) -> bool:
        """Rest until the peer speaks; false if it hung up instead."""
        self._poll.poll()
        return bool(self._socket.recv(1, socket.MSG_PEEK))

    def alive(self) -> bool:
        """Between transfers a peer is silent, so anything to read is its hang-up."""
        return not self._poll.poll(0)

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (piece := self._socket.recv(min(size - len(data), 1 << 16))):
                raise TransferError("the peer hung up")
            data += piece
        return bytes(data)
