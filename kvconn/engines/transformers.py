"""The adapter for transformers, which copies between a DynamicCache and a paged KVCache.

The functions in `__all__` are public. transformers holds K and V as [sequence, head, token, width],
and `put_kv` and `get_kv` take them as [token, head, width].
"""

import hashlib
import inspect
import logging
from collections.abc import Sequence

import torch
from transformers import DynamicCache, DynamicLayer, PreTrainedModel

from kvconn.cache.identity import model_identity
from kvconn.cache.tensors import KVCache, Layer
from kvconn.copy.dense import get_kv, put_kv

__all__ = ["allocate_cache", "get_past", "identity", "put_past"]

log = logging.getLogger(__name__)

SAMPLES_PER_TENSOR = 4096
# With these values in its config, a model attends to later tokens too.
ATTENDS_BOTH_WAYS = {
    "prefix_lm": (True,),
    "is_causal": (False,),
    "use_bidirectional_attention": (True, "all"),
}
# transformers rescales these kinds of RoPE by the length of the sequence that it is given.
RESCALED_ROPE = ("dynamic", "longrope")


def identity(model: PreTrainedModel) -> dict[str, str]:
    """Return a model's identity, from its config and samples of the weights that it holds now."""
    if reason := _why_later_tokens_matter(model):
        log.warning(
            "kvconn: this model's KV can depend on later tokens (%s), so two prompts must not "
            "share a prefix. Give a store a hash of the whole prompt as its `context`.",
            reason,
        )
    digest = hashlib.sha256()
    for name, weights in sorted(model.state_dict().items()):
        flat = weights.flatten()
        # An odd stride does not keep landing on the same few columns of a matrix.
        stride = (len(flat) // SAMPLES_PER_TENSOR) | 1
        sample = flat[::stride].cpu().contiguous()
        digest.update(f"{name} {list(weights.shape)}".encode())
        digest.update(sample.view(torch.uint8).numpy().tobytes())
    return model_identity(model.config.to_dict(), digest.hexdigest()[:32], dtype=str(model.dtype))


def _why_later_tokens_matter(model: PreTrainedModel) -> str | None:
    config = model.config.get_text_config().to_dict()
    for name, values in ATTENDS_BOTH_WAYS.items():
        if config.get(name) in values:
            return f"{name} is {config[name]}"
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type") in RESCALED_ROPE:
        return f"its RoPE is {rope['rope_type']}"
    return None


def allocate_cache(model: PreTrainedModel, num_blocks: int, block_size: int = 16) -> KVCache:
    """Return a paged cache for `model`. Its shapes are found by running one token."""
    past = DynamicCache(config=model.config)
    forward(model, [0], past)
    layers = {}
    for name, (keys, values) in _kv_by_layer(past).items():
        key_pages = _blank_pages(keys, num_blocks, block_size)
        value_pages = _blank_pages(values, num_blocks, block_size)
        layers[name] = Layer.kv(key_pages, value_pages)
    return KVCache(layers)


def put_past(cache: KVCache, blocks: Sequence[int], past: DynamicCache) -> None:
    """Write a DynamicCache of one sequence into `blocks`."""
    put_kv(cache, blocks, _kv_by_layer(past))


def get_past(cache: KVCache, blocks: Sequence[int], tokens: int) -> DynamicCache:
    """Read the first `tokens` positions of `blocks` as a new DynamicCache."""
    past = DynamicCache()
    for index, (keys, values) in enumerate(get_kv(cache, blocks, tokens).values()):
        past.update(keys.transpose(0, 1).unsqueeze(0), values.transpose(0, 1).unsqueeze(0), index)
    return past


@torch.no_grad()
def forward(model: PreTrainedModel, tokens: Sequence[int], past: DynamicCache) -> int:
    """Extend `past` by `tokens`, and return the likeliest next token."""
    # Depending on the version of transformers, the cache's parameter has one of two names.
    parameters = inspect.signature(model.forward).parameters
    cache_parameter = "cache" if "cache" in parameters else "past_key_values"
    input_ids = torch.tensor([tokens], device=model.device)
    output = model(input_ids, use_cache=True, **{cache_parameter: past})
    return int(output.logits[0, -1].argmax())


def _kv_by_layer(past: DynamicCache) -> dict[str, tuple[torch.Tensor, ...]]:
    """Return each layer's K and V as views of the shape [token, head, width]."""
    layers: dict[str, tuple[torch.Tensor, ...]] = {}
    for index, layer in enumerate(past.layers):
        if type(layer) is not DynamicLayer:  # A subclass, such as a sliding window, drops tokens.
            raise ValueError(f"kvconn cannot move a {type(layer).__name__} yet (layer {index})")
        if not layer.get_seq_length() or len(layer.keys) != 1:
            raise ValueError(f"layer {index} of the cache must hold exactly one sequence")
        keys = layer.keys[0].transpose(0, 1)
        values = layer.values[0].transpose(0, 1)
        layers[str(index)] = (keys, values)
    return layers


def _blank_pages(like: torch.Tensor, num_blocks: int, block_size: int) -> torch.Tensor:
    _, heads, width = like.shape
    return like.new_zeros(num_blocks, heads, block_size, width)
