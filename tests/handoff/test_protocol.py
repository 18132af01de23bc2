"""Both ends of the lease protocol in memory, on a clock that the test moves."""

import random

import pytest

from kvconn import TransferError
from kvconn.cache.identity import model_digest
from kvconn.handoff.protocol.claims import Claims
from kvconn.handoff.protocol.leases import Leases
from kvconn.handoff.protocol.messages import (
    CHECK,
    GONE,
    HELD,
    EngineDescription,
    LeaseReply,
    LeaseRequest,
)
from kvconn.handoff.protocol.tickets import Table, Ticket, prompt_digest
from kvconn.net import wire
from kvconn.net.wire import read_signed, write_signed
from kvconn.rank import Endpoint
from tests.helpers.caches import Geometry

SECRET, MODEL, PROMPT = b"s" * 16, {"weights": "a"}, prompt_digest([1, 2, 3], b"")
TICKET = Ticket("here", b"engine", b"lease", 3, PROMPT, model_digest(MODEL), (Table(0, b"1234"),))
SPEC = Geometry().build(0)[0].spec


class World:
    def __init__(self, model=MODEL, spec=SPEC, written=True):
        self.now, self.connected, self.written = 0.0, True, written
        self.posted = {}
        self.post, self.withdraw = self.posted.__setitem__, lambda lease: self.posted.pop(lease, 0)
        self.leases = Leases(EngineDescription(MODEL, (Endpoint(SPEC, {}, {}),), "board"), 30, self)
        self.leases.grant(TICKET, "p", lambda: self.written, 0)
        self.claims = Claims(model, [Endpoint(spec, {}, {})], timeout=4)

    def offer(self, name, prompt, family=b"call"):
        ticket = TICKET._replace(lease=name.encode(), prompt=prompt, family=family)
        return self.leases.grant(ticket, name, lambda: True, self.now)

    def claim(self, name, prompt=PROMPT, ticket=TICKET):
        posted = ticket.lease in self.posted
        self.claims.open(name, name.encode(), ticket, prompt, 3, posted, self.now)
        self.run(0)
        return self.claims.get(name)

    def run(self, seconds):
        """Let time pass, delivering every message while the two are connected."""
        for step in [0] + [0.25] * int(seconds * 4):
            self.now += step
            self.claims.tick(self.now)
            while messages := [*self.claims.take_notes(), *self.claims.take_messages()]:
                for _, request in messages if self.connected else ():
                    if reply := self.leases.handle(request, self.now):
                        self.claims.receive(reply, self.now)

    def ended(self):
        self.run(0)
        return self.leases.take_ended(self.now)

    def state(self):
        return self.leases.handle(LeaseRequest(CHECK, b"n", b"lease"), self.now).state


def test_a_lease_ends_once_and_its_ticket_is_then_a_miss():
    world = World()
    assert world.claim("d").grant.tokens == 3
    assert (world.state(), world.ended()) == (HELD, [])
    world.claims.close("d")
    assert (world.ended(), world.ended(), world.state()) == (["p"], [], GONE)
    assert "already used" in world.claim("again").miss


def test_an_unclaimed_lease_expires():
    world = World()
    world.run(29)
    assert world.ended() == []
    world.run(1)
    assert (world.state(), world.ended()) == (GONE, ["p"])


def test_a_waiting_decoder_keeps_its_lease_and_an_absent_one_loses_it():
    world = World()
    claim = world.claim("d")
    world.run(300)
    assert (claim.miss, world.ended()) == (None, [])
    world.connected = False
    world.run(30)
    assert "did not answer within 4 s" in claim.miss
    assert world.ended() == ["p"]


def test_a_lost_claim_is_sent_again():
    world = World()
    world.connected = False
    claim = world.claim("d")
    world.connected = True
    world.run(1)
    assert claim.grant


def test_siblings_share_a_lease_until_the_last_lets_go():
    world = World()
    stranger = world.claim("other prompt", prompt_digest([1, 2, 3], b"salt"))
    assert "another prompt" in stranger.miss
    assert world.claim("a").grant and world.claim("b").grant
    for name in "other prompt", "a":
        world.claims.close(name)
        assert world.ended() == []
    world.claims.close("b")
    assert world.ended() == ["p"]


def test_samples_of_a_prompt_share_the_first_lease_until_it_is_claimed():
    world = World()
    first = world.offer("first", b"x")
    world.run(20)
    assert (world.offer("second", b"x"), world.ended()) == (first, ["second"])
    world.run(20)
    assert world.ended() == ["p"] and world.claim("d", b"x", first).grant
    assert world.offer("third", b"x").lease == b"third"
    assert world.offer("stranger", b"x", b"another call").lease == b"stranger"


