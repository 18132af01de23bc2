"""Which thread runs a load, and what a session does when a reader or its prefiller fails."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kvconn.errors import Cause, TransferError
from kvconn.handoff.session import Source
from kvconn.handoff.session.pool import SessionPool
from kvconn.handoff.transports.shm.transport import MappedReader
from kvconn.net.connection import HungUp
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller, read_in_place, until

SHAPE = Geometry()
TWO_RANKS = [replace(SHAPE, heads=1, first_head=head, total_heads=2) for head in (0, 1)]


class HeldTransfer:
    """A transfer that is in flight until the test ends it."""

    def __init__(self):
        self.ended = False
        self.polls = 0

    def poll(self):
        self.polls += 1
        return self.ended


class BrokenTransfer:
    def poll(self):
        raise TransferError("the poll broke", cause=Cause.DAMAGED)


def broken_submit():
    raise TransferError("the submit broke", cause=Cause.DAMAGED)


@pytest.fixture
def prefiller(monkeypatch):
    read_in_place(monkeypatch)
    with Prefiller(TWO_RANKS) as prefiller:
        yield prefiller


@pytest.fixture
def decoder(prefiller):
    with Decoder(SHAPE) as decoder:
        yield decoder


def claim(prefiller, decoder, name):
    return decoder.claim(name, prefiller.offer(name, 9, [1]), 9, [2])


def hand_off(prefiller, decoder, name):
    return decoder.load(name, prefiller.offer(name, 9, [1]), 9, [2])


def test_a_load_from_a_mapped_cache_wakes_no_thread(prefiller, decoder, monkeypatch):
    first = hand_off(prefiller, decoder, "first")
    monkeypatch.setattr(SessionPool, "submit", lambda *_: pytest.fail("it woke a thread"))
    second = hand_off(prefiller, decoder, "second")
    assert second.error is None
    assert second.backend == "shm"
    assert second.nbytes == first.nbytes == 9 * 3 * 2 * 64 * 2


@pytest.mark.parametrize("broken", ["submit", "poll"])
def test_a_load_fails_only_once_its_other_transfers_have_ended(
    prefiller, decoder, broken, monkeypatch
):
    assert not hand_off(prefiller, decoder, "first").error
    held = HeldTransfer()
    if broken == "submit":
        submits = [lambda: held, broken_submit]
    else:
        submits = [BrokenTransfer, lambda: held]
    monkeypatch.setattr(MappedReader, "submit", lambda *_: submits.pop(0)())

    decoder.start(claim(prefiller, decoder, "second"))
    assert decoder.connector.poll(0.05) == []
    held.ended = True
    (result,) = decoder.finish()
    assert result.error == f"the {broken} broke"
    assert result.cause == Cause.DAMAGED
    assert decoder.connector.poll(0.05) == []


def test_a_loading_thread_sleeps_between_polls_of_the_device(prefiller, decoder, monkeypatch):
    held = HeldTransfer()
    monkeypatch.setattr(MappedReader, "submit", lambda *_: held)
    decoder.start(claim(prefiller, decoder, "first"))
    until(lambda: held.polls)
    began = time.monotonic()
    polls_before = held.polls
    time.sleep(0.1)
    polls_per_second = (held.polls - polls_before) / (time.monotonic() - began)
    held.ended = True
    assert not decoder.finish()[0].error
    assert polls_per_second < 5100


@pytest.mark.parametrize(("hang_ups", "cause"), [(1, None), (2, Cause.CONNECTION)])
def test_a_hang_up_earns_one_new_connection(prefiller, hang_ups, cause, monkeypatch):
    sources = []
    real_read = Source.read

    def read(source, job):
        sources.append(source)
        if len(sources) <= hang_ups:
            raise HungUp
        return real_read(source, job)

    with Decoder(SHAPE, backend="tcp") as decoder:
        assert not hand_off(prefiller, decoder, "first").error
        monkeypatch.setattr(Source, "read", read)
        assert hand_off(prefiller, decoder, "second").cause == cause
    old, new = sources
    assert old is not new


def test_queued_loads_from_a_dead_mapping_share_one_new_connection(prefiller, decoder):
    assert not hand_off(prefiller, decoder, "first").error
    loads = [claim(prefiller, decoder, name) for name in "abc"]
    prefiller.connectors[0].suspend()
    prefiller.connectors[0].resume()
    decoder.start(*loads)
    assert [result.error for result in decoder.finish(3)] == [None] * 3
    assert len(decoder.connector.transports.choices) == 2 * len(TWO_RANKS)


def test_no_copy_starts_from_the_mapping_of_a_prefiller_that_has_hung_up(
    prefiller, decoder, monkeypatch
):
    monkeypatch.setattr(SessionPool, "_disconnect_unused", lambda *_: None)
    assert not hand_off(prefiller, decoder, "first").error
    load = claim(prefiller, decoder, "second")
    (session,) = decoder.connector._sessions._pool._sessions.values()
    source = session.rules.source
    launches = []
    monkeypatch.setattr(MappedReader, "submit", lambda *_: launches.append(1) or BrokenTransfer())
    with ThreadPoolExecutor() as other_thread:  # The prefiller may wait for its mapping to close.
        other_thread.submit(prefiller.connectors[1].suspend)
        until(lambda: not source.alive())
        decoder.start(load)
        assert decoder.finish()[0].error
    assert not launches


def test_a_load_that_outlives_its_session_starts_again_in_a_new_one(prefiller, decoder):
    assert not hand_off(prefiller, decoder, "first").error
    decoder.start(claim(prefiller, decoder, "second"))  # It is copied, but not yet confirmed.
    prefiller.connectors[0].suspend()
    until(lambda: not decoder.connector._sessions._pool._sessions)
    prefiller.connectors[0].resume()

    assert [result.error for result in decoder.finish()] == [None]
    assert decoder.connector.poll(0.05) == []
    decoder.expect(TWO_RANKS, [1], [2], 9)
    assert decoder.exact()
