"""The compressed format of docs/format.md, in NumPy. kernels/codec.cu writes the same bytes.

Only the exponents of bf16 KV are predictable. A value's sign and fraction therefore stay as one
byte, and its exponent is replaced by its *rank* among the most common exponents:

    rank 0 to 6     a code of 3 bits
    rank 7 to 21    the code ESCAPE, and a nibble
    any other       the code ESCAPE, the nibble 15, and the exponent itself, which is called *rare*

Values are coded in *tiles*. A stream holds the offset of each tile's nibbles and rare exponents,
so a GPU can decode all tiles at once.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

TILE = 4096  # The values in one tile.
TILE_BYTES = 2 * TILE
HEAD_BYTES = 32  # The table of exponents by rank, with its padding.
CODE_BITS = 3
ESCAPE = 7
RARE = 22  # Every exponent that is not in the table has this rank.

# NumPy works on this many tiles at a time. That keeps its temporary arrays in the CPU's cache,
# and each hold of the GIL short.
BATCH_TILES = 32

_PLANE_BYTES = TILE // 8  # One bit of each code of one tile.
_OFFSET_BYTES = 8  # The two offsets of one tile.

# The values from which exponents are ranked. They are scattered, because a fixed stride could
# meet the same channel of every head.
_SAMPLE = np.arange(TILE, dtype=np.uint32) * np.uint32(2654435761)


class Malformed(ValueError):
    """A stream contradicts itself, or the size of its KV."""


class _FixedSections(NamedTuple):
    """Views of the sections of a stream whose places follow from the size of its KV."""

    table: np.ndarray  # The exponent of each rank.
    fractions: np.ndarray  # Indexed [tile, value]. Each byte holds the sign too.
    planes: np.ndarray  # Indexed [bit of the code, tile, value // 8].
    offsets: np.ndarray  # Indexed [tile, 0 for its nibbles or 1 for its rare exponents].
    tail: np.ndarray  # The bytes after the last whole tile, as they are.

    @classmethod
    def of(cls, stream: np.ndarray, size: int) -> "_FixedSections":
        tiles, tail_bytes = divmod(size, TILE_BYTES)
        lengths = [
            HEAD_BYTES,
            tiles * TILE,
            tiles * CODE_BITS * _PLANE_BYTES,
            tiles * _OFFSET_BYTES,
            tail_bytes,
        ]
        table, fractions, planes, offsets, tail, _ = np.split(stream, np.cumsum(lengths))
        return cls(
            table=table,
            fractions=fractions.reshape(tiles, TILE),
            planes=planes.reshape(CODE_BITS, tiles, _PLANE_BYTES),
            offsets=offsets.view("<u4").reshape(tiles, 2),
            tail=tail,
        )


def fixed_bytes(size: int) -> int:
    """Return the length of a stream for `size` bytes of KV, if it has no escapes."""
    tiles, tail_bytes = divmod(size, TILE_BYTES)
    return HEAD_BYTES + tiles * (TILE + CODE_BITS * _PLANE_BYTES + _OFFSET_BYTES) + tail_bytes


def possible(size: int, stored: int) -> bool:
    """Say whether a stream for `size` bytes of KV can have `stored` bytes."""
    return fixed_bytes(size) <= stored < size


def most_bytes(size: int) -> int:
    """Return the length of the longest stream that saves enough to be worth decoding."""
    return size - size // 16


def encode(kv: np.ndarray) -> np.ndarray | None:
    """Compress an array of bytes, or return None if it does not shrink enough."""
    size = len(kv)
    fixed_end = fixed_bytes(size)
    if fixed_end > most_bytes(size):
        return None
    stream = np.empty(most_bytes(size), np.uint8)
    sections = _FixedSections.of(stream, size)
    values = _as_tiles(kv)
    rank_of = _rank_exponents(values.reshape(-1), sections.table)

    all_nibbles = []
    all_rare = []
    length = fixed_end
    for batch in _batches(len(values)):
        nibbles, rare = _encode_batch(values[batch], rank_of, sections, batch)
        all_nibbles.append(nibbles)
        all_rare.append(rare)
        length += len(nibbles) + len(rare)
        if length > len(stream):
            return None

    # So far `offsets` holds lengths. All tiles' nibbles come first, and then all rare exponents.
    lengths = sections.offsets.T.flatten()
    starts = fixed_end + lengths.cumsum() - lengths
    sections.offsets[:] = starts.reshape(2, -1).T
    sections.tail[:] = kv[values.nbytes :]
    np.concatenate(all_nibbles + all_rare, out=stream[fixed_end:length])
    return stream[:length]


def _encode_batch(
    values: np.ndarray, rank_of: bytes, sections: _FixedSections, batch: slice
) -> tuple[np.ndarray, np.ndarray]:
    """Fill the fixed sections for some tiles. Return their packed nibbles and rare exponents.

    In `sections.offsets` this leaves each tile's two lengths, which `encode` turns into offsets.
    """
    tiles = len(values)
    exponents = (values >> 7).astype(np.uint8).reshape(-1)
    signs = (values >> 8).astype(np.uint8) & 0x80
    sections.fractions[batch] = (values.astype(np.uint8) & 0x7F) | signs

    ranks = _look_up(rank_of, exponents)
    is_escape = ranks >= ESCAPE
    # ESCAPE is all ones, so this makes the low bits of every higher rank equal to it.
    codes = ranks | (is_escape.view(np.uint8) * np.uint8(ESCAPE))
    codes = codes.reshape(tiles, TILE)
    for bit, plane in enumerate(sections.planes):
        plane[batch] = np.packbits(codes & (1 << bit), axis=1, bitorder="little")

    escape_indices = np.flatnonzero(is_escape)
    escape_ranks = ranks[escape_indices]
    rare_indices = escape_indices[escape_ranks == RARE]
    escapes_per_tile = _count_per_tile(escape_indices, tiles)
    rare_per_tile = _count_per_tile(rare_indices, tiles)
    sections.offsets[batch] = np.stack([_nibble_bytes(escapes_per_tile), rare_per_tile], axis=1)

    # A tile with an odd number of nibbles is padded with a zero.
    ends_of_odd_tiles = escapes_per_tile.cumsum()[escapes_per_tile % 2 == 1]
    nibbles = np.insert(escape_ranks - ESCAPE, ends_of_odd_tiles, 0)
    packed_nibbles = nibbles[::2] | (nibbles[1::2] << 4)
    return packed_nibbles, exponents[rare_indices]


def _rank_exponents(values: np.ndarray, table: np.ndarray) -> bytes:
    """Fill `table` from a sample of `values`, and return the rank of each of the 256 exponents."""
    sample = values[_SAMPLE % len(values)]
    counts = np.bincount((sample >> 7) & 0xFF, minlength=256)
    most_common_first = np.argsort(-counts, kind="stable")
    table[:RARE] = most_common_first[:RARE]
    table[RARE:] = 0
    ranks = np.minimum(np.argsort(most_common_first), RARE)
    return ranks.astype(np.uint8).tobytes()


def decode(stream: np.ndarray, kv: np.ndarray) -> None:
    """Fill `kv`. A damaged stream raises Malformed, or gives KV that fails its checksum."""
    if not possible(len(kv), len(stream)):
        raise Malformed("its compressed KV has an impossible length")
    sections = _FixedSections.of(stream, len(kv))
    values = _as_tiles(kv)
    # All tiles' nibbles and then their rare exponents follow each other without a gap, so each
    # of these offsets is also the end of what comes before it.
    edges = np.append(sections.offsets.T.astype(np.int64), len(stream))
    _require(edges[0] == fixed_bytes(len(kv)) and (np.diff(edges) >= 0).all())
    all_rare_edges = edges[len(values) :]
    exponent_of = sections.table.tobytes().ljust(256, b"\0")

    for batch in _batches(len(values)):
        nibble_edges = edges[batch.start : batch.stop + 1]
        rare_edges = all_rare_edges[batch.start : batch.stop + 1]
        ranks, rare_indices = _decode_ranks(stream, sections.planes[:, batch], nibble_edges)
        rare_per_tile = _count_per_tile(rare_indices, batch.stop - batch.start)
        _require(np.array_equal(rare_per_tile, np.diff(rare_edges)))
        exponents = _look_up(exponent_of, ranks).astype(np.uint16)
        exponents[rare_indices] = stream[rare_edges[0] : rare_edges[-1]]
        # With the byte in both halves of a value, the mask picks out the sign and the fraction.
        fractions = (sections.fractions[batch].astype(np.uint16) * np.uint16(0x0101)) & 0x807F
        values[batch] = fractions | (exponents.reshape(-1, TILE) << 7)
    kv[values.nbytes :] = sections.tail


def _decode_ranks(
    stream: np.ndarray, planes: np.ndarray, nibble_edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rank of each value of some tiles, and the indices of the rare ones."""
    tiles = planes.shape[1]
    low, middle, high = np.unpackbits(planes.reshape(CODE_BITS, -1), axis=1, bitorder="little")
    ranks = low + middle * np.uint8(2) + high * np.uint8(4)
    escape_indices = np.flatnonzero(ranks == ESCAPE)
    escapes_per_tile = _count_per_tile(escape_indices, tiles)
    _require(np.array_equal(_nibble_bytes(escapes_per_tile), np.diff(nibble_edges)))

    packed = stream[nibble_edges[0] : nibble_edges[-1]]
    padded_nibbles = np.stack([packed & 0x0F, packed >> 4], axis=1)
    tile_ends = nibble_edges[1:] - nibble_edges[0]
    padding_indices = 2 * tile_ends[escapes_per_tile % 2 == 1] - 1
    nibbles = np.delete(padded_nibbles, padding_indices)
    ranks[escape_indices] = nibbles + ESCAPE
    return ranks, escape_indices[nibbles == RARE - ESCAPE]


def _require(consistent: bool | np.bool_) -> None:
    if not consistent:
        raise Malformed("the offsets in its compressed KV do not match the codes")


def _look_up(table: bytes, indices: np.ndarray) -> np.ndarray:
    # This is several times faster than NumPy's indexing, which widens every index to 64 bits.
    return np.frombuffer(indices.tobytes().translate(table), np.uint8)


def _as_tiles(kv: np.ndarray) -> np.ndarray:
    """View the whole tiles of `kv` as 16-bit values, indexed [tile, value]."""
    tiles = len(kv) // TILE_BYTES
    return kv[: tiles * TILE_BYTES].view("<u2").reshape(tiles, TILE)


def _batches(tiles: int) -> Iterator[slice]:
    for first in range(0, tiles, BATCH_TILES):
        yield slice(first, min(first + BATCH_TILES, tiles))


def _count_per_tile(indices: np.ndarray, tiles: int) -> np.ndarray:
    """Count how many of the sorted `indices` of values fall into each tile."""
    tile_edges = np.arange(tiles + 1) * TILE
    return np.diff(np.searchsorted(indices, tile_edges))


def _nibble_bytes(nibbles: np.ndarray) -> np.ndarray:
    return (nibbles + 1) // 2
