"""One communicator between a prefiller's rank and a decoder's, and the transfers on it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import NamedTuple

from kvconn.backends.link import HungUp, Link
from kvconn.backends.nccl import library
from kvconn.backends.nccl.hub import Hub
from kvconn.backends.nccl.meeting import meet, take_in_order
from kvconn.backends.opening import Open, Welcome, open_link
from kvconn.backends.ring import Chunk, Read, Ring, packed_slots, reads, token_bytes
from kvconn.cache.plan import Blocks, Route
from kvconn.cache.shards import Share
from kvconn.copy import driver
from kvconn.errors import TransferError

log = logging.getLogger(__name__)

NAME = "nccl"
SENDER, RECEIVER = 0, 1
NAP_SECONDS = 0.0001
WARM_UP_BYTES = 16 << 10  # fits the smallest slot
_TOO_LARGE = "a token is too large for nccl_staging"
_CONNECTING = "NCCL to connect; check NCCL_SOCKET_IFNAME, and any firewall"


class Introduction(NamedTuple):
    order: bytes
    evict: bool  # with no other back end to go to, an idle communicator may be closed for this


class Name(NamedTuple):
    unique_id: bytes


class Gathered(NamedTuple):
    """The first chunk is ready. Until then a receive would only spin on the decoder's GPU."""


class Channel:
    """Both ends run the same steps. After any error it can only be closed."""

    def __init__(
        self, hub: Hub, link: Link, shares: Sequence[Share], slot_tokens: int, role: int
    ) -> None:
        rank = hub.rank
        self._hub, self._link, self._role, self._has_turn = hub, link, role, False
        if slot_tokens * token_bytes(rank.cache, shares) > hub.slots.step:
            raise TransferError(_TOO_LARGE)
        slots = packed_slots(rank.cache, shares, rank.cache.device, hub.slots, slot_tokens)
        self._ring = Ring(rank, shares, slots)
        self.token_bytes = self._ring.token_bytes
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
        with hub.rank.copier.active():
            free = driver.free_memory()
            self._communicator = library.Communicator(self._agree_on_name(), self._role)
            self._stack.callback(self._communicator.abort)
            meet(link, _CONNECTING, lambda s: _poll(self._communicator.ready, s))
            with self._turn():  # NCCL makes its connections and buffers on first use
                self._communicator.post(hub.slots[0], WARM_UP_BYTES)
                meet(link, _CONNECTING, lambda s: _poll(self._communicator.take_ended, s))
            taken = max(0, free - driver.free_memory()) >> 20
        hub.places.set_idle(link, False)  # it is about to be used
        count = len(hub.places.held)
        return f"communicator {count} of {options.nccl_peers}, about {taken} MiB of the GPU"

    def send(self, blocks: Blocks, start: int, stop: int) -> None:
        def filled(chunk: Chunk) -> None:
            if chunk.first == start:
                self._link.send(Gathered())
            self._post(chunk)

        with self._turn():
            self._ring.fill(blocks, start, stop, self._wait, filled)
            meet(self._link, "the end")

    def fetch(self, source: Blocks, dest: Blocks | None, start: int, stop: int) -> None:
        self._link.send(Read.of(source, start, stop))
        with self._turn():
            unposted = iter(self._ring.chunks(start, stop))

            def post_next(_: object) -> None:
                if chunk := next(unposted, None):
                    self._post(chunk)

            if start < stop:
                self._link.receive(Gathered)
            for slot in self._hub.slots:
                post_next(slot)
            self._ring.drain(dest, start, stop, lambda _: self._wait(), post_next)
            # A sender that aborts can let our receives finish with rubbish. It does not get here.
            meet(self._link, "the end")

    def close(self) -> None:
        """An abort can wait on the peer or the GPU, so nobody waits for it. It spares the cache."""
        self._hub.places.leave(self._link)

        def abort() -> None:
            with self._hub.rank.copier.active():
                self._stack.close()

        threading.Thread(target=abort, name="kvconn-abort", daemon=True).start()

    def _agree_on_name(self) -> bytes:
        made: list[bytes] = []

        def make(_: float) -> bool:
            made.append(library.unique_id())
            return True

        meet(self._link, "NCCL to start", make if self._role == SENDER else None)
        if not made:
            return self._link.receive(Name).unique_id
        self._link.send(Name(made[0]))
        return made[0]

    @contextmanager
    def _turn(self) -> Iterator[None]:
        def take(seconds: float) -> bool:
            self._has_turn = self._hub.turn.acquire(timeout=seconds)
            return self._has_turn

        self._hub.places.set_idle(self._link, False)
        take_in_order(self._link, "other NCCL transfers to end", self._first, take)
        with self._hub.rank.copier.active():
            yield
        self._end_turn()
        self._hub.places.set_idle(self._link, True)

    def _end_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self._hub.turn.release()

    def _post(self, chunk: Chunk) -> None:
        self._communicator.post(self._hub.slots[chunk.slot], chunk.tokens * self.token_bytes)

    def _wait(self) -> None:
        def ended() -> bool:
            if self._communicator.take_ended():
                return True
            if not self._link.alive():
                raise HungUp
            return False

        if not _poll(ended, self._hub.rank.options.timeout):
            raise TimeoutError


def attend(hub: Hub, link: Link, request: Open) -> None:
    """The prefiller's side."""
    cache = hub.rank.cache
    slot_tokens = min(request.slot_bytes, hub.slots.step) // token_bytes(cache, request.shares)
    link.send(Welcome(slot_tokens, "" if slot_tokens > 0 else _TOO_LARGE))
    if slot_tokens > 0:
        with closing(Channel(hub, link, request.shares, slot_tokens, SENDER)) as channel:
            log.info("kvconn: serving a decoder over nccl: %s", channel.set_up())
            for read in reads(link, cache):
                channel.send(*read)


class NcclReader:
    backend = NAME
    in_place: Route | None = None

    def __init__(self, hub: Hub, address: str, shares: Sequence[Share]) -> None:
        with ExitStack() as stack:
            request = Open(NAME, tuple(shares), hub.slots.step)
            link, slot_tokens = open_link(hub.rank, address, request, stack)
            self._channel = Channel(hub, link, shares, slot_tokens, RECEIVER)
            stack.callback(self._channel.close)
            self.explanation, self.token_bytes = self._channel.set_up(), self._channel.token_bytes
            self._link, self._stack = link, stack.pop_all()

    def read(self, source: Blocks, dest: Blocks | None, start: int, stop: int) -> None:
        self._channel.fetch(source, dest, start, stop)

    def alive(self) -> bool:
        return self._link.alive()

    def close(self) -> None:
        self._stack.close()


def _poll(done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        overdue = time.monotonic() > deadline
        if done():
            return True
        if overdue:
            return False
        time.sleep(NAP_SECONDS)
