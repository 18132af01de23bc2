"""transformers' cache to and from kvconn's. The functions in `__all__` are public."""

import hashlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer

from kvconn.cache.identity import model_identity
from kvconn.cache.tensors import KVCache, Layer
from kvconn.copy.dense import get_kv, put_kv

__all__ = ["allocate_cache", "get_past", "identity", "put_past"]

SAMPLES = 4096  # values from each tensor


def identity(model: Any) -> dict[str, str]:
    """The identity of a model, from samples of the weights that it holds now."""
    digest = hashlib.sha256()
    for name, weights in sorted(model.state_dict().items()):
        flat = weights.flatten()
        sample = flat[:: len(flat) // SAMPLES | 1].cpu().contiguous()
        digest.update(f"{name} {list(weights.shape)}".encode())
        digest.update(sample.view(torch.uint8).numpy().tobytes())
    return model_identity(model.config.to_dict(), digest.hexdigest()[:32], dtype=str(model.dtype))


def allocate_cache(model: Any, num_blocks: int, block_size: int = 16) -> KVCache:
    """A paged cache for `model`, shaped by running one token through it."""
    past = DynamicCache(config=model.config)
    forward(model, [0], past)
    layers = {}
    for name, (k, v) in _layers(past).items():
        pages = (t.new_zeros(num_blocks, t.shape[1], block_size, t.shape[2]) for t in (k, v))
        layers[name] = Layer.kv(*pages)
    return KVCache(layers)


def put_past(cache: KVCache, blocks: Sequence[int], past: Any) -> None:
    """Write a DynamicCache of one sequence into `blocks`."""
    put_kv(cache, blocks, _layers(past))


def get_past(cache: KVCache, blocks: Sequence[int], tokens: int) -> Any:
    """Read the first `tokens` positions of `blocks` as a new DynamicCache."""
    past = DynamicCache()
    for index, (k, v) in enumerate(get_kv(cache, blocks, tokens).values()):
        past.update(k.transpose(0, 1)[None], v.transpose(0, 1)[None], index)
    return past


@torch.no_grad()
def forward(model: Any, tokens: Sequence[int], past: Any) -> int:
    """Extend `past` by `tokens`, and return the likeliest next token."""
    renamed = "cache" in inspect.signature(model.forward).parameters
    ids = torch.tensor([tokens], device=model.device)
    output = model(ids, use_cache=True, **{"cache" if renamed else "past_key_values": past})
    return int(output.logits[0, -1].argmax())


def _layers(past: Any) -> dict[str, tuple[torch.Tensor, ...]]:
    layers: dict[str, tuple[torch.Tensor, ...]] = {}
    for index, layer in enumerate(past.layers):
        if type(layer) is not DynamicLayer:
            raise ValueError(f"kvconn cannot move a {type(layer).__name__} yet (layer {index})")
        if not layer.get_seq_length() or len(layer.keys) != 1:
            raise ValueError(f"layer {index} of the cache must hold exactly one sequence")
        layers[str(index)] = layer.keys[0].transpose(0, 1), layer.values[0].transpose(0, 1)
    return layers
