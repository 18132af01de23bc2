"""One socket of the tcp transport, and the chunks that cross it.

The prefiller answers each ReadRequest with the chunks of its rows, in one of two forms:

    Uncompressed    the chunk's bytes, and then a ChunkTrailer
    Compressed      a ChunkHeader, and then the bytes that it announces

The copy that reads the prefiller's cache and the copy that writes the decoder's each add up the
chunk's checksum, so a match covers the whole way from one cache to the other.
"""

import select
from typing import NamedTuple

from kvconn.cache.groups import SlicesByPair, uniform_group_of
from kvconn.cache.plan import Blocks
from kvconn.cache.slots import slot_rows, token_bytes
from kvconn.copy.codec.format import possible
from kvconn.errors import Cause, TransferError
from kvconn.handoff.transports.base import HandshakeReply
from kvconn.handoff.transports.ring import CheckedRead, Chunk, ReadRequest, Ring, receive_read
from kvconn.handoff.transports.tcp.buffers import Buffer, BufferPool
from kvconn.handoff.transports.tcp.compression import Compressor
from kvconn.net import wire
from kvconn.net.connection import Connection
from kvconn.net.serving import IDLE, ServedConnection, Serving, in_turns
from kvconn.rank import Rank

SMALL_READ_BYTES = 1 << 20  # Up to this size a read takes a small buffer, which is quick to pin.
SOCKET_BUFFER_BYTES = 16 << 10  # Any socket takes this much without waiting for the peer.


@wire.message("Sent")
class ChunkTrailer(NamedTuple):
    """Follows the bytes of each chunk of an uncompressed read."""

    checksum: int


@wire.message("Coming")
class ChunkHeader(NamedTuple):
    """Goes before each chunk of a read that asked for compression."""

    checksum: int  # This is of the KV, and not of the bytes that follow.
    stored: int  # How many bytes follow. A chunk that did not shrink is sent as it is.


class Shared(NamedTuple):
    """What all of a rank's sockets share."""

    rank: Rank
    buffers: BufferPool
    compressor: Compressor | None


class _End:
    """One end of one socket: how it cuts a read into chunks. It holds no buffer between reads."""

    def __init__(self, shared: Shared, pairs: SlicesByPair, terms: HandshakeReply) -> None:
        cache = shared.rank.cache
        slot_rows(cache, pairs, terms.slot_bytes)  # This raises if a peer chose bad heads.
        self._buffers = shared.buffers
        self._compressor = shared.compressor if terms.codec_bytes else None
        self._pairs = pairs
        self.terms = terms
        self.row_bytes = [token_bytes(cache, slices) for slices in pairs]

    def _slot_bytes(self, pair: int, rows: int) -> int:
        """Return the size of slot for a read. A small one is a single chunk with either size."""
        slot_bytes = self.terms.slot_bytes
        if rows * self.row_bytes[pair] <= SMALL_READ_BYTES:
            slot_bytes = min(slot_bytes, SMALL_READ_BYTES)
        return max(slot_bytes, self.row_bytes[pair])

    def _codec_for(self, pair: int) -> tuple[Compressor, Ring]:
        compressor = self._compressor
        if compressor is None:
            raise TransferError("the decoder asked for compression, which was not agreed on")
        return compressor, compressor.ring(self._pairs[pair], self.terms.codec_bytes)


class Receiver(_End):
    """The decoder's end of a socket. One thread uses it at a time."""

    def __init__(
        self, shared: Shared, connection: Connection, pairs: SlicesByPair, terms: HandshakeReply
    ) -> None:
        super().__init__(shared, pairs, terms)
        self.connection = connection

    def fetch(self, request: ReadRequest, dest: Blocks | None) -> int:
        """Read rows into the blocks `dest`, and return how many bytes of them crossed the wire."""
        self.connection.send(request)
        if request.start >= request.stop:
            return 0
        slot_bytes = self._slot_bytes(request.pair, request.stop - request.start)
        with self._buffers.borrow(slot_bytes, before_allocating=self._await_answer) as buffer:
            if request.compress:
                return self._receive_compressed(buffer, request, dest)
            ring = buffer.ring(self._pairs[request.pair], slot_bytes, self.terms.xxh3)
            return self._receive(buffer, ring, request, dest)

    def close(self) -> None:
        self.connection.close()

    def _await_answer(self) -> None:
        """Keep any number of frozen prefillers from making this rank pin more memory."""
        self.connection.expect(select.POLLIN)

    def _receive(
        self, buffer: Buffer, ring: Ring, request: ReadRequest, dest: Blocks | None
    ) -> int:
        expected: dict[Chunk, int] = {}

        def receive_chunk(chunk: Chunk) -> None:
            self.connection.read_into(buffer.bytes_of(chunk.slot, chunk.size))
            expected[chunk] = self.connection.receive(ChunkTrailer).checksum

        def check_chunk(chunk: Chunk) -> None:
            # A chunk that is dropped is never copied, so nothing has added up its checksum.
            if dest is not None:
                _compare_checksums(buffer.checksum_of(chunk, self.terms.xxh3), expected.pop(chunk))

        ring.drain(
            dest, request.start, request.stop, wait_filled=receive_chunk, drained=check_chunk
        )
        return (request.stop - request.start) * ring.token_bytes

    def _receive_compressed(self, buffer: Buffer, request: ReadRequest, dest: Blocks | None) -> int:
        compressor, ring = self._codec_for(request.pair)
        received = 0
        for chunk in ring.chunks(request.start, request.stop):
            header = self.connection.receive(ChunkHeader)
            stored = header.stored
            if stored != chunk.size and not possible(chunk.size, stored):
                raise TransferError(f"the prefiller would send {stored} bytes for {chunk.size}")
            self.connection.read_into(buffer.bytes_of(0, stored))
            span = (buffer.host_address, chunk.size)
            checksum = compressor.scatter(ring.scatter(dest, chunk), span, stored)
            _compare_checksums(checksum, header.checksum)
            received += stored
        return received


