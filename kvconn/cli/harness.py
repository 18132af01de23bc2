"""The least that an engine does in a hand-off: a prefiller that offers, and a decoder that loads.

`kvconn demo`, `doctor` and `bench` all run their hand-offs through these two classes. Each has a
single rank, works over any cache, and uses only the public API.
"""

import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from kvconn import Connector, Consumer, KVCache, Load, Producer, Result, Step, TransferError
from kvconn.config.options import Options
from kvconn.errors import Cause

LOAD_SECONDS = 600  # Only a backstop: the connector reports every load by its own deadline.
REQUEST_ID = "request"  # A Decoder has one request at a time.


class TimedLoad(NamedTuple):
    result: Result
    seconds: float  # From the claim to the release.


def new_request_id() -> str:
    return str(uuid.uuid4())


class Prefiller(ExitStack):
    """A Connector that serves `cache`, and the Producer of its tickets. One thread owns it."""

    def __init__(self, cache: KVCache, model: Mapping[str, Any], options: Options) -> None:
        super().__init__()
        with ExitStack() as stack:
            self.connector = stack.enter_context(Connector(cache, parsed=options))
            endpoints = [self.connector.endpoint]
            self.producer = stack.enter_context(Producer(model, endpoints, parsed=options))
            self.push(stack.pop_all())

    def offer(
        self, request_id: str, prompt: Sequence[int], blocks: Sequence[int], written: bool = False
    ) -> str:
        """Return a ticket for the KV in `blocks`. `written` says that the GPU has finished it."""
        return self.producer.offer(request_id, prompt, blocks, written=written)


class Decoder(ExitStack):
    """A Connector that fills `cache`, and the Consumer of its tickets. One thread owns it."""

    def __init__(
        self, cache: KVCache, model: Mapping[str, Any], options: Options, serve: bool = False
    ) -> None:
        super().__init__()
        with ExitStack() as stack:
            self.connector = stack.enter_context(Connector(cache, parsed=options, serve=serve))
            endpoints = [self.connector.endpoint]
            self.consumer = stack.enter_context(Consumer(model, endpoints, parsed=options))
            self.push(stack.pop_all())

    def load(self, ticket: str, prompt: Sequence[int], blocks: Sequence[int]) -> TimedLoad:
        """Claim a ticket, load its KV into `blocks`, and release it. Raise if the load fails."""
        began = time.perf_counter()
        self.consumer.claim(REQUEST_ID, ticket, prompt)
        try:
            load = Load(REQUEST_ID, self.consumer.grant(REQUEST_ID), blocks)
            result = run_load(self.connector, load)
        finally:
            self.consumer.release(REQUEST_ID)
        seconds = time.perf_counter() - began
        if result.failure:
            raise result.failure.as_error()
        return TimedLoad(result, seconds)


def start_load(connector: Connector, load: Load) -> None:
    """Run a step that holds only this load."""
    connector.bind(Step([load]))
    connector.start_loads()
    connector.clear()


def run_load(connector: Connector, load: Load) -> Result:
    """Start a load, and wait for its result."""
    start_load(connector, load)
    results = connector.poll(timeout=LOAD_SECONDS)
    if not results:
        raise TransferError(f"a load did not end within {LOAD_SECONDS} s", cause=Cause.TIMEOUT)
    return results[0]
