"""Compression over tcp: the compressor that a rank's sockets share, and when a decoder uses it."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Protocol

from kvconn.cache.plan import Plan
from kvconn.cache.sharding import HeadSlice
from kvconn.copy.base import Span
from kvconn.copy.codec import make_codec
from kvconn.copy.codec.backoff import Backoff
from kvconn.copy.codec.format import TILE_BYTES, most_bytes
from kvconn.handoff.transports.ring import Ring, packed_rings
from kvconn.rank import Rank

# On a GPU a chunk costs the same at any size. On a CPU this size keeps it to milliseconds.
CHUNK_BYTES = {"cuda": 8 << 20, "cpu": 1 << 20}

# On a network faster than this, in bytes a second, a device's codec is not worth a trial.
MAX_NETWORK_SPEED = {"cuda": 4e9, "cpu": 0.15e9}

MAX_RINGS = 64  # One is kept for each group pair of each kind of peer.
MIN_LOAD_BYTES = 1 << 20  # The time of a smaller load is mostly latency.
WINDOW_BYTES = 64 << 20
WINDOW_SECONDS = 0.25
GAIN_TO_START = 1.1
GAIN_TO_CONTINUE = 1.0
DOES_NOT_SHRINK = "the KV does not shrink"


class Compressor:
    """A rank's one codec and its bounce buffer, so that memory does not grow with the peers.

    The threads of all the rank's sockets use it, one chunk at a time. None of them waits for a
    peer while it holds the lock.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._lock = threading.Lock()
        self.chunk_bytes = CHUNK_BYTES[rank.cache.device]
        row_bytes = sum(layer.heads * layer.head_bytes for layer in rank.cache.layers)
        buffer_bytes = max(self.chunk_bytes, row_bytes)  # A chunk holds at least one row.
        with ExitStack() as stack:
            self._buffer = stack.enter_context(closing(rank.copier.bounce_buffer(buffer_bytes, 1)))
            self._codec = stack.enter_context(closing(make_codec(self._buffer)))
            self._stack = stack.pop_all()
        self.ring = functools.lru_cache(MAX_RINGS)(self._make_ring)

    def _make_ring(self, slices: tuple[HeadSlice, ...], chunk_bytes: int) -> Ring:
        """Return a ring of one slot, which makes the plans that `gather` and `scatter` take."""
        buffer = self._buffer
        (ring,) = packed_rings(self._rank, (slices,), buffer.device, buffer.slots, chunk_bytes)
        return ring

    def gather(self, plan: Plan, span: Span) -> tuple[int, int]:
        """Compress a chunk into host memory. Return the KV's checksum, and the bytes stored."""
        with self._exclusive_use():
            (checksum,), (stored,) = self._codec.gather(plan, [span])
        return checksum, stored

    def scatter(self, plan: Plan, span: Span, stored: int) -> int:
        """Expand `stored` bytes of host memory into the cache, and return the KV's checksum."""
        with self._exclusive_use():
            wait_for_checksums = self._codec.scatter(plan, [span], [stored])
            (checksum,) = wait_for_checksums()
        return checksum

    def close(self) -> None:
        self._stack.close()

    @contextmanager
    def _exclusive_use(self) -> Iterator[None]:
        with self._lock, self._rank.copier.device_context():
            try:
                yield
            except BaseException:
                self._buffer.drain()  # The next chunk must not meet a copy that is still running.
                raise


class CompressionPolicy(Protocol):
    """Decides which of a reader's loads of one group pair are compressed. Its reader owns it."""

    def wanted(self, size: int) -> bool:
        """Return whether to compress the next load, which has `size` bytes of KV."""

    def record(self, size: int, sent: int, seconds: float) -> None:
        """Learn from the load that `wanted` was last asked about, which sent `sent` bytes."""


# A policy calls this with whether compression is on, and why.
ReportVerdict = Callable[[bool, str], None]


@dataclass
class _Window:
    """Totals of consecutive loads, which are judged together."""

    size: int = 0
    sent: int = 0
    seconds: float = 0.0

    def is_full(self) -> bool:
        return self.size >= WINDOW_BYTES or self.seconds >= WINDOW_SECONDS


class AdaptiveCompression:
    """The policy for `compress` set to auto, which compresses while that makes loads faster.

    It times loads in windows. Now and then it runs one window the other way as a trial, and does
    so ever more rarely while the trials change nothing. A trial measures the codec as it really
    runs: on this KV, beside the model, and at both ends.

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
        # These come from the latest full window of each kind.
        self._raw_speed = 0.0
        self._compressed_speed = 0.0
        self._shrinks = False

    def wanted(self, size: int) -> bool:
        return size >= MIN_LOAD_BYTES and self._compressing()

    def record(self, size: int, sent: int, seconds: float) -> None:
        if size < MIN_LOAD_BYTES:
            return
        self._window.size += size
        self._window.sent += sent
        self._window.seconds += seconds
        if not self._window.is_full():
            return
        self._end_window()
        if self._in_trial:
            self._end_trial()
        elif self._on or self._raw_speed < self._max_network_speed:
            self._in_trial = self._trials.due()

    def _compressing(self) -> bool:
        return not self._on if self._in_trial else self._on

    def _end_window(self) -> None:
        window = self._window
        self._window = _Window()
        speed = window.size / window.seconds
        if self._compressing():
            self._compressed_speed = speed
            self._shrinks = window.sent <= most_bytes(window.size)
        else:
            self._raw_speed = speed

    def _end_trial(self) -> None:
        needed_gain = GAIN_TO_CONTINUE if self._on else GAIN_TO_START
        on = self._shrinks and self._compressed_speed > self._raw_speed * needed_gain
        changed = on != self._on
        self._trials.note(paid=changed)
        self._on = on
        self._in_trial = False
        self._report(on, self._explain())

    def _explain(self) -> str:
        if not self._shrinks:
            return DOES_NOT_SHRINK
        compressed = self._compressed_speed / 1e9
        raw = self._raw_speed / 1e9
        return f"loads move {compressed:.3g} GB/s with it and {raw:.3g} without"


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
