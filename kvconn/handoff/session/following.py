"""A decoder's rank hears how far prefills have come, and wakes the loads that wait for them.

It keeps one connection to each prefiller rank whose streams it follows, apart from those that carry
KV, so that news never queues behind a copy. One thread, `kvconn-follow`, reads all of them and
keeps the time for the waiting loads. It never waits for the rest of a message, because one frozen
prefiller would then delay every stream. It runs only while there are connections or loads.

A connection that breaks only wakes its loads. Each connects again in its next turn, and fails if
that does.
"""

import logging
import math
import os
import select
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from kvconn.errors import TransferError
from kvconn.executor import start_thread
from kvconn.handoff import control
from kvconn.handoff.limits import descriptor_budget
from kvconn.handoff.protocol.streams import Follow, Progress
from kvconn.handoff.transports.base import PROGRESS, Handshake
from kvconn.net.connection import Connection, HungUp
from kvconn.rank import Rank

log = logging.getLogger(__name__)

IDLE_DESCRIPTOR_SHARE = 1 / 16  # The part of `ulimit -n` that connections without loads may keep.
SWEEP_SECONDS = 1.0  # Idle connections are looked for this often.


class Subscription:
    """One load's interest in a stream. The lock of its Following guards it."""

    def __init__(self, lease: bytes, addresses: dict[int, str]) -> None:
        self.lease = lease
        # These go by the index of the prefiller's rank.
        self.addresses = addresses
        self.latest = dict.fromkeys(addresses, Progress(lease))
        self.feeds: dict[int, _Feed] = {}
        self.has_news = False


class _Feed:
    """The connection to one rank of a prefiller, and the loads that it serves."""

    def __init__(self, address: str, connection: Connection) -> None:
        self.address = address
        self.connection = connection
        self.sending = threading.Lock()  # The socket is not closed while this is held.
        self.open = True
        # By lease. Each subscription has the index by which it knows this rank.
        self.subscriptions: dict[bytes, dict[Subscription, int]] = {}
        self.last_used = time.monotonic()


class _Poller:
    """The descriptors on which one run of the thread sleeps."""

    def __init__(self) -> None:
        with ExitStack() as stack:
            self.epoll = stack.enter_context(select.epoll())
            self.alarm = os.eventfd(0, os.EFD_CLOEXEC)
            stack.callback(os.close, self.alarm)
            self.epoll.register(self.alarm, select.EPOLLIN)
            self.close = stack.pop_all().close


