"""Whether a tier is worth asking for a prompt, or computing the prompt would be clearly quicker.

Three things are measured: how fast the engine prefills, how long loads wait for each tier, and how
long a lookup waits for a tier that turns out to have nothing. Lookups pass over a tier only on
strong evidence, because a busy host makes any one measurement slow.

    State         Event                                             Next state
    asked         three loads, or three misses, in a row are slow   passed over
    passed over   `RETRY_SECONDS` go by                             on trial
    on trial      a load or a miss is slow again                    passed over
    any           a load or a miss is quick                         asked

While a tier is on trial, one lookup in every `TRIAL_GAP_SECONDS` asks it.

Each rank also measures its writes, so that its saves can pass over a tier that is slow to write.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvconn.loads import TierWait
from kvconn.store.keys import CHUNK_TOKENS

# A tier must be expected to take this many times as long as computing, and this much longer still.
SLOWER_FACTOR = 1.5
MIN_LOST_SECONDS = 0.25
SLOW_IN_A_ROW = 3
RETRY_SECONDS = 30
TRIAL_GAP_SECONDS = 2
PREFILL_SAMPLES = 8
SLOW_WRITE_BYTES_PER_SECOND = 100e6  # A GPU makes KV many times faster than this.


class _SlowRun:
    """The costs of a tier's latest waits, since its last quick one."""

    def __init__(self) -> None:
        self.costs: deque[float] = deque(maxlen=SLOW_IN_A_ROW)
        self._ended_at = -math.inf

    def add(self, cost: float, seconds: float) -> None:
        """Record a wait that has just ended. Waits that overlap, as of a load's ranks, are one."""
        now = time.monotonic()
        if now - seconds >= self._ended_at:
            self.costs.append(cost)
            self._ended_at = now

    def expected_cost(self) -> float:
        return min(self.costs) if len(self.costs) == SLOW_IN_A_ROW else 0


@dataclass
class _TierSpeed:
    loads: _SlowRun = field(default_factory=_SlowRun)  # In seconds for each token.
    misses: _SlowRun = field(default_factory=_SlowRun)  # In seconds.
    retry_at: float = 0


class Speeds:
    """What is known of the engine's speed and of each tier's. Any thread may use it."""

    def __init__(self, tier_count: int) -> None:
        self._lock = threading.Lock()
        self._tiers = [_TierSpeed() for _ in range(tier_count)]
        self._prefill_tokens: deque[int] = deque(maxlen=PREFILL_SAMPLES)
        self._prefill_seconds: deque[float] = deque(maxlen=PREFILL_SAMPLES)

    def note_prefill(self, tokens: int, seconds: float) -> None:
        with self._lock:
            self._prefill_tokens.append(tokens)
            self._prefill_seconds.append(seconds)

    def note_load(self, wait: TierWait) -> None:
        speed = self._tiers[wait.tier]
        cost = wait.seconds / max(wait.tokens, 1)
        with self._lock:
            # A short load is mostly latency, so it can show that a tier is quick but not slow.
            if wait.seconds >= MIN_LOST_SECONDS and wait.tokens >= CHUNK_TOKENS:
                speed.loads.add(cost, wait.seconds)
                speed.retry_at = time.monotonic() + RETRY_SECONDS
            elif speed.loads.costs and cost < speed.loads.costs[-1]:
                speed.loads.costs.clear()

    def note_lookup(self, tier: int, seconds: float, *, missed: bool) -> None:
        speed = self._tiers[tier]
        with self._lock:
            if seconds < MIN_LOST_SECONDS:
                speed.misses.costs.clear()
            elif missed:
                speed.misses.add(seconds, seconds)
                speed.retry_at = time.monotonic() + RETRY_SECONDS

    def is_worth_asking(self, tier: int, tokens: int) -> bool:
        """Return whether a lookup that still lacks `tokens` should ask this tier."""
        speed = self._tiers[tier]
        with self._lock:
            tier_seconds = speed.misses.expected_cost()
            compute_seconds = 0.0
            if self._prefill_tokens:  # Otherwise there is nothing to compare a load with.
                compute_seconds = tokens * sum(self._prefill_seconds) / sum(self._prefill_tokens)
                tier_seconds = max(tier_seconds, tokens * speed.loads.expected_cost())
            if tier_seconds <= SLOWER_FACTOR * compute_seconds + MIN_LOST_SECONDS:
                return True
            now = time.monotonic()
            if now < speed.retry_at:
                return False
            speed.retry_at = now + TRIAL_GAP_SECONDS
            return True


class WriteSpeeds:
    """Which tiers have lately been slow to take a rank's saves. `kvconn-save` owns it."""

    def __init__(self, tier_count: int) -> None:
        self._runs = [_SlowRun() for _ in range(tier_count)]  # In seconds for each byte.
        self._last_slow_at = [-math.inf] * tier_count

    def note(self, tier: int, nbytes: int, seconds: float) -> None:
        """Record how much a save wrote and how long it took, whether or not it then failed."""
        run = self._runs[tier]
        if seconds >= max(MIN_LOST_SECONDS, nbytes / SLOW_WRITE_BYTES_PER_SECOND):
            run.costs.append(seconds / max(nbytes, 1))
            self._last_slow_at[tier] = time.monotonic()
        elif nbytes:  # A save that had nothing to write does not show that the tier is quick.
            run.costs.clear()

    def in_order(self, tiers: Iterable[int]) -> list[int]:
        """Move the slow tiers behind the others, with the slowest last."""
        return sorted(tiers, key=self._expected_cost)

    def _expected_cost(self, tier: int) -> float:
        is_on_trial = time.monotonic() - self._last_slow_at[tier] > RETRY_SECONDS
        return 0 if is_on_trial else self._runs[tier].expected_cost()
