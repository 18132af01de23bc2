"""Memory of a backend's own, for bytes that do not belong in a caller's buffers.

Mooncake can use only memory that has been registered with it, which is slow, so the buffers are
kept and used again.
"""

import bisect
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from kvconn.copy.memory import create_private_memory

MIN_BUFFER_BYTES = 1 << 20


class BufferPool:
    """The buffers that no call is using. Any thread may take one.

    Their sizes are powers of two, and one is made only when all that are large enough are in use.
    So there are never more of one size than calls that have run at once.
    """

    def __init__(self, pin: Callable[[memoryview], None]) -> None:
        self._pin = pin
        self._lock = threading.Lock()
        # The smallest comes first. Among equals it is the last used, which the CPU may have cached.
        self._free: list[memoryview] = []

    @contextmanager
    def take(self, sizes: Sequence[int]) -> Iterator[list[memoryview]]:
        """Take one buffer while the context lasts, and divide it into parts of these sizes."""
        buffer = self._take_at_least(sum(sizes))
        try:
            bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
            yield [buffer[start:stop] for start, stop in bounds]
        finally:
            with self._lock:
                bisect.insort_left(self._free, buffer, key=len)

    def close(self) -> None:
        with self._lock:
            self._free.clear()

    def _take_at_least(self, size: int) -> memoryview:
        with self._lock:
            index = bisect.bisect_left(self._free, size, key=len)
            if index < len(self._free):
                return self._free.pop(index)
        power_of_two = 1 << (max(size, MIN_BUFFER_BYTES) - 1).bit_length()
        buffer = memoryview(create_private_memory(power_of_two))
        self._pin(buffer)
        return buffer
