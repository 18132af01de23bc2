"""How a store cuts a cache: by head, since no tensor-parallel split goes through one."""

import hashlib
import json
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kvconn.cache.groups import UniformGroup, uniform_groups
from kvconn.cache.identity import pack_tokens
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.spec import CacheSpec, LayerSpec


class HeadShard(NamedTuple):
    """One head of all of a track's layers that have as many heads, in the order of their names."""

    digest: bytes
    slices: tuple[HeadSlice, ...]
    token_bytes: int  # of one row
    uniform_group: UniformGroup


def head_shards(cache: CacheSpec) -> list[HeadShard]:
    return [part for track in uniform_groups(cache) if track.group.stored for part in _parts(track)]


def _parts(track: UniformGroup) -> list[HeadShard]:
    heads: dict[tuple[int, int], list[LayerSpec]] = defaultdict(list)
    for layer in sorted(track.cache.layers, key=lambda layer: layer.name):
        for head in range(layer.first_head, layer.first_head + layer.heads):
            heads[layer.total_heads, head].append(layer)
    return [
        HeadShard(
            _digest(total, head, layers),
            tuple(HeadSlice(layer.name, head, 1) for layer in layers),
            sum(layer.head_bytes for layer in layers),
            track,
        )
        for (total, head), layers in sorted(heads.items())
    ]


def _digest(total: int, head: int, layers: list[LayerSpec]) -> bytes:
    formats = [(x.name, x.kind, x.dtype, x.scales, [f.width for f in x.fields]) for x in layers]
    return hashlib.sha256(json.dumps([total, head, formats]).encode()).digest()


CHUNK_TOKENS = 256
TAIL_STEP = 16  # a last, shorter chunk is cut to a multiple of this, so that a lookup can guess it
STAMP_STEP_NS = 1000

Marks = Sequence[tuple[int, bytes]]


class Checkpoint(NamedTuple):
    """A position from which windows and states can go on."""

    position: int
    hash: bytes
    stamp: int


class Prefix(NamedTuple):
    """The first `tokens` of a prompt, as a link for each chunk."""

    tokens: int
    hashes: tuple[bytes, ...]
    stamp: int
    checkpoint: Checkpoint | None = None

    def key(self, chunk: int, part: bytes) -> bytes:
        return hashlib.sha256(self.hashes[chunk] + part).digest()

    def chunk_stamp(self, chunk: int) -> int:
        """A chunk is of no use without those before it, so it passes for older than they are."""
        return self.stamp - chunk * STAMP_STEP_NS


class HashChain:
    """A chunk's link covers the root, and every token and mark up to the chunk's end."""

    def __init__(self, root: bytes, tokens: Sequence[int], marks: Marks, stamp: int) -> None:
        self.tokens, self._packed, self._stamp = len(tokens), pack_tokens(tokens), stamp
        if not all(0 <= position < len(tokens) for position, _ in marks):
            raise ValueError(f"a mark lies outside the prompt's {len(tokens)} tokens")
        self._marks = sorted((position, hashlib.sha256(mark).digest()) for position, mark in marks)
        self._links = [root]
        for stop in range(CHUNK_TOKENS, self.tokens + 1, CHUNK_TOKENS):
            self._links.append(self._link(stop))

    def prefix(self, tokens: int) -> Prefix:
        links = self._links[1 : tokens // CHUNK_TOKENS + 1]
        if tokens % CHUNK_TOKENS:
            links.append(self._link(tokens))
        return Prefix(tokens, tuple(links), self._stamp)

    def checkpoint(self, position: int) -> Checkpoint:
        age = -(-position // CHUNK_TOKENS) * STAMP_STEP_NS
        return Checkpoint(position, self._link(position), self._stamp - age)

    def _link(self, stop: int) -> bytes:
        chunk = (stop - 1) // CHUNK_TOKENS
        start = chunk * CHUNK_TOKENS
        link = hashlib.sha256(self._links[chunk] + struct.pack("<I", stop - start))
        link.update(self._packed[4 * start : 4 * stop])
        for position, mark in self._marks:
            if start <= position < stop:
                link.update(struct.pack("<I", position) + mark)
        return link.digest()


def root_hash(model: bytes, namespace: str, epoch: bytes, context: bytes) -> bytes:
    fields = model, namespace.encode(errors="surrogatepass"), epoch, context
    digests = b"".join(hashlib.sha256(field).digest() for field in fields)
    return hashlib.sha256(b"kvconn store 1" + digests).digest()


class EntryRef(NamedTuple):
    key: bytes
    stamp: int
    number: int  # among its part's
    first: int  # row
    stop: int


def entry_rows(part: HeadShard) -> int:
    """Of all but the last."""
    if not part.uniform_group.group.full_attention:
        return CHUNK_TOKENS
    span = part.uniform_group.cache.layers[0].page_span
    if span and CHUNK_TOKENS % span:
        raise ValueError(
            f"a store cannot cut pages of {span} tokens; "
            f"use a block size that divides {CHUNK_TOKENS}"
        )
    return part.uniform_group.rows(0, CHUNK_TOKENS)[1]


def chunk_entries(prefix: Prefix, part: HeadShard, chunks: range) -> list[EntryRef]:
    step, last = entry_rows(part), part.uniform_group.rows(0, prefix.tokens)[1]
    return [
        EntryRef(
            prefix.key(c, part.digest),
            prefix.chunk_stamp(c),
            c,
            c * step,
            min(c * step + step, last),
        )
        for c in chunks
    ]


def checkpoint_entries(
    checkpoint: Checkpoint, part: HeadShard, most: int | None = None
) -> list[EntryRef]:
    start, stop = part.uniform_group.rows(0, checkpoint.position)
    pieces = []
    for number, first in enumerate(range(start, stop, CHUNK_TOKENS)[:most]):
        rows = first, min(first + CHUNK_TOKENS, stop)
        key = hashlib.sha256(checkpoint.hash + part.digest + struct.pack("<II", *rows)).digest()
        pieces.append(EntryRef(key, checkpoint.stamp, number, *rows))
    return pieces
