"""One prefiller as a rank sees it: the readers that together cover this rank's cache."""

import logging
import queue
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress

from kvconn.cache.groups import NULL_BLOCK, BlockTables, GroupPair, group_pairs
from kvconn.cache.plan import Blocks, used_blocks
from kvconn.cache.sharding import assign
from kvconn.cache.slots import token_bytes
from kvconn.copy.base import Fence
from kvconn.errors import Failure, TransferError
from kvconn.handoff.control import ControlClient
from kvconn.handoff.lease_table import LeaseTableView
from kvconn.handoff.protocol.messages import EngineDescription, silent
from kvconn.handoff.protocol.tickets import Table, Ticket
from kvconn.handoff.transports import nccl, shm
from kvconn.handoff.transports.base import Reader, RowRange
from kvconn.handoff.transports.registry import Transports
from kvconn.loads import Load, LoadJob, Result
from kvconn.net.connection import HungUp
from kvconn.rank import Rank
from kvconn.tracing import span


class PeerJob(LoadJob):
    def __init__(self, load: Load, fence: Fence, ticket: Ticket) -> None:
        super().__init__(load, fence)
        self.ticket, self.source = ticket, BlockTables(map(_unpacked, ticket.tables))


def _unpacked(table: Table) -> list[int]:
    return [
        *[NULL_BLOCK] * table.first,
        *struct.unpack(f"<{len(table.blocks) // 4}i", table.blocks),
    ]


class Source:
    """One thread makes it, reads and closes it. The model's thread may call `start` and `holds`."""

    def __init__(
        self, rank: Rank, backends: Transports, index: int, engine: EngineDescription, name: str
    ) -> None:
        self._rank, self._readers = rank, []
        self._lock, self._open = threading.Lock(), True
        self._legs: list[
            tuple[Reader, int, GroupPair, int]
        ] = []  # with its index there, and row size
        self._board: LeaseTableView | None = None
        with ExitStack() as stack:
            caches = [endpoint.cache for endpoint in engine.ranks]
            wanted = assign(caches, rank.cache, index)
            if rank.options.backend == nccl.NAME and len(wanted) > rank.options.nccl_peers:
                raise TransferError(f"this rank reads {len(wanted)} others; raise nccl_peers")
            for peer, shares in wanted.items():
                its = group_pairs(caches[peer], rank.cache, shares)
                asked = tuple(leg.slices for leg in its)
                reader = backends.connect(engine.ranks[peer], asked, f"rank {peer} of {name}")
                self._readers.append(stack.enter_context(closing(reader)))
                for i, leg in enumerate(its):
                    self._legs.append((reader, i, leg, token_bytes(rank.cache, leg.slices)))
            if all(reader.transport.startswith(shm.NAME) for reader in self._readers):
                with suppress(TransferError):  # its scheduler may be on another host
                    board = LeaseTableView(engine.lease_table, rank.secret, rank.options.timeout)
                    self._board = stack.enter_context(closing(board))
            self._stack = stack.pop_all()
        self.mapped = any(reader.one_sided for reader in self._readers)
        self._backend = "+".join(sorted({reader.transport for reader in self._readers}))

    def start(self, job: PeerJob) -> Callable[[], bool] | None:
        """Queue the copy, if it needs nothing of the peer. The result says when it has ended."""
        with self._lock:
            if not (self._open and self._board and all(r.one_sided for r in self._readers)):
                return None
            with span("copy", job.request_id):
                try:
                    transfers = deque(
                        r.submit(rows, job.fence) for r, rows in self._ranges(job).items()
                    )
                except BaseException:
                    self._rank.copier.drain()
                    raise

        def ended() -> bool:
            while transfers and transfers[0].poll():
                transfers.popleft()
            return not transfers

        return ended

    def read(self, job: PeerJob) -> None:
        for (_, _, leg, _), (source, dest, start, stop) in zip(
            self._legs, self._spans(job), strict=True
        ):
            used_blocks(leg.dest.cache, dest, start, stop - start, distinct=True)
            used_blocks(leg.source.cache, source, start, stop - start)
        with span("wait", job.request_id), self._rank.copier.device_context():
            job.fence.synchronize()
        with span("copy", job.request_id):
            for reader, ranges in self._ranges(job).items():
                transfer = reader.submit(ranges, job.fence)
                while not transfer.poll():
                    time.sleep(0)

    def _ranges(self, job: PeerJob) -> dict[Reader, list[RowRange]]:
        ranges: dict[Reader, list[RowRange]] = {reader: [] for reader in self._readers}
        for (reader, index, *_), rows in zip(self._legs, self._spans(job), strict=True):
            ranges[reader].append(RowRange(index, *rows))
        return ranges

    def holds(self, job: PeerJob) -> bool:
        """Whether the board confirms a copy that has ended."""
        with span("confirm", job.request_id), self._lock:
            if not (self._open and self._board):
                return False
            return self._board.holds(job.ticket.lease) and self._readers_alive()

    def alive(self) -> bool:
        with self._lock:
            return self._open and (not self._board or self._board.alive()) and self._readers_alive()

    def result(self, job: PeerJob) -> Result:
        rows = ((leg.dest.rows(job.start, job.stop), size) for _, _, leg, size in self._legs)
        return job.succeeded(self._backend, sum((b - a) * size for (a, b), size in rows))

    def close(self) -> None:
        with self._lock:
            self._open = False
        self._stack.close()

    def _spans(self, job: PeerJob) -> Iterator[tuple[Blocks, Blocks, int, int]]:
        for _, _, leg, _ in self._legs:
            if leg.dest.group.state and job.stop != job.ticket.tokens:
                raise ValueError("a recurrent state cannot be loaded for part of its prompt")
            tables = job.source[leg.source.table], job.dest[leg.dest.table]
            yield *tables, *leg.dest.rows(job.start, job.stop)

    def _readers_alive(self) -> bool:
        # A mapping outlives its owner's use of the memory, so a finished copy proves nothing.
        return all(reader.alive() for reader in self._readers)


