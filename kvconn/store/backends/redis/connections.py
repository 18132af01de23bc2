"""Connections to the nodes, and commands and replies on them."""

import os
import re
import socket
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedReader
from typing import Any, cast

from redis import exceptions
from redis.connection import Connection, DefaultParser, PythonRespSerializer, SSLConnection

from kvconn.config.urls import Location

Node = tuple[str, int]

# redis-py 6 packs commands with hiredis, which copies values. This one sends them where they lie.
_PACKER = PythonRespSerializer(
    1 << 16,
    lambda x: str(x).encode(errors="surrogateescape") if isinstance(x, str | int) else x,
)


@dataclass(repr=False)
class Request:
    node: Node
    command: tuple[Any, ...]
    buffer: memoryview | None = None
    reply: Any = None  # or the error that the node gave


class Failure(Exception):
    """Never leaves this package: a server's error may quote the password or a value."""

    def __init__(self, node: Node, error: Exception, name: str = "") -> None:
        self.node, self.error, self.name = node, error, name


class Links:
    """Connections to nodes. One that is in use belongs to its thread alone."""

    def __init__(self, location: Location, timeout: float) -> None:
        self._location, self._timeout = location, timeout
        self._idle: dict[Node, list[Connection]] = {}
        self._closed = False

    def exchange(self, requests: list[Request]) -> None:
        """Fill in the replies. All nodes are sent theirs before any is waited for."""
        batches, busy = defaultdict(list), {}
        for request in requests:
            batches[request.node].append(request)
        try:
            for node, batch in batches.items():
                link = busy[node] = self._take(node)
                link.send_packed_command(link.pack_commands([r.command for r in batch]))
            for node, batch in batches.items():
                _receive(busy[node], batch)
                self._idle.setdefault(node, []).append(busy.pop(node))
        except (exceptions.RedisError, OSError, ValueError) as error:
            raise Failure(node, error) from None
        finally:
            for link in busy.values():
                link.disconnect()
            if self._closed:
                self.drop_idle()

    def drop_idle(self) -> None:
        for idle in list(self._idle.values()):
            with suppress(IndexError):  # other threads take from it too
                while True:
                    idle.pop().disconnect()

    def close(self) -> None:
        self._closed = True
        self.drop_idle()

    def _take(self, node: Node) -> Connection:
        with suppress(LookupError):
            link = self._idle[node].pop()
            if link.pid == os.getpid():  # or it is a parent's, from before a fork
                return link
        location = self._location
        settings: dict[str, Any] = {
            "host": node[0],
            "port": node[1],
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
        # Without ssl_password, OpenSSL would ask at the terminal for that of an encrypted key.
        settings |= location.settings
        return SSLConnection(ssl_check_hostname=True, ssl_password="", **settings)


def _receive(link: Connection, batch: list[Request]) -> None:
    if batch[-1].buffer is None:
        for request in batch:
            try:
                request.reply = link.read_response()
            except exceptions.ResponseError as error:
                request.reply = error.with_traceback(None)
    else:
        # redis-py's parsers would copy a value three times, holding the GIL.
        with cast(socket.socket, link._sock).makefile("rb") as stream:
            for request in batch:
                request.reply = _read_into(stream, request.buffer)


def _read_into(stream: BufferedReader, buffer: memoryview | None) -> int | Exception | None:
    """Read the reply to a GET, or to the ASKING before it."""
    line = stream.readline(1 << 16)
    if not line.endswith(b"\r\n"):
        raise exceptions.ConnectionError()
    if line.startswith(b"-"):
        return DefaultParser.parse_error(line[1:-2].decode(errors="replace"))
    if buffer is None or line == b"$-1\r\n":
        return None
    if not re.fullmatch(rb"\$\d{1,10}\r\n", line):
        raise exceptions.InvalidResponse()
    size = int(line[1:])
    rest = size + 2 - stream.readinto(buffer[:size])
    if len(stream.read(rest)) < rest:
        raise exceptions.ConnectionError()
    return size


def reply_of(request: Request) -> Any:
    if isinstance(request.reply, Exception):
        raise Failure(request.node, request.reply, request.command[1])
    return request.reply
