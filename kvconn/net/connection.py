"""A Unix or TCP connection between two ranks that have proved to hold the secret."""

import contextlib
import hmac
import os
import select
import socket
import struct
import time
from collections.abc import Callable
from typing import Any

from kvconn.errors import Cause, TransferError
from kvconn.net import sockets, wire

NONCE_BYTES = 16
PROGRESS_BYTES = 64 << 10  # a peer that moves less than this within the timeout is stuck
KEEPALIVE_SECONDS = 5


class CannotConnect(TransferError):
    """Nothing accepts connections at an address."""

    def __init__(self, message: str) -> None:
        super().__init__(message, cause=Cause.CONNECTION)


class WrongSecret(TransferError):
    """The peer gave no proof that it holds the secret and is the listener that was dialled."""

    def __init__(self) -> None:
        message = "what answers there is another engine, or has another secret"
        super().__init__(message, cause=Cause.SECRET)


class HungUp(TransferError):
    """The peer closed the connection, or its process ended."""

    def __init__(self) -> None:
        super().__init__("the peer hung up", cause=Cause.CONNECTION)


class Connection:
    """An address is a name that is new for every listener, with `@ip:port` after it for TCP."""

    def __init__(
        self, connection: socket.socket, address: str, secret: bytes, timeout: float, dialled: bool
    ) -> None:
        self._socket, self._timeout = connection, timeout
        _tune(connection, timeout)
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        # Keys that depend on both nonces and the direction make recorded messages useless.
        ours = os.urandom(NONCE_BYTES)
        self.write(ours)
        theirs = self._read(NONCE_BYTES)
        nonces = ours + theirs if dialled else theirs + ours
        self._send_key, self._receive_key = (
            hmac.digest(secret, bytes([side]) + nonces + address.encode(), "sha256")
            for side in (dialled, not dialled)
        )
        self.write(_next(self._send_key, b"proof"))
        if not hmac.compare_digest(self._read(32), _next(self._receive_key, b"proof")):
            raise WrongSecret

    @classmethod
    def dial(cls, address: str, secret: bytes, timeout: float) -> "Connection":
        name, _, place = address.partition("@")
        with contextlib.ExitStack() as stack:
            try:
                if place:
                    connection = stack.enter_context(sockets.dial(place, timeout))
                else:
                    connection = stack.enter_context(socket.socket(socket.AF_UNIX))
                    connection.settimeout(timeout)
                    connection.connect("\0" + name)
            except TimeoutError:
                raise TimeoutError(f"{place or name} takes no connection") from None
            except OSError as error:
                raise CannotConnect(
                    f"cannot connect to {place}: {error.strerror}"
                    if place
                    else "the prefiller is on another host or network namespace, or is gone"
                ) from None
            link = cls(connection, address, secret, timeout, dialled=True)
            stack.pop_all()
        return link

    def send(self, message: tuple[Any, ...], fd: int | None = None) -> None:
        self._send_key = _next(self._send_key)
        data = wire.seal(self._send_key, message)
        self.write(len(data).to_bytes(4, "little") + data)
        if fd is not None:
            self._expect(select.POLLOUT)
            socket.send_fds(self._socket, [b"\0"], [fd], socket.MSG_NOSIGNAL)

    def receive(self, kind: type[wire.T]) -> wire.T:
        size = int.from_bytes(self._read(4), "little")
        if size > wire.MAX_BYTES:
            raise TransferError(f"the peer sent a message of {size} bytes")
        self._receive_key = _next(self._receive_key)
        return wire.unseal(self._receive_key, kind, self._read(size))

    def receive_fd(self) -> int:
        """The descriptor that came with the last message. The caller closes it."""
        self._expect(select.POLLIN)
        _, fds, _, _ = socket.recv_fds(self._socket, 1, 1)
        if not fds:
            raise TransferError("no descriptor came: the peer hung up, or `ulimit -n` is too low")
        os.set_inheritable(fds[0], False)
        return fds[0]

    def write(self, data: Any) -> None:
        """Send bytes as they are, unsigned."""
        self._move(memoryview(data), lambda rest: self._socket.send(rest, socket.MSG_NOSIGNAL))

    def read_into(self, room: Any) -> None:
        self._move(
            memoryview(room), lambda rest: self._socket.recv_into(rest, 0, socket.MSG_WAITALL)
        )

    def wait(self) -> bool:
        """Rest until the peer speaks; false if it hung up instead."""
        self._poll.poll()
        return self._has_spoken()

    def alive(self) -> bool:
        """Whether the peer has yet to be seen hanging up. Never blocks."""
        return not self._poll.poll(0) or self._has_spoken()

    def hang_up(self) -> None:
        """End every wait on this link, at both ends. Any thread may call it."""
        hang_up(self._socket)

    def close(self) -> None:
        self.hang_up()  # a forked child may hold the descriptor too
        self._socket.close()

    def _has_spoken(self) -> bool:
        try:
            return bool(self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except BlockingIOError:  # the link's own thread has just read it
            return True
        except OSError:
            return False

    def _expect(self, event: int) -> None:
        poll = select.poll()
        poll.register(self._socket, event)
        if not poll.poll(self._timeout * 1000):
            raise TimeoutError

    def _read(self, size: int) -> bytes:
        data = bytearray(size)
        self.read_into(data)
        return bytes(data)

    def _move(self, rest: memoryview, step: Callable[[memoryview], int]) -> None:
        since, left_then = time.monotonic(), len(rest)
        while rest:
            overdue = time.monotonic() - since > self._timeout
            try:
                if not (count := step(rest)):
                    raise HungUp
                rest = rest[count:]
            except BlockingIOError:
                pass
            except ConnectionError:
                raise HungUp from None
            if left_then - len(rest) >= PROGRESS_BYTES:
                since, left_then = time.monotonic(), len(rest)
            elif rest and overdue:  # judged before the try, in case it was we who were paused
                raise TimeoutError


def hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _next(key: bytes, purpose: bytes = b"message") -> bytes:
    """Each message has a key of its own, so that none can be repeated, dropped or reordered."""
    return hmac.digest(key, purpose, "sha256")


def _tune(connection: socket.socket, timeout: float) -> None:
    # The kernel's timeouts, not Python's: a whole chunk is then one call, made without the GIL.
    connection.setblocking(True)
    interval = struct.pack("ll", *divmod(int(timeout / 32 * 1e6), 1_000_000))
    for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
        connection.setsockopt(socket.SOL_SOCKET, option, interval)
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS),
            (socket.TCP_KEEPINTVL, KEEPALIVE_SECONDS),
            (socket.TCP_KEEPCNT, 3),
        ):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
