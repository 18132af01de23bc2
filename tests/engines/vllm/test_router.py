"""Hand-offs behind vllm-router, as it comes from PyPI."""

import importlib.util
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import tokenizers
import transformers

from kvconn.cli import vllm_process
from kvconn.cli.vllm_process import free_port
from tests.helpers.models import VOCAB, make_model, random_prompt
from tests.helpers.peers import until
from tests.helpers.vllm.pairs import Pair
from tests.helpers.vllm.servers import FIXED_CACHE, GPU, Server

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
        with self.log.open("w") as output:
            return subprocess.Popen(
                command, env=env, stdout=output, stderr=output, start_new_session=True
            )


def save_tokenizer(folder):
    """Token 7 is the word "t7", and a chat is its messages' words."""
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"t{i}": i for i in range(VOCAB)}, "t0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    tokenizer.save_pretrained(folder)


def as_text(tokens):
    return " ".join(f"t{token}" for token in tokens)


def as_tokens(text):
    return [int(word) for word in text.split("t")[1:]]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    reference = make_model("llama", folder / "model", GPU)
    save_tokenizer(folder / "model")
    flags = [*FIXED_CACHE, "--no-skip-tokenizer-init"]
    with ExitStack() as stack:
        engines = []
        for role in "kv_producer", "kv_consumer":
            engines.append(Server(folder / "model", folder / f"{role}.log", role, flags))
            stack.callback(engines[-1].stop)
        pair = Pair(reference, *(engine.wait_ready() for engine in engines))
        router = Router(pair, folder / "router.log")
        stack.callback(router.stop)
        yield pair, router.wait_ready()


@contextmanager
def loading(pair, tokens):
    """A decoder that computed the prompt itself would answer rightly too."""
    before, total = pair.decoder.loaded_tokens(), pair.decoder.metric("prompt_tokens_total")
    yield
    until(lambda: pair.decoder.metric("prompt_tokens_total") >= total + tokens)
    assert pair.decoder.loaded_tokens() - before == tokens
    pair.wait_free()


def ask(router, prompt, chat=False, stream=False, **extra):
    body = {"model": "m", "max_tokens": 12, "temperature": 0, "ignore_eos": True, "stream": stream}
    if chat:
        body["messages"] = [{"role": "user", "content": as_text(prompt)}]
    else:
        body["prompt"] = as_text(prompt)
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
    with loading(pair, len(prompt) - 1):
        pair.judge(prompt, ask(router, prompt, chat, stream))


def test_requests_side_by_side(fleet):
    pair, router = fleet
    prompts = [random_prompt(length, "many") for length in (2, 16, 17, 90, 129, 300)]
    with loading(pair, sum(len(p) - 1 for p in prompts)), ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(lambda prompt: ask(router, prompt), prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        pair.judge(prompt, output)


def test_a_clients_own_parameters_do_not_displace_the_ticket(fleet):
    pair, router = fleet
    prompt, params = random_prompt(50, "own"), {"do_remote_prefill": True, "kvconn_ticket": "x"}
    with loading(pair, len(prompt) - 1):
        pair.judge(prompt, ask(router, prompt, kv_transfer_params=params, min_tokens=12))
