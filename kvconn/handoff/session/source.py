"""A session's open connections to one prefiller, and the copies that run through them."""

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from kvconn.copy.base import Copier, Fence
from kvconn.errors import TransferError
from kvconn.handoff.lease_table import LeaseTableView
from kvconn.handoff.protocol.loading import StreamStatus
from kvconn.handoff.protocol.messages import EngineDescription
from kvconn.handoff.protocol.sharing import SliceSize
from kvconn.handoff.protocol.streams import Progress
from kvconn.handoff.protocol.tickets import Ticket
from kvconn.handoff.session.jobs import PeerJob, RankPairs
from kvconn.handoff.transports import nccl, shm
from kvconn.handoff.transports.base import Reader, RowRange, Transfer
from kvconn.handoff.transports.registry import Transports
from kvconn.loads import Result
from kvconn.net.connection import HungUp
from kvconn.rank import Rank
from kvconn.tracing import span

POLL_SECONDS = 0.0002  # The sleep between polls of a copy on the device.
SHARED_MEMORY_DESCRIPTORS = 3  # A ring or a lease table has a socket, a file and a mapping's copy.


class RankReader(NamedTuple):
    """The reader of one of the prefiller's ranks, and the group pairs that it was opened for."""

    reader: Reader
    pairs: RankPairs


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
        slices_by_peer = engine.slices_for(rank.cache, index)
        if options.backend == nccl.NAME and len(slices_by_peer) > options.nccl_peers:
            raise TransferError(f"this rank reads {len(slices_by_peer)} others; raise nccl_peers")
        with ExitStack() as on_failure:
            ranks = []
            for peer, slices in slices_by_peer.items():
                endpoint = engine.ranks[peer]
                pairs = RankPairs(peer, endpoint, rank.cache, slices)
                reader = transports.connect(endpoint, pairs.slices, f"rank {peer} of {name}")
                on_failure.callback(reader.close)
                ranks.append(RankReader(reader, pairs))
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
                return rank.reader.submit(rank.pairs.ranges(job), job.fence)
            copy = _CombinedTransfer()
            try:
                for rank in self._ranks:
                    copy.add(rank.reader.submit(rank.pairs.ranges(job), job.fence))
            except Exception as error:
                copy.fail(error)  # The readers before this one are already writing.
            return copy

    def read(self, job: PeerJob) -> bool:
        """Copy the job's next slice, and return whether more is left.

        This returns or raises only once nothing is in flight.
        """
        if not job.checked:
            for rank in self._ranks:  # A bad block id must fail the load before any byte moves.
                rank.pairs.check_blocks(job)
            job.checked = True
            # The readers would wait for the fence too, but a trace would then show that as copying.
            with span("wait", job.request_id), self._copier.device_context():
                job.fence.synchronize()
        with span("copy", job.request_id):
            if self.mapped:
                self._read_whole(job)
                return False
            return self._read_slice(job)

    def progress_addresses(self) -> dict[int, str]:
        """Return where each of the prefiller's ranks that this reads reports its progress."""
        addresses = {rank.pairs.peer: rank.pairs.progress_address for rank in self._ranks}
        return {peer: address for peer, address in addresses.items() if address}

    def note_progress(self, job: PeerJob, latest: Mapping[int, Progress]) -> StreamStatus:
        """Give a streamed job the latest Progress of each rank, and return what it amounts to."""
        is_new = latest != job.progress
        job.note_progress(latest)
        return StreamStatus(
            is_new=is_new,
            complete=all(progress.tokens >= job.ticket.tokens for progress in latest.values()),
            ended=not job.prefill_runs,
            needs_ticket=not all(rank.pairs.is_written(job) for rank in self._ranks),
        )

    def finish(self, job: PeerJob, ticket: Ticket) -> bool:
        """Give a streamed job its finished ticket, and return whether rows are left to copy."""
        job.finish(ticket, self._ranks[0].pairs.source_tables)
        return job.copied_bytes < self._size_of(job)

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
        result = job.succeeded(self._backend, self._size_of(job))
        return replace(result, streamed_bytes=job.streamed_bytes) if job.streamed_bytes else result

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
        return sum(rank.pairs.size_of(job) for rank in self._ranks)

    def _read_whole(self, job: PeerJob) -> None:
        """Copy all of a job. Bytes from a mapping count only if that same mapping confirms them."""
        for rank in self._ranks:
            if not self.alive():  # The prefiller may have died while the fence passed.
                raise HungUp
            _transfer(rank.reader, rank.pairs.ranges(job), job.fence)

    def _read_slice(self, job: PeerJob) -> bool:
        began = time.perf_counter()
        nbytes = 0
        for rank in self._ranks:
            if nbytes >= self._slice_size.nbytes:
                break
            reads = rank.pairs.next_reads(job, room=self._slice_size.nbytes - nbytes)
            if reads.ranges:
                _transfer(rank.reader, reads.ranges, job.fence)
                job.note_reads(rank.pairs.peer, reads)
                nbytes += reads.nbytes
        seconds = time.perf_counter() - began
        self._slice_size.record(nbytes, seconds)
        total = self._size_of(job)
        if job.copied_bytes == total:
            job.tokens_left = 0
        else:
            job.tokens_left = (job.stop - job.start) * (1 - job.copied_bytes / total)
        if nbytes:
            job.copy_seconds += seconds
        if job.ticket.unfinished:
            return any(rank.pairs.next_reads(job, room=1).ranges for rank in self._ranks)
        return job.copied_bytes < total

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
