"""A decoder's scheduler around the real `Claims`, used as `Consumer` and the vLLM adapter do."""

import enum
import math
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from kvconn.errors import Cause, Failure
from kvconn.handoff.consumer import LEASE_MARGIN_SECONDS, TICK_SECONDS, Consumer
from kvconn.handoff.protocol.claims import ABSENT_RETRY_SECONDS, Claims
from kvconn.loads import Load
from tests.simulation.caches import endpoints, first_token, kv
from tests.simulation.clock import Process, promise, promise_empty
from tests.simulation.rank import Rank

WAKE_SECONDS = 0.0005  # From a request's or a reply's arrival to the scheduler's next step.
LIMIT_RATE = 0.01  # The share of messages that a limit of the decoder's process stops.


class _Phase(enum.Enum):
    WAITING = enum.auto()  # For a grant or a miss, and for free blocks.
    LOADING = enum.auto()
    ABORTED = enum.auto()  # During its load, which must end before the request can.
    RECOMPUTING = enum.auto()


@dataclass
class _Request:
    """A request from its arrival to its end."""

    prompt: object
    ticket: object  # The one that it came with.
    room_at: float  # A busy decoder has no blocks for it until then.
    last_heard: float  # The decoder's running time when the prefiller last replied.
    phase: _Phase = _Phase.WAITING
    reports: list = field(default_factory=list)  # Whether each rank that has reported loaded it.
    load: Load | None = None  # Its latest.
    has_first_token: bool = False


