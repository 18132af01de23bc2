"""The `mooncake://` backend. Mooncake's master keeps the index, and its clients keep the entries.

Each client may contribute some of its memory to the store. This module has the store's calls and
Mooncake's status codes. client.py starts and stops the native client, and expiry.py removes entries
when they expire.
"""

import http.client
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from kvconn.config.options import Options
from kvconn.config.urls import Location
from kvconn.copy.memory import address_of
from kvconn.errors import Cause, Failure, StoreError
from kvconn.store.backends.base import KEY_BYTES, DirectAccess, key_of, name_of
from kvconn.store.backends.buffers import BufferPool
from kvconn.store.backends.mooncake.client import (
    ManagedClient,
    MooncakeSettings,
    NativeClient,
)
from kvconn.store.backends.mooncake.expiry import WrittenEntries
from kvconn.store.backends.mooncake.sockets import bytes_moved
from kvconn.store.backends.progress import measure_progress_by, note_progress
from kvconn.store.header import HEADER_BYTES, expiry_of, has_expired

DEFAULT_STORE_BYTES = 4 << 30
MIN_STORE_BYTES = 16 << 20
EVICTION_WAIT_SECONDS = 0.5
EVICTION_POLL_SECONDS = 0.02
NAMES_PER_QUERY = 50

# After 60 s Mooncake gives up on a transfer without cancelling it, so that transfer could still
# touch its buffer. Over TCP, transfers to a frozen peer fail four at a time, after STALL_SECONDS in
# client.py. With these limits, all of them have failed within 45 s.
BATCH_ENTRIES = 8
BATCHES_AT_ONCE = 4

# Mooncake's status codes. Every error is negative.
EXISTS = 1
NO_SPACE = -200
INVALID_PARAMETERS = -600  # A buffer that is too small gets this, among other mistakes.
STILL_BEING_WRITTEN = -703
NOT_FOUND = -704
ABSENT = {STILL_BEING_WRITTEN, NOT_FOUND}
FAILURES = {
    -707: Failure("a read outlasted its lease; raise the master's --default_kv_lease_ttl"),
    -800: Failure("a process that contributes memory to it is dead, frozen or unreachable"),
    -900: Failure("the connection to its master broke", Cause.CONNECTION),
    -901: Failure("its master does not answer", Cause.TIMEOUT),
}

# The native batch_get_into or batch_put_from. It takes names, addresses and sizes.
BatchCall = Callable[[Sequence[str], Sequence[int], Sequence[int]], list[int]]


class _NamedBuffer(NamedTuple):
    """An entry's name, and the memory that the entry is read into or written from."""

    name: str
    buffer: memoryview


