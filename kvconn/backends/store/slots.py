"""The host memory that a store's calls read and write."""

import mmap
from contextlib import suppress

from kvconn.stores.base import Store


def make_slots(store: Store, count: int, size: int) -> list[memoryview]:
    """They adjoin, and are never closed: the memory goes with the last call that has a view."""
    memory = mmap.mmap(-1, count * size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    store.pin(view := memoryview(memory))
    return [view[first : first + size] for first in range(0, len(view), size)]
