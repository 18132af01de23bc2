"""A copy as plain data.

A route says, once for a pair of caches, where each layer's bytes lie. A plan adds the slots of
one request. The copy is their product, so Python's work never grows with layers x blocks.
"""

import functools
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from kvconn.cache.sharding import HeadSlice, check_same_format
from kvconn.cache.spec import CacheSpec, Field, LayerSpec

MAX_RUN_TOKENS = 256
FEW_RUNS = 8  # as in a ring's chunk: Python finds so many sooner than NumPy does

Blocks = Sequence[int] | np.ndarray


class Operand(NamedTuple):
    address: int
    page_stride: int
    head_stride: int
    token_stride: int
    page_tokens: int


class CopyDescriptor(NamedTuple):
    """`heads` rows of `width` bytes for every token. Mirrored in kernels/copy.cu."""

    source: Operand
    dest: Operand
    heads: int
    width: int
    unit: int  # the widest access that every row is aligned for


class DescriptorBatch(NamedTuple):
    """Strips that differ only in address, which a CPU copies together."""

    strip: CopyDescriptor
    addresses: np.ndarray  # a source and a destination for each
    steps: tuple[int, int] | None  # between those, if they are evenly spaced

    @classmethod
    def of(cls, strips: Sequence[CopyDescriptor]) -> "DescriptorBatch":
        addresses = np.array(sorted((s.source.address, s.dest.address) for s in strips))
        steps = {(a, b) for a, b in np.diff(addresses, axis=0).tolist()}
        return cls(strips[0], addresses, steps.pop() if len(steps) == 1 else None)


class Route:
    """How `shares` lie in two caches that this process can address."""

    def __init__(self, source: CacheSpec, dest: CacheSpec, shares: Sequence[HeadSlice]) -> None:
        self.source, self.dest = source, dest
        sources, dests = ({layer.name: layer for layer in c.layers} for c in (source, dest))
        self.descriptors = [
            strip
            for share in shares
            for strip in _strips(sources[share.layer], dests[share.layer], share)
        ]
        rows = [(*s.source, *s.dest, s.heads, s.width, s.unit) for s in self.descriptors]
        self.table = np.array(rows, np.uint64).tobytes()
        self.token_bytes = sum(s.heads * s.width for s in self.descriptors)
        self.widest = max(s.heads * s.width for s in self.descriptors)
        self.source_pages = {s.source.page_tokens for s in self.descriptors}
        self.dest_pages = {s.dest.page_tokens for s in self.descriptors}
        sizes = self.source_pages | self.dest_pages | {source.block_size, dest.block_size}
        self.same_blocks = len(sizes) == 1 and dest.block_size <= MAX_RUN_TOKENS

    @functools.cached_property
    def batches(self) -> list[DescriptorBatch]:
        found = defaultdict(list)
        for strip in self.descriptors:
            near = strip.source.address >> 40, strip.dest.address >> 40  # for one array to span
            found[near, strip.source[1:], strip.dest[1:], strip.heads, strip.width].append(strip)
        return [DescriptorBatch.of(strips) for strips in found.values()]


class Checksum(NamedTuple):
    """A chunk that a plan wholly fills or empties, and where its checksum is to be added."""

    address: int
    size: int
    result: int  # see kvconn/copy/checksum.py


class Plan(NamedTuple):
    route: Route
    runs: np.ndarray  # uint32 rows of (source slot, destination slot, tokens), within one page
    longest: int  # no run has more tokens
    checksum: Checksum | None = None


