"""Which rows of a part each entry holds.

A part that keeps all of a prompt has an entry for each chunk. A window or a state is stored only
at a point, as all that is needed to go on from there. See docs/format.md.
"""

import hashlib
import struct
from typing import NamedTuple

from kvconn.cache.parts import Part
from kvconn.protocol.chains import CHUNK_TOKENS, Point, Prefix


class Piece(NamedTuple):
    key: bytes
    stamp: int
    number: int  # among its part's
    first: int  # row
    stop: int


def piece_rows(part: Part) -> int:
    """Of all but the last."""
    if not part.track.group.keeps_all:
        return CHUNK_TOKENS
    span = part.track.cache.layers[0].page_span
    if span and CHUNK_TOKENS % span:
        raise ValueError(
            f"a store cannot cut pages of {span} tokens; "
            f"use a block size that divides {CHUNK_TOKENS}"
        )
    return part.track.rows(0, CHUNK_TOKENS)[1]


def chunk_pieces(prefix: Prefix, part: Part, chunks: range) -> list[Piece]:
    step, last = piece_rows(part), part.track.rows(0, prefix.tokens)[1]
    return [
        Piece(
            prefix.key(c, part.digest),
            prefix.chunk_stamp(c),
            c,
            c * step,
            min(c * step + step, last),
        )
        for c in chunks
    ]


def point_pieces(point: Point, part: Part, most: int | None = None) -> list[Piece]:
    start, stop = part.track.rows(0, point.position)
    pieces = []
    for number, first in enumerate(range(start, stop, CHUNK_TOKENS)[:most]):
        rows = first, min(first + CHUNK_TOKENS, stop)
        key = hashlib.sha256(point.link + part.digest + struct.pack("<II", *rows)).digest()
        pieces.append(Piece(key, point.stamp, number, *rows))
    return pieces
