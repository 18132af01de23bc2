"""A ring in anonymous shared memory."""

import mmap
import os
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from kvconn.backends.base import Rank
from kvconn.backends.ring import Ring, slot_layer, token_bytes
from kvconn.backends.shm import memory
from kvconn.backends.shm.messages import RingShape
from kvconn.cache.shards import Share
from kvconn.cache.spec import CacheSpec
from kvconn.errors import TransferError

SLOTS = 4
ALIGNMENT = 128


def create_memory(rank: Rank, shares: Sequence[Share], stack: ExitStack) -> tuple[RingShape, int]:
    """The largest ring within `ring_size`, though never under one token a slot."""
    tokens = rank.options.ring_size // SLOTS // token_bytes(rank.cache, shares)
    shape = RingShape(SLOTS, max(1, tokens))
    _, size = _layout(rank.cache, shares, shape)
    return shape, memory.create("kvconn-ring", size, stack)


def map_ring(
    rank: Rank, shares: Sequence[Share], shape: RingShape, fd: int, stack: ExitStack
) -> Ring:
    """One side's view of a ring. It stays mapped until `stack` closes."""
    slots, size = _layout(rank.cache, shares, shape)
    if shape.slots < 3 or shape.slot_tokens < 1 or os.fstat(fd).st_size != size:
        raise TransferError("the peer's ring does not have the size that it should")
    mapped = stack.enter_context(mmap.mmap(fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    address = np.frombuffer(mapped, np.uint8).ctypes.data
    base = stack.enter_context(rank.copier.reach(address, size))
    return Ring(rank, shares, slots.moved(lambda offset: base + offset))


def _layout(cache: CacheSpec, shares: Sequence[Share], shape: RingShape) -> tuple[CacheSpec, int]:
    """The ring as a cache at address 0, laid out [share, slot, token, head, K|V], and its size."""
    by_name = {layer.name: layer for layer in cache.layers}
    layers, size, (slots, tokens) = [], 0, shape
    for share in shares:
        layer = by_name[share.layer]
        width = share.heads * layer.head_bytes
        layers.append(slot_layer(layer, share, size, tokens * width, width, tokens))
        size += -(-slots * tokens * width // ALIGNMENT) * ALIGNMENT
    return CacheSpec("cpu", slots, tokens, tuple(layers)), size
