"""The bound on a rank's communicators. Each is known by its link."""

import logging
import threading

from kvconn.backends.link import Link
from kvconn.errors import TransferError

log = logging.getLogger(__name__)


class Places:
    def __init__(self, limit: int) -> None:
        self._limit, self._changed = limit, threading.Condition()
        self.held: set[Link] = set()
        self._idle: dict[Link, None] = {}  # least recently used first
        self._leaving: set[Link] = set()

    def take(self, link: Link, evict: bool, seconds: float) -> bool:
        """Wait up to `seconds` for a place. Without `evict`, a full house is an error."""
        with self._changed:
            if len(self.held) - len(self._leaving) >= self._limit:
                if not evict:
                    raise TransferError(f"all {self._limit} communicators (nccl_peers) are in use")
                if victim := next(iter(self._idle), None):
                    log.warning("kvconn: closing an idle communicator; raise nccl_peers")
                    self.leave(victim)
            if self._changed.wait_for(lambda: len(self.held) < self._limit, seconds):
                self.held.add(link)
            return link in self.held

    def set_idle(self, link: Link, idle: bool) -> None:
        with self._changed:
            self._idle.pop(link, None)
            if idle and link not in self._leaving:
                self._idle[link] = None

    def leave(self, link: Link) -> None:
        """Hang up, which makes both ends abort."""
        with self._changed:
            self._idle.pop(link, None)
            self._leaving |= self.held & {link}
            link.hang_up()

    def free(self, link: Link) -> None:
        """The abort is over."""
        with self._changed:
            self.held.discard(link)
            self._leaving.discard(link)
            self._changed.notify_all()

    def wait_empty(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self.held, seconds)
