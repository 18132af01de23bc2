"""One of SGLang's host pools: where its pages lie, and what their bytes depend on."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName, l3_page_span
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from kvconn.store.host_pages.keys import KeySpace
from kvconn.store.host_pages.memory import Page, page_at

# Those that a pool has are in its keys. Stored keys depend on this list.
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
    """A page's bytes are in the order of SGLang's flat page, however they are reached."""

    def __init__(self, pool: Any, name: str, config: Any, root: bytes) -> None:
        self.pool, self.span = pool, l3_page_span(pool)
        self._by_head = isinstance(pool, MHATokenToKVPoolHost)
        try:
            (first,) = self.pages(torch.arange(self.span))
            self.direct, size = True, sum(rows.size for rows in first)
        except (NotImplementedError, TypeError, ValueError):  # it gives no addresses
            # Not its dummy page, which it would pin through CUDA.
            self.direct, size = False, pool.get_data_page(0).nbytes
        traits = {trait: getattr(pool, trait, None) for trait in TRAITS}
        form = {trait: str(value) for trait, value in traits.items() if value is not None}
        form |= {"pool": name, "span": str(self.span), "shard": self._shard(name, config)}
        self.shelf = KeySpace(root, form, size)

    def pages(self, indices: torch.Tensor) -> list[Page]:
        addresses, sizes = self.pool.get_page_buffer_meta(indices)
        each = len(addresses) // (len(indices) // self.span)
        return [
            page_at(self._ordered(addresses[i : i + each]), self._ordered(sizes[i : i + each]))
            for i in range(0, len(addresses), each)
        ]

    def starts(self, indices: torch.Tensor) -> list[int]:
        return indices[:: self.span].tolist()

    def blank(self) -> torch.Tensor:
        return torch.empty(self.shelf.page_bytes, dtype=torch.uint8, device="cpu")

    def typed(self, flat: torch.Tensor) -> torch.Tensor:
        """As the pool's own flat pages are. A state mixes dtypes, and so is in bytes."""
        plain = hasattr(self.pool, "temporal_dtype") or not len(flat)
        return flat if plain else flat.view(getattr(self.pool, "indexer_dtype", self.pool.dtype))

    def _ordered(self, runs: Sequence[Any]) -> Sequence[int]:
        if self._by_head:  # K and V alternate, layer by layer, but a flat page has all K first
            runs = [*runs[::2], *runs[1::2]]
        if isinstance(runs[0], list):  # each with its scales
            runs = [run for group in runs for run in group]
        return runs

    def _shard(self, name: str, config: Any) -> str:
        # Beside a latent, states and a drafter's heads are still split among the ranks.
        whole = config.is_rank_replicated and not (self._by_head or name == PoolName.MAMBA)
        stages = os.environ.get("SGLANG_PP_LAYER_PARTITION", "") if config.pp_size > 1 else ""
        return (
            f"tp {'all' if whole else f'{config.tp_rank}/{config.tp_size}'}"
            f" cp {config.attn_cp_rank}/{config.attn_cp_size}"
            f" dcp {config.dcp_rank}/{config.dcp_size}"
            f" pp {config.pp_rank}/{config.pp_size} {stages}"
        ).rstrip()


def page_of(tensor: torch.Tensor) -> Page:
    """Of a tensor that is contiguous, and in host memory."""
    return [tensor.detach().view(-1).view(torch.uint8).numpy()[None]] if tensor.numel() else []
