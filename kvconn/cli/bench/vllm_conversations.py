"""`kvconn bench --engines conversations`: many turns, with histories that the GPU cannot hold.

One server for each connector shares the GPU, and they take turns. In a round, every conversation
sends its history and a new question. By its next turn, the others have pushed that history out of
the GPU's cache, so a server must load it or compute it again.
"""

import http.client
import importlib.util
import json
import random
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

from kvconn.cli.bench.client.timing import CACHED_TOKENS, LOADED_TOKENS, Meter, request_body
from kvconn.cli.bench.report import Output
from kvconn.cli.bench.shapes import LLAMA_8B, kv_bytes_per_token
from kvconn.cli.bench.vllm_servers import (
    KVCONN,
    NO_CONNECTOR,
    ModuleServer,
    RandomModel,
    ServerSpec,
    TargetRow,
    reset_after_saves,
    run_at_once,
    stop_servers,
    targets_table,
)
from kvconn.cli.vllm_process import CALL_SECONDS, ENVIRONMENT, Server, ServerProcess, free_port
from kvconn.net.sockets import LOOPBACK
from kvconn.proxy.apis import COMPLETIONS

OFFLOADING = "OffloadingConnector"
LMCACHE = "LMCache"
CONNECTORS = (NO_CONNECTOR, KVCONN, OFFLOADING)  # LMCache joins them if it is installed.

HISTORIES_PER_CACHE = 4  # In the middle round, the histories are this many times the GPU's cache.
STORE_PER_CACHE = 7  # A store has room for the last round's histories, and their unfinished chunks.
TIMED_ROUNDS = 3  # They follow the first round, which has no history.
MOST_COMPUTED_AGAIN = 0.05
LMCACHE_WAIT_SECONDS = 60  # By default, its connector waits five minutes for a server that is gone.


class Workload(NamedTuple):
    """The conversations' sizes. Each length is a mean, in tokens."""

    config: Mapping[str, Any]
    conversations: int
    at_once: int
    history: int  # That of the middle round.
    question: int
    answer: int

    @property
    def cache_bytes(self) -> int:
        tokens = self.conversations * self.history // HISTORIES_PER_CACHE
        return tokens * kv_bytes_per_token(self.config)

    @property
    def first_prompt(self) -> int:
        return self.history - self.answer - TIMED_ROUNDS // 2 * (self.question + self.answer)


WORKLOAD = Workload(LLAMA_8B, conversations=64, at_once=8, history=2048, question=70, answer=130)


class ConversationsRow(NamedTuple):
    connector: str
    first_token_ms: float  # The median.
    first_token_p90_ms: float
    tokens_per_s: float  # Of generated tokens.
    computed_again: float  # This and the next are fractions of the histories' tokens.
    loaded: float


class _Turn(NamedTuple):
    first_token_seconds: float
    answer: list[int]


class _Round(NamedTuple):
    turns: list[_Turn]
    seconds: float
    history_tokens: int
    cached_tokens: float  # vLLM's own cache had these.
    loaded_tokens: float


