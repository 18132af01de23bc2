"""Rings in anonymous shared memory, which the prefiller creates and both ends map.

A ring belongs to one connection, because the decoder maps it. A rank bounds their memory by making
each further ring smaller, and the prefiller hangs up on a decoder whose ring has been idle.
"""

import mmap
import os
import select
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from kvconn.cache.groups import SlicesByPair
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.slots import slot_layer, slot_rows
from kvconn.cache.spec import CacheSpec, ceil_div
from kvconn.copy import memory
from kvconn.copy.base import Copier
from kvconn.errors import TransferError
from kvconn.handoff.transports.base import RowRange, TwoSidedReader
from kvconn.handoff.transports.ring import CheckedRead, Chunk, ReadRequest, Ring, pin, receive_read
from kvconn.handoff.transports.shm.messages import Drained, Filled, RingRequest, RingShape
from kvconn.net.connection import Connection
from kvconn.net.serving import IDLE, ServedConnection, Serving, in_turns
from kvconn.rank import Rank

SLOTS = 4
# A GPU's copier reports a chunk only after it has taken the next. With fewer slots than this, both
# ends could hold a chunk back while each waits for the other.
MIN_SLOTS = 3
ALIGNMENT = 128
CPU_SLOT_BYTES = 4 << 20  # A CPU's cache then holds the ring, and the two ends overlap sooner.

# All of a rank's rings share this many times `ring_size`, and a new one takes at most one such part
# of what is left. So the first has all of `ring_size`.
BUDGET_IN_RINGS = 3
MAX_SHRINKAGE = 512  # No ring is more than this many times smaller than `ring_size`.
IDLE_SECONDS = 40.0  # A decoder of this release has closed an idle ring by then.


class _Layout(NamedTuple):
    """How one group pair uses the ring's memory."""

    slots: CacheSpec  # Its addresses are offsets from the start of the memory.
    size: int


class HostRings:
    """Makes the rings of one rank at both ends, and counts their bytes. Any thread may use it."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._lock = threading.Lock()
        self._mapped_bytes = 0

    def serve(self, connection: ServedConnection) -> Serving:
        """Create the ring that a decoder is asking for, and fill it until that decoder hangs up."""
        request = connection.receive(RingRequest)
        with ExitStack() as stack:
            with ExitStack() as descriptor:
                with self._lock:  # Rings that are made at once must not all take the same share.
                    slot_bytes = self._share() // SLOTS
                    if request.slot_bytes > 0:
                        slot_bytes = min(slot_bytes, request.slot_bytes)
                    shape, fd = create_memory(self._rank, request.pairs, descriptor, slot_bytes)
                    self._count(fd, stack)
                rings = map_rings(self._rank, request.pairs, shape, fd, stack)
                connection.send(shape, fd)
            caches = [ring.cache for ring in rings]
            while True:
                yield IDLE._replace(seconds=IDLE_SECONDS)
                read = receive_read(connection, caches)
                yield from in_turns(_Filling(connection, rings[read.pair], read).go_on)

    def request(
        self, connection: Connection, pairs: SlicesByPair, stack: ExitStack, cache: CacheSpec
    ) -> list[Ring]:
        """Ask for a ring that drains into `cache`, and map it until `stack` closes."""
        rank = self._rank._replace(cache=cache)
        slot_bytes = self._share() // SLOTS if self._mapped_bytes else 0
        connection.send(RingRequest(pairs, slot_bytes))
        shape = connection.receive(RingShape)
        fd = connection.receive_fd()
        try:
            with self._lock:
                self._count(fd, stack)
            return map_rings(rank, pairs, shape, fd, stack)
        finally:
            os.close(fd)

    def _share(self) -> int:
        """Return the most bytes that a new ring should have."""
        ring_size = self._rank.options.ring_size
        left = BUDGET_IN_RINGS * ring_size - self._mapped_bytes
        return max(left // BUDGET_IN_RINGS, ring_size // MAX_SHRINKAGE)

    def _count(self, fd: int, stack: ExitStack) -> None:
        """Count a ring's memory until `stack` closes. The caller holds the lock."""
        size = os.fstat(fd).st_size
        self._mapped_bytes += size
        stack.callback(self._uncount, size)

    def _uncount(self, size: int) -> None:
        with self._lock:
            self._mapped_bytes -= size


class _Filling:
    """How far the prefiller has answered one read, which may take several of its turns."""

    def __init__(self, connection: ServedConnection, ring: Ring, read: CheckedRead) -> None:
        self._connection = connection
        self._ring = ring
        self._read = read
        self._chunks = ring.chunks(read.start, read.stop)
        self._filled = 0
        self._drained = 0

    def go_on(self) -> None:
        """Return once the decoder has drained every chunk, or raise Stalled."""
        rest = self._chunks[self._filled :]
        self._ring.fill_chunks(self._read.blocks, rest, self._wait_free, self._announce)
        self._wait_drained(len(self._chunks))

    def _wait_free(self, chunk: Chunk) -> None:
        index = (chunk.first - self._read.start) // self._ring.slot_tokens
        self._wait_drained(index + 1 - self._ring.slots)

    def _wait_drained(self, count: int) -> None:
        while self._drained < count:
            self._connection.await_peer(select.POLLIN)
            self._connection.receive(Drained)
            self._drained += 1

    def _announce(self, chunk: Chunk) -> None:
        self._connection.send(Filled())
        self._filled += 1
        self._connection.end_turn_if_due()


class RingReader(TwoSidedReader):
    """Reads a prefiller's cache through a ring in shared host memory, for one thread at a time."""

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


def create_memory(
    rank: Rank, pairs: SlicesByPair, stack: ExitStack, slot_bytes: int | None = None
) -> tuple[RingShape, int]:
    """Create a ring's memory. Return its shape, and a file descriptor that `stack` will close."""
    if slot_bytes is None:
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
    address = memory.address_of(mapped)
    base = pin(rank.copier, address, size, stack)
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
