"""The official clients get from `kvconn proxy` what they get from one plain engine."""

import contextlib
import itertools
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.helpers.models import make_adapter, random_prompt, words
from tests.helpers.peers import until
from tests.helpers.vllm.fleets import Fleet
from tests.helpers.vllm.proxies import Proxy
from tests.helpers.vllm.servers import cpu_only

pytestmark = [pytest.mark.engine, cpu_only, pytest.mark.filterwarnings("ignore:deprecated")]

KEY = "the-key"
HAND_OFF = "X-Kvconn-Hand-Off"
FLAGS = ["--no-skip-tokenizer-init", "--enable-prompt-tokens-details", f"--api-key={KEY}"]
STORES = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
PREFILLERS_LENGTH = 256  # The other engines take longer prompts.
DECODERS_QUEUE = 12
OWN_FIELDS = {"id", "item_id", "created", "created_at", "completed_at", "system_fingerprint"}
SAMPLED = {"temperature": 1}
ENDLESS = {"max_output_tokens": 1900, "extra_body": {"ignore_eos": True}}


class Clients(contextlib.ExitStack):
    """Both official clients, for an engine or a proxy."""

    def __init__(self, server):
        super().__init__()
        options = {"max_retries": 0, "timeout": 90}
        self.openai = openai.OpenAI(
            base_url=f"{server.url}/v1",
            api_key=KEY,
            http_client=openai.DefaultHttpxClient(trust_env=False),
            **options,
        )
        self.anthropic = anthropic.Anthropic(
            base_url=server.url,
            auth_token=KEY,  # vLLM takes a key only as a bearer token.
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
            **options,
        )
        self.callback(self.openai.close)
        self.callback(self.anthropic.close)
        self.responses = self.openai.responses

    def respond(self, text, **fields):
        fields = {"model": "m", "max_output_tokens": 12, "temperature": 0} | fields
        return self.responses.create(input=text, **fields)

    def ask(self, api, text, history=(), model="m", tokens=12, extra_body=None, **options):
        """Return the raw response to a chat in the API of this name."""
        messages = [*history, {"role": "user", "content": text}]
        options |= {"model": model, "extra_body": {"temperature": 0, **(extra_body or {})}}
        if api == "responses":
            create = self.responses.with_raw_response.create
            return create(input=messages, max_output_tokens=tokens, **options)
        if api == "completions":
            create = self.openai.completions.with_raw_response.create
            return create(prompt=text, max_tokens=tokens, **options)
        resource = self.anthropic.messages if api == "messages" else self.openai.chat.completions
        return resource.with_raw_response.create(messages=messages, max_tokens=tokens, **options)


class Site(Fleet):
    """A plain engine, and proxies in front of a prefiller and two decoders."""

    def start_all(self):
        make_adapter(self.reference, self.folder / "adapter", 1)
        adapter = ["--enable-lora", f"--lora-modules=tuned={self.folder / 'adapter'}"]
        short = f"--max-model-len={PREFILLERS_LENGTH}"
        queue = f"--max-num-queued-reqs={DECODERS_QUEUE}"
        plain = self.start("plain", None, *FLAGS, *adapter, env=STORES)
        # Its leases outlast the tests, so blocks that come back were given back.
        self.prefiller = self.start(
            "prefiller", "kv_producer", *FLAGS, short, env=STORES, lease="1h"
        )
        self.decoders = [
            self.start("decoder", "kv_consumer", *FLAGS, queue, env=STORES),
            self.start("tuned", "kv_consumer", *FLAGS, queue, *adapter, env=STORES),
        ]
        for engine in plain, self.prefiller, *self.decoders:
            engine.wait_ready()
        self._proxies = itertools.count()
        self.plain = self.enter_context(Clients(plain))
        self.clients = {
            "in-turn": self.enter_context(self.proxy("--legs=in-turn")),
            "at-once": self.enter_context(self.proxy()),
        }
        ways = []

        def learned():
            raw = self.clients["at-once"].ask("messages", text_of(f"learning {len(ways)}"))
            ways.append(raw.headers[HAND_OFF])
            return ways[-2:] == ["at-once"] * 2

        until(learned, 60)

    @contextlib.contextmanager
    def proxy(self, *flags):
        log = self.folder / f"proxy{next(self._proxies)}.log"
        with Proxy(log, [self.prefiller], self.decoders, *flags) as proxy:
            proxy.wait_healthy(1, 2)
            with Clients(proxy) as clients:
                yield clients

    def total(self, name):
        count = 0
        for decoder in self.decoders:
            with contextlib.suppress(ValueError):  # It has no such series yet.
                count += decoder.metric(name)
        return count

    @contextlib.contextmanager
    def loading(self, tokens):
        """Assert that the decoders load this many tokens, and that no load fails."""

        def loaded():
            return sum(decoder.loaded_tokens() for decoder in self.decoders)

        before = loaded()
        failures = self.total("kvconn_failures_total")
        yield
        until(lambda: loaded() - before >= tokens, 60)
        assert loaded() - before == tokens
        assert self.total("kvconn_failures_total") == failures

    def wait_free(self):
        engines = [self.prefiller, *self.decoders]
        until(lambda: not any(engine.holds_blocks() for engine in engines), 60)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Site(None, "llama", tmp_path_factory.mktemp("apis")) as site:
        site.start_all()
        yield site


