"""A Unix or TCP connection between two processes that have proved that they hold the secret.

Both ends run the same steps:

1. Each sends a random nonce.
2. Each derives one key for sending and one for receiving from the secret, both nonces and the
   listener's address. A recording of one connection is therefore of no use on another.
3. Each sends a proof that is made from its sending key, and checks the peer's.
4. Each message then goes as a length and a sealed body, signed with a key that is derived from the
   one before it. No message can be repeated, dropped or reordered unnoticed.

Nothing is encrypted, and the bulk bytes that `write` sends between messages are not signed.
"""

import contextlib
import hmac
import os
import select
import socket
import struct
import time
from collections.abc import Callable

from kvconn.errors import Cause, TransferError
from kvconn.net import sockets, wire

NONCE_BYTES = 16
PROOF_BYTES = 32
LENGTH_BYTES = 4
PROGRESS_BYTES = 64 << 10  # A peer that moves less than this within the timeout is stuck.
CHECKS_PER_TIMEOUT = 32  # A blocked send or receive wakes this often to look at its deadline.
KEEPALIVE_SECONDS = 5
KEEPALIVE_PROBES = 3

Buffer = bytes | bytearray | memoryview


class CannotConnect(TransferError):
    """Nothing accepts connections at an address."""

    def __init__(self, message: str) -> None:
        super().__init__(message, cause=Cause.CONNECTION)


class WrongSecret(TransferError):
    """The peer holds another secret, or is not the listener that the address names."""

    def __init__(
        self, message: str = "what answers there is another engine, or has another secret"
    ) -> None:
        super().__init__(message, cause=Cause.SECRET)


class HungUp(TransferError):
    """The peer closed the connection, or its process ended."""

    def __init__(self, message: str = "the peer hung up") -> None:
        super().__init__(message, cause=Cause.CONNECTION)


