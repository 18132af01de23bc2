"""Describing an engine's tensors as a cache.

An engine wraps each layer's tensors in a Layer, and gives them all to a KVCache. That checks them
and makes the CacheSpec with which the rest of kvconn works. A hybrid model needs a GroupedCache.
"""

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

# An opaque page can be megabytes, and has to stream through small slots. It is therefore cut into
# rows of at most this size.
MAX_ROW_BYTES = 2048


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
        """Describe separate keys and values.

        Under tensor parallelism, `first_head` and `total_heads` say which of the model's KV heads
        this rank holds.
        """
        return cls(KV, (k, v), first_head=first_head, total_heads=total_heads, scales=scales)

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
        """Describe keys and then values in the last dimension, split at `k_width` or in half."""
        width = kv.shape[-1]
        if k_width is None and width % 2 == 0:
            k_width = width // 2
        if k_width is None or not 0 < k_width < width:
            raise ValueError(f"a packed width of {width} needs a k_width from 1 to {width - 1}")
        k = kv[..., :k_width]
        v = kv[..., k_width:]
        return cls.kv(k, v, first_head=first_head, total_heads=total_heads, scales=scales)

    @classmethod
    def mla(cls, latent: torch.Tensor, *, scales: Sequence[float] = ()) -> "Layer":
        """Describe an MLA latent, which is the same on every rank. It needs no head dimension."""
        if latent.dim() == 3:
            latent = latent.unsqueeze(1)
        return cls(MLA, (latent,), scales=scales)


class KVCache:
    """The paged cache of one rank: its layers by name, all on one device.

    Give `block_size` if one block id stands for several indices of the tensors' first dimension.
    The description never changes, and any thread may use it.
    """

    def __init__(self, layers: Mapping[str, Layer], block_size: int | None = None) -> None:
        if not layers:
            raise ValueError("a cache needs at least one layer")
        self.layers: Mapping[str, Layer] = MappingProxyType(dict(layers))
        specs = tuple(_describe_layer(name, layer) for name, layer in layers.items())

        first_tensor = next(iter(layers.values())).tensors[0]
        pages, _, page_tokens, _ = first_tensor.shape
        slots = pages * page_tokens
        self.device = first_tensor.device
        self.block_size = page_tokens if block_size is None else block_size
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"a cache must be on a CPU or a CUDA GPU, not on {self.device}")
        if self.block_size < 1 or slots % self.block_size or slots >= MAX_SLOTS:
            raise ValueError(
                f"a cache of {slots} tokens must be whole blocks of {self.block_size}, "
                f"and hold fewer than {MAX_SLOTS}"
            )
        self.num_blocks = slots // self.block_size
        for name, layer in layers.items():
            self._check_matches_first(name, layer)
        self.spec = self._make_spec(specs)

    def _check_matches_first(self, name: str, layer: Layer) -> None:
        pages, _, page_tokens, _ = layer.tensors[0].shape
        slots = self.num_blocks * self.block_size
        if pages * page_tokens != slots or self.block_size % page_tokens:
            raise ValueError(
                f"layer {name!r} has {pages} rows of {page_tokens} tokens, which do not make "
                f"{self.num_blocks} blocks of {self.block_size}"
            )
        if any(tensor.device != self.device for tensor in layer.tensors):
            raise ValueError(f"layer {name!r} is not on {self.device}, as the first layer is")

    def _make_spec(self, layers: Sequence[LayerSpec], groups: Sequence[Group] = ()) -> CacheSpec:
        return CacheSpec(
            device=self.device.type,
            num_blocks=self.num_blocks,
            block_size=self.block_size,
            layers=tuple(layers),
            gpu=self.device.index or 0,
            groups=tuple(groups),
        )


def _describe_layer(name: str, layer: Layer) -> LayerSpec:
    if not isinstance(name, str) or not isinstance(layer, Layer):
        raise ValueError(f"layer {name!r}: map a string to Layer.kv, Layer.packed_kv or Layer.mla")
    try:
        fields = tuple(_describe_tensor(tensor) for tensor in layer.tensors)
        _check_k_matches_v(layer.tensors[0], layer.tensors[-1])
        _, heads, page_tokens, _ = layer.tensors[0].shape
        total_heads = heads if layer.total_heads is None else layer.total_heads
        if layer.kind == MLA and heads != 1:
            raise ValueError(f"an MLA latent has one head, not {heads}; for K/V use Layer.kv")
        if not 0 <= layer.first_head <= total_heads - heads:
            raise ValueError(
                f"{heads} heads from {layer.first_head} exceed total_heads={total_heads}"
            )
        if heads * sum(field.width for field in fields) > MAX_TOKEN_BYTES:
            raise ValueError(f"one token takes more than {MAX_TOKEN_BYTES} bytes")
    except ValueError as error:
        raise ValueError(f"layer {name!r}: {error}") from None
    return LayerSpec(
        name=name,
        kind=layer.kind,
        dtype=str(layer.tensors[0].dtype).removeprefix("torch."),
        scales=tuple(float(scale) for scale in layer.scales),
        first_head=layer.first_head,
        heads=heads,
        total_heads=total_heads,
        page_tokens=page_tokens,
        fields=fields,
    )


