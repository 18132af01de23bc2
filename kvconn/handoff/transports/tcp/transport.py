"""Both ends of the tcp transport: the terms that they agree on, and how a read is split.

A reader keeps one connection. For a large read it opens up to `tcp_sockets` in all, and gives the
further ones back when they have been idle. The prefiller serves each connection by itself, and does
not know that they belong together.
"""

import logging
import time
from contextlib import ExitStack
from typing import NamedTuple

from kvconn.cache.groups import SlicesByPair
from kvconn.cache.plan import Blocks
from kvconn.copy.codec.format import TILE_BYTES
from kvconn.copy.free_memory import OutOfGpuMemory, require_free_memory
from kvconn.errors import TransferError
from kvconn.executor import Executor
from kvconn.handoff.transports.base import (
    Handshake,
    HandshakeReply,
    NetworkTransport,
    Reader,
    RowRange,
    TwoSidedReader,
    open_connection,
)
from kvconn.handoff.transports.ring import ReadRequest
from kvconn.handoff.transports.spares import Spares
from kvconn.handoff.transports.tcp.buffers import GPU_SLOTS, BufferPool
from kvconn.handoff.transports.tcp.compression import (
    MAX_NETWORK_SPEED,
    AdaptiveCompression,
    CompressionPolicy,
    Compressor,
    ForcedCompression,
)
from kvconn.handoff.transports.tcp.split import SplitRead
from kvconn.handoff.transports.tcp.stream import Receiver, Sender, Shared
from kvconn.net.connection import split_address
from kvconn.net.listener import max_threads
from kvconn.net.serving import ServedConnection, Serving
from kvconn.net.sockets import descriptor_limit
from kvconn.rank import Endpoint, Rank

log = logging.getLogger(__name__)

NAME = "tcp"
MIN_SOCKET_BYTES = 1 << 20  # Less than this is not worth waking another thread for.
CPU_SLOT_BYTES = 2 << 20  # A chunk is then still in the CPU's cache for its checksum and its copy.
CODEC_GPU_BYTES = 20 << 20
MAX_SPARE_SOCKETS = 256
DESCRIPTORS_PER_SPARE_SOCKET = 16  # Spare sockets take at most this share of `ulimit -n`.
REDIAL_SECONDS = 1.0  # No further socket is tried for this long after a failure, or a busy reply.


class _FurtherSocket(NamedTuple):
    """A socket that a reader has opened beyond its first."""

    reader: "TcpReader"
    receiver: Receiver

    def close(self) -> None:
        self.receiver.close()


