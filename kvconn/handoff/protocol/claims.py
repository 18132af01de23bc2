"""The rules of a decoder's scheduler: claim a lease before allocating, and keep it alive.

    State     Event                                        Next state  Sends
    --------  -------------------------------------------  ----------  ------------------------
    (none)    `refuse`, for an unreadable ticket           MISSED
    (none)    `open`, another prompt's ticket, no family   MISSED
    (none)    `open`, another prompt's ticket, a family    FINDING     FIND
    (none)    `open`, listed in a matching engine's table  GRANTED     CLAIM, one-way
    (none)    `open`, otherwise                            CLAIMING    CLAIM
    FINDING   a reply with this prompt's ticket            CLAIMING    CLAIM
    FINDING   any other reply                              MISSED
    CLAIMING  the reply WRITING                            CLAIMING    CLAIM, a moment later
    CLAIMING  the reply HELD, and the engines match        GRANTED     CLAIM, to renew, later
    CLAIMING  the reply GONE, or the engines differ        MISSED      RELEASE
    GRANTED   the reply HELD                               GRANTED     CLAIM, to renew, later
    GRANTED   the reply GONE                               MISSED      RELEASE
    waiting   no reply for a quarter of the timeout        unchanged   the same request again
    waiting   no reply for the timeout                     MISSED      RELEASE
    waiting   `not_sent`, before the grant                 MISSED
    any       `close`                                      (none)      RELEASE, if not yet sent

A claim is "waiting" whenever its last request is unanswered. The "table" is the prefiller's lease
table, and a one-way message goes through that table's socket and gets no reply. leases.py explains
families and the prefiller's replies.

A decoder that starts at the same time as the prefiller has no ticket yet, and makes an early claim.
That is CLAIMING, with these further rows. announcements.py has the prefiller's side of them.

    State     Event                                        Next state  Sends
    --------  -------------------------------------------  ----------  ------------------------
    (none)    `open`, an unfinished ticket                 CLAIMING    CLAIM, early
    CLAIMING  the reply ABSENT, for the timeout            MISSED      RELEASE
    CLAIMING  an unfinished ticket, and streaming pays     GRANTED     CLAIM, early, later
    either    any other sign that the prefill goes on      unchanged   CLAIM, early, later
    either    the finished ticket                          GRANTED     CLAIM, to renew, later

The finished ticket replaces the unfinished one in the grant, so a second load needs no new claim.
"""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvconn.bounded import BoundedDict
from kvconn.errors import Cause, Failure
from kvconn.handoff.protocol.compatibility import Compatibility
from kvconn.handoff.protocol.messages import (
    ABSENT,
    CLAIM,
    FIND,
    GONE,
    HELD,
    LEASE_OVER,
    RELEASE,
    SENDS_PER_TIMEOUT,
    WHOLE_CALL,
    WRITING,
    LeaseReply,
    LeaseRequest,
    silent,
)
from kvconn.handoff.protocol.tickets import Ticket
from kvconn.loads import Grant
from kvconn.rank import Endpoint

WRITING_RETRY_SECONDS = 0.001
ABSENT_RETRY_SECONDS = 0.25
RENEWALS_PER_LEASE = 3
REMEMBERED_RELEASES = 256

_OTHER_PROMPT = Failure(
    "the ticket is for another prompt, or another adapter, image or salt", Cause.OTHER_PROMPT
)
_NEVER_ARRIVED = Failure(
    "the prefiller did not get the request in time, or has been reset or restarted", Cause.TIMEOUT
)
_NO_PREFILL = Failure(
    "the prefiller gave the request up, or got another prompt, adapter, image or salt",
    Cause.LEASE_OVER,
)


class ClaimStatus(enum.Enum):
    """The states in the module's table."""

    FINDING = enum.auto()
    CLAIMING = enum.auto()
    GRANTED = enum.auto()
    MISSED = enum.auto()


