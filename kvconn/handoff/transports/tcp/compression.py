"""The memory in which a rank's sockets take turns to compress and expand their chunks."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from kvconn.cache.plan import Plan
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.slots import packed_slots
from kvconn.copy.base import Span
from kvconn.copy.codec import make_codec
from kvconn.copy.codec.backoff import Backoff
from kvconn.copy.codec.format import TILE_BYTES, most_bytes
from kvconn.handoff.transports.ring import Ring
from kvconn.rank import Rank

# A turn on a GPU costs the same at any size. On a CPU, this keeps it to milliseconds.
CHUNK_BYTES = {"cuda": 8 << 20, "cpu": 1 << 20}


class Compressor:
    """One for each rank, however many peers it has. No turn waits for a peer."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._lock = rank, threading.Lock()
        self.chunk_bytes = CHUNK_BYTES[rank.cache.device]
        row = sum(layer.heads * layer.head_bytes for layer in rank.cache.layers)
        with ExitStack() as stack:
            shuttle = rank.copier.bounce_buffer(max(self.chunk_bytes, row), 1)
            self._shuttle = stack.enter_context(closing(shuttle))
            self._codec = stack.enter_context(closing(make_codec(shuttle)))
            self.close = stack.pop_all().close

    def ring(self, shares: tuple[HeadSlice, ...], rows: int) -> Ring:
        """Of one slot, for making the plans that `gather` and `scatter` take."""
        where = self._shuttle.device, self._shuttle.slots
        return Ring(self._rank, shares, packed_slots(self._rank.cache, shares, *where, rows))

    def gather(self, plan: Plan, span: Span) -> tuple[int, int]:
        """The checksum, and the bytes stored."""
        with self._turn():
            (total,), (stored,) = self._codec.gather(plan, [span])
        return total, stored

    def scatter(self, plan: Plan, span: Span, stored: int) -> int:
        """The checksum."""
        with self._turn():
            (total,) = self._codec.scatter(plan, [span], [stored])()
        return total

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock, self._rank.copier.device_context():
            try:
                yield
            except BaseException:
                self._shuttle.drain()
                raise


# Bytes a second of the fastest link on which the codec, on the slower device, is worth a trial.
CEILINGS = {"cuda": 4e9, "cpu": 0.15e9}
MIN_LOAD_BYTES = 1 << 20  # the time of a smaller load is mostly latency
WINDOW_BYTES, WINDOW_SECONDS = 64 << 20, 0.25  # loads are added up until they reach either
GAIN_TO_START, GAIN_TO_GO_ON = 1.1, 1.0
NO_SMALLER = "the KV does not shrink"


class AdaptiveCompression:
    """It keeps to one way, and gives the other a window of loads ever more rarely.

    A trial measures the codec as it runs: on this KV, beside the model, and at both ends.
    """

    def __init__(self, ceiling: float, report: Callable[[bool, str], None]) -> None:
        self._ceiling, self._report, self._trials = ceiling, report, Backoff()
        self._on = self._trying = self._shrinks = False
        self._speeds = {False: 0.0, True: 0.0}
        self._size, self._sent, self._seconds = 0, 0, 0.0

    def wanted(self, size: int) -> bool:
        return size >= MIN_LOAD_BYTES and self._on != self._trying

    def note(self, size: int, sent: int, seconds: float) -> None:
        """A load that went as `wanted` said."""
        if size < MIN_LOAD_BYTES:
            return
        self._size, self._sent = self._size + size, self._sent + sent
        self._seconds += seconds
        if self._size < WINDOW_BYTES and self._seconds < WINDOW_SECONDS:
            return
        compressed = self._on != self._trying
        self._speeds[compressed] = self._size / self._seconds
        if compressed:
            self._shrinks = self._sent <= most_bytes(self._size)
        self._size, self._sent, self._seconds = 0, 0, 0.0
        if self._trying:
            self._judge()
        elif self._on or self._speeds[False] < self._ceiling:
            self._trying = self._trials.due()

    def _judge(self) -> None:
        raw, compressed = self._speeds[False], self._speeds[True]
        on = self._shrinks and compressed > raw * (GAIN_TO_GO_ON if self._on else GAIN_TO_START)
        self._trials.note(paid=on != self._on)
        self._on, self._trying = on, False
        speeds = f"loads move {compressed / 1e9:.3g} GB/s with it and {raw / 1e9:.3g} without"
        self._report(on, speeds if self._shrinks else NO_SMALLER)


class ForcedCompression:
    """For `compress` set to true: all but KV that has not been shrinking."""

    def __init__(self, report: Callable[[bool, str], None]) -> None:
        self._report, self._tries, self._trying = report, Backoff(), False

    def wanted(self, size: int) -> bool:
        self._trying = size >= TILE_BYTES and self._tries.due()
        return self._trying

    def note(self, size: int, sent: int, seconds: float) -> None:
        if self._trying:
            self._tries.note(paid=sent < size)
            if sent == size:
                self._report(False, NO_SMALLER)
