"""The `redis://` and `rediss://` backend, for one Redis or Valkey server or for a cluster.

It uses redis-py's connections but not its clients. Those copy each value several times, quote
commands in their errors, and wait for one frozen node after another.

A cluster divides its keys among hash slots, and each slot belongs to one node. A single server is
treated as a cluster that has one slot.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from redis import exceptions
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from kvconn.config.urls import Location
from kvconn.errors import StoreError
from kvconn.store.backends.base import NAME_PREFIX, DirectAccess, key_of, name_of
from kvconn.store.backends.redis.connections import (
    Arguments,
    NodeConnections,
    NodeError,
    RedisCommand,
    RedisNode,
)
from kvconn.store.backends.redis.errors import check_certificates, explain
from kvconn.store.header import NEVER, expiry_of

MAX_REDIRECTS = 4
SCAN_COUNT = 1000
END_CURSOR = b"0"  # SCAN starts from this cursor, and returns it once it has finished.

T = TypeVar("T")


class _ScanPage(NamedTuple):
    """The entries that one SCAN found, and the cursor for the next one."""

    cursor: bytes
    sizes: dict[bytes, int]


class RedisStore:
    """The connections to the nodes, and which node owns each slot. Any thread may use it.

    Access times are ignored, because the server keeps its own. Every command is safe to repeat.
    """

    batched = False
    direct: DirectAccess | None = None

    def __init__(self, location: Location, timeout: float) -> None:
        self._location = location
        self._timeout = timeout
        self._url_node = RedisNode(location.host, location.port)
        self._connections = NodeConnections(location, timeout)
        self._slot_owners: list[RedisNode] | None = None  # None at first, and after a failure.
        self._known_nodes = [self._url_node]  # Those that have failed lately come last.

    def find(self, keys: Sequence[bytes], access_times: Sequence[int]) -> list[bool]:
        # EXISTS would not count as a use. The tail is used first, so that it is evicted first.
        sizes = self._run([("STRLEN", name_of(key)) for key in reversed(keys)])
        return [bool(size) for size in reversed(sizes)]

    def get(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[int | None]:
        return self._run([("GET", name_of(key)) for key in keys], buffers)

    def put(
        self, keys: Sequence[bytes], values: Sequence[memoryview], access_times: Sequence[int]
    ) -> None:
        self._run([_set_arguments(key, value) for key, value in zip(keys, values, strict=True)])

    def delete(self, keys: Sequence[bytes]) -> None:
        self._run([("DEL", name_of(key)) for key in keys])

    def entries(self) -> Iterator[tuple[bytes, int]]:
        seen = set()  # SCAN may return a key more than once.
        for node in set(self._with_retry(self._discover_owners)):
            for key, size in self._entries_of(node):
                if key not in seen:
                    seen.add(key)
                    yield key, size

    def release_storage(self) -> None:
        """Do nothing, because the server keeps only the entries."""

    def pin(self, memory: memoryview) -> None:
        """Do nothing, because a socket can be read into any memory."""

    def close(self) -> None:
        self._connections.close()

    def _run(
        self, arguments: Sequence[Arguments], buffers: Sequence[memoryview] | None = None
    ) -> list[Any]:
        """Run commands whose first argument is an entry's name, and return their replies."""
        if not arguments:
            return []
        return self._with_retry(partial(self._send_to_owners, arguments, buffers))

    def _with_retry(self, work: Callable[[], T]) -> T:
        """Run `work`, and turn its failure into a StoreError.

        If a connection breaks early, it may have died while idle, so `work` gets a second try.
        """
        retry_deadline = time.monotonic() + self._timeout / 2
        for _ in range(2):
            try:
                return work()
            except NodeError as failed:
                self._note_failure(failed.node)
                message, cause = explain(failed, self._location, self._timeout)
                if failed.node != self._url_node:
                    message = f"at its node {failed.node.host}:{failed.node.port}, {message}"
                if not failed.connection_broke or time.monotonic() > retry_deadline:
                    break
        # Inside the handler, the error would get a __context__ that may hold the password.
        raise StoreError(message, cause=cause)

    def _note_failure(self, node: RedisNode) -> None:
        self._slot_owners = None
        self._known_nodes = sorted(self._known_nodes, key=lambda known: known == node)
        # Other idle connections may be dead too, and after a fail-over a name may lead elsewhere.
        self._connections.drop_idle()

    def _send_to_owners(
        self, arguments: Sequence[Arguments], buffers: Sequence[memoryview] | None
    ) -> list[Any]:
        owners = self._slot_owners or self._discover_owners()
        commands = []
        for args in arguments:
            slot = key_slot(str(args[1]).encode(), len(owners))
            commands.append(RedisCommand(owners[slot], args))
        if buffers is not None:
            for command, buffer in zip(commands, buffers, strict=True):
                command.buffer = buffer
        self._connections.exchange(commands)
        for _ in range(MAX_REDIRECTS):
            redirected = self._redirect(commands)
            if not redirected:
                break
            self._connections.exchange(redirected)
        return [command.result() for command in commands]

    def _redirect(self, commands: Sequence[RedisCommand]) -> list[RedisCommand]:
        """Readdress the commands whose slot has moved or is moving, and return what to send."""
        redirected = []
        for command in commands:
            reply = command.reply
            if not isinstance(reply, exceptions.AskError):  # MovedError is a subclass of it.
                continue
            if isinstance(reply, exceptions.MovedError):
                self._slot_owners = None
            # An empty host stands for the host of the node that answered.
            command.node = RedisNode(reply.host or command.node.host, reply.port)
            redirected.append(RedisCommand(command.node, ("ASKING",)))
            redirected.append(command)
        return redirected

    def _discover_owners(self) -> list[RedisNode]:
        """Learn which node owns each slot, from the first known node that answers."""
        check_certificates(self._location.settings)
        retry_deadline = time.monotonic() + self._timeout / 2
        *others, last = self._known_nodes
        for node in others:
            try:
                return self._ask_for_owners(node)
            except NodeError:
                if time.monotonic() > retry_deadline:
                    raise
                self._note_failure(node)
        return self._ask_for_owners(last)

    def _ask_for_owners(self, node: RedisNode) -> list[RedisNode]:
        slots = RedisCommand(node, ("CLUSTER", "SLOTS"))
        # A single server and a cluster's ACL both refuse CLUSTER SLOTS. HELLO tells them apart,
        # because it names the server's mode and no ACL can forbid it.
        hello = RedisCommand(node, ("HELLO", "2"))
        self._connections.exchange([slots, hello])
        says_cluster = isinstance(hello.reply, list) and b"cluster" in hello.reply
        lists_slots = not isinstance(slots.reply, Exception)
        if says_cluster or lists_slots or node != self._url_node:
            owners, members = _read_slot_map(slots)
        else:
            owners = [self._url_node]
            members = []
        self._known_nodes = list(dict.fromkeys([node, self._url_node, *members]))
        self._slot_owners = owners
        return owners

    def _entries_of(self, node: RedisNode) -> Iterator[tuple[bytes, int]]:
        cursor = END_CURSOR
        while True:
            page = self._with_retry(partial(self._scan, node, cursor))
            yield from page.sizes.items()
            cursor = page.cursor
            if cursor == END_CURSOR:
                return

    def _scan(self, node: RedisNode, cursor: bytes) -> _ScanPage:
        filters = ("MATCH", NAME_PREFIX + "*", "COUNT", SCAN_COUNT, "TYPE", "string")
        scan = RedisCommand(node, ("SCAN", cursor, *filters))
        self._connections.exchange([scan])
        next_cursor, names = scan.result()
        lengths = {}
        for name in names:
            if key := key_of(name.decode("latin-1")):
                lengths[key] = RedisCommand(node, ("STRLEN", name_of(key)))
        # A listing should not count as a use. Servers before 7.2 refuse NO-TOUCH, which is ignored.
        touching_off = RedisCommand(node, ("CLIENT", "NO-TOUCH", "ON"))
        touching_on = RedisCommand(node, ("CLIENT", "NO-TOUCH", "OFF"))
        self._connections.exchange([touching_off, *lengths.values(), touching_on])
        sizes = {}
        for key, length in lengths.items():
            # Since the SCAN, a key may have moved to another node, or have been evicted.
            moved = isinstance(length.reply, exceptions.AskError)
            if not moved and length.result():
                sizes[key] = length.reply
        return _ScanPage(next_cursor, sizes)


def _set_arguments(key: bytes, value: memoryview) -> Arguments:
    """Return the SET for an entry, with its time to live if it has one."""
    expires_at = expiry_of(value)
    if expires_at == NEVER:
        return ("SET", name_of(key), value)
    # A duration, unlike a time of day, does not depend on the server's clock. It must be positive.
    milliseconds = max((expires_at - time.time_ns()) // 10**6, 1)
    return ("SET", name_of(key), value, "PX", milliseconds)


def _read_slot_map(slots: RedisCommand) -> tuple[list[RedisNode], list[RedisNode]]:
    """Return each slot's owner, and all nodes, from the reply to CLUSTER SLOTS."""
    asked = slots.node
    # A slot without an owner goes to the node that was asked, whose error will say what is wrong.
    owners = [asked] * REDIS_CLUSTER_HASH_SLOTS
    members = []
    try:
        for first, last, *servers in slots.result():
            shard = []  # The primary, and then its replicas.
            for host, port, *_ in servers:
                shard.append(RedisNode((host or b"").decode() or asked.host, port))
            owners[first : last + 1] = [shard[0]] * (last + 1 - first)
            members += shard
    except (TypeError, ValueError):
        raise NodeError(asked, exceptions.InvalidResponse()) from None
    return owners, members