class _Conversations:
    """One server's conversations. The main thread owns it.

    Their lengths differ from each other, so that turns do not run in step and do not end with a
    block. Every server gets the same lengths.
    """

    def __init__(self, model: RandomModel, server: Server, workload: Workload) -> None:
        self._model = model
        self._server = server
        self._workload = workload
        self._lengths = random.Random(0)
        self._histories: list[list[int]] = [[] for _ in range(workload.conversations)]

    def run_round(self) -> _Round:
        """Take every conversation one turn further."""
        workload = self._workload
        history_tokens = sum(map(len, self._histories))
        new_tokens = workload.question if history_tokens else workload.first_prompt
        calls = []
        for history in self._histories:
            history += self._model.random_prompt(self._near(new_tokens, workload.question // 2))
            answer_tokens = self._near(workload.answer, workload.answer // 2)
            fields = json.loads(request_body(history, answer_tokens)) | {"return_token_ids": True}
            body = json.dumps(fields).encode()
            calls.append(partial(_time_turn, self._server, body, answer_tokens))

        meter = Meter(self._server)
        turns, seconds = run_at_once(calls, workload.at_once)
        counts = meter.take(finished=len(turns))
        for history, turn in zip(self._histories, turns, strict=True):
            history += turn.answer
        return _Round(turns, seconds, history_tokens, counts[CACHED_TOKENS], counts[LOADED_TOKENS])

    def _near(self, tokens: int, spread: int) -> int:
        return self._lengths.randint(tokens - spread, tokens + spread)


def _time_turn(server: Server, body: bytes, answer_tokens: int) -> _Turn:
    """Send a streamed request, and read its whole answer."""
    answer: list[int] = []
    first_token_seconds = 0.0
    address = server.url.removeprefix("http://")
    with closing(http.client.HTTPConnection(address, timeout=CALL_SECONDS)) as connection:
        began = time.perf_counter()
        connection.request("POST", COMPLETIONS, body, {"Content-Type": "application/json"})
        for line in connection.getresponse():
            if not answer:
                first_token_seconds = time.perf_counter() - began
            if line.startswith(b"data: {"):
                for choice in json.loads(line.removeprefix(b"data: ")).get("choices", ()):
                    answer += choice["token_ids"]
    if len(answer) != answer_tokens:
        message = f"an answer has {len(answer)} of its {answer_tokens} tokens"
        raise ValueError(f"{message}:\n{server.log_tail()}")
    return _Turn(first_token_seconds, answer)


def run(output: Output) -> int:
    with RandomModel(WORKLOAD.config) as model:
        rows = measure(model, WORKLOAD, output)
    targets = judge(rows)
    output.results([*rows, *targets], f"{table(rows)}\n\n{targets_table(targets)}")
    return 0


def measure(model: RandomModel, workload: Workload, output: Output) -> list[ConversationsRow]:
    model.require_room(2 * STORE_PER_CACHE * workload.cache_bytes)  # Two stores are in tmpfs.
    output.progress("Starting the vLLM servers, which takes a few minutes.")
    with _serving(model, workload, output) as servers:
        users = {name: _Conversations(model, servers[name], workload) for name in servers}
        rounds: dict[str, list[_Round]] = {name: [] for name in servers}
        for number in range(1 + TIMED_ROUNDS):
            output.progress(f"Round {number + 1} of {1 + TIMED_ROUNDS}.")
            for name, conversations in users.items():
                rounds[name].append(conversations.run_round())
    return [_row(name, rounds[name][1:]) for name in rounds]


@contextmanager
def _serving(model: RandomModel, workload: Workload, output: Output) -> Iterator[dict[str, Server]]:
    """Start all servers side by side. If LMCache fails here, the others go on without it."""
    store_bytes = STORE_PER_CACHE * workload.cache_bytes
    plain = ServerSpec(workload.cache_bytes, flags=[f"--max-model-len={2 * workload.history}"])
    specs = {name: _with_connector(plain, name, model, store_bytes) for name in CONNECTORS}
    processes: list[ServerProcess] = []
    try:
        if importlib.util.find_spec("lmcache"):
            cache_server = _start_lmcache(model, store_bytes)
            processes.append(cache_server)
            specs[LMCACHE] = _with_lmcache(plain, cache_server.port)
        servers = {}
        for name, spec in specs.items():
            log = model.folder / f"{name}.log"
            servers[name] = model.start(model.with_shared_weights(spec), log)
            processes.append(servers[name])
        for name in CONNECTORS:
            _warm_up(servers[name], model.random_prompt(workload.history))
        try:
            if LMCACHE in servers:
                _warm_up(servers[LMCACHE], model.random_prompt(workload.history))
        except (OSError, ValueError):  # A release of LMCache suits only some versions of vLLM.
            output.progress(f"{LMCACHE} failed, and is left out:\n{servers[LMCACHE].log_tail()}")
            del servers[LMCACHE]
        yield servers
    finally:
        stop_servers(processes)


def _warm_up(server: Server, prompt: Sequence[int]) -> None:
    """Wait for a server, and have its connector save and load once, which may compile kernels."""
    server.wait_ready()
    for _ in range(2):
        server.complete(prompt, 2)
        reset_after_saves(server)


def _with_connector(
    plain: ServerSpec, name: str, model: RandomModel, store_bytes: int
) -> ServerSpec:
    """Every connector gets the same host memory, and is asked to save generated tokens."""
    if name == KVCONN:
        options = {"store": f"file://{model.folder}", "store_size": store_bytes}
    elif name == OFFLOADING:
        options = {"cpu_bytes_to_use": store_bytes, "offload_prompt_only": False}
    else:
        return plain
    return plain._replace(connector=name, options=options)


def _with_lmcache(plain: ServerSpec, port: int) -> ServerSpec:
    options = {
        "lmcache.mp.host": f"tcp://{LOOPBACK}",
        "lmcache.mp.port": port,
        "lmcache.mp.mq_timeout": LMCACHE_WAIT_SECONDS,
        "lmcache.mp.save_decode_cache": True,
    }
    return plain._replace(connector="LMCacheMPConnector", options=options)


def _start_lmcache(model: RandomModel, store_bytes: int) -> ModuleServer:
    """Start the process that holds LMCache's memory. Its connector waits for it."""
    arguments = [
        "lmcache.v1.multiprocess.http_server",
        f"--l1-size-gb={store_bytes / 2**30}",
        "--no-l1-use-lazy",  # Its memory is then ready before any timing, like the others'.
        "--eviction-policy=LRU",
        "--supported-transfer-mode=auto",  # An engine on a CPU needs the second of the two modes.
        f"--http-host={LOOPBACK}",
        f"--http-port={free_port()}",
        "--disable-observability",
    ]
    return ModuleServer(arguments, model.folder / "lmcache-server.log", ENVIRONMENT)


def _row(name: str, rounds: Sequence[_Round]) -> ConversationsRow:
    turns = [turn for each in rounds for turn in each.turns]
    first_tokens_ms = [turn.first_token_seconds * 1e3 for turn in turns]
    generated = sum(len(turn.answer) for turn in turns)
    history = sum(each.history_tokens for each in rounds)
    cached = sum(each.cached_tokens for each in rounds)
    loaded = sum(each.loaded_tokens for each in rounds)
    return ConversationsRow(
        connector=name,
        first_token_ms=statistics.median(first_tokens_ms),
        first_token_p90_ms=statistics.quantiles(first_tokens_ms, n=10)[-1],
        tokens_per_s=generated / sum(each.seconds for each in rounds),
        computed_again=(history - cached - loaded) / history,
        loaded=loaded / history,
    )


def judge(rows: Sequence[ConversationsRow]) -> list[TargetRow]:
    others = {row.connector: row for row in rows}
    ours = others.pop(KVCONN)
    targets = [
        TargetRow(
            f"under {MOST_COMPUTED_AGAIN:.0%} of the histories computed again",
            f"{ours.computed_again:.1%}",
            ours.computed_again < MOST_COMPUTED_AGAIN,
        )
    ]
    for name, theirs in others.items():
        sooner = TargetRow(
            f"first token ahead of {name}",
            f"{ours.first_token_ms:.1f} against {theirs.first_token_ms:.1f} ms",
            ours.first_token_ms < theirs.first_token_ms,
        )
        faster = TargetRow(
            f"throughput ahead of {name}",
            f"{ours.tokens_per_s:,.0f} against {theirs.tokens_per_s:,.0f} tok/s",
            ours.tokens_per_s > theirs.tokens_per_s,
        )
        targets += [sooner, faster]
    return targets


def table(rows: Sequence[ConversationsRow]) -> str:
    headings = "{:<21}{:>16}{:>9}{:>9}{:>16}{:>9}".format(
        "connector", "first token ms", "p90", "tok/s", "computed again", "loaded"
    )
    line = "{:<21}{:>16.1f}{:>9.1f}{:>9,.0f}{:>16.1%}{:>9.1%}"
    lines = [headings, *(line.format(*row) for row in rows)]
    if not any(row.connector == LMCACHE for row in rows):
        lines.append(f"{LMCACHE} was not measured.")
    return "\n".join(lines)
