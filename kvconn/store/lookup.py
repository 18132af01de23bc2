"""Finding the longest stored prefix of each prompt, on a thread of its own."""

import itertools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from kvconn.errors import StoreError
from kvconn.store.backends.base import KEY_BYTES, StorageBackend, silent
from kvconn.store.keys import (
    CHUNK_TOKENS,
    TAIL_STEP,
    EntryRef,
    HashChain,
    HeadShard,
    Prefix,
    checkpoint_entries,
)
from kvconn.tracing import span

log = logging.getLogger(__name__)

KEYS_PER_CALL = 256
PROBE_SECONDS = 0.5
POLL_SECONDS = 0.002
NEAR_POINTS = 512  # further back than these, points are looked for only where chunks end
MAX_SHUNNED = 1 << 16


@dataclass
class Lookup:
    chain: HashChain
    deadline: float
    expected: bool  # a prefiller is storing all of it, so it is waited for while it grows
    step: int = TAIL_STEP  # points lie at its multiples
    found: int = 0  # by the parts that keep all
    resume: int = 0  # by all parts
    done: threading.Event = field(default_factory=threading.Event)


class Lookups:
    """While the store is down, lookups end at once and the thread asks until it is back."""

    def __init__(
        self,
        store: StorageBackend,
        parts: Sequence[HeadShard],
        timeout: float,
        recovered: Callable[[], None],
    ) -> None:
        self._store, self._timeout, self._recovered = store, timeout, recovered
        self._parts = [part.digest for part in parts if part.uniform_group.group.full_attention]
        self.needs_checkpoints = [
            part for part in parts if not part.uniform_group.group.full_attention
        ]
        self._queue: queue.SimpleQueue[Lookup | None] = queue.SimpleQueue()
        self._shunned: dict[bytes, None] = {}
        self._error: str | None = None
        self._called_at = math.inf
        threading.Thread(target=self._work, name="kvconn-lookup", daemon=True).start()

    def trouble(self) -> str | None:
        """Why the store is of no use now. A request should not wait long to save a prefill."""
        patience = self._timeout / 4
        stalled = time.monotonic() - self._called_at > patience
        return self._error or (silent(patience) if stalled else None)

    def submit(self, lookup: Lookup) -> None:
        if self.trouble():
            lookup.done.set()
        else:
            self._queue.put(lookup)

    def shun(self, keys: Iterable[bytes]) -> None:
        """Pass over entries that are of no use, and that could not be deleted."""
        self._shunned.update(dict.fromkeys(keys))
        while len(self._shunned) > MAX_SHUNNED:
            del self._shunned[next(iter(self._shunned))]

    def close(self) -> None:
        self._queue.put(None)

    def _work(self) -> None:
        waiting: list[Lookup] = []
        due = 0.0  # so the first thing done is to connect
        while True:
            if (began := time.monotonic()) >= due:
                if self._error or not waiting:
                    self._attempt(self._probe)
                waiting = [lookup for lookup in waiting if not self._ended(lookup)]
                now = time.monotonic()  # many that wait must not take the engine's time
                due = now + max(POLL_SECONDS, 4 * (now - began)) if waiting else math.inf
                due = now + PROBE_SECONDS if self._error else due
            with suppress(queue.Empty):
                left = None if due == math.inf else max(due - time.monotonic(), 0)
                lookup = self._queue.get(timeout=left)
                if lookup is None:
                    return
                if not self._ended(lookup):
                    waiting.append(lookup)
                    due = min(due, time.monotonic() + POLL_SECONDS)
                elif self._error:
                    due = min(due, time.monotonic() + PROBE_SECONDS)

    def _ended(self, lookup: Lookup) -> bool:
        if not (lookup.done.is_set() or self._error):
            with span("lookup"):
                self._attempt(lambda: self._search(lookup))
        growing = lookup.expected and lookup.resume < lookup.chain.tokens
        if self._error or not growing or time.monotonic() > lookup.deadline:
            lookup.done.set()
        return lookup.done.is_set()

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            if not isinstance(error, StoreError) and not self._error:
                log.exception("kvconn: a lookup failed unexpectedly")
            self._error = str(error) or repr(error)

    def _probe(self) -> None:
        self._find([bytes(KEY_BYTES)], [0])
        if self._error:
            self._error = None
            self._recovered()

    def _search(self, lookup: Lookup) -> None:
        self._search_chunks(lookup)
        lookup.resume = self._last_point(lookup) if self.needs_checkpoints else lookup.found

    def _last_point(self, lookup: Lookup) -> int:
        chain, found, step = lookup.chain, lookup.found, lookup.step
        positions = {found} if found == chain.tokens > 0 else set()
        if not lookup.expected:
            positions.update(range(found - found % step, 0, -step)[:NEAR_POINTS])
            far = math.lcm(step, CHUNK_TOKENS)
            positions.update(range(far, found + 1, far))
        ordered = sorted(positions, reverse=True)
        # The nearest goes alone, since it is the usual answer.
        cuts = [0, *range(1, len(ordered), KEYS_PER_CALL), len(ordered)]
        for first, stop in itertools.pairwise(cuts):
            points = [chain.checkpoint(position) for position in ordered[first:stop]]
            samples = [checkpoint_entries(point, self.needs_checkpoints[0], 1) for point in points]
            likely = iter(self._usable([piece for sample in samples for piece in sample]))
            for point, sample in zip(points, samples, strict=True):
                if all([next(likely) for _ in sample]) and all(
                    self._usable(
                        [
                            p
                            for part in self.needs_checkpoints
                            for p in checkpoint_entries(point, part)
                        ]
                    )
                ):
                    return point.position
        return 0

    def _usable(self, pieces: Sequence[EntryRef]) -> list[bool]:
        return self._there([piece.key for piece in pieces], [piece.stamp for piece in pieces])

    def _there(self, keys: Sequence[bytes], stamps: Sequence[int]) -> list[bool]:
        found = zip(keys, self._find(keys, stamps) if keys else (), strict=True)
        return [there and key not in self._shunned for key, there in found]

    def _search_chunks(self, lookup: Lookup) -> None:
        chain = lookup.chain
        whole, step = chain.prefix(chain.tokens), 1  # most misses show in the first chunk
        while lookup.found < chain.tokens and not lookup.done.is_set():
            first = lookup.found // CHUNK_TOKENS
            chunks = range(first, min(first + step, len(whole.hashes)))
            count = [*self._held([(whole, chunk) for chunk in chunks], self._parts), False].index(
                False
            )
            if count:
                lookup.found = min((first + count) * CHUNK_TOKENS, chain.tokens)
                lookup.deadline = time.monotonic() + self._timeout
            if count < len(chunks):
                if not lookup.expected:
                    lookup.found = self._tail(chain, first + count)
                return
            step = KEYS_PER_CALL // max(len(self._parts), 1) + 1

    def _tail(self, chain: HashChain, chunk: int) -> int:
        """The end of the longest piece of `chunk` that was the end of another prompt."""
        start = chunk * CHUNK_TOKENS
        stops = range(start + TAIL_STEP, min(start + CHUNK_TOKENS, chain.tokens), TAIL_STEP)
        tails = [(chain.prefix(stop), chunk) for stop in reversed(stops)]
        for tail, likely in zip(tails, self._held(tails, self._parts[:1]), strict=True):
            if likely and all(self._held([tail], self._parts[1:])):
                return tail[0].tokens
        return start

    def _held(self, chunks: Sequence[tuple[Prefix, int]], parts: Sequence[bytes]) -> list[bool]:
        keys = [prefix.key(chunk, part) for prefix, chunk in chunks for part in parts]
        stamps = [prefix.chunk_stamp(chunk) for prefix, chunk in chunks for _ in parts]
        usable, size = self._there(keys, stamps), len(parts)
        return [all(usable[i * size : (i + 1) * size]) for i in range(len(chunks))]

    def _find(self, keys: Sequence[bytes], stamps: Sequence[int]) -> list[bool]:
        self._called_at = time.monotonic()
        try:
            return self._store.find(keys, stamps)
        finally:
            self._called_at = math.inf
