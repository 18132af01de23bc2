"""Replies that begin with the prefiller's token, against a plain engine's, field by field."""

import importlib.util
import json
import re
import subprocess
import sys
import urllib.request
import zlib
from collections import Counter
from contextlib import contextmanager, suppress
from typing import NamedTuple

import pytest

from kvconn.cli.vllm_process import Client, free_port
from tests.helpers.models import TEXT_MARKERS, save_text_tokenizer
from tests.helpers.peers import until
from tests.helpers.vllm.fleets import Fleet
from tests.helpers.vllm.replies import approximately, ask, join_stream, path_of
from tests.helpers.vllm.servers import GPU

pytestmark = pytest.mark.engine

LOGPROB_TOLERANCE = 0.05 if GPU else 1e-3
FLAGS = [
    "--no-skip-tokenizer-init",
    "--enable-prompt-tokens-details",
    '--structured-outputs-config={"backend": "xgrammar", "disable_any_whitespace": true}',
]
HAS_PARSERS = bool(importlib.util.find_spec("mistral_common"))  # A trimmed vLLM may lack it.
if HAS_PARSERS:
    FLAGS += ["--reasoning-parser=qwen3", "--enable-auto-tool-choice", "--tool-call-parser=hermes"]
if not GPU:
    FLAGS.append("--worker-extension-cls=tests.helpers.vllm.logprobs.Extension")

EOS = TEXT_MARKERS.index("</s>")
END_OF_REASONING = TEXT_MARKERS.index("</think>")
WHITESPACE = 204, 205, 208, 227  # These tokens are a tab, the two line ends and a space.
SEEDED = {"temperature": 1.0, "seed": 5}
NO_REASONING = {"chat_template_kwargs": {"enable_thinking": False}}
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["celsius", "kelvin"]}, "exact": {"type": "boolean"}},
    "required": ["unit", "exact"],
    "additionalProperties": False,
}
JSON_REPLY = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}
FUNCTION = {"name": "measure", "parameters": SCHEMA}
TOOLS = {"tools": [{"type": "function", "function": FUNCTION}]}
NAMED_TOOL = {
    "tools": [{"type": "function", "function": FUNCTION | {"strict": True}}],
    "tool_choice": {"type": "function", "function": {"name": "measure"}},
    "logit_bias": dict.fromkeys(WHITESPACE, -100),  # The model would never stop adding it.
}
TOOL_CALL = r'<tool_call>\{"name": "measure", "arguments": \{"exact": (true|false)\}\}</tool_call>'
LONG = {"max_tokens": 100}
FIRST_OF_THREE = {"emitted": 1, "sampling": 2}


class Case(NamedTuple):
    """The fields of a request, and what must come of it."""

    fields: dict
    chat: bool = False
    outcomes: dict = {"emitted": 1}  # noqa: RUF012
    shows: str = ""  # The reply's JSON has this text, or else the case has not tested its subject.


