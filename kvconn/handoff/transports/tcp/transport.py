"""Both ends of the tcp transport: the terms that they agree on, and how a read is split.

A reader keeps one connection. For a large read it opens up to `tcp_sockets` in all, and gives the
further ones back when they have been idle. The prefiller serves each connection by itself, and does
not know that they belong together.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from kvconn.cache.groups import SlicesByPair
from kvconn.cache.spec import CacheSpec
from kvconn.copy.base import Fence
from kvconn.copy.codec.format import TILE_BYTES
from kvconn.errors import TransferError
from kvconn.executor import Executor
from kvconn.handoff.transports.base import (
    Handshake,
    HandshakeReply,
    NetworkTransport,
    Reader,
    RowRange,
    Transfer,
    TwoSidedReader,
    open_connection,
)
from kvconn.handoff.transports.ring import ReadRequest
from kvconn.handoff.transports.spares import Spares
from kvconn.handoff.transports.tcp.bounce import BouncePool
from kvconn.handoff.transports.tcp.buffers import BufferPool
from kvconn.handoff.transports.tcp.compression import (
    MAX_NETWORK_SPEED,
    AdaptiveCompression,
    CompressionPolicy,
    ForcedCompression,
)
from kvconn.handoff.transports.tcp.split import SplitRead, split
from kvconn.handoff.transports.tcp.stream import SMALL_READ_BYTES, Fetch, Receiver, Sender, Shared
from kvconn.net import tls
from kvconn.net.connection import split_address
from kvconn.net.listener import max_threads
from kvconn.net.serving import ServedConnection, Serving
from kvconn.net.sockets import descriptor_limit
from kvconn.rank import Endpoint, Rank

log = logging.getLogger(__name__)

NAME = "tcp"
# Less than this is not worth waking another thread for. On a GPU, every part also takes the GIL
# from the model's thread several times at each end.
MIN_SOCKET_BYTES = {"cuda": 8 << 20, "cpu": 1 << 20}
CPU_SLOT_BYTES = 2 << 20  # A chunk is then still in the CPU's cache for its checksum and its copy.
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

    That is the buffers, the bounce buffers, the "kvconn-tcp" threads and the spare sockets.
    """

    name = NAME
    can_encrypt = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        if rank.options.encrypt:
            tls.check_available()
        bounces = BouncePool(rank)
        self._shared = Shared(rank, BufferPool(rank, bounces), bounces)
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
        self._shared.bounces.close()

    def _terms_for(self, handshake: Handshake) -> HandshakeReply:
        device = self._rank.cache.device
        between_cpus = device == "cpu" and handshake.device == "cpu"
        slot_bytes = min(handshake.slot_bytes, _max_slot_bytes(self._shared))
        if between_cpus:
            slot_bytes = min(slot_bytes, CPU_SLOT_BYTES)
        return HandshakeReply(
            slot_bytes=slot_bytes,
            codec_bytes=min(handshake.codec_bytes, slot_bytes, self._shared.bounces.codec_bytes),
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
        # The group pairs of one dtype share a policy. There is none if the ends cannot compress.
        self._dtypes = _dtypes_of(rank.cache, pairs)
        self._policies: dict[frozenset[str], CompressionPolicy] = {}

        self._handshake = Handshake(
            backend=NAME,
            pairs=pairs,
            slot_bytes=_max_slot_bytes(shared),
            codec_bytes=shared.bounces.codec_bytes,
            device=rank.cache.device,
        )
        self._first = self._open_socket(self._handshake)
        self._next_dial = time.monotonic() + REDIAL_SECONDS if self._first.terms.busy else 0.0

        compression = self._choose_policies(rank, self._handshake, self._first.terms)
        self._max_sockets = rank.options.tcp_sockets
        sockets = "1 socket" if self._max_sockets == 1 else f"up to {self._max_sockets} sockets"
        encryption = "encrypted with TLS 1.3, " if self._first.connection.encrypted else ""
        self.explanation = f"{sockets} to {self._host_port}, {encryption}{compression}"

    def submit(self, ranges: Sequence[RowRange], after: Fence) -> Transfer:
        return _WholeTransfer(self, ranges, after)

    def read(self, rows: RowRange) -> None:
        self.read_together([rows])

    def read_together(self, ranges: Sequence[RowRange], after: Fence | None = None) -> None:
        """Copy ranges as one read, so that the link does not idle between them."""
        if after is not None:
            with self._copier.device_context():
                after.synchronize()
        by_policy: dict[CompressionPolicy | None, list[Fetch]] = defaultdict(list)
        for rows in ranges:
            is_trial = rows.dest is None  # A trial of speed is never compressed.
            policy = None if is_trial else self._policies.get(self._dtypes[rows.pair])
            fetch = Fetch(ReadRequest.of(rows), rows.dest, self._first.row_bytes[rows.pair])
            if fetch.size > 0:
                by_policy[policy].append(fetch)
        for policy, fetches in by_policy.items():
            if policy is None:
                self._fetch(fetches)
            else:
                self._fetch_under(policy, fetches)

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
        """Give each dtype its compression policy, and return a description for the log."""
        if not terms.codec_bytes:
            side = "prefiller" if handshake.codec_bytes else "decoder"
            return f"not compressed, as the {side} has that off"
        if terms.codec_bytes < TILE_BYTES:
            return "not compressed, as its chunks are too small; raise ring_size"
        if terms.force_compression or rank.options.compress:
            self._policies = {each: ForcedCompression(self._log_verdict) for each in self._dtypes}
            return "compressed"
        devices = (rank.cache.device, terms.codec_device)
        limit = min(MAX_NETWORK_SPEED.get(device, 0) for device in devices)
        self._policies = {
            each: AdaptiveCompression(limit, self._log_verdict) for each in self._dtypes
        }
        return f"compression is tried below {limit / 1e9:g} GB/s"

    def _fetch_under(self, policy: CompressionPolicy, fetches: Sequence[Fetch]) -> None:
        size = sum(fetch.size for fetch in fetches)
        if policy.wanted(size):
            fetches = [fetch.with_request(compress=True) for fetch in fetches]
        began = time.perf_counter()
        sent = self._fetch(fetches)
        policy.record(size, sent, time.perf_counter() - began)

    def _fetch(self, fetches: Sequence[Fetch]) -> int:
        """Read KV on as many sockets as it merits, and return how many bytes crossed the wire."""
        size = sum(fetch.size for fetch in fetches)
        # A socket answers its requests in turn, so each that is not tiny merits a socket too.
        for_size = size // MIN_SOCKET_BYTES[self._shared.rank.cache.device]
        for_requests = min(len(fetches), size // SMALL_READ_BYTES)
        part_count = min(self._max_sockets, max(for_size, for_requests))
        if part_count <= 1:
            return self._first.fetch(fetches)
        parts = split(fetches, part_count)
        read = SplitRead(parts)
        for _ in parts[1:]:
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


class _WholeTransfer(NamedTuple):
    """A transfer that reads all of its ranges in its first poll."""

    reader: TcpReader
    ranges: Sequence[RowRange]
    after: Fence

    def poll(self) -> bool:
        self.reader.read_together(self.ranges, self.after)
        return True


def _dtypes_of(cache: CacheSpec, pairs: SlicesByPair) -> list[frozenset[str]]:
    """Return the dtypes in each group pair, which decide how well its KV compresses."""
    by_layer = {layer.name: layer.dtype for layer in cache.layers}
    return [frozenset(by_layer[head_slice.layer] for head_slice in slices) for slices in pairs]


def _max_slot_bytes(shared: Shared) -> int:
    """Return the largest slot that fits a bounce buffer, and shares `ring_size` among threads."""
    options = shared.rank.options
    slot_bytes = options.ring_size // max_threads(options)
    if shared.bounces.takes_every_chunk:
        return min(slot_bytes, shared.bounces.chunk_bytes)
    return slot_bytes
