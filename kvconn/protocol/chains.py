"""The keys of a prompt in a store. Stored data depends on every hash here: see docs/format.md."""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

from kvconn.protocol.tickets import pack_tokens

CHUNK_TOKENS = 256
TAIL_STEP = 16  # a last, shorter chunk is cut to a multiple of this, so that a lookup can guess it
STAMP_STEP_NS = 1000

Marks = Sequence[tuple[int, bytes]]


class Point(NamedTuple):
    """A position from which windows and states can go on."""

    position: int
    link: bytes
    stamp: int


class Prefix(NamedTuple):
    """The first `tokens` of a prompt, as a link for each chunk."""

    tokens: int
    links: tuple[bytes, ...]
    stamp: int
    point: Point | None = None

    def key(self, chunk: int, part: bytes) -> bytes:
        return hashlib.sha256(self.links[chunk] + part).digest()

    def chunk_stamp(self, chunk: int) -> int:
        """A chunk is of no use without those before it, so it passes for older than they are."""
        return self.stamp - chunk * STAMP_STEP_NS


class Chain:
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

    def point(self, position: int) -> Point:
        age = -(-position // CHUNK_TOKENS) * STAMP_STEP_NS
        return Point(position, self._link(position), self._stamp - age)

    def _link(self, stop: int) -> bytes:
        chunk = (stop - 1) // CHUNK_TOKENS
        start = chunk * CHUNK_TOKENS
        link = hashlib.sha256(self._links[chunk] + struct.pack("<I", stop - start))
        link.update(self._packed[4 * start : 4 * stop])
        for position, mark in self._marks:
            if start <= position < stop:
                link.update(struct.pack("<I", position) + mark)
        return link.digest()


def root_link(model: bytes, namespace: str, epoch: bytes, context: bytes) -> bytes:
    fields = model, namespace.encode(errors="surrogatepass"), epoch, context
    digests = b"".join(hashlib.sha256(field).digest() for field in fields)
    return hashlib.sha256(b"kvconn store 1" + digests).digest()
