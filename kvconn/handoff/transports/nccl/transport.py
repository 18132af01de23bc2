"""One communicator between a prefiller's rank and a decoder's, and the transfers on it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import NamedTuple

from kvconn.cache.groups import SlicesByPair
from kvconn.cache.plan import Blocks
from kvconn.cache.slots import packed_slots, slot_rows, token_bytes
from kvconn.copy import driver
from kvconn.copy.base import Fence
from kvconn.errors import TransferError
from kvconn.handoff.transports.base import (
    Handshake,
    HandshakeReply,
    RowRange,
    StepwiseTransfer,
    Transfer,
    open_connection,
)
from kvconn.handoff.transports.nccl import bindings
from kvconn.handoff.transports.nccl.barrier import barrier, take_in_order
from kvconn.handoff.transports.nccl.pool import NcclContext
from kvconn.handoff.transports.ring import Chunk, ReadRequest, Ring, reads
from kvconn.net import wire
from kvconn.net.connection import Connection, HungUp

log = logging.getLogger(__name__)

NAME = "nccl"
SENDER, RECEIVER = 0, 1
NAP_SECONDS = 0.0001
WARM_UP_BYTES = 16 << 10  # fits the smallest slot
_TOO_LARGE = "a token is too large for nccl_staging"
_CONNECTING = "NCCL to connect; check NCCL_SOCKET_IFNAME, and any firewall"


@wire.message("Introduction")
class Introduction(NamedTuple):
    order: bytes
    evict: bool  # with no other back end to go to, an idle communicator may be closed for this


@wire.message("Name")
class UniqueId(NamedTuple):
    unique_id: bytes


@wire.message("Gathered")
class FirstChunkReady(NamedTuple):
    """The first chunk is ready. Until then a receive would only spin on the decoder's GPU."""


class Channel:
    """Both ends run the same steps. After any error it can only be closed."""

    def __init__(
        self, hub: NcclContext, link: Connection, legs: SlicesByPair, slot_bytes: int, role: int
    ) -> None:
        rank, cache = hub.rank, hub.rank.cache
        self._hub, self._link, self._role, self._has_turn = hub, link, role, False
        if not _fits(hub, legs, slot_bytes):
            raise TransferError(_TOO_LARGE)
        self.rings = [
            Ring(rank, shares, packed_slots(cache, shares, cache.device, hub.slots, rows))
            for shares, rows in zip(legs, slot_rows(cache, legs, slot_bytes), strict=True)
        ]
        self._stack = ExitStack()
        self._stack.callback(hub.places.free, link)
        self._stack.callback(self._end_turn)  # after the abort: until then, NCCL has the slots

    def set_up(self) -> str:
        """Make the communicator, and say what it costs."""
        hub, link, options = self._hub, self._link, self._hub.rank.options
        ours = Introduction(hub.order, options.backend == NAME)
        link.send(ours)
        theirs = link.receive(Introduction)
        if theirs.order == ours.order:
            raise TransferError("NCCL cannot connect a GPU to itself")
        self._first = ours.order < theirs.order
        admit = partial(hub.places.take, link, ours.evict or theirs.evict)
        take_in_order(link, "a free communicator; raise nccl_peers", self._first, admit)
        with hub.rank.copier.device_context():
            free = driver.free_memory()
            self._communicator = bindings.Communicator(self._agree_on_name(), self._role)
            self._stack.callback(self._communicator.abort)
            barrier(link, _CONNECTING, lambda s: _poll(self._communicator.ready, s))
            with self._turn():  # NCCL makes its connections and buffers on first use
                self._communicator.post(hub.slots[0], WARM_UP_BYTES)
                barrier(link, _CONNECTING, lambda s: _poll(self._communicator.take_ended, s))
            taken = max(0, free - driver.free_memory()) >> 20
        hub.places.set_idle(link, False)  # it is about to be used
        count = len(hub.places.held)
        return f"communicator {count} of {options.nccl_peers}, about {taken} MiB of the GPU"

    def send(self, ring: Ring, blocks: Blocks, start: int, stop: int) -> None:
        def filled(chunk: Chunk) -> None:
            if chunk.first == start:
                self._link.send(FirstChunkReady())
            self._post(chunk)

        with self._turn():
            ring.fill(blocks, start, stop, self._wait, filled)
            barrier(self._link, "the end")

    def fetch(self, leg: int, source: Blocks, dest: Blocks | None, start: int, stop: int) -> None:
        self._link.send(ReadRequest.of(leg, source, start, stop))
        with self._turn():
            unposted = iter(self.rings[leg].chunks(start, stop))

            def post_next(_: object) -> None:
                if chunk := next(unposted, None):
                    self._post(chunk)

            if start < stop:
                self._link.receive(FirstChunkReady)
            for slot in self._hub.slots:
                post_next(slot)
            self.rings[leg].drain(dest, start, stop, lambda _: self._wait(), post_next)
            # A sender that aborts can let our receives finish with rubbish. It does not get here.
            barrier(self._link, "the end")

    def close(self) -> None:
        """An abort can wait on the peer or the GPU, so nobody waits for it. It spares the cache."""
        self._hub.places.leave(self._link)

        def abort() -> None:
            with self._hub.rank.copier.device_context():
                self._stack.close()

        threading.Thread(target=abort, name="kvconn-abort", daemon=True).start()

    def _agree_on_name(self) -> bytes:
        made: list[bytes] = []

        def make(_: float) -> bool:
            made.append(bindings.unique_id())
            return True

        barrier(self._link, "NCCL to start", make if self._role == SENDER else None)
        if not made:
            return self._link.receive(UniqueId).unique_id
        self._link.send(UniqueId(made[0]))
        return made[0]

    @contextmanager
    def _turn(self) -> Iterator[None]:
        def take(seconds: float) -> bool:
            self._has_turn = self._hub.turn.acquire(timeout=seconds)
            return self._has_turn

        self._hub.places.set_idle(self._link, False)
        take_in_order(self._link, "other NCCL transfers to end", self._first, take)
        with self._hub.rank.copier.device_context():
            yield
        self._end_turn()
        self._hub.places.set_idle(self._link, True)

    def _end_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self._hub.turn.release()

    def _post(self, chunk: Chunk) -> None:
        self._communicator.post(self._hub.slots[chunk.slot], chunk.size)

    def _wait(self) -> None:
        def ended() -> bool:
            if self._communicator.take_ended():
                return True
            if not self._link.alive():
                raise HungUp
            return False

        if not _poll(ended, self._hub.rank.options.timeout):
            raise TimeoutError


