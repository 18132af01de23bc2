"""A prefiller around the real `Leases`, `Announcements` and lease table.

It keeps its own record of what each lease should be doing, and checks the real code against that.
"""

import math
from dataclasses import dataclass, field
from types import SimpleNamespace

from kvconn.cache.identity import model_digest
from kvconn.handoff.lease_table import SLOT, LeaseTable, LeaseTableView
from kvconn.handoff.protocol.announcements import Announcements
from kvconn.handoff.protocol.leases import Leases
from kvconn.handoff.protocol.messages import CLAIM, GONE, HELD, RELEASE, EngineDescription
from kvconn.handoff.protocol.tickets import PrefillerAddress, Table, Ticket
from tests.simulation.caches import BLOCKS, GARBAGE, LAYERS, endpoints, first_token, kv
from tests.simulation.clock import Process, promise, promise_empty
from tests.simulation.prefill import Prefill, PrefillerRank

TABLE_SLOTS = 4  # So few that leases collide.
ONE_WAY_ROOM = 3  # So little that the socket fills.
STEP_SECONDS = 0.25


@dataclass
class _Offer:
    """What the prefiller expects of one request's lease."""

    blocks: list
    deadline: float
    ticket: Ticket | None = None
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
    """One start of an engine: its scheduler, its ranks, and the prefills that are running."""

    def __init__(self, world, address, model):
        super().__init__(world.clock)
        self._world = world
        self.address = address
        self.model = model
        self.id = world.unique()
        self.host = world.choose_host()
        self.ranks = [PrefillerRank(world) for _ in range(world.rng.choice([1, 2, 2, 3]))]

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

        description = EngineDescription(model, endpoints(len(self.ranks), self.host), "")
        self._leases = Leases(description, world.lease, self._table)
        recorded_leases = SimpleNamespace(
            offer=self._offer,
            handle=self._handle,
            has=self._leases.has,
            description_for=self._leases.description_for,
        )
        self.announcements = Announcements(recorded_leases, world.lease)
        self.lasting_address = PrefillerAddress(address, self.id, model_digest(model), 0, "")
        self.free_blocks = list(range(BLOCKS))
        self.prefills = []
        self.hangs_until = 0.0
        self._offers = {}  # By request id.
        self._by_lease = {}
        self._stepping = False
        world.network.listeners[address] = self
        world.engines[self.id] = self

    def offer(self, prompt, family, writing_seconds):
        """Prefill for a router that sends the legs in turn.

        Return a ticket, or None if the cache is full. The KV is written only after a while.
        """
        if len(self.free_blocks) < prompt.tokens:
            return None
        blocks = [self.free_blocks.pop() for _ in range(prompt.tokens)]
        ticket = Ticket(
            address=self.address,
            engine=self.id,
            lease=self.new_lease(),
            tokens=prompt.tokens,
            prompt=prompt.digest,
            model=self.lasting_address.model,
            tables=(),
            family=family,
        )
        return self.lease(self._world.unique().decode(), ticket, blocks, writing_seconds)

    def announce(self, prompt, call, queue_seconds, abort_after=math.inf):
        """Prefill for a router that sends the legs at once."""
        prefill = Prefill(self._world, self, prompt, call, queue_seconds)
        self.prefills.append(prefill)
        if abort_after < math.inf:
            self.after(abort_after, setattr, prefill, "aborted", True)
        self._keep_stepping()

    def new_lease(self):
        slot = self._world.rng.randrange(TABLE_SLOTS)
        return slot.to_bytes(2, "little") + self._world.unique()[2:]

    def lease(self, request_id, ticket, blocks, writing_seconds=None):
        """Finish `ticket` and offer it. Without `writing_seconds`, steps have written the KV."""
        now = self.clock.now
        ticket = ticket._replace(
            tables=(Table.pack(0, blocks),),
            first_token=first_token(self.model, ticket.prompt, ticket.family),
            unfinished=False,
        )
        offer = _Offer(blocks, deadline=now + self._world.lease)
        self._offers[request_id] = offer
        if writing_seconds is None:
            offer.written = True
        elif writing_seconds == 0:
            self._write_kv(request_id, offer, ticket.prompt)
        elif writing_seconds < math.inf:
            self.after(writing_seconds, self._write_kv, request_id, offer, ticket.prompt)

        self._read_one_way()
        ticket = self.announcements.offer(ticket, request_id, lambda: offer.written, now)
        self._keep_stepping()
        return ticket

    def take_back(self, blocks):
        """Free blocks, and overwrite them at once."""
        for block in blocks:
            self._write(block, GARBAGE)
            self.free_blocks.append(block)

    def handle(self, request, sender):
        """Answer a message. The scheduler may run a step right after it."""
        self._read_one_way()
        reply = self.announcements.handle(request, sender, self.clock.now)
        if reply:
            self._world.network.reply(self, reply, sender)
        self.send_updates()
        if request.op == RELEASE or self._world.rng.random() < 0.2:
            self._free_ended()

    def send_updates(self):
        for sender, reply in self.announcements.take_updates():
            self._world.network.reply(self, reply, sender)

    def kill(self):
        self.alive = False
        for rank in self.ranks:
            rank.kill()

    def close(self):
        self.announcements.end_all(self.clock.now)
        self.send_updates()
        self._leases.end_all()
        for offer in self._offers.values():
            offer.claims.clear()
            offer.released = True
        self._free_ended()
        self._check_no_leases()
        self.kill()

    def check_empty(self):
        promise(len(self.free_blocks) == BLOCKS, "blocks are still held")
        self._check_no_leases()
        for rank in self.ranks:
            rank.check_empty()

    def _check_no_leases(self):
        promise(not self._offers, "blocks are still held")
        promise(not any(self._table_memory), "the lease table still lists a lease")
        promise_empty(self._leases)
        bounded = ["_unannounced", "_closed_until", "_last_arrival"]
        promise_empty(self.announcements, bounded)

    def _read_one_way(self):
        for request in self._table.take_one_way():
            self._world.counts["one-way messages"] += 1
            self._handle(request, self.clock.now, one_way=True)

    def _offer(self, ticket, request_id, is_written, now):
        offer = self._offers[request_id]
        offer.ticket = ticket
        ticket = self._leases.offer(ticket, request_id, is_written, now)
        if ticket.lease == offer.ticket.lease:
            self._by_lease[ticket.lease] = offer
        else:  # It shares another sample's lease, so its own blocks are not needed.
            promise(ticket.lease in self._by_lease, "a lease revived")
            self._by_lease[ticket.lease].deadline = offer.deadline
            offer.released = True
        return ticket

    def _handle(self, request, now, one_way=False):
        reply = self._leases.handle(request, now, one_way)
        if request.op == RELEASE:
            self._record_release(request)
        elif reply.state != GONE:
            self._record_reply(request, reply)
        return reply

    def _record_release(self, request):
        for lease, offer in self._by_lease.items():
            offer.claims.discard(request.nonce)
            if request.family or lease == request.lease:
                offer.released = True

    def _record_reply(self, request, reply):
        lease = reply.ticket.lease if reply.ticket else request.lease
        offer = self._by_lease.get(lease)
        promise(offer, "a lease revived")
        if request.op == CLAIM:
            offer.claims.add(request.nonce)
            if reply.state == HELD:
                offer.deadline = self.clock.now + self._world.lease

    def _keep_stepping(self):
        if not self._stepping:
            self._step()

    def _step(self):
        self._free_ended()
        if self.clock.now >= self.hangs_until:
            self.announcements.stepped(self.clock.now)
        self._stepping = bool(self._offers or self.prefills)
        if self._stepping:
            self.after(STEP_SECONDS, self._step)

    def _free_ended(self):
        """Take back the blocks of the leases that have ended."""
        self._read_one_way()
        now = self.clock.now
        for request_id in self._leases.take_ended(now):
            offer = self._offers.pop(request_id, None)
            promise(offer, "a lease was reported twice")
            self._by_lease.pop(offer.ticket.lease, None)
            if now < offer.deadline:
                promise(offer.released and not offer.claims, "a lease was cut short")
            else:
                self._world.counts["leases expired"] += 1
            listed = self.table_view.holds(offer.ticket.lease)
            promise(not listed, "blocks were freed while in the lease table")
            self.take_back(offer.blocks)
        for offer in self._offers.values():
            promise(now < offer.deadline, "a lease outlived its deadline")

    def _write_kv(self, request_id, offer, prompt):
        if request_id in self._offers:
            for position, block in enumerate(offer.blocks):
                self._write(block, kv(self.model, prompt, position))
        offer.written = True

    def _write(self, block, content):
        for rank in self.ranks:
            for layer in LAYERS:
                rank.write(layer, block, content)
