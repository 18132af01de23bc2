"""The rules of a decoder's rank: copy first, and then confirm that the lease still holds.

A lease can expire while a rank reads its blocks, and the prefiller then reuses them. But a lease
that has ended never comes back, so one that holds after the copy proves that the bytes are right.

A load is a generator that yields actions. session/ performs each action, and answers with `send`,
or with `throw` if the action raised. The model's thread performs the actions for as long as none
can block, because waking a thread costs about as much as the copy. From the first action that can
block, the load takes turns with the prefiller's other loads, on the `kvconn-load` threads. Each
turn copies one slice; see sharing.py.

A source is the set of connections through which the rank reads one prefiller. It "never waits" if
the rank has mapped both the prefiller's cache and its lease table.

    Stage       Action      Outcome                                 Next stage
    ----------  ----------  --------------------------------------  -------------------------------
    start                   the source is alive and never waits     copy, on the model's thread
                            there is no such source                 take turn
    take turn   TakeTurn    the source is alive                     copy
                            there is none, or it is dead            connect
    connect     Disconnect  (only if there is an old source)
                Ask         (only until the prefiller is known)
                Connect     there is a new source                   copy
    copy        CopyFrom    more is left to copy                    take turn
                            all is copied                           confirm
                            the prefiller hung up                   retry
    confirm                 the lease table lists the lease         Done
                            it does not, and a mapped source died   retry
                            it does not, or there is no table       ask
    ask         TakeTurn    (only from the model's thread)
                Ask         the lease holds                         Done
    retry                   the copy was on the model's thread      take turn
                            the source is older than this turn      connect

Any other outcome raises, and fails the load. So does a hang-up on a source that this turn has just
connected, which means that every turn copies a slice or ends its load.

A load whose ticket is unfinished first reads a stream; see streams.py. It connects and retries as
above, but "follow" takes the place of "copy" until it has the finished ticket.

    Stage       Action         Outcome                                  Next stage
    ----------  -------------  ---------------------------------------  ----------------------------
    follow      ReadProgress   it ended, and some rows need the ticket  check
                CopyFrom       (what is written, unless it is mapped)
                               more is written already                  take turn
                               there was progress, and more is to come  wait
                               there was none, or all is written        check
    check       Ask            the prefill is still running             wait
                Finish         it has finished, and rows are left       copy
                               it has finished, and none is left        Done
    wait        AwaitProgress  there is news, or the time is up         follow

A load that waits holds no turn and no thread. It checks once in each quarter of the timeout, and
much sooner once the prefill is about to finish. It fails after TIMEOUTS_PER_STALL timeouts without
progress, so that a prefiller that is stuck cannot keep the decoder's blocks. An engine that has its
own timeout cancels the load instead.

A load's failure is its own, with one exception. The loads that wait for a frozen prefiller must not
each wait out the timeout in turn. So after one load has timed out, the next that was waiting first
asks the prefiller briefly. If that gets no answer, or if that load's turn times out as well, all
the loads that are waiting fail with it.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from kvconn.errors import Cause, Failure, cause_of
from kvconn.handoff.protocol.messages import (
    CHECK,
    HELD,
    LEASE_OVER,
    NOT_DESCRIBED,
    SENDS_PER_TIMEOUT,
    WRITING,
    EngineDescription,
    LeaseReply,
    LeaseRequest,
)
from kvconn.handoff.protocol.tickets import Ticket
from kvconn.net.connection import HungUp

TIMEOUTS_PER_STALL = 8  # One step of a prefill may take far longer than any reply should.
# The scheduler finishes a prefill a moment after its last step. The waits for that begin with
# this one, and grow.
FIRST_WAIT_SECONDS = 0.001
WAIT_GROWTH = 1.5

_STALLED = Failure("the prefill has stalled: it no longer writes any KV", Cause.TIMEOUT)


class SourceStatus(Protocol):
    """What a source can tell without blocking, on any thread."""

    mapped: bool  # Whether any of the prefiller's memory is read in place.
    never_waits: bool  # Whether all of it is, and the lease table is mapped as well.

    def confirms(self, request_id: str, lease: bytes) -> bool:
        """Return whether the lease table lists the lease and the prefiller's ranks still serve."""

    def alive(self) -> bool:
        """Return whether the source is open and none of its connections has hung up."""


class StreamStatus(NamedTuple):
    """What the prefiller's ranks have said of a stream."""

    is_new: bool  # The load has not asked before, or they have said something since.
    complete: bool  # All of them have written the whole prompt.
    ended: bool  # One of them has heard that the prefill has finished, or that the lease is over.
    needs_ticket: bool  # The load has rows that they have not reported, such as a window's.


S = TypeVar("S", bound=SourceStatus)
T = TypeVar("T")


