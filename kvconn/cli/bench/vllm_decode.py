"""`kvconn bench --engines decode`: what saving generated tokens costs a full batch.

Two servers share the GPU and take turns: one with no connector, and one with kvconn and a store.
Each client asks for two answers in a row, which together have the same length for every client. So
the batch stays full, while requests end all through a round.
"""

import random
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from kvconn.cli.bench.report import Output
from kvconn.cli.bench.shapes import LLAMA_8B
from kvconn.cli.bench.vllm_servers import (
    KVCONN,
    NO_CONNECTOR,
    RandomModel,
    ServerSpec,
    TargetRow,
    reset_after_saves,
    run_at_once,
    take_turns,
    targets_table,
)
from kvconn.cli.vllm_process import Server
from kvconn.store.keys import TAIL_STEP

TARGET_SHARE = 0.98
LEAST_SAVED = 0.9  # A run that saves less is fast for the wrong reason.
CHECKED_ANSWERS = 16  # A round's last answers are sent back, to see whether they were saved.


class Workload(NamedTuple):
    config: Mapping[str, Any]
    clients: int
    prompt_tokens: range
    answer_tokens: int  # Those of a client's two answers together.
    rounds: int
    cache_bytes: int
    store_bytes: int


# A round saves about twice what the store holds, so saves have to evict.
WORKLOAD = Workload(
    LLAMA_8B,
    clients=256,
    prompt_tokens=range(16, 144),
    answer_tokens=640,
    rounds=4,
    cache_bytes=20 << 30,
    store_bytes=16 << 30,
)


class DecodeRow(NamedTuple):
    connector: str
    tokens_per_s: float  # Of generated tokens.
    of_none: float  # That speed as a fraction of the speed with no connector.
    saved: float  # The fraction of the checked tokens that could be loaded, of those that can be.


class _Round(NamedTuple):
    tokens_per_s: float
    saved: float


def run(output: Output) -> int:
    with RandomModel(WORKLOAD.config) as model:
        rows = measure(model, WORKLOAD, output)
    targets = judge(rows)
    output.results([*rows, *targets], f"{table(rows)}\n\n{targets_table(targets)}")
    return 0


def measure(model: RandomModel, workload: Workload, output: Output) -> list[DecodeRow]:
    model.require_room(workload.store_bytes)
    plain = ServerSpec(workload.cache_bytes, flags=[f"--max-num-seqs={workload.clients}"])
    options = {"store": f"file://{model.folder}", "store_size": workload.store_bytes}
    specs = [plain, plain._replace(connector=KVCONN, options=options)]

    output.progress("Starting two vLLM servers, which takes a few minutes.")
    with model.serving(*map(model.with_shared_weights, specs)) as started:
        servers = dict(zip((NO_CONNECTOR, KVCONN), started, strict=True))
        output.progress("Timing answers.")
        time_round = partial(_time_round, workload)
        rounds = take_turns(time_round, model, servers, workload.rounds, warm_up=1)
    return [_row(name, rounds[name], rounds[NO_CONNECTOR]) for name in servers]


def _time_round(workload: Workload, model: RandomModel, server: Server) -> _Round:
    lengths = random.Random(0)  # Every round has the same lengths, and new tokens.
    total = workload.answer_tokens
    first_answers = sorted(
        lengths.randint(total // 5, total - total // 5) for _ in range(workload.clients)
    )
    calls = []
    for first_answer in first_answers:
        prompts = [model.random_prompt(lengths.choice(workload.prompt_tokens)) for _ in range(2)]
        calls.append(partial(_ask_in_turn, server, prompts, [first_answer, total - first_answer]))
    histories, seconds = run_at_once(calls, workload.clients)

    # The store evicts by the time of arrival, and these clients' second requests came last.
    checked = histories[-CHECKED_ANSWERS:]
    reset_after_saves(server)
    loaded_before = server.loaded_tokens()
    for history in checked:
        server.complete(history, 1)
    reset_after_saves(server)
    loaded = server.loaded_tokens() - loaded_before
    loadable = sum((len(history) - 1) // TAIL_STEP * TAIL_STEP for history in checked)
    return _Round(workload.clients * total / seconds, loaded / loadable)


def _ask_in_turn(
    server: Server, prompts: Sequence[list[int]], answer_tokens: Sequence[int]
) -> list[int]:
    """Have each prompt answered, and return the last one with its answer."""
    for prompt, tokens in zip(prompts, answer_tokens, strict=True):
        reply = server.complete(prompt, tokens)
    return [*prompts[-1], *reply["choices"][0]["token_ids"]]


def _row(name: str, rounds: Sequence[_Round], baseline_rounds: Sequence[_Round]) -> DecodeRow:
    pairs = zip(rounds, baseline_rounds, strict=True)
    return DecodeRow(
        connector=name,
        tokens_per_s=statistics.median(each.tokens_per_s for each in rounds),
        of_none=statistics.median(ours.tokens_per_s / none.tokens_per_s for ours, none in pairs),
        saved=statistics.mean(each.saved for each in rounds),
    )


def judge(rows: Sequence[DecodeRow]) -> list[TargetRow]:
    (ours,) = (row for row in rows if row.connector == KVCONN)
    target = f"{TARGET_SHARE:.0%} of decode throughput while saving"
    measured = f"{ours.of_none:.1%}, with {ours.saved:.0%} saved"
    return [TargetRow(target, measured, ours.of_none >= TARGET_SHARE and ours.saved >= LEAST_SAVED)]


def table(rows: Sequence[DecodeRow]) -> str:
    headings = "{:<21}{:>14}{:>9}{:>7}".format("connector", "decode tok/s", "of none", "saved")
    line = "{:<21}{:>14,.0f}{:>9.1%}{:>7.0%}"
    return "\n".join([headings, *(line.format(*row) for row in rows)])
