"""Loading a stored prefix: threads read entries into slots while earlier ones go to the cache."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from kvconn.cache.groups import BlockTables
from kvconn.cache.plan import Plan, Route, plan, used_blocks
from kvconn.copy.base import MAX_IN_FLIGHT, Fence, Sums
from kvconn.errors import StoreError
from kvconn.rank import Rank
from kvconn.store import entry
from kvconn.store.backends.base import StorageBackend
from kvconn.store.backends.file.pinned import PinnedFiles
from kvconn.store.keys import Prefix
from kvconn.store.staging import Batch, StagingBuffers

GONE = "an entry was evicted between its lookup and its load; the store may be too small"


class ReadFailed(StoreError):
    def __init__(self, cause: str, unusable: Sequence[bytes]) -> None:
        super().__init__(cause)
        self.unusable = tuple(unusable)  # keys that are still in the store


Found = tuple[int, memoryview, int | None]  # an entry's address, its first bytes, and its size


@dataclass
class _Reading:
    batch: Batch
    keys: list[bytes]
    found: list[Found] = field(default_factory=list)
    slots: Sequence[int] = ()
    calls: Sequence[tuple[Future[Any], Sequence[int]]] = ()
    headers: list[entry.Header | None] = field(default_factory=list)


class StoreReader:
    """Used by one thread."""

    def __init__(self, rank: Rank, store: StorageBackend, pool: PinnedFiles | None) -> None:
        self.pool = pool
        self.rank, self.store, self.dock = rank, store, StagingBuffers(rank, store, codec=True)
        self.routes = {
            part.digest: Route(self.dock.as_cache(part), part.uniform_group.cache, part.slices)
            for part in self.dock.parts
        }
        self.dock.calls.submit(store.find, [bytes(32)], [0])  # connect before the first load

    def read(
        self, prefix: Prefix, blocks: BlockTables, start: int, stop: int, fence: Fence, asked: float
    ) -> int:
        """The bytes loaded. Once this returns or raises, nothing more is written to the cache."""
        if prefix.checkpoint and stop != prefix.checkpoint.position:
            raise ValueError("a window or a state cannot be loaded for part of its prompt")
        size = 0
        for _, _, width, track in self.dock.parts:
            first, last = track.rows(start, stop)
            used_blocks(track.cache, blocks[track.table], first, last - first, distinct=True)
            size += (last - first) * width
        with self.rank.copier.device_context():
            _Load(self, blocks, start, stop, fence).run(prefix, asked)
        return size

    def close(self) -> None:
        self.dock.close()


class _Load:
    """It goes on past a damaged entry, so that one failure clears all of a prompt's damage."""

    def __init__(
        self, reader: StoreReader, blocks: BlockTables, start: int, stop: int, fence: Fence
    ) -> None:
        self._reader, self._dock, self._options = reader, reader.dock, reader.rank.options
        self._blocks, self._start, self._stop, self._fence = blocks, start, stop, fence
        self._reading: deque[_Reading] = deque()
        self._copying: deque[tuple[_Reading, Sums]] = deque()
        self._planned: object = None
        self._cause: str | None = None
        self._damaged: list[bytes] = []
        self._foreign: list[bytes] = []

    def run(self, prefix: Prefix, asked: float) -> None:
        dock, deadline = self._dock, asked + self._options.lease
        try:
            for batches in dock.rounds(prefix, self._start, self._stop):
                if time.monotonic() > deadline:
                    raise StoreError(f"it is too slow: a load took over {self._options.lease:g} s")
                for batch in batches:
                    if (
                        batch.pieces[-1].stop
                        > batch.part.uniform_group.rows(self._start, self._stop)[0]
                    ):
                        self._fetch(batch)
            while self._reading or self._copying:
                self._advance()
        except BaseException:
            self._abandon()
            raise
        if self._cause:
            unusable = [*self._foreign, *self._undeletable()]
            raise ReadFailed(self._cause, unusable)

    def _fetch(self, batch: Batch) -> None:
        dock, pool, keys = self._dock, self._reader.pool, batch.keys()
        located = (pool.locate(key, entry.HEADER_BYTES) for key in keys) if pool else ()
        found: list[Found] = [place for place in located if place]
        if len(found) == len(keys):
            self._reading.append(_Reading(batch, keys, found))
            while self._reading:
                self._advance()
            return
        while dock.free.qsize() < len(keys) and (self._reading or self._copying):
            self._advance()
        slots = dock.take(len(keys))
        calls = dock.call(self._reader.store.get, slots, keys, [dock.views[slot] for slot in slots])
        self._reading.append(_Reading(batch, keys, [], slots, calls))

    def _advance(self) -> None:
        ready = self._reading and all(call.done() for call, _ in self._reading[0].calls)
        if len(self._copying) < (MAX_IN_FLIGHT if ready else 1):
            self._copy(self._reading[0])
        else:
            self._check(*self._copying.popleft())

    def _copy(self, reading: _Reading) -> None:
        dock, batch = self._dock, reading.batch
        for call, slots in reading.calls:
            for slot, size in zip(slots, call.result(self._options.timeout), strict=True):
                reading.found.append((dock.addresses[slot], dock.views[slot], size))
        reading.headers = list(map(self._header, reading.keys, reading.found, batch.sizes()))
        if self._planned is None:
            self._fence.synchronize()
        spans = batch.spans(address for address, *_ in reading.found)
        copy, sizes = None if self._cause else self._plan(batch), batch.sizes()
        stored = [h.stored_size if h else n for h, n in zip(reading.headers, sizes, strict=True)]
        if dock.codec and stored != sizes:
            wait = dock.codec.scatter(copy, spans, stored)
        else:
            wait = dock.bounce_buffer.scatter(copy, spans)
        self._copying.append((self._reading.popleft(), wait))

    def _plan(self, batch: Batch) -> Plan:
        (part, pieces), track = batch, batch.part.uniform_group
        first, (start, stop) = pieces[0].first, track.rows(self._start, self._stop)
        start, stop = max(start, first), min(stop, pieces[-1].stop)
        route, places = self._reader.routes[part.digest], range(len(pieces))
        # The heads of a round differ only in their route.
        if self._planned != (span := (id(track), start, route.dest_pages)):
            blocks = self._blocks[track.table]
            self._last = plan(route, places, blocks, stop - start, start - first, start)
            self._planned = span
        return self._last._replace(route=route)

    def _header(self, key: bytes, found: Found, expected: int) -> entry.Header | None:
        _, first_bytes, size = found
        if size is None:
            self._cause = self._cause or GONE
            return None
        try:
            header = entry.read_header(first_bytes, size, key)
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
        store, submit, timeout = self._reader.store, self._dock.calls.submit, self._options.timeout
        try:
            # A pool's file is written anew as soon as it is evicted, and that is no damage.
            there = submit(store.find, self._damaged, [0] * len(self._damaged)).result(timeout)
            if any(there):
                submit(store.delete, self._damaged).result(timeout)
            elif not self._foreign:
                self._cause = GONE
        except (StoreError, TimeoutError):
            return self._damaged
        return []

    def _abandon(self) -> None:
        try:
            self._dock.bounce_buffer.drain()
        finally:
            for reading in self._reading:
                for call, slots in reading.calls:
                    call.cancel()
                    self._dock.give_after(call, slots)
        while self._copying:
            self._check(*self._copying.popleft())
