"""Deciding which source rank gives which heads to a destination rank.

Layers are matched by name, and heads by their number in the whole model. That settles any
difference in tensor or pipeline parallelism between two engines.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kvconn.cache.spec import CacheSpec, LayerSpec


class HeadSlice(NamedTuple):
    """Consecutive heads of one layer, numbered as in the whole model. It goes on the wire."""

    layer: str
    first_head: int
    heads: int


class _Holder(NamedTuple):
    """A source rank, and its part of one layer."""

    source: int
    layer: LayerSpec

    def has(self, head: int) -> bool:
        return 0 <= head - self.layer.first_head < self.layer.heads


def assign(
    sources: Sequence[CacheSpec], dest: CacheSpec, rank: int = 0
) -> dict[int, list[HeadSlice]]:
    """Cover every head of `dest` exactly once. Return the slices to read, by index in `sources`.

    Several sources may hold the same head, as all of them do with an MLA latent. The
    destination's `rank` then picks one, so that the readers spread over the replicas.
    """
    holders: dict[str, list[_Holder]] = defaultdict(list)
    for index, source in enumerate(sources):
        for layer in source.layers:
            holders[layer.name].append(_Holder(index, layer))
    slices = defaultdict(list)
    for layer in dest.layers:
        for holder in holders[layer.name]:
            check_same_format(holder.layer, layer)
        head = layer.first_head
        stop = layer.first_head + layer.heads
        while head < stop:
            replicas = [holder for holder in holders[layer.name] if holder.has(head)]
            if not replicas:
                raise ValueError(f"the source lacks head {head} of layer {layer.name!r}")
            chosen = replicas[rank % len(replicas)]
            slice_stop = min(stop, chosen.layer.first_head + chosen.layer.heads)
            slices[chosen.source].append(HeadSlice(layer.name, head, slice_stop - head))
            head = slice_stop
    return dict(slices)


def check_same_format(source: LayerSpec, dest: LayerSpec) -> None:
    """Raise ValueError unless the bytes of a head mean the same in both layers."""
    # Opaque pages keep their form in `dtype`, and their number of shards in `total_heads`.
    dtype_label = "form" if dest.page_span else "dtype"
    heads_label = "shards" if dest.page_span else "KV heads"
    source_widths = [field.width for field in source.fields]
    dest_widths = [field.width for field in dest.fields]
    for label, at_source, at_dest in (
        ("kind", source.kind, dest.kind),
        (dtype_label, source.dtype, dest.dtype),
        ("scales", source.scales, dest.scales),
        (heads_label, source.total_heads, dest.total_heads),
        ("bytes per head", source_widths, dest_widths),
    ):
        if at_source != at_dest:
            raise ValueError(
                f"layer {dest.name!r} differs in {label}: "
                f"{at_source} at the source, {at_dest} at the destination"
            )
