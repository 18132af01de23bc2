"""`kvconn bench --engines handoff`: what a hand-off costs a decoder in vLLM.

It is compared with a hit in the decoder's own prefix cache, and with vLLM's NixlConnector. One
pair of servers fills the GPU, so the connectors take turns.
"""

import math
import statistics
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kvconn.cli.bench.baselines import NIXL_ENVIRONMENT
from kvconn.cli.bench.report import Output
from kvconn.cli.bench.shapes import LLAMA_8B
from kvconn.cli.bench.vllm_servers import (
    RandomModel,
    ServerSpec,
    nixl_environment,
    reset_prefix_cache,
    time_first_token,
)
from kvconn.cli.vllm_process import Server
from kvconn.executor import Executor

# A prompt ends one token past a block, so that a local hit computes one token, as a hand-off does.
TOKENS = 4097
LONG_TOKENS = 32769
AT_ONCE = 32
CACHE_BYTES = 18 << 30
PAUSE_SECONDS = 0.01

# Throughput is measured on this many streams, while hand-offs arrive at this rate.
STREAMS = 32
STREAM_TOKENS = 256
LOADS_PER_SECOND = 10
ROUNDS = 3

Prompts = Sequence[Sequence[int]]


class ConnectorSetup(NamedTuple):
    connector: str
    env: Mapping[str, str] = {}


CONNECTORS = {
    "kvconn": ConnectorSetup("kvconn"),
    "NixlConnector": ConnectorSetup("NixlConnector", NIXL_ENVIRONMENT),
    "NixlConnector, BLHNC": ConnectorSetup(
        "NixlConnector", {**NIXL_ENVIRONMENT, "VLLM_KV_CACHE_LAYOUT": "BLHNC"}
    ),
}


class FirstTokenRow(NamedTuple):
    connector: str
    tokens: int
    at_once: int
    requests: int
    median_ms: float
    p99_ms: float
    # These are for the same requests sent to the decoder again, as hits in its prefix cache.
    local_median_ms: float
    local_p99_ms: float

    def line(self) -> str:
        return "{:<22}{:>7}{:>9}{:>10}{:>11.1f}{:>9.1f}{:>10.1f}{:>11.1f}".format(*self)


class ThroughputRow(NamedTuple):
    connector: str
    idle_tokens_per_s: float
    loading_tokens_per_s: float  # With no connector, the arriving prompts are local hits.

    def line(self) -> str:
        return "{:<22}{:>9,}{:>9,}".format(*self)


class ServerPair(NamedTuple):
    """A decoder, and its prefiller unless it runs with no connector."""

    prefiller: Server | None
    decoder: Server

    def prefill(self, prompts: Prompts) -> list[dict[str, Any]]:
        """Prefill the prompts, and return the fields to add to each one's request to the decoder.

        Without a prefiller, the decoder prefills them and keeps them in its prefix cache.
        """
        if not self.prefiller:
            reset_prefix_cache(self.decoder)
            for prompt in prompts:
                time_first_token(self.decoder, prompt)
            return [{} for _ in prompts]
        fields = []
        for prompt in prompts:
            reply = self.prefiller.complete(
                prompt, 1, kv_transfer_params={"do_remote_decode": True}, return_token_ids=False
            )
            fields.append({"kv_transfer_params": reply["kv_transfer_params"]})
        reset_prefix_cache(self.decoder)
        return fields

    @contextmanager
    def expect_hits(self, loaded: int = 0, local: int = 0) -> Iterator[None]:
        """Check that vLLM counts at least this many tokens as loaded, and as local hits.

        A decoder that recomputes a prompt answers just the same, so only the counters can tell.
        """
        expected = {"external_kv_transfer": loaded, "local_cache_hit": local}
        before = {source: self.decoder.tokens_from(source) for source in expected}
        yield
        time.sleep(0.1)  # vLLM updates its counters after it replies.
        for source, tokens in expected.items():
            counted = self.decoder.tokens_from(source) - before[source]
            if counted < tokens:
                raise ValueError(f"vLLM counts {counted:.0f} tokens of {source}, not {tokens}")


def run(repeat: int, output: Output) -> int:
    with RandomModel(LLAMA_8B) as model:
        rows = measure(model, repeat, output)
    output.results(rows, table(rows))
    return 0


def measure(model: RandomModel, repeat: int, output: Output) -> list[FirstTokenRow | ThroughputRow]:
    prompts = [model.random_prompt(TOKENS) for _ in range(AT_ONCE)]
    long_prompt = model.random_prompt(LONG_TOKENS)
    streams = [model.random_prompt(16) for _ in range(STREAMS)]
    rows: list[FirstTokenRow | ThroughputRow] = []

    def add(row: FirstTokenRow | ThroughputRow) -> None:
        rows.append(row)
        output.progress(f"  {row.line()}")

    output.progress("Starting vLLM with no connector, which takes a few minutes.")
    with model.serving(ServerSpec(CACHE_BYTES)) as (decoder,):
        add(_throughput("none", ServerPair(None, decoder), prompts, streams))

    for name, setup in CONNECTORS.items():
        output.progress(f"Starting a prefiller and a decoder with {name}.")
        # The prefiller's speed is not measured, and it starts sooner without CUDA graphs.
        prefiller_spec = _server_spec(setup, "kv_producer", flags=["--enforce-eager"])
        decoder_spec = _server_spec(setup, "kv_consumer")
        with model.serving(prefiller_spec, decoder_spec) as (prefiller, decoder):
            pair = ServerPair(prefiller, decoder)
            for _ in range(2):  # This warms the decoder up without connecting the two.
                time_first_token(decoder, prompts[-1])
            add(_first_tokens(name, pair, prompts[:1], rounds=1, warm_up=0))
            add(_first_tokens(name, pair, prompts[:1], rounds=10 * repeat))
            add(_first_tokens(name, pair, prompts, rounds=math.ceil(repeat / 3)))
            add(_throughput(name, pair, prompts, streams))
            add(_first_tokens(name, pair, [long_prompt], rounds=repeat))
    return rows


