"""The two ends: their terms, and how a decoder shares a load among its sockets."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack

from kvconn.backends.base import Legs, Rank
from kvconn.backends.link import Link
from kvconn.backends.opening import Open, Welcome, open_link
from kvconn.backends.ring import Read
from kvconn.backends.tcp.compressor import Compressor
from kvconn.backends.tcp.gauge import CEILINGS, Gauge, Insistence
from kvconn.backends.tcp.stream import SLOTS, Stream
from kvconn.cache.plan import Blocks, Route
from kvconn.copy.codec.stream import TILE_BYTES

log = logging.getLogger(__name__)

NAME = "tcp"
MIN_SOCKET_BYTES = 1 << 20  # less is not worth waking another thread for
CPU_SLOT_BYTES = 2 << 20  # a chunk is then still in the CPU's cache for its checksum and its copy


def attend(rank: Rank, compressor: Compressor | None, link: Link, request: Open) -> None:
    """The prefiller's side of one socket."""
    slot_bytes = min(request.slot_bytes, _slot_bytes(rank))
    if cpus := request.device == rank.cache.device == "cpu":
        slot_bytes = min(slot_bytes, CPU_SLOT_BYTES)
    codec_bytes = min(request.codec_bytes, slot_bytes, compressor.chunk_bytes if compressor else 0)
    terms = Welcome(slot_bytes, "", codec_bytes, rank.cache.device, bool(rank.options.compress))
    # NumPy's sum costs as much as the socket. Only a GPU needs one that adds up in any order.
    terms = terms._replace(hashed=cpus)
    link.send(terms)
    with ExitStack() as stack:
        Stream(rank, compressor, link, request.legs, terms, stack).serve()


class TcpReader:
    backend = NAME
    in_place: Sequence[Route] | None = None

    def __init__(self, rank: Rank, compressor: Compressor | None, address: str, legs: Legs) -> None:
        codec_bytes = compressor.chunk_bytes if compressor else 0
        request = Open(NAME, legs, _slot_bytes(rank), codec_bytes, rank.cache.device)
        sockets, self._streams = rank.options.tcp_sockets, []
        with ExitStack() as stack:
            for _ in range(sockets):
                link, terms = open_link(rank, address, request, stack)
                self._streams.append(Stream(rank, compressor, link, legs, terms, stack))
            self._threads = stack.enter_context(ThreadPoolExecutor(sockets, "kvconn-tcp"))
            self._stack = stack.pop_all()
        self._place = address.partition("@")[2]
        self._logged: set[bool] = set()
        self._gauges: Sequence[Gauge | Insistence] = ()  # for each leg, since dtypes may differ
        if not terms.codec_bytes:
            how = f"not compressed, as the {'prefiller' if compressor else 'decoder'} has that off"
        elif terms.codec_bytes < TILE_BYTES:
            how = "not compressed, as its chunks are too small; raise ring_size"
        elif terms.insists or rank.options.compress:
            how, self._gauges = "compressed", [Insistence(self._log) for _ in legs]
        else:
            ceiling = min(CEILINGS.get(d, 0) for d in (rank.cache.device, terms.codec_device))
            self._gauges = [Gauge(ceiling, self._log) for _ in legs]
            how = f"compression is tried below {ceiling / 1e9:g} GB/s"
        self.explanation = f"{sockets} socket{'s' * (sockets > 1)} to {self._place}, {how}"

    def read(self, leg: int, source: Blocks, dest: Blocks | None, start: int, stop: int) -> None:
        read, began = Read.of(leg, source, start, stop), time.perf_counter()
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

    def _fetch(self, read: Read, dest: Blocks | None, size: int) -> int:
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
