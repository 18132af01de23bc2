"""The one way to reach a tier of a store: calls, deadlines, health, the deny-list and warnings.

A storage backend only keeps bytes, and any call to it may fail or hang. The client adds what every
user of a store needs on top of that. The scheduler's Prefixes, each rank's StoreWork and
SGLang's PageStore each have a client for each tier, and none of them sees the backend behind it.

A client is in one of four states. In all but the first, `outage` gives the reason, and callers
treat the store as empty without calling it.

    State     Event                                          Next state
    up        a caller reports a failure with `mark_down`    down
    up        a call in `watch` is silent for `timeout` / 4  stalled
    up        a call in `watch` has run for `timeout`        stalled
    stalled   that call moves in time, or ends               up
    stalled   a caller reports a failure with `mark_down`    down
    down      a probe, sent twice a second, is answered      up
    any       `close`                                        closed

With one tier, a StoreWork never marks its client down. It reports each failure in a Result, and the
scheduler's client gives the warning. That client also keeps the deny-list, which holds the keys of
entries that cannot be loaded and were not deleted. Lookups treat those keys as absent for a while.
"""

import logging
import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from kvconn.config.options import Options
from kvconn.copy.memory import create_private_memory
from kvconn.errors import Cause, Failure, OutOfThreads
from kvconn.executor import start_thread
from kvconn.store.backends import open_store
from kvconn.store.backends.base import KEY_BYTES, timeout_message
from kvconn.store.backends.progress import Progress
from kvconn.store.calls import StoreThreads

log = logging.getLogger(__name__)

KEYS_PER_CALL = 256  # Callers split longer lists, so that no one call takes long.
PROBE_SECONDS = 0.5
WARN_SECONDS = 600
MAX_DENIED_KEYS = 1 << 16
# A denied entry may be repaired at any time, and only a load can tell. So lookups offer it again
# after this long. Each further failure doubles the time, up to the maximum.
DENY_SECONDS = 5
MAX_DENY_SECONDS = 600

CLOSED = Failure("it is closed")

# Each of these causes has a warning of its own. An outage shows as any of the other causes, often
# as several in a row, so those share one warning.
_WARNED_SEPARATELY = frozenset(
    {Cause.DAMAGED, Cause.EVICTED, Cause.LOCAL_LIMIT, Cause.NO_ROOM, Cause.STORE_SLOW}
)
_OUTAGE = Cause.CONNECTION
_REFUSED_SAVE = Cause.OTHER


class _Denial(NamedTuple):
    """How long lookups pass over an entry."""

    until: float
    seconds: float


class _WatchedCall(Progress):
    """A call that the lookup thread makes itself, and the times by which others judge it."""

    def __init__(self) -> None:
        super().__init__()
        self.began = time.monotonic()
        self.moved_at = self.began

    def step(self) -> None:
        self.moved_at = time.monotonic()


