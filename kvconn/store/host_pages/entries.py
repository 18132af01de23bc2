"""The copies between an engine's pages and a store's entries, which run on the store's threads.

The engine reuses its pages as soon as a PageStore call returns, even if a thread is still stuck in
the store. So a call that can hang touches only a slot of kvconn's own. Pages are touched only by
plain copies, inside a CancellationGuard that the PageStore cancels before it returns.

Reading or writing a file on tmpfs is itself a plain copy. It needs no slot, if the page's bytes are
contiguous.
"""

import mmap
import os
import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from kvconn.cache.spec import ceil_div
from kvconn.copy import checksum
from kvconn.errors import StoreError
from kvconn.store import entry
from kvconn.store.backends.base import DirectAccess
from kvconn.store.backends.file.files import write_all
from kvconn.store.client import KEYS_PER_CALL, StoreClient
from kvconn.store.header import HEADER_BYTES, expiry_time
from kvconn.store.host_pages.keys import ENTRY_BYTES, KeySpace
from kvconn.store.host_pages.memory import Page, contiguous_view, gather, scatter

SLOT_BYTES = ENTRY_BYTES + mmap.PAGESIZE  # The extra is room for a header.
ENTRY_ALIGNMENT = 64  # Entries that share a slot begin at its multiples.
MAX_THREADS = 8


def thread_count() -> int:
    """Return the most threads that load, or that save.

    More threads than cores would only evict each other's slots from the CPU's cache.
    """
    cores = len(os.sched_getaffinity(0))
    return max(2, min(cores, MAX_THREADS))


class CancellationGuard:
    """Admits threads to the pages of one PageStore call, until that call cancels it.

    State       Event             Outcome
    open        a thread enters   it may touch the pages until it leaves
    open        `cancel`          cancelled; `cancel` returns once every thread has left
    cancelled   a thread enters   it gets CancelledError
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._threads_inside = 0
        self._cancelled = False

    def __enter__(self) -> None:
        with self._changed:
            if self._cancelled:
                raise CancelledError
            self._threads_inside += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._threads_inside -= 1
            self._changed.notify_all()

    def cancel(self) -> None:
        with self._changed:
            self._cancelled = True
            self._changed.wait_for(lambda: self._threads_inside == 0)


class NamedPage(NamedTuple):
    """One page of a PageStore call."""

    number: int  # Its place in that call.
    name: str
    access_time: int
    memory: Page  # It is empty in a lookup.


class PageSegment(NamedTuple):
    """The bytes of a page that one entry holds."""

    page_number: int
    key: bytes
    access_time: int
    page: Page
    start: int
    size: int


# Segments whose entries fit one slot together, which one thread moves with one call to the store.
Task = list[PageSegment]


def split_into_tasks(key_space: KeySpace, pages: Sequence[NamedPage]) -> Iterator[Task]:
    """Cut pages into segments, and group small ones to share a wake-up and a round trip."""
    task: Task = []
    used_bytes = 0
    for page in pages:
        for number, size in enumerate(key_space.entry_sizes):
            needed_bytes = _bytes_in_slot(size)
            if used_bytes + needed_bytes > SLOT_BYTES or len(task) == KEYS_PER_CALL:
                yield task
                task = []
                used_bytes = 0
            key = key_space.key(page.name, number)
            start = number * ENTRY_BYTES
            task.append(PageSegment(page.number, key, page.access_time, page.memory, start, size))
            used_bytes += needed_bytes
    if task:
        yield task


class SlotPool:
    """As many slots as there are threads to use them. Any thread may take one."""

    def __init__(self, client: StoreClient, count: int) -> None:
        # The slot that was used last is the likeliest to be in the CPU's cache.
        self._free: queue.LifoQueue[memoryview] = queue.LifoQueue()
        for slot in client.allocate_slots(count, SLOT_BYTES):
            self._free.put(slot)

    @contextmanager
    def buffers_for(self, task: Task) -> Iterator[list[memoryview]]:
        """Take a slot, and divide it into a buffer for each of the task's entries."""
        slot = self._free.get()
        try:
            buffers = []
            start = 0
            for segment in task:
                buffers.append(slot[start : start + HEADER_BYTES + segment.size])
                start += _bytes_in_slot(segment.size)
            yield buffers
        finally:
            self._free.put(slot)