class Connection:
    """One end of an authenticated connection: a socket, and the current key of each direction.

    One thread at a time sends and receives. Any thread may call `hang_up`. Every send and receive
    raises TimeoutError once the peer has been stuck for `timeout` seconds.

    An address is a name that is new for every listener. For TCP, "@ip:port" follows the name.
    """

    def __init__(
        self, connection: socket.socket, address: str, secret: bytes, timeout: float, dialled: bool
    ) -> None:
        """Authenticate a connected socket. `dialled` is True at the end that connected."""
        self._socket = connection
        self._timeout = timeout
        _set_socket_options(connection, timeout)
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

        nonces = self._exchange_nonces(dialled)
        context = nonces + address.encode()
        self._send_key = _derive(secret, bytes([dialled]) + context)
        self._receive_key = _derive(secret, bytes([not dialled]) + context)
        self._exchange_proofs()

    @classmethod
    def dial(cls, address: str, secret: bytes, timeout: float) -> "Connection":
        """Connect to a listener. This raises CannotConnect, WrongSecret, HungUp or TimeoutError."""
        name, host_port = split_address(address)
        connected = _connect_tcp(host_port, timeout) if host_port else _connect_unix(name, timeout)
        try:
            return cls(connected, address, secret, timeout, dialled=True)
        except BaseException:
            connected.close()
            raise

    def send(self, message: wire.Message, fd: int | None = None) -> None:
        """Send a signed message. On a Unix socket, a file descriptor may follow it."""
        self._send_key = _derive(self._send_key, b"message")
        data = wire.seal(self._send_key, message)
        self.write(len(data).to_bytes(LENGTH_BYTES, "little") + data)
        if fd is not None:
            self._wait_until_ready(select.POLLOUT)
            socket.send_fds(self._socket, [b"\0"], [fd], socket.MSG_NOSIGNAL)

    def receive(self, kind: type[wire.T]) -> wire.T:
        """Return the next message, which must be of the given kind."""
        size = int.from_bytes(self._read(LENGTH_BYTES), "little")
        if size > wire.MAX_BYTES:
            raise TransferError(f"the peer sent a message of {size} bytes")
        self._receive_key = _derive(self._receive_key, b"message")
        return wire.unseal(self._receive_key, kind, self._read(size))

    def receive_fd(self) -> int:
        """Return the file descriptor that follows the last message. The caller closes it."""
        self._wait_until_ready(select.POLLIN)
        _, fds, _, _ = socket.recv_fds(self._socket, 1, 1)
        if not fds:
            raise TransferError(
                "no descriptor came: the peer hung up, or `ulimit -n` is too low",
                cause=Cause.CONNECTION,
            )
        os.set_inheritable(fds[0], False)
        return fds[0]

    def write(self, data: Buffer) -> None:
        """Send bytes as they are, unsigned."""
        self._move_all(memoryview(data), self._send_some)

    def read_into(self, buffer: Buffer) -> None:
        """Fill the whole buffer with bytes that the peer sent with `write`."""
        self._move_all(memoryview(buffer), self._receive_some)

    def wait(self) -> bool:
        """Wait, with no deadline, for the peer to send. Return False if it hangs up instead."""
        self._poll.poll()
        return self._has_data()

    def alive(self) -> bool:
        """Return False if the peer is known to have hung up. This never waits."""
        if not self._poll.poll(0):
            return True
        return self._has_data()

    def hang_up(self) -> None:
        """End every wait on this connection, at both ends."""
        hang_up(self._socket)

    def close(self) -> None:
        self.hang_up()  # Closing alone would not tell the peer if a forked child holds the socket.
        self._socket.close()

    def _exchange_nonces(self, dialled: bool) -> bytes:
        """Return both nonces. The nonce of the end that connected comes first."""
        ours = os.urandom(NONCE_BYTES)
        self.write(ours)
        theirs = self._read(NONCE_BYTES)
        return ours + theirs if dialled else theirs + ours

    def _exchange_proofs(self) -> None:
        self.write(_derive(self._send_key, b"proof"))
        expected = _derive(self._receive_key, b"proof")
        if not hmac.compare_digest(self._read(PROOF_BYTES), expected):
            raise WrongSecret

    def _has_data(self) -> bool:
        """Tell data from a hang-up, after a poll has found the socket readable."""
        try:
            return bool(self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except BlockingIOError:  # The thread that receives has taken the data since the poll.
            return True
        except OSError:
            return False

    def _wait_until_ready(self, event: int) -> None:
        poll = select.poll()
        poll.register(self._socket, event)
        if not poll.poll(self._timeout * 1000):
            raise TimeoutError

    def _read(self, size: int) -> bytes:
        data = bytearray(size)
        self.read_into(data)
        return bytes(data)

    def _send_some(self, data: memoryview) -> int:
        return self._socket.send(data, socket.MSG_NOSIGNAL)

    def _receive_some(self, buffer: memoryview) -> int:
        return self._socket.recv_into(buffer, 0, socket.MSG_WAITALL)

    def _move_all(self, rest: memoryview, move_some: Callable[[memoryview], int]) -> None:
        """Send or receive all of `rest`. The deadline starts anew after every PROGRESS_BYTES."""
        progress_time = time.monotonic()
        left_at_progress = len(rest)
        while rest:
            # The clock is read before the attempt. If it was this process that was frozen, the
            # peer then still gets one more chance.
            overdue = time.monotonic() - progress_time > self._timeout
            try:
                count = move_some(rest)
            except BlockingIOError:  # The kernel's short timeout passed, and nothing moved.
                pass
            except ConnectionError:
                raise HungUp from None
            else:
                if not count:
                    raise HungUp
                rest = rest[count:]
            if left_at_progress - len(rest) >= PROGRESS_BYTES:
                progress_time = time.monotonic()
                left_at_progress = len(rest)
            elif rest and overdue:
                raise TimeoutError


def split_address(address: str) -> tuple[str, str]:
    """Return a listener's name and its "ip:port", which is empty for a Unix socket."""
    name, _, host_port = address.partition("@")
    return name, host_port


def hang_up(connection: socket.socket) -> None:
    """End every wait on a socket, at both ends. The socket may already be closed."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _connect_tcp(host_port: str, timeout: float) -> socket.socket:
    try:
        return sockets.dial(host_port, timeout)
    except TimeoutError:
        raise TimeoutError(f"{host_port} takes no connection") from None
    except OSError as error:
        raise CannotConnect(f"cannot connect to {host_port}: {error.strerror}") from None


def _connect_unix(name: str, timeout: float) -> socket.socket:
    try:
        return sockets.dial_unix(name, timeout)
    except TimeoutError:
        raise TimeoutError(f"{name} takes no connection") from None
    except OSError:
        raise CannotConnect(
            "the prefiller is on another host or network namespace, or is gone"
        ) from None


def _derive(key: bytes, purpose: bytes) -> bytes:
    return hmac.digest(key, purpose, "sha256")


def _set_socket_options(connection: socket.socket, timeout: float) -> None:
    # The socket uses the kernel's timeouts and not Python's, which would make it non-blocking.
    # A whole chunk is then one system call, made without the GIL.
    connection.setblocking(True)
    seconds, microseconds = divmod(int(timeout / CHECKS_PER_TIMEOUT * 1e6), 1_000_000)
    interval = struct.pack("ll", seconds, microseconds)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, interval)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, interval)
    if connection.family == socket.AF_UNIX:
        return
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Keep-alive probes end an idle connection whose peer's host has vanished.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, KEEPALIVE_PROBES)
