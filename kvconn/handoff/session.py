"""A decoder rank's sessions, one for each prefiller that it loads from.

protocol/loading.py decides what each load does next, and this module does it:

- `Sessions` runs on the model's thread. It starts every load, and finishes those that never wait.
- A `Session` has one thread, `kvconn-load`, which does all the waiting for one prefiller. So a
  frozen prefiller holds up no load from another.
- A `Source` is a session's open connections, through which the bytes are copied.

A job is one rank's load. Every job is reported exactly once, and only when nothing more will be
written for it.
"""

import logging
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kvconn.cache.groups import GroupPair, group_pairs
from kvconn.cache.plan import used_blocks
from kvconn.cache.sharding import assign
from kvconn.cache.slots import token_bytes
from kvconn.copy.base import Copier, Fence
from kvconn.errors import Cause, Failure, TransferError
from kvconn.handoff.control import ControlClient
from kvconn.handoff.lease_table import LeaseTableView
from kvconn.handoff.protocol.loading import (
    Action,
    Ask,
    Connect,
    CopyFrom,
    Disconnect,
    Done,
    SessionRules,
    Steps,
)
from kvconn.handoff.protocol.messages import EngineDescription, LeaseReply, silent
from kvconn.handoff.protocol.tickets import Ticket
from kvconn.handoff.transports import nccl, shm
from kvconn.handoff.transports.base import Reader, RowRange, Transfer
from kvconn.handoff.transports.registry import Transports
from kvconn.loads import STOPPED, Load, LoadJob, Result
from kvconn.net.connection import HungUp
from kvconn.rank import Rank
from kvconn.tracing import span

log = logging.getLogger(__name__)

SPIN_SECONDS = 0.002  # Most queued copies end within this, and sooner than a sleep would.
POLL_SECONDS = 0.0002  # The sleep between polls of a copy on the device.
IDLE_CHECK_SECONDS = 0.5

_CLOSING = Failure("the connector is closing", Cause.CONNECTION)


class PeerJob(LoadJob):
    """A load from a prefiller, with its ticket and the prefiller's block tables."""

    def __init__(self, load: Load, fence: Fence, ticket: Ticket) -> None:
        super().__init__(load, fence)
        self.ticket = ticket
        self.source = [table.unpack() for table in ticket.tables]


@dataclass(slots=True)
class _RunningLoad:
    """A job and how far it has come. The thread that drives it owns it."""

    job: PeerJob
    session: "Session"
    steps: "Steps[Source, None]"
    action: "Action[Source]"  # What the steps yielded last.


class Sessions:
    """A rank's sessions, and the copies that it has queued. The model's thread owns it."""

    def __init__(
        self, rank: Rank, transports: Transports, index: int, results: queue.SimpleQueue[Result]
    ) -> None:
        self._rank = rank
        self._connect = partial(Source.connect, rank, transports, index)
        self._results = results
        self._sessions: dict[bytes, Session] = {}  # By the engine id in tickets.
        self._ending: list[Session] = []  # These take no loads, but their threads still run.
        self._queued: deque[tuple[_RunningLoad, Transfer]] = deque()  # Copies on the device.
        self._stopped = False

    def start(self, job: PeerJob) -> None:
        """Start a load without waiting. Its result will appear in `results`."""
        if self._stopped:
            self._results.put(job.failed(STOPPED))
            return
        session = self._sessions.get(job.ticket.engine)
        if session is None or not session.accepting:
            try:
                session = self._open_session(job.ticket.engine)
            except Exception as error:  # The process is out of threads or descriptors.
                self._results.put(job.failed(Failure(f"cannot start loading: {error}")))
                return
        steps = session.rules.load(job.request_id, job.ticket)
        self._dispatch(_RunningLoad(job, session, steps, next(steps)))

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
        sessions = [*self._sessions.values(), *self._ending]
        self._sessions = {}
        self._ending = []
        for session in sessions:
            session.stop()
        for session in sessions:
            session.thread.join()

    def resume(self) -> None:
        self._stopped = False

    def _open_session(self, engine: bytes) -> "Session":
        """Start a session, and forget those of prefillers that are gone."""
        for key, session in list(self._sessions.items()):
            if not session.accepting:
                del self._sessions[key]
                self._ending.append(session)
        self._ending = [session for session in self._ending if session.thread.is_alive()]
        session = Session(self._rank, self._connect, self._results.put)
        self._sessions[engine] = session
        return session

    def _dispatch(self, load: _RunningLoad) -> None:
        """Do the load's next action if it cannot wait, or else pass the load to its session."""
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
        elif not load.session.submit(load):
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

    def _advance(self, load: _RunningLoad, error: Exception | None) -> None:
        """Resume a load whose copy has ended, or has failed with `error`."""
        try:
            load.action = next(load.steps) if error is None else load.steps.throw(error)
        except Exception as raised:
            failure = _describe(raised, load.job.ticket, self._rank.options.timeout)
            self._results.put(load.job.failed(failure))
        else:
            self._dispatch(load)


