"""vLLM's KV events for what this engine stores, under vLLM's own block hashes."""

from typing import Any

from vllm.distributed.kv_events import MEDIUM_STORAGE, BlockRemoved
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from kvconn.engines.vllm.blocks import Blocks
from kvconn.store.keys import CHUNK_TOKENS
from kvconn.store.prefixes import Prefixes
from kvconn.store.save import Save

MAX_CHUNKS = 1 << 16


class Events:
    """A store evicts unseen, so a removal is told when a lookup misses what was announced."""

    def __init__(self, blocks: Blocks) -> None:
        self._pool, (group, *others) = blocks.pool, blocks.groups
        self._block_size = group.block_size
        # A point has no hashes of vLLM's to name it.
        self._wanted = self._pool.enable_kv_cache_events and group.full_attention and not others
        self._announced: dict[bytes, list[Any]] = {}  # block hashes, by their chunk's link
        self._events: list[Any] = []

    def saved(self, request: Any, save: Save) -> None:
        size = self._block_size
        first, stop = save.start // size, min(save.stop // size, len(request.block_hashes))
        if not self._wanted or first >= stop:
            return
        hashes = [None, *map(maybe_convert_block_hash, request.block_hashes[:stop])]
        extra_keys, image = [], 0
        for block in range(first, stop):
            span = block * size, (block + 1) * size
            keys, image = self._pool.generate_event_extra_keys(request, *span, image)
            extra_keys.append(keys)
            link = save.prefix.hashes[(span[1] - 1) // CHUNK_TOKENS]
            if hashes[block + 1] not in (known := self._announced.setdefault(link, [])):
                known.append(hashes[block + 1])
        event = self._pool._build_block_stored_event(
            *(request, hashes[first + 1 :], hashes[first], first * size, stop * size),
            *(size, 0, extra_keys, None),
        )
        event.medium = MEDIUM_STORAGE
        self._events.append(event)
        while len(self._announced) > MAX_CHUNKS:
            self._remove(next(iter(self._announced)))

    def looked_up(self, prefixes: Prefixes, request_id: str, found: int) -> None:
        if self._announced:
            for link in prefixes.missing_chunks(request_id, found):
                self._remove(link)

    def forget(self) -> None:
        for link in list(self._announced):
            self._remove(link)

    def take(self) -> list[Any]:
        events, self._events = self._events, []
        return events

    def _remove(self, link: bytes) -> None:
        if hashes := self._announced.pop(link, None):
            self._events.append(BlockRemoved(hashes, MEDIUM_STORAGE, group_idx=0))
