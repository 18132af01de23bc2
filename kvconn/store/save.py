"""A save as the scheduler sees it: the order to the ranks, and the account of those still open.

A save is open from when it is made until every rank has reported it. All that time the engine must
keep the blocks that it reads, so a slow store would fill the cache if the open saves had no limit.
writer.py has the ranks' side.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvconn.cache.groups import BlockTables
from kvconn.cache.plan import used_blocks
from kvconn.errors import Cause, Failure
from kvconn.loads import Result
from kvconn.rank import Endpoint
from kvconn.store.keys import HeadShard, Prefix, head_shards

DROPPED = Failure(
    "it is slower than the prompts come, so saves are being dropped", Cause.STORE_SLOW
)


@dataclass(frozen=True)
class Save:
    """An order to store positions `start` to `stop` of `blocks`. It is plain data, for every rank.

    If its prefix has a checkpoint, it stores the windows and recurrent states at `stop` instead.
    """

    request_id: str
    blocks: Sequence[int] | BlockTables
    start: int
    prefix: Prefix = field(repr=False)
    number: int = field(repr=False)  # It counts from 1 within an engine.
    # The number of the prompt's previous save, without which this one is of no use, or 0.
    follows: int = field(repr=False)
    # A rank drops the save if it is not done in this time.
    seconds: float = field(repr=False)
    # For each head shard that several ranks hold, by its digest, the names of those ranks.
    holders: Mapping[bytes, Sequence[bytes]] = field(repr=False)
    hand_off: bool = field(default=False, repr=False)  # A decoder is waiting for it.
    of_answer: bool = field(default=False, repr=False)  # It has generated tokens.
    down_tiers: tuple[int, ...] = field(default=(), repr=False)  # Lookups have found these down.

    @property
    def stop(self) -> int:
        return self.prefix.tokens


@dataclass
class PromptSaves:
    """What is known of one prompt's saves. Open saves keep it alive after the request has ended."""

    request_id: str
    last_number: int = 0
    held_blocks: int = 0
    failed: bool = False  # Once one has failed, later ones would be of no use.


@dataclass
class _Account:
    """The blocks that the open saves of one kind hold, and how many they may."""

    limit: int
    held_blocks: int = 0


@dataclass
class _OpenSave:
    """A save that some rank has yet to report, and the first error that any has reported."""

    save: Save
    prompt: PromptSaves
    blocks: list[int]
    ranks_left: int
    error: str | None = None


class OpenSaves:
    """An engine's open saves, and how many blocks they hold. The scheduler's thread owns it."""

    def __init__(self, ranks: Sequence[Endpoint]) -> None:
        self.shards: dict[bytes, HeadShard] = {}  # Those of every rank, by digest.
        holders = defaultdict(list)
        for rank in ranks:
            for shard in head_shards(rank.cache):
                self.shards[shard.digest] = shard
                holders[shard.digest].append(rank.store_name)
        self._holders = {digest: names for digest, names in holders.items() if len(names) > 1}
        self._group_by_table = {
            shard.uniform_group.table: shard.uniform_group for shard in self.shards.values()
        }
        self._rank_count = len(ranks)
        caches = [rank.cache for rank in ranks]
        self._smallest_cache = min(caches, key=lambda cache: cache.num_blocks)
        # Answers have an account of their own, so that they cannot crowd out prompts.
        self._prompts_account = _Account(self._smallest_cache.num_blocks // 4)
        self._answers_account = _Account(self._smallest_cache.num_blocks // 4)
        self._numbers = itertools.count(1)
        self._open: dict[int, _OpenSave] = {}
        self._ended: list[tuple[Save, str | None]] = []

    def allow_lag(self, tokens: int) -> None:
        """Raise the prompts' limit by the blocks that hold `tokens`, but at most double it."""
        blocks = tokens // self._smallest_cache.block_size
        self._prompts_account.limit += min(blocks, self._prompts_account.limit)

    def open(
        self,
        prompt: PromptSaves,
        blocks: Sequence[int] | BlockTables,
        start: int,
        prefix: Prefix,
        *,
        seconds: float,
        hand_off: bool,
        of_answer: bool,
        down_tiers: tuple[int, ...],
    ) -> Save | None:
        """Make a save, or return None if there is no room for it. A hand-off always has room.

        Only other prompts' saves can crowd a prompt's out, so that a long one alone is stored
        whole.
        """
        read = self._blocks_to_read(BlockTables.of(blocks), start, prefix)
        account = self._account(of_answer)
        others_hold_blocks = account.held_blocks > (0 if of_answer else prompt.held_blocks)
        over_limit = account.held_blocks + len(read) > account.limit
        if others_hold_blocks and over_limit and not hand_off:
            return None
        if not isinstance(blocks, BlockTables):
            blocks = list(blocks)  # The caller may go on changing its own list.
        save = Save(
            request_id=prompt.request_id,
            blocks=blocks,
            start=start,
            prefix=prefix,
            number=next(self._numbers),
            follows=prompt.last_number,
            seconds=seconds,
            holders=self._holders,
            hand_off=hand_off,
            of_answer=of_answer,
            down_tiers=down_tiers,
        )
        self._open[save.number] = _OpenSave(save, prompt, read, self._rank_count)
        account.held_blocks += len(read)
        prompt.held_blocks += len(read)
        prompt.last_number = save.number
        return save

    def blocks_read(self, save: Save) -> list[int]:
        return self._open[save.number].blocks

    def report(self, result: Result) -> bool:
        """Record one rank's result. Return False if it is not the result of an open save."""
        open_save = self._open.get(result.save_number)
        if open_save is None:
            return False
        if result.error:
            open_save.error = open_save.error or result.error
            open_save.prompt.failed = True
        open_save.ranks_left -= 1
        if open_save.ranks_left == 0:
            del self._open[result.save_number]
            self._account(open_save.save.of_answer).held_blocks -= len(open_save.blocks)
            open_save.prompt.held_blocks -= len(open_save.blocks)
            self._ended.append((open_save.save, open_save.error))
        return True

    def take_ended(self) -> list[tuple[Save, str | None]]:
        ended = self._ended
        self._ended = []
        return ended

    def _account(self, of_answer: bool) -> _Account:
        return self._answers_account if of_answer else self._prompts_account

    def _blocks_to_read(self, tables: BlockTables, start: int, prefix: Prefix) -> list[int]:
        """Return the blocks that a save would read. Raise ValueError if the tables lack any."""
        is_checkpoint = prefix.checkpoint is not None
        if is_checkpoint:
            start = 0
        blocks: list[int] = []
        for table, uniform_group in self._group_by_table.items():
            stored_in_checkpoints = not uniform_group.group.full_attention
            if stored_in_checkpoints == is_checkpoint:
                first_row, stop_row = uniform_group.rows(start, prefix.tokens)
                cache = uniform_group.cache._replace(num_blocks=self._smallest_cache.num_blocks)
                blocks += used_blocks(cache, tables[table], first_row, stop_row - first_row)
        return blocks
