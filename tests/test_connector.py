"""The connector's lifecycle and guards, with both sides in this process."""

import gc
import socket
import threading
import weakref
from dataclasses import replace

import pytest
import zmq

import kvconn
from kvconn.handoff.control import ControlClient
from kvconn.handoff.lease_table import MAX_NOTES
from kvconn.handoff.protocol.claims import Claims
from kvconn.handoff.protocol.messages import RELEASE, LeaseRequest
from kvconn.handoff.transports.shm.messages import Export, Hello
from kvconn.net.connection import Connection
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller, call_hooks, until

SHAPE = Geometry()


@pytest.fixture(params=["ring", "in place"])
def way(request, monkeypatch):
    """Within one process a CPU cache can be read in place too, which takes the GPU's path."""
    if request.param == "in place":

        def same_address_space(rank, link, source, stack):
            link.send(Hello(False))
            link.receive(Export)
            return source

        monkeypatch.setattr("kvconn.handoff.transports.shm.transport._map", same_address_space)
        monkeypatch.setattr("kvconn.handoff.consumer._mappable", lambda ranks: True)
    return request.param


@pytest.fixture
def prefiller():
    with Prefiller([SHAPE]) as side:
        yield side


@pytest.fixture
def decoder(way):
    with Decoder(SHAPE) as side:
        yield side


def test_hooks_do_nothing_unless_a_step_is_bound(prefiller, decoder):
    connector, threads = decoder.connector, threading.active_count()
    assert call_hooks(connector) == [] and not connector.bound
    assert threading.active_count() == threads

    connector.bind(kvconn.Step([decoder.claim("d", prefiller.offer("p", 9, [1]), 9, [2])]))
    assert connector.bound and connector.poll(0.1) == [] and decoder.exact()
    with pytest.raises(RuntimeError, match="already bound"):
        connector.bind(kvconn.Step())
    connector.start_loads()
    connector.start_loads()
    connector.clear()

    assert [result.error for result in decoder.finish()] == [None]
    assert call_hooks(connector) == [] and connector.poll(0.1) == []


def test_a_lease_that_ends_before_the_copy_does_fails_the_load(prefiller, decoder):
    load = decoder.claim("d", prefiller.offer("p", 9, [1]), 9, [2])
    assert not decoder.load("warm", prefiller.offer("warm", 9, [3]), 9, [4]).error
    decoder.consumer.release("d")
    until(lambda: "p" in prefiller.ended())
    decoder.start(load)
    assert "lease is over" in decoder.finish()[0].error


def test_a_claim_outlives_the_lease_time_and_an_unclaimed_offer_does_not(decoder):
    with Prefiller([SHAPE], options={"lease": 1}) as prefiller:
        load = decoder.claim("d", prefiller.offer("claimed", 9, [1]), 9, [2])
        for _ in range(2):
            late = prefiller.offer("unclaimed", 9, [3])
            assert until(prefiller.ended) == ["unclaimed"]
        decoder.start(load)
        assert not decoder.finish()[0].error
        with pytest.raises(kvconn.TransferError, match="expired"):
            decoder.claim("late", late, 9, [4])


def test_a_lease_missing_from_the_board_is_asked_about(prefiller, decoder, monkeypatch):
    monkeypatch.setattr(prefiller.producer._board, "post", lambda *_: None)
    for name in "ab":
        assert not decoder.load("d", prefiller.offer(name, 9, [1]), 9, [2]).error


def test_a_closed_producer_confirms_nothing(way):
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE, timeout=0.3) as decoder:
        assert not decoder.load("d", prefiller.offer("warm", 9, [1]), 9, [2]).error
        load = decoder.claim("d", prefiller.offer("p", 9, [1]), 9, [2])
        prefiller.producer.close()
        decoder.start(load)
        assert decoder.finish()[0].error
        assert "p" in prefiller.ended()
        with pytest.raises(RuntimeError, match="closed"):
            prefiller.offer("q", 9, [1])


def test_a_connector_that_is_dropped_unclosed_keeps_its_cache():
    connector = kvconn.Connector(SHAPE.build(0)[0])
    cache, backends = weakref.ref(connector.cache), weakref.ref(connector._backends)
    del connector
    gc.collect()
    assert cache()
    backends().close()


