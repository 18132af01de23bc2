"""How a store cuts a cache: by head, since no tensor-parallel split goes through one."""

import hashlib
import json
from collections import defaultdict
from typing import NamedTuple

from kvconn.cache.shards import Share
from kvconn.cache.spec import CacheSpec, LayerSpec
from kvconn.cache.tracks import Track, tracks


class Part(NamedTuple):
    """One head of all of a track's layers that have as many heads, in the order of their names."""

    digest: bytes
    shares: tuple[Share, ...]
    token_bytes: int  # of one row
    track: Track


def parts(cache: CacheSpec) -> list[Part]:
    return [part for track in tracks(cache) if track.group.stored for part in _parts(track)]


def _parts(track: Track) -> list[Part]:
    heads: dict[tuple[int, int], list[LayerSpec]] = defaultdict(list)
    for layer in sorted(track.cache.layers, key=lambda layer: layer.name):
        for head in range(layer.first_head, layer.first_head + layer.heads):
            heads[layer.total_heads, head].append(layer)
    return [
        Part(
            _digest(total, head, layers),
            tuple(Share(layer.name, head, 1) for layer in layers),
            sum(layer.head_bytes for layer in layers),
            track,
        )
        for (total, head), layers in sorted(heads.items())
    ]


def _digest(total: int, head: int, layers: list[LayerSpec]) -> bytes:
    formats = [(x.name, x.kind, x.dtype, x.scales, [f.width for f in x.fields]) for x in layers]
    return hashlib.sha256(json.dumps([total, head, formats]).encode()).digest()
