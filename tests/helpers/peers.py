"""A prefiller and a decoder on the public API, small enough to put in a child process."""

import itertools
import os
import signal
import time
from contextlib import ExitStack

import torch

import kvconn
from kvconn.net.connection import Connection
from tests.helpers.caches import naive_copy

MODEL = {"weights": "test"}
SEND = Connection.send

# NCCL takes two ranks on one GPU only if they pass for two hosts.
os.environ |= {"NCCL_HOSTID": f"test-{os.getpid()}", "NCCL_SOCKET_IFNAME": "lo"}


def until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def call_hooks(connector):
    connector.start_loads()
    results = connector.poll()
    connector.clear()
    return results


class Prefiller(ExitStack):
    """Rank i holds the bytes of seed i."""

    def __init__(self, geometries, device="cpu", options=None, vmm=False):
        super().__init__()
        options = options or {}
        self.caches, self.raws = zip(
            *(g.build(seed, device, vmm) for seed, g in enumerate(geometries)), strict=True
        )
        self.connectors = [self.enter_context(kvconn.Connector(c, **options)) for c in self.caches]
        endpoints = [connector.endpoint for connector in self.connectors]
        self.producer = self.enter_context(kvconn.Producer(MODEL, endpoints, **options))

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

    def hide(self, backend):
        """Make an address lead nowhere, as shm's does from another host."""
        self.connectors[0].endpoint.addresses[backend] += "-elsewhere"

    def fail_at(self, fault, nth):
        """Freeze, or hang up, in place of the nth message that it sends from now."""
        count, self.failed = itertools.count(), False

        def send(link, *args):
            if next(count) == nth:
                self.failed = True
                link.hang_up() if fault == "cut" else os.kill(os.getpid(), signal.SIGSTOP)
            return SEND(link, *args)

        Connection.send = send

    def did_fail(self):
        Connection.send = SEND
        return self.failed

    def pass_for(self, host):
        os.environ["NCCL_HOSTID"] = host


class Decoder(ExitStack):
    def __init__(self, geometry, device="cpu", serve=False, **options):
        super().__init__()
        self.geometry = geometry
        self.cache, self.raw = geometry.build(1000, device)
        self.expected = self.raw.cpu().clone()
        self.connector = self.enter_context(kvconn.Connector(self.cache, serve=serve, **options))
        endpoints = [self.connector.endpoint]
        self.consumer = self.enter_context(kvconn.Consumer(MODEL, endpoints, **options))

    def claim(self, name, ticket, tokens, blocks, start=0):
        self.consumer.claim(name, ticket, range(tokens))
        return kvconn.Load(name, self.consumer.grant(name), blocks, start)

    def start(self, *loads):
        self.connector.bind(kvconn.Step(loads))
        self.connector.start_loads()
        self.connector.clear()

    def finish(self, count=1):
        results = []
        while len(results) < count:
            new = self.connector.poll(timeout=30)
            assert new, "a load was never reported"
            results += new
        for result in results:
            self.consumer.release(result.request_id)
        return results

    def load(self, *args):
        self.start(self.claim(*args))
        (result,) = self.finish()
        return result

    def expect(self, sources, source_blocks, blocks, tokens, start=0):
        caches = [geometry.build(seed)[0] for seed, geometry in enumerate(sources) if geometry]
        reference = self.geometry.over(self.expected)
        naive_copy(caches, source_blocks, reference, blocks, tokens - start, start, start)

    def exact(self):
        return torch.equal(self.raw.cpu(), self.expected)


class Both(Decoder):
    """It offers its first 32 blocks, which hold the bytes of its seed, and loads into the rest."""

    def __init__(self, geometry, device, options, seed):
        super().__init__(geometry, device, serve=True, **options)
        self.expected = geometry.build(seed)[1]
        self.raw.copy_(self.expected)
        self.producer = self.enter_context(kvconn.Producer(MODEL, [self.connector.endpoint]))

    def offer(self, name):
        return self.producer.offer(name, range(32 * 16), range(32))

    def load_all(self, tickets):
        """From (seed, ticket) pairs, with a place for each of two seeds. Returns the back ends."""
        seeds = sorted({seed for seed, _ in tickets})
        places = {seed: range(32 * i, 32 * i + 32) for i, seed in enumerate(seeds, 1)}
        self.start(*(self.claim(t, t, 32 * 16, places[seed]) for seed, t in tickets))
        results = self.finish(len(tickets))
        for seed, blocks in places.items():
            source, dest = self.geometry.build(seed)[0], self.geometry.over(self.expected)
            naive_copy([source], range(32), dest, blocks, 32 * 16)
        assert self.exact() or [result.error for result in results if result.error]
        return {result.error or result.backend for result in results}
