"""Both ends of the tcp transport: the terms that they agree on, and how a read is split.

A reader opens `tcp_sockets` connections. The prefiller serves each one by itself, and does not know
that they belong together.
"""

import logging
import time
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import ExitStack

from kvconn.cache.groups import SlicesByPair
from kvconn.cache.plan import Blocks
from kvconn.copy.codec.format import TILE_BYTES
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
from kvconn.handoff.transports.tcp.compression import (
    MAX_NETWORK_SPEED,
    AdaptiveCompression,
    CompressionPolicy,
    Compressor,
    ForcedCompression,
)
from kvconn.handoff.transports.tcp.stream import GPU_SLOTS, Stream
from kvconn.net.connection import Connection, split_address
from kvconn.rank import Endpoint, Rank

log = logging.getLogger(__name__)

NAME = "tcp"
MIN_SOCKET_BYTES = 1 << 20  # Less than this is not worth waking another thread for.
CPU_SLOT_BYTES = 2 << 20  # A chunk is then still in the CPU's cache for its checksum and its copy.


class TcpTransport(NetworkTransport):
    """The tcp transport of one rank. It holds the rank's compressor, unless compression is off."""

    name = NAME

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._compressor = None if rank.options.compress is False else Compressor(rank)

    def connect(self, peer: Endpoint, pairs: SlicesByPair) -> Reader:
        return TcpReader(self._rank, self._compressor, peer.addresses[NAME], pairs)

    def serve(self, connection: Connection, handshake: Handshake) -> None:
        terms = self._terms_for(handshake)
        connection.send(terms)
        with ExitStack() as stack:
            stream = Stream(self._rank, self._compressor, connection, handshake.pairs, terms, stack)
            stream.serve()

    def close(self) -> None:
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
    """Reads from one prefiller rank over several sockets. Its session's thread calls it.

    That thread runs a small read itself, on the first socket. A large read is split among the
    sockets, and each part runs on one of the reader's "kvconn-tcp" threads.
    """

    transport = NAME

    def __init__(
        self, rank: Rank, compressor: Compressor | None, address: str, pairs: SlicesByPair
    ) -> None:
        super().__init__(rank.copier)
        _, self._host_port = split_address(address)
        self._streams: list[Stream] = []
        self._executor: Executor | None = None  # The first read that is split makes it.
        self._verdicts_logged: set[bool] = set()
        # Each group pair has its own policy, since their dtypes may differ. There are none if the
        # two ends cannot compress.
        self._policies: list[CompressionPolicy] = []

        handshake = Handshake(
            backend=NAME,
            pairs=pairs,
            slot_bytes=_max_slot_bytes(rank),
            codec_bytes=_max_codec_bytes(compressor),
            device=rank.cache.device,
        )
        socket_count = rank.options.tcp_sockets
        with ExitStack() as stack:
            for _ in range(socket_count):
                connection, terms = open_connection(rank, address, handshake, stack)
                self._streams.append(Stream(rank, compressor, connection, pairs, terms, stack))
            self._stack = stack.pop_all()

        compression = self._choose_policies(rank, handshake, terms)
        sockets = "1 socket" if socket_count == 1 else f"{socket_count} sockets"
        self.explanation = f"{sockets} to {self._host_port}, {compression}"

    def read(self, rows: RowRange) -> None:
        request = ReadRequest.of(rows)
        size = (rows.stop - rows.start) * self._streams[0].rings[rows.pair].token_bytes
        if rows.dest is None or not self._policies:  # A trial of speed is never compressed.
            self._fetch(request, rows.dest, size)
            return
        policy = self._policies[rows.pair]
        request = request._replace(compress=policy.wanted(size))
        began = time.perf_counter()
        sent = self._fetch(request, rows.dest, size)
        policy.record(size, sent, time.perf_counter() - began)

    def alive(self) -> bool:
        return all(stream.connection.alive() for stream in self._streams)

    def close(self) -> None:
        if self._executor:  # Its threads must end before the streams' memory is freed.
            self._executor.close()
            self._executor.join()
        self._stack.close()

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
        part_count = min(len(self._streams), rows, size // MIN_SOCKET_BYTES)
        if part_count <= 1:
            return self._streams[0].fetch(request, dest)
        return self._fetch_in_parallel(_split(request, part_count), dest)

    def _fetch_in_parallel(self, parts: list[ReadRequest], dest: Blocks | None) -> int:
        if self._executor is None:
            self._executor = Executor("kvconn-tcp", threads=len(self._streams))
        futures = []
        try:
            for stream, part in zip(self._streams, parts, strict=False):
                futures.append(self._executor.submit(stream.fetch, part, dest))
            ended = wait(futures, return_when=FIRST_EXCEPTION).done
            return sum(future.result() for future in ended)
        except BaseException:
            # Once this raises, the engine may reuse the blocks, so no part may still be writing.
            # Hanging up makes the other parts fail at once.
            for stream in self._streams:
                stream.connection.hang_up()
            self._executor.wait_idle()
            raise

    def _log_verdict(self, on: bool, why: str) -> None:
        """Log the first verdict for compression, and the first against it."""
        if on in self._verdicts_logged:
            return
        self._verdicts_logged.add(on)
        state = "on" if on else "off"
        log.info("kvconn: compression from %s is %s: %s", self._host_port, state, why)


def _split(request: ReadRequest, count: int) -> list[ReadRequest]:
    """Divide a request's rows evenly among `count` requests."""
    rows = request.stop - request.start
    parts = []
    for index in range(count):
        start = request.start + rows * index // count
        stop = request.start + rows * (index + 1) // count
        parts.append(request._replace(start=start, stop=stop))
    return parts


def _max_slot_bytes(rank: Rank) -> int:
    """Return the largest slot with which all of a reader's sockets keep within `ring_size`."""
    return rank.options.ring_size // rank.options.tcp_sockets // GPU_SLOTS


def _max_codec_bytes(compressor: Compressor | None) -> int:
    return compressor.chunk_bytes if compressor else 0
