"""A prefiller that writes a prompt's KV bit by bit, and a decoder that starts at the same time."""

import torch

import kvconn
from kvconn.cache.groups import NULL_BLOCK, BlockTables
from kvconn.handoff.protocol.streams import StreamStep
from kvconn.handoff.protocol.tickets import Table
from tests.helpers.caches import cells
from tests.helpers.peers import Prefiller, until

UNWRITTEN_SEED = 500  # The bytes of a prefiller's cache before it writes any KV.
GPU_LAG_CYCLES = 40_000_000  # The GPU writes some 20 ms after the layer's hook has been called.


class StreamingPrefiller(Prefiller):
    """Its caches hold other bytes at first. Writing puts those of rank i's seed in their place.

    A request's id is also the name of its call.
    """

    def __init__(self, geometries, device="cpu", options=None, vmm=False):
        super().__init__(geometries, device, options, vmm)
        self._finished = []
        for seed, (geometry, raw) in enumerate(zip(geometries, self.raws, strict=True)):
            self._finished.append(geometry.build(seed, device))
            raw.copy_(geometry.build(UNWRITTEN_SEED + seed)[1])
        self.servers = [connector.transports.progress for connector in self.connectors]
        for server in self.servers:
            server._min_fence_bytes = 0  # These caches are far smaller than an engine's.
            server._needs_backlog = False  # A test queues one layer at a time.
        self._leases = {}
        self._step = None

    def announce(self, name, tokens):
        """Take a request and schedule it. Return the address for its decoder."""
        address = self.producer.address(resets=0, weights="")
        self.producer.announce(name, address, name, range(tokens))
        self._leases[name] = self.producer.begin(name)
        return address

    def await_decoder(self):
        """Wait until a decoder follows a stream. Before that, a layer's hook does nothing."""
        until(lambda: all(server._followers for server in self.servers))

    def begin_step(self, name, blocks, start, stop):
        tables = []
        for table in BlockTables.of(blocks):
            listed = [block for block in table if block != NULL_BLOCK]
            tables.append(Table.pack(len(table) - len(listed), listed))
        stream = StreamStep(self._leases[name], stop, tuple(tables), new_tokens=stop - start)
        self._step = blocks, range(start, stop)
        for connector in self.connectors:
            connector.bind(kvconn.Step(streams=[stream]))

    def write(self, layers, signal=True):
        """Write the bound step's KV for some layers, on each rank that has them."""
        blocks, positions = self._step
        for cache, (finished, _) in zip(self.caches, self._finished, strict=True):
            for layer in cache.layers.keys() & layers:
                if cache.device.type == "cuda":
                    torch.cuda._sleep(GPU_LAG_CYCLES)
                for position in positions:
                    ours = cells(cache, layer, blocks, position)
                    theirs = cells(finished, layer, blocks, position)
                    for cell, content in zip(ours, theirs, strict=True):
                        cell.copy_(content)
        if signal:
            self.signal(layers)

    def write_everything(self):
        for raw, (_, finished) in zip(self.raws, self._finished, strict=True):
            raw.copy_(finished)

    def signal(self, layers):
        for connector in self.connectors:
            for layer in layers:
                connector.layer_written(layer)

    def end_step(self, written=True):
        for connector in self.connectors:
            if written:
                connector.step_written()
            connector.clear()

    def step(self, name, blocks, start, stop):
        """Run a whole step, in which no layer's hook is called."""
        self.begin_step(name, blocks, start, stop)
        self.write({layer for cache in self.caches for layer in cache.layers}, signal=False)
        self.end_step()

    def finish(self, name, tokens, blocks, tell_ranks=True):
        self.producer.offer(name, range(tokens), blocks, announced=True)
        if tell_ranks:
            self._end_stream(name)

    def preempt(self, name):
        self.producer.interrupt(name)
        self._end_stream(name)

    def _end_stream(self, name):
        for connector in self.connectors:
            connector.bind(kvconn.Step(ended_streams=[self._leases[name]]))
            connector.clear()


def claim_stream(decoder, name, address, tokens, blocks, start=0):
    """Wait for a grant with an unfinished ticket, and return the load that would fill `blocks`."""
    decoder.consumer.claim_early(name, address, name, range(tokens))
    grant = until(lambda: decoder.consumer.grant(name, timeout=0))
    assert grant.source.unfinished
    return kvconn.Load(name, grant, blocks, start)
