"""The prefiller's token as the first token, under vLLM's real scheduler.

The prefiller samples THEIRS and the decoder SAMPLED, so a reply shows whose each token is.
"""

import time
from dataclasses import replace

import msgspec
import pytest

pytest.importorskip("vllm")

from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import FinishReason

from kvconn.engines.vllm.compat import OutputHooks, Sample
from kvconn.engines.vllm.first_token import FirstToken, TokenSender
from kvconn.handoff.consumer import Consumer
from tests.helpers.models import random_prompt
from tests.helpers.vllm.marks import SAMPLED
from tests.helpers.vllm.rig import STEP_TOKENS
from tests.helpers.vllm.rig_kinds import KINDS, PLAIN

THEIRS = 9
EARLY = [THEIRS, SAMPLED, SAMPLED]
ORDINARY = [SAMPLED] * 3
PROMPT = random_prompt(100, "first token")
WHOLE = "fp8-per-token", "sparse", "cpu-pages"  # These have only full attention, and no drafter.
RECURRENT = [name for name in KINDS if "linear" in name or name == "v4-ring"]


class HandOffs:
    """A prefiller and a decoder. The decoder hears of no load's end while `held` is set."""

    def __init__(self, rig, kind=PLAIN, **decoder_options):
        self.prefiller = rig(kind, first_token=True)
        self.prefiller.worker.token = THEIRS
        self.decoder = rig(kind, **({"first_token": True} | decoder_options))
        self.outputs = {}  # By request id.
        self.held = False
        rank = self.decoder.worker.connector._worker
        poll = rank.poll
        rank.poll = lambda timeout: [] if self.held else poll(timeout)

    def prefill(self, prompt=PROMPT, request_id=None, params=None, **sampling):
        params = {"do_remote_decode": True} | (params or {})
        request = self.prefiller.submit(prompt, 1, request_id, {"sampling": sampling}, **params)
        return self.prefiller.run(request).params

    def submit(self, params, prompt=PROMPT, tokens=3, request_id=None, **sampling):
        return self.decoder.submit(prompt, tokens, request_id, {"sampling": sampling}, **params)

    def step_until(self, condition):
        deadline = time.monotonic() + 10
        while not condition():
            assert time.monotonic() < deadline
            for output in self.decoder.step():
                self.outputs.setdefault(output.request_id, []).append(output)

    def tokens(self, request):
        """Return the tokens that have been sent to the request's client."""
        outputs = self.outputs.get(request.request_id, [])
        return [token for output in outputs for token in output.new_token_ids]

    def finish(self, request):
        self.step_until(request.is_finished)
        return self.tokens(request)

    def decode(self, params, *args, **kwargs):
        return self.finish(self.submit(params, *args, **kwargs))

    def loaded(self):
        """Return the tokens of the latest load, which must have succeeded as all before it."""
        loads = self.decoder.stats.data["hit_tokens peer"]
        assert self.decoder.worker.good_loads == len(loads)
        return loads[-1]

    def drain(self):
        self.held = False
        self.decoder.drain()
        self.prefiller.drain()


@pytest.fixture
def pair(rig):
    return HandOffs(rig)


def is_loading(request):
    return str(request.status) == "WAITING_FOR_REMOTE_KVS"


def test_the_token_leaves_in_the_step_that_starts_the_load(pair):
    pair.held = True
    request = pair.submit(pair.prefill())
    pair.step_until(lambda: is_loading(request))
    assert pair.tokens(request) == [THEIRS]
    pair.held = False
    assert pair.finish(request) == EARLY
    assert pair.loaded() == len(PROMPT)
    assert pair.decoder.first_tokens() == {"emitted": 1}
    pair.drain()


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "window" else pytest.mark.slow) for n in KINDS]
)
def test_every_kind_of_cache(rig, name):
    pair = HandOffs(rig, KINDS[name])
    if "eagle" in name:  # A drafter's marks depend on the token, which they take to be SAMPLED.
        pair.prefiller.worker.token = SAMPLED
    expected = ORDINARY if name in RECURRENT or "eagle" in name else EARLY
    lengths = 2, 16, 17, 64, 96, 97, 256, 257, STEP_TOKENS + 1, 384
    for length in lengths:
        prompt = random_prompt(length, name)
        assert pair.decode(pair.prefill(prompt), prompt) == expected
        assert pair.loaded() == (length if name in WHOLE else length - 1)
        pair.decoder.decode([*prompt, *expected, 1])  # The next turn reads what was cached.
    outcome = "engine" if name in RECURRENT else "emitted"
    assert pair.decoder.first_tokens() == {outcome: len(lengths)}
    pair.drain()


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0.5},
        {"seed": 1},
        {"top_k": 5},
        {"repetition_penalty": 1.5},
        {"logit_bias": {5: 1.0}},
        {"allowed_token_ids": [SAMPLED]},
        {"logprobs": 0},
        {"min_tokens": 2},
    ],
    ids=str,
)
def test_a_token_that_was_sampled_otherwise_is_not_used(pair, sampling):
    assert pair.decode(pair.prefill(), **sampling) == ORDINARY
    assert pair.loaded() == len(PROMPT) - 1
    assert pair.decoder.first_tokens() == {"sampling": 1}


