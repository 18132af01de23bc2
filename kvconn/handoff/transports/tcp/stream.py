"""One socket of the tcp transport, and the chunks that cross it.

The prefiller answers each ReadRequest with the chunks of its rows, in one of two forms:

    Uncompressed    the chunk's bytes, and then a ChunkTrailer
    Compressed      a ChunkHeader, and then the bytes that it announces

The copy that reads the prefiller's cache and the copy that writes the decoder's each add up the
chunk's checksum, so a match covers the whole way from one cache to the other.
"""

import itertools
import select
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kvconn.cache.groups import SlicesByPair, uniform_group_of
from kvconn.cache.plan import Blocks
from kvconn.cache.slots import slot_rows, token_bytes
from kvconn.copy.codec.format import possible
from kvconn.errors import TransferError
from kvconn.handoff.transports.base import HandshakeReply
from kvconn.handoff.transports.ring import (
    CHECKSUM_DIFFERS,
    CheckedRead,
    Chunk,
    ReadRequest,
    receive_read,
)
from kvconn.handoff.transports.tcp.bounce import BouncePool
from kvconn.handoff.transports.tcp.buffers import Buffer, BufferPool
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


class Fetch(NamedTuple):
    """One request to the prefiller, and where its rows go."""

    request: ReadRequest
    dest: Blocks | None
    row_bytes: int

    @property
    def size(self) -> int:
        return (self.request.stop - self.request.start) * self.row_bytes

    def with_request(self, **changes: Any) -> "Fetch":
        return self._replace(request=self.request._replace(**changes))


class Shared(NamedTuple):
    """What all of a rank's sockets share."""

    rank: Rank
    buffers: BufferPool
    bounces: BouncePool


