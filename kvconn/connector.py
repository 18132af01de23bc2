"""One rank's Connector, which is the same in every engine. vLLM's adapter calls it in each worker.

The Connector serves the cache to decoders, fills it from prefillers or a store, and saves it to a
store. Each load goes to the hand-off (handoff/session/) or to the store (store/worker.py),
according to its grant. Both report into one queue, which `poll` empties.
"""

import os
import queue
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from threading import TIMEOUT_MAX
from typing import Any, Self

from kvconn.cache.tensors import KVCache
from kvconn.config.options import STORE, Options
from kvconn.config.secret import NO_SECRET
from kvconn.copy import make_copier
from kvconn.copy.base import Fence
from kvconn.errors import Cause, Failure
from kvconn.handoff.protocol.streams import StreamStep
from kvconn.handoff.protocol.tickets import Ticket
from kvconn.handoff.session import PeerJob, Sessions
from kvconn.handoff.transports.registry import Transports
from kvconn.loads import STOPPED, Grant, Load, Result
from kvconn.rank import Rank
from kvconn.store.keys import Prefix
from kvconn.store.reader import StoreJob
from kvconn.store.save import Save
from kvconn.store.tiers import Series
from kvconn.store.worker import StoreWork, unsaved
from kvconn.tracing import span

_LONGEST_WAIT_SECONDS = TIMEOUT_MAX / 2  # A queue refuses a timeout that could overflow its clock.

_NO_STORE = Failure("this rank has no store")
_NO_SECRET = Failure(NO_SECRET, Cause.SECRET)
_NOT_STARTED = Failure("a step ended before its saves began")


@dataclass(frozen=True)
class Step:
    """What a scheduler asks of its ranks in one step."""

    loads: Sequence[Load] = ()
    saves: Sequence[Save] = ()
    # The rest serves the vLLM adapter, and is not part of the public interface.
    streams: Sequence[StreamStep] = ()  # What this step writes of unfinished leases.
    ended_streams: Sequence[bytes] = ()  # The leases that have ended, or whose prefills have.
    # The previous step may still be running, but uses none of the blocks that these loads write.
    overlaps_previous: bool = False


