"""What a transport or a store may ask of the device that holds the cache.

The code above this package is the same for a GPU and a CPU, because it uses only these interfaces.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from kvconn.cache.plan import Plan

# The most calls of a bounce buffer that may be unfinished. The queue is this deep so that DMA
# goes on while another thread holds the GIL.
MAX_IN_FLIGHT = 32

# The address and the size of some host memory, which should be pinned with `Copier.pin`.
Span = tuple[int, int]

# Call this once. It waits for a copy to finish, and returns the checksum of each span.
Sums = Callable[[], list[int]]


class Fence(Protocol):
    """A point in the work that the engine has queued on its device."""

    def synchronize(self) -> None:
        """Wait until all the work before the fence has finished."""

    def passed(self) -> bool:
        """Return at once whether it has. Call this within the copier's `device_context`."""


class BounceBuffer(Protocol):
    """Slots on the cache's device, through which KV passes between the cache and host memory.

    A plan copies between the cache and the slots, and span i is copied whole to or from slot i.
    Each span is checksummed in its slot, where no other process can change it.

    One thread at a time uses it, within its copier's `device_context`. At most MAX_IN_FLIGHT
    calls may be unfinished.
    """

    device: str
    slots: range  # The address of each slot.

    def gather(self, plan: Plan, spans: Sequence[Span]) -> Sums:
        """Start to run `plan` into the slots, and then to copy them to `spans`."""

    def scatter(self, plan: Plan | None, spans: Sequence[Span]) -> Sums:
        """Start to copy `spans` into the slots, and then to run `plan` out of them.

        The plan runs whatever the checksums are. With no plan, the spans are only checksummed.
        """

    def copy_out(self, plan: Plan, span: Span) -> None:
        """Run `plan` into the first slot, copy that slot to `span`, and wait.

        The only checksum is the one that the plan orders, so this takes one kernel and not two.
        """

    def copy_in(self, plan: Plan, span: Span) -> None:
        """Do the reverse of `copy_out`."""

    def drain(self) -> None:
        """Wait until no copy is in flight."""

    def close(self) -> None: ...


class Copier(Protocol):
    """Runs plans on one device, beside the engine's own work. Any thread may use it."""

    def run(
        self, plans: Iterable[Plan], done: Callable[[], object] | None = None, max_blocks: int = 0
    ) -> None:
        """Run the plans in order, calling `done` after each has finished.

        It takes at most one plan ahead from `plans`. It returns or raises only once no copy is
        in flight. A GPU gives each plan at most `max_blocks` thread blocks, unless that is 0.
        """

    def fence(self) -> Fence:
        """Return a fence after the work that the calling thread has queued on the device."""

    def start(self, plans: Iterable[Plan], after: Any, max_blocks: int = 0) -> Callable[[], bool]:
        """Queue the plans behind `after`, which is one of this copier's fences, and do not wait.

        Call the result until it returns true, which means that the plans have finished. Plans
        finish in the order in which they were started.
        """

    def drain(self) -> None:
        """Wait for everything that `start` has queued."""

    def pin(self, address: int, size: int) -> AbstractContextManager[int]:
        """Let the device reach a range of host memory, and give the address for plans to use."""

    def allocate(self, size: int, vmm: bool = False) -> AbstractContextManager[int]:
        """Hold new memory on the device, and give its address. On a GPU it may be VMM memory."""

    def write(self, address: int, data: np.ndarray) -> None:
        """Copy an array of bytes to the device, and wait. This is too slow for KV."""

    def read(self, address: int, size: int) -> np.ndarray:
        """Return some bytes of the device's memory. This is too slow for KV."""

    def bounce_buffer(self, size: int, batch: int) -> BounceBuffer:
        """Allocate a bounce buffer with at most `batch` slots of `size` bytes."""

    def device_context(self) -> AbstractContextManager[None]:
        """Let the calling thread use the device without disturbing a graph capture."""

    def close(self) -> None: ...
