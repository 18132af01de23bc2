"""What all of a rank's communicators share: the staging memory, and a bound on their number."""

import os
import threading

from kvconn.backends.base import Rank
from kvconn.backends.nccl import library
from kvconn.backends.nccl.places import Places
from kvconn.copy import driver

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
        self.places = Places(rank.options.nccl_peers)

    def settle(self) -> bool:
        """With every link closed, wait for the aborts. False if one is stuck."""
        return self.places.wait_empty(self.rank.options.timeout)

    def close(self) -> None:
        if self.settle():  # memory that NCCL may yet touch is never freed
            with self.rank.copier.active():
                driver.call("cuMemFree_v2", self.slots.start)
