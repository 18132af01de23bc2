"""Plans on a GPU: in the background on a stream of their own, or in line on torch's."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from kvconn.cache.plan import Plan
from kvconn.copy import driver, kernel
from kvconn.copy.bounce import CudaBounceBuffer
from kvconn.copy.stream import CopyStream

_HOST_PORTABLE_MAPPED = 3


def refuse_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("kvconn's copies cannot be captured; make this call outside the graph")


def run_in_line(plan: Plan, device: torch.device) -> None:
    """Queue `plan` on the current stream, as a torch operation would."""
    functions = kernel.load(device.index)
    table = torch.empty(kernel.TABLE_BYTES, dtype=torch.uint8, device=device)
    with driver.on_device(device.index):
        stream = torch.cuda.current_stream(device).cuda_stream
        kernel.Launcher(functions, stream, table.data_ptr()).queue(plan)


class _Fence:
    """Its event goes back to `spare` with it, since a new one costs as much as a launch."""

    def __init__(self, index: int, spare: list[int]) -> None:
        self._spare, self.event = spare, 0
        with driver.on_device(index):
            # The wait may last a step: sleep, do not spin.
            self.event = spare.pop() if spare else driver.create_event(blocking=True)
            driver.call("cuEventRecord", self.event, torch._C._cuda_getCurrentRawStream(index))

    def synchronize(self) -> None:
        driver.call("cuEventSynchronize", self.event)

    def __del__(self) -> None:
        if self.event:
            self._spare.append(self.event)


class CudaCopier:
    """Takes all the GPU memory it will ever need when it is made."""

    def __init__(self, device: torch.device) -> None:
        functions = kernel.load(device.index)
        self._index: int = device.index
        self._spare_fences: list[int] = []
        with self.device_context():
            # Two, so that a ring never stands behind a load that waits for the engine.
            self._free, self._fenced = CopyStream(functions), CopyStream(functions)

    def run(self, plans: Iterable[Plan], done: Callable[[], object] | None = None) -> None:
        events: list[int] = []

        def finish_oldest() -> None:
            driver.call("cuEventSynchronize", events[0])
            driver.call("cuEventDestroy_v2", events.pop(0))
            if done:
                done()

        with self.device_context():
            try:
                for plan in plans:
                    events.append(self._free.launch([plan]))
                    if len(events) > 1:
                        finish_oldest()
                while events:
                    finish_oldest()
            except BaseException:
                self._free.drain()
                for event in events:
                    driver.call("cuEventDestroy_v2", event)
                raise

    def fence(self) -> _Fence:
        refuse_capture()
        return _Fence(self._index, self._spare_fences)

    def start(self, plans: Iterable[Plan], after: _Fence) -> Callable[[], bool]:
        with self.device_context():
            try:
                driver.call("cuStreamWaitEvent", self._fenced.stream, after.event, 0)
                event = self._fenced.launch(plans)
            except BaseException:
                self._fenced.drain()
                raise

        def ended() -> bool:
            with self.device_context():
                if not driver.event_done(event):
                    return False
                driver.call("cuEventDestroy_v2", event)
                return True

        return ended

    def drain(self) -> None:
        with self.device_context():
            self._fenced.drain()

    @contextmanager
    def pin(self, address: int, size: int) -> Iterator[int]:
        with self.device_context():
            driver.call("cuMemHostRegister_v2", address, size, _HOST_PORTABLE_MAPPED)
            mapped = driver.get("cuMemHostGetDevicePointer_v2", address, 0)
        try:
            yield mapped
        finally:
            with self.device_context():
                driver.call("cuMemHostUnregister", address)

    def bounce_buffer(self, size: int, batch: int) -> CudaBounceBuffer:
        return CudaBounceBuffer(self, kernel.load(self._index), size, batch)

    def device_context(self) -> AbstractContextManager[None]:
        return driver.on_device(self._index)

    def close(self) -> None:
        with self.device_context():
            self._free.close()
            self._fenced.close()
            while self._spare_fences:
                driver.call("cuEventDestroy_v2", self._spare_fences.pop())