class TcpTransport(NetworkTransport):
    """The tcp transport of one rank, and all that its peers share.

    That is the buffers, the compressor, the "kvconn-tcp" threads and the spare sockets.
    """

    name = NAME

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._compressor = _make_compressor(rank)
        self._shared = Shared(rank, BufferPool(rank), self._compressor)
        self._threads = Executor("kvconn-tcp", max_threads(rank.options))
        limit = min(MAX_SPARE_SOCKETS, descriptor_limit() // DESCRIPTORS_PER_SPARE_SOCKET)
        self._sockets = Spares[_FurtherSocket](max(limit, rank.options.tcp_sockets))

    def connect(self, peer: Endpoint, pairs: SlicesByPair) -> Reader:
        return TcpReader(self._shared, self._threads, self._sockets, peer.addresses[NAME], pairs)

    def serve(self, connection: ServedConnection, handshake: Handshake) -> Serving:
        busy = connection.crowded or connection.others_wait()
        if busy and handshake.optional:
            connection.send(HandshakeReply(refusal="it is too busy for a further socket"))
            return
        terms = self._terms_for(handshake)._replace(busy=busy)
        sender = Sender(self._shared, connection, handshake.pairs, terms)
        connection.send(terms)
        yield from sender.serve()

    def close(self) -> None:
        self._threads.close()
        self._threads.join()
        self._sockets.close()
        self._shared.buffers.close()
        if self._compressor:
            self._compressor.close()

    def _terms_for(self, handshake: Handshake) -> HandshakeReply:
        device = self._rank.cache.device
        between_cpus = device == "cpu" and handshake.device == "cpu"
        slot_bytes = min(handshake.slot_bytes, _max_slot_bytes(self._rank))
        if between_cpus:
            slot_bytes = min(slot_bytes, CPU_SLOT_BYTES)
        return HandshakeReply(
            slot_bytes=slot_bytes,
            codec_bytes=min(handshake.codec_bytes, slot_bytes, _max_codec_bytes(self._compressor)),
            codec_device=device,
            force_compression=bool(self._rank.options.compress),
            # On a CPU, kvconn's checksum costs as much as the socket does. Only a GPU needs that
            # checksum, which can be added up in any order.
            xxh3=between_cpus,
        )


class TcpReader(TwoSidedReader):
    """Reads from one prefiller rank. One thread calls it at a time.

    That thread reads on the first socket. The rank's "kvconn-tcp" threads assist it with a large
    read, each on a further socket.
    """

    transport = NAME

    def __init__(
        self,
        shared: Shared,
        threads: Executor,
        spare_sockets: Spares[_FurtherSocket],
        address: str,
        pairs: SlicesByPair,
    ) -> None:
        rank = shared.rank
        super().__init__(rank.copier)
        self._shared = shared
        self._threads = threads
        self._spare_sockets = spare_sockets
        self._address = address
        _, self._host_port = split_address(address)
        self._closed = False
        self._verdicts_logged: set[bool] = set()
        # Each group pair has its own policy, since their dtypes may differ. There are none if the
        # two ends cannot compress.
        self._policies: list[CompressionPolicy] = []

        self._handshake = Handshake(
            backend=NAME,
            pairs=pairs,
            slot_bytes=_max_slot_bytes(rank),
            codec_bytes=_max_codec_bytes(shared.compressor),
            device=rank.cache.device,
        )
        self._first = self._open_socket(self._handshake)
        self._next_dial = time.monotonic() + REDIAL_SECONDS if self._first.terms.busy else 0.0

        compression = self._choose_policies(rank, self._handshake, self._first.terms)
        self._max_sockets = rank.options.tcp_sockets
        sockets = "1 socket" if self._max_sockets == 1 else f"up to {self._max_sockets} sockets"
        self.explanation = f"{sockets} to {self._host_port}, {compression}"

    def read(self, rows: RowRange) -> None:
        request = ReadRequest.of(rows)
        size = (rows.stop - rows.start) * self._first.row_bytes[rows.pair]
        if rows.dest is None or not self._policies:  # A trial of speed is never compressed.
            self._fetch(request, rows.dest, size)
            return
        policy = self._policies[rows.pair]
        request = request._replace(compress=policy.wanted(size))
        began = time.perf_counter()
        sent = self._fetch(request, rows.dest, size)
        policy.record(size, sent, time.perf_counter() - began)

    def alive(self) -> bool:
        return self._first.connection.alive()

    def close(self) -> None:
        self._closed = True
        self._first.close()
        self._spare_sockets.discard(self._owns)

    def _owns(self, further: _FurtherSocket) -> bool:
        return further.reader is self

    def _open_socket(self, handshake: Handshake) -> Receiver:
        with ExitStack() as stack:
            connection, terms = open_connection(self._shared.rank, self._address, handshake, stack)
            receiver = Receiver(self._shared, connection, handshake.pairs, terms)
            stack.pop_all()
        return receiver

    def _choose_policies(self, rank: Rank, handshake: Handshake, terms: HandshakeReply) -> str:
        """Give each group pair its compression policy, and return a description for the log."""
        if not terms.codec_bytes:
            side = "prefiller" if handshake.codec_bytes else "decoder"
            return f"not compressed, as the {side} has that off"
        if terms.codec_bytes < TILE_BYTES:
            return "not compressed, as its chunks are too small; raise ring_size"
        if terms.force_compression or rank.options.compress:
            self._policies = [ForcedCompression(self._log_verdict) for _ in handshake.pairs]
            return "compressed"
        devices = (rank.cache.device, terms.codec_device)
        limit = min(MAX_NETWORK_SPEED.get(device, 0) for device in devices)
        self._policies = [AdaptiveCompression(limit, self._log_verdict) for _ in handshake.pairs]
        return f"compression is tried below {limit / 1e9:g} GB/s"

    def _fetch(self, request: ReadRequest, dest: Blocks | None, size: int) -> int:
        """Read `size` bytes of KV, and return how many bytes crossed the wire."""
        rows = request.stop - request.start
        part_count = min(self._max_sockets, rows, size // MIN_SOCKET_BYTES)
        if part_count <= 1:
            return self._first.fetch(request, dest)
        read = SplitRead(request, dest, part_count)
        for _ in range(part_count - 1):
            self._threads.submit(self._assist, read)  # A part that no thread takes is left to ours.
        return read.run(self._first)

    def _assist(self, read: SplitRead) -> None:
        further = self._further_socket() if read.has_parts() else None
        if further is None:
            return
        try:
            if read.assist(further.receiver):
                self._spare_sockets.put(further)  # It must be there before the next read begins.
            else:
                further.close()
        finally:
            read.leave()
        if self._closed:  # A dial can outlast its read.
            self._spare_sockets.discard(self._owns)

    def _further_socket(self) -> _FurtherSocket | None:
        """Return a spare socket or a new one, or None if the read must do without."""
        spare = self._spare_sockets.take(self._owns)
        if spare is not None or time.monotonic() < self._next_dial:
            return spare
        try:
            return _FurtherSocket(self, self._open_socket(self._handshake._replace(optional=True)))
        except (OSError, TransferError) as error:
            log.debug("kvconn: no further socket to %s: %s", self._host_port, error)
            self._next_dial = time.monotonic() + REDIAL_SECONDS
            return None

    def _log_verdict(self, on: bool, why: str) -> None:
        """Log the first verdict for compression, and the first against it."""
        if on in self._verdicts_logged:
            return
        self._verdicts_logged.add(on)
        state = "on" if on else "off"
        log.info("kvconn: compression from %s is %s: %s", self._host_port, state, why)


def _make_compressor(rank: Rank) -> Compressor | None:
    """Return the rank's compressor, unless compression is off or `auto` finds the GPU too full."""
    if rank.options.compress is False:
        return None
    if rank.options.compress is None and rank.cache.device == "cuda":
        try:
            with rank.copier.device_context():
                require_free_memory(CODEC_GPU_BYTES, "compression over tcp")
        except OutOfGpuMemory as error:
            log.warning("kvconn: tcp will not compress, because %s", error)
            return None
    return Compressor(rank)


def _max_slot_bytes(rank: Rank) -> int:
    """Return the largest slot with which one load keeps within `ring_size`.

    The threads of one direction serve two loads at once.
    """
    sockets_per_load = max_threads(rank.options) // 2
    return rank.options.ring_size // sockets_per_load // GPU_SLOTS


def _max_codec_bytes(compressor: Compressor | None) -> int:
    return compressor.chunk_bytes if compressor else 0
