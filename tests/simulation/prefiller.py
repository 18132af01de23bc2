"""A prefiller around the real `Leases` and board. It keeps its own books, to check them by."""

import math
from array import array
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace

from kvconn.cache.identity import model_digest
from kvconn.cache.spec import KV, CacheSpec, Field, LayerSpec
from kvconn.handoff.lease_table import _ENTRY, LeaseTable, LeaseTableView
from kvconn.handoff.protocol.leases import Leases
from kvconn.handoff.protocol.messages import CLAIM, GONE, HELD, RELEASE, EngineDescription
from kvconn.handoff.protocol.tickets import Table, Ticket
from kvconn.rank import Endpoint
from tests.simulation.clock import Process, promise

HEADS, BLOCKS = 6, 24
SLOTS = 4  # of the board: so few that leases collide
STEP_SECONDS = 0.25
GARBAGE = None


@cache
def endpoints(ranks):
    heads, fields = HEADS // ranks, (Field(0, 8, 0, 0, 0),)
    layers = (LayerSpec("a", KV, "f", (), i * heads, heads, HEADS, 1, fields) for i in range(ranks))
    return tuple(Endpoint(CacheSpec("cuda", BLOCKS, 1, (layer,)), {}, {}) for layer in layers)


def kv(model, prompt, position):
    return model["weights"], prompt, position


@dataclass
class _Offer:
    lease: bytes
    blocks: list
    deadline: float
    holders: set = field(default_factory=set)
    released: bool = False


class _Notes(list):
    """The board's socket, with so little room that it fills."""

    def send(self, note, _flags):
        if len(self) == 3:
            raise BlockingIOError
        self.append(note)
        return len(note)

    def recv(self, _size):
        if not self:
            raise BlockingIOError
        return self.pop(0)


class Prefiller(Process):
    """One start of an engine. A block holds one token."""

    def __init__(self, world, address, model):
        super().__init__(world.clock)
        self._world, self.address, self.model = world, address, model
        self.id, self.host = world.unique(), world.rng.random() < 0.25
        self.ranks = [Process(world.clock) for _ in range(world.rng.choice([1, 2, 2, 3]))]
        self.memory = [[GARBAGE] * BLOCKS for _ in self.ranks]
        board, self.view = LeaseTable.__new__(LeaseTable), LeaseTableView.__new__(LeaseTableView)
        board._memory = self.view._memory = bytearray(SLOTS * _ENTRY.size)
        board._notes = self.view._notes = _Notes()
        self._board = board
        self.view._link = SimpleNamespace(alive=lambda: self.alive)
        self._leases = Leases(
            EngineDescription(model, endpoints(len(self.ranks)), ""), world.lease, board
        )
        self._digest, self._free = model_digest(model), list(range(BLOCKS))
        self._offers, self._by_lease, self._stepping = {}, {}, False
        world.network.listeners[address] = world.engines[self.id] = self

    def offer(self, prompt, tokens, family, writing):
        """A ticket, if there is room. The KV is complete only after `writing` seconds."""
        if len(self._free) < tokens:
            return None
        world, now, name = self._world, self.clock.now, self._world.unique().decode()
        blocks, written = [self._free.pop() for _ in range(tokens)], []
        lease = bytes([world.rng.randrange(SLOTS), 0]) + world.unique()[2:]
        offer = self._offers[name] = _Offer(lease, blocks, now + world.lease)

        def write():
            if name in self._offers:
                for position, block in enumerate(blocks):
                    self._write(block, kv(self.model, prompt, position))
            written.append(True)

        if not writing:
            write()
        elif writing < math.inf:
            self.after(writing, write)
        self._read_notes()
        tables = (Table(0, array("i", blocks).tobytes()),)
        ticket = Ticket(self.address, self.id, lease, tokens, prompt, self._digest, tables, family)
        ticket = self._leases.grant(ticket, name, lambda: bool(written), now)
        if ticket.lease == lease:
            self._by_lease[lease] = offer
        else:  # it shares another sample's, so its own blocks are not needed
            promise(ticket.lease in self._by_lease, "a lease revived")
            self._by_lease[ticket.lease].deadline, offer.released = offer.deadline, True
        if not self._stepping:
            self._step()
        return ticket

    def handle(self, request):
        self._read_notes()
        reply = self._handle(request)
        if request.op == RELEASE or self._world.rng.random() < 0.2:
            self._reap()
        return reply

    def _read_notes(self):
        for note in self._board.take_notes():
            self._world.tally["notes read"] += 1
            self._handle(note, noted=True)

    def _handle(self, request, noted=False):
        now = self.clock.now
        reply = self._leases.handle(request, now, noted)
        if request.op == RELEASE:
            for offer in self._by_lease.values():
                offer.holders.discard(request.nonce)
                offer.released |= bool(request.family) or offer.lease == request.lease
        elif reply.state != GONE:
            offer = self._by_lease.get(reply.ticket.lease if reply.ticket else request.lease)
            promise(offer, "a lease revived")
            if request.op == CLAIM:
                offer.holders.add(request.nonce)
                if reply.state == HELD:
                    offer.deadline = now + self._world.lease
        return reply

    def kill(self):
        self.alive = False
        for index in range(len(self.ranks)):
            self.kill_rank(index)

    def kill_rank(self, index):
        self.ranks[index].alive, self.memory[index] = False, [GARBAGE] * BLOCKS

    def close(self):
        self._leases.end_all()
        for offer in self._offers.values():
            offer.holders, offer.released = set(), True
        self._reap()
        self.check_empty()
        self.kill()

    def check_empty(self):
        promise(len(self._free) == BLOCKS, "blocks are still held")
        promise(not any(self.view._memory), "the board still holds a lease")
        for name, table in vars(self._leases).items():
            promise(
                not (isinstance(table, dict | set | list) and table), f"{name} still holds some"
            )

    def _step(self):
        self._reap()
        self._stepping = bool(self._offers)
        if self._stepping:
            self.after(STEP_SECONDS, self._step)

    def _reap(self):
        self._read_notes()
        now = self.clock.now
        for name in self._leases.take_ended(now):
            offer = self._offers.pop(name, None)
            promise(offer, "a lease was reported twice")
            self._by_lease.pop(offer.lease, None)
            if now < offer.deadline:
                promise(offer.released and not offer.holders, "a lease was cut short")
            else:
                self._world.tally["leases expired"] += 1
            promise(not self.view.holds(offer.lease), "blocks were freed while on the board")
            for block in offer.blocks:
                self._write(block, GARBAGE)
            self._free += offer.blocks
        for offer in self._offers.values():
            promise(now < offer.deadline, "a lease outlived its deadline")

    def _write(self, block, content):
        for rank, memory in zip(self.ranks, self.memory, strict=True):
            if rank.alive:
                memory[block] = content
