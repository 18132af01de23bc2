"""The bounce buffers on the cache's device, which all of a rank's sockets share.

On a GPU every chunk passes through one. A kernel of a few microseconds copies between the cache and
the bounce buffer, and DMA crosses PCIe, so a transfer takes almost no time from the model. On a CPU
only compressed chunks need one.
"""

import functools
import logging
import queue
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from kvconn.cache.plan import Blocks, Checksum
from kvconn.cache.sharding import HeadSlice
from kvconn.copy.codec import make_codec
from kvconn.copy.free_memory import OutOfGpuMemory, require_free_memory
from kvconn.handoff.transports.ring import Chunk, Ring, packed_rings
from kvconn.rank import Rank

log = logging.getLogger(__name__)

# On a GPU a chunk costs the same at any size. On a CPU this size keeps it to milliseconds.
CHUNK_BYTES = {"cuda": 8 << 20, "cpu": 1 << 20}

# While the model fills a GPU, a kernel of kvconn's starts only when one of the model's ends. Each
# bounce buffer has its own stream, so this many chunks get through at each such moment.
BOUNCE_BUFFERS = {"cuda": 4, "cpu": 1}

GPU_BYTES = 20 << 20  # One bounce buffer takes at most this much, with its codec.
MAX_RINGS = 256  # One is kept for each group pair of each kind of peer.

Slices = tuple[HeadSlice, ...]


class Bounce:
    """A bounce buffer of one slot, and its codec unless compression is off.

    Its borrower's thread uses it. Each copy takes a chunk and the address of that chunk in host
    memory, and returns once it has finished.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        row_bytes = sum(layer.heads * layer.head_bytes for layer in rank.cache.layers)
        self._size = max(CHUNK_BYTES[rank.cache.device], row_bytes)  # A chunk has at least one row.
        with ExitStack() as stack:
            self._buffer = stack.enter_context(closing(rank.copier.bounce_buffer(self._size, 1)))
            if rank.options.compress is not False:
                self._codec = stack.enter_context(closing(make_codec(self._buffer)))
            self._stack = stack.pop_all()
        self._ring = functools.lru_cache(MAX_RINGS)(self._make_ring)

    def gather(
        self, slices: Slices, blocks: Blocks, chunk: Chunk, address: int, checksum_address: int
    ) -> None:
        """Copy a chunk out of the cache, and add up its checksum."""
        plan = self._ring(slices).gather(blocks, chunk)
        checksum = Checksum(self._buffer.slots[0], chunk.size, checksum_address)
        self._buffer.copy_out(plan._replace(checksum=checksum), (address, chunk.size))

    def scatter(
        self, slices: Slices, blocks: Blocks, chunk: Chunk, address: int, checksum_address: int
    ) -> None:
        """Copy a chunk into the cache, and add up its checksum."""
        plan = self._ring(slices).scatter(blocks, chunk)
        checksum = Checksum(self._buffer.slots[0], chunk.size, checksum_address)
        self._buffer.copy_in(plan._replace(checksum=checksum), (address, chunk.size))

    def compress(
        self, slices: Slices, blocks: Blocks, chunk: Chunk, address: int
    ) -> tuple[int, int]:
        """Compress a chunk out of the cache. Return the KV's checksum, and the bytes stored."""
        plan = self._ring(slices).gather(blocks, chunk)
        (checksum,), (stored,) = self._codec.gather(plan, [(address, chunk.size)])
        return checksum, stored

    def expand(
        self, slices: Slices, blocks: Blocks | None, chunk: Chunk, address: int, stored: int
    ) -> int:
        """Expand `stored` bytes into the cache, and return the KV's checksum."""
        plan = self._ring(slices).scatter(blocks, chunk)
        wait_for_checksums = self._codec.scatter(plan, [(address, chunk.size)], [stored])
        (checksum,) = wait_for_checksums()
        return checksum

    def drain(self) -> None:
        self._buffer.drain()

    def close(self) -> None:
        self._stack.close()

    def _make_ring(self, slices: Slices) -> Ring:
        buffer = self._buffer
        (ring,) = packed_rings(self._rank, (slices,), buffer.device, buffer.slots, self._size)
        return ring


class BouncePool:
    """A rank's bounce buffers, each of which is lent for one chunk. Any thread may use it.

    They are made at start-up, so GPU memory does not grow with the peers. A full GPU gets fewer.
    With none, nothing is compressed, and the copy kernel crosses PCIe itself.
    """

    def __init__(self, rank: Rank) -> None:
        bounces = []
        with ExitStack() as stack:
            for index in range(_count_wanted(rank)):
                if not _has_room(rank, is_first=index == 0):
                    break
                bounces.append(stack.enter_context(closing(Bounce(rank))))
            self._stack = stack.pop_all()
        self._free: queue.SimpleQueue[Bounce] = queue.SimpleQueue()
        for bounce in bounces:
            self._free.put(bounce)
        self._copier = rank.copier
        device = rank.cache.device
        self.takes_every_chunk = bool(bounces) and device != "cpu"
        self.chunk_bytes = CHUNK_BYTES[device]
        compresses = bool(bounces) and rank.options.compress is not False
        self.codec_bytes = self.chunk_bytes if compresses else 0

    @contextmanager
    def borrow(self) -> Iterator[Bounce]:
        """Wait for a free bounce buffer, and lend it. Its borrower must not wait for a peer."""
        bounce = self._free.get()
        try:
            with self._copier.device_context():
                try:
                    yield bounce
                except BaseException:
                    bounce.drain()  # The caller will reuse the memory of a copy that has begun.
                    raise
        finally:
            self._free.put(bounce)

    def close(self) -> None:
        self._stack.close()


def _count_wanted(rank: Rank) -> int:
    if rank.cache.device == "cpu" and rank.options.compress is False:
        return 0
    return BOUNCE_BUFFERS[rank.cache.device]


def _has_room(rank: Rank, is_first: bool) -> bool:
    """Return whether to make another bounce buffer. Forced compression cannot do without one."""
    if rank.cache.device == "cpu" or (is_first and rank.options.compress):
        return True
    try:
        with rank.copier.device_context():
            require_free_memory(GPU_BYTES, "a bounce buffer of tcp")
    except OutOfGpuMemory as error:
        if is_first:
            log.warning("kvconn: tcp will slow the model, and will not compress, because %s", error)
        return False
    return True
