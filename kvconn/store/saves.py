"""The saves that ranks have yet to report, and the share of the cache that they hold."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kvconn.cache.groups import BlockTables
from kvconn.cache.plan import used_blocks
from kvconn.loads import Result
from kvconn.rank import Endpoint
from kvconn.store.keys import HeadShard, Prefix, head_shards
from kvconn.store.save import Save


@dataclass
class Series:
    """The saves of one prompt, each of which is of no use without those before."""

    request_id: str
    last: int = 0
    queued: int = 0
    failed: bool = False


@dataclass
class _Open:
    save: Save
    series: Series
    blocks: list[int]
    ranks_left: int
    error: str | None = None


class Saves:
    def __init__(self, ranks: Sequence[Endpoint]) -> None:
        self.parts: dict[bytes, HeadShard] = {}
        holders = defaultdict(list)
        for rank in ranks:
            for part in head_shards(rank.cache):
                self.parts[part.digest] = part
                holders[part.digest].append(rank.store_name)
        self._shared = {part: names for part, names in holders.items() if len(names) > 1}
        self._tracks = {
            part.uniform_group.table: part.uniform_group for part in self.parts.values()
        }
        self._cache = min((rank.cache for rank in ranks), key=lambda cache: cache.num_blocks)
        self._ranks, self._numbers = len(ranks), itertools.count(1)
        self._open: dict[int, _Open] = {}
        self._ended: list[tuple[Save, str | None]] = []
        self._queued, self._room = 0, self._cache.num_blocks // 4

    def allow_lag(self, tokens: int) -> None:
        """Results come back some steps late, however fast the store is."""
        self._room += min(tokens // self._cache.block_size, self._room)

    def open(
        self,
        series: Series,
        blocks: Sequence[int] | BlockTables,
        start: int,
        prefix: Prefix,
        seconds: float,
        must: bool,
    ) -> Save | None:
        """None if other prompts' saves leave no room, unless it `must` be made."""
        read = self._read(BlockTables.of(blocks), start, prefix)
        if self._queued > series.queued and self._queued + len(read) > self._room and not must:
            return None
        own, number = (
            blocks if isinstance(blocks, BlockTables) else list(blocks),
            next(self._numbers),
        )
        save = Save(
            series.request_id, own, start, prefix, number, series.last, seconds, self._shared
        )
        self._open[number], series.last = _Open(save, series, read, self._ranks), number
        self._queued += len(read)
        series.queued += len(read)
        return save

    def blocks(self, save: Save) -> list[int]:
        """Those that it reads."""
        return self._open[save.number].blocks

    def report(self, result: Result) -> bool:
        """False if the result is not of an open save."""
        if not (one := self._open.get(result.save_number)):
            return False
        one.error, one.ranks_left = one.error or result.error, one.ranks_left - 1
        one.series.failed |= bool(result.error)
        if not one.ranks_left:
            del self._open[result.save_number]
            self._queued -= len(one.blocks)
            one.series.queued -= len(one.blocks)
            self._ended.append((one.save, one.error))
        return True

    def take_ended(self) -> list[tuple[Save, str | None]]:
        ended, self._ended = self._ended, []
        return ended

    def _read(self, tables: BlockTables, start: int, prefix: Prefix) -> list[int]:
        read: list[int] = []
        for table, track in self._tracks.items():
            if track.group.full_attention != bool(prefix.checkpoint):
                first, stop = track.rows(0 if prefix.checkpoint else start, prefix.tokens)
                cache = track.cache._replace(num_blocks=self._cache.num_blocks)
                read += used_blocks(cache, tables[table], first, stop - first)
        return read
