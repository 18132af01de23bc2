"""One socket of the tcp transport, and the chunks that cross it.

The prefiller answers each ReadRequest with the chunks of its rows, in one of two forms:

    Uncompressed    the chunk's bytes, and then a ChunkTrailer
    Compressed      a ChunkHeader, and then the bytes that it announces

The copy that reads the prefiller's cache and the copy that writes the decoder's each add up the
chunk's checksum, so a match covers the whole way from one cache to the other.
"""

import mmap
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import xxhash

from kvconn.cache.groups import SlicesByPair
from kvconn.cache.plan import Blocks, Checksum
from kvconn.cache.slots import slot_rows, token_bytes
from kvconn.cache.spec import CacheSpec, ceil_div
from kvconn.copy.checksum import RESULT_BYTES
from kvconn.copy.codec.format import possible
from kvconn.copy.memory import create_private_memory
from kvconn.errors import Cause, TransferError
from kvconn.handoff.transports.base import HandshakeReply
from kvconn.handoff.transports.ring import (
    CheckedRead,
    Chunk,
    ReadRequest,
    Ring,
    packed_rings,
    receive_reads,
)
from kvconn.handoff.transports.tcp.compression import Compressor
from kvconn.net import wire
from kvconn.net.connection import Connection
from kvconn.rank import Rank

GPU_SLOTS = 2  # While one slot is on the wire, the GPU fills or drains the other.
CPU_SLOTS = 1  # One thread both copies and sends, so a second slot would gain nothing.


@wire.message("Sent")
class ChunkTrailer(NamedTuple):
    """Follows the bytes of each chunk of an uncompressed read."""

    checksum: int


@wire.message("Coming")
class ChunkHeader(NamedTuple):
    """Goes before each chunk of a read that asked for compression."""

    checksum: int  # This is of the KV, and not of the bytes that follow.
    stored: int  # How many bytes follow. A chunk that did not shrink is sent as it is.


