"""The threads and the descriptors that all of a rank's sessions share.

    State    Meaning                             Left when
    -------  ----------------------------------  ---------------------------------------------------
    idle     It has no loads.                    A load comes, or it is to be disconnected.
    ready    Its loads wait for a thread.        A thread is free, or it is to be disconnected.
    busy     A thread runs one turn of one of    That ends. It is then ready if it has loads, idle
             its loads, or disconnects it.       if it has a source, and otherwise forgotten.

A load that waits for a prefill's progress is set aside, and so does not make its session ready.
The session is not forgotten meanwhile.

A session is disconnected once its prefiller is gone, once it has been idle for IDLE_SECONDS, or
when another session needs its descriptors.

A frozen prefiller keeps a thread waiting until the timeout. If no turn ends for STALL_SECONDS, all
the turns that are running count as stalled, and the pool grows to twice their number. So a few
threads serve any number of sound prefillers, and frozen ones cannot take them all.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from kvconn.errors import Cause, Failure
from kvconn.executor import Executor, return_freed_memory, start_thread
from kvconn.handoff import control
from kvconn.handoff.limits import descriptor_budget
from kvconn.handoff.protocol.loading import AwaitProgress
from kvconn.handoff.protocol.sharing import SLICE_SECONDS
from kvconn.handoff.session.following import Following
from kvconn.handoff.session.jobs import PeerJob
from kvconn.handoff.session.turns import RunningLoad, Session
from kvconn.loads import Result

log = logging.getLogger(__name__)

THREADS = 10
MAX_THREADS = 256
STALL_SECONDS = 0.35  # This is longer than a slice.
WATCH_SECONDS = 0.2
# A dead prefiller's sockets cost little, so there is no hurry to check on hundreds of those.
WATCHES_PER_FULL_CHECK = 10
DESCRIPTOR_SHARE = 1 / 4  # The part of `ulimit -n` that sessions may keep between their turns.

_CLOSING = Failure("the connector is closing", Cause.CONNECTION)


class SessionPool:
    """A rank's sessions, and the threads that serve them. The model's thread calls the methods.

    The `kvconn-load` threads run the turns. The thread `kvconn-watch` runs while there are
    sessions, and looks for stalled turns, dead prefillers and idle sessions.
    """

    def __init__(
        self,
        new_session: Callable[[], Session],
        following: Following,
        report: Callable[[Result], None],
    ) -> None:
        self._new_session = new_session
        self._following = following
        self._report = report
        self._executor = Executor("kvconn-load", MAX_THREADS)
        self._closed = threading.Event()
        self._lock = threading.Lock()  # It guards all that follows, and each session's loads.
        self._sessions: dict[bytes, Session] = {}  # By the engine id in tickets.
        self._ready: deque[Session] = deque()  # In the order of their turns.
        self._busy: set[Session] = set()
        self._stalled: set[Session] = set()  # These are busy too.
        self._workers = 0  # The calls of `_work` that have not returned.
        self._last_progress = 0.0
        self._watcher: threading.Thread | None = None

    def session_for(self, engine: bytes) -> Session:
        """Return a prefiller's session, which is made if there is none. A limit may raise."""
        session = self._sessions.get(engine)
        if session:
            session.last_used = time.monotonic()
            return session
        session = self._new_session()
        with self._lock:
            if self._watcher is None:
                self._watcher = start_thread("kvconn-watch", self._watch)
            self._sessions[engine] = session
        return session

    def submit(self, load: RunningLoad) -> bool:
        """Queue a load for its turn. Return False if its session has been forgotten."""
        session = load.session
        with self._lock:
            if self._sessions.get(load.job.ticket.engine) is not session:
                return False
            self._queue(load)
        return True

    def cancel(self, job: PeerJob) -> None:
        """Make a load fail at its next turn. If it waits for progress, that turn comes now."""
        with self._lock:
            job.cancelled = True
            session = self._sessions.get(job.ticket.engine)
            for load in session.waiting if session else ():
                if load.job is job and load.subscription:
                    self._following.wake_now(load.subscription)

    def close(self) -> None:
        """Let the running turns end, fail all other loads, and disconnect every session."""
        with self._lock:
            self._closed.set()
            watcher = self._watcher
        self._executor.close()
        self._executor.join()
        self._following.stop()
        if watcher:
            watcher.join()
        while self._sessions:
            _, session = self._sessions.popitem()
            self._fail_loads(session, _CLOSING)
            while session.waiting:
                self._report(session.waiting.pop().job.failed(_CLOSING))
            session.disconnect()

    def _queue(self, load: RunningLoad) -> None:
        """Let a load wait for its turn. The caller holds the lock."""
        session = load.session
        if not session.loads and session not in self._busy:
            self._ready.append(session)
        session.loads.add(load, load.job.tokens_left)
        self._add_workers()

    def _set_aside(self, load: RunningLoad) -> bool:
        """Let a load wait for progress, unless it need not. The caller holds the lock."""
        if not isinstance(load.action, AwaitProgress) or load.subscription is None:
            return False
        if load.job.cancelled:
            return False
        wake = partial(self._wake, load)
        if not self._following.wait(load.subscription, load.action.seconds, wake):
            return False
        load.session.waiting.add(load)
        return True

    def _wake(self, load: RunningLoad) -> None:
        with self._lock:
            load.session.waiting.remove(load)
            self._queue(load)

    def _end(self, load: RunningLoad, result: Result) -> None:
        if load.subscription:
            self._following.cancel(load.subscription)
        self._report(result)

    def _add_workers(self) -> None:
        """Give the ready sessions as many threads as are allowed. The caller holds the lock."""
        wanted = min(len(self._ready) + len(self._busy), self._allowed_workers())
        while self._ready and self._workers < wanted and not self._closed.is_set():
            if not self._workers:
                self._last_progress = time.monotonic()
            call = self._executor.submit(self._work)
            error = call.exception() if call.done() else None
            if error:  # There is no thread at all, and none can start.
                while self._ready:
                    self._fail_loads(self._ready.popleft(), Failure.of(error))
            else:
                self._workers += 1

    def _allowed_workers(self) -> int:
        return min(max(THREADS, 2 * len(self._stalled)), MAX_THREADS)

    def _fail_loads(self, session: Session, failure: Failure) -> None:
        for load in session.loads.take_all():
            self._end(load, load.job.failed(failure))

    def _work(self) -> None:
        while load := self._begin_turn():
            session = load.session
            began = time.monotonic()
            if session.rules.source is None:
                self._keep_within_share()
            result = session.take_turn(load, self._free_idle)
            with self._lock:
                now = time.monotonic()
                seconds = now - began
                leaves = result is not None or self._set_aside(load)
                session.loads.record(load, seconds, None if leaves else load.job.tokens_left)
                session.last_used = now
                self._last_progress = now
                # A new connection's first slices are short. If it waited after each, it might be
                # closed for another every time, and never get beyond them.
                goes_on = not leaves and seconds < SLICE_SECONDS / 2
                self._release(session, load.job.ticket.engine, goes_on)
            if result:
                self._end(load, result)

    def _begin_turn(self) -> RunningLoad | None:
        """Return the load whose turn is next, or None if this thread is no longer needed."""
        with self._lock:
            surplus = self._workers > self._allowed_workers()
            if surplus or not self._ready or self._closed.is_set():
                self._workers -= 1
                return None
            session = self._ready.popleft()
            self._busy.add(session)
            return session.loads.choose()

    def _release(self, session: Session, engine: bytes, goes_on: bool = False) -> None:
        """Move a session on from being busy. The caller holds the lock."""
        self._busy.remove(session)
        self._stalled.discard(session)
        if goes_on:
            self._ready.appendleft(session)
        elif session.loads:
            self._ready.append(session)
        elif not session.descriptors and not session.waiting:
            del self._sessions[engine]

    def _disconnect(self, engine: bytes, session: Session) -> None:
        """Disconnect a session, unless it has become busy or was forgotten since it was chosen."""
        with self._lock:
            if session in self._busy or self._sessions.get(engine) is not session:
                return
            self._busy.add(session)
            if session.loads:
                self._ready.remove(session)
        session.disconnect()  # This can wait for the GPU, so it is done without the lock.
        with self._lock:
            self._release(session, engine)
            self._add_workers()

    def _resting(self) -> list[tuple[bytes, Session]]:
        """Return the sessions that are not busy, each with its engine id."""
        with self._lock:
            return [entry for entry in self._sessions.items() if entry[1] not in self._busy]

    def _keep_within_share(self) -> None:
        """Disconnect the sessions that are least needed, while the rest hold too many sockets."""
        resting = self._resting()
        held = sum(session.descriptors for _, session in resting)
        excess = held - descriptor_budget() * DESCRIPTOR_SHARE
        for engine, session in sorted(resting, key=lambda entry: _need_for(entry[1])):
            if excess <= 0:
                return
            if session.descriptors:
                excess -= session.descriptors
                self._disconnect(engine, session)

    def _free_idle(self) -> bool:
        """Disconnect the sessions that connect again cheaply. Return whether there were any."""
        freed = False
        for engine, session in self._resting():
            if session.descriptors and not session.worth_keeping:
                self._disconnect(engine, session)
                freed = True
        return freed

    def _watch(self) -> None:
        watches = 0
        most_sessions = 0
        while not self._closed.wait(WATCH_SECONDS):
            watches += 1
            with self._lock:
                if not self._sessions:
                    self._watcher = None
                    break
                most_sessions = max(most_sessions, len(self._sessions))
            try:
                self._work_around_stalls()
                self._disconnect_unused(watches % WATCHES_PER_FULL_CHECK == 0)
            except Exception:  # The process may be out of memory for a while.
                log.exception("kvconn: could not check the connections to prefillers")
        if most_sessions > THREADS:  # This takes milliseconds, which only a large fleet repays.
            return_freed_memory()

    def _work_around_stalls(self) -> None:
        with self._lock:
            now = time.monotonic()
            if self._ready and now - self._last_progress >= STALL_SECONDS:
                self._stalled = set(self._busy)
                self._last_progress = now
                self._add_workers()

    def _disconnect_unused(self, full_check: bool) -> None:
        for engine, session in self._resting():
            with self._lock:  # No turn may use the session's sockets meanwhile.
                if session.loads or session.waiting or session in self._busy:
                    continue
                session.control.drop_idle()
                unused = _is_unused(session, full_check)
            if unused:
                self._disconnect(engine, session)


def _need_for(session: Session) -> tuple[bool, bool, float]:
    """Return a key that sorts first the session whose connections would be missed least."""
    return bool(session.loads or session.waiting), session.worth_keeping, session.last_used


def _is_unused(session: Session, full_check: bool) -> bool:
    """Return whether a session with no loads has lost its prefiller, or has idled long enough."""
    source = session.rules.source
    if source is None:
        return True
    # A mapping keeps a dead prefiller's GPU memory allocated, which its replacement needs.
    if (source.holds_memory or full_check) and not source.alive():
        return True
    idle_seconds = time.monotonic() - session.last_used
    return idle_seconds > control.IDLE_SECONDS and not source.worth_keeping
