"""A session's open connections to one prefiller, and the copies that run through them."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from kvconn.cache.groups import GroupPair, group_pairs
from kvconn.cache.plan import used_blocks
from kvconn.cache.sharding import assign
from kvconn.cache.slots import token_bytes
from kvconn.cache.spec import ceil_div
from kvconn.copy.base import Copier, Fence
from kvconn.errors import Cause, Failure, TransferError
from kvconn.handoff.lease_table import LeaseTableView
from kvconn.handoff.protocol.messages import EngineDescription, silent
from kvconn.handoff.protocol.sharing import MIN_SLICE_BYTES, SliceSize
from kvconn.handoff.protocol.tickets import Ticket
from kvconn.handoff.transports import nccl, shm
from kvconn.handoff.transports.base import Reader, RowRange, Transfer
from kvconn.handoff.transports.registry import Transports
from kvconn.loads import Load, LoadJob, Result
from kvconn.net.connection import HungUp
from kvconn.rank import Rank
from kvconn.tracing import span

log = logging.getLogger(__name__)

POLL_SECONDS = 0.0002  # The sleep between polls of a copy on the device.
SHARED_MEMORY_DESCRIPTORS = 3  # A ring or a lease table has a socket, a file and a mapping's copy.


class PeerJob(LoadJob):
    """A load from a prefiller, with its ticket and the prefiller's block tables."""

    def __init__(self, load: Load, fence: Fence, ticket: Ticket) -> None:
        super().__init__(load, fence)
        self.ticket = ticket
        self.source = [table.unpack() for table in ticket.tables]
        self.copied_bytes = 0  # The size of its slices so far.
        self.tokens_left: float = self.stop - self.start

    def failed_with(self, error: Exception, timeout: float) -> Result:
        """Describe the exception that ended the job, and log it if it is a surprise."""
        if isinstance(error, TimeoutError):
            message = silent(self.ticket.address, timeout)
            if error.args:
                message += f": {error}"
            return self.failed(Failure(message, Cause.TIMEOUT))
        if not isinstance(error, TransferError | OSError | ValueError | MemoryError):
            log.error("kvconn: a load failed unexpectedly", exc_info=error)
        return self.failed(Failure.of(error))


class RankReader(NamedTuple):
    """The reader of one of the prefiller's ranks, and the group pairs that it was opened for.

    A group pair is layers that one plan can copy. An ordinary model has one; see cache/groups.py.
    """

    reader: Reader
    pairs: Sequence[GroupPair]
    row_bytes: Sequence[int]  # For each pair.

    def ranges(self, job: PeerJob) -> list[RowRange]:
        """Return the rows that the job needs from this rank, with one range for each pair."""
        ranges = []
        for index, pair in enumerate(self.pairs):
            if pair.dest.group.state and job.stop != job.ticket.tokens:
                raise ValueError("a recurrent state cannot be loaded for part of its prompt")
            source = job.source[pair.source.table]
            dest = job.dest[pair.dest.table]
            start, stop = pair.dest.rows(job.start, job.stop)
            ranges.append(RowRange(index, source, dest, start, stop))
        return ranges

    def check_blocks(self, job: PeerJob) -> None:
        """Raise ValueError unless the job's block ids are valid in both caches."""
        for pair, rows in zip(self.pairs, self.ranges(job), strict=True):
            count = rows.stop - rows.start
            dest = job.dest[pair.dest.table]
            used_blocks(pair.dest.cache, dest, rows.start, count, distinct=True)
            used_blocks(pair.source.cache, rows.source, rows.start, count)