class StoreClient:
    """A storage backend, the threads that call it, and what is known of its health.

    Any thread may use it. `moves_kv` says that this process loads and saves, and so may contribute
    memory to the store. With `warn_each_outage`, an outage that follows a recovery gets a warning
    at once. Set it only if `find`, which the probe also calls, is the only call that can mark the
    store down. Otherwise a store that answers probes but refuses reads would flood the log.
    """

    def __init__(
        self, options: Options, *, moves_kv: bool = False, warn_each_outage: bool = False
    ) -> None:
        self.options = options
        self._warn_each_outage = warn_each_outage
        self._backend = open_store(options, moves_kv=moves_kv)
        self.batched = self._backend.batched
        self.direct = self._backend.direct
        self._threads: list[StoreThreads] = []
        self._closed = threading.Event()
        self._lock = threading.Lock()  # Guards changes to the failure and to the deny-list.
        self._failure: Failure | None = None  # Set while the store is down.
        self._watched: _WatchedCall | None = None
        self._denied: dict[bytes, _Denial] = {}  # The oldest comes first.
        self._warned_at: dict[Cause, float] = {}

    def close(self) -> None:
        """Close the store. This does not wait for calls that hang."""
        self._closed.set()
        for threads in self._threads:
            threads.close()
        self._backend.close()

    # Calls to the store. Each runs on the calling thread, may hang, and may raise StoreError.

    def find(self, keys: Sequence[bytes], access_times: Sequence[int]) -> list[bool]:
        """Return which keys are in the store, and record that those were wanted."""
        return self._backend.find(keys, access_times)

    def find_usable(self, keys: Sequence[bytes], access_times: Sequence[int]) -> list[bool]:
        """Like `find`, but a key on the deny-list counts as absent."""
        found = self.find(keys, access_times)
        if not self._denied:
            return found
        return [self._is_usable(key, there) for key, there in zip(keys, found, strict=True)]

    def get(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[int | None]:
        """Read each entry into its buffer, and return its size, or None if it is absent."""
        return self._backend.get(keys, buffers)

    def put(
        self, keys: Sequence[bytes], values: Sequence[memoryview], access_times: Sequence[int]
    ) -> None:
        self._backend.put(keys, values, access_times)

    def delete(self, keys: Sequence[bytes]) -> None:
        self._backend.delete(keys)

    def entries(self) -> Iterator[tuple[bytes, int]]:
        """List the key and size of every entry. Each step of the iterator may hang."""
        return self._backend.entries()

    def probe(self) -> None:
        """Make the cheapest call there is. It connects to the store if that is still to do."""
        self.find([bytes(KEY_BYTES)], [0])

    # Threads and memory for those calls.

    def add_threads(self, count: int, timeout: float | None = None) -> StoreThreads:
        """Return threads for calls that may hang. They end when the client closes.

        Each kind of work takes threads of its own, so that no load waits behind a save. A call
        may be silent for `timeout`, which is that of the options unless it is given.
        """
        threads = StoreThreads(count, timeout or self.options.timeout)
        self._threads.append(threads)
        return threads

    def allocate_slots(
        self, count: int, size: int, others: Iterable["StoreClient"] = ()
    ) -> list[memoryview]:
        """Return `count` adjoining buffers of `size` bytes, for use with `get` and `put`.

        Nothing frees them explicitly, since a call that was given up may still use one. The memory
        goes when its last view does. The clients of `others` may use the buffers too.
        """
        view = memoryview(create_private_memory(count * size))
        for client in (self, *others):
            client._backend.pin(view)
        return [view[start : start + size] for start in range(0, count * size, size)]

    # Health.

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Let other threads see, through `outage`, if the call made inside hangs.

        A thread that calls the store itself cannot time the call out, so it uses this instead.
        One thread at a time may use it.
        """
        self._watched = _WatchedCall()
        try:
            with self._watched.tracking():
                yield
        finally:
            self._watched = None

    def outage(self) -> Failure | None:
        """Return why the store cannot be used just now, or None if it is up."""
        if self._closed.is_set():
            return CLOSED
        if failure := self._failure:
            return failure
        watched = self._watched
        if watched is None:
            return None
        now = time.monotonic()
        timeout = self.options.timeout
        # A hit saves only a prefill, so a request should not wait a whole timeout for one.
        if now - watched.moved_at > timeout / 4:
            return Failure(timeout_message(timeout / 4), Cause.TIMEOUT)
        if now - watched.began > timeout:
            return Failure(f"it is too slow: a lookup took over {timeout:g} s", Cause.STORE_SLOW)
        return None

    def mark_down(self, failure: Failure) -> None:
        """Leave the store alone until it answers a probe."""
        with self._lock:
            if self._failure is None:
                try:
                    start_thread("kvconn-probe", self._probe_until_up)
                except OutOfThreads:
                    self.warn(failure)
                    return  # The next call must serve as the probe.
            self._failure = failure

    def _probe_until_up(self) -> None:
        while not self._closed.wait(PROBE_SECONDS):
            try:
                self.probe()
            except Exception as error:
                self.mark_down(Failure.of(error))
            else:
                self._mark_up()
                return

    def _mark_up(self) -> None:
        with self._lock:
            self._failure = None
        if self._warn_each_outage:
            self._warned_at.pop(_OUTAGE, None)
        log.info("kvconn: the store %s is back", self.options.store)

    def warn(self, failure: Failure, *, still_readable: bool = False) -> None:
        """Log a failure, unless one of its kind was logged in the last ten minutes.

        A refused save may leave the store `still_readable`. Its warning then hides no outage's.
        """
        if failure.cause in _WARNED_SEPARATELY:
            kind = failure.cause
        elif still_readable:
            kind = _REFUSED_SAVE
        else:
            kind = _OUTAGE
        now = time.monotonic()
        if now - self._warned_at.get(kind, -math.inf) > WARN_SECONDS:
            self._warned_at[kind] = now
            log.warning("kvconn: the store %s is degraded: %s", self.options.store, failure.message)

    # The deny-list.

    def deny(self, keys: Iterable[bytes]) -> None:
        """Make lookups skip these entries, which cannot be loaded and were not deleted."""
        now = time.monotonic()
        with self._lock:
            for key in keys:
                last = self._denied.get(key)
                if last and now < last.until:
                    continue  # Several ranks or loads have met the entry at once.
                seconds = min(2 * last.seconds, MAX_DENY_SECONDS) if last else DENY_SECONDS
                self._denied[key] = _Denial(now + seconds, seconds)
            while len(self._denied) > MAX_DENIED_KEYS:
                oldest = next(iter(self._denied))
                del self._denied[oldest]

    def clear_deny_list(self) -> None:
        with self._lock:
            self._denied.clear()

    def _is_usable(self, key: bytes, is_stored: bool) -> bool:
        denial = self._denied.get(key)
        if denial is None:
            return is_stored
        if is_stored:
            return time.monotonic() > denial.until
        with self._lock:  # The bad entry is gone, so the next one under its key is a new one.
            self._denied.pop(key, None)
        return False