class Connector:
    """One rank's cache, transports, sessions and store. The thread that runs the model owns it.

    In each step the engine calls `bind`, `start_loads`, `start_saves`, `poll`, `poll_saves` and
    `clear`. It may skip `bind`, as in a graph capture. The other calls then start nothing, allocate
    nothing on the GPU and raise nothing. Loads and saves outlive their step, and each is reported
    exactly once.

        State      Call      Next state  New loads and saves
        ---------  --------  ----------  ---------------------------
        running    suspend   suspended   are reported as failed
        suspended  resume    running     run
        either     close     closed      make `bind` raise
    """

    def __init__(
        self,
        cache: KVCache,
        parsed: Options | None = None,
        *,
        rank: int = 0,
        serve: bool = True,
        **options: Any,
    ) -> None:
        settings = parsed or Options.parse(options)
        # This can raise, so it comes before anything that needs closing.
        secret = _read_secret(settings, serve)
        self._has_secret = secret is not None
        secret = secret or os.urandom(32)  # With a random one, no peer could ever be accepted.
        self.cache = cache
        self._store: StoreWork | None = None
        store_name = b""
        with ExitStack() as stack:
            copier = stack.enter_context(closing(make_copier(cache.device)))
            self._rank = Rank(
                cache=cache.spec, copier=copier, secret=secret, options=settings, tensors=cache
            )
            self.transports = stack.enter_context(closing(Transports(self._rank, serve)))
            if settings.store:
                store_name = os.urandom(16)
                self._store = stack.enter_context(closing(StoreWork(self._rank, store_name)))
            self._resources = stack.pop_all()
        self.endpoint = self.transports.endpoint._replace(store_name=store_name)

        self._load_results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self._save_results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self._sessions = Sessions(self._rank, self.transports, rank, self._load_results)
        self._progress = self.transports.progress
        self._bound = False
        self._previous_fence: Fence | None = None  # It marks where the previous step began.
        self._unstarted_loads: list[PeerJob | StoreJob] = []
        self._unstarted_saves: list[Save] = []
        self._running = True
        self._closed = False

    @property
    def bound(self) -> bool:
        """Whether a step is between its `bind` and its `clear`."""
        return self._bound

    def bind(self, step: Step) -> None:
        """Begin a step. Its loads write only after the work now on the current stream has ended."""
        if self._bound:
            raise RuntimeError("a step is already bound; call clear first")
        if self._closed and (step.loads or step.saves):
            raise RuntimeError("this Connector is closed")
        for save in step.saves:
            if self._store is None or not isinstance(save, Save):
                raise ValueError("saves come from Prefixes.save, and need the option store")
        if fence := self._record_fence(step):
            self._unstarted_loads = [_make_job(load, fence) for load in step.loads]
        self._unstarted_saves = list(step.saves)
        self._progress.bind(step.streams if self._running else (), step.ended_streams)
        self._bound = True

    def start_loads(self) -> None:
        """Start the bound step's loads. This waits for neither the GPU nor a peer."""
        while self._unstarted_loads:
            job = self._unstarted_loads.pop(0)
            if isinstance(job, PeerJob) and not self._has_secret:
                self._load_results.put(job.failed(_NO_SECRET))
            elif isinstance(job, PeerJob):
                self._sessions.start(job)
            elif self._store is None:
                self._load_results.put(job.failed(_NO_STORE))
            elif not self._running:
                self._load_results.put(job.failed(STOPPED))
            else:
                self._store.load(job, self._load_results.put)

    def poll(self, timeout: float | None = 0) -> list[Result]:
        """Return the loads that have ended, after waiting up to `timeout` for the first."""
        if timeout == 0:
            self._sessions.poll(0)
            return _take_results(self._load_results, 0)
        with span("wait"):
            seconds = _wait_seconds(timeout)
            deadline = time.monotonic() + seconds
            self._sessions.poll(seconds)
            return _take_results(self._load_results, deadline - time.monotonic())

    def cancel(self, request_id: str) -> None:
        """Cut short a started load from a prefiller. This is not public.

        The load may go on writing until `poll` has returned its Result, as any other does.
        """
        self._sessions.cancel(request_id)

    def layer_written(self, name: str) -> None:
        """Note that the bound step's KV of one layer is queued on the current stream.

        This only lets decoders read sooner, so an engine may skip it for any layer.
        """
        self._progress.layer_written(name)

    def step_written(self) -> None:
        """Note that all of the bound step's KV is queued on the current stream."""
        self._progress.step_written()

    def start_saves(self) -> None:
        """Start the bound step's saves. They wait for the work now on the current stream."""
        if self._unstarted_saves and self._store and self._running:
            fence = self._rank.copier.fence()
            while self._unstarted_saves:
                save = self._unstarted_saves.pop(0)
                self._store.save(save, fence, self._save_results.put)

    def poll_saves(self, timeout: float | None = 0) -> list[Result]:
        """Return the saves that have ended, after waiting up to `timeout` for the first."""
        return _take_results(self._save_results, _wait_seconds(timeout))

    def take_tier_counts(self) -> dict[Series, int]:
        """Return what the store's tiers did since the last call. This is not public."""
        return self._store.tiers.take_counts() if self._store else {}

    def clear(self) -> None:
        """End the step, leaving nothing unreported.

        Loads that were not started start now. Saves that were not started fail, because their KV
        may never have been computed.
        """
        self.start_loads()
        while self._unstarted_saves:
            save = self._unstarted_saves.pop(0)
            failure = _NOT_STARTED if self._running else STOPPED
            self._save_results.put(unsaved(save, failure))
        self._progress.clear()
        self._bound = False

    def synchronize(self) -> None:
        """Wait until the device has done the work that is now on the current stream."""
        self._rank.copier.fence().synchronize()

    def suspend(self) -> None:
        """Stop using the cache and serving it to peers, before the engine unmaps it to sleep."""
        if not self._running:
            return
        self._running = False
        self._previous_fence = None  # The engine may write to the cache as it wakes.
        if self._store:
            self._store.settle()
        self._sessions.stop()
        self.transports.pause()

    def resume(self) -> None:
        """Undo `suspend`, once the cache is back at the same addresses.

        Leases outlive a suspension. If the cache lost its content, close the Producer first.
        """
        if self._closed:
            raise RuntimeError("this Connector is closed")
        self.transports.resume()
        self._sessions.resume()
        self._running = True

    def close(self) -> None:
        """End all work and free everything. The polls still return the last results."""
        if self._closed:
            return
        self._closed = True
        self.suspend()
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _record_fence(self, step: Step) -> Fence | None:
        """Record a step's fence if it needs one, and return the fence that its loads wait for.

        Loads that overlap the previous step still wait for all that came before it. An engine may
        count a step as ended while its drafter is still writing. So a step that overlaps records a
        fence even if it has no loads, in case the next has some.
        """
        previous = self._previous_fence
        needs_fence = step.loads or step.overlaps_previous
        own = self._rank.copier.fence() if needs_fence else None
        self._previous_fence = own
        return previous if previous and step.overlaps_previous else own


def _read_secret(settings: Options, serve: bool) -> bytes | None:
    """Return the secret. A rank that has a store and does not listen can do without one."""
    listens = serve and settings.backend != STORE
    if settings.store and not listens:
        return settings.secret_if_available()
    return settings.secret


def _make_job(load: Load, fence: Fence) -> PeerJob | StoreJob:
    if isinstance(load.grant, Grant):
        source = load.grant.source
        if isinstance(source, Ticket):
            return PeerJob(load, fence, source)
        if isinstance(source, Prefix):
            return StoreJob(load, fence, source)
    raise ValueError("a Load needs the Grant that Consumer.grant or Prefixes.grant returned")


def _wait_seconds(timeout: float | None) -> float:
    if timeout is None:
        return _LONGEST_WAIT_SECONDS
    return min(timeout, _LONGEST_WAIT_SECONDS)


def _take_results(results: queue.SimpleQueue[Result], seconds: float) -> list[Result]:
    """Empty the queue, after waiting up to `seconds` for it to hold something."""
    taken = []
    if seconds > 0 and results.empty():
        with suppress(queue.Empty):
            taken.append(results.get(timeout=seconds))
    while not results.empty():
        taken.append(results.get())
    return taken
