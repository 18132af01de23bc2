"""One streamed request as its client sees it, and what the engines count while it runs."""

import http.client
import json
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from kvconn.cli.vllm_process import MODEL_NAME, Client
from kvconn.proxy.apis import COMPLETIONS
from kvconn.proxy.record import HAND_OFF_HEADER

OUTPUT_TOKENS = 4
REQUEST_SECONDS = 30
COUNT_SECONDS = 2

# A series is written as its metric's name, less "vllm:", and then the values of its own labels.
FINISHED = "request_prefill_time_seconds_count"
PREFILL_SECONDS = "request_prefill_time_seconds_sum"
LOADED_TOKENS = "prompt_tokens_by_source_total external_kv_transfer"
CACHED_TOKENS = "prompt_tokens_by_source_total local_cache_hit"
LOADED_BYTES = "kvconn_bytes_total load"
STREAMED_BYTES = "kvconn_streamed_bytes_total"
EARLY_TOKENS = "kvconn_first_tokens_total"

_PREFIXES = ("vllm:request_prefill_time_seconds_", "vllm:prompt_tokens_by_source_", "vllm:kvconn_")
_COUNTER_SUFFIXES = ("_total", "_sum", "_count")
_COMMON_LABELS = ("engine", "model_name")


class Reply(NamedTuple):
    """The times are in seconds, from the moment at which the client began to send."""

    first: float
    second: float
    way: str  # What the proxy's header says of the hand-off, or "" if there is none.


def request_body(prompt: Sequence[int], tokens: int = OUTPUT_TOKENS) -> bytes:
    """Encode a streamed completion. An event may hold several tokens, so each counts them."""
    body = {
        "model": MODEL_NAME,
        "prompt": prompt,
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    return json.dumps(body).encode()


def time_stream(client: Client, body: bytes) -> Reply:
    """Send a request and read its whole answer. Raise ValueError if that has under two tokens."""
    address = client.url.removeprefix("http://")
    arrivals: list[float] = []
    with closing(http.client.HTTPConnection(address, timeout=REQUEST_SECONDS)) as connection:
        connection.connect()
        began = time.perf_counter()
        connection.request("POST", COMPLETIONS, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != http.client.OK:
            raise ValueError(f"a request got status {response.status}: {response.read(500)!r}")
        for line in response:
            arrived = time.perf_counter() - began
            if line.startswith(b"data: {"):
                arrivals += [arrived] * (_new_tokens(line, len(arrivals)))
    if len(arrivals) < 2:
        raise ValueError(f"a stream ended after {len(arrivals)} tokens")
    return Reply(arrivals[0], arrivals[1], response.getheader(HAND_OFF_HEADER, ""))


def _new_tokens(line: bytes, earlier: int) -> int:
    event = json.loads(line.removeprefix(b"data: "))
    if "choices" not in event:
        raise ValueError(f"a stream has an error: {line[:500]!r}")
    if not event.get("usage"):  # vllm-router drops the option that has every event count.
        return 1
    return int(event["usage"]["completion_tokens"]) - earlier


class Counts(defaultdict[str, float]):
    """The values of some counters, by series."""

    def __init__(self) -> None:
        super().__init__(float)

    def add(self, other: "Counts") -> None:
        for series, value in other.items():
            self[series] += value

    def total(self, prefix: str) -> float:
        return sum(value for series, value in self.items() if series.startswith(prefix))


class Meter:
    """An engine, and the last reading of its counters. The main thread owns it."""

    def __init__(self, engine: Client) -> None:
        self.engine = engine
        self._last = self._read()

    def take(self, finished: int = 0) -> Counts:
        """Return how far the counters have risen since the last call.

        vLLM counts a request after it has replied, so this waits until `finished` more are counted.
        """
        deadline = time.monotonic() + COUNT_SECONDS
        now = self._read()
        while now[FINISHED] < self._last[FINISHED] + finished and time.monotonic() < deadline:
            time.sleep(0.01)
            now = self._read()
        risen = Counts()
        for series, value in now.items():
            if value > self._last[series]:
                risen[series] = value - self._last[series]
        self._last = now
        return risen

    def _read(self) -> Counts:
        lines = self.engine.call("/metrics", None, REQUEST_SECONDS).splitlines()
        wanted = [line for line in lines if line.startswith(_PREFIXES) and "_bucket{" not in line]
        counts = Counts()
        for family in text_string_to_metric_families("\n".join(wanted)):
            for sample in family.samples:
                if sample.name.endswith(_COUNTER_SUFFIXES):
                    counts[_series(sample.name, sample.labels)] += sample.value
        return counts


def _series(name: str, labels: dict[str, str]) -> str:
    # In reverse order of their names, the operation comes before the transport.
    own = [labels[label] for label in sorted(labels, reverse=True) if label not in _COMMON_LABELS]
    return " ".join([name.removeprefix("vllm:"), *own])
