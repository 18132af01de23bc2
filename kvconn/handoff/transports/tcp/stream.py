"""One socket, with two pinned slots at an end that is a GPU, and one at a CPU.

While one slot is on the wire, the GPU fills or empties the other. The copy that reads the
prefiller's cache and the one that writes the decoder's each work out the chunk's checksum.
"""

import contextlib
import mmap
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import xxhash

from kvconn.cache.groups import SlicesByPair
from kvconn.cache.plan import Blocks, Checksum
from kvconn.cache.slots import packed_slots, slot_rows, token_bytes
from kvconn.copy.checksum import RESULT_BYTES
from kvconn.copy.codec.format import possible
from kvconn.errors import TransferError
from kvconn.handoff.transports.base import HandshakeReply
from kvconn.handoff.transports.ring import Chunk, ReadRequest, Ring, checked
from kvconn.handoff.transports.tcp.compression import Compressor
from kvconn.net import wire
from kvconn.net.connection import Connection
from kvconn.rank import Rank

SLOTS = 2
DAMAGED = "the bytes were damaged on the way: a checksum differs"


@wire.message("Sent")
class ChunkTrailer(NamedTuple):
    """Follows the bytes of each chunk."""

    checksum: int


@wire.message("Coming")
class ChunkHeader(NamedTuple):
    """Goes before each chunk of a read that asked for compression."""

    checksum: int  # of the KV
    stored: int  # the bytes that follow: the KV's own number if it is raw


class Stream:
    """One end of one socket. Its memory stays pinned until `stack` closes."""

    def __init__(
        self,
        rank: Rank,
        compressor: Compressor | None,
        link: Connection,
        legs: SlicesByPair,
        terms: HandshakeReply,
        stack: ExitStack,
    ) -> None:
        self.link, self._legs, self._hashed = link, legs, terms.hashed
        self._compressor = compressor if terms.codec_bytes else None
        self._codec_rows = slot_rows(rank.cache, legs, terms.codec_bytes)
        self._codec_rings: dict[int, Ring] = {}
        shapes = list(zip(legs, slot_rows(rank.cache, legs, terms.slot_bytes), strict=True))
        stride = max(rows * token_bytes(rank.cache, s) for s, rows in shapes) + RESULT_BYTES
        stride += -stride % mmap.PAGESIZE
        slots = 1 if rank.cache.device == "cpu" else SLOTS  # one thread copies and sends in turn
        self._memory = _private_memory(slots * stride).reshape(slots, stride)
        self._results = self._memory[:, -RESULT_BYTES:].view(np.uint64)
        stack.callback(self._free)  # only after it is unpinned
        base = stack.enter_context(rank.copier.pin(self._memory.ctypes.data, slots * stride))
        self._slots = range(base, base + slots * stride, stride)
        self.rings = [
            Ring(rank, s, packed_slots(rank.cache, s, "cpu", self._slots, rows), self._begin_sum)
            for s, rows in shapes
        ]

    def serve(self) -> None:
        """Answer reads until the decoder hangs up."""
        while self.link.wait():
            read = self.link.receive(ReadRequest)
            ring, blocks, start, stop = checked(read, self.rings)
            if read.compress:
                self._send_compressed(read.pair, blocks, start, stop)
            else:
                self._send(ring, blocks, start, stop)

    def fetch(self, read: ReadRequest, dest: Blocks | None) -> int:
        """The bytes that crossed the link."""
        self.link.send(read)
        receive = self._receive_compressed if read.compress else self._receive
        return receive(read.pair, dest, read.start, read.stop)

    def _send(self, ring: Ring, blocks: Blocks, start: int, stop: int) -> None:
        def filled(chunk: Chunk) -> None:
            self.link.write(self._bytes(chunk))
            self.link.send(ChunkTrailer(self._checksum(chunk)))

        ring.fill(blocks, start, stop, lambda: None, filled)

    def _receive(self, leg: int, dest: Blocks | None, start: int, stop: int) -> int:
        expected = {}

        def wait_filled(chunk: Chunk) -> None:
            self.link.read_into(self._bytes(chunk))
            expected[chunk] = self.link.receive(ChunkTrailer).checksum

        def drained(chunk: Chunk) -> None:
            if dest is not None and expected.pop(chunk) != self._checksum(chunk):
                raise TransferError(DAMAGED)

        self.rings[leg].drain(dest, start, stop, wait_filled, drained)
        return (stop - start) * self.rings[leg].token_bytes

    def _send_compressed(self, leg: int, blocks: Blocks, start: int, stop: int) -> None:
        """One slot will do: on a link this slow, the socket's buffer outlasts a chunk's turn."""
        compressor, ring = self._codec(leg)
        for chunk in ring.chunks(start, stop):
            span = self._memory.ctypes.data, chunk.size
            coming = ChunkHeader(*compressor.gather(ring.gather(blocks, chunk), span))
            self.link.send(coming)
            self.link.write(self._memory[0, : coming.stored])

    def _receive_compressed(self, leg: int, dest: Blocks | None, start: int, stop: int) -> int:
        (compressor, ring), sent = self._codec(leg), 0
        for chunk in ring.chunks(start, stop):
            expected, stored = self.link.receive(ChunkHeader)
            if stored != chunk.size and not possible(chunk.size, stored):
                raise TransferError(f"the prefiller would send {stored} bytes for {chunk.size}")
            self.link.read_into(self._memory[0, :stored])
            span = self._memory.ctypes.data, chunk.size
            if compressor.scatter(ring.scatter(dest, chunk), span, stored) != expected:
                raise TransferError(DAMAGED)
            sent += stored
        return sent

    def _codec(self, leg: int) -> tuple[Compressor, Ring]:
        if not self._compressor:
            raise TransferError("the decoder asked for compression, which was not agreed on")
        if leg not in self._codec_rings:
            self._codec_rings[leg] = self._compressor.ring(self._legs[leg], self._codec_rows[leg])
        return self._compressor, self._codec_rings[leg]

    def _free(self) -> None:
        del self._memory, self._results

    def _bytes(self, chunk: Chunk) -> np.ndarray:
        return self._memory[chunk.slot, : chunk.size]

    def _begin_sum(self, chunk: Chunk) -> Checksum | None:
        if self._hashed:
            return None
        self._results[chunk.slot] = 0
        address = self._slots[chunk.slot]
        result = address + self._slots.step - RESULT_BYTES
        return Checksum(address, chunk.size, result)

    def _checksum(self, chunk: Chunk) -> int:
        if self._hashed:
            return xxhash.xxh3_64_intdigest(self._bytes(chunk).data)
        return int(self._results[chunk.slot].sum())


def _private_memory(size: int) -> np.ndarray:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    for advice in mmap.MADV_DONTFORK, mmap.MADV_HUGEPAGE:
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    array = np.frombuffer(memory, np.uint8)
    array[:: mmap.PAGESIZE] = 0
    return array
