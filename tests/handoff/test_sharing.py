"""Loads from one prefiller share their link, and do not share their failures."""

import os
import signal
import time
from dataclasses import replace

import pytest

from kvconn.cli.child import Child
from kvconn.errors import Cause, TransferError
from kvconn.handoff.protocol.sharing import MIN_SLICE_BYTES, SLICE_SECONDS, SliceSize, TurnOrder
from kvconn.handoff.transports.registry import Transports
from kvconn.net.connection import HungUp
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller

SHAPE = Geometry(layers=("a",), widths=(1024, 1024), blocks=128)  # A block has 128 KiB.
TWO_RANKS = [replace(SHAPE, heads=1, first_head=head, total_heads=2) for head in (0, 1)]
LONG = 40  # Blocks, which make 5 MiB.
TIMEOUT = 0.5


class Link:
    """Notes each read of the real readers, and calls `before_read` first."""

    def __init__(self, monkeypatch):
        self.reads = []
        self.before_read = lambda rows: None
        real_connect = Transports.connect

        def connect(*args):
            reader = real_connect(*args)
            real_submit = reader.submit

            def submit(ranges, after):
                for rows in ranges:
                    self.reads.append(rows)
                    self.before_read(rows)
                return real_submit(ranges, after)

            reader.submit = submit
            return reader

        monkeypatch.setattr(Transports, "connect", connect)


@pytest.fixture
def link(monkeypatch):
    return Link(monkeypatch)


@pytest.fixture
def slow_link(link, monkeypatch):
    """Return a link on which the smallest slice takes longer than a slice should."""
    monkeypatch.setattr("kvconn.handoff.protocol.sharing.SLICE_SECONDS", 0.005)
    link.before_read = lambda rows: time.sleep(0.02)
    return link


def claim(prefiller, decoder, name, first, count, sources=(SHAPE,)):
    """Claim `count` blocks from block `first` on, and expect them at the same place."""
    blocks = range(first, first + count)
    tokens = count * SHAPE.block_size
    decoder.expect(sources, blocks, blocks, tokens)
    return decoder.claim(name, prefiller.offer(name, tokens, blocks), tokens, blocks)


def order_of(results):
    assert [result.error for result in results] == [None] * len(results)
    return [result.request_id for result in results]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tcp", "shm"])
@pytest.mark.parametrize("sources", [[SHAPE], TWO_RANKS], ids=["one rank", "two ranks"])
def test_a_short_load_overtakes_a_long_one(slow_link, backend, sources):
    with Prefiller(sources) as prefiller, Decoder(SHAPE, backend=backend) as decoder:
        long = claim(prefiller, decoder, "long", 0, 2 * LONG, sources)
        short = claim(prefiller, decoder, "short", 2 * LONG, 1, sources)
        decoder.start(long, short)
        results = decoder.finish(2)
        assert order_of(results) == ["short", "long"]
        assert results[1].nbytes == 10 << 20
        assert decoder.exact()


def test_long_loads_of_one_length_end_one_after_another(slow_link):
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE, backend="tcp") as decoder:
        decoder.start(*[claim(prefiller, decoder, str(n), n * LONG, LONG) for n in range(3)])
        assert order_of(decoder.finish(3)) == ["0", "1", "2"]
        assert decoder.exact()
    first_blocks = [rows.dest[0] for rows in slow_link.reads]
    assert len(first_blocks) > 3
    assert first_blocks == sorted(first_blocks)


def test_a_load_goes_on_after_each_hang_up_between_its_slices(slow_link):
    def hang_up_on_every_second_read(rows):
        time.sleep(0.02)
        if len(slow_link.reads) % 2 == 0:
            raise HungUp

    slow_link.before_read = hang_up_on_every_second_read
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE, backend="tcp") as decoder:
        decoder.start(claim(prefiller, decoder, "long", 0, LONG))
        assert order_of(decoder.finish()) == ["long"]
        assert decoder.exact()
    assert len(slow_link.reads) == 5 + 4


