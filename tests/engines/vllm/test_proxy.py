"""`kvconn proxy` and the official client, in front of two real prefillers and two real decoders."""

import contextlib
import itertools
import json
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch

from kvconn import cli
from kvconn.config.secret import load_secret
from kvconn.net.registration import Registration
from tests.helpers.models import make_model, random_prompt, save_tokenizer, shortfall, words
from tests.helpers.peers import until
from tests.helpers.vllm.pairs import LLAMA
from tests.helpers.vllm.proxies import Proxy
from tests.helpers.vllm.servers import FIXED_CACHE, GPU, Server

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:deprecated")]

KEY = "the-key"
GREEDY = {"model": "m", "max_tokens": 12, "temperature": 0}
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
HAND_OFF = "X-Kvconn-Hand-Off"


class Site(contextlib.ExitStack):
    """A proxy and four engines. Under vLLM's default policy, a failed load is an HTTP error."""

    def start(self, folder):
        self.folder = folder
        self.reference = make_model("llama", folder / "model", GPU)
        save_tokenizer(folder / "model")
        self.prefillers = [self._engine(f"prefiller{i}", "kv_producer") for i in range(2)]
        self.decoders = [self._engine(f"decoder{i}", "kv_consumer") for i in range(2)]
        self.proxy = None
        self.client = None
        self._proxies = itertools.count()
        self.enter_context(self.another_proxy())
        self.wait_at_once()

    @contextlib.contextmanager
    def another_proxy(self, *flags, version="new"):
        """Send the block's requests through a new proxy in front of the same engines."""
        log = self.folder / f"proxy{next(self._proxies)}.log"
        earlier = self.proxy, self.client
        with Proxy(log, self.prefillers, self.decoders, *flags, version=version) as self.proxy:
            self.proxy.headers["Authorization"] = f"Bearer {KEY}"
            self.client = openai.OpenAI(
                base_url=f"{self.proxy.url}/v1",
                api_key=KEY,
                max_retries=0,
                timeout=90,
                http_client=openai.DefaultHttpxClient(trust_env=False),
            )
            try:
                for engine in self.prefillers + self.decoders:
                    engine.wait_ready()
                self.proxy.wait_healthy(len(self.prefillers), len(self.decoders))
                yield
            finally:
                self.client.close()
                self.proxy, self.client = earlier

    def wait_at_once(self):
        """Send requests until the proxy has learned that all engines take legs at once."""
        ways = []

        def learned():
            ways.append(self.ask(random_prompt(20, f"learning {len(ways)}")))
            return ways[-2:] == ["at-once"] * 2

        until(learned, 60)
        self.wait_free()

    def _engine(self, name, role):
        profiler = {"profiler": "torch", "torch_profiler_dir": str(self.folder / name)}
        profiler |= {"torch_profiler_with_stack": False, "ignore_frontend": True}
        flags = [*FIXED_CACHE, "--no-skip-tokenizer-init", f"--api-key={KEY}"]
        flags.append(f"--profiler-config={json.dumps(profiler)}")
        if not GPU:
            flags.append("--worker-extension-cls=tests.helpers.vllm.logprobs.Extension")
        # Longer than the tests, so that blocks which come back were given back.
        options = {"kv_connector_extra_config": {"lease": "1h"}}
        log = self.folder / f"{name}.log"
        env = {"VLLM_SERVER_DEV_MODE": "1"}  # This enables /reset_prefix_cache.
        server = Server(self.folder / "model", log, role, flags, env, **options)
        self.callback(server.stop)
        return server

    def calls(self, engine):
        return self.proxy.total("engine_calls", engine.url)

    def total(self, *metric):
        """Add up one of the decoders' metrics."""
        count = 0
        for decoder in self.decoders:
            with contextlib.suppress(ValueError):  # It has no such series yet.
                count += decoder.metric(*metric)
        return count

    def judge(self, prompt, text):
        output = [int(word) for word in text.replace("w", " ").split()]
        assert len(output) == 12
        assert shortfall(self.reference, prompt, output) <= LLAMA.tolerance

    def ask(self, prompt, chat=False, stream=False, **extra):
        """Assert a right answer, and return the way that the request went."""
        options = GREEDY | {"stream": stream, "extra_body": {"ignore_eos": True} | extra}
        if stream:
            options["stream_options"] = {"include_usage": True}
        if chat:
            messages = [{"role": "user", "content": words(prompt)}]
            options["max_completion_tokens"] = options.pop("max_tokens")
            raw = self.client.chat.completions.with_raw_response.create(
                messages=messages, **options
            )
        else:
            raw = self.client.completions.with_raw_response.create(prompt=words(prompt), **options)
        reply = raw.parse()
        parts = list(reply) if stream else [reply]
        assert parts[-1].usage.prompt_tokens == len(prompt)
        choices = [choice for part in parts for choice in part.choices]
        texts = (((c.delta if stream else c.message).content if chat else c.text) for c in choices)
        self.judge(prompt, "".join(text or "" for text in texts))
        return raw.headers.get(HAND_OFF)

    @contextlib.contextmanager
    def loading(self, tokens, decoders=None):
        def total():
            return sum(decoder.loaded_tokens() for decoder in decoders or self.decoders)

        before = total()
        failures = self.total("kvconn_failures_total")
        yield
        until(lambda: total() - before >= tokens)
        assert total() - before == tokens
        assert self.total("kvconn_failures_total") == failures

    def wait_free(self):
        engines = self.prefillers + self.decoders
        until(lambda: self.proxy.total("in_flight") == self.proxy.total("engine_calls") == 0)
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
    chat = {"messages": [{"role": "user", "content": text}]}
    prompt = {COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}}.get(path, chat)
    return GREEDY | prompt | {"max_tokens": 1740, "ignore_eos": True} | extra


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Site() as site:
        site.start(tmp_path_factory.mktemp("proxy"))
        yield site


