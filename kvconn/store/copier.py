"""Copying entries from one tier to another, in the background.

A save goes to one tier and a load comes from the nearest that has its entries. The copier does the
rest. It reads from a tier and not from the cache, so it holds no block and does not use the GPU.

    After an entry is     It is copied to
    saved to a tier       every farther tier that lacks it, and any nearer one that was too slow
    loaded from a tier    every other tier that lacks it

Each ordered pair of tiers has a queue, threads and buffers of its own, so that a slow tier holds up
only its own copies. A copy is dropped and counted if the queue is full or either tier fails. The
next load of the entry makes up for that.

An entry is checked, and is then written as it was read. It thus keeps its expiry time. Only the
header of a compressed entry is checked, because a CPU decodes far more slowly than a GPU makes KV.
The load that reads such an entry checks the rest.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, permutations
from typing import NamedTuple

from kvconn.bounded import BoundedDict
from kvconn.errors import Failure
from kvconn.executor import Executor
from kvconn.store import entry
from kvconn.store.calls import Deadline, as_store_error
from kvconn.store.tiers import Series, Tiers

MAX_QUEUED_ENTRIES = 1 << 14  # For each pair of tiers. Hand-offs may queue as many again.
BATCH_ENTRIES = 32  # A hand-off's copies wait for at most this many others.
MAX_THREADS = 8
# Each hit would otherwise cost a call to every farther tier. So an entry that was seen in one is
# not asked for again for this long.
RECHECK_SECONDS = 300
MAX_REMEMBERED_KEYS = 1 << 16

# Stores one entry, given its key, bytes and access time. It returns False if it had no room.
PutPinned = Callable[[bytes, memoryview, int], bool]


class StoredEntry(NamedTuple):
    key: bytes
    access_time: int


class TierCopier:
    """The copies between each pair of tiers. Any thread may call it, and only `close` waits.

    `entry_bytes` is the size of the largest entry, with its header. If the nearest tier is a pinned
    folder, `put_pinned` writes to it. With one tier, the copier does nothing.
    """

    def __init__(self, tiers: Tiers, entry_bytes: int, put_pinned: PutPinned | None = None) -> None:
        self._timeout = tiers.options.timeout
        self._queues = [
            _CopyQueue(tiers, source, dest, entry_bytes, put_pinned if dest == 0 else None)
            for source, dest in permutations(range(len(tiers.clients)), 2)
        ]

    def saved(
        self,
        tier: int,
        entries: Sequence[StoredEntry],
        *,
        urgent: bool = False,
        also_to: Container[int] = (),
    ) -> None:
        """Copy entries to the tiers beyond `tier`, and `also_to` others. `urgent` ones go first."""
        for copies in self._queues:
            if copies.source == tier and (copies.dest > tier or copies.dest in also_to):
                copies.add(entries, urgent=urgent)

    def loaded(self, tier: int, entries: Sequence[StoredEntry]) -> None:
        """Fill the tiers before `tier`, and see to it that those beyond have the entries too."""
        for copies in self._queues:
            if copies.source == tier and copies.dest < tier:
                copies.add(entries)
        self.recheck(tier, entries)

    def recheck(self, tier: int, entries: Sequence[StoredEntry]) -> None:
        """Like `saved`, but leave out the entries that a farther tier lately had."""
        for copies in self._queues:
            if copies.source == tier and copies.dest > tier:
                copies.add(copies.not_seen_lately(entries))

    def close(self) -> None:
        """Give the queued copies up to `timeout` to end, and drop the rest."""
        give_up_at = time.monotonic() + self._timeout
        for copies in self._queues:
            copies.close(give_up_at)


@dataclass
class _Copy:
    """One entry's copy, and the tier that it is calling, which is at fault if the copy fails."""

    stored: StoredEntry
    calling: int | None = None  # None while it waits for a thread, which either tier may hold.


