"""`kvconn bench --overload`: what the proxy and two vLLM engines do with far too many requests.

First a fixed number of clients keep the engines full, which gives their capacity. Then requests
arrive at random, at multiples of that capacity. Goodput is the rate of whole answers that come
before their client gives up.
"""

import asyncio
import contextlib
import json
import math
import os
import random
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import aiohttp

from kvconn.cli.bench.report import MIB, Output, cpu_seconds, resident_bytes
from kvconn.cli.bench.shapes import LLAMA_8B, TINY_LLAMA, kv_bytes_per_token
from kvconn.cli.bench.sides import describe_hardware
from kvconn.cli.bench.vllm_servers import ModuleServer, RandomModel, ServerSpec, stop_servers
from kvconn.cli.vllm_process import MODEL_NAME, Server
from kvconn.proxy.apis import COMPLETIONS
from kvconn.proxy.server import run_loop

PROMPT_TOKENS = 1024
ANSWER_TOKENS = range(32, 96)
LOADS = (0.5, 1, 2, 10)  # These are multiples of the capacity.
TARGET = 0.9  # Of the best goodput, at the highest load.
SECONDS_PER_REPEAT = 2
PATIENCE = 3  # A client waits this many times as long as a request takes in full engines.
OWN_SHARE_OF_CORES = 1 / 8
SAMPLE_SECONDS = 0.05
REFUSALS = (429, 503)

LARGE_BODY = 2 * MIB
JSON_HEADERS = {"Content-Type": "application/json"}


class Workload(NamedTuple):
    """The model for one kind of device, and how it is served."""

    config: Mapping[str, Any]
    flags: Sequence[str]
    max_requests: int  # The proxy's limit. It is enough to keep both engines busy.


WORKLOADS = {
    "cuda": Workload(LLAMA_8B, (), 64),
    "cpu": Workload(TINY_LLAMA, ("--enforce-eager", "--block-size=16"), 16),
}


class LoadRow(NamedTuple):
    """The result at one rate of arrival."""

    run: str
    load: float  # The rate of arrival, as a multiple of the capacity.
    offered_per_s: float
    goodput_per_s: float
    refused: int  # They got 429 or 503, with Retry-After.
    late: int  # Their clients gave up.
    failed: int
    answer_p99_ms: float | None
    refusal_p99_ms: float | None
    loaded: float  # The share of the decoder's prompt tokens that came from the prefiller.
    proxy_peak_mib: float
    # These two say how many CPU cores each kept busy.
    proxy_cores: float
    client_cores: float


class _Reply(NamedTuple):
    kind: str  # "answered", or a field of LoadRow.
    seconds: float
    ended: float


def run(device: str, repeat: int, output: Output) -> int:
    """Measure and print. Return 1 if a request failed. A missed target is only reported."""
    workload = WORKLOADS[device]
    output.progress("Starting the engines.")
    cores = sorted(os.sched_getaffinity(0))
    # The clients and the proxy get cores of their own. Otherwise sending ten times the requests
    # would itself slow the engines down. A process inherits the cores of its parent.
    own_cores = cores[: math.ceil(len(cores) * OWN_SHARE_OF_CORES)]
    with contextlib.ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, cores[len(own_cores) :] or cores)
        model = stack.enter_context(RandomModel(workload.config))
        engines = stack.enter_context(model.serving(*_engines(workload)))
        os.sched_setaffinity(0, own_cores)
        rows = list(_measure(model, engines, workload, repeat * SECONDS_PER_REPEAT, output))
    output.results(rows, _table(rows, describe_hardware(device)))
    return 1 if any(row.failed for row in rows) else 0


def _engines(workload: Workload) -> list[ServerSpec]:
    tokens = 2 * workload.max_requests * (PROMPT_TOKENS + ANSWER_TOKENS.stop)
    cache_bytes = tokens * kv_bytes_per_token(workload.config)
    flags = [*workload.flags, "--max-model-len=2048"]
    roles = "kv_producer", "kv_consumer"
    return [ServerSpec(cache_bytes, "kvconn", role, flags=flags) for role in roles]


