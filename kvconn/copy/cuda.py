"""Running plans on a GPU.

Transfers run in the background, on CUDA streams that kvconn owns, so they never hold up the
model's stream. Only `put_kv` and `get_kv` run in line, on torch's current stream.
"""

import ctypes
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager

import numpy as np
import torch

from kvconn.cache.plan import Plan
from kvconn.cache.spec import ceil_div
from kvconn.copy import driver, kernel
from kvconn.copy.base import MAX_IN_FLIGHT, Span, Sums
from kvconn.copy.free_memory import require_free_memory
from kvconn.copy.vmm import allocate_vmm

SLOT_ALIGNMENT = 256

_HOST_REGISTER_PORTABLE_AND_MAPPED = 3

# A bounce buffer's partial checksums are indexed [call in flight, slot, thread block].
_PARTIAL_SUMS_SHAPE = (MAX_IN_FLIGHT, kernel.SUM_SLOTS, kernel.SUM_BLOCKS)


def refuse_capture() -> None:
    """Raise during a graph capture, whose replays would repeat one request's copy for ever."""
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("kvconn's copies cannot be captured; make this call outside the graph")


def run_in_line(plan: Plan, device: torch.device) -> None:
    """Queue `plan` on the current stream, as a torch operation would."""
    kernels = kernel.load(device.index)
    # torch reuses this memory only for later work on the same stream, so it may be dropped early.
    table = torch.empty(kernel.TABLE_BYTES, dtype=torch.uint8, device=device)
    with driver.on_device(device.index):
        stream = torch.cuda.current_stream(device).cuda_stream
        kernel.Launcher(kernels, stream, table.data_ptr()).queue(plan)


class CopyStream:
    """A CUDA stream, and the GPU memory from which its launches read their plans.

    Any thread may use it, within the device's context.
    """

    def __init__(self, kernels: kernel.CopyKernels) -> None:
        self._lock = threading.Lock()
        require_free_memory(kernel.TABLE_BYTES, "the copy kernel", spare=0)
        self._table = driver.get("cuMemAlloc_v2", kernel.TABLE_BYTES)
        self.stream = driver.create_stream()
        self._launcher = kernel.Launcher(kernels, self.stream, self._table)

    def launch(self, plans: Iterable[Plan], max_blocks: int) -> int:
        """Queue the plans, and return a new event that follows them."""
        with self._lock:
            for plan in plans:
                self._launcher.queue(plan, max_blocks)
            return driver.record_event(self.stream)

    def queue(self, plan: Plan) -> None:
        """Queue one plan. This takes no lock, so it is only for a stream that is not shared."""
        self._launcher.queue(plan)

    def drain(self) -> None:
        driver.call("cuStreamSynchronize", self.stream)

    def close(self) -> None:
        driver.call("cuStreamDestroy_v2", self.stream)
        driver.call("cuMemFree_v2", self._table)


class CudaFence:
    """An event on torch's current stream. Any thread may wait for it.

    Creating an event costs as much as a launch, so a fence takes one from `spare_events` and puts
    it back when the fence is dropped.
    """

    def __init__(self, index: int, spare_events: list[int]) -> None:
        self._spare_events = spare_events
        self.event = 0
        with driver.on_device(index):
            if spare_events:
                self.event = spare_events.pop()
            else:
                # A wait for a fence may last a whole step, so the thread should sleep.
                self.event = driver.create_event(blocking=True)
            driver.call("cuEventRecord", self.event, torch._C._cuda_getCurrentRawStream(index))

    def synchronize(self) -> None:
        driver.call("cuEventSynchronize", self.event)

    def passed(self) -> bool:
        return driver.event_done(self.event)

    def __del__(self) -> None:
        if self.event:
            self._spare_events.append(self.event)


