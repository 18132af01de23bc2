"""Saving a prefix: entries are gathered into slots while threads write earlier ones."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from kvconn.cache.groups import BlockTables
from kvconn.cache.plan import Plan, Route, plan
from kvconn.copy.base import Span
from kvconn.copy.codec.backoff import Backoff
from kvconn.copy.codec.format import TILE_BYTES
from kvconn.errors import StoreError
from kvconn.rank import Rank
from kvconn.store import entry
from kvconn.store.backends.base import StorageBackend
from kvconn.store.backends.file import reported
from kvconn.store.backends.file.pinned import PinnedFiles
from kvconn.store.keys import HeadShard, Prefix
from kvconn.store.staging import Batch, StagingBuffers

log = logging.getLogger(__name__)

SLOW = "it is slower than the prompts come, so saves are being dropped"


@dataclass(frozen=True)
class Save:
    """Leave to store positions `start` to `stop` of `blocks`. It is plain data, for every rank."""

    request_id: str
    blocks: Sequence[int] | BlockTables
    start: int
    prefix: Prefix = field(repr=False)
    number: int = field(repr=False)
    follows: int = field(repr=False)  # the save without which this one is of no use
    seconds: float = field(repr=False)  # after which it is dropped
    holders: Mapping[bytes, Sequence[bytes]] = field(repr=False)  # the ranks that share each part

    @property
    def stop(self) -> int:
        return self.prefix.tokens


class StoreWriter:
    """Used by one thread."""

    def __init__(
        self, rank: Rank, store: StorageBackend, pool: PinnedFiles | None, name: bytes
    ) -> None:
        self._rank, self._store, self._pool, self._name = rank, store, pool, name
        self._dock = dock = StagingBuffers(rank, store, _compresses(rank, pool))
        # A hybrid's tracks may differ in dtype. The heads of one do not.
        self._tries = {id(part.uniform_group): Backoff() for part in dock.parts}
        self._routes = {
            p.digest: Route(p.uniform_group.cache, dock.as_cache(p), p.slices) for p in dock.parts
        }

    def write(self, save: Save, deadline: float) -> int:
        """The bytes that the store lacked. Once this returns or raises, the cache is not read."""
        rounds = list(self._dock.rounds(save.prefix, save.start, save.stop))
        timeout, written = self._rank.options.timeout, 0
        puts: deque[Future[None]] = deque()
        try:
            missing = self._missing(save, itertools.chain(*rounds), deadline)
            for batches in rounds:
                # Only between rounds, since a chunk that lacks a part is of no use.
                if time.monotonic() > deadline:
                    raise StoreError(SLOW)
                for batch in _lacking(batches, missing):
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

    def _missing(self, save: Save, batches: Iterable[Batch], deadline: float) -> set[bytes]:
        """The keys that are this rank's to write, and that the store lacks."""
        if time.monotonic() > deadline:
            raise StoreError(SLOW)
        ours = [p for part, pieces in batches for p in pieces if self._turn(save, p.number, part)]
        keys, stamps = [piece.key for piece in ours], [piece.stamp for piece in ours]
        finding = self._dock.calls.submit(self._store.find, keys, stamps)
        try:
            found = finding.result(self._rank.options.timeout)
        finally:
            finding.cancel()
        return {key for key, there in zip(keys, found, strict=True) if not there}

    def _turn(self, save: Save, number: int, part: HeadShard) -> bool:
        holders = save.holders.get(part.digest)
        return not holders or holders[number % len(holders)] == self._name

    def _put(self, save: Save, batch: Batch) -> list[Future[None]]:
        if self._pool and self._put_in_place(self._pool, save, batch):
            return []
        dock = self._dock
        slots = dock.take(len(batch.pieces))
        try:
            headers = self._gather(save, batch, [dock.addresses[slot] for slot in slots])
        except BaseException:
            dock.give(slots)
            raise
        values = []
        for slot, header in zip(slots, headers, strict=True):
            values.append(dock.views[slot][: entry.HEADER_BYTES + header.stored_size])
            values[-1][: entry.HEADER_BYTES] = entry.pack_header(header)
        calls = dock.call(self._store.put, slots, batch.keys(), values, batch.stamps())
        for call in calls:
            dock.give_after(*call)
        return [put for put, _ in calls]

    def _put_in_place(self, pool: PinnedFiles, save: Save, batch: Batch) -> bool:
        """False if the pool has too few files to spare."""
        with reported(), pool.claim(batch.stamps()) as claims:
            if claims:
                headers = self._gather(save, batch, [claim.berth.address for claim in claims])
                packed = list(map(entry.pack_header, headers))
                pool.commit(claims, batch.keys(), packed, batch.stamps())
            return bool(claims)

    def _gather(self, save: Save, batch: Batch, addresses: Sequence[int]) -> list[entry.Header]:
        """Fill in the KV of entries at `addresses`, and give their headers."""
        (part, pieces), sizes, shuttle = batch, batch.sizes(), self._dock.bounce_buffer
        blocks, first = BlockTables.of(save.blocks)[part.uniform_group.table], pieces[0].first
        places, rows = range(len(pieces)), pieces[-1].stop - first
        copy = plan(self._routes[part.digest], blocks, places, rows, first)
        with self._rank.copier.device_context():
            try:
                sums, stored = self._fill(part, copy, batch.spans(addresses))
            except BaseException:
                shuttle.drain()
                raise
        return [
            entry.Header(size // part.token_bytes, key, size, count, total)
            for key, size, count, total in zip(batch.keys(), sizes, stored, sums, strict=True)
        ]

    def _fill(
        self, part: HeadShard, copy: Plan, spans: Sequence[Span]
    ) -> tuple[list[int], list[int]]:
        """The checksums, and the bytes stored."""
        codec, tries = self._dock.codec, self._tries[id(part.uniform_group)]
        sizes = [size for _, size in spans]
        if not (codec and max(sizes) >= TILE_BYTES and tries.due()):
            return self._dock.bounce_buffer.gather(copy, spans), sizes
        sums, stored = codec.gather(copy, spans)
        tries.note(paid=stored != sizes)
        return sums, stored


def _compresses(rank: Rank, pool: PinnedFiles | None) -> bool:
    wanted = rank.options.compress
    if wanted is not None:
        on, why = wanted, f"compress is {str(wanted).lower()}"
    elif pool:
        on, why = False, "a pinned folder's files have one size"
    else:
        on = rank.cache.device == "cuda"
        why = "the cache is on a GPU" if on else "a CPU would be slow at it"
    how = "are compressed where they shrink" if on else "are not compressed"
    log.info("kvconn: new entries %s, as %s", how, why)
    return on


def _lacking(batches: Iterable[Batch], missing: set[bytes]) -> Iterator[Batch]:
    for part, pieces in batches:
        for lacks, some in itertools.groupby(pieces, lambda piece: piece.key in missing):
            if lacks:
                yield Batch(part, list(some))
