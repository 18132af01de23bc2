"""The calls of SGLang's cache controller, which come from its storage threads."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
)

from kvconn.engines.sglang.identity import engine_identity
from kvconn.engines.sglang.pools import HostPool, page_of
from kvconn.engines.sglang.settings import read_options
from kvconn.engines.sglang.updates import watch_weights, weights_edition
from kvconn.store.host_pages.keys import KeySpace, model_root
from kvconn.store.host_pages.memory import Page
from kvconn.store.host_pages.page_store import PageStore

log = logging.getLogger(__name__)

KV = str(PoolName.KV)
MAX_SAMPLES = 4096

Keys = Sequence[str]
Move = Callable[[KeySpace, Keys, Sequence[Page]], list[bool]]


class KVConnStorage(HiCacheStorage):
    """For `--hicache-storage-backend dynamic`. A fault of the store is a miss, and never raises."""

    rank_keyed_mha_drafts = True  # so beside a latent, every rank saves its heads of a drafter

    def __init__(self, storage_config: Any, kwargs: Any = None) -> None:
        self._config, options = storage_config, read_options(storage_config.extra_config)
        identity = engine_identity(storage_config.model_name, options.store_namespace)
        self._root = model_root(identity, options.store_namespace)
        self._pools: dict[str, HostPool] = {}
        self._edition, self._retired = watch_weights(self._root), False
        self._loads, self._saves = (deque[tuple[int, float]](maxlen=MAX_SAMPLES) for _ in range(2))
        self._mover = PageStore(options)
        log.info("kvconn: SGLang's pages go to the store %s", options.store)
        if not storage_config.extra_config.get("interface_v1"):
            log.warning('kvconn: SGLang copies every page once more; set "interface_v1":1')

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        name = str(host_pool_name)
        self._pools[name] = HostPool(host_pool, name, self._config, self._root)

    def exists(self, key: str) -> bool:
        return bool(self.batch_exists([key]))

    def batch_exists(self, keys: Keys, extra_info: Any = None) -> int:
        return _leading(self._find(KV, keys, leading=True))

    def batch_exists_v2(
        self, keys: Keys, pool_transfers: Sequence[Any] | None = None, extra_info: Any = None
    ) -> Any:
        keys = keys[: self.batch_exists(keys)]
        hits, usable = {KV: len(keys)}, list(range(1, len(keys) + 1))
        for transfer in pool_transfers or ():
            if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
                ends = list(range(1, _leading(self._find(transfer.name, keys, leading=True)) + 1))
            elif transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
                found = self._find(transfer.name, keys, leading=False)
                ends = _window_ends(found, len(transfer.keys or ()) or 1)
            else:  # a second form of the pages, which a prefix can do without
                hits[transfer.name] = 0
                continue
            hits[transfer.name] = max(ends, default=0)
            usable = sorted(set(usable).intersection(ends))
        return PoolTransferResult(max(usable, default=0), hits, usable)

    def get(
        self, key: str, target_location: torch.Tensor | None = None, target_sizes: Any = None
    ) -> torch.Tensor | None:
        return self.batch_get([key], None if target_location is None else [target_location])[0]

    def batch_get(
        self,
        keys: Keys,
        target_locations: Sequence[torch.Tensor] | None = None,
        target_sizes: Any = None,
    ) -> list[torch.Tensor | None]:
        pool = self._pool(KV)
        targets = target_locations or [pool.typed(pool.blank()) for _ in keys]
        loaded = self._load(pool.shelf, keys, _flat_pages(pool, keys, targets))
        return [target if hit else None for target, hit in zip(targets, loaded, strict=True)]

    def set(
        self,
        key: str,
        value: torch.Tensor | None = None,
        target_location: torch.Tensor | None = None,
        target_sizes: Any = None,
    ) -> bool:
        page = target_location if value is None else value
        return self.batch_set([key], None if page is None else [page])

    def batch_set(
        self,
        keys: Keys,
        values: Sequence[torch.Tensor] | None = None,
        target_locations: Sequence[torch.Tensor] | None = None,
        target_sizes: Any = None,
    ) -> bool:
        pool, flat = self._pool(KV), [v.contiguous() for v in values or target_locations or ()]
        return all(self._save(pool.shelf, keys, _flat_pages(pool, keys, flat)))

    def batch_get_v1(
        self, keys: Keys, host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        return self._load_pool(KV, keys, host_indices)

    def batch_set_v1(
        self, keys: Keys, host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        return self._save_pool(KV, keys, host_indices)

    def batch_get_v2(
        self, transfers: Sequence[Any], extra_info: Any = None
    ) -> dict[str, list[bool]]:
        return _by_pool(self._load_pool, transfers)

    def batch_set_v2(
        self, transfers: Sequence[Any], extra_info: Any = None
    ) -> dict[str, list[bool]]:
        return _by_pool(self._save_pool, transfers)

    def clear(self) -> bool:
        """Only this model's entries: other models and engines may share the store."""
        if not (cleared := self._mover.clear(self._root)):
            log.warning("kvconn: the store was not cleared in full; run `kvconn store clear`")
        return cleared

    def get_stats(self) -> Any:
        from sglang.srt.observability.metrics_collector import StorageMetrics

        stats = StorageMetrics()
        for samples, pages, speeds in (
            (self._loads, stats.prefetch_pgs, stats.prefetch_bandwidth),
            (self._saves, stats.backup_pgs, stats.backup_bandwidth),
        ):
            while samples:
                count, speed = samples.popleft()
                pages.append(count)
                speeds.append(speed)
        return stats

    def close(self) -> None:
        self._mover.close()

    def _pool(self, name: str) -> HostPool:
        if name not in self._pools:
            raise ValueError(f"kvconn has no host pool {name!r}; register it first")
        return self._pools[name]

    def _in_use(self) -> bool:
        if not self._retired and weights_edition() != self._edition:
            self._retired = True
            log.warning(
                "kvconn: the weights have changed, so the store is unused. Restart, or attach "
                "kvconn anew with a store_namespace for the new weights."
            )
        return not self._retired

    def _find(self, name: str, keys: Keys, leading: bool) -> list[bool]:
        if not self._in_use():
            return [False] * len(keys)
        return self._mover.find(self._pool(name).shelf, keys, leading=leading)

    def _load_pool(self, name: str, keys: Keys, indices: torch.Tensor) -> list[bool]:
        pool = self._pool(name)
        if not _fits(pool, keys, indices):
            return [False] * len(keys)
        if pool.direct:
            return self._load(pool.shelf, keys, pool.pages(indices))
        flat = [pool.blank() for _ in keys]
        loaded = self._load(pool.shelf, keys, list(map(page_of, flat)))
        for start, page, hit in zip(pool.starts(indices), flat, loaded, strict=True):
            if hit:
                pool.pool.set_from_flat_data_page(start, pool.typed(page))
        return loaded

    def _save_pool(self, name: str, keys: Keys, indices: torch.Tensor) -> list[bool]:
        pool = self._pool(name)
        if not _fits(pool, keys, indices):
            return [False] * len(keys)
        if pool.direct:
            return self._save(pool.shelf, keys, pool.pages(indices))
        flat = (pool.pool.get_data_page(start).contiguous() for start in pool.starts(indices))
        return self._save(pool.shelf, keys, list(map(page_of, flat)))

    def _load(self, shelf: KeySpace, keys: Keys, pages: Sequence[Page]) -> list[bool]:
        return self._timed(self._mover.load, self._loads, shelf, keys, pages)

    def _save(self, shelf: KeySpace, keys: Keys, pages: Sequence[Page]) -> list[bool]:
        return self._timed(self._mover.save, self._saves, shelf, keys, pages)

    def _timed(
        self,
        move: Move,
        samples: deque[tuple[int, float]],
        shelf: KeySpace,
        keys: Keys,
        pages: Sequence[Page],
    ) -> list[bool]:
        began = time.perf_counter()
        moved = move(shelf, keys, pages) if self._in_use() else [False] * len(keys)
        if count := sum(moved):
            samples.append((count, count * shelf.page_bytes / 1e9 / (time.perf_counter() - began)))
        return moved