def plan(
    route: Route,
    source_blocks: Blocks,
    dest_blocks: Blocks,
    tokens: int,
    source_start: int = 0,
    dest_start: int = 0,
) -> Plan:
    """Copy `tokens` tokens, which begin at the given positions of the two block lists."""
    source = used_blocks(route.source, source_blocks, source_start, tokens)
    dest = used_blocks(route.dest, dest_blocks, dest_start, tokens, distinct=True)
    size = route.dest.block_size
    if route.same_blocks and not (source_start % size or dest_start % size):
        flat = [size] * (3 * len(dest))  # the usual case: a run for each block
        flat[0::3], flat[1::3] = [b * size for b in source], [b * size for b in dest]
        if tokens % size:
            flat[-1] = tokens % size
        return Plan(
            route, np.ndarray((len(dest), 3), np.uint32, array("I", flat)), min(size, tokens)
        )

    grids = {(page, -source_start % page) for page in route.source_pages}
    grids |= {(page, -dest_start % page) for page in route.dest_pages}
    if min(grids)[0] > MAX_RUN_TOKENS:
        grids.add((MAX_RUN_TOKENS, 0))
    if 0 < tokens <= FEW_RUNS * min(grids)[0]:
        points = sorted({0, tokens}.union(*(range(first, tokens, page) for page, first in grids)))
        ends = (source, route.source.block_size, source_start), (dest, size, dest_start)
        flat = []
        for begin, end in pairwise(points):
            flat += _slot(*ends[0], begin), _slot(*ends[1], begin), end - begin
        few = np.ndarray((len(points) - 1, 3), np.uint32, array("I", flat))
        return Plan(route, few, max(flat[2::3]))
    edges = [np.arange(first, tokens, page) for page, first in grids]
    cuts = np.sort(np.concatenate([(0, tokens), *edges]))
    lengths = cuts[1:] - cuts[:-1]
    starts = cuts[:-1][lengths > 0]
    runs = np.empty((len(starts), 3), np.uint32)
    runs[:, 0] = _slot(np.array(source, np.int64), route.source.block_size, source_start, starts)
    runs[:, 1] = _slot(np.array(dest, np.int64), size, dest_start, starts)
    runs[:, 2] = lengths[lengths > 0]
    return Plan(route, runs, int(lengths.max()))


def used_blocks(
    cache: CacheSpec, blocks: Blocks, start: int, tokens: int, distinct: bool = False
) -> list[int]:
    """The blocks that hold `tokens` tokens from position `start`, checked against the cache.

    It keeps clear of NumPy, whose calls cost more than the work on most requests' few blocks.
    """
    if start < 0 or tokens < 0:
        raise ValueError(f"cannot address {tokens} tokens from position {start}")
    needed = -(-(start + tokens) // cache.block_size)
    if len(blocks) < needed:
        raise ValueError(
            f"{start + tokens} tokens need {needed} blocks of {cache.block_size}, "
            f"but {len(blocks)} were given"
        )
    if not tokens:
        return []
    ids = listed(blocks[start // cache.block_size : needed])
    if set(map(type, ids)) != {int}:
        if not all(isinstance(block, Integral) and type(block) is not bool for block in ids):
            raise ValueError("block ids must be a flat list of integers")
        ids = list(map(int, ids))
    for block in min(ids), max(ids):
        if not 0 <= block < cache.num_blocks:
            raise ValueError(f"block id {block} is outside 0 to {cache.num_blocks - 1}")
    if distinct and len(set(ids)) < len(ids):
        raise ValueError(f"block id {Counter(ids).most_common(1)[0][0]} would be written twice")
    return ids


def listed(blocks: Blocks) -> list[int]:
    return blocks.tolist() if hasattr(blocks, "tolist") else list(blocks)


def _slot(used: list[int] | np.ndarray, block_size: int, start: int, offset: Any) -> Any:
    """Of one offset, or of an array of them if `used` is an array too."""
    index, token = divmod(offset + start % block_size, block_size)
    return used[index] * block_size + token


def _strips(source: LayerSpec, dest: LayerSpec, share: HeadSlice) -> list[CopyDescriptor]:
    check_same_format(source, dest)
    strips = []
    for theirs, ours in _joined(source.fields, dest.fields):
        sides = _side(source, theirs, share), _side(dest, ours, share)
        heads, width = share.heads, ours.width
        if all(side.head_stride == width for side in sides):
            heads, width = 1, heads * width
        unit = math.gcd(16, width, *sides[0][:4], *sides[1][:4])
        strips.append(CopyDescriptor(*sides, heads, width, unit))
    return strips


def _joined(source: Sequence[Field], dest: Sequence[Field]) -> list[tuple[Field, Field]]:
    """Pair the fields up, taking K and V as one where both caches pack them."""
    if len(source) == 2 and all(
        v.address == k.address + k.width and k[2:] == v[2:] for k, v in (source, dest)
    ):
        width = source[0].width + source[1].width
        return [(source[0]._replace(width=width), dest[0]._replace(width=width))]
    return list(zip(source, dest, strict=True))


def _side(layer: LayerSpec, field: Field, share: HeadSlice) -> Operand:
    skipped = share.first_head - layer.first_head
    if share.heads < 1 or not 0 <= skipped <= layer.heads - share.heads:
        raise ValueError(f"this rank does not hold {share}")
    return Operand(field.address + skipped * field.head_stride, *field[2:], layer.page_tokens)