class _CopyQueue:
    """The copies from one tier to another. Any thread may add some, and `kvconn-copy` runs them.

    That thread leaves each call that may hang to `kvconn-store` threads, which have a buffer each.
    """

    def __init__(
        self, tiers: Tiers, source: int, dest: int, entry_bytes: int, put_pinned: PutPinned | None
    ) -> None:
        self.source = source
        self.dest = dest
        self._tiers = tiers
        self._source_client = tiers.clients[source]
        self._dest_client = tiers.clients[dest]
        self._put_pinned = put_pinned
        thread_count = max(1, min(tiers.options.ring_size // entry_bytes, MAX_THREADS))
        self._threads = self._dest_client.add_threads(thread_count)
        # The threads above also call the source, so a wait for them says nothing of `dest`.
        self._find_thread = self._dest_client.add_threads(1)
        self._buffers: queue.SimpleQueue[memoryview] = queue.SimpleQueue()
        readers = [self._source_client]
        for buffer in self._dest_client.allocate_slots(thread_count, entry_bytes, readers):
            self._buffers.put(buffer)
        self._executor = Executor("kvconn-copy")

        self._changed = threading.Condition()  # It guards the rest.
        self._urgent: deque[StoredEntry] = deque()
        self._ordinary: deque[StoredEntry] = deque()
        self._ordinary_keys: set[bytes] = set()
        self._seen_at: BoundedDict[bytes, float] = BoundedDict(MAX_REMEMBERED_KEYS)
        self._running = False

    def not_seen_lately(self, entries: Iterable[StoredEntry]) -> list[StoredEntry]:
        lately = time.monotonic() - RECHECK_SECONDS
        with self._changed:
            return [stored for stored in entries if self._seen_at.get(stored.key, lately) <= lately]

    def add(self, entries: Iterable[StoredEntry], *, urgent: bool = False) -> None:
        # A prompt's head has the latest access times. It goes first, as the tail is useless alone.
        ordered = sorted(entries, key=lambda stored: -stored.access_time)
        with self._changed:
            waiting = self._urgent if urgent else self._ordinary
            if not urgent:
                ordered = [stored for stored in ordered if stored.key not in self._ordinary_keys]
            taken = ordered[: MAX_QUEUED_ENTRIES - len(waiting)]
            self._count_dropped(len(ordered) - len(taken))
            waiting.extend(taken)
            if not urgent:
                self._ordinary_keys.update(stored.key for stored in taken)
            if taken and not self._running:
                self._start()

    def close(self, give_up_at: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._running, give_up_at - time.monotonic())
            self._drop_queued()
        self._executor.close()

    def _start(self) -> None:
        future = self._executor.submit(self._run)
        if future.done() and future.exception():  # No thread could start, or the queue is closed.
            self._drop_queued()
        else:
            self._running = True

    def _drop_queued(self) -> None:
        self._count_dropped(len(self._urgent) + len(self._ordinary))
        self._urgent.clear()
        self._ordinary.clear()
        self._ordinary_keys.clear()

    def _count_dropped(self, count: int) -> None:
        if count:
            self._tiers.count(Series("dropped_copies", self.dest), count)

    def _run(self) -> None:
        while batch := self._next_batch():
            present = self._copy_batch(batch)
            self._count_dropped(len(batch) - len(present))
            now = time.monotonic()
            with self._changed:
                for key in present:
                    self._seen_at[key] = now
                if self._dest_client.outage():  # The tier may come back empty.
                    self._seen_at.clear()

    def _next_batch(self) -> list[StoredEntry]:
        with self._changed:
            waiting = self._urgent or self._ordinary
            batch = [waiting.popleft() for _ in range(min(len(waiting), BATCH_ENTRIES))]
            self._ordinary_keys.difference_update(stored.key for stored in batch)
            if not batch:
                self._running = False
                self._changed.notify_all()
            return batch

    def _copy_batch(self, batch: Sequence[StoredEntry]) -> list[bytes]:
        """Copy those entries that the destination lacks, and return the keys that it now has."""
        if self._source_client.outage() or self._dest_client.outage():
            return []
        threads = self._threads
        find = self._dest_client.find
        keys = [stored.key for stored in batch]
        access_times = [stored.access_time for stored in batch]
        try:
            found = self._find_thread.call(self._deadline(), find, keys, access_times)
        except Exception as error:
            self._tiers.work_around(self.dest, Failure.of(as_store_error(error)))
            return []
        present = list(compress(keys, found))
        missing = [stored for stored, there in zip(batch, found, strict=True) if not there]
        copies = [_Copy(stored) for stored in missing]
        calls = [threads.submit(self._copy, copy) for copy in copies]
        for copy, call in zip(copies, calls, strict=True):
            try:
                if threads.wait(call, self._deadline()):
                    present.append(copy.stored.key)
            except Exception as error:
                if copy.calling is not None:
                    self._tiers.work_around(copy.calling, Failure.of(as_store_error(error)))
                break
        for call in calls:
            call.give_up()
        return present

    def _deadline(self) -> Deadline:
        return Deadline.after(self._tiers.options.lease, "a copy between tiers")

    def _copy(self, copy: _Copy) -> bool:
        """Copy one entry. Return False if the source has no good one."""
        key, access_time = copy.stored
        buffer = self._buffers.get()
        try:
            copy.calling = self.source
            value = self._read_checked(key, buffer)
            if value is None:
                return False
            copy.calling = self.dest
            if not (self._put_pinned and self._put_pinned(key, value, access_time)):
                self._dest_client.put([key], [value], [access_time])
        finally:
            self._buffers.put(buffer)
        self._tiers.count(Series("bytes", self.dest, "copy"), len(value))
        return True

    def _read_checked(self, key: bytes, buffer: memoryview) -> memoryview | None:
        """Return an entry without any padding, or None if it is absent or bad."""
        (size,) = self._source_client.get([key], [buffer])
        if size is None:
            return None
        try:
            header = entry.read_header(buffer, min(size, len(buffer)), key)
            if not header.compressed:
                entry.verify(buffer, size, key)
        except entry.Damaged as error:
            # A pinned file that was evicted and rewritten during the read only looks damaged.
            if any(self._source_client.find([key], [0])):
                self._tiers.work_around(self.source, error.as_failure())
                self._source_client.delete([key])
            return None
        except entry.BadEntry:  # It has expired, or is not for this engine to judge.
            return None
        return buffer[: entry.HEADER_BYTES + header.stored_size]
