"""A cache of several kinds, cut into tracks that are each a plain cache of rows.

A track is the layers that share a block table and a number of rows in a block. A row is a token,
or a slice of a page that moves only whole. Plans, rings and entries know nothing but rows.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kvconn.cache.plan import Blocks
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.spec import CacheSpec, Group, LayerSpec

NULL_BLOCK = -1  # in a table: a block that has left its window. No plan accepts it.


class BlockTables(tuple[Blocks, ...]):
    """A request's block table in each group. A state's has one block."""

    @classmethod
    def of(cls, blocks: "Blocks | BlockTables") -> "BlockTables":
        return blocks if isinstance(blocks, BlockTables) else cls([blocks])


class UniformGroup(NamedTuple):
    cache: CacheSpec
    table: int  # which of a request's
    group: Group

    def rows(self, start: int, stop: int) -> tuple[int, int]:
        """What a request that has `start` tokens needs in order to go on from `stop`."""
        if self.group.state:
            return 0, self.cache.block_size * (start < stop)
        start, layer = max(start, self.group.first(stop)), self.cache.layers[0]
        if not layer.page_span or start >= stop:
            return (start, stop) if start < stop else (0, 0)
        return (
            start // layer.page_span * layer.page_tokens,
            -(-stop // layer.page_span) * layer.page_tokens,
        )


class GroupPair(NamedTuple):
    """Shares that lie in one track at either end."""

    source: UniformGroup
    dest: UniformGroup
    slices: tuple[HeadSlice, ...]


def uniform_groups(cache: CacheSpec) -> list[UniformGroup]:
    if not cache.groups:
        return [UniformGroup(cache, 0, Group(cache.block_size))]
    alike: dict[tuple[int, int, int], list[LayerSpec]] = defaultdict(list)
    for layer in cache.layers:
        alike[layer.group, layer.page_span, layer.page_span and layer.page_tokens].append(layer)
    found = []
    for (table, span, page_rows), layers in sorted(alike.items()):
        group = cache.groups[table]
        rows = group.block_size // span * page_rows if span else group.block_size
        plain = cache._replace(block_size=rows, layers=tuple(layers), groups=())
        found.append(UniformGroup(plain, table, group))
    return found


def uniform_group_of(cache: CacheSpec, shares: Sequence[HeadSlice]) -> UniformGroup:
    """`shares` may come from a peer."""
    names = {share.layer for share in shares}
    for track in uniform_groups(cache):
        if names and names <= {layer.name for layer in track.cache.layers}:
            return track
    raise ValueError("the peer asked for layers that this rank lacks, or does not keep together")


def group_pairs(source: CacheSpec, dest: CacheSpec, shares: Sequence[HeadSlice]) -> list[GroupPair]:
    theirs, ours = uniform_groups(source), uniform_groups(dest)
    source_of, dest_of = (
        {layer.name: i for i, track in enumerate(side) for layer in track.cache.layers}
        for side in (theirs, ours)
    )
    together = defaultdict(list)
    for share in shares:
        together[source_of[share.layer], dest_of[share.layer]].append(share)
    return [GroupPair(theirs[i], ours[j], tuple(some)) for (i, j), some in together.items()]


def extents(cache: CacheSpec) -> list[tuple[int, int]]:
    """The first address of each field, and the one after its last."""
    found = []
    for track in uniform_groups(cache):
        for layer in track.cache.layers:
            pages = cache.num_blocks * track.cache.block_size // layer.page_tokens
            for field in layer.fields:
                last = (pages - 1) * field.page_stride + (layer.heads - 1) * field.head_stride
                last += (layer.page_tokens - 1) * field.token_stride
                found.append((field.address, field.address + last + field.width))
    return found


SlicesByPair = tuple[
    tuple[HeadSlice, ...], ...
]  # the shares of each lie in one track at either end
