"""A shuttle whose bounce buffer is on the GPU.

A kernel that crosses PCIe itself holds its multiprocessors for milliseconds, and the model's
kernels wait for them. DMA holds none, and leaves the kernels some microseconds of work.
"""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from kvconn.cache.plan import Plan
from kvconn.copy import driver, kernel
from kvconn.copy.base import MAX_IN_FLIGHT, Copier, Span, Sums
from kvconn.copy.stream import CopyStream

RESULTS = MAX_IN_FLIGHT, kernel.SUM_SLOTS, kernel.SUM_BLOCKS


class CudaBounceBuffer:
    device = "cuda"

    def __init__(self, copier: Copier, functions: Any, size: int, batch: int) -> None:
        self.copier, self._functions = copier, functions
        step, batch = -(-size // 256) * 256, min(batch, kernel.SUM_SLOTS)
        result_bytes = 8 * int(np.prod(RESULTS))
        with copier.device_context(), ExitStack() as stack:
            self.copy_stream = stack.enter_context(closing(CopyStream(functions)))
            bounce = driver.get("cuMemAlloc_v2", batch * step)
            stack.callback(driver.call, "cuMemFree_v2", bounce)
            results = driver.get("cuMemAllocHost_v2", result_bytes)
            stack.callback(driver.call, "cuMemFreeHost", results)
            self._stack = stack.pop_all()
        self.slots = range(bounce, bounce + batch * step, step)
        memory = memoryview((ctypes.c_char * result_bytes).from_address(results))
        self._results = itertools.cycle(np.frombuffer(memory, np.uint64).reshape(RESULTS))

    def gather(self, plan: Plan, spans: Sequence[Span]) -> list[int]:
        self.copy_stream.queue(plan)
        results = self._sum([size for _, size in spans])
        for slot, (address, size) in zip(self.slots, spans, strict=False):
            driver.call("cuMemcpyDtoHAsync_v2", address, slot, size, self.copy_stream.stream)
        return self._sums(results)()

    def scatter(self, plan: Plan | None, spans: Sequence[Span]) -> Sums:
        for slot, (address, size) in zip(self.slots, spans, strict=False):
            driver.call("cuMemcpyHtoDAsync_v2", slot, address, size, self.copy_stream.stream)
        return self.finish(plan, [size for _, size in spans])

    def finish(self, plan: Plan | None, sizes: Sequence[int]) -> Sums:
        """Sum what the first slots will hold once the lane's work is done, then run `plan`."""
        results = self._sum(sizes)
        if plan:
            self.copy_stream.queue(plan)
        return self._sums(results)

    def mark(self) -> Callable[[], None]:
        """Call the result once, to sleep until the lane has come this far."""
        event = driver.record_event(self.copy_stream.stream, blocking=True)

        def wait() -> None:
            try:
                driver.call("cuEventSynchronize", event)
            finally:
                driver.call("cuEventDestroy_v2", event)

        return wait

    def drain(self) -> None:
        self.copy_stream.drain()

    def close(self) -> None:
        with self.copier.device_context():
            self._stack.close()

    def _sum(self, sizes: Sequence[int]) -> np.ndarray:
        results = next(self._results)[: len(sizes)]
        kernel.launch_sum(
            self._functions, self.slots, sizes, results.ctypes.data, self.copy_stream.stream
        )
        return results

    def _sums(self, results: np.ndarray) -> Sums:
        reached = self.mark()

        def wait() -> list[int]:
            reached()
            sums: list[int] = results.sum(1).tolist()
            return sums

        return wait
