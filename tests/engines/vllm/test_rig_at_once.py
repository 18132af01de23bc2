"""Both legs at once under vLLM's real scheduler, with each engine stepped by the test.

The prefiller samples THEIRS and the decoder SAMPLED, so a reply shows whose each token is.
"""

import itertools
import time
from dataclasses import replace
from unittest import mock

import pytest

pytest.importorskip("vllm")

from vllm.v1.request import RequestStatus

from kvconn.handoff.consumer import Consumer
from tests.helpers.models import random_prompt
from tests.helpers.vllm.marks import SAMPLED
from tests.helpers.vllm.rig import STEP_TOKENS
from tests.helpers.vllm.rig_kinds import KINDS, PLAIN

THEIRS = 9
EARLY = [THEIRS, SAMPLED, SAMPLED]
ORDINARY = [SAMPLED] * 3
LONG = random_prompt(3 * STEP_TOKENS + 50, "at once")


def with_blocks(kind, blocks):
    small = {"num_gpu_blocks_override": blocks, "max_model_len": 1100}
    return replace(kind, arguments=kind.arguments | small)


class Legs:
    """A prefiller and a decoder, and a router's part in sending them the legs at once."""

    def __init__(self, rig, kind=PLAIN, decoder_kind=None, prefiller_options=None, **options):
        options = {"first_token": True} | options
        self.prefiller = rig(kind, **options | (prefiller_options or {}))
        self.prefiller.worker.token = THEIRS
        self.decoder = rig(decoder_kind or kind, **options)
        self.outputs = {}  # By request id.
        self._numbers = itertools.count()
        prompt = random_prompt(20, "in turn")
        self.first_reply = self.prefiller.prefill(prompt)
        self.address = self.first_reply["kvconn_prefiller"]
        self.decoder.decode(prompt, self.first_reply)
        self.drain()
        self._loads_before = self.decoder.worker.good_loads

    def prefill(self, prompt=LONG, call="c", tokens=1):
        name = f"prefill{next(self._numbers)}"
        return self.prefiller.submit(prompt, tokens, name, do_remote_decode=True, kvconn_call=call)

    def decode(self, prompt=LONG, call="c", **inputs):
        params = {"do_remote_prefill": True, "kvconn_prefiller": self.address, "kvconn_call": call}
        return self.decoder.submit(prompt, 3, f"decode{next(self._numbers)}", inputs, **params)

    def step(self, engine):
        for output in engine.step():
            self.outputs.setdefault(output.request_id, []).append(output)

    def step_until(self, condition, *engines):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            for engine in engines or (self.prefiller, self.decoder):
                self.step(engine)

    def step_for(self, seconds, engine):
        end = time.monotonic() + seconds
        self.step_until(lambda: time.monotonic() > end, engine)

    def start_streaming(self, prompt=LONG, call="c"):
        """Compute one chunk, and let the decoder start its load. Return both requests."""
        prefill = self.prefill(prompt, call)
        decode = self.decode(prompt, call)
        self.step(self.prefiller)
        self.step_until(lambda: is_loading(decode), self.decoder)
        return prefill, decode

    def preempt_prefills(self, decode):
        """Make the prefiller start anew, and wait until the decoder has given its load up."""
        self.step_for(0.05, self.decoder)
        assert self.prefiller.scheduler.reset_prefix_cache(reset_running_requests=True)
        for tensor in self.prefiller.worker.tensors.values():
            tensor.zero_()
        self.step(self.prefiller)
        self.step_until(lambda: not is_loading(decode), self.decoder)

    def finish(self, request, *engines):
        """Return the tokens that the request's client gets."""
        self.step_until(request.is_finished, *engines)
        outputs = self.outputs[request.request_id]
        return [token for output in outputs for token in output.new_token_ids]

    def reply(self, request):
        self.step_until(request.is_finished, self.prefiller)
        return self.outputs[request.request_id][-1].kv_transfer_params

    def drain(self):
        self.decoder.drain()
        self.prefiller.drain()

    @property
    def loads(self):
        return self.decoder.worker.good_loads - self._loads_before

    @property
    def streamed_bytes(self):
        return sum(self.decoder.stats.data.get("streamed_bytes", []))


