"""A few slots of memory, through which a request of any length streams."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvconn.cache.groups import uniform_group_of
from kvconn.cache.plan import Blocks, Checksum, Plan, Route, plan, used_blocks
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.spec import CacheSpec
from kvconn.errors import TransferError
from kvconn.net import wire
from kvconn.net.connection import Connection
from kvconn.rank import Rank

MAX_PROBE_TOKENS = 1 << 16  # a trial of speed reads one block over and over


class Chunk(NamedTuple):
    slot: int
    first: int  # the position of its first token
    tokens: int
    size: int


@wire.message("Read")
class ReadRequest(NamedTuple):
    """Asks the prefiller to send a leg's rows `start` to `stop` through the ring."""

    pair: int
    blocks: bytes  # little-endian int32
    start: int
    stop: int
    compress: bool = False  # only over tcp

    @classmethod
    def of(cls, leg: int, blocks: Blocks, start: int, stop: int) -> "ReadRequest":
        return cls(leg, np.asarray(blocks, "<i4").tobytes(), start, stop)


def reads(link: Connection, rings: Sequence["Ring"]) -> Iterator[tuple["Ring", Blocks, int, int]]:
    """What a decoder asks for, checked against the cache, until it hangs up."""
    while link.wait():
        yield checked(link.receive(ReadRequest), rings)


def checked(read: ReadRequest, rings: Sequence["Ring"]) -> tuple["Ring", Blocks, int, int]:
    leg, packed, start, stop, _ = read
    if not 0 <= leg < len(rings):
        raise TransferError("the decoder asked for a leg that it had not named")
    blocks, cache = np.frombuffer(packed, "<i4"), rings[leg].cache
    if stop - start > max(cache.num_blocks * cache.block_size, MAX_PROBE_TOKENS):
        raise TransferError("the decoder asked for more than the whole cache")
    used_blocks(cache, blocks, start, stop - start)
    return rings[leg], blocks, start, stop


class Ring:
    """`slots` describes the ring as a cache with a block for each slot. Legs share its memory."""

    def __init__(
        self,
        rank: Rank,
        shares: Sequence[HeadSlice],
        slots: CacheSpec,
        checksum: Callable[[Chunk], Checksum | None] = lambda _: None,
    ) -> None:
        self.slots, self.slot_tokens = slots.num_blocks, slots.block_size
        self._copier, self._checksum = rank.copier, checksum
        self.cache = uniform_group_of(rank.cache, shares).cache
        self._gather = Route(self.cache, slots, shares)
        self._scatter = Route(slots, self.cache, shares)
        self.token_bytes = self._gather.token_bytes

    def chunks(self, start: int, stop: int) -> list[Chunk]:
        step, width = self.slot_tokens, self.token_bytes
        spans = enumerate((first, min(step, stop - first)) for first in range(start, stop, step))
        return [Chunk(i % self.slots, first, count, count * width) for i, (first, count) in spans]

    def gather(self, blocks: Blocks, chunk: Chunk) -> Plan:
        return plan(self._gather, blocks, [chunk.slot], chunk.tokens, chunk.first)

    def scatter(self, blocks: Blocks | None, chunk: Chunk) -> Plan:
        if blocks is None:
            return plan(self._scatter, (), (), 0)
        return plan(self._scatter, [chunk.slot], blocks, chunk.tokens, 0, chunk.first)

    def fill(
        self,
        blocks: Blocks,
        start: int,
        stop: int,
        wait_drained: Callable[[], object],
        filled: Callable[[Chunk], object],
    ) -> None:
        """Gather positions `start` to `stop` slot by slot, and return with the ring empty."""
        chunks = self.chunks(start, stop)

        def plans() -> Iterator[Plan]:
            for index, chunk in enumerate(chunks):
                if index >= self.slots:
                    wait_drained()
                yield self.gather(blocks, chunk)._replace(checksum=self._checksum(chunk))

        ended = iter(chunks)
        self._copier.run(plans(), lambda: filled(next(ended)))
        for _ in chunks[: self.slots]:
            wait_drained()

    def drain(
        self,
        blocks: Blocks | None,
        start: int,
        stop: int,
        wait_filled: Callable[[Chunk], object],
        drained: Callable[[Chunk], object],
    ) -> None:
        """Scatter the slots as they fill. With no `blocks`, their bytes are dropped."""
        chunks = self.chunks(start, stop)

        def plans() -> Iterator[Plan]:
            for chunk in chunks:
                ready = self.scatter(blocks, chunk)
                wait_filled(chunk)
                yield ready._replace(checksum=self._checksum(chunk))

        ended = iter(chunks)
        self._copier.run(plans(), lambda: drained(next(ended)))
