"""A listener's peers, and which of them it keeps when descriptors run short.

Before a listener accepts a peer, it makes room:

    Descriptors   When                                     What happens
    plenty        otherwise                                the peer is accepted
    short         this listener has half of `ulimit -n`,   the same, and the longest idle peer
                  or the process has three quarters        is hung up on
    used up       only the engine's reserve is left        the peer waits in the backlog until an
                                                           idle peer, or else an attached one, goes

If no room comes in time, new peers are accepted only to be told of the limit. A decoder that was
hung up on connects again for its next load.
"""

import math
import os
import time
from contextlib import suppress

from kvconn.net import sockets
from kvconn.net.connection import hang_up
from kvconn.net.serving import Peer

MAX_CONNECTIONS = 16384
MAX_RESERVE = 64  # The most descriptors that are kept free for the engine at any cost.
MAX_REFUSED = 4  # This many peers at a time may take from the reserve to be told of the limit.
MIN_IDLE_SECONDS = 0.5  # A peer that has been quiet for less is probably between two messages.


class Peers:
    """The peers of one listener, by descriptor. The listener's lock guards it.

    A peer is either waiting for an event, or is with the thread that got the event. Only that
    thread closes it. All others hang up on it, which causes an event.
    """

    def __init__(self, any_fd: int, timeout: float) -> None:
        self._any_fd = any_fd
        self._patience = timeout / 2  # The refusal must reach a decoder before it gives up.
        self._by_fd: dict[int, Peer] = {}
        self._refused: set[Peer] = set()
        # These hold the time at which each waiting peer began to wait, and are oldest first.
        self._strangers: dict[Peer, float] = {}
        self._idle: dict[Peer, float] = {}
        self._attached: dict[Peer, float] = {}
        self.deadlines: dict[Peer, float] = {}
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
            if 4 * in_use >= 3 * limit or 2 * len(self) >= limit:
                self._hang_up_on_longest_waiting(self._strangers, self._idle)
            return True

        if self._hang_up_on_longest_waiting(self._strangers, self._idle, self._attached):
            self._used_up_since = None
            return False
        now = time.monotonic()
        if self._used_up_since is None:
            self._used_up_since = now
        if now - self._used_up_since < self._patience or len(self._refused) >= MAX_REFUSED:
            return False
        self.drop_spare()
        return True

    def add(self, peer: Peer, refusal: str) -> None:
        """Keep a peer that was accepted after `make_room`. If there was none, mark it refused."""
        fd = peer.socket.fileno()
        self._by_fd[fd] = peer
        peer.crowded = 2 * fd >= min(sockets.descriptor_limit(), MAX_CONNECTIONS)
        if self._used_up_since is not None:
            too_many = len(self) > MAX_CONNECTIONS
            peer.refusal = f"it has {MAX_CONNECTIONS} busy connections" if too_many else refusal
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
            self.deadlines[peer] = now + peer.wait.seconds
        if peer.connection is None:
            self._strangers[peer] = now
        elif peer.wait.attached:
            self._attached[peer] = now
        elif peer.wait.idle:
            self._idle[peer] = now

    def close(self, peer: Peer) -> None:
        del self._by_fd[peer.socket.fileno()]
        self._refused.discard(peer)
        hang_up(peer.socket)  # A forked child may hold the socket too.
        peer.socket.close()
        self._keep_spare()

    def hang_up_on_all(self) -> None:
        for peer in self._by_fd.values():
            hang_up(peer.socket)

    def hang_up_on_overdue(self, now: float) -> None:
        for peer, deadline in list(self.deadlines.items()):
            if now > deadline:
                self._hang_up(peer)

    def drop_spare(self) -> None:
        if self._spare is not None:
            os.close(self._spare)
            self._spare = None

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

    def _hang_up_on_longest_waiting(self, *choices: dict[Peer, float]) -> bool:
        """Hang up on one peer, from the first of `choices` that has one to spare."""
        now = time.monotonic()
        for waiting in choices:
            peer = next(iter(waiting), None)
            if peer is not None and now - waiting[peer] >= MIN_IDLE_SECONDS:
                self._hang_up(peer)
                return True
        return False

    def _hang_up(self, peer: Peer) -> None:
        self._stop_waiting(peer)
        hang_up(peer.socket)

    def _stop_waiting(self, peer: Peer) -> None:
        for waiting in (self._strangers, self._idle, self._attached, self.deadlines):
            waiting.pop(peer, None)
