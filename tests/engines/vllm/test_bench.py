"""The benchmarks that run vLLM, with a small model."""

import contextlib
import json
import os

import pytest

from kvconn import cli
from kvconn.cli import vllm_process
from kvconn.cli.bench import (
    command,
    overload,
    shapes,
    vllm_conversations,
    vllm_decode,
    vllm_handoff,
    vllm_servers,
)
from kvconn.cli.bench.client import deployment, parts, paths, settings
from kvconn.cli.bench.report import Output
from tests.helpers.models import VOCAB
from tests.helpers.peers import until
from tests.helpers.vllm import servers

pytestmark = pytest.mark.engine

SMALL_MODEL = shapes.TINY_LLAMA | {"torch_dtype": "bfloat16"}
SMALL_RUN = {
    "TOKENS": 129,
    "LONG_TOKENS": 513,
    "AT_ONCE": 3,
    "STREAMS": 2,
    "STREAM_TOKENS": 8,
    "ROUNDS": 1,
    "CACHE_BYTES": 64 << 20,
    "CONNECTORS": {"kvconn": vllm_handoff.CONNECTORS["kvconn"]},
}


class BenchServer(servers.Server):
    """A server that starts as the tests' servers do, but with the benchmark's own flags."""

    def __init__(self, model, log, flags, env):
        self._place = contextlib.nullcontext
        self._fresh = False
        self._with_triton = False
        vllm_process.Server.__init__(self, model, log, flags, servers.ENVIRONMENT | env)


@pytest.fixture(autouse=True)
def small_servers(monkeypatch):
    def start(model, log, flags, env):
        # A forked server has this process's path, and does not read PYTHONPATH.
        if "PYTHONPATH" in env:
            monkeypatch.syspath_prepend(env["PYTHONPATH"].split(os.pathsep)[0])
        return BenchServer(model, log, flags, env)

    monkeypatch.setattr(vllm_servers, "Server", start)
    kept_flags = vllm_servers.FLAGS[:2]  # The others are limits, which the tests' flags replace.
    flags = [*kept_flags, *servers.FLAGS, "--enforce-eager"]
    monkeypatch.setattr(vllm_servers, "FLAGS", flags)


def test_the_hand_off_benchmark_counts_only_real_loads(monkeypatch):
    for name, value in SMALL_RUN.items():
        monkeypatch.setattr(vllm_handoff, name, value)
    first_tokens = vllm_handoff._first_tokens

    def also_without_tickets(name, pair, prompts, **counts):
        if len(prompts) > 1:
            with pytest.raises(ValueError, match="0 tokens of external"):
                first_tokens(name, pair._replace(prefiller=None), prompts, rounds=1, warm_up=0)
        return first_tokens(name, pair, prompts, **counts)

    monkeypatch.setattr(vllm_handoff, "_first_tokens", also_without_tickets)
    with vllm_servers.RandomModel(SMALL_MODEL) as model:
        rows = vllm_handoff.measure(model, 1, Output())

    timed = [row for row in rows if isinstance(row, vllm_handoff.FirstTokenRow)]
    sizes = [(row.tokens, row.at_once, row.requests) for row in timed]
    assert sizes == [(129, 1, 1), (129, 1, 10), (129, 3, 3), (513, 1, 1)]
    no_connector_line = vllm_handoff.table(rows).splitlines()[-2]
    assert no_connector_line.endswith("100.0%  100.0%")


