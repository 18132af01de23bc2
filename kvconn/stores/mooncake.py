"""A Mooncake Store. Its master keeps the index, and its clients lend the memory.

The client's `setup` and `close` hold the GIL while they wait for a server, which would stall the
engine. So neither is called unless the master has just shown that it runs.
"""

import atexit
import http.client
import ipaddress
import json
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from kvconn import network
from kvconn.errors import StoreError
from kvconn.locations import Location
from kvconn.options import Options
from kvconn.stores.names import key_of, name_of

log = logging.getLogger(__name__)

DEFAULT_SIZE, MIN_SIZE = 4 << 30, 16 << 20
METRICS_PORT = 9003
PEER_TO_PEER = "P2PHANDSHAKE"
EVICTION_SECONDS = 0.5
CLOSE_SECONDS = 0.5
EXIT_SECONDS = 30

# Mooncake gives a transfer up after 60 s without cancelling it, so it could still touch its buffer.
# Over TCP, those to a frozen peer fail four at a time: with these limits, all have within 45 s.
BATCH, BATCHES_AT_ONCE, STALL_SECONDS = 8, 4, 5

NO_ROOM, INVALID = -200, -600
ABSENT = {-703, -704}  # still being written, and not there
CAUSES = {
    -707: "a read outlasted its lease; raise the master's --default_kv_lease_ttl",
    -800: "a process that lends it memory is dead, frozen or out of reach",
    -900: "the connection to its master broke",
    -901: "its master does not answer",
}

Batch = list[tuple[str, memoryview]]

_setup_lock = threading.Lock()  # so that a new listener is known to be this client's


