"""Both ends of the nccl transport, and the communicator between them.

NCCL carries only the chunks, from the prefiller's staging slots to the decoder's. All else goes
over a TCP connection. After the handshake, both ends set up as follows:

1. Exchange Introductions, which settle which end acquires first.
2. Acquire room in both ranks' pools of communicators, and check that both GPUs have the memory.
3. The prefiller sends a UniqueId, and both make the communicator.
4. Move a few bytes, since NCCL makes its connections and buffers only on first use.

Each read then goes like this:

1. The decoder sends a ReadRequest.
2. Acquire both ranks' transfer locks.
3. The prefiller sends FirstChunkReady, and the chunks stream through the slots.
4. Meet at a barrier, and release the locks.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import NamedTuple

from kvconn.cache.groups import SlicesByPair
from kvconn.copy import driver
from kvconn.errors import TransferError
from kvconn.executor import Executor
from kvconn.handoff.transports.base import (
    Handshake,
    HandshakeReply,
    NetworkTransport,
    Reader,
    RowRange,
    TwoSidedReader,
    Unusable,
    open_connection,
)
from kvconn.handoff.transports.nccl import bindings
from kvconn.handoff.transports.nccl.barrier import acquire_in_order, barrier
from kvconn.handoff.transports.nccl.bindings import RECEIVER, SENDER
from kvconn.handoff.transports.nccl.pool import NcclContext
from kvconn.handoff.transports.ring import (
    CheckedRead,
    Chunk,
    ReadRequest,
    packed_rings,
    receive_read,
    tokens_fit,
)
from kvconn.net import wire
from kvconn.net.connection import Connection, HungUp
from kvconn.net.serving import ATTACHED, ServedConnection, Serving
from kvconn.rank import Endpoint, Rank

log = logging.getLogger(__name__)

NAME = "nccl"
POLL_SECONDS = 0.0001
WARM_UP_BYTES = 16 << 10  # This fits the smallest slot.
RETRY_SECONDS = 600  # `auto` avoids NCCL to a machine for this long after its set-up has stalled.
MAX_SET_UPS = 16  # Each holds a thread of the prefiller while it waits for room.

# A turn may wait long at a barrier, and could deadlock if the peer's turn then waited for a thread.
_NEXT_MESSAGE = ATTACHED._replace(extra_thread=True)

_TOKEN_TOO_LARGE = "a token is too large for nccl_staging"
_NCCL_TO_CONNECT = "NCCL to connect; check NCCL_SOCKET_IFNAME, and any firewall"


@wire.message("Introduction")
class Introduction(NamedTuple):
    """Each end's first message after the handshake."""

    lock_order: bytes
    evict: bool  # This end has no other transport, so an idle communicator may be closed for it.


@wire.message("Name", noun="NCCL id")
class UniqueId(NamedTuple):
    """Carries the id from which both ends make their communicator."""

    unique_id: bytes


@wire.message("Gathered", noun="notice of the first chunk")
class FirstChunkReady(NamedTuple):
    """Says that the first chunk is in its slot. A receive would only spin on the GPU until then."""


class _Stall(NamedTuple):
    """A set-up that failed only after longer than the timeout."""

    when: float
    reason: str


class NcclTransport(NetworkTransport):
    """The nccl transport of one rank. It holds the rank's context, and the latest stalls."""

    name = NAME
    needs_trial = True  # NCCL may fall back to its own sockets, which are slower than tcp.

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        _check_options(rank)
        self.context = NcclContext(rank)
        self._stalls: dict[str, _Stall] = {}  # By the peer's machine.
        self._set_ups = threading.Semaphore(MAX_SET_UPS)

    def objection(self, ours: Endpoint, peer: Endpoint) -> str | None:
        # Setting NCCL up takes seconds, which are wasted where the outcome is known.
        both_have_rdma = ours.rdma and peer.rdma
        if peer.machine != ours.machine and not both_have_rdma:
            return "without RDMA at both ends it would use sockets, more slowly than tcp"
        stall = self._stalls.get(peer.machine)
        if stall and time.monotonic() - stall.when < RETRY_SECONDS:
            return stall.reason
        return None

    def connect(self, peer: Endpoint, pairs: SlicesByPair) -> Reader:
        began = time.monotonic()
        try:
            return NcclReader(self.context, peer.addresses[NAME], pairs)
        except TimeoutError:
            raise  # The peer is silent, which is no fault of NCCL's.
        except (driver.CudaError, OSError, TransferError) as error:
            now = time.monotonic()
            if now - began > self._rank.options.timeout:
                self._stalls[peer.machine] = _Stall(now, str(error))
            raise

    def serve(self, connection: ServedConnection, handshake: Handshake) -> Serving:
        pairs = handshake.pairs
        slot_bytes = min(handshake.slot_bytes, self.context.slots.step)
        if not tokens_fit(self._rank, pairs, slot_bytes):
            connection.send(HandshakeReply(refusal=_TOKEN_TOO_LARGE))
            return
        if not self._set_ups.acquire(blocking=False):
            connection.send(HandshakeReply(refusal=f"it is setting up {MAX_SET_UPS} communicators"))
            return
        with ExitStack() as stack:
            try:
                connection.send(HandshakeReply(slot_bytes))
                yield _NEXT_MESSAGE._replace(seconds=self._rank.options.timeout)
                channel = Channel(self.context, connection, pairs, slot_bytes, SENDER)
                stack.callback(channel.close)
                log.info("kvconn: serving a decoder over nccl: %s", channel.set_up())
            finally:
                self._set_ups.release()
            caches = [ring.cache for ring in channel.rings]
            while True:
                yield _NEXT_MESSAGE
                channel.send(receive_read(connection, caches))

    def pause(self) -> None:
        self.context.wait_for_aborts()

    def close(self) -> None:
        self.context.close()


