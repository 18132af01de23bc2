"""The codec beside a shuttle on a GPU: kernels/codec.cu, and a second set of slots for streams.

As with the shuttle's own work, the kernels never cross PCIe. DMA moves only what is stored.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from kvconn.cache.plan import Plan
from kvconn.copy import driver, kernel
from kvconn.copy.base import Span, Sums
from kvconn.copy.bounce import CudaBounceBuffer
from kvconn.copy.codec import format as stream

THREADS, SLOTS = 256, 32
MAX_BLOCKS = THREADS  # for one slot: a thread reads each block's notes
GRID_BLOCKS = 1024  # enough to fill a GPU
NOTES_BYTES = 256 + 2 * 4 * MAX_BLOCKS
OPTIONS = "-std=c++17", f"-DTHREADS={THREADS}", f"-DSLOTS={SLOTS}"
SOURCE = kernel.source_path().with_name("codec.cu")


@functools.cache
def load(index: int) -> Any:
    cupy = kernel.import_cupy()
    names = "rank_exponents", "count_escapes", "write_streams", "read_streams"
    with cupy.cuda.Device(index):
        source = SOURCE.read_text()
        return [cupy.RawKernel(source, name, OPTIONS).kernel for name in names]


class CudaCodec:
    """Takes all the GPU memory it will ever need when it is made."""

    def __init__(self, shuttle: CudaBounceBuffer) -> None:
        self._shuttle, self._stream = shuttle, shuttle.copy_stream.stream
        count, step = len(shuttle.slots), shuttle.slots.step
        with shuttle.copier.device_context(), ExitStack() as stack:
            functions = load(driver.get("cuCtxGetDevice"))
            self._rank, self._count, self._write, self._read = functions
            first = driver.get("cuMemAlloc_v2", count * (step + NOTES_BYTES))
            stack.callback(driver.call, "cuMemFree_v2", first)
            results = driver.get("cuMemAllocHost_v2", 4 * SLOTS)
            stack.callback(driver.call, "cuMemFreeHost", results)
            self._stack = stack.pop_all()
        self.streams = range(first, first + count * step, step)
        self._results = (ctypes.c_uint32 * SLOTS).from_address(results)

    def gather(self, plan: Plan, spans: Sequence[Span]) -> tuple[list[int], list[int]]:
        sums, stored = self.encode(plan, [size for _, size in spans])()
        for (address, _), place, count in zip(
            spans, self._places(spans, stored), stored, strict=True
        ):
            driver.call("cuMemcpyDtoHAsync_v2", address, place, count, self._stream)
        self._shuttle.mark()()
        return sums, stored

    def scatter(self, plan: Plan | None, spans: Sequence[Span], stored: Sequence[int]) -> Sums:
        for (address, _), place, count in zip(
            spans, self._places(spans, stored), stored, strict=True
        ):
            driver.call("cuMemcpyHtoDAsync_v2", place, address, count, self._stream)
        return self.decode(plan, [size for _, size in spans], stored)

    def encode(self, plan: Plan, sizes: Sequence[int]) -> Callable[[], tuple[list[int], list[int]]]:
        """From the cache to `streams`. Call the result, which waits, before the next use."""
        self._shuttle.copy_stream.queue(plan)
        limits, blocks = [stream.most_bytes(size) for size in sizes], _blocks(sizes)
        self._launch(sizes, limits, (self._rank, 1), (self._count, blocks), (self._write, blocks))
        sums = self._shuttle.finish(None, sizes)
        return lambda: (sums(), self._results[: len(sizes)])

    def decode(self, plan: Plan | None, sizes: Sequence[int], stored: Sequence[int]) -> Sums:
        """From `streams` to the cache."""
        if any(count < size for count, size in zip(stored, sizes, strict=True)):
            self._launch(sizes, stored, (self._read, _blocks(sizes)))
        return self._shuttle.finish(plan, sizes)

    def close(self) -> None:
        with self._shuttle.copier.device_context():
            self._stack.close()

    def _places(self, spans: Sequence[Span], stored: Sequence[int]) -> list[int]:
        """Where on the GPU the bytes that are stored lie."""
        raw = [count == size for count, (_, size) in zip(stored, spans, strict=True)]
        return [(self._shuttle.slots if r else self.streams)[i] for i, r in enumerate(raw)]

    def _launch(self, sizes: Sequence[int], stored: Sequence[int], *steps: tuple[Any, int]) -> None:
        memory = self._shuttle.slots.start, self.streams.start, self.streams.step, self.streams.stop
        values = (ctypes.c_uint64 * (5 + 2 * SLOTS))(
            *memory, ctypes.addressof(self._results), *sizes, *[0] * (SLOTS - len(sizes)), *stored
        )
        params = (ctypes.c_uint64 * 1)(ctypes.addressof(values))
        for function, blocks in steps:
            shape = blocks, len(sizes), 1, THREADS, 1, 1
            driver.call("cuLaunchKernel", function.ptr, *shape, 0, self._stream, params, 0)


def _blocks(sizes: Sequence[int]) -> int:
    return max(1, min(max(sizes) // stream.TILE_BYTES, GRID_BLOCKS // len(sizes), MAX_BLOCKS))
