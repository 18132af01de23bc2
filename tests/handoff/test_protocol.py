"""Both ends of the lease protocol in memory, on a clock that the test moves."""

import random

import pytest

from kvconn import TransferError
from kvconn.cache.identity import model_digest
from kvconn.errors import Cause
from kvconn.handoff.protocol.claims import Claims, ClaimStatus
from kvconn.handoff.protocol.leases import Leases
from kvconn.handoff.protocol.messages import (
    CHECK,
    GONE,
    HELD,
    RELEASE,
    EngineDescription,
    LeaseReply,
    LeaseRequest,
)
from kvconn.handoff.protocol.tickets import Table, Ticket, prompt_digest
from kvconn.net import wire
from kvconn.net.wire import read_signed, write_signed
from kvconn.rank import Endpoint
from tests.helpers.caches import Geometry

SECRET = b"s" * 16
MODEL = {"weights": "a"}
PROMPT = prompt_digest([1, 2, 3], b"")
TICKET = Ticket(
    address="here",
    engine=b"engine",
    lease=b"lease",
    tokens=3,
    prompt=PROMPT,
    model=model_digest(MODEL),
    tables=(Table(0, b"1234"),),
)
SPEC = Geometry().build(0)[0].spec
TICK_SECONDS = 0.25


class LeaseTableDict(dict):
    """The deadline of each published lease."""

    def publish(self, lease, deadline):
        self[lease] = deadline

    def remove(self, lease):
        self.pop(lease, None)