@pytest.fixture
def site(running):
    yield running
    running.wait_free()


@pytest.fixture(params=["at-once", "in-turn"])
def legs(request):
    return request.param


def text_of(seed, tokens=50):
    return words(random_prompt(tokens, seed))


def comparable(value):
    """Return a reply's fields, without those that differ from call to call."""
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items() if key not in OWN_FIELDS}
    return value


def content_of(raw, stream=False):
    """Return what a reply says. A stream's deltas are joined, as timing decides where they end."""
    if not stream:
        return comparable(raw.parse().to_dict(warnings=False))
    text = ""
    others = []
    for event in raw.parse():
        fields = event.to_dict(warnings=False)
        fields.pop("sequence_number", None)
        if event.type == "response.output_text.delta":
            text += event.delta
        elif event.type == "content_block_delta":
            text += event.delta.text
        else:
            others.append(comparable(fields))
    assert text
    return text, others


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["responses", "messages"])
def test_the_reply_is_a_plain_engines(site, legs, api, stream):
    text = text_of((legs, api, stream))
    options = {"instructions" if api == "responses" else "system": text_of(text, 10)}
    expected = content_of(site.plain.ask(api, text, stream=stream, **options), stream)
    first_tokens = site.total("kvconn_first_tokens_total")
    with site.loading(60):
        raw = site.clients[legs].ask(api, text, stream=stream, **options)
        assert content_of(raw, stream) == expected
    assert raw.headers[HAND_OFF] == legs
    until(lambda: site.total("kvconn_first_tokens_total") == first_tokens + 1)


@pytest.mark.parametrize("tokens", [1, 12], ids=["own first token", "prefillers first token"])
def test_usage_is_a_plain_engines(site, legs, tokens):
    start = text_of(("usage", legs, tokens), 40)
    counts = []
    for text in start, f"{start} {text_of(start, 40)}":
        expected = site.plain.ask("chat", text, tokens=tokens).parse().usage
        assert site.clients[legs].ask("chat", text, tokens=tokens).parse().usage == expected
        details = expected.prompt_tokens_details
        counts.append((details.cached_tokens, details.created_cache_tokens))
    assert counts == [(0, 32), (32, 48)]


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_with_auto_a_next_turn_goes_straight_to_its_decoder(site, api):
    with site.proxy("--hand-off=auto", "--hand-off-tokens=60") as clients:
        first = text_of(("auto", api), 100)
        with site.loading(100):
            raw = clients.ask(api, first, tokens=70)
            reply = raw.parse()
        answer = reply.output_text if api == "responses" else reply.content[0].text
        assert len(answer.split()) == 70
        history = [{"role": "user", "content": first}, {"role": "assistant", "content": answer}]
        raw = clients.ask(api, text_of(first, 10), history)
    assert raw.headers[HAND_OFF] == "skipped"
    usage = raw.parse().usage
    if api == "responses":
        assert usage.input_tokens_details.cached_tokens == 160
    else:
        assert usage.cache_read_input_tokens == 160