class Session:
    """One rank's connections to one prefiller, and the thread that runs its loads one by one.

    The model's thread calls `submit` and `stop`. The session's thread does everything else. An
    Executor would not do, because the thread watches the prefiller between loads, and ends by
    itself once the prefiller is gone.
    """

    def __init__(
        self,
        rank: Rank,
        connect: Callable[[EngineDescription, str], "Source"],
        report: Callable[[Result], None],
    ) -> None:
        self._timeout = rank.options.timeout
        self._connect = connect
        self._report = report
        self._control = ControlClient(rank.secret)
        self._waiting: queue.SimpleQueue[_RunningLoad | None] = queue.SimpleQueue()  # None ends it.
        self._lock = threading.Lock()  # No load is queued after `accepting` turns false.
        self.accepting = True
        self.rules = SessionRules[Source](self._timeout, partial(os.urandom, 16))
        self.thread = threading.Thread(target=self._work, name="kvconn-load", daemon=True)
        self.thread.start()

    def submit(self, load: _RunningLoad) -> bool:
        """Pass a load to the session's thread. Return False if the session has ended."""
        with self._lock:
            if self.accepting:
                self._waiting.put(load)
            return self.accepting

    def stop(self) -> None:
        """Let the load in flight end, and fail those that wait. This does not wait for either."""
        with self._lock:
            self.accepting = False
            self._waiting.put(None)

    def _work(self) -> None:
        with closing(self._control):
            try:
                while load := self._next_load():
                    self._report(self._run(load))
            finally:
                if self.rules.source:
                    self.rules.source.close()

    def _next_load(self) -> _RunningLoad | None:
        """Wait for a load. Return None once the session is stopped or its prefiller is gone."""
        while True:
            with suppress(queue.Empty):
                return self._waiting.get(timeout=IDLE_CHECK_SECONDS)
            # A mapping keeps a dead prefiller's GPU memory allocated, which its replacement needs.
            with self._lock:
                source = self.rules.source
                connected = source is not None and source.alive()
                if not connected and self._waiting.empty():
                    self.accepting = False
                    return None

    def _run(self, load: _RunningLoad) -> Result:
        if not self.accepting:
            return load.job.failed(_CLOSING)
        began = time.monotonic()
        try:
            return self._drive(load)
        except Exception as error:
            failure = _describe(error, load.job.ticket, self._timeout)
        if time.monotonic() - began >= self._timeout:
            self._fail_waiting(failure)  # Each waiting load would time out in turn.
        return load.job.failed(failure)

    def _drive(self, load: _RunningLoad) -> Result:
        while not isinstance(load.action, Done):
            try:
                answer = self._perform(load.action, load.job)
            except Exception as error:
                load.action = load.steps.throw(error)
            else:
                load.action = load.steps.send(answer)
        return load.action.source.result(load.job)

    def _perform(self, action: "Action[Source]", job: PeerJob) -> "Source | LeaseReply | None":
        """Do one action and return its answer. `TakeTurn` needs no work on this thread."""
        address = job.ticket.address
        match action:
            case CopyFrom(source):
                source.read(job)
            case Ask(request, seconds) if request.describe:
                return self._control.ask(address, request, seconds)
            case Ask(request, seconds):
                with span("confirm", job.request_id):
                    return self._control.ask(address, request, seconds)
            case Connect(engine):
                with span("connect", job.request_id):
                    return self._connect(engine, address)
            case Disconnect(source):
                source.close()
        return None

    def _fail_waiting(self, failure: Failure) -> None:
        for _ in range(self._waiting.qsize()):
            load = self._waiting.get()
            if load is None:
                self._waiting.put(None)
            else:
                self._report(load.job.failed(failure))


