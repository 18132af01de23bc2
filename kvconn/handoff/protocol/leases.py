"""The prefiller's side: which requests' blocks are held, and until when."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from kvconn.handoff.protocol.messages import (
    CLAIM,
    FIND,
    GONE,
    HELD,
    RELEASE,
    WRITING,
    EngineDescription,
    LeaseReply,
    LeaseRequest,
)
from kvconn.handoff.protocol.tickets import Ticket

MAX_HOLDERS = 4096


class Notices(Protocol):
    """Told of each lease that may be read, and of its end before its blocks are given back."""

    def post(self, lease: bytes, deadline: float) -> None: ...
    def withdraw(self, lease: bytes) -> None: ...


@dataclass
class _Lease:
    ticket: Ticket
    request_id: str
    written: Callable[[], bool]
    deadline: float
    holders: set[bytes] = field(default_factory=set)


class Leases:
    """A lease ends once and never comes back, so one that holds after a copy held throughout."""

    def __init__(self, engine: EngineDescription, seconds: float, notices: Notices) -> None:
        self._engine, self._seconds, self._notices = engine, float(seconds), notices
        self._leases: dict[bytes, _Lease] = {}
        self._families: dict[bytes, dict[bytes, _Lease]] = {}  # and then by prompt
        self._unreported: set[str] = set()
        self._ended: list[str] = []
        self._next_expiry = math.inf
        self.expired = 0

    def __len__(self) -> int:
        return len(self._leases)

    def grant(
        self, ticket: Ticket, request_id: str, written: Callable[[], bool], now: float
    ) -> Ticket:
        """The ticket to give out. Samples of one prompt share the first, since a reply has one."""
        if request_id in self._unreported:
            raise ValueError(f"request {request_id!r} is already on offer")
        self._unreported.add(request_id)
        self._expire(now)
        lease = self._families.get(ticket.family, {}).get(ticket.prompt)
        if lease and not lease.holders:
            self._ended.append(request_id)
        else:
            lease = self._leases[ticket.lease] = _Lease(ticket, request_id, written, now)
            if ticket.family:
                self._families.setdefault(ticket.family, {})[ticket.prompt] = lease
        lease.deadline = now + self._seconds
        if lease.written():
            self._notices.post(lease.ticket.lease, lease.deadline)
        self._next_expiry = min(self._next_expiry, lease.deadline)
        return lease.ticket

    def handle(self, request: LeaseRequest, now: float, noted: bool = False) -> LeaseReply | None:
        if not noted:  # a note may have lain unread since before the deadline
            self._expire(now)
        lease, family = self._leases.get(request.lease), self._families.get(request.family, {})
        if request.family:
            lease = family.get(request.prompt)
        if request.op == RELEASE:
            # A prompt that the family lacks is how a decoder rejects the whole call.
            for one in [lease] if lease else list(family.values()):
                one.holders.discard(request.nonce)
                if not one.holders:
                    self._end(one.ticket.lease)
            return None
        if lease is None:
            return LeaseReply(request.nonce, GONE)
        if request.op == FIND:
            return LeaseReply(request.nonce, HELD, ticket=lease.ticket)
        engine = self._engine if request.describe else None
        if request.op != CLAIM:
            return LeaseReply(request.nonce, HELD, engine=engine)
        if len(lease.holders) >= MAX_HOLDERS and request.nonce not in lease.holders:
            return LeaseReply(request.nonce, GONE)
        lease.holders.add(request.nonce)
        if not lease.written():
            return LeaseReply(request.nonce, WRITING)
        lease.deadline = now + self._seconds
        self._notices.post(lease.ticket.lease, lease.deadline)
        return LeaseReply(request.nonce, HELD, self._seconds, engine)

    def take_ended(self, now: float) -> list[str]:
        """The requests whose blocks may be reused. Each is returned once."""
        self._expire(now)
        ended, self._ended = self._ended, []
        self._unreported.difference_update(ended)
        return ended

    def end_all(self) -> None:
        for key in list(self._leases):
            self._end(key)

    def _expire(self, now: float) -> None:
        if now < self._next_expiry:
            return
        for key in [key for key, lease in self._leases.items() if lease.deadline <= now]:
            self._end(key)
            self.expired += 1
        self._next_expiry = min((x.deadline for x in self._leases.values()), default=math.inf)

    def _end(self, key: bytes) -> None:
        self._notices.withdraw(key)
        lease = self._leases.pop(key)
        self._ended.append(lease.request_id)
        family = self._families.get(lease.ticket.family, {})
        if family.get(lease.ticket.prompt) is lease:
            del family[lease.ticket.prompt]
            if not family:
                del self._families[lease.ticket.family]
