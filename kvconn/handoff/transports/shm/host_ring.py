"""A ring in anonymous shared memory, which the prefiller creates and both ends map."""

import mmap
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from kvconn.cache.groups import SlicesByPair
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.slots import slot_layer, slot_rows
from kvconn.cache.spec import CacheSpec, ceil_div
from kvconn.copy import memory
from kvconn.copy.base import Copier
from kvconn.errors import TransferError
from kvconn.handoff.transports.base import RowRange, TwoSidedReader
from kvconn.handoff.transports.ring import ReadRequest, Ring, receive_reads
from kvconn.handoff.transports.shm.messages import Drained, Filled, RingRequest, RingShape
from kvconn.net.connection import Connection
from kvconn.rank import Rank

SLOTS = 4
# A GPU's copier reports a chunk only after it has taken the next. With fewer slots than this, both
# ends could hold a chunk back while each waits for the other.
MIN_SLOTS = 3
ALIGNMENT = 128
CPU_SLOT_BYTES = 4 << 20  # A CPU's cache then holds the ring, and the two ends overlap sooner.


class _Layout(NamedTuple):
    """How one group pair uses the ring's memory."""

    slots: CacheSpec  # Its addresses are offsets from the start of the memory.
    size: int


def serve_ring(rank: Rank, connection: Connection) -> None:
    """Create the ring that a decoder asks for, and fill it until that decoder hangs up."""
    pairs = connection.receive(RingRequest).pairs
    with ExitStack() as stack:
        shape, fd = create_memory(rank, pairs, stack)
        rings = map_rings(rank, pairs, shape, fd, stack)
        connection.send(shape, fd)
        for read in receive_reads(connection, rings):
            rings[read.pair].fill(
                read.blocks,
                read.start,
                read.stop,
                wait_drained=lambda: connection.receive(Drained),
                filled=lambda chunk: connection.send(Filled()),
            )


def request_rings(
    rank: Rank, connection: Connection, pairs: SlicesByPair, stack: ExitStack
) -> list[Ring]:
    """Ask the prefiller for a ring, and map it until `stack` closes."""
    connection.send(RingRequest(pairs))
    shape = connection.receive(RingShape)
    fd = connection.receive_fd()
    stack.callback(os.close, fd)
    return map_rings(rank, pairs, shape, fd, stack)


class RingReader(TwoSidedReader):
    """Reads a prefiller's cache through a ring in shared host memory, on its session's thread."""

    transport = "shm-ring"

    def __init__(
        self,
        copier: Copier,
        connection: Connection,
        rings: list[Ring],
        stack: ExitStack,
        why_unmapped: str,
    ) -> None:
        super().__init__(copier)
        self._connection = connection
        self._rings = rings
        self._stack = stack
        self.explanation = f"through host memory, because {why_unmapped}"

    def read(self, rows: RowRange) -> None:
        self._connection.send(ReadRequest.of(rows))
        self._rings[rows.pair].drain(
            rows.dest,
            rows.start,
            rows.stop,
            wait_filled=lambda chunk: self._connection.receive(Filled),
            drained=lambda chunk: self._connection.send(Drained()),
        )

    def alive(self) -> bool:
        return self._connection.alive()

    def close(self) -> None:
        with self._copier.device_context():
            self._stack.close()


def create_memory(rank: Rank, pairs: SlicesByPair, stack: ExitStack) -> tuple[RingShape, int]:
    """Create a ring's memory. Return its shape, and a file descriptor that `stack` will close."""
    slot_bytes = rank.options.ring_size // SLOTS
    if rank.cache.device == "cpu":
        slot_bytes = min(slot_bytes, CPU_SLOT_BYTES)
    shape = RingShape(SLOTS, slot_bytes)
    size = max(layout.size for layout in _layouts(rank.cache, pairs, shape))
    return shape, memory.create_shared_memory("kvconn-ring", size, stack)


def map_rings(
    rank: Rank, pairs: SlicesByPair, shape: RingShape, fd: int, stack: ExitStack
) -> list[Ring]:
    """Map and pin a ring's memory until `stack` closes, and return a Ring for each group pair."""
    layouts = _layouts(rank.cache, pairs, shape)
    size = max(layout.size for layout in layouts)
    if shape.slots < MIN_SLOTS or os.fstat(fd).st_size != size:
        raise TransferError("the peer's ring does not have the size that it should")
    mapped = stack.enter_context(mmap.mmap(fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    address = np.frombuffer(mapped, np.uint8).ctypes.data
    base = stack.enter_context(rank.copier.pin(address, size))
    rings = []
    for slices, layout in zip(pairs, layouts, strict=True):
        slots = layout.slots.moved(lambda offset: base + offset)
        rings.append(Ring(rank, slices, slots))
    return rings


def _layouts(cache: CacheSpec, pairs: SlicesByPair, shape: RingShape) -> list[_Layout]:
    rows_by_pair = slot_rows(cache, pairs, shape.slot_bytes)
    return [
        _layout(cache, slices, shape.slots, rows)
        for slices, rows in zip(pairs, rows_by_pair, strict=True)
    ]


def _layout(cache: CacheSpec, slices: Sequence[HeadSlice], slots: int, rows: int) -> _Layout:
    """Lay the memory out as [head slice, slot, row, head, K or V]."""
    layers_by_name = {layer.name: layer for layer in cache.layers}
    slot_layers = []
    offset = 0
    for head_slice in slices:
        layer = layers_by_name[head_slice.layer]
        row_stride = head_slice.heads * layer.head_bytes
        slot_stride = rows * row_stride
        slot_layers.append(slot_layer(layer, head_slice, offset, slot_stride, row_stride, rows))
        offset += ceil_div(slots * slot_stride, ALIGNMENT) * ALIGNMENT
    return _Layout(CacheSpec("cpu", slots, rows, tuple(slot_layers)), size=offset)