def attend(hub: NcclContext, link: Connection, request: Handshake) -> None:
    """The prefiller's side."""
    slot_bytes = min(request.slot_bytes, hub.slots.step)
    if not _fits(hub, request.pairs, slot_bytes):
        link.send(HandshakeReply(refusal=_TOO_LARGE))
        return
    link.send(HandshakeReply(slot_bytes))
    with closing(Channel(hub, link, request.pairs, slot_bytes, SENDER)) as channel:
        log.info("kvconn: serving a decoder over nccl: %s", channel.set_up())
        for read in reads(link, channel.rings):
            channel.send(*read)


class NcclReader:
    transport = NAME
    one_sided = False

    def __init__(self, hub: NcclContext, address: str, legs: SlicesByPair) -> None:
        self._copier = hub.rank.copier
        with ExitStack() as stack:
            request = Handshake(NAME, legs, hub.slots.step)
            link, welcome = open_connection(hub.rank, address, request, stack)
            self._channel = Channel(hub, link, legs, welcome.slot_bytes, RECEIVER)
            stack.callback(self._channel.close)
            self.explanation = self._channel.set_up()
            self._link, self._stack = link, stack.pop_all()

    def submit(self, ranges: Sequence[RowRange], after: Fence) -> Transfer:
        return StepwiseTransfer(self._copier, lambda rows: self.read(*rows), ranges, after)

    def read(self, leg: int, source: Blocks, dest: Blocks | None, start: int, stop: int) -> None:
        self._channel.fetch(leg, source, dest, start, stop)

    def alive(self) -> bool:
        return self._link.alive()

    def close(self) -> None:
        self._stack.close()


def _fits(hub: NcclContext, legs: SlicesByPair, slot_bytes: int) -> bool:
    return all(token_bytes(hub.rank.cache, shares) <= slot_bytes for shares in legs)


def _poll(done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        overdue = time.monotonic() > deadline
        if done():
            return True
        if overdue:
            return False
        time.sleep(NAP_SECONDS)
