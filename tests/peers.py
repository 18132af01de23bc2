"""A prefiller and a decoder on the public API, small enough to put in a child process."""

import time
from contextlib import ExitStack

import torch

import kvconn
from tests.caches import naive_copy

MODEL = {"weights": "test"}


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


class Decoder(ExitStack):
    def __init__(self, geometry, device="cpu", **options):
        super().__init__()
        self.geometry = geometry
        self.cache, self.raw = geometry.build(1000, device)
        self.expected = self.raw.cpu().clone()
        self.connector = self.enter_context(kvconn.Connector(self.cache, serve=False, **options))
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
        caches = [geometry.build(seed)[0] for seed, geometry in enumerate(sources)]
        reference = self.geometry.over(self.expected)
        naive_copy(caches, source_blocks, reference, blocks, tokens - start, start, start)

    def exact(self):
        return torch.equal(self.raw.cpu(), self.expected)
