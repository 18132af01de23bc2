"""`kvconn bench --engines handoff`, with a small model."""

import contextlib

import pytest

from kvconn.cli import vllm_process
from kvconn.cli.bench import vllm_handoff, vllm_servers
from kvconn.cli.bench.report import Output
from tests.helpers.vllm import servers

pytestmark = pytest.mark.engine

SMALL_MODEL = vllm_servers.LLAMA_8B | {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 512,
    "max_position_embeddings": 2048,
}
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
        vllm_process.Server.__init__(self, model, log, flags, servers.ENVIRONMENT | env)


def test_the_hand_off_benchmark_counts_only_real_loads(monkeypatch):
    for name, value in SMALL_RUN.items():
        monkeypatch.setattr(vllm_handoff, name, value)
    monkeypatch.setattr(vllm_servers, "Server", BenchServer)
    kept_flags = vllm_servers.FLAGS[:2]  # The others are limits, which the tests' flags replace.
    flags = [*kept_flags, *servers.FLAGS, "--enforce-eager"]
    monkeypatch.setattr(vllm_servers, "FLAGS", flags)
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