class PageReader:
    """The slots that loads pass through. All the threads that load share it."""

    def __init__(self, client: StoreClient, threads: int) -> None:
        self._client = client
        self._slots = SlotPool(client, threads)

    def load(self, task: Task, guard: CancellationGuard) -> Task:
        """Return the segments that were loaded, or raise StoreError.

        Entries that are damaged or have expired are deleted.
        """
        keys_to_delete: list[bytes] = []
        direct = self._client.direct
        views = _contiguous_views(task) if direct else None
        if direct and views:
            loaded = self._load_in_place(direct, task, views, guard, keys_to_delete)
        else:
            loaded = self._load_through_slot(task, guard, keys_to_delete)
        if keys_to_delete:
            try:
                self._client.delete(keys_to_delete)
            except StoreError:
                self._client.deny(keys_to_delete)
        return loaded

    def _load_in_place(
        self,
        direct: DirectAccess,
        task: Task,
        views: Sequence[np.ndarray],
        guard: CancellationGuard,
        keys_to_delete: list[bytes],
    ) -> Task:
        loaded = []
        header_buffer = memoryview(bytearray(HEADER_BYTES))
        for segment, kv in zip(task, views, strict=True):
            with guard:
                size = direct.get_split(segment.key, header_buffer, kv.data)
                if self._check(segment, header_buffer, kv, size, keys_to_delete):
                    loaded.append(segment)
        return loaded

    def _load_through_slot(
        self, task: Task, guard: CancellationGuard, keys_to_delete: list[bytes]
    ) -> Task:
        loaded = []
        with self._slots.buffers_for(task) as buffers:
            sizes = self._client.get([segment.key for segment in task], buffers)
            for segment, buffer, size in zip(task, buffers, sizes, strict=True):
                kv = _kv_in(buffer)
                if self._check(segment, buffer, kv, size, keys_to_delete):
                    with guard:
                        scatter(segment.page, segment.start, kv)
                    loaded.append(segment)
        return loaded

    def _check(
        self,
        segment: PageSegment,
        first_bytes: memoryview,
        kv: np.ndarray,
        size: int | None,
        keys_to_delete: list[bytes],
    ) -> bool:
        """Return whether a fetched entry is usable. If it should go, add it to `keys_to_delete`."""
        if size is None:
            return False
        try:
            header = entry.read_header(first_bytes, size, segment.key, segment.size)
            if header.compressed:
                raise entry.Foreign("it is a compressed page; upgrade kvconn")
            entry.check_sum(header, checksum.of_bytes(kv))
        except entry.BadEntry as error:
            if not isinstance(error, entry.Expired):
                self._client.warn(error.as_failure())
            if isinstance(error, entry.Foreign):
                self._client.deny([segment.key])
            else:
                keys_to_delete.append(segment.key)
            return False
        return True


class PageWriter:
    """The slots that saves pass through. All the threads that save share it."""

    def __init__(self, client: StoreClient, threads: int, ttl: float | None) -> None:
        self._client = client
        self._ttl = ttl
        self._slots = SlotPool(client, threads)

    def save(self, task: Task, guard: CancellationGuard) -> Task:
        """Write the entries that the store lacks and return the whole task, or raise StoreError."""
        keys = [segment.key for segment in task]
        found = self._client.find(keys, [segment.access_time for segment in task])
        missing = [segment for segment, there in zip(task, found, strict=True) if not there]
        direct = self._client.direct
        views = _contiguous_views(missing) if direct else None
        expires_at = expiry_time(self._ttl)
        if direct and views:
            for segment, kv in zip(missing, views, strict=True):
                fill = partial(_write_entry, segment.key, kv, expires_at, guard)
                size = HEADER_BYTES + segment.size
                direct.put_with(segment.key, fill, size, segment.access_time, expires_at)
        elif missing:
            self._save_through_slot(missing, expires_at, guard)
        return task

    def _save_through_slot(self, task: Task, expires_at: int, guard: CancellationGuard) -> None:
        with self._slots.buffers_for(task) as buffers:
            for segment, buffer in zip(task, buffers, strict=True):
                kv = _kv_in(buffer)
                with guard:
                    gather(segment.page, segment.start, kv)
                buffer[:HEADER_BYTES] = _packed_header(segment.key, kv, expires_at)
            keys = [segment.key for segment in task]
            self._client.put(keys, buffers, [segment.access_time for segment in task])


def _write_entry(
    key: bytes, kv: np.ndarray, expires_at: int, guard: CancellationGuard, fd: int
) -> None:
    """Write an entry to a file on tmpfs, straight from the engine's page."""
    with guard:
        write_all(memoryview(_packed_header(key, kv, expires_at)), fd)
        write_all(kv.data, fd)


def _packed_header(key: bytes, kv: np.ndarray, expires_at: int) -> bytes:
    header = entry.Header(
        tokens=1,
        key=key,
        size=len(kv),
        stored_size=len(kv),
        checksum=checksum.of_bytes(kv),
        expires_at=expires_at,
    )
    return entry.pack_header(header)


def _contiguous_views(task: Task) -> list[np.ndarray] | None:
    """Return each segment's bytes in its page, or None if any segment is not contiguous."""
    views = []
    for segment in task:
        view = contiguous_view(segment.page, segment.start, segment.size)
        if view is None:
            return None
        views.append(view)
    return views


def _bytes_in_slot(kv_bytes: int) -> int:
    return ceil_div(HEADER_BYTES + kv_bytes, ENTRY_ALIGNMENT) * ENTRY_ALIGNMENT


def _kv_in(buffer: memoryview) -> np.ndarray:
    return np.frombuffer(buffer[HEADER_BYTES:], np.uint8)
