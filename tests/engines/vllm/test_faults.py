"""Running engines under what routers and operators do to them."""

import base64
import os
import re
import signal
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvconn.cli.vllm_process import free_port
from tests.helpers.models import make_model, random_prompt
from tests.helpers.peers import until
from tests.helpers.vllm.fleets import settle
from tests.helpers.vllm.servers import cpu_only

pytestmark = pytest.mark.engine


@pytest.fixture
def pair(shared_pair):
    yield shared_pair
    shared_pair.wait_free()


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
def test_other_weights_under_the_same_path_are_a_miss(shared_fleet, pair, tmp_path):
    (shared_fleet.folder / "model").rename(tmp_path / "ours")
    try:
        make_model("llama", shared_fleet.folder / "model", seed=1)
        other = shared_fleet.start("other", "kv_producer").wait_ready()
    finally:
        (shared_fleet.folder / "model").rename(tmp_path / "theirs")
        (tmp_path / "ours").rename(shared_fleet.folder / "model")
    pair.decode(prompt := random_prompt(60, "weights"), other.prefill(prompt), 0)
    assert "runs another model: weights is" in pair.decoder.log.read_text()
    until(lambda: not other.holds_blocks())
    other.stop()


@cpu_only
def test_a_prefiller_that_is_killed_and_restarted_on_the_same_ports(shared_fleet, pair):
    port = free_port()
    same = {"ports": f"{port}-{port + 3}", "backend": "tcp"}
    first = shared_fleet.pair(shared_fleet.start("first", "kv_producer", **same), pair.decoder)
    first.hand_off(random_prompt(60, "first"))
    stale = first.prefiller.prefill(prompt := random_prompt(60, "stale"))
    first.prefiller.stop()
    second = shared_fleet.pair(shared_fleet.start("second", "kv_producer", **same), pair.decoder)
    second.hand_off(random_prompt(60, "second"))
    second.decode(prompt, stale, 0)
    second.prefiller.stop()


@cpu_only
def test_engines_shut_down_with_transfers_in_flight(shared_fleet, shared_pair):
    drain = "--shutdown-timeout=60"
    recompute = {"kv_load_failure_policy": "recompute"}
    pair = shared_fleet.pair(
        shared_fleet.start(
            "draining prefiller", "kv_producer", drain, "--distributed-executor-backend=mp"
        ),
        shared_fleet.start("draining decoder", "kv_consumer", drain, transfer=recompute),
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
    shared_pair.decode(prompt, params, 60)
    assert pair.prefiller.process.wait(30) == 0
    for server in pair.prefiller, pair.decoder:
        log = server.log.read_text()
        assert "starting resource teardown" in log and "force killing" not in log
        assert not re.search(r'File ".*/kvconn/(engines|handoff|store|net)/', log)


@cpu_only
@pytest.mark.parametrize("other", ["kvconn", "NixlConnector"])
def test_a_store_beside_a_hand_off_in_a_multi_connector(shared_fleet, other, tmp_path):
    def start(role):
        stored = {"kv_connector": "kvconn", "kv_role": "kv_consumer"}
        stored["kv_connector_extra_config"] = {"store": f"file://{tmp_path}"}
        children = [{"kv_connector": other, "kv_role": role}, stored]
        env = {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
            "UCX_NET_DEVICES": "lo",
        }
        transfer = {
            "kv_connector": "MultiConnector",
            "kv_connector_extra_config": {"connectors": children},
            "kv_load_failure_policy": "recompute",
        }
        return shared_fleet.start(f"multi {role}", role, env=env, transfer=transfer)

    pair = shared_fleet.pair(start("kv_producer"), start("kv_consumer"))
    prompt = random_prompt(300, other)
    pair.hand_off(prompt)
    pair.wait_free()
    settle(pair.decoder)
    pair.decode(prompt, None, 288)
    assert "kvconn: computing" not in pair.decoder.log.read_text()
    assert pair.decoder.metric("kvconn_hit_tokens_total", 'source="store"') == 288
    pair.stop()
