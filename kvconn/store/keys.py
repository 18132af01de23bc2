"""How KV is cut into entries, and the key of each entry.

A prompt is cut into chunks of 256 tokens, and each chunk has a hash that covers the whole prompt up
to its end. A cache is cut into head shards, each of which is one KV head across the layers. Tensor
parallelism never splits a head, so engines of any TP size have the same shards. An entry holds one
chunk of one head shard, and its key is the hash of the two.

Sliding windows and recurrent states cannot be cut into chunks, since a model can continue from them
at only one position. They are stored whole at such a position, which is called a checkpoint.

Stored data depends on every hash in this file. docs/format.md specifies them.
"""

import copy
import hashlib
import json
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kvconn.cache.groups import UniformGroup, uniform_groups
from kvconn.cache.identity import pack_tokens
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.spec import CacheSpec, LayerSpec, ceil_div

CHUNK_TOKENS = 256

# A prompt's last chunk is cut to a multiple of this, so that a lookup can try every length.
TAIL_STEP = 16

# A store evicts the entry with the oldest access time first. A chunk is of no use without those
# before it, so each is recorded as this much older than the one before.
ACCESS_STEP_NS = 1000

_PACKED_TOKEN_BYTES = 4

# An extra key is a position, and something besides tokens that the KV depends on from there on,
# such as an image. The public interface calls them marks.
ExtraKeys = Sequence[tuple[int, bytes]]


class HeadShard(NamedTuple):
    """One KV head across a uniform group's layers, which for most models are all the layers.

    Layers that differ in their number of heads are in different shards. cache/groups.py explains
    uniform groups and rows.
    """

    digest: bytes  # The same on every engine that holds this head in this format.
    slices: tuple[HeadSlice, ...]  # One for each layer, in the order of their names.
    token_bytes: int  # The size of one row.
    uniform_group: UniformGroup

    @property
    def full_attention(self) -> bool:
        """Whether the shard is stored in chunks. If not, it is stored in checkpoints."""
        return self.uniform_group.group.full_attention


def head_shards(cache: CacheSpec) -> list[HeadShard]:
    """Return the shards of a rank's cache, leaving out the groups that are not stored."""
    shards = []
    for uniform_group in uniform_groups(cache):
        if uniform_group.group.stored:
            shards += _shards_of_group(uniform_group)
    return shards


def _shards_of_group(uniform_group: UniformGroup) -> list[HeadShard]:
    layers_by_head: dict[tuple[int, int], list[LayerSpec]] = defaultdict(list)
    for layer in sorted(uniform_group.cache.layers, key=lambda layer: layer.name):
        for head in range(layer.first_head, layer.first_head + layer.heads):
            layers_by_head[layer.total_heads, head].append(layer)
    return [
        HeadShard(
            digest=_shard_digest(total_heads, head, layers),
            slices=tuple(HeadSlice(layer.name, head, 1) for layer in layers),
            token_bytes=sum(layer.head_bytes for layer in layers),
            uniform_group=uniform_group,
        )
        for (total_heads, head), layers in sorted(layers_by_head.items())
    ]


def _shard_digest(total_heads: int, head: int, layers: list[LayerSpec]) -> bytes:
    formats = []
    for layer in layers:
        widths = [field.width for field in layer.fields]
        formats.append([layer.name, layer.kind, layer.dtype, layer.scales, widths])
    return hashlib.sha256(json.dumps([total_heads, head, formats]).encode()).digest()


class Checkpoint(NamedTuple):
    """A position in a prompt at which its sliding windows and recurrent states are stored."""

    position: int
    hash: bytes  # The hash of the prompt cut at that position.
    access_time: int


class Prefix(NamedTuple):
    """The first `tokens` of a prompt, as the hash of each chunk. It is plain data."""

    tokens: int
    hashes: tuple[bytes, ...]
    access_time: int  # When the prompt was looked up, in nanoseconds of the wall clock.
    checkpoint: Checkpoint | None = None

    def key(self, chunk: int, shard_digest: bytes) -> bytes:
        return hashlib.sha256(self.hashes[chunk] + shard_digest).digest()

    def chunk_access_time(self, chunk: int) -> int:
        return self.access_time - chunk * ACCESS_STEP_NS


def root_hash(model: bytes, namespace: str, epoch: bytes, context: bytes) -> bytes:
    """Hash everything that all of a prompt's KV depends on, apart from its tokens."""
    fields = [model, namespace.encode(errors="surrogatepass"), epoch, context]
    digests = b"".join(hashlib.sha256(field).digest() for field in fields)
    return hashlib.sha256(b"kvconn store 1" + digests).digest()