@pytest.mark.parametrize(
    ("kept", "minimum", "expected"),
    [(False, 0, EARLY), (False, 2, ORDINARY), (True, 2, EARLY), (True, 0, ORDINARY)],
)
def test_min_tokens_is_taken_for_the_routers_unless_a_proxy_kept_it(pair, kept, minimum, expected):
    params = pair.prefill(params={"kvconn_sampling_kept": kept}, min_tokens=1)
    assert pair.decode(params, min_tokens=minimum) == expected


def test_one_draw_serves_one_sample(pair):
    params = pair.prefill(request_id="cmpl-a-0")
    names = "1_cmpl-a-0", "cmpl-a-1", "0_cmpl-a-0", "cmpl-b-0"
    requests = [pair.submit(params, request_id=name) for name in names]
    replies = [pair.finish(request) for request in requests]
    assert replies[:2] == [ORDINARY, ORDINARY]
    assert sorted(replies[2:]) == sorted([EARLY, ORDINARY])  # Either may be granted first.
    assert pair.decoder.first_tokens() == {"sampling": 2, "emitted": 1, "used": 1}
    pair.drain()


def test_a_stop_token_ends_the_request_and_is_not_drawn_again(pair):
    pair.held = True
    request = pair.submit(pair.prefill(), stop_token_ids=[THEIRS])
    assert pair.finish(request) == [THEIRS]
    (output,) = pair.outputs[request.request_id]
    assert (output.finish_reason, output.stop_reason) == (FinishReason.STOP, THEIRS)
    assert pair.decoder.scheduler.get_kv_cache_usage() > 0  # The load may still be writing.
    pair.drain()


@pytest.mark.parametrize("stop_tokens", [[], [THEIRS]])
@pytest.mark.parametrize("free_blocks, used", [([9, 0], True), ([0, 9], False)])
def test_whether_a_token_is_used_does_not_depend_on_the_token(
    pair, monkeypatch, stop_tokens, free_blocks, used
):
    """A stop token is emitted a moment later than others, when the cache may be fuller."""
    counts = list(free_blocks)
    monkeypatch.setattr(OutputHooks, "unreserved_blocks", lambda _: counts[0])
    execute = pair.decoder.worker.execute_model

    def execute_and_change_room(step, **keywords):
        if step.kv_connector_metadata.step.loads:
            counts.pop(0)
        return execute(step, **keywords)

    pair.decoder.worker.execute_model = execute_and_change_room
    tokens = pair.finish(pair.submit(pair.prefill(), stop_token_ids=stop_tokens))
    assert (tokens[0] == THEIRS) == used


def test_a_request_with_room_for_one_token_samples_it(pair):
    assert pair.decode(pair.prefill(), tokens=1) == [SAMPLED]
    longest = random_prompt(2047, "longest")
    assert pair.decode(pair.prefill(longest), longest) == [SAMPLED]
    assert pair.decoder.first_tokens() == {"one_token": 2}


def test_a_decoder_that_has_the_prompt_samples_the_token(pair):
    prompt = PROMPT[:33]
    pair.decoder.decode(prompt)
    assert pair.decode(pair.prefill(prompt), prompt) == ORDINARY
    assert pair.decoder.first_tokens() == {"no_load": 1}
    pair.drain()


@pytest.mark.parametrize("first_token", [True, False])
def test_usage_counts_the_prefillers_cache_hits(rig, first_token):
    pair = HandOffs(rig, first_token=first_token)
    pair.prefiller.decode(PROMPT[:40])
    request = pair.submit(pair.prefill())
    pair.finish(request)
    stats = pair.outputs[request.request_id][0].prefill_stats
    assert (stats.num_cached_tokens, stats.num_cache_creation_tokens) == (32, 64)
    assert stats.num_external_cached_tokens == pair.loaded()


@pytest.fixture
def late(monkeypatch):
    """Return a list, and keep every first token from its decoder while that list is empty."""
    arrived = []
    fetch = Consumer.first_token
    monkeypatch.setattr(Consumer, "first_token", lambda *args: fetch(*args) if arrived else None)
    return arrived


