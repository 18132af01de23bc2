"""The host memory that a store's calls read and write."""

import logging
import mmap
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

import numpy as np

from kvconn.cache.slots import packed_slots
from kvconn.cache.spec import CacheSpec
from kvconn.copy.base import Span
from kvconn.copy.codec import make_codec
from kvconn.copy.driver import CudaError
from kvconn.executor import Executor
from kvconn.rank import Rank
from kvconn.store.backends.base import StorageBackend
from kvconn.store.backends.file.pinned import PinnedFiles
from kvconn.store.entry import HEADER_BYTES, MAX_PAYLOAD_BYTES
from kvconn.store.keys import (
    CHUNK_TOKENS,
    EntryRef,
    HeadShard,
    Prefix,
    checkpoint_entries,
    chunk_entries,
    entry_rows,
    head_shards,
)


def make_slots(store: StorageBackend, count: int, size: int) -> list[memoryview]:
    """They adjoin, and are never closed: the memory goes with the last call that has a view."""
    memory = mmap.mmap(-1, count * size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    store.pin(view := memoryview(memory))
    return [view[first : first + size] for first in range(0, len(view), size)]


MAX_SLOTS, THREADS = 128, 12
BOUNCE_BYTES = 32 << 20


class Batch(NamedTuple):
    """Consecutive entries of one part, which one plan moves."""

    part: HeadShard
    pieces: Sequence[EntryRef]

    def keys(self) -> list[bytes]:
        return [piece.key for piece in self.pieces]

    def stamps(self) -> list[int]:
        return [piece.stamp for piece in self.pieces]

    def spans(self, entries: Iterable[int]) -> list[Span]:
        """Where the KV lies, in entries at these addresses."""
        return [(a + HEADER_BYTES, size) for a, size in zip(entries, self.sizes(), strict=True)]

    def sizes(self) -> list[int]:
        return [(piece.stop - piece.first) * self.part.token_bytes for piece in self.pieces]


def kv_bytes(cache: CacheSpec) -> int:
    """Of the cache's largest entry."""
    size = max(entry_rows(part) * part.token_bytes for part in head_shards(cache))
    if size > MAX_PAYLOAD_BYTES:
        raise ValueError("a store takes at most 1 MiB for one head of one token, over all layers")
    return size


def slot_bytes(cache: CacheSpec) -> int:
    return -(-(HEADER_BYTES + kv_bytes(cache)) // mmap.PAGESIZE) * mmap.PAGESIZE


class StagingBuffers:
    def __init__(self, rank: Rank, store: StorageBackend, codec: bool) -> None:
        self.parts, self._rank, self._batched = head_shards(rank.cache), rank, store.batched
        size, step = kv_bytes(rank.cache), slot_bytes(rank.cache)
        count = max(2, min(rank.options.ring_size // size, MAX_SLOTS))
        self.views = make_slots(store, count, step)
        first = np.frombuffer(self.views[0], np.uint8).ctypes.data
        self.addresses = range(first, first + count * step, step)
        with ExitStack() as stack:
            stack.enter_context(rank.copier.pin(first, count * step))
            batch = max(1, min(BOUNCE_BYTES // size, count // 2))
            self.bounce_buffer = stack.enter_context(
                closing(rank.copier.bounce_buffer(size, batch))
            )
            self.codec = (
                stack.enter_context(closing(make_codec(self.bounce_buffer))) if codec else None
            )
            self.calls = stack.enter_context(closing(Executor("kvconn-store", min(THREADS, count))))
            self.close = stack.pop_all().close
        self.free: queue.SimpleQueue[int] = queue.SimpleQueue()
        self.give(range(count))

    def as_cache(self, part: HeadShard) -> CacheSpec:
        """The bounce buffer as plans see it, with a block for each entry."""
        where = self.bounce_buffer.device, self.bounce_buffer.slots
        return packed_slots(self._rank.cache, part.slices, *where, entry_rows(part))

    def rounds(self, prefix: Prefix, start: int, stop: int) -> Iterator[Iterable[Batch]]:
        """The entries for positions `start` to `stop`, a few chunks of every part at a time."""
        last, step = -(-stop // CHUNK_TOKENS), len(self.bounce_buffer.slots)
        chunked = [part for part in self.parts if part.uniform_group.group.full_attention]
        for first in range(start // CHUNK_TOKENS, last, step) if start < stop else ():
            chunks = range(first, min(first + step, last))
            yield [Batch(part, chunk_entries(prefix, part, chunks)) for part in chunked]
        for part in self.parts:
            if prefix.checkpoint and not part.uniform_group.group.full_attention:
                pieces = checkpoint_entries(prefix.checkpoint, part)
                yield [Batch(part, pieces[i : i + step]) for i in range(0, len(pieces), step)]

    def take(self, count: int) -> list[int]:
        slots: list[int] = []
        try:
            while len(slots) < count:
                slots.append(self.free.get(timeout=self._rank.options.timeout))
        except queue.Empty:
            self.give(slots)
            raise TimeoutError from None
        return slots

    def give(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self.free.put(slot)

    def call(
        self, function: Callable[..., Any], slots: Sequence[int], *columns: Sequence[Any]
    ) -> list[tuple[Future[Any], Sequence[int]]]:
        """Start calls that between them cover the slots. `columns` have an item for each slot."""
        step = len(slots) if self._batched else 1
        cuts = [slice(first, first + step) for first in range(0, len(slots), step)]
        return [
            (self.calls.submit(function, *(c[cut] for c in columns)), slots[cut]) for cut in cuts
        ]

    def give_after(self, future: Future[Any], slots: Sequence[int]) -> None:
        future.add_done_callback(lambda _: self.give(slots))


log = logging.getLogger(__name__)


def pin_store(rank: Rank, store: StorageBackend) -> PinnedFiles | None:
    wanted, where = rank.options.store_pin, rank.options.store
    level, why = logging.INFO, "store_pin is false"
    if not store.direct:
        why = "only a folder on tmpfs can be pinned"
    elif wanted is None and rank.cache.device != "cuda":
        why = "the cache is not on a GPU"
    elif wanted is not False:
        try:
            pool = store.direct.pin_files(slot_bytes(rank.cache), rank.copier.pin)
        except (CudaError, OSError, ValueError) as error:
            level, why = logging.WARNING, f"it cannot be pinned: {error}"
        else:
            log.info("kvconn: %s is pinned, so the CPU copies none of its KV", where)
            return pool
    if wanted:
        raise ValueError(f"kvconn option store_pin=true: {why}")
    log.log(level, "kvconn: the CPU copies KV to and from %s, as %s", where, why)
    return None
