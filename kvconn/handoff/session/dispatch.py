"""The model thread's part in loads from prefillers, which never waits for a peer."""

import queue
import time
from collections import deque
from functools import partial
from weakref import WeakValueDictionary

from kvconn.config.options import STORE
from kvconn.handoff.control import shared_context
from kvconn.handoff.protocol.loading import CopyFrom, Done
from kvconn.handoff.session.following import Following
from kvconn.handoff.session.jobs import PeerJob
from kvconn.handoff.session.pool import SessionPool
from kvconn.handoff.session.source import POLL_SECONDS, Source
from kvconn.handoff.session.turns import RunningLoad, Session, SlowLinkWarning
from kvconn.handoff.transports.base import Transfer
from kvconn.handoff.transports.registry import Transports
from kvconn.loads import STOPPED, Result
from kvconn.rank import Rank

SPIN_SECONDS = 0.002  # Most queued copies end within this, and sooner than a sleep would.


class Sessions:
    """A rank's sessions, and the copies that it has queued. The model's thread owns it."""

    def __init__(
        self, rank: Rank, transports: Transports, index: int, results: queue.SimpleQueue[Result]
    ) -> None:
        if rank.options.backend != STORE:
            shared_context()  # Its threads start now, since a limit is more likely to strike later.
        self._rank = rank
        self._results = results
        self._following = Following(rank)
        connect = partial(Source.connect, rank, transports, index)
        self._new_session = partial(Session, rank, connect, self._following, SlowLinkWarning())
        self._pool = SessionPool(self._new_session, self._following, results.put)
        self._queued: deque[tuple[RunningLoad, Transfer]] = deque()  # Copies on the device.
        self._jobs = WeakValueDictionary[str, PeerJob]()  # By request.
        self._stopped = False

    def start(self, job: PeerJob) -> None:
        """Start a load without waiting. Its result will appear in `results`."""
        if self._stopped:
            self._results.put(job.failed(STOPPED))
            return
        try:
            session = self._pool.session_for(job.ticket.engine)
        except Exception as error:  # The process is out of threads, descriptors or memory.
            self._results.put(job.failed_with(error, self._rank.options.timeout))
            return
        self._jobs[job.request_id] = job
        steps = session.rules.load(job.request_id, job.ticket)
        self._dispatch(RunningLoad(job, session, steps, next(steps)))

    def cancel(self, request_id: str) -> None:
        """Let a request's load end as soon as nothing of it is in flight."""
        job = self._jobs.get(request_id)
        if job:
            self._pool.cancel(job)

    def poll(self, timeout: float) -> None:
        """Finish the queued copies that have ended.

        While copies are in flight and `results` is empty, go on polling for up to `timeout`.
        """
        if not self._queued:
            return
        began = time.monotonic()
        self._collect()
        while self._queued and self._results.empty():
            waited = time.monotonic() - began
            if waited >= timeout:
                return
            if waited > SPIN_SECONDS:
                time.sleep(POLL_SECONDS)
            self._collect()

    def stop(self) -> None:
        """Return once every load is reported and every session has ended. New loads then fail."""
        self._stopped = True
        self._rank.copier.drain()
        self._collect()
        self._pool.close()

    def resume(self) -> None:
        if self._stopped:
            self._pool = SessionPool(self._new_session, self._following, self._results.put)
            self._stopped = False

    def _dispatch(self, load: RunningLoad) -> None:
        """Do the load's next action if it cannot wait, or else pass the load to the pool."""
        action = load.action
        if isinstance(action, Done):
            self._results.put(action.source.result(load.job))
        elif isinstance(action, CopyFrom) and action.on_model_thread:
            try:
                copy = action.source.submit(load.job)
            except Exception as error:
                self._advance(load, error)
            else:
                self._queued.append((load, copy))
        elif self._stopped:
            self._results.put(load.job.failed(STOPPED))
        elif not self._pool.submit(load):
            self.start(load.job)  # The session has just ended, so a new one starts afresh.

    def _collect(self) -> None:
        # Queued copies end in order, so only the oldest is polled.
        while self._queued:
            load, copy = self._queued[0]
            error = None
            try:
                if not copy.poll():
                    return
            except Exception as raised:
                error = raised
            self._queued.popleft()
            self._advance(load, error)

    def _advance(self, load: RunningLoad, error: Exception | None) -> None:
        """Resume a load whose copy has ended, or has failed with `error`."""
        try:
            load.action = next(load.steps) if error is None else load.steps.throw(error)
        except Exception as raised:
            self._results.put(load.job.failed_with(raised, self._rank.options.timeout))
        else:
            self._dispatch(load)