def test_a_stored_response_is_found_and_continued_through_either_proxy(site):
    making, other = site.clients.values()
    for turn in range(2):  # The decoders take turns.
        text = text_of(("stored", turn))
        with site.loading(50):
            made = making.respond(text)
        expected = site.plain.respond("w5 w6", previous_response_id=site.plain.respond(text).id)
        for clients in other, making:
            assert clients.responses.retrieve(made.id) == made
            following = clients.respond("w5 w6", previous_response_id=made.id)
            assert following.output_text == expected.output_text
            assert following.usage.input_tokens == expected.usage.input_tokens > 60

    with pytest.raises(openai.NotFoundError, match="'resp_none' not found"):
        other.responses.retrieve("resp_none")
    with pytest.raises(openai.NotFoundError, match="'resp_none' not found"):
        other.respond("w5", previous_response_id="resp_none")


def test_a_prefill_leaves_no_stored_response(site, legs):
    raw = site.clients[legs].ask("responses", text_of(("left", legs)), store=True)
    with Clients(site.prefiller) as prefiller:
        for name in raw.parse().id, f"resp_{raw.headers['X-Request-Id']}":
            with pytest.raises(openai.NotFoundError):
                prefiller.responses.retrieve(name)


def test_a_background_response_is_handed_off_polled_and_cancelled(site):
    other, making = site.clients.values()
    text = text_of("background")
    with site.loading(50):
        queued = making.respond(text, background=True)
    assert queued.status == "queued"
    until(lambda: other.responses.retrieve(queued.id).status != "queued", 60)
    assert other.responses.retrieve(queued.id).output_text == site.plain.respond(text).output_text

    endless = making.respond(text_of("cancelled"), background=True, **ENDLESS)
    assert other.responses.cancel(endless.id).status == "cancelled"
    assert making.responses.retrieve(endless.id).status == "cancelled"


def test_a_background_stream_is_resumed_through_another_proxy(site):
    other, making = site.clients.values()
    text = text_of("resumed")
    with site.loading(50), making.respond(text, background=True, stream=True) as stream:
        created = next(stream)
    events = list(other.responses.retrieve(created.response.id, stream=True, starting_after=0))
    assert [event.sequence_number for event in events] == list(range(1, len(events) + 1))
    assert events[-1].response.output_text == site.plain.respond(text).output_text


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_what_only_a_decoder_can_serve_is_served(site, legs, api):
    cases = [{"text": text_of(("long", legs, api), PREFILLERS_LENGTH + 20)}]
    cases += [{"text": text_of((legs, api, turn)), "model": "tuned"} for turn in range(2)]
    for case in cases:
        raw = site.clients[legs].ask(api, **case)
        assert content_of(raw) == content_of(site.plain.ask(api, **case))
        assert raw.headers[HAND_OFF] == "failed"


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_errors_are_a_plain_engines_and_leave_no_lease(site, legs, api):
    # The prefiller accepts the last two, and the decoder cannot even parse the last.
    for case in {"model": "another"}, {"tokens": 5000}, {"tokens": "many"}:
        errors = []
        for clients in site.plain, site.clients[legs]:
            with pytest.raises((openai.APIStatusError, anthropic.APIStatusError)) as caught:
                clients.ask(api, text_of(("errors", legs, api)), **case)
            errors.append((caught.value.status_code, caught.value.body))
        assert errors[0] == errors[1]
        site.wait_free()


def test_decoders_with_no_room_tell_the_client_to_come_back(site, legs):
    clients = site.clients[legs]
    with pytest.raises(openai.InternalServerError, match="currently busy") as caught:
        clients.ask("chat", text_of(("busy", legs)), n=DECODERS_QUEUE + 1, extra_body=SAMPLED)
    assert caught.value.status_code == 503
    assert caught.value.response.headers["Retry-After"] == "1"
    # The proxy forgets that a decoder takes legs at once if it finds that decoder down.
    assert clients.ask("chat", text_of(("room", legs))).headers[HAND_OFF] == legs


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_a_hang_up_stops_the_work(site, legs, api):
    before = site.total("generation_tokens_total")
    text = text_of(("hang-up", legs, api))
    extra = {"ignore_eos": True, "min_tokens": 1900}
    raw = site.clients[legs].ask(api, text, tokens=1900, stream=True, extra_body=extra)
    with raw.parse() as stream:
        next(stream)
        until(lambda: any(decoder.holds_blocks() for decoder in site.decoders))
    site.wait_free()
    assert site.total("generation_tokens_total") - before < 1800