class RankReader(NamedTuple):
    """The reader of one of the prefiller's ranks, and the group pairs that it was opened for.

    A group pair is layers that one plan can copy. An ordinary model has one; see cache/groups.py.
    """

    reader: Reader
    pairs: Sequence[GroupPair]
    row_bytes: Sequence[int]  # For each pair.

    def ranges(self, job: PeerJob) -> list[RowRange]:
        """Return the rows that the job needs from this rank, with one range for each pair."""
        ranges = []
        for index, pair in enumerate(self.pairs):
            if pair.dest.group.state and job.stop != job.ticket.tokens:
                raise ValueError("a recurrent state cannot be loaded for part of its prompt")
            source = job.source[pair.source.table]
            dest = job.dest[pair.dest.table]
            start, stop = pair.dest.rows(job.start, job.stop)
            ranges.append(RowRange(index, source, dest, start, stop))
        return ranges

    def check_blocks(self, job: PeerJob) -> None:
        """Raise ValueError unless the job's block ids are valid in both caches."""
        for pair, rows in zip(self.pairs, self.ranges(job), strict=True):
            count = rows.stop - rows.start
            dest = job.dest[pair.dest.table]
            used_blocks(pair.dest.cache, dest, rows.start, count, distinct=True)
            used_blocks(pair.source.cache, rows.source, rows.start, count)


