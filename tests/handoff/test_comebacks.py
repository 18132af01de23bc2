"""On every transport: a lease that ends early, and a peer that goes away and comes back."""

import os
import threading
from typing import NamedTuple

import pytest

from kvconn.cli.child import Child
from kvconn.errors import Cause
from tests.helpers.peers import Decoder, Prefiller, until
from tests.helpers.transports import EACH_BACKEND, SOURCE, WAYS, released, ways

# Each test starts processes. tests/test_connector.py has quick ones of the same kind.
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", ways(*EACH_BACKEND, "gpu-vmm"))]

ALL_BLOCKS = range(SOURCE.blocks)
ALL_TOKENS = SOURCE.blocks * SOURCE.block_size


class Resources(NamedTuple):
    descriptors: int
    threads: int


class ControlledPrefiller(Prefiller):
    """A prefiller with the further calls that these tests make from the parent process."""

    def overwrite(self):
        self.raws[0].zero_()

    def suspend(self):
        self.connectors[0].suspend()

    def resume(self):
        self.connectors[0].resume()

    def resources(self):
        return Resources(len(os.listdir("/proc/self/fd")), threading.active_count())


class ChildDecoder(Decoder):
    """A decoder in a child process, which a test can kill."""

    def __init__(self, name):
        way = WAYS[name]
        super().__init__(SOURCE, way.dest, backend=way.options.get("backend", "auto"))

    def load_everything(self, ticket):
        return self.load("d", ticket, ALL_TOKENS, ALL_BLOCKS)

    def start_loading_everything(self, ticket):
        self.start(self.claim("e", ticket, ALL_TOKENS, ALL_BLOCKS))


def start_prefiller(name, **options):
    way = WAYS[name]
    return Child(ControlledPrefiller, [SOURCE], way.source, way.options | options, way.vmm)


def test_blocks_that_were_reused_after_their_lease_fail_the_load(name):
    with start_prefiller(name) as prefiller, WAYS[name].decoder(SOURCE) as decoder:
        assert not decoder.load("d", prefiller.call("offer", "warm", 9, [0]), 9, [0]).error
        load = decoder.claim("d", prefiller.call("offer", "p", 9, [1]), 9, [2])
        decoder.consumer.release("d")
        assert released(prefiller, "warm", "p")
        prefiller.call("overwrite")
        decoder.start(load)
        (result,) = decoder.finish()
        assert "lease is over" in result.error
        assert result.cause == Cause.LEASE_OVER


def test_a_cache_that_is_not_there_yet_is_read_once_it_is(name):
    with start_prefiller(name) as prefiller, WAYS[name].decoder(SOURCE) as decoder:
        for blocks in [1], [3]:  # The first round comes before first contact, the second after.
            prefiller.call("suspend")
            assert decoder.load("d", prefiller.call("offer", "early", 9, [0]), 9, [2]).error
            prefiller.call("resume")
            result = decoder.load("d", prefiller.call("offer", "p", 9, blocks), 9, [2])
            assert result.error is None
            assert result.backend == WAYS[name].backend
            decoder.expect([SOURCE], blocks, [2], 9)
            assert decoder.exact()
            assert released(prefiller, "early", "p")


def kill_a_decoder_during_its_second_load(prefiller, name):
    with Child(ChildDecoder, name) as decoder:
        decoder.call("exact")  # This waits for its start, during which a lease could expire.
        ticket = prefiller.call("offer", "p", ALL_TOKENS, ALL_BLOCKS)
        assert not decoder.call("load_everything", ticket).error
        ticket = prefiller.call("offer", "q", ALL_TOKENS, ALL_BLOCKS)
        decoder.call("start_loading_everything", ticket)
        decoder.process.kill()
    assert released(prefiller, "p", "q")


def test_decoders_that_are_killed_during_a_load_cost_the_prefiller_nothing(name, monkeypatch):
    # NCCL's monitoring would keep a socket to each dead peer for a minute.
    monkeypatch.setenv("NCCL_RAS_ENABLE", "0")
    with start_prefiller(name, lease=2) as prefiller:
        kill_a_decoder_during_its_second_load(prefiller, name)
        before = prefiller.call("resources")
        for _ in range(2):
            kill_a_decoder_during_its_second_load(prefiller, name)

        def nothing_leaked():
            now = prefiller.call("resources")
            return now.descriptors <= before.descriptors and now.threads <= before.threads

        until(nothing_leaked)
