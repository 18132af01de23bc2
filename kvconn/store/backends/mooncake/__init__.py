"""A Mooncake Store. Its master keeps the index, and its clients lend the memory.

The client's `setup` and `close` hold the GIL while they wait for a server, which would stall the
engine. So neither is called unless the master has just shown that it runs.
"""

import atexit
import http.client
import ipaddress
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from kvconn.config.options import Options
from kvconn.config.urls import Location
from kvconn.errors import StoreError
from kvconn.store.backends.base import DirectAccess, name_of
from kvconn.store.backends.mooncake.settings import (
    METRICS_PORT,
    PEER_TO_PEER,
    check_settings,
    load_client,
    server_of,
)
from kvconn.store.backends.mooncake.sockets import (
    keep_on_loopback,
    listing,
    open_sockets,
    own_ip,
    probe,
)

DEFAULT_SIZE = 4 << 30
EVICTION_SECONDS = 0.5
CLOSE_SECONDS = 0.5
EXIT_SECONDS = 30

# Mooncake gives a transfer up after 60 s without cancelling it, so it could still touch its buffer.
# Over TCP, those to a frozen peer fail four at a time: with these and STALL_SECONDS, within 45 s.
BATCH, BATCHES_AT_ONCE = 8, 4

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
    direct: DirectAccess | None = None

    def __init__(self, location: Location, options: Options, *, lends: bool) -> None:
        self._location, self._options = location, options
        size = DEFAULT_SIZE if options.store_size is None else options.store_size
        self._lent = size if lends else 0
        check_settings(location.settings, size)
        self._new_client = load_client(options.timeout, ipv6=":" in (options.host or location.host))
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
            sizes = dict(listing(self._location.host, port, self._options.timeout))
        except (OSError, ValueError, LookupError, http.client.HTTPException):
            raise StoreError(f"its master lists no keys on port {port}; {fix}") from None
        if (sample := list(sizes)[-BATCH:]) and not any(self.find(sample, [0] * len(sample))):
            raise StoreError(f"port {port} belongs to another master; {fix}")
        yield from sizes.items()

    def release_storage(self) -> None:
        """The server keeps nothing but the entries."""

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
                probe("its master", self._location.host, self._location.port, CLOSE_SECONDS)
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
            probe(*master)  # the client takes 4 s to notice a refusal
        with self._connecting:
            if not self._client:
                with _setup_lock:
                    self._client = self._set_up(probe(*master))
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
            probe("its metadata server", *server_of(metadata), self._options.timeout)
        ip = own_ip(self._options) if self._options.host else route
        if (began := time.monotonic()) >= self._next_setup:
            client, before = self._new_client(), open_sockets()
            transport = settings.get("protocol", "tcp"), settings.get("device", "")
            if not client.setup(ip, metadata, self._lent, 0, *transport, self._location.address):
                if ipaddress.ip_address(ip).is_loopback:
                    keep_on_loopback([fd for fd, _ in open_sockets() - before])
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