class Decoder(Process):
    """One start of an engine: its scheduler, its requests and its ranks."""

    def __init__(self, world, model):
        super().__init__(world.clock)
        self._world = world
        self._model = model
        self.host = world.choose_host()
        self.maps = world.rng.random() < 0.7  # Whether it reads a cache on its host in place.
        self.ranks = [Rank(world, self, index) for index in range(world.rng.choice([1, 1, 2, 3]))]
        # A scheduler can be wrong about mapping, and its ranks then get an unfinished ticket.
        expects_to_map = self.maps and world.rng.random() < 0.7
        ranks = endpoints(len(self.ranks), self.host)
        self._claims = Claims(model, ranks, world.timeout, expects_to_map)
        self._consumer = Consumer.__new__(Consumer)  # Only its `first_token` is used.
        self._consumer._claims = self._claims
        self._consumer._lock = nullcontext()
        self._room = world.rng.choice([4, 8, math.inf])  # The tokens for which it has free blocks.
        self._requests = {}
        self._lease_tables = {}
        self._described = set()  # The prefillers whose lease tables it has yet to open.
        self._replies = []
        self._next_step = math.inf

    def arrive(self, request_id, ticket, prompt, backlog_seconds):
        now = self.clock.now
        request = _Request(prompt, ticket, now + backlog_seconds, self.running_time())
        self._requests[request_id] = request
        table = self._lease_tables.get(ticket.engine)
        listed = table is not None and table.holds(ticket.lease, now + LEASE_MARGIN_SECONDS)
        self._open(request_id, ticket, prompt.digest, prompt.tokens, listed)
        if self._claims.get(request_id).grant:
            self._world.counts["granted by the lease table"] += 1
        self._send()
        self._step_within(WAKE_SECONDS)

    def abort(self, request_id):
        request = self._requests.get(request_id)
        if request is None:
            return
        if request.phase in (_Phase.LOADING, _Phase.ABORTED):
            request.phase = _Phase.ABORTED
        else:
            self._finish(request_id, "aborted")

    def reject(self, ticket):
        """Refuse a whole call, without knowing any of its prompts."""
        request_id = self._world.unique().decode()
        if ticket.unfinished:
            self._claims.release_call(ticket, request_id.encode())
        else:
            self._open(request_id, ticket, prompt=b"no prompt", tokens=1, listed=False)
            self._claims.close(request_id)
        self._send()

    def waits_for(self, family):
        return any(request.ticket.family == family for request in self._requests.values())

    def kill(self):
        for process in self, *self.ranks:
            process.alive = False

    def close(self):
        self._claims.close_all()
        self._send()
        promise_empty(self._claims, bounded=["_released"])
        self.kill()

    def check_empty(self):
        promise(not self._requests, "a request never ended")
        promise_empty(self._claims, bounded=["_released"])

    def _open(self, request_id, ticket, prompt, tokens, listed):
        self._claims.open(
            request_id,
            ticket,
            nonce=request_id.encode(),
            prompt=prompt,
            tokens=tokens,
            in_lease_table=listed,
            now=self.clock.now,
        )

    def _receive(self, reply):
        self._replies.append(reply)
        self._step_within(WAKE_SECONDS)

    def _step_within(self, seconds):
        when = self.clock.now + seconds
        if when < self._next_step:
            self._next_step = when
            self.clock.at(when, self, self._step, when)

    def _step(self, when):
        if when != self._next_step:  # An earlier step has taken this one's place.
            return
        self._next_step = math.inf
        self._exchange()
        for request_id, request in self._requests.items():
            self._take_first_token(request_id, request)
            if request.phase is _Phase.WAITING:
                self._schedule(request_id, request)
        if self._requests:
            self._step_within(TICK_SECONDS)

    def _exchange(self):
        while self._replies:
            reply = self._replies.pop(0)
            request = self._requests.get(reply.nonce.decode())
            if request:
                request.last_heard = self.running_time()
            engine = self._claims.engine_of(reply)
            ticket = self._claims.receive(reply, self.clock.now)
            if engine is not None and reply.engine:
                self._described.add(engine)
            if ticket and ticket.engine in self._described and self.maps:
                self._described.remove(ticket.engine)
                prefiller = self._world.engines[ticket.engine]
                if prefiller.host == self.host:
                    self._lease_tables[ticket.engine] = prefiller.table_view
        self._claims.tick(self.clock.now)
        self._send()

    def _take_first_token(self, request_id, request):
        if request.has_first_token or not self._claims.get(request_id).grant:
            return
        token = self._consumer.first_token(request_id)
        if token is not None:
            right = first_token(self._model, request.prompt.digest, request.ticket.family)
            promise(token == right, "a request got a wrong first token")
            request.has_first_token = True
            self._world.counts["first tokens"] += 1
            if request.phase is _Phase.LOADING:
                self._world.counts["first tokens during a load"] += 1

    def _schedule(self, request_id, request):
        claim = self._claims.get(request_id)
        grant = claim.grant
        if grant and grant.source.unfinished and request.load:
            grant = None  # A second try waits for the finished KV.
        if not claim.miss and not grant:
            self._check_wait(request)
            return
        if self.clock.now < request.room_at:
            return
        if claim.miss:
            request.phase = _Phase.RECOMPUTING
            self.after(self._world.rng.random() / 4, self._recomputed, request_id)
        elif grant.tokens > self._room:
            self._world.counts["steps with no room for a load"] += 1
        else:
            self._start_load(request_id, request, grant)

    def _check_wait(self, request):
        longest = self._world.timeout + 2 * TICK_SECONDS
        if request.ticket.unfinished:  # An early claim pauses between an answer and its next ask.
            longest += ABSENT_RETRY_SECONDS + TICK_SECONDS
        promise(self.running_time() - request.last_heard <= longest, "a claim waited too long")

    def _start_load(self, request_id, request, grant):
        if request.load:
            self._world.counts["second tries"] += 1
        cached_tokens = self._world.rng.choice([0, 0, 0, 1])
        request.load = Load(request_id, grant, range(grant.tokens), start=cached_tokens)
        request.phase = _Phase.LOADING
        request.reports = []
        self._room -= grant.tokens
        for rank in self.ranks:
            rank.load(request.load, partial(self._report, request_id, request))

    def _recomputed(self, request_id):
        if request_id in self._requests:
            self._finish(request_id, "missed")

    def _report(self, request_id, request, copied):
        grant = request.load.grant
        loaded = copied is not None
        if loaded:
            positions = range(request.load.start, grant.tokens)
            right = [kv(self._model, request.prompt.digest, position) for position in positions]
            promise(all(tokens == right for tokens in copied), "a load delivered wrong bytes")
        request.reports.append(loaded)
        if len(request.reports) < len(self.ranks):
            return
        self._room += grant.tokens
        self._step_within(WAKE_SECONDS)
        if request.phase is _Phase.ABORTED:
            self._finish(request_id, "aborted")
        elif all(request.reports):
            self._take_first_token(request_id, request)
            if request.ticket.unfinished:
                self._world.counts["loaded with the legs at once"] += 1
            self._finish(request_id, "loaded")
        elif grant.source.unfinished:
            request.phase = _Phase.WAITING
        else:
            self._finish(request_id, "failed")

    def _finish(self, request_id, outcome):
        del self._requests[request_id]
        self._claims.close(request_id)
        self._send()
        self._world.ended(request_id, outcome)

    def _send(self):
        for ticket, request in self._claims.take_one_way():
            if not self._lease_tables[ticket.engine].send_one_way(request):
                self._claims.sent_as_message(request)
                self._send_message(ticket, request)
        for ticket, request in self._claims.take_messages():
            self._send_message(ticket, request)

    def _send_message(self, ticket, request):
        network = self._world.network
        if network.faulty and self._world.rng.random() < LIMIT_RATE:
            self._world.counts["messages stopped by a limit"] += 1
            self._claims.not_sent(request, Failure("out of descriptors", Cause.LOCAL_LIMIT))
        else:
            network.request(ticket.address, request, self, self._receive)
