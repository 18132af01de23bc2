"""Accepting connections, and serving any number of them with a few threads.

A connection that waits for its peer costs one descriptor and no thread; serving.py says how.
peers.py decides which connections are kept when descriptors run short.
"""

import logging
import math
import os
import secrets
import select
import socket
import threading
import time
from collections import deque
from contextlib import ExitStack

from kvconn.config.options import Options
from kvconn.errors import Cause, OutOfThreads, cause_of
from kvconn.executor import IDLE_SECONDS, return_freed_memory, start_thread
from kvconn.net import sockets
from kvconn.net.peers import Peers
from kvconn.net.serving import Peer, Serve

log = logging.getLogger(__name__)

MIN_THREADS = 16
TICK_SECONDS = 0.1  # Deadlines are looked at this often, while there are any.
EVENTS_BETWEEN_TURNS = 16
CROWD = 64  # Returning freed memory takes milliseconds, which only this many peers repay.
WARNING_SECONDS = 60  # A listener that refuses peers says so this often.

_ARMED = select.EPOLLONESHOT  # Each event then goes to one thread, which owns that peer.


def max_threads(options: Options) -> int:
    """Return how many sockets may move bytes at once in one direction: those of two loads."""
    return max(MIN_THREADS, 2 * options.tcp_sockets)