def _fits(pool: HostPool, keys: Keys, indices: torch.Tensor | None) -> bool:
    slots = 0 if indices is None else len(indices)
    if slots != len(keys) * pool.span:
        log.error("kvconn: %d slots are not %d pages of %d", slots, len(keys), pool.span)
        return False
    return bool(keys)


def _flat_pages(pool: HostPool, keys: Keys, tensors: Sequence[torch.Tensor]) -> list[Page]:
    size = pool.shelf.page_bytes
    if len(tensors) != len(keys) or not all(
        tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes == size for tensor in tensors
    ):
        raise ValueError(f"give each key a page: a contiguous CPU tensor of {size:,} bytes")
    return list(map(page_of, tensors))


def _by_pool(
    move: Callable[[str, Keys, torch.Tensor], list[bool]], transfers: Sequence[Any]
) -> dict[str, list[bool]]:
    results: dict[str, list[bool]] = {}
    for transfer in transfers:  # a pool may come in several
        moved = move(transfer.name, transfer.keys or [], transfer.host_indices)
        results.setdefault(transfer.name, []).extend(moved)
    return results


def _leading(found: Sequence[bool]) -> int:
    return [*found, False].index(False)


def _window_ends(found: Sequence[bool], window: int) -> list[int]:
    """The prefixes, in pages, whose last `window` pages are all there."""
    ends, run = [], 0
    for end, there in enumerate(found, 1):
        run = run + 1 if there else 0
        if run >= min(window, end):
            ends.append(end)
    return ends
