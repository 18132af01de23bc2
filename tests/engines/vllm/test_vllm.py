"""Hand-offs between two real engines, for several models, graph modes and transports."""

import copy
import os
import re
import signal
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from examples import vllm_request
from tests.helpers.models import make_model, random_prompt, shortfall
from tests.helpers.peers import until
from tests.helpers.vllm.pairs import LLAMA, Case, Pair, forced
from tests.helpers.vllm.servers import CHUNK, Server, cpu_only

pytestmark = pytest.mark.engine


BY_PATH = {"kv_connector_module_path": "kvconn.engines.vllm"}
PIECEWISE = ('--compilation-config={"cudagraph_mode":"PIECEWISE"}',)
CASES = {
    "llama": LLAMA,
    "mla": Case("deepseek_v3", env={"VLLM_MLA_DISABLE": "0"}),
    "mla-off": Case("deepseek_v3", env={"VLLM_MLA_DISABLE": "1"}),
    "olmo2": Case("olmo2", transfer=BY_PATH, roles=("kv_both", "kv_both")),
}
GPU_CASES = {
    "llama-piecewise": Case("llama", PIECEWISE, graphs="PIECEWISE"),
    "llama-fp8-ring": Case(
        "llama",
        ("--kv-cache-dtype=fp8",),
        transfer={"kv_connector_extra_config": {"map_gpu": "false"}},
        backend="shm-ring",
        tolerance=1.5,
    ),
    "llama-tcp": Case("llama", transfer=forced("tcp"), backend="tcp"),
    "mla-nccl": Case("deepseek_v3", transfer=forced("nccl"), backend="nccl"),
}
PARAMS = [pytest.param(case, id=name) for name, case in CASES.items()]
PARAMS += [pytest.param(case, id=name, marks=pytest.mark.gpu) for name, case in GPU_CASES.items()]


@pytest.fixture(scope="module", params=PARAMS)
def pair(request, tmp_path_factory):
    pair = Pair.start(request.param, tmp_path_factory.mktemp("pair"))
    try:
        pair.prefiller.wait_ready()
        pair.decoder.wait_ready()
        yield pair
    finally:
        pair.stop()


@pytest.fixture
def engines(pair):
    """Give a test the pair, and assert afterwards that it holds no blocks."""
    yield pair
    pair.wait_free()


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 65, CHUNK + 1, CHUNK + 6, 2 * CHUNK, 700])
def test_hand_off(engines, length):
    engines.hand_off(random_prompt(length, "plain"))
    if length > 1:
        assert engines.backends() == {engines.case.backend}
        assert engines.decoder.log.read_text().count("kvconn: loading from") == 1


def test_the_judge_notices_the_kv_of_another_prompt(engines):
    prompt = random_prompt(100, "judge")
    other = random_prompt(99, "judge")
    output = engines.decoder.decode([*other, prompt[-1]], None)
    assert shortfall(engines.reference, prompt, output) > max(1, engines.case.tolerance)


def test_a_decoder_that_holds_some_or_all_of_the_prefix(engines):
    prompt = random_prompt(300, "prefix")
    engines.hand_off(prompt[:129])
    engines.hand_off(prompt[:129], loads=0)
    engines.hand_off(prompt, loads=300 - 128)


def test_many_requests_at_once(engines):
    prompts = [random_prompt(20 + 13 * i, "many") for i in range(24)]
    before = engines.decoder.loaded_tokens()
    with ThreadPoolExecutor(len(prompts)) as pool:
        outputs = list(
            pool.map(lambda p: engines.decoder.decode(p, engines.prefiller.prefill(p)), prompts)
        )
    for prompt, output in zip(prompts, outputs, strict=True):
        engines.judge(prompt, output)
    until(lambda: engines.decoder.loaded_tokens() - before == sum(map(len, prompts)))


