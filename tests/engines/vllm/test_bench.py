"""`kvconn bench --engines handoff`, with a small model."""

import pytest

from kvconn.cli.bench.engines import handoff, site
from tests.helpers.vllm import servers

pytestmark = pytest.mark.engine

SMALL = site.LLAMA_8B | {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 512,
    "max_position_embeddings": 2048,
}


class Server(servers.Server):
    def __init__(self, model, log, flags, env):
        self._place, self._fresh = servers.contextlib.nullcontext, False
        servers.server.Server.__init__(self, model, log, flags, servers.ENVIRONMENT | env)


def test_the_hand_off_benchmark_counts_only_real_loads(monkeypatch):
    sizes = {"TOKENS": 129, "LONG_TOKENS": 513, "AT_ONCE": 3, "STREAMS": 2, "STREAM_TOKENS": 8}
    sizes |= {"ROUNDS": 1, "CACHE_BYTES": 64 << 20, "CONNECTORS": {"kvconn": ("kvconn", {})}}
    for name, value in sizes.items():
        monkeypatch.setattr(handoff, name, value)
    monkeypatch.setattr(site, "Server", Server)
    monkeypatch.setattr(site, "FLAGS", [*site.FLAGS[:2], *servers.FLAGS, "--enforce-eager"])
    first_tokens = handoff._first_tokens

    def also_without_tickets(name, pair, prompts, rounds, **extra):
        if len(prompts) > 1:
            with pytest.raises(ValueError, match="0 tokens of external"):
                first_tokens(name, pair._replace(prefiller=None), prompts, 1, 0)
        return first_tokens(name, pair, prompts, rounds, **extra)

    monkeypatch.setattr(handoff, "_first_tokens", also_without_tickets)
    with site.Site(SMALL) as place:
        rows = handoff.measure(place, 1, print)

    timed = [row[1:4] for row in rows if isinstance(row, handoff.FirstTokens)]
    assert timed == [(129, 1, 1), (129, 1, 10), (129, 3, 3), (513, 1, 1)]
    assert handoff.table(rows).splitlines()[-2].endswith("100.0%  100.0%")
