"""A cache as plain data, which can be sent to a peer."""

from collections.abc import Callable
from typing import NamedTuple

KV, MLA, PAGES = "kv", "mla", "pages"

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
    group: int = 0
    page_span: int = 0  # if pages move only whole: the tokens in one, whatever its rows

    @property
    def head_bytes(self) -> int:
        return sum(field.width for field in self.fields)


class Group(NamedTuple):
    """The layers that share a block table, and what they need of a prompt to go on from it."""

    block_size: int
    window: int = 0  # only so many of its last tokens
    chunk: int = 0  # only the tokens since the last multiple of this
    state: bool = False  # one block, which stands for exactly this prompt
    stored: bool = True  # else the engine rebuilds it after a hit

    @property
    def full_attention(self) -> bool:
        return not (self.window or self.chunk or self.state)

    def first(self, stop: int) -> int:
        """Where the first block begins that is needed to go on from `stop`."""
        first = max(stop - self.window, 0) if self.window else 0
        first = stop - stop % self.chunk if self.chunk else first
        return first - first % self.block_size


class CacheSpec(NamedTuple):
    """One rank's cache. Token t of block b is in slot b * block_size + t."""

    device: str  # "cpu" or "cuda"
    num_blocks: int
    block_size: int
    layers: tuple[LayerSpec, ...]
    gpu: int = 0  # as its own process numbers them
    groups: tuple[Group, ...] = ()  # if it has any, see kvconn/cache/tracks.py

    def moved(self, translate: Callable[[int], int]) -> "CacheSpec":
        """The same memory, as another address space sees it."""

        def move(layer: LayerSpec) -> LayerSpec:
            fields = tuple(f._replace(address=translate(f.address)) for f in layer.fields)
            return layer._replace(fields=fields)

        return self._replace(layers=tuple(map(move, self.layers)))


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up, as when counting the blocks that hold some tokens."""
    return (dividend + divisor - 1) // divisor
