"""vLLM's block tables as kvconn's, and references that keep blocks through a preemption."""

from collections.abc import Iterable, Sequence
from typing import Any

from kvconn.cache.groups import NULL_BLOCK, BlockTables
from kvconn.engines.vllm import caches


class Blocks:
    def __init__(self, cache_config: Any, pool: Any) -> None:
        self.pool, self.groups = pool, caches.groups(cache_config)
        self.has_state = any(group.state for group in self.groups)
        self.needs_checkpoints = any(
            group.stored and not group.full_attention for group in self.groups
        )
        self._scratch = [
            getattr(group.manager_config.params, "num_speculative_blocks", 0)
            for group in cache_config.kv_cache_groups
        ]

    def tables(self, ids: Sequence[Sequence[int]], stop: int) -> BlockTables:
        """For the first `stop` tokens. A state is the one that the last step leaves."""
        null, tables = self.pool.null_block.block_id, []
        for group, scratch, table in zip(self.groups, self._scratch, ids, strict=True):
            if group.state:
                table = table[: max(len(table) - scratch, 1)][-1:]
            table = table[: -(-stop // group.block_size)]
            if not group.full_attention and null in table:
                holes = len(table) - table[::-1].index(null)
                table = [NULL_BLOCK] * holes + list(table[holes:])
            tables.append(table)
        return BlockTables(tables)

    def cover(self, tables: BlockTables, stop: int, stored_only: bool = False) -> bool:
        """Whether they have all that is needed to go on from `stop`."""
        return all(
            NULL_BLOCK not in table[0 if group.state else group.first(stop) // group.block_size :]
            for group, table in zip(self.groups, tables, strict=True)
            if not group.full_attention and (group.stored or not stored_only)
        )

    def hold(self, ids: Iterable[int]) -> list[Any]:
        blocks = [self.pool.blocks[block] for block in ids if block != NULL_BLOCK]
        self.pool.touch(blocks)
        return blocks

    def let_go(self, blocks: Sequence[Any]) -> None:
        self.pool.free_blocks(reversed(blocks))  # so that a tail is evicted before its head
