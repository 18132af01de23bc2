"""What back ends may ask of a device."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from kvconn.cache.plan import Plan


class Fence(Protocol):
    def synchronize(self) -> None: ...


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

    def active(self) -> AbstractContextManager[None]:
        """Let the calling thread use the device, without disturbing a graph capture."""

    def close(self) -> None: ...
