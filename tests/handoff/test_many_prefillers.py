"""What a decoder holds for many prefillers, and what it does when it reaches a limit."""

import os
import resource
import signal
import threading
import time

import pytest

import kvconn
from kvconn.cli.child import Child
from kvconn.config.options import Options
from kvconn.errors import Cause, TransferError
from kvconn.handoff.control import ControlClient
from kvconn.rank import Endpoint
from tests.helpers.caches import Geometry
from tests.helpers.limits import in_child, limited, no_more_threads, spare_descriptors, spare_memory
from tests.helpers.peers import MODEL, Decoder, Prefiller, Prefillers, read_in_place, until

SHAPE = Geometry()
COUNT = 40
OPTIONS = {"backend": "tcp", "ring_size": "1MiB"}


@pytest.fixture(scope="module")
def prefillers():
    with Child(Prefillers, SHAPE, COUNT) as prefillers:
        yield prefillers


def offer_all(prefillers, count=COUNT):
    """Return a ticket from each prefiller. That of prefiller n is for block n."""
    return [prefillers.call("offer", index, 9, [index]) for index in range(count)]


def load_in_turn(decoder, tickets):
    for index, ticket in enumerate(tickets):
        assert decoder.load("d", ticket, 9, [index]).error is None
        decoder.expect([SHAPE], [index], [index], 9)
    assert decoder.exact()


def claim_all(decoder, tickets):
    return [decoder.claim(str(index), ticket, 9, [index]) for index, ticket in enumerate(tickets)]


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.slow
def test_idle_prefillers_cost_no_threads_and_soon_no_descriptors(prefillers, monkeypatch):
    tickets = offer_all(prefillers)
    with Decoder(SHAPE, **OPTIONS) as decoder:
        threads_before = threading.active_count()
        descriptors_before = descriptors()
        load_in_turn(decoder, tickets)
        assert threading.active_count() - threads_before < 8
        assert descriptors() > descriptors_before + COUNT

        monkeypatch.setattr("kvconn.handoff.control.IDLE_SECONDS", 0.1)
        until(lambda: descriptors() <= descriptors_before)
        load_in_turn(decoder, offer_all(prefillers, 2))


def test_an_idle_decoder_keeps_a_mapping_and_gives_up_its_control_sockets(monkeypatch):
    read_in_place(monkeypatch)
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE) as decoder:
        assert decoder.load("d", prefiller.offer("first", 9, [1]), 9, [1]).backend == "shm"
        (session,) = decoder.connector._sessions._pool._sessions.values()
        assert len(session.control) == len(decoder.consumer._client) == 1
        monkeypatch.setattr("kvconn.handoff.control.IDLE_SECONDS", 0)
        until(lambda: len(session.control) == len(decoder.consumer._client) == 0)
        assert decoder.load("d", prefiller.offer("second", 9, [1]), 9, [1]).backend == "shm"
        assert len(decoder.connector.transports.choices) == 1


@pytest.mark.slow
def test_frozen_prefillers_hold_up_no_load_from_a_sound_one(prefillers):
    with Prefiller([SHAPE]) as sound, Decoder(SHAPE, timeout=20, **OPTIONS) as decoder:
        load_in_turn(decoder, offer_all(prefillers))  # They then freeze with connections open.
        loads = claim_all(decoder, [*offer_all(prefillers), sound.offer("p", 9, [COUNT])])
        os.kill(prefillers.process.pid, signal.SIGSTOP)
        os.waitpid(prefillers.process.pid, os.WUNTRACED)
        try:
            decoder.start(*loads)
            results = decoder.finish()
        finally:
            os.kill(prefillers.process.pid, signal.SIGCONT)
        assert [(result.request_id, result.error) for result in results] == [(str(COUNT), None)]
        assert [result.error for result in decoder.finish(COUNT)] == [None] * COUNT
        decoder.expect([SHAPE], [COUNT], [COUNT], 9)
        assert decoder.exact()


def load_with_few_descriptors(first_tickets, more_tickets):
    with Decoder(SHAPE, tcp_sockets=2, **OPTIONS) as decoder:
        with limited(resource.RLIMIT_NOFILE, descriptors() + 2 * COUNT):
            load_in_turn(decoder, first_tickets)
        with limited(resource.RLIMIT_NOFILE, descriptors() + 6 * COUNT):
            decoder.start(*claim_all(decoder, more_tickets))
            assert [result.error for result in decoder.finish(COUNT)] == [None] * COUNT
        assert decoder.exact()


