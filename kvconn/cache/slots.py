"""Describing the slots of a ring or of a bounce buffer as a cache.

KV that cannot go straight from one cache to another passes through buffers of a fixed size, which
are called slots. Described as a cache with one block for each slot, they are filled and emptied by
ordinary plans. Such a slot holds many tokens, unlike the slot of one token in a paged cache.
"""

from collections import Counter
from collections.abc import Sequence

from kvconn.cache.groups import SlicesByPair
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.spec import CacheSpec, Field, LayerSpec
from kvconn.errors import TransferError

MAX_PAIRS_PER_LAYER = 2  # One has all of a uniform group, and one only a layer group.

_BAD_HEADS = "the decoder asked for heads that this rank lacks, or for some twice"


def token_bytes(cache: CacheSpec, slices: Sequence[HeadSlice]) -> int:
    """Return the size of one token of `slices`, which a peer may have chosen."""
    unused_layers = {layer.name: layer for layer in cache.layers}
    if not slices:
        raise TransferError(_BAD_HEADS)
    total = 0
    for head_slice in slices:
        layer = unused_layers.pop(head_slice.layer, None)
        if layer is None or not 0 < head_slice.heads <= layer.heads:
            raise TransferError(_BAD_HEADS)
        total += head_slice.heads * layer.head_bytes
    return total


def slot_rows(cache: CacheSpec, pairs: SlicesByPair, slot_bytes: int) -> tuple[int, ...]:
    """Return, for each group pair, how many rows fit in a slot. A slot holds at least one."""
    uses = Counter(head_slice.layer for slices in pairs for head_slice in slices)
    if not uses or max(uses.values()) > MAX_PAIRS_PER_LAYER:
        raise TransferError("the decoder asked for no layers, or for some too often")
    return tuple(max(1, slot_bytes // token_bytes(cache, slices)) for slices in pairs)


def packed_slots(
    cache: CacheSpec, slices: Sequence[HeadSlice], device: str, slots: range, slot_tokens: int
) -> CacheSpec:
    """Describe slots at the addresses in `slots`, each laid out [token, layer, head, K then V].

    Tokens come first, so a slot that is only partly filled still has no gaps.
    """
    layers = {layer.name: layer for layer in cache.layers}
    token_stride = token_bytes(cache, slices)
    address = slots.start
    packed = []
    for head_slice in slices:
        layer = layers[head_slice.layer]
        packed.append(slot_layer(layer, head_slice, address, slots.step, token_stride, slot_tokens))
        address += head_slice.heads * layer.head_bytes
    return CacheSpec(device, num_blocks=len(slots), block_size=slot_tokens, layers=tuple(packed))


def slot_for_each_head(
    cache: CacheSpec, slices: Sequence[HeadSlice], device: str, slots: range, slot_tokens: int
) -> CacheSpec:
    """Describe slots that are laid out as in `packed_slots`, but hold one head each.

    All of `slices` have as many heads, and a block is that many consecutive slots.
    """
    heads = slices[0].heads
    first_heads = [head_slice._replace(heads=1) for head_slice in slices]
    first_slots = slots[: len(slots) - len(slots) % heads : heads]
    one_head = packed_slots(cache, first_heads, device, first_slots, slot_tokens)
    layers = []
    for layer in one_head.layers:
        fields = tuple(field._replace(head_stride=slots.step) for field in layer.fields)
        layers.append(layer._replace(heads=heads, fields=fields))
    return one_head._replace(layers=tuple(layers))


def slot_layer(
    layer: LayerSpec,
    head_slice: HeadSlice,
    address: int,
    slot_stride: int,
    token_stride: int,
    tokens: int,
) -> LayerSpec:
    """Describe a slice of `layer` as it lies in slots, with each token's heads side by side."""
    fields = []
    for field in layer.fields:
        in_slot = Field(
            address=address,
            width=field.width,
            page_stride=slot_stride,
            head_stride=layer.head_bytes,
            token_stride=token_stride,
        )
        fields.append(in_slot)
        address += field.width
    return layer._replace(
        first_head=head_slice.first_head,
        heads=head_slice.heads,
        page_tokens=tokens,
        fields=tuple(fields),
    )
