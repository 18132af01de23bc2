"""The pinned host memory through which a rank's sockets move bytes.

A socket borrows a buffer only while a thread moves its bytes, so a rank has no more buffers than it
has had such threads at once. Nobody ever waits for a buffer.
"""

import functools
import itertools
import mmap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import xxhash

from kvconn.cache.plan import Blocks, Checksum, Plan
from kvconn.cache.spec import ceil_div
from kvconn.copy.base import Finish
from kvconn.copy.checksum import RESULT_BYTES
from kvconn.copy.memory import create_private_memory
from kvconn.handoff.transports.ring import Chunk, Ring, packed_rings, pin
from kvconn.handoff.transports.spares import Spares
from kvconn.handoff.transports.tcp.bounce import MAX_RINGS, BouncePool, Slices
from kvconn.net.listener import max_threads
from kvconn.rank import Rank

GPU_SLOTS = 2  # While one slot is on the wire, the GPU fills or drains the other.
CPU_SLOTS = 1  # One thread both copies and sends, so a second slot would gain nothing.
LOAD_THREADS = 12  # About this many of a decoder's own threads read beside those of the transport.


class Buffer:
    """Slots of `stride` bytes, which are pinned until `close`. Its borrower's thread uses it.

    A slot has one copy at a time, which `start_gather` or `start_scatter` begins and `finish` ends.
    Each slot ends with the few bytes in which its copy adds up the checksum. With `xxh3`, which
    only two CPUs use, `finish` hashes the slot instead.
    """

    def __init__(self, rank: Rank, bounces: BouncePool, stride: int) -> None:
        self._rank = rank
        self._bounces = bounces
        self.stride = stride
        on_gpu = rank.cache.device != "cpu"
        self.slots = GPU_SLOTS if on_gpu else CPU_SLOTS
        size = self.slots * stride
        memory = create_private_memory(size, hide_from_forks=True, prefault=on_gpu)
        self._memory = np.frombuffer(memory, np.uint8).reshape(self.slots, stride)
        self._checksums = self._memory[:, -RESULT_BYTES:].view(np.uint64)
        self._host_address = self._memory.ctypes.data
        self._pinned = ExitStack()
        base = pin(rank.copier, self._host_address, size, self._pinned)
        self._slot_addresses = range(base, base + size, stride)  # As the device sees them.
        self._in_flight: dict[int, Finish] = {}  # By slot.
        # Making a ring takes longer than a short load does, and most peers read the same heads.
        self._ring = functools.lru_cache(MAX_RINGS)(self._make_ring)

    def rotation(self) -> Iterator[int]:
        """Return the slots in turn, without end."""
        return itertools.cycle(range(self.slots))

    def bytes_of(self, slot: int, size: int) -> memoryview:
        return self._memory[slot, :size].data

    def address_of(self, slot: int) -> int:
        return self._host_address + slot * self.stride

    def start_gather(self, slices: Slices, blocks: Blocks, chunk: Chunk, xxh3: bool) -> None:
        """Start to copy a chunk from the cache to its slot."""
        if not self._bounces.takes_every_chunk:
            self._copy_directly(self._ring(slices).gather(blocks, chunk), chunk, xxh3)
            return
        self._in_flight[chunk.slot] = self._bounces.choose().start_gather(
            slices, blocks, chunk, self.address_of(chunk.slot), self._begin_checksum(chunk.slot)
        )

    def start_scatter(self, slices: Slices, blocks: Blocks, chunk: Chunk, xxh3: bool) -> None:
        """Start to copy a chunk from its slot to the cache."""
        if not self._bounces.takes_every_chunk:
            self._copy_directly(self._ring(slices).scatter(blocks, chunk), chunk, xxh3)
            return
        self._in_flight[chunk.slot] = self._bounces.choose().start_scatter(
            slices, blocks, chunk, self.address_of(chunk.slot), self._begin_checksum(chunk.slot)
        )

    def finish(self, chunk: Chunk, xxh3: bool) -> int:
        """Wait for a chunk's copy to end, and return its checksum."""
        self._wait_for(chunk.slot)
        if xxh3:
            return xxhash.xxh3_64_intdigest(self.bytes_of(chunk.slot, chunk.size))
        return int(self._checksums[chunk.slot].sum())

    def drain(self) -> None:
        """Wait until no copy is in flight."""
        for slot in range(self.slots):
            self._wait_for(slot)

    def close(self) -> None:
        self._pinned.close()
        # The rings refer back to this object, so all would otherwise wait for the cycle collector.
        del self._ring
        del self._memory
        del self._checksums

    def _wait_for(self, slot: int) -> None:
        finish = self._in_flight.pop(slot, None)
        if finish:
            finish()

    def _copy_directly(self, plan: Plan, chunk: Chunk, xxh3: bool) -> None:
        if not xxh3:
            address = self._slot_addresses[chunk.slot]
            checksum = Checksum(address, chunk.size, self._begin_checksum(chunk.slot))
            plan = plan._replace(checksum=checksum)
        self._rank.copier.run([plan])

    def _make_ring(self, slices: Slices) -> Ring:
        slot_bytes = self.stride - RESULT_BYTES
        (ring,) = packed_rings(self._rank, (slices,), "cpu", self._slot_addresses, slot_bytes)
        return ring

    def _begin_checksum(self, slot: int) -> int:
        """Set a slot's checksum to zero, and return its address."""
        self._checksums[slot] = 0
        return self._slot_addresses[slot] + self.stride - RESULT_BYTES


class BufferPool:
    """The buffers of one rank, for all of its peers in both directions. Any thread may use it."""

    def __init__(self, rank: Rank, bounces: BouncePool) -> None:
        self._rank = rank
        self._bounces = bounces
        self._spares = Spares[Buffer](limit=max_threads(rank.options) + LOAD_THREADS)

    @contextmanager
    def borrow(
        self, chunk_bytes: int, before_allocating: Callable[[], None] | None = None
    ) -> Iterator[Buffer]:
        """Lend a buffer whose slots hold `chunk_bytes`. The thread may use the device meanwhile.

        The loan ends only once no copy is in flight, even after an error.
        """
        stride = ceil_div(chunk_bytes + RESULT_BYTES, mmap.PAGESIZE) * mmap.PAGESIZE
        buffer = self._spares.take(lambda spare: spare.stride == stride)
        if buffer is None:
            if before_allocating:
                before_allocating()
            buffer = Buffer(self._rank, self._bounces, stride)
        try:
            with self._rank.copier.device_context():
                try:
                    yield buffer
                finally:
                    buffer.drain()
        finally:
            self._spares.put(buffer)

    def close(self) -> None:
        self._spares.close()
