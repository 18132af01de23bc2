"""Running loads in the background: one thread for each prefiller, so none holds up another."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvconn.backends import shm
from kvconn.backends.base import Rank, Reader
from kvconn.cache.plan import used_blocks
from kvconn.cache.shards import assign
from kvconn.control import ControlClient
from kvconn.errors import TransferError
from kvconn.protocol.claims import Grant
from kvconn.protocol.tickets import Ticket

log = logging.getLogger(__name__)

IDLE_CHECK_SECONDS = 0.5


@dataclass(frozen=True)
class Load:
    """Fill positions `start` to `stop` (default: all) of `blocks`, a request's whole table."""

    request_id: str
    grant: Grant
    blocks: Sequence[int]
    start: int = 0
    stop: int | None = None


@dataclass(frozen=True)
class Result:
    """How a load ended. After an `error` its positions hold nothing of use."""

    request_id: str
    error: str | None = None
    backend: str | None = None
    nbytes: int = 0
    seconds: float = 0.0


class Job(NamedTuple):
    load: Load
    wait_for_engine: Callable[[], None]


class Loader:
    """Reports every job exactly once, and only when nothing more will be written for it."""

    def __init__(self, rank: Rank, index: int, report: Callable[[Result], None]) -> None:
        self._rank, self._index, self._report = rank, index, report
        self._lock = threading.Lock()
        self._queues: dict[bytes, queue.SimpleQueue[Job | None]] = {}
        self._threads: list[threading.Thread] = []
        self._closing = False

    def submit(self, job: Job) -> None:
        ticket = job.load.grant._ticket
        with self._lock:
            if ticket.engine not in self._queues:
                jobs = self._queues[ticket.engine] = queue.SimpleQueue()
                thread = threading.Thread(
                    target=self._work, args=(ticket, jobs), name="kvconn-load", daemon=True
                )
                thread.start()
                self._threads = [t for t in self._threads if t.is_alive()] + [thread]
            self._queues[ticket.engine].put(job)

    def close(self) -> None:
        """Let loads in flight end, and fail those that wait."""
        with self._lock:
            self._closing = True
            for jobs in self._queues.values():
                jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self, ticket: Ticket, jobs: "queue.SimpleQueue[Job | None]") -> None:
        peer = _Peer(self._rank, self._index)
        try:
            while True:
                try:
                    job = jobs.get(timeout=IDLE_CHECK_SECONDS)
                except queue.Empty:
                    # Unmapping a dead peer's cache lets its replacement have the memory.
                    with self._lock:
                        if jobs.empty() and not peer.alive():
                            del self._queues[ticket.engine]
                            return
                    continue
                if job is None:
                    return
                self._run(peer, job, jobs)
        finally:
            peer.close()

    def _run(self, peer: "_Peer", job: Job, jobs: "queue.SimpleQueue[Job | None]") -> None:
        try:
            if self._closing:
                raise TransferError("the connector is closing")
            result = peer.load(job)
        except TimeoutError:
            # Those behind would each wait as long again.
            address, timeout = job.load.grant._ticket.address, self._rank.options.timeout
            cause = f"the prefiller at {address} did not answer within {timeout:g} s"
            for _ in range(jobs.qsize()):
                if waiting := jobs.get():
                    self._report(Result(waiting.load.request_id, cause))
                else:
                    jobs.put(None)
            result = Result(job.load.request_id, cause)
        except Exception as error:
            if not isinstance(error, TransferError | OSError | ValueError):
                log.exception("kvconn: a load failed unexpectedly")
            result = Result(job.load.request_id, str(error) or repr(error))
        self._report(result)


class _Peer:
    """The readers that together cover this rank's cache, from one prefiller."""

    def __init__(self, rank: Rank, index: int) -> None:
        self._rank, self._index = rank, index
        self._control: ControlClient | None = None
        self._readers: list[Reader] = []

    def alive(self) -> bool:
        return bool(self._readers) and all(reader.alive() for reader in self._readers)

    def load(self, job: Job) -> Result:
        began, load, timeout = time.perf_counter(), job.load, self._rank.options.timeout
        ticket, source = load.grant._ticket, np.frombuffer(load.grant._blocks, "<u4")
        start, stop = load.start, ticket.tokens if load.stop is None else load.stop
        if stop > ticket.tokens:
            raise ValueError(f"the grant covers {ticket.tokens} tokens, not {stop}")
        dest = np.asarray(load.blocks)
        used_blocks(self._rank.cache, dest, start, stop - start, distinct=True)
        control = self._control = self._control or ControlClient(self._rank.secret)
        try:
            if not self.alive():
                self._connect(control, ticket)
            with self._rank.copier.active():
                job.wait_for_engine()
            for reader in self._readers:
                reader.read(source, dest, start, stop)
        except BaseException:
            self._disconnect()
            raise
        control.check(ticket.address, ticket.lease, timeout)
        backend = "+".join(sorted({reader.backend for reader in self._readers}))
        nbytes = (stop - start) * sum(reader.token_bytes for reader in self._readers)
        return Result(load.request_id, None, backend, nbytes, time.perf_counter() - began)

    def close(self) -> None:
        self._disconnect()
        if self._control:
            self._control.close()

    def _connect(self, control: ControlClient, ticket: Ticket) -> None:
        self._disconnect()
        rank = self._rank
        engine = control.check(ticket.address, ticket.lease, rank.options.timeout, True).engine
        if engine is None:
            raise TransferError("the prefiller did not describe itself")
        caches = [endpoint.cache for endpoint in engine.ranks]
        for index, shares in assign(caches, rank.cache, self._index).items():
            address = engine.ranks[index].addresses[shm.NAME]
            reader = shm.connect(rank, address, caches[index], shares)
            self._readers.append(reader)
            fell_back = rank.cache.device == "cuda" and reader.backend != shm.NAME
            log.log(
                logging.WARNING if fell_back and rank.options.map_gpu else logging.INFO,
                "kvconn: loading from rank %d of %s over %s: %s",
                *(index, ticket.address, reader.backend, reader.route),
            )

    def _disconnect(self) -> None:
        while self._readers:
            self._readers.pop().close()