log = logging.getLogger(__name__)

IDLE_CHECK_SECONDS = 0.5

Connect = Callable[[EngineDescription, str], Source]


class Peer:
    def __init__(
        self, rank: Rank, connect: Connect, report: Callable[[Result], None], first: PeerJob
    ) -> None:
        self._rank, self._connect, self._report = rank, connect, report
        self._engine: EngineDescription | None = None
        self.source: Source | None = None
        self._control = ControlClient(rank.secret)
        self._jobs: queue.SimpleQueue[PeerJob | None] = queue.SimpleQueue()
        self._jobs.put(first)
        self._lock, self._accepting = threading.Lock(), True
        self.thread = threading.Thread(target=self._work, name="kvconn-load", daemon=True)
        self.thread.start()

    def submit(self, job: PeerJob) -> bool:
        """False if the thread has retired, as it does once its prefiller is gone."""
        with self._lock:
            if self._accepting:
                self._jobs.put(job)
            return self._accepting

    def stop(self) -> None:
        """Let the load in flight end, and fail those that wait."""
        with self._lock:
            self._accepting = False
            self._jobs.put(None)

    def _work(self) -> None:
        with closing(self._control):
            try:
                while job := self._next():
                    self._report(self._attempt(job))
            finally:
                self._disconnect()

    def _next(self) -> PeerJob | None:
        while True:
            try:
                return self._jobs.get(timeout=IDLE_CHECK_SECONDS)
            except queue.Empty:
                # Unmapping a dead peer's cache lets its replacement have the memory.
                with self._lock:
                    if self._jobs.empty() and not (self.source and self.source.alive()):
                        self._accepting = False
                        return None

    def _attempt(self, job: PeerJob) -> Result:
        if not self._accepting:
            return job.failed(Failure("the connector is closing"))
        began, timeout = time.monotonic(), self._rank.options.timeout
        try:
            return self._load(job)
        except TimeoutError as error:
            cause = silent(job.ticket.address, timeout)
            cause += f": {error}" if error.args else ""
        except Exception as error:
            if not isinstance(error, TransferError | OSError | ValueError):
                log.exception("kvconn: a load failed unexpectedly")
            cause = str(error) or repr(error)
        if time.monotonic() - began >= timeout:  # each that waits would take as long again
            for _ in range(self._jobs.qsize()):
                if waiting := self._jobs.get():
                    self._report(waiting.failed(Failure(cause)))
                else:
                    self._jobs.put(None)
        return job.failed(Failure(cause))

    def _load(self, job: PeerJob) -> Result:
        if self.source and self.source.alive():
            # A connection can end unseen while it is idle, so a hang-up earns one new one.
            with suppress(HungUp):
                return self._read(self.source, job)
        self._disconnect()
        self._engine = self._engine or self._check(job, describe=True)
        if self._engine is None:
            raise TransferError("the prefiller did not describe itself")
        with span("connect", job.request_id):
            self.source = self._connect(self._engine, job.ticket.address)
        return self._read(self.source, job)

    def _read(self, source: Source, job: PeerJob) -> Result:
        try:
            source.read(job)
        except BaseException:
            self._disconnect()
            raise
        if not source.holds(job):
            if source.mapped and not source.alive():
                raise HungUp
            with span("confirm", job.request_id):
                self._check(job)
        return source.result(job)

    def _check(self, job: PeerJob, describe: bool = False) -> EngineDescription | None:
        ticket, timeout = job.ticket, self._rank.options.timeout
        return self._control.check(ticket.address, ticket.lease, timeout, describe).engine

    def _disconnect(self) -> None:
        source, self.source = self.source, None
        if source:
            source.close()
