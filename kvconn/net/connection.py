"""A Unix or TCP connection between two processes that have proved that they hold the secret.

Each message goes as a length and a sealed body, signed with a key that is derived from the one
before it. No message can be repeated, dropped or reordered unnoticed. The bulk bytes that `write`
sends between messages are not signed. With the option `encrypt`, a TCP connection runs inside TLS,
which hides and guards every byte.

A prefiller that is out of threads, descriptors or memory sends a Refusal in place of whatever was
due, and hangs up. The Refusal follows a length that no message has. A decoder of the first release
waits for that many bytes, and so sees only the hang-up.
"""

import contextlib
import errno
import os
import select
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kvconn.errors import Cause, TransferError, cause_of
from kvconn.net import short_calls, sockets, wire
from kvconn.net.authentication import Authentication, derive
from kvconn.net.tls import Tls

LENGTH_BYTES = 4
PROGRESS_BYTES = 64 << 10  # A peer that moves less than this within the timeout is stuck.
CHECKS_PER_TIMEOUT = 32  # A blocked send or receive wakes this often to look at its deadline.
TURN_CHECK_SECONDS = 0.02  # A listener's blocked thread looks this often for peers that wait.
KEEPALIVE_SECONDS = 5
KEEPALIVE_PROBES = 3
REFUSAL_BYTES = 512

_REFUSAL_LENGTH = wire.MAX_BYTES.to_bytes(LENGTH_BYTES, "little")
_HANG_UP_EVENTS = select.POLLRDHUP | select.POLLHUP | select.POLLERR

Buffer = bytes | bytearray | memoryview


class CannotConnect(TransferError):
    """Nothing accepts connections at an address."""

    def __init__(self, message: str) -> None:
        super().__init__(message, cause=Cause.CONNECTION)


class HungUp(TransferError):
    """The peer closed the connection, or its process ended."""

    def __init__(self, message: str = "the peer hung up") -> None:
        super().__init__(message, cause=Cause.CONNECTION)


@wire.message("Refusal")
class Refusal(NamedTuple):
    """Names the limit that the prefiller has reached."""

    reason: bytes  # UTF-8, padded with spaces to REFUSAL_BYTES so that the size is known.


_SEALED_REFUSAL_BYTES = len(wire.seal(b"", Refusal(bytes(REFUSAL_BYTES))))


class TransferProgress:
    """The time at which a transfer last moved PROGRESS_BYTES. Several threads may add to it."""

    def __init__(self) -> None:
        self.time = time.monotonic()
        self._bytes = 0

    def add(self, count: int) -> None:
        self._bytes += count
        if self._bytes >= PROGRESS_BYTES:
            self._bytes = 0
            self.time = time.monotonic()


