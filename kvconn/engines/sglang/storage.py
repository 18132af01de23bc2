"""The storage backend that SGLang's cache controller calls, and its options.

SGLang has three generations of calls, and uses whichever suits the model and its settings:

    batch_get, batch_set         pass each page of the KV pool as a tensor of its own
    batch_get_v1, batch_set_v1   name pages by their slots in the KV pool, which saves a copy
    batch_get_v2, batch_set_v2   do the same for several pools, such as those of a hybrid model
"""

import dataclasses
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)
from sglang.srt.mem_cache.pool_host import HostKVCache

from kvconn.config.options import Options, no_such_option
from kvconn.engines.sglang.identity import engine_identity
from kvconn.engines.sglang.pools import HostPool, page_of
from kvconn.engines.sglang.updates import update_count, watch_weights
from kvconn.store.host_pages import KeySpace, Page, PageStore, model_root

if TYPE_CHECKING:
    from sglang.srt.observability.metrics_collector import StorageMetrics

log = logging.getLogger(__name__)

KV_POOL = str(PoolName.KV)
MAX_SPEED_SAMPLES = 4096

# One JSON object holds both kvconn's options and SGLang's own.
KVCONN_OPTIONS = (
    "store",
    "store_size",
    "store_namespace",
    "store_ttl",
    "encrypt",
    "secret_file",
    "timeout",
    "lease",
    "ring_size",
    "host",
)
SGLANG_OPTIONS = (
    "backend_name",
    "module_path",
    "class_name",
    "interface_v1",
    "allocator",
    "tp_lcm_size",
    "prefetch_threshold",
    "prefetch_timeout_base",
    "prefetch_timeout_per_ki_token",
    "hicache_storage_pass_prefix_keys",
)

Keys = Sequence[str]  # SGLang's names for consecutive pages of one prompt.


class _SpeedSample(NamedTuple):
    """One batch of pages that was loaded or saved, for SGLang's metrics."""

    pages: int
    gigabytes_per_second: float