class CudaCopier:
    """The Copier of one GPU, which holds three streams. Any thread may use it.

    It takes all the GPU memory that it needs when it is made.
    """

    def __init__(self, device: torch.device) -> None:
        self._kernels = kernel.load(device.index)
        self._index: int = device.index
        self._spare_events: list[int] = []
        with self.device_context():
            # What `start` queues may wait a whole step for its fence. With a stream of its own,
            # `run` never keeps a peer waiting behind that.
            self._run_stream = CopyStream(self._kernels)
            self._start_stream = CopyStream(self._kernels)
            self._to_host_stream = driver.create_stream()
        self._to_host_lock = threading.Lock()

    def run(
        self, plans: Iterable[Plan], done: Callable[[], object] | None = None, max_blocks: int = 0
    ) -> None:
        in_flight: list[int] = []  # The event after each unfinished plan, oldest first.

        def finish_oldest() -> None:
            driver.call("cuEventSynchronize", in_flight[0])
            driver.call("cuEventDestroy_v2", in_flight.pop(0))
            if done:
                done()

        with self.device_context():
            try:
                # The next plan is queued before the last is awaited, so the GPU has no gaps.
                for plan in plans:
                    in_flight.append(self._run_stream.launch([plan], max_blocks))
                    if len(in_flight) > 1:
                        finish_oldest()
                while in_flight:
                    finish_oldest()
            except BaseException:
                self._run_stream.drain()  # The caller will reuse the memory of these copies.
                for event in in_flight:
                    driver.call("cuEventDestroy_v2", event)
                raise

    def fence(self) -> CudaFence:
        refuse_capture()
        return CudaFence(self._index, self._spare_events)

    def start(
        self, plans: Iterable[Plan], after: CudaFence, max_blocks: int = 0
    ) -> Callable[[], bool]:
        with self.device_context():
            try:
                driver.call("cuStreamWaitEvent", self._start_stream.stream, after.event, 0)
                event = self._start_stream.launch(plans, max_blocks)
            except BaseException:
                self._start_stream.drain()  # Some of the plans may already be queued.
                raise

        def has_ended() -> bool:
            with self.device_context():
                if not driver.event_done(event):
                    return False
                driver.call("cuEventDestroy_v2", event)
                return True

        return has_ended

    def drain(self) -> None:
        with self.device_context():
            self._start_stream.drain()

    @contextmanager
    def pin(self, address: int, size: int) -> Iterator[int]:
        with self.device_context():
            driver.call("cuMemHostRegister_v2", address, size, _HOST_REGISTER_PORTABLE_AND_MAPPED)
            device_address = driver.get("cuMemHostGetDevicePointer_v2", address, 0)
        try:
            yield device_address
        finally:
            with self.device_context():
                driver.call("cuMemHostUnregister", address)

    @contextmanager
    def allocate(self, size: int, vmm: bool = False) -> Iterator[int]:
        with self.device_context(), ExitStack() as stack:
            address = allocate_vmm(size, stack) if vmm else allocate_on_device(size, stack)
            memory = stack.pop_all()
        try:
            yield address
        finally:
            with self.device_context():
                memory.close()

    def write(self, address: int, data: np.ndarray) -> None:
        stream = self._run_stream
        with self.device_context():
            driver.call("cuMemcpyHtoDAsync_v2", address, data.ctypes.data, len(data), stream.stream)
            stream.drain()

    def read(self, address: int, size: int) -> np.ndarray:
        stream = self._run_stream
        data = np.empty(size, np.uint8)
        with self.device_context():
            driver.call("cuMemcpyDtoHAsync_v2", data.ctypes.data, address, size, stream.stream)
            stream.drain()
        return data

    def copy_to_host(self, copies: Iterable[tuple[int, Span]]) -> None:
        """Copy from addresses on the GPU to spans by DMA, and wait. Call this in `device_context`.

        Callers take turns on one stream, which waits for nothing else. If several streams copy to
        the host at once, CUDA can queue one behind the engine's copy of a step's tokens, and that
        copy waits for the whole step.
        """
        with self._to_host_lock:
            try:
                for source, (address, size) in copies:
                    driver.call("cuMemcpyDtoHAsync_v2", address, source, size, self._to_host_stream)
            finally:
                driver.call("cuStreamSynchronize", self._to_host_stream)

    def bounce_buffer(self, size: int, batch: int) -> "CudaBounceBuffer":
        return CudaBounceBuffer(self, self._kernels, size, batch)

    def device_context(self) -> AbstractContextManager[None]:
        return driver.on_device(self._index)

    def close(self) -> None:
        with self.device_context():
            self._run_stream.close()
            self._start_stream.close()
            driver.call("cuStreamDestroy_v2", self._to_host_stream)
            while self._spare_events:
                driver.call("cuEventDestroy_v2", self._spare_events.pop())


