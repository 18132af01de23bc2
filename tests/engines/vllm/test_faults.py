"""Running engines under what routers and operators do to them."""

import base64
import os
import re
import signal
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from kvconn.cli.vllm_process import free_port
from tests.helpers.models import make_model, random_prompt
from tests.helpers.peers import until
from tests.helpers.vllm.fleets import settle
from tests.helpers.vllm.pairs import Pair
from tests.helpers.vllm.servers import FIXED_CACHE, GPU, Server

pytestmark = pytest.mark.engine
cpu_only = pytest.mark.skipif(GPU, reason="the same on any device")


class Site(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.reference = folder, make_model("llama", folder / "model", GPU)

    def start(self, name, role, flags=FIXED_CACHE, env=None, **transfer):
        env = {"VLLM_SERVER_DEV_MODE": "1", **(env or {})}
        log, flags = self.folder / f"{name}.log", [*flags, *["--enable-sleep-mode"] * GPU]
        server = Server(self.folder / "model", log, role, flags, env, **transfer)
        self.callback(server.stop)
        return server

    def pair(self, prefiller, decoder):
        return Pair(self.reference, prefiller.wait_ready(), decoder.wait_ready())


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture(scope="module")
def running(site):
    """Under vLLM's default policy, where a load that fails is an HTTP error."""
    return site.pair(site.start("prefiller", "kv_producer"), site.start("decoder", "kv_consumer"))


@pytest.fixture
def pair(running):
    yield running
    running.wait_free()


@pytest.mark.parametrize(("prompts", "samples"), [(1, 3), (3, 1), (2, 2)])
def test_several_prompts_and_samples(pair, prompts, samples):
    batch = [random_prompt(20 + 70 * i, (prompts, samples)) for i in range(prompts)]
    # Sampling, since vLLM allows only one greedy sample; this cold, it takes the best token.
    extra = {"n": samples, "temperature": 0.01 * (samples > 1), "top_k": 1}
    before = pair.decoder.loaded_tokens()
    params = pair.prefiller.prefill(batch, **extra)
    reply = pair.decoder.complete(batch, 12, kv_transfer_params=params, **extra)
    assert len(reply["choices"]) == prompts * samples
    for choice in reply["choices"]:
        pair.judge(batch[choice["index"] // samples], choice["token_ids"])
    until(lambda: pair.decoder.loaded_tokens() - before >= sum(len(p) - 1 for p in batch))


def test_a_rejected_call_frees_all_of_its_prompts(pair):
    batch = [random_prompt(40, f"rejected {i}") for i in range(3)]
    params = pair.prefiller.prefill(batch)
    until(pair.prefiller.holds_blocks)
    with pytest.raises(urllib.error.HTTPError, match="404"):
        pair.decoder.complete(batch, 1, kv_transfer_params=params, model="another")


def test_a_ticket_of_another_version_is_a_miss(pair):
    params = pair.prefiller.prefill(prompt := random_prompt(40, "version"))
    later = b"\2" + base64.urlsafe_b64decode(params["kvconn_ticket"])[1:]
    pair.decode(prompt, params | {"kvconn_ticket": base64.urlsafe_b64encode(later).decode()}, 0)
    assert "has version 2, and this kvconn speaks 1" in pair.decoder.log.read_text()
    pair.decoder.decode(prompt, params)


def test_sleep_and_wake(pair):
    for sleeper in pair.prefiller, pair.decoder:
        pair.hand_off(random_prompt(90, f"before {sleeper.url}"))
        sleeper.call("/sleep?level=1", {})
        assert "true" in sleeper.call("/is_sleeping")
        sleeper.call("/wake_up", {})
        pair.hand_off(random_prompt(90, f"after {sleeper.url}"))


@cpu_only
def test_other_weights_under_the_same_path_are_a_miss(site, pair, tmp_path):
    (site.folder / "model").rename(tmp_path / "ours")
    try:
        make_model("llama", site.folder / "model", seed=1)
        other = site.start("other", "kv_producer").wait_ready()
    finally:
        (site.folder / "model").rename(tmp_path / "theirs")
        (tmp_path / "ours").rename(site.folder / "model")
    pair.decode(prompt := random_prompt(60, "weights"), other.prefill(prompt), 0)
    assert "runs another model: weights is" in pair.decoder.log.read_text()
    until(lambda: not other.holds_blocks())
    other.stop()


@cpu_only
def test_a_prefiller_that_is_killed_and_restarted_on_the_same_ports(site, pair):
    port = free_port()
    same = {"kv_connector_extra_config": {"ports": f"{port}-{port + 3}", "backend": "tcp"}}
    first = site.pair(site.start("first", "kv_producer", **same), pair.decoder)
    first.hand_off(random_prompt(60, "first"))
    stale = first.prefiller.prefill(prompt := random_prompt(60, "stale"))
    first.prefiller.stop()
    second = site.pair(site.start("second", "kv_producer", **same), pair.decoder)
    second.hand_off(random_prompt(60, "second"))
    second.decode(prompt, stale, 0)
    second.prefiller.stop()


@cpu_only
def test_engines_shut_down_with_transfers_in_flight(site, running):
    flags = [*FIXED_CACHE, "--shutdown-timeout=60"]
    pair = site.pair(
        site.start("lender", "kv_producer", [*flags, "--distributed-executor-backend=mp"]),
        site.start("loader", "kv_consumer", flags, kv_load_failure_policy="recompute"),
    )
    pair.hand_off(random_prompt(60, "connected"))
    params = pair.prefiller.prefill(prompt := random_prompt(60, "in flight"))
    with ThreadPoolExecutor() as pool, pair.prefiller.worker_frozen():
        request = pool.submit(pair.decoder.decode, prompt, params)
        until(pair.decoder.holds_blocks)
        os.kill(pair.decoder.process.pid, signal.SIGTERM)
        pair.judge(prompt, request.result())
        assert pair.decoder.process.wait(30) == 0

    params = pair.prefiller.prefill(prompt := random_prompt(60, "held"))
    os.kill(pair.prefiller.process.pid, signal.SIGTERM)
    until(lambda: "mode=drain" in pair.prefiller.log.read_text())
    running.decode(prompt, params, 59)
    assert pair.prefiller.process.wait(30) == 0
    for server in pair.prefiller, pair.decoder:
        log = server.log.read_text()
        assert "starting resource teardown" in log and "force killing" not in log
        assert not re.search(r'File ".*/kvconn/(engines|loading|backends)/', log)


@cpu_only
@pytest.mark.parametrize("other", ["kvconn", "NixlConnector"])
def test_a_store_beside_a_hand_off_in_a_multi_connector(site, other, tmp_path):
    def start(role):
        stored = {"kv_connector": "kvconn", "kv_role": "kv_consumer"}
        stored["kv_connector_extra_config"] = {"store": f"file://{tmp_path}"}
        children = [{"kv_connector": other, "kv_role": role}, stored]
        env = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()), "UCX_NET_DEVICES": "lo"}
        return site.start(
            *(
                f"multi {role}",
                role,
                FIXED_CACHE,
                env | {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"},
            ),
            kv_connector="MultiConnector",
            kv_connector_extra_config={"connectors": children},
            kv_load_failure_policy="recompute",
        )

    pair, prompt = site.pair(start("kv_producer"), start("kv_consumer")), random_prompt(300, other)
    pair.hand_off(prompt, loads=299 if other == "kvconn" else 300)
    pair.wait_free()
    settle(pair.decoder)
    pair.decode(prompt, None, 288)
    assert "kvconn: computing" not in pair.decoder.log.read_text()
    assert pair.decoder.metric("kvconn_hit_tokens_total", 'source="store"') == 288
    pair.stop()