class Source:
    """The readers that together cover this rank's cache, and the prefiller's lease table.

    The session's thread connects it, calls `read` and closes it. The model's thread calls `submit`.
    Both may call the rest, and the lock keeps `close` from freeing what either is using.
    """

    def __init__(
        self, copier: Copier, ranks: Sequence[RankReader], lease_table: LeaseTableView | None
    ) -> None:
        self._copier = copier
        self._ranks = ranks
        self._readers = [rank.reader for rank in ranks]
        self._lease_table = lease_table
        self._backend = "+".join(sorted({reader.transport for reader in self._readers}))
        self._lock = threading.Lock()
        self._open = True
        one_sided = [reader.one_sided for reader in self._readers]
        self.mapped = any(one_sided)
        self.never_waits = all(one_sided) and lease_table is not None

    @classmethod
    def connect(
        cls, rank: Rank, transports: Transports, index: int, engine: EngineDescription, name: str
    ) -> "Source":
        """Connect rank `index` of this engine to the prefiller that the log calls `name`."""
        options = rank.options
        caches = [endpoint.cache for endpoint in engine.ranks]
        slices_by_peer = assign(caches, rank.cache, index)
        if options.backend == nccl.NAME and len(slices_by_peer) > options.nccl_peers:
            raise TransferError(f"this rank reads {len(slices_by_peer)} others; raise nccl_peers")
        with ExitStack() as on_failure:
            ranks = []
            for peer, slices in slices_by_peer.items():
                pairs = group_pairs(caches[peer], rank.cache, slices)
                wanted = tuple(pair.slices for pair in pairs)
                reader = transports.connect(engine.ranks[peer], wanted, f"rank {peer} of {name}")
                on_failure.callback(reader.close)
                row_bytes = [token_bytes(rank.cache, pair.slices) for pair in pairs]
                ranks.append(RankReader(reader, pairs, row_bytes))
            lease_table = None
            if all(each.reader.transport.startswith(shm.NAME) for each in ranks):
                with suppress(TransferError):  # The prefiller's scheduler may be on another host.
                    lease_table = LeaseTableView(engine.lease_table, rank.secret, options.timeout)
            on_failure.pop_all()
        return cls(rank.copier, ranks, lease_table)

    def submit(self, job: PeerJob) -> Transfer:
        """Queue the job's copy on the device, for a source that never waits."""
        with span("copy", job.request_id), self._lock:
            if not self._open:
                raise HungUp
            if len(self._ranks) == 1:  # The usual case is spared the cost of combining.
                rank = self._ranks[0]
                return rank.reader.submit(rank.ranges(job), job.fence)
            copy = _CombinedTransfer()
            try:
                for rank in self._ranks:
                    copy.add(rank.reader.submit(rank.ranges(job), job.fence))
            except Exception as error:
                copy.fail(error)  # The readers before this one are already writing.
            return copy

    def read(self, job: PeerJob) -> None:
        """Copy from one rank after another. Return or raise only once nothing is in flight."""
        for rank in self._ranks:
            rank.check_blocks(job)  # A bad block id must fail the load before any byte moves.
        # The readers would wait for the fence too, but a trace would then show that as copying.
        with span("wait", job.request_id), self._copier.device_context():
            job.fence.synchronize()
        with span("copy", job.request_id):
            for rank in self._ranks:
                transfer = rank.reader.submit(rank.ranges(job), job.fence)
                while not transfer.poll():
                    if rank.reader.one_sided:  # Any other reader does its waiting inside `poll`.
                        time.sleep(POLL_SECONDS)

    def confirms(self, request_id: str, lease: bytes) -> bool:
        """Return whether a copy that has ended is confirmed without asking the prefiller."""
        with span("confirm", request_id), self._lock:
            if not self._open or self._lease_table is None:
                return False
            return self._lease_table.holds(lease) and self._readers_alive()

    def alive(self) -> bool:
        with self._lock:
            if not self._open:
                return False
            if self._lease_table and not self._lease_table.alive():
                return False
            return self._readers_alive()

    def result(self, job: PeerJob) -> Result:
        """Describe a job that was copied from here and confirmed."""
        nbytes = 0
        for rank in self._ranks:
            for pair, row_bytes in zip(rank.pairs, rank.row_bytes, strict=True):
                start, stop = pair.dest.rows(job.start, job.stop)
                nbytes += (stop - start) * row_bytes
        return job.succeeded(self._backend, nbytes)

    def close(self) -> None:
        """Close every connection. A reader first waits for the copies queued on the device."""
        with self._lock:
            self._open = False
        with ExitStack() as stack:  # All are closed, even if one raises.
            for reader in self._readers:
                stack.callback(reader.close)
            if self._lease_table:
                stack.callback(self._lease_table.close)

    def _readers_alive(self) -> bool:
        return all(reader.alive() for reader in self._readers)


class _CombinedTransfer:
    """The transfers of one job on the model's thread, which end or fail as one.

    An error is held back until the other transfers have ended, because the engine reuses a failed
    load's blocks at once.
    """

    def __init__(self) -> None:
        self._transfers: list[Transfer] = []
        self._error: Exception | None = None

    def add(self, transfer: Transfer) -> None:
        self._transfers.append(transfer)

    def fail(self, error: Exception) -> None:
        if self._error is None:
            self._error = error

    def poll(self) -> bool:
        while self._transfers:
            try:
                if not self._transfers[0].poll():
                    return False
            except Exception as error:
                self.fail(error)
            del self._transfers[0]
        if self._error is not None:
            raise self._error
        return True


def _describe(error: Exception, ticket: Ticket, timeout: float) -> Failure:
    """Turn the exception that ended a load into its failure, and log it if it is a surprise."""
    if isinstance(error, TimeoutError):
        message = silent(ticket.address, timeout)
        if error.args:
            message += f": {error}"
        return Failure(message, Cause.TIMEOUT)
    if not isinstance(error, TransferError | OSError | ValueError):
        log.error("kvconn: a load failed unexpectedly", exc_info=error)
    return Failure.of(error)
