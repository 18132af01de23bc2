"""A cache as plain data, which can be sent to a peer."""

from collections.abc import Callable
from typing import NamedTuple

KV, MLA = "kv", "mla"

# These keep every index in the kernel within 32 bits.
MAX_SLOTS = 1 << 31
MAX_TOKEN_BYTES = 4 << 20


class Field(NamedTuple):
    """K, V or a latent: a strided view [page, head, token, width], all in bytes."""

    address: int
    width: int
    page_stride: int
    head_stride: int
    token_stride: int


class LayerSpec(NamedTuple):
    name: str
    kind: str
    dtype: str
    scales: tuple[float, ...]
    first_head: int
    heads: int
    total_heads: int
    page_tokens: int  # an engine may split each block into several pages
    fields: tuple[Field, ...]

    @property
    def head_bytes(self) -> int:
        return sum(field.width for field in self.fields)


class CacheSpec(NamedTuple):
    """One rank's cache. Token t of block b is in slot b * block_size + t."""

    device: str  # "cpu" or "cuda"
    num_blocks: int
    block_size: int
    layers: tuple[LayerSpec, ...]
    gpu: int = 0  # as its own process numbers them

    def extents(self) -> list[tuple[int, int]]:
        """The first address of each field, and the one after its last."""
        extents = []
        for layer in self.layers:
            pages = self.num_blocks * self.block_size // layer.page_tokens
            for field in layer.fields:
                last = (pages - 1) * field.page_stride + (layer.heads - 1) * field.head_stride
                last += (layer.page_tokens - 1) * field.token_stride
                extents.append((field.address, field.address + last + field.width))
        return extents

    def moved(self, translate: Callable[[int], int]) -> "CacheSpec":
        """The same memory, as another address space sees it."""

        def move(layer: LayerSpec) -> LayerSpec:
            fields = tuple(f._replace(address=translate(f.address)) for f in layer.fields)
            return layer._replace(fields=fields)

        return self._replace(layers=tuple(map(move, self.layers)))
