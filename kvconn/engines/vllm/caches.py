"""vLLM's cache groups, specs and tensors as a KVCache."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.distributed.parallel_state import get_tensor_model_parallel_rank
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MambaSpec, MLAAttentionSpec

from kvconn.cache.spec import Group
from kvconn.cache.tensors import GroupedCache, KVCache, Layer, Pages
from kvconn.engines.vllm.identity import has_drafter

# These order the bytes of a page in their own way, which the tensor's strides do not show.
_REORDERING_BACKENDS = ("CPU_ATTN", "AMX", "ROCM", "HPC_ATTN")
_STANDARD_LAYERS = {"Attention", "MLAAttention"}


def refuse(what: str) -> ValueError:
    return ValueError(f"kvconn cannot move {what}. Serve this model without kvconn.")


def check_engine(config: Any) -> None:
    parallel = config.parallel_config
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        raise refuse("a cache under context parallelism")


def groups(cache_config: Any) -> list[Group]:
    """Refuses, by name, whatever it does not know. A subclass could keep blocks by other rules."""
    found = []
    for group in cache_config.kv_cache_groups:
        manager, rule = group.manager_cls, Group(group.block_size, stored=group.prefix_cacheable)
        if manager in (managers.SlidingWindowManager, managers.DFlashSlidingWindowManager):
            rule = rule._replace(window=max(group.sliding_window_reach, 1))
        elif manager is managers.ChunkedLocalAttentionManager:
            rule = rule._replace(chunk=group.manager_config.params.attention_chunk_size)
        elif manager in (managers.MambaManager, managers.CircularBufferManager):
            rule = rule._replace(state=True)
        elif manager not in (managers.FullAttentionManager, managers.RSWAManager):
            raise refuse(f"a {manager.__name__.strip('_').removesuffix('Manager')} cache")
        if group.host_resident or not group.enable_kv_transfer:
            raise refuse("a HiSparse cache")
        for name, spec in group.kv_cache_specs.items():
            if type(spec) not in (AttentionSpec, MLAAttentionSpec, MambaSpec):
                raise refuse(f"a {type(spec).__name__} cache (layer {name})")
        found.append(rule)
    return found


def describe(config: Any, cache_config: Any, tensors: Mapping[str, torch.Tensor]) -> KVCache:
    described, ranks = [], config.parallel_config.tensor_parallel_size
    # Ranks beyond the number of heads hold copies. That number is known only for a uniform model.
    uniform = len(cache_config.kv_cache_groups) == 1 and not has_drafter(config)
    shards = config.model_config.get_total_num_kv_heads() if uniform else ranks
    for rule, group in zip(groups(cache_config), cache_config.kv_cache_groups, strict=True):
        # Layers that share another's KV are in `tensors` but own no memory, and have no spec.
        layers = {
            name: _layer(config, rule, spec, name, tensors[name], cache_config.num_blocks, shards)
            for name, spec in group.kv_cache_specs.items()
        }
        described.append((rule._replace(block_size=1) if rule.state else rule, layers))
    return GroupedCache(described)


def _layer(
    config: Any, rule: Group, spec: Any, name: str, tensor: torch.Tensor, blocks: int, most: int
) -> Layer | Pages:
    ranks = config.parallel_config.tensor_parallel_size
    if isinstance(spec, MambaSpec):
        shards = 1 if spec.tp_replicated else ranks
        form = f"{spec.mamba_type.name} state {spec.shapes} {spec.dtypes} {spec.state_alignment}"
        return Pages(tensor[:blocks], 1, form, _first(shards, ranks), shards)

    module = config.compilation_config.static_forward_context[name]
    backend, heads = module.get_attn_backend().get_name(), spec.num_kv_heads
    pages = 1 if rule.state else spec.num_states // tensor.shape[2]
    tensor, total = tensor[: blocks * pages], heads * ranks
    if isinstance(spec, MLAAttentionSpec):
        total = 1
    elif heads == 1:
        total = min(ranks, spec.max_tp_shards or most)
    held = (getattr(module, field, None) for field in ("_k_scale", "_v_scale"))
    quantised = spec.kv_quant_mode != KVQuantMode.NONE
    scales = [x for t in held if quantised and t is not None for x in t.flatten().tolist()]

    # The engine zeroes no block of a group that it would rebuild, so those are filled whole.
    if rule.state or not rule.stored or not _by_token(spec, module, backend):
        order = [dim for dim in (1, 2) if tensor.shape[dim] > 1]
        order.sort(key=tensor.stride)
        facts = spec.dtype, spec.kv_quant_mode.name, tuple(tensor.shape[1:]), order, scales
        form = " ".join(map(str, (backend, getattr(module, "isa", "pages"), *facts)))
        tokens, shards = 1 if rule.state else spec.block_size // pages, max(total // heads, 1)
        size = spec.page_size_bytes // pages  # a kernel may spread a page over its padding
        return Pages(tensor, tokens, form, _first(shards, ranks), shards, size)
    if isinstance(spec, MLAAttentionSpec):
        return Layer.mla(tensor, scales=scales)
    first = _first(total, ranks)
    return Layer.packed_kv(
        tensor, k_width=spec.head_size, first_head=first, total_heads=total, scales=scales
    )


def _by_token(spec: Any, module: Any, backend: str) -> bool:
    """Whether each token's bytes are known to lie where the tensor's strides say."""
    dense = (spec.head_size + spec.head_size_v) * spec.dtype.itemsize
    plain = spec.kv_quant_mode in (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR)
    return bool(
        _STANDARD_LAYERS & {kind.__name__ for kind in type(module).__mro__}
        and not backend.startswith(_REORDERING_BACKENDS)
        and spec.tokens_per_state == 1
        and spec.uses_slot_mapping
        and spec.num_heads == spec.num_kv_heads
        and (
            spec.kv_quant_mode.is_per_token_head
            or (plain and spec.state_content_size_bytes == dense)
        )
    )


def _first(total: int, ranks: int) -> int:
    return int(get_tensor_model_parallel_rank()) * total // ranks