def _check_k_matches_v(k: torch.Tensor, v: torch.Tensor) -> None:
    if k.shape[:3] != v.shape[:3] or k.dtype != v.dtype:
        raise ValueError(
            f"K is {k.dtype} {list(k.shape)} and V is {v.dtype} {list(v.shape)}; "
            "only their widths may differ"
        )


def _describe_tensor(tensor: torch.Tensor) -> Field:
    if tensor.dim() != 4 or not tensor.numel():
        raise ValueError(f"expected [block, head, token, width], got {list(tensor.shape)}")
    # torch gives an arbitrary stride to a dimension of one element, so that counts as 0.
    strides = [
        stride if count > 1 else 0
        for count, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    page_stride, head_stride, token_stride, element_stride = strides
    width = tensor.shape[3]
    if width > 1 and element_stride != 1:
        raise ValueError("the last dimension must be dense")
    _check_no_overlap(tensor.shape, strides)
    element_bytes = tensor.element_size()
    return Field(
        address=tensor.data_ptr(),
        width=width * element_bytes,
        page_stride=page_stride * element_bytes,
        head_stride=head_stride * element_bytes,
        token_stride=token_stride * element_bytes,
    )


def _check_no_overlap(shape: Sequence[int], strides: Sequence[int]) -> None:
    """Check that each dimension steps over everything that the smaller strides cover."""
    covered = 1
    for stride, count in sorted(zip(strides, shape, strict=True)):
        if count > 1 and stride < covered:
            raise ValueError("elements overlap in memory, as in an expanded tensor")
        covered += stride * (count - 1)


class Pages(NamedTuple):
    """A layer of opaque pages, such as a recurrent state or KV that is packed with its scales.

    kvconn does not know how the bytes of a page are ordered, so it moves a page only whole, and
    only between ranks that hold the same shard.
    """

    tensor: torch.Tensor  # It is indexed [page, ...], and each page is contiguous.
    tokens: int  # The number of tokens that one page covers.
    form: str  # A description of the bytes' order, on which peers must agree.
    shard: int = 0
    shards: int = 1
    size: int = 0  # The bytes in a page, if there are more than the tensor shows.


class GroupedCache(KVCache):
    """The cache of a hybrid model, in which a request has one block table for each group.

    Only a Connector takes it. `put_kv` and `get_kv` do not.
    """

    def __init__(self, groups: Sequence[tuple[Group, Mapping[str, Layer | Pages]]]) -> None:
        # Groups differ in block size, so each layer is checked as a cache of its own.
        caches = []
        specs = []
        for index, (group, layers) in enumerate(groups):
            for name, layer in layers.items():
                if isinstance(layer, Layer):
                    cache = KVCache({name: layer}, group.block_size)
                    spec = cache.spec.layers[0]
                else:
                    cache = _pages_as_rows(name, layer, group.block_size)
                    spec = cache.spec.layers[0]
                    form = f"{layer.form}, {spec.page_tokens} rows for {layer.tokens} tokens"
                    spec = spec._replace(dtype=form, page_span=layer.tokens)
                caches.append(cache)
                specs.append(spec._replace(group=index))
        if not _belong_together(caches, [groups[spec.group][0] for spec in specs]):
            raise ValueError("a cache needs layers, all on one device and with as many blocks")

        rules = [group for group, _ in groups]
        self.layers = {name: layer for cache in caches for name, layer in cache.layers.items()}
        self.device = caches[0].device
        self.num_blocks = caches[0].num_blocks
        self.block_size = rules[0].block_size
        self.spec = self._make_spec(specs, rules)


def _pages_as_rows(name: str, pages: Pages, block_size: int) -> KVCache:
    """Describe opaque pages as a layer whose tokens are rows of bytes and whose head is a shard."""
    raw = pages.tensor.view(torch.uint8)
    page = raw[0]
    last_offset = sum(
        (count - 1) * stride for count, stride in zip(page.shape, page.stride(), strict=True)
    )
    if page.numel() != last_offset + 1:
        raise ValueError(f"the pages of layer {name!r} are not in one piece; use another layout")
    page_bytes = pages.size or page.numel()
    width = _row_width(page_bytes)
    page_rows = page_bytes // width
    view = raw.as_strided(
        size=(len(raw), 1, page_rows, width), stride=(raw.stride(0), page_bytes, width, 1)
    )
    layer = Layer(PAGES, (view,), first_head=pages.shard, total_heads=pages.shards)
    return KVCache({name: layer}, block_size // pages.tokens * page_rows)


def _row_width(page_bytes: int) -> int:
    """Return the widest row that divides a page, preferring one that 16-byte accesses can copy."""
    widths = [width for width in range(1, MAX_ROW_BYTES + 1) if page_bytes % width == 0]
    aligned = [width for width in widths if width % 16 == 0]
    return max(aligned or widths)


def _belong_together(caches: Sequence[KVCache], groups: Sequence[Group]) -> bool:
    """Return whether one-layer caches are on one device, with the blocks that their groups need."""
    if not caches:
        return False
    first = caches[0]
    for cache, group in zip(caches, groups, strict=True):
        expected_blocks = group.listed_blocks or first.num_blocks
        if cache.device != first.device or cache.num_blocks != expected_blocks:
            return False
    return True
