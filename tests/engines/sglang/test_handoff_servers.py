"""Whole SGLang servers on the CPU that hand off through kvconn.

There is one pair with K/V and one with MLA. The last two tests each kill a server.
"""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import pytest

from tests.helpers.models import make_model, random_prompt, shortfall
from tests.helpers.peers import until
from tests.helpers.sglang import NEEDS_SGLANG
from tests.helpers.sglang.servers import (
    NEW_TOKENS,
    Router,
    Server,
    generate,
    make_mla_model,
    request_for,
    send_legs,
)

pytest.importorskip("sglang", reason=NEEDS_SGLANG)

from tests.helpers.sglang import cpu  # noqa: F401  transformers needs its stand-ins.

pytestmark = pytest.mark.engine

WAIT_SECONDS = 60
CHUNK_TOKENS = 128
LONG_PROMPT = 1400  # Slowed down, its prefill outlasts whatever a test does meanwhile.
SLOW_STEP_SECONDS = 1
PREFILL_FLAGS = [f"--chunked-prefill-size={CHUNK_TOKENS}", "--page-size=16"]


class Pair(NamedTuple):
    model: object
    prefiller: Server
    decoder: Server
    transport: str
    token_bytes: int


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Start both pairs. The decoder with K/V has pages of one token, and the other a cache."""
    # On a loaded machine, a live server may be silent for seconds. A lease that never expires
    # cannot hide a release that is missing.
    patient = {"timeout": 10, "lease": "1h"}
    over_tcp = patient | {"backend": "tcp", "compress": True, "encrypt": True, "lease": 15}
    caching = ["--page-size=16", "--disaggregation-decode-enable-radix-cache"]
    kinds = {
        "kv": (partial(make_model, "llama"), patient, [], "shm-ring", 2 * 2 * 2 * 32 * 4),
        "mla": (make_mla_model, over_tcp, caching, "tcp", 2 * 576 * 4),
    }
    with ExitStack() as stack:
        started = {}
        for name, (make, options, decode_flags, transport, token_bytes) in kinds.items():
            folder = tmp_path_factory.mktemp(name)
            model = make(folder / "model")
            servers = []
            for mode, flags in ("prefill", PREFILL_FLAGS), ("decode", decode_flags):
                log = folder / f"{mode}.log"
                flags = [*flags, "--sleep-on-idle"]
                servers.append(Server(mode, folder / "model", log, flags, options))
                stack.callback(servers[-1].stop)
            started[name] = Pair(model, *servers, transport, token_bytes)
        for pair in started.values():
            pair.prefiller.wait_ready()
            pair.decoder.wait_ready()
        yield started


def assert_right(pair, prompt, output):
    assert isinstance(output, list), output
    assert len(output) == NEW_TOKENS
    assert shortfall(pair.model, prompt, output) < 1e-3


def hand_off(pair, prompt):
    """Check one request's tokens, and return what the decoder has loaded for it."""
    body = request_for(prompt, pair.prefiller)
    first, output = send_legs(pair.prefiller, pair.decoder, body)
    assert_right(pair, prompt, output)
    assert first == output[:1]
    (loaded,) = pair.decoder.loads(body["bootstrap_room"])
    assert loaded.transport == pair.transport
    assert loaded.nbytes == loaded.tokens * pair.token_bytes
    return loaded


def wait_until_empty(server):
    """Wait until no request holds pages. Only then does SGLang flush its cache."""
    until(lambda: server.try_call("/flush_cache", WAIT_SECONDS, b"{}").status == 200, WAIT_SECONDS)


@contextmanager
def slow_steps(server):
    server.call("/slow_down", {"forward_sleep_time": SLOW_STEP_SECONDS})
    yield
    if server.process.poll() is None:
        server.call("/slow_down", {"forward_sleep_time": None})


@contextmanager
def in_mid_prefill(pair, seed):
    """Start a long request, and give its body and its two legs once some chunks have been sent."""

    def chunks():
        return pair.prefiller.log.read_text().count("Prefill batch")

    body = request_for(random_prompt(LONG_PROMPT, seed), pair.prefiller)
    with ThreadPoolExecutor(2) as threads, slow_steps(pair.prefiller):
        before = chunks()
        legs = [threads.submit(generate, leg, body) for leg in (pair.prefiller, pair.decoder)]
        until(lambda: chunks() >= before + 2, WAIT_SECONDS)
        yield body, *legs
    assert not pair.decoder.loads(body["bootstrap_room"])