class MooncakeStore:
    """The master evicts by its own clock, so stamps go unused."""

    batched = True

    def __init__(self, location: Location, options: Options, *, lends: bool) -> None:
        self._location, self._options = location, options
        size = DEFAULT_SIZE if options.store_size is None else options.store_size
        self._lent = size if lends else 0
        _check(location.settings, size)
        self._new_client = _load(options.timeout, ipv6=":" in (options.host or location.host))
        self._client: Any = None
        self._pins: list[memoryview] = []
        self._registered = 0
        self._connecting = threading.Lock()
        self._next_setup = 0.0
        self._failing = False
        self._transfers = threading.Semaphore(BATCHES_AT_ONCE)
        self._idle = threading.Condition()
        self._calls = 0
        self._closed = False

    def find(self, keys: Sequence[bytes], stamps: Sequence[int]) -> list[bool]:
        with self._call() as client:
            return [_checked(code) == 1 for code in client.batch_is_exist(_names(keys))]

    def get(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[int | None]:
        sizes: list[int | None] = []
        with self._call() as client:
            for batch in _batches(keys, buffers):
                codes = self._move(client.batch_get_into, batch)
                for (name, buffer), code in zip(batch, codes, strict=True):
                    if code == INVALID and (size := client.get_size(name)) > buffer.nbytes:
                        code = size
                    sizes.append(None if code in ABSENT else _checked(code))
        return sizes

    def put(
        self, keys: Sequence[bytes], values: Sequence[memoryview], stamps: Sequence[int]
    ) -> None:
        with self._call() as client:
            for batch in _batches(keys, values):
                deadline = time.monotonic() + EVICTION_SECONDS
                while refused := self._offer(client, batch):
                    if len(refused) == len(batch) and time.monotonic() > deadline:
                        raise StoreError(
                            "it is full, and cannot evict what was just used; raise store_size"
                            if self._lent
                            else "it is full, or nobody lends it memory; set store_size above 0"
                        )
                    batch = refused
                    time.sleep(0.02)  # a refusal starts an eviction, but does not wait for it

    def delete(self, keys: Sequence[bytes]) -> None:
        with self._call() as client:
            for code in set(client.batch_remove(_names(keys), force=True)) - ABSENT:
                _checked(code)

    def entries(self) -> Iterator[tuple[bytes, int]]:
        """The client cannot list keys, but the master's HTTP server can."""
        self.find([bytes(32)], [0])  # a master that is down is not a wrong metrics_port
        port = int(self._location.settings.get("metrics_port", METRICS_PORT))
        fix = "end the URL in ?metrics_port=PORT, with the master's --metrics_port"
        try:
            sizes = dict(_listing(self._location.host, port, self._options.timeout))
        except (OSError, ValueError, LookupError, http.client.HTTPException):
            raise StoreError(f"its master lists no keys on port {port}; {fix}") from None
        if (sample := list(sizes)[-BATCH:]) and not any(self.find(sample, [0] * len(sample))):
            raise StoreError(f"port {port} belongs to another master; {fix}")
        yield from sizes.items()

    def pin(self, memory: memoryview) -> None:
        self._pins.append(memory)

    def close(self) -> None:
        """A client that is in a call, or whose master is silent, lasts until the process ends."""
        with self._idle:
            busy, self._closed = self._closed or self._calls, True
        if busy:
            return
        with suppress(StoreError):
            if self._client:
                _probe("its master", self._location.host, self._location.port, CLOSE_SECONDS)
                self._client.close()
            self._pins.clear()
            atexit.unregister(self._drain)

    def _drain(self) -> None:
        """A thread that comes back from Mooncake while Python shuts down aborts the process."""
        with self._idle:
            self._closed = True
            self._idle.wait_for(lambda: not self._calls, EXIT_SECONDS)

    @contextmanager
    def _call(self) -> Iterator[Any]:
        with self._idle:
            if self._closed:
                raise StoreError("it is closed")
            self._calls += 1
        try:
            yield self._connected()
            self._failing = False
        except StoreError:
            self._failing = True
            raise
        finally:
            with self._idle:
                self._calls -= 1
                self._idle.notify_all()

    def _connected(self) -> Any:
        """Once set up, a client finds a restarted master by itself, and lends to it again."""
        master = "its master", self._location.host, self._location.port, self._options.timeout
        if self._failing and self._client:
            _probe(*master)  # the client takes 4 s to notice a refusal
        with self._connecting:
            if not self._client:
                with _setup_lock:
                    self._client = self._set_up(_probe(*master))
                atexit.register(self._drain)
            for memory in self._pins[self._registered :]:
                if self._client.register_buffer(_address(memory), memory.nbytes):
                    raise StoreError("it cannot register kvconn's memory; raise ulimit -l")
                self._registered += 1
        return self._client

    def _set_up(self, route: str) -> Any:
        """`route` is the address from which this machine reaches the master."""
        settings = self._location.settings
        metadata = settings.get("metadata", PEER_TO_PEER)
        if metadata != PEER_TO_PEER:
            _probe("its metadata server", *_server_of(metadata), self._options.timeout)
        ip = _own_ip(self._options) if self._options.host else route
        if (began := time.monotonic()) >= self._next_setup:
            client, before = self._new_client(), _sockets()
            transport = settings.get("protocol", "tcp"), settings.get("device", "")
            if not client.setup(ip, metadata, self._lent, 0, *transport, self._location.address):
                if ipaddress.ip_address(ip).is_loopback:
                    _keep_on_loopback([fd for fd, _ in _sockets() - before])
                return client
            del client
            # The attempt held the GIL, so the longer it took, the later comes the next.
            self._next_setup = time.monotonic() + min(50 * (time.monotonic() - began), 60)
        raise StoreError(
            "its client cannot start; check the URL, the master's version, and that store_size "
            "fits in memory"
        )

    def _offer(self, client: Any, batch: Batch) -> Batch:
        """Put `batch`, and give back what found no room."""
        codes = self._move(client.batch_put_from, batch)
        for code in set(codes) - {NO_ROOM}:
            _checked(code)
        return [entry for entry, code in zip(batch, codes, strict=True) if code == NO_ROOM]

    def _move(self, call: Any, batch: Batch) -> list[int]:
        names, views = zip(*batch, strict=True)
        with self._transfers:
            if self._closed:
                raise StoreError("it is closed")
            return call(names, [_address(view) for view in views], [view.nbytes for view in views])


def _check(settings: dict[str, str], size: int) -> None:
    """Mooncake would give no reason, and aborts the process over an unknown kind of metadata."""
    if 0 < size < MIN_SIZE:
        raise ValueError("kvconn option store_size: Mooncake needs 16MiB or more, or 0")
    if settings.get("protocol", "tcp") not in ("tcp", "rdma", "efa"):
        raise ValueError("kvconn option store: protocol is tcp, rdma or efa")
    if settings.get("metadata", PEER_TO_PEER) != PEER_TO_PEER:
        _server_of(settings["metadata"])
    port = settings.get("metrics_port", str(METRICS_PORT))
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError("kvconn option store: metrics_port is a number from 1 to 65535")


def _server_of(metadata: str) -> tuple[str, int]:
    with suppress(ValueError):
        url = urlsplit(metadata)
        if metadata.startswith(("http://", "etcd://")) and url.hostname and url.port:
            return url.hostname, url.port
    raise ValueError(
        f"kvconn option store: metadata is {PEER_TO_PEER}, http://host:port/metadata "
        "or etcd://host:port"
    )


def _load(timeout: float, *, ipv6: bool) -> Any:
    """Mooncake takes these only from the environment, where the user's own values stand."""
    milliseconds, stall = math.ceil(timeout) * 1000, min(math.ceil(timeout), STALL_SECONDS)
    for name, value in {
        "MC_LOG_LEVEL": "ERROR",
        "MC_STORE_CLIENT_SETUP_RETRIES": 1,
        "MC_RPC_TIMEOUT_MS": milliseconds,
        "MC_RPC_CONNECT_TIMEOUT_MS": milliseconds,
        "MC_TCP_STATUS_TIMEOUT_SEC": stall,
        "MC_TCP_PROGRESS_TIMEOUT_SEC": stall,
    }.items():
        os.environ.setdefault(name, str(value))
    if ipv6:
        os.environ.setdefault("MC_USE_IPV6", "1")  # read once, on import
    try:
        from mooncake.store import MooncakeDistributedStore
    except ImportError as error:
        raise ImportError(
            f"Mooncake does not load ({error}). It needs the system's libibverbs, libnuma and "
            "libcurl: apt-get install libibverbs1 libnuma1 libcurl4"
        ) from None
    return MooncakeDistributedStore


def _probe(server: str, host: str, port: int, timeout: float) -> str:
    """Raise unless the server runs. Gives the address at this end."""
    try:
        with socket.create_connection((host, port), timeout) as connection:
            ip = connection.getsockname()[0]
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)  # a frozen server is still connected to, but never hangs up
            return ip
    except TimeoutError:
        raise StoreError(f"{server} does not answer") from None
    except ConnectionRefusedError:
        raise StoreError(f"{server} refuses connections; start it") from None
    except (OSError, UnicodeError) as error:
        raise StoreError(f"{server} is out of reach ({error})") from None


