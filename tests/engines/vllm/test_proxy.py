"""`kvconn proxy` and the official client, in front of two real prefillers and two real decoders."""

import contextlib
import http.client
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch

from kvconn import cli
from kvconn.cli.vllm_process import free_port
from kvconn.config.secret import load_secret
from kvconn.net.registration import Registration
from tests.helpers.models import make_model, random_prompt, save_tokenizer, shortfall, words
from tests.helpers.peers import until
from tests.helpers.vllm.pairs import LLAMA
from tests.helpers.vllm.servers import FIXED_CACHE, GPU, Server

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:deprecated")]

KEY = "the-key"
GREEDY = {"model": "m", "max_tokens": 12, "temperature": 0}
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


class Site(contextlib.ExitStack):
    """A proxy and four engines. Under vLLM's default policy, a failed load is an HTTP error."""

    def start(self, folder):
        self.folder = folder
        self.reference = make_model("llama", folder / "model", GPU)
        save_tokenizer(folder / "model")
        self.prefillers = [self._engine(f"prefiller{i}", "kv_producer") for i in range(2)]
        self.decoders = [self._engine(f"decoder{i}", "kv_consumer") for i in range(2)]
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        flags = [f"--prefill={engine.url}" for engine in self.prefillers]
        flags += [f"--decode={engine.url}" for engine in self.decoders]
        command = [sys.executable, "-m", "kvconn", "proxy", f"--port={self.port}", *flags]
        log = self.enter_context((folder / "proxy.log").open("w"))
        self.callback(self.enter_context(subprocess.Popen(command, stderr=log)).kill)
        transport = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=90, http_client=transport
        )
        self.callback(self.client.close)
        for engine in self.prefillers + self.decoders:
            engine.wait_ready()
        self.wait_healthy(2, 2)

    def _engine(self, name, role):
        profiler = {"profiler": "torch", "torch_profiler_dir": str(self.folder / name)}
        profiler |= {"torch_profiler_with_stack": False, "ignore_frontend": True}
        flags = [*FIXED_CACHE, "--no-skip-tokenizer-init", f"--api-key={KEY}"]
        flags.append(f"--profiler-config={json.dumps(profiler)}")
        if not GPU:
            flags.append("--worker-extension-cls=tests.helpers.vllm.logprobs.Extension")
        # Longer than the tests, so that blocks which come back were given back.
        options = {"kv_connector_extra_config": {"lease": "1h"}}
        server = Server(self.folder / "model", self.folder / f"{name}.log", role, flags, **options)
        self.callback(server.stop)
        return server

    @contextlib.contextmanager
    def send(self, path, body=None):
        """Send a request, and hang up when the block ends."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, 90)
        ) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, data, headers)
            yield connection

    def call(self, path, body=None):
        with self.send(path, body) as connection:
            return connection.getresponse().read().decode()

    def wait_healthy(self, *counts):
        def healthy():
            with contextlib.suppress(ConnectionError):
                return tuple(c["healthy"] for c in json.loads(self.call("/health")).values())

        until(lambda: healthy() == counts, 60)

    def calls(self, engine):
        name = "kvconn_proxy_engine_calls"
        lines = self.call("/metrics").splitlines()
        return sum(float(x.split()[-1]) for x in lines if x.startswith(name) and engine.url in x)

    def judge(self, prompt, text):
        output = [int(word) for word in text.replace("w", " ").split()]
        assert len(output) == 12
        assert shortfall(self.reference, prompt, output) <= LLAMA.tolerance

    def ask(self, prompt, chat=False, stream=False, **extra):
        options = GREEDY | {"stream": stream, "extra_body": {"ignore_eos": True} | extra}
        if stream:
            options["stream_options"] = {"include_usage": True}
        if chat:
            messages = [{"role": "user", "content": words(prompt)}]
            options["max_completion_tokens"] = options.pop("max_tokens")
            reply = self.client.chat.completions.create(messages=messages, **options)
        else:
            reply = self.client.completions.create(prompt=words(prompt), **options)
        parts = list(reply) if stream else [reply]
        assert parts[-1].usage.prompt_tokens == len(prompt)
        choices = [choice for part in parts for choice in part.choices]
        texts = (((c.delta if stream else c.message).content if chat else c.text) for c in choices)
        self.judge(prompt, "".join(text or "" for text in texts))

    @contextlib.contextmanager
    def loading(self, tokens, decoders=None):
        def total():
            return sum(decoder.loaded_tokens() for decoder in decoders or self.decoders)

        before = total()
        yield
        until(lambda: total() - before >= tokens)
        assert total() - before == tokens

    def wait_free(self):
        engines = self.prefillers + self.decoders
        until(lambda: "kvconn_proxy_in_flight 0.0" in self.call("/metrics"))
        until(lambda: not any(engine.holds_blocks() for engine in engines), 20)


@contextlib.contextmanager
def frozen(*engines, kill=os.killpg):
    for engine in engines:
        kill(engine.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for engine in engines:
            kill(engine.process.pid, signal.SIGCONT)


@contextlib.contextmanager
def cores_frozen(*engines):
    with contextlib.ExitStack() as stack:
        for engine in engines:
            for child in psutil.Process(engine.process.pid).children():
                child.suspend()
                stack.callback(child.resume)
        yield


def long_body(path, seed, **extra):
    text = words(random_prompt(300, seed))
    prompt = {"messages": [{"role": "user", "content": text}]} if path == CHAT else {"prompt": text}
    return GREEDY | prompt | {"max_tokens": 1740, "ignore_eos": True} | extra


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Site() as site:
        site.start(tmp_path_factory.mktemp("proxy"))
        yield site


@pytest.fixture
def site(running):
    running.wait_healthy(len(running.prefillers), len(running.decoders))
    yield running
    running.wait_free()
    assert "Traceback" not in (running.folder / "proxy.log").read_text()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("chat", [False, True])
def test_the_official_client(site, chat, stream):
    forged = {"do_remote_decode": True, "do_remote_prefill": True, "kvconn_ticket": "forged"}
    with site.loading(149):
        prompt = random_prompt(150, (chat, stream))
        site.ask(prompt, chat, stream, min_tokens=5, kv_transfer_params=forged)


def test_several_prompts_and_samples(site):
    batch = [random_prompt(12, f"batch {i}") for i in range(2)]  # too short to share a block
    options = GREEDY | {"temperature": 0.01, "extra_body": {"top_k": 1, "ignore_eos": True}}
    before = sum(decoder.loaded_tokens() for decoder in site.decoders)
    reply = site.client.completions.create(prompt=batch, n=2, **options)
    assert len(reply.choices) == 4
    for choice in reply.choices:
        site.judge(batch[choice.index // 2], choice.text)
    until(lambda: sum(decoder.loaded_tokens() for decoder in site.decoders) - before >= 22)


def test_prompt_logprobs_are_whole(site):
    prompt = random_prompt(60, "scored")
    reply = site.client.completions.create(prompt=prompt, echo=True, logprobs=1, **GREEDY)
    with torch.no_grad():
        scores = site.reference(torch.tensor([prompt])).logits[0].log_softmax(-1)
    expected = scores[range(59), prompt[1:]].tolist()
    tolerance = 0.3 if GPU else 1e-3
    assert reply.choices[0].logprobs.token_logprobs[1:60] == pytest.approx(expected, abs=tolerance)


def test_errors_and_keys_pass_through(site):
    assert [model.id for model in site.client.models.list()] == ["m"]
    stranger = site.client.with_options(api_key="wrong")
    prompt = random_prompt(60, "errors")
    with pytest.raises(openai.AuthenticationError):
        stranger.models.list()
    with pytest.raises(openai.AuthenticationError):
        stranger.completions.create(prompt=prompt, **GREEDY)
    with pytest.raises(openai.NotFoundError, match="`another` does not exist"):
        site.client.completions.create(prompt=prompt, model="another")
    # Only the decoder sees these, and it cannot parse the second, so it frees nothing itself.
    for limit, text in (5000, "5000"), ("many", "max_tokens"):
        with pytest.raises(openai.BadRequestError, match=text):
            site.client.completions.create(prompt=prompt, model="m", max_tokens=limit)
        site.wait_free()
    assert not any("computing request" in engine.log.read_text() for engine in site.prefillers)


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_a_hang_up_on_a_prefill_that_has_just_ended(site, path):
    """The core finishes while its HTTP server is stopped, so the proxy never sees the ticket."""

    def finished():
        return sum(engine.metric("request_success_total", "length") for engine in site.prefillers)

    before = finished()
    with contextlib.ExitStack() as servers:
        with contextlib.ExitStack() as client:
            with cores_frozen(*site.prefillers):
                client.enter_context(site.send(path, long_body(path, path)))
                time.sleep(1)
                servers.enter_context(frozen(*site.prefillers, kill=os.kill))
            time.sleep(1)
        until(lambda: not any(map(site.calls, site.prefillers)))
    until(lambda: finished() > before)  # until then, its metrics show no blocks anyway


def test_a_hang_up_between_the_legs(site):
    with frozen(*site.decoders):
        with site.send(CHAT, long_body(CHAT, "between", stream=True)):
            until(lambda: any(map(site.calls, site.decoders)))
            until(lambda: any(engine.holds_blocks() for engine in site.prefillers))
        until(lambda: not any(engine.holds_blocks() for engine in site.prefillers))


def test_a_hang_up_in_mid_stream_stops_the_work(site):
    def generated():
        return sum(decoder.metric("generation_tokens_total") for decoder in site.decoders)

    before = generated()
    body = long_body(CHAT, "mid-stream", stream=True)
    with site.send(CHAT, body) as connection, connection.getresponse() as response:
        assert response.readline().startswith(b"data:")
        until(lambda: any(engine.holds_blocks() for engine in site.decoders))
    site.wait_free()
    assert generated() - before < 1500


def test_joining_and_leaving(site):
    staying, leaving = site.decoders
    assert cli.main(["proxy", "leave", site.url, "--decode", leaving.url]) == 0
    with site.loading(2 * 39, [staying]):
        for i in range(2):
            site.ask(random_prompt(40, f"left {i}"))
    with contextlib.closing(Registration(site.url, leaving.url, "decode", load_secret(None))):
        site.wait_healthy(2, 2)
        with site.loading(39, [leaving]):
            for i in range(2):
                site.ask(random_prompt(40, f"joined {i}"))
    site.wait_healthy(2, 1)
    assert cli.main(["proxy", "join", site.url, "--decode", leaving.url]) == 0


def test_every_engine_writes_a_trace(site):
    for path in "/start_profile", "/stop_profile":
        assert [result["status"] for result in json.loads(site.call(path, {}))["engines"]] == [
            200
        ] * 4
        site.ask(random_prompt(40, path))
    assert len({trace.parent for trace in site.folder.glob("*/*.trace.json*")}) == 4


def test_an_engine_whose_core_is_frozen_gets_no_new_requests(site):
    with ThreadPoolExecutor() as pool, cores_frozen(site.decoders[0]):
        asked = [pool.submit(site.ask, random_prompt(40, f"core {i}")) for i in range(2)]
        site.wait_healthy(2, 1)
        with site.loading(2 * 39, site.decoders[1:]):
            for i in range(2):
                site.ask(random_prompt(40, f"past the core {i}"))
    for one in asked:
        one.result()


def test_frozen_engines_are_passed_over(running):
    site = running  # a prefill that ends after the thaw holds its blocks for a whole lease
    site.wait_healthy(2, 2)
    with frozen(site.prefillers[0], site.decoders[0]), ThreadPoolExecutor() as pool:
        list(pool.map(site.ask, [random_prompt(40, f"frozen {i}") for i in range(4)]))
        site.wait_healthy(1, 1)
    assert 'cause="frozen",role="prefill"' in site.call("/metrics")


def test_no_new_request_is_lost_when_one_engine_of_each_kind_is_killed(running):
    site = running
    numbers = itertools.count()
    answered = []
    stop = threading.Event()
    site.wait_healthy(2, 2)

    def client():
        while not stop.is_set():
            site.ask(random_prompt(200, number := next(numbers)), chat=number % 2)
            answered.append(number)

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for _ in range(4)]
        try:
            for engines in site.prefillers, site.decoders:
                until(lambda engines=engines: site.calls(engines[0]), 60)
                engines.pop(0).stop()
                goal = len(answered) + 12
                until(lambda goal=goal: len(answered) > goal or any(c.done() for c in clients), 90)
        finally:
            stop.set()
        for one in clients:
            one.result()
    site.wait_healthy(1, 1)
    with site.loading(99):
        site.ask(random_prompt(100, "survivors"), chat=True, stream=True)

    body = long_body(COMPLETIONS, "cut short", stream=True)
    stream = site.client.completions.create(
        extra_body={"ignore_eos": body.pop("ignore_eos")}, **body
    )
    next(stream)
    # It leaves its streams open, or ends them with an error of its own.
    os.kill(site.decoders[0].process.pid, signal.SIGTERM)
    with pytest.raises(openai.APIError, match=r"lost before the answer's end|server had an error"):
        list(stream)
