"""One of SGLang's host pools: where its pages lie, and what their format depends on.

SGLang gives a page in two ways. A flat page is a copy in one tensor, which every pool can make.
Most pools can also give the addresses of the runs of bytes that make up a page, which saves that
copy. A stored page has its bytes in the order of the flat page, whichever way they were reached.
"""

import os
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolName, l3_page_span
from sglang.srt.mem_cache.pool_host import HostKVCache
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from kvconn.store.host_pages import KeySpace, Page, page_at

# Those of these attributes that a pool has go into its keys, so stored keys depend on this list.
TRAITS = (
    "layout",
    "storage_format_tag",
    "dtype",
    "temporal_dtype",
    "start_layer",
    "end_layer",
    "layer_num",
    "head_num",
    "head_dim",
    "v_head_dim",
    "kv_cache_dim",
)


class HostPool:
    """One of SGLang's host pools, and the key space of its pages. Any thread may use it.

    SGLang names pages by `indices`, which list the pool's token slots, `span` of them to a page.
    """

    def __init__(
        self, pool: HostKVCache, name: str, config: HiCacheStorageConfig, root: bytes
    ) -> None:
        self._pool = pool
        self._has_kv_heads = isinstance(pool, MHATokenToKVPoolHost)
        self.span: int = l3_page_span(pool)
        try:
            (first_page,) = self.pages_in_place(torch.arange(self.span))
            page_bytes = sum(rows.size for rows in first_page)
            self.has_addresses = True
        except (NotImplementedError, TypeError, ValueError):
            # The pool's dummy page would do as well, but the pool would pin it through CUDA.
            page_bytes = pool.get_data_page(0).nbytes
            self.has_addresses = False
        self.key_space = KeySpace(root, self._page_format(name, config), page_bytes)

    def pages_in_place(self, indices: torch.Tensor) -> list[Page]:
        """Return views of the pages in the pool's own memory. This needs `has_addresses`."""
        addresses, sizes = self._pool.get_page_buffer_meta(indices)
        page_count = len(indices) // self.span
        runs_per_page = len(addresses) // page_count
        pages = []
        for start in range(0, len(addresses), runs_per_page):
            stop = start + runs_per_page
            page_addresses = self._in_flat_order(addresses[start:stop])
            page_sizes = self._in_flat_order(sizes[start:stop])
            pages.append(page_at(page_addresses, page_sizes))
        return pages

    def read_flat_pages(self, indices: torch.Tensor) -> list[torch.Tensor]:
        return [self._pool.get_data_page(slot).contiguous() for slot in self.first_slots(indices)]

    def write_flat_page(self, first_slot: int, page_bytes: torch.Tensor) -> None:
        self._pool.set_from_flat_data_page(first_slot, self.with_own_dtype(page_bytes))

    def first_slots(self, indices: torch.Tensor) -> list[int]:
        return indices[:: self.span].tolist()

    def new_flat_page(self) -> torch.Tensor:
        """Return room for one page, as bytes that are not pinned."""
        return torch.empty(self.key_space.page_bytes, dtype=torch.uint8, device="cpu")

    def with_own_dtype(self, page_bytes: torch.Tensor) -> torch.Tensor:
        """View a page's bytes with the dtype that the pool's own flat pages have."""
        # A recurrent state mixes several dtypes, so its flat pages are plain bytes.
        is_recurrent_state = hasattr(self._pool, "temporal_dtype")
        if is_recurrent_state or not len(page_bytes):
            return page_bytes
        return page_bytes.view(getattr(self._pool, "indexer_dtype", self._pool.dtype))

    def _in_flat_order(self, runs: Sequence[Any]) -> Sequence[int]:
        """Put the addresses, or the sizes, of one page's runs into the order of a flat page."""
        if self._has_kv_heads:
            # The pool lists K and V in turn for each layer, but a flat page has all of K first.
            runs = [*runs[::2], *runs[1::2]]
        if isinstance(runs[0], list):  # A quantized pool lists each run together with its scales.
            runs = [run for group in runs for run in group]
        return runs

    def _page_format(self, name: str, config: HiCacheStorageConfig) -> dict[str, str]:
        """Return everything besides the model that a page's bytes depend on."""
        fields = {"pool": name, "span": str(self.span), "shard": self._shard(name, config)}
        for trait in TRAITS:
            value = getattr(self._pool, trait, None)
            if value is not None:
                fields[trait] = str(value)
        return fields

    def _shard(self, name: str, config: HiCacheStorageConfig) -> str:
        """Describe which part of the model's KV this rank's pool holds."""
        # Even where the ranks all hold the same MLA latent, they still split recurrent states and
        # the heads of a draft model among themselves.
        always_split = self._has_kv_heads or name == PoolName.MAMBA
        replicated = config.is_rank_replicated and not always_split
        tensor_shard = "all" if replicated else f"{config.tp_rank}/{config.tp_size}"
        stages = os.environ.get("SGLANG_PP_LAYER_PARTITION", "") if config.pp_size > 1 else ""
        return (
            f"tp {tensor_shard}"
            f" cp {config.attn_cp_rank}/{config.attn_cp_size}"
            f" dcp {config.dcp_rank}/{config.dcp_size}"
            f" pp {config.pp_rank}/{config.pp_size} {stages}"
        ).rstrip()


def page_of(flat: torch.Tensor) -> Page:
    """Return a view of a flat page, which must be contiguous and in host memory."""
    if not flat.numel():
        return []
    page_bytes = flat.detach().view(-1).view(torch.uint8).numpy()
    return [page_bytes.reshape(1, -1)]
