"""Cutting a hybrid cache into uniform groups, each of which is a plain cache.

A hybrid model mixes full attention, sliding windows and recurrent states, and a request has one
block table for each Group of its layers. A *uniform group* is the layers that share a block table
and also have the same number of rows in a block. A *row* is a token, or a slice of an opaque page.

Plans, rings and store entries work on one uniform group at a time and treat each row as a token,
so none of them knows about hybrid models. An ordinary cache is a single uniform group.

A *layer group* is a few consecutive layers of full attention. While a prefill runs, its KV is
streamed one layer group at a time.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from kvconn.cache.plan import Blocks
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.spec import CacheSpec, Group, LayerSpec, ceil_div

# In a block table, this stands for a block that has left its window. No plan accepts it.
NULL_BLOCK = -1

# The relative sizes of a rank's layer groups. The first are small so that the link starts early,
# and the last so that little is left when the prefill ends.
LAYER_GROUP_SHARES = (1, 2, 3, 4, 5, 5, 5, 4, 2, 1)

# The `slices` of each GroupPair that two ranks have.
SlicesByPair = tuple[tuple[HeadSlice, ...], ...]


class BlockTables(tuple[Blocks, ...]):
    """A request's block table in each group. The table of a recurrent state has one block."""

    @classmethod
    def of(cls, blocks: "Blocks | BlockTables") -> "BlockTables":
        """Accept either the one table of an ordinary cache or the tables of a hybrid one."""
        return blocks if isinstance(blocks, BlockTables) else cls([blocks])


class UniformGroup(NamedTuple):
    """Some layers of a cache, described as a plain cache of rows."""

    cache: CacheSpec  # Its `block_size` counts rows.
    table: int  # An index into a request's BlockTables.
    group: Group

    def rows(self, start: int, stop: int) -> tuple[int, int]:
        """Return the first row and the end of the rows that a load of these positions needs.

        The request already has `start` tokens, and is to continue from `stop`.
        """
        if self.group.state:
            return (0, self.cache.block_size) if start < stop else (0, 0)
        if start < stop and not self.group.stored:
            start = 0  # The engine's prefix cache leaves this group out, so the request has none.
        start = max(start, self.group.first(stop))
        if start >= stop:
            return 0, 0
        layer = self.cache.layers[0]
        if not layer.page_span:
            return start, stop
        # Opaque pages move only whole, so the range grows outward to their edges.
        first_page = start // layer.page_span
        stop_page = ceil_div(stop, layer.page_span)
        return first_page * layer.page_tokens, stop_page * layer.page_tokens

    def complete_rows(self, tokens: int) -> int:
        """Return how many rows no longer change once a prompt's first `tokens` are written."""
        layer = self.cache.layers[0]
        if not layer.page_span:
            return tokens
        return tokens // layer.page_span * layer.page_tokens


class GroupPair(NamedTuple):
    """Head slices that lie in one uniform group at each end, so that one plan can copy them."""

    source: UniformGroup
    dest: UniformGroup
    slices: tuple[HeadSlice, ...]


class _GroupKey(NamedTuple):
    """What the layers of a uniform group have in common."""

    table: int
    page_span: int  # This and `page_rows` are 0 unless the pages are opaque.
    page_rows: int


def uniform_groups(cache: CacheSpec) -> list[UniformGroup]:
    """Cut `cache` into its uniform groups, in an order that is the same in every process."""
    if not cache.groups:
        return [UniformGroup(cache, 0, Group(cache.block_size))]
    layers_by_key: dict[_GroupKey, list[LayerSpec]] = defaultdict(list)
    for layer in cache.layers:
        page_rows = layer.page_tokens if layer.page_span else 0
        layers_by_key[_GroupKey(layer.group, layer.page_span, page_rows)].append(layer)
    found = []
    for key, layers in sorted(layers_by_key.items()):
        group = cache.groups[key.table]
        block_rows = group.block_size
        if key.page_span:
            block_rows = group.block_size // key.page_span * key.page_rows
        num_blocks = group.listed_blocks or cache.num_blocks
        plain = cache._replace(
            num_blocks=num_blocks, block_size=block_rows, layers=tuple(layers), groups=()
        )
        found.append(UniformGroup(plain, key.table, group))
    return found


def uniform_group_of(cache: CacheSpec, slices: Sequence[HeadSlice]) -> UniformGroup:
    """Return the uniform group that holds all of `slices`, which a peer may have chosen."""
    wanted = {head_slice.layer for head_slice in slices}
    for group in uniform_groups(cache):
        held = {layer.name for layer in group.cache.layers}
        if wanted and wanted <= held:
            return group
    raise ValueError("the peer asked for layers that this rank lacks, or does not keep together")


def group_pairs(source: CacheSpec, dest: CacheSpec, slices: Sequence[HeadSlice]) -> list[GroupPair]:
    """Sort `slices` by the uniform groups that hold them, which may differ at the two ends."""
    source_groups = uniform_groups(source)
    dest_groups = uniform_groups(dest)
    source_index = _index_by_layer(source_groups)
    dest_index = _index_by_layer(dest_groups)
    slices_by_pair = defaultdict(list)
    for head_slice in slices:
        indices = source_index[head_slice.layer], dest_index[head_slice.layer]
        slices_by_pair[indices].append(head_slice)
    return [
        GroupPair(source_groups[in_source], dest_groups[in_dest], tuple(pair_slices))
        for (in_source, in_dest), pair_slices in slices_by_pair.items()
    ]


def _index_by_layer(groups: Sequence[UniformGroup]) -> dict[str, int]:
    return {layer.name: index for index, group in enumerate(groups) for layer in group.cache.layers}


def layer_groups(cache: CacheSpec) -> tuple[tuple[str, ...], ...]:
    """Cut the names of the layers of full attention into layer groups."""
    names = []
    for layer in cache.layers:
        if not cache.groups or cache.groups[layer.group].full_attention:
            names.append(layer.name)
    total = sum(LAYER_GROUP_SHARES)
    shares_before = accumulate(LAYER_GROUP_SHARES, initial=0)
    edges = sorted({round(len(names) * shares / total) for shares in shares_before})
    return tuple(tuple(names[start:stop]) for start, stop in pairwise(edges))


def extents(cache: CacheSpec) -> list[tuple[int, int]]:
    """Return the first address of each field, and the address after its last byte."""
    found = []
    for group in uniform_groups(cache):
        for layer in group.cache.layers:
            pages = group.cache.num_blocks * group.cache.block_size // layer.page_tokens
            for field in layer.fields:
                last_row = (
                    field.address
                    + (pages - 1) * field.page_stride
                    + (layer.heads - 1) * field.head_stride
                    + (layer.page_tokens - 1) * field.token_stride
                )
                found.append((field.address, last_row + field.width))
    return found
