"""The threads that run lookups, and the way of a lookup through the tiers.

Each tier has a queue. A lookup starts in the nearest tier's, and goes on to the next only if part
of its prompt is still missing. There it searches all the tiers so far together. So a far tier never
holds up a lookup that nearer ones answer in full.

A short search of a nearest tier on tmpfs skips the queue, and runs on the scheduler's thread. It
waits for nothing and needs the GIL throughout, so on another thread it would only take longer.

A hand-off may arrive in any tier, so its lookup waits in every queue at once.

    State     Event                                                      Next state
    queued    the whole prompt is found, or no tier is left              done
    queued    part is missing, or the tier is down or passed over        queued, for the next tier
    queued    part is missing, but a prefiller is still storing it       waiting
    waiting   a later search finds the whole prompt                      done
    any       `timeout` passes with no new entry found                   done
    any       every tier has an outage, or the request is released       done
"""

import math
import queue
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from kvconn.errors import Failure
from kvconn.executor import start_thread
from kvconn.store.calls import as_store_error
from kvconn.store.keys import HeadShard
from kvconn.store.search import CONCURRENT_LOOKUPS, Lookup, Search, TierFinder
from kvconn.store.speeds import Speeds
from kvconn.store.tiers import Series, Tiers
from kvconn.tracing import span

POLL_SECONDS = 0.002

# After searching again for its waiting lookups, a thread rests this many times as long as that
# took. It shares the GIL with the engine, and many lookups may be waiting.
REST_FACTOR = 4


class Lookups:
    """Each tier's finder and queue. The scheduler's thread submits to it."""

    def __init__(self, tiers: Tiers, speeds: Speeds, shards: Sequence[HeadShard]) -> None:
        self._tiers = tiers
        self._speeds = speeds
        self._shards = shards
        self._finders = [TierFinder(tiers, tier) for tier in range(len(tiers.clients))]
        self._queues = [_SearchQueue(partial(self._advance, finder)) for finder in self._finders]
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for finder, searches in zip(self._finders, self._queues, strict=True):
                searches.start(CONCURRENT_LOOKUPS if finder.distant else 1, finder.connect)
            on_failure.pop_all()

    def submit(self, lookup: Lookup) -> None:
        if self._tiers.outage():
            lookup.done.set()
        elif lookup.hand_off:
            for tier, searches in enumerate(self._queues):
                search = self._new_search(lookup)
                search.finders += self._finders[: tier + 1]
                searches.put(search)
        else:
            self._pass_on(self._new_search(lookup), first_tier=0)

    def close(self) -> None:
        for searches in self._queues:
            searches.close()

    def _new_search(self, lookup: Lookup) -> Search:
        return Search(lookup, self._shards, self._tiers.options.timeout)

    def _pass_on(self, search: Search, first_tier: int) -> None:
        """Give a search to the next tier that is worth asking, or else end its lookup."""
        asks_all = not self._tiers.options.store_skip_slow
        for finder in self._finders[first_tier:]:
            if finder.client.outage():
                continue
            if asks_all or self._speeds.is_worth_asking(finder.tier, search.missing_tokens()):
                search.finders.append(finder)
                if finder.tier == 0 and finder.client.direct and search.is_short():
                    self._advance(finder, search)
                else:
                    self._queues[finder.tier].put(search)
                return
            search.lookup.passed_over = True
            self._tiers.count(Series("skips", finder.tier))
        search.lookup.done.set()

    def _advance(self, finder: TierFinder, search: Search) -> bool:
        """Search once more, and return whether the search is finished with this finder's queue."""
        lookup = search.lookup
        if not lookup.done.is_set() and not finder.client.outage():
            self._run(finder, search)
        overdue = time.monotonic() > lookup.deadline
        if lookup.done.is_set() or not search.missing_tokens() or overdue or self._tiers.outage():
            lookup.done.set()
        elif lookup.hand_off:
            return False
        else:
            self._pass_on(search, finder.tier + 1)
        return True

    def _run(self, finder: TierFinder, search: Search) -> None:
        lookup = search.lookup
        hit_before = lookup.hit
        began = time.monotonic()
        try:
            with span("lookup"):
                search.run()
        except Exception as error:  # Any failure counts as an outage, so that the thread lives on.
            finder.client.mark_down(Failure.of(as_store_error(error)))
        if self._tiers.several and not lookup.hand_off and not finder.client.direct:
            seconds = time.monotonic() - began
            self._speeds.note_lookup(finder.tier, seconds, missed=lookup.hit is hit_before)


class _SearchQueue:
    """One tier's queue, and the threads `kvconn-lookup` that serve it. Any thread may add to it.

    Each thread is a loop and not an Executor's, because it must wake both for a new search and
    when its waiting ones are due again. `advance` returns whether a search need not wait.
    """

    def __init__(self, advance: Callable[[Search], bool]) -> None:
        self._advance = advance
        self._queue: queue.SimpleQueue[Search | None] = queue.SimpleQueue()  # None ends a thread.
        self._thread_count = 0

    def start(self, threads: int, connect: Callable[[], None]) -> None:
        """Start the threads. The first of them begins with a call to `connect`."""
        for number in range(threads):
            start_thread("kvconn-lookup", self._run, None if number else connect)
            self._thread_count += 1

    def put(self, search: Search) -> None:
        self._queue.put(search)

    def close(self) -> None:
        for _ in range(self._thread_count):
            self._queue.put(None)

    def _run(self, connect: Callable[[], None] | None) -> None:
        if connect:
            connect()
        waiting: list[Search] = []
        poll_at = math.inf
        while True:
            began = time.monotonic()
            if began >= poll_at:
                waiting = [search for search in waiting if not self._advance(search)]
                now = time.monotonic()
                rest = max(POLL_SECONDS, REST_FACTOR * (now - began))
                poll_at = now + rest if waiting else math.inf
            timeout = max(poll_at - time.monotonic(), 0) if waiting else None
            try:
                search = self._queue.get(timeout=timeout)
            except queue.Empty:
                continue
            if search is None:
                return
            if not self._advance(search):
                waiting.append(search)
                poll_at = min(poll_at, time.monotonic() + POLL_SECONDS)