@pytest.mark.parametrize("way", ["in place"], indirect=True)
def test_a_known_prefiller_is_read_without_a_word_from_it(prefiller, decoder):
    assert not decoder.load("d", prefiller.offer("warm", 9, [1]), 9, [2]).error
    until(lambda: decoder.consumer._boards)
    ticket = prefiller.offer("p", 9, [3])
    with prefiller.producer._lock:  # it can answer nothing
        assert not decoder.load("d", ticket, 9, [2]).error
    decoder.expect([SHAPE], [3], [2], 9)
    assert decoder.exact()


def acquaint(prefiller, decoder):
    assert not decoder.load("d", prefiller.offer("warm", 9, [1]), 9, [2]).error
    until(lambda: decoder.consumer._boards)
    until(lambda: "warm" in prefiller.ended())


@pytest.mark.parametrize("way", ["in place"], indirect=True)
def test_notes_alone_hold_and_release_a_lease(prefiller, decoder, monkeypatch):
    with Decoder(SHAPE) as other:
        for side in decoder, other:
            acquaint(prefiller, side)
        monkeypatch.setattr(Claims, "tick", lambda *_: None)
        monkeypatch.setattr(ControlClient, "send", lambda *_: pytest.fail("it sent a message"))
        ticket = prefiller.offer("p", 9, [3])
        assert not decoder.load("d", ticket, 9, [2]).error
        load = other.claim("d", ticket, 9, [2])  # behind a release that has not been read
        assert prefiller.ended() == []
        other.start(load)
        assert not other.finish()[0].error
        assert prefiller.ended() == ["p"]
        other.expect([SHAPE], [1], [2], 9)
        other.expect([SHAPE], [3], [2], 9)
        assert other.exact()


@pytest.mark.parametrize("way", ["in place"], indirect=True)
def test_notes_with_no_room_go_as_messages(prefiller, decoder):
    acquaint(prefiller, decoder)
    (board,) = decoder.consumer._boards.values()
    ticket = prefiller.offer("p", 9, [3])
    for _ in range(MAX_NOTES):
        board.tell(LeaseRequest(RELEASE, bytes(16), bytes(16)))
    assert not board.tell(LeaseRequest(RELEASE, bytes(16), bytes(16)))
    with prefiller.producer._lock:  # so that the notes stay unread
        assert not decoder.load("d", ticket, 9, [2]).error
    assert until(prefiller.ended, 5) == ["p"]


def test_one_rank_gathers_from_several(decoder):
    ranks = [replace(SHAPE, heads=1, first_head=h, total_heads=2, block_size=4) for h in (0, 1)]
    with Prefiller(ranks) as prefiller:
        assert not decoder.load("d", prefiller.offer("p", 9, [7, 1, 4]), 9, [2]).error
    decoder.expect(ranks, [7, 1, 4], [2], 9)
    assert decoder.exact()


def test_a_suspended_cache_is_not_read(prefiller, decoder):
    assert not decoder.load("d", prefiller.offer("before", 9, [1]), 9, [2]).error
    prefiller.connectors[0].suspend()
    assert "hung up" in decoder.load("d", prefiller.offer("during", 9, [1]), 9, [2]).error
    prefiller.connectors[0].resume()
    assert not decoder.load("d", prefiller.offer("after", 9, [1]), 9, [2]).error


def test_closing_reports_every_load_and_stops_every_thread():
    before = set(threading.enumerate())
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE) as decoder:
        names = list("abcdefgh")
        decoder.start(*(decoder.claim(n, prefiller.offer(n, 9, [1]), 9, [2]) for n in names))
    assert [result.request_id for result in decoder.connector.poll()] == names
    until(lambda: set(threading.enumerate()) <= before)


def test_another_secret_reads_nothing(prefiller, tmp_path):
    (tmp_path / "secret").write_text("another secret, long enough")
    ticket = prefiller.offer("p", 9, [1])
    with (
        Decoder(SHAPE, secret_file=tmp_path / "secret") as stranger,
        pytest.raises(kvconn.TransferError, match="secrets differ"),
    ):
        stranger.claim("d", ticket, 9, [2])
    for address in prefiller.connectors[0].endpoint.addresses.values():
        with pytest.raises(kvconn.TransferError, match="has another secret"):
            Connection.dial(address, b"x" * 16, 5)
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
