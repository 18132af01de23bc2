"""Unfinished leases and early claims, with both ends in memory and a clock that the test moves."""

import pytest

from kvconn.cache.identity import model_digest
from kvconn.errors import Cause
from kvconn.handoff.protocol import announcements
from kvconn.handoff.protocol.announcements import Announcements
from kvconn.handoff.protocol.claims import Claims, ClaimStatus
from kvconn.handoff.protocol.leases import Leases
from kvconn.handoff.protocol.messages import (
    CHECK,
    GONE,
    HELD,
    WRITING,
    EngineDescription,
    LeaseRequest,
)
from kvconn.handoff.protocol.tickets import PrefillerAddress, Table
from kvconn.rank import Endpoint
from tests.helpers.caches import Geometry

MODEL = {"weights": "a"}
ADDRESS = PrefillerAddress("here", b"engine", model_digest(MODEL), resets=0, weights="")
PROMPT = [1, 2, 3]
SPEC = Geometry().build(0)[0].spec
RANK = Endpoint(SPEC, {}, {}, machine="host", streams=True)
GPU_RANK = RANK._replace(cache=SPEC._replace(device="cuda"))
LEASE_SECONDS = 30
TIMEOUT = 4
TICK_SECONDS = 0.25


class NoTable:
    def publish(self, lease, deadline):
        pass

    def remove(self, lease):
        pass


