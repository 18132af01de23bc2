"""The rules of a prefiller's rank for streams: how much it has written of each unfinished lease.

A stream is the KV of one lease while its prefill runs. The scheduler names each step's streams, and
the rank marks their layer groups once its device has written them. A decoder's rank sends Follow,
and then gets a Progress after every change.

    State     Event               Next state  A decoder that follows it is told
    --------  ------------------  ----------  ----------------------------------------------
    unknown   mark                open        how many tokens each layer group has, and where
    open      mark                open        the same
    either    end                 ended       that it should ask the scheduler
    ended     mark or end         ended       nothing new
    any       too many are newer  unknown     nothing

Progress only says what is worth reading. It promises nothing, since the lease may have ended
already. The decoder confirms the lease after its last copy, as in any load.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvconn.bounded import BoundedDict
from kvconn.cache.spec import Group, ceil_div
from kvconn.handoff.protocol.tickets import Table
from kvconn.net import wire

MAX_OPEN_STREAMS = 4096
MAX_ENDED_STREAMS = 4096  # These are kept for a decoder that follows only after the end.

NO_BLOCKS = Table(0, b"")


class StreamStep(NamedTuple):
    """Once its step has run, positions 0 to `tokens` of a lease are written, in these blocks.

    Nothing counts as written before a lease's first StreamStep has run. That includes a hit in the
    prefix cache, whose blocks this very step may be writing.
    """

    lease: bytes
    tokens: int
    tables: tuple[Table, ...]  # One for each cache group. Only those of full attention are used.
    new_tokens: int = 0  # How many of them this step computes. This only measures the prefill.


@wire.message("Follow", noun="request for progress")
class Follow(NamedTuple):
    """Asks a prefiller's rank for a stream's Progress, now and after every change."""

    lease: bytes


@wire.message("Progress", noun="report of progress")
class Progress(NamedTuple):
    """All that one rank has written of a stream so far. Fields may only be appended."""

    lease: bytes
    tokens: int = 0  # Every layer has this many.
    written: tuple[int, ...] = ()  # The tokens that each layer group has, which may be more.
    tables: tuple[Table, ...] = ()  # A cache group that is not streamed has NO_BLOCKS.
    tokens_per_second: float = 0.0  # The speed of the latest whole step, or 0 if it is not known.
    ended: bool = False  # The prefill has finished or the lease is over. Nothing else is set.


class Streams:
    """One rank's streams. Its owner lets one thread at a time use it."""

    def __init__(self, groups: Sequence[Group], layer_groups: int) -> None:
        self._groups = groups
        self._layer_groups = layer_groups
        self._open = BoundedDict[bytes, Progress](MAX_OPEN_STREAMS)
        self._ended = BoundedDict[bytes, None](MAX_ENDED_STREAMS)

    def progress(self, lease: bytes) -> Progress | None:
        """Return what to tell a decoder that follows a lease, or None if nothing is known."""
        if lease in self._ended:
            return Progress(lease, ended=True)
        return self._open.get(lease)

    def mark_layers(self, step: StreamStep, layer_groups: Iterable[int]) -> None:
        """Note that the device has written a step's KV for some layer groups."""
        if step.lease in self._ended:
            return
        progress = self._open.get(step.lease)
        if progress is None:
            progress = Progress(step.lease, written=(0,) * self._layer_groups)
        written = list(progress.written)
        for index in layer_groups:
            written[index] = step.tokens
        tables = self._streamed_tables(step)
        self._open[step.lease] = progress._replace(written=tuple(written), tables=tables)

    def mark_step(self, step: StreamStep, seconds: float) -> None:
        """Note that the device has written all of a step's KV, which took it `seconds`."""
        self.mark_layers(step, range(self._layer_groups))
        progress = self._open.get(step.lease)
        if progress:
            speed = step.new_tokens / seconds if seconds > 0 else 0.0
            self._open[step.lease] = progress._replace(tokens=step.tokens, tokens_per_second=speed)

    def end(self, lease: bytes) -> None:
        self._open.pop(lease, None)
        self._ended[lease] = None

    def _streamed_tables(self, step: StreamStep) -> tuple[Table, ...]:
        """Keep only the blocks that will be in the finished ticket too."""
        tables = []
        for group, table in zip(self._groups, step.tables, strict=True):
            if group.full_attention:
                tables.append(table.head(ceil_div(step.tokens, group.block_size)))
            else:
                tables.append(NO_BLOCKS)
        return tuple(tables)
