"""Redis or Valkey, as one server or a cluster.

It uses redis-py's connections but not its clients, which copy each value several times, quote
commands in their errors, and wait for one frozen node after another.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from redis import exceptions
from redis.crc import REDIS_CLUSTER_HASH_SLOTS as SLOTS
from redis.crc import key_slot

from kvconn.config.urls import Location
from kvconn.errors import StoreError
from kvconn.store.backends.base import PREFIX, DirectAccess, key_of, name_of
from kvconn.store.backends.redis.connections import Failure, Links, Node, Request, reply_of
from kvconn.store.backends.redis.errors import cause_of, check_certificates

REDIRECTS = 4
T = TypeVar("T")


class RedisStore:
    """Stamps go unused, as the server keeps its own clock. Every command is safe to repeat."""

    batched = False
    direct: DirectAccess | None = None

    def __init__(self, location: Location, timeout: float) -> None:
        self._location, self._timeout = location, timeout
        self._seed = location.host, location.port
        self._links = Links(location, timeout)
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

    def release_storage(self) -> None:
        """The server keeps nothing but the entries."""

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
            except Failure as failure:
                self._distrust(failure.node)
                cause = cause_of(failure, self._location, self._timeout)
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
            Request(owners[key_slot(command[1].encode(), len(owners))], command)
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
                    again += [Request(request.node, ("ASKING",)), request]
            if not again:
                break
            self._links.exchange(again)
        return [reply_of(request) for request in requests]

    def _survey(self) -> list[Node]:
        """Learn who owns each slot. A single server has one slot."""
        check_certificates(self._location.settings)
        patience = time.monotonic() + self._timeout / 2
        *others, last = self._nodes
        for node in others:
            try:
                return self._ask_owners(node)
            except Failure:
                if time.monotonic() > patience:
                    raise
                self._distrust(node)
        return self._ask_owners(last)

    def _ask_owners(self, node: Node) -> list[Node]:
        slots, hello = Request(node, ("CLUSTER", "SLOTS")), Request(node, ("HELLO", "2"))
        self._links.exchange([slots, hello])  # no ACL can forbid HELLO, which names the mode
        clustered = isinstance(hello.reply, list) and b"cluster" in hello.reply
        owners, nodes = [self._seed], [self._seed]
        if clustered or node != self._seed or not isinstance(slots.reply, Exception):
            owners = [node] * SLOTS  # it will say what is wrong with a slot that nobody owns
            try:
                for first, last, *servers in reply_of(slots):
                    shard = [
                        ((host or b"").decode() or node[0], port) for host, port, *_ in servers
                    ]
                    owners[first : last + 1] = [shard[0]] * (last + 1 - first)
                    nodes += shard
            except (TypeError, ValueError):
                raise Failure(node, exceptions.InvalidResponse()) from None
        self._nodes = list(dict.fromkeys([node, *nodes]))
        self._owners = owners
        return owners

    def _scan(self, node: Node, cursor: bytes) -> tuple[bytes, list[tuple[bytes, int]]]:
        scan = Request(
            node, ("SCAN", cursor, "MATCH", PREFIX + "*", "COUNT", "1000", "TYPE", "string")
        )
        self._links.exchange([scan])
        cursor, names = reply_of(scan)
        keys = [key for name in names if (key := key_of(name.decode("latin-1")))]
        sizes = [Request(node, ("STRLEN", name_of(key))) for key in keys]
        # A listing is no use of an entry. Servers before 7.2 refuse to be told so.
        on, off = (Request(node, ("CLIENT", "NO-TOUCH", state)) for state in ("ON", "OFF"))
        self._links.exchange([on, *sizes, off])
        return cursor, [
            (key, size.reply)
            for key, size in zip(keys, sizes, strict=True)
            if not isinstance(size.reply, exceptions.AskError) and reply_of(size)
        ]


def _broken(error: Exception) -> bool:
    return type(error) is exceptions.ConnectionError or isinstance(error, OSError)