@pytest.mark.parametrize("api", ["completions", "chat", "responses", "messages"])
def test_a_clients_id_comes_back_as_from_a_plain_engine(site, api):
    def reply_id(clients, stream, **options):
        raw = clients.ask(api, "w1 w2 w3", tokens=2, stream=stream, **options)
        reply = raw.parse()
        if stream:
            first = next(iter(list(reply)))
            reply = getattr(first, "response", None) or getattr(first, "message", first)
        return reply.id, raw.headers.get("X-Request-Id")

    header = {"extra_headers": {"X-Request-Id": 'my "header"'}}
    field = {"extra_body": {"request_id": f"my \\ fïeld {api}"}}
    for options, stream in itertools.product([header, field, header | field], [False, True]):
        expected, _ = reply_id(site.plain, stream, **options)
        found, found_header = reply_id(site.clients["at-once"], stream, **options)
        assert found == expected if "my " in expected else "my " not in found
        assert (found_header == 'my "header"') == ("extra_headers" in options)


def test_a_response_is_stored_under_the_clients_id(site):
    making, other = site.clients.values()
    made = making.respond(text_of("named"), extra_body={"request_id": "my name?"})
    assert made.id == "my name?"
    assert other.responses.retrieve("my name?") == made


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_calls_that_share_an_id_do_not_interfere(site, legs, api):
    same = {"extra_headers": {"X-Request-Id": "same"}, "extra_body": {"request_id": "same"}}
    texts = [text_of(("same", legs, api, number)) for number in range(8)]

    def ask(number):
        if number % 2:  # A decoder rejects this, which frees every prefill of its call.
            with pytest.raises(openai.BadRequestError):
                site.clients[legs].ask(api, texts[number], tokens=5000, **same)
            return None
        return content_of(site.clients[legs].ask(api, texts[number], **same))

    with site.loading(4 * 50), ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(ask, range(8)))
    assert replies[::2] == [content_of(site.plain.ask(api, text)) for text in texts[::2]]


def test_a_router_may_append_the_prefillers_token_to_the_prompt(site):
    prompt = random_prompt(50, "appended")
    options = {"model": "m", "temperature": 0, "return_token_ids": True}

    def complete(engine, prompt, tokens, params):
        body = options | {"prompt": prompt, "max_tokens": tokens, "kv_transfer_params": params}
        engine.headers["Authorization"] = f"Bearer {KEY}"
        return json.loads(engine.call("/v1/completions", body))

    prefill = complete(site.prefiller, prompt, 1, {"do_remote_decode": True})
    first = prefill["choices"][0]["token_ids"]
    with site.loading(50):
        rest = complete(site.decoders[0], prompt + first, 11, prefill["kv_transfer_params"])
    expected = site.plain.openai.completions.create(
        model="m", prompt=prompt, max_tokens=12, temperature=0
    )
    assert words(first + rest["choices"][0]["token_ids"]) == expected.choices[0].text.strip()


def test_an_aborted_answer_does_not_pass_for_whole(site):
    clients = site.clients["in-turn"]
    extra = {"ignore_eos": True, "min_tokens": 1900}
    streams = {}
    for api in "responses", "messages":
        raw = clients.ask(
            api, text_of(("aborted", api)), tokens=1900, stream=True, extra_body=extra
        )
        streams[api] = raw.parse()
    queued = clients.respond(text_of("aborted"), background=True, **ENDLESS)
    until(lambda: site.total("num_requests_running") == 3, 60)
    for decoder in site.decoders:
        decoder.call("/abort_requests", {})

    with pytest.raises(openai.APIError, match="lost before the answer's end"):
        list(streams["responses"])
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(streams["messages"])
    until(lambda: clients.responses.retrieve(queued.id).status != "queued", 60)
    assert clients.responses.retrieve(queued.id).status == "cancelled"


def test_the_clients_raise_when_their_decoders_stop_in_mid_stream(running):
    """This comes last, since it leaves no decoder."""
    extra = {"ignore_eos": True, "min_tokens": 1900}
    streams = {}
    for api in "responses", "messages":
        text = text_of(("stopped", api))
        raw = running.clients["at-once"].ask(api, text, tokens=1900, stream=True, extra_body=extra)
        streams[api] = raw.parse()
    for decoder in running.decoders:
        os.kill(decoder.process.pid, signal.SIGTERM)
    with pytest.raises(openai.APIError, match="lost before the answer's end"):
        list(streams["responses"])
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(streams["messages"])