def _check_options(rank: Rank) -> None:
    """Keep `auto` from opening ports that the options do not allow.

    NCCL listens beyond loopback, on ports of its own choosing.
    """
    options = rank.options
    if options.backend == "auto" and rank.cache.device == "cuda":
        if not options.host:
            raise Unusable("host is not set")
        if options.ports:
            raise Unusable("ports is set, and NCCL cannot keep to them")
    elif options.backend == NAME and options.ports:
        log.warning("kvconn: NCCL opens ports of its own choosing, beyond the option ports")


class NcclReader(TwoSidedReader):
    """Reads from one prefiller rank over a channel of its own. One thread calls it at a time."""

    transport = NAME

    def __init__(self, context: NcclContext, address: str, pairs: SlicesByPair) -> None:
        super().__init__(context.rank.copier)
        handshake = Handshake(NAME, pairs, slot_bytes=context.slots.step)
        with ExitStack() as stack:
            self._connection, terms = open_connection(context.rank, address, handshake, stack)
            self._channel = Channel(context, self._connection, pairs, terms.slot_bytes, RECEIVER)
            stack.callback(self._channel.close)
            self.explanation = self._channel.set_up()
            self._stack = stack.pop_all()

    def read(self, rows: RowRange) -> None:
        self._channel.fetch(rows)

    def alive(self) -> bool:
        return self._connection.alive()

    def close(self) -> None:
        self._stack.close()


