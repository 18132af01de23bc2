"""The connector's lifecycle and guards, with both sides in this process."""

import gc
import socket
import threading
import weakref
from dataclasses import replace

import pytest
import zmq

import kvconn
from kvconn.errors import Cause
from kvconn.net.connection import Connection
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller, call_hooks, read_in_place, until

SHAPE = Geometry()


@pytest.fixture(params=["ring", "in place"])
def either_path(request, monkeypatch):
    """Run a test once on the session's thread, and once on the model's wherever that can be."""
    if request.param == "in place":
        read_in_place(monkeypatch)


@pytest.fixture
def prefiller():
    with Prefiller([SHAPE]) as prefiller:
        yield prefiller


@pytest.fixture
def decoder(either_path):
    with Decoder(SHAPE) as decoder:
        yield decoder


def test_hooks_do_nothing_unless_a_step_is_bound(prefiller, decoder):
    connector = decoder.connector
    threads = threading.active_count()
    assert call_hooks(connector) == []
    assert not connector.bound
    assert threading.active_count() == threads

    load = decoder.claim("d", prefiller.offer("p", 9, [1]), 9, [2])
    connector.bind(kvconn.Step([load]))
    assert connector.bound
    assert connector.poll(0.1) == []
    assert decoder.exact()
    with pytest.raises(RuntimeError, match="already bound"):
        connector.bind(kvconn.Step())
    connector.start_loads()
    connector.start_loads()
    connector.clear()

    assert [result.error for result in decoder.finish()] == [None]
    assert call_hooks(connector) == []
    assert connector.poll(0.1) == []


@pytest.mark.parametrize(
    ("earlier_overlaps", "sleeps_between", "overlaps", "waits_for"),
    [
        (True, False, True, "earlier"),
        (True, False, False, "own"),
        (False, False, True, "own"),
        (True, True, True, "own"),
    ],
)
def test_a_load_that_overlaps_waits_for_the_start_of_the_previous_step(
    prefiller, decoder, monkeypatch, earlier_overlaps, sleeps_between, overlaps, waits_for
):
    connector = decoder.connector
    copier = connector._rank.copier
    jobs = []
    monkeypatch.setattr(connector._sessions, "start", jobs.append)
    load = decoder.claim("d", prefiller.offer("p", 9, [1]), 9, [2])

    monkeypatch.setattr(copier, "fence", lambda: "earlier")
    connector.bind(kvconn.Step(overlaps_previous=earlier_overlaps))
    connector.clear()
    if sleeps_between:
        connector.suspend()
        connector.resume()
    monkeypatch.setattr(copier, "fence", lambda: "own")
    connector.bind(kvconn.Step([load], overlaps_previous=overlaps))
    connector.clear()
    assert [job.fence for job in jobs] == [waits_for]


def test_a_lease_that_ends_before_the_copy_does_fails_the_load(prefiller, decoder):
    load = decoder.claim("d", prefiller.offer("p", 9, [1]), 9, [2])
    assert not decoder.load("warm", prefiller.offer("warm", 9, [3]), 9, [4]).error
    decoder.consumer.release("d")
    until(lambda: "p" in prefiller.ended())
    decoder.start(load)
    (result,) = decoder.finish()
    assert "lease is over" in result.error
    assert result.cause == Cause.LEASE_OVER


@pytest.mark.slow
def test_a_claim_outlives_the_lease_time_and_an_unclaimed_offer_does_not(decoder):
    with Prefiller([SHAPE], options={"lease": 1}) as prefiller:
        load = decoder.claim("d", prefiller.offer("claimed", 9, [1]), 9, [2])
        for _ in range(2):
            late = prefiller.offer("unclaimed", 9, [3])
            assert until(prefiller.ended) == ["unclaimed"]
        decoder.start(load)
        assert not decoder.finish()[0].error
        with pytest.raises(kvconn.TransferError, match="expired") as miss:
            decoder.claim("late", late, 9, [4])
        assert miss.value.cause == Cause.LEASE_OVER


@pytest.mark.parametrize(
    ("ticket", "cause"), [("not a ticket", Cause.BAD_TICKET), ("store.abc", Cause.ROLE)]
)
def test_a_ticket_that_cannot_be_read_is_a_miss_with_its_cause(ticket, cause):
    with Decoder(SHAPE) as decoder, pytest.raises(kvconn.TransferError) as miss:
        decoder.claim("d", ticket, 9, [2])
    assert miss.value.cause == cause


def test_a_lease_that_the_lease_table_lacks_is_asked_about(prefiller, decoder, monkeypatch):
    monkeypatch.setattr(prefiller.producer._lease_table, "publish", lambda *_: None)
    for name in "ab":
        assert not decoder.load("d", prefiller.offer(name, 9, [1]), 9, [2]).error