class Following:
    """All the streams that one rank follows. Any thread may use it.

    Only one thread at a time calls `read` for the same prefiller, since that is a part of a turn.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._lock = threading.Lock()  # It guards all that follows, and is never held in a `wake`.
        self._feeds: dict[str, _Feed] = {}  # By address.
        self._feeds_by_fd: dict[int, _Feed] = {}
        self._subscriptions: set[Subscription] = set()
        self._waits: dict[Subscription, tuple[float, Callable[[], None]]] = {}  # With deadlines.
        self._poller: _Poller | None = None  # It is set while the thread runs.
        self._thread: threading.Thread | None = None
        self._sleeps_until = 0.0
        self._stopping = False

    def read(self, subscription: Subscription) -> dict[int, Progress]:
        """Return each rank's latest Progress, after following the stream where that is needed."""
        with self._lock:
            self._start()
            self._subscriptions.add(subscription)
            subscription.has_news = False
        for peer in subscription.addresses:
            feed = subscription.feeds.get(peer)
            if feed is None or not feed.open:
                self._subscribe(subscription, peer)
        with self._lock:
            return dict(subscription.latest)

    def wait(self, subscription: Subscription, seconds: float, wake: Callable[[], None]) -> bool:
        """Call `wake` once, at the next news or after `seconds`.

        Return False instead if there has been news since the last `read`.
        """
        with self._lock:
            if subscription.has_news:
                return False
            deadline = time.monotonic() + seconds
            self._waits[subscription] = deadline, wake
            if deadline < self._sleeps_until:
                self._interrupt_sleep()
        return True

    def wake_now(self, subscription: Subscription) -> None:
        """End a load's wait as news would."""
        with self._lock:
            subscription.has_news = True
            self._interrupt_sleep()

    def cancel(self, subscription: Subscription) -> None:
        """Forget a load that is not waiting. The prefiller forgets it when the stream ends."""
        with self._lock:
            self._subscriptions.discard(subscription)
            for feed in subscription.feeds.values():
                others = feed.subscriptions[subscription.lease]
                del others[subscription]
                if not others:
                    del feed.subscriptions[subscription.lease]
                feed.last_used = time.monotonic()

    def stop(self) -> None:
        """Forget every load and close every connection. No turn may be running."""
        with self._lock:
            self._stopping = True
            thread = self._thread
            self._interrupt_sleep()
        if thread:
            thread.join()
        self._stopping = False

    def _start(self) -> None:
        """Start the thread unless it runs. A limit may raise. The caller holds the lock."""
        if self._poller is not None:
            return
        poller = _Poller()
        try:
            self._thread = start_thread("kvconn-follow", self._run, poller)
        except BaseException:
            poller.close()
            raise
        self._poller = poller

    def _interrupt_sleep(self) -> None:
        if self._poller is not None:
            os.eventfd_write(self._poller.alarm, 1)

    def _subscribe(self, subscription: Subscription, peer: int) -> None:
        address = subscription.addresses[peer]
        with self._lock:
            feed = self._feeds.get(address)
            if feed:
                _attach(subscription, peer, feed)
        if feed is None:
            feed = self._connect(address, subscription, peer)
        with feed.sending:
            try:
                if feed.open:
                    feed.connection.send(Follow(subscription.lease))
            except (HungUp, TimeoutError):
                feed.connection.hang_up()  # The thread then wakes the load, which connects again.

    def _connect(self, address: str, subscription: Subscription, peer: int) -> _Feed:
        connection = self._rank.dial(address)
        with ExitStack() as on_failure:
            on_failure.callback(connection.close)
            connection.send(Handshake(PROGRESS, pairs=(), slot_bytes=0))
            feed = _Feed(address, connection)
            with self._lock:
                assert self._poller is not None  # The thread runs while there is a subscription.
                self._poller.epoll.register(connection.fileno(), select.EPOLLIN)
                self._feeds[address] = feed
                self._feeds_by_fd[connection.fileno()] = feed
                _attach(subscription, peer, feed)
            on_failure.pop_all()
        return feed

    def _run(self, poller: _Poller) -> None:
        next_sweep = time.monotonic() + SWEEP_SECONDS
        while not self._end_if_unneeded(poller):
            try:
                for fd, _ in poller.epoll.poll(self._plan_sleep(next_sweep)):
                    if fd == poller.alarm:
                        os.eventfd_read(fd)
                    else:
                        self._receive(fd, poller)
                self._wake_due()
                if time.monotonic() >= next_sweep:
                    next_sweep = time.monotonic() + SWEEP_SECONDS
                    self._close_idle(poller)
            except Exception:  # The process may be out of memory for a while.
                log.exception("kvconn: could not follow the progress of prefills")
                time.sleep(control.LATE_SECONDS)

    def _end_if_unneeded(self, poller: _Poller) -> bool:
        with self._lock:
            if not self._stopping and (self._subscriptions or self._feeds):
                return False
            for feed in self._feeds.values():
                feed.connection.close()
            for table in self._feeds, self._feeds_by_fd, self._subscriptions, self._waits:
                table.clear()
            self._poller = None
            poller.close()
            return True

    def _plan_sleep(self, latest: float) -> float:
        """Return the seconds until the first wait is over, or until `latest`."""
        with self._lock:
            deadlines = (deadline for deadline, _ in self._waits.values())
            self._sleeps_until = min(min(deadlines, default=math.inf), latest)
            return max(self._sleeps_until - time.monotonic(), 0)

    def _receive(self, fd: int, poller: _Poller) -> None:
        with self._lock:
            feed = self._feeds_by_fd[fd]
        try:
            progress = feed.connection.receive_without_waiting(Progress)
        except (TransferError, OSError, MemoryError):
            with self._lock:
                self._remove(feed, poller)
            _close(feed)
            return
        if progress is None:
            return
        with self._lock:
            for subscription, peer in feed.subscriptions.get(progress.lease, {}).items():
                if progress.ended:  # The load may not have seen the last news before this.
                    subscription.latest[peer] = subscription.latest[peer]._replace(ended=True)
                else:
                    subscription.latest[peer] = progress
                subscription.has_news = True

    def _wake_due(self) -> None:
        now = time.monotonic()
        due = []
        with self._lock:
            for subscription, (deadline, wake) in list(self._waits.items()):
                if subscription.has_news or deadline <= now:
                    del self._waits[subscription]
                    due.append(wake)
        for wake in due:
            wake()

    def _close_idle(self, poller: _Poller) -> None:
        now = time.monotonic()
        allowed = int(descriptor_budget() * IDLE_DESCRIPTOR_SHARE)
        unwanted = []
        with self._lock:
            idle = [feed for feed in self._feeds.values() if not feed.subscriptions]
            idle.sort(key=lambda feed: feed.last_used, reverse=True)
            for place, feed in enumerate(idle):
                if place >= allowed or now - feed.last_used > control.IDLE_SECONDS:
                    self._remove(feed, poller)
                    unwanted.append(feed)
        for feed in unwanted:
            _close(feed)

    def _remove(self, feed: _Feed, poller: _Poller) -> None:
        """Stop using a connection, and tell its loads. The caller holds the lock."""
        feed.open = False
        poller.epoll.unregister(feed.connection.fileno())
        del self._feeds[feed.address]
        del self._feeds_by_fd[feed.connection.fileno()]
        for subscriptions in feed.subscriptions.values():
            for subscription in subscriptions:
                subscription.has_news = True


def _attach(subscription: Subscription, peer: int, feed: _Feed) -> None:
    subscription.feeds[peer] = feed
    feed.subscriptions.setdefault(subscription.lease, {})[subscription] = peer


def _close(feed: _Feed) -> None:
    feed.connection.hang_up()
    with feed.sending:
        feed.connection.close()
