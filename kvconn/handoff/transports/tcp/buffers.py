"""The pinned host memory through which a rank's sockets move bytes.

A socket borrows a buffer only while a thread moves its bytes, so a rank has no more buffers than it
has had such threads at once. Nobody ever waits for a buffer.
"""

import functools
import mmap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import xxhash

from kvconn.cache.plan import Blocks, Checksum, Plan
from kvconn.cache.spec import ceil_div
from kvconn.copy.checksum import RESULT_BYTES
from kvconn.copy.memory import create_private_memory
from kvconn.handoff.transports.ring import Chunk, Ring, packed_rings, pin
from kvconn.handoff.transports.spares import Spares
from kvconn.handoff.transports.tcp.bounce import MAX_RINGS, BouncePool, Slices
from kvconn.net.listener import max_threads
from kvconn.rank import Rank

TRAILER_BYTES = 64  # A slot has this much room behind its chunk, for a signed checksum.
LOAD_THREADS = 12  # About this many of a decoder's own threads read beside those of the transport.


class Buffer:
    """One slot of `size` bytes, which is pinned until `close`. Its borrower's thread uses it.

    While the thread copies a chunk, the socket's own buffer keeps the wire busy. The slot ends with
    the few bytes in which a copy adds up its checksum. With `xxh3`, which only two CPUs use, the
    chunk is hashed instead.
    """

    def __init__(self, rank: Rank, bounces: BouncePool, size: int) -> None:
        self._rank = rank
        self._bounces = bounces
        self.size = size
        on_gpu = rank.cache.device != "cpu"
        memory = create_private_memory(size, hide_from_forks=True, prefault=on_gpu)
        self._memory = np.frombuffer(memory, np.uint8)
        self._checksum_parts = self._memory[-RESULT_BYTES:].view(np.uint64)
        self.host_address = self._memory.ctypes.data
        self._pinned = ExitStack()
        self._device_address = pin(rank.copier, self.host_address, size, self._pinned)
        # Making a ring takes longer than a short load does, and most peers read the same heads.
        self._ring = functools.lru_cache(MAX_RINGS)(self._make_ring)

    def first_bytes(self, size: int) -> memoryview:
        return self._memory[:size].data

    def gather(self, slices: Slices, blocks: Blocks, chunk: Chunk, xxh3: bool) -> int:
        """Copy a chunk from the cache to the slot, and return its checksum."""
        if self._bounces.takes_every_chunk:
            with self._bounces.borrow() as bounce:
                bounce.gather(slices, blocks, chunk, self.host_address, self._begin_checksum())
        else:
            self._copy_directly(self._ring(slices).gather(blocks, chunk), chunk, xxh3)
        return self._checksum_of(chunk, xxh3)

    def scatter(self, slices: Slices, blocks: Blocks, chunk: Chunk, xxh3: bool) -> int:
        """Copy a chunk from the slot to the cache, and return its checksum."""
        if self._bounces.takes_every_chunk:
            with self._bounces.borrow() as bounce:
                bounce.scatter(slices, blocks, chunk, self.host_address, self._begin_checksum())
        else:
            self._copy_directly(self._ring(slices).scatter(blocks, chunk), chunk, xxh3)
        return self._checksum_of(chunk, xxh3)

    def close(self) -> None:
        self._pinned.close()
        # The rings refer back to this object, so all would otherwise wait for the cycle collector.
        del self._ring
        del self._memory
        del self._checksum_parts

    def _copy_directly(self, plan: Plan, chunk: Chunk, xxh3: bool) -> None:
        if not xxh3:
            checksum = Checksum(self._device_address, chunk.size, self._begin_checksum())
            plan = plan._replace(checksum=checksum)
        self._rank.copier.run([plan])

    def _make_ring(self, slices: Slices) -> Ring:
        slots = range(self._device_address, self._device_address + self.size, self.size)
        (ring,) = packed_rings(self._rank, (slices,), "cpu", slots, self.size - RESULT_BYTES)
        return ring

    def _begin_checksum(self) -> int:
        """Set the checksum to zero, and return its address on the device."""
        self._checksum_parts[:] = 0
        return self._device_address + self.size - RESULT_BYTES

    def _checksum_of(self, chunk: Chunk, xxh3: bool) -> int:
        if xxh3:
            return xxhash.xxh3_64_intdigest(self.first_bytes(chunk.size))
        return int(self._checksum_parts.sum())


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
        """Lend a buffer whose slot holds `chunk_bytes`."""
        size = ceil_div(chunk_bytes + TRAILER_BYTES + RESULT_BYTES, mmap.PAGESIZE) * mmap.PAGESIZE
        buffer = self._spares.take(lambda spare: spare.size == size)
        if buffer is None:
            if before_allocating:
                before_allocating()
            buffer = Buffer(self._rank, self._bounces, size)
        try:
            yield buffer
        finally:
            self._spares.put(buffer)

    def close(self) -> None:
        self._spares.close()
