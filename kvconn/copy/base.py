"""What back ends may ask of a device."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from kvconn.cache.plan import Plan


class Fence(Protocol):
    def synchronize(self) -> None: ...


Sums = Callable[[], list[int]]  # waits for a copy, and gives the checksum of each slot


class Shuttle(Protocol):
    """Runs plans to and from slots of host memory, and sums all that is in each slot.

    One thread uses it, while its copier is `active`. `sizes` are the bytes in use in each slot.
    """

    batch: int  # the most slots in one call
    device: str
    addresses: range  # of the blocks that plans are to use, on `device`

    def places(self, slots: Sequence[int]) -> Sequence[int]:
        """The blocks that stand for `slots` in a plan."""

    def gather(self, plan: Plan, slots: Sequence[int], sizes: Sequence[int]) -> list[int]: ...

    def scatter(self, plan: Plan | None, slots: Sequence[int], sizes: Sequence[int]) -> Sums: ...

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

    def reach(self, address: int, size: int) -> AbstractContextManager[int]:
        """Let plans use a range of host memory, and give the address to use for it."""

    def shuttle(self, slots: range, size: int) -> Shuttle:
        """For slots of up to `size` bytes at the given addresses."""

    def active(self) -> AbstractContextManager[None]:
        """Let the calling thread use the device, without disturbing a graph capture."""

    def close(self) -> None: ...
