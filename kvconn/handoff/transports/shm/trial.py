"""The reads by which a mapping of a prefiller's GPU memory proves itself.

Between two GPUs every CUDA call can succeed while the bytes are wrong, or while they move more
slowly than through host memory. So a decoder tries a mapping before any load uses it. A trial runs
the kernel that loads run, but writes to scratch memory and never to the cache.
"""

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kvconn.cache.groups import uniform_group_of
from kvconn.cache.plan import Route, plan
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.slots import slot_layer
from kvconn.cache.spec import MAX_TOKEN_BYTES, MLA, CacheSpec, Field, LayerSpec, ceil_div
from kvconn.copy.base import Copier
from kvconn.copy.kernel import PCIE_BLOCKS
from kvconn.handoff.transports.base import RowRange
from kvconn.handoff.transports.ring import MAX_TRIAL_ROWS

# The random bytes are described as a cache of this shape. Peers must agree on it.
RANDOM_BLOCKS = 16
RANDOM_BLOCK_ROWS = 16
RANDOM_ROW_BYTES = 4096
RANDOM_BYTES = RANDOM_BLOCKS * RANDOM_BLOCK_ROWS * RANDOM_ROW_BYTES

SCRATCH_BYTES = MAX_TOKEN_BYTES  # One row of any one layer fits.
POISON = 0xA5  # A link that is broken tends to give all zeros or all ones, so this is neither.

SAMPLE_BLOCKS = 8  # A comparison reads this many of the first blocks, and as many of the rest.
MIN_BYTE_VALUES = 16  # A block with fewer different bytes was never written, and proves little.

# A timed read grows through these sizes until it lasts long enough to hide Python's own time.
TIMED_BYTES = (16 << 20, 128 << 20, 1 << 30)
TIMED_SECONDS = 0.002
TIMED_RUNS = 3  # The fastest run counts, since the engine's own work delays some.

# The numbers of thread blocks that are tried. The next is taken only if it is this much faster.
BLOCK_LIMITS = (PCIE_BLOCKS, 32, 64, 128)
MIN_GAIN = 1.1
NO_LIMIT = 0

PEER_ACCESS_OFF = "peer access turned off by NCCL_P2P_DISABLE or NCCL_P2P_LEVEL"
WRONG_BYTES = (
    "a trial read of the prefiller's GPU returned wrong bytes. The likely cause is an IOMMU, or "
    "ACS on a PCIe switch, that diverts traffic between the GPUs. Turn those off, or run "
    "`kvconn doctor` to find a pair of GPUs that works"
)


class Unmappable(Exception):
    """Loads from a prefiller must go through the ring. The message says why."""


class TrialFailed(Unmappable):
    """A mapping works as far as CUDA can tell, but its bytes are wrong or come too slowly."""


def peer_access_is_off() -> bool:
    """Return whether NCCL is told not to let GPUs read each other, as on hosts where that fails."""
    disabled = os.environ.get("NCCL_P2P_DISABLE", "").strip() not in ("", "0")
    return disabled or os.environ.get("NCCL_P2P_LEVEL", "").strip().upper() in ("LOC", "0")


# The trial with random bytes.


def random_cache(device: str, address: int) -> CacheSpec:
    """Describe RANDOM_BYTES at `address` as a cache, so that it can be exported and copied."""
    field = Field(
        address=address,
        width=RANDOM_ROW_BYTES,
        page_stride=RANDOM_BLOCK_ROWS * RANDOM_ROW_BYTES,
        head_stride=0,
        token_stride=RANDOM_ROW_BYTES,
    )
    layer = LayerSpec(
        name="random",
        kind=MLA,
        dtype="uint8",
        scales=(),
        first_head=0,
        heads=1,
        total_heads=1,
        page_tokens=RANDOM_BLOCK_ROWS,
        fields=(field,),
    )
    return CacheSpec(device, RANDOM_BLOCKS, RANDOM_BLOCK_ROWS, (layer,))


def write_random_bytes(copier: Copier, address: int) -> bytes:
    """Fill the memory of a `random_cache` anew, and return its digest."""
    data = np.random.default_rng().bytes(RANDOM_BYTES)
    copier.write(address, np.frombuffer(data, np.uint8))
    return hashlib.sha256(data).digest()


def check_random_bytes(copier: Copier, mapped: CacheSpec, digest: bytes, scratch: int) -> None:
    """Read a prefiller's `random_cache`, and raise TrialFailed unless it has this digest."""
    route = Route(mapped, random_cache(mapped.device, scratch), [HeadSlice("random", 0, 1)])
    blocks = range(RANDOM_BLOCKS)
    copier.write(scratch, np.full(RANDOM_BYTES, POISON, np.uint8))
    copier.run([plan(route, blocks, blocks, RANDOM_BLOCKS * RANDOM_BLOCK_ROWS)])
    arrived = copier.read(scratch, RANDOM_BYTES)
    if hashlib.sha256(arrived.data).digest() != digest:
        raise TrialFailed(WRONG_BYTES)


# The trials against the ring.


class Timing(NamedTuple):
    """How fast a trial read one prefiller, in GB/s."""

    max_blocks: int  # The fewest thread blocks that fill the link.
    mapped: float
    ring: float


