"""A prefiller around the real `Leases` and lease table.

It keeps its own record of what each lease should be doing, and checks the real code against that.
"""

import math
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace

from kvconn.cache.identity import model_digest
from kvconn.cache.spec import KV, CacheSpec, Field, LayerSpec
from kvconn.handoff.lease_table import SLOT, LeaseTable, LeaseTableView
from kvconn.handoff.protocol.leases import Leases
from kvconn.handoff.protocol.messages import CLAIM, GONE, HELD, RELEASE, EngineDescription
from kvconn.handoff.protocol.tickets import Table, Ticket
from kvconn.rank import Endpoint
from tests.simulation.clock import Process, promise, promise_empty

HEADS = 6
BLOCKS = 24  # A block holds one token.
TABLE_SLOTS = 4  # So few that leases collide.
ONE_WAY_ROOM = 3  # So little that the socket fills.
STEP_SECONDS = 0.25
GARBAGE = None


@cache
def endpoints(ranks):
    """Describe an engine whose one layer is sharded over `ranks` ranks."""
    heads = HEADS // ranks
    described = []
    for rank in range(ranks):
        layer = LayerSpec(
            name="a",
            kind=KV,
            dtype="f",
            scales=(),
            first_head=rank * heads,
            heads=heads,
            total_heads=HEADS,
            page_tokens=1,
            fields=(Field(address=0, width=8, page_stride=0, head_stride=0, token_stride=0),),
        )
        spec = CacheSpec(device="cuda", num_blocks=BLOCKS, block_size=1, layers=(layer,))
        described.append(Endpoint(spec, addresses={}, absent={}))
    return tuple(described)


def kv(model, prompt, position):
    """Return what stands for a token's KV. It differs whenever the real KV would."""
    return model["weights"], prompt, position


@dataclass
class _Offer:
    """What the prefiller expects of one request's lease."""

    lease: bytes
    blocks: list
    deadline: float
    claims: set = field(default_factory=set)
    released: bool = False
    written: bool = False


class _OneWaySocket:
    """Both ends of the lease table's socket."""

    def __init__(self):
        self._messages = []

    def send(self, data, _flags):
        if len(self._messages) == ONE_WAY_ROOM:
            raise BlockingIOError
        self._messages.append(data)
        return len(data)

    def recv(self, _size):
        if not self._messages:
            raise BlockingIOError
        return self._messages.pop(0)


