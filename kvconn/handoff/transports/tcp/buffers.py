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

from kvconn.cache.plan import Checksum
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.spec import ceil_div
from kvconn.copy.checksum import RESULT_BYTES
from kvconn.copy.memory import create_private_memory
from kvconn.handoff.transports.ring import Chunk, Ring, packed_rings, pin
from kvconn.handoff.transports.spares import Spares
from kvconn.net.listener import max_threads
from kvconn.rank import Rank

GPU_SLOTS = 2  # While one slot is on the wire, the GPU fills or drains the other.
CPU_SLOTS = 1  # One thread both copies and sends, so a second slot would gain nothing.
MAX_RINGS = 32  # A buffer keeps this many, which is one for each group pair of each kind of peer.
LOAD_THREADS = 12  # About this many of a decoder's own threads read beside those of the transport.


class Buffer:
    """Slots of `stride` bytes, which are pinned until `close`. Its borrower's thread uses it.

    Each slot ends with the few bytes in which a copy adds up its checksum.
    """

    def __init__(self, rank: Rank, stride: int) -> None:
        self._rank = rank
        self.stride = stride
        on_gpu = rank.cache.device != "cpu"
        slot_count = GPU_SLOTS if on_gpu else CPU_SLOTS
        size = slot_count * stride
        memory = create_private_memory(size, hide_from_forks=True, prefault=on_gpu)
        self._memory = np.frombuffer(memory, np.uint8).reshape(slot_count, stride)
        self._checksums = self._memory[:, -RESULT_BYTES:].view(np.uint64)
        self.host_address = self._memory.ctypes.data
        self._pinned = ExitStack()
        base = pin(rank.copier, self.host_address, size, self._pinned)
        self._slot_addresses = range(base, base + size, stride)
        # Making a ring takes longer than a short load does, and most peers read the same heads.
        self.ring = functools.lru_cache(MAX_RINGS)(self._make_ring)

    def bytes_of(self, slot: int, size: int) -> memoryview:
        return self._memory[slot, :size].data

    def checksum_of(self, chunk: Chunk, xxh3: bool) -> int:
        """Return the checksum of a chunk whose copy has ended."""
        if xxh3:
            return xxhash.xxh3_64_intdigest(self.bytes_of(chunk.slot, chunk.size))
        return int(self._checksums[chunk.slot].sum())

    def close(self) -> None:
        self._pinned.close()
        # The rings refer back to this object, so all would otherwise wait for the cycle collector.
        del self.ring
        del self._memory
        del self._checksums

    def _make_ring(self, slices: tuple[HeadSlice, ...], slot_bytes: int, xxh3: bool) -> Ring:
        begin_checksum = (lambda chunk: None) if xxh3 else self._begin_checksum
        (ring,) = packed_rings(
            self._rank, (slices,), "cpu", self._slot_addresses, slot_bytes, begin_checksum
        )
        return ring

    def _begin_checksum(self, chunk: Chunk) -> Checksum:
        self._checksums[chunk.slot] = 0
        address = self._slot_addresses[chunk.slot]
        return Checksum(address, chunk.size, result=address + self.stride - RESULT_BYTES)


class BufferPool:
    """The buffers of one rank, for all of its peers in both directions. Any thread may use it."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._spares = Spares[Buffer](limit=max_threads(rank.options) + LOAD_THREADS)

    @contextmanager
    def borrow(
        self, chunk_bytes: int, before_allocating: Callable[[], None] | None = None
    ) -> Iterator[Buffer]:
        """Lend a buffer whose slots hold `chunk_bytes`. No copy may be in flight at the end."""
        stride = ceil_div(chunk_bytes + RESULT_BYTES, mmap.PAGESIZE) * mmap.PAGESIZE
        buffer = self._spares.take(lambda spare: spare.stride == stride)
        if buffer is None:
            if before_allocating:
                before_allocating()
            buffer = Buffer(self._rank, stride)
        try:
            yield buffer
        finally:
            self._spares.put(buffer)

    def close(self) -> None:
        self._spares.close()
