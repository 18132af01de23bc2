"""Caches for the rig, with the specs and managers of vLLM's models, at small sizes."""

from dataclasses import replace

import torch
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVQuantMode,
    MambaSpec,
    MLAAttentionSpec,
    SparseCacheRole,
    get_kv_quant_mode,
)

from kvconn.engines.vllm import compat
from tests.helpers.vllm.layers import (
    chunked_layer,
    draft_layer,
    full_layer,
    ring_layer,
    state_layer,
    window_layer,
)
from tests.helpers.vllm.rig import CacheKind

EAGLE = {"speculative_config": {"method": "eagle", "num_speculative_tokens": 3}}
FP8_DS_MLA = {"cache_dtype_str": "fp8_ds_mla", "kv_quant_mode": get_kv_quant_mode("fp8_ds_mla")}


def kv_spec(block_size=16, **fields):
    defaults = {"num_kv_heads": 2, "head_size": 16, "dtype": torch.bfloat16}
    return AttentionSpec(block_size=block_size, **(defaults | fields))


def latent_spec(block_size, width, dtype=torch.uint8, **fields):
    return MLAAttentionSpec(
        block_size=block_size,
        num_kv_heads=1,
        max_tp_shards=1,
        head_size=width,
        dtype=dtype,
        **fields,
    )


def two_layers(spec, **fields):
    return CacheKind({"a": full_layer(spec), "b": full_layer(spec)}, spec.block_size, **fields)


def sliding_windows(block_size, **fields):
    """Four layers with a window of 100 tokens, and two with full attention."""
    spec = kv_spec(block_size, **fields)
    layers = {f"window.{i}": window_layer(spec, sliding_window=100) for i in range(4)}
    layers |= {f"full.{i}": full_layer(spec) for i in range(2)}
    return CacheKind(layers, block_size)


def chunked_attention():
    chunked = chunked_layer(kv_spec(), attention_chunk_size=96)
    return CacheKind({"chunked": chunked, "full": full_layer(kv_spec())})


def linear_attention(caching, **fields):
    """Two layers with a recurrent state, and one with full attention."""
    attention = kv_spec(48)
    spec = MambaSpec(
        block_size=48 if caching else 2048,
        shapes=((3, 40), (2, 16, 32)),
        dtypes=(torch.bfloat16, torch.float32),
        page_size_padded=attention.page_size_bytes,
    )
    state = state_layer(spec, caching, **fields)
    layers = {"linear.0": state, "linear.1": state, "full": full_layer(attention)}
    return CacheKind(layers, 48, arguments={"enable_prefix_caching": caching})


def fp8_per_token():
    mode = KVQuantMode.FP8_PER_TOKEN_HEAD
    return two_layers(kv_spec(dtype=torch.uint8, state_content_bytes=40, kv_quant_mode=mode))


def sparse_mla():
    role = SparseCacheRole.SPARSE
    latent = latent_spec(64, 576, state_content_bytes=656, cache_role=role, **FP8_DS_MLA)
    indexer = latent_spec(64, 132, cache_role=SparseCacheRole.INDEXER)
    layers = {f"mla.{i}": full_layer(latent) for i in range(4)}
    layers |= {f"own.{i}": full_layer(indexer) for i in (0, 2)}
    return CacheKind(layers, 64, scrambled=("own",))


def deepseek_v4(replay, ring=False):
    """With `replay`, vLLM rebuilds the windows after a hit and does not cache them."""
    v4 = FP8_DS_MLA | {"alignment": 576, "model_version": "deepseek_v4", "state_content_bytes": 584}
    window = latent_spec(64, 512, **v4)
    compressor4 = latent_spec(4, 256, torch.float32, alignment=576)
    compressor128 = latent_spec(8, 128, torch.float32, alignment=576)
    layers = {
        "own.c4": full_layer(latent_spec(256, 512, tokens_per_state=4, **v4)),
        "own.c128": full_layer(latent_spec(256, 512, tokens_per_state=128, **v4)),
        "own.indexer": full_layer(latent_spec(256, 132, tokens_per_state=4, alignment=576)),
        "own.swa": window_layer(window, sliding_window=128, bounded_replay=replay),
    }
    if not (replay and compat.older_than("0.35")):  # There, a model that replays has only rings.
        rebuilt = {"rebuilt_by_replay": True} if replay else {}
        layers["own.compressor4"] = window_layer(compressor4, sliding_window=8, **rebuilt)
        layers["own.compressor128"] = window_layer(compressor128, sliding_window=128, **rebuilt)
    if ring:
        spec = kv_spec(8, num_kv_heads=1, head_size=512, head_size_v=0, dtype=torch.float32)
        layers["own.ring"] = ring_layer(spec)
    return CacheKind(layers, 256, scrambled=("own.c", "own.i", "own.s"), layout="BLHNC")


def with_eagle(kind):
    draft = draft_layer(full_layer(kv_spec(kind.block_size)))
    return replace(kind, layers=kind.layers | {"draft": draft}, arguments=kind.arguments | EAGLE)


def with_dflash(kind):
    draft = managers.DFlashSlidingWindowManager.layer_config(
        kv_spec(), sliding_window=40, num_speculative_tokens=3
    )
    return replace(kind, layers=kind.layers | {"dflash": draft})


PLAIN = two_layers(kv_spec())

KINDS = {
    "window": sliding_windows(16),
    "only-windows": CacheKind({"a": window_layer(kv_spec(), sliding_window=300)}),
    "chunked": chunked_attention(),
    "linear": linear_attention(caching=True),
    "linear-uncached": linear_attention(caching=False, num_speculative_blocks=2),
    "linear-checkpoints": linear_attention(
        caching=True, num_prefill_checkpoint_blocks=1, prefill_checkpoint_alignment=1
    ),
    "fp8-per-token": fp8_per_token(),
    "sparse": sparse_mla(),
    "v4": deepseek_v4(replay=False),
    "v4-replay": deepseek_v4(replay=True),
    "v4-ring": deepseek_v4(replay=True, ring=True),
    "cpu-pages": two_layers(kv_spec(32), scrambled=("",), backend="CPU_ATTN", layout="LBHNC"),
    "eagle": with_eagle(CacheKind({"mla": full_layer(latent_spec(16, 64, torch.bfloat16))})),
    "eagle-window": with_eagle(sliding_windows(16)),
    "eagle-linear": with_eagle(linear_attention(caching=True, num_speculative_blocks=3)),
}
if not compat.older_than("0.35"):
    KINDS["dflash"] = with_dflash(PLAIN)
