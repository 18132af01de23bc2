"""The codec for a cache on a GPU, which launches the kernels of kernels/codec.cu.

The kernels work between a bounce buffer's slots and a second set of slots for streams. As in the
bounce buffer itself, they never cross PCIe. DMA does, and it moves only the bytes that are stored.
"""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from kvconn.cache.plan import Plan
from kvconn.copy import driver, kernel
from kvconn.copy.base import Span, Sums
from kvconn.copy.codec.format import TILE_BYTES, most_bytes
from kvconn.copy.cuda import CudaBounceBuffer, allocate_on_device, allocate_pinned

THREADS = 256  # In each thread block.
SLOTS = 32  # The most slots in one launch.
MAX_BLOCKS = THREADS  # The most for one slot, since each block's counts are read by one thread.
GRID_BLOCKS = 1024  # This many fill a GPU.
SCRATCH_BYTES = 256 + 2 * 4 * MAX_BLOCKS  # The size of the struct Scratch of codec.cu.
OPTIONS = ("-std=c++17", f"-DTHREADS={THREADS}", f"-DSLOTS={SLOTS}")
SOURCE = kernel.source_path("codec.cu")


class _CodecKernels(NamedTuple):
    """The kernels of codec.cu on one GPU, by their names in that file."""

    rank_exponents: kernel.Kernel
    count_escapes: kernel.Kernel
    write_streams: kernel.Kernel
    read_streams: kernel.Kernel


class CudaCodec:
    """A Codec that holds the GPU slots for streams. Its bounce buffer's thread uses it.

    It takes all the GPU memory that it needs when it is made.
    """

    def __init__(self, bounce_buffer: CudaBounceBuffer) -> None:
        self._bounce_buffer = bounce_buffer
        self._cuda_stream = bounce_buffer.copy_stream.stream
        count = len(bounce_buffer.slots)
        stride = bounce_buffer.slots.step
        with bounce_buffer.copier.device_context(), ExitStack() as stack:
            index = driver.get("cuCtxGetDevice")
            compiled = kernel.compile_kernels(index, SOURCE, _CodecKernels._fields, OPTIONS)
            first_slot = allocate_on_device(count * (stride + SCRATCH_BYTES), stack)
            lengths_address = allocate_pinned(4 * SLOTS, stack)
            self._resources = stack.pop_all()
        self._kernels = _CodecKernels(*compiled)
        self._stream_slots = range(first_slot, first_slot + count * stride, stride)
        self._scratch = self._stream_slots.stop
        # Encoding writes here how many bytes are to be stored of each slot.
        self._lengths = (ctypes.c_uint32 * SLOTS).from_address(lengths_address)

    def gather(self, plan: Plan, spans: Sequence[Span]) -> tuple[list[int], list[int]]:
        # The size of each DMA depends on how well the KV shrank, so this has to wait twice.
        wait_for_encoding = self.encode(plan, [size for _, size in spans])
        sums, stored = wait_for_encoding()
        copies = []
        for index, ((address, size), stored_bytes) in enumerate(zip(spans, stored, strict=True)):
            slot = self._slot(index, size, stored_bytes)
            copies.append((slot, (address, stored_bytes)))
        self._bounce_buffer.copier.copy_to_host(copies)
        return sums, stored

    def scatter(self, plan: Plan | None, spans: Sequence[Span], stored: Sequence[int]) -> Sums:
        for index, ((address, size), stored_bytes) in enumerate(zip(spans, stored, strict=True)):
            slot = self._slot(index, size, stored_bytes)
            driver.call("cuMemcpyHtoDAsync_v2", slot, address, stored_bytes, self._cuda_stream)
        return self.decode(plan, [size for _, size in spans], stored)

    def encode(self, plan: Plan, sizes: Sequence[int]) -> Callable[[], tuple[list[int], list[int]]]:
        """Queue the part of `gather` that stays on the GPU: from the cache to the streams' slots.

        Call the result before the codec is used again. It waits, and returns what `gather` does.
        """
        self._bounce_buffer.copy_stream.queue(plan)
        parameter = self._parameter(sizes, [most_bytes(size) for size in sizes])
        grid = _grid(sizes)
        self._launch(self._kernels.rank_exponents, (1, len(sizes)), parameter)
        self._launch(self._kernels.count_escapes, grid, parameter)
        self._launch(self._kernels.write_streams, grid, parameter)
        wait_for_sums = self._bounce_buffer.checksum_and_run(None, sizes)

        def wait() -> tuple[list[int], list[int]]:
            sums = wait_for_sums()
            return sums, self._lengths[: len(sizes)]

        return wait

    def decode(self, plan: Plan | None, sizes: Sequence[int], stored: Sequence[int]) -> Sums:
        """Queue the part of `scatter` that stays on the GPU: from the slots to the cache."""
        if any(stored_bytes < size for stored_bytes, size in zip(stored, sizes, strict=True)):
            self._launch(self._kernels.read_streams, _grid(sizes), self._parameter(sizes, stored))
        return self._bounce_buffer.checksum_and_run(plan, sizes)

    def close(self) -> None:
        with self._bounce_buffer.copier.device_context():
            self._resources.close()

    def _slot(self, index: int, size: int, stored_bytes: int) -> int:
        """Return the GPU address of a span's stored bytes. Raw KV needs no slot for a stream."""
        slots = self._bounce_buffer.slots if stored_bytes == size else self._stream_slots
        return slots[index]

    def _parameter(self, sizes: Sequence[int], stored: Sequence[int]) -> ctypes.Array:
        """Fill in the struct Slots of codec.cu."""
        unused_sizes = [0] * (SLOTS - len(sizes))
        return (ctypes.c_uint64 * (5 + 2 * SLOTS))(
            self._bounce_buffer.slots.start,
            self._stream_slots.start,
            self._stream_slots.step,
            self._scratch,
            ctypes.addressof(self._lengths),
            *sizes,
            *unused_sizes,
            *stored,
        )

    def _launch(self, step: kernel.Kernel, grid: tuple[int, int], parameter: ctypes.Array) -> None:
        kernel.launch(step.ptr, grid, THREADS, parameter, self._cuda_stream)


def _grid(sizes: Sequence[int]) -> tuple[int, int]:
    """Return the thread blocks for each slot, and the number of slots."""
    most_tiles = max(sizes) // TILE_BYTES
    blocks = min(most_tiles, GRID_BLOCKS // len(sizes), MAX_BLOCKS)
    return max(1, blocks), len(sizes)
