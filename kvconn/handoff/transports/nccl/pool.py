"""The bound on a rank's communicators. Each is known by its link."""

import logging
import os
import threading

from kvconn.copy import driver
from kvconn.errors import TransferError
from kvconn.handoff.transports.nccl import bindings
from kvconn.net.connection import Connection
from kvconn.rank import Rank

log = logging.getLogger(__name__)


class CommunicatorPool:
    def __init__(self, limit: int) -> None:
        self._limit, self._changed = limit, threading.Condition()
        self.held: set[Connection] = set()
        self._idle: dict[Connection, None] = {}  # least recently used first
        self._leaving: set[Connection] = set()

    def take(self, link: Connection, evict: bool, seconds: float) -> bool:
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

    def set_idle(self, link: Connection, idle: bool) -> None:
        with self._changed:
            self._idle.pop(link, None)
            if idle and link not in self._leaving:
                self._idle[link] = None

    def leave(self, link: Connection) -> None:
        """Hang up, which makes both ends abort."""
        with self._changed:
            self._idle.pop(link, None)
            self._leaving |= self.held & {link}
            link.hang_up()

    def free(self, link: Connection) -> None:
        """The abort is over."""
        with self._changed:
            self.held.discard(link)
            self._leaving.discard(link)
            self._changed.notify_all()

    def wait_empty(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self.held, seconds)


SLOTS = 4


class NcclContext:
    """NCCL's kernels spin until their peer's run, so two on one GPU can wait for each other.

    A rank therefore does one transfer at a time: the one that holds `turn`, and with it `slots`.
    """

    def __init__(self, rank: Rank) -> None:
        if rank.cache.device != "cuda":
            raise ValueError("NCCL needs a cache on a GPU")
        bindings.load()
        self.rank, self.order = rank, os.urandom(16)
        step = rank.options.nccl_staging // SLOTS // 256 * 256
        with rank.copier.device_context():
            try:
                base = driver.get("cuMemAlloc_v2", SLOTS * step)
            except driver.CudaError as error:
                raise ValueError(f"no room for NCCL ({error}); lower nccl_staging") from None
        self.slots = range(base, base + SLOTS * step, step)
        self.turn = threading.Lock()
        self.places = CommunicatorPool(rank.options.nccl_peers)

    def settle(self) -> bool:
        """With every link closed, wait for the aborts. False if one is stuck."""
        return self.places.wait_empty(self.rank.options.timeout)

    def close(self) -> None:
        if self.settle():  # memory that NCCL may yet touch is never freed
            with self.rank.copier.device_context():
                driver.call("cuMemFree_v2", self.slots.start)
