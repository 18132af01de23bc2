"""Loading a stored prefix: threads read entries into slots while earlier ones go to the cache."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from kvconn.backends.base import Rank
from kvconn.backends.store.dock import Batch, Dock
from kvconn.cache.plan import Blocks, Plan, Route, plan, used_blocks
from kvconn.copy.base import Fence, Sums
from kvconn.errors import StoreError
from kvconn.protocol.chains import CHUNK_TOKENS, Prefix
from kvconn.stores import entry
from kvconn.stores.base import Store

THREADS = 16  # one reads some 2.5 GB/s from tmpfs
GONE = "an entry was evicted between its lookup and its load; the store may be too small"


class ReadFailed(StoreError):
    def __init__(self, cause: str, unusable: Sequence[bytes]) -> None:
        super().__init__(cause)
        self.unusable = tuple(unusable)  # keys that are still in the store


@dataclass
class _Reading:
    batch: Batch
    keys: list[bytes]
    slots: list[int]
    calls: list[tuple[Future[Any], Sequence[int]]]
    headers: list[entry.Header | None] = field(default_factory=list)


class StoreReader:
    """Used by one thread."""

    def __init__(self, rank: Rank, store: Store) -> None:
        self.rank, self.store, self.dock = rank, store, Dock(rank, store, THREADS)
        self.routes = {
            part.digest: Route(self.dock.as_cache(part), rank.cache, part.shares)
            for part in self.dock.parts
        }
        self.token_bytes = sum(part.token_bytes for part in self.dock.parts)
        self.dock.calls.submit(store.find, [bytes(32)], [0])  # connect before the first load

    def read(self, prefix: Prefix, blocks: Blocks, start: int, stop: int, fence: Fence) -> None:
        """Once this returns or raises, nothing more is written to the cache."""
        used_blocks(self.rank.cache, blocks, start, stop - start, distinct=True)
        with self.rank.copier.active():
            _Load(self, blocks, start, stop, fence).run(prefix)

    def close(self) -> None:
        self.dock.close()


class _Load:
    """It goes on past a damaged entry, so that one failure clears all of a prompt's damage."""

    def __init__(
        self, reader: StoreReader, blocks: Blocks, start: int, stop: int, fence: Fence
    ) -> None:
        self._reader, self._dock, self._options = reader, reader.dock, reader.rank.options
        self._blocks, self._start, self._stop, self._fence = blocks, start, stop, fence
        self._reading: deque[_Reading] = deque()
        self._copying: deque[tuple[_Reading, Sums]] = deque()
        self._cause: str | None = None
        self._damaged: list[bytes] = []
        self._foreign: list[bytes] = []

    def run(self, prefix: Prefix) -> None:
        dock, deadline = self._dock, time.monotonic() + self._options.lease
        try:
            for chunks in dock.windows(self._start, self._stop):
                if time.monotonic() > deadline:
                    raise StoreError(f"it is too slow: a load took over {self._options.lease:g} s")
                for part in dock.parts:
                    while dock.free.qsize() < len(chunks) and (self._reading or self._copying):
                        self._advance()
                    self._fetch(Batch(prefix, part, chunks))
            while self._reading or self._copying:
                self._advance()
        except BaseException:
            self._abandon()
            raise
        if self._cause:
            raise ReadFailed(self._cause, [*self._foreign, *self._undeletable()])

    def _fetch(self, batch: Batch) -> None:
        keys, slots = batch.keys(), self._dock.take(len(batch.chunks))
        buffers = [self._dock.views[slot] for slot in slots]
        calls = self._dock.call(self._reader.store.get, slots, keys, buffers)
        self._reading.append(_Reading(batch, keys, slots, calls))

    def _advance(self) -> None:
        # With two batches queued the GPU stays busy, and freeing slots matters more.
        ready = self._reading and all(call.done() for call, _ in self._reading[0].calls)
        if len(self._copying) < (2 if ready else 1):
            self._copy(self._reading[0])
        else:
            self._check(*self._copying.popleft())

    def _copy(self, reading: _Reading) -> None:
        sizes = [size for call, _ in reading.calls for size in call.result(self._options.timeout)]
        expected = reading.batch.sizes()
        reading.headers = list(map(self._header, reading.keys, reading.slots, sizes, expected))
        self._fence.synchronize()
        copy = None if self._cause else self._plan(reading)
        self._copying.append((reading, self._dock.shuttle.scatter(copy, reading.slots, expected)))
        self._reading.popleft()

    def _plan(self, reading: _Reading) -> Plan:
        _, part, chunks = reading.batch
        first = chunks.start * CHUNK_TOKENS
        start, stop = max(self._start, first), min(self._stop, chunks.stop * CHUNK_TOKENS)
        route, places = self._reader.routes[part.digest], self._dock.shuttle.places(reading.slots)
        return plan(route, places, self._blocks, stop - start, start - first, start)

    def _header(
        self, key: bytes, slot: int, size: int | None, expected: int
    ) -> entry.Header | None:
        if size is None:
            self._cause = self._cause or GONE
            return None
        try:
            header = entry.read_header(self._dock.views[slot], size, key)
            if header.size != expected:
                raise entry.Damaged("it has the wrong length")
        except (entry.Damaged, entry.Foreign) as error:
            self._reject(key, error)
            return None
        return header

    def _check(self, reading: _Reading, wait: Sums) -> None:
        try:
            sums = wait()
        finally:
            self._dock.give(reading.slots)
        for header, found in zip(reading.headers, sums, strict=True):
            try:
                if header:
                    entry.check_sum(header, found)
            except entry.Damaged as error:
                self._reject(header.key if header else b"", error)

    def _reject(self, key: bytes, error: Exception) -> None:
        damaged = isinstance(error, entry.Damaged)
        (self._damaged if damaged else self._foreign).append(key)
        self._cause = f"an entry is {'damaged' if damaged else 'from a later release'}: {error}"

    def _undeletable(self) -> list[bytes]:
        try:
            deleting = self._dock.calls.submit(self._reader.store.delete, self._damaged)
            deleting.result(self._options.timeout)
        except (StoreError, TimeoutError):
            return self._damaged
        return []

    def _abandon(self) -> None:
        try:
            self._dock.shuttle.drain()
        finally:
            for reading in self._reading:
                for call, slots in reading.calls:
                    call.cancel()
                    self._dock.give_after(call, slots)
        while self._copying:
            self._check(*self._copying.popleft())
