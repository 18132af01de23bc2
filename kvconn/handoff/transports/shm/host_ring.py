"""A ring in anonymous shared memory."""

import mmap
import os
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from kvconn.cache.groups import SlicesByPair
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.slots import slot_layer, slot_rows
from kvconn.cache.spec import CacheSpec
from kvconn.copy import memory
from kvconn.errors import TransferError
from kvconn.handoff.transports.ring import Ring
from kvconn.handoff.transports.shm.messages import RingShape
from kvconn.rank import Rank

SLOTS = 4
ALIGNMENT = 128
CPU_SLOT_BYTES = 4 << 20  # a CPU's cache then holds the ring, and the two ends overlap sooner


def create_memory(rank: Rank, legs: SlicesByPair, stack: ExitStack) -> tuple[RingShape, int]:
    room = rank.options.ring_size // SLOTS
    shape = RingShape(SLOTS, min(room, CPU_SLOT_BYTES) if rank.cache.device == "cpu" else room)
    _, size = _layouts(rank.cache, legs, shape)
    return shape, memory.create_shared_memory("kvconn-ring", size, stack)


def map_rings(
    rank: Rank, legs: SlicesByPair, shape: RingShape, fd: int, stack: ExitStack
) -> list[Ring]:
    """One side's view of the memory, for each leg. It stays mapped until `stack` closes."""
    layouts, size = _layouts(rank.cache, legs, shape)
    if shape.slots < 3 or os.fstat(fd).st_size != size:
        raise TransferError("the peer's ring does not have the size that it should")
    mapped = stack.enter_context(mmap.mmap(fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    address = np.frombuffer(mapped, np.uint8).ctypes.data
    base = stack.enter_context(rank.copier.pin(address, size))
    return [
        Ring(rank, shares, slots.moved(lambda offset: base + offset))
        for shares, slots in zip(legs, layouts, strict=True)
    ]


def _layouts(cache: CacheSpec, legs: SlicesByPair, shape: RingShape) -> tuple[list[CacheSpec], int]:
    rows = slot_rows(cache, legs, shape.slot_bytes)
    found = [_layout(cache, s, shape.slots, n) for s, n in zip(legs, rows, strict=True)]
    return [layout for layout, _ in found], max(size for _, size in found)


def _layout(
    cache: CacheSpec, shares: Sequence[HeadSlice], slots: int, tokens: int
) -> tuple[CacheSpec, int]:
    """The ring as a cache at address 0, laid out [share, slot, token, head, K|V], and its size."""
    by_name = {layer.name: layer for layer in cache.layers}
    layers, size = [], 0
    for share in shares:
        layer = by_name[share.layer]
        width = share.heads * layer.head_bytes
        layers.append(slot_layer(layer, share, size, tokens * width, width, tokens))
        size += -(-slots * tokens * width // ALIGNMENT) * ALIGNMENT
    return CacheSpec("cpu", slots, tokens, tuple(layers)), size
