"""Cutting a load or a save into batches, which are the entries that one plan moves.

Each batch costs the same Python and the same kernel launches, however little it holds. So a batch
takes as many heads of a chunk as fit, and only then further chunks. A short prompt, or one chunk of
an answer, is then a single batch.
"""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from kvconn.cache.groups import UniformGroup
from kvconn.cache.spec import ceil_div
from kvconn.copy.base import Span
from kvconn.store.entry import HEADER_BYTES
from kvconn.store.keys import (
    CHUNK_TOKENS,
    Checkpoint,
    EntryRef,
    HeadShard,
    Prefix,
    checkpoint_entries,
    chunk_entries,
)


class EntryBatch(NamedTuple):
    """The entries of some consecutive chunks, for consecutive heads of the same layers."""

    shards: Sequence[HeadShard]
    entries: Sequence[EntryRef]  # Those of the first chunk come first, with one for each shard.

    @property
    def uniform_group(self) -> UniformGroup:
        return self.shards[0].uniform_group

    @property
    def chunk_count(self) -> int:
        return len(self.entries) // len(self.shards)

    def keys(self) -> list[bytes]:
        return [ref.key for ref in self.entries]

    def access_times(self) -> list[int]:
        return [ref.access_time for ref in self.entries]

    def kv_sizes(self) -> list[int]:
        row_bytes = self.shards[0].token_bytes
        return [(ref.stop_row - ref.first_row) * row_bytes for ref in self.entries]

    def kv_spans(self, addresses: Iterable[int]) -> list[Span]:
        """Return where the KV lies, if the entries begin at these addresses."""
        sizes = self.kv_sizes()
        return [(at + HEADER_BYTES, size) for at, size in zip(addresses, sizes, strict=True)]

    def only(self, keys: Container[bytes]) -> Iterator["EntryBatch"]:
        """Yield smaller batches, which together have the entries with these keys."""
        if all(ref.key in keys for ref in self.entries):  # This is the usual case.
            yield self
            return
        heads = len(self.shards)
        chunks = [self.entries[at : at + heads] for at in range(0, len(self.entries), heads)]

        def wanted_heads(chunk: Sequence[EntryRef]) -> list[bool]:
            return [ref.key in keys for ref in chunk]

        for wanted, alike in itertools.groupby(chunks, wanted_heads):
            alike_chunks = list(alike)
            for run in _true_runs(wanted):
                entries = [ref for chunk in alike_chunks for ref in chunk[run]]
                yield EntryBatch(self.shards[run], entries)


class Batching:
    """How a cache's entries go into batches of at most `batch_entries`. It never changes."""

    def __init__(self, shards: Sequence[HeadShard], batch_entries: int) -> None:
        self._batch_entries = batch_entries
        shard_sets = _sets_of_neighbours(shards, batch_entries)
        self._chunk_sets = [each for each in shard_sets if each[0].full_attention]
        self._checkpoint_sets = [each for each in shard_sets if not each[0].full_attention]
        self._chunks_per_round = batch_entries // max(map(len, self._chunk_sets), default=1)

    def rounds(self, prefix: Prefix, start: int, stop: int) -> Iterator[list[EntryBatch]]:
        """Yield the entries for positions `start` to `stop`, a few batches at a time.

        Each round has the same few chunks of every full-attention shard, so a transfer that stops
        between rounds leaves whole chunks. The rounds of a checkpoint follow.
        """
        if start < stop:
            all_chunks = range(start // CHUNK_TOKENS, ceil_div(stop, CHUNK_TOKENS))
            for first in range(0, len(all_chunks), self._chunks_per_round):
                chunks = all_chunks[first : first + self._chunks_per_round]
                yield [
                    EntryBatch(shards, chunk_entries(prefix, shards, chunks))
                    for shards in self._chunk_sets
                ]
        if prefix.checkpoint is not None:
            for shards in self._checkpoint_sets:
                yield self._checkpoint_batches(prefix.checkpoint, shards)

    def _checkpoint_batches(
        self, checkpoint: Checkpoint, shards: Sequence[HeadShard]
    ) -> list[EntryBatch]:
        by_shard = [checkpoint_entries(checkpoint, shard) for shard in shards]
        by_rows = zip(*by_shard, strict=True)
        entries = list(itertools.chain.from_iterable(by_rows))
        size = self._batch_entries - self._batch_entries % len(shards)
        return [EntryBatch(shards, entries[at : at + size]) for at in range(0, len(entries), size)]


def _sets_of_neighbours(shards: Sequence[HeadShard], most: int) -> list[list[HeadShard]]:
    """Put up to `most` shards together that are consecutive heads of the same layers."""
    sets: list[list[HeadShard]] = []
    for shard in shards:
        if sets and len(sets[-1]) < most and _is_next_head(sets[-1][-1], shard):
            sets[-1].append(shard)
        else:
            sets.append([shard])
    return sets


def _is_next_head(earlier: HeadShard, shard: HeadShard) -> bool:
    next_heads = tuple(each._replace(first_head=each.first_head + 1) for each in earlier.slices)
    return shard.slices == next_heads


def _true_runs(flags: Sequence[bool]) -> Iterator[slice]:
    start = 0
    for flag, run in itertools.groupby(flags):
        stop = start + len(list(run))
        if flag:
            yield slice(start, stop)
        start = stop
