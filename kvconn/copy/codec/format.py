"""The codec of docs/format.md in NumPy. kernels/codec.cu writes the same bytes.

A bf16 value's sign and fraction stay a byte. Its exponent becomes its rank among the commonest:
3 bits for the first 7, 4 more for the next 15, and 8 more again for the rare ones.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

TILE = 4096  # values
TILE_BYTES, HEAD_BYTES = 2 * TILE, 32
ESCAPE, RARE = 7, 22
SLAB = 32  # tiles at a time, which keeps temporaries in the CPU's cache and the GIL's holds short

# Scattered, since a stride could meet the same channel of every head.
_SAMPLE = np.arange(TILE, dtype=np.uint32) * np.uint32(2654435761)


class Malformed(ValueError):
    pass


class _Fixed(NamedTuple):
    """The sections whose places follow from the KV's size."""

    table: np.ndarray
    fractions: np.ndarray  # [tile, value]
    planes: np.ndarray  # [bit, tile, value / 8]
    offsets: np.ndarray  # [tile, of its nibbles or of its rare exponents]
    tail: np.ndarray

    @classmethod
    def of(cls, stream: np.ndarray, size: int) -> "_Fixed":
        tiles, tail = divmod(size, TILE_BYTES)
        ends = np.cumsum([HEAD_BYTES, tiles * TILE, 3 * tiles * TILE // 8, 8 * tiles, tail])
        table, fractions, planes, offsets, rest, _ = np.split(stream, ends)
        fractions, planes = fractions.reshape(tiles, TILE), planes.reshape(3, tiles, TILE // 8)
        return cls(table, fractions, planes, offsets.view("<u4").reshape(tiles, 2), rest)


def fixed_bytes(size: int) -> int:
    tiles, tail = divmod(size, TILE_BYTES)
    return HEAD_BYTES + tiles * (TILE + 3 * TILE // 8 + 8) + tail


def possible(size: int, stored: int) -> bool:
    """Whether a stream for `size` bytes of KV can have `stored` bytes."""
    return fixed_bytes(size) <= stored < size


def most_bytes(size: int) -> int:
    """A longer stream saves too little to be worth decoding."""
    return size - size // 16


def encode(kv: np.ndarray) -> np.ndarray | None:
    """Bytes to bytes, or None if they do not shrink."""
    size, end = len(kv), fixed_bytes(len(kv))
    if end > most_bytes(size):
        return None
    stream = np.empty(most_bytes(size), np.uint8)
    fixed, values = _Fixed.of(stream, size), _tiles(kv)
    rank_of = _rank(values.reshape(-1), fixed.table)
    nibbles, rare, total = [], [], end
    for slab in _slabs(len(values)):
        exponents = (values[slab] >> 7).astype(np.uint8).reshape(-1)
        signs = (values[slab] >> 8).astype(np.uint8) & 0x80
        fixed.fractions[slab] = values[slab].astype(np.uint8) & 0x7F | signs
        ranks = _look_up(rank_of, exponents)
        escaped = ranks >= ESCAPE
        codes = (ranks | escaped.view(np.uint8) * np.uint8(ESCAPE)).reshape(-1, TILE)
        for bit, plane in enumerate(fixed.planes):
            plane[slab] = np.packbits(codes & (1 << bit), axis=1, bitorder="little")
        escapes = np.flatnonzero(escaped)
        rares = escapes[ranks[escapes] == RARE]
        counts = _per_tile(escapes, len(codes))
        padded = np.insert(ranks[escapes] - ESCAPE, counts.cumsum()[counts % 2 == 1], 0)
        nibbles.append(padded[::2] | padded[1::2] << 4)
        rare.append(exponents[rares])
        fixed.offsets[slab] = np.stack([(counts + 1) // 2, _per_tile(rares, len(codes))], 1)
        total += len(nibbles[-1]) + len(rares)
        if total > len(stream):
            return None
    lengths = fixed.offsets.T.flatten()
    fixed.offsets[:] = (end + lengths.cumsum() - lengths).reshape(2, -1).T
    fixed.tail[:] = kv[values.nbytes :]
    np.concatenate(nibbles + rare, out=stream[end:total])
    return stream[:total]


def decode(stream: np.ndarray, kv: np.ndarray) -> None:
    """Fill `kv`. A damaged stream raises Malformed, or gives KV that fails its checksum."""
    if not possible(len(kv), len(stream)):
        raise Malformed("its compressed KV has an impossible length")
    fixed, values = _Fixed.of(stream, len(kv)), _tiles(kv)
    # All tiles' nibbles and then their rare exponents follow each other without a gap.
    edges = np.append(fixed.offsets.T.astype(np.int64), len(stream))
    _require(edges[0] == fixed_bytes(len(kv)) and (np.diff(edges) >= 0).all())
    table = fixed.table.tobytes().ljust(256, b"\0")
    for slab in _slabs(len(values)):
        nibble_edges = edges[slab.start : slab.stop + 1]
        rare_edges = edges[len(values) :][slab.start : slab.stop + 1]
        low, middle, high = np.unpackbits(fixed.planes[:, slab].reshape(3, -1), 1, None, "little")
        ranks = low + middle * np.uint8(2) + high * np.uint8(4)
        escapes = np.flatnonzero(ranks == ESCAPE)
        counts = _per_tile(escapes, slab.stop - slab.start)
        _require(np.array_equal((counts + 1) // 2, np.diff(nibble_edges)))
        packed = stream[nibble_edges[0] : nibble_edges[-1]]
        padding = 2 * (nibble_edges[1:] - nibble_edges[0])[counts % 2 == 1] - 1
        nibbles = np.delete(np.stack([packed & 15, packed >> 4], 1), padding)
        ranks[escapes] = nibbles + ESCAPE
        rares = escapes[nibbles == RARE - ESCAPE]
        _require(np.array_equal(_per_tile(rares, len(counts)), np.diff(rare_edges)))
        exponents = _look_up(table, ranks).astype(np.uint16)
        exponents[rares] = stream[rare_edges[0] : rare_edges[-1]]
        fractions = fixed.fractions[slab].astype(np.uint16) * np.uint16(0x101) & 0x807F
        values[slab] = fractions | exponents.reshape(-1, TILE) << 7
    kv[values.nbytes :] = fixed.tail


def _rank(values: np.ndarray, table: np.ndarray) -> bytes:
    """Fill `table` from a sample, and give the rank of every exponent."""
    seen = np.bincount(values[_SAMPLE % len(values)] >> 7 & 255, minlength=256)
    order = np.argsort(-seen, kind="stable")
    table[:RARE], table[RARE:] = order[:RARE], 0
    return np.minimum(np.argsort(order), RARE).astype(np.uint8).tobytes()


def _look_up(table: bytes, indices: np.ndarray) -> np.ndarray:
    # Several times faster than indexing, which widens every index to 64 bits.
    return np.frombuffer(indices.tobytes().translate(table), np.uint8)


def _tiles(kv: np.ndarray) -> np.ndarray:
    return kv[: len(kv) - len(kv) % TILE_BYTES].view("<u2").reshape(-1, TILE)


def _slabs(tiles: int) -> Iterator[slice]:
    return (slice(first, min(first + SLAB, tiles)) for first in range(0, tiles, SLAB))


def _per_tile(places: np.ndarray, tiles: int) -> np.ndarray:
    return np.diff(np.searchsorted(places, np.arange(tiles + 1) * TILE))


def _require(sound: bool | np.bool_) -> None:
    if not sound:
        raise Malformed("the offsets in its compressed KV do not match the codes")
