"""Where each load runs.

Waking a thread costs about as much as the copy. So a load from a cache that is already mapped is
queued on the GPU by the model's own thread, and confirmed from the board when that thread polls.
All else, and whatever goes wrong with those, goes to the prefiller's thread or the store's.
"""

import contextlib
import queue
import time
from collections import deque
from collections.abc import Callable

from kvconn.copy.base import Fence
from kvconn.copy.driver import CudaError
from kvconn.errors import Failure
from kvconn.handoff.protocol.tickets import Ticket
from kvconn.handoff.session import Connect, Peer, PeerJob, Source
from kvconn.loads import STOPPED, Grant, Load, Result
from kvconn.rank import Rank
from kvconn.store.keys import Prefix
from kvconn.store.worker import StoreJob, StoreWork

SPIN_SECONDS = 0.002
NAP_SECONDS = 0.0002


class Loader:
    """Reports every job exactly once, and only when nothing more will be written for it."""

    def __init__(self, rank: Rank, connect: Connect, store: StoreWork | None) -> None:
        self._rank, self._connect, self._store = rank, connect, store
        self._peers: dict[bytes, Peer] = {}
        self._retired: list[Peer] = []
        self._queued: deque[tuple[PeerJob, Source, Callable[[], bool]]] = deque()
        self._results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self.running = True

    def submit(self, job: PeerJob | StoreJob) -> None:
        if isinstance(job, PeerJob):
            self._from_peer(job)
        elif self._store and self.running:
            self._store.load(job, self._results.put)
        else:
            self._results.put(
                job.failed(STOPPED if self._store else Failure("this rank has no store"))
            )

    def _from_peer(self, job: PeerJob) -> None:
        peer = self._peers.get(job.ticket.engine)
        source = peer.source if peer else None
        try:
            ended = source.start(job) if source else None
        except (CudaError, ValueError) as error:
            self._results.put(job.failed(Failure.of(error)))
            return
        if source and ended:
            self._queued.append((job, source, ended))
        else:
            self._hand_over(job)

    def poll(self, timeout: float) -> list[Result]:
        began = time.monotonic()
        self._collect()
        while self._queued and self._results.empty():
            if (waited := time.monotonic() - began) >= timeout:
                return []
            if waited > SPIN_SECONDS:
                time.sleep(NAP_SECONDS)
            self._collect()
        results = []
        if self._results.empty() and (left := began + timeout - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                results.append(self._results.get(timeout=left))
        while not self._results.empty():
            results.append(self._results.get())
        return results

    def stop(self) -> None:
        """Return once no load is in flight. Until `running` is set again, new ones fail."""
        self.running = False
        self._rank.copier.drain()
        self._collect()
        if self._store:
            self._store.settle()
        peers = [*self._peers.values(), *self._retired]
        self._peers, self._retired = {}, []
        for peer in peers:
            peer.stop()
        for peer in peers:
            peer.thread.join()

    def _collect(self) -> None:
        while self._queued:
            job, source, ended = self._queued[0]
            try:
                if not ended():
                    return
            except CudaError as error:
                self._results.put(job.failed(Failure.of(error)))
            else:
                if source.holds(job):
                    self._results.put(source.result(job))
                else:
                    self._hand_over(job)
            self._queued.popleft()

    def _hand_over(self, job: PeerJob) -> None:
        if not self.running:
            self._results.put(job.failed(STOPPED))
            return
        peer = self._peers.get(job.ticket.engine)
        if peer and peer.submit(job):
            return
        self._retired = [p for p in (*self._retired, peer) if p and p.thread.is_alive()]
        self._peers = {key: p for key, p in self._peers.items() if p.thread.is_alive()}
        try:
            self._peers[job.ticket.engine] = Peer(self._rank, self._connect, self._results.put, job)
        except Exception as error:  # out of threads or descriptors
            self._results.put(job.failed(Failure(f"cannot start loading: {error}")))


def make_job(load: Load, fence: Fence) -> PeerJob | StoreJob:
    if not isinstance(load.grant, Grant):
        raise ValueError("a Load needs the Grant that Consumer.grant or Prefixes.grant returned")
    if isinstance(source := load.grant.source, Prefix):
        return StoreJob(load, fence, source)
    assert isinstance(source, Ticket)
    return PeerJob(load, fence, source)