@dataclass
class Claim:
    """One request's claim on a lease. It belongs to a `Claims`, and others only read it."""

    nonce: bytes
    ticket: Ticket | None  # None once there is nothing left to release.
    prompt: bytes = b""  # The digest of the decoder's own prompt.
    tokens: int = 0
    state: ClaimStatus = ClaimStatus.CLAIMING
    grant: Grant | None = None  # Set while GRANTED.
    miss: Failure | None = None  # Set once MISSED.
    send_at: float = math.inf  # When to repeat or renew it.
    answer_by: float = math.inf  # When to give up on the request that is unanswered.
    one_way: bool = False  # Whether the prefiller has only had a one-way message about it.
    unsent: Failure | None = None  # Why its unanswered renewal could not leave this process.
    arrive_by: float = math.inf  # When to give up an early claim that is still ABSENT.


class Outgoing(NamedTuple):
    """A request for the prefiller that issued `ticket`."""

    ticket: Ticket
    request: LeaseRequest


class Claims:
    """All of one decoder's claims. Its Consumer lets one thread at a time use it.

    After each call, the caller sends `take_one_way()` and then `take_messages()`.
    """

    def __init__(
        self,
        model: Mapping[str, str],
        ranks: Sequence[Endpoint],
        timeout: float,
        map_gpu: bool = True,
    ) -> None:
        self._compatibility = Compatibility(model, ranks, map_gpu)
        self._timeout = timeout
        self._claims: dict[str, Claim] = {}  # By request id.
        self._by_nonce: dict[bytes, Claim] = {}
        # These leases were released lately. A lease table goes on listing such a lease until its
        # prefiller has read the release, so the table cannot grant a new claim on it.
        self._released = BoundedDict[bytes, None](REMEMBERED_RELEASES)
        self._messages: list[Outgoing] = []
        self._one_way: list[Outgoing] = []
        self._next_due = math.inf  # `tick` has nothing to do before this.

    def get(self, request_id: str) -> Claim | None:
        return self._claims.get(request_id)

    def engine_of(self, reply: LeaseReply) -> bytes | None:
        """Return the id of the prefiller that sent a reply, or None if its claim is over."""
        claim = self._by_nonce.get(reply.nonce)
        return claim.ticket.engine if claim and claim.ticket else None

    def open(
        self,
        request_id: str,
        ticket: Ticket,
        *,
        nonce: bytes,
        prompt: bytes,
        tokens: int,
        in_lease_table: bool,
        now: float,
        arrival_seconds: float | None = None,
    ) -> None:
        """Start a claim for the decoder's own `prompt`, which has `tokens` tokens.

        An early claim lets the prompt be ABSENT for `arrival_seconds`, or else for the timeout.
        """
        claim = Claim(nonce, ticket, prompt, tokens)
        self._add(request_id, claim)
        if ticket.unfinished:
            claim.arrive_by = now + (arrival_seconds or self._timeout)
            self._ask(claim, now)
        elif ticket.prompt != prompt and not ticket.family:
            self._miss(claim, _OTHER_PROMPT)
        elif ticket.prompt != prompt:
            claim.state = ClaimStatus.FINDING
            self._ask(claim, now)
        elif in_lease_table and self._needs_no_reply(ticket, tokens):
            self._grant(claim, ticket)
            claim.one_way = True
            self._one_way.append(Outgoing(ticket, LeaseRequest(CLAIM, nonce, ticket.lease)))
            # The prefiller may not read a one-way message for a while. So if the claim is still
            # open at the next tick, it is sent again as an ordinary message.
            self._send_at(claim, now)
        else:
            self._ask(claim, now)

    def refuse(self, request_id: str, nonce: bytes, failure: Failure) -> None:
        """Record a miss for a request whose ticket cannot be read."""
        claim = Claim(nonce, ticket=None)
        self._add(request_id, claim)
        self._miss(claim, failure)

    def release_call(self, ticket: Ticket, nonce: bytes) -> None:
        """Tell the prefiller that no claim will come for the call of an unfinished ticket."""
        request = LeaseRequest(
            RELEASE, nonce, ticket.lease, family=ticket.family, prompt=WHOLE_CALL, want_ticket=True
        )
        self._messages.append(Outgoing(ticket, request))

    def close(self, request_id: str) -> None:
        claim = self._claims.pop(request_id, None)
        if claim:
            del self._by_nonce[claim.nonce]
            self._release(claim)

    def close_all(self) -> None:
        for request_id in list(self._claims):
            self.close(request_id)

    def receive(self, reply: LeaseReply, now: float) -> Ticket | None:
        """Take a prefiller's reply. Return its claim's ticket if the claim is now granted."""
        claim = self._by_nonce.get(reply.nonce)
        if claim is None or claim.ticket is None or claim.state is ClaimStatus.MISSED:
            return None
        if claim.state is ClaimStatus.FINDING:
            self._receive_find_reply(claim, reply, now)
            return None
        if claim.ticket.unfinished:
            self._receive_early_reply(claim, claim.ticket, reply, now)
        elif reply.ticket is None and reply.state in (HELD, WRITING, GONE):
            self._receive_claim_reply(claim, claim.ticket, reply, now)
        else:  # It is a late reply to a FIND or to an early claim.
            return None
        return claim.ticket if claim.state is ClaimStatus.GRANTED else None

    def tick(self, now: float) -> None:
        """Renew, repeat or give up whatever is due."""
        if now < self._next_due:
            return
        self._next_due = math.inf
        for claim in self._claims.values():
            if claim.ticket and now >= claim.answer_by:
                self._give_up(claim, claim.unsent or self._timed_out(claim.ticket.address))
            elif now >= claim.send_at:
                self._ask(claim, now)
            self._next_due = min(self._next_due, claim.send_at, claim.answer_by)

    def take_one_way(self) -> list[Outgoing]:
        """Return the requests that need no reply and need not wake the prefiller."""
        outgoing = self._one_way
        self._one_way = []
        return outgoing

    def take_messages(self) -> list[Outgoing]:
        """Return the requests that must go as ordinary messages."""
        outgoing = self._messages
        self._messages = []
        return outgoing

    def sent_as_message(self, request: LeaseRequest) -> None:
        """Record that a request from `take_one_way` had to go as an ordinary message."""
        claim = self._by_nonce.get(request.nonce)
        if claim:
            claim.one_way = False

    def not_sent(self, request: LeaseRequest, failure: Failure) -> None:
        """Record that a limit of this process kept a request from leaving.

        A granted claim goes on trying until its timeout, since its lease still holds.
        """
        claim = self._by_nonce.get(request.nonce)
        if claim is None or claim.state is ClaimStatus.MISSED:
            return
        if claim.state is ClaimStatus.GRANTED:
            claim.unsent = failure
        else:
            self._miss(claim, failure)

    def addresses(self) -> set[str]:
        """Return the address of each prefiller for which a claim still has something to send."""
        return {claim.ticket.address for claim in self._claims.values() if claim.ticket}

    def media_mismatch(self, request_id: str) -> Failure | None:
        """Return why a granted claim cannot serve a prompt with media, or None if it can."""
        ticket = self._claims[request_id].ticket
        return self._compatibility.media_mismatch(ticket) if ticket else None

    def _add(self, request_id: str, claim: Claim) -> None:
        if request_id in self._claims:
            raise ValueError(f"request {request_id!r} already has a claim; release it first")
        self._claims[request_id] = claim
        self._by_nonce[claim.nonce] = claim

    def _needs_no_reply(self, ticket: Ticket, tokens: int) -> bool:
        if ticket.lease in self._released:
            return False
        return self._compatibility.mismatch(ticket, tokens) is None

    def _receive_find_reply(self, claim: Claim, reply: LeaseReply, now: float) -> None:
        claim.answer_by = math.inf
        if reply.ticket and reply.ticket.prompt == claim.prompt:
            claim.ticket = reply.ticket
            claim.state = ClaimStatus.CLAIMING
            self._ask(claim, now)
        else:
            # The release waits for `close`, since the call's other requests may yet claim leases.
            self._miss(claim, _OTHER_PROMPT)

    def _receive_early_reply(
        self, claim: Claim, ticket: Ticket, reply: LeaseReply, now: float
    ) -> None:
        if reply.state == HELD and reply.ticket:
            claim.ticket = reply.ticket
            claim.state = ClaimStatus.CLAIMING
            self._receive_claim_reply(claim, reply.ticket, reply, now)
            return
        claim.answer_by = math.inf
        claim.unsent = None
        if reply.engine:
            self._compatibility.learn(ticket, reply.engine)
        mismatch = None
        if self._compatibility.knows(ticket):
            mismatch = self._compatibility.mismatch(ticket, claim.tokens)

        if mismatch or reply.state == GONE:
            self._give_up(claim, mismatch or _NO_PREFILL)
        elif reply.state == ABSENT and now >= claim.arrive_by:
            self._give_up(claim, _NEVER_ARRIVED)
        elif reply.state == ABSENT:
            self._send_at(claim, now + ABSENT_RETRY_SECONDS)
        elif reply.state == WRITING and reply.ticket is None:  # Only the GPU has yet to finish.
            self._send_at(claim, now + WRITING_RETRY_SECONDS)
        else:
            if reply.ticket and self._compatibility.streams(ticket):
                claim.ticket = reply.ticket
                self._grant(claim, reply.ticket)
            # The prefiller reports each change unasked. Asking only shows that it still lives.
            self._send_at(claim, now + self._timeout / SENDS_PER_TIMEOUT)

    def _receive_claim_reply(
        self, claim: Claim, ticket: Ticket, reply: LeaseReply, now: float
    ) -> None:
        claim.answer_by = math.inf
        claim.unsent = None
        if reply.state == WRITING:
            self._send_at(claim, now + WRITING_RETRY_SECONDS)
            return
        if reply.state != HELD:
            self._give_up(claim, LEASE_OVER)
            return
        if reply.engine:
            self._compatibility.learn(ticket, reply.engine)
        mismatch = self._compatibility.mismatch(ticket, claim.tokens)
        if mismatch:
            self._give_up(claim, mismatch)
            return
        if claim.state is ClaimStatus.CLAIMING:
            self._grant(claim, ticket)
        self._send_at(claim, now + reply.seconds / RENEWALS_PER_LEASE)

    def _grant(self, claim: Claim, ticket: Ticket) -> None:
        claim.state = ClaimStatus.GRANTED
        claim.grant = Grant(ticket, ticket.loadable_tokens)

    def _miss(self, claim: Claim, failure: Failure) -> None:
        claim.state = ClaimStatus.MISSED
        claim.grant = None
        claim.miss = failure
        claim.send_at = math.inf
        claim.answer_by = math.inf

    def _give_up(self, claim: Claim, failure: Failure) -> None:
        self._miss(claim, failure)
        self._release(claim)

    def _timed_out(self, address: str) -> Failure:
        message = silent(address, self._timeout)
        if "//127." in address:
            message += "; if it is on another host, set its option host"
        return Failure(message, Cause.TIMEOUT)

    def _ask(self, claim: Claim, now: float) -> None:
        """Send the claim's request, and plan to send it again in case it is lost."""
        if claim.ticket is None:
            return
        op = FIND if claim.state is ClaimStatus.FINDING else CLAIM
        self._send(op, claim, claim.ticket)
        claim.one_way = False
        claim.answer_by = min(claim.answer_by, now + self._timeout)
        self._send_at(claim, now + self._timeout / SENDS_PER_TIMEOUT)

    def _send(self, op: str, claim: Claim, ticket: Ticket) -> None:
        describe = op == CLAIM and not self._compatibility.knows(ticket)
        request = LeaseRequest(op, claim.nonce, ticket.lease, describe, knows_encryption=True)
        if ticket.unfinished or ticket.prompt != claim.prompt:
            request = request._replace(
                family=ticket.family, prompt=claim.prompt, want_ticket=ticket.unfinished
            )
        self._messages.append(Outgoing(ticket, request))

    def _send_at(self, claim: Claim, when: float) -> None:
        claim.send_at = when
        self._next_due = min(self._next_due, when, claim.answer_by)

    def _release(self, claim: Claim) -> None:
        ticket = claim.ticket
        if ticket is None:
            return
        # A one-way release could overtake a claim on the same lease that went as a message.
        if claim.one_way and not self._claimed_by_message(ticket.lease):
            request = LeaseRequest(RELEASE, claim.nonce, ticket.lease)
            self._one_way.append(Outgoing(ticket, request))
        else:
            self._send(RELEASE, claim, ticket)
        self._released[ticket.lease] = None
        claim.ticket = None

    def _claimed_by_message(self, lease: bytes) -> bool:
        for claim in self._claims.values():
            if claim.ticket and claim.ticket.lease == lease and not claim.one_way:
                return True
        return False