@pytest.mark.usefixtures("either_path")
def test_a_closed_producer_confirms_nothing(prefiller):
    with Decoder(SHAPE, timeout=0.3) as decoder:
        assert not decoder.load("d", prefiller.offer("warm", 9, [1]), 9, [2]).error
        load = decoder.claim("d", prefiller.offer("p", 9, [1]), 9, [2])
        prefiller.producer.close()
        decoder.start(load)
        (result,) = decoder.finish()
        assert result.error
        assert result.cause == Cause.TIMEOUT
        assert "p" in prefiller.ended()
        with pytest.raises(RuntimeError, match="closed"):
            prefiller.offer("q", 9, [1])


def test_a_connector_that_is_dropped_unclosed_keeps_its_cache():
    """Its threads still serve the cache, and they know only its addresses."""
    connector = kvconn.Connector(SHAPE.build(0)[0])
    cache = weakref.ref(connector.cache)
    transports = weakref.ref(connector.transports)
    del connector
    gc.collect()
    assert cache()
    transports().close()


def test_one_rank_gathers_from_several(decoder):
    one_head = replace(SHAPE, heads=1, total_heads=2, block_size=4)
    ranks = [replace(one_head, first_head=head) for head in (0, 1)]
    with Prefiller(ranks) as prefiller:
        assert not decoder.load("d", prefiller.offer("p", 9, [7, 1, 4]), 9, [2]).error
        assert not decoder.load("d", prefiller.offer("again", 9, [3, 2, 8]), 9, [5]).error
    decoder.expect(ranks, [7, 1, 4], [2], 9)
    decoder.expect(ranks, [3, 2, 8], [5], 9)
    assert decoder.exact()


def test_a_suspended_cache_is_not_read(prefiller, decoder):
    assert not decoder.load("d", prefiller.offer("before", 9, [1]), 9, [2]).error
    prefiller.connectors[0].suspend()
    result = decoder.load("d", prefiller.offer("during", 9, [1]), 9, [2])
    assert "hung up" in result.error
    assert result.cause == Cause.NO_TRANSPORT
    prefiller.connectors[0].resume()
    assert not decoder.load("d", prefiller.offer("after", 9, [1]), 9, [2]).error


def test_a_suspended_connector_fails_loads_until_it_resumes(prefiller, decoder):
    decoder.connector.suspend()
    assert decoder.load("d", prefiller.offer("during", 9, [1]), 9, [2]).cause == Cause.CONNECTION
    assert decoder.exact()
    decoder.connector.resume()
    assert not decoder.load("d", prefiller.offer("after", 9, [1]), 9, [2]).error


def test_closing_reports_every_load_and_stops_every_thread():
    before = set(threading.enumerate())
    names = list("abcdefgh")
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE) as decoder:
        loads = [decoder.claim(name, prefiller.offer(name, 9, [1]), 9, [2]) for name in names]
        decoder.start(*loads)
    assert [result.request_id for result in decoder.connector.poll()] == names
    until(lambda: set(threading.enumerate()) <= before)


def test_another_secret_reads_nothing(prefiller, tmp_path):
    secret_file = tmp_path / "secret"
    secret_file.write_text("another secret, long enough")
    ticket = prefiller.offer("p", 9, [1])
    with (
        Decoder(SHAPE, secret_file=secret_file) as stranger,
        pytest.raises(kvconn.TransferError, match="secrets differ") as miss,
    ):
        stranger.claim("d", ticket, 9, [2])
    assert miss.value.cause == Cause.SECRET
    for address in prefiller.connectors[0].endpoint.addresses.values():
        with pytest.raises(kvconn.TransferError, match="has another secret") as refusal:
            Connection.dial(address, b"x" * 16, 5)
        assert refusal.value.cause == Cause.SECRET
    assert prefiller.ended() == []


def test_noise_on_either_socket_harms_nothing(prefiller, decoder):
    with zmq.Context() as context, context.socket(zmq.DEALER) as noise:
        noise.connect(prefiller.producer._server.address)
        for frames in [b""], [b"\1" * 100], [b"a", b"b", b"c"], [b"x" * 100_000]:
            noise.send_multipart(frames)
        noise.linger = 1000
    with socket.socket(socket.AF_UNIX) as noise:
        noise.connect("\0" + prefiller.connectors[0].endpoint.addresses["shm"])
        noise.sendall(b"\xff" * 100)
        assert not decoder.load("d", prefiller.offer("p", 9, [1]), 9, [2]).error