class MooncakeStore:
    """A Mooncake client, and the limit on its transfers in flight. Any thread may use it.

    Access times are ignored, because the master evicts by its own clock. The master knows no
    expiry times, so a lookup has to read headers. Only a client with the option `store_ttl` does.
    """

    batched = True
    direct: DirectAccess | None = None

    def __init__(self, location: Location, options: Options, *, contributes_memory: bool) -> None:
        size = DEFAULT_STORE_BYTES if options.store_size is None else options.store_size
        if 0 < size < MIN_STORE_BYTES:
            raise ValueError("kvconn option store_size: Mooncake needs 16MiB or more, or 0")
        settings = MooncakeSettings.parse(location.settings)
        self._master_host = location.host
        self._metrics_port = settings.metrics_port
        self._timeout = options.timeout
        self._contributed_bytes = size if contributes_memory else 0
        self._client = ManagedClient(location, settings, options, self._contributed_bytes)
        self._batches_in_flight = threading.Semaphore(BATCHES_AT_ONCE)
        self._lookups_read_headers = options.store_ttl is not None
        self._header_buffers = BufferPool(self.pin)
        self._written = WrittenEntries(self._remove_expired)

    def find(self, keys: Sequence[bytes], access_times: Sequence[int]) -> list[bool]:
        with self._client.call() as native:
            codes = native.batch_is_exist(_names(keys))
            found = [_checked(code) == EXISTS for code in codes]
        if not self._lookups_read_headers:
            return found
        # Mooncake would ignore a put to an expired entry's key, so that entry has to go now.
        expired = self._remove_expired(list(itertools.compress(keys, found)))
        return [there and key not in expired for key, there in zip(keys, found, strict=True)]

    def get(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[int | None]:
        sizes = []
        with self._client.call() as native:
            for batch in _batches(keys, buffers):
                codes = self._transfer(native.batch_get_into, batch)
                for entry, code in zip(batch, codes, strict=True):
                    sizes.append(_size_read(native, entry, code))
        return sizes

    def put(
        self, keys: Sequence[bytes], values: Sequence[memoryview], access_times: Sequence[int]
    ) -> None:
        self._written.note(keys, values)
        with self._client.call() as native:
            for batch in _batches(keys, values):
                self._put_batch(native, batch)

    def delete(self, keys: Sequence[bytes]) -> None:
        with self._client.call() as native:
            # Without `force`, Mooncake refuses to delete an entry that was read a moment ago.
            codes = native.batch_remove(_names(keys), force=True)
            for code in set(codes) - ABSENT:
                _checked(code)

    def entries(self) -> Iterator[tuple[bytes, int]]:
        """List the entries through the master's HTTP server, because the client cannot."""
        # If the master is down, this says so. The listing would blame metrics_port.
        self.find([bytes(KEY_BYTES)], [0])
        port = self._metrics_port
        fix = "end the URL in ?metrics_port=PORT, with the master's --metrics_port"
        try:
            sizes = _list_over_http(self._master_host, port, self._timeout)
        except (OSError, ValueError, LookupError, http.client.HTTPException):
            raise StoreError(f"its master lists no keys on port {port}; {fix}") from None
        sample = list(sizes)[-BATCH_ENTRIES:]
        if sample and not any(self.find(sample, [0] * len(sample))):
            raise StoreError(f"port {port} belongs to another master; {fix}")
        yield from sizes.items()

    def release_storage(self) -> None:
        """Do nothing, because the store keeps only the entries."""

    def pin(self, memory: memoryview) -> None:
        self._client.register(memory)

    def close(self) -> None:
        self._written.close()
        self._client.close()

    def _remove_expired(self, keys: Sequence[bytes]) -> set[bytes]:
        """Delete and return those of the entries whose headers say that they have expired."""
        if not keys:
            return set()
        expired = set()
        sizes = [HEADER_BYTES] * len(keys)
        with self._header_buffers.take(sizes) as headers, self._client.call() as native:
            codes = []
            for batch in _batches(keys, headers):
                codes += self._transfer(partial(_read_first_bytes, native), batch)
            # If a header cannot be read, the entry is left for a load to judge.
            for key, header, code in zip(keys, headers, codes, strict=True):
                if code == HEADER_BYTES and has_expired(expiry_of(header)):
                    expired.add(key)
        if expired:
            self.delete(list(expired))
        return expired

    def _put_batch(self, native: NativeClient, batch: Sequence[_NamedBuffer]) -> None:
        """Put the entries, and try again with those that find no room.

        When the master refuses an entry, it starts to evict, but it does not wait for that.
        """
        deadline = time.monotonic() + EVICTION_WAIT_SECONDS
        while refused := self._try_put(native, batch):
            made_progress = len(refused) < len(batch)
            if not made_progress and time.monotonic() > deadline:
                raise StoreError(self._full_message(), cause=Cause.NO_ROOM)
            batch = refused
            time.sleep(EVICTION_POLL_SECONDS)

    def _try_put(self, native: NativeClient, batch: Sequence[_NamedBuffer]) -> list[_NamedBuffer]:
        """Put the entries, and return those that found no room."""
        codes = self._transfer(native.batch_put_from, batch)
        for code in set(codes) - {NO_SPACE}:
            _checked(code)
        return [entry for entry, code in zip(batch, codes, strict=True) if code == NO_SPACE]

    def _full_message(self) -> str:
        if self._contributed_bytes:
            return "it is full, and cannot evict what was just used; raise store_size"
        return "it is full, or no process contributes memory to it; set store_size above 0"

    def _transfer(self, call: BatchCall, batch: Sequence[_NamedBuffer]) -> list[int]:
        """Move one batch, and return a size or a status code for each entry."""
        names = [entry.name for entry in batch]
        addresses = [address_of(entry.buffer) for entry in batch]
        sizes = [entry.buffer.nbytes for entry in batch]
        measure_progress_by(bytes_moved)  # The native call shows nothing until it has ended.
        with self._batches_in_flight:
            note_progress()
            self._client.check_open()  # The store may have been closed during the wait.
            return call(names, addresses, sizes)


def _batches(keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[list[_NamedBuffer]]:
    entries = [
        _NamedBuffer(name_of(key), buffer) for key, buffer in zip(keys, buffers, strict=True)
    ]
    # If a key comes twice in one batch, Mooncake fills only one of its buffers.
    keys_repeat = len(set(keys)) < len(keys)
    step = 1 if keys_repeat else BATCH_ENTRIES
    return [entries[start : start + step] for start in range(0, len(entries), step)]


def _names(keys: Sequence[bytes]) -> list[str]:
    return [name_of(key) for key in keys]


def _read_first_bytes(
    native: NativeClient, names: Sequence[str], addresses: Sequence[int], sizes: Sequence[int]
) -> list[int]:
    """Like `batch_get_into`, but read only as much of each entry as its buffer holds."""
    at_start = [[[0]] for _ in names]
    own_names = [[name] for name in names]
    own_sizes = [[[size]] for size in sizes]
    codes = native.get_into_ranges(list(addresses), own_names, at_start, at_start, own_sizes)
    return [code for ((code,),) in codes]


def _size_read(native: NativeClient, entry: _NamedBuffer, code: int) -> int | None:
    """Turn Mooncake's answer to a read into what `get` returns for that entry."""
    if code in ABSENT:
        return None
    if code == INVALID_PARAMETERS:
        size = native.get_size(entry.name)
        if size > entry.buffer.nbytes:
            return size
    return _checked(code)


def _checked(code: int) -> int:
    """Return a status code, or raise StoreError if it stands for an error."""
    if code >= 0:
        return code
    failure = FAILURES.get(code) or Failure(f"it fails with Mooncake's error {code}")
    raise StoreError(failure.message, cause=failure.cause)


def _list_over_http(host: str, port: int, timeout: float) -> dict[bytes, int]:
    """Return the size of each of kvconn's entries, by key."""
    sizes = {}
    with closing(http.client.HTTPConnection(host, port, timeout)) as server:
        keys = {}
        for name in _fetch(server, "/get_all_keys").split("\n"):
            if key := key_of(name):
                keys[name] = key
        names = list(keys)
        for start in range(0, len(names), NAMES_PER_QUERY):
            query = ",".join(names[start : start + NAMES_PER_QUERY])
            reply = json.loads(_fetch(server, f"/batch_query_keys?keys={query}"))
            for name, entry in reply["data"].items():
                # An entry has no replicas while it is being written, or once it is gone.
                if replicas := entry.get("values"):
                    sizes[keys[name]] = replicas[0]["size_"]
    return sizes


def _fetch(server: http.client.HTTPConnection, path: str) -> str:
    server.request("GET", path)
    response = server.getresponse()
    if response.status != http.client.OK:
        raise http.client.HTTPException(response.status)
    return response.read().decode(errors="replace")
