"""A copy between two caches as plain data, which kvconn/copy/ then runs.

A Route is made once for a pair of caches. It has a *descriptor* for each tensor, which says where
that tensor's bytes lie at both ends. A Plan adds the *runs* of one request. A run is consecutive
tokens that lie within one page at both ends.

The copy is every descriptor applied to every run. Python makes the two lists and never their
product, so its work does not grow with layers times blocks.
"""

import functools
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral
from typing import NamedTuple

import numpy as np

from kvconn.cache.sharding import HeadSlice, check_same_format
from kvconn.cache.spec import CacheSpec, Field, LayerSpec

MAX_RUN_TOKENS = 256  # With MAX_TOKEN_BYTES, this keeps the size of a run within 32 bits.
FEW_RUNS = 8  # Up to about this many runs, as in a ring's slot, Python is faster than NumPy.
FEW_BLOCKS = 256  # The same holds for this many whole blocks, which take less work each.
MAX_UNIT = 16  # The widest load or store of a GPU thread, in bytes.
REGION_BITS = 40  # One NumPy array spans only addresses that agree above this many bits.

Blocks = Sequence[int] | np.ndarray  # A request's block table.


class Operand(NamedTuple):
    """The source or the destination of a descriptor. kernels/copy.cu has the same struct."""

    address: int
    page_stride: int
    head_stride: int
    token_stride: int
    page_tokens: int


class CopyDescriptor(NamedTuple):
    """A copy of `heads` times `width` bytes for each token. kernels/copy.cu has the same struct."""

    source: Operand
    dest: Operand
    heads: int
    width: int
    unit: int  # The widest access, in bytes, for which every head is aligned.


class DescriptorBatch(NamedTuple):
    """Descriptors that differ only in their addresses, which a CPU copies together."""

    descriptor: CopyDescriptor  # Any one of them, for the shape and the strides.
    addresses: np.ndarray  # A row of (source, destination) for each descriptor, sorted.
    steps: tuple[int, int] | None  # The difference between rows, if they are evenly spaced.

    @classmethod
    def of(cls, descriptors: Sequence[CopyDescriptor]) -> "DescriptorBatch":
        pairs = sorted((each.source.address, each.dest.address) for each in descriptors)
        addresses = np.array(pairs)
        differences = {(source, dest) for source, dest in np.diff(addresses, axis=0).tolist()}
        steps = differences.pop() if len(differences) == 1 else None
        return cls(descriptors[0], addresses, steps)


class Route:
    """Where some head slices lie in two caches that this process can address.

    A route never changes, and any thread may use it.
    """

    def __init__(self, source: CacheSpec, dest: CacheSpec, slices: Sequence[HeadSlice]) -> None:
        self.source = source
        self.dest = dest
        self.descriptors = _describe_slices(source, dest, slices)
        self.table = _pack(self.descriptors)  # The descriptors as the kernel reads them.

        bytes_per_token = [each.heads * each.width for each in self.descriptors]
        self.token_bytes = sum(bytes_per_token)
        self.widest = max(bytes_per_token)

        # The sizes of page, in tokens, that occur at each end.
        self.source_pages = {each.source.page_tokens for each in self.descriptors}
        self.dest_pages = {each.dest.page_tokens for each in self.descriptors}
        sizes = self.source_pages | self.dest_pages | {source.block_size, dest.block_size}
        self.one_run_per_block = len(sizes) == 1 and dest.block_size <= MAX_RUN_TOKENS

    @functools.cached_property
    def batches(self) -> list[DescriptorBatch]:
        """The descriptors, grouped for a copy in host memory."""
        alike = defaultdict(list)
        for each in self.descriptors:
            key = _layout(each.source), _layout(each.dest), each.heads, each.width
            alike[key].append(each)
        return [DescriptorBatch.of(descriptors) for descriptors in alike.values()]


class Checksum(NamedTuple):
    """An order to checksum a buffer that a plan wholly fills or wholly reads."""

    address: int
    size: int
    result: int  # The address of the words that the sum is added to; see copy/checksum.py.


class Plan(NamedTuple):
    """One copy: a route, and the runs of tokens to move along it."""

    route: Route
    runs: np.ndarray  # A uint32 row of (source slot, destination slot, tokens) for each run.
    longest: int  # No run has more tokens than this.
    checksum: Checksum | None = None


