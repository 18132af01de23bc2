"""The prefiller's rules for a lease whose prefill has not finished.

When a router sends both legs at once, the decoder has no ticket. It makes an early claim, which
names the lease by its family and its prompt. The prefiller announces the lease when its own request
arrives, which may be before or after that claim.

    State      Event                         Next state  An early claim is told
    ---------  ----------------------------  ----------  ---------------------------------------
    (none)     an early claim                (none)      ABSENT, or QUEUED during a long step.
                                                         The claim is kept.
    (none)     the same, but the call has    (none)      GONE. The call's unclaimed leases end.
               come without this prompt
    (none)     RELEASE, no claim remains     ended       GONE
    (none)     `announce`                    queued      QUEUED
    queued     `begin`                       streaming   WRITING, with an unfinished ticket
    streaming  `interrupt`                   queued      QUEUED. The lease gets a new id.
    either     `offer`                       offered     HELD, with the finished ticket
    either     RELEASE, no claim remains     ended       GONE
    either     `withdraw`, or a stall        ended       GONE

An offered lease keeps its id and its claims, and from then on follows the rules in leases.py. The
decoders' schedulers are told at once of WRITING, HELD and GONE, so they need not poll. They learn
of an interruption when their loads fail.

A stall is a lease's time without a step. An engine whose description has `has_own_timeout` never
counts as stalled, and its decoders release their claims once that timeout has passed.

Nothing here holds blocks, since they still belong to a running request. The engine must `interrupt`
or `withdraw` before it reuses them. That retires the lease's id, and only a CHECK of that id could
confirm what a decoder has read. So the rule of leases.py still applies: a lease that holds after a
copy has held throughout the copy.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvconn.bounded import BoundedDict
from kvconn.handoff.protocol.leases import MAX_CLAIMS, Leases
from kvconn.handoff.protocol.messages import (
    ABSENT,
    CHECK,
    CLAIM,
    GONE,
    QUEUED,
    RELEASE,
    WHOLE_CALL,
    WRITING,
    LeaseReply,
    LeaseRequest,
)
from kvconn.handoff.protocol.tickets import Ticket

MAX_REMEMBERED = 16384  # The limit on each record of prompts that have no request here.
# The prompts of one call arrive within this time of each other. A claim for any other prompt comes
# from a decoder that has tokenized the call differently, and it should not wait.
CALL_ARRIVAL_SECONDS = 0.5
# An engine takes in new requests only between steps. Once a step has lasted this long, a prompt
# that is not announced may well be waiting for its end.
LONG_STEP_SECONDS = 0.25


class Update(NamedTuple):
    """A reply that a decoder has not asked for again. `sender` is as it was given to `handle`."""

    sender: bytes
    reply: LeaseReply


class _Name(NamedTuple):
    """How an early claim names a lease."""

    family: bytes
    prompt: bytes


class _EarlyClaim(NamedTuple):
    request: LeaseRequest
    sender: bytes


@dataclass
class _Announcement:
    """An unfinished lease. It belongs to an `Announcements`."""

    request_id: str
    ticket: Ticket
    streaming: bool = False
    claims: dict[bytes, _EarlyClaim] = field(default_factory=dict)  # By nonce.

    @property
    def name(self) -> _Name:
        return _Name(self.ticket.family, self.ticket.prompt)


class Announcements:
    """All of one prefiller's unfinished leases. Its Producer lets one thread at a time use it.

    Every decoder's request comes here first, and goes on to `leases` unless it is about an
    unfinished lease. After each call, the caller sends `take_updates()`.
    """

    def __init__(self, leases: Leases, seconds: float, has_own_timeout: bool = False) -> None:
        self._leases = leases
        self._seconds = seconds
        self._stall_seconds = math.inf if has_own_timeout else seconds
        self._by_request: dict[str, _Announcement] = {}
        self._by_name: dict[_Name, _Announcement] = {}
        self._streaming: dict[bytes, _Announcement] = {}  # By lease.
        self._updates: list[Update] = []
        self._stepped_at = math.inf  # When the engine last began a step, or ceased to be idle.
        # Claims and releases can come before their lease is announced, and after it has ended.
        self._unannounced = BoundedDict[_Name, dict[bytes, _EarlyClaim]](MAX_REMEMBERED)
        self._closed_until = BoundedDict[_Name, float](MAX_REMEMBERED)
        self._last_arrival = BoundedDict[bytes, float](MAX_REMEMBERED)  # By family.

    def announce(self, ticket: Ticket, request_id: str, now: float) -> None:
        """Start an unfinished lease, unless the call has one for this prompt or has given it up."""
        if not self._by_request:  # An engine that had nothing to do need not have stepped.
            self.stepped(now)
        announcement = _Announcement(request_id, ticket)
        name = announcement.name
        self._last_arrival[name.family] = now
        if name in self._by_name or request_id in self._by_request or self._is_closed(name, now):
            return
        announcement.claims = self._unannounced.pop(name, {})
        self._by_request[request_id] = announcement
        self._by_name[name] = announcement

    def has(self, request_id: str) -> bool:
        """Return whether a request has an unfinished lease."""
        return request_id in self._by_request

    def is_claimed(self, request_id: str) -> bool:
        """Return whether a decoder waits for a request's unfinished lease."""
        announcement = self._by_request.get(request_id)
        return bool(announcement and announcement.claims)

    def begin(self, request_id: str) -> bytes | None:
        """Let decoders read a request's KV as it is written. Return the lease, if there is one."""
        announcement = self._by_request.get(request_id)
        if announcement is None:
            return None
        if not announcement.streaming:
            announcement.streaming = True
            self._streaming[announcement.ticket.lease] = announcement
            for claim in announcement.claims.values():
                self._update(claim, self._reply(claim.request, announcement))
        return announcement.ticket.lease

    def interrupt(self, request_id: str, new_lease: bytes) -> None:
        """Disown all that a request has written so far, because it will be computed again."""
        announcement = self._by_request.get(request_id)
        if announcement is None:
            return
        self._streaming.pop(announcement.ticket.lease, None)
        announcement.streaming = False
        announcement.ticket = announcement.ticket._replace(lease=new_lease)

    def withdraw(self, request_id: str, now: float) -> None:
        """End a request's unfinished lease, if it has one."""
        announcement = self._by_request.get(request_id)
        if announcement:
            self._end(announcement, now)

    def offer(
        self, ticket: Ticket, request_id: str, is_written: Callable[[], bool], now: float
    ) -> Ticket:
        """Act as `Leases.offer`, and finish the request's unfinished lease if it has one."""
        announcement = self._by_request.get(request_id)
        if announcement is None:
            return self._leases.offer(ticket, request_id, is_written, now)
        if announcement.ticket.prompt != ticket.prompt:  # The cache was reset meanwhile.
            self._end(announcement, now)
            return self._leases.offer(ticket, request_id, is_written, now)

        announced = announcement.ticket
        ticket = ticket._replace(lease=announced.lease, family=announced.family)
        ticket = self._leases.offer(ticket, request_id, is_written, now)
        self._remove(announcement, now)
        for claim in announcement.claims.values():
            self._update(claim, self._leases.handle(claim.request, now))
        return ticket

    def stepped(self, now: float) -> None:
        """Note that the engine still runs. Decoders wait for a busy one, but not a stalled one."""
        self._stepped_at = now

    def end_all(self, now: float) -> None:
        for announcement in list(self._by_request.values()):
            self._end(announcement, now)

    def handle(self, request: LeaseRequest, sender: bytes, now: float) -> LeaseReply | None:
        """Act on a decoder's request, and return the reply if it gets one."""
        if now >= self._stepped_at + self._stall_seconds:
            self.end_all(now)
        if request.op == CHECK and request.lease in self._streaming:
            return LeaseReply(request.nonce, WRITING, engine=self._leases.description_for(request))
        if request.op == CLAIM and request.is_early:
            return self._claim(_EarlyClaim(request, sender), now)
        if request.op == RELEASE and request.is_early:
            self._release(request, now)
            return None
        return self._leases.handle(request, now)

    def take_updates(self) -> list[Update]:
        updates = self._updates
        self._updates = []
        return updates

    def _claim(self, claim: _EarlyClaim, now: float) -> LeaseReply | None:
        request = claim.request
        name = _Name(request.family, request.prompt)
        announcement = self._by_name.get(name)
        if announcement:
            claims = announcement.claims
            reply = self._reply(request, announcement)
        elif self._leases.has(*name) or self._is_closed(name, now):
            return self._leases.handle(request, now)
        elif self._call_has_arrived(name.family, now):
            self._release_call(request, now)
            return LeaseReply(request.nonce, GONE, engine=self._leases.description_for(request))
        else:
            claims = self._unannounced.get(name, {})
            self._unannounced[name] = claims
            state = QUEUED if self._is_in_long_step(now) else ABSENT
            reply = LeaseReply(request.nonce, state, engine=self._leases.description_for(request))

        if len(claims) >= MAX_CLAIMS and request.nonce not in claims:
            return LeaseReply(request.nonce, GONE)
        claims[request.nonce] = claim
        return reply

    def _call_has_arrived(self, family: bytes, now: float) -> bool:
        """Return whether the engine has announced all the prompts that it will get of a call."""
        last_arrival = self._last_arrival.get(family, math.inf)
        return now > last_arrival + CALL_ARRIVAL_SECONDS and not self._is_in_long_step(now)

    def _is_in_long_step(self, now: float) -> bool:
        return bool(self._by_request) and now > self._stepped_at + LONG_STEP_SECONDS

    def _reply(self, request: LeaseRequest, announcement: _Announcement) -> LeaseReply:
        engine = self._leases.description_for(request)
        if announcement.streaming:
            return LeaseReply(request.nonce, WRITING, engine=engine, ticket=announcement.ticket)
        return LeaseReply(request.nonce, QUEUED, engine=engine)

    def _release(self, request: LeaseRequest, now: float) -> None:
        name = _Name(request.family, request.prompt)
        if name.prompt == WHOLE_CALL:
            self._closed_until[name] = now + self._seconds
            self._release_call(request, now)
        elif name in self._by_name:
            self._drop_claim(self._by_name[name], request.nonce, now)
        elif self._leases.has(*name):
            self._leases.handle(request, now)
        else:
            claims = self._unannounced.get(name, {})
            claims.pop(request.nonce, None)
            if not claims:
                self._unannounced.pop(name, None)
                self._closed_until[name] = now + self._seconds

    def _release_call(self, request: LeaseRequest, now: float) -> None:
        """End those leases of the request's family that have no other claim."""
        for announcement in list(self._by_name.values()):
            if announcement.ticket.family == request.family:
                self._drop_claim(announcement, request.nonce, now)
        self._leases.handle(request._replace(op=RELEASE, prompt=WHOLE_CALL), now)

    def _drop_claim(self, announcement: _Announcement, nonce: bytes, now: float) -> None:
        announcement.claims.pop(nonce, None)
        if not announcement.claims:
            self._end(announcement, now)

    def _is_closed(self, name: _Name, now: float) -> bool:
        """Return whether the prompt has had its lease lately, or a decoder has given it up."""
        whole_call = _Name(name.family, WHOLE_CALL)
        return any(now < self._closed_until.get(key, -math.inf) for key in (name, whole_call))

    def _end(self, announcement: _Announcement, now: float) -> None:
        self._remove(announcement, now)
        for claim in announcement.claims.values():
            self._update(claim, LeaseReply(claim.request.nonce, GONE))

    def _remove(self, announcement: _Announcement, now: float) -> None:
        del self._by_request[announcement.request_id]
        del self._by_name[announcement.name]
        self._streaming.pop(announcement.ticket.lease, None)
        self._closed_until[announcement.name] = now + self._seconds

    def _update(self, claim: _EarlyClaim, reply: LeaseReply | None) -> None:
        if reply:
            self._updates.append(Update(claim.sender, reply))