class Source:
    """The readers that together cover this rank's cache, and the prefiller's lease table.

    The thread that has its session connects it, calls `read` and closes it. The model's thread
    calls `submit`. Any may call the rest, and the lock keeps `close` from freeing what is in use.
    """

    def __init__(
        self, copier: Copier, ranks: Sequence[RankReader], lease_table: LeaseTableView | None
    ) -> None:
        self._copier = copier
        self._ranks = ranks
        self._readers = [rank.reader for rank in ranks]
        self._lease_table = lease_table
        self._backend = "+".join(sorted({reader.transport for reader in self._readers}))
        self._lock = threading.Lock()
        self._open = True
        one_sided = [reader.one_sided for reader in self._readers]
        self.mapped = any(one_sided)
        self.never_waits = all(one_sided) and lease_table is not None
        # A mapping or a communicator takes 50 ms or more to make, which a client would wait for.
        self.worth_keeping = self.mapped or nccl.NAME in self._backend
        self.holds_memory = self.worth_keeping or shm.NAME in self._backend
        self.descriptors = sum(map(_count_descriptors, self._readers))
        if lease_table:
            self.descriptors += SHARED_MEMORY_DESCRIPTORS
        self._slice_size = SliceSize()

    @classmethod
    def connect(
        cls, rank: Rank, transports: Transports, index: int, engine: EngineDescription, name: str
    ) -> "Source":
        """Connect rank `index` of this engine to the prefiller that the log calls `name`."""
        options = rank.options
        caches = [endpoint.cache for endpoint in engine.ranks]
        slices_by_peer = assign(caches, rank.cache, index)
        if options.backend == nccl.NAME and len(slices_by_peer) > options.nccl_peers:
            raise TransferError(f"this rank reads {len(slices_by_peer)} others; raise nccl_peers")
        with ExitStack() as on_failure:
            ranks = []
            for peer, slices in slices_by_peer.items():
                pairs = group_pairs(caches[peer], rank.cache, slices)
                wanted = tuple(pair.slices for pair in pairs)
                reader = transports.connect(engine.ranks[peer], wanted, f"rank {peer} of {name}")
                on_failure.callback(reader.close)
                row_bytes = [token_bytes(rank.cache, pair.slices) for pair in pairs]
                ranks.append(RankReader(reader, pairs, row_bytes))
            lease_table = None
            if all(each.reader.transport.startswith(shm.NAME) for each in ranks):
                lease_table = LeaseTableView.open(engine.lease_table, rank.secret, options.timeout)
            on_failure.pop_all()
        return cls(rank.copier, ranks, lease_table)

    def submit(self, job: PeerJob) -> Transfer:
        """Queue the job's copy on the device, for a source that never waits."""
        with span("copy", job.request_id), self._lock:
            if not self._open:
                raise HungUp
            if len(self._ranks) == 1:  # The usual case is spared the cost of combining.
                rank = self._ranks[0]
                return rank.reader.submit(rank.ranges(job), job.fence)
            copy = _CombinedTransfer()
            try:
                for rank in self._ranks:
                    copy.add(rank.reader.submit(rank.ranges(job), job.fence))
            except Exception as error:
                copy.fail(error)  # The readers before this one are already writing.
            return copy

    def read(self, job: PeerJob) -> bool:
        """Copy the job's next slice, and return whether more is left.

        This returns or raises only once nothing is in flight.
        """
        if not job.copied_bytes:
            for rank in self._ranks:
                rank.check_blocks(job)  # A bad block id must fail the load before any byte moves.
            # The readers would wait for the fence too, but a trace would then show that as copying.
            with span("wait", job.request_id), self._copier.device_context():
                job.fence.synchronize()
        with span("copy", job.request_id):
            if self.mapped:
                self._read_whole(job)
                return False
            return self._read_slice(job)

    def confirms(self, request_id: str, lease: bytes) -> bool:
        """Return whether a copy that has ended is confirmed without asking the prefiller."""
        with span("confirm", request_id), self._lock:
            if not self._open or self._lease_table is None:
                return False
            return self._lease_table.holds(lease) and self._readers_alive()

    def alive(self) -> bool:
        with self._lock:
            if not self._open:
                return False
            if self._lease_table and not self._lease_table.alive():
                return False
            return self._readers_alive()

    def result(self, job: PeerJob) -> Result:
        """Describe a job that was copied from here and confirmed."""
        return job.succeeded(self._backend, self._size_of(job))

    def close(self) -> None:
        """Close every connection. A reader first waits for the copies queued on the device."""
        with self._lock:
            self._open = False
        with ExitStack() as stack:  # All are closed, even if one raises.
            for reader in self._readers:
                stack.callback(reader.close)
            if self._lease_table:
                stack.callback(self._lease_table.close)

    def _size_of(self, job: PeerJob) -> int:
        nbytes = 0
        for rank in self._ranks:
            for pair, row_bytes in zip(rank.pairs, rank.row_bytes, strict=True):
                start, stop = pair.dest.rows(job.start, job.stop)
                nbytes += (stop - start) * row_bytes
        return nbytes

    def _read_whole(self, job: PeerJob) -> None:
        """Copy all of a job. Bytes from a mapping count only if that same mapping confirms them."""
        for rank in self._ranks:
            if not self.alive():  # The prefiller may have died while the fence passed.
                raise HungUp
            _transfer(rank.reader, rank.ranges(job), job.fence)

    def _read_slice(self, job: PeerJob) -> bool:
        began = time.perf_counter()
        nbytes = 0
        for reader, rows, size in self._next_slice(job):
            _transfer(reader, [rows], job.fence)
            nbytes += size
        self._slice_size.record(nbytes, time.perf_counter() - began)
        job.copied_bytes += nbytes
        total = self._size_of(job)
        if job.copied_bytes == total:
            return False
        job.tokens_left = (job.stop - job.start) * (1 - job.copied_bytes / total)
        return True

    def _next_slice(self, job: PeerJob) -> Iterator[tuple[Reader, RowRange, int]]:
        """Yield the rows that follow those already copied, each with their reader and their size.

        Every source of one session has the same ranges in the same order, so a new source can go
        on where an old one stopped.
        """
        to_skip = job.copied_bytes
        room = self._slice_size.nbytes
        for rank in self._ranks:
            for rows, row_bytes in zip(rank.ranges(job), rank.row_bytes, strict=True):
                skipped = min(to_skip // row_bytes, rows.stop - rows.start)
                to_skip -= skipped * row_bytes
                start = rows.start + skipped
                count = rows.stop - start
                if not count:
                    continue
                wanted = max(room, MIN_SLICE_BYTES)
                if count * row_bytes >= wanted + MIN_SLICE_BYTES:  # No slice is left too small.
                    count = ceil_div(wanted, row_bytes)
                size = count * row_bytes
                yield rank.reader, rows._replace(start=start, stop=start + count), size
                room -= size
                if room <= 0:
                    return

    def _readers_alive(self) -> bool:
        return all(reader.alive() for reader in self._readers)


class _CombinedTransfer:
    """The transfers of one job on the model's thread, which end or fail as one.

    An error is held back until the other transfers have ended, because the engine reuses a failed
    load's blocks at once.
    """

    def __init__(self) -> None:
        self._transfers: list[Transfer] = []
        self._error: Exception | None = None

    def add(self, transfer: Transfer) -> None:
        self._transfers.append(transfer)

    def fail(self, error: Exception) -> None:
        if self._error is None:
            self._error = error

    def poll(self) -> bool:
        while self._transfers:
            try:
                if not self._transfers[0].poll():
                    return False
            except Exception as error:
                self.fail(error)
            del self._transfers[0]
        if self._error is not None:
            raise self._error
        return True


def _count_descriptors(reader: Reader) -> int:
    """Return about how many an idle reader holds. Its transport limits any further sockets."""
    return SHARED_MEMORY_DESCRIPTORS if reader.transport.startswith(shm.NAME) else 1


def _transfer(reader: Reader, ranges: Sequence[RowRange], after: Fence) -> None:
    transfer = reader.submit(ranges, after)
    while not transfer.poll():
        if reader.one_sided:  # Any other reader does its waiting inside `poll`.
            time.sleep(POLL_SECONDS)