@pytest.fixture
def site(running):
    running.proxy.wait_healthy(len(running.prefillers), len(running.decoders))
    yield running
    running.wait_free()


@pytest.fixture(params=["at-once", "in-turn"])
def legs(request, site):
    if request.param == "at-once":
        yield request.param
        return
    with site.another_proxy("--legs=in-turn"):
        yield request.param
        site.wait_free()


def test_the_official_client(site, legs):
    forged = {"do_remote_decode": True, "do_remote_prefill": True, "kvconn_ticket": "forged"}
    before = site.total("kvconn_first_tokens_total")
    for chat, stream in itertools.product([False, True], repeat=2):
        with site.loading(150):
            prompt = random_prompt(150, (legs, chat, stream))
            assert site.ask(prompt, chat, stream, min_tokens=5, kv_transfer_params=forged) == legs
    until(lambda: site.total("kvconn_first_tokens_total") == before + 4)


def test_the_released_proxy(site):
    with site.another_proxy(version="released"), site.loading(150):
        assert site.ask(random_prompt(150, "released"), chat=True, stream=True) is None


def test_a_prompt_that_the_decoder_has_cached_leaves_no_lease(site):
    prompt = random_prompt(65, "cached")  # All but its last token are in whole blocks.
    for _ in range(4):
        assert site.ask(prompt) == "at-once"


def test_an_answer_of_one_token_leaves_no_lease(site):
    for stream in False, True:
        body = long_body(COMPLETIONS, f"one token {stream}", max_tokens=1, stream=stream)
        with site.loading(299):
            assert '"finish_reason":"length"' in site.proxy.call(COMPLETIONS, body)


def test_a_prefiller_with_a_new_address_loses_no_request(site):
    for engine in site.prefillers + site.decoders:
        until(
            lambda engine=engine: "true" in engine.call("/reset_prefix_cache?reset_external=1", {})
        )
    for i in range(2):
        site.ask(random_prompt(40, f"reset {i}"), stream=bool(i))
    with site.loading(40):
        assert site.ask(random_prompt(40, "after the reset")) == "at-once"


def test_with_auto_a_next_turn_is_served_from_its_decoders_prefix_cache(site):
    seeds = itertools.count()

    def turn(chat, tokens):
        prompt = random_prompt(tokens, f"turn {next(seeds)}")
        chat.append({"role": "user", "content": words(prompt)})
        options = GREEDY | {"max_tokens": 70, "extra_body": {"ignore_eos": True}}
        raw = site.client.chat.completions.with_raw_response.create(messages=chat, **options)
        chat.append({"role": "assistant", "content": raw.parse().choices[0].message.content})
        return raw.headers[HAND_OFF]

    def prefilled():
        return sum(engine.metric("prompt_tokens_total") for engine in site.prefillers)

    with site.another_proxy("--hand-off=auto", "--hand-off-tokens=60"):
        chats = [], []
        with site.loading(2 * 100):
            assert "skipped" not in [turn(chat, 100) for chat in chats]
        site.wait_free()
        prefilled_before = prefilled()
        hits = "prompt_tokens_by_source_total", "local_cache_hit"
        hits_before = site.total(*hits)
        # Without the preference, the decoders would take turns, and each would get the other chat.
        assert [turn(chat, 10) for chat in reversed(chats)] == ["skipped"] * 2
        whole_blocks = 2 * (128 if GPU else 160)  # Of each chat's first prompt and first reply.
        until(lambda: site.total(*hits) - hits_before == whole_blocks)
        assert site.ask(random_prompt(20, "short")) == "skipped"
        assert prefilled() == prefilled_before


def test_several_prompts_and_samples(site, legs):
    batch = [random_prompt(12, f"batch {legs} {i}") for i in range(2)]  # too short to share a block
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


