"""Redis or Valkey, as one server or a cluster.

It uses redis-py's connections but not its clients, which copy each value several times, quote
commands in their errors, and wait for one frozen node after another.
"""

import os
import re
import socket
import ssl
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from io import BufferedReader
from typing import Any, TypeVar, cast

from redis import exceptions
from redis.connection import Connection, DefaultParser, PythonRespSerializer, SSLConnection
from redis.crc import REDIS_CLUSTER_HASH_SLOTS as SLOTS
from redis.crc import key_slot

from kvconn.errors import StoreError
from kvconn.locations import PASSWORD_VARIABLE, Location
from kvconn.stores.names import PREFIX, key_of, name_of

REDIRECTS = 4

Node = tuple[str, int]
T = TypeVar("T")

# redis-py 6 packs commands with hiredis, which copies values. This one sends them where they lie.
_PACKER = PythonRespSerializer(
    1 << 16,
    lambda x: str(x).encode(errors="surrogateescape") if isinstance(x, str | int) else x,
)

_CAUSES: dict[type[Exception], str] = {
    exceptions.OutOfMemoryError: "it is full; set its maxmemory-policy to allkeys-lru",
    exceptions.ReadOnlyError: "it is a read-only replica; give the primary's address",
    exceptions.MasterDownError: "it is a replica that has lost its primary",
    exceptions.ClusterDownError: "the cluster is down",
    exceptions.AskError: "the cluster's nodes disagree on which has a key",
    exceptions.BusyLoadingError: "it is still loading its data",
    exceptions.InvalidResponse: "it does not speak the Redis protocol; check the port",
    exceptions.NoPermissionError: (
        f"its ACL refuses the user; allow ~{PREFIX}* +get +set +strlen +del +scan +select"
        " +cluster|slots +asking"
    ),
}
# These have no class of their own in redis-py.
_REPLIES = {
    "without any password": "it takes no password; leave it out",
    "max number of clients": "it has too many clients; raise its maxclients",
    "DB index is out of range": "it has no such database",
    "not allowed in cluster mode": "a cluster has only database 0; leave the number out",
    "protected mode": "it is in protected mode; give it a password",
    "MISCONF": "it cannot save to its disk, so it refuses writes; turn its persistence off",
}


@dataclass(repr=False)
class _Request:
    node: Node
    command: tuple[Any, ...]
    buffer: memoryview | None = None
    reply: Any = None  # or the error that the node gave


class _Failure(Exception):
    """Never leaves this module: a server's error may quote the password or a value."""

    def __init__(self, node: Node, error: Exception, name: str = "") -> None:
        self.node, self.error, self.name = node, error, name