class KVConnStorage(HiCacheStorage):
    """The backend for `--hicache-storage-backend dynamic`: one rank's host pools, and the store.

    SGLang's scheduler makes, clears and closes it, and SGLang's storage threads look up, load and
    save at the same time. A fault of the store never raises, and counts as a miss.
    """

    # With an MLA model, SGLang saves from one rank only. This asks every rank to save its own heads
    # of a draft model.
    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: HiCacheStorageConfig, kwargs: object = None) -> None:
        options = _parse_options(storage_config.extra_config or {})
        identity = engine_identity(storage_config.model_name, options.store_namespace)
        self._config = storage_config
        self._root = model_root(identity, options.store_namespace)
        self._pools: dict[str, HostPool] = {}
        self._update_count = watch_weights(self._root)
        self._weights_changed = False
        self._load_samples: deque[_SpeedSample] = deque(maxlen=MAX_SPEED_SAMPLES)
        self._save_samples: deque[_SpeedSample] = deque(maxlen=MAX_SPEED_SAMPLES)
        self._store = PageStore(options)
        locations = ", ".join(str(tier.store) for tier in options.tiers)
        log.info("kvconn: SGLang's pages go to the store %s", locations)
        if not storage_config.extra_config.get("interface_v1"):
            log.warning('kvconn: SGLang copies every page once more; set "interface_v1":1')

    def register_mem_pool_host(self, mem_pool_host: HostKVCache) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, KV_POOL)

    def register_mem_host_pool_v2(self, host_pool: HostKVCache, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        name = str(host_pool_name)  # It may be a member of the enum PoolName.
        self._pools[name] = HostPool(host_pool, name, self._config, self._root)

    def exists(self, key: str) -> bool:
        return bool(self.batch_exists([key]))

    def batch_exists(self, keys: Keys, extra_info: object = None) -> int:
        """Return how many pages from the start of `keys` the store has."""
        return self._count_leading(KV_POOL, keys)

    def batch_exists_v2(
        self,
        keys: Keys,
        pool_transfers: Sequence[PoolTransfer] | None = None,
        extra_info: object = None,
    ) -> PoolTransferResult:
        """Return the prefix lengths, in pages, that the KV pool and all the others can restore."""
        kv_hits = self.batch_exists(keys)
        stored_keys = keys[:kv_hits]
        hits_by_pool = {KV_POOL: kv_hits}
        restorable = set(range(1, kv_hits + 1))
        for transfer in pool_transfers or ():
            lengths = self._restorable_lengths(transfer, stored_keys)
            hits_by_pool[transfer.name] = max(lengths or (), default=0)
            if lengths is not None:
                restorable.intersection_update(lengths)
        return PoolTransferResult(max(restorable, default=0), hits_by_pool, sorted(restorable))

    def get(
        self, key: str, target_location: torch.Tensor | None = None, target_sizes: object = None
    ) -> torch.Tensor | None:
        targets = None if target_location is None else [target_location]
        return self.batch_get([key], targets)[0]

    def batch_get(
        self,
        keys: Keys,
        target_locations: Sequence[torch.Tensor] | None = None,
        target_sizes: object = None,
    ) -> list[torch.Tensor | None]:
        pool = self._pool(KV_POOL)
        targets = target_locations or [pool.with_own_dtype(pool.new_flat_page()) for _ in keys]
        hits = self._load(pool, keys, _checked_pages(pool, keys, targets))
        return [target if hit else None for target, hit in zip(targets, hits, strict=True)]

    def set(
        self,
        key: str,
        value: torch.Tensor | None = None,
        target_location: torch.Tensor | None = None,
        target_sizes: object = None,
    ) -> bool:
        page = target_location if value is None else value
        return self.batch_set([key], None if page is None else [page])

    def batch_set(
        self,
        keys: Keys,
        values: Sequence[torch.Tensor] | None = None,
        target_locations: Sequence[torch.Tensor] | None = None,
        target_sizes: object = None,
    ) -> bool:
        pool = self._pool(KV_POOL)
        tensors = [tensor.contiguous() for tensor in values or target_locations or ()]
        return all(self._save(pool, keys, _checked_pages(pool, keys, tensors)))

    def batch_get_v1(
        self, keys: Keys, host_indices: torch.Tensor, extra_info: object = None
    ) -> list[bool]:
        return self._load_into_pool(KV_POOL, keys, host_indices)

    def batch_set_v1(
        self, keys: Keys, host_indices: torch.Tensor, extra_info: object = None
    ) -> list[bool]:
        return self._save_from_pool(KV_POOL, keys, host_indices)

    def batch_get_v2(
        self, transfers: Sequence[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return _run_transfers(self._load_into_pool, transfers)

    def batch_set_v2(
        self, transfers: Sequence[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return _run_transfers(self._save_from_pool, transfers)

    def clear(self) -> bool:
        """Delete this model's entries only, because other models may share the store."""
        cleared = self._store.clear(self._root)
        if not cleared:
            log.warning("kvconn: the store was not cleared in full; run `kvconn store clear`")
        return cleared

    def get_stats(self) -> "StorageMetrics":
        """Return the sizes and speeds of the batches since the last call."""
        from sglang.srt.observability.metrics_collector import StorageMetrics

        stats = StorageMetrics()
        for sample in _take_all(self._load_samples):
            stats.prefetch_pgs.append(sample.pages)
            stats.prefetch_bandwidth.append(sample.gigabytes_per_second)
        for sample in _take_all(self._save_samples):
            stats.backup_pgs.append(sample.pages)
            stats.backup_bandwidth.append(sample.gigabytes_per_second)
        return stats

    def close(self) -> None:
        self._store.close()

    def _pool(self, name: str) -> HostPool:
        if name not in self._pools:
            raise ValueError(f"kvconn has no host pool {name!r}; register it first")
        return self._pools[name]

    def _may_use_store(self) -> bool:
        """Return False from the first weight update on, as the keys stand for the old weights."""
        if not self._weights_changed and update_count() != self._update_count:
            self._weights_changed = True
            log.warning(
                "kvconn: the weights have changed, so the store is unused. Restart, or attach "
                "kvconn anew with a store_namespace for the new weights."
            )
        return not self._weights_changed

    def _find(self, pool_name: str, keys: Keys, *, leading: bool) -> list[bool]:
        if not self._may_use_store():
            return [False] * len(keys)
        return self._store.find(self._pool(pool_name).key_space, keys, leading=leading)

    def _count_leading(self, pool_name: str, keys: Keys) -> int:
        found = self._find(pool_name, keys, leading=True)
        return len(found) if all(found) else found.index(False)

    def _restorable_lengths(self, transfer: PoolTransfer, keys: Keys) -> Sequence[int] | None:
        """Return the prefix lengths that one pool can restore, or None if no prefix needs it."""
        if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
            return range(1, self._count_leading(transfer.name, keys) + 1)
        if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
            found = self._find(transfer.name, keys, leading=False)
            window_pages = len(transfer.keys) if transfer.keys else 1
            return _lengths_with_whole_window(found, window_pages)
        return None  # The pool holds a second form of the KV pool's pages.

    def _load_into_pool(self, pool_name: str, keys: Keys, indices: torch.Tensor) -> list[bool]:
        pool = self._pool(pool_name)
        if not _has_pages_to_move(pool, keys, indices):
            return [False] * len(keys)
        if pool.has_addresses:
            return self._load(pool, keys, pool.pages_in_place(indices))
        flat_pages = [pool.new_flat_page() for _ in keys]
        hits = self._load(pool, keys, [page_of(flat) for flat in flat_pages])
        for first_slot, flat, hit in zip(pool.first_slots(indices), flat_pages, hits, strict=True):
            if hit:
                pool.write_flat_page(first_slot, flat)
        return hits

    def _save_from_pool(self, pool_name: str, keys: Keys, indices: torch.Tensor) -> list[bool]:
        pool = self._pool(pool_name)
        if not _has_pages_to_move(pool, keys, indices):
            return [False] * len(keys)
        if pool.has_addresses:
            return self._save(pool, keys, pool.pages_in_place(indices))
        return self._save(pool, keys, [page_of(flat) for flat in pool.read_flat_pages(indices)])

    def _load(self, pool: HostPool, keys: Keys, pages: Sequence[Page]) -> list[bool]:
        return self._timed(self._store.load, self._load_samples, pool.key_space, keys, pages)

    def _save(self, pool: HostPool, keys: Keys, pages: Sequence[Page]) -> list[bool]:
        return self._timed(self._store.save, self._save_samples, pool.key_space, keys, pages)

    def _timed(
        self,
        move: Callable[[KeySpace, Keys, Sequence[Page]], list[bool]],
        samples: deque[_SpeedSample],
        key_space: KeySpace,
        keys: Keys,
        pages: Sequence[Page],
    ) -> list[bool]:
        """Load or save pages with `move`, and add the batch's speed to `samples`."""
        began = time.perf_counter()
        if not self._may_use_store():
            return [False] * len(keys)
        moved = move(key_space, keys, pages)
        count = sum(moved)
        if count:
            seconds = time.perf_counter() - began
            gigabytes = count * key_space.page_bytes / 1e9
            samples.append(_SpeedSample(count, gigabytes / seconds))
        return moved


def _parse_options(extra_config: Mapping[str, object]) -> Options:
    """Take kvconn's options from `--hicache-storage-backend-extra-config`."""
    settings = {name: value for name, value in extra_config.items() if name not in SGLANG_OPTIONS}
    for name in settings:
        if name not in KVCONN_OPTIONS:
            raise ValueError(_explain_refused_option(name))
    options = Options.parse(settings)
    if options.store is None:
        raise ValueError(
            'kvconn needs the option store, such as "store":"file:///dev/shm/kv", in '
            "--hicache-storage-backend-extra-config"
        )
    return options


def _explain_refused_option(name: str) -> str:
    if any(field.name == name for field in dataclasses.fields(Options)):
        return f"kvconn option {name} has no effect in SGLang; remove it"
    refusal = no_such_option(name, KVCONN_OPTIONS + SGLANG_OPTIONS)
    return f"{refusal} In SGLang the options are {', '.join(KVCONN_OPTIONS)}."


def _has_pages_to_move(pool: HostPool, keys: Keys, indices: torch.Tensor | None) -> bool:
    """Return whether there are keys, and exactly one page of slots for each."""
    slots = 0 if indices is None else len(indices)
    if slots != len(keys) * pool.span:
        log.error("kvconn: %d slots are not %d pages of %d", slots, len(keys), pool.span)
        return False
    return bool(keys)


def _checked_pages(pool: HostPool, keys: Keys, tensors: Sequence[torch.Tensor]) -> list[Page]:
    """Return views of flat pages that a caller has passed in, or raise ValueError."""
    size = pool.key_space.page_bytes
    all_are_pages = all(
        tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes == size for tensor in tensors
    )
    if len(tensors) != len(keys) or not all_are_pages:
        raise ValueError(f"give each key a page: a contiguous CPU tensor of {size:,} bytes")
    return [page_of(tensor) for tensor in tensors]


def _run_transfers(
    move: Callable[[str, Keys, torch.Tensor], list[bool]], transfers: Sequence[PoolTransfer]
) -> dict[str, list[bool]]:
    """Return which pages were moved, by pool. One pool may have several transfers."""
    results: dict[str, list[bool]] = {}
    for transfer in transfers:
        moved = move(transfer.name, transfer.keys or [], transfer.host_indices)
        results.setdefault(transfer.name, []).extend(moved)
    return results


def _lengths_with_whole_window(found: Sequence[bool], window_pages: int) -> list[int]:
    """Return the lengths of the prefixes whose last `window_pages` pages were all found."""
    lengths = []
    consecutive = 0
    for length, is_stored in enumerate(found, start=1):
        consecutive = consecutive + 1 if is_stored else 0
        if consecutive >= min(window_pages, length):
            lengths.append(length)
    return lengths


def _take_all(samples: deque[_SpeedSample]) -> list[_SpeedSample]:
    """Empty a deque to which other threads may be appending."""
    taken = []
    while samples:
        taken.append(samples.popleft())
    return taken