class Pair:
    """A prefiller whose request "p" is on offer as TICKET for 30 s, and a decoder."""

    def __init__(self, model=MODEL, spec=SPEC, absent=None, written=True):
        self.now = 0.0
        self.connected = True
        self.written = written
        self.lease_table = LeaseTableDict()
        engine = EngineDescription(MODEL, (Endpoint(SPEC, {}, {}),), "lease table")
        self.leases = Leases(engine, 30, self.lease_table)
        self.leases.offer(TICKET, "p", lambda: self.written, self.now)
        self.claims = Claims(model, [Endpoint(spec, {}, absent or {})], timeout=4)

    def offer(self, name, prompt, family=b"call"):
        ticket = TICKET._replace(lease=name.encode(), prompt=prompt, family=family)
        return self.leases.offer(ticket, name, lambda: True, self.now)

    def open(self, name, ticket, in_lease_table, prompt=PROMPT):
        """Start a claim, and deliver nothing."""
        self.claims.open(
            name,
            ticket,
            nonce=name.encode(),
            prompt=prompt,
            tokens=3,
            in_lease_table=in_lease_table,
            now=self.now,
        )

    def claim(self, name, prompt=PROMPT, ticket=TICKET):
        self.open(name, ticket, ticket.lease in self.lease_table, prompt)
        self.deliver()
        return self.claims.get(name)

    def run(self, seconds):
        self.deliver()
        for _ in range(int(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            self.deliver()

    def deliver(self):
        """Deliver all that is due, and the replies to it. While disconnected, lose it."""
        self.claims.tick(self.now)
        while outgoing := self.claims.take_one_way() + self.claims.take_messages():
            if not self.connected:
                continue
            for _, request in outgoing:
                reply = self.leases.handle(request, self.now)
                if reply:
                    self.claims.receive(reply, self.now)

    def ended(self):
        self.deliver()
        return self.leases.take_ended(self.now)

    def state(self):
        """Return what the prefiller says of TICKET's lease."""
        return self.leases.handle(LeaseRequest(CHECK, b"n", TICKET.lease), self.now).state


def assert_missed(claim, cause, words):
    assert claim.state is ClaimStatus.MISSED
    assert claim.grant is None
    assert claim.miss.cause == cause
    assert words in claim.miss.message


def test_a_lease_ends_once_and_its_ticket_is_then_a_miss():
    pair = Pair()
    assert pair.claim("d").grant.tokens == 3
    assert pair.state() == HELD
    assert pair.ended() == []
    pair.claims.close("d")
    assert pair.ended() == ["p"]
    assert pair.ended() == []
    assert pair.state() == GONE
    assert_missed(pair.claim("again"), Cause.LEASE_OVER, "already used")


def test_an_unclaimed_lease_expires():
    pair = Pair()
    pair.run(29)
    assert pair.ended() == []
    pair.run(1)
    assert pair.state() == GONE
    assert pair.ended() == ["p"]


def test_a_waiting_decoder_keeps_its_lease_and_an_absent_one_loses_it():
    pair = Pair()
    claim = pair.claim("d")
    pair.run(300)
    assert claim.miss is None
    assert pair.ended() == []
    pair.connected = False
    pair.run(30)
    assert_missed(claim, Cause.TIMEOUT, "did not answer within 4 s")
    assert pair.ended() == ["p"]


def test_a_lost_claim_is_sent_again():
    pair = Pair()
    pair.connected = False
    claim = pair.claim("d")
    pair.connected = True
    pair.run(1)
    assert claim.grant


def test_claims_share_a_lease_until_the_last_is_released():
    pair = Pair()
    other = pair.claim("other prompt", prompt_digest([1, 2, 3], b"salt"))
    assert_missed(other, Cause.OTHER_PROMPT, "another prompt")
    assert pair.claim("a").grant
    assert pair.claim("b").grant
    for name in "other prompt", "a":
        pair.claims.close(name)
        assert pair.ended() == []
    pair.claims.close("b")
    assert pair.ended() == ["p"]


def test_samples_of_a_prompt_share_the_first_lease_until_it_is_claimed():
    pair = Pair()
    first = pair.offer("first", b"x")
    pair.run(20)
    assert pair.offer("second", b"x") == first
    assert pair.ended() == ["second"]
    pair.run(20)
    assert pair.ended() == ["p"]
    assert pair.claim("d", b"x", first).grant
    assert pair.offer("third", b"x").lease == b"third"
    assert pair.offer("unrelated", b"x", family=b"another call").lease == b"unrelated"


def test_one_ticket_leads_to_each_prompt_of_its_call():
    pair = Pair()
    x = pair.offer("x", b"x")
    y = pair.offer("y", b"y")
    pair.offer("z", b"z", family=b"another call")
    assert pair.claim("dx", b"x", x).grant.source == x
    pair.claims.close("dx")
    assert pair.ended() == ["x"]
    assert pair.claim("dy", b"y", x).grant.source == y
    assert_missed(pair.claim("dz", b"z", x), Cause.OTHER_PROMPT, "another prompt")
    pair.claims.close("dz")
    assert pair.ended() == []
    pair.claims.close("dy")
    assert pair.ended() == ["y"]


@pytest.mark.parametrize(("prompt", "freed"), [(b"y", ["y"]), (b"not in the call", ["y", "z"])])
def test_an_abort_frees_its_prompt_and_a_rejection_all_that_are_unclaimed(prompt, freed):
    pair = Pair()
    x = pair.offer("x", b"x")
    pair.offer("y", b"y")
    pair.offer("z", b"z")
    pair.claim("dx", b"x", x)
    pair.connected = False
    pair.claim("dropped", prompt, x)
    pair.connected = True
    pair.claims.close("dropped")
    assert pair.ended() == freed


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": 2},
        {"tables": ()},
        {"tables": TICKET.tables * 2},
        {"tables": (Table(-1, b""),)},
        {"tables": (Table(4, b""),)},
        {"tables": (Table(0, b"123"),)},
    ],
)
def test_a_malformed_ticket_is_a_miss_that_frees_the_blocks(change):
    pair = Pair()
    claim = pair.claim("d", ticket=TICKET._replace(**change))
    assert_missed(claim, Cause.BAD_TICKET, "malformed")
    assert pair.ended() == ["p"]


def test_a_published_lease_needs_no_reply_once_its_engine_is_known():
    pair = Pair()
    pair.connected = False
    assert not pair.claim("unknown").grant
    pair.connected = True
    pair.run(1)
    pair.connected = False
    assert pair.claim("known").grant
    pair.claims.close("known")
    assert not pair.claim("retried").grant
    pair.run(30)
    assert pair.ended() == ["p"]
    assert not pair.lease_table


