"""The two ends: their terms, and how a decoder shares a load among its sockets."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack

from kvconn.cache.groups import SlicesByPair
from kvconn.cache.plan import Blocks
from kvconn.copy.base import Fence
from kvconn.copy.codec.format import TILE_BYTES
from kvconn.handoff.transports.base import (
    Handshake,
    HandshakeReply,
    RowRange,
    StepwiseTransfer,
    Transfer,
    open_connection,
)
from kvconn.handoff.transports.ring import ReadRequest
from kvconn.handoff.transports.tcp.compression import (
    CEILINGS,
    AdaptiveCompression,
    Compressor,
    ForcedCompression,
)
from kvconn.handoff.transports.tcp.stream import SLOTS, Stream
from kvconn.net.connection import Connection
from kvconn.rank import Rank

log = logging.getLogger(__name__)

NAME = "tcp"
MIN_SOCKET_BYTES = 1 << 20  # less is not worth waking another thread for
CPU_SLOT_BYTES = 2 << 20  # a chunk is then still in the CPU's cache for its checksum and its copy


def attend(rank: Rank, compressor: Compressor | None, link: Connection, request: Handshake) -> None:
    """The prefiller's side of one socket."""
    slot_bytes = min(request.slot_bytes, _slot_bytes(rank))
    if cpus := request.device == rank.cache.device == "cpu":
        slot_bytes = min(slot_bytes, CPU_SLOT_BYTES)
    codec_bytes = min(request.codec_bytes, slot_bytes, compressor.chunk_bytes if compressor else 0)
    terms = HandshakeReply(
        slot_bytes, "", codec_bytes, rank.cache.device, bool(rank.options.compress)
    )
    # NumPy's sum costs as much as the socket. Only a GPU needs one that adds up in any order.
    terms = terms._replace(hashed=cpus)
    link.send(terms)
    with ExitStack() as stack:
        Stream(rank, compressor, link, request.pairs, terms, stack).serve()


class TcpReader:
    transport = NAME
    one_sided = False

    def __init__(
        self, rank: Rank, compressor: Compressor | None, address: str, legs: SlicesByPair
    ) -> None:
        self._copier = rank.copier
        codec_bytes = compressor.chunk_bytes if compressor else 0
        request = Handshake(NAME, legs, _slot_bytes(rank), codec_bytes, rank.cache.device)
        sockets, self._streams = rank.options.tcp_sockets, []
        with ExitStack() as stack:
            for _ in range(sockets):
                link, terms = open_connection(rank, address, request, stack)
                self._streams.append(Stream(rank, compressor, link, legs, terms, stack))
            self._threads = stack.enter_context(ThreadPoolExecutor(sockets, "kvconn-tcp"))
            self._stack = stack.pop_all()
        self._place = address.partition("@")[2]
        self._logged: set[bool] = set()
        self._gauges: Sequence[
            AdaptiveCompression | ForcedCompression
        ] = ()  # for each leg, since dtypes may differ
        if not terms.codec_bytes:
            how = f"not compressed, as the {'prefiller' if compressor else 'decoder'} has that off"
        elif terms.codec_bytes < TILE_BYTES:
            how = "not compressed, as its chunks are too small; raise ring_size"
        elif terms.insists or rank.options.compress:
            how, self._gauges = "compressed", [ForcedCompression(self._log) for _ in legs]
        else:
            ceiling = min(CEILINGS.get(d, 0) for d in (rank.cache.device, terms.codec_device))
            self._gauges = [AdaptiveCompression(ceiling, self._log) for _ in legs]
            how = f"compression is tried below {ceiling / 1e9:g} GB/s"
        self.explanation = f"{sockets} socket{'s' * (sockets > 1)} to {self._place}, {how}"

    def submit(self, ranges: Sequence[RowRange], after: Fence) -> Transfer:
        return StepwiseTransfer(self._copier, lambda rows: self.read(*rows), ranges, after)

    def read(self, leg: int, source: Blocks, dest: Blocks | None, start: int, stop: int) -> None:
        read, began = ReadRequest.of(leg, source, start, stop), time.perf_counter()
        size = (stop - start) * self._streams[0].rings[leg].token_bytes
        if dest is None or not self._gauges:
            self._fetch(read, dest, size)
            return
        gauge = self._gauges[leg]
        sent = self._fetch(read._replace(compress=gauge.wanted(size)), dest, size)
        gauge.note(size, sent, time.perf_counter() - began)

    def alive(self) -> bool:
        return all(stream.link.alive() for stream in self._streams)

    def close(self) -> None:
        self._stack.close()

    def _fetch(self, read: ReadRequest, dest: Blocks | None, size: int) -> int:
        tokens = read.stop - read.start
        count = min(len(self._streams), tokens, size // MIN_SOCKET_BYTES)
        if count <= 1:
            return self._streams[0].fetch(read, dest)
        cuts = [read.start + tokens * i // count for i in range(count + 1)]
        parts = []
        try:
            for stream, first, last in zip(self._streams, cuts, cuts[1:], strict=False):
                part = read._replace(start=first, stop=last)
                parts.append(self._threads.submit(stream.fetch, part, dest))
            return sum(part.result() for part in wait(parts, return_when=FIRST_EXCEPTION).done)
        except BaseException:
            for stream in self._streams:
                stream.link.hang_up()
            self._threads.shutdown()
            raise

    def _log(self, on: bool, why: str) -> None:
        if on not in self._logged:
            self._logged.add(on)
            log.info(
                "kvconn: compression from %s is %s: %s", self._place, "on" if on else "off", why
            )


def _slot_bytes(rank: Rank) -> int:
    return rank.options.ring_size // rank.options.tcp_sockets // SLOTS
