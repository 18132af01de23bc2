"""One rank's session with one prefiller, which performs the actions of a load's turn."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from kvconn.errors import Cause, Failure, cause_of
from kvconn.handoff.control import SOCKET_DESCRIPTORS, ControlClient
from kvconn.handoff.protocol.loading import (
    Action,
    Ask,
    Connect,
    CopyFrom,
    Disconnect,
    Done,
    Finish,
    ReadProgress,
    SessionRules,
    Steps,
    StreamStatus,
    TakeTurn,
)
from kvconn.handoff.protocol.messages import EngineDescription, LeaseReply
from kvconn.handoff.protocol.sharing import TurnOrder
from kvconn.handoff.session.following import Following, Subscription
from kvconn.handoff.session.jobs import PeerJob
from kvconn.handoff.session.source import Source
from kvconn.loads import Result
from kvconn.rank import Rank
from kvconn.tracing import span

log = logging.getLogger(__name__)

MIN_JUDGED_BYTES = 64 << 20  # The time of a smaller load is mostly latency.
SLOW_SHARE = 0.9  # A link is slow if it has less than this part of the prefill's speed.
SLOW_LOADS_TO_WARN = 3  # The first loads over a link also pay for its sockets and buffers.

_CANCELLED = Failure("the load was cancelled")

Answer = Source | LeaseReply | StreamStatus | bool | None


@dataclass(slots=True, eq=False)
class RunningLoad:
    """A job and how far it has come. The thread that drives it owns it."""

    job: PeerJob
    session: "Session"
    steps: Steps[Source, None]
    action: Action[Source]  # What the steps yielded last.
    subscription: Subscription | None = None  # It is set once the load follows a stream.


class SlowLinkWarning:
    """Warns once if streams arrive more slowly than they are written. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slow_loads = 0  # The number in a row.

    def record(self, job: PeerJob, result: Result) -> None:
        """Judge the link by a load that has succeeded."""
        if not job.prefill_speed or job.copied_bytes < MIN_JUDGED_BYTES:
            return
        token_bytes = job.copied_bytes / (job.stop - job.start)
        made = job.prefill_speed * token_bytes
        carried = job.copied_bytes / job.copy_seconds
        with self._lock:
            if self._slow_loads == SLOW_LOADS_TO_WARN:
                return
            self._slow_loads = self._slow_loads + 1 if carried < SLOW_SHARE * made else 0
            if self._slow_loads < SLOW_LOADS_TO_WARN:
                return
        log.warning(
            "kvconn: %s carries KV at %.3g Gbit/s, and the prefiller at %s makes it at %.3g. Each "
            "reply's second token waits for the link; a faster one or an fp8 cache would help",
            result.backend,
            carried * 8 / 1e9,
            job.ticket.address,
            made * 8 / 1e9,
        )


class Session:
    """All that one rank keeps for one prefiller. It has no thread of its own.

    Its pool lets one thread at a time take a turn or disconnect. The pool's lock guards `loads`
    and `waiting`.
    """

    def __init__(
        self,
        rank: Rank,
        connect: Callable[[EngineDescription, str], Source],
        following: Following,
        slow_link: SlowLinkWarning,
    ) -> None:
        self._timeout = rank.options.timeout
        self._connect = connect
        self._following = following
        self._slow_link = slow_link
        self.control = ControlClient(rank.secret, linger=False)  # No check outlives its load.
        self.rules = SessionRules[Source](self._timeout, partial(os.urandom, 16))
        self.loads = TurnOrder[RunningLoad]()
        self.waiting: set[RunningLoad] = set()  # These wait for progress, and not for a turn.
        self.last_used = time.monotonic()

    @property
    def descriptors(self) -> int:
        """About how many descriptors the session holds."""
        source = self.rules.source
        source_descriptors = source.descriptors if source else 0
        return source_descriptors + len(self.control) * SOCKET_DESCRIPTORS

    @property
    def worth_keeping(self) -> bool:
        """Whether its source costs much to connect again, and little to keep."""
        source = self.rules.source
        return source is not None and source.worth_keeping

    def take_turn(self, load: RunningLoad, free_idle: Callable[[], bool]) -> Result | None:
        """Run a load until it ends or gives up its turn. Return its result if it has ended.

        `free_idle` closes the rank's idle sessions, and returns whether there were any.
        """
        if load.job.cancelled:
            return load.job.failed(_CANCELLED)
        try:
            load.action = next(load.steps)
            while not isinstance(load.action, TakeTurn | Done):
                try:
                    answer = self._perform_within_limits(load, free_idle)
                except Exception as error:
                    load.action = load.steps.throw(error)
                else:
                    load.action = load.steps.send(answer)
            if isinstance(load.action, Done):
                result = load.action.source.result(load.job)
                self._slow_link.record(load.job, result)
                return result
        except Exception as error:
            return load.job.failed_with(error, self._timeout)
        return None

    def disconnect(self) -> None:
        """Close every connection. A load that is waiting for its turn will connect again."""
        source = self.rules.take_source()
        try:
            with closing(self.control):
                if source:
                    source.close()
        except Exception:
            log.exception("kvconn: could not close the connections to a prefiller")

    def _perform_within_limits(self, load: RunningLoad, free_idle: Callable[[], bool]) -> Answer:
        """Do the load's action. If it met a limit, try once more with what idle sessions held."""
        try:
            return self._perform(load)
        except Exception as error:
            made_room = cause_of(error) is Cause.LOCAL_LIMIT and free_idle()
            # A reader that has failed may only be closed, so a copy is not repeated.
            if not made_room or not isinstance(load.action, Ask | Connect | ReadProgress):
                raise
        return self._perform(load)

    def _perform(self, load: RunningLoad) -> Answer:
        job = load.job
        address = job.ticket.address
        match load.action:
            case CopyFrom(source):
                return source.read(job)
            case ReadProgress(source):
                if load.subscription is None:
                    load.subscription = Subscription(job.ticket.lease, source.progress_addresses())
                return source.note_progress(job, self._following.read(load.subscription))
            case Finish(source, ticket):
                return source.finish(job, ticket)
            case Ask(request, seconds) if request.describe:
                return self.control.ask(address, request, seconds)
            case Ask(request, seconds):
                with span("confirm", job.request_id):
                    return self.control.ask(address, request, seconds)
            case Connect(engine):
                with span("connect", job.request_id):
                    return self._connect(engine, address)
            case Disconnect(source):
                source.close()
        return None
