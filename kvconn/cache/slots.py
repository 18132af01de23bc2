from collections.abc import Sequence

from kvconn.cache.groups import SlicesByPair
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.spec import CacheSpec, Field, LayerSpec
from kvconn.errors import TransferError


def token_bytes(cache: CacheSpec, shares: Sequence[HeadSlice]) -> int:
    """The size of one token of `shares`, which a peer may have chosen."""
    layers = {layer.name: layer for layer in cache.layers}
    names = {share.layer for share in shares}
    if not 0 < len(names & layers.keys()) == len(shares) or not all(
        0 < share.heads <= layers[share.layer].heads for share in shares
    ):
        raise TransferError("the decoder asked for heads that this rank lacks, or for some twice")
    return sum(share.heads * layers[share.layer].head_bytes for share in shares)


def slot_rows(cache: CacheSpec, legs: SlicesByPair, slot_bytes: int) -> tuple[int, ...]:
    """For each leg, the rows that fit a slot, though never under one."""
    names = [share.layer for shares in legs for share in shares]
    if not 0 < len(names) == len(set(names)):
        raise TransferError("the decoder asked for no layers, or for some twice")
    return tuple(max(1, slot_bytes // token_bytes(cache, shares)) for shares in legs)


def packed_slots(
    cache: CacheSpec, shares: Sequence[HeadSlice], device: str, slots: range, slot_tokens: int
) -> CacheSpec:
    """Slots at the given addresses, each [token, share, head, K|V]: a chunk has no gaps."""
    by_name = {layer.name: layer for layer in cache.layers}
    layers, address, stride = [], slots.start, token_bytes(cache, shares)
    for share in shares:
        layer = by_name[share.layer]
        layers.append(slot_layer(layer, share, address, slots.step, stride, slot_tokens))
        address += share.heads * layer.head_bytes
    return CacheSpec(device, len(slots), slot_tokens, tuple(layers))


def slot_layer(
    layer: LayerSpec,
    share: HeadSlice,
    address: int,
    slot_stride: int,
    token_stride: int,
    tokens: int,
) -> LayerSpec:
    """A share of `layer` as it lies in a ring, with each token's heads side by side."""
    fields = []
    for field in layer.fields:
        fields.append(Field(address, field.width, slot_stride, layer.head_bytes, token_stride))
        address += field.width
    return layer._replace(
        first_head=share.first_head, heads=share.heads, page_tokens=tokens, fields=tuple(fields)
    )
