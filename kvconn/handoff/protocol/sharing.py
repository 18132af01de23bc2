"""How a rank's loads from one prefiller share their link.

A long load is copied in slices. After each slice the session chooses again which load goes next, so
a short load waits for a slice or two, and not for the whole of a long one.
"""

from typing import Generic, TypeVar

# Each slice leaves the link idle for one round trip, so shorter slices would cost bandwidth.
SLICE_SECONDS = 0.25
# The time of a smaller read is mostly latency, and adaptive compression would pass it over.
MIN_SLICE_BYTES = 1 << 20
# A slow link may let a short burst through at any speed, so one read proves only so much.
MAX_GROWTH = 16

T = TypeVar("T")


class SliceSize:
    """The number of bytes that one link moves in SLICE_SECONDS. One thread at a time uses it.

    An unknown link counts as slow. On a fast one, three slices take the size beyond that of a load.
    """

    def __init__(self) -> None:
        self.nbytes = MIN_SLICE_BYTES

    def record(self, nbytes: int, seconds: float) -> None:
        """Learn from a read of `nbytes` that took `seconds`."""
        if nbytes < MIN_SLICE_BYTES:
            return
        in_time = int(nbytes * SLICE_SECONDS / seconds)
        proven = max(self.nbytes, nbytes * MAX_GROWTH)
        self.nbytes = max(min(in_time, proven), MIN_SLICE_BYTES)


class TurnOrder(Generic[T]):
    """A session's unfinished loads, and whose turn is next. One thread at a time uses it.

    The load with the least left to copy goes first. Loads of one length therefore end one after
    another, where equal shares would make them all end last. So that short loads cannot starve a
    long one, the oldest load gets a turn whenever the others have had SLICE_SECONDS.
    """

    def __init__(self) -> None:
        self._tokens_left: dict[T, float] = {}  # The oldest load first.
        self._oldest_waited = 0.0

    def __len__(self) -> int:
        return len(self._tokens_left)

    def add(self, load: T, tokens: float) -> None:
        self._tokens_left[load] = tokens

    def choose(self) -> T:
        """Return the load that has the next turn."""
        if self._oldest_waited >= SLICE_SECONDS:
            return self._oldest()
        return min(self._tokens_left, key=self._tokens_left.__getitem__)

    def record(self, load: T, seconds: float, tokens_left: float | None) -> None:
        """Record a load's turn. `tokens_left` is None if the load has ended."""
        if load is self._oldest():
            self._oldest_waited = 0.0
        else:
            self._oldest_waited += seconds
        if tokens_left is None:
            del self._tokens_left[load]
        else:
            self._tokens_left[load] = tokens_left

    def take_all(self) -> list[T]:
        loads = list(self._tokens_left)
        self._tokens_left.clear()
        return loads

    def _oldest(self) -> T:
        return next(iter(self._tokens_left))