class Prefiller(Process):
    """One start of an engine: its scheduler, its ranks, and each rank's memory."""

    def __init__(self, world, address, model):
        super().__init__(world.clock)
        self._world = world
        self.address = address
        self.model = model
        self.id = world.unique()
        self.host = world.choose_host()
        self.ranks = [Process(world.clock) for _ in range(world.rng.choice([1, 2, 2, 3]))]
        self.memory = [[GARBAGE] * BLOCKS for _ in self.ranks]

        # The table and its view are the real classes, over plain memory and a simulated socket.
        self._table_memory = bytearray(TABLE_SLOTS * SLOT.size)
        one_way = _OneWaySocket()
        self._table = LeaseTable.__new__(LeaseTable)
        self._table._memory = self._table_memory
        self._table._receiver = one_way
        self.table_view = LeaseTableView.__new__(LeaseTableView)
        self.table_view._memory = self._table_memory
        self.table_view._sender = one_way
        self.table_view._connection = SimpleNamespace(alive=lambda: self.alive)
        self.table_view.close = lambda: None  # All decoders share this one view.

        description = EngineDescription(model, endpoints(len(self.ranks)), lease_table="")
        self._leases = Leases(description, world.lease, self._table)
        self._digest = model_digest(model)
        self._free_blocks = list(range(BLOCKS))
        self._offers = {}  # By request id.
        self._by_lease = {}
        self._stepping = False
        world.network.listeners[address] = self
        world.engines[self.id] = self

    def offer(self, prompt, family, writing_seconds):
        """Return a ticket, or None if the cache is full. The KV is written only after a while."""
        if len(self._free_blocks) < prompt.tokens:
            return None
        world = self._world
        now = self.clock.now
        request_id = world.unique().decode()
        blocks = [self._free_blocks.pop() for _ in range(prompt.tokens)]
        slot = world.rng.randrange(TABLE_SLOTS)
        lease = slot.to_bytes(2, "little") + world.unique()[2:]
        offer = _Offer(lease, blocks, deadline=now + world.lease)
        self._offers[request_id] = offer
        if writing_seconds == 0:
            self._write_kv(request_id, offer, prompt)
        elif writing_seconds < math.inf:
            self.after(writing_seconds, self._write_kv, request_id, offer, prompt)

        self._read_one_way()
        ticket = Ticket(
            address=self.address,
            engine=self.id,
            lease=lease,
            tokens=prompt.tokens,
            prompt=prompt.digest,
            model=self._digest,
            tables=(Table.pack(0, blocks),),
            family=family,
        )
        ticket = self._leases.offer(ticket, request_id, lambda: offer.written, now)
        if ticket.lease == lease:
            self._by_lease[lease] = offer
        else:  # It shares another sample's lease, so its own blocks are not needed.
            promise(ticket.lease in self._by_lease, "a lease revived")
            self._by_lease[ticket.lease].deadline = offer.deadline
            offer.released = True
        if not self._stepping:
            self._step()
        return ticket

    def handle(self, request):
        """Answer a message. The scheduler may run a step right after it."""
        self._read_one_way()
        reply = self._handle(request)
        if request.op == RELEASE or self._world.rng.random() < 0.2:
            self._free_ended()
        return reply

    def kill(self):
        self.alive = False
        for index in range(len(self.ranks)):
            self.kill_rank(index)

    def kill_rank(self, index):
        self.ranks[index].alive = False
        self.memory[index] = [GARBAGE] * BLOCKS

    def close(self):
        self._leases.end_all()
        for offer in self._offers.values():
            offer.claims.clear()
            offer.released = True
        self._free_ended()
        self.check_empty()
        self.kill()

    def check_empty(self):
        promise(len(self._free_blocks) == BLOCKS, "blocks are still held")
        promise(not any(self._table_memory), "the lease table still lists a lease")
        promise_empty(self._leases)

    def _read_one_way(self):
        for request in self._table.take_one_way():
            self._world.counts["one-way messages"] += 1
            self._handle(request, one_way=True)

    def _handle(self, request, one_way=False):
        reply = self._leases.handle(request, self.clock.now, one_way)
        if request.op == RELEASE:
            self._record_release(request)
        elif reply.state != GONE:
            self._record_reply(request, reply)
        return reply

    def _record_release(self, request):
        for offer in self._by_lease.values():
            offer.claims.discard(request.nonce)
            if request.family or offer.lease == request.lease:
                offer.released = True

    def _record_reply(self, request, reply):
        lease = reply.ticket.lease if reply.ticket else request.lease
        offer = self._by_lease.get(lease)
        promise(offer, "a lease revived")
        if request.op == CLAIM:
            offer.claims.add(request.nonce)
            if reply.state == HELD:
                offer.deadline = self.clock.now + self._world.lease

    def _step(self):
        self._free_ended()
        self._stepping = bool(self._offers)
        if self._stepping:
            self.after(STEP_SECONDS, self._step)

    def _free_ended(self):
        """Take back the blocks of the leases that have ended, and overwrite them at once."""
        self._read_one_way()
        now = self.clock.now
        for request_id in self._leases.take_ended(now):
            offer = self._offers.pop(request_id, None)
            promise(offer, "a lease was reported twice")
            self._by_lease.pop(offer.lease, None)
            if now < offer.deadline:
                promise(offer.released and not offer.claims, "a lease was cut short")
            else:
                self._world.counts["leases expired"] += 1
            listed = self.table_view.holds(offer.lease)
            promise(not listed, "blocks were freed while in the lease table")
            for block in offer.blocks:
                self._write(block, GARBAGE)
            self._free_blocks += offer.blocks
        for offer in self._offers.values():
            promise(now < offer.deadline, "a lease outlived its deadline")

    def _write_kv(self, request_id, offer, prompt):
        if request_id in self._offers:
            for position, block in enumerate(offer.blocks):
                self._write(block, kv(self.model, prompt.digest, position))
        offer.written = True

    def _write(self, block, content):
        for rank, memory in zip(self.ranks, self.memory, strict=True):
            if rank.alive:
                memory[block] = content
