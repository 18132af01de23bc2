"""The decoder's end of a connection, which reads the prefiller's slots and scatters them.

NIXL writes only staging memory, and only kvconn's own copies write the cache. So nothing reaches
the cache after a load has failed, whatever NIXL may still deliver.
"""

import itertools
import select
from collections import deque
from contextlib import ExitStack, suppress
from typing import NamedTuple

import numpy as np

from kvconn.cache.groups import SlicesByPair
from kvconn.errors import Cause, TransferError
from kvconn.handoff.transports.base import (
    FailedTrial,
    Handshake,
    RowRange,
    TwoSidedReader,
    open_connection,
)
from kvconn.handoff.transports.nixl.agent import NixlError
from kvconn.handoff.transports.nixl.messages import (
    NAME,
    Acceptance,
    ChunkNotice,
    SlotRead,
    StagingOffer,
)
from kvconn.handoff.transports.nixl.network import tcp_bytes_received
from kvconn.handoff.transports.nixl.reads import Read, Reads
from kvconn.handoff.transports.nixl.staging import HOST_SLOT_BYTES, KNOWN_BYTES, known_bytes
from kvconn.handoff.transports.ring import CHECKSUM_DIFFERS, Chunk, ReadRequest, tokens_fit
from kvconn.net.connection import HungUp
from kvconn.rank import Rank

MAX_FRUITLESS_ANSWERS = 4  # A load fails once this many answers in a row have confirmed nothing.

_NEEDS = (
    "it needs RDMA and the option host at both ends, or else one machine; "
    "if both have that, set map_gpu to false at both, which stages KV in host memory"
)
_OVER_TCP = "UCX reads over TCP, which is slow, and aborts a prefiller whose decoder dies in a read"


class _Staged(NamedTuple):
    """A chunk that has a slot at this end."""

    read: Read
    chunk: Chunk
    checksum: int  # The prefiller's.


