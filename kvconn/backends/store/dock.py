"""What loading and saving each have one of: pinned slots for entries, and the ways in and out.

A store's calls touch only the slots, never the cache. So one that hangs can be given up at once,
and costs no more than its slots until it ends.
"""

import mmap
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np

from kvconn.backends.base import Rank
from kvconn.backends.ring import packed_slots
from kvconn.backends.store.calls import Calls
from kvconn.backends.store.slots import make_slots
from kvconn.cache.parts import Part, parts
from kvconn.cache.spec import CacheSpec
from kvconn.copy.base import Span
from kvconn.copy.codec import make_codec
from kvconn.protocol.chains import CHUNK_TOKENS, Prefix
from kvconn.protocol.pieces import Piece, chunk_pieces, piece_rows, point_pieces
from kvconn.stores.base import Store
from kvconn.stores.entry import HEADER_BYTES, MAX_PAYLOAD_BYTES

MAX_SLOTS, THREADS = 128, 12
BOUNCE_BYTES = 32 << 20


class Batch(NamedTuple):
    """Consecutive entries of one part, which one plan moves."""

    part: Part
    pieces: Sequence[Piece]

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
    size = max(piece_rows(part) * part.token_bytes for part in parts(cache))
    if size > MAX_PAYLOAD_BYTES:
        raise ValueError("a store takes at most 1 MiB for one head of one token, over all layers")
    return size


def slot_bytes(cache: CacheSpec) -> int:
    return -(-(HEADER_BYTES + kv_bytes(cache)) // mmap.PAGESIZE) * mmap.PAGESIZE


class Dock:
    def __init__(self, rank: Rank, store: Store, codec: bool) -> None:
        self.parts, self._rank, self._batched = parts(rank.cache), rank, store.batched
        size, step = kv_bytes(rank.cache), slot_bytes(rank.cache)
        count = max(2, min(rank.options.ring_size // size, MAX_SLOTS))
        self.views = make_slots(store, count, step)
        first = np.frombuffer(self.views[0], np.uint8).ctypes.data
        self.addresses = range(first, first + count * step, step)
        with ExitStack() as stack:
            stack.enter_context(rank.copier.reach(first, count * step))
            batch = max(1, min(BOUNCE_BYTES // size, count // 2))
            self.shuttle = stack.enter_context(closing(rank.copier.shuttle(size, batch)))
            self.codec = stack.enter_context(closing(make_codec(self.shuttle))) if codec else None
            self.calls = stack.enter_context(closing(Calls(min(THREADS, count))))
            self.close = stack.pop_all().close
        self.free: queue.SimpleQueue[int] = queue.SimpleQueue()
        self.give(range(count))

    def as_cache(self, part: Part) -> CacheSpec:
        """The bounce buffer as plans see it, with a block for each entry."""
        where = self.shuttle.device, self.shuttle.slots
        return packed_slots(self._rank.cache, part.shares, *where, piece_rows(part))

    def rounds(self, prefix: Prefix, start: int, stop: int) -> Iterator[Iterable[Batch]]:
        """The entries for positions `start` to `stop`, a few chunks of every part at a time."""
        last, step = -(-stop // CHUNK_TOKENS), len(self.shuttle.slots)
        chunked = [part for part in self.parts if part.track.group.keeps_all]
        for first in range(start // CHUNK_TOKENS, last, step) if start < stop else ():
            chunks = range(first, min(first + step, last))
            yield [Batch(part, chunk_pieces(prefix, part, chunks)) for part in chunked]
        for part in self.parts:
            if prefix.point and not part.track.group.keeps_all:
                pieces = point_pieces(prefix.point, part)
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