CASES = {
    "greedy": Case({}),
    "chat": Case({}, chat=True),
    "seed": Case(SEEDED),
    "narrowed": Case(SEEDED | {"top_k": 20, "top_p": 0.9, "min_p": 0.01}),
    "logprobs": Case(SEEDED | {"logprobs": 5}, shows="top_logprobs"),
    "only its own logprob": Case({"logprobs": 0}, shows="token_logprobs"),
    "chat logprobs": Case({"logprobs": True, "top_logprobs": 3}, chat=True, shows="top_logprobs"),
    "chosen logprobs": Case({"logprobs": True, "logprob_token_ids": [300, 40]}, chat=True),
    # The first token would be repeated to the end, if the penalty did not count it.
    "presence": Case({"allowed_token_ids": [300, 301, 302], "presence_penalty": 2, "logprobs": 2}),
    "frequency": Case({"logit_bias": {"300": 6}, "frequency_penalty": 2}),
    "repetition": Case(SEEDED | {"logit_bias": {"300": 8}, "repetition_penalty": 2}),
    "bad words": Case({"logit_bias": {"71": 50}, "bad_words": ["aa"]}, chat=True),
    "end of text": Case({"logit_bias": {EOS: 100}, "logprobs": 1}, shows='"stop"'),
    "ignored end": Case({"logit_bias": {EOS: 100}, "ignore_eos": True}, shows='"length"'),
    "stop token": Case({"logit_bias": {"300": 100}, "stop_token_ids": [300]}, shows='"stop"'),
    "min_tokens": Case({"logit_bias": {EOS: 100}, "min_tokens": 3}, shows='"completion_tokens": 4'),
    "two tokens": Case({"max_tokens": 2}),
    "one token": Case({"max_tokens": 1}, outcomes={"one_token": 1}),
    "samples": Case(SEEDED | {"n": 3}, outcomes=FIRST_OF_THREE),
    "choice": Case(
        NO_REASONING | {"structured_outputs": {"choice": ["red", "rose"]}},
        chat=True,
        shows='"content": "r',
    ),
    "regex": Case(
        SEEDED | NO_REASONING | {"structured_outputs": {"regex": "[a-c]{3}-[0-9]{4}"}},
        chat=True,
        shows='"stop"',
    ),
    "json": Case(LONG | NO_REASONING | {"response_format": JSON_REPLY}, chat=True, shows="unit"),
    "reasoning ends at once": Case(
        LONG | {"logit_bias": {END_OF_REASONING: 100}, "response_format": JSON_REPLY},
        chat=True,
        shows="unit",
    ),
    "reasoning budget": Case(
        {"thinking_token_budget": 4}, chat=True, shows='"reasoning_tokens": 4'
    ),
    "named tool": Case(LONG | NO_REASONING | NAMED_TOOL, chat=True, shows="unit"),
    "parsed tool": Case(
        LONG | NO_REASONING | TOOLS | {"structured_outputs": {"regex": TOOL_CALL}},
        chat=True,
        shows='"name": "measure"',
    ),
}


class Router:
    """Sends the two legs in turn, and changes the prefiller's as vllm-router does."""

    def __init__(self, prefiller, decoder):
        self._prefiller = prefiller
        self._decoder = decoder

    def prefill(self, body):
        """Return the decoder's request."""
        changed = {"max_tokens": 1, "min_tokens": 1, "stream": False, "stream_options": None}
        changed["kv_transfer_params"] = {"do_remote_decode": True}
        reply = json.loads(self._prefiller.call(path_of(body), body | changed))
        return body | {"kv_transfer_params": reply["kv_transfer_params"]}

    def call(self, path, body):
        return self._decoder.call(path, self.prefill(body))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A plain engine, and a pair behind both a `router` and a `proxy`."""
    with Fleet(None, "llama", tmp_path_factory.mktemp("first token")) as fleet:
        save_text_tokenizer(fleet.folder / "model")
        fleet.plain = fleet.start("plain", None, *FLAGS)
        # The prefiller's worker is a process that a test can freeze, and every load needs it.
        own_worker = "--distributed-executor-backend=mp"
        prefiller = fleet.start("prefiller", "kv_producer", *FLAGS, own_worker, map_gpu=False)
        recompute = {"kv_load_failure_policy": "recompute"}
        decoder = fleet.start("decoder", "kv_consumer", *FLAGS, transfer=recompute)
        fleet.engines = fleet.pair(prefiller, decoder)
        fleet.plain.wait_ready()
        fleet.router = Router(prefiller, decoder)

        port = free_port()
        command = [sys.executable, "-m", "kvconn", "proxy", f"--port={port}"]
        command += [f"--prefill={prefiller.url}", f"--decode={decoder.url}"]
        fleet.callback(fleet.enter_context(subprocess.Popen(command)).kill)
        fleet.proxy = Client(f"http://127.0.0.1:{port}")
        until(lambda: fleet.proxy.try_call("/health", 5).status == 200, 60)
        yield fleet


def make_body(name, fields, chat=False, stream=False):
    """Return a request whose prompt is made from `name`, so that no engine has any of it cached."""
    text = f"{zlib.crc32(repr(name).encode())} is a prompt that fills several blocks of the cache."
    body = {"model": "m", "max_tokens": 12, "temperature": 0, "return_token_ids": True}
    body |= {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return body | fields


def counts(decoder):
    """Return the decoder's first tokens by outcome, and its failures by stage."""
    found = Counter()
    for line in decoder.call("/metrics").splitlines():
        series = re.match(r"vllm:kvconn_(first_tokens|first_tokens_skipped|failures)_total", line)
        if series:
            label = re.search(r'(?:reason|stage)="(\w+)"', line)
            found[label[1] if label else "emitted"] += int(float(line.split()[-1]))
    return found