class RedisStore:
    """Stamps go unused, as the server keeps its own clock. Every command is safe to repeat."""

    batched = False

    def __init__(self, location: Location, timeout: float) -> None:
        self._location, self._timeout = location, timeout
        self._seed = location.host, location.port
        self._links = _Links(location, timeout)
        self._owners: list[Node] | None = None  # by slot; None until asked, and after a failure
        self._nodes = [self._seed]  # whom to ask, with those that failed lately last

    def find(self, keys: Sequence[bytes], stamps: Sequence[int]) -> list[bool]:
        # EXISTS would not count as a use. Tails go first, so that they are evicted first.
        sizes = self._run([("STRLEN", name_of(key)) for key in reversed(keys)])
        return [bool(size) for size in reversed(sizes)]

    def get(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[int | None]:
        return self._run([("GET", name_of(key)) for key in keys], buffers)

    def put(
        self, keys: Sequence[bytes], values: Sequence[memoryview], stamps: Sequence[int]
    ) -> None:
        self._run([("SET", name_of(key), value) for key, value in zip(keys, values, strict=True)])

    def delete(self, keys: Sequence[bytes]) -> None:
        self._run([("DEL", name_of(key)) for key in keys])

    def entries(self) -> Iterator[tuple[bytes, int]]:
        seen = set()  # SCAN may repeat itself
        for node in set(self._reported(self._survey)):
            cursor = None
            while cursor != b"0":
                cursor, sizes = self._reported(partial(self._scan, node, cursor or b"0"))
                for key, size in sizes:
                    if key not in seen:
                        seen.add(key)
                        yield key, size

    def pin(self, memory: memoryview) -> None:
        """Any memory will do."""

    def close(self) -> None:
        self._links.close()

    def _run(
        self, commands: list[tuple[Any, ...]], buffers: Sequence[memoryview] | None = None
    ) -> list[Any]:
        return self._reported(partial(self._route, commands, buffers)) if commands else []

    def _reported(self, work: Callable[[], T]) -> T:
        """Try once more if a connection broke at once: it may have died while idle."""
        patience = time.monotonic() + self._timeout / 2
        for _ in range(2):
            try:
                return work()
            except _Failure as failure:
                self._distrust(failure.node)
                cause = _cause(failure, self._location, self._timeout)
                if failure.node != self._seed:
                    cause = "at its node {}:{}, {}".format(*failure.node, cause)
                if not _broken(failure.error) or time.monotonic() > patience:
                    break
        raise StoreError(cause)  # out here, it has no __context__

    def _distrust(self, node: Node) -> None:
        self._owners = None
        self._nodes = sorted(self._nodes, key=node.__eq__)
        # Other idle connections may be dead too, and after a fail-over a name may lead elsewhere.
        self._links.drop_idle()

    def _route(
        self, commands: list[tuple[Any, ...]], buffers: Sequence[memoryview] | None
    ) -> list[Any]:
        owners = self._owners or self._survey()
        requests = [
            _Request(owners[key_slot(command[1].encode(), len(owners))], command)
            for command in commands
        ]
        if buffers is not None:
            for request, buffer in zip(requests, buffers, strict=True):
                request.buffer = buffer
        self._links.exchange(requests)
        for _ in range(REDIRECTS):
            again = []
            for request in requests:
                if isinstance(request.reply, exceptions.AskError):  # MovedError is one too
                    if isinstance(request.reply, exceptions.MovedError):
                        self._owners = None
                    request.node = request.reply.host or request.node[0], request.reply.port
                    again += [_Request(request.node, ("ASKING",)), request]
            if not again:
                break
            self._links.exchange(again)
        return [_reply(request) for request in requests]

    def _survey(self) -> list[Node]:
        """Learn who owns each slot. A single server has one slot."""
        _check_certificates(self._location.settings)
        patience = time.monotonic() + self._timeout / 2
        *others, last = self._nodes
        for node in others:
            try:
                return self._ask_owners(node)
            except _Failure:
                if time.monotonic() > patience:
                    raise
                self._distrust(node)
        return self._ask_owners(last)

    def _ask_owners(self, node: Node) -> list[Node]:
        slots, hello = _Request(node, ("CLUSTER", "SLOTS")), _Request(node, ("HELLO", "2"))
        self._links.exchange([slots, hello])  # no ACL can forbid HELLO, which names the mode
        clustered = isinstance(hello.reply, list) and b"cluster" in hello.reply
        owners, nodes = [self._seed], [self._seed]
        if clustered or node != self._seed or not isinstance(slots.reply, Exception):
            owners = [node] * SLOTS  # it will say what is wrong with a slot that nobody owns
            try:
                for first, last, *servers in _reply(slots):
                    shard = [
                        ((host or b"").decode() or node[0], port) for host, port, *_ in servers
                    ]
                    owners[first : last + 1] = [shard[0]] * (last + 1 - first)
                    nodes += shard
            except (TypeError, ValueError):
                raise _Failure(node, exceptions.InvalidResponse()) from None
        self._nodes = list(dict.fromkeys([node, *nodes]))
        self._owners = owners
        return owners

    def _scan(self, node: Node, cursor: bytes) -> tuple[bytes, list[tuple[bytes, int]]]:
        scan = _Request(
            node, ("SCAN", cursor, "MATCH", PREFIX + "*", "COUNT", "1000", "TYPE", "string")
        )
        self._links.exchange([scan])
        cursor, names = _reply(scan)
        keys = [key for name in names if (key := key_of(name.decode("latin-1")))]
        sizes = [_Request(node, ("STRLEN", name_of(key))) for key in keys]
        # A listing is no use of an entry. Servers before 7.2 refuse to be told so.
        on, off = (_Request(node, ("CLIENT", "NO-TOUCH", state)) for state in ("ON", "OFF"))
        self._links.exchange([on, *sizes, off])
        return cursor, [
            (key, size.reply)
            for key, size in zip(keys, sizes, strict=True)
            if not isinstance(size.reply, exceptions.AskError) and _reply(size)
        ]


class _Links:
    """Connections to nodes. One that is in use belongs to its thread alone."""

    def __init__(self, location: Location, timeout: float) -> None:
        self._location, self._timeout = location, timeout
        self._idle: dict[Node, list[Connection]] = {}
        self._closed = False

    def exchange(self, requests: list[_Request]) -> None:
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
            raise _Failure(node, error) from None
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


def _receive(link: Connection, batch: list[_Request]) -> None:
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


def _reply(request: _Request) -> Any:
    if isinstance(request.reply, Exception):
        raise _Failure(request.node, request.reply, request.command[1])
    return request.reply


def _broken(error: Exception) -> bool:
    return type(error) is exceptions.ConnectionError or isinstance(error, OSError)


def _check_certificates(settings: dict[str, str]) -> None:
    """redis-py reports a bad file as it does a bad connection."""
    authority, certificate, key = (
        settings.get(name) for name in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
    )
    try:
        if authority is not None:
            what = "ssl_ca_certs; give a readable PEM file"
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(authority)
        if certificate is not None or key is not None:
            what = "ssl_certfile and ssl_keyfile; give a PEM certificate and its unencrypted key"
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(certificate or "", key, "")
    except (OSError, ValueError):
        raise StoreError(f"cannot load {what}") from None


def _cause(failure: _Failure, location: Location, timeout: float) -> str:
    error, text = failure.error, str(failure.error)
    for words, cause in _REPLIES.items():
        if words in text:
            return cause
    for kind, cause in _CAUSES.items():
        if isinstance(error, kind):
            return cause
    if isinstance(error, exceptions.AuthenticationError):
        if location.password:
            return "it refuses the user or the password"
        return f"it needs a password; put it in the URL or in {PASSWORD_VARIABLE}"
    if text.startswith("WRONGTYPE"):
        return f"its key {failure.name} is not a string; delete that key"
    if isinstance(error, exceptions.ResponseError):
        # A server puts quotes around what it repeats of a command, so stop at the first.
        words = re.split(r"[^\w /-]", text.replace(location.password or "'", "'"))[0]
        return f'it answered "{words[:80].strip()}"'
    return _network_cause(error, location.scheme == "rediss", timeout)


def _network_cause(error: Exception, tls: bool, timeout: float) -> str:
    # redis-py wraps the system's errors in its own.
    root = error.__context__ if isinstance(error, exceptions.RedisError) else error
    if isinstance(error, exceptions.TimeoutError | TimeoutError):
        hint = "; if it has no TLS, use redis://" if "handshake" in str(root) else ""
        return f"it did not answer within {timeout:g} s{hint}"
    if isinstance(root, ConnectionRefusedError):
        return "it refuses connections; check that it is running"
    if isinstance(root, socket.gaierror | UnicodeError):
        return "its host name does not resolve"
    if isinstance(root, ssl.SSLCertVerificationError):
        reason = root.verify_message.rstrip(".")
        return f"its certificate is not trusted ({reason}); check the host and ssl_ca_certs"
    if isinstance(root, ssl.SSLError) and root.reason == "WRONG_VERSION_NUMBER":
        return "it does not speak TLS; check the port, or use redis://"
    if isinstance(root, OSError) and not isinstance(root, ConnectionError | ssl.SSLError):
        return (root.strerror or "the connection failed").lower()
    if tls:
        return "it hung up; if it needs a client certificate, check ssl_certfile and ssl_keyfile"
    return "it hung up; if it needs TLS, use rediss://"