class NixlReader(TwoSidedReader):
    """Reads from one prefiller rank. One thread calls it at a time.

    It holds slots only within `read`, and none while it waits for a notice.
    """

    transport = NAME

    def __init__(self, rank: Rank, reads: Reads, address: str, pairs: SlicesByPair) -> None:
        super().__init__(rank.copier)
        self._reads = reads
        self._staging = reads.staging
        self._staged: deque[_Staged] = deque()  # Two at most, with the oldest first.
        self._intact: list[bool] = []  # Whether each scattered chunk of an answer had its checksum.
        handshake = Handshake(NAME, pairs, slot_bytes=self._staging.slot_bytes)
        with ExitStack() as stack:
            self._connection, terms = open_connection(rank, address, handshake, stack)
            self._offer = self._connection.receive(StagingOffer)
            self.over_tcp = self._connect(stack)
            slot_bytes = terms.slot_bytes
            if not tokens_fit(rank, pairs, slot_bytes):
                raise TransferError("the prefiller would send chunks that are less than a token")
            if self.over_tcp:
                slot_bytes = min(slot_bytes, HOST_SLOT_BYTES)  # A chunk must not take seconds.
            self._rings = self._staging.rings(pairs, slot_bytes)
            self._connection.send(Acceptance(slot_bytes))
            self.explanation = self._explain(slot_bytes)
            self._stack = stack.pop_all()

    def read(self, rows: RowRange) -> None:
        fruitless = 0
        while rows.start < rows.stop:
            confirmed_rows = self._ask(rows)
            rows = rows._replace(start=rows.start + confirmed_rows)
            fruitless = 0 if confirmed_rows else fruitless + 1
            if fruitless == MAX_FRUITLESS_ANSWERS:
                raise TransferError(
                    "the prefiller has reached a limit: other decoders keep taking its staging "
                    "for NIXL; raise its nixl_staging or its timeout",
                    cause=Cause.PEER_LIMIT,
                )

    def alive(self) -> bool:
        return self._connection.alive()

    def close(self) -> None:
        self._stack.close()

    def _connect(self, stack: ExitStack) -> bool:
        """Use the prefiller's agent until `stack` closes. Return whether bytes come over TCP."""
        try:
            with suppress(NixlError):  # An earlier reader's connection may have broken since.
                return self._connect_once(stack)
            return self._connect_once(stack)
        except NixlError as error:
            if not self._connection.alive():
                raise HungUp from None
            raise FailedTrial(f"{error}; {_NEEDS}", cause=error.cause) from None
        except TimeoutError:
            # The prefiller has just answered on the connection, so another transport may work.
            raise FailedTrial("a trial read did not end in time", cause=Cause.TIMEOUT) from None

    def _connect_once(self, stack: ExitStack) -> bool:
        peers = self._reads.peers
        self._peer = peers.connect(self._offer.metadata)
        with ExitStack() as on_error:
            on_error.callback(peers.disconnect_if_unused, self._peer)
            on_error.callback(peers.release, self._peer)
            self._reads.await_abandoned(self._peer)
            over_tcp = self._try_path()
            on_error.pop_all()
        stack.callback(peers.release, self._peer)
        return over_tcp

    def _try_path(self) -> bool:
        """Read the known bytes and compare them. Return whether a TCP socket received as many.

        NIXL does not say which of UCX's transports it uses.
        """
        size = min(KNOWN_BYTES, self._staging.slot_bytes)
        expected = known_bytes(self._offer.seed, size)
        read = Read(self._peer, self._reads.take_slot())
        try:
            dest = self._staging.slots[read.slot].part(0, size)
            self._staging.write(dest, ~expected)
            before = tcp_bytes_received()
            self._reads.start(read, self._offer.known.part(0, size))
            self._reads.finish(read, self._connection.alive)
            after = tcp_bytes_received()
            if not np.array_equal(self._staging.read(dest), expected):
                raise FailedTrial("a trial read gave wrong bytes", cause=Cause.DAMAGED)
        finally:
            self._reads.drop(read)
        return any(count - before.get(fd, 0) >= size for fd, count in after.items())

    def _explain(self, slot_bytes: int) -> str:
        source = "host" if self._offer.known.gpu is None else "GPU"
        dest = "host" if self._staging.known.gpu is None else "GPU"
        text = f"chunks of {slot_bytes / 2**20:.3g} MiB from {source} memory to {dest} memory"
        return f"{text}, but {_OVER_TCP}" if self.over_tcp else text

    def _ask(self, rows: RowRange) -> int:
        """Ask for some rows, copy those that come, and return how many of them are confirmed."""
        self._connection.send(ReadRequest.of(rows))
        chunks = self._rings[rows.pair].chunks(rows.start, rows.stop)
        self._intact.clear()
        try:
            for index in itertools.count():
                notice = self._connection.receive(ChunkNotice)
                if notice.slot is None:
                    break
                if index == len(chunks) or not 0 <= notice.slot < len(self._offer.slots):
                    raise TransferError("the prefiller named a chunk or a slot that does not exist")
                self._fetch(rows, chunks[index], notice)
            self._scatter(rows, keep=0)
        finally:
            while self._staged:
                self._reads.drop(self._staged.popleft().read)
        if not 0 <= notice.confirmed <= len(self._intact):
            raise TransferError("the prefiller confirmed chunks that it had not sent")
        if not all(self._intact[: notice.confirmed]):
            raise CHECKSUM_DIFFERS.as_error()
        return sum(chunk.tokens for chunk in chunks[: notice.confirmed])

    def _fetch(self, rows: RowRange, chunk: Chunk, notice: ChunkNotice) -> None:
        """Read a chunk, and meanwhile scatter the one before it."""
        assert notice.slot is not None
        slot = self._staging.pool.take_further() if self._staged else None
        if slot is None:
            self._scatter(rows, keep=0)
            slot = self._reads.take_slot()
        read = Read(self._peer, slot)
        self._staged.append(_Staged(read, chunk._replace(slot=slot), notice.checksum))
        self._reads.start(read, self._offer.slots[notice.slot].part(0, chunk.size))
        self._scatter(rows, keep=1)
        self._reads.finish(read, self._connection.alive)
        has_next = self._connection.ready(select.POLLIN, 0)
        self._connection.send(SlotRead())
        if not has_next:
            self._scatter(rows, keep=0)

    def _scatter(self, rows: RowRange, keep: int) -> None:
        """Copy all but the newest `keep` chunks to the cache, and give their slots back."""
        while len(self._staged) > keep:
            read, chunk, checksum = self._staged[0]
            if rows.dest is None:  # A trial of speed drops its bytes.
                self._intact.append(True)
            else:
                plan = self._rings[rows.pair].scatter(rows.dest, chunk)
                self._intact.append(self._staging.copy(plan, chunk) == checksum)
            self._staged.popleft()
            self._reads.drop(read)