class Stream:
    """One end of one socket, and its slots of pinned host memory. One thread uses it at a time.

    The prefiller calls `serve`, and the decoder calls `fetch`. Each slot ends with the few bytes in
    which a copy adds up its checksum. The memory stays pinned until `stack` closes.
    """

    def __init__(
        self,
        rank: Rank,
        compressor: Compressor | None,
        connection: Connection,
        pairs: SlicesByPair,
        terms: HandshakeReply,
        stack: ExitStack,
    ) -> None:
        self.connection = connection
        self._pairs = pairs
        self._terms = terms
        self._compressor = compressor if terms.codec_bytes else None
        self._codec_rings: dict[int, Ring] = {}  # By group pair. Each is made when first needed.

        slot_count = CPU_SLOTS if rank.cache.device == "cpu" else GPU_SLOTS
        stride = _slot_stride(rank.cache, pairs, terms.slot_bytes)
        size = slot_count * stride
        memory = create_private_memory(size, hide_from_forks=True, prefault=True)
        self._memory = np.frombuffer(memory, np.uint8).reshape(slot_count, stride)
        self._checksums = self._memory[:, -RESULT_BYTES:].view(np.uint64)
        stack.callback(self._free_memory)  # The stack runs this after it has unpinned the memory.
        base = stack.enter_context(rank.copier.pin(self._memory.ctypes.data, size))
        self._slot_addresses = range(base, base + size, stride)
        self.rings = packed_rings(
            rank, pairs, "cpu", self._slot_addresses, terms.slot_bytes, self._begin_checksum
        )

    def serve(self) -> None:
        """Answer reads until the decoder hangs up."""
        for read in receive_reads(self.connection, self.rings):
            if read.compress:
                self._send_compressed(read)
            else:
                self._send(read)

    def fetch(self, request: ReadRequest, dest: Blocks | None) -> int:
        """Read rows into the blocks `dest`, and return how many bytes of them crossed the wire."""
        self.connection.send(request)
        if request.compress:
            return self._receive_compressed(request, dest)
        return self._receive(request, dest)

    def _send(self, read: CheckedRead) -> None:
        def send_chunk(chunk: Chunk) -> None:
            self.connection.write(self._bytes_of(chunk))
            self.connection.send(ChunkTrailer(self._checksum_of(chunk)))

        # A slot is free as soon as its chunk is written to the socket, so there is no waiting.
        self.rings[read.pair].fill(
            read.blocks, read.start, read.stop, wait_drained=lambda: None, filled=send_chunk
        )

    def _receive(self, request: ReadRequest, dest: Blocks | None) -> int:
        expected: dict[Chunk, int] = {}

        def receive_chunk(chunk: Chunk) -> None:
            self.connection.read_into(self._bytes_of(chunk))
            expected[chunk] = self.connection.receive(ChunkTrailer).checksum

        def check_chunk(chunk: Chunk) -> None:
            # A chunk that is dropped is never copied, so nothing has added up its checksum.
            if dest is not None:
                _compare_checksums(self._checksum_of(chunk), expected.pop(chunk))

        ring = self.rings[request.pair]
        ring.drain(
            dest, request.start, request.stop, wait_filled=receive_chunk, drained=check_chunk
        )
        return (request.stop - request.start) * ring.token_bytes

    def _send_compressed(self, read: CheckedRead) -> None:
        # Only the first slot is used. On a network slow enough for compression, the socket's
        # buffer keeps the wire busy while the next chunk is compressed.
        compressor, ring = self._codec_for(read.pair)
        for chunk in ring.chunks(read.start, read.stop):
            span = (self._memory.ctypes.data, chunk.size)
            checksum, stored = compressor.gather(ring.gather(read.blocks, chunk), span)
            self.connection.send(ChunkHeader(checksum, stored))
            self.connection.write(self._memory[0, :stored].data)

    def _receive_compressed(self, request: ReadRequest, dest: Blocks | None) -> int:
        compressor, ring = self._codec_for(request.pair)
        received = 0
        for chunk in ring.chunks(request.start, request.stop):
            header = self.connection.receive(ChunkHeader)
            stored = header.stored
            if stored != chunk.size and not possible(chunk.size, stored):
                raise TransferError(f"the prefiller would send {stored} bytes for {chunk.size}")
            self.connection.read_into(self._memory[0, :stored].data)
            span = (self._memory.ctypes.data, chunk.size)
            checksum = compressor.scatter(ring.scatter(dest, chunk), span, stored)
            _compare_checksums(checksum, header.checksum)
            received += stored
        return received

    def _codec_for(self, pair: int) -> tuple[Compressor, Ring]:
        compressor = self._compressor
        if compressor is None:
            raise TransferError("the decoder asked for compression, which was not agreed on")
        if pair not in self._codec_rings:
            self._codec_rings[pair] = compressor.ring(self._pairs[pair], self._terms.codec_bytes)
        return compressor, self._codec_rings[pair]

    def _bytes_of(self, chunk: Chunk) -> memoryview:
        return self._memory[chunk.slot, : chunk.size].data

    def _begin_checksum(self, chunk: Chunk) -> Checksum | None:
        if self._terms.xxh3:
            return None
        self._checksums[chunk.slot] = 0
        address = self._slot_addresses[chunk.slot]
        slot_end = address + self._slot_addresses.step
        return Checksum(address, chunk.size, result=slot_end - RESULT_BYTES)

    def _checksum_of(self, chunk: Chunk) -> int:
        """Return the checksum of a chunk whose copy has ended."""
        if self._terms.xxh3:
            return xxhash.xxh3_64_intdigest(self._bytes_of(chunk))
        return int(self._checksums[chunk.slot].sum())

    def _free_memory(self) -> None:
        # The rings refer back to this object, so the memory would otherwise wait for the cycle
        # collector.
        del self._memory
        del self._checksums


def _slot_stride(cache: CacheSpec, pairs: SlicesByPair, slot_bytes: int) -> int:
    """Return the size of a slot: whole pages that hold any pair's chunk and its checksum."""
    rows_by_pair = slot_rows(cache, pairs, slot_bytes)
    largest_chunk = max(
        rows * token_bytes(cache, slices) for slices, rows in zip(pairs, rows_by_pair, strict=True)
    )
    return ceil_div(largest_chunk + RESULT_BYTES, mmap.PAGESIZE) * mmap.PAGESIZE


def _compare_checksums(ours: int, theirs: int) -> None:
    if ours != theirs:
        raise TransferError(
            "the bytes were damaged on the way: a checksum differs", cause=Cause.DAMAGED
        )