def _measure(
    model: RandomModel,
    engines: Sequence[Server],
    workload: Workload,
    seconds: float,
    output: Output,
) -> Iterator[LoadRow]:
    limit = f"--max-requests={workload.max_requests}"
    with _proxy(model, engines, limit) as proxy:
        clients = _Clients(model, workload, proxy, seconds)
        run_loop(clients.measure_capacity())  # This first run only warms the engines up.
        capacity = run_loop(clients.measure_capacity())
        output.progress(f"The engines answer {capacity:.1f} requests a second.")
        for load in LOADS:
            yield clients.offer("with a limit", load, capacity, engines[-1])

    limit = f"--max-total-body={workload.max_requests * LARGE_BODY}"
    with _proxy(model, engines, limit) as proxy:
        clients = _Clients(model, workload, proxy, seconds, padding=LARGE_BODY)
        yield clients.offer("large bodies", LOADS[-1], capacity, engines[-1])

    # This comes last, because it leaves the engines with a long queue.
    with _proxy(model, engines) as proxy:
        clients = _Clients(model, workload, proxy, seconds)
        yield clients.offer("default limit", LOADS[-1], capacity, engines[-1])


@contextlib.contextmanager
def _proxy(model: RandomModel, engines: Sequence[Server], *flags: str) -> Iterator[ModuleServer]:
    prefiller, decoder = engines
    arguments = ["kvconn", "proxy", f"--prefill={prefiller.url}", f"--decode={decoder.url}", *flags]
    proxy = ModuleServer(arguments, model.folder / "proxy.log", os.environ)
    try:
        proxy.wait_ready()
        yield proxy
    finally:
        stop_servers([proxy])


class _Clients:
    """The clients of one proxy. One event loop at a time owns them."""

    def __init__(
        self,
        model: RandomModel,
        workload: Workload,
        proxy: ModuleServer,
        seconds: float,
        padding: int = 0,
    ) -> None:
        self._model = model
        self._workload = workload
        self._proxy = proxy
        self._seconds = seconds
        self._padding = b'"%s"' % (b"x" * padding)  # vLLM ignores a field that it does not know.
        self._peak_bytes = 0

    async def measure_capacity(self) -> float:
        """Return the answers a second when each of `max_requests` clients asks again at once."""
        began = time.monotonic()
        replies: list[_Reply] = []

        async def keep_asking(session: aiohttp.ClientSession) -> None:
            while time.monotonic() < began + self._seconds:
                replies.append(await self._ask(session, patience=None))

        async with _session() as session:
            clients = [keep_asking(session) for _ in range(self._workload.max_requests)]
            await asyncio.gather(*clients)
        answered = _seconds_of(replies, "answered")
        if not answered:
            raise ValueError(f"no request was answered:\n{self._proxy.log_tail()}")
        return len(answered) / (time.monotonic() - began)

    def offer(self, name: str, load: float, capacity: float, decoder: Server) -> LoadRow:
        """Send requests at `load` times the capacity, and describe what became of them."""
        patience = PATIENCE * self._workload.max_requests / capacity
        loaded_before = decoder.loaded_tokens()
        prompts_before = decoder.metric("prompt_tokens_total")
        proxy_cpu_before = cpu_seconds(self._proxy.process.pid)
        client_cpu_before = time.process_time()
        # Goodput counts from when the first clients could have given up, and queues are steady.
        start = time.monotonic() + patience
        stop = start + self._seconds
        replies = run_loop(self._arrive(load * capacity, stop, patience))
        steady = [reply for reply in replies if start <= reply.ended < stop]
        prompt_tokens = decoder.metric("prompt_tokens_total") - prompts_before
        seconds = patience + self._seconds
        return LoadRow(
            run=name,
            load=load,
            offered_per_s=len(replies) / seconds,
            goodput_per_s=len(_seconds_of(steady, "answered")) / self._seconds,
            refused=len(_seconds_of(replies, "refused")),
            late=len(_seconds_of(replies, "late")),
            failed=len(_seconds_of(replies, "failed")),
            answer_p99_ms=_p99_ms(_seconds_of(replies, "answered")),
            refusal_p99_ms=_p99_ms(_seconds_of(replies, "refused")),
            loaded=(decoder.loaded_tokens() - loaded_before) / max(prompt_tokens, 1),
            proxy_peak_mib=self._peak_bytes / MIB,
            proxy_cores=(cpu_seconds(self._proxy.process.pid) - proxy_cpu_before) / seconds,
            client_cores=(time.process_time() - client_cpu_before) / seconds,
        )

    async def _arrive(self, rate: float, stop: float, patience: float) -> list[_Reply]:
        watcher = asyncio.create_task(self._watch_memory())
        requests = []
        async with _session() as session:
            arrival = time.monotonic()
            while arrival < stop:
                await asyncio.sleep(arrival - time.monotonic())
                requests.append(asyncio.create_task(self._ask(session, patience)))
                arrival += random.expovariate(rate)
            replies = await asyncio.gather(*requests)
        watcher.cancel()
        return replies

    async def _watch_memory(self) -> None:
        self._peak_bytes = 0
        while True:
            self._peak_bytes = max(self._peak_bytes, resident_bytes(self._proxy.process.pid))
            await asyncio.sleep(SAMPLE_SECONDS)

    async def _ask(self, session: aiohttp.ClientSession, patience: float | None) -> _Reply:
        began = time.monotonic()
        try:
            async with asyncio.timeout(patience):
                kind = await self._complete(session)
        except TimeoutError:
            kind = "late"
        except (aiohttp.ClientError, OSError):
            kind = "failed"
        ended = time.monotonic()
        return _Reply(kind, ended - began, ended)

    async def _complete(self, session: aiohttp.ClientSession) -> str:
        tokens = random.choice(ANSWER_TOKENS)
        fields = {
            "model": MODEL_NAME,
            "prompt": self._model.random_prompt(PROMPT_TOKENS),
            "max_tokens": tokens,
            "ignore_eos": True,
        }
        body = b'{"padding":%s,%s' % (self._padding, json.dumps(fields).encode()[1:])
        url = self._proxy.url + COMPLETIONS
        async with session.post(url, data=body, headers=JSON_HEADERS) as reply:
            answer = await reply.json()
        if reply.status in REFUSALS and "Retry-After" in reply.headers:
            return "refused"
        is_whole = reply.status == 200 and answer["usage"]["completion_tokens"] == tokens
        return "answered" if is_whole else "failed"


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