def count_slices(size, nbytes, bytes_per_second):
    count = 0
    while nbytes > 0:
        read = min(size.nbytes, nbytes)
        size.record(read, 0.0003 + read / bytes_per_second)
        nbytes -= read
        count += 1
    return count


def test_a_fast_link_is_sliced_only_while_its_speed_is_unknown():
    size = SliceSize()
    assert count_slices(size, 2 << 30, 16e9) == 4
    assert count_slices(size, 8 << 10, 16e9) == 1
    assert count_slices(size, 2 << 30, 16e9) == 1


def test_slices_follow_a_link_that_slows_down():
    size = SliceSize()
    count_slices(size, 2 << 30, 16e9)
    count_slices(size, 2 << 20, 12.5e6)
    assert size.nbytes == pytest.approx(12.5e6 * SLICE_SECONDS, rel=0.01)
    count_slices(size, 2 << 20, 1e5)
    assert size.nbytes == MIN_SLICE_BYTES


def test_short_loads_that_never_stop_coming_leave_a_long_one_its_turns():
    order = TurnOrder()
    order.add("long", 1000)
    turns = []
    for number in range(10):
        order.add(number, 1)
        load = order.choose()
        order.record(load, SLICE_SECONDS / 4, 999 if load == "long" else None)
        turns.append(load)
    assert turns == [0, 1, 2, 3, "long", 4, 5, 6, 7, "long"]


@pytest.mark.parametrize(
    ("error", "cause"),
    [(TimeoutError, Cause.TIMEOUT), (TransferError(cause=Cause.DAMAGED), Cause.DAMAGED)],
)
@pytest.mark.slow
def test_a_slow_failure_spares_the_loads_behind_it(link, error, cause):
    def fail_the_first_read(rows):
        if len(link.reads) == 1:
            time.sleep(2)
            raise error

    link.before_read = fail_the_first_read
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE, backend="tcp", timeout=2) as decoder:
        slow = decoder.claim("slow", prefiller.offer("slow", 16, [0]), 16, [0])
        decoder.start(slow, *[claim(prefiller, decoder, str(n), n, 1) for n in (1, 2)])
        assert [result.cause for result in decoder.finish(3)] == [cause, None, None]
        assert decoder.exact()


@pytest.mark.slow
def test_a_rank_that_never_sends_costs_its_queue_only_two_timeouts(link):
    def time_out(rows):
        time.sleep(0.1)
        raise TimeoutError

    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE, backend="tcp") as decoder:
        link.before_read = time_out
        decoder.start(*[claim(prefiller, decoder, str(n), n, 1) for n in range(6)])
        assert {result.cause for result in decoder.finish(6)} == {Cause.TIMEOUT}
        assert len(link.reads) == 2

        link.before_read = lambda rows: None
        decoder.start(claim(prefiller, decoder, "later", 0, 6))
        assert order_of(decoder.finish()) == ["later"]
        assert decoder.exact()


@pytest.mark.slow
def test_a_frozen_prefiller_costs_its_queue_one_read(link):
    with (
        Child(Prefiller, [SHAPE]) as prefiller,
        Decoder(SHAPE, backend="tcp", timeout=TIMEOUT) as decoder,
    ):
        tickets = [prefiller.call("offer", str(n), 16, [n]) for n in range(6)]
        assert not decoder.load("first", tickets.pop(), 16, [0]).error
        loads = [decoder.claim(str(n), ticket, 16, [n]) for n, ticket in enumerate(tickets)]
        os.kill(prefiller.process.pid, signal.SIGSTOP)
        os.waitpid(prefiller.process.pid, os.WUNTRACED)
        try:
            decoder.start(*loads)
            results = decoder.finish(5)
        finally:
            os.kill(prefiller.process.pid, signal.SIGCONT)
    assert {result.cause for result in results} == {Cause.TIMEOUT}
    assert len(link.reads) == 2
    assert results[-1].seconds - results[1].seconds < TIMEOUT
