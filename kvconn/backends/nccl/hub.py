"""What all of a rank's communicators share: the staging memory, and a bound on their number."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack

from kvconn.backends.base import Rank
from kvconn.backends.link import Link
from kvconn.backends.nccl import library
from kvconn.copy import driver
from kvconn.errors import TransferError

log = logging.getLogger(__name__)

SLOTS = 4


class Hub:
    """NCCL's kernels spin until their peer's run, so two on one GPU can wait for each other.

    A rank therefore does one transfer at a time: the one that holds `turn`, and with it `slots`.
    """

    def __init__(self, rank: Rank) -> None:
        if rank.cache.device != "cuda":
            raise ValueError("NCCL needs a cache on a GPU")
        library.load()
        self.rank, self.order = rank, os.urandom(16)
        step = rank.options.nccl_staging // SLOTS // 256 * 256
        with rank.copier.active():
            try:
                base = driver.get("cuMemAlloc_v2", SLOTS * step)
            except driver.CudaError as error:
                raise ValueError(f"no room for NCCL ({error}); lower nccl_staging") from None
        self.slots = range(base, base + SLOTS * step, step)
        self.turn = threading.Lock()
        self.idle: dict[Link, None] = {}  # least recently used first
        self.in_use = 0
        self._changed = threading.Condition()

    def admission(self, evict: bool, stack: ExitStack) -> Callable[[float], bool]:
        """A wait for room for one more communicator, which is then held until `stack` closes."""
        limit, evicted = self.rank.options.nccl_peers, False

        def admit(seconds: float) -> bool:
            nonlocal evicted
            with self._changed:
                if self.in_use >= limit and not evict:
                    raise TransferError(f"all {limit} communicators are in use; raise nccl_peers")
                if self.in_use >= limit and not evicted and self.idle:
                    log.warning("kvconn: closing an idle communicator; raise nccl_peers")
                    next(iter(self.idle)).hang_up()
                    del self.idle[next(iter(self.idle))]
                    evicted = True
                if not self._changed.wait_for(lambda: self.in_use < limit, seconds):
                    return False
                self.in_use += 1
            stack.callback(self._leave)
            return True

        return admit

    def set_idle(self, link: Link, idle: bool) -> None:
        with self._changed:
            self.idle.pop(link, None)
            if idle:
                self.idle[link] = None

    def close(self) -> None:
        """Call once every link is closed. Memory that NCCL may yet touch is never freed."""
        with self._changed:
            quiet = self._changed.wait_for(lambda: not self.in_use, self.rank.options.timeout)
        if quiet:
            with self.rank.copier.active():
                driver.call("cuMemFree_v2", self.slots.start)

    def _leave(self) -> None:
        with self._changed:
            self.in_use -= 1
            self._changed.notify_all()
