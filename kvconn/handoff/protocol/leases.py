"""The prefiller's rules: which requests' blocks are held for decoders, and until when.

A lease ends once and never comes back, and its blocks are reused only after that. So a lease that
still holds after a copy has held throughout the copy.

    State     Event                            Next state  Effect
    --------  -------------------------------  ----------  ----------------------------------------
    (none)    offer, KV not yet written        WRITING     The deadline is set.
    (none)    offer, KV written                READABLE    The same, and the lease is published.
    WRITING   CLAIM, KV not yet written        WRITING     The claim is kept. The reply is WRITING.
    WRITING   CLAIM, KV written                READABLE    As in the next row.
    READABLE  CLAIM                            READABLE    The claim is kept, and a later deadline
                                                           is published. The reply is HELD.
    either    CHECK or FIND                    unchanged   The reply is HELD.
    either    RELEASE, other claims remain     unchanged   The claim is dropped.
    either    RELEASE, no claim remains        ENDED       The lease leaves the lease table, and
                                                           `take_ended` names its request once.
    either    the deadline, or `end_all`       ENDED       The same.
    either    `revoke`                         ENDED       The same.
    ENDED     CLAIM, CHECK or FIND             ENDED       The reply is GONE.

To publish a lease is to list it in the lease table, which decoders on the same host read. A decoder
sends CLAIM to take or renew a claim, CHECK to confirm a copy, and RELEASE to give a claim up.

One HTTP call can hold several prompts, or several samples of one, but its reply has room for only
one ticket. The requests of such a call form a family. With any ticket of a family, a decoder can
FIND the others. Samples of one prompt share a lease. Calls that have the same id are separate
families, so that releasing one leaves the others alone.

announcements.py has the rules for a lease whose prefill is still running.
"""

import enum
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
from kvconn.handoff.protocol.tickets import FAMILY_NAME_BYTES, Ticket

MAX_CLAIMS = 4096  # On one lease.


class LeasePublisher(Protocol):
    """The lease table, in which decoders on the same host see the leases that they may read."""

    def publish(self, lease: bytes, deadline: float) -> None: ...

    def remove(self, lease: bytes) -> None: ...


class LeaseStatus(enum.Enum):
    """The states in the module's table."""

    WRITING = enum.auto()
    READABLE = enum.auto()
    ENDED = enum.auto()


@dataclass
class _Lease:
    """The hold on one request's blocks. It belongs to a `Leases`."""

    ticket: Ticket
    request_id: str
    is_written: Callable[[], bool]
    deadline: float
    state: LeaseStatus = LeaseStatus.WRITING
    claims: set[bytes] = field(default_factory=set)  # Each claim is named by a random nonce.

    def readable(self) -> bool:
        """Return whether decoders may copy, after asking whether the KV is written by now."""
        if self.state is LeaseStatus.WRITING and self.is_written():
            self.state = LeaseStatus.READABLE
        return self.state is LeaseStatus.READABLE


