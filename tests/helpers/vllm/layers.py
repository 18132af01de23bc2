"""What a layer tells vLLM about its cache, in the form that the installed version wants.

From 0.35 on, that is a spec and the parameters of a manager. Before, it is a subclass of the spec.
"""

from dataclasses import replace

from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

from kvconn.engines.vllm import compat

SPECS_ONLY = compat.older_than("0.35")


def full_layer(spec):
    if not SPECS_ONLY:
        return managers.FullAttentionManager.layer_config(spec)
    return spec if _is_mla(spec) else specs.replace_as(spec, specs.FullAttentionSpec)


def window_layer(spec, **params):
    if not SPECS_ONLY:
        return managers.SlidingWindowManager.layer_config(spec, **params)
    if not _is_mla(spec):
        return specs.replace_as(spec, specs.SlidingWindowSpec, **params)
    others = vars(spec).keys() - specs.SlidingWindowMLASpec.__dataclass_fields__.keys()
    return specs.replace_as(spec, specs.SlidingWindowMLASpec, drop=others | params.keys(), **params)


def chunked_layer(spec, **params):
    if SPECS_ONLY:
        return specs.replace_as(spec, specs.ChunkedLocalAttentionSpec, **params)
    return managers.ChunkedLocalAttentionManager.layer_config(spec, **params)


def ring_layer(spec):
    if SPECS_ONLY:
        return specs.replace_as(spec, specs.CircularBufferSpec)
    return managers.CircularBufferManager.layer_config(spec)


def sink_layer(spec, **params):
    if SPECS_ONLY:
        return specs.replace_as(spec, specs.SinkFullAttentionSpec, **params)
    return managers.SinkFullAttentionManager.layer_config(spec, **params)


def state_layer(spec, caching, **params):
    if SPECS_ONLY:
        return replace(spec, mamba_cache_mode="align" if caching else "none", **params)
    return managers.MambaManager.layer_config(spec, enable_prefix_caching=caching, **params)


def draft_layer(layer):
    """Mark a layer as a drafter's. Before 0.33, vLLM has no such mark."""
    return layer if compat.older_than("0.33") else replace(layer, is_draft=True)


def spec_of(layer):
    return layer if SPECS_ONLY else layer.spec


def _is_mla(spec):
    return isinstance(spec, specs.MLAAttentionSpec)
