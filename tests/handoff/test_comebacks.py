"""On every back end: a lease that ends early, and a peer that goes away and comes back."""

import os
import threading

import pytest

from kvconn.cli.child import Child
from tests.helpers.peers import Decoder, Prefiller, until
from tests.helpers.transports import EACH_BACKEND, SOURCE, WAYS, released, ways

pytestmark = pytest.mark.parametrize("name", ways(*EACH_BACKEND, "gpu-vmm"))
ALL = 96 * 16, range(96)


class Host(Prefiller):
    def overwrite(self):
        self.raws[0].zero_()

    def sleep(self):
        self.connectors[0].suspend()

    def wake(self):
        self.connectors[0].resume()

    def use(self):
        return len(os.listdir("/proc/self/fd")), threading.active_count()


class Doomed(Decoder):
    def __init__(self, name):
        way = WAYS[name]
        super().__init__(SOURCE, way.dest, backend=way.options.get("backend", "auto"))

    def begin(self, ticket):
        self.start(self.claim("e", ticket, *ALL))


def host(name, **options):
    way = WAYS[name]
    return Child(Host, [SOURCE], way.source, way.options | options, way.vmm)


def test_blocks_that_were_reused_after_their_lease_fail_the_load(name):
    with host(name) as prefiller, WAYS[name].decoder(SOURCE) as decoder:
        assert not decoder.load("d", prefiller.call("offer", "warm", 9, [0]), 9, [0]).error
        load = decoder.claim("d", prefiller.call("offer", "p", 9, [1]), 9, [2])
        decoder.consumer.release("d")
        assert released(prefiller, "warm", "p")
        prefiller.call("overwrite")
        decoder.start(load)
        assert "lease is over" in decoder.finish()[0].error


def test_a_cache_that_is_not_there_yet_is_read_once_it_is(name):
    with host(name) as prefiller, WAYS[name].decoder(SOURCE) as decoder:
        for blocks in [1], [3]:  # before the first contact, and after
            prefiller.call("sleep")
            assert decoder.load("d", prefiller.call("offer", "early", 9, [0]), 9, [2]).error
            prefiller.call("wake")
            result = decoder.load("d", prefiller.call("offer", "p", 9, blocks), 9, [2])
            decoder.expect([SOURCE], blocks, [2], 9)
            assert (result.error, result.backend) == (None, WAYS[name].backend)
            assert decoder.exact() and released(prefiller, "early", "p")


def test_decoders_that_are_killed_during_a_load_cost_the_prefiller_nothing(name, monkeypatch):
    monkeypatch.setenv("NCCL_RAS_ENABLE", "0")  # it keeps a socket to each dead peer for a minute
    with host(name, lease=2) as prefiller:
        before = None
        for _ in range(3):
            with Child(Doomed, name) as decoder:
                decoder.call("exact")  # it is up, so that no lease expires while it starts
                assert not decoder.call("load", "d", prefiller.call("offer", "p", *ALL), *ALL).error
                decoder.call("begin", prefiller.call("offer", "q", *ALL))
                decoder.process.kill()
            assert released(prefiller, "p", "q")
            before = before or prefiller.call("use")
        until(lambda: all(n <= m for n, m in zip(prefiller.call("use"), before, strict=True)))