class Channel:
    """One end of a communicator, with the connection that steers it.

    One thread uses it at a time. After `close`, the abort runs on a "kvconn-abort" thread.

        State          Holds                         Goes on to
        new            nothing                       ready, by `set_up`
        ready          room in the pool              transferring, by `send` or `fetch`
        transferring   room, and the transfer lock   ready, when both ends have finished
        failed         whatever it held              aborting; only `close` may be called
        aborting       whatever it held              closed, once NCCL has stopped

    An error in any state leads to "failed", and `close` in any state to "aborting".
    """

    def __init__(
        self,
        context: NcclContext,
        connection: Connection,
        pairs: SlicesByPair,
        slot_bytes: int,
        role: int,
    ) -> None:
        rank = context.rank
        if not tokens_fit(rank, pairs, slot_bytes):
            raise TransferError(_TOKEN_TOO_LARGE)
        self._rank = rank
        self._context = context
        self._connection = connection
        self._role = role
        self._acquires_first = False
        self._holds_transfer_lock = False
        self.rings = packed_rings(rank, pairs, rank.cache.device, context.slots, slot_bytes)
        # The stack unwinds in reverse, so these two follow the abort that `set_up` adds. Until the
        # abort has ended, NCCL may still use the slots.
        self._stack = ExitStack()
        self._stack.callback(context.pool.release, connection)
        self._stack.callback(self._release_transfer_lock)

    def set_up(self) -> str:
        """Make the communicator, and return what it costs, for the log."""
        pool = self._context.pool
        evict = self._introduce()
        admit = partial(self._admit, evict)
        self._acquire_at_both_ends("a free communicator; raise nccl_peers", admit)
        with self._rank.copier.device_context():
            free_before = driver.free_memory()
            self._make_communicator()
            self._warm_up()
            used_mib = max(0, free_before - driver.free_memory()) >> 20
        self._context.kernels_loaded = True
        # The warm-up left the communicator idle, but it must not be evicted before its first read.
        pool.set_idle(self._connection, False)
        limit = self._rank.options.nccl_peers
        return f"communicator {len(pool.held)} of {limit}, about {used_mib} MiB of the GPU"

    def send(self, read: CheckedRead) -> None:
        """Run the prefiller's side of one read."""

        def post_send(chunk: Chunk) -> None:
            if chunk.first == read.start:
                self._connection.send(FirstChunkReady())
            self._post(chunk)

        with self._transferring():
            self.rings[read.pair].fill(
                read.blocks,
                read.start,
                read.stop,
                wait_drained=self._wait_for_oldest_chunk,
                filled=post_send,
            )
            barrier(self._connection, "the end")

    def fetch(self, rows: RowRange) -> None:
        """Run the decoder's side of one read."""
        self._connection.send(ReadRequest.of(rows))
        ring = self.rings[rows.pair]
        unposted = iter(ring.chunks(rows.start, rows.stop))

        def post_next_receive() -> None:
            chunk = next(unposted, None)
            if chunk is not None:
                self._post(chunk)

        with self._transferring():
            if rows.start < rows.stop:
                self._connection.receive(FirstChunkReady)
            # Every slot gets a receive now, and another each time that it is drained.
            for _ in self._context.slots:
                post_next_receive()
            ring.drain(
                rows.dest,
                rows.start,
                rows.stop,
                wait_filled=lambda chunk: self._wait_for_oldest_chunk(),
                drained=lambda chunk: post_next_receive(),
            )
            # If the sender aborts, the receives here can end as usual but with wrong bytes. Such a
            # sender never reaches this barrier, so passing it shows that the bytes are good.
            barrier(self._connection, "the end")

    def close(self) -> None:
        """Hang up, and abort the communicator in the background.

        An abort can wait long for the peer or the GPU, so each has a thread of its own. The caller
        need not wait for it, because NCCL touches only the slots and never the cache.
        """
        self._context.pool.hang_up(self._connection)
        with closing(Executor("kvconn-abort")) as executor:
            future = executor.submit(self._abort)
        if future.done() and future.exception():  # No thread could start.
            self._abort()

    def _admit(self, evict: bool, seconds: float) -> bool:
        if not self._context.pool.acquire(self._connection, evict, seconds):
            return False
        self._context.require_memory()
        return True

    def _abort(self) -> None:
        try:
            with self._rank.copier.device_context():
                self._stack.close()
        except Exception:
            log.exception("kvconn: an NCCL communicator could not be aborted")

    def _introduce(self) -> bool:
        """Settle which end acquires first. Return whether either end may evict a communicator."""
        ours = Introduction(self._context.lock_order, evict=self._rank.options.backend == NAME)
        self._connection.send(ours)
        theirs = self._connection.receive(Introduction)
        if theirs.lock_order == ours.lock_order:
            raise TransferError("NCCL cannot connect a GPU to itself")
        self._acquires_first = ours.lock_order < theirs.lock_order
        return ours.evict or theirs.evict

    def _make_communicator(self) -> None:
        unique_id = self._send_id() if self._role == SENDER else self._receive_id()
        self._communicator = bindings.Communicator(unique_id, self._role)
        self._stack.callback(self._communicator.abort)
        barrier(self._connection, _NCCL_TO_CONNECT, partial(_poll, self._communicator.ready))

    def _send_id(self) -> bytes:
        unique_id = b""

        def make_id(seconds: float) -> bool:
            nonlocal unique_id
            unique_id = bindings.unique_id()
            return True

        # The id is made inside a barrier so that, if NCCL cannot start, the peer learns why.
        barrier(self._connection, "NCCL to start", make_id)
        self._connection.send(UniqueId(unique_id))
        return unique_id

    def _receive_id(self) -> bytes:
        barrier(self._connection, "NCCL to start")
        return self._connection.receive(UniqueId).unique_id

    def _warm_up(self) -> None:
        with self._transferring():
            self._communicator.post(self._context.slots[0], WARM_UP_BYTES)
            has_moved = partial(_poll, self._communicator.take_ended)
            barrier(self._connection, _NCCL_TO_CONNECT, has_moved)

    @contextmanager
    def _transferring(self) -> Iterator[None]:
        """Hold both ranks' transfer locks.

        An error leaves the lock held on purpose, since NCCL may use the slots until the abort.
        """
        self._context.pool.set_idle(self._connection, False)
        self._acquire_at_both_ends("other NCCL transfers to end", self._acquire_transfer_lock)
        with self._rank.copier.device_context():
            yield
        self._release_transfer_lock()
        self._context.pool.set_idle(self._connection, True)

    def _acquire_at_both_ends(self, what: str, acquire: Callable[[float], bool]) -> None:
        acquire_in_order(self._connection, what, self._acquires_first, acquire)

    def _acquire_transfer_lock(self, seconds: float) -> bool:
        self._holds_transfer_lock = self._context.transfer_lock.acquire(timeout=seconds)
        return self._holds_transfer_lock

    def _release_transfer_lock(self) -> None:
        if self._holds_transfer_lock:
            self._holds_transfer_lock = False
            self._context.transfer_lock.release()

    def _post(self, chunk: Chunk) -> None:
        self._communicator.post(self._context.slots[chunk.slot], chunk.size)

    def _wait_for_oldest_chunk(self) -> None:
        """Wait until NCCL has moved the oldest chunk that was posted."""

        def has_moved() -> bool:
            if self._communicator.take_ended():
                return True
            if not self._connection.alive():  # NCCL itself may not notice that the peer is gone.
                raise HungUp
            return False

        if not _poll(has_moved, self._rank.options.timeout):
            raise TimeoutError


def _poll(done: Callable[[], bool], seconds: float) -> bool:
    """Call `done` until it returns True or `seconds` have passed, and return its last answer."""
    deadline = time.monotonic() + seconds
    while True:
        # The clock is read first, so a process that was frozen meanwhile still asks once more.
        overdue = time.monotonic() > deadline
        if done():
            return True
        if overdue:
            return False
        time.sleep(POLL_SECONDS)
