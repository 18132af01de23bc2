"""The child processes of the fleet benchmark, each of which holds one engine or many.

Every prefiller offers the same seeded bytes, so a decoder can check a load without asking. All
engines use the tcp transport, and otherwise the default options.
"""

import os
import resource
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch

from kvconn import KVCache, Layer, Load, Result, TransferError
from kvconn.cli.bench import relay
from kvconn.cli.bench.sample import MODEL, SOURCE_SEED, random_bits
from kvconn.cli.bench.sides import LEASE, describe_hardware
from kvconn.cli.child import print_to_stderr
from kvconn.cli.harness import LOAD_SECONDS, Decoder, Prefiller, new_request_id, start_load
from kvconn.config.options import Options

BLOCK_BYTES = 8 << 10
BLOCK_TOKENS = 16
_PAGE = (1, BLOCK_TOKENS, BLOCK_BYTES // BLOCK_TOKENS // 2)  # As [head, token, bf16 value].
PEER_NICENESS = 10
PEER_SWITCH_SECONDS = 1.0

_OPTIONS = {"backend": "tcp", "lease": LEASE}


class Offer(NamedTuple):
    """A ticket for the first `blocks` blocks of a prefiller's cache."""

    ticket: str
    blocks: int


class Outcome(NamedTuple):
    """How one load ended."""

    seconds: float
    error: str | None
    wrong: bool = False  # The load succeeded, but other bytes arrived.


class _Engines:
    """Holds what both kinds of process need. `open` starts the engines, and `close` ends them."""

    def __init__(self, device: str, request_blocks: int, descriptors: int | None) -> None:
        print_to_stderr()
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors or hard_limit, hard_limit))
        torch.set_num_threads(1)  # Torch's own threads would otherwise pass for kvconn's.
        self._device = device
        self._options = Options.parse(_OPTIONS)
        self._stack = ExitStack()
        # A GPU would draw other bytes from the same seed.
        self._kv = random_bits((request_blocks, *_PAGE), "cpu", SOURCE_SEED).to(device)

    def give_way(self) -> None:
        """Leave the cores to the engine that is measured, as peers on other hosts would."""
        os.nice(PEER_NICENESS)
        # Each of the hundreds of threads that wait for the GIL wakes once in every such interval.
        sys.setswitchinterval(PEER_SWITCH_SECONDS)

    def hardware(self) -> str:
        return describe_hardware(self._device)

    def close(self) -> None:
        self._stack.close()


class Prefillers(_Engines):
    """Prefillers that all serve one cache, which holds a single request."""

    def open(self, count: int) -> None:
        cache = _describe(self._kv)
        self._prefillers = []
        for _ in range(count):
            prefiller = self._stack.enter_context(Prefiller(cache, MODEL, self._options))
            self._prefillers.append(prefiller)

    def offer(self, each: int, blocks: int) -> list[Offer]:
        """Return `each` offers from every prefiller."""
        offers = []
        for prefiller in self._prefillers:
            for _ in range(each):
                request_id = new_request_id()
                ticket = prefiller.offer(request_id, _prompt(blocks), range(blocks), written=True)
                offers.append(Offer(ticket, blocks))
        return offers

    def collect(self) -> None:
        """Learn which leases have ended, as an engine does in every step."""
        for prefiller in self._prefillers:
            prefiller.producer.ended()

    def tcp_port(self) -> int:
        return relay.tcp_port(self._prefillers[0].connector.endpoint)


class _Request(NamedTuple):
    """One offer, with the decoder that loads it and the blocks into which it goes."""

    request_id: str
    offer: Offer
    decoder: Decoder
    blocks: range
    began: float


class Decoders(_Engines):
    """Decoders that take offers in rotation. They share a cache, with a place for each load."""

    def allocate(self, places: int) -> int:
        """Make the cache, and return the host memory that it takes."""
        self._memory = self._kv.repeat(places, 1, 1, 1)
        return self._memory.nbytes if self._device == "cpu" else 0

    def open(self, count: int) -> None:
        cache = _describe(self._memory)
        self._ended: dict[str, tuple[Result, float]] = {}  # With the time of each result.
        self._decoders = []
        for _ in range(count):
            self._decoders.append(self._stack.enter_context(Decoder(cache, MODEL, self._options)))

    def dial_through(self, relay_port: int) -> None:
        relay.dial_through(relay_port)

    def load_in_turn(self, offers: Sequence[Offer]) -> list[Outcome]:
        outcomes = []
        for place, offer in enumerate(offers):
            outcomes += self._run([self._claim(place, offer)])
        return outcomes

    def load_at_once(self, offers: Sequence[Offer]) -> list[Outcome]:
        return self._run([self._claim(place, offer) for place, offer in enumerate(offers)])

    def load_beside(self, long: Offer, shorts: Sequence[Offer], pause: float) -> list[Outcome]:
        """Start a long load, and run short ones in turn meanwhile. The long one's outcome is first.

        The first short load starts right behind the long one, and each other after a pause.
        """
        long_request = self._claim(0, long)
        _start(long_request)
        outcomes = []
        for offer in shorts:
            request = self._claim(1, offer)
            _start(request)
            outcomes.append(self._finish(request))
            self._poll(long_request.decoder, pause)
        return [self._finish(long_request), *outcomes]

    def _claim(self, place: int, offer: Offer) -> _Request:
        """Poison a place in the cache, and claim an offer for it."""
        first = place * len(self._kv)
        blocks = range(first, first + offer.blocks)
        self._memory[blocks.start : blocks.stop].fill_(-1)
        decoder = self._decoders[place % len(self._decoders)]
        request = _Request(new_request_id(), offer, decoder, blocks, time.perf_counter())
        decoder.consumer.claim(request.request_id, offer.ticket, _prompt(offer.blocks))
        return request

    def _run(self, requests: Sequence[_Request]) -> list[Outcome]:
        """Start every request's load, and then wait for them all."""
        misses = []
        started = []
        for request in requests:
            try:
                _start(request)
            except TransferError as error:
                request.decoder.consumer.release(request.request_id)
                misses.append(Outcome(time.perf_counter() - request.began, str(error)))
            else:
                started.append(request)
        return misses + [self._finish(request) for request in started]

    def _poll(self, decoder: Decoder, seconds: float) -> bool:
        """Note the loads that end within `seconds`, and return whether any did."""
        results = decoder.connector.poll(seconds)
        for result in results:
            self._ended[result.request_id] = (result, time.perf_counter())
        return bool(results)

    def _finish(self, request: _Request) -> Outcome:
        """Wait for a load, release its claim, and check its bytes."""
        while request.request_id not in self._ended:
            if not self._poll(request.decoder, LOAD_SECONDS):
                raise TransferError(f"a load did not end within {LOAD_SECONDS} s")
        result, ended = self._ended.pop(request.request_id)
        request.decoder.consumer.release(request.request_id)
        arrived = self._memory[request.blocks.start : request.blocks.stop]
        wrong = not result.error and not torch.equal(arrived, self._kv[: request.offer.blocks])
        return Outcome(ended - request.began, result.error, wrong)


def _start(request: _Request) -> None:
    """Wait for the request's grant, and start its load. A miss raises TransferError."""
    grant = request.decoder.consumer.grant(request.request_id)
    start_load(request.decoder.connector, Load(request.request_id, grant, request.blocks))


def _describe(memory: torch.Tensor) -> KVCache:
    return KVCache({"0": Layer.packed_kv(memory.view(torch.bfloat16))})


def _prompt(blocks: int) -> range:
    return range(blocks * BLOCK_TOKENS)