def _own_ip(options: Options) -> str:
    try:
        with network.listen(replace(options, ports=None))[0] as server:
            return server.getsockname()[0]
    except ValueError as error:
        raise StoreError(str(error)) from None


def _sockets() -> set[tuple[int, str]]:
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if (target := os.readlink(f"/proc/self/fd/{fd}")).startswith("socket:"):
                found.add((int(fd), target))
    return found


def _keep_on_loopback(new_sockets: list[int]) -> None:
    """Mooncake listens on all interfaces, whatever it is told, and lets anyone read and write."""
    first, last = os.getenv("MC_MIN_RPC_PORT", "15000"), os.getenv("MC_MAX_RPC_PORT", "17000")
    kept = False
    for fd in new_sockets:
        # Without SOCK_NONBLOCK, Python may change the mode of a socket that is not its own.
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        with suppress(OSError, ValueError), socket.socket(type=kind, fileno=os.dup(fd)) as found:
            if (
                found.family in (socket.AF_INET, socket.AF_INET6)
                and found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                and int(first) <= found.getsockname()[1] <= int(last)
            ):
                found.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                kept = True
    if not kept:
        log.warning("kvconn: Mooncake listens on all interfaces, and asks for no password")


def _listing(host: str, port: int, timeout: float) -> Iterator[tuple[bytes, int]]:
    with closing(http.client.HTTPConnection(host, port, timeout)) as server:

        def fetch(path: str) -> str:
            server.request("GET", path)
            if (reply := server.getresponse()).status != 200:
                raise http.client.HTTPException(reply.status)
            return reply.read().decode(errors="replace")

        keys = {name: key for name in fetch("/get_all_keys").split("\n") if (key := key_of(name))}
        names = list(keys)
        for start in range(0, len(names), 50):
            reply = fetch("/batch_query_keys?keys=" + ",".join(names[start : start + 50]))
            for name, entry in json.loads(reply)["data"].items():
                if copies := entry.get("values"):  # none while it is written, or once it is gone
                    yield keys[name], copies[0]["size_"]


def _batches(keys: Sequence[bytes], views: Sequence[memoryview]) -> list[Batch]:
    entries = list(zip(_names(keys), views, strict=True))
    size = BATCH if len(set(keys)) == len(keys) else 1  # a batch fills one buffer for each key
    return [entries[start : start + size] for start in range(0, len(entries), size)]


def _names(keys: Sequence[bytes]) -> list[str]:
    return [name_of(key) for key in keys]


def _address(view: memoryview) -> int:
    return np.frombuffer(view, np.uint8).ctypes.data


def _checked(code: int) -> int:
    if code < 0:
        raise StoreError(CAUSES.get(code, f"it fails with Mooncake's error {code}"))
    return code
