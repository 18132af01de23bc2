"""One rank's load from a prefiller: its blocks, how far it has come, and which rows it reads next.

A load reads group pairs, which are layers that one plan can copy; see cache/groups.py. An ordinary
model has one. The layers of a stream are written at different times, so each pair is also cut into
*parts*, one for each of the prefiller's layer groups. A reader is opened for the pairs and for
their parts. A load reads a whole pair wherever its parts have come equally far.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kvconn.cache.groups import GroupPair, SlicesByPair, group_pairs
from kvconn.cache.plan import used_blocks
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.slots import token_bytes
from kvconn.cache.spec import CacheSpec, ceil_div
from kvconn.copy.base import Fence
from kvconn.errors import Cause, Failure, TransferError
from kvconn.handoff.protocol.messages import silent
from kvconn.handoff.protocol.sharing import MIN_SLICE_BYTES
from kvconn.handoff.protocol.streams import Progress
from kvconn.handoff.protocol.tickets import Table, Ticket
from kvconn.handoff.transports.base import RowRange
from kvconn.loads import Load, LoadJob, Result
from kvconn.rank import Endpoint

log = logging.getLogger(__name__)

_OTHER_BLOCKS = Failure("the prefiller has moved KV that it had streamed to other blocks")
_OTHER_TICKET = Failure("the prefill has not finished with the KV that was granted")


class PeerJob(LoadJob):
    """A load from a prefiller, with its ticket and the prefiller's block tables."""

    def __init__(self, load: Load, fence: Fence, ticket: Ticket) -> None:
        super().__init__(load, fence)
        self.ticket = ticket
        self._tables = ticket.tables  # A stream's grow with its progress.
        self.source = [table.unpack() for table in ticket.tables]
        self.checked = False  # Whether the block ids are known to be valid.
        self.tokens_left: float = self.stop - self.start
        # These two go by the index of the prefiller's rank.
        self.next_rows: dict[int, dict[int, int]] = {}  # The first unread row of each part.
        self.progress: Mapping[int, Progress] = {}
        self.copied_bytes = 0  # The size of its slices so far.
        self.copy_seconds = 0.0
        self.prefill_runs = ticket.unfinished  # As far as the job has heard.
        self.streamed_bytes = 0  # The size of the slices that began while it ran.
        self.prefill_speed = 0.0  # In tokens a second, or 0 if it is not known.
        self.cancelled = False  # The model's thread sets this, and the job then takes no turn.

    def rows(self, pair: GroupPair) -> tuple[int, int]:
        """Return the first row and the end of the rows that the job needs of a group pair."""
        if pair.dest.group.listed_blocks:
            return 0, len(self.dest[pair.dest.table]) * pair.dest.cache.block_size
        return pair.dest.rows(self.start, self.stop)

    def source_table(self, pair: GroupPair) -> list[int]:
        """Return the prefiller's blocks for a group pair.

        Two lists of blocks end at the same token, but the decoder's may begin later.
        """
        table = self.source[pair.source.table]
        if pair.dest.group.listed_blocks:
            surplus = len(table) - len(self.dest[pair.dest.table])
            return table[max(surplus, 0) :]
        return table

    def note_progress(self, latest: Mapping[int, Progress]) -> None:
        """Take in the latest Progress of each of the prefiller's ranks that the job follows."""
        self.progress = latest
        for progress in latest.values():
            if progress.tables:
                self._extend_tables(progress.tables)
            self.prefill_speed = progress.tokens_per_second or self.prefill_speed
        if any(progress.ended for progress in latest.values()):
            self.prefill_runs = False

    def note_reads(self, peer: int, reads: "Reads") -> None:
        """Record that some rows have been copied from one of the prefiller's ranks."""
        self.next_rows[peer] = reads.next_rows
        self.copied_bytes += reads.nbytes
        if self.prefill_runs:
            self.streamed_bytes += reads.nbytes

    def finish(self, ticket: Ticket, tables: int) -> None:
        """Replace the unfinished ticket. The prefiller has `tables` cache groups."""
        ours = self.ticket
        same_lease = ticket.lease == ours.lease and ticket.prompt == ours.prompt
        is_whole = not ticket.unfinished and ticket.well_formed(ours.tokens, tables)
        if not same_lease or not is_whole or ticket.loadable_tokens < self.stop:
            raise _OTHER_TICKET.as_error()
        self._extend_tables(ticket.tables)
        self.ticket = ticket
        self.checked = False
        self.prefill_runs = False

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

    def _extend_tables(self, tables: tuple[Table, ...]) -> None:
        """Keep the longer of each table, after checking that the shorter is how it begins."""
        if self._tables:
            tables = tuple(_longer(*both) for both in zip(self._tables, tables, strict=True))
        if tables != self._tables:
            self._tables = tables
            self.source = [table.unpack() for table in tables]


def _longer(known: Table, new: Table) -> Table:
    if not known.blocks:
        return new
    shorter, longer = sorted((known, new), key=lambda table: len(table.blocks))
    if known.first != new.first or not longer.blocks.startswith(shorter.blocks):
        raise _OTHER_BLOCKS.as_error()
    return longer


class _Part(NamedTuple):
    """The layers of a group pair that the prefiller writes together."""

    pair: int  # An index into all the pairs for which the reader was opened.
    layer_group: int | None  # With None, they are read only once the prefill has finished.


class Reads(NamedTuple):
    """What one slice reads from one rank of the prefiller."""

    ranges: list[RowRange]
    nbytes: int
    next_rows: dict[int, int]  # The first unread row of each part, once the ranges are copied.