def hand_off(decoder, ticket):
    """Return the cause of a miss or of a failed load, or None if the load was exact."""
    try:
        result = decoder.load("d", ticket, 9, [0])
    except TransferError as miss:
        decoder.consumer.release("d")
        return miss.cause
    assert result.error or decoder.exact()
    return result.cause


def meet_each_limit(tickets):
    """Make first contact under each limit, with the limit reached before or after the claim."""
    with Decoder(SHAPE, **OPTIONS) as decoder:
        decoder.expect([SHAPE], [0], [0], 9)
        with no_more_threads():
            assert hand_off(decoder, tickets.pop()) == Cause.LOCAL_LIMIT
        with spare_memory(1 << 20):
            assert hand_off(decoder, tickets.pop()) == Cause.LOCAL_LIMIT
        assert hand_off(decoder, tickets.pop()) is None

    causes = []
    for spare in range(16):
        with Decoder(SHAPE, tcp_sockets=2, **OPTIONS) as decoder:
            decoder.expect([SHAPE], [0], [0], 9)
            with spare_descriptors(spare):
                causes.append(hand_off(decoder, tickets.pop()))
            assert hand_off(decoder, tickets.pop()) is None
    assert set(causes) == {Cause.LOCAL_LIMIT, None}, causes


def start_at_each_limit():
    """Start ZeroMQ, which would abort the process, with too little of each thing."""
    cache, _ = SHAPE.build(0)
    ranks = [Endpoint(cache.spec, {}, {})]
    options = Options.parse({})
    assert options.secret  # This reads a file, which a limit would prevent.
    for limit in no_more_threads(), spare_descriptors(1), spare_descriptors(3), spare_memory(1):
        with pytest.raises(TransferError) as raised, limit:
            kvconn.Consumer(MODEL, ranks, options)
        assert raised.value.cause == Cause.LOCAL_LIMIT
    kvconn.Consumer(MODEL, ranks).close()


def make_room_from_idle_sessions(tickets):
    with Decoder(SHAPE, **OPTIONS) as decoder:
        last = tickets.pop()
        load_in_turn(decoder, tickets)
        load = decoder.claim("d", last, 9, [len(tickets)])
        time.sleep(0.1)  # ZeroMQ must have finished with its descriptors before they are counted.
        with spare_descriptors(0):
            decoder.start(load)
            assert decoder.finish()[0].error is None


@pytest.mark.slow
def test_a_decoder_keeps_within_its_descriptor_limit(prefillers):
    in_child(load_with_few_descriptors, offer_all(prefillers), offer_all(prefillers))


@pytest.mark.slow
def test_a_limit_fails_a_hand_off_with_its_true_cause_until_it_eases(prefillers):
    in_child(meet_each_limit, [prefillers.call("offer", n, 9, [0]) for n in range(COUNT)])


@pytest.mark.slow
def test_a_limit_at_start_up_raises_and_does_not_abort():
    in_child(start_at_each_limit)


@pytest.mark.slow
def test_idle_prefillers_give_way_to_an_active_one_at_the_limit(prefillers):
    in_child(make_room_from_idle_sessions, offer_all(prefillers, 6))


@pytest.mark.parametrize("limit_eases", [True, False])
@pytest.mark.slow
def test_a_granted_claim_outlasts_a_short_limit_and_blames_a_long_one(limit_eases, monkeypatch):
    stopped = []

    def stop(client, address, request):
        stopped.append(request)
        raise TransferError("out of descriptors", cause=Cause.LOCAL_LIMIT)

    with (
        Prefiller([SHAPE], options={"lease": 2}) as prefiller,
        Decoder(SHAPE, timeout=1) as decoder,
    ):
        load = decoder.claim("d", prefiller.offer("p", 9, [0]), 9, [0])
        claim = decoder.consumer._claims.get("d")
        with monkeypatch.context() as patch:
            patch.setattr(ControlClient, "send", stop)
            until(lambda: stopped if limit_eases else claim.miss)
        if limit_eases:
            until(lambda: not claim.unsent)
            decoder.start(load)
            assert decoder.finish()[0].error is None
        else:
            assert claim.miss.cause == Cause.LOCAL_LIMIT