class RingTrial:
    """Reads a prefiller's real cache into scratch memory, through the mapping and through a ring.

    It holds a route from the mapping to `dest`, which describes the scratch memory as a cache whose
    blocks all lie in one place. A read of any length therefore fits. One thread uses it.

    Each method takes the `read` of a ring that was opened for `dest` and `slices`.
    """

    def __init__(
        self, copier: Copier, mapped: CacheSpec, slices: Sequence[HeadSlice], scratch: int
    ) -> None:
        self._copier = copier
        self._scratch = scratch
        self._source = uniform_group_of(mapped, slices).cache
        self.slices, self.dest = _describe_scratch(self._source, slices, scratch)
        self._route = Route(self._source, self.dest, self.slices)
        self._block_bytes = self.dest.block_size * self._route.token_bytes

    def compare(self, read_ring: Callable[[RowRange], None]) -> int:
        """Raise TrialFailed if the two ways differ. Return how many blocks could be compared."""
        compared = 0
        for block in _sample_blocks(self._source.num_blocks):
            rows = RowRange(pair=0, source=[block], dest=[0], start=0, stop=self.dest.block_size)
            expected = self._bytes_after(partial(read_ring, rows))
            if np.count_nonzero(np.bincount(expected[:RANDOM_BYTES])) < MIN_BYTE_VALUES:
                continue
            arrived = self._bytes_after(self._mapped_read(rows, PCIE_BLOCKS))
            if np.array_equal(arrived, expected):
                compared += 1
                continue
            # No lease holds the block, so the prefiller may just have written to it.
            if np.array_equal(self._bytes_after(partial(read_ring, rows)), expected):
                raise TrialFailed(WRONG_BYTES)
        return compared

    def time(self, read_ring: Callable[[RowRange], None], limits: Sequence[int]) -> Timing:
        """Time both ways. The mapping gets each of `limits` in turn, for as long as that pays."""
        max_blocks = limits[0]
        best = 0.0
        for limit in limits:
            speed = self._speed(partial(self._mapped_read, max_blocks=limit))
            if speed < best * MIN_GAIN:
                break
            max_blocks = limit
            best = speed
        ring_speed = self._speed(lambda rows: partial(read_ring, rows))
        return Timing(max_blocks, mapped=best, ring=ring_speed)

    def _mapped_read(self, rows: RowRange, max_blocks: int) -> Callable[[], None]:
        """Plan a read through the mapping, and return the function that runs it."""
        copy = plan(self._route, rows.source, range(self.dest.num_blocks), rows.stop)
        return partial(self._copier.run, [copy], max_blocks=max_blocks)

    def _bytes_after(self, read: Callable[[], None]) -> np.ndarray:
        self._copier.write(self._scratch, np.full(self._block_bytes, POISON, np.uint8))
        read()
        return self._copier.read(self._scratch, self._block_bytes)

    def _speed(self, prepare: Callable[[RowRange], Callable[[], None]]) -> float:
        """Return the GB/s of the reads that `prepare` makes."""
        row_bytes = self._route.token_bytes
        for size in TIMED_BYTES:
            count = min(ceil_div(size, row_bytes), MAX_TRIAL_ROWS)
            source = np.arange(ceil_div(count, self._source.block_size)) % self._source.num_blocks
            dest = range(self.dest.num_blocks)
            read = prepare(RowRange(pair=0, source=source, dest=dest, start=0, stop=count))
            seconds = min(_seconds(read) for _ in range(TIMED_RUNS))
            if seconds >= TIMED_SECONDS or count == MAX_TRIAL_ROWS:
                break
        return count * row_bytes / seconds / 1e9


def _describe_scratch(
    source: CacheSpec, slices: Sequence[HeadSlice], address: int
) -> tuple[tuple[HeadSlice, ...], CacheSpec]:
    """Return as many of `slices` as fit the scratch memory, and that memory as a cache of them."""
    layers_by_name = {layer.name: layer for layer in source.layers}
    row_strides = {}
    row_bytes = 0
    for head_slice in slices:
        row_stride = head_slice.heads * layers_by_name[head_slice.layer].head_bytes
        if row_bytes + row_stride <= SCRATCH_BYTES:
            row_strides[head_slice] = row_stride
            row_bytes += row_stride
    rows = min(source.block_size, SCRATCH_BYTES // row_bytes)
    layers = []
    for head_slice, row_stride in row_strides.items():
        layer = layers_by_name[head_slice.layer]
        layers.append(slot_layer(layer, head_slice, address, 0, row_stride, rows))
        address += rows * row_stride
    blocks = ceil_div(MAX_TRIAL_ROWS, rows)
    return tuple(row_strides), CacheSpec(source.device, blocks, rows, tuple(layers))


def _sample_blocks(count: int) -> list[int]:
    """Choose blocks from all over a cache, and most from its start, which engines fill first."""
    first = range(min(SAMPLE_BLOCKS, count))
    spread = np.linspace(0, count - 1, SAMPLE_BLOCKS + 1, dtype=int).tolist()
    return sorted({*first, *spread})


def _seconds(action: Callable[[], None]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began
