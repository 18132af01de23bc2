"""The decoder's side: claiming a lease before blocks are allocated, and keeping it alive."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvconn.cache.groups import GroupPair, group_pairs
from kvconn.cache.identity import difference, model_digest
from kvconn.cache.sharding import assign
from kvconn.config.options import TRANSPORTS
from kvconn.handoff.protocol.messages import (
    CLAIM,
    FIND,
    GONE_CAUSE,
    HELD,
    RELEASE,
    WRITING,
    EngineDescription,
    LeaseReply,
    LeaseRequest,
    lacking,
    no_backend,
    silent,
)
from kvconn.handoff.protocol.tickets import Ticket
from kvconn.loads import Grant
from kvconn.rank import Endpoint

MAX_ENGINES = 1024
RETRY_WRITING = 0.001
FOREIGN = "the ticket is for another prompt, or another adapter, image or salt"


@dataclass
class Claim:
    nonce: bytes
    ticket: Ticket | None
    prompt: bytes = b""
    tokens: int = 0
    grant: Grant | None = None
    miss: str | None = None
    send_at: float = math.inf
    answer_by: float = math.inf
    noted: bool = False  # the prefiller has heard of it only by a note

    @property
    def foreign(self) -> bool:
        return bool(self.ticket and self.ticket.prompt != self.prompt)


class _Fit(NamedTuple):
    """How an engine suits this one."""

    obstacle: str | None
    tables: int = 0  # in each of its tickets
    windows: Sequence[GroupPair] = ()  # that may need more than the prefiller keeps


class Claims:
    def __init__(self, model: Mapping[str, str], ranks: Sequence[Endpoint], timeout: float):
        self._digest = model_digest(model)
        self._model, self._ranks, self._timeout = dict(model), ranks, timeout
        self._claims: dict[str, Claim] = {}
        self._by_nonce: dict[bytes, Claim] = {}
        self._fits: dict[bytes, _Fit] = {}  # by engine
        self._released: deque[bytes] = deque(maxlen=256)  # the prefiller may not have heard yet
        self._outbox: list[tuple[str, LeaseRequest]] = []
        self._notes: list[tuple[Ticket, LeaseRequest]] = []
        self._next_due = math.inf

    def get(self, request_id: str) -> Claim | None:
        return self._claims.get(request_id)

    def open(
        self,
        request_id: str,
        nonce: bytes,
        ticket: Ticket,
        prompt: bytes,
        tokens: int,
        posted: bool,
        now: float,
    ) -> None:
        """`posted` says that the lease is known to hold, so the answer need not be waited for."""
        claim = self._add(request_id, Claim(nonce, ticket, prompt, tokens))
        if claim.foreign and not ticket.family:
            claim.miss = FOREIGN
            return
        usable = posted and not (claim.foreign or self._obstacle(ticket, tokens, None))
        if usable and ticket.lease not in self._released:
            claim.grant, claim.noted = Grant(ticket, ticket.tokens), True
            self._notes.append((ticket, LeaseRequest(CLAIM, nonce, ticket.lease)))
            self._send_at(claim, now)  # a note may lie unread, so the next tick asks as well
        else:
            self._ask(claim, now)

    def refuse(self, request_id: str, nonce: bytes, cause: str) -> None:
        self._add(request_id, Claim(nonce, None, miss=cause))

    def close(self, request_id: str) -> None:
        if claim := self._claims.pop(request_id, None):
            del self._by_nonce[claim.nonce]
            self._release(claim)

    def close_all(self) -> None:
        for request_id in list(self._claims):
            self.close(request_id)

    def receive(self, reply: LeaseReply, now: float) -> Ticket | None:
        """Take a prefiller's answer, and return its claim's ticket if that is granted."""
        claim = self._by_nonce.get(reply.nonce)
        if claim is None or claim.ticket is None or claim.miss:
            return None
        if reply.ticket and not claim.foreign:  # an answer to a FIND that was sent twice
            return None
        claim.answer_by = math.inf
        if reply.ticket and reply.ticket.prompt == claim.prompt:
            claim.ticket = reply.ticket
            self._ask(claim, now)
        elif claim.foreign:
            # The lease stays until `close`: a sibling with the right prompt may yet claim it.
            claim.miss, claim.send_at = FOREIGN, math.inf
        elif reply.state == WRITING:
            self._send_at(claim, now + RETRY_WRITING)
        elif reply.state != HELD:
            self._give_up(claim, GONE_CAUSE)
        elif obstacle := self._obstacle(claim.ticket, claim.tokens, reply.engine):
            self._give_up(claim, obstacle)
        else:
            claim.grant = claim.grant or Grant(claim.ticket, claim.ticket.tokens)
            self._send_at(claim, now + reply.seconds / 3)
        return claim.ticket if claim.grant and not claim.miss else None

    def tick(self, now: float) -> None:
        """Renew, repeat or give up whatever is due."""
        if now < self._next_due:
            return
        self._next_due = math.inf
        for claim in self._claims.values():
            if claim.ticket and now >= claim.answer_by:
                self._give_up(claim, self._silence(claim.ticket.address))
            elif now >= claim.send_at:
                self._ask(claim, now)
            self._next_due = min(self._next_due, claim.send_at, claim.answer_by)

    def take_messages(self) -> list[tuple[str, LeaseRequest]]:
        """What to send, and to which address."""
        outbox, self._outbox = self._outbox, []
        return outbox

    def take_notes(self) -> list[tuple[Ticket, LeaseRequest]]:
        """What needs no answer and no haste, to be delivered ahead of the messages."""
        notes, self._notes = self._notes, []
        return notes

    def sent_as_message(self, note: LeaseRequest) -> None:
        if claim := self._by_nonce.get(note.nonce):
            claim.noted = False

    def _add(self, request_id: str, claim: Claim) -> Claim:
        if request_id in self._claims:
            raise ValueError(f"request {request_id!r} already has a claim; release it first")
        self._claims[request_id] = self._by_nonce[claim.nonce] = claim
        return claim

    def _ask(self, claim: Claim, now: float) -> None:
        if ticket := claim.ticket:
            claim.noted = False
            self._send(FIND if claim.foreign else CLAIM, claim, ticket)
            claim.answer_by = min(claim.answer_by, now + self._timeout)
            self._send_at(claim, now + self._timeout / 4)  # again, in case this one is lost

    def _send(self, op: str, claim: Claim, ticket: Ticket) -> None:
        whose = (ticket.family, claim.prompt) if claim.foreign else ()
        describe = op == CLAIM and ticket.engine not in self._fits
        self._outbox.append(
            (ticket.address, LeaseRequest(op, claim.nonce, ticket.lease, describe, *whose))
        )

    def _send_at(self, claim: Claim, when: float) -> None:
        claim.send_at = when
        self._next_due = min(self._next_due, when, claim.answer_by)

    def _silence(self, address: str) -> str:
        cause = silent(address, self._timeout)
        return cause + "; if it is on another host, set its option host" * ("//127." in address)

    def _give_up(self, claim: Claim, cause: str) -> None:
        claim.miss, claim.send_at, claim.answer_by = cause, math.inf, math.inf
        self._release(claim)

    def _release(self, claim: Claim) -> None:
        if ticket := claim.ticket:
            # A note could overtake a claim on the same lease that went as a message.
            kin = (c for c in self._claims.values() if c.ticket and c.ticket.lease == ticket.lease)
            if claim.noted and all(other.noted for other in kin):
                self._notes.append((ticket, LeaseRequest(RELEASE, claim.nonce, ticket.lease)))
            else:
                self._send(RELEASE, claim, ticket)
            self._released.append(ticket.lease)
            claim.ticket = None

    def _obstacle(
        self, ticket: Ticket, tokens: int, engine: EngineDescription | None
    ) -> str | None:
        """Why this engine's KV cannot be used, if it cannot. Worked out once for each engine."""
        if engine and ticket.engine not in self._fits:
            if len(self._fits) >= MAX_ENGINES:
                del self._fits[next(iter(self._fits))]
            self._fits[ticket.engine] = self._compare(ticket, engine)
        fit = self._fits.get(ticket.engine, _Fit("the prefiller did not describe itself"))
        if fit.obstacle:
            return fit.obstacle
        if not ticket.well_formed(tokens, fit.tables):
            return "the ticket is malformed: its blocks do not fit its prompt or its engine"
        for theirs, ours, _ in fit.windows:
            kept = ticket.tables[theirs.table].first * theirs.group.block_size
            if ours.group.first(ticket.tokens) < kept:
                return "the prefiller kept too little of a window; give both the same block size"
        return None

    def _compare(self, ticket: Ticket, engine: EngineDescription) -> _Fit:
        if ticket.model != self._digest:
            differs = difference(engine.model, self._model)
            return _Fit(f"the prefiller runs another model: {differs}")
        caches, windows = [endpoint.cache for endpoint in engine.ranks], {}
        tables = max([1, *(len(cache.groups) for cache in caches)])
        try:
            if any(layer.group not in range(tables) for c in caches for layer in c.layers):
                raise ValueError("a layer is in no group")
            for rank in self._ranks:
                for peer, shares in assign(caches, rank.cache).items():
                    for leg in group_pairs(caches[peer], rank.cache, shares):
                        if leg.source.group.window or leg.source.group.chunk:
                            windows[leg.source.table, leg.dest.table] = leg
        except (ValueError, IndexError) as error:
            return _Fit(f"the prefiller's cache does not fit this one: {error}")
        reasons = lacking(engine.ranks[0], self._ranks[0])
        if reasons.keys() >= set(TRANSPORTS):
            return _Fit(no_backend(reasons))
        return _Fit(None, tables, list(windows.values()))
