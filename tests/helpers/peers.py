"""A prefiller and a decoder on the public API, small enough to put in a child process.

A prompt of n tokens is always `range(n)`, and a cache's bytes follow from a seed, so a decoder can
work out what it should hold without asking the prefiller.
"""

import itertools
import os
import signal
import time
from contextlib import ExitStack

import torch

import kvconn
from kvconn.net.connection import Connection
from tests.helpers.caches import naive_copy
from tests.helpers.mapping import map_host_memory

MODEL = {"weights": "test"}
DECODER_SEED = 1000  # No prefiller has it, so every byte that a load misses or strays on shows.

_real_frame = Connection.frame

# NCCL takes two ranks on one GPU only if they pass for two hosts.
os.environ["NCCL_HOSTID"] = f"test-{os.getpid()}"
os.environ["NCCL_SOCKET_IFNAME"] = "lo"


def until(condition, seconds=10):
    """Call `condition` until it returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def call_hooks(connector):
    """Make the calls of a step that has nothing bound, and return the loads that have ended."""
    connector.start_loads()
    results = connector.poll()
    connector.clear()
    return results


def read_in_place(monkeypatch):
    """Make decoders read a CPU cache in this process in place, which takes the GPU's path."""
    map_host_memory(monkeypatch)
    monkeypatch.setattr("kvconn.handoff.consumer.can_map", lambda ranks: True)


class Prefiller(ExitStack):
    """An engine with a rank for each geometry. Rank i holds the bytes of seed i."""

    def __init__(self, geometries, device="cpu", options=None, vmm=False):
        super().__init__()
        options = options or {}
        self.caches = []
        self.raws = []
        self.connectors = []
        for seed, geometry in enumerate(geometries):
            cache, raw = geometry.build(seed, device, vmm)
            self.caches.append(cache)
            self.raws.append(raw)
            self.connectors.append(self.enter_context(kvconn.Connector(cache, **options)))
        endpoints = [connector.endpoint for connector in self.connectors]
        self.producer = self.enter_context(kvconn.Producer(MODEL, endpoints, **options))
        self._failed = False

    def offer(self, name, tokens, blocks):
        return self.producer.offer(name, range(tokens), blocks)

    def offer_while_writing(self, name, tokens, blocks):
        """Offer KV that the GPU will write only in a while."""
        saved = self.raws[0].clone()
        self.raws[0].zero_()
        torch.cuda._sleep(400_000_000)
        self.raws[0].copy_(saved)
        return self.offer(name, tokens, blocks)

    def ended(self):
        return self.producer.ended()

    def hide(self, transport):
        """Make a transport's address lead nowhere, as shm's does from another host."""
        self.connectors[0].endpoint.addresses[transport] += "-elsewhere"

    def fail_at(self, fault, nth):
        """Hang up ("cut") or freeze in place of the nth message that it sends from now."""
        sent = itertools.count()
        self._failed = False

        def frame(connection, message):
            if next(sent) == nth:
                self._failed = True
                if fault == "cut":
                    connection.hang_up()
                else:
                    os.kill(os.getpid(), signal.SIGSTOP)
            return _real_frame(connection, message)

        Connection.frame = frame

    def did_fail(self):
        """Undo `fail_at`, and return whether its message was reached."""
        Connection.frame = _real_frame
        return self._failed

    def pass_for(self, host):
        """Tell NCCL that this process is on `host`."""
        os.environ["NCCL_HOSTID"] = host


class Prefillers(ExitStack):
    """Many small prefillers that serve tcp. Each holds the bytes of seed 0."""

    def __init__(self, geometry, count):
        super().__init__()
        options = {"backend": "tcp", "ring_size": "1MiB"}
        self._all = []
        for _ in range(count):
            self._all.append(self.enter_context(Prefiller([geometry], options=options)))

    def offer(self, index, tokens, blocks):
        return self._all[index].offer(os.urandom(8).hex(), tokens, blocks)


class Decoder(ExitStack):
    """An engine with one rank, and a copy on the CPU of what its memory should hold."""

    def __init__(self, geometry, device="cpu", serve=False, **options):
        super().__init__()
        self.geometry = geometry
        self.cache, self.raw = geometry.build(DECODER_SEED, device)
        self.expected = self.raw.cpu().clone()
        self.connector = self.enter_context(kvconn.Connector(self.cache, serve=serve, **options))
        endpoints = [self.connector.endpoint]
        self.consumer = self.enter_context(kvconn.Consumer(MODEL, endpoints, **options))

    def claim(self, name, ticket, tokens, blocks, start=0):
        """Wait for a grant, and return the load that would fill `blocks`."""
        self.consumer.claim(name, ticket, range(tokens))
        return kvconn.Load(name, self.consumer.grant(name), blocks, start)

    def start(self, *loads):
        self.connector.bind(kvconn.Step(loads))
        self.connector.start_loads()
        self.connector.clear()

    def finish(self, count=1, seconds=30):
        """Wait for `count` loads to be reported, release their claims, and return the results."""
        results = []
        while len(results) < count:
            new = self.connector.poll(timeout=seconds)
            assert new, "a load was never reported"
            results += new
        for result in results:
            self.consumer.release(result.request_id)
        return results

    def load(self, name, ticket, tokens, blocks, start=0):
        """Do a whole hand-off, and return its result."""
        self.start(self.claim(name, ticket, tokens, blocks, start))
        (result,) = self.finish()
        return result

    def expect(self, sources, source_blocks, blocks, tokens, start=0):
        """Apply a load to `expected`. `sources` has the geometry of each seed, or None."""
        caches = []
        for seed, geometry in enumerate(sources):
            if geometry:
                cache, _ = geometry.build(seed)
                caches.append(cache)
        reference = self.geometry.over(self.expected)
        naive_copy(caches, source_blocks, reference, blocks, tokens - start, start, start)

    def exact(self):
        """Return whether all of the cache's memory is as expected."""
        return torch.equal(self.raw.cpu(), self.expected)


class Both(Decoder):
    """An engine that offers its first blocks, which hold its seed's bytes, and loads the rest."""

    BLOCKS = 32
    TOKENS = BLOCKS * 16

    def __init__(self, geometry, device, options, seed):
        super().__init__(geometry, device, serve=True, **options)
        _, self.expected = geometry.build(seed)
        self.raw.copy_(self.expected)
        self.producer = self.enter_context(kvconn.Producer(MODEL, [self.connector.endpoint]))

    def offer(self, name):
        return self.producer.offer(name, range(self.TOKENS), range(self.BLOCKS))

    def load_all(self, tickets):
        """Load (seed, ticket) pairs of up to two seeds at once. Return the transports or errors."""
        seeds = sorted({seed for seed, _ in tickets})
        blocks_by_seed = {}
        for place, seed in enumerate(seeds, start=1):
            blocks_by_seed[seed] = range(place * self.BLOCKS, (place + 1) * self.BLOCKS)
        loads = []
        for seed, ticket in tickets:
            loads.append(self.claim(ticket, ticket, self.TOKENS, blocks_by_seed[seed]))
        self.start(*loads)
        results = self.finish(len(tickets))

        reference = self.geometry.over(self.expected)
        for seed, blocks in blocks_by_seed.items():
            source, _ = self.geometry.build(seed)
            naive_copy([source], range(self.BLOCKS), reference, blocks, self.TOKENS)
        assert self.exact() or any(result.error for result in results)
        return {result.error or result.backend for result in results}