@pytest.mark.parametrize("length", [96, 100])
@pytest.mark.parametrize("comes", ["during the load", "with its end", "never"])
def test_a_token_may_come_after_the_grant(late, rig, comes, length):
    pair = HandOffs(rig)
    pair.held = True
    request = pair.submit(pair.prefill(PROMPT[:length]), PROMPT[:length])
    pair.step_until(lambda: is_loading(request))
    assert not pair.decoder.scheduler.schedule().kv_connector_metadata.idle
    assert pair.tokens(request) == []
    if comes == "during the load":
        late.append(True)
        pair.step_until(lambda: pair.tokens(request))
    elif comes == "with its end":
        connector = pair.decoder.worker.connector
        report = connector.get_transfer_results

        def report_and_deliver(finished):
            results = report(finished)
            late.extend(results.finished_recving)
            return results

        connector.get_transfer_results = report_and_deliver
    pair.held = False
    assert pair.finish(request) == (ORDINARY if comes == "never" else EARLY)
    assert pair.loaded() == length
    assert pair.decoder.first_tokens() == {"absent" if comes == "never" else "emitted": 1}
    pair.drain()


def fail_next_load(pair):
    """Start a hand-off whose claim will be granted, and whose load will fail."""
    params = pair.prefill()
    pair.prefiller.worker.connector.unregister_kv_caches()
    return pair.submit(params)


def test_after_a_failed_load_the_request_goes_on_from_its_token(rig):
    pair = HandOffs(rig, policy="recompute", timeout=0.5)
    request = fail_next_load(pair)
    assert pair.finish(request) == EARLY
    assert pair.decoder.worker.failed_loads == [request.request_id]
    pair.drain()


@pytest.mark.parametrize("forgiven", [False, True])
def test_a_failed_load_fails_its_request_under_that_policy_unless_forgiven(rig, forgiven):
    pair = HandOffs(rig, policy="fail", timeout=0.5)
    request = fail_next_load(pair)
    if forgiven:
        hooks = OutputHooks(pair.decoder.core, lambda out: hooks.forgive_failed_load(out, request))
    assert pair.finish(request) == (EARLY if forgiven else [THEIRS])
    assert pair.decoder.worker.failed_loads == [request.request_id]
    reason = pair.outputs[request.request_id][-1].finish_reason
    assert reason == (FinishReason.LENGTH if forgiven else FinishReason.ERROR)
    pair.drain()


def test_an_abort_after_the_token_leaves_nothing(pair):
    pair.held = True
    request = pair.submit(pair.prefill())
    pair.step_until(lambda: pair.tokens(request))
    pair.decoder.abort(request)
    pair.drain()


def test_a_preempted_request_keeps_its_token(pair):
    request = pair.submit(pair.prefill(), tokens=4)
    pair.step_until(lambda: len(pair.tokens(request)) == 2)
    assert pair.decoder.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert pair.finish(request) == [*EARLY, SAMPLED]
    assert request.num_preemptions == 1
    pair.drain()


def test_loads_that_fill_the_cache_do_not_all_wait_for_one_more_block(rig):
    pair = HandOffs(rig)
    small = {"num_gpu_blocks_override": 9, "max_model_len": 128}  # One is vLLM's null block.
    pair.decoder = rig(replace(PLAIN, arguments=small), first_token=True)
    prompts = [random_prompt(64, seed) for seed in "ab"]
    tickets = [pair.prefill(prompt) for prompt in prompts]
    requests = [pair.submit(*hand_off) for hand_off in zip(tickets, prompts, strict=True)]
    time.sleep(0.1)  # Both claims are then granted in the same step.
    assert [len(pair.finish(request)) for request in requests] == [3, 3]
    pair.drain()


def test_a_token_of_earlier_weights_is_not_emitted(late, rig):
    pair = HandOffs(rig)
    pair.held = True
    request = pair.submit(pair.prefill())
    pair.step_until(lambda: is_loading(request))
    pair.decoder.update_weights(1)
    late.append(True)
    pair.held = False
    assert pair.finish(request) == ORDINARY


@pytest.mark.parametrize("name", ["sparse", "window", "linear", "eagle"])
def test_a_router_may_append_the_token_to_the_prompt(rig, name):
    pair = HandOffs(rig, KINDS[name])
    assert pair.decode(pair.prefill(), [*PROMPT, THEIRS]) == ORDINARY
    assert pair.loaded() == len(PROMPT) - (name not in WHOLE)
    assert pair.decoder.first_tokens() == {"appended": 1}
    pair.drain()


