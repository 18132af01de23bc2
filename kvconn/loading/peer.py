"""The thread for one prefiller. It does all that may wait, so no peer holds up another."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

from kvconn.backends.base import Rank
from kvconn.backends.link import HungUp
from kvconn.control import ControlClient
from kvconn.errors import TransferError
from kvconn.loading.jobs import PeerJob, Result
from kvconn.loading.source import Source
from kvconn.protocol.messages import Engine, silent
from kvconn.spans import span

log = logging.getLogger(__name__)

IDLE_CHECK_SECONDS = 0.5

Connect = Callable[[Engine, str], Source]


class Peer:
    def __init__(
        self, rank: Rank, connect: Connect, report: Callable[[Result], None], first: PeerJob
    ) -> None:
        self._rank, self._connect, self._report = rank, connect, report
        self._engine: Engine | None = None
        self.source: Source | None = None
        self._control = ControlClient(rank.secret)
        self._jobs: queue.SimpleQueue[PeerJob | None] = queue.SimpleQueue()
        self._jobs.put(first)
        self._lock, self._accepting = threading.Lock(), True
        self.thread = threading.Thread(target=self._work, name="kvconn-load", daemon=True)
        self.thread.start()

    def submit(self, job: PeerJob) -> bool:
        """False if the thread has retired, as it does once its prefiller is gone."""
        with self._lock:
            if self._accepting:
                self._jobs.put(job)
            return self._accepting

    def stop(self) -> None:
        """Let the load in flight end, and fail those that wait."""
        with self._lock:
            self._accepting = False
            self._jobs.put(None)

    def _work(self) -> None:
        with closing(self._control):
            try:
                while job := self._next():
                    self._report(self._attempt(job))
            finally:
                self._disconnect()

    def _next(self) -> PeerJob | None:
        while True:
            try:
                return self._jobs.get(timeout=IDLE_CHECK_SECONDS)
            except queue.Empty:
                # Unmapping a dead peer's cache lets its replacement have the memory.
                with self._lock:
                    if self._jobs.empty() and not (self.source and self.source.alive()):
                        self._accepting = False
                        return None

    def _attempt(self, job: PeerJob) -> Result:
        if not self._accepting:
            return job.failed("the connector is closing")
        began, timeout = time.monotonic(), self._rank.options.timeout
        try:
            return self._load(job)
        except TimeoutError as error:
            cause = silent(job.ticket.address, timeout)
            cause += f": {error}" if error.args else ""
        except Exception as error:
            if not isinstance(error, TransferError | OSError | ValueError):
                log.exception("kvconn: a load failed unexpectedly")
            cause = str(error) or repr(error)
        if time.monotonic() - began >= timeout:  # each that waits would take as long again
            for _ in range(self._jobs.qsize()):
                if waiting := self._jobs.get():
                    self._report(waiting.failed(cause))
                else:
                    self._jobs.put(None)
        return job.failed(cause)

    def _load(self, job: PeerJob) -> Result:
        if self.source and self.source.alive():
            # A connection can end unseen while it is idle, so a hang-up earns one new one.
            with suppress(HungUp):
                return self._read(self.source, job)
        self._disconnect()
        self._engine = self._engine or self._check(job, describe=True)
        if self._engine is None:
            raise TransferError("the prefiller did not describe itself")
        with span("connect", job.request_id):
            self.source = self._connect(self._engine, job.ticket.address)
        return self._read(self.source, job)

    def _read(self, source: Source, job: PeerJob) -> Result:
        try:
            source.read(job)
        except BaseException:
            self._disconnect()
            raise
        if not source.holds(job):
            if source.mapped and not source.alive():
                raise HungUp
            with span("confirm", job.request_id):
                self._check(job)
        return source.result(job)

    def _check(self, job: PeerJob, describe: bool = False) -> Engine | None:
        ticket, timeout = job.ticket, self._rank.options.timeout
        return self._control.check(ticket.address, ticket.lease, timeout, describe).engine

    def _disconnect(self) -> None:
        source, self.source = self.source, None
        if source:
            source.close()
