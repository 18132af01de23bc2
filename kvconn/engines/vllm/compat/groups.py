"""vLLM's cache groups in one form.

From 0.35 on, a group has a spec for each layer, and its manager's parameters say which blocks it
keeps. Before that, a group has one spec, whose subclass and fields say it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kvconn.engines.vllm.compat.protocols import KVCacheConfig
from kvconn.engines.vllm.compat.version import older_than

# These are names in `vllm.v1.kv_cache_interface`. A subclass is no match, as its pages may differ.
_SPECS = "AttentionSpec MLAAttentionSpec MambaSpec"
_SPECS_BEFORE_0_35 = """
FullAttentionSpec MLAAttentionSpec RSWASpec SlidingWindowSpec SlidingWindowMLASpec
ChunkedLocalAttentionSpec CircularBufferSpec MambaSpec
"""


class CacheGroup(NamedTuple):
    """The layers that share a block table. The manager's class says which blocks they keep."""

    block_size: int
    specs: Mapping[str, object]  # By layer. Each is an AttentionSpec or a MambaSpec.
    manager: type
    params: Any  # Each class of manager has its own fields, such as `sliding_window`.
    prefix_cacheable: bool
    is_transferable: bool

    @property
    def window_reach(self) -> int:
        """How many tokens before a step's first a sliding window keeps."""
        return self.params.sliding_window - 1 + self.params.extra_retained_tokens

    @property
    def scratch_blocks(self) -> int:
        """How many blocks at the end of a state's table hold states of draft tokens."""
        return getattr(self.params, "num_speculative_blocks", 0)


def cache_groups(cache_config: KVCacheConfig) -> list[CacheGroup]:
    read = _read_group_of_one_spec if older_than("0.35") else _read_group
    return [read(group) for group in cache_config.kv_cache_groups]


def _read_group(group: Any) -> CacheGroup:
    return CacheGroup(
        group.block_size,
        group.kv_cache_specs,
        group.manager_cls,
        group.manager_config.params,
        group.prefix_cacheable,
        _is_transferable(group),
    )


def _read_group_of_one_spec(group: Any) -> CacheGroup:
    from vllm.v1.kv_cache_interface import UniformTypeKVCacheSpecs
    from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

    spec = group.kv_cache_spec
    specs = dict.fromkeys(group.layer_names, spec)
    if isinstance(spec, UniformTypeKVCacheSpecs):
        specs = {name: spec.kv_cache_specs[name] for name in group.layer_names}
        spec = spec.first_spec  # vLLM's scheduler manages the whole group by this one.
    return CacheGroup(
        spec.block_size,
        specs,
        KVCacheSpecRegistry.get_manager_class(spec, group.role),
        spec,
        spec.prefix_cacheable,
        _is_transferable(group),
    )


def _is_transferable(group: Any) -> bool:
    return group.enable_kv_transfer and not group.host_resident


def window_managers() -> tuple[type, ...]:
    """Return the classes of the managers that keep a sliding window."""
    from vllm.v1.core import single_type_kv_cache_manager as managers

    if older_than("0.35"):
        return (managers.SlidingWindowManager,)
    return managers.SlidingWindowManager, managers.DFlashSlidingWindowManager


def is_known_spec(spec: object) -> bool:
    """Return whether kvconn knows what the pages of a layer with this spec hold."""
    from vllm.v1 import kv_cache_interface

    names = _SPECS_BEFORE_0_35 if older_than("0.35") else _SPECS
    return any(type(spec) is getattr(kv_cache_interface, name) for name in names.split())


def is_latent(spec: object) -> bool:
    """Return whether a layer keeps an MLA latent, and not K and V."""
    from vllm.v1 import kv_cache_interface as specs

    if older_than("0.35") and isinstance(spec, specs.SlidingWindowMLASpec):
        return True
    return isinstance(spec, specs.MLAAttentionSpec)
