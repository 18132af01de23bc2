"""A shuttle through a buffer on the GPU.

A kernel that crosses PCIe itself holds its multiprocessors for milliseconds, and the model's
kernels wait for them. DMA holds none, and leaves the kernels some microseconds of work.
"""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from kvconn.cache.plan import Plan
from kvconn.copy import driver, kernel
from kvconn.copy.base import Copier, Sums
from kvconn.copy.lane import Lane

BOUNCE_BYTES = 16 << 20
RESULT_BYTES = 8 * kernel.SUM_BLOCKS


class BounceShuttle:
    device = "cuda"

    def __init__(self, copier: Copier, functions: Any, slots: range, size: int) -> None:
        self._copier, self._functions, self._slots = copier, functions, slots
        step = -(-size // 256) * 256
        self.batch = max(1, min(BOUNCE_BYTES // step, len(slots) // 2, kernel.SUM_SLOTS))
        with copier.active(), ExitStack() as stack:
            stack.enter_context(copier.reach(slots.start, (len(slots) - 1) * slots.step + size))
            self._lane = stack.enter_context(closing(Lane(functions)))
            bounce = driver.get("cuMemAlloc_v2", self.batch * step)
            stack.callback(driver.call, "cuMemFree_v2", bounce)
            results = driver.get("cuMemAllocHost_v2", len(slots) * RESULT_BYTES)
            stack.callback(driver.call, "cuMemFreeHost", results)
            self._stack = stack.pop_all()
        self.addresses = range(bounce, bounce + self.batch * step, step)
        memory = (ctypes.c_char * (len(slots) * RESULT_BYTES)).from_address(results)
        self._results = np.frombuffer(memoryview(memory), np.uint64).reshape(len(slots), -1)
        self._results_address = results

    def places(self, slots: Sequence[int]) -> Sequence[int]:
        return range(len(slots))

    def gather(self, plan: Plan, slots: Sequence[int], sizes: Sequence[int]) -> list[int]:
        stream = self._lane.stream
        self._lane.queue(plan)
        self._sum(slots, sizes)
        for bounce, slot, size in zip(self.addresses, slots, sizes, strict=False):
            driver.call("cuMemcpyDtoHAsync_v2", self._slots[slot], bounce, size, stream)
        return self._sums(slots)()

    def scatter(self, plan: Plan | None, slots: Sequence[int], sizes: Sequence[int]) -> Sums:
        stream = self._lane.stream
        for bounce, slot, size in zip(self.addresses, slots, sizes, strict=False):
            driver.call("cuMemcpyHtoDAsync_v2", bounce, self._slots[slot], size, stream)
        self._sum(slots, sizes)
        if plan:
            self._lane.queue(plan)
        return self._sums(slots)

    def drain(self) -> None:
        self._lane.drain()

    def close(self) -> None:
        with self._copier.active():
            self._stack.close()

    def _sum(self, slots: Sequence[int], sizes: Sequence[int]) -> None:
        results = [self._results_address + slot * RESULT_BYTES for slot in slots]
        kernel.launch_sum(self._functions, self.addresses, sizes, results, self._lane.stream)

    def _sums(self, slots: Sequence[int]) -> Sums:
        event = driver.record_event(self._lane.stream, blocking=True)

        def wait() -> list[int]:
            try:
                driver.call("cuEventSynchronize", event)
            finally:
                driver.call("cuEventDestroy_v2", event)
            sums: list[int] = self._results[list(slots)].sum(1).tolist()
            return sums

        return wait
