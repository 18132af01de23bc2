"""How a listener serves one peer, in turns that any of its threads may take.

The code that serves a peer is a generator. Wherever it would wait long for the peer, it yields a
`Wait` and so gives up its thread. It is resumed once the wait is over, perhaps on another thread,
and is closed if the peer hangs up instead. It must therefore not yield inside `device_context`.
"""

import logging
import math
import select
import socket
import time
from collections.abc import Callable, Generator
from typing import NamedTuple

from kvconn.errors import Cause, Failure, TransferError
from kvconn.net.authentication import WrongSecret
from kvconn.net.connection import TURN_CHECK_SECONDS, Connection, HungUp, begin_authentication

log = logging.getLogger(__name__)

TURN_SECONDS = 0.01  # While other peers wait for a thread, a turn ends after this long.

# A transfer that stalls holds no thread or buffer, and one of a decoder's sockets can stall while
# the others move. The prefiller therefore waits this many times as long as for a silent peer.
TIMEOUTS_PER_STALL = 15
TIMEOUTS_PER_HANDSHAKE = 4  # A stranger cannot stay longer by sending one byte at a time.


class Wait(NamedTuple):
    """What a served connection waits for while it has no thread."""

    event: int  # POLLIN or POLLOUT.
    seconds: float = math.inf  # The listener hangs up after this long.
    idle: bool = False  # No transfer is under way, so the listener may hang up to make room.
    attached: bool = False  # Connecting again is costly, so it does that only as a last resort.
    extra_thread: bool = False  # The next turn may be long, so it does not count against the limit.


IDLE = Wait(select.POLLIN, idle=True)
ATTACHED = IDLE._replace(attached=True)

Serving = Generator[Wait, None, None]


class Stalled(Exception):
    """A transfer should give back its buffer, and go on where it was after `wait`."""

    def __init__(self, wait: Wait) -> None:
        self.wait = wait


class ServedConnection(Connection):
    """A listener's end of a connection, which knows when to let another peer have its thread."""

    others_wait: Callable[[], bool]  # Whether peers are waiting for a thread.
    crowded = False  # Descriptors were getting short when the peer connected.
    turn_began = 0.0

    def await_peer(self, event: int) -> None:
        """Return once the peer is ready for POLLIN or POLLOUT, or raise Stalled."""
        deadline = time.monotonic() + self._timeout
        while not self.ready(event, TURN_CHECK_SECONDS):
            if self.others_wait() or time.monotonic() > deadline:
                raise self._stalled(event)

    def end_turn_if_due(self) -> None:
        """Raise Stalled if other peers wait. Call this only once the turn has made progress."""
        if self.others_wait() and time.monotonic() - self.turn_began > TURN_SECONDS:
            raise self._stalled(select.POLLOUT)

    def _stalled(self, event: int) -> Stalled:
        return Stalled(Wait(event, TIMEOUTS_PER_STALL * self._timeout))


def in_turns(go_on: Callable[[], None]) -> Serving:
    """Call `go_on` until it returns, and give up the thread each time that it raises Stalled."""
    while True:
        try:
            return go_on()
        except Stalled as stalled:
            wait = stalled.wait
        yield wait  # By now the traceback no longer keeps a buffer alive.


# This is called when a peer first sends. If it is no generator, it keeps its thread to the end.
Serve = Callable[[ServedConnection], Serving | None]


class Peer:
    """An accepted socket, and how far it has been served. One thread uses it at a time.

    State      Has                  Its next turn
    stranger   no `connection`      takes some of its handshake, and never waits
    new        no generator yet     calls `serve`, or sends the refusal
    served     the generator        resumes the generator
    """

    def __init__(
        self, accepted: socket.socket, address: str, secret: bytes, timeout: float, encrypt: bool
    ) -> None:
        self.socket = accepted
        self.connection: ServedConnection | None = None
        self.wait = Wait(select.POLLIN, timeout, idle=True)
        self.refusal = ""  # If this is set, the peer is only told of that limit.
        self.crowded = False
        self._address = address
        self._secret = secret
        self._timeout = timeout
        self._authentication = begin_authentication(address, secret, dialled=False, encrypt=encrypt)
        self._authenticate_by = time.monotonic() + TIMEOUTS_PER_HANDSHAKE * timeout
        self._serving: Serving | None = None

    def greet(self) -> bool:
        """Begin the handshake. Return False if the peer is already gone."""
        try:
            self.socket.setblocking(False)
            self.socket.sendall(self._authentication.greeting, socket.MSG_NOSIGNAL)
        except OSError:
            return False
        return True

    def needs_thread(self) -> bool:
        """Return whether the next turn may block."""
        return self.connection is not None and not self.refusal

    def take_turn(self, serve: Serve, others_wait: Callable[[], bool], quiet: bool) -> bool:
        """Go on until the next `wait`, and return True. Return False if the connection is over."""
        try:
            if self.connection is None:
                self._authenticate(others_wait)
                return True
            if self.refusal:
                self.connection.refuse(self.refusal)
                return False
            return self._resume(self.connection, serve)
        except Exception as error:
            self._report(error, quiet)
            return False

    def end(self) -> None:
        """Free whatever serving this peer has taken, except the socket."""
        try:
            if self._serving is not None:
                self._serving.close()
        except Exception:
            log.exception("kvconn: could not clean up after a decoder")

    def _authenticate(self, others_wait: Callable[[], bool]) -> None:
        if time.monotonic() > self._authenticate_by:
            raise TimeoutError
        authentication = self._authentication
        data = self.socket.recv(authentication.missing)
        if not data:
            raise HungUp
        try:
            answer = authentication.take(data)
        except WrongSecret as error:
            self.socket.sendall(error.answer, socket.MSG_NOSIGNAL)
            raise
        if answer:
            self.socket.sendall(answer, socket.MSG_NOSIGNAL)
        if not authentication.missing:
            self.connection = ServedConnection(
                self.socket, self._address, self._secret, self._timeout, False, authentication
            )
            self.connection.others_wait = others_wait
            self.connection.crowded = self.crowded

    def _resume(self, connection: ServedConnection, serve: Serve) -> bool:
        if self.wait.event == select.POLLIN and not connection.has_data():
            return False
        connection.turn_began = time.monotonic()
        if self._serving is None:
            self._serving = serve(connection)
        wait = next(self._serving, None) if self._serving else None
        if wait is None:
            return False
        self.wait = wait
        return True

    def _report(self, error: Exception, quiet: bool) -> None:
        failure = Failure.of(error)
        if self.connection is not None and failure.cause == Cause.LOCAL_LIMIT:
            self.connection.refuse(failure.message)
        # A stranger, such as a port scanner or a health check, must not fill the log.
        level = logging.DEBUG if quiet or self.connection is None else logging.WARNING
        expected = isinstance(error, TransferError | OSError | ValueError | MemoryError)
        log.log(level, "kvconn: dropped a decoder's connection: %r", error, exc_info=not expected)
