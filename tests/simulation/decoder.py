"""A decoder around the real `Claims`, used as kvconn/consumer.py and the vLLM adapter use it."""

import math
from dataclasses import dataclass, field
from functools import partial

from kvconn.handoff.consumer import BOARD_MARGIN_SECONDS, TICK_SECONDS
from kvconn.handoff.protocol.claims import Claims
from tests.simulation.clock import Process, promise
from tests.simulation.prefiller import endpoints, kv
from tests.simulation.rank import Rank

BOUNDED_TABLES = {"_model", "_fits"}


@dataclass
class _Request:
    prompt: bytes
    tokens: int
    room_at: float  # a backed-up decoder has no blocks for it until then
    heard: float
    reports: list = field(default_factory=list)
    state: str = "waiting"


class Decoder(Process):
    def __init__(self, world, model):
        super().__init__(world.clock)
        self._world, self._model = world, model
        self.host, self.maps = world.rng.random() < 0.25, world.rng.random() < 0.7
        self.ranks = [Rank(world, self, i) for i in range(world.rng.choice([1, 1, 2, 3]))]
        self._claims = Claims(model, endpoints(len(self.ranks)), world.timeout)
        self._requests, self._boards, self._inbox = {}, {}, []
        self._next_step = math.inf

    def arrive(self, name, ticket, prompt, tokens, backlog):
        now, board = self.clock.now, self._boards.get(ticket.engine)
        self._requests[name] = _Request(prompt, tokens, now + backlog, self.ran())
        posted = bool(board and board.holds(ticket.lease, now + BOARD_MARGIN_SECONDS))
        self._claims.open(name, name.encode(), ticket, prompt, tokens, posted, now)
        self._world.tally["granted by the board"] += bool(self._claims.get(name).grant)
        self._send()
        self._wake(0.0005)

    def abort(self, name):
        if request := self._requests.get(name):
            if request.state in ("loading", "aborted"):
                request.state = "aborted"
            else:
                self._finish(name, "aborted")

    def reject(self, ticket):
        """A call that is refused whole: no prompt of it is known."""
        name = self._world.unique()
        self._claims.open(name.decode(), name, ticket, b"no prompt", 1, False, self.clock.now)
        self._claims.close(name.decode())
        self._send()

    def kill(self):
        for process in self, *self.ranks:
            process.alive = False

    def close(self):
        self._claims.close_all()
        self._send()
        self._check_tables()
        self.kill()

    def check_empty(self):
        promise(not self._requests, "a request never ended")
        self._check_tables()

    def _check_tables(self):
        for name, table in vars(self._claims).items():
            if isinstance(table, dict | set | list) and name not in BOUNDED_TABLES:
                promise(not table, f"{name} still holds some")

    def _receive(self, reply):
        self._inbox.append(reply)
        self._wake(0.0005)

    def _wake(self, seconds):
        if (when := self.clock.now + seconds) < self._next_step:
            self._next_step = when
            self.clock.at(when, self, self._step, when)

    def _step(self, when):
        if when != self._next_step:
            return
        self._next_step = math.inf
        self._exchange()
        for name, request in self._requests.items():
            if request.state == "waiting":
                self._schedule(name, request)
        if self._requests:
            self._wake(TICK_SECONDS)

    def _exchange(self):
        replies, self._inbox = self._inbox, []
        for reply in replies:
            if request := self._requests.get(reply.nonce.decode()):
                request.heard = self.ran()
            ticket = self._claims.receive(reply, self.clock.now)
            if ticket and reply.engine and self.maps:
                prefiller = self._world.engines[ticket.engine]
                if prefiller.host == self.host:
                    self._boards[ticket.engine] = prefiller.view
        self._claims.tick(self.clock.now)
        self._send()

    def _schedule(self, name, request):
        claim = self._claims.get(name)
        if not (claim.miss or claim.grant):
            waited = self.ran() - request.heard
            promise(waited <= self._world.timeout + 2 * TICK_SECONDS, "a claim waited too long")
        elif self.clock.now < request.room_at:
            pass
        elif claim.miss:
            request.state = "recomputing"
            self.after(self._world.rng.random() / 4, self._recomputed, name)
        else:
            request.state = "loading"
            for rank in self.ranks:
                rank.load(claim.grant.source, partial(self._report, name, request))

    def _recomputed(self, name):
        if name in self._requests:
            self._finish(name, "missed")

    def _report(self, name, request, copied):
        if copied is not None:
            right = [kv(self._model, request.prompt, i) for i in range(request.tokens)]
            promise(all(share == right for share in copied), "a load delivered wrong bytes")
        request.reports.append(copied is not None)
        if len(request.reports) == len(self.ranks):
            outcome = "loaded" if all(request.reports) else "failed"
            self._finish(name, "aborted" if request.state == "aborted" else outcome)

    def _finish(self, name, outcome):
        del self._requests[name]
        self._claims.close(name)
        self._send()
        self._world.ended(name, outcome)

    def _send(self):
        for ticket, request in self._claims.take_notes():
            if not self._boards[ticket.engine].tell(request):
                self._claims.sent_as_message(request)
                self._world.network.request(ticket.address, request, self, self._receive)
        for address, request in self._claims.take_messages():
            self._world.network.request(address, request, self, self._receive)