class Listener:
    """A listening socket, its peers, and the "kvconn-link" threads that serve them.

    It listens on an abstract Unix socket, or with `tcp` at the options' host and ports. The owner's
    thread calls the public methods.

        State    A new peer is   `pause`   `resume`   `close`
        open     served          paused    open       closed
        paused   hung up on      paused    open       closed
        closed   refused         closed    closed     closed

    Every free thread waits for the next event and handles it itself. An Executor would add the
    waking of a second thread to each load. One thread always stays free, to accept, authenticate
    and queue peers, and the others end when they have been idle.
    """

    def __init__(self, serve: Serve, secret: bytes, options: Options, tcp: bool = False) -> None:
        self._serve = serve
        self._secret = secret
        self._timeout = options.timeout
        self._encrypt = options.encrypt and tcp
        self._max_busy = max_threads(options)
        self._changed = threading.Condition(threading.Lock())  # It guards the following.
        self._queue: deque[Peer] = deque()  # These are ready, and wait for a thread.
        self._threads: set[threading.Thread] = set()
        self._free = 0  # The number of threads that are not serving a peer.
        self._busy = 0  # The number that are, and that count against the limit.
        self._accepting = True  # This is False while new peers are left in the backlog.
        self._next_tick = 0.0
        self._most_peers = 0  # Since memory was last returned to the system.
        self._warned = -math.inf
        self._paused = False
        self._closed = False

        # The name is part of every key, so a process that later takes the port cannot pass for
        # this listener.
        self.address = f"kvconn-{secrets.token_hex(16)}"
        with ExitStack() as stack:
            if tcp:
                self._socket, host_port = sockets.listen(options)
                self.address += f"@{host_port}"
            else:
                self._socket = sockets.listen_unix(self.address)
            stack.enter_context(self._socket)
            self._socket.setblocking(False)
            self._stop = os.eventfd(0, os.EFD_CLOEXEC)
            stack.callback(os.close, self._stop)
            self._peers = Peers(self._stop, options.timeout)
            stack.callback(self._peers.drop_spare)
            self._epoll = stack.enter_context(select.epoll())
            self._epoll.register(self._stop, select.EPOLLIN)
            self._epoll.register(self._socket, select.EPOLLIN | _ARMED)
            with self._changed:
                self._start_thread()
            self._resources = stack.pop_all()

    def pause(self) -> None:
        """Hang up on every peer, new ones too, and return once none is being served."""
        with self._changed:
            self._paused = True
            self._peers.hang_up_on_all()
            self._changed.wait_for(lambda: not self._peers)

    def resume(self) -> None:
        self._paused = False

    def close(self) -> None:
        """Stop listening, and return once no peer is being served."""
        if self._closed:
            return
        self.pause()
        with self._changed:
            self._closed = True
            threads = self._threads.copy()
        os.eventfd_write(self._stop, 1)
        for thread in threads:
            thread.join()
        self._socket.shutdown(socket.SHUT_RDWR)  # A forked child may hold the socket too.
        self._resources.close()

    def _start_thread(self) -> None:
        """Add a free thread, or raise OutOfThreads. The caller holds the lock."""
        self._threads.add(start_thread("kvconn-link", self._work))
        self._free += 1

    def _work(self) -> None:
        last_served = time.monotonic()
        while not self._closed:
            try:
                if self._handle_next_event():
                    last_served = time.monotonic()
                elif time.monotonic() - last_served > IDLE_SECONDS and self._retire():
                    return
            except Exception:  # Even without memory, the listener must go on.
                log.exception("kvconn: a listener met an unexpected error")
                time.sleep(TICK_SECONDS)

    def _retire(self) -> bool:
        with self._changed:
            if self._free == 1 or self._closed:
                return False
            self._free -= 1
            self._threads.remove(threading.current_thread())
            return True

    def _handle_next_event(self) -> bool:
        """Wait for one event and handle it. Return whether this thread has served a peer."""
        with self._changed:
            now = time.monotonic()
            if now >= self._next_tick:
                self._next_tick = now + TICK_SECONDS
                self._peers.tick(now)
                self._accept_again()
            at_rest = len(self._threads) == 1 and self._accepting and not self._peers.need_ticks()
        events = self._epoll.poll(None if at_rest else TICK_SECONDS, 1)
        if not events or self._closed:
            return False
        ((fd, _),) = events
        if fd == self._socket.fileno():
            self._accept()
            return False
        return self._dispatch(fd)

    def _accept(self) -> None:
        with self._changed:
            self._accepting = False  # If this returns early, a tick or a closing peer undoes it.
            if not self._paused and not self._peers.make_room():
                return
            try:
                accepted, _ = self._socket.accept()
            except OSError as error:
                if cause_of(error) != Cause.LOCAL_LIMIT:
                    self._accept_again()
                return
            self._accept_again()
            peer = Peer(accepted, self.address, self._secret, self._timeout, self._encrypt)
            if self._paused or not peer.greet():
                accepted.close()
                return
            self._epoll.register(accepted, select.EPOLLIN | _ARMED)
            self._peers.add(peer)
            self._most_peers = max(self._most_peers, len(self._peers))

    def _accept_again(self) -> None:
        if not self._accepting:
            self._epoll.modify(self._socket, select.EPOLLIN | _ARMED)
            self._accepting = True

    def _dispatch(self, fd: int) -> bool:
        """Serve a peer that is ready, and then those that are queued. Or else queue it."""
        with self._changed:
            peer = self._peers.take(fd)
            blocks = peer.needs_thread()
            counted = not peer.wait.extra_thread
            if blocks:
                try:
                    if not self._leave_free_threads(counted):
                        self._queue.append(peer)
                        return False
                except OutOfThreads as error:
                    peer.refusal = str(error)
                    blocks = False
        if not blocks:
            self._take_turn(peer)
            return False
        self._serve_and_return(peer, counted)
        return True

    def _leave_free_threads(self, counted: bool) -> bool:
        """Make this thread a busy one, or return False if the peer must wait for another.

        This raises OutOfThreads if no other would come. The caller holds the lock.
        """
        if counted and self._busy >= self._max_busy:
            return False
        if self._free == 1:
            try:
                self._start_thread()
            except OutOfThreads:
                if not self._busy:
                    raise
                return False
        self._free -= 1
        self._busy += counted
        return True

    def _serve_and_return(self, first: Peer, counted: bool) -> None:
        """Give a turn to `first` and to each queued peer, and then make this thread free again."""
        peer = first
        while True:
            try:
                self._take_turn(peer)
                if counted and self._queue:
                    self._help_with_events()
            except Exception:
                log.exception("kvconn: a listener met an unexpected error")
            with self._changed:
                if not counted or not self._queue:
                    self._free += 1
                    self._busy -= counted
                    return
                peer = self._queue.popleft()

    def _help_with_events(self) -> None:
        """Accept, authenticate and queue, since one free thread cannot keep up with a burst."""
        for _ in range(EVENTS_BETWEEN_TURNS):
            events = self._epoll.poll(0, 1)
            if not events or self._closed:
                return
            ((fd, _),) = events
            if fd == self._socket.fileno():
                self._accept()
                continue
            with self._changed:
                peer = self._peers.take(fd)
                if peer.wait.extra_thread:  # It must not be queued, so a free thread gets it.
                    self._park(peer)
                    return
                if peer.needs_thread():
                    self._queue.append(peer)
                    continue
            self._take_turn(peer)

    def _park(self, peer: Peer) -> None:
        """Let the peer wait for its next event. The caller holds the lock."""
        self._peers.put_back(peer)
        self._epoll.modify(peer.socket, peer.wait.event | _ARMED)

    def _others_wait(self) -> bool:
        return bool(self._queue)

    def _take_turn(self, peer: Peer) -> None:
        goes_on = peer.take_turn(self._serve, self._others_wait, quiet=self._paused)
        if goes_on:
            with self._changed:
                self._park(peer)
            return
        peer.end()
        with self._changed:
            self._epoll.unregister(peer.socket)
            self._peers.close(peer)
            self._accept_again()
            self._changed.notify_all()
            if peer.refusal and peer.connection and not self._paused:
                self._warn(peer.refusal)
            crowd_has_left = self._most_peers >= CROWD and not self._peers
            if crowd_has_left:
                self._most_peers = 0
        if crowd_has_left:
            return_freed_memory()

    def _warn(self, refusal: str) -> None:
        now = time.monotonic()
        if now - self._warned > WARNING_SECONDS:
            self._warned = now
            log.warning("kvconn: turned a decoder away: %s", refusal)