@contextmanager
def counting(fleet, outcomes):
    """Assert what the decoder does about the first tokens, and that nothing else fails."""
    decoder = fleet.engines.decoder
    before = counts(decoder)

    def added():
        new = counts(decoder) - before
        if outcomes is FIRST_OF_THREE:
            # A further sample misses if it arrives after the first has released their lease.
            new["sampling"] += new.pop("no_load", 0)
            del new["miss"]
        return new

    yield
    with suppress(AssertionError):
        until(lambda: added() == outcomes, 5)
    assert added() == outcomes
    fleet.engines.wait_free()


def assert_equal(reply, expected, outcomes):
    if GPU and outcomes != {"emitted": 1}:
        # The decoder has computed some of the prompt, and in bfloat16 that can flip a near tie.
        assert reply["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]
        assert len(reply["choices"]) == len(expected["choices"])
    else:
        assert reply == approximately(expected, LOGPROB_TOLERANCE)


@pytest.mark.parametrize(("front", "stream"), [("router", False), ("proxy", True)])
@pytest.mark.parametrize("name", CASES)
def test_the_reply_is_a_plain_engines(fleet, name, front, stream):
    if not HAS_PARSERS and ("reasoning" in name or "tool" in name):
        pytest.skip("vLLM's parsers need mistral_common")
    case = CASES[name]
    body = make_body((name, front), case.fields, case.chat, stream)
    expected = ask(fleet.plain, body)
    assert case.shows in json.dumps(expected), json.dumps(expected)
    outcomes = case.outcomes
    if front == "router" and "min_tokens" in body:  # The prefiller cannot tell whose that is.
        outcomes = {"sampling": 1}
    with counting(fleet, outcomes):
        reply = ask(getattr(fleet, front), body)
    if front == "router" and "n" in body:  # vLLM forwards the cache hits of the last sample.
        for each in reply, expected:
            del each["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert_equal(reply, expected, outcomes)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("included", [False, True])
@pytest.mark.parametrize("stop", ["a", "bab"], ids=["in the token", "across it"])
def test_a_stop_string(fleet, stop, included, stream):
    only_ab = {"allowed_token_ids": [len(TEXT_MARKERS) + 256 + 1]}
    fields = only_ab | {"stop": stop, "include_stop_str_in_output": included}
    body = make_body((stop, included, stream), fields, stream=stream)
    expected = ask(fleet.plain, body)
    assert expected["choices"][0]["stop_reason"] == stop
    with counting(fleet, {"emitted": 1}):
        assert ask(fleet.router, body) == expected


def test_each_prompt_of_a_call_gets_its_own_token(fleet):
    prompts = [make_body(("several", index), {})["prompt"] for index in range(3)]
    body = make_body("several", {"prompt": prompts, "max_tokens": 2 if GPU else 12})
    expected = ask(fleet.plain, body)
    with counting(fleet, {"emitted": 3}):
        assert_equal(ask(fleet.router, body), expected, {"emitted": 3})


@pytest.mark.parametrize("front", ["router", "proxy"])
def test_usage_counts_what_the_prefiller_had_cached(fleet, front):
    body = make_body(("cached", front), {}, chat=True)
    body["messages"][0]["content"] *= 3  # A GPU's blocks are larger.
    for server in fleet.plain, fleet.engines.prefiller:
        ask(server, body)
    expected = ask(fleet.plain, body)
    assert expected["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    with counting(fleet, {"emitted": 1}):
        assert ask(getattr(fleet, front), body) == expected


def test_the_token_comes_during_the_load_and_outlasts_its_failure(fleet):
    ask(fleet.router, make_body("connect", {}))
    body = make_body("failed", SEEDED | {"logprobs": 2}, stream=True)
    expected = ask(fleet.plain, body)
    data = json.dumps(fleet.router.prefill(body)).encode()
    decoder = fleet.engines.decoder
    request = urllib.request.Request(decoder.url + path_of(body), data)
    request.add_header("Content-Type", "application/json")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    outcomes = {"emitted": 1, "load": 1}
    with (
        counting(fleet, outcomes),
        fleet.engines.prefiller.worker_frozen(),
        opener.open(request, timeout=60) as stream,
    ):
        first = stream.readline().decode()
        assert "load of" not in decoder.log.read_text()  # It has yet to time out.
        reply = join_stream([first, *stream.read().decode().splitlines()])
    assert reply["choices"][0]["token_ids"][0] == expected["choices"][0]["token_ids"][0]
    assert_equal(reply, expected, outcomes)
