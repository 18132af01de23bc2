"""A listener's peers, and which of them it keeps when descriptors run short.

    Descriptors   When                                     What happens
    plenty        otherwise                                nothing
    short         this listener has half of `ulimit -n`,   peers that have been idle for `timeout`
                  or the process has three quarters        are hung up on, longest idle first
    used up       only the engine's reserve is left        a new peer waits in the backlog until a
                                                           stranger, an idle or an attached one goes

If no room comes in time, new peers are accepted only to be told of the limit. A decoder that was
hung up on connects again for its next load.
"""

import errno
import math
import os
import time
from contextlib import suppress

from kvconn.errors import Failure
from kvconn.net import sockets
from kvconn.net.connection import hang_up
from kvconn.net.serving import Peer

MAX_CONNECTIONS = 16384
MAX_RESERVE = 64  # The most descriptors that are kept free for the engine at any cost.
MAX_REFUSED = 4  # This many peers at a time may take from the reserve to be told of the limit.
MIN_IDLE_SECONDS = 0.5  # A peer that has been quiet for less is probably between two messages.

_OUT_OF_DESCRIPTORS = Failure.of(OSError(errno.EMFILE, "")).message


class Peers:
    """The peers of one listener, by descriptor. The listener's lock guards it.

    A peer is either waiting for an event, or is with the thread that got the event. Only that
    thread closes it. All others hang up on it, which causes an event.
    """

    def __init__(self, any_fd: int, timeout: float) -> None:
        self._any_fd = any_fd
        self._timeout = timeout
        self._by_fd: dict[int, Peer] = {}
        self._refused: set[Peer] = set()
        # These hold the time at which each waiting peer began to wait, and are oldest first.
        self._strangers: dict[Peer, float] = {}
        self._idle: dict[Peer, float] = {}
        self._attached: dict[Peer, float] = {}
        self._leaving: set[Peer] = set()  # These were hung up on, and are not closed yet.
        self._deadlines: dict[Peer, float] = {}
        self._used_up_since: float | None = None
        self._spare: int | None = None  # Closing this makes room for a peer that is to be refused.
        self._keep_spare()

    def __len__(self) -> int:
        return len(self._by_fd)

    def make_room(self) -> bool:
        """Prepare for a new peer, and return whether to accept it now."""
        limit = sockets.descriptor_limit()
        in_use = self._lowest_free_descriptor(limit)
        reserve = min(limit // 8, MAX_RESERVE)
        if in_use < limit - reserve and len(self) < MAX_CONNECTIONS:
            self._used_up_since = None
            if 4 * in_use >= 3 * limit:
                self._hang_up_on_longest_waiting([self._idle], self._timeout)
            return True

        anyone = [self._strangers, self._idle, self._attached]
        if self._hang_up_on_longest_waiting(anyone, MIN_IDLE_SECONDS):
            self._used_up_since = None
            return False
        now = time.monotonic()
        if self._used_up_since is None:
            self._used_up_since = now
        patience = self._timeout / 2  # The refusal must reach a decoder before it gives up.
        if now - self._used_up_since < patience or len(self._refused) >= MAX_REFUSED:
            return False
        self.drop_spare()
        return True

    def add(self, peer: Peer) -> None:
        """Keep a peer that was accepted after `make_room`. If there was none, mark it refused."""
        fd = peer.socket.fileno()
        self._by_fd[fd] = peer
        peer.crowded = 4 * fd >= min(sockets.descriptor_limit(), MAX_CONNECTIONS)
        if self._used_up_since is not None:
            peer.refusal = _OUT_OF_DESCRIPTORS
            if len(self) > MAX_CONNECTIONS:
                peer.refusal = f"it has {MAX_CONNECTIONS} busy connections"
            self._refused.add(peer)
        self.put_back(peer)

    def take(self, fd: int) -> Peer:
        """Return the peer that has had an event, which is then no longer waiting."""
        peer = self._by_fd[fd]
        self._stop_waiting(peer)
        return peer

    def put_back(self, peer: Peer) -> None:
        """Note that a peer has begun its `wait`."""
        now = time.monotonic()
        if peer.wait.seconds < math.inf:
            self._deadlines[peer] = now + peer.wait.seconds
        if peer.connection is None:
            self._strangers[peer] = now
        elif peer.wait.attached:
            self._attached[peer] = now
        elif peer.wait.idle:
            self._idle[peer] = now

    def close(self, peer: Peer) -> None:
        del self._by_fd[peer.socket.fileno()]
        self._refused.discard(peer)
        self._leaving.discard(peer)
        hang_up(peer.socket)  # A forked child may hold the socket too.
        peer.socket.close()
        self._keep_spare()

    def hang_up_on_all(self) -> None:
        for peer in self._by_fd.values():
            hang_up(peer.socket)

    def need_ticks(self) -> bool:
        return bool(self._deadlines) or self._has_too_many()

    def tick(self, now: float) -> None:
        """Hang up on peers whose deadline has passed, and on idle ones that are too many."""
        for peer, deadline in list(self._deadlines.items()):
            if now > deadline:
                self._hang_up(peer)
        while self._has_too_many():
            if not self._hang_up_on_longest_waiting([self._idle], self._timeout):
                return

    def drop_spare(self) -> None:
        if self._spare is not None:
            os.close(self._spare)
            self._spare = None

    def _has_too_many(self) -> bool:
        return 2 * (len(self) - len(self._leaving)) > sockets.descriptor_limit()

    def _keep_spare(self) -> None:
        if self._spare is None:
            with suppress(OSError):
                self._spare = os.dup(self._any_fd)

    def _lowest_free_descriptor(self, limit: int) -> int:
        """Return a number of descriptors that the process is sure to be using."""
        try:
            fd = os.dup(self._any_fd)
        except OSError:
            return limit
        os.close(fd)
        return fd

    def _hang_up_on_longest_waiting(self, choices: list[dict[Peer, float]], seconds: float) -> bool:
        """Hang up on one peer, from the first of `choices` in which one has waited `seconds`."""
        now = time.monotonic()
        for waiting in choices:
            peer = next(iter(waiting), None)
            if peer is not None and now - waiting[peer] >= seconds:
                self._hang_up(peer)
                return True
        return False

    def _hang_up(self, peer: Peer) -> None:
        self._stop_waiting(peer)
        self._leaving.add(peer)
        hang_up(peer.socket)

    def _stop_waiting(self, peer: Peer) -> None:
        for waiting in (self._strangers, self._idle, self._attached, self._deadlines):
            waiting.pop(peer, None)
