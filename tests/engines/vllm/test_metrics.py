"""kvconn's series in real engines' /metrics and logs, and engines that join a proxy themselves."""

import json
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest

from kvconn.cli.vllm_process import Client, free_port
from tests.helpers.models import make_model, random_prompt
from tests.helpers.peers import until
from tests.helpers.vllm.pairs import Pair
from tests.helpers.vllm.servers import FIXED_CACHE, GPU, Server

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metrics")
    front = free_port()
    servers = []
    reference = make_model("llama", folder / "model", GPU)
    with ExitStack() as stack:
        for role in "kv_producer", "kv_consumer":
            port = free_port()
            options = {"lease": 2, "proxy": front, "url": f"localhost:{port}"}
            servers.append(
                server := Server(
                    folder / "model",
                    folder / role,
                    role,
                    [*FIXED_CACHE, f"--port={port}"],
                    env={"VLLM_LOG_STATS_INTERVAL": "1"},
                    kv_connector_extra_config=options,
                )
            )
            server.url = f"http://127.0.0.1:{port}"
            stack.callback(server.stop)
        pair = Pair(reference, *(server.wait_ready() for server in servers))
        pair.front = front
        yield pair


def count(server, name, label=""):
    with suppress(ValueError):
        return server.metric(f"kvconn_{name}", label)


def test_a_hand_off_is_counted(pair):
    prompt = random_prompt(100, "counted")
    config = pair.reference.config
    params = pair.prefiller.prefill(prompt)
    until(lambda: count(pair.prefiller, "leases") == 1)
    pair.decode(prompt, params, 100)
    width = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    backend = f'backend="{pair.case.backend}"'
    assert count(pair.decoder, "bytes_total", backend) == 100 * width * (2 if GPU else 4)
    assert count(pair.decoder, "seconds_count", backend) == 1
    assert 0 < count(pair.decoder, "wait_seconds_sum") < 5
    assert count(pair.decoder, "hit_tokens_total", 'source="peer"') == 100
    until(lambda: count(pair.prefiller, "leases") == 0)
    until(lambda: "hit_tokens peer=100" in pair.decoder.log.read_text(), 15)
    assert count(pair.prefiller, "leases_expired_total") == 0


def test_failures_are_counted_by_cause(pair):
    prompts = [random_prompt(40, f"failing {i}") for i in range(5)]
    late = pair.prefiller.prefill(prompts[0])
    until(lambda: count(pair.prefiller, "leases_expired_total") == 1)
    for prompt, (cause, params) in zip(
        prompts,
        [
            ("lease_over", late),
            ("no_ticket", {"do_remote_prefill": True}),
            ("bad_ticket", late | {"kvconn_ticket": "A" * 200}),
            ("secret", late | {"kvconn_ticket": late["kvconn_ticket"][:-8] + "A" * 8}),
            ("other_prompt", late),
        ],
        strict=True,
    ):
        pair.decode(prompt, params, 0)
        assert count(pair.decoder, "failures_total", f'cause="{cause}"') == 1, cause


def test_engines_join_a_proxy_that_starts_after_them(pair):
    command = [sys.executable, "-m", "kvconn", "proxy", f"--port={pair.front}"]
    proxy = Client(f"http://127.0.0.1:{pair.front}")

    def healthy():
        with suppress(OSError):
            return [kind["healthy"] for kind in json.loads(proxy.call("/health")).values()]

    with subprocess.Popen(command) as process:
        try:
            until(lambda: healthy() == [1, 1], 60)
            prompt = random_prompt(50, "joined")
            before = pair.decoder.loaded_tokens()
            pair.judge(prompt, proxy.complete(prompt, 12)["choices"][0]["token_ids"])
            until(lambda: pair.decoder.loaded_tokens() - before == 50)
        finally:
            process.kill()
