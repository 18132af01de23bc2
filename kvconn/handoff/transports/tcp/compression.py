"""When a decoder asks for its reads over tcp to be compressed."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from kvconn.copy.codec.backoff import MAX_PAUSE, Backoff
from kvconn.copy.codec.format import TILE_BYTES, most_bytes

# On a network faster than this, in bytes a second, a device's codec is not worth a trial.
MAX_NETWORK_SPEED = {"cuda": 4e9, "cpu": 0.15e9}

MIN_LOAD_BYTES = 1 << 20  # The time of a smaller load is mostly latency.
WINDOW_BYTES = 64 << 20
WINDOW_SECONDS = 0.25
GAIN_TO_START = 1.1
GAIN_TO_CONTINUE = 1.0
# A trial of compression that lost but reached this share of the speed costs little, and would win
# on a network that has slowed down. So it is repeated after at most this many windows.
NARROW_LOSS = 0.5
NARROW_LOSS_PAUSE = 16
DOES_NOT_SHRINK = "the KV does not shrink"


class CompressionPolicy(Protocol):
    """Decides which of a reader's loads of one dtype are compressed. Its reader owns it."""

    def wanted(self, size: int) -> bool:
        """Return whether to compress the next load, which has `size` bytes of KV."""

    def record(self, size: int, sent: int, seconds: float) -> None:
        """Learn from the load that `wanted` was last asked about, which sent `sent` bytes."""


# A policy calls this with whether compression is on, and why.
ReportVerdict = Callable[[bool, str], None]


@dataclass
class _Totals:
    """The sums of some loads."""

    size: int = 0
    sent: int = 0
    seconds: float = 0.0

    def add(self, size: int, sent: int, seconds: float) -> None:
        self.size += size
        self.sent += sent
        self.seconds += seconds

    @property
    def speed(self) -> float:
        return self.size / self.seconds


class _Window:
    """Consecutive loads, which are judged together."""

    def __init__(self) -> None:
        self.all = _Totals()
        # The loads of one size class are within a factor of two of each other.
        self.by_size_class: dict[int, _Totals] = defaultdict(_Totals)

    def add(self, size: int, sent: int, seconds: float) -> None:
        self.all.add(size, sent, seconds)
        self.by_size_class[size.bit_length()].add(size, sent, seconds)

    def is_full(self) -> bool:
        return self.all.size >= WINDOW_BYTES or self.all.seconds >= WINDOW_SECONDS

    def speed_at(self, speeds: dict[int, float]) -> float:
        """Return how fast these loads would be, each at the speed of the nearest size class."""
        seconds = 0.0
        for size_class, totals in self.by_size_class.items():
            distances = {known: abs(known - size_class) for known in speeds}
            nearest = min(distances, key=distances.__getitem__)
            seconds += totals.size / speeds[nearest]
        return self.all.size / seconds


class AdaptiveCompression:
    """The policy for `compress` set to auto, which compresses while that makes loads faster.

    It times loads in windows. Now and then it runs one window the other way as a trial, and does
    so ever more rarely while the trials change nothing. A trial measures the codec as it really
    runs: on this KV, beside the model, and at both ends. A small load is slower than a large one
    either way, so each load of a trial is compared with earlier loads of about its own size.

        State            Compresses   When a window is full
        off              no           to "off, in trial" if the network is slow and a trial is due
        off, in trial    yes          to "on" if the KV shrank and loads were a tenth faster,
                                      and else to "off"
        on               yes          to "on, in trial" if a trial is due
        on, in trial     no           to "on" if the KV shrank and compressed loads were faster,
                                      and else to "off"
    """

    def __init__(self, max_network_speed: float, report: ReportVerdict) -> None:
        self._max_network_speed = max_network_speed
        self._report = report
        self._trials = Backoff()
        self._on = False
        self._in_trial = False
        self._window = _Window()
        # The latest speed of each size class, uncompressed and compressed.
        self._speeds: dict[bool, dict[int, float]] = {False: {}, True: {}}
        self._shrinks = False  # This comes from the latest window that was compressed.

    def wanted(self, size: int) -> bool:
        return size >= MIN_LOAD_BYTES and self._compressing()

    def record(self, size: int, sent: int, seconds: float) -> None:
        if size < MIN_LOAD_BYTES:
            return
        window = self._window
        window.add(size, sent, seconds)
        if not window.is_full():
            return
        self._end_window(window)
        if self._in_trial:
            self._end_trial(window)
        elif self._on or window.all.speed < self._max_network_speed:
            self._in_trial = self._trials.due()

    def _compressing(self) -> bool:
        return not self._on if self._in_trial else self._on

    def _end_window(self, window: _Window) -> None:
        self._window = _Window()
        for size_class, totals in window.by_size_class.items():
            self._speeds[self._compressing()][size_class] = totals.speed
        if self._compressing():
            self._shrinks = window.all.sent <= most_bytes(window.all.size)

    def _end_trial(self, trial: _Window) -> None:
        raw = trial.speed_at(self._speeds[False])
        compressed = trial.speed_at(self._speeds[True])
        needed_gain = GAIN_TO_CONTINUE if self._on else GAIN_TO_START
        on = self._shrinks and compressed > raw * needed_gain
        changed = on != self._on
        lost_narrowly = not on and self._shrinks and compressed > raw * NARROW_LOSS
        max_pause = NARROW_LOSS_PAUSE if lost_narrowly else MAX_PAUSE
        self._trials.note(paid=changed, max_pause=max_pause)
        self._on = on
        self._in_trial = False
        speeds = f"loads move {compressed / 1e9:.3g} GB/s with it and {raw / 1e9:.3g} without"
        self._report(on, speeds if self._shrinks else DOES_NOT_SHRINK)


class ForcedCompression:
    """The policy for `compress` set to true. It backs off only from KV that does not shrink."""

    def __init__(self, report: ReportVerdict) -> None:
        self._report = report
        self._attempts = Backoff()
        self._compressing = False

    def wanted(self, size: int) -> bool:
        self._compressing = size >= TILE_BYTES and self._attempts.due()
        return self._compressing

    def record(self, size: int, sent: int, seconds: float) -> None:
        if not self._compressing:
            return
        self._attempts.note(paid=sent < size)
        if sent == size:
            self._report(False, DOES_NOT_SHRINK)
