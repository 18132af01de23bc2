"""A rank's side of a store: it runs loads and saves, and reports each of them exactly once.

Loads run in turn on a thread `kvconn-fetch` and saves on `kvconn-save`, so that a load never waits
behind a save. Those threads drive the GPU. They leave every call that may hang to the
`kvconn-store` threads, and wait for it as calls.py describes.

Each tier has a `kvconn-fetch` and buffers of its own, and a load runs on those of the farthest tier
that it needs. So no load waits for a tier beyond that. A save goes to the nearest tier that takes
it and is not slow to write. After either, copier.py brings the entries to the other tiers.
"""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kvconn.config.options import STORE
from kvconn.copy.base import Fence
from kvconn.errors import Cause, Failure, StoreError
from kvconn.loads import Result
from kvconn.rank import Rank
from kvconn.store.calls import Deadline
from kvconn.store.copier import StoredEntry, TierCopier
from kvconn.store.keys import EntryRef
from kvconn.store.pinning import pin_store
from kvconn.store.reader import LoadPipeline, StoreJob, StoreReader
from kvconn.store.save import Save
from kvconn.store.speeds import WriteSpeeds
from kvconn.store.staging import slot_bytes
from kvconn.store.tasks import Report, Skipped, Task, TaskQueue
from kvconn.store.tiers import Series, Tiers
from kvconn.store.writer import StoreWriter
from kvconn.tracing import span

REMEMBERED_FAILED_SAVES = 256
# A load lets those go ahead that are at least this many times shorter.
SHORTER_FACTOR = 4
# A load has `lease` from its start, so that a slow one ahead of it does not use up its time. With
# its wait in the queue it has this many times as long.
LEASES_WITH_WAITING = 2
# A save that fails with one of these is behind, or would fail in any tier.
_NO_USE_TRYING_ANOTHER_TIER = (Cause.STORE_SLOW, Cause.LOCAL_LIMIT)

_FEWER_TIERS = Failure("this rank has fewer tiers than Prefixes; give both the same option store")


def unsaved(save: Save, failure: Failure) -> Result:
    """Return the result of a save that failed, or that never began."""
    return Result(
        save.request_id,
        error=failure.message,
        backend=STORE,
        cause=failure.cause,
        save_number=save.number,
    )


class _LoadTurn:
    """One load's time limit, and the shorter loads that it lets go ahead. `kvconn-fetch` owns it.

    Together those have no more tokens than the load itself, so they cannot starve it.
    """

    def __init__(self, loads: TaskQueue, tokens: int, submitted_at: float, lease: float) -> None:
        self._loads = loads
        self._short_tokens = tokens // SHORTER_FACTOR
        self._spare_tokens = tokens
        self._own = Deadline.after(lease, "a load")
        seconds = LEASES_WITH_WAITING * lease
        message = f"it is too slow: a load and those ahead of it took over {seconds:g} s"
        self._overall = Deadline(submitted_at + seconds, message)

    def deadline(self) -> Deadline:
        return min(self._own, self._overall)

    def let_short_loads_go(self, pipeline: LoadPipeline) -> None:
        for task in self._loads.waiting_within(self._short_tokens):
            if task.tokens > self._spare_tokens:
                return
            self._spare_tokens -= task.tokens
            pipeline.drain()
            began = time.monotonic()
            self._loads.run(task)
            self._own = self._own._replace(at=self._own.at + time.monotonic() - began)
            pipeline.deadline = self.deadline()


class _FailedSave(NamedTuple):
    number: int
    failure: Failure


