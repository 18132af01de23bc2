"""What back ends may ask of a device."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from kvconn.cache.plan import Plan


class Fence(Protocol):
    def synchronize(self) -> None: ...


MAX_IN_FLIGHT = 32  # deep, so that DMA goes on while another thread has the GIL

Span = tuple[int, int]  # an address in host memory that is within `reach`, and a size
Sums = Callable[[], list[int]]  # waits for a copy, and gives the checksum of each span


class BounceBuffer(Protocol):
    """Moves spans of host memory through a bounce buffer, where plans and checksums meet them.

    One thread uses it, while its copier is `active`, with at most MAX_IN_FLIGHT unawaited calls.
    """

    device: str
    slots: range  # of the buffer: span i passes through the one at address slots[i]

    def gather(self, plan: Plan, spans: Sequence[Span]) -> list[int]: ...

    def scatter(self, plan: Plan | None, spans: Sequence[Span]) -> Sums: ...

    def drain(self) -> None: ...

    def close(self) -> None: ...


class Copier(Protocol):
    """Runs plans beside the engine's work. Thread-safe."""

    def run(self, plans: Iterable[Plan], done: Callable[[], object] | None = None) -> None:
        """Run the plans in order, calling `done` after each has finished.

        It takes at most one plan ahead. It returns or raises only once no copy is in flight.
        """

    def fence(self) -> Fence:
        """Mark the work that the calling thread has queued on the device."""

    def start(self, plans: Iterable[Plan], after: Any) -> Callable[[], bool]:
        """Queue the plans behind one of this copier's fences, without waiting.

        Call the result until it says that they have finished. Starts finish in order.
        """

    def drain(self) -> None:
        """Wait for all that `start` has queued."""

    def pin(self, address: int, size: int) -> AbstractContextManager[int]:
        """Let plans use a range of host memory, and give the address to use for it."""

    def bounce_buffer(self, size: int, batch: int) -> BounceBuffer:
        """With at most `batch` slots, of `size` bytes."""

    def device_context(self) -> AbstractContextManager[None]:
        """Let the calling thread use the device, without disturbing a graph capture."""

    def close(self) -> None: ...
