"""Configuring, starting and stopping Mooncake's native client.

The native `setup` and `close` hold the GIL while they wait for a server, which would stall the
whole engine. So neither is called unless the master has just answered a probe.
"""

import atexit
import ipaddress
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

from kvconn.config.options import Options
from kvconn.config.urls import Location
from kvconn.copy.memory import address_of
from kvconn.errors import StoreError
from kvconn.store.backends.mooncake.sockets import keep_on_loopback, open_sockets, own_ip, probe

DEFAULT_METRICS_PORT = 9003
PEER_TO_PEER = "P2PHANDSHAKE"  # The kind of metadata that needs no server.
PROTOCOLS = ("tcp", "rdma", "efa")

STALL_SECONDS = 5  # When a stalled TCP transfer fails. BATCH_ENTRIES in __init__.py depends on it.
CLOSE_PROBE_SECONDS = 0.5
EXIT_WAIT_SECONDS = 30
# A failed setup has held the GIL, so the next one waits this many times as long as it took.
SETUP_BACKOFF_FACTOR = 50
MAX_SETUP_BACKOFF_SECONDS = 60

# One client is set up at a time, so that a new listening socket is known to be that client's.
_setup_lock = threading.Lock()


class NativeClient(Protocol):
    """The calls of MooncakeDistributedStore that kvconn makes. A negative result is an error."""

    def setup(
        self,
        local_hostname: str,
        metadata_server: str,
        global_segment_size: int,
        local_buffer_size: int,
        protocol: str,
        rdma_devices: str,
        master_server_address: str,
        /,
    ) -> int: ...

    def register_buffer(self, address: int, size: int, /) -> int: ...

    def batch_is_exist(self, names: Sequence[str], /) -> list[int]: ...

    def get_size(self, name: str, /) -> int: ...

    def batch_get_into(
        self, names: Sequence[str], addresses: Sequence[int], sizes: Sequence[int], /
    ) -> list[int]: ...

    def get_into_ranges(
        self,
        addresses: list[int],
        names: list[list[str]],
        buffer_offsets: list[list[list[int]]],
        entry_offsets: list[list[list[int]]],
        sizes: list[list[list[int]]],
        /,
    ) -> list[list[list[int]]]:
        """Read parts of entries. The lists go by buffer, then by entry, and then by part."""

    def batch_put_from(
        self, names: Sequence[str], addresses: Sequence[int], sizes: Sequence[int], /
    ) -> list[int]: ...

    def batch_remove(self, names: Sequence[str], /, *, force: bool) -> list[int]: ...

    def close(self) -> int: ...


class MooncakeSettings(NamedTuple):
    """The settings that follow the `?` in a store's URL."""

    protocol: str
    device: str
    metadata: str
    metrics_port: int

    @classmethod
    def parse(cls, query: Mapping[str, str]) -> "MooncakeSettings":
        """Raise ValueError for a bad setting.

        Mooncake itself would give no reason, and an unknown kind of metadata aborts the process.
        """
        protocol = query.get("protocol", "tcp")
        if protocol not in PROTOCOLS:
            raise ValueError("kvconn option store: protocol is tcp, rdma or efa")
        metadata = query.get("metadata", PEER_TO_PEER)
        if metadata != PEER_TO_PEER:
            _metadata_server(metadata)
        port = query.get("metrics_port", str(DEFAULT_METRICS_PORT))
        if not (port.isdecimal() and 0 < int(port) < 65536):
            raise ValueError("kvconn option store: metrics_port is a number from 1 to 65535")
        device = query.get("device", "")
        return cls(protocol=protocol, device=device, metadata=metadata, metrics_port=int(port))


