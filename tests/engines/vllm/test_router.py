"""Hand-offs behind vllm-router, as it comes from PyPI."""

import importlib.util
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from kvconn.cli import vllm_process
from kvconn.cli.vllm_process import free_port
from tests.helpers.models import random_prompt, words
from tests.helpers.peers import until

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(not importlib.util.find_spec("vllm_router"), reason="needs vllm-router"),
]


class Router(vllm_process.Server):
    def __init__(self, pair, log):
        self._pair = pair
        super().__init__("", log, [], {})

    def _launch(self, _, env):
        command = [sys.executable, "-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"]
        command += ["--prefill", self._pair.prefiller.url, "--decode", self._pair.decoder.url]
        command += ["--host=127.0.0.1", f"--port={self.url.rpartition(':')[2]}"]
        command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
        return vllm_process.launch(command, self.log, env)


def as_tokens(text):
    return [int(word) for word in text.split("w")[1:]]


@pytest.fixture(scope="module")
def fleet(shared_pair, tmp_path_factory):
    router = Router(shared_pair, tmp_path_factory.mktemp("router") / "router.log")
    try:
        yield shared_pair, router.wait_ready()
    finally:
        router.stop()


@contextmanager
def loading(pair, tokens):
    """Assert that exactly `tokens` were loaded, as a recompute would answer rightly too."""
    before = pair.decoder.loaded_tokens()
    total = pair.decoder.metric("prompt_tokens_total")
    yield
    until(lambda: pair.decoder.metric("prompt_tokens_total") >= total + tokens)
    assert pair.decoder.loaded_tokens() - before == tokens
    pair.wait_free()


def ask(router, prompt, chat=False, stream=False, **extra):
    body = {"model": "m", "max_tokens": 12, "temperature": 0, "ignore_eos": True, "stream": stream}
    if chat:
        body["messages"] = [{"role": "user", "content": words(prompt)}]
    else:
        body["prompt"] = words(prompt)
    reply = router.call("/v1/chat/completions" if chat else "/v1/completions", body | extra)
    parts = [reply]
    if stream:
        *parts, last = [line.removeprefix("data: ") for line in reply.splitlines() if line]
        assert last == "[DONE]"
    choices = [json.loads(part)["choices"][0] for part in parts]
    if not chat:
        return as_tokens("".join(choice["text"] for choice in choices))
    key = "delta" if stream else "message"
    return as_tokens("".join(choice[key].get("content") or "" for choice in choices))


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("chat", [False, True], ids=["completion", "chat"])
def test_a_hand_off(fleet, chat, stream):
    pair, router = fleet
    prompt = random_prompt(200, (chat, stream))
    first_tokens = pair.decoder.metric("kvconn_first_tokens_total")
    with loading(pair, len(prompt)):
        pair.judge(prompt, ask(router, prompt, chat, stream))
    assert pair.decoder.metric("kvconn_first_tokens_total") == first_tokens + 1


def test_requests_side_by_side(fleet):
    pair, router = fleet
    prompts = [random_prompt(length, "side by side") for length in (2, 16, 17, 90, 129, 300)]
    with loading(pair, sum(map(len, prompts))), ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(lambda prompt: ask(router, prompt), prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        pair.judge(prompt, output)


def test_a_clients_own_parameters_do_not_displace_the_ticket(fleet):
    pair, router = fleet
    prompt = random_prompt(50, "own")
    params = {"do_remote_prefill": True, "kvconn_ticket": "x"}
    with loading(pair, len(prompt) - 1):
        pair.judge(prompt, ask(router, prompt, kv_transfer_params=params, min_tokens=12))


def test_with_the_option_push_the_legs_go_at_once(shared_fleet, shared_pair, tmp_path):
    flags = "--no-skip-tokenizer-init"
    prefiller = shared_fleet.start("push", "kv_producer", flags, push=True, backend="tcp")
    pair = shared_fleet.pair(prefiller, shared_pair.decoder)
    router = Router(pair, tmp_path / "router.log")
    try:
        router.wait_ready()
        streamed = pair.decoder.metric("kvconn_streamed_bytes_total")
        first_tokens = pair.decoder.metric("kvconn_first_tokens_total")
        # The router learns the address from its first request, whose legs go in turn.
        for number, chat in enumerate([False, False, True]):
            prompt = random_prompt(1500, ("push", number))
            with loading(pair, len(prompt)):
                pair.judge(prompt, ask(router, prompt, chat, stream=True))
        assert pair.decoder.metric("kvconn_streamed_bytes_total") > streamed
        assert pair.decoder.metric("kvconn_first_tokens_total") == first_tokens + 3
    finally:
        router.stop()
        prefiller.stop()