def run_in_vllm(monkeypatch, capsys, benchmark):
    """Run `kvconn bench --engines`, and return its rows by connector, and its targets by name."""
    monkeypatch.setattr(command, "_require_vllm_on_gpu", lambda flag, device: None)
    if servers.GPU:  # Its blocks would be longer than these answers, and a load must gain a block.
        monkeypatch.setattr(vllm_servers, "FLAGS", [*vllm_servers.FLAGS, "--block-size=16"])
    assert cli.main(["bench", f"--engines={benchmark}", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    by_connector = {row["connector"]: row for row in rows if "connector" in row}
    return by_connector, {row["target"]: row["met"] for row in rows if "target" in row}


def test_the_conversations_benchmark_counts_what_is_computed_again(monkeypatch, capsys):
    workload = vllm_conversations.Workload(
        shapes.TINY_LLAMA, conversations=12, at_once=2, history=256, question=20, answer=32
    )
    if servers.GPU:
        workload = workload._replace(config=SMALL_MODEL)
    else:  # vLLM's OffloadingConnector needs a GPU.
        monkeypatch.setattr(vllm_conversations, "CONNECTORS", ("none", "kvconn"))
    monkeypatch.setattr(vllm_conversations, "WORKLOAD", workload)
    # Each turn leaves two unfinished chunks, which are as long as these histories.
    monkeypatch.setattr(vllm_conversations, "STORE_PER_CACHE", 40)
    rows, targets = run_in_vllm(monkeypatch, capsys, "conversations")

    assert rows["none"]["computed_again"] > 0.95 and rows["none"]["loaded"] == 0
    # An answer is an eighth of a history, and the rounding of a last chunk a thirtieth.
    assert 0 < rows["kvconn"]["computed_again"] < 0.06
    assert rows["kvconn"]["loaded"] > 0.85
    assert all(0 < row["first_token_ms"] <= row["first_token_p90_ms"] for row in rows.values())
    assert {"first token ahead of none", "throughput ahead of none"} < targets.keys()


def test_the_decode_benchmark_checks_that_answers_were_saved(monkeypatch, capsys):
    workload = vllm_decode.Workload(
        SMALL_MODEL if servers.GPU else shapes.TINY_LLAMA,
        clients=4,
        prompt_tokens=range(16, 32),
        answer_tokens=80,
        rounds=1,
        cache_bytes=64 << 20,
        store_bytes=64 << 20,
    )
    monkeypatch.setattr(vllm_decode, "WORKLOAD", workload)
    rows, targets = run_in_vllm(monkeypatch, capsys, "decode")
    assert (rows["none"]["saved"], rows["kvconn"]["saved"]) == (0, 1)
    assert list(targets.values()) == [rows["kvconn"]["of_none"] >= 0.98]


def test_the_client_benchmark_survives_a_failed_path_and_voids_one_that_does_not_load(
    monkeypatch, tmp_path, capsys
):
    dtype = "bfloat16" if servers.GPU else "float32"
    monkeypatch.setitem(settings.MODELS, "llama", SMALL_MODEL | {"torch_dtype": dtype})
    monkeypatch.setattr(command, "_require_vllm_on_gpu", lambda flag, device: None)
    monkeypatch.setattr(deployment, "STEP_TOKENS", servers.CHUNK)
    monkeypatch.setattr(parts, "TYPICAL_TOKENS", 256)
    monkeypatch.setattr(parts, "STEADY_TOKENS", 128)
    # One router never starts. Another has a prefiller that gives no ticket.
    broken = paths.PATHS[paths.AUTO]._replace(router=(*paths.PROXY, "--hand-off=never"))
    monkeypatch.setitem(paths.PATHS, paths.AUTO, broken)
    no_tickets = paths.PATHS[paths.IN_TURN]._replace(engines=("plain", "shm-decoder"))
    monkeypatch.setitem(paths.PATHS, paths.IN_TURN, no_tickets)

    saved = tmp_path / "rows.json"
    flags = ["--part=tokens", "--part=second-turn", "--part=steady", "--link=shm", "--size=320"]
    assert cli.main(["bench", "--client", *flags, "--repeat=1", f"--save={saved}"]) == 1

    rows = json.loads(saved.read_text())
    times = {(row["part"], row["path"]): row for row in rows if "first_ms" in row}
    assert all(0 < row["first_ms"] <= row["second_ms"] for row in times.values())
    assert times["tokens", paths.AT_ONCE]["loaded"] > 0.99
    assert times["tokens", paths.IN_TURN]["loaded"] == 0
    assert times["tokens", paths.PLAIN]["cached"] == 0
    assert times["second-turn", paths.PLAIN]["cached"] > 0.8
    assert times["steady", paths.AT_ONCE]["loaded"] > 0.99
    assert len(times["steady", paths.AT_ONCE]["samples_ms"]) == parts.STEADY_REQUESTS_PER_REPEAT
    failed = [row["failed"] for row in rows if "failed" in row]
    assert failed == ["router-hand-off-auto-shm", "hand-off auto on shm"]
    assert capsys.readouterr().out.count("VOID: only 0% of the KV was loaded") == 1


@servers.cpu_only
def test_the_overload_benchmark_is_refused_past_its_limits(shared_pair, monkeypatch):
    monkeypatch.setattr(overload, "PROMPT_TOKENS", 64)
    monkeypatch.setattr(overload, "ANSWER_TOKENS", range(8, 24))
    monkeypatch.setattr(overload, "LOADS", (10,))
    monkeypatch.setattr(overload, "LARGE_BODY", 1 << 16)
    workload = overload.WORKLOADS["cpu"]._replace(max_requests=2)
    engines = [shared_pair.prefiller, shared_pair.decoder]
    with vllm_servers.RandomModel(workload.config | {"vocab_size": VOCAB}) as model:
        rows = list(overload._measure(model, engines, workload, 1, Output()))
    until(lambda: not any(engine.holds_blocks() for engine in engines), 60)

    limited, large, unlimited = rows
    assert not any(row.failed for row in rows)
    assert limited.refused
    assert limited.loaded > 0
    assert large.refused
    assert not unlimited.refused
    assert "of its peak" in overload._table(rows, "a CPU")