def plan(
    route: Route,
    source_blocks: Blocks,
    dest_blocks: Blocks,
    tokens: int,
    source_start: int = 0,
    dest_start: int = 0,
) -> Plan:
    """Plan a copy of `tokens` tokens, which begin at the given positions of two block tables.

    Every load waits for this, so it takes the cheapest of three ways to find the runs.
    """
    source = used_blocks(route.source, source_blocks, source_start, tokens)
    dest = used_blocks(route.dest, dest_blocks, dest_start, tokens, distinct=True)
    # From here on, positions count from the start of the first block that is used.
    source_offset = source_start % route.source.block_size
    dest_offset = dest_start % route.dest.block_size
    if route.one_run_per_block and not source_offset and not dest_offset:
        return _plan_whole_blocks(route, source, dest, tokens)

    # A run ends wherever a page does, at either end. Each range holds such cuts.
    cuts = {range(-source_start % page, tokens, page) for page in route.source_pages}
    cuts |= {range(-dest_start % page, tokens, page) for page in route.dest_pages}
    longest = min(route.source_pages | route.dest_pages)
    if longest > MAX_RUN_TOKENS:
        longest = MAX_RUN_TOKENS
        cuts.add(range(0, tokens, MAX_RUN_TOKENS))
    if 0 < tokens <= FEW_RUNS * longest:
        return _plan_few_runs(route, source, source_offset, dest, dest_offset, tokens, cuts)
    return _plan_many_runs(route, source, source_offset, dest, dest_offset, tokens, cuts)


def _plan_whole_blocks(route: Route, source: list[int], dest: list[int], tokens: int) -> Plan:
    """Make one run for each block. This is the usual case: equal blocks, from a block's start."""
    size = route.dest.block_size
    if len(dest) <= FEW_BLOCKS:
        values = [size] * (3 * len(dest))
        values[0::3] = [block * size for block in source]
        values[1::3] = [block * size for block in dest]
        runs = np.ndarray((len(dest), 3), np.uint32, array("I", values))
    else:
        runs = np.ones((len(dest), 3), np.uint32)
        runs[:, 0] = source
        runs[:, 1] = dest
        runs *= size
    if tokens % size:
        runs[-1, 2] = tokens % size
    return Plan(route, runs, min(size, tokens))


def _plan_few_runs(
    route: Route,
    source: list[int],
    source_offset: int,
    dest: list[int],
    dest_offset: int,
    tokens: int,
    cuts: set[range],
) -> Plan:
    """Find the runs one by one, which avoids the fixed cost of a dozen NumPy calls."""
    source_size = route.source.block_size
    dest_size = route.dest.block_size
    edges = sorted({0, tokens}.union(*cuts))
    values: list[int] = []
    for begin, end in pairwise(edges):
        index, token = divmod(source_offset + begin, source_size)
        source_slot = source[index] * source_size + token
        index, token = divmod(dest_offset + begin, dest_size)
        dest_slot = dest[index] * dest_size + token
        values += (source_slot, dest_slot, end - begin)
    runs = np.ndarray((len(edges) - 1, 3), np.uint32, array("I", values))
    return Plan(route, runs, max(values[2::3]))


def _plan_many_runs(
    route: Route,
    source: list[int],
    source_offset: int,
    dest: list[int],
    dest_offset: int,
    tokens: int,
    cuts: set[range],
) -> Plan:
    """Find all the runs at once, with NumPy."""
    cut_arrays = [np.arange(cut.start, cut.stop, cut.step) for cut in cuts]
    edges = np.sort(np.concatenate([(0, tokens), *cut_arrays]))
    lengths = edges[1:] - edges[:-1]
    not_empty = lengths > 0  # Two ranges may hold the same cut.
    begins = edges[:-1][not_empty]
    runs = np.empty((len(begins), 3), np.uint32)
    runs[:, 0] = _slots(source, route.source.block_size, begins + source_offset)
    runs[:, 1] = _slots(dest, route.dest.block_size, begins + dest_offset)
    runs[:, 2] = lengths[not_empty]
    return Plan(route, runs, int(lengths.max()))


def _slots(blocks: list[int], block_size: int, positions: np.ndarray) -> np.ndarray:
    indices, tokens = divmod(positions, block_size)
    return np.array(blocks, np.int64)[indices] * block_size + tokens