@dataclass(slots=True)
class CopyFrom(Generic[S]):
    """Copy the load's next slice, which is all of it if the source is mapped.

    Resume the load only once nothing more will be written. The answer is true if more is left. Of
    a stream, only what was written at the last ReadProgress counts.
    """

    source: S
    on_model_thread: bool = False  # If set, the copy is queued on the device and polled.


@dataclass(slots=True)
class TakeTurn:
    """Go on in a thread that may wait, when the session chooses this load."""


@dataclass(slots=True)
class AwaitProgress(TakeTurn):
    """Take a turn only once there is news since the last ReadProgress, or after `seconds`."""

    seconds: float


@dataclass(slots=True)
class ReadProgress(Generic[S]):
    """Follow the load's stream on the ranks behind `source`. The answer is its StreamStatus."""

    source: S


@dataclass(slots=True)
class Finish(Generic[S]):
    """Go on with the finished ticket, or raise if it has other blocks than the stream had.

    The answer is true if rows are left to copy.
    """

    source: S
    ticket: Ticket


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


Action = (
    CopyFrom[S] | TakeTurn | ReadProgress[S] | Finish[S] | Ask | Connect | Disconnect[S] | Done[S]
)
Steps = Generator[Action[S], Any, T]  # The type of an answer depends on the action.


@dataclass(slots=True)
class _Stream:
    """What a load with an unfinished ticket keeps between its turns."""

    next_turn: TakeTurn
    finished: bool = False
    waited: float = 0.0  # The seconds of its waits since the last progress.