def test_a_calls_longer_prompt_is_not_taken_for_an_appended_one(pair):
    longer = random_prompt(len(PROMPT) + 1, "longer")
    params = pair.prefill(request_id="cmpl-a-0")
    pair.prefill(longer, request_id="cmpl-a-1")
    assert pair.decode(params, longer, request_id="cmpl-a-1") == EARLY
    assert pair.loaded() == len(longer)


@pytest.mark.parametrize(
    "sample", [None, Sample(-1), Sample(1 << 40), Sample(THEIRS, [THEIRS], [0.0])], ids=str
)
def test_a_malformed_token_is_ignored(pair, monkeypatch, sample):
    encode = TokenSender.encoded_token

    def spoil(sender, state):
        token = msgspec.msgpack.decode(encode(sender, state), type=FirstToken)
        return msgspec.msgpack.encode(msgspec.structs.replace(token, sample=sample))

    monkeypatch.setattr(TokenSender, "encoded_token", spoil)
    assert pair.decode(pair.prefill()) == ORDINARY
    assert pair.decoder.first_tokens() == {"absent": 1}


def test_a_token_that_the_grammar_refuses_is_not_emitted(pair, monkeypatch):
    """Equal digests should rule this out. The rig has no tokenizer, so it has no real grammar."""
    monkeypatch.setattr(OutputHooks, "grammar_allows", lambda *_: False)
    assert pair.decode(pair.prefill()) == ORDINARY
    assert pair.decoder.first_tokens() == {"grammar": 1}


@pytest.mark.parametrize("sampling", [{"logprobs": 129}, {"prompt_logprobs": 1}], ids=str)
def test_a_ticket_carries_only_a_few_logprobs(pair, sampling):
    assert pair.decode(pair.prefill(**sampling), **sampling) == ORDINARY
    assert pair.decoder.first_tokens() == {"request": 1}
    pair.drain()


@pytest.mark.parametrize(
    ("architecture", "has_image", "outcome"),
    [
        ("HYV4VLForConditionalGeneration", True, "engine"),
        ("HYV4VLForConditionalGeneration", False, "emitted"),
        ("Qwen3VLForConditionalGeneration", True, "emitted"),
    ],
)
def test_no_token_reaches_a_model_that_searches_the_tokens_for_its_images(
    pair, monkeypatch, architecture, has_image, outcome
):
    monkeypatch.setattr("vllm.config.ModelConfig.uses_mrope", True)
    monkeypatch.setattr("vllm.config.ModelConfig.architecture", architecture)
    monkeypatch.setattr("vllm.v1.request.Request.has_encoder_inputs", False)  # A rig has none.
    image = MultiModalFeatureSpec(None, "image", "a" * 64, PlaceholderRange(offset=5, length=8))
    inputs = {"mm_features": [image] if has_image else []}
    prefill = pair.prefiller.submit(PROMPT, 1, inputs=inputs, do_remote_decode=True)
    request = pair.decoder.submit(PROMPT, inputs=inputs, **pair.prefiller.run(prefill).params)
    assert pair.finish(request) == (EARLY if outcome == "emitted" else ORDINARY)
    assert pair.loaded() == len(PROMPT) - (outcome != "emitted")
    assert pair.decoder.first_tokens() == {outcome: 1}


@pytest.mark.slow
def test_a_seed_beside_a_drafter_takes_the_ordinary_path(rig):
    pair = HandOffs(rig, KINDS["eagle"])
    assert pair.decode(pair.prefill(seed=1), seed=1) == ORDINARY
    assert pair.decoder.first_tokens() == {"engine": 1}


def test_the_option_turns_it_off_at_either_end(rig):
    pair = HandOffs(rig, first_token=False)
    assert pair.decode(pair.prefill()) == ORDINARY
    assert pair.decoder.first_tokens() == {"off": 1}
    pair.prefiller, pair.decoder = pair.decoder, pair.prefiller
    prompt = random_prompt(50, "back")
    assert pair.decoder.decode(prompt, pair.prefill(prompt)) == len(prompt) - 1
    assert pair.decoder.first_tokens() == {"absent": 1}


def test_it_turns_itself_off_in_a_vllm_that_differs(rig, monkeypatch, caplog):
    update = Scheduler.update_from_output
    monkeypatch.setattr(Scheduler, "update_from_output", lambda self, a, b: update(self, a, b))
    pair = HandOffs(rig)
    assert "is not as kvconn expects: its update_from_output takes a, b" in caplog.text
    assert pair.decode(pair.prefill()) == ORDINARY
    assert pair.loaded() == len(PROMPT) - 1
    assert pair.decoder.first_tokens() == {"off": 1}