def used_blocks(
    cache: CacheSpec, blocks: Blocks, start: int, tokens: int, distinct: bool = False
) -> list[int]:
    """Return the blocks that hold `tokens` tokens from position `start`, after checking them.

    Pass `distinct` for blocks that will be written. This uses no NumPy, because a NumPy call costs
    more than the work on the few blocks that most requests have.
    """
    if start < 0 or tokens < 0:
        raise ValueError(f"cannot address {tokens} tokens from position {start}")
    block_size = cache.block_size
    last_position = start + tokens - 1
    needed = last_position // block_size + 1
    if len(blocks) < needed:
        raise ValueError(
            f"{start + tokens} tokens need {needed} blocks of {block_size}, "
            f"but {len(blocks)} were given"
        )
    if not tokens:
        return []
    ids = listed(blocks[start // block_size : needed])
    if set(map(type, ids)) != {int}:
        if not all(isinstance(block, Integral) and type(block) is not bool for block in ids):
            raise ValueError("block ids must be a flat list of integers")
        ids = list(map(int, ids))
    for block in (min(ids), max(ids)):
        if not 0 <= block < cache.num_blocks:
            raise ValueError(f"block id {block} is outside 0 to {cache.num_blocks - 1}")
    if distinct and len(set(ids)) < len(ids):
        repeated, _ = Counter(ids).most_common(1)[0]
        raise ValueError(f"block id {repeated} would be written twice")
    return ids


def listed(blocks: Blocks) -> list[int]:
    """Copy a block table into a list. It may be a sequence, a NumPy array or a tensor."""
    return blocks.tolist() if hasattr(blocks, "tolist") else list(blocks)


def _describe_slices(
    source: CacheSpec, dest: CacheSpec, slices: Sequence[HeadSlice]
) -> list[CopyDescriptor]:
    source_layers = {layer.name: layer for layer in source.layers}
    dest_layers = {layer.name: layer for layer in dest.layers}
    descriptors = []
    for head_slice in slices:
        source_layer = source_layers[head_slice.layer]
        dest_layer = dest_layers[head_slice.layer]
        check_same_format(source_layer, dest_layer)
        for source_field, dest_field in _pair_fields(source_layer.fields, dest_layer.fields):
            source_operand = _operand(source_layer, source_field, head_slice)
            dest_operand = _operand(dest_layer, dest_field, head_slice)
            descriptors.append(
                _descriptor(source_operand, dest_operand, head_slice.heads, dest_field.width)
            )
    return descriptors


def _pair_fields(source: Sequence[Field], dest: Sequence[Field]) -> list[tuple[Field, Field]]:
    """Pair the fields up. Where both caches pack V right after K, the two count as one field."""
    if len(source) == 2 and _is_packed(*source) and _is_packed(*dest):
        width = source[0].width + source[1].width
        return [(source[0]._replace(width=width), dest[0]._replace(width=width))]
    return list(zip(source, dest, strict=True))


def _is_packed(k: Field, v: Field) -> bool:
    return (
        v.address == k.address + k.width
        and v.page_stride == k.page_stride
        and v.head_stride == k.head_stride
        and v.token_stride == k.token_stride
    )


def _operand(layer: LayerSpec, field: Field, head_slice: HeadSlice) -> Operand:
    skipped_heads = head_slice.first_head - layer.first_head
    if head_slice.heads < 1 or not 0 <= skipped_heads <= layer.heads - head_slice.heads:
        raise ValueError(f"this rank does not hold {head_slice}")
    return Operand(
        address=field.address + skipped_heads * field.head_stride,
        page_stride=field.page_stride,
        head_stride=field.head_stride,
        token_stride=field.token_stride,
        page_tokens=layer.page_tokens,
    )


def _descriptor(source: Operand, dest: Operand, heads: int, width: int) -> CopyDescriptor:
    if source.head_stride == width and dest.head_stride == width:
        # The heads adjoin at both ends, so they move as one wide head.
        width *= heads
        heads = 1
    unit = math.gcd(MAX_UNIT, width, _alignment(source), _alignment(dest))
    return CopyDescriptor(source, dest, heads, width, unit)


def _alignment(operand: Operand) -> int:
    return math.gcd(operand.address, operand.page_stride, operand.head_stride, operand.token_stride)


def _pack(descriptors: Sequence[CopyDescriptor]) -> bytes:
    rows = [(*each.source, *each.dest, each.heads, each.width, each.unit) for each in descriptors]
    return np.array(rows, np.uint64).tobytes()


def _layout(operand: Operand) -> Operand:
    """Return the operand with only the region of its address, so that similar ones are equal."""
    return operand._replace(address=operand.address >> REGION_BITS)
