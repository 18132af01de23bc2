"""Sending commands to Redis nodes and reading their replies, without copying any value."""

import os
import re
import socket
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedIOBase, BufferedReader
from typing import Any, NamedTuple, cast

from redis import exceptions
from redis.connection import Connection, DefaultParser, PythonRespSerializer, SSLConnection

from kvconn.config.urls import Location
from kvconn.store.backends.progress import note_progress
from kvconn.store.backends.redis.stream import MovingStream

MAX_JOINED_BYTES = 1 << 16  # A larger value is sent from where it lies.
MAX_LINE_BYTES = 1 << 16

_CRLF = b"\r\n"
_NULL_REPLY = b"$-1\r\n"
_VALUE_HEADER = re.compile(rb"\$\d{1,10}\r\n")

Argument = str | int | bytes | memoryview
Arguments = tuple[Argument, ...]  # A command's name, and then its arguments.


class RedisNode(NamedTuple):
    host: str
    port: int


class NodeError(Exception):
    """An error from one node, or from the connection to it.

    It never leaves this package, because a server's error may quote the password or a value.
    """

    def __init__(
        self, node: RedisNode, error: Exception, command: "RedisCommand | None" = None
    ) -> None:
        self.node = node
        self.error = error
        self.key_name = command.args[1] if command and len(command.args) > 1 else ""
        self.value_bytes = command.value_bytes if command else 0

    @property
    def connection_broke(self) -> bool:
        # The subclasses of redis-py's ConnectionError are refusals, such as a wrong password.
        return type(self.error) is exceptions.ConnectionError or isinstance(self.error, OSError)


@dataclass(repr=False)  # A repr would show the value.
class RedisCommand:
    """A command for one node, and later its reply. It belongs to the thread that made it."""

    node: RedisNode
    args: Arguments
    buffer: memoryview | None = None  # Where a GET puts its value. Its reply is then the size.
    reply: Any = None  # An exception, if the node answered with an error.

    @property
    def value_bytes(self) -> int:
        """The size of the value that the command sends, or 0."""
        return sum(value.nbytes for value in self.args if isinstance(value, memoryview))

    @property
    def moves_value(self) -> bool:
        return self.buffer is not None or self.value_bytes > 0

    def result(self) -> Any:
        """Return the reply, or raise NodeError if the reply is an error."""
        if isinstance(self.reply, Exception):
            raise NodeError(self.node, self.reply, self)
        return self.reply


class NodeConnections:
    """The idle connections to each node. Any thread may use it.

    A thread takes a connection out for as long as it needs it, so there is no lock.
    """

    def __init__(self, location: Location, timeout: float) -> None:
        self._location = location
        self._timeout = timeout
        self._idle: dict[RedisNode, list[Connection]] = {}
        self._closed = False

    def exchange(self, commands: Sequence[RedisCommand]) -> None:
        """Send the commands and fill in their replies, or raise NodeError if a connection fails.

        Every node gets its commands before any reply is read, so the nodes work at the same time.
        """
        batches: dict[RedisNode, list[RedisCommand]] = defaultdict(list)
        for command in commands:
            batches[command.node].append(command)
        busy: dict[RedisNode, Connection] = {}
        try:
            for node, batch in batches.items():
                connection = self._take(node)
                busy[node] = connection
                _send(connection, batch, self._timeout)
            for node, batch in batches.items():
                _read_replies(busy[node], batch, self._timeout)
                self._idle.setdefault(node, []).append(busy.pop(node))
        except (exceptions.RedisError, OSError, ValueError) as error:
            largest = max(batches[node], key=lambda command: command.value_bytes)
            raise NodeError(node, error, largest) from None
        finally:
            for connection in busy.values():  # These still have replies on the way.
                connection.disconnect()
            if self._closed:
                self.drop_idle()

    def drop_idle(self) -> None:
        for idle in list(self._idle.values()):
            with suppress(IndexError):  # Other threads take from the list too.
                while True:
                    idle.pop().disconnect()

    def close(self) -> None:
        """Close the idle connections. One that is in use is closed when its exchange ends."""
        self._closed = True
        self.drop_idle()

    def _take(self, node: RedisNode) -> Connection:
        with suppress(LookupError):
            connection = self._idle[node].pop()
            if connection.pid == os.getpid():  # After a fork, it would be the parent's.
                return connection
        return self._new_connection(node)

    def _new_connection(self, node: RedisNode) -> Connection:
        """Return a connection that connects when it is first used."""
        location = self._location
        settings: dict[str, Any] = {
            "host": node.host,
            "port": node.port,
            "db": location.database,
            "username": location.user,
            "password": location.password,
            "protocol": 2,
            "socket_timeout": self._timeout,
            "socket_connect_timeout": self._timeout,
            "socket_keepalive": True,
            "command_packer": _PACKER,
        }
        if location.scheme == "redis":
            return Connection(**settings)
        settings |= location.settings
        # Without ssl_password, OpenSSL would ask at the terminal for an encrypted key's password.
        return SSLConnection(ssl_check_hostname=True, ssl_password="", **settings)


def _encode(argument: Argument) -> bytes | memoryview:
    if isinstance(argument, str | int):
        return str(argument).encode(errors="surrogateescape")
    return argument


# By default redis-py 6 packs commands with hiredis, which copies each value.
_PACKER = PythonRespSerializer(MAX_JOINED_BYTES, _encode)


def _send(connection: Connection, batch: Sequence[RedisCommand], timeout: float) -> None:
    packed = connection.pack_commands([command.args for command in batch])
    if not batch[-1].value_bytes:
        connection.send_packed_command(packed)
        return
    # redis-py would use `sendall`, whose timeout is for the whole value and not for a pause.
    connection.connect()
    with MovingStream(cast(socket.socket, connection._sock), timeout) as stream:
        for piece in packed:
            stream.write(piece)


def _read_replies(connection: Connection, batch: Sequence[RedisCommand], timeout: float) -> None:
    if batch[-1].moves_value:  # The batch may begin with ASKING, which moves none.
        # redis-py's parsers would copy each value three times while they hold the GIL.
        raw_stream = MovingStream(cast(socket.socket, connection._sock), timeout)
        with BufferedReader(raw_stream) as stream:
            for command in batch:
                command.reply = _read_value(stream, command.buffer)
        return
    for command in batch:
        try:
            command.reply = connection.read_response()
        except exceptions.ResponseError as error:
            # The traceback would refer to this frame, and that cycle would keep the values alive.
            command.reply = error.with_traceback(None)
        note_progress()


def _read_value(stream: BufferedIOBase, buffer: memoryview | None) -> int | Exception | None:
    """Read the reply to a GET into `buffer`, and return the value's size or the server's error.

    Return None for an absent key, and for the reply to a SET or an ASKING, which have no buffer.
    """
    line = stream.readline(MAX_LINE_BYTES)
    if not line.endswith(_CRLF):
        raise exceptions.ConnectionError()
    if line.startswith(b"-"):
        return DefaultParser.parse_error(line[1:-2].decode(errors="replace"))
    if buffer is None or line == _NULL_REPLY:
        return None
    if not _VALUE_HEADER.fullmatch(line):
        raise exceptions.InvalidResponse()
    size = int(line[1:])
    received = stream.readinto(buffer[:size])
    to_skip = size - received + len(_CRLF)  # This includes what does not fit into the buffer.
    if len(stream.read(to_skip)) < to_skip:
        raise exceptions.ConnectionError()
    return size