def is_loading(request):
    return request.status == RequestStatus.WAITING_FOR_REMOTE_KVS


@pytest.mark.parametrize("order", ["decoder first", "prefiller first", "prefill finished"])
def test_the_legs_may_arrive_in_any_order(rig, order):
    legs = Legs(rig)
    if order == "decoder first":
        decode = legs.decode()
        legs.step_for(0.05, legs.decoder)
        prefill = legs.prefill()
    else:
        prefill = legs.prefill()
        if order == "prefill finished":
            legs.reply(prefill)
        decode = legs.decode()
    assert legs.finish(decode) == EARLY
    assert legs.loads == 1
    assert legs.reply(prefill)["kvconn_prefiller"] == legs.address
    legs.drain()
    assert legs.decoder.failures() == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, backend", [("plain", "shm"), ("v4", "shm"), *((name, "tcp") for name in KINDS)]
)
def test_every_kind_of_cache_streams_or_waits_for_the_end(rig, name, backend):
    kind = KINDS.get(name, PLAIN)
    legs = Legs(rig, kind, backend=backend)
    prefill, decode = legs.start_streaming()
    while not prefill.is_finished():
        legs.step_for(0.03, legs.decoder)
        legs.step(legs.prefiller)
    legs.finish(decode)  # Each step checks the bytes that it reads.
    assert legs.loads == 1
    assert legs.decoder.failures() == {}
    assert bool(legs.streamed_bytes) == (name != "only-windows")
    legs.drain()


def test_a_decoder_holds_no_blocks_while_the_prefill_is_queued(rig):
    legs = Legs(rig, timeout=0.4)
    legs.prefill()
    decode = legs.decode()
    legs.step_for(1, legs.decoder)
    assert legs.decoder.scheduler.get_kv_cache_usage() == 0
    assert legs.finish(decode) == EARLY
    assert legs.loads == 1


def test_a_decoder_does_not_search_its_cache_in_every_step_while_the_prefill_is_queued(rig):
    legs = Legs(rig)
    legs.prefill()
    decode = legs.decode()
    coordinator = legs.decoder.scheduler.kv_cache_manager.coordinator
    search = coordinator.find_longest_cache_hit
    with mock.patch.object(coordinator, "find_longest_cache_hit", wraps=search) as searches:
        for _ in range(5):
            legs.step(legs.decoder)
    assert searches.call_count == 1
    assert legs.finish(decode) == EARLY


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_idle_decoder_blocks_for_news_unless_other_ranks_step_with_it(rig, ranks):
    legs = Legs(rig, decoder_kind=replace(PLAIN, arguments={"data_parallel_size": ranks}))
    legs.decode()
    with mock.patch.object(Consumer, "receive", return_value=False) as receive:
        legs.step(legs.decoder)
    assert any(call.args[0] for call in receive.call_args_list) == (ranks == 1)


def test_after_a_preemption_the_decoder_frees_its_blocks_and_loads_the_finished_kv(rig):
    legs = Legs(rig)
    _, decode = legs.start_streaming()
    legs.preempt_prefills(decode)
    legs.step_for(0.05, legs.decoder)
    assert legs.decoder.scheduler.get_kv_cache_usage() == 0

    assert legs.finish(decode) == EARLY  # vLLM's policy for failed loads is "fail".
    assert legs.loads == 1
    assert legs.decoder.failures() == {"load lease_over": 1}
    legs.drain()


