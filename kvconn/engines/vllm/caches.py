"""vLLM's cache specs and tensors as a KVCache."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.distributed.parallel_state import get_tensor_model_parallel_rank
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MLAAttentionSpec

from kvconn.cache.tensors import KVCache, Layer

# These order the bytes of a page in their own way, which the tensor's strides do not show.
_REORDERING_BACKENDS = ("CPU_ATTN", "AMX", "ROCM", "HPC_ATTN")


def refuse(what: str) -> ValueError:
    return ValueError(f"kvconn cannot move {what} yet. Serve this model without kvconn.")


def check_engine(config: Any) -> None:
    parallel, speculative = config.parallel_config, config.speculative_config
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        raise refuse("a cache under context parallelism")
    if speculative and "ngram" not in speculative.method and speculative.method != "suffix":
        raise refuse(f"the draft layers of speculative decoding ({speculative.method})")


def check_groups(cache_config: Any) -> None:
    """Refuse, by name, whatever is not one group of dense full-attention layers."""
    groups = cache_config.kv_cache_groups
    for group in groups:
        if group.manager_cls is not FullAttentionManager:
            raise refuse(f"a {group.manager_cls.__name__.removesuffix('Manager')} cache")
        for name, spec in group.kv_cache_specs.items():
            if kind := _unsupported(spec):
                raise refuse(f"{kind} (layer {name})")
    if len(groups) != 1 or groups[0].host_resident or not groups[0].enable_kv_transfer:
        raise refuse(f"a hybrid cache of {len(groups)} groups")
    if cache_config.needs_kv_cache_zeroing:
        raise refuse("a mixed-precision cache")


def describe(config: Any, cache_config: Any, tensors: Mapping[str, torch.Tensor]) -> KVCache:
    (group,) = cache_config.kv_cache_groups
    layers = {}
    # Layers that share another's KV are in `tensors` but own no memory, and have no spec.
    for name, spec in group.kv_cache_specs.items():
        module = config.compilation_config.static_forward_context[name]
        backend = module.get_attn_backend().get_name()
        if backend.startswith(_REORDERING_BACKENDS):
            raise refuse(f"the pages of the {backend} attention back end")
        rows = cache_config.num_blocks * group.block_size // tensors[name].shape[2]
        layers[name] = _layer(config, spec, module, tensors[name][:rows])
    return KVCache(layers, group.block_size)


def _unsupported(spec: Any) -> str | None:
    if type(spec) not in (AttentionSpec, MLAAttentionSpec):
        return f"a {type(spec).__name__} cache"
    if spec.cache_role is not None:
        return "a sparse-attention cache"
    if spec.tokens_per_state != 1:
        return "a compressed cache"
    if spec.kv_quant_mode not in (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR):
        return f"a {spec.kv_quant_mode.name.lower()} cache"
    dense_bytes = (spec.head_size + spec.head_size_v) * spec.dtype.itemsize
    if spec.num_heads != spec.num_kv_heads or spec.state_content_size_bytes != dense_bytes:
        return f"a packed {getattr(spec, 'cache_dtype_str', None) or spec.dtype} cache"
    return None


def _layer(config: Any, spec: Any, module: Any, tensor: torch.Tensor) -> Layer:
    quantised = spec.kv_quant_mode != KVQuantMode.NONE
    scales = _values(module._k_scale, module._v_scale) if quantised else []
    if isinstance(spec, MLAAttentionSpec):
        return Layer.mla(tensor, scales=scales)
    heads, ranks = spec.num_kv_heads, config.parallel_config.tensor_parallel_size
    total = heads * ranks
    if heads == 1:  # ranks beyond the number of heads hold copies
        total = min(ranks, spec.max_tp_shards or config.model_config.get_total_num_kv_heads())
    first = get_tensor_model_parallel_rank() * total // ranks
    return Layer.packed_kv(
        tensor, k_width=spec.head_size, first_head=first, total_heads=total, scales=scales
    )


def _values(*tensors: torch.Tensor) -> list[float]:
    return [value for tensor in tensors for value in tensor.flatten().tolist()]
