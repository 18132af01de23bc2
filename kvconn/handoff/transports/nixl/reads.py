"""A decoder's NIXL reads, which cannot be cancelled.

The bytes of a read from a frozen prefiller land once that prefiller resumes, even if the handle was
released. So a slot is tied to its read until NIXL itself says that the read has ended:

    State       The slot belongs to   Goes on to
    in flight   the reader            ended, by `finish`; abandoned, by `drop`
    abandoned   nobody                ended, when the "kvconn-nixl" thread sees that it has
    ended       the reader, or pool   nothing

A reader has one read in flight, and none connects to a prefiller that has an abandoned one. So a
silent prefiller ties up one slot. No slot is ever added, so faults cannot exhaust memory.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from kvconn.errors import Cause, TransferError
from kvconn.executor import Executor
from kvconn.handoff.transports.nixl.agent import Agent, NixlError
from kvconn.handoff.transports.nixl.messages import Region
from kvconn.handoff.transports.nixl.staging import Staging
from kvconn.net.connection import HungUp

SPIN_SECONDS = 0.0003  # Within one machine a read ends sooner than a sleep would.
POLL_SECONDS = 0.00005
WATCH_SECONDS = 0.01  # The sleep between polls of abandoned reads.
# A read from a silent prefiller holds its slot for one timeout, which others must outwait.
TIMEOUTS_PER_SLOT = 2
MAX_UNUSED_PEERS = 256


class AllSlotsAbandoned(TransferError):
    """No read can start until some prefiller resumes or dies, so `auto` uses another transport."""

    def __init__(self, message: str) -> None:
        super().__init__(message, cause=Cause.LOCAL_LIMIT)


@dataclass(eq=False)
class Read:
    """One read into one slot."""

    peer: bytes
    slot: int
    handle: int | None = None  # This is None unless bytes may still land.


class Peers:
    """The prefillers' agents to which a decoder's is connected. Any thread may use it.

    A connection outlasts its readers. UCX keeps a socket at both ends for each that is closed while
    both agents live, so closing one whenever a reader had been idle would use descriptors up.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._lock = threading.Lock()
        self._users = Counter[bytes]()  # How many readers and abandoned reads need each peer.
        self._unused: dict[bytes, None] = {}  # An ordered set, with the oldest first.

    def connect(self, metadata: bytes) -> bytes:
        """Return the name of a prefiller's agent, which the caller must `release`."""
        with self._lock:
            peer = self._agent.add_peer(metadata)
            self._users[peer] += 1
            self._unused.pop(peer, None)
        return peer

    def hold(self, peer: bytes) -> None:
        """Add a user to a peer that has one."""
        with self._lock:
            self._users[peer] += 1

    def release(self, peer: bytes) -> None:
        with self._lock:
            self._users[peer] -= 1
            if self._users[peer]:
                return
            del self._users[peer]
            self._unused[peer] = None
            if len(self._unused) > MAX_UNUSED_PEERS:
                self._disconnect(next(iter(self._unused)))

    def disconnect_if_unused(self, peer: bytes) -> None:
        with self._lock:
            if peer in self._unused:
                self._disconnect(peer)

    def _disconnect(self, peer: bytes) -> None:
        del self._unused[peer]
        self._agent.remove_peer(peer)


class Reads:
    """The reads of all of a rank's readers. Any thread may use it."""

    def __init__(self, staging: Staging, timeout: float) -> None:
        self.staging = staging
        self._agent = staging.agent
        self.peers = Peers(staging.agent)
        self._timeout = timeout
        self._changed = threading.Condition()  # It guards the following.
        self._abandoned: list[Read] = []
        self._closed = False
        self._watcher = Executor("kvconn-nixl")

    def await_abandoned(self, peer: bytes) -> None:
        """Wait until a peer has no abandoned read, or raise TimeoutError."""

        def has_none() -> bool:
            self._reclaim()
            return all(read.peer != peer for read in self._abandoned)

        with self._changed:
            if not self._changed.wait_for(has_none, self._timeout):
                raise TimeoutError

    def shortage(self) -> str | None:
        """Return why no read can start until some prefiller resumes or dies, if that is so."""
        count = len(self.staging.slots)
        with self._changed:
            self._reclaim()
            if len(self._abandoned) < count:
                return None
        return (
            f"this process is out of staging for NIXL: all {count} slots await bytes from "
            "prefillers that went silent; restart those, or raise nixl_staging"
        )

    def take_slot(self) -> int:
        self._raise_if_all_abandoned()
        slot = self.staging.pool.take(TIMEOUTS_PER_SLOT * self._timeout)
        if slot is None:
            self._raise_if_all_abandoned()
            busy = "this process is out of staging for NIXL; raise nixl_staging"
            raise TransferError(busy, cause=Cause.LOCAL_LIMIT)
        return slot

    def start(self, read: Read, source: Region) -> None:
        dest = self.staging.slots[read.slot].part(0, source.size)
        read.handle = self._agent.prepare_read(read.peer, source, dest)
        self._agent.start(read.handle)

    def finish(self, read: Read, peer_is_alive: Callable[[], bool]) -> None:
        """Wait until a read's bytes are in its slot. This raises if they are not in time."""
        began = time.monotonic()
        while True:
            # The clock is read first, so a process that was frozen meanwhile still asks once more.
            waited = time.monotonic() - began
            if self._has_ended(read):
                return
            if waited > self._timeout:
                raise TimeoutError
            if waited > SPIN_SECONDS:
                if not peer_is_alive():  # RDMA takes many seconds to notice a peer that is gone.
                    raise HungUp
                time.sleep(POLL_SECONDS)

    def drop(self, read: Read) -> None:
        """Give a read's slot back, now or when no more bytes can land in it."""
        if read.handle is None:
            self.staging.pool.give_back(read.slot)
            return
        with self._changed:
            self._abandoned.append(read)
            self.peers.hold(read.peer)  # NIXL cannot report on a read once its peer is removed.
            self._reclaim()
            if self._abandoned:
                self._watcher.submit(self._watch)  # Without a thread, new readers call `_reclaim`.

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._watcher.close()
        self._watcher.join()
        for read in self._abandoned:
            self._release(read)
        self._abandoned.clear()
        self.staging.close()

    def _raise_if_all_abandoned(self) -> None:
        if self._abandoned and (shortage := self.shortage()):
            raise AllSlotsAbandoned(shortage)

    def _has_ended(self, read: Read) -> bool:
        """Return whether a read has succeeded, or raise NixlError if it has failed."""
        assert read.handle is not None
        try:
            if not self._agent.has_ended(read.handle):
                return False
        except NixlError:  # UCX fails a read only once it has shut down the connection.
            self._release(read)
            raise
        self._release(read)
        return True

    def _release(self, read: Read) -> None:
        if read.handle is not None:
            self._agent.release(read.handle)
            read.handle = None

    def _watch(self) -> None:
        with self._changed:
            while self._abandoned and not self._closed:
                self._reclaim()
                self._changed.wait(WATCH_SECONDS)

    def _reclaim(self) -> None:
        """Give back the slots of the abandoned reads that have ended. The caller holds the lock."""
        for read in self._abandoned.copy():
            try:
                if not self._has_ended(read):
                    continue
            except NixlError:
                pass
            self._abandoned.remove(read)
            self.peers.release(read.peer)
            self.staging.pool.give_back(read.slot)
            self._changed.notify_all()
