"""What a hand-off costs a decoder in vLLM, beside a local hit and NixlConnector.

One pair of servers fills the GPU, so the connectors take turns.
"""

import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from kvconn.cli.bench.engines.site import Engine, Site, first_token, forget
from kvconn.cli.bench.nixl import AT_ITS_BEST
from kvconn.cli.vllm_process import Server, free_port

# One past whole blocks, so that a local hit computes a single token, as a hand-off does.
TOKENS, LONG_TOKENS = 4097, 32769
AT_ONCE, CACHE_BYTES = 32, 18 << 30
STREAMS, STREAM_TOKENS, ROUNDS = 32, 256, 3
LOADS_PER_SECOND = 10
PAUSE_SECONDS = 0.01
CONNECTORS = {
    "kvconn": ("kvconn", {}),
    "NixlConnector": ("NixlConnector", AT_ITS_BEST),
    "NixlConnector, BLHNC": ("NixlConnector", {**AT_ITS_BEST, "VLLM_KV_CACHE_LAYOUT": "BLHNC"}),
}
HEADINGS = "connector|tokens|at once|requests|median ms|p99 ms|local ms|local p99"

Prompts = Sequence[Sequence[int]]


class FirstTokens(NamedTuple):
    connector: str
    tokens: int
    at_once: int
    requests: int
    median_ms: float
    p99_ms: float
    local_median_ms: float  # of the same requests to the same decoder, as full prefix hits
    local_p99_ms: float


class Throughput(NamedTuple):
    connector: str
    idle_tokens_per_s: float
    loading_tokens_per_s: float  # with no connector, the same prompts are prefix hits


