"""Threads with a slot each, and the gate between them and an engine's pages.

A call that can hang touches only slots. Pages are touched only inside the gate, by plain copies,
so such a call can be given up at once and can do no harm when it comes back.
"""

import itertools
import mmap
import os
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from kvconn.copy import checksum
from kvconn.errors import StoreError
from kvconn.executor import Executor
from kvconn.store import entry
from kvconn.store.backends.base import StorageBackend
from kvconn.store.backends.file import write_all
from kvconn.store.client import Health
from kvconn.store.entry import HEADER_BYTES
from kvconn.store.host_pages.keys import ENTRY_BYTES, KeySpace
from kvconn.store.host_pages.memory import Page, gather, in_one_run, scatter
from kvconn.store.keys import STAMP_STEP_NS
from kvconn.store.staging import make_slots

SLOT_BYTES = ENTRY_BYTES + mmap.PAGESIZE  # with room for a header
MAX_THREADS = 8


def thread_count() -> int:
    """More threads than cores only evict each other's slots from the CPU's cache."""
    return max(2, min(len(os.sched_getaffinity(0)), MAX_THREADS))


class Crew(Executor):
    def __init__(self, store: StorageBackend, memory_bytes: int) -> None:
        count = max(1, min(memory_bytes // ENTRY_BYTES, thread_count()))
        super().__init__("kvconn-store", count)
        self._free: queue.LifoQueue[memoryview] = queue.LifoQueue()  # the last is still in cache
        for slot in make_slots(store, count, SLOT_BYTES):
            self._free.put(slot)

    @contextmanager
    def slot(self) -> Iterator[memoryview]:
        slot = self._free.get()
        try:
            yield slot
        finally:
            self._free.put(slot)


class CancellationGuard:
    """Any number of threads may be inside, until it is shut."""

    def __init__(self) -> None:
        self._change, self._inside, self._shut = threading.Condition(), 0, False

    def __enter__(self) -> None:
        with self._change:
            if self._shut:
                raise CancelledError
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._change:
            self._inside -= 1
            self._change.notify_all()

    def shut(self) -> None:
        with self._change:
            self._shut = True
            self._change.wait_for(lambda: not self._inside)


KEYS_PER_CALL = 256
ALIGNMENT = 64
MAX_SHUNNED = 1 << 16


class PageSegment(NamedTuple):
    """One entry's share of a page."""

    number: int  # of the page, in its call
    key: bytes
    stamp: int
    page: Page
    start: int
    size: int


Task = list[PageSegment]


def tasks(shelf: KeySpace, names: Sequence[str], pages: Sequence[Page]) -> Iterator[Task]:
    """Small entries share a slot, and so a thread's wake-up and a round trip."""
    task: Task = []
    used, now = 0, time.time_ns()
    for index, (name, page) in enumerate(zip(names, pages, strict=True)):
        stamp = now - index * STAMP_STEP_NS  # a page is of no use without those before it
        for number, size in enumerate(shelf.sizes):
            if used + _room(size) > SLOT_BYTES or len(task) == KEYS_PER_CALL:
                yield task
                task, used = [], 0
            key = shelf.key(name, number)
            task.append(PageSegment(index, key, stamp, page, number * ENTRY_BYTES, size))
            used += _room(size)
    if task:
        yield task


class Entries:
    """`load` and `save` give back the pieces that they have done, or raise StoreError."""

    def __init__(self, store: StorageBackend, health: Health) -> None:
        self._store, self._health = store, health
        # Reading or writing a file on tmpfs is a plain copy, which cannot hang and needs no slot.
        self._tmpfs = store.direct
        self.shunned: set[bytes] = set()  # entries of no use, which cannot be deleted

    def load(self, task: Task, crew: Crew, gate: CancellationGuard) -> Task:
        loaded: Task = []
        damaged: list[bytes] = []
        if self._tmpfs and (runs := _runs(task)):
            head = memoryview(bytearray(HEADER_BYTES))
            for piece, kv in zip(task, runs, strict=True):
                with gate:
                    size = self._tmpfs.get_split(piece.key, head, kv.data)
                    if self._sound(piece, head, kv, size, damaged):
                        loaded.append(piece)
        else:
            with crew.slot() as slot:
                views = _places(slot, task)
                sizes = self._store.get([piece.key for piece in task], views)
                for piece, view, size in zip(task, views, sizes, strict=True):
                    if self._sound(piece, view, kv := _kv(view), size, damaged):
                        with gate:
                            scatter(piece.page, piece.start, kv)
                        loaded.append(piece)
        try:
            if damaged:
                self._store.delete(damaged)
        except StoreError:
            self._shun(damaged)
        return loaded

    def save(self, task: Task, crew: Crew, gate: CancellationGuard) -> Task:
        there = self._store.find([p.key for p in task], [p.stamp for p in task])
        new = [piece for piece, is_there in zip(task, there, strict=True) if not is_there]
        if self._tmpfs and (runs := _runs(new)):
            for piece, kv in zip(new, runs, strict=True):
                fill = partial(_write_in_place, piece, kv, gate)
                self._tmpfs.put_with(piece.key, fill, HEADER_BYTES + piece.size, piece.stamp)
        elif new:
            with crew.slot() as slot:
                views = _places(slot, new)
                for piece, view in zip(new, views, strict=True):
                    with gate:
                        gather(piece.page, piece.start, _kv(view))
                    view[:HEADER_BYTES] = _header(piece, _kv(view))
                self._store.put([p.key for p in new], views, [p.stamp for p in new])
        return task

    def _sound(
        self,
        piece: PageSegment,
        head: memoryview,
        kv: np.ndarray,
        size: int | None,
        damaged: list[bytes],
    ) -> bool:
        if size is None:
            return False
        try:
            header = entry.read_header(head, size, piece.key)
            if header.size != piece.size:
                raise entry.Damaged("it has the wrong length")
            if header.stored_size != header.size:
                raise entry.Foreign("it is a compressed page; upgrade kvconn")
            entry.check_sum(header, checksum.of_bytes(kv))
            return True
        except entry.Damaged as error:
            self._health.warn("damaged", f"an entry is damaged: {error}")
            damaged.append(piece.key)
        except entry.Foreign as error:
            self._health.warn("foreign", f"an entry is from a later release: {error}")
            self._shun([piece.key])
        return False

    def _shun(self, keys: Sequence[bytes]) -> None:
        if len(self.shunned) > MAX_SHUNNED:
            self.shunned.clear()
        self.shunned.update(keys)


def _header(piece: PageSegment, kv: np.ndarray) -> bytes:
    return entry.pack_header(entry.Header(1, piece.key, len(kv), len(kv), checksum.of_bytes(kv)))


def _write_in_place(piece: PageSegment, kv: np.ndarray, gate: CancellationGuard, fd: int) -> None:
    with gate:
        write_all(memoryview(_header(piece, kv)), fd)
        write_all(kv.data, fd)


def _runs(task: Task) -> list[np.ndarray]:
    """Where each piece lies, or nothing if one is scattered."""
    runs = []
    for piece in task:
        if (run := in_one_run(piece.page, piece.start, piece.size)) is None:
            return []
        runs.append(run)
    return runs


def _room(size: int) -> int:
    return -(-(HEADER_BYTES + size) // ALIGNMENT) * ALIGNMENT


def _places(slot: memoryview, task: Task) -> list[memoryview]:
    starts = itertools.accumulate((_room(piece.size) for piece in task), initial=0)
    return [slot[at : at + HEADER_BYTES + p.size] for at, p in zip(starts, task, strict=False)]


def _kv(view: memoryview) -> np.ndarray:
    return np.frombuffer(view[HEADER_BYTES:], np.uint8)