@pytest.mark.parametrize("kind", ["kv", "mla"])
def test_requests_behind_sglangs_router_get_right_tokens(pairs, kind, tmp_path):
    pair = pairs[kind]
    lengths = [1, 16, CHUNK_TOKENS + 1, 300, 700]
    prompts = [random_prompt(length, 0) for length in lengths]
    before = len(pair.decoder.loads())
    router = Router(pair.prefiller, pair.decoder, tmp_path / "router.log")
    with ExitStack() as stack:
        stack.callback(router.stop)
        router.wait_ready()
        threads = stack.enter_context(ThreadPoolExecutor(len(prompts)))
        outputs = list(threads.map(lambda prompt: generate(router, request_for(prompt)), prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_right(pair, prompt, output)
    assert sorted(loaded.tokens for loaded in pair.decoder.loads()[before:]) == lengths


@pytest.mark.parametrize("kind", ["kv", "mla"])
def test_chunks_move_while_the_prefill_runs(pairs, kind):
    pair = pairs[kind]
    with slow_steps(pair.prefiller):
        loaded = hand_off(pair, random_prompt(6 * CHUNK_TOKENS + 5, 1))
    assert loaded.tokens == 6 * CHUNK_TOKENS + 5
    assert loaded.streamed_bytes >= CHUNK_TOKENS * pair.token_bytes


def test_a_decoder_loads_only_what_its_own_cache_lacks(pairs):
    pair = pairs["mla"]
    prefix = random_prompt(160, 2)
    assert hand_off(pair, prefix + random_prompt(30, 2)).tokens == 190
    assert hand_off(pair, prefix + random_prompt(50, 3)).tokens == 50
    assert hand_off(pair, prefix).tokens == 0


@pytest.mark.parametrize("kind", ["kv", "mla"])
def test_equal_prompts_at_once_get_right_tokens(pairs, kind):
    """The prefiller's cache frees the pages of a prompt that it finds it has already."""
    prompt = random_prompt(CHUNK_TOKENS // 3, 8)
    longer = prompt + random_prompt(3 * CHUNK_TOKENS, 8)
    prompts = [prompt, longer] * 3
    with ThreadPoolExecutor(len(prompts)) as threads:
        list(threads.map(partial(hand_off, pairs[kind]), prompts))


@pytest.mark.parametrize("room", [0, -1, 1 << 63, [5]])
def test_a_bad_room_fails_only_its_request(pairs, room):
    pair = pairs["kv"]
    body = request_for(random_prompt(40, 9), pair.prefiller) | {"bootstrap_room": room}
    for refusal in send_legs(pair.prefiller, pair.decoder, body):
        assert "bootstrap_room must be" in refusal
        # SGLang names the room that its scheduler got. With data parallelism, a list crashes it.
        assert re.search(r"bootstrap_room=-?\d", refusal)


def test_a_room_that_is_used_again_fails_only_its_request(pairs):
    pair = pairs["kv"]
    prompt = random_prompt(40, 10)
    body = request_for(prompt, pair.prefiller)
    assert_right(pair, prompt, send_legs(pair.prefiller, pair.decoder, body)[1])
    for refusal in send_legs(pair.prefiller, pair.decoder, body):
        assert "kvconn" in refusal
    wait_until_empty(pair.prefiller)
    wait_until_empty(pair.decoder)


@pytest.mark.parametrize("host", [None, ["a list"], "not a host\r\n"])
def test_a_bad_bootstrap_host_fails_only_its_request(pairs, host):
    pair = pairs["kv"]
    body = request_for(random_prompt(40, 11), pair.prefiller)
    refusal = generate(pair.decoder, body | {"bootstrap_host": host})
    assert "no bootstrap server answers" in refusal


def test_a_prefiller_of_another_model_is_refused(pairs):
    prefiller = pairs["kv"].prefiller
    decoder = pairs["mla"].decoder
    body = request_for(random_prompt(40, 4), prefiller)
    _, refusal = send_legs(prefiller, decoder, body)
    assert "another model" in refusal
    wait_until_empty(prefiller)
    wait_until_empty(decoder)


@pytest.mark.parametrize(
    "side, prefiller_says, decoder_says",
    [
        ("prefiller", "Abort", "gave the request up|lease is over"),
        ("decoder", "gave the request up", "Abort"),
    ],
    ids=["prefiller", "decoder"],
)
def test_an_abort_on_one_side_ends_both_legs(pairs, side, prefiller_says, decoder_says):
    pair = pairs["kv"]
    with in_mid_prefill(pair, side) as (body, prefill_leg, decode_leg):
        getattr(pair, side).call("/abort_request", {"rid": body["rid"]})
        assert re.search(decoder_says, decode_leg.result())
    assert re.search(prefiller_says, prefill_leg.result())
    wait_until_empty(pair.prefiller)
    wait_until_empty(pair.decoder)
    assert hand_off(pair, random_prompt(200, side)).tokens == 200


def test_a_decoder_outlives_a_frozen_and_then_a_killed_prefiller(pairs):
    pair = pairs["kv"]
    with in_mid_prefill(pair, 5) as (_, _, decode_leg):
        os.killpg(pair.prefiller.process.pid, signal.SIGSTOP)
        try:
            assert "did not answer" in decode_leg.result()
            wait_until_empty(pair.decoder)
        finally:
            os.killpg(pair.prefiller.process.pid, signal.SIGCONT)
    # The next request gets the same pages, while the prefiller still has the first to send.
    assert hand_off(pair, random_prompt(400, 5)).tokens == 400

    with in_mid_prefill(pair, 6) as (_, _, decode_leg):
        pair.prefiller.stop()
        assert "kvconn" in decode_leg.result()
    wait_until_empty(pair.decoder)
    pair.decoder.call("/health_generate")


def test_a_prefiller_outlives_a_killed_decoder(pairs):
    pair = pairs["mla"]
    with in_mid_prefill(pair, 7) as (_, prefill_leg, _):
        pair.decoder.stop()
    assert "the lease expired" in prefill_leg.result()
    wait_until_empty(pair.prefiller)
    pair.prefiller.call("/health_generate")
