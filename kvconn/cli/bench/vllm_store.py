"""`kvconn bench --engines store`: what a store gives and costs in vLLM.

Three servers share the GPU and take turns: one with no connector, one with kvconn, and one with
vLLM's OffloadingConnector.
"""

import statistics
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from kvconn.cli.bench.report import Output
from kvconn.cli.bench.shapes import LLAMA_8B
from kvconn.cli.bench.vllm_servers import (
    NO_CONNECTOR,
    RandomModel,
    ServerSpec,
    reset_after_saves,
    run_at_once,
    take_turns,
    time_first_token,
)
from kvconn.cli.vllm_process import Server

TOKENS = 4096
CACHE_BYTES = 6 << 30
STORE_BYTES = 8 << 30  # One round of prefills fills it twice over, so saves have to evict.
TMPFS_BYTES = 2.5 * STORE_BYTES  # Both stores are in tmpfs.
ROUNDS = 5
ROUND_PROMPTS = 32
AT_ONCE = 8
CHECKED_PROMPTS = 8  # A round's last prompts are asked for again, to see whether they were saved.


class VllmStoreRow(NamedTuple):
    connector: str
    miss_ms: float  # This and the next are times to the first token.
    hit_ms: float
    hit_loaded: float  # The fraction of a hit's tokens that vLLM counts as loaded.
    prefill_tokens_per_s: float
    of_none: float  # The prefill speed as a fraction of that with no connector.
    saved: float  # The fraction of the checked prompts' tokens that had been saved.


class _MissAndHit(NamedTuple):
    miss_seconds: float
    hit_seconds: float
    loaded: float


class _PrefillRound(NamedTuple):
    tokens_per_s: float
    saved: float


def run(repeat: int, output: Output) -> int:
    with RandomModel(LLAMA_8B) as model:
        rows = measure(model, repeat, output)
    output.results(rows, table(rows))
    return 0


def measure(model: RandomModel, repeat: int, output: Output) -> list[VllmStoreRow]:
    model.require_room(TMPFS_BYTES)
    kvconn_options = {"store": f"file://{model.folder}", "store_size": STORE_BYTES}
    specs = [
        ServerSpec(CACHE_BYTES),
        ServerSpec(CACHE_BYTES, "kvconn", options=kvconn_options),
        ServerSpec(CACHE_BYTES, "OffloadingConnector", options={"cpu_bytes_to_use": STORE_BYTES}),
    ]
    names = [spec.connector or NO_CONNECTOR for spec in specs]

    output.progress("Starting three vLLM servers, which takes a few minutes.")
    with model.serving(*map(model.with_shared_weights, specs)) as started:
        servers = dict(zip(names, started, strict=True))
        output.progress("Timing first tokens.")
        first_tokens = take_turns(_time_miss_and_hit, model, servers, repeat, warm_up=2)
        output.progress("Timing prefills.")
        rounds = take_turns(_time_prefills, model, servers, ROUNDS, warm_up=1)
    return [_row(name, first_tokens[name], rounds[name], rounds[NO_CONNECTOR]) for name in names]


def _time_miss_and_hit(model: RandomModel, server: Server) -> _MissAndHit:
    """Time a new prompt, and then the same prompt once only the store can have it."""
    prompt = model.random_prompt(TOKENS + 1)
    miss_seconds = time_first_token(server, prompt)
    reset_after_saves(server)
    loaded_before = server.loaded_tokens()
    hit_seconds = time_first_token(server, prompt)
    reset_after_saves(server)
    loaded_tokens = server.loaded_tokens() - loaded_before
    return _MissAndHit(miss_seconds, hit_seconds, loaded_tokens / TOKENS)


def _time_prefills(model: RandomModel, server: Server) -> _PrefillRound:
    """Time a burst of new prompts, and then check that the saves kept up with it."""
    prompts = [model.random_prompt(TOKENS) for _ in range(ROUND_PROMPTS)]
    _, seconds = run_at_once([partial(server.complete, prompt, 1) for prompt in prompts], AT_ONCE)

    reset_after_saves(server)
    loaded_before = server.loaded_tokens()
    for prompt in prompts[-CHECKED_PROMPTS:]:
        server.complete([*prompt, 1], 1)  # With one more token, all of the prompt can be loaded.
    reset_after_saves(server)
    loaded_tokens = server.loaded_tokens() - loaded_before
    return _PrefillRound(
        tokens_per_s=ROUND_PROMPTS * TOKENS / seconds,
        saved=loaded_tokens / (CHECKED_PROMPTS * TOKENS),
    )


def _row(
    name: str,
    first_tokens: Sequence[_MissAndHit],
    rounds: Sequence[_PrefillRound],
    baseline_rounds: Sequence[_PrefillRound],
) -> VllmStoreRow:
    ratios = [
        ours.tokens_per_s / baseline.tokens_per_s
        for ours, baseline in zip(rounds, baseline_rounds, strict=True)
    ]
    return VllmStoreRow(
        connector=name,
        miss_ms=statistics.median(each.miss_seconds for each in first_tokens) * 1e3,
        hit_ms=statistics.median(each.hit_seconds for each in first_tokens) * 1e3,
        hit_loaded=statistics.mean(each.loaded for each in first_tokens),
        prefill_tokens_per_s=statistics.median(each.tokens_per_s for each in rounds),
        of_none=statistics.median(ratios),
        saved=statistics.mean(each.saved for each in rounds),
    )


def table(rows: Sequence[VllmStoreRow]) -> str:
    headings = "{:<21}{:>9}{:>9}{:>12}{:>15}{:>9}{:>7}".format(
        "connector", "miss ms", "hit ms", "hit loaded", "prefill tok/s", "of none", "saved"
    )
    line = "{:<21}{:>9.1f}{:>9.1f}{:>12.0%}{:>15,.0f}{:>9.1%}{:>7.0%}"
    return "\n".join([headings, *(line.format(*row) for row in rows)])