def test_a_prefill_that_goes_back_disowns_what_it_has_streamed(rig):
    legs = Legs(rig)
    prefill, decode = legs.start_streaming()
    legs.step_for(0.05, legs.decoder)
    prefill.num_computed_tokens = 0  # vLLM does this when another connector's load has failed.
    assert legs.finish(decode) == EARLY
    assert legs.decoder.failures() == {"load lease_over": 1}
    assert legs.loads == 1
    legs.drain()


@pytest.mark.parametrize("end", ["abort", "new weights", "close"])
def test_the_decoder_computes_the_prompt_if_the_prefill_comes_to_nothing(rig, end):
    legs = Legs(rig, timeout=0.5)
    prefill, decode = legs.start_streaming()
    if end == "abort":
        legs.prefiller.abort(prefill)
    elif end == "new weights":
        legs.prefiller.update_weights(1)
        legs.prefiller.submit([1, 2, 3])  # The engine looks at its weights when a request arrives.
    else:
        legs.prefiller.close()
    engines = [legs.decoder] if end == "close" else []
    assert legs.finish(decode, *engines) == ORDINARY
    assert legs.loads == 0
    legs.decoder.drain()
    if end != "close":
        legs.prefiller.drain()


def test_the_decoder_computes_the_prompt_if_the_prefiller_stalls(rig):
    legs = Legs(rig, timeout=0.4, lease=1)
    prefill, decode = legs.start_streaming()
    assert legs.finish(decode, legs.decoder) == ORDINARY
    assert legs.reply(prefill)["kvconn_released"]
    legs.drain()


def test_the_decoder_computes_the_prompt_if_the_prefiller_never_gets_it(rig):
    legs = Legs(rig, timeout=0.4)
    assert legs.finish(legs.decode()) == ORDINARY
    assert legs.decoder.failures() == {"miss timeout": 1}


def test_the_decoder_does_not_wait_for_a_prefiller_that_got_another_prompt(rig):
    legs = Legs(rig, timeout=30)
    legs.prefill()
    assert legs.finish(legs.decode(random_prompt(100, "other"))) == ORDINARY
    assert legs.loads == 0
    legs.drain()


@pytest.mark.parametrize("streaming", [False, True])
def test_nothing_stays_held_after_the_decoder_aborts(rig, streaming):
    legs = Legs(rig)
    prefill, decode = legs.start_streaming() if streaming else (legs.prefill(), legs.decode())
    legs.decoder.abort(decode)
    legs.step_for(0.05, legs.decoder)
    legs.reply(prefill)
    legs.drain()


def test_a_decoder_that_has_the_prompt_lets_the_prefiller_hold_nothing(rig):
    legs = Legs(rig)
    prompt = random_prompt(97, "cached")
    legs.decoder.decode(prompt)
    prefill = legs.prefill(prompt)
    assert legs.finish(legs.decode(prompt), legs.decoder) == ORDINARY
    time.sleep(0.1)
    assert legs.reply(prefill) == {"kvconn_released": True, "kvconn_prefiller": legs.address}
    legs.drain()


def test_a_rejected_call_lets_the_prefiller_hold_nothing(rig):
    legs = Legs(rig)
    legs.reply(legs.prefill())
    legs.decoder.abort(legs.decode([0], abort_immediately=True))
    legs.drain()
    assert legs.decoder.failures() == {}


def test_a_full_decoder_takes_its_requests_one_after_another(rig):
    legs = Legs(rig, decoder_kind=with_blocks(PLAIN, 80))
    prompts = [random_prompt(len(LONG), number) for number in range(3)]
    decodes = [legs.decode(prompt, f"c{number}") for number, prompt in enumerate(prompts)]
    for number in reversed(range(3)):  # The prefiller takes them in the opposite order.
        legs.prefill(prompts[number], f"c{number}")
    assert [legs.finish(decode) for decode in decodes] == [EARLY] * 3
    assert legs.loads == 3
    legs.drain()


