"""Hand-offs that use the lease table and its one-way messages in place of round trips."""

import threading
import time

import pytest

from kvconn.handoff.control import ControlClient
from kvconn.handoff.lease_table import MAX_ONE_WAY_MESSAGES, LeaseTableView
from kvconn.handoff.protocol.claims import Claims
from kvconn.handoff.protocol.messages import RELEASE, LeaseRequest
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller, read_in_place, until

SHAPE = Geometry()


@pytest.fixture
def prefiller(monkeypatch):
    read_in_place(monkeypatch)
    with Prefiller([SHAPE]) as prefiller:
        yield prefiller


@pytest.fixture
def decoder(prefiller):
    with Decoder(SHAPE) as decoder:
        make_first_contact(prefiller, decoder)
        yield decoder


def make_first_contact(prefiller, decoder):
    """Load block 1 into block 2, and wait until the decoder has mapped the lease table."""
    assert not decoder.load("d", prefiller.offer("first", 9, [1]), 9, [2]).error
    decoder.expect([SHAPE], [1], [2], 9)
    until(lambda: decoder.consumer._lease_tables)
    until(lambda: "first" in prefiller.ended())


def test_a_known_prefiller_is_read_without_any_reply_from_it(prefiller, decoder):
    ticket = prefiller.offer("p", 9, [3])
    with prefiller.producer._lock:  # The prefiller can answer nothing meanwhile.
        assert not decoder.load("d", ticket, 9, [2]).error
    decoder.expect([SHAPE], [3], [2], 9)
    assert decoder.exact()


def test_the_table_opens_after_a_first_contact_that_was_an_early_claim(prefiller):
    address = prefiller.producer.address(resets=0, weights="")
    with Decoder(SHAPE) as decoder:
        decoder.consumer.claim_early("d", address, "call", range(9))
        for _ in range(2):  # Only the first reply describes the prefiller, and none grants.
            until(lambda: decoder.consumer.receive(timeout=0))
        prefiller.producer.announce("p", address, "call", range(9))
        prefiller.producer.offer("p", range(9), [1], announced=True)
        decoder.consumer.grant("d")
        until(lambda: decoder.consumer._lease_tables)


def test_one_way_messages_alone_hold_and_release_a_lease(prefiller, decoder, monkeypatch):
    with Decoder(SHAPE) as other:
        make_first_contact(prefiller, other)
        monkeypatch.setattr(Claims, "tick", lambda *_: None)
        monkeypatch.setattr(ControlClient, "send", lambda *_: pytest.fail("it sent a message"))
        ticket = prefiller.offer("p", 9, [3])
        assert not decoder.load("d", ticket, 9, [2]).error
        load = other.claim("d", ticket, 9, [2])  # This follows a release that is still unread.
        assert prefiller.ended() == []
        other.start(load)
        assert not other.finish()[0].error
        assert prefiller.ended() == ["p"]
        other.expect([SHAPE], [3], [2], 9)
        assert other.exact()


def test_one_way_messages_that_find_no_room_go_as_ordinary_ones(prefiller, decoder):
    (table,) = decoder.consumer._lease_tables.values()
    ticket = prefiller.offer("p", 9, [3])
    filler = LeaseRequest(RELEASE, nonce=bytes(16), lease=bytes(16))
    for _ in range(MAX_ONE_WAY_MESSAGES):
        table.send_one_way(filler)
    assert not table.send_one_way(filler)
    with prefiller.producer._lock:  # The socket stays full meanwhile.
        assert not decoder.load("d", ticket, 9, [2]).error
    assert until(prefiller.ended, 5) == ["p"]


@pytest.mark.slow
def test_a_slow_dial_to_one_lease_table_delays_no_renewal(prefiller, monkeypatch):
    dialling = threading.Event()
    may_connect = threading.Event()
    real_init = LeaseTableView.__init__

    def slow_init(*args):
        dialling.set()
        may_connect.wait(20)
        real_init(*args)

    monkeypatch.setattr(LeaseTableView, "__init__", slow_init)
    with Prefiller([SHAPE], options={"lease": 1.5}) as other, Decoder(SHAPE) as decoder:
        decoder.claim("slow", prefiller.offer("p", 9, [1]), 9, [1])
        assert dialling.wait(10)
        decoder.claim("d", other.offer("p", 9, [1]), 9, [2])
        time.sleep(2)
        ended = other.ended()
        may_connect.set()
        assert ended == []


def test_a_table_beyond_the_limit_is_closed_and_opens_again(prefiller, decoder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("kvconn.handoff.consumer.descriptor_budget", lambda: 0)
        until(lambda: not decoder.consumer._lease_tables)
    make_first_contact(prefiller, decoder)
    assert decoder.exact()


def test_a_table_whose_crowded_prefiller_hung_up_opens_again(prefiller, decoder):
    (table,) = decoder.consumer._lease_tables.values()
    table._connection.hang_up()
    until(lambda: not decoder.consumer._lease_tables)
    make_first_contact(prefiller, decoder)
    assert decoder.exact()