class Sender(_End):
    """The prefiller's end of a socket, and how far it has answered the current read.

    A read may take several of the listener's turns. Between them it holds no buffer, so a chunk
    that was sent in part is gathered again.
    """

    def __init__(
        self,
        shared: Shared,
        connection: ServedConnection,
        pairs: SlicesByPair,
        terms: HandshakeReply,
    ) -> None:
        super().__init__(shared, pairs, terms)
        self._connection = connection
        self._caches = [uniform_group_of(shared.rank.cache, slices).cache for slices in pairs]
        self._next_row = 0  # The first row of the chunk that is being sent.
        self._sent = 0  # The bytes of that chunk that are on their way.
        self._begun: ChunkHeader | None = None  # What that chunk was when it was first gathered.

    def serve(self) -> Serving:
        """Answer reads until the decoder hangs up."""
        while True:
            yield IDLE
            yield from self._answer(receive_read(self._connection, self._caches))

    def _answer(self, read: CheckedRead) -> Serving:
        self._next_row = read.start
        if read.start < read.stop:
            yield from in_turns(lambda: self._send_rest(read))

    def _send_rest(self, read: CheckedRead) -> None:
        slot_bytes = self._slot_bytes(read.pair, read.stop - read.start)
        with self._buffers.borrow(slot_bytes) as buffer:
            if read.compress:
                self._send_compressed(buffer, read)
            else:
                ring = buffer.ring(self._pairs[read.pair], slot_bytes, self.terms.xxh3)
                self._send(buffer, ring, read)

    def _send(self, buffer: Buffer, ring: Ring, read: CheckedRead) -> None:
        is_short = (read.stop - read.start) * ring.token_bytes <= SOCKET_BUFFER_BYTES

        def send_chunk(chunk: Chunk) -> None:
            checksum = buffer.checksum_of(chunk, self.terms.xxh3)
            self._begin_chunk(ChunkHeader(checksum, chunk.size))
            self._write_rest(buffer.bytes_of(chunk.slot, chunk.size))
            if not is_short:
                self._connection.await_peer(select.POLLOUT)
            self._connection.send(ChunkTrailer(checksum))
            self._end_chunk(chunk, read)

        # A slot is free as soon as its chunk is written to the socket, so there is no waiting.
        chunks = ring.chunks(self._next_row, read.stop)
        ring.fill_chunks(read.blocks, chunks, wait_free=lambda chunk: None, filled=send_chunk)

    def _send_compressed(self, buffer: Buffer, read: CheckedRead) -> None:
        # Only the first slot is used. On a network slow enough for compression, the socket's
        # buffer keeps the wire busy while the next chunk is compressed.
        compressor, ring = self._codec_for(read.pair)
        for chunk in ring.chunks(self._next_row, read.stop):
            is_new = self._begun is None
            if is_new:
                self._connection.await_peer(select.POLLOUT)
            span = (buffer.host_address, chunk.size)
            header = ChunkHeader(*compressor.gather(ring.gather(read.blocks, chunk), span))
            self._begin_chunk(header)
            if is_new:
                self._connection.send(header)
            self._write_rest(buffer.bytes_of(0, header.stored))
            self._end_chunk(chunk, read)

    def _begin_chunk(self, header: ChunkHeader) -> None:
        if self._begun not in (None, header):
            raise TransferError("the blocks that a slow decoder was reading have been reused")
        self._begun = header

    def _write_rest(self, data: memoryview) -> None:
        while self._sent < len(data):
            self._sent += self._connection.write_some(data[self._sent :])
            if self._sent < len(data):
                self._connection.end_turn_if_due()
                self._connection.await_peer(select.POLLOUT)

    def _end_chunk(self, chunk: Chunk, read: CheckedRead) -> None:
        self._next_row = chunk.first + chunk.tokens
        self._sent = 0
        self._begun = None
        if self._next_row < read.stop:
            self._connection.end_turn_if_due()


def _compare_checksums(ours: int, theirs: int) -> None:
    if ours != theirs:
        raise TransferError(
            "the bytes were damaged on the way: a checksum differs", cause=Cause.DAMAGED
        )