def test_streaming_loads_hold_at_most_half_of_the_cache(rig):
    chunked = replace(PLAIN, arguments={"long_prefill_token_threshold": 96})
    legs = Legs(rig, chunked, with_blocks(PLAIN, 120))
    prompts = [random_prompt(400, number) for number in range(3)]
    decodes = [legs.decode(prompt, f"c{number}") for number, prompt in enumerate(prompts)]
    for number, prompt in enumerate(prompts):
        legs.prefill(prompt, f"c{number}")
    legs.step(legs.prefiller)
    legs.step_until(lambda: sum(map(is_loading, decodes)) >= 2, legs.decoder)
    legs.step_for(0.1, legs.decoder)
    assert sum(map(is_loading, decodes)) == 2
    assert [legs.finish(decode) for decode in decodes] == [EARLY] * 3
    assert legs.loads == 3


def test_a_bad_address_is_a_miss(rig):
    legs = Legs(rig)
    for number, address in enumerate(["x", None, 7, {"a": 1}, "\ud800"]):
        legs.address = address
        assert legs.finish(legs.decode(random_prompt(50, number))) == ORDINARY
    assert legs.decoder.failures() == {"miss bad_ticket": 5}


def test_the_address_changes_with_a_reset(rig):
    legs = Legs(rig)
    assert legs.prefiller.scheduler.reset_prefix_cache(reset_connector=True)
    assert legs.reply(legs.prefill())["kvconn_prefiller"] != legs.address


def test_a_decoder_says_that_it_can_take_the_legs_at_once(rig):
    decoder = rig(PLAIN)
    reply = decoder.run(decoder.submit([1, 2], 1, kvconn_describe=True))
    assert reply.params == {"kvconn_at_once": True}


def test_only_the_option_push_makes_vllm_router_send_the_legs_at_once(rig):
    assert "transfer_mode" not in Legs(rig).first_reply
    assert Legs(rig, prefiller_options={"push": True}).first_reply["transfer_mode"] == "push"


def test_a_second_try_may_need_most_of_the_cache(rig):
    legs = Legs(rig, decoder_kind=with_blocks(PLAIN, 80))
    _, decode = legs.start_streaming()
    legs.preempt_prefills(decode)
    assert legs.finish(decode) == EARLY
    assert legs.loads == 1
    legs.drain()


def test_a_request_that_waits_for_its_second_try_keeps_no_other_from_loading(rig):
    legs = Legs(rig, decoder_kind=with_blocks(PLAIN, 80))
    other = random_prompt(500, "other")
    _, decode = legs.start_streaming()
    legs.preempt_prefills(decode)
    params = rig(PLAIN).prefill(other)
    legs.finish(legs.decoder.submit(other, **params), legs.decoder)
    assert legs.loads == 1


def test_new_weights_in_the_decoder_do_not_fail_a_request_that_streams(rig):
    legs = Legs(rig)
    prefill, decode = legs.start_streaming()
    legs.decoder.update_weights(1)
    assert legs.finish(decode, legs.decoder) == ORDINARY
    assert legs.reply(prefill)["kvconn_released"]
    legs.drain()


def test_a_request_that_is_both_legs_does_not_wait_for_itself(rig):
    engine = rig(PLAIN)
    address = engine.prefill([1, 2])["kvconn_prefiller"]
    flags = {"do_remote_decode": True, "do_remote_prefill": True}
    engine.run(engine.submit(LONG, kvconn_prefiller=address, kvconn_call="c", **flags))
    assert engine.failures() == {"miss role": 1}


def test_a_load_that_ends_before_the_token_comes_is_not_reported_as_a_cache_hit(rig):
    with mock.patch.object(Consumer, "first_token", return_value=None):
        legs = Legs(rig)
        _, decode = legs.start_streaming()
        assert legs.finish(decode) == ORDINARY
    assert legs.loads == 1
    stats = legs.outputs[decode.request_id][0].prefill_stats
    assert stats.num_cached_tokens == 0
    assert stats.num_cache_creation_tokens > 0