class Pair:
    """A prefiller and a decoder that get the two legs of the call "c" at once."""

    def __init__(self, model=MODEL, prefiller=RANK, decoder=RANK):
        self.now = 0.0
        self.connected = True
        self.stepping = True
        self.asked = 0
        self.leases = Leases(EngineDescription(MODEL, (prefiller,), ""), LEASE_SECONDS, NoTable())
        self.prefiller = Announcements(self.leases, LEASE_SECONDS)
        self.claims = Claims(model, [decoder], TIMEOUT)

    def announce(self, name="p", prompt=PROMPT):
        ticket = ADDRESS.unfinished_ticket("c", prompt, b"")._replace(lease=name.encode())
        self.prefiller.announce(ticket, name, self.now)
        self.deliver()

    def begin(self, name="p"):
        lease = self.prefiller.begin(name)
        self.deliver()
        return lease

    def finish(self, name="p", prompt=PROMPT):
        ticket = ADDRESS.unfinished_ticket("c", prompt, b"")._replace(
            lease=b"unused", tables=(Table(0, b"1234"),), first_token=b"token", unfinished=False
        )
        ticket = self.prefiller.offer(ticket, name, lambda: True, self.now)
        self.deliver()
        return ticket

    def claim(self, name="d", prompt=PROMPT, address=ADDRESS):
        ticket = address.unfinished_ticket("c", prompt, b"")
        self.claims.open(
            name,
            ticket,
            nonce=name.encode(),
            prompt=ticket.prompt,
            tokens=len(prompt),
            in_lease_table=False,
            now=self.now,
        )
        self.deliver()
        return self.claims.get(name)

    def release(self, name="d"):
        self.claims.close(name)
        self.deliver()

    def check(self, lease):
        request = LeaseRequest(CHECK, b"n", lease, want_ticket=True)
        return self.prefiller.handle(request, b"rank", self.now)

    def run(self, seconds):
        for _ in range(int(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            if self.stepping:
                self.prefiller.stepped(self.now)
            self.deliver()

    def deliver(self):
        """Deliver all that is due, and the replies to it. While disconnected, lose it."""
        self.claims.tick(self.now)
        while True:
            replies = [update.reply for update in self.prefiller.take_updates()]
            messages = self.claims.take_messages()
            if not (replies or messages) or not self.connected:
                return
            self.asked += len(messages)
            replies += [self.prefiller.handle(request, b"d", self.now) for _, request in messages]
            for reply in filter(None, replies):
                self.claims.receive(reply, self.now)

    def ended(self):
        return self.leases.take_ended(self.now)


@pytest.mark.parametrize("claim_after", range(4))
def test_a_claim_at_any_point_gets_the_finished_ticket_and_its_release_ends_the_lease(claim_after):
    pair = Pair()
    events = [pair.announce, pair.begin, pair.finish]
    events.insert(claim_after, pair.claim)
    for event in events:
        event()
    ticket = pair.claims.get("d").grant.source
    assert (ticket.lease, ticket.first_token, ticket.unfinished) == (b"p", b"token", False)
    assert pair.asked == 1  # The prefiller reported each change unasked.
    pair.run(3 * LEASE_SECONDS)
    assert pair.ended() == []
    pair.release()
    assert pair.ended() == ["p"]


def test_a_decoder_has_no_grant_until_the_prefill_begins_however_long_it_is_queued():
    pair = Pair()
    pair.announce()
    claim = pair.claim()
    pair.run(3 * LEASE_SECONDS)
    assert claim.state is ClaimStatus.CLAIMING
    lease = pair.begin()
    assert claim.grant.source.unfinished
    assert claim.grant.source.lease == lease


def test_a_check_confirms_nothing_until_the_prefill_has_finished():
    pair = Pair()
    pair.announce()
    lease = pair.begin()
    assert pair.check(lease).state == WRITING
    ticket = pair.finish()
    reply = pair.check(lease)
    assert (reply.state, reply.ticket) == (HELD, ticket)


def test_what_was_streamed_before_an_interruption_is_never_confirmed():
    pair = Pair()
    pair.announce()
    claim = pair.claim()
    first = pair.begin()
    pair.prefiller.interrupt("p", b"second")
    assert pair.check(first).state == GONE
    assert pair.begin() == b"second"
    pair.finish()
    assert pair.check(first).state == GONE
    assert claim.grant.source.lease == b"second"
    pair.release()
    assert pair.ended() == ["p"]


@pytest.mark.parametrize(
    "prefiller, decoder, streams",
    [
        (GPU_RANK, GPU_RANK, False),
        (GPU_RANK, GPU_RANK._replace(machine="other"), True),
        (GPU_RANK, GPU_RANK._replace(absent={"shm": "backend is tcp"}), True),
        (RANK._replace(streams=False), RANK, False),
    ],
)
def test_a_grant_comes_early_only_where_streaming_pays(prefiller, decoder, streams):
    pair = Pair(prefiller=prefiller, decoder=decoder)
    pair.announce()
    claim = pair.claim()
    pair.begin()
    assert (claim.grant is not None) == streams
    pair.finish()
    assert claim.grant


@pytest.mark.parametrize("announced", [False, True])
def test_a_release_before_the_end_of_the_prefill_leaves_no_lease(announced):
    pair = Pair()
    if announced:
        pair.announce()
        assert pair.prefiller.has("p")
    pair.claim()
    pair.release()
    pair.announce("p2")
    assert not pair.prefiller.has("p")
    assert not pair.prefiller.has("p2")


def test_a_lease_stays_while_another_sample_claims_it():
    pair = Pair()
    pair.claim("d1")
    claim = pair.claim("d2")
    pair.release("d1")
    pair.announce()
    pair.finish()
    assert claim.grant


def test_a_repeated_prompt_of_a_call_gets_no_second_lease():
    pair = Pair()
    pair.announce()
    pair.announce("again")
    pair.finish()
    pair.announce("late")
    assert not pair.prefiller.has("again")
    assert not pair.prefiller.has("late")


def test_a_rejected_call_ends_the_leases_that_it_has_and_those_to_come():
    pair = Pair()
    pair.announce("finished")
    pair.finish("finished")
    pair.announce("queued", [4])
    pair.claims.release_call(ADDRESS.unfinished_ticket("c", [], b""), b"n")
    pair.deliver()
    pair.announce("late", [5])
    assert pair.ended() == ["finished"]
    assert not pair.prefiller.has("queued")
    assert not pair.prefiller.has("late")


def test_a_withdrawal_is_a_miss_at_once():
    pair = Pair()
    pair.announce()
    claim = pair.claim()
    lease = pair.begin()
    pair.prefiller.withdraw("p", pair.now)
    pair.deliver()
    assert claim.miss.cause is Cause.LEASE_OVER
    assert pair.check(lease).state == GONE


def test_another_prompt_misses_within_a_second_and_frees_the_prefillers():
    pair = Pair()
    pair.announce()
    pair.finish()
    claim = pair.claim(prompt=[1, 2, 4])
    pair.run(1)
    assert "another prompt" in claim.miss.message
    assert pair.ended() == ["p"]


def test_another_model_misses_at_once():
    pair = Pair(model={"weights": "b"})
    assert pair.claim().miss.cause is Cause.OTHER_MODEL


def test_an_outdated_address_misses_after_the_timeout_and_leaves_the_lease_alone():
    pair = Pair()
    pair.announce()
    pair.finish()
    claim = pair.claim(address=ADDRESS._replace(resets=1))
    pair.run(TIMEOUT - TICK_SECONDS)
    assert claim.miss is None
    pair.run(2 * TICK_SECONDS)
    assert "did not get the request" in claim.miss.message
    assert pair.ended() == []


def test_a_decoder_gives_up_on_a_dead_prefiller():
    pair = Pair()
    pair.announce()
    claim = pair.claim()
    pair.connected = False
    pair.run(TIMEOUT * 1.25)
    assert claim.miss.cause is Cause.TIMEOUT


def test_a_decoder_gives_up_on_a_prefiller_that_answers_but_no_longer_steps():
    pair = Pair()
    pair.announce()
    claim = pair.claim()
    pair.stepping = False
    pair.run(LEASE_SECONDS - 1)
    assert claim.miss is None
    pair.run(TIMEOUT)
    assert claim.miss


def test_new_requests_do_not_hide_that_a_prefiller_no_longer_steps():
    pair = Pair()
    pair.announce()
    claim = pair.claim()
    pair.stepping = False
    pair.run(LEASE_SECONDS - 1)
    pair.announce("another", [4])
    pair.run(TIMEOUT)
    assert claim.miss


@pytest.mark.parametrize("call", ["c", "another"])
def test_a_decoder_waits_for_a_request_that_arrives_during_a_long_step(call):
    pair = Pair()
    running = ADDRESS.unfinished_ticket(call, [4], b"")._replace(lease=b"running")
    pair.prefiller.announce(running, "running", pair.now)
    pair.begin("running")
    pair.stepping = False
    claim = pair.claim()
    pair.run(2 * TIMEOUT)
    pair.announce()
    pair.finish()
    assert claim.grant


def test_a_lost_update_is_made_up_for():
    pair = Pair()
    pair.announce()
    claim = pair.claim()
    pair.connected = False
    pair.finish()
    pair.connected = True
    assert claim.grant is None
    pair.run(TIMEOUT / 4)
    assert claim.grant.source.first_token == b"token"


def test_claims_for_prompts_that_never_arrive_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(announcements, "MAX_REMEMBERED", 8)
    pair = Pair()
    for number in range(20):
        pair.claim(f"d{number}", [number])
    assert len(pair.prefiller._unannounced) == 8
    pair.run(2 * TIMEOUT)
    assert len(pair.prefiller._closed_until) == 8
