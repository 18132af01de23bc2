"""Threads with a slot each, and the gate between them and an engine's pages.

A call that can hang touches only slots. Pages are touched only inside the gate, by plain copies,
so such a call can be given up at once and can do no harm when it comes back.
"""

import mmap
import os
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager

from kvconn.backends.pages.keys import ENTRY_BYTES
from kvconn.backends.store.calls import Calls
from kvconn.backends.store.slots import make_slots
from kvconn.stores.base import Store

SLOT_BYTES = ENTRY_BYTES + mmap.PAGESIZE  # with room for a header
MAX_THREADS = 8


def thread_count() -> int:
    """More threads than cores only evict each other's slots from the CPU's cache."""
    return max(2, min(len(os.sched_getaffinity(0)), MAX_THREADS))


class Crew(Calls):
    def __init__(self, store: Store, memory_bytes: int) -> None:
        count = max(1, min(memory_bytes // ENTRY_BYTES, thread_count()))
        super().__init__(count)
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


class Gate:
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