def test_the_router_example(engines):
    prompt = random_prompt(40, "example")
    before = engines.decoder.loaded_tokens()
    body = {"prompt": prompt, "max_tokens": 12, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    reply = vllm_request.hand_off(engines.prefiller.url, engines.decoder.url, body)
    engines.judge(prompt, reply["choices"][0]["token_ids"])
    until(lambda: engines.decoder.loaded_tokens() - before == 40)


def test_blocks_are_held_until_a_decoder_takes_or_rejects_them(engines):
    prompt = random_prompt(40, "rejected")
    params = engines.prefiller.prefill(prompt)
    until(engines.prefiller.holds_blocks)
    with pytest.raises(urllib.error.HTTPError, match="404"):
        engines.decoder.decode(prompt, params, model="another")


def test_a_bad_ticket_is_a_miss(engines):
    prompts = iter(random_prompt(40, f"bad {i}") for i in range(9))

    def miss(prompt, params, cause, **extra):
        engines.decode(prompt, params, 0, **extra)
        assert cause in engines.decoder.log.read_text().rpartition("kvconn: computing")[2]

    miss(next(prompts), engines.prefiller.prefill(next(prompts)), "another prompt")
    salted = next(prompts)
    miss(salted, engines.prefiller.prefill(salted), "salt", cache_salt="pepper")
    miss(next(prompts), {"do_remote_prefill": True, "remote_block_ids": [1]}, "no kvconn ticket")
    miss(next(prompts), {"do_remote_prefill": True, "kvconn_ticket": {"a": 1}}, "is a string")
    miss(next(prompts), {"do_remote_prefill": True, "kvconn_ticket": "A" * 200}, "version 0")

    retried = random_prompt(15, "retried")  # too short for the decoder to have cached
    params = engines.prefiller.prefill(retried)
    engines.decode(retried, params, 15)
    engines.wait_free()
    miss(retried, params, "already used")


def test_a_frozen_prefiller_gives_right_tokens(engines):
    engines.hand_off(random_prompt(40, "thawed"))
    time.sleep(0.5)
    prompt = random_prompt(40, "frozen")
    params = engines.prefiller.prefill(prompt)
    mapped = engines.case.backend == "shm"  # then the load needs nothing of the prefiller
    os.killpg(engines.prefiller.process.pid, signal.SIGSTOP)
    try:
        engines.decode(prompt, params, 40 if mapped else 0)
    finally:
        os.killpg(engines.prefiller.process.pid, signal.SIGCONT)
    assert mapped or "did not answer within 4 s" in engines.decoder.log.read_text()


def test_only_kv_both_swaps_roles(engines):
    prompt = random_prompt(40, "swapped")
    if engines.case.roles[0] == "kv_both":
        swapped = copy.copy(engines)
        swapped.prefiller = engines.decoder
        swapped.decoder = engines.prefiller
        swapped.hand_off(prompt)
    else:
        assert engines.decoder.prefill(prompt) is None
        engines.judge(prompt, engines.prefiller.decode(prompt, engines.prefiller.prefill(prompt)))
        assert engines.prefiller.loaded_tokens() == 0


def test_an_idle_pair_uses_under_a_tenth_of_a_core(engines):
    engines.hand_off(random_prompt(40, "idle"))
    engines.wait_free()
    time.sleep(1.5)
    servers = engines.prefiller, engines.decoder
    before = sum(server.cpu_seconds() for server in servers)
    time.sleep(3)
    assert sum(server.cpu_seconds() for server in servers) - before < 0.3


@pytest.mark.gpu
def test_graphs_and_the_cache_stay_as_vllm_chose_them(engines):
    for server in engines.prefiller, engines.decoder:
        captured = set(
            re.findall(r"Capturing CUDA graphs \(.*?(FULL|PIECEWISE)", server.log.read_text())
        )
        assert captured == set(engines.case.graphs.split("_AND_"))
    assert ("Extended KV cache" in engines.prefiller.log.read_text()) == engines.case.vmm


@cpu_only
@pytest.mark.parametrize(
    ("kind", "extra", "message"),
    [
        ("llama", {"leese": 5}, "the nearest is 'lease'"),
        ("llama", {"ports": "29999"}, "too many of these are in use"),
    ],
)
def test_start_up_is_refused_by_name(tmp_path, kind, extra, message):
    make_model(kind, tmp_path / "model")
    server = Server(
        tmp_path / "model", tmp_path / "log", "kv_both", kv_connector_extra_config=extra
    )
    try:
        assert server.process.wait(300) != 0
    finally:
        server.stop()
    assert message in server.log.read_text()
