"""`put_kv` and `get_kv`, which copy between a paged cache and dense tensors.

The dense tensors are described as a cache with a single block. The copy is then an ordinary plan,
whatever each layer's kind and layout.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from kvconn.cache.plan import Plan, Route, plan, used_blocks
from kvconn.cache.sharding import assign
from kvconn.cache.spec import MLA
from kvconn.cache.tensors import KVCache, Layer
from kvconn.copy.cuda import refuse_capture, run_in_line
from kvconn.copy.host import run_on_host

LayerKV = torch.Tensor | tuple[torch.Tensor, ...]  # An MLA latent, or (k, v).


def put_kv(
    cache: KVCache, blocks: Sequence[int], kv: Mapping[str, LayerKV], *, start: int = 0
) -> None:
    """Write the KV of every layer at positions `start` onward of a request's `blocks`.

    A K/V layer takes `(k, v)`, each [token, head, width]; an MLA layer takes one [token, width].
    """
    _refuse_capture_on_gpu(cache)
    mismatched = cache.layers.keys() ^ kv.keys()
    if mismatched:
        names = sorted(mismatched, key=str)
        raise ValueError(f"kv must hold exactly the cache's layers; check {names}")
    given = {name: _checked_tensors(name, layer, kv[name]) for name, layer in cache.layers.items()}
    lengths = {len(tensor) for tensors in given.values() for tensor in tensors}
    if len(lengths) > 1:
        raise ValueError(f"all tensors must hold the same number of tokens, not {sorted(lengths)}")
    tokens = lengths.pop()
    if not tokens:
        return
    on_device = {
        name: [tensor.to(cache.device).contiguous() for tensor in tensors]
        for name, tensors in given.items()
    }
    route = _route(_as_one_block(on_device, like=cache), cache)
    _run(plan(route, [0], _block_ids(blocks), tokens, dest_start=start), cache.device)


def get_kv(
    cache: KVCache, blocks: Sequence[int], tokens: int, *, start: int = 0
) -> dict[str, LayerKV]:
    """Read `tokens` positions from `start` into new tensors, in the form that `put_kv` takes."""
    _refuse_capture_on_gpu(cache)
    blocks = _block_ids(blocks)
    used_blocks(cache.spec, blocks, start, tokens)  # Refuse a wild count before allocating for it.
    dense = {
        name: [paged.new_empty(tokens, paged.shape[1], paged.shape[3]) for paged in layer.tensors]
        for name, layer in cache.layers.items()
    }
    if tokens:
        route = _route(cache, _as_one_block(dense, like=cache))
        _run(plan(route, blocks, [0], tokens, source_start=start), cache.device)
    kv: dict[str, LayerKV] = {}
    for name, tensors in dense.items():
        if cache.layers[name].kind == MLA:
            kv[name] = tensors[0][:, 0]  # A latent is returned without its head dimension.
        else:
            kv[name] = tuple(tensors)
    return kv


def _checked_tensors(name: str, layer: Layer, value: LayerKV) -> list[torch.Tensor]:
    """Return one layer's argument as [token, head, width] tensors that fit the layer."""
    if layer.kind == MLA:
        if not isinstance(value, torch.Tensor) or value.dim() != 2:
            raise ValueError(f"layer {name!r} holds an MLA latent: give one tensor [token, width]")
        tensors = [value.unsqueeze(1)]
    else:
        tensors = list(value) if isinstance(value, tuple | list) else []
        if len(tensors) != 2 or not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            raise ValueError(f"layer {name!r} holds K/V: give (k, v), each [token, head, width]")
    for tensor, paged in zip(tensors, layer.tensors, strict=True):
        _, heads, _, width = paged.shape
        if tensor.dtype != paged.dtype:
            raise ValueError(f"layer {name!r} holds {paged.dtype}, not {tensor.dtype}")
        if tensor.shape[1:] != (heads, width):
            raise ValueError(
                f"layer {name!r} has shape [token, {heads}, {width}], not {list(tensor.shape)}"
            )
    return tensors


def _as_one_block(dense: Mapping[str, list[torch.Tensor]], like: KVCache) -> KVCache:
    """Describe [token, head, width] tensors as a cache of one block. It does not copy them."""
    layers = {}
    for name, layer in like.layers.items():
        views = tuple(tensor.transpose(0, 1).unsqueeze(0) for tensor in dense[name])
        layers[name] = replace(layer, tensors=views)
    return KVCache(layers)


def _block_ids(blocks: Sequence[int] | torch.Tensor) -> Sequence[int]:
    return blocks.tolist() if isinstance(blocks, torch.Tensor) else blocks


def _route(source: KVCache, dest: KVCache) -> Route:
    slices = assign([source.spec], dest.spec)[0]
    return Route(source.spec, dest.spec, slices)


def _refuse_capture_on_gpu(cache: KVCache) -> None:
    if cache.device.type == "cuda":
        refuse_capture()


def _run(copy: Plan, device: torch.device) -> None:
    if device.type == "cuda":
        run_in_line(copy, device)
    else:
        run_on_host(copy)
