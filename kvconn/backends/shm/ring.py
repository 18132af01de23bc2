"""A few slots of anonymous shared memory, through which a request of any length streams."""

import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from kvconn.backends.base import Rank
from kvconn.backends.shm import memory
from kvconn.backends.shm.messages import RingShape
from kvconn.cache.plan import Blocks, Plan, Route, plan
from kvconn.cache.shards import Share
from kvconn.cache.spec import CacheSpec, Field
from kvconn.errors import TransferError

SLOTS = 4
ALIGNMENT = 128


class Ring:
    """One side's view of a ring. It stays mapped until `stack` closes."""

    def __init__(
        self, rank: Rank, shares: Sequence[Share], shape: RingShape, fd: int, stack: ExitStack
    ) -> None:
        slots, size = _layout(rank.cache, shares, shape)
        if shape.slots < 3 or shape.slot_tokens < 1 or os.fstat(fd).st_size != size:
            raise TransferError("the peer's ring does not have the size that it should")
        mapped = stack.enter_context(mmap.mmap(fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE))
        address = np.frombuffer(mapped, np.uint8).ctypes.data
        base = stack.enter_context(rank.copier.reach(address, size))
        slots = slots.moved(lambda offset: base + offset)
        self.shape, self._copier = shape, rank.copier
        self._gather = Route(rank.cache, slots, shares)
        self._scatter = Route(slots, rank.cache, shares)
        self.token_bytes = self._gather.token_bytes

    def fill(
        self,
        blocks: Blocks,
        start: int,
        stop: int,
        wait_drained: Callable[[], object],
        filled: Callable[[], None],
    ) -> None:
        """Gather positions `start` to `stop` slot by slot, and return with the ring empty."""
        chunks = self._chunks(start, stop)

        def plans() -> Iterator[Plan]:
            for index, (slot, first, tokens) in enumerate(chunks):
                if index >= self.shape.slots:
                    wait_drained()
                yield plan(self._gather, blocks, [slot], tokens, source_start=first)

        self._copier.run(plans(), filled)
        for _ in chunks[: self.shape.slots]:
            wait_drained()

    def drain(
        self,
        blocks: Blocks,
        start: int,
        stop: int,
        wait_filled: Callable[[], object],
        drained: Callable[[], None],
    ) -> None:
        def plans() -> Iterator[Plan]:
            for slot, first, tokens in self._chunks(start, stop):
                ready = plan(self._scatter, [slot], blocks, tokens, dest_start=first)
                wait_filled()
                yield ready

        self._copier.run(plans(), drained)

    def _chunks(self, start: int, stop: int) -> list[tuple[int, int, int]]:
        """The slot, first position and token count of each piece of a transfer."""
        slots, step = self.shape
        firsts = range(start, stop, step)
        return [(i % slots, first, min(step, stop - first)) for i, first in enumerate(firsts)]


def create_memory(rank: Rank, shares: Sequence[Share], stack: ExitStack) -> tuple[RingShape, int]:
    """The largest ring within `ring_size`, though never under one token a slot."""
    widths = {layer.name: layer.head_bytes for layer in rank.cache.layers}
    token_bytes = sum(share.heads * widths[share.layer] for share in shares)
    shape = RingShape(SLOTS, max(1, rank.options.ring_size // SLOTS // token_bytes))
    _, size = _layout(rank.cache, shares, shape)
    return shape, memory.create("kvconn-ring", size, stack)


def _layout(cache: CacheSpec, shares: Sequence[Share], shape: RingShape) -> tuple[CacheSpec, int]:
    """The ring as a cache at address 0, laid out [share, slot, token, head, K|V], and its size."""
    by_name = {layer.name: layer for layer in cache.layers}
    layers, size = [], 0
    for share in shares:
        layer = by_name[share.layer]
        token_bytes = share.heads * layer.head_bytes
        strides = shape.slot_tokens * token_bytes, layer.head_bytes, token_bytes
        fields, offset = [], size
        for field in layer.fields:
            fields.append(Field(offset, field.width, *strides))
            offset += field.width
        layers.append(
            layer._replace(
                first_head=share.first_head,
                heads=share.heads,
                page_tokens=shape.slot_tokens,
                fields=tuple(fields),
            )
        )
        size += -(-shape.slots * strides[0] // ALIGNMENT) * ALIGNMENT
    return CacheSpec("cpu", shape.slots, shape.slot_tokens, tuple(layers)), size
