"""One rank's session with one prefiller, which performs the actions of a load's turn."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from kvconn.errors import Cause, cause_of
from kvconn.handoff.control import SOCKET_DESCRIPTORS, ControlClient
from kvconn.handoff.protocol.loading import (
    Action,
    Ask,
    Connect,
    CopyFrom,
    Disconnect,
    Done,
    SessionRules,
    Steps,
    TakeTurn,
)
from kvconn.handoff.protocol.messages import EngineDescription, LeaseReply
from kvconn.handoff.protocol.sharing import TurnOrder
from kvconn.handoff.session.source import PeerJob, Source
from kvconn.loads import Result
from kvconn.rank import Rank
from kvconn.tracing import span

log = logging.getLogger(__name__)

Answer = Source | LeaseReply | bool | None


@dataclass(slots=True, eq=False)
class RunningLoad:
    """A job and how far it has come. The thread that drives it owns it."""

    job: PeerJob
    session: "Session"
    steps: Steps[Source, None]
    action: Action[Source]  # What the steps yielded last.


class Session:
    """All that one rank keeps for one prefiller. It has no thread of its own.

    Its pool lets one thread at a time take a turn or disconnect, and guards `loads` with its lock.
    """

    def __init__(self, rank: Rank, connect: Callable[[EngineDescription, str], Source]) -> None:
        self._timeout = rank.options.timeout
        self._connect = connect
        self.control = ControlClient(rank.secret, linger=False)  # No check outlives its load.
        self.rules = SessionRules[Source](self._timeout, partial(os.urandom, 16))
        self.loads = TurnOrder[RunningLoad]()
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
                return load.action.source.result(load.job)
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
            return self._perform(load.action, load.job)
        except Exception as error:
            made_room = cause_of(error) is Cause.LOCAL_LIMIT and free_idle()
            # A reader that has failed may only be closed, so a copy is not repeated.
            if not made_room or not isinstance(load.action, Ask | Connect):
                raise
        return self._perform(load.action, load.job)

    def _perform(self, action: Action[Source], job: PeerJob) -> Answer:
        address = job.ticket.address
        match action:
            case CopyFrom(source):
                return source.read(job)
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
