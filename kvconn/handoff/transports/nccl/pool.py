"""What all of a rank's NCCL communicators share: staging memory, a lock, and a limit."""

import logging
import os
import threading
import time

from kvconn.copy import driver
from kvconn.copy.free_memory import require_free_memory
from kvconn.errors import TransferError
from kvconn.handoff.transports.base import Unusable
from kvconn.handoff.transports.nccl import bindings
from kvconn.net.connection import Connection
from kvconn.rank import Rank

log = logging.getLogger(__name__)

SLOTS = 4
SLOT_ALIGNMENT = 256
IDLE_SECONDS = 30.0  # A communicator that has been idle for this long gives way to any new peer.

# NCCL does not say what it will allocate, so these are estimates. The first loads its kernels.
FIRST_COMMUNICATOR_BYTES = 640 << 20
COMMUNICATOR_BYTES = 128 << 20


class CommunicatorPool:
    """Keeps a rank within `nccl_peers` communicators, each of which costs GPU memory.

    A communicator is known here by its connection. Any thread may call the pool.

        State     Meaning                                Left by
        busy      It is being set up, or transferring.   `set_idle`, `hang_up`
        idle      It may be evicted.                     `set_idle`, `hang_up`, eviction
        closing   Its abort has not ended.               `release`

    `acquire` admits a communicator as busy. It counts against the limit until `release`.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._changed = threading.Condition()
        self.held: set[Connection] = set()  # These are in any of the three states.
        self._idle: dict[Connection, float] = {}  # When each was last used, oldest first.
        self._closing: set[Connection] = set()

    def acquire(self, connection: Connection, evict: bool, seconds: float) -> bool:
        """Wait up to `seconds` for room for a communicator, and return whether it was admitted.

        If the pool is full and none is closing, this evicts an idle one. Without `evict` it does so
        only if that has been idle for long, and else raises.
        """
        with self._changed:
            staying = len(self.held) - len(self._closing)
            if staying >= self._limit:
                if not evict and not self._has_long_idle():
                    raise TransferError(f"all {self._limit} communicators (nccl_peers) are in use")
                self._evict_longest_idle()
            if self._changed.wait_for(lambda: len(self.held) < self._limit, seconds):
                self.held.add(connection)
            return connection in self.held

    def set_idle(self, connection: Connection, idle: bool) -> None:
        with self._changed:
            self._idle.pop(connection, None)
            if idle and connection not in self._closing:
                self._idle[connection] = time.monotonic()

    def hang_up(self, connection: Connection) -> None:
        """End a connection, which makes both ends abort their communicator."""
        with self._changed:
            self._idle.pop(connection, None)
            if connection in self.held:
                self._closing.add(connection)
            connection.hang_up()

    def release(self, connection: Connection) -> None:
        """Give back a communicator's room, once its abort has ended."""
        with self._changed:
            self.held.discard(connection)
            self._closing.discard(connection)
            self._changed.notify_all()

    def wait_empty(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self.held, seconds)

    def _has_long_idle(self) -> bool:
        now = time.monotonic()
        return now - next(iter(self._idle.values()), now) > IDLE_SECONDS

    def _evict_longest_idle(self) -> None:
        if self._idle:
            log.warning("kvconn: closing an idle communicator; raise nccl_peers")
            self.hang_up(next(iter(self._idle)))


class NcclContext:
    """A rank's staging slots on the GPU, the lock on them, and its pool of communicators.

    NCCL's kernels spin until their peer's run, so two of them on one GPU could wait for each other.
    A rank therefore runs one transfer at a time, and only the thread that holds `transfer_lock`
    may use the slots.
    """

    kernels_loaded = False  # The first communicator that works sets this.

    def __init__(self, rank: Rank) -> None:
        if rank.cache.device != "cuda":
            raise Unusable("NCCL needs a cache on a GPU")
        try:
            bindings.load()
        except ValueError as error:
            raise Unusable(str(error)) from None
        self.rank = rank
        # Of any two ranks, the one with the smaller value acquires its locks first.
        self.lock_order = os.urandom(16)
        self.slots = _allocate_slots(rank)
        self.transfer_lock = threading.Lock()
        self.pool = CommunicatorPool(rank.options.nccl_peers)

    def require_memory(self) -> None:
        """Raise OutOfGpuMemory unless the GPU has room for one more communicator."""
        size = COMMUNICATOR_BYTES if self.kernels_loaded else FIRST_COMMUNICATOR_BYTES
        with self.rank.copier.device_context():
            require_free_memory(size, "an NCCL communicator")

    def wait_for_aborts(self) -> bool:
        """Wait for the communicators of closed connections to go. Return False if one is stuck."""
        return self.pool.wait_empty(self.rank.options.timeout)

    def close(self) -> None:
        if not self.wait_for_aborts():
            return  # NCCL may still touch the slots, so they are never freed.
        with self.rank.copier.device_context():
            driver.call("cuMemFree_v2", self.slots.start)


def _allocate_slots(rank: Rank) -> range:
    """Allocate `nccl_staging` bytes of GPU memory, and return the addresses of its slots."""
    slot_bytes = rank.options.nccl_staging // SLOTS
    slot_bytes -= slot_bytes % SLOT_ALIGNMENT
    size = SLOTS * slot_bytes
    with rank.copier.device_context():
        try:
            require_free_memory(size, "NCCL's staging")
            base = driver.get("cuMemAlloc_v2", size)
        except driver.CudaError as error:
            raise Unusable(f"no room for NCCL ({error}); lower nccl_staging") from None
    return range(base, base + size, slot_bytes)
