"""SGLang's own host pools and back ends with no server around them, for `kvconn bench`."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache import device_pool_info as info
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.mha import get_mha_host_pool_cls
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.version import __version__ as VERSION

__all__ = ["SELECTION", "VERSION", "create_backend", "host_pool"]

SELECTION = {
    "backend_name": "kvconn",
    "module_path": "kvconn.engines.sglang",
    "class_name": "KVConnStorage",
    "interface_v1": 1,
}
ROPE_WIDTH = 64


def host_pool(
    layers: int,
    heads: int,
    widths: Sequence[int],
    page_size: int,
    pages: int,
    layout: str = "page_first",
    dtype: torch.dtype = torch.bfloat16,
) -> Any:
    """`widths` is those of K and V, or that of a latent."""
    buffers = [
        tuple(torch.empty(page_size, heads, width, dtype=dtype) for _ in range(layers))
        for width in widths
    ]
    tables = [torch.tensor([b.data_ptr() for b in some], dtype=torch.uint64) for some in buffers]
    common = {"page_size": page_size, "dtype": dtype, "device": torch.device("cpu")}
    place = {"device_capacity_tokens": page_size, "start_layer": 0, "end_layer": layers}
    place["host_token_capacity"] = pages * page_size
    if len(widths) == 2:
        device = info.MHABufferInfo(
            buffers=info.KVBuffers(
                k=buffers[0],
                v=buffers[1],
                k_data_ptrs=tables[0],
                v_data_ptrs=tables[1],
                layout=info.KVBufferLayout.NHD,
            ),
            head_num=heads,
            head_dim=widths[0],
            v_head_dim=widths[1],
            **common,
        )
        kind = get_mha_host_pool_cls(device)
    else:
        device = info.MLABufferInfo(
            buffers=buffers[0],
            data_ptrs=tables[0],
            layer_indices=tuple(range(layers)),
            device_layer_num=layers,
            kv_lora_rank=widths[0] - ROPE_WIDTH,
            qk_rope_head_dim=ROPE_WIDTH,
            kv_cache_dim=widths[0],
            **common,
        )
        kind, place["target_layer_num"] = MLATokenToKVPoolHost, layers
    return kind(device, 1, 0, page_size, layout, pin_memory=False, io_backend="direct", **place)


def create_backend(kind: str, pool: Any, extra_config: dict[str, Any], **fields: Any) -> Any:
    """As the cache controller does. `fields` are those of the storage config."""
    usual = {f"{axis}_rank": 0 for axis in ("tp", "pp", "attn_cp")}
    usual |= {f"{axis}_size": 1 for axis in ("tp", "pp", "attn_cp")}
    config = HiCacheStorageConfig(
        **usual | {"model_name": "random"} | fields,
        is_mla_model=isinstance(pool, MLATokenToKVPoolHost),
        enable_storage_metrics=False,
        is_page_first_layout=pool.layout == "page_first",
        extra_config=extra_config,
    )
    backend = StorageBackendFactory.create_backend(kind, config, pool)
    backend.register_mem_pool_host(pool)
    backend.on_host_pools_registered()
    return backend
