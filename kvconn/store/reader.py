"""Loading a stored prefix into a rank's cache.

A load is a pipeline of batches, so that the store reads later entries while the device copies
earlier ones.

    Stage      What happens                                   It moves on when
    fetching   the store's threads read entries into slots    the reads end; headers are checked
    copying    the device checksums the KV, fills the cache   the copy ends; checksums are checked
    done       the slots are free again

The KV is in the cache before its checksum is known. That is safe because a load with a bad entry
is reported as failed, and the engine then uses none of its positions.

Each entry is read from the tier in which the lookup found it.
"""

import itertools
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvconn.cache.plan import Plan, plan, used_blocks
from kvconn.config.options import STORE
from kvconn.copy.base import MAX_IN_FLIGHT, BounceBuffer, Fence, Sums
from kvconn.errors import Cause, Failure, StoreError
from kvconn.loads import Load, LoadJob, Result, TierWait
from kvconn.rank import Rank
from kvconn.store import entry
from kvconn.store.batches import EntryBatch
from kvconn.store.calls import Call, Deadline
from kvconn.store.client import StoreClient
from kvconn.store.keys import Prefix
from kvconn.store.pinning import PinnedTier
from kvconn.store.staging import SlotCall, StagingBuffers

EVICTED = Failure(
    "an entry was evicted between its lookup and its load; the store may be too small",
    Cause.EVICTED,
)


