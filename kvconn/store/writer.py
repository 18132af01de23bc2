"""Saving part of a rank's cache as entries.

A save asks which of its entries the store lacks. It gathers those from the cache into slots, a
batch at a time, while the store's threads write out the batches before.

With a pinned folder, it gathers straight into the folder's files, as pinning.py describes.
"""

import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from kvconn.cache.groups import BlockTables
from kvconn.cache.plan import Plan, plan
from kvconn.copy.base import Span
from kvconn.copy.codec.backoff import Backoff
from kvconn.copy.codec.format import TILE_BYTES
from kvconn.errors import Cause, StoreError
from kvconn.rank import Rank
from kvconn.store import entry
from kvconn.store.batches import EntryBatch
from kvconn.store.calls import Call, Deadline
from kvconn.store.client import StoreClient
from kvconn.store.header import expiry_time
from kvconn.store.keys import EntryRef, HeadShard
from kvconn.store.pinning import PinnedTier, PinnedWrites, WaitForHeaders
from kvconn.store.save import DROPPED, Save
from kvconn.store.staging import StagingBuffers

log = logging.getLogger(__name__)


class StoreWriter:
    """What a rank's saves to one tier share: buffers and threads. `kvconn-save` owns it."""

    def __init__(
        self, rank: Rank, client: StoreClient, pinned: PinnedTier | None, name: bytes
    ) -> None:
        self._rank = rank
        self._client = client
        self._in_place = PinnedWrites(pinned) if pinned else None
        self._name = name
        self.written_bytes = 0  # The KV of every save so far, including those that then failed.
        compress = _choose_compression(rank, pinned)
        self._staging = StagingBuffers(rank, client, with_codec=compress)
        (self._bounce_buffer,) = self._staging.bounce_buffers
        # Whether KV shrinks depends on its dtype, which can differ only between uniform groups.
        self._compression_backoffs = {
            id(shard.uniform_group): Backoff() for shard in self._staging.shards
        }

    def write(self, save: Save, drop_at: float) -> int:
        """Run a save and return the bytes of KV that it added to the store.

        After `drop_at` the save begins no further round. What it has begun may take up to `lease`.
        Once this returns or raises, the save no longer reads the cache.
        """
        last_round = Deadline(drop_at, DROPPED.message)
        deadline = Deadline.after(self._rank.options.lease, "a save")
        last_round.check()
        rounds = self._missing_rounds(save, deadline)
        written_before = self.written_bytes
        with self._rank.copier.device_context():
            try:
                self._write_rounds(save, rounds, last_round, deadline)
            finally:
                if self._in_place:
                    self._in_place.finish()  # Even a save that stops early leaves a usable head.
        return self.written_bytes - written_before

    def own_entries(self, save: Save, start: int, stop: int) -> list[EntryRef]:
        """Return this rank's entries of a save's prefix, for positions `start` to `stop`."""
        return self._own(save, self._staging.batching.rounds(save.prefix, start, stop))

    def close(self) -> None:
        self._staging.close()

    def _own(self, save: Save, rounds: Iterable[list[EntryBatch]]) -> list[EntryRef]:
        own: list[EntryRef] = []
        for batch in itertools.chain.from_iterable(rounds):
            pairs = zip(itertools.cycle(batch.shards), batch.entries, strict=False)
            own += [ref for shard, ref in pairs if self._is_own(save, shard, ref)]
        return own

    def _missing_rounds(self, save: Save, deadline: Deadline) -> Iterator[list[EntryBatch]]:
        """Yield each round of a save, with only this rank's entries that the store lacks."""
        rounds = self._staging.batching.rounds(save.prefix, save.start, save.stop)
        if self._client.direct:  # Asking round by round lets the first copy start sooner.
            for batches in rounds:
                yield from self._keep_missing(save, [batches], deadline)
        else:  # Asking once saves round trips.
            yield from self._keep_missing(save, list(rounds), deadline)

    def _keep_missing(
        self, save: Save, rounds: Sequence[list[EntryBatch]], deadline: Deadline
    ) -> Iterator[list[EntryBatch]]:
        """Ask the store about these rounds in one call, and yield what it lacks of each."""
        keys = self._find_missing(self._own(save, rounds), deadline)
        for batches in rounds:
            yield [part for batch in batches for part in batch.only(keys)]

    def _find_missing(self, own: Sequence[EntryRef], deadline: Deadline) -> set[bytes]:
        """Return the keys of those entries that the store lacks."""
        keys = [ref.key for ref in own]
        access_times = [ref.access_time for ref in own]
        if self._client.direct:  # It cannot hang, and waking another thread would take longer.
            found = self._client.find(keys, access_times)
        else:
            found = self._staging.threads.call(deadline, self._client.find, keys, access_times)
        return {key for key, there in zip(keys, found, strict=True) if not there}

    def _is_own(self, save: Save, shard: HeadShard, ref: EntryRef) -> bool:
        """Ranks that hold the same shard, such as an MLA latent, take its entries in turn."""
        holders = save.holders.get(shard.digest)
        return not holders or holders[ref.number % len(holders)] == self._name

    def _write_rounds(
        self,
        save: Save,
        rounds: Iterable[list[EntryBatch]],
        last_round: Deadline,
        deadline: Deadline,
    ) -> None:
        """Write the entries of these rounds. Some in pinned files may still be unfinished."""
        threads = self._staging.threads
        puts: deque[Call[None]] = deque()
        try:
            for batches in rounds:
                # A save stops only between rounds, since a chunk that lacks a shard is of no use.
                last_round.check()
                for batch in batches:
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

    def _put(self, save: Save, batch: EntryBatch, deadline: Deadline) -> list[Call[None]]:
        """Gather a batch from the cache, and return the calls that are writing it to the store."""
        start_gather = partial(self._start_gather, save, batch)
        if self._in_place and self._in_place.start(batch, start_gather):
            return []
        staging = self._staging
        slots = staging.acquire(len(batch.entries), deadline)
        try:
            wait_for_headers = start_gather([staging.addresses[slot] for slot in slots])
            headers = wait_for_headers()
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

    def _start_gather(
        self, save: Save, batch: EntryBatch, addresses: Sequence[int]
    ) -> WaitForHeaders:
        """Start to fill in the KV of the entries that begin at `addresses`."""
        first_row = batch.entries[0].first_row
        copy_plan = plan(
            self._staging.route(batch, self._bounce_buffer, to_cache=False),
            source_blocks=BlockTables.of(save.blocks)[batch.uniform_group.table],
            dest_blocks=range(batch.chunk_count),
            tokens=batch.entries[-1].stop_row - first_row,
            source_start=first_row,
        )
        try:
            return self._copy_out(batch, copy_plan, batch.kv_spans(addresses))
        except BaseException:
            self._bounce_buffer.drain()  # The device may still be reading the cache.
            raise

    def _copy_out(
        self, batch: EntryBatch, copy_plan: Plan, spans: Sequence[Span]
    ) -> WaitForHeaders:
        """Start to copy KV from the cache to `spans`, and compress it if that is likely to pay."""
        codec = self._staging.codec
        backoff = self._compression_backoffs[id(batch.uniform_group)]
        kv_sizes = batch.kv_sizes()
        if codec and max(kv_sizes) >= TILE_BYTES and backoff.due():
            checksums, stored_sizes = codec.gather(copy_plan, spans)
            backoff.note(paid=stored_sizes != kv_sizes)
            return lambda: self._headers(batch, checksums, stored_sizes)
        wait_for_sums = self._bounce_buffer.gather(copy_plan, spans)
        return lambda: self._headers(batch, wait_for_sums(), kv_sizes)

    def _headers(
        self, batch: EntryBatch, checksums: Sequence[int], stored_sizes: Sequence[int]
    ) -> list[entry.Header]:
        expires_at = expiry_time(self._rank.options.store_ttl)
        headers = []
        for ref, size, stored_size, checksum in zip(
            batch.entries, batch.kv_sizes(), stored_sizes, checksums, strict=True
        ):
            tokens = ref.stop_row - ref.first_row
            headers.append(entry.Header(tokens, ref.key, size, stored_size, checksum, expires_at))
        return headers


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
