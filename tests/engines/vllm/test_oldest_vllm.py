"""Real engines of the oldest supported vLLM, with each other and beside one of the newest."""

import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

from kvconn.engines.vllm import compat
from tests.helpers.models import random_prompt
from tests.helpers.peers import until
from tests.helpers.vllm import versions
from tests.helpers.vllm.fleets import Fleet
from tests.helpers.vllm.pairs import Pair
from tests.helpers.vllm.proxies import Proxy
from tests.helpers.vllm.servers import CHUNK, cpu_only

pytest.importorskip("vllm")

pytestmark = [pytest.mark.engine, cpu_only, versions.since(compat.NEWEST)]

PATIENCE = 120


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Four engines that take both roles and share a store. `runner_v1` is of the oldest too."""
    oldest = versions.environment(compat.OLDEST)
    with Fleet("file", "llama", tmp_path_factory.mktemp("oldest")) as fleet:
        fleet.old = fleet.start("old", "kv_both", env=oldest)
        fleet.twin = fleet.start("twin", "kv_both", f"--shutdown-timeout={PATIENCE}", env=oldest)
        fleet.runner_v1 = fleet.start(
            "runner_v1", "kv_both", env=oldest | {"VLLM_USE_V2_MODEL_RUNNER": "0"}
        )
        fleet.new = fleet.start("new", "kv_both")
        for engine in fleet.old, fleet.twin, fleet.runner_v1:
            assert f'"{compat.OLDEST}.' in engine.wait_ready().call("/version")
        assert f'"{compat.NEWEST}.' in fleet.new.wait_ready().call("/version")
        yield fleet


def count(engine, metric, label=""):
    """Return the value of one of kvconn's counters, which has no series until it has counted."""
    try:
        return engine.metric(f"kvconn_{metric}_total", label)
    except ValueError:
        return 0


def test_a_hand_off_loads_the_whole_prompt_and_begins_with_the_prefillers_token(fleet):
    pair = fleet.pair(fleet.old, fleet.twin)
    loaded = count(fleet.twin, "hit_tokens", "peer")
    tokens = count(fleet.twin, "first_tokens")
    for length in 17, 2 * CHUNK + 1:
        pair.hand_off(random_prompt(length, "oldest"), loads=length)
    pair.wait_free()
    assert count(fleet.twin, "hit_tokens", "peer") - loaded == 17 + 2 * CHUNK + 1
    assert count(fleet.twin, "first_tokens") - tokens == 2


@pytest.mark.parametrize("decoder", ["twin", "runner_v1"])
def test_a_load_streams_behind_the_proxy(fleet, decoder):
    pair = fleet.pair(fleet.old, getattr(fleet, decoder))
    engines = [pair.prefiller], [pair.decoder]
    with Proxy(fleet.folder / "proxy.log", *engines) as proxy:
        proxy.wait_healthy(1, 1)
        for attempt in range(10):  # The first goes in turn, and a busy host may delay a claim.
            prompt = random_prompt(12 * CHUNK, ("streamed", decoder, attempt))
            loaded = count(pair.decoder, "hit_tokens", "peer")
            pair.judge(prompt, proxy.complete(prompt, 12)["choices"][0]["token_ids"])
            assert count(pair.decoder, "hit_tokens", "peer") - loaded >= len(prompt) - 1
            if count(pair.decoder, "streamed_bytes"):
                break
    assert count(pair.decoder, "streamed_bytes")
    assert not pair.failed_peer_loads()
    pair.wait_free()


def test_runner_v1_hands_off_without_the_first_token(fleet):
    for prefiller, decoder in (fleet.old, fleet.runner_v1), (fleet.runner_v1, fleet.old):
        pair = Pair(fleet.reference, prefiller, decoder, may_load_all=False)
        pair.hand_off(random_prompt(CHUNK + 20, decoder.url))
        pair.wait_free()
    assert count(fleet.runner_v1, "first_tokens") == 0
    assert compat.RUNNER_V1 in fleet.runner_v1.log.read_text()


def test_a_store_serves_engines_of_the_version_that_wrote_it(fleet):
    prompt = random_prompt(600, "stored by the oldest")
    fleet.ask(fleet.old, prompt, loads=0)
    fleet.ask(fleet.twin, prompt, loads=592)
    fleet.ask(fleet.runner_v1, prompt, loads=592)
    fleet.ask(fleet.new, prompt, loads=0)
    fleet.ask(fleet.new, prompt, loads=592)


@pytest.mark.parametrize("name", ["old", "runner_v1"])
def test_an_idle_engine_saves_the_end_of_an_answer(fleet, name):
    second_turn = fleet.converse(getattr(fleet, name), random_prompt(30, name), 20)
    fleet.ask(fleet.twin, second_turn, loads=48)


@pytest.mark.parametrize(
    ("prefiller", "decoder", "reason"),
    [
        ("old", "new", f"vllm (0.35 if unset) is {compat.OLDEST} there and unset here"),
        ("new", "old", f"vllm (0.35 if unset) is unset there and {compat.OLDEST} here"),
    ],
)
def test_engines_of_different_versions_miss_with_the_reason(fleet, prefiller, decoder, reason):
    pair = fleet.pair(getattr(fleet, prefiller), getattr(fleet, decoder))
    pair.hand_off(random_prompt(100, prefiller), loads=0)
    until(lambda: count(pair.decoder, "failures", "other_model") == 1)
    assert reason in pair.decoder.log.read_text()
    pair.wait_free()


def test_the_log_names_what_is_off(fleet):
    for feature in compat.FEATURES:
        assert str(feature) in fleet.old.log.read_text()
        assert str(feature) not in fleet.new.log.read_text()


def test_sigterm_lets_an_open_request_load_and_finish(fleet):
    """This stops an engine, so it comes last."""
    pair = fleet.pair(fleet.old, fleet.twin)
    prompt = random_prompt(50, "drained")
    body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "ignore_eos": True}
    body |= {"return_token_ids": True, "kv_transfer_params": fleet.old.prefill(prompt)}
    data = json.dumps(body).encode()
    address = fleet.twin.url.removeprefix("http://")
    with closing(HTTPConnection(address, timeout=PATIENCE)) as connection:
        headers = {"Content-Type": "application/json", "Content-Length": str(len(data))}
        connection.request("POST", "/v1/completions", headers=headers)  # Its body comes later.
        assert fleet.twin.try_call("/health_generate", PATIENCE).status == 200
        fleet.twin.process.terminate()
        until(lambda: fleet.twin.try_call("/health", PATIENCE).status == 503, PATIENCE)
        connection.send(data)
        reply = json.load(connection.getresponse())
    pair.judge(prompt, reply["choices"][0]["token_ids"])
    assert fleet.twin.process.wait(PATIENCE) == 0
    assert "kvconn: computing request" not in fleet.twin.log.read_text()
    until(lambda: not fleet.old.holds_blocks())
