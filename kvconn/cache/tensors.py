"""Describing an engine's tensors as a cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import torch

from kvconn.cache.spec import (
    KV,
    MAX_SLOTS,
    MAX_TOKEN_BYTES,
    MLA,
    PAGES,
    CacheSpec,
    Field,
    Group,
    LayerSpec,
)


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer's tensors and their kind. Make it with `kv`, `packed_kv` or `mla`.

    Tensors are indexed [block, head, token, width] and may have any strides, as long as the
    last dimension is dense. `scales` are the quantisation scales that live outside the cache.
    """

    kind: str
    tensors: tuple[torch.Tensor, ...]
    first_head: int = 0
    total_heads: int | None = None
    scales: Sequence[float] = ()

    @classmethod
    def kv(
        cls,
        k: torch.Tensor,
        v: torch.Tensor,
        *,
        first_head: int = 0,
        total_heads: int | None = None,
        scales: Sequence[float] = (),
    ) -> "Layer":
        """Keys and values. Under TP, say which of the model's KV heads this rank holds."""
        return cls(KV, (k, v), first_head, total_heads, scales)

    @classmethod
    def packed_kv(
        cls,
        kv: torch.Tensor,
        *,
        k_width: int | None = None,
        first_head: int = 0,
        total_heads: int | None = None,
        scales: Sequence[float] = (),
    ) -> "Layer":
        """Keys and then values in the last dimension, split at `k_width` or else in half."""
        width = kv.shape[-1]
        if k_width is None and width % 2 == 0:
            k_width = width // 2
        if k_width is None or not 0 < k_width < width:
            raise ValueError(f"a packed width of {width} needs a k_width from 1 to {width - 1}")
        return cls(KV, (kv[..., :k_width], kv[..., k_width:]), first_head, total_heads, scales)

    @classmethod
    def mla(cls, latent: torch.Tensor, *, scales: Sequence[float] = ()) -> "Layer":
        """An MLA latent, the same on every rank. The head dimension may be left out."""
        return cls(MLA, (latent.unsqueeze(1) if latent.dim() == 3 else latent,), scales=scales)


class KVCache:
    """The paged cache of one rank: its layers by name, all on one device.

    Give `block_size` if block ids count blocks that span several rows of the tensors.
    """

    def __init__(self, layers: Mapping[str, Layer], block_size: int | None = None) -> None:
        if not layers:
            raise ValueError("a cache needs at least one layer")
        self.layers: Mapping[str, Layer] = MappingProxyType(dict(layers))
        specs = tuple(_describe(name, layer) for name, layer in layers.items())
        first = next(iter(layers.values())).tensors[0]
        self.device = first.device
        self.block_size = first.shape[2] if block_size is None else block_size
        slots = first.shape[0] * first.shape[2]
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"a cache must be on a CPU or a CUDA GPU, not on {self.device}")
        if self.block_size < 1 or slots % self.block_size or slots >= MAX_SLOTS:
            raise ValueError(
                f"a cache of {slots} tokens must be whole blocks of {self.block_size}, "
                f"and hold fewer than {MAX_SLOTS}"
            )
        for name, layer in layers.items():
            rows, _, tokens, _ = layer.tensors[0].shape
            if rows * tokens != slots or self.block_size % tokens:
                raise ValueError(
                    f"layer {name!r} has {rows} rows of {tokens} tokens, which do not make "
                    f"{slots // self.block_size} blocks of {self.block_size}"
                )
            if any(tensor.device != self.device for tensor in layer.tensors):
                raise ValueError(f"layer {name!r} is not on {self.device}, as the first layer is")
        self.num_blocks = slots // self.block_size
        self.spec = CacheSpec(
            self.device.type, self.num_blocks, self.block_size, specs, self.device.index or 0
        )


def _describe(name: str, layer: Layer) -> LayerSpec:
    if not isinstance(name, str) or not isinstance(layer, Layer):
        raise ValueError(f"layer {name!r}: map a string to Layer.kv, Layer.packed_kv or Layer.mla")
    try:
        fields = tuple(map(_field, layer.tensors))
        first, last = layer.tensors[0], layer.tensors[-1]
        if first.shape[:3] != last.shape[:3] or first.dtype != last.dtype:
            raise ValueError(
                f"K is {first.dtype} {list(first.shape)} and V is {last.dtype} "
                f"{list(last.shape)}; only their widths may differ"
            )
        _, heads, tokens, _ = first.shape
        total = heads if layer.total_heads is None else layer.total_heads
        if layer.kind == MLA and heads != 1:
            raise ValueError(f"an MLA latent has one head, not {heads}; for K/V use Layer.kv")
        if not 0 <= layer.first_head <= total - heads:
            raise ValueError(f"{heads} heads from {layer.first_head} exceed total_heads={total}")
        if heads * sum(field.width for field in fields) > MAX_TOKEN_BYTES:
            raise ValueError(f"one token takes more than {MAX_TOKEN_BYTES} bytes")
    except ValueError as error:
        raise ValueError(f"layer {name!r}: {error}") from None
    dtype, scales = str(first.dtype).removeprefix("torch."), tuple(map(float, layer.scales))
    return LayerSpec(
        name, layer.kind, dtype, scales, layer.first_head, heads, total, tokens, fields
    )


def _field(tensor: torch.Tensor) -> Field:
    if tensor.dim() != 4 or not tensor.numel():
        raise ValueError(f"expected [block, head, token, width], got {list(tensor.shape)}")
    # A dimension of one element has an arbitrary stride.
    strides = [s if n > 1 else 0 for n, s in zip(tensor.shape, tensor.stride(), strict=True)]
    if tensor.shape[3] > 1 and strides[3] != 1:
        raise ValueError("the last dimension must be dense")
    reach = 1
    for stride, count in sorted(zip(strides, tensor.shape, strict=True)):
        if count > 1 and stride < reach:
            raise ValueError("elements overlap in memory, as in an expanded tensor")
        reach += stride * (count - 1)
    size = tensor.element_size()
    return Field(tensor.data_ptr(), tensor.shape[3] * size, *(s * size for s in strides[:3]))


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
                spec = caches[-1].spec.layers[0]._replace(group=index)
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
        self.spec = CacheSpec(*where, tuple(specs), self.device.index or 0, rules)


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
