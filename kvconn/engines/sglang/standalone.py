"""SGLang's own host pools and storage backends, built without a server around them.

`kvconn bench --sglang` and the tests use these. The module is here because only an engine adapter
may import SGLang.
"""

from collections.abc import Sequence

import torch
from sglang.srt.mem_cache import device_pool_info
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host import HostKVCache
from sglang.srt.mem_cache.pool_host.mha import get_mha_host_pool_cls
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.version import __version__ as VERSION

__all__ = ["SELECTION", "VERSION", "create_backend", "host_pool"]

# The part of the extra config that makes SGLang's `dynamic` backend load kvconn.
SELECTION = {
    "backend_name": "kvconn",
    "module_path": "kvconn.engines.sglang",
    "class_name": "KVConnStorage",
    "interface_v1": 1,
}
ROPE_WIDTH = 64  # The part of an MLA latent that carries the position, as in DeepSeek's models.

_SINGLE_RANK = {
    "model_name": "random",
    "tp_rank": 0,
    "tp_size": 1,
    "pp_rank": 0,
    "pp_size": 1,
    "attn_cp_rank": 0,
    "attn_cp_size": 1,
}


def host_pool(
    layers: int,
    heads: int,
    widths: Sequence[int],
    page_size: int,
    pages: int,
    layout: str = "page_first",
    dtype: torch.dtype = torch.bfloat16,
) -> HostKVCache:
    """Return a pool that is not pinned. `widths` has those of K and V, or that of an MLA latent.

    SGLang derives a host pool from a device pool, for which one page on the CPU stands in.
    """
    device_buffers = []
    for width in widths:
        shape = (page_size, heads, width)
        device_buffers.append(tuple(torch.empty(shape, dtype=dtype) for _ in range(layers)))
    arguments = {
        "host_to_device_ratio": 1,
        "host_size": 0,
        "page_size": page_size,
        "layout": layout,
        "pin_memory": False,
        "io_backend": "direct",
        "device_capacity_tokens": page_size,
        "host_token_capacity": pages * page_size,
        "start_layer": 0,
        "end_layer": layers,
    }
    if len(widths) == 2:
        keys, values = device_buffers
        device_pool = _mha_device_pool(keys, values)
        return get_mha_host_pool_cls(device_pool)(device_pool, **arguments)
    device_pool = _mla_device_pool(device_buffers[0])
    return MLATokenToKVPoolHost(device_pool, target_layer_num=layers, **arguments)


def create_backend(
    kind: str, pool: HostKVCache, extra_config: dict[str, object], **fields: object
) -> HiCacheStorage:
    """Make a backend as SGLang's cache controller does. `fields` go into its storage config."""
    config = HiCacheStorageConfig(
        is_mla_model=isinstance(pool, MLATokenToKVPoolHost),
        enable_storage_metrics=False,
        is_page_first_layout=pool.layout == "page_first",
        extra_config=extra_config,
        **{**_SINGLE_RANK, **fields},
    )
    backend = StorageBackendFactory.create_backend(kind, config, pool)
    backend.register_mem_pool_host(pool)
    backend.on_host_pools_registered()
    return backend


def _mha_device_pool(
    keys: Sequence[torch.Tensor], values: Sequence[torch.Tensor]
) -> device_pool_info.MHABufferInfo:
    page_size, heads, key_width = keys[0].shape
    buffers = device_pool_info.KVBuffers(
        k=keys,
        v=values,
        k_data_ptrs=_addresses(keys),
        v_data_ptrs=_addresses(values),
        layout=device_pool_info.KVBufferLayout.NHD,
    )
    return device_pool_info.MHABufferInfo(
        buffers=buffers,
        head_num=heads,
        head_dim=key_width,
        v_head_dim=values[0].shape[-1],
        page_size=page_size,
        dtype=keys[0].dtype,
        device=torch.device("cpu"),
    )


def _mla_device_pool(latents: Sequence[torch.Tensor]) -> device_pool_info.MLABufferInfo:
    page_size, _, width = latents[0].shape
    return device_pool_info.MLABufferInfo(
        buffers=latents,
        data_ptrs=_addresses(latents),
        layer_indices=tuple(range(len(latents))),
        device_layer_num=len(latents),
        kv_lora_rank=width - ROPE_WIDTH,
        qk_rope_head_dim=ROPE_WIDTH,
        kv_cache_dim=width,
        page_size=page_size,
        dtype=latents[0].dtype,
        device=torch.device("cpu"),
    )


def _addresses(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.tensor([tensor.data_ptr() for tensor in tensors], dtype=torch.uint64)