def _server_spec(setup: ConnectorSetup, role: str, flags: Sequence[str] = ()) -> ServerSpec:
    env = {**setup.env, **nixl_environment()}
    return ServerSpec(CACHE_BYTES, setup.connector, role, flags=flags, env=env)


def _first_tokens(
    name: str, pair: ServerPair, prompts: Prompts, rounds: int, warm_up: int = 2
) -> FirstTokenRow:
    """In each round, hand all the prompts off at once, and then ask for them again."""

    def ask_all(fields: Sequence[Mapping[str, Any]]) -> list[float]:
        time.sleep(PAUSE_SECONDS)
        futures = [
            executor.submit(partial(time_first_token, pair.decoder, prompt, **extra))
            for prompt, extra in zip(prompts, fields, strict=True)
        ]
        return [future.result() * 1e3 for future in futures]

    hits = (warm_up + rounds) * _reusable_tokens(prompts)
    loaded_ms = []
    local_ms = []
    with (
        closing(Executor("kvconn-bench", len(prompts))) as executor,
        pair.expect_hits(loaded=hits, local=hits),
    ):
        for number in range(warm_up + rounds):
            loaded = ask_all(pair.prefill(prompts))
            local = ask_all([{}] * len(prompts))
            if number >= warm_up:
                loaded_ms += loaded
                local_ms += local
    return FirstTokenRow(
        connector=name,
        tokens=len(prompts[0]),
        at_once=len(prompts),
        requests=len(loaded_ms),
        median_ms=_percentile(loaded_ms, 50),
        p99_ms=_percentile(loaded_ms, 99),
        local_median_ms=_percentile(local_ms, 50),
        local_p99_ms=_percentile(local_ms, 99),
    )


def _reusable_tokens(prompts: Prompts) -> int:
    """Count the tokens that a decoder can reuse. It always computes a prompt's last one itself."""
    return sum(len(prompt) - 1 for prompt in prompts)


def _percentile(values: Sequence[float], percent: int) -> float:
    return round(float(np.percentile(values, percent)), 2)


def _throughput(name: str, pair: ServerPair, prompts: Prompts, streams: Prompts) -> ThroughputRow:
    _decode(pair.decoder, streams)  # This warms up.
    idle = []
    loading = []
    for _ in range(ROUNDS):
        idle.append(_decode(pair.decoder, streams))
        loading.append(_decode_while_loading(pair, prompts, streams))
    return ThroughputRow(name, round(statistics.median(idle)), round(statistics.median(loading)))


def _decode(decoder: Server, streams: Any) -> float:
    """Decode all the streams in one batched request, and return the tokens a second."""
    began = time.perf_counter()
    decoder.complete(streams, STREAM_TOKENS, return_token_ids=False)
    return len(streams) * STREAM_TOKENS / (time.perf_counter() - began)


def _decode_while_loading(pair: ServerPair, prompts: Prompts, streams: Prompts) -> float:
    """Decode the streams while the prompts arrive at LOADS_PER_SECOND."""
    fields = pair.prefill(prompts)
    decoded = threading.Event()

    def send_when_due(number: int) -> None:
        due = began + number / LOADS_PER_SECOND
        decoded.wait(due - time.perf_counter())
        time_first_token(pair.decoder, prompts[number], **fields[number])

    hits = _reusable_tokens(prompts)
    expectation = pair.expect_hits(loaded=hits) if pair.prefiller else pair.expect_hits(local=hits)
    with expectation, closing(Executor("kvconn-bench", len(prompts))) as executor:
        began = time.perf_counter()
        futures = [executor.submit(send_when_due, number) for number in range(len(prompts))]
        try:
            return _decode(pair.decoder, streams)
        finally:
            decoded.set()  # The remaining requests go at once, so that no lease is left open.
            for future in futures:
                future.result()


def table(rows: Sequence[FirstTokenRow | ThroughputRow]) -> str:
    headings = "{:<22}{:>7}{:>9}{:>10}{:>11}{:>9}{:>10}{:>11}".format(
        "connector", "tokens", "at once", "requests", "median ms", "p99 ms", "local ms", "local p99"
    )
    lines = [headings]
    lines += [row.line() for row in rows if isinstance(row, FirstTokenRow)]
    lines += ["", f"{'decoded tokens/s':<22}{'idle':>9}{'loading':>9}   of none"]
    throughputs = [row for row in rows if isinstance(row, ThroughputRow)]
    no_connector = throughputs[0]
    for row in throughputs:
        idle = row.idle_tokens_per_s / no_connector.idle_tokens_per_s
        loading = row.loading_tokens_per_s / no_connector.loading_tokens_per_s
        lines.append(f"{row.line()}{idle:>10.1%}{loading:>8.1%}")
    return "\n".join(lines)