class SessionRules(Generic[S]):
    """What one rank knows of one prefiller, and the steps of each load from it.

    A load changes this object only after `TakeTurn`, and so on one thread at a time. The model's
    thread reads `source`, which may be closed at any moment and then counts as hung up.
    """

    def __init__(self, timeout: float, new_nonce: Callable[[], bytes]) -> None:
        self._timeout = timeout
        self._new_nonce = new_nonce
        self._engine: EngineDescription | None = None
        self.source: S | None = None
        self._timeouts = 0  # The number of turns that have timed out.
        self._suspect = False  # Whether no turn has succeeded since the last of them.
        self._frozen_at = 0  # The value of `_timeouts` when the prefiller last proved frozen.

    def load(self, request_id: str, ticket: Ticket) -> Steps[S, None]:
        """Yield the actions of one load, ending with `Done` or with an exception."""
        if ticket.unfinished:
            source = yield from self._load_stream(request_id, ticket.lease)
        else:
            source = yield from self._load(request_id, ticket.lease)
        yield Done(source)

    def take_source(self) -> S | None:
        """Give up the source, for the caller to close. No turn may be running."""
        source = self.source
        self.source = None
        return source

    def _load(self, request_id: str, lease: bytes) -> Steps[S, S]:
        timeouts_before = self._timeouts
        source = self.source
        # CUDA leaves undefined a read of memory that its owner has freed.
        if source and source.never_waits and source.alive():
            try:
                yield CopyFrom(source, on_model_thread=True)
                if not self._confirmed_at_once(source, request_id, lease):
                    yield from self._in_turn(self._check_lease(lease), lease, timeouts_before)
                return source
            except HungUp:
                pass

        return (yield from self._copy_in_turns(request_id, lease, timeouts_before))

    def _copy_in_turns(self, request_id: str, lease: bytes, timeouts_before: int) -> Steps[S, S]:
        copy = partial(self._copy_and_confirm, request_id=request_id, lease=lease)
        while True:
            turn = self._over_any_source(copy, lease)
            source = yield from self._in_turn(turn, lease, timeouts_before)
            if source:
                return source

    def _load_stream(self, request_id: str, lease: bytes) -> Steps[S, S]:
        timeouts_before = self._timeouts
        stream = _Stream(next_turn=TakeTurn())
        follow = partial(self._follow, stream=stream, lease=lease)
        while not stream.finished:
            turn = self._over_any_source(follow, lease)
            source = yield from self._in_turn(turn, lease, timeouts_before, stream.next_turn)
            if source:
                return source
            if self._has_stalled(stream):
                raise _STALLED.as_error()
            timeouts_before = self._timeouts  # The prefiller has just proved that it runs.
        return (yield from self._copy_in_turns(request_id, lease, timeouts_before))

    def _has_stalled(self, stream: _Stream) -> bool:
        if self._engine and self._engine.has_own_timeout:
            return False
        return stream.waited > TIMEOUTS_PER_STALL * self._timeout

    def _in_turn(
        self, steps: Steps[S, T], lease: bytes, timeouts_before: int, wait: TakeTurn | None = None
    ) -> Steps[S, T]:
        """Wait for a turn and run `steps`, unless the prefiller has proved frozen meanwhile."""
        yield wait or TakeTurn()
        if timeouts_before < self._frozen_at:
            raise TimeoutError
        try:
            if self._suspect and timeouts_before < self._timeouts:
                yield from self._ask(lease, sends=1)
            outcome = yield from steps
        except Exception as error:
            if cause_of(error) is Cause.TIMEOUT:
                self._count_timeout()
            raise
        self._suspect = False
        return outcome

    def _count_timeout(self) -> None:
        self._timeouts += 1
        if self._suspect:
            self._frozen_at = self._timeouts
        self._suspect = True

    def _over_any_source(self, use: Callable[[S], Steps[S, T]], lease: bytes) -> Steps[S, T]:
        source = self.source
        if source and source.alive():
            try:
                return (yield from use(source))
            except HungUp:
                pass  # An idle connection can break unnoticed, so the load connects once more.
        source = yield from self._connect(lease)
        return (yield from use(source))

    def _follow(self, source: S, stream: _Stream, lease: bytes) -> Steps[S, S | None]:
        """Run one turn of a stream. Return the source if that completes the load."""
        status: StreamStatus = yield ReadProgress(source)
        if status.is_new:
            stream.waited = 0.0
        stream.next_turn = TakeTurn()
        # Each read has a fixed cost, so after the end all that is left goes in the same reads.
        # Bytes from a mapping count only if that mapping confirms them, so it is read in one piece.
        ticket_first = (status.ended and status.needs_ticket) or source.mapped
        if not ticket_first and (yield from self._copy(source)):
            return None

        seconds = self._timeout / SENDS_PER_TIMEOUT
        about_to_finish = status.complete or status.ended
        if about_to_finish or not status.is_new:
            # A wait has already taken its part of the timeout.
            reply = yield from self._ask(lease, SENDS_PER_TIMEOUT - 1, want_ticket=True)
            if reply.ticket and reply.state == HELD:
                stream.finished = True
                more_is_left = yield Finish(source, reply.ticket)
                # This reply came after every copy so far, so it confirms them.
                return None if more_is_left else source
        if about_to_finish:
            seconds = min(seconds, FIRST_WAIT_SECONDS + stream.waited * (WAIT_GROWTH - 1))
        stream.waited += seconds
        stream.next_turn = AwaitProgress(seconds)
        return None

    def _copy(self, source: S) -> Steps[S, bool]:
        try:
            more_is_left: bool = yield CopyFrom(source)
        except Exception:
            yield from self._disconnect()  # The reader may have stopped in the middle of a message.
            raise
        return more_is_left

    def _copy_and_confirm(self, source: S, request_id: str, lease: bytes) -> Steps[S, S | None]:
        """Copy a slice. Return the source if that completes the load, or None if more is left."""
        more_is_left = yield from self._copy(source)
        if more_is_left:
            return None
        if not self._confirmed_at_once(source, request_id, lease):
            yield from self._check_lease(lease)
        return source

    def _confirmed_at_once(self, source: S, request_id: str, lease: bytes) -> bool:
        """Return whether the lease table confirms a copy. If not, the prefiller must be asked."""
        if source.confirms(request_id, lease):
            return True
        # A mapping stays readable after its owner has died or reused the memory.
        if source.mapped and not source.alive():
            raise HungUp
        return False  # The lease may still hold, since another lease can take its slot.

    def _connect(self, lease: bytes) -> Steps[S, S]:
        yield from self._disconnect()
        if self._engine is None:
            reply = yield from self._ask(lease, describe=True)
            if reply.engine is None:
                raise NOT_DESCRIBED.as_error()
            self._engine = reply.engine
        source: S = yield Connect(self._engine)
        self.source = source
        return source

    def _disconnect(self) -> Steps[S, None]:
        source = self.take_source()
        if source:
            yield Disconnect(source)

    def _check_lease(self, lease: bytes) -> Steps[S, None]:
        """Confirm a copy by asking the prefiller, or raise."""
        reply = yield from self._ask(lease)
        if reply.state != HELD:
            raise LEASE_OVER.as_error()

    def _ask(
        self,
        lease: bytes,
        sends: int = SENDS_PER_TIMEOUT,
        describe: bool = False,
        want_ticket: bool = False,
    ) -> Steps[S, LeaseReply]:
        """Return the prefiller's reply to a CHECK. Raise if the lease is over, or on silence."""
        # The nonce is new, so that no reply from before the copy can confirm the copy.
        request = LeaseRequest(
            CHECK,
            self._new_nonce(),
            lease,
            describe,
            want_ticket=want_ticket,
            knows_encryption=True,
        )
        for _ in range(sends):
            reply: LeaseReply | None = yield Ask(request, self._timeout / SENDS_PER_TIMEOUT)
            if reply is None:
                continue
            if reply.state not in (HELD, WRITING):
                raise LEASE_OVER.as_error()
            return reply
        raise TimeoutError
