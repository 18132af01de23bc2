"""Saving a prefix: entries are gathered into slots while threads write earlier ones."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from kvconn.backends.base import Rank
from kvconn.backends.store.dock import Batch, Dock
from kvconn.cache.parts import Part
from kvconn.cache.plan import Route, plan, used_blocks
from kvconn.errors import StoreError
from kvconn.protocol.chains import CHUNK_TOKENS, Prefix
from kvconn.stores import entry
from kvconn.stores.base import Store
from kvconn.stores.file import reported
from kvconn.stores.pool import Pool

SLOW = "it is slower than the prompts come, so saves are being dropped"


@dataclass(frozen=True)
class Save:
    """Leave to store positions `start` to `stop` of `blocks`. It is plain data, for every rank."""

    request_id: str
    blocks: Sequence[int]
    start: int
    _prefix: Prefix = field(repr=False)
    _number: int = field(repr=False)
    _follows: int = field(repr=False)  # the save without which this one is of no use
    _seconds: float = field(repr=False)  # after which it is dropped
    _holders: Mapping[bytes, Sequence[bytes]] = field(repr=False)  # the ranks that share each part

    @property
    def stop(self) -> int:
        return self._prefix.tokens


class StoreWriter:
    """Used by one thread."""

    def __init__(self, rank: Rank, store: Store, pool: Pool | None, name: bytes) -> None:
        self._rank, self._store, self._pool, self._name = rank, store, pool, name
        self._dock = dock = Dock(rank, store)
        self._routes = {p.digest: Route(rank.cache, dock.as_cache(p), p.shares) for p in dock.parts}

    def write(self, save: Save, deadline: float) -> int:
        """The bytes that the store lacked. Once this returns or raises, the cache is not read."""
        used_blocks(self._rank.cache, save.blocks, save.start, save.stop - save.start)
        timeout, written = self._rank.options.timeout, 0
        puts: deque[Future[None]] = deque()
        try:
            missing = self._missing(save, deadline)
            for window in self._dock.windows(save.start, save.stop):
                # Only between windows, since a chunk that lacks a part is of no use.
                if time.monotonic() > deadline:
                    raise StoreError(SLOW)
                for batch in self._batches(save, window, missing):
                    puts += self._put(save, batch)
                    written += sum(batch.sizes())
                    while puts and puts[0].done():
                        puts.popleft().result()
            while puts:
                puts.popleft().result(timeout)
        except TimeoutError:
            for put in puts:
                put.cancel()
            raise
        return written

    def close(self) -> None:
        self._dock.close()

    def _missing(self, save: Save, deadline: float) -> set[tuple[int, bytes]]:
        """The chunks and parts that are this rank's to write, and that the store lacks."""
        if time.monotonic() > deadline:
            raise StoreError(SLOW)
        prefix = save._prefix
        chunks = range(save.start // CHUNK_TOKENS, len(prefix.links))
        ours = [(c, p.digest) for c in chunks for p in self._dock.parts if self._turn(save, c, p)]
        keys, stamps = [prefix.key(*x) for x in ours], [prefix.chunk_stamp(c) for c, _ in ours]
        finding = self._dock.calls.submit(self._store.find, keys, stamps)
        try:
            found = finding.result(self._rank.options.timeout)
        finally:
            finding.cancel()
        return {wanted for wanted, there in zip(ours, found, strict=True) if not there}

    def _turn(self, save: Save, chunk: int, part: Part) -> bool:
        holders = save._holders.get(part.digest)
        return not holders or holders[chunk % len(holders)] == self._name

    def _batches(
        self, save: Save, window: range, missing: set[tuple[int, bytes]]
    ) -> Iterator[Batch]:
        for part in self._dock.parts:
            lacking = [(chunk, part.digest) in missing for chunk in window]
            first = window.start
            for lacks, group in itertools.groupby(lacking):
                stop = first + len(list(group))
                if lacks:
                    yield Batch(save._prefix, part, range(first, stop))
                first = stop

    def _put(self, save: Save, batch: Batch) -> list[Future[None]]:
        if self._pool and self._put_in_place(self._pool, save, batch):
            return []
        dock = self._dock
        slots = dock.take(len(batch.chunks))
        try:
            headers = self._gather(save, batch, [dock.addresses[slot] for slot in slots])
        except BaseException:
            dock.give(slots)
            raise
        values = []
        for slot, header, size in zip(slots, headers, batch.sizes(), strict=True):
            values.append(dock.views[slot][: entry.HEADER_BYTES + size])
            values[-1][: entry.HEADER_BYTES] = header
        calls = dock.call(self._store.put, slots, batch.keys(), values, batch.stamps())
        for call in calls:
            dock.give_after(*call)
        return [put for put, _ in calls]

    def _put_in_place(self, pool: Pool, save: Save, batch: Batch) -> bool:
        """False if the pool has too few files to spare."""
        with reported(), pool.claim(batch.stamps()) as claims:
            if claims:
                headers = self._gather(save, batch, [claim.berth.address for claim in claims])
                pool.commit(claims, batch.keys(), headers, batch.stamps())
            return bool(claims)

    def _gather(self, save: Save, batch: Batch, addresses: Sequence[int]) -> list[bytes]:
        """Fill in the KV of entries at `addresses`, and give their headers."""
        (_, part, chunks), sizes, shuttle = batch, batch.sizes(), self._dock.shuttle
        span = sum(sizes) // part.token_bytes, chunks.start * CHUNK_TOKENS
        copy = plan(self._routes[part.digest], save.blocks, range(len(chunks)), *span)
        with self._rank.copier.active():
            try:
                sums = shuttle.gather(copy, batch.pieces(addresses))
            except BaseException:
                shuttle.drain()
                raise
        return [
            entry.pack_header(entry.Header(size // part.token_bytes, key, size, size, total))
            for key, size, total in zip(batch.keys(), sizes, sums, strict=True)
        ]
