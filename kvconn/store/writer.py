"""Saving part of a rank's cache as entries.

A save first asks which of its entries the store lacks. It then gathers those from the cache into
slots, a batch at a time, while the store's threads write out the batches before.
"""

import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kvconn.cache.groups import BlockTables
from kvconn.cache.plan import Plan, Route, plan
from kvconn.copy.base import Span
from kvconn.copy.codec.backoff import Backoff
from kvconn.copy.codec.format import TILE_BYTES
from kvconn.errors import Cause, StoreError
from kvconn.rank import Rank
from kvconn.store import entry
from kvconn.store.calls import Call, Deadline
from kvconn.store.client import StoreClient
from kvconn.store.header import expiry_time
from kvconn.store.keys import EntryRef, HeadShard
from kvconn.store.pinning import PinnedTier
from kvconn.store.save import DROPPED, Save
from kvconn.store.staging import EntryBatch, StagingBuffers

log = logging.getLogger(__name__)


class _Gathered(NamedTuple):
    """What the headers of a batch need to say about its KV, with an item for each entry."""

    checksums: list[int]
    stored_sizes: list[int]


class StoreWriter:
    """What a rank's saves to one tier share: buffers and routes. `kvconn-save` owns it."""

    def __init__(
        self, rank: Rank, client: StoreClient, pinned: PinnedTier | None, name: bytes
    ) -> None:
        self._rank = rank
        self._client = client
        self._pinned = pinned
        self._name = name
        self.written_bytes = 0  # The KV of every save so far, including those that then failed.
        compress = _choose_compression(rank, pinned)
        self._staging = StagingBuffers(rank, client, with_codec=compress)
        self._routes: dict[bytes, Route] = {}
        # Whether KV shrinks depends on its dtype, which can differ only between uniform groups.
        self._compression_backoffs: dict[int, Backoff] = {}
        for shard in self._staging.shards:
            dest = self._staging.bounce_cache(shard)
            self._routes[shard.digest] = Route(shard.uniform_group.cache, dest, shard.slices)
            self._compression_backoffs[id(shard.uniform_group)] = Backoff()

    def write(self, save: Save, drop_at: float) -> int:
        """Run a save and return the bytes of KV that it added to the store.

        After `drop_at` the save begins no further round. What it has begun may take up to `lease`.
        Once this returns or raises, the save no longer reads the cache.
        """
        last_round = Deadline(drop_at, DROPPED.message)
        deadline = Deadline.after(self._rank.options.lease, "a save")
        threads = self._staging.threads
        rounds = list(self._staging.rounds(save.prefix, save.start, save.stop))
        last_round.check()
        missing_keys = self._find_missing(self._own(save, rounds), deadline)
        written_before = self.written_bytes
        puts: deque[Call[None]] = deque()
        try:
            for batches in rounds:
                # A save stops only between rounds, since a chunk that lacks a shard is of no use.
                last_round.check()
                for batch in _only_missing(batches, missing_keys):
                    puts += self._put(save, batch, deadline)
                    self.written_bytes += sum(batch.kv_sizes())
                    while puts and puts[0].future.done():  # A failed put ends the save early.
                        threads.wait(puts.popleft(), deadline)
            for put in puts:
                threads.wait(put, deadline)
        except StoreError as error:
            # After any other failure, the puts that have begun still leave a usable head.
            if error.cause == Cause.TIMEOUT or deadline.has_passed():
                for put in puts:
                    put.give_up()
            raise
        return self.written_bytes - written_before

    def own_entries(self, save: Save, start: int, stop: int) -> list[EntryRef]:
        """Return this rank's entries of a save's prefix, for positions `start` to `stop`."""
        return self._own(save, self._staging.rounds(save.prefix, start, stop))

    def close(self) -> None:
        self._staging.close()

    def _own(self, save: Save, rounds: Iterable[list[EntryBatch]]) -> list[EntryRef]:
        own: list[EntryRef] = []
        for batch in itertools.chain.from_iterable(rounds):
            own += [ref for ref in batch.entries if self._is_own(save, batch.shard, ref)]
        return own

    def _find_missing(self, own: Sequence[EntryRef], deadline: Deadline) -> set[bytes]:
        """Return the keys of those entries that the store lacks."""
        keys = [ref.key for ref in own]
        access_times = [ref.access_time for ref in own]
        found = self._staging.threads.call(deadline, self._client.find, keys, access_times)
        return {key for key, there in zip(keys, found, strict=True) if not there}

    def _is_own(self, save: Save, shard: HeadShard, ref: EntryRef) -> bool:
        """Ranks that hold the same shard, such as an MLA latent, take its entries in turn."""
        holders = save.holders.get(shard.digest)
        return not holders or holders[ref.number % len(holders)] == self._name

    def _put(self, save: Save, batch: EntryBatch, deadline: Deadline) -> list[Call[None]]:
        """Gather a batch from the cache, and return the calls that are writing it to the store."""
        if self._pinned and self._put_in_place(self._pinned, save, batch):
            return []
        staging = self._staging
        slots = staging.acquire(len(batch.entries), deadline)
        try:
            headers = self._gather(save, batch, [staging.addresses[slot] for slot in slots])
        except BaseException:
            staging.release(slots)
            raise
        values = []
        for slot, header in zip(slots, headers, strict=True):
            value = staging.views[slot][: entry.HEADER_BYTES + header.stored_size]
            value[: entry.HEADER_BYTES] = entry.pack_header(header)
            values.append(value)
        keys = batch.keys()
        access_times = batch.access_times()
        client = self._client
        calls = staging.start_calls(
            staging.threads, client.put, slots, keys, values, access_times, batched=client.batched
        )
        for started in calls:
            staging.release_after(started)
        return [started.call for started in calls]

    def _put_in_place(self, pinned: PinnedTier, save: Save, batch: EntryBatch) -> bool:
        """Gather a batch straight into pinned files. Return False if too few of them are free."""
        access_times = batch.access_times()
        with pinned.reserve(access_times) as files:
            if not files:
                return False
            headers = self._gather(save, batch, [file.mapped.address for file in files])
            packed_headers = [entry.pack_header(header) for header in headers]
            pinned.files.commit(files, batch.keys(), packed_headers, access_times)
            return True

    def _gather(
        self, save: Save, batch: EntryBatch, addresses: Sequence[int]
    ) -> list[entry.Header]:
        """Fill in the KV of the entries that begin at `addresses`, and return their headers."""
        shard = batch.shard
        first_row = batch.entries[0].first_row
        copy_plan = plan(
            self._routes[shard.digest],
            source_blocks=BlockTables.of(save.blocks)[shard.uniform_group.table],
            dest_blocks=range(len(batch.entries)),
            tokens=batch.entries[-1].stop_row - first_row,
            source_start=first_row,
        )
        with self._rank.copier.device_context():
            try:
                gathered = self._copy_out(shard, copy_plan, batch.kv_spans(addresses))
            except BaseException:
                self._staging.bounce_buffer.drain()  # The device may still be reading the cache.
                raise
        headers = []
        for index, ref in enumerate(batch.entries):
            rows = ref.stop_row - ref.first_row
            header = entry.Header(
                tokens=rows,
                key=ref.key,
                size=rows * shard.token_bytes,
                stored_size=gathered.stored_sizes[index],
                checksum=gathered.checksums[index],
                expires_at=expiry_time(self._rank.options.store_ttl),
            )
            headers.append(header)
        return headers

    def _copy_out(self, shard: HeadShard, copy_plan: Plan, spans: Sequence[Span]) -> _Gathered:
        """Copy KV from the cache to `spans`, and compress it if that is likely to pay."""
        codec = self._staging.codec
        backoff = self._compression_backoffs[id(shard.uniform_group)]
        kv_sizes = [size for _, size in spans]
        if codec and max(kv_sizes) >= TILE_BYTES and backoff.due():
            checksums, stored_sizes = codec.gather(copy_plan, spans)
            backoff.note(paid=stored_sizes != kv_sizes)
            return _Gathered(checksums, stored_sizes)
        checksums = self._staging.bounce_buffer.gather(copy_plan, spans)
        return _Gathered(checksums, kv_sizes)


def _only_missing(batches: Iterable[EntryBatch], missing_keys: set[bytes]) -> Iterator[EntryBatch]:
    """Cut batches down to their runs of consecutive entries that are still to be written."""
    for batch in batches:
        runs = itertools.groupby(batch.entries, lambda ref: ref.key in missing_keys)
        for is_missing, run in runs:
            if is_missing:
                yield EntryBatch(batch.shard, list(run))


def _choose_compression(rank: Rank, pinned: PinnedTier | None) -> bool:
    """Return whether this rank compresses new entries, and log why."""
    wanted = rank.options.compress  # None leaves the choice to kvconn.
    if wanted is not None:
        compress = wanted
        reason = f"compress is {str(wanted).lower()}"
    elif rank.options.encrypt:
        compress = False
        reason = "the size of a sealed entry would say something about its KV"
    elif pinned:
        compress = False
        reason = "a pinned folder's files have one size"
    elif rank.cache.device == "cuda":
        compress = True
        reason = "the cache is on a GPU"
    else:
        compress = False
        reason = "a CPU would be slow at it"
    outcome = "are compressed where they shrink" if compress else "are not compressed"
    log.info("kvconn: new entries %s, as %s", outcome, reason)
    return compress