class ManagedClient:
    """One native client, and a count of the calls that are using it. Any thread may use it.

        State       A call                               Next state
        new         probes the master, and sets up       ready, once a setup succeeds
        ready       goes straight to the native client   failing, if it raises StoreError
        failing     probes the master first              ready, if it succeeds
        closed      raises StoreError                    none

    `close`, or the end of the process, leads from any state to closed. There is no second setup,
    because a native client finds a restarted master by itself and contributes its memory again.
    """

    def __init__(
        self,
        location: Location,
        settings: MooncakeSettings,
        options: Options,
        contributed_bytes: int,
    ) -> None:
        self._location = location
        self._settings = settings
        self._options = options
        self._contributed_bytes = contributed_bytes
        uses_ipv6 = ":" in (options.host or location.host)
        self._new_native = _load_library(options.timeout, ipv6=uses_ipv6)
        self._failing = False

        self._connect_lock = threading.Lock()  # It guards the next four.
        self._native: NativeClient | None = None
        self._next_setup_time = 0.0
        self._memories: list[memoryview] = []  # `register` appends to this without the lock.
        self._registered_count = 0

        self._calls_changed = threading.Condition()  # It guards the next two.
        self._calls = 0
        self._closed = False

    def register(self, memory: memoryview) -> None:
        """Keep `memory` alive, and let the next call register it for transfers."""
        self._memories.append(memory)

    @contextmanager
    def call(self) -> Iterator[NativeClient]:
        """Yield the native client, which is not closed while the context lasts."""
        with self._calls_changed:
            self.check_open()
            self._calls += 1
        try:
            yield self._connect()
            self._failing = False
        except StoreError:
            self._failing = True
            raise
        finally:
            with self._calls_changed:
                self._calls -= 1
                self._calls_changed.notify_all()

    def check_open(self) -> None:
        if self._closed:
            raise StoreError("it is closed")

    def close(self) -> None:
        """Refuse further calls, and close the native client if that cannot block.

        A native client that is in a call, or whose master is silent, lasts until the process ends.
        """
        with self._calls_changed:
            may_close_native = not self._closed and not self._calls
            self._closed = True
        if not may_close_native:
            return
        with suppress(StoreError):
            if self._native is not None:
                self._probe_master(CLOSE_PROBE_SECONDS)
                self._native.close()
            self._memories.clear()
            atexit.unregister(self._wait_for_calls)

    def _wait_for_calls(self) -> None:
        """Run at exit, since a thread that returns from Mooncake during shutdown aborts Python."""
        with self._calls_changed:
            self._closed = True
            self._calls_changed.wait_for(lambda: not self._calls, EXIT_WAIT_SECONDS)

    def _probe_master(self, timeout: float) -> str:
        return probe("its master", self._location.host, self._location.port, timeout)

    def _connect(self) -> NativeClient:
        """Return the native client, set up and with all memory registered."""
        if self._failing and self._native is not None:
            # The native client takes 4 s to notice that the master refuses connections.
            self._probe_master(self._options.timeout)
        with self._connect_lock:
            if self._native is None:
                with _setup_lock:
                    self._native = self._set_up()
                atexit.register(self._wait_for_calls)
            for memory in self._memories[self._registered_count :]:
                if self._native.register_buffer(address_of(memory), memory.nbytes) != 0:
                    raise StoreError("it cannot register kvconn's memory; raise ulimit -l")
                self._registered_count += 1
            return self._native

    def _set_up(self) -> NativeClient:
        ip_towards_master = self._probe_master(self._options.timeout)
        if self._settings.metadata != PEER_TO_PEER:
            host, port = _metadata_server(self._settings.metadata)
            probe("its metadata server", host, port, self._options.timeout)
        ip = own_ip(self._options) if self._options.host else ip_towards_master
        began = time.monotonic()
        if began >= self._next_setup_time:
            native = self._try_setup(ip)
            if native is not None:
                return native
            # This time includes the failed client's destructor, which holds the GIL too.
            now = time.monotonic()
            backoff = min(SETUP_BACKOFF_FACTOR * (now - began), MAX_SETUP_BACKOFF_SECONDS)
            self._next_setup_time = now + backoff
        raise StoreError(
            "its client cannot start; check the URL, the master's version, and that store_size "
            "fits in memory"
        )

    def _try_setup(self, ip: str) -> NativeClient | None:
        native = self._new_native()
        sockets_before = open_sockets()
        local_buffer_bytes = 0  # Transfers use the registered memory, and need no such buffer.
        status = native.setup(
            ip,
            self._settings.metadata,
            self._contributed_bytes,
            local_buffer_bytes,
            self._settings.protocol,
            self._settings.device,
            self._location.address,
        )
        if status != 0:
            return None
        if ipaddress.ip_address(ip).is_loopback:
            keep_on_loopback(open_sockets() - sockets_before)
        return native


def _metadata_server(metadata: str) -> tuple[str, int]:
    """Return the host and port in the setting `metadata`, or raise ValueError."""
    with suppress(ValueError):
        url = urlsplit(metadata)
        if metadata.startswith(("http://", "etcd://")) and url.hostname and url.port:
            return url.hostname, url.port
    raise ValueError(
        f"kvconn option store: metadata is {PEER_TO_PEER}, http://host:port/metadata "
        "or etcd://host:port"
    )


def _load_library(timeout: float, *, ipv6: bool) -> Callable[[], NativeClient]:
    """Import Mooncake, and return the class of its client.

    Mooncake takes its timeouts only from the environment. A variable that the user has set is kept.
    """
    seconds = math.ceil(timeout)
    stall_seconds = min(seconds, STALL_SECONDS)
    defaults = {
        "MC_LOG_LEVEL": "ERROR",
        "MC_STORE_CLIENT_SETUP_RETRIES": 1,
        "MC_RPC_TIMEOUT_MS": seconds * 1000,
        "MC_RPC_CONNECT_TIMEOUT_MS": seconds * 1000,
        "MC_TCP_STATUS_TIMEOUT_SEC": stall_seconds,
        "MC_TCP_PROGRESS_TIMEOUT_SEC": stall_seconds,
    }
    if ipv6:
        defaults["MC_USE_IPV6"] = 1  # Mooncake reads this only once, when it is imported.
    for name, value in defaults.items():
        os.environ.setdefault(name, str(value))
    try:
        from mooncake.store import MooncakeDistributedStore
    except ImportError as error:
        raise ImportError(
            f"Mooncake does not load ({error}). It needs the system's libibverbs, libnuma and "
            "libcurl: apt-get install libibverbs1 libnuma1 libcurl4"
        ) from None
    return MooncakeDistributedStore