def _seconds_of(replies: Sequence[_Reply], kind: str) -> list[float]:
    return [reply.seconds for reply in replies if reply.kind == kind]


def _p99_ms(seconds: Sequence[float]) -> float | None:
    if len(seconds) < 2:
        return None
    return statistics.quantiles(seconds, n=100, method="inclusive")[98] * 1e3


def _table(rows: Sequence[LoadRow], hardware: str) -> str:
    line = "{:<15}{:>5}{:>11}{:>11}{:>9}{:>7}{:>8}{:>12}{:>13}{:>8}{:>11}{:>11}{:>12}"
    counts = "offered/s", "goodput/s", "refused", "late", "failed"
    costs = "proxy MiB", "proxy CPU", "client CPU"
    headings = "run", "load", *counts, "answer p99", "refusal p99", "loaded", *costs
    lines = [hardware, "", line.format(*headings)]
    for row in rows:
        rates = [f"{rate:.1f}" for rate in (row.offered_per_s, row.goodput_per_s)]
        p99s = row.answer_p99_ms, row.refusal_p99_ms
        times = ["-" if ms is None else f"{ms:.0f} ms" for ms in p99s]
        cells = [row.run, f"{row.load:g}x", *rates, row.refused, row.late, row.failed, *times]
        cells += [f"{row.loaded:.0%}", f"{row.proxy_peak_mib:.0f}"]
        lines.append(line.format(*cells, f"{row.proxy_cores:.2f}", f"{row.client_cores:.2f}"))

    goodputs = [row.goodput_per_s for row in rows[: len(LOADS)]]
    share = goodputs[-1] / max(goodputs) if any(goodputs) else 0
    verdict = "met" if share >= TARGET else "MISSED"
    summary = f"At {LOADS[-1]:g}x, goodput is {share:.0%} of its peak."
    lines += ["", f"{summary} The target of {TARGET:.0%} is {verdict}."]
    return "\n".join(lines)