class Connection:
    """One end of an authenticated connection: a socket, and the current key of each direction.

    One thread at a time sends, and one receives. Any thread may call `hang_up`. Every send and
    receive raises TimeoutError once the peer has been stuck for `timeout` seconds.

    An address is a name that is new for every listener. For TCP, "@ip:port" follows the name.
    """

    def __init__(
        self,
        connection: socket.socket,
        address: str,
        secret: bytes,
        timeout: float,
        dialled: bool,
        authentication: Authentication | Tls | None = None,
        encrypt: bool = False,
    ) -> None:
        """Authenticate a connected socket, unless a finished `authentication` is given."""
        self._socket = connection
        self._timeout = timeout
        # While a transfer is split among connections, none is stuck as long as they move together.
        self.shared_progress: TransferProgress | None = None
        _set_socket_options(connection, timeout, dialled)
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN | select.POLLRDHUP)
        self._collected = b""  # What `receive_without_waiting` has of the next message.
        self._tls: Tls | None = None

        if authentication is None:
            authentication = begin_authentication(address, secret, dialled, encrypt)
            self._authenticate(authentication)
        if isinstance(authentication, Tls):
            self._tls = authentication
        self._send_key = authentication.send_key
        self._receive_key = authentication.receive_key
        # A refusal may replace any message, so its keys do not follow from those of the messages.
        self._first_send_key = self._send_key
        self._first_receive_key = self._receive_key

    @classmethod
    def dial(
        cls, address: str, secret: bytes, timeout: float, encrypt: bool = False
    ) -> "Connection":
        """Connect to a listener. A Unix socket stays within its host, and is never encrypted.

        This raises CannotConnect, WrongSecret, HungUp, TimeoutError, or a local limit's OSError.
        """
        _, host_port = split_address(address)
        encrypt = encrypt and bool(host_port)
        connected = _connect(address, timeout)
        try:
            return cls(connected, address, secret, timeout, dialled=True, encrypt=encrypt)
        except BaseException:
            connected.close()
            raise

    def frame(self, message: wire.Message) -> bytes:
        """Sign a message, and return bytes that must be written before any later message.

        A message that the peer polls for must begin a `write`, for the reason that tls.py gives.
        """
        self._send_key = derive(self._send_key, b"message")
        data = wire.seal(self._send_key, message)
        return len(data).to_bytes(LENGTH_BYTES, "little") + data

    def send(self, message: wire.Message, fd: int | None = None) -> None:
        """Send a signed message. On a Unix socket, a file descriptor may follow it."""
        self.write(self.frame(message))
        if fd is not None:
            self.expect(select.POLLOUT)
            socket.send_fds(self._socket, [b"\0"], [fd], socket.MSG_NOSIGNAL)

    def receive(self, kind: type[wire.T]) -> wire.T:
        """Return the next message, which must be of the given kind."""
        length = self._read(LENGTH_BYTES)
        body = self._read(_body_bytes(length))
        return self._unseal(kind, length, body)

    def receive_without_waiting(self, kind: type[wire.T]) -> wire.T | None:
        """Act as `receive`, but return None if some of the message has yet to come.

        The part that has come is kept for the next call, so do not mix this with other reads.
        """
        if not self._collect(LENGTH_BYTES):
            return None
        length = self._collected[:LENGTH_BYTES]
        if not self._collect(LENGTH_BYTES + _body_bytes(length)):
            return None
        body = self._collected[LENGTH_BYTES:]
        self._collected = b""
        return self._unseal(kind, length, body)

    def receive_fd(self) -> int:
        """Return the file descriptor that follows the last message. The caller closes it."""
        self.expect(select.POLLIN)
        _, fds, flags, _ = socket.recv_fds(self._socket, 1, 1)
        if flags & socket.MSG_CTRUNC:  # The kernel drops a descriptor for which there is no room.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if not fds:
            raise HungUp
        os.set_inheritable(fds[0], False)
        return fds[0]

    def refuse(self, reason: str) -> None:
        """Tell the peer of a limit that this process has reached, if that needs no waiting."""
        refusal = Refusal(reason.encode().ljust(REFUSAL_BYTES)[:REFUSAL_BYTES])
        data = memoryview(_REFUSAL_LENGTH + wire.seal(self._first_send_key, refusal))
        with contextlib.suppress(OSError, TransferError, MemoryError):
            if self._tls is not None:
                if not self._tls.is_between_records():
                    return
                data = self._tls.encrypt(data)
            self._socket.send(data, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def write(self, data: Buffer) -> None:
        """Send bytes with no length and no signature."""
        self._move_all(memoryview(data), self._send_some)

    def write_some(self, data: memoryview) -> int:
        """Send as many bytes as one short wait allows, and return how many that was.

        Whatever is sent next must begin with the rest of `data`.
        """
        count = _move(data, self._send_some)
        # TLS takes large data in pieces, and the socket has not been full yet.
        while self._tls is not None and self._tls.is_between_records() and count < len(data):
            count += _move(data[count:], self._send_some)
        return count

    def read_into(self, buffer: Buffer) -> None:
        """Fill the whole buffer with bytes that the peer sent with `write`."""
        view = memoryview(buffer)
        try:
            self._move_all(view, self._receive_some)
        except HungUp:
            if view[:LENGTH_BYTES] != _REFUSAL_LENGTH:
                raise
            sealed = view[LENGTH_BYTES:][:_SEALED_REFUSAL_BYTES]
            raise self._refusal_error(bytes(sealed)) from None

    def ready(self, event: int, seconds: float) -> bool:
        """Wait up to `seconds` for POLLIN or POLLOUT, or a hang-up. Return whether one came."""
        if event == select.POLLIN and self._has_plaintext():
            return True
        poll = select.poll()
        poll.register(self._socket, event)
        return bool(poll.poll(seconds * 1000))

    def expect(self, event: int) -> None:
        """Wait as `ready` does, for as long as the peer is not stuck."""
        began = time.monotonic()
        while not self.ready(event, self._timeout / CHECKS_PER_TIMEOUT):
            moved = self.shared_progress.time if self.shared_progress else began
            if time.monotonic() - max(began, moved) > self._timeout and not self.ready(event, 0):
                raise TimeoutError

    def wait(self) -> bool:
        """Wait, with no deadline, for the peer to send. Return False if it hangs up instead."""
        if not self._has_plaintext():
            self._poll.poll()
        return self.has_data()

    def alive(self) -> bool:
        """Return False if the peer is known to have hung up. This never waits."""
        ready = self._poll.poll(0)
        if not ready:
            return True
        ((_, events),) = ready
        # Bytes that are never read, such as a Refusal, must not hide the hang-up behind them.
        return not events & _HANG_UP_EVENTS and self.has_data()

    def has_data(self) -> bool:
        """Tell data from a hang-up, after a poll has found the socket readable."""
        if self._has_plaintext():
            return True
        if short_calls.receive(self._socket, memoryview(bytearray(1)), socket.MSG_PEEK):
            return True
        try:
            return bool(self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except BlockingIOError:  # The thread that receives has taken the data since the poll.
            return True
        except OSError:
            return False

    def fileno(self) -> int:
        return self._socket.fileno()

    def hang_up(self) -> None:
        """End every wait on this connection, at both ends."""
        hang_up(self._socket)

    def close(self) -> None:
        self.hang_up()  # Closing alone would not tell the peer if a forked child holds the socket.
        self._socket.close()

    @property
    def encrypted(self) -> bool:
        return self._tls is not None

    def _has_plaintext(self) -> bool:
        return self._tls is not None and self._tls.has_plaintext

    def _authenticate(self, authentication: Authentication | Tls) -> None:
        self.write(authentication.greeting)
        while authentication.missing:
            answer = authentication.take(self._read(authentication.missing))
            if answer:
                self.write(answer)

    def _unseal(self, kind: type[wire.T], length: bytes, body: bytes) -> wire.T:
        if length == _REFUSAL_LENGTH:
            raise self._refusal_error(body)
        self._receive_key = derive(self._receive_key, b"message")
        return wire.unseal(self._receive_key, kind, body)

    def _refusal_error(self, sealed: bytes) -> TransferError:
        try:
            refusal = wire.unseal(self._first_receive_key, Refusal, sealed)
        except TransferError:  # Bulk bytes can look like the start of a refusal.
            return HungUp()
        reason = refusal.reason.decode(errors="replace").rstrip()
        return TransferError(f"the prefiller has reached a limit: {reason}", cause=Cause.PEER_LIMIT)

    def _read(self, size: int) -> bytes:
        data = bytearray(size)
        self.read_into(data)
        return bytes(data)

    def _collect(self, size: int) -> bool:
        """Take what has come of a message's first `size` bytes, and return whether all have."""
        missing = size - len(self._collected)
        if missing > 0:
            buffer = memoryview(bytearray(missing))
            count = _move(buffer, partial(self._receive_some, flags=socket.MSG_DONTWAIT))
            self._collected += buffer[:count]
        return len(self._collected) >= size

    def _send_some(self, data: memoryview) -> int:
        if self._tls is not None:
            return self._tls.send_some(data, self._send_on_socket)
        return self._send_on_socket(data)

    def _receive_some(self, buffer: memoryview, flags: int = socket.MSG_WAITALL) -> int:
        if self._tls is not None:
            return self._tls.receive_some(buffer, partial(self._receive_on_socket, flags=flags))
        return self._receive_on_socket(buffer, flags)

    def _send_on_socket(self, data: memoryview) -> int:
        return short_calls.send(self._socket, data) or self._socket.send(data, socket.MSG_NOSIGNAL)

    def _receive_on_socket(self, buffer: memoryview, flags: int) -> int:
        count = short_calls.receive(self._socket, buffer)
        return count or self._socket.recv_into(buffer, 0, flags)

    def _move_all(self, rest: memoryview, move_some: Callable[[memoryview], int]) -> None:
        """Send or receive all of `rest`. The deadline starts anew after every PROGRESS_BYTES."""
        began = time.monotonic()
        progress = self.shared_progress or TransferProgress()
        while rest:
            # The clock is read before the attempt. If it was this process that was frozen, the
            # peer then still gets one more chance.
            now = time.monotonic()
            count = _move(rest, move_some)
            progress.add(count)
            rest = rest[count:]
            if rest and now - max(began, progress.time) > self._timeout:
                raise TimeoutError


def begin_authentication(
    address: str, secret: bytes, dialled: bool, encrypt: bool
) -> Authentication | Tls:
    """Return one end's handshake. Both ends must agree on `encrypt`."""
    if encrypt:
        return Tls(address, secret, dialled)
    return Authentication(address, secret, dialled)


def split_address(address: str) -> tuple[str, str]:
    """Return a listener's name and its "ip:port", which is empty for a Unix socket."""
    name, _, host_port = address.partition("@")
    return name, host_port


def hang_up(connection: socket.socket) -> None:
    """End every wait on a socket, at both ends. The socket may already be closed."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _body_bytes(length: bytes) -> int:
    """Return how many bytes follow the length with which a message or a refusal begins."""
    if length == _REFUSAL_LENGTH:
        return _SEALED_REFUSAL_BYTES
    size = int.from_bytes(length, "little")
    if size > wire.MAX_BYTES:
        raise TransferError(f"the peer sent a message of {size} bytes")
    return size


def _move(data: memoryview, move_some: Callable[[memoryview], int]) -> int:
    try:
        count = move_some(data)
    except BlockingIOError:  # Nothing could move, at once or within the kernel's short timeout.
        return 0
    except ConnectionError:
        raise HungUp from None
    if not count:
        raise HungUp
    return count


def _connect(address: str, timeout: float) -> socket.socket:
    name, host_port = split_address(address)
    try:
        return sockets.dial(host_port, timeout) if host_port else sockets.dial_unix(name, timeout)
    except TimeoutError:
        raise TimeoutError(f"{host_port or name} takes no connection") from None
    except OSError as error:
        if cause_of(error) == Cause.LOCAL_LIMIT:
            raise
        if host_port:
            raise CannotConnect(f"cannot connect to {host_port}: {error.strerror}") from None
        raise CannotConnect(
            "the prefiller is on another host or network namespace, or is gone"
        ) from None


def _set_socket_options(connection: socket.socket, timeout: float, dialled: bool) -> None:
    # The socket uses the kernel's timeouts and not Python's, which would make it non-blocking.
    # A whole chunk is then one system call, made without the GIL.
    connection.setblocking(True)
    seconds = timeout / CHECKS_PER_TIMEOUT
    if not dialled:
        seconds = min(seconds, TURN_CHECK_SECONDS)
    sockets.set_kernel_timeout(connection, seconds)
    if connection.family == socket.AF_UNIX:
        return
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Keep-alive probes end an idle connection whose peer's host has vanished.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, KEEPALIVE_PROBES)