def test_one_ticket_leads_to_each_prompt_of_its_call():
    world = World()
    x, y = world.offer("x", b"x"), world.offer("y", b"y")
    world.offer("z", b"z", b"another call")
    assert world.claim("dx", b"x", x).grant.source == x
    world.claims.close("dx")
    assert world.ended() == ["x"]
    assert world.claim("dy", b"y", x).grant.source == y
    assert "another prompt" in world.claim("dz", b"z", x).miss
    world.claims.close("dz")
    assert world.ended() == []
    world.claims.close("dy")
    assert world.ended() == ["y"]


@pytest.mark.parametrize(("prompt", "freed"), [(b"y", ["y"]), (b"of no sibling", ["y", "z"])])
def test_an_abort_frees_its_prompt_and_a_rejection_all_that_are_unclaimed(prompt, freed):
    world = World()
    x, *_ = [world.offer(name, name.encode()) for name in "xyz"]
    world.claim("dx", b"x", x)
    world.connected = False
    world.claim("dropped", prompt, x)
    world.connected = True
    world.claims.close("dropped")
    assert world.ended() == freed


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": 2},
        {"tables": ()},
        {"tables": TICKET.tables * 2},
        *({"tables": (table,)} for table in (Table(-1, b""), Table(4, b""), Table(0, b"123"))),
    ],
)
def test_a_malformed_ticket_is_a_miss_that_frees_the_blocks(change):
    world = World()
    assert "malformed" in world.claim("d", ticket=TICKET._replace(**change)).miss
    assert world.ended() == ["p"]


def test_a_posted_lease_needs_no_answer_once_its_engine_is_known():
    world = World()
    world.connected = False
    assert not world.claim("stranger").grant
    world.connected = True
    world.run(1)
    world.connected = False
    assert world.claim("known").grant
    world.claims.close("known")
    assert not world.claim("retried").grant
    world.run(30)
    assert world.ended() == ["p"] and not world.posted


def acquainted():
    world = World()
    world.claim("first")
    return world, world.offer("q", PROMPT, b"")


@pytest.mark.parametrize("why", ["a sibling asked", "its own note found no room"])
def test_a_release_does_not_overtake_a_claim_that_went_as_a_message(why):
    world, ticket = acquainted()
    world.claims.open("a", b"a", ticket, PROMPT, 3, True, 0)
    ((_, note),) = world.claims.take_notes()
    if why == "a sibling asked":
        world.claims.open("b", b"b", ticket, PROMPT, 3, False, 0)
    else:
        world.claims.sent_as_message(note)
    world.claims.close("a")
    assert not world.claims.take_notes()
    assert world.claims.take_messages()[-1][1][:2] == ("release", b"a")


def test_a_note_that_is_read_late_still_counts():
    world, ticket = acquainted()
    world.claims.open("a", b"a", ticket, PROMPT, 3, True, 0)
    ((_, note),) = world.claims.take_notes()
    world.leases.handle(note, 31, noted=True)
    assert world.leases.take_ended(31) == ["p"]


def test_no_grant_before_the_kv_is_written():
    world = World(written=False)
    claim = world.claim("d")
    world.run(10)
    assert (claim.grant, claim.miss, world.posted) == (None, None, {})
    world.written = True
    world.run(1)
    assert claim.grant


@pytest.mark.parametrize(
    ("decoder", "named"),
    [
        ({"model": {"weights": "b"}}, "weights is a there and b here"),
        ({"spec": Geometry(widths=(8, 8)).build(0)[0].spec}, "bytes per head"),
    ],
)
def test_a_mismatch_is_a_named_miss_that_frees_the_blocks(decoder, named):
    world = World(**decoder)
    claim = world.claim("d")
    assert claim.grant is None and named in claim.miss
    assert world.ended() == ["p"]


def test_no_change_to_a_ticket_goes_unnoticed():
    text, rng = write_signed(SECRET, TICKET), random.Random(0)
    assert read_signed(SECRET, Ticket, text) == TICKET
    flipped = [
        text[:i] + "AQ"[text[i] in "ABCDEFGHIJKLMNOP"] + text[i + 1 :] for i in range(len(text))
    ]
    cut = [text[: rng.randrange(len(text) - 4)] for _ in range(100)]
    for bad in [*flipped, *cut, None, 7, {}, "é", "\ud800", "A" * 10**7]:
        with pytest.raises(TransferError, match="ticket"):
            read_signed(SECRET, Ticket, bad)
    with pytest.raises(TransferError, match="secrets differ"):
        read_signed(b"t" * 16, Ticket, text)


def test_a_signed_message_must_still_have_the_right_kind_and_types():
    with pytest.raises(TransferError, match="signature"):
        wire.unseal(SECRET, LeaseReply, wire.seal(SECRET, LeaseRequest(CHECK, b"", b"")))
    with pytest.raises(TransferError, match="expected bytes, got int"):
        wire.unseal(SECRET, LeaseRequest, wire.seal(SECRET, LeaseRequest(CHECK, 1, b"")))
    with pytest.raises(TransferError, match="version 2"):
        wire.unseal(
            SECRET, LeaseRequest, b"\2" + wire.seal(SECRET, LeaseRequest(CHECK, b"", b""))[1:]
        )
