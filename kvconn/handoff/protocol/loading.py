"""The rules of a decoder's rank: copy first, and then confirm that the lease still holds.

A lease can expire while a rank reads its blocks, and the prefiller then reuses them. But a lease
that has ended never comes back, so one that holds after the copy proves that the bytes are right.

A load is a generator that yields actions. session.py performs each action, and answers with `send`,
or with `throw` if the action raised. The model's thread performs the actions for as long as none
can block, because waking a thread costs about as much as the copy. From the first action that can
block, the thread `kvconn-load` takes over. The rank has one such thread for each prefiller.

A source is the set of connections through which the rank reads one prefiller. It "never waits" if
the rank has mapped both the prefiller's cache and its lease table.

    Stage       Action      Outcome                                 Next stage
    ----------  ----------  --------------------------------------  -------------------------------
    start                   the source never waits                  copy, on the model's thread
                            there is no such source                 take turn
    take turn   TakeTurn    the source is alive                     copy
                            there is none, or it is dead            connect
    connect     Disconnect  (only if there is an old source)
                Ask         (only until the prefiller is known)
                Connect     there is a new source                   copy
    copy        CopyFrom    the copy has ended                      confirm
                            the prefiller hung up                   retry
    confirm                 the lease table lists the lease         Done
                            it does not, and a mapped source died   retry
                            it does not, or there is no table       ask
    ask         Ask         the lease holds                         Done
    retry                   the copy was on the model's thread      take turn
                            the source is older than this load      connect

Any other outcome raises, and fails the load. So does a hang-up on a source that this load has just
connected, which means that a load connects at most once.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from kvconn.handoff.protocol.messages import (
    CHECK,
    HELD,
    LEASE_OVER,
    NOT_DESCRIBED,
    SENDS_PER_TIMEOUT,
    EngineDescription,
    LeaseReply,
    LeaseRequest,
)
from kvconn.handoff.protocol.tickets import Ticket
from kvconn.net.connection import HungUp


class SourceStatus(Protocol):
    """What a source can tell without blocking, on the model's thread or on the session's."""

    mapped: bool  # Whether any of the prefiller's memory is read in place.
    never_waits: bool  # Whether all of it is, and the lease table is mapped as well.

    def confirms(self, request_id: str, lease: bytes) -> bool:
        """Return whether the lease table lists the lease and the prefiller's ranks still serve."""

    def alive(self) -> bool:
        """Return whether the source is open and none of its connections has hung up."""


S = TypeVar("S", bound=SourceStatus)
T = TypeVar("T")


@dataclass(slots=True)
class CopyFrom(Generic[S]):
    """Copy the load's positions. Resume the load only once nothing more will be written."""

    source: S
    on_model_thread: bool = False  # If set, the copy is queued on the device and polled.


@dataclass(slots=True)
class TakeTurn:
    """Go on in the session's thread, after the loads that are already waiting for it."""


@dataclass(slots=True)
class Ask:
    """Send `request` to the prefiller's scheduler, and wait up to `seconds` for its reply.

    The answer is the reply that has the request's nonce, or None.
    """

    request: LeaseRequest
    seconds: float


@dataclass(slots=True)
class Connect:
    """Connect to the ranks of `engine` that hold this rank's heads. The answer is the source."""

    engine: EngineDescription


@dataclass(slots=True)
class Disconnect(Generic[S]):
    """Close a source that the session has given up."""

    source: S


@dataclass(slots=True)
class Done(Generic[S]):
    """The load is confirmed, and its bytes came from `source`. It is not resumed again."""

    source: S


Action = CopyFrom[S] | TakeTurn | Ask | Connect | Disconnect[S] | Done[S]
Steps = Generator[Action[S], Any, T]  # The type of an answer depends on the action.


class SessionRules(Generic[S]):
    """What one rank knows of one prefiller, and the steps of each load from it.

    A load changes this object only after `TakeTurn`, and so only on the session's thread. The
    model's thread reads `source`, which may be closed at any moment and then counts as hung up.
    """

    def __init__(self, timeout: float, new_nonce: Callable[[], bytes]) -> None:
        self._timeout = timeout
        self._new_nonce = new_nonce
        self._engine: EngineDescription | None = None
        self.source: S | None = None

    def load(self, request_id: str, ticket: Ticket) -> Steps[S, None]:
        """Yield the actions of one load, ending with `Done` or with an exception."""
        source = yield from self._load(request_id, ticket.lease)
        yield Done(source)

    def _load(self, request_id: str, lease: bytes) -> Steps[S, S]:
        source = self.source
        if source and source.never_waits:
            try:
                yield from self._copy_and_confirm(source, request_id, lease, on_model_thread=True)
                return source
            except HungUp:
                pass

        yield TakeTurn()
        source = self.source  # An earlier load may have replaced it meanwhile.
        if source and source.alive():
            try:
                yield from self._copy_and_confirm(source, request_id, lease)
                return source
            except HungUp:
                pass  # An idle connection can break unnoticed, so the load connects once more.

        source = yield from self._connect(lease)
        yield from self._copy_and_confirm(source, request_id, lease)
        return source

    def _copy_and_confirm(
        self, source: S, request_id: str, lease: bytes, on_model_thread: bool = False
    ) -> Steps[S, None]:
        try:
            yield CopyFrom(source, on_model_thread)
        except Exception:
            if not on_model_thread:  # The reader may have stopped in the middle of a message.
                yield from self._disconnect()
            raise
        if source.confirms(request_id, lease):
            return
        # A mapping stays readable after its owner has died or reused the memory.
        if source.mapped and not source.alive():
            raise HungUp
        # A lease that the table lacks may still hold, since another lease can take its slot.
        yield from self._check_lease(lease)

    def _connect(self, lease: bytes) -> Steps[S, S]:
        yield from self._disconnect()
        if self._engine is None:
            reply = yield from self._check_lease(lease, describe=True)
            if reply.engine is None:
                raise NOT_DESCRIBED.as_error()
            self._engine = reply.engine
        source: S = yield Connect(self._engine)
        self.source = source
        return source

    def _disconnect(self) -> Steps[S, None]:
        source = self.source
        if source:
            self.source = None
            yield Disconnect(source)

    def _check_lease(self, lease: bytes, describe: bool = False) -> Steps[S, LeaseReply]:
        """Return the prefiller's reply that the lease holds. Raise on any other, or on silence."""
        # The nonce is new, so that no reply from before the copy can confirm the copy.
        request = LeaseRequest(CHECK, self._new_nonce(), lease, describe)
        for _ in range(SENDS_PER_TIMEOUT):
            reply: LeaseReply | None = yield Ask(request, self._timeout / SENDS_PER_TIMEOUT)
            if reply is None:
                continue
            if reply.state != HELD:
                raise LEASE_OVER.as_error()
            return reply
        raise TimeoutError
