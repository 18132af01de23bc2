"""Layers with the specs and managers that vLLM 0.35's models declare, at small sizes."""

from dataclasses import replace

import torch
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    CircularBufferManager,
    DFlashSlidingWindowManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVQuantMode,
    MambaSpec,
    MLAAttentionSpec,
    SparseCacheRole,
    get_kv_quant_mode,
)

from tests.helpers.vllm.rig import Kind

full, window = FullAttentionManager.layer_config, SlidingWindowManager.layer_config
EAGLE = {"speculative_config": {"method": "eagle", "num_speculative_tokens": 3}}
PACKED = {"cache_dtype_str": "fp8_ds_mla", "kv_quant_mode": get_kv_quant_mode("fp8_ds_mla")}


def kv(block_size=16, **more):
    sizes = {"num_kv_heads": 2, "head_size": 16, "dtype": torch.bfloat16} | more
    return AttentionSpec(block_size=block_size, **sizes)


def latent(block_size, width, dtype=torch.uint8, **more):
    sizes = {"num_kv_heads": 1, "max_tp_shards": 1, "head_size": width, "dtype": dtype}
    return MLAAttentionSpec(block_size=block_size, **sizes, **more)


def windowed(block_size, **more):
    spec = kv(block_size, **more)
    layers = {f"window.{i}": window(spec, sliding_window=100) for i in range(4)}
    return Kind(layers | {f"full.{i}": full(spec) for i in range(2)}, block_size)


def linear(caching, **more):
    size = 48 if caching else 2048
    shapes, dtypes = ((3, 40), (2, 16, 32)), (torch.bfloat16, torch.float32)
    spec = MambaSpec(size, shapes, dtypes, page_size_padded=kv(48).page_size_bytes)
    state = MambaManager.layer_config(spec, enable_prefix_caching=caching, **more)
    layers = {"linear.0": state, "linear.1": state, "full": full(kv(48))}
    return Kind(layers, 48, arguments={"enable_prefix_caching": caching})


def deepseek_v4(replay, ring=False):
    v4 = PACKED | {"alignment": 576, "model_version": "deepseek_v4", "state_content_bytes": 584}
    layers = {
        "own.c4": full(latent(256, 512, tokens_per_state=4, **v4)),
        "own.c128": full(latent(256, 512, tokens_per_state=128, **v4)),
        "own.indexer": full(latent(256, 132, tokens_per_state=4, alignment=576)),
        "own.swa": window(latent(64, 512, **v4), sliding_window=128, bounded_replay=replay),
    }
    for ratio, size, width, reach in (4, 4, 256, 8), (128, 8, 128, 128):
        spec = latent(size, width, torch.float32, alignment=576)
        layers[f"own.compressor{ratio}"] = window(
            spec, sliding_window=reach, rebuilt_by_replay=replay
        )
    if ring:
        spec = kv(8, num_kv_heads=1, head_size=512, head_size_v=0, dtype=torch.float32)
        layers["own.ring"] = CircularBufferManager.layer_config(spec)
    return Kind(layers, 256, ("own.c", "own.i", "own.s"), layout="BLHNC")


def drafted(kind, layer):
    layers = kind.layers | {"draft": replace(layer, is_draft=True)}
    return replace(kind, layers=layers, arguments=kind.arguments | EAGLE)


PLAIN = Kind({"a": full(kv()), "b": full(kv())})
PER_TOKEN = kv(
    dtype=torch.uint8, state_content_bytes=40, kv_quant_mode=KVQuantMode.FP8_PER_TOKEN_HEAD
)
SPARSE = latent(64, 576, state_content_bytes=656, cache_role=SparseCacheRole.SPARSE, **PACKED)
INDEXER = latent(64, 132, cache_role=SparseCacheRole.INDEXER)
DFLASH = DFlashSlidingWindowManager.layer_config(kv(), sliding_window=40, num_speculative_tokens=3)
CHUNKED = ChunkedLocalAttentionManager.layer_config(kv(), attention_chunk_size=96)

KINDS = {
    "window": windowed(16),
    "only-windows": Kind({"a": window(kv(), sliding_window=300)}),
    "chunked": Kind({"chunked": CHUNKED, "full": full(kv())}),
    "linear": linear(caching=True),
    "linear-uncached": linear(caching=False, num_speculative_blocks=2),
    "linear-checkpoints": linear(
        True, num_prefill_checkpoint_blocks=1, prefill_checkpoint_alignment=1
    ),
    "fp8-per-token": Kind({"a": full(PER_TOKEN), "b": full(PER_TOKEN)}),
    "sparse": Kind(
        {f"mla.{i}": full(SPARSE) for i in range(4)} | {f"own.{i}": full(INDEXER) for i in (0, 2)},
        *(64, ("own",)),
    ),
    "v4": deepseek_v4(replay=False),
    "v4-replay": deepseek_v4(replay=True),
    "v4-ring": deepseek_v4(replay=True, ring=True),
    "cpu-pages": Kind({"a": full(kv(32)), "b": full(kv(32))}, 32, ("",), "CPU_ATTN", "LBHNC"),
    "eagle": drafted(Kind({"mla": full(latent(16, 64, torch.bfloat16))}), full(kv())),
    "eagle-window": drafted(windowed(16), full(kv())),
    # Its prefiller stops short, so a real drafter's last KV would follow a sampled token.
    "eagle-linear": replace(linear(True, num_speculative_blocks=3), arguments=EAGLE),
    "dflash": Kind(PLAIN.layers | {"dflash": DFLASH}),
}