def test_errors_and_keys_pass_through(site, legs):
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


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, RESPONSES, MESSAGES])
def test_a_hang_up_on_a_prefill_that_has_just_ended(site, legs, path):
    """The core finishes while its HTTP server is stopped, so the proxy never sees the ticket."""

    def finished():
        return sum(engine.metric("request_success_total", "length") for engine in site.prefillers)

    before = finished()
    with contextlib.ExitStack() as servers:
        with contextlib.ExitStack() as client:
            with cores_frozen(*site.prefillers):
                client.enter_context(site.proxy.send(path, long_body(path, path + legs)))
                time.sleep(1)
                servers.enter_context(frozen(*site.prefillers, kill=os.kill))
            time.sleep(1)
        until(lambda: not any(map(site.calls, site.prefillers)))
    until(lambda: finished() > before)  # until then, its metrics show no blocks anyway


def test_a_hang_up_between_the_legs(site, legs):
    with frozen(*site.decoders):
        with site.proxy.send(CHAT, long_body(CHAT, f"between {legs}", stream=True)):
            until(lambda: any(map(site.calls, site.decoders)))
            until(lambda: any(engine.holds_blocks() for engine in site.prefillers))
        until(lambda: not any(engine.holds_blocks() for engine in site.prefillers))


def test_hang_ups_at_random_moments_leave_nothing_held(site):
    def hang_up(seed):
        chance = random.Random(seed)
        prompts = [random_prompt(chance.choice([20, 300]), f"{seed} {i}") for i in range(2)]
        body = long_body(COMPLETIONS, seed, stream=chance.random() < 0.5, n=chance.choice([1, 2]))
        body["prompt"] = prompts[: chance.choice([1, 2])]
        with site.proxy.send(COMPLETIONS, body):
            time.sleep(0.002 * 300 ** chance.random())

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(hang_up, range(100)))
    for i in range(2):  # These queue behind whatever the prefillers still have to do.
        site.ask(random_prompt(300, f"after the hang-ups {i}"))


def test_a_hang_up_in_mid_stream_stops_the_work(site):
    def generated():
        return sum(decoder.metric("generation_tokens_total") for decoder in site.decoders)

    before = generated()
    body = long_body(CHAT, "mid-stream", stream=True)
    with site.proxy.send(CHAT, body) as connection, connection.getresponse() as response:
        assert response.readline().startswith(b"data:")
        until(lambda: any(engine.holds_blocks() for engine in site.decoders))
    site.wait_free()
    assert generated() - before < 1500


def test_joining_and_leaving(site):
    staying, leaving = site.decoders
    assert cli.main(["proxy", "leave", site.proxy.url, "--decode", leaving.url]) == 0
    with site.loading(2 * 40, [staying]):
        for i in range(2):
            site.ask(random_prompt(40, f"left {i}"))
    with contextlib.closing(Registration(site.proxy.url, leaving.url, "decode", load_secret(None))):
        site.proxy.wait_healthy(2, 2)
        with site.loading(40, [leaving]):
            for i in range(2):
                site.ask(random_prompt(40, f"joined {i}"))
    site.proxy.wait_healthy(2, 1)
    assert cli.main(["proxy", "join", site.proxy.url, "--decode", leaving.url]) == 0


def test_every_engine_writes_a_trace(site):
    for path in "/start_profile", "/stop_profile":
        assert [
            result["status"] for result in json.loads(site.proxy.call(path, {}))["engines"]
        ] == [200] * 4
        site.ask(random_prompt(40, path))
    assert len({trace.parent for trace in site.folder.glob("*/*.trace.json*")}) == 4


def test_an_engine_whose_core_is_frozen_gets_no_new_requests(site):
    with ThreadPoolExecutor() as pool, cores_frozen(site.decoders[0]):
        asked = [pool.submit(site.ask, random_prompt(40, f"core {i}")) for i in range(2)]
        site.proxy.wait_healthy(2, 1)
        with site.loading(2 * 40, site.decoders[1:]):
            for i in range(2):
                site.ask(random_prompt(40, f"past the core {i}"))
    for one in asked:
        one.result()


def test_frozen_engines_are_passed_over(running):
    site = running  # a prefill that ends after the thaw holds its blocks for a whole lease
    site.proxy.wait_healthy(2, 2)
    given_up = site.proxy.total("engine_failures_total", 'cause="frozen"')
    with frozen(site.prefillers[0], site.decoders[0]), ThreadPoolExecutor() as pool:
        list(pool.map(site.ask, [random_prompt(40, f"frozen {i}") for i in range(4)]))
        site.proxy.wait_healthy(1, 1)
    # A request may meet both frozen engines. Then only the one that is found first is blamed,
    # since the proxy ends the other leg itself.
    assert site.proxy.total("engine_failures_total", 'cause="frozen"') > given_up


def test_no_new_request_is_lost_when_one_engine_of_each_kind_is_killed(running):
    site = running
    numbers = itertools.count()
    answered = []
    stop = threading.Event()
    site.proxy.wait_healthy(2, 2)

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
    site.proxy.wait_healthy(1, 1)
    with site.loading(100):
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
