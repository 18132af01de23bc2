"""vLLM's KV events for what this engine puts into the store, under vLLM's own block hashes.

A store evicts without telling anyone. So a removal is published when a lookup misses a chunk that
this engine had announced.
"""

from vllm.distributed.kv_events import MEDIUM_STORAGE, BlockRemoved
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from kvconn.engines.vllm import compat
from kvconn.engines.vllm.cache import SchedulerBlocks
from kvconn.store.keys import CHUNK_TOKENS
from kvconn.store.prefixes import Prefixes
from kvconn.store.save import Save

MAX_CHUNKS = 1 << 16  # Beyond this many, the oldest chunk is forgotten and published as removed.


class KVEvents:
    """Holds what was announced, and the events not yet taken. The scheduler's thread owns it."""

    def __init__(self, blocks: SchedulerBlocks) -> None:
        self._pool = blocks.pool
        self._block_size = blocks.groups[0].block_size
        # Any other cache is stored with checkpoints, for which vLLM has no hashes.
        plain_cache = len(blocks.groups) == 1 and blocks.groups[0].full_attention
        self._enabled = self._pool.enable_kv_cache_events and plain_cache
        self._announced: dict[bytes, list[compat.EventHash]] = {}  # By the hash of their chunk.
        self._events: list[object] = []

    def saved(self, request: compat.Request, save: Save) -> None:
        """Announce the whole blocks that a save has stored."""
        first = save.start // self._block_size
        stop = min(save.stop // self._block_size, len(request.block_hashes))
        if not self._enabled or first >= stop:
            return
        hashes = [maybe_convert_block_hash(each) for each in request.block_hashes[:stop]]
        for block in range(first, stop):
            last_token = (block + 1) * self._block_size - 1
            chunk_hash = save.prefix.hashes[last_token // CHUNK_TOKENS]
            announced = self._announced.setdefault(chunk_hash, [])
            if hashes[block] not in announced:
                announced.append(hashes[block])

        event = compat.block_stored_event(
            self._pool,
            request,
            hashes=hashes[first:],
            parent_hash=hashes[first - 1] if first else None,
            first_block=first,
            block_size=self._block_size,
        )
        event.medium = MEDIUM_STORAGE
        self._events.append(event)
        while len(self._announced) > MAX_CHUNKS:
            self._remove(next(iter(self._announced)))

    def looked_up(self, prefixes: Prefixes, request_id: str, found_tokens: int) -> None:
        """Publish the removal of announced chunks that the request's lookup did not find."""
        if self._announced:
            for chunk_hash in prefixes.missing_chunks(request_id, found_tokens):
                self._remove(chunk_hash)

    def remove_all(self) -> None:
        for chunk_hash in list(self._announced):
            self._remove(chunk_hash)

    def take(self) -> list[object]:
        events = self._events
        self._events = []
        return events

    def _remove(self, chunk_hash: bytes) -> None:
        hashes = self._announced.pop(chunk_hash, None)
        if hashes:
            self._events.append(BlockRemoved(hashes, MEDIUM_STORAGE, group_idx=0))