class _End:
    """One end of one socket: how it cuts a read into chunks. It holds no buffer between reads."""

    def __init__(self, shared: Shared, pairs: SlicesByPair, terms: HandshakeReply) -> None:
        cache = shared.rank.cache
        slot_rows(cache, pairs, terms.slot_bytes)  # This raises if a peer chose bad heads.
        self._buffers = shared.buffers
        self._bounces = shared.bounces
        self._pairs = pairs
        self.terms = terms
        self.row_bytes = [token_bytes(cache, slices) for slices in pairs]

    def _slot_bytes(self, read: ReadRequest | CheckedRead) -> int:
        """Return the size of slot for a read. A small one is a single chunk with either size."""
        slot_bytes = self.terms.slot_bytes
        if (read.stop - read.start) * self.row_bytes[read.pair] <= SMALL_READ_BYTES:
            slot_bytes = min(slot_bytes, SMALL_READ_BYTES)
        return max(slot_bytes, self.row_bytes[read.pair])

    def _chunks(self, read: ReadRequest | CheckedRead) -> list[Chunk]:
        """Cut a read into the same chunks as the other end does."""
        chunk_bytes = self.terms.codec_bytes if read.compress else self.terms.slot_bytes
        if not chunk_bytes:
            raise TransferError("the decoder asked for compression, which was not agreed on")
        row_bytes = self.row_bytes[read.pair]
        most_rows = max(1, chunk_bytes // row_bytes)
        chunks = []
        for first in range(read.start, read.stop, most_rows):
            rows = min(most_rows, read.stop - first)
            chunks.append(Chunk(slot=0, first=first, tokens=rows, size=rows * row_bytes))
        return chunks


class Receiver(_End):
    """The decoder's end of a socket. One thread uses it at a time."""

    def __init__(
        self, shared: Shared, connection: Connection, pairs: SlicesByPair, terms: HandshakeReply
    ) -> None:
        super().__init__(shared, pairs, terms)
        self.connection = connection

    def fetch(self, fetches: Sequence[Fetch]) -> int:
        """Read some rows for each fetch, and return how many bytes of them crossed the wire.

        Either all of the fetches are compressed, or none is.
        """
        requested = self._request_ahead(fetches)
        first = next(requested)  # The prefiller gathers while this thread finds a buffer.
        requested = itertools.chain([first], requested)
        slot_bytes = max(self._slot_bytes(fetch.request) for fetch in fetches)
        receive = self._receive_compressed if first.request.compress else self._receive
        with self._buffers.borrow(slot_bytes, before_allocating=self._await_answer) as buffer:
            return sum(receive(buffer, fetch) for fetch in requested)

    def close(self) -> None:
        self.connection.close()

    def _await_answer(self) -> None:
        """Keep any number of frozen prefillers from making this rank pin more memory."""
        self.connection.expect(select.POLLIN)

    def _request_ahead(self, fetches: Sequence[Fetch]) -> Iterator[Fetch]:
        """Yield each fetch once it is requested, and the next as well, which saves a round trip.

        A large request must wait its turn, since the prefiller reads none while it is sending.
        """
        is_requested = False
        for fetch, following in itertools.zip_longest(fetches, fetches[1:]):
            if not is_requested:
                self.connection.send(fetch.request)
            is_requested = following and len(following.request.blocks) <= SOCKET_BUFFER_BYTES
            if is_requested:
                self.connection.send(following.request)
            yield fetch

    def _receive(self, buffer: Buffer, fetch: Fetch) -> int:
        slices = self._pairs[fetch.request.pair]
        for chunk in self._chunks(fetch.request):
            self.connection.read_into(buffer.first_bytes(chunk.size))
            trailer = self.connection.receive(ChunkTrailer)
            # A chunk that is dropped is never copied, so nothing adds up its checksum.
            if fetch.dest is not None:
                checksum = buffer.scatter(slices, fetch.dest, chunk, self.terms.xxh3)
                _compare_checksums(checksum, trailer.checksum)
        return fetch.size

    def _receive_compressed(self, buffer: Buffer, fetch: Fetch) -> int:
        slices = self._pairs[fetch.request.pair]
        received = 0
        for chunk in self._chunks(fetch.request):
            header = self.connection.receive(ChunkHeader)
            stored = header.stored
            if stored != chunk.size and not possible(chunk.size, stored):
                raise TransferError(f"the prefiller would send {stored} bytes for {chunk.size}")
            self.connection.read_into(buffer.first_bytes(stored))
            address = buffer.host_address
            with self._bounces.borrow() as bounce:
                checksum = bounce.expand(slices, fetch.dest, chunk, address, stored)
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
        self._trailer = b""  # Its trailer, which may be signed only once.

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
        slot_bytes = self._slot_bytes(read)
        with self._buffers.borrow(slot_bytes) as buffer:
            if read.compress:
                self._send_compressed(buffer, read)
            else:
                self._send(buffer, read)

    def _send(self, buffer: Buffer, read: CheckedRead) -> None:
        slices = self._pairs[read.pair]
        for chunk in self._chunks(read._replace(start=self._next_row)):
            checksum = buffer.gather(slices, read.blocks, chunk, self.terms.xxh3)
            if self._begun is None:
                self._trailer = self._connection.frame(ChunkTrailer(checksum))
            self._begin_chunk(ChunkHeader(checksum, chunk.size))
            # The trailer goes right behind the chunk, so that one system call sends both.
            data = buffer.first_bytes(chunk.size + len(self._trailer))
            data[chunk.size :] = self._trailer
            self._write_rest(data)
            self._end_chunk(chunk, read)

    def _send_compressed(self, buffer: Buffer, read: CheckedRead) -> None:
        slices = self._pairs[read.pair]
        for chunk in self._chunks(read._replace(start=self._next_row)):
            is_new = self._begun is None
            if is_new:
                self._connection.await_peer(select.POLLOUT)
            address = buffer.host_address
            with self._bounces.borrow() as bounce:
                checksum, stored = bounce.compress(slices, read.blocks, chunk, address)
            header = ChunkHeader(checksum, stored)
            self._begin_chunk(header)
            if is_new:
                self._connection.send(header)
            self._write_rest(buffer.first_bytes(stored))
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
        raise CHECKSUM_DIFFERS.as_error()