class CudaBounceBuffer:
    """A BounceBuffer with its slots on the GPU, and a stream of its own. One thread uses it.

    A kernel that crosses PCIe itself holds its multiprocessors for milliseconds, and the model's
    kernels wait for them. Here DMA crosses PCIe without any multiprocessor, and the kernels have
    only microseconds of work. The stream's order keeps each call from overwriting slots that the
    call before it still needs.
    """

    device = "cuda"

    def __init__(
        self, copier: CudaCopier, kernels: kernel.CopyKernels, size: int, batch: int
    ) -> None:
        self.copier = copier
        self._kernels = kernels
        stride = ceil_div(size, SLOT_ALIGNMENT) * SLOT_ALIGNMENT
        slots_bytes = min(batch, kernel.SUM_SLOTS) * stride
        sums_bytes = 8 * math.prod(_PARTIAL_SUMS_SHAPE)
        with copier.device_context(), ExitStack() as stack:
            self.copy_stream = stack.enter_context(closing(CopyStream(kernels)))
            first_slot = allocate_on_device(slots_bytes, stack)
            sums_address = allocate_pinned(sums_bytes, stack)
            self._resources = stack.pop_all()
        self.slots = range(first_slot, first_slot + slots_bytes, stride)
        sums_memory = memoryview((ctypes.c_char * sums_bytes).from_address(sums_address))
        partial_sums = np.frombuffer(sums_memory, np.uint64).reshape(_PARTIAL_SUMS_SHAPE)
        self._partial_sums = itertools.cycle(partial_sums)
        self._spare_events: list[int] = []  # Creating an event costs as much as a launch.

    def gather(self, plan: Plan, spans: Sequence[Span]) -> Sums:
        self.copy_stream.queue(plan)
        partial_sums = self._queue_checksums([size for _, size in spans])
        for slot, (address, size) in zip(self.slots, spans, strict=False):
            driver.call("cuMemcpyDtoHAsync_v2", address, slot, size, self.copy_stream.stream)
        return self._sums_when_done(partial_sums)

    def scatter(self, plan: Plan | None, spans: Sequence[Span]) -> Sums:
        for slot, (address, size) in zip(self.slots, spans, strict=False):
            driver.call("cuMemcpyHtoDAsync_v2", slot, address, size, self.copy_stream.stream)
        return self.checksum_and_run(plan, [size for _, size in spans])

    def copy_out(self, plan: Plan, span: Span) -> None:
        self.copy_stream.queue(plan)
        self.drain()
        self.copier.copy_to_host([(self.slots[0], span)])

    def copy_in(self, plan: Plan, span: Span) -> None:
        address, size = span
        driver.call("cuMemcpyHtoDAsync_v2", self.slots[0], address, size, self.copy_stream.stream)
        self.copy_stream.queue(plan)
        self.drain()

    def checksum_and_run(self, plan: Plan | None, sizes: Sequence[int]) -> Sums:
        """Behind the work now on the stream, queue checksums of the first slots and then `plan`."""
        partial_sums = self._queue_checksums(sizes)
        if plan:
            self.copy_stream.queue(plan)
        return self._sums_when_done(partial_sums)

    def record_event(self) -> Callable[[], None]:
        """Return a function, to be called once, that sleeps until the stream has come this far."""
        spare_events = self._spare_events
        event = spare_events.pop() if spare_events else driver.create_event(blocking=True)
        driver.call("cuEventRecord", event, self.copy_stream.stream)

        def wait() -> None:
            try:
                driver.call("cuEventSynchronize", event)
            finally:
                spare_events.append(event)

        return wait

    def drain(self) -> None:
        self.copy_stream.drain()

    def close(self) -> None:
        with self.copier.device_context():
            while self._spare_events:
                driver.call("cuEventDestroy_v2", self._spare_events.pop())
            self._resources.close()

    def _queue_checksums(self, sizes: Sequence[int]) -> np.ndarray:
        """Return the pinned array that the GPU will fill, with a row for each slot."""
        partial_sums = next(self._partial_sums)[: len(sizes)]
        address = partial_sums.ctypes.data
        kernel.launch_sum(self._kernels, self.slots, sizes, address, self.copy_stream.stream)
        return partial_sums

    def _sums_when_done(self, partial_sums: np.ndarray) -> Sums:
        wait_for_stream = self.record_event()

        def wait() -> list[int]:
            wait_for_stream()
            sums: list[int] = partial_sums.sum(axis=1).tolist()
            return sums

        return wait


def allocate_on_device(size: int, stack: ExitStack) -> int:
    """Return the address of new memory on the current GPU, which `stack` will free."""
    require_free_memory(size, "a buffer", spare=0)
    address = driver.get("cuMemAlloc_v2", size)
    stack.callback(driver.call, "cuMemFree_v2", address)
    return address


def allocate_pinned(size: int, stack: ExitStack) -> int:
    """Return the address of new host memory that kernels can write, which `stack` will free."""
    address = driver.get("cuMemAllocHost_v2", size)
    stack.callback(driver.call, "cuMemFreeHost", address)
    return address
