"""One rank's cache as plain data, which can be sent to a peer.

A CacheSpec lists layers, and a layer lists fields: K and V, or one MLA latent. A field is a
strided view of memory, so one description fits every layout. All of these records are immutable,
and any thread may use them. They go on the wire, so their attributes may only be appended to.

A *block* is what a block id names. A *page* is one index of a tensor's first dimension. The two
are usually the same, but an engine may split each block into several pages.
"""

from collections.abc import Callable
from typing import NamedTuple

# The kinds of layer.
KV = "kv"  # Keys and values, which tensor parallelism shards by head.
MLA = "mla"  # A latent, which is the same on every rank.
PAGES = "pages"  # Opaque pages, which move only whole.

# These limits keep every index in the copy kernel within 32 bits.
MAX_SLOTS = 1 << 31
MAX_TOKEN_BYTES = 4 << 20


class Field(NamedTuple):
    """A layer's K, V or latent: a strided view [page, head, token, width], all in bytes."""

    address: int
    width: int
    page_stride: int
    head_stride: int
    token_stride: int


class LayerSpec(NamedTuple):
    """The heads of one layer that a rank holds, and where their bytes lie."""

    name: str
    kind: str
    dtype: str  # For opaque pages, this is a description of their form.
    scales: tuple[float, ...]  # The quantisation scales that are kept outside the cache.
    first_head: int
    heads: int
    total_heads: int  # The number of KV heads in the whole model.
    page_tokens: int  # The rows in one page. A row is a token, unless the pages are opaque.
    fields: tuple[Field, ...]
    group: int = 0  # An index into the cache's `groups`.
    page_span: int = 0  # The tokens that one opaque page covers, or 0 for other kinds.

    @property
    def head_bytes(self) -> int:
        """The size of one head of one token, over all fields."""
        return sum(field.width for field in self.fields)


class Group(NamedTuple):
    """The rules for layers that share a block table: what they need to continue a prompt."""

    block_size: int
    window: int = 0  # If set, the layers need only this many of the last tokens.
    chunk: int = 0  # If set, they need only the tokens since the last multiple of this.
    state: bool = False  # They need one block: the recurrent state after exactly this prompt.
    stored: bool = True  # If false, no store or prefix cache has them. The engine rebuilds them.
    # If set, the layers have a pool of their own with this many blocks. Their table then does not
    # go by position. It lists the blocks that a hand-off copies, each of them whole.
    listed_blocks: int = 0

    @property
    def full_attention(self) -> bool:
        return not (self.window or self.chunk or self.state or self.listed_blocks)

    def first(self, stop: int) -> int:
        """Return the position of the first block that is needed to continue from `stop`."""
        if self.chunk:
            position = stop - stop % self.chunk
        elif self.window:
            position = max(stop - self.window, 0)
        else:
            position = 0
        return position - position % self.block_size


class CacheSpec(NamedTuple):
    """One rank's cache. Token t of block b is in slot b * block_size + t."""

    device: str  # Either "cpu" or "cuda".
    num_blocks: int
    block_size: int
    layers: tuple[LayerSpec, ...]
    gpu: int = 0  # The GPU's index in the process that owns the cache.
    groups: tuple[Group, ...] = ()  # Empty unless the cache is hybrid; see groups.py.

    @property
    def table_groups(self) -> tuple[Group, ...]:
        """The group of each of a request's block tables. A cache that is not hybrid has one."""
        return self.groups or (Group(self.block_size),)

    def moved(self, translate: Callable[[int], int]) -> "CacheSpec":
        """Describe the same memory in another address space, given a map of the addresses."""
        layers = []
        for layer in self.layers:
            fields = [field._replace(address=translate(field.address)) for field in layer.fields]
            layers.append(layer._replace(fields=tuple(fields)))
        return self._replace(layers=tuple(layers))


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up, as when counting the blocks that hold some tokens."""
    return (dividend + divisor - 1) // divisor
