"""Describing a cache that has several block tables, or pages that cannot be cut."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from kvconn.cache.spec import PAGES, CacheSpec, Group, LayerSpec
from kvconn.cache.tensors import KVCache, Layer

MAX_ROW_BYTES = 2048  # of a state, which can be megabytes, and has to stream through small slots


class Pages(NamedTuple):
    """A layer whose bytes are ordered in a way of its own. Peers must agree on `form`."""

    tensor: torch.Tensor  # [page, ...], with each page in one piece
    tokens: int  # that a page covers
    form: str
    shard: int = 0
    shards: int = 1
    size: int = 0  # of a page, if that is more than the tensor shows


class GroupedCache(KVCache):
    """For a Connector alone. Its requests have a table for each group."""

    def __init__(self, groups: Sequence[tuple[Group, Mapping[str, Layer | Pages]]]) -> None:
        specs: list[LayerSpec] = []
        caches = []
        for index, (group, layers) in enumerate(groups):
            for name, layer in layers.items():
                caches.append(_single(name, layer, group.block_size))
                spec = caches[-1]._spec.layers[0]._replace(group=index)
                if isinstance(layer, Pages):
                    form = f"{layer.form}, {spec.page_tokens} rows for {layer.tokens} tokens"
                    spec = spec._replace(dtype=form, page_span=layer.tokens)
                specs.append(spec)
        if len({(cache.device, cache.num_blocks) for cache in caches}) != 1:
            raise ValueError("a cache needs layers, all on one device and with as many blocks")
        self.layers = {name: layer for cache in caches for name, layer in cache.layers.items()}
        self.device, self.num_blocks = caches[0].device, caches[0].num_blocks
        self.block_size, rules = groups[0][0].block_size, tuple(group for group, _ in groups)
        where = self.device.type, self.num_blocks, self.block_size
        self._spec = CacheSpec(*where, tuple(specs), self.device.index or 0, rules)


def _single(name: str, layer: Layer | Pages, block_size: int) -> KVCache:
    if isinstance(layer, Layer):
        return KVCache({name: layer}, block_size)
    raw = layer.tensor.view(torch.uint8)
    size = raw[0].numel()
    if size != 1 + sum((n - 1) * s for n, s in zip(raw.shape[1:], raw.stride()[1:], strict=True)):
        raise ValueError(f"the pages of layer {name!r} are not in one piece; use another layout")
    size = layer.size or size
    widths = (width for width in range(1, MAX_ROW_BYTES + 1) if size % width == 0)
    width = max(widths, key=lambda width: (width % 16 == 0, width))
    rows = size // width
    view = raw.as_strided((len(raw), 1, rows, width), (raw.stride(0), size, width, 1))
    as_rows = Layer(PAGES, (view,), layer.shard, layer.shards)
    return KVCache({name: as_rows}, block_size // layer.tokens * rows)