def measure(site: Site, repeat: int, progress: Callable[[str], None]) -> list[Any]:
    prompts, long = [site.prompt(TOKENS) for _ in range(AT_ONCE)], site.prompt(LONG_TOKENS)
    streams, rows = [site.prompt(16) for _ in range(STREAMS)], list[Any]()

    def add(row: FirstTokens | Throughput) -> None:
        rows.append(row)
        progress(f"  {_line(row)}")

    progress("Starting vLLM with no connector, which takes a few minutes.")
    with site.serving(Engine(CACHE_BYTES)) as (alone,):
        add(_throughput("none", _Pair(None, alone), prompts, streams))
    for name, (connector, env) in CONNECTORS.items():
        progress(f"Starting a prefiller and a decoder with {name}.")
        with site.serving(*_engines(connector, env)) as servers:
            pair = _Pair(*servers)
            for _ in range(2):
                first_token(pair.decoder, prompts[-1])
            add(_first_tokens(name, pair, prompts[:1], 1, warm_up=0))  # they have yet to meet
            add(_first_tokens(name, pair, prompts[:1], 10 * repeat))
            add(_first_tokens(name, pair, prompts, -(-repeat // 3)))
            add(_throughput(name, pair, prompts, streams))
            add(_first_tokens(name, pair, [long], repeat))
    return rows


def _engines(connector: str, env: dict[str, str]) -> Iterator[Engine]:
    # A prefiller's speed is not measured, and it starts sooner with no graphs.
    for role, flags in ("kv_producer", ["--enforce-eager"]), ("kv_consumer", []):
        side_channel = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}
        side_channel["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
        yield Engine(CACHE_BYTES, connector, role, {}, flags, env | side_channel)


class _Pair(NamedTuple):
    prefiller: Server | None
    decoder: Server

    def tickets(self, prompts: Prompts) -> list[dict[str, Any]]:
        """What to add to each request. Only a decoder with no prefiller keeps the prompts."""
        if not self.prefiller:
            forget(self.decoder)
            for prompt in prompts:
                first_token(self.decoder, prompt)
            return [{} for _ in prompts]
        asked: Any = {"kv_transfer_params": {"do_remote_decode": True}, "return_token_ids": False}
        replies = [self.prefiller.complete(prompt, 1, **asked) for prompt in prompts]
        forget(self.decoder)
        return [{"kv_transfer_params": reply["kv_transfer_params"]} for reply in replies]

    @contextmanager
    def hitting(self, loaded: int, local: int) -> Iterator[None]:
        """A recompute answers too, so vLLM's counters must show at least so many tokens."""
        sources = {"external_kv_transfer": loaded, "local_cache_hit": local}
        before = {source: self.decoder.tokens_from(source) for source in sources}
        yield
        time.sleep(0.1)  # the counters trail the replies
        for source, expected in sources.items():
            if (found := self.decoder.tokens_from(source) - before[source]) < expected:
                raise ValueError(f"vLLM counts {found:.0f} tokens of {source}, not {expected}")


def _first_tokens(
    name: str, pair: _Pair, prompts: Prompts, rounds: int, warm_up: int = 2
) -> FirstTokens:
    """Each round hands the prompts off at once, and then asks for them again."""

    def ask(extras: Sequence[dict[str, Any]]) -> list[float]:
        time.sleep(PAUSE_SECONDS)
        return list(pool.map(lambda p, e: first_token(pair.decoder, p, **e), prompts, extras))

    hits = (rounds + warm_up) * sum(len(prompt) - 1 for prompt in prompts)
    with ThreadPoolExecutor(len(prompts)) as pool, pair.hitting(hits, hits):
        runs = [
            (ask(pair.tickets(prompts)), ask([{}] * len(prompts))) for _ in range(warm_up + rounds)
        ]
    remote, local = (np.array(side) * 1e3 for side in zip(*runs[warm_up:], strict=True))
    figures = [round(float(np.percentile(ms, q)), 2) for ms in (remote, local) for q in (50, 99)]
    return FirstTokens(name, len(prompts[0]), len(prompts), remote.size, *figures)


def _throughput(name: str, pair: _Pair, prompts: Prompts, streams: Prompts) -> Throughput:
    _decode(pair.decoder, streams)
    idle, loading = [], []
    for _ in range(ROUNDS):
        idle.append(_decode(pair.decoder, streams))
        loading.append(_decode_loading(pair, prompts, streams))
    return Throughput(name, round(statistics.median(idle)), round(statistics.median(loading)))


def _decode(decoder: Server, streams: Any) -> float:
    began = time.perf_counter()
    decoder.complete(streams, STREAM_TOKENS, return_token_ids=False)
    return len(streams) * STREAM_TOKENS / (time.perf_counter() - began)


def _decode_loading(pair: _Pair, prompts: Prompts, streams: Prompts) -> float:
    def send(number: int) -> None:
        decoded.wait(began + number / LOADS_PER_SECOND - time.perf_counter())
        first_token(pair.decoder, prompts[number], **tickets[number])

    tickets, decoded = pair.tickets(prompts), threading.Event()
    hits = sum(len(prompt) - 1 for prompt in prompts)
    with (
        pair.hitting(*((hits, 0) if pair.prefiller else (0, hits))),
        ThreadPoolExecutor(len(prompts)) as pool,
    ):
        began = time.perf_counter()
        sent = pool.map(send, range(len(prompts)))
        try:
            return _decode(pair.decoder, streams)
        finally:
            decoded.set()  # the tickets that are left are used up at once
            list(sent)


def table(rows: Sequence[Any]) -> str:
    lines = ["{:<22}{:>7}{:>9}{:>10}{:>11}{:>9}{:>10}{:>11}".format(*HEADINGS.split("|"))]
    lines += [_line(row) for row in rows if isinstance(row, FirstTokens)]
    lines += ["", f"{'decoded tokens/s':<22}{'idle':>9}{'loading':>9}   of none"]
    decoding = [row for row in rows if isinstance(row, Throughput)]
    for row in decoding:
        idle, loading = (ours / none for ours, none in zip(row[1:], decoding[0][1:], strict=True))
        lines.append(f"{_line(row)}{idle:>10.1%}{loading:>8.1%}")
    return "\n".join(lines)


def _line(row: FirstTokens | Throughput) -> str:
    if isinstance(row, Throughput):
        return "{:<22}{:>9,}{:>9,}".format(*row)
    return "{:<22}{:>7}{:>9}{:>10}{:>11.1f}{:>9.1f}{:>10.1f}{:>11.1f}".format(*row)