def claim_one_way(pair):
    """Offer a new lease and claim it as "a". Return its ticket and the undelivered claim."""
    pair.claim("first contact")
    ticket = pair.offer("q", PROMPT, family=b"")
    pair.open("a", ticket, in_lease_table=True)
    (outgoing,) = pair.claims.take_one_way()
    return ticket, outgoing.request


@pytest.mark.parametrize("why", ["another request asked", "the socket had no room"])
def test_a_release_does_not_overtake_a_claim_that_went_as_a_message(why):
    pair = Pair()
    ticket, request = claim_one_way(pair)
    if why == "another request asked":
        pair.open("b", ticket, in_lease_table=False)
    else:
        pair.claims.sent_as_message(request)
    pair.claims.close("a")
    assert not pair.claims.take_one_way()
    last = pair.claims.take_messages()[-1].request
    assert last.op == RELEASE
    assert last.nonce == b"a"


def test_a_one_way_claim_that_is_read_late_still_counts():
    pair = Pair()
    _, request = claim_one_way(pair)
    pair.leases.handle(request, now=31, one_way=True)
    assert pair.leases.take_ended(now=31) == ["p"]


def test_no_grant_before_the_kv_is_written():
    pair = Pair(written=False)
    claim = pair.claim("d")
    pair.run(10)
    assert claim.grant is None
    assert claim.miss is None
    assert not pair.lease_table
    pair.written = True
    pair.run(1)
    assert claim.grant


@pytest.mark.parametrize(
    ("decoder", "cause", "words"),
    [
        ({"model": {"weights": "b"}}, Cause.OTHER_MODEL, "weights is a there and b here"),
        ({"spec": Geometry(widths=(8, 8)).build(0)[0].spec}, Cause.OTHER_CACHE, "bytes per head"),
        (
            {"absent": dict.fromkeys(["shm", "nixl", "nccl", "tcp"], "off")},
            Cause.NO_TRANSPORT,
            "the prefiller: at the decoder, off",
        ),
    ],
)
def test_a_mismatch_is_a_named_miss_that_frees_the_blocks(decoder, cause, words):
    pair = Pair(**decoder)
    assert_missed(pair.claim("d"), cause, words)
    assert pair.ended() == ["p"]


def with_character_changed(text, index):
    """Change one of a base64 character's two highest bits, which are never padding."""
    replacement = "Q" if text[index] in "ABCDEFGHIJKLMNOP" else "A"
    return text[:index] + replacement + text[index + 1 :]


def test_no_change_to_a_ticket_goes_unnoticed():
    text = write_signed(SECRET, TICKET)
    assert read_signed(SECRET, Ticket, text) == TICKET
    rng = random.Random(0)
    changed = [with_character_changed(text, index) for index in range(len(text))]
    cut = [text[: rng.randrange(len(text) - 4)] for _ in range(100)]
    nonsense = [None, 7, {}, "é", "\ud800", "A" * 10**7]
    for bad in changed + cut + nonsense:
        with pytest.raises(TransferError, match="ticket") as refusal:
            read_signed(SECRET, Ticket, bad)
        assert refusal.value.cause in (Cause.BAD_TICKET, Cause.SECRET)
    with pytest.raises(TransferError, match="secrets differ") as refusal:
        read_signed(b"t" * 16, Ticket, text)
    assert refusal.value.cause == Cause.SECRET


def test_a_signed_message_must_still_have_the_right_kind_and_types():
    sound = wire.seal(SECRET, LeaseRequest(CHECK, b"", b""))
    with pytest.raises(TransferError, match="signature"):
        wire.unseal(SECRET, LeaseReply, sound)
    with pytest.raises(TransferError, match="expected bytes, got int"):
        wire.unseal(SECRET, LeaseRequest, wire.seal(SECRET, LeaseRequest(CHECK, 1, b"")))
    with pytest.raises(TransferError, match="version 2"):
        wire.unseal(SECRET, LeaseRequest, b"\2" + sound[1:])
