"""put_kv and get_kv: between a paged cache and dense tensors, whatever each layer's kind."""

from collections.abc import Mapping, Sequence

import torch

from kvconn.cache.plan import Plan, Route, plan, used_blocks
from kvconn.cache.sharding import assign
from kvconn.cache.spec import MLA
from kvconn.cache.tensors import KVCache, Layer
from kvconn.copy.cuda import refuse_capture, run_in_line
from kvconn.copy.host import run_on_host

LayerKV = torch.Tensor | tuple[torch.Tensor, ...]


def put_kv(
    cache: KVCache, blocks: Sequence[int], kv: Mapping[str, LayerKV], *, start: int = 0
) -> None:
    """Write the KV of every layer at positions `start` onward of a request's `blocks`.

    A K/V layer takes `(k, v)`, each [token, head, width]; an MLA layer takes one [token, width].
    """
    _check_stream(cache)
    if wrong := cache.layers.keys() ^ kv.keys():
        raise ValueError(f"kv must hold exactly the cache's layers; check {sorted(wrong, key=str)}")
    given = {name: _fields(name, layer, kv[name]) for name, layer in cache.layers.items()}
    lengths = {len(tensor) for tensors in given.values() for tensor in tensors}
    if len(lengths) > 1:
        raise ValueError(f"all tensors must hold the same number of tokens, not {sorted(lengths)}")
    if tokens := lengths.pop():
        dense = _one_block(
            cache,
            {name: [t.to(cache.device).contiguous() for t in ts] for name, ts in given.items()},
        )
        _run(plan(_route(dense, cache), [0], _ids(blocks), tokens, dest_start=start), cache)


def get_kv(
    cache: KVCache, blocks: Sequence[int], tokens: int, *, start: int = 0
) -> dict[str, LayerKV]:
    """Read `tokens` positions from `start` into new tensors, in the form that `put_kv` takes."""
    _check_stream(cache)
    blocks = _ids(blocks)
    used_blocks(cache.spec, blocks, start, tokens)  # before a wrong count allocates anything
    out = {
        name: [t.new_empty(tokens, t.shape[1], t.shape[3]) for t in layer.tensors]
        for name, layer in cache.layers.items()
    }
    if tokens:
        dense = _one_block(cache, out)
        _run(plan(_route(cache, dense), blocks, [0], tokens, source_start=start), cache)
    return {
        name: tensors[0][:, 0] if cache.layers[name].kind == MLA else tuple(tensors)
        for name, tensors in out.items()
    }


def _fields(name: str, layer: Layer, value: LayerKV) -> list[torch.Tensor]:
    """One layer's argument as [token, head, width] tensors, checked against the layer."""
    if layer.kind == MLA:
        if not isinstance(value, torch.Tensor) or value.dim() != 2:
            raise ValueError(f"layer {name!r} holds an MLA latent: give one tensor [token, width]")
        tensors = [value.unsqueeze(1)]
    else:
        tensors = list(value) if isinstance(value, tuple | list) else []
        if len(tensors) != 2 or not all(isinstance(t, torch.Tensor) for t in tensors):
            raise ValueError(f"layer {name!r} holds K/V: give (k, v), each [token, head, width]")
    for tensor, paged in zip(tensors, layer.tensors, strict=True):
        if tensor.dtype != paged.dtype:
            raise ValueError(f"layer {name!r} holds {paged.dtype}, not {tensor.dtype}")
        if tensor.shape[1:] != (paged.shape[1], paged.shape[3]):
            raise ValueError(
                f"layer {name!r} has shape [token, {paged.shape[1]}, {paged.shape[3]}], "
                f"not {list(tensor.shape)}"
            )
    return tensors


def _one_block(like: KVCache, dense: Mapping[str, list[torch.Tensor]]) -> KVCache:
    layers = {}
    for name, layer in like.layers.items():
        views = tuple(tensor.transpose(0, 1)[None] for tensor in dense[name])
        layers[name] = Layer(layer.kind, views, layer.first_head, layer.total_heads, layer.scales)
    return KVCache(layers)


def _ids(blocks: Sequence[int] | torch.Tensor) -> Sequence[int]:
    return blocks.tolist() if isinstance(blocks, torch.Tensor) else blocks


def _route(source: KVCache, dest: KVCache) -> Route:
    return Route(source.spec, dest.spec, assign([source.spec], dest.spec)[0])


def _check_stream(cache: KVCache) -> None:
    if cache.device.type == "cuda":
        refuse_capture()


def _run(copy: Plan, cache: KVCache) -> None:
    if cache.device.type == "cuda":
        run_in_line(copy, cache.device)
    else:
        run_on_host(copy)