class Leases:
    """All of one prefiller's leases. Its Producer lets one thread at a time use it."""

    def __init__(self, engine: EngineDescription, seconds: float, table: LeasePublisher) -> None:
        self._engine = engine
        self._seconds = float(seconds)  # The wire refuses an int where it expects a float.
        self._table = table
        self._leases: dict[bytes, _Lease] = {}
        self._families: dict[bytes, dict[bytes, _Lease]] = {}  # By family, then by prompt.
        self._on_offer: set[str] = set()  # The requests that `take_ended` has yet to name.
        self._ended: dict[str, bool] = {}  # By request, whether its lease reached its deadline.
        self._next_expiry = math.inf  # No lease expires before this.
        self.expired = 0  # The number of leases so far that reached their deadline.

    def __len__(self) -> int:
        return len(self._leases)

    def offer(
        self, ticket: Ticket, request_id: str, is_written: Callable[[], bool], now: float
    ) -> Ticket:
        """Hold a request's blocks, and return the ticket to give out.

        A further sample of a prompt gets the first sample's ticket, as long as nobody has claimed
        that ticket. The later sample's blocks are then not needed, so `take_ended` names it next.
        """
        if request_id in self._on_offer:
            raise ValueError(f"request {request_id!r} is already on offer")
        self._on_offer.add(request_id)
        self._expire(now)
        deadline = now + self._seconds
        lease = self._find_in_family(ticket.family, ticket.prompt)
        if lease and not lease.claims:
            lease.deadline = deadline
            self._ended[request_id] = False
        else:
            lease = _Lease(ticket, request_id, is_written, deadline)
            self._add(lease)
        if lease.readable():
            self._table.publish(lease.ticket.lease, deadline)
        self._next_expiry = min(self._next_expiry, deadline)
        return lease.ticket

    def handle(self, request: LeaseRequest, now: float, one_way: bool = False) -> LeaseReply | None:
        """Act on a decoder's request, and return the reply if it gets one.

        A one-way claim may have been sent before its lease's deadline and read only after it. So
        handling a one-way message expires no lease.
        """
        if not one_way:
            self._expire(now)
        if request.family:
            lease = self._find_in_family(request.family, request.prompt)
        else:
            lease = self._leases.get(request.lease)

        if request.op == RELEASE:
            self._release(request, lease)
            return None
        if lease is None and request.op == FIND:
            lease = self._find_under_same_id(request.family, request.prompt)
        if lease is None:
            return LeaseReply(request.nonce, GONE)
        if request.op == FIND:
            return LeaseReply(request.nonce, HELD, ticket=lease.ticket)
        if request.op == CLAIM:
            return self._claim(request, lease, now)
        if request.want_ticket and not lease.readable():
            return LeaseReply(request.nonce, WRITING, engine=self.description_for(request))
        return self._held(request, lease)

    def has(self, family: bytes, prompt: bytes) -> bool:
        """Return whether a family has a lease for this prompt."""
        return self._find_in_family(family, prompt) is not None

    def description_for(self, request: LeaseRequest) -> EngineDescription | None:
        if not request.describe:
            return None
        return self._engine if request.knows_encryption else self._engine.for_first_release()

    def take_ended(self, now: float) -> list[str]:
        """Return the requests whose blocks may be reused. Each is returned once."""
        return list(self.take_outcomes(now))

    def take_outcomes(self, now: float) -> dict[str, bool]:
        """Act as `take_ended`, and say of each request whether its lease expired."""
        self._expire(now)
        ended = self._ended
        self._ended = {}
        self._on_offer.difference_update(ended)
        return ended

    def revoke(self, request_id: str) -> None:
        """End a request's lease, whoever has claimed it."""
        for lease in list(self._leases.values()):
            if lease.request_id == request_id:
                self._end(lease)

    def end_all(self) -> None:
        for lease in list(self._leases.values()):
            self._end(lease)

    def _add(self, lease: _Lease) -> None:
        ticket = lease.ticket
        self._leases[ticket.lease] = lease
        if ticket.family:
            family_leases = self._families.setdefault(ticket.family, {})
            family_leases[ticket.prompt] = lease

    def _find_in_family(self, family: bytes, prompt: bytes) -> _Lease | None:
        family_leases = self._families.get(family)
        return family_leases.get(prompt) if family_leases else None

    def _find_under_same_id(self, family: bytes, prompt: bytes) -> _Lease | None:
        """Search the other calls with this id, whose requests get mixed up if they come at once."""
        name = family[:FAMILY_NAME_BYTES]
        for other, family_leases in self._families.items():
            if prompt in family_leases and other[:FAMILY_NAME_BYTES] == name:
                return family_leases[prompt]
        return None

    def _held(self, request: LeaseRequest, lease: _Lease, seconds: float = 0.0) -> LeaseReply:
        ticket = lease.ticket if request.want_ticket else None
        return LeaseReply(request.nonce, HELD, seconds, self.description_for(request), ticket)

    def _claim(self, request: LeaseRequest, lease: _Lease, now: float) -> LeaseReply:
        if len(lease.claims) >= MAX_CLAIMS and request.nonce not in lease.claims:
            return LeaseReply(request.nonce, GONE)
        lease.claims.add(request.nonce)
        if not lease.readable():
            return LeaseReply(request.nonce, WRITING)
        lease.deadline = now + self._seconds
        self._table.publish(lease.ticket.lease, lease.deadline)
        return self._held(request, lease, self._seconds)

    def _release(self, request: LeaseRequest, named: _Lease | None) -> None:
        if named:
            leases = [named]
        else:
            # vLLM reports a rejected HTTP call as a request with a placeholder prompt. A release
            # for a prompt that the family lacks therefore applies to all of the family's leases.
            family_leases = self._families.get(request.family, {})
            leases = list(family_leases.values())
        for lease in leases:
            lease.claims.discard(request.nonce)
            if not lease.claims:
                self._end(lease)

    def _expire(self, now: float) -> None:
        if now < self._next_expiry:
            return
        overdue = [lease for lease in self._leases.values() if lease.deadline <= now]
        for lease in overdue:
            self._end(lease, expired=True)
        self.expired += len(overdue)
        deadlines = (lease.deadline for lease in self._leases.values())
        self._next_expiry = min(deadlines, default=math.inf)

    def _end(self, lease: _Lease, expired: bool = False) -> None:
        ticket = lease.ticket
        lease.state = LeaseStatus.ENDED
        self._table.remove(ticket.lease)  # This must come before the blocks are given back.
        del self._leases[ticket.lease]
        self._ended[lease.request_id] = expired

        # A later sample of the prompt may have taken this lease's place in the family.
        if self._find_in_family(ticket.family, ticket.prompt) is lease:
            family_leases = self._families[ticket.family]
            del family_leases[ticket.prompt]
            if not family_leases:
                del self._families[ticket.family]