class StoreWork:
    """A rank's readers, writers and queues, and its copier. The model's thread calls it.

    `name` is the rank's `Endpoint.store_name`. A `report` function may be called on any thread.
    """

    def __init__(self, rank: Rank, name: bytes) -> None:
        self._rank = rank
        self._failed_saves: deque[_FailedSave] = deque(maxlen=REMEMBERED_FAILED_SAVES)
        with ExitStack() as stack:
            self.tiers = stack.enter_context(closing(Tiers(rank.options, moves_kv=True)))
            clients = self.tiers.clients
            self._write_speeds = WriteSpeeds(len(clients))
            pinned = pin_store(rank, clients[0])
            if pinned:
                stack.callback(pinned.files.close)
            copier = TierCopier(self.tiers, slot_bytes(rank.cache), pinned.put if pinned else None)
            self._copier = stack.enter_context(closing(copier))
            self._writers: list[StoreWriter] = []
            self._readers: list[StoreReader] = []
            self._loads: list[TaskQueue] = []
            for tier, client in enumerate(clients):
                writer = StoreWriter(rank, client, None if tier else pinned, name)
                self._writers.append(stack.enter_context(closing(writer)))
                reader = StoreReader(rank, clients[: tier + 1], pinned)
                self._readers.append(stack.enter_context(closing(reader)))
                self._loads.append(stack.enter_context(closing(TaskQueue("kvconn-fetch"))))
            self._saves = stack.enter_context(closing(TaskQueue("kvconn-save")))
            stack.callback(self.settle)
            self._stack = stack.pop_all()

    def load(self, job: StoreJob, report: Report) -> None:
        if job.farthest_tier >= len(self._loads):
            report(job.failed(_FEWER_TIERS))
            return
        run = partial(self._load, job, time.monotonic())
        self._loads[job.farthest_tier].submit(Task(run, job.failed, report, job.stop - job.start))

    def save(self, save: Save, fence: Fence, report: Report) -> None:
        """Start a save, which reads the cache only after `fence`."""
        submitted_at = time.monotonic()
        run = partial(self._save, save, fence, submitted_at)
        failed = partial(self._save_failed, save)
        tokens = save.stop - save.start
        # An answer's save that is too old takes its turn, to be dropped and to free its blocks.
        yields_until = submitted_at + save.seconds if save.of_answer else 0.0
        self._saves.submit(Task(run, failed, report, tokens, yields_until))

    def settle(self) -> None:
        """Fail the loads and saves that are waiting, and return once the running ones end.

        Copies between tiers go on, since they do not touch the cache.
        """
        for tasks in (*self._loads, self._saves):
            tasks.settle()

    def close(self) -> None:
        self._stack.close()

    def _load(self, job: StoreJob, submitted_at: float) -> Result:
        loads = self._loads[job.farthest_tier]
        reader = self._readers[job.farthest_tier]
        turn = _LoadTurn(loads, job.stop - job.start, submitted_at, self._rank.options.lease)
        with span("copy", job.request_id):
            nbytes = reader.read(job, turn.deadline(), turn.let_short_loads_go)
        for tier, share in job.tier_bytes.items():
            self.tiers.count(Series("bytes", tier, "load"), share)
        if self.tiers.several:
            self._copy_loaded(job, reader)
        return job.succeeded(STORE, nbytes)

    def _copy_loaded(self, job: StoreJob, reader: StoreReader) -> None:
        """Copy the whole prefix, as what was loaded is of no use without the part before it."""
        by_tier: dict[int, list[EntryRef]] = defaultdict(list)
        rounds = reader.staging.batching.rounds(job.prefix, 0, job.stop)
        for batch in itertools.chain.from_iterable(rounds):
            for ref in batch.entries:
                by_tier[job.tier_of(ref.key)].append(ref)
        for tier, entries in by_tier.items():
            self._copier.loaded(tier, _as_stored(entries))

    def _save(self, save: Save, fence: Fence, submitted_at: float) -> Result:
        for earlier in list(self._failed_saves):  # The model's thread may add one meanwhile.
            if earlier.number == save.follows:
                raise Skipped(earlier.failure)
        began = time.monotonic()
        with span("wait", save.request_id), self._rank.copier.device_context():
            fence.synchronize()
        computed_at = time.monotonic()
        # The wait for the model to compute the KV does not count against the store.
        drop_at = submitted_at + save.seconds + (computed_at - began)
        candidates = self._tiers_for(save)
        while True:
            tier = candidates.pop(0)
            tried_at = time.monotonic()
            try:
                nbytes = self._write(tier, save, drop_at)
                break
            except StoreError as error:
                failure = Failure.of(error)
            if not candidates or failure.cause in _NO_USE_TRYING_ANOTHER_TIER:
                return replace(self._save_failed(save, failure), tier=tier)
            self.tiers.work_around(tier, failure)
            drop_at += time.monotonic() - tried_at
        self.tiers.count(Series("bytes", tier, "save"), nbytes)
        if self.tiers.several:
            self._copy_saved(save, tier, untried=candidates)
        return Result(
            save.request_id,
            backend=STORE,
            nbytes=nbytes,
            seconds=time.monotonic() - computed_at,
            save_number=save.number,
        )

    def _write(self, tier: int, save: Save, drop_at: float) -> int:
        writer = self._writers[tier]
        written_before = writer.written_bytes
        began = time.monotonic()
        try:
            with span("save", save.request_id):
                return writer.write(save, drop_at)
        finally:
            nbytes = writer.written_bytes - written_before
            self._write_speeds.note(tier, nbytes, time.monotonic() - began)

    def _tiers_for(self, save: Save) -> list[int]:
        """Return the tiers to try in turn. If all are down, the nearest's failure will say why."""
        down = {*save.down_tiers, *self.tiers.outages()}
        up = [tier for tier in range(len(self._writers)) if tier not in down]
        if self._rank.options.store_skip_slow:
            up = self._write_speeds.in_order(up)
        return up or [0]

    def _copy_saved(self, save: Save, tier: int, untried: list[int]) -> None:
        writer = self._writers[tier]
        if not save.follows and not save.prefix.checkpoint:
            # Some tier has the prompt's head, but that does not show that all of them do.
            self._copier.recheck(tier, _as_stored(writer.own_entries(save, 0, save.start)))
        saved = _as_stored(writer.own_entries(save, save.start, save.stop))
        self._copier.saved(tier, saved, urgent=save.hand_off, also_to=untried)

    def _save_failed(self, save: Save, failure: Failure) -> Result:
        """Remember a failure, so that the prompt's later saves fail for the same reason."""
        self._failed_saves.append(_FailedSave(save.number, failure))
        return unsaved(save, failure)


def _as_stored(entries: Iterable[EntryRef]) -> list[StoredEntry]:
    return [StoredEntry(ref.key, ref.access_time) for ref in entries]