class RankPairs:
    """What this rank reads from rank `peer` of a prefiller. It never changes.

    It depends only on the two caches, so a new source can go on where an old one stopped.
    """

    def __init__(
        self, peer: int, endpoint: Endpoint, cache: CacheSpec, slices: Sequence[HeadSlice]
    ) -> None:
        self.peer = peer
        self.progress_address = endpoint.progress_address
        self.source_tables = len(endpoint.cache.table_groups)
        self._pairs = group_pairs(endpoint.cache, cache, slices)
        self.slices: SlicesByPair = tuple(pair.slices for pair in self._pairs)
        self._parts: list[list[_Part]] = []  # For each pair.
        for index, pair in enumerate(self._pairs):
            by_layer_group = _slices_by_layer_group(pair, endpoint.layer_groups)
            parts = []
            for layer_group, part_slices in by_layer_group.items():
                if len(by_layer_group) == 1:
                    parts.append(_Part(index, layer_group))
                else:
                    parts.append(_Part(len(self.slices), layer_group))
                    self.slices += (tuple(part_slices),)
            self._parts.append(parts)
        self._row_bytes = [token_bytes(cache, each) for each in self.slices]

    def ranges(self, job: PeerJob) -> list[RowRange]:
        """Return all the rows of a job whose ticket is finished, with one range for each pair."""
        ranges = []
        for index, pair in enumerate(self._pairs):
            if pair.dest.group.state and job.stop != job.ticket.tokens:
                raise ValueError("a recurrent state cannot be loaded for part of its prompt")
            source = job.source_table(pair)
            dest = job.dest[pair.dest.table]
            start, stop = job.rows(pair)
            ranges.append(RowRange(index, source, dest, start, stop))
        return ranges

    def size_of(self, job: PeerJob) -> int:
        nbytes = 0
        for index, pair in enumerate(self._pairs):
            start, stop = job.rows(pair)
            nbytes += (stop - start) * self._row_bytes[index]
        return nbytes

    def is_written(self, job: PeerJob) -> bool:
        """Return whether all of the job's rows may be read."""
        for pair, parts in zip(self._pairs, self._parts, strict=True):
            _, stop = job.rows(pair)
            if any(self._written_rows(job, pair, part, stop) < stop for part in parts):
                return False
        return True

    def check_blocks(self, job: PeerJob) -> None:
        """Raise ValueError unless the job's block ids are valid in both caches.

        A stream has no source blocks yet. The prefiller checks those with each read.
        """
        for pair in self._pairs:
            start, stop = job.rows(pair)
            dest = job.dest[pair.dest.table]
            used_blocks(pair.dest.cache, dest, start, stop - start, distinct=True)
        if not job.ticket.unfinished:
            for pair, rows in zip(self._pairs, self.ranges(job), strict=True):
                used_blocks(pair.source.cache, rows.source, rows.start, rows.stop - rows.start)

    def next_reads(self, job: PeerJob, room: int) -> Reads:
        """Return about `room` bytes of the rows that are written and have not been read."""
        next_rows = dict(job.next_rows.get(self.peer, ()))
        ranges = []
        nbytes = 0
        for rows, parts in self._unread(job, next_rows):
            row_bytes = self._row_bytes[rows.pair]
            count = rows.stop - rows.start
            wanted = max(room - nbytes, MIN_SLICE_BYTES)
            if count * row_bytes >= wanted + MIN_SLICE_BYTES:  # No slice is left too small.
                count = ceil_div(wanted, row_bytes)
            ranges.append(rows._replace(stop=rows.start + count))
            for part in parts:
                next_rows[part.pair] = rows.start + count
            nbytes += count * row_bytes
            if nbytes >= room:
                break
        return Reads(ranges, nbytes, next_rows)

    def _unread(
        self, job: PeerJob, next_rows: dict[int, int]
    ) -> Iterator[tuple[RowRange, Sequence[_Part]]]:
        """Yield each range with the parts that it covers. The caller then updates `next_rows`."""
        for index, (pair, parts) in enumerate(zip(self._pairs, self._parts, strict=True)):
            start, stop = job.rows(pair)
            stops = {part: self._written_rows(job, pair, part, stop) for part in parts}
            choices = [(index, parts)] + [(part.pair, [part]) for part in parts]
            for reader_pair, covered in choices:
                firsts = {next_rows.get(part.pair, start) for part in covered}
                first = min(firsts)
                last = min(stops[part] for part in covered)
                if len(firsts) == 1 and first < last:
                    source = job.source_table(pair)
                    dest = job.dest[pair.dest.table]
                    yield RowRange(reader_pair, source, dest, first, last), covered

    def _written_rows(self, job: PeerJob, pair: GroupPair, part: _Part, stop: int) -> int:
        """Return the end of the rows before `stop` that may be read."""
        if not job.ticket.unfinished:
            return stop
        progress = job.progress.get(self.peer)
        if progress is None or not progress.written or part.layer_group is None:
            return 0
        return min(stop, pair.source.complete_rows(progress.written[part.layer_group]))


def _slices_by_layer_group(
    pair: GroupPair, layer_groups: Sequence[Sequence[str]]
) -> dict[int | None, list[HeadSlice]]:
    if not pair.dest.group.full_attention:
        return {None: list(pair.slices)}
    group_of = {name: index for index, names in enumerate(layer_groups) for name in names}
    found: dict[int | None, list[HeadSlice]] = defaultdict(list)
    for head_slice in pair.slices:
        found[group_of.get(head_slice.layer)].append(head_slice)
    return found