class HashChain:
    """The chunk hashes of one prompt. It never changes, so threads may share it.

    A chunk's hash covers the root, and every token and extra key up to the chunk's end.
    """

    def __init__(
        self, root: bytes, tokens: Sequence[int], extra_keys: ExtraKeys, access_time: int
    ) -> None:
        self.tokens = len(tokens)
        self._packed_tokens = pack_tokens(tokens)
        self._access_time = access_time
        if not all(0 <= position < len(tokens) for position, _ in extra_keys):
            raise ValueError(f"a mark lies outside the prompt's {len(tokens)} tokens")
        self._extra_digests = sorted(
            (position, hashlib.sha256(extra_key).digest()) for position, extra_key in extra_keys
        )
        self._hashes = [root]  # The root, and then the hash of each whole chunk.
        self._hash_new_chunks()

    def extended(self, tokens: Sequence[int]) -> "HashChain":
        """Return the chain of this prompt followed by `tokens`."""
        chain = copy.copy(self)
        chain.tokens += len(tokens)
        chain._packed_tokens = self._packed_tokens + pack_tokens(tokens)
        chain._hashes = list(self._hashes)
        chain._hash_new_chunks()
        return chain

    def prefix(self, tokens: int) -> Prefix:
        whole_chunks = tokens // CHUNK_TOKENS
        hashes = self._hashes[1 : whole_chunks + 1]
        if tokens % CHUNK_TOKENS:
            hashes.append(self._hash_up_to(tokens))
        return Prefix(tokens, tuple(hashes), self._access_time)

    def checkpoint(self, position: int) -> Checkpoint:
        # A checkpoint needs every chunk before it, so it should be evicted ahead of them.
        age = ceil_div(position, CHUNK_TOKENS) * ACCESS_STEP_NS
        return Checkpoint(position, self._hash_up_to(position), self._access_time - age)

    def prompt_hash(self) -> bytes:
        """Return a hash that covers the whole prompt. It is empty if the prompt is."""
        return self._hash_up_to(self.tokens) if self.tokens else b""

    def _hash_new_chunks(self) -> None:
        for stop in range(len(self._hashes) * CHUNK_TOKENS, self.tokens + 1, CHUNK_TOKENS):
            self._hashes.append(self._hash_up_to(stop))

    def _hash_up_to(self, stop: int) -> bytes:
        """Return the hash of the last chunk that the prompt would have if it ended at `stop`."""
        chunk = (stop - 1) // CHUNK_TOKENS
        start = chunk * CHUNK_TOKENS
        hasher = hashlib.sha256(self._hashes[chunk] + struct.pack("<I", stop - start))
        hasher.update(self._packed_tokens[_PACKED_TOKEN_BYTES * start : _PACKED_TOKEN_BYTES * stop])
        for position, digest in self._extra_digests:
            if start <= position < stop:
                hasher.update(struct.pack("<I", position) + digest)
        return hasher.digest()


class EntryRef(NamedTuple):
    """An entry's key, and which rows of its head shard it holds.

    A row is a token, or a slice of a page that moves only whole.
    """

    key: bytes
    access_time: int
    number: int  # Its place among the shard's entries for this prompt or checkpoint.
    first_row: int
    stop_row: int


def rows_per_entry(shard: HeadShard) -> int:
    """Return the rows in a full entry. The last entry of a prompt or checkpoint may have fewer."""
    if not shard.full_attention:
        return CHUNK_TOKENS
    page_span = shard.uniform_group.cache.layers[0].page_span
    if page_span and CHUNK_TOKENS % page_span:
        raise ValueError(
            f"a store cannot cut pages of {page_span} tokens; "
            f"use a block size that divides {CHUNK_TOKENS}"
        )
    _, rows = shard.uniform_group.rows(0, CHUNK_TOKENS)
    return rows


def chunk_entries(prefix: Prefix, shards: Sequence[HeadShard], chunks: range) -> list[EntryRef]:
    """Return the entries for some chunks, in order, of full-attention shards of the same layers."""
    entry_rows = rows_per_entry(shards[0])
    _, prefix_rows = shards[0].uniform_group.rows(0, prefix.tokens)
    entries = []
    for chunk in chunks:
        access_time = prefix.chunk_access_time(chunk)
        first_row = chunk * entry_rows
        stop_row = min(first_row + entry_rows, prefix_rows)
        for shard in shards:
            key = prefix.key(chunk, shard.digest)
            entries.append(EntryRef(key, access_time, chunk, first_row, stop_row))
    return entries


def checkpoint_entries(
    checkpoint: Checkpoint, shard: HeadShard, limit: int | None = None
) -> list[EntryRef]:
    """Return the entries of a window's or a state's shard at a checkpoint, or the first `limit`."""
    start, stop = shard.uniform_group.rows(0, checkpoint.position)
    first_rows = range(start, stop, CHUNK_TOKENS)[:limit]
    entries = []
    for number, first_row in enumerate(first_rows):
        stop_row = min(first_row + CHUNK_TOKENS, stop)
        packed_rows = struct.pack("<II", first_row, stop_row)
        key = hashlib.sha256(checkpoint.hash + shard.digest + packed_rows).digest()
        entries.append(EntryRef(key, checkpoint.access_time, number, first_row, stop_row))
    return entries