class StoreJob(LoadJob):
    """A load of a stored prefix, and its account of what each tier supplied."""

    def __init__(self, load: Load, fence: Fence, prefix: Prefix) -> None:
        super().__init__(load, fence)
        self.prefix = prefix
        self._far_keys = load.grant.far_keys
        self.farthest_tier = max(self._far_keys.values(), default=0)
        self.blamed_tier = self.farthest_tier  # A failure is reported as this tier's.
        self.unusable_keys: Sequence[bytes] = ()  # The bad entries that remain in that tier.
        self.tier_bytes: Counter[int] = Counter()
        self.tier_seconds: dict[int, float] = defaultdict(float)

    def tier_of(self, key: bytes) -> int:
        """Return the tier in which the lookup found an entry."""
        return self._far_keys.get(key, 0)

    def succeeded(self, backend: str, nbytes: int) -> Result:
        tokens = self.stop - self.start
        read_bytes = self.tier_bytes.total()
        waits = [
            TierWait(tier, tokens * share // read_bytes, self.tier_seconds[tier])
            for tier, share in self.tier_bytes.items()
        ]
        return replace(super().succeeded(backend, nbytes), tier_waits=tuple(waits))

    def failed(self, failure: Failure) -> Result:
        waits = []
        seconds = self.tier_seconds[self.blamed_tier]
        if seconds and failure.cause in (Cause.TIMEOUT, Cause.STORE_SLOW):
            # The whole load would have taken at least this long.
            waits.append(TierWait(self.blamed_tier, self.stop - self.start, seconds))
        # Prefixes.report knows a store's results by their backend, even if they are failures.
        return replace(
            super().failed(failure),
            backend=STORE,
            tier=self.blamed_tier,
            tier_waits=tuple(waits),
            unusable_keys=tuple(self.unusable_keys),
        )


class StoreReader:
    """The buffers and threads of the loads that go as far as one tier. `kvconn-fetch` owns it.

    `clients` are those of that tier and of the nearer ones.
    """

    def __init__(
        self, rank: Rank, clients: Sequence[StoreClient], pinned: PinnedTier | None
    ) -> None:
        self.rank = rank
        self.clients = clients
        self.pinned = pinned
        *nearer, client = clients
        # Only pinned files keep PCIe busy. DMA then fills one buffer while kernels empty the other.
        buffers = 2 if pinned and not nearer else 1
        # Any engine may have written compressed entries, whatever this one's options are.
        self.staging = StagingBuffers(rank, client, nearer, with_codec=True, bounce_buffers=buffers)
        by_group = itertools.groupby(self.staging.shards, lambda shard: shard.uniform_group)
        self._row_bytes_by_group = [
            (group, sum(shard.token_bytes for shard in shards)) for group, shards in by_group
        ]
        # Each tier has its own threads, so that calls that hang in one hold up none in another.
        self.threads = [*map(self.staging.add_threads, nearer), self.staging.threads]
        self.staging.threads.submit(client.probe)  # Connect before the first load.

    def read(
        self,
        job: StoreJob,
        deadline: Deadline,
        before_batch: Callable[["LoadPipeline"], None],
    ) -> int:
        """Run a load and return its size. Once this returns or raises, it writes nothing more.

        `before_batch` may run other loads, once it has drained the pipeline that it is given.
        """
        prefix = job.prefix
        if prefix.checkpoint and job.stop != prefix.checkpoint.position:
            raise ValueError("a window or a state cannot be loaded for part of its prompt")
        nbytes = 0
        for group, row_bytes in self._row_bytes_by_group:
            first_row, stop_row = group.rows(job.start, job.stop)
            rows = stop_row - first_row
            # A bad block table raises here, before anything is written.
            used_blocks(group.cache, job.dest[group.table], first_row, rows, distinct=True)
            nbytes += rows * row_bytes
        with self.rank.copier.device_context():
            LoadPipeline(self, job, deadline).run(prefix, before_batch)
        return nbytes

    def close(self) -> None:
        self.staging.close()


class _FetchedEntry(NamedTuple):
    """An entry in a slot or in a pinned file, not yet checked."""

    address: int
    first_bytes: memoryview  # At least the header, if the entry is that long.
    size: int | None  # None if the store no longer has it.


@dataclass
class _BatchInFlight:
    """A batch in the pipeline. One that lies in pinned files has no slots and no calls."""

    batch: EntryBatch
    keys: list[bytes]
    tiers: list[int]
    fetched: list[_FetchedEntry] = field(default_factory=list)
    slots: Sequence[int] = ()
    calls: Sequence[SlotCall[list[int | None]]] = ()
    headers: list[entry.Header | None] = field(default_factory=list)  # None for a bad entry.

    def is_fetched(self) -> bool:
        return all(call.future.done() for call, _ in self.calls)


class _Copy(NamedTuple):
    """A batch that the device is copying."""

    in_flight: _BatchInFlight
    wait_for_sums: Sums


class LoadPipeline:
    """One load's batches in flight, and the bad entries met so far. `kvconn-fetch` owns it.

    After a bad entry it writes no more to the cache, but goes on checking. One failed load thus
    removes all of a prompt's damaged entries, and the next load does not fail on another.
    """

    def __init__(self, reader: StoreReader, job: StoreJob, deadline: Deadline) -> None:
        self.deadline = deadline
        self._reader = reader
        self._staging = reader.staging
        self._job = job
        self._fetching: deque[_BatchInFlight] = deque()
        self._copying: deque[_Copy] = deque()
        self._passed_fence = False
        self._bounce_buffers = itertools.cycle(reader.staging.bounce_buffers)
        self._failure: Failure | None = None
        self._failed_tier = 0
        self._keys_to_delete: dict[int, list[bytes]] = defaultdict(list)  # By tier.
        self._foreign_keys: dict[int, list[bytes]] = defaultdict(list)

    def run(self, prefix: Prefix, before_batch: Callable[["LoadPipeline"], None]) -> None:
        try:
            for batches in self._staging.batching.rounds(prefix, self._job.start, self._job.stop):
                for batch in filter(self._is_needed, batches):
                    before_batch(self)
                    self.deadline.check()
                    self._fetch(batch)
            self.drain()
        except BaseException:
            self._abandon()
            raise
        if self._failure:
            raise self._clean_up(self._failure)

    def drain(self) -> None:
        """Finish the batches in flight, which frees the slots and the bounce buffers."""
        while self._fetching or self._copying:
            self._advance()

    def _is_needed(self, batch: EntryBatch) -> bool:
        """Return False for a part of a window that the request already has in its cache."""
        first_row, _ = batch.uniform_group.rows(self._job.start, self._job.stop)
        return batch.entries[-1].stop_row > first_row

    def _fetch(self, batch: EntryBatch) -> None:
        keys = batch.keys()
        tiers = [self._job.tier_of(key) for key in keys]
        for tier, size in zip(tiers, batch.kv_sizes(), strict=True):
            self._job.tier_bytes[tier] += size
        in_place = None if any(tiers) else self._locate_pinned(keys)
        if in_place:
            # A pinned file may be reused as soon as it is evicted, so its copy starts at once.
            self._fetching.append(_BatchInFlight(batch, keys, tiers, fetched=in_place))
            while self._fetching:
                self._advance()
            return
        staging = self._staging
        while staging.free_slots() < len(keys) and (self._fetching or self._copying):
            self._advance()
        slots = staging.acquire(len(keys), self.deadline)
        calls = []
        for tier, run in itertools.groupby(range(len(keys)), tiers.__getitem__):
            indexes = list(run)
            own = slice(indexes[0], indexes[-1] + 1)
            client = self._reader.clients[tier]
            threads = self._reader.threads[tier]
            buffers = [staging.views[slot] for slot in slots[own]]
            calls += staging.start_calls(
                threads, client.get, slots[own], keys[own], buffers, batched=client.batched
            )
        self._fetching.append(_BatchInFlight(batch, keys, tiers, slots=slots, calls=calls))

    def _locate_pinned(self, keys: Sequence[bytes]) -> list[_FetchedEntry] | None:
        """Return where the entries lie, if every one of them is in a pinned file."""
        pinned = self._reader.pinned
        if pinned is None:
            return None
        entries = []
        for key in keys:
            location = pinned.files.locate(key, entry.HEADER_BYTES)
            if location is None:
                return None
            entries.append(_FetchedEntry(*location))
        return entries

    def _advance(self) -> None:
        """Move one batch on to its next stage, waiting for the store or the device if need be.

        It waits for the store only when the device has nothing to do.
        """
        is_fetched = self._fetching and self._fetching[0].is_fetched()
        max_copies = MAX_IN_FLIGHT if is_fetched else 1
        if len(self._copying) < max_copies:
            self._start_copy()
        else:
            self._finish_copy()

    def _start_copy(self) -> None:
        staging = self._staging
        in_flight = self._fetching[0]  # It stays there for `_abandon`, in case this raises.
        batch = in_flight.batch
        for call, slots in in_flight.calls:
            sizes = self._wait(call, in_flight.tiers[len(in_flight.fetched)])
            for slot, size in zip(slots, sizes, strict=True):
                fetched = _FetchedEntry(staging.addresses[slot], staging.views[slot], size)
                in_flight.fetched.append(fetched)

        kv_sizes = batch.kv_sizes()
        stored_sizes = []
        for key, fetched, kv_size in zip(in_flight.keys, in_flight.fetched, kv_sizes, strict=True):
            header = self._read_header(key, fetched, kv_size)
            in_flight.headers.append(header)
            stored_sizes.append(header.stored_size if header else kv_size)

        if not self._passed_fence:
            self._job.fence.synchronize()
            self._passed_fence = True
        spans = batch.kv_spans(fetched.address for fetched in in_flight.fetched)
        if staging.codec and stored_sizes != kv_sizes:
            copy_plan = self._plan(batch, staging.bounce_buffers[0])
            wait_for_sums = staging.codec.scatter(copy_plan, spans, stored_sizes)
        else:
            buffer = next(self._bounce_buffers)
            wait_for_sums = buffer.scatter(self._plan(batch, buffer), spans)
        self._fetching.popleft()
        self._copying.append(_Copy(in_flight, wait_for_sums))

    def _wait(self, call: Call[list[int | None]], tier: int) -> list[int | None]:
        began = time.monotonic()
        try:
            return self._reader.threads[tier].wait(call, self.deadline)
        except StoreError:
            self._job.blamed_tier = tier
            raise
        finally:
            self._job.tier_seconds[tier] += time.monotonic() - began

    def _plan(self, batch: EntryBatch, buffer: BounceBuffer) -> Plan | None:
        """Plan the copy from a bounce buffer. After a bad entry, a batch is only checksummed."""
        if self._failure:
            return None
        group = batch.uniform_group
        batch_first_row = batch.entries[0].first_row
        job_first_row, job_stop_row = group.rows(self._job.start, self._job.stop)
        first_row = max(job_first_row, batch_first_row)
        stop_row = min(job_stop_row, batch.entries[-1].stop_row)
        return plan(
            self._staging.route(batch, buffer, to_cache=True),
            source_blocks=range(batch.chunk_count),
            dest_blocks=self._job.dest[group.table],
            tokens=stop_row - first_row,
            source_start=first_row - batch_first_row,
            dest_start=first_row,
        )

    def _read_header(self, key: bytes, fetched: _FetchedEntry, kv_size: int) -> entry.Header | None:
        if fetched.size is None:
            self._fail(key, EVICTED)
            return None
        try:
            return entry.read_header(fetched.first_bytes, fetched.size, key, kv_size)
        except entry.BadEntry as error:
            self._reject(key, error)
            return None

    def _finish_copy(self) -> None:
        in_flight, wait_for_sums = self._copying.popleft()
        try:
            if not self._copying and not self._fetching:
                # The load may end with this copy. Unlike a wait for sums, this wait does not sleep.
                self._staging.drain()
            sums = wait_for_sums()
        finally:
            self._staging.release(in_flight.slots)
        for header, computed in zip(in_flight.headers, sums, strict=True):
            if header is None:
                continue
            try:
                entry.check_sum(header, computed)
            except entry.Damaged as error:
                self._reject(header.key, error)

    def _reject(self, key: bytes, error: entry.BadEntry) -> None:
        self._fail(key, error.as_failure())
        keys = self._foreign_keys if isinstance(error, entry.Foreign) else self._keys_to_delete
        keys[self._job.tier_of(key)].append(key)

    def _fail(self, key: bytes, failure: Failure) -> None:
        """Note why the load fails. Damage matters more than an entry that is merely gone."""
        if self._failure is None or failure.cause != Cause.EVICTED:
            self._failure = failure
            self._failed_tier = self._job.tier_of(key)

    def _clean_up(self, failure: Failure) -> StoreError:
        """Delete the damaged entries, so that they are saved anew, and return the load's error."""
        unusable_keys = self._foreign_keys
        was_there = False
        for tier, keys in self._keys_to_delete.items():
            client = self._reader.clients[tier]
            threads = self._reader.threads[tier]
            try:
                if any(threads.call(self.deadline, client.find, keys, [0] * len(keys))):
                    was_there = True
                    threads.call(self.deadline, client.delete, keys)
            except StoreError:
                unusable_keys[tier] += keys
        if not was_there and not unusable_keys:
            # A pinned file that was evicted and rewritten during the load only looks damaged.
            failure = EVICTED
        self._job.blamed_tier = self._failed_tier
        self._job.unusable_keys = unusable_keys.get(self._failed_tier, ())
        return StoreError(failure.message, cause=failure.cause)

    def _abandon(self) -> None:
        """Wait until the device has stopped writing, and arrange for every slot to come back."""
        try:
            self._staging.drain()
        finally:
            for in_flight in self._fetching:
                for started in in_flight.calls:
                    started.call.give_up()
                    self._staging.release_after(started)
        while self._copying:
            self._finish_copy()
