"""Which of a prefiller's ranks gives which heads to a decoder's rank."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kvconn.cache.spec import CacheSpec, LayerSpec


class HeadSlice(NamedTuple):
    """Consecutive heads of one layer, numbered as in the whole model."""

    layer: str
    first_head: int
    heads: int


def assign(
    sources: Sequence[CacheSpec], dest: CacheSpec, rank: int = 0
) -> dict[int, list[HeadSlice]]:
    """Cover every head of `dest` exactly once: the shares to read, by index in `sources`.

    Where several sources hold a head, as all do an MLA latent, `rank` spreads the readers.
    """
    holders: dict[str, list[tuple[int, LayerSpec]]] = defaultdict(list)
    for index, source in enumerate(sources):
        for layer in source.layers:
            holders[layer.name].append((index, layer))
    shares = defaultdict(list)
    for layer in dest.layers:
        for _, held in holders[layer.name]:
            check_same_format(held, layer)
        head, stop = layer.first_head, layer.first_head + layer.heads
        while head < stop:
            replicas = [
                (i, h) for i, h in holders[layer.name] if 0 <= head - h.first_head < h.heads
            ]
            if not replicas:
                raise ValueError(f"the source lacks head {head} of layer {layer.name!r}")
            index, held = replicas[rank % len(replicas)]
            count = min(stop, held.first_head + held.heads) - head
            shares[index].append(HeadSlice(layer.name, head, count))
            head += count
    return dict(shares)


def check_same_format(source: LayerSpec, dest: LayerSpec) -> None:
    for what, theirs, ours in (
        ("kind", source.kind, dest.kind),
        ("form" if dest.page_span else "dtype", source.dtype, dest.dtype),
        ("scales", source.scales, dest.scales),
        ("shards" if dest.page_span else "KV heads", source.total_heads, dest.total_heads),
        ("bytes per head", [f.width for f in source.fields], [f.width for f in dest.fields]),
    ):
        if theirs != ours:
            raise ValueError(
                f"layer {dest.name!r} differs in {what}: "
                f"{theirs} at the source, {ours} at the destination"
            )
