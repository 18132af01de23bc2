"""Every kind of cache under vLLM's real scheduler. Each step checks every byte that it attends."""

import math
import queue
import threading
import time
from dataclasses import replace

import pytest

pytest.importorskip("vllm")

from vllm.v1.request import RequestStatus

from kvconn.engines.vllm import compat
from kvconn.engines.vllm.cache import describe_cache
from kvconn.store.search import Search
from tests.helpers.models import random_prompt
from tests.helpers.vllm.layers import full_layer, sink_layer
from tests.helpers.vllm.rig import STEP_TOKENS, CacheKind, tensor_parallel_rank
from tests.helpers.vllm.rig_kinds import KINDS, PLAIN, kv_spec, sliding_windows

LENGTHS = 1, 2, 17, 33, 49, 115, 129, 256, 257, STEP_TOKENS + 1, STEP_TOKENS + 4, 383, 700
SEVERAL_GROUPS = "window", "linear", "sparse", "v4-ring"
REBUILT = "v4-replay", "v4-ring"  # vLLM rebuilds their windows, from the end of a block.
REUSABLE = [name for name in KINDS if name not in ("linear-uncached", "dflash")]
QUICK = "window", "linear"


def cases(names, *more_arguments):
    """Return a case for each kind, and mark all but a few as slow."""
    return [
        pytest.param(name, *more_arguments, marks=() if name in QUICK else pytest.mark.slow)
        for name in names
    ]


def hand_off(prefiller, decoder, prompt):
    """Return how many tokens the decoder loaded."""
    return decoder.decode(prompt, prefiller.prefill(prompt))


@pytest.mark.parametrize(("name", "backend"), cases(KINDS, "shm") + cases(SEVERAL_GROUPS, "tcp"))
def test_hand_off(rig, name, backend):
    prefiller = rig(KINDS[name], backend=backend)
    decoder = rig(KINDS[name], backend=backend)
    for length in LENGTHS:
        prompt = random_prompt(length, name)
        assert hand_off(prefiller, decoder, prompt) == length - 1
    longer = prompt + random_prompt(300, name)  # Both sides have a local hit on this one.
    assert hand_off(prefiller, decoder, longer) >= 299
    # The decoder's own hit ends inside this prompt's last window.
    hand_off(prefiller, decoder, prompt[:512] + random_prompt(20, "tail"))
    for length in range(640, 700, 7):  # What was loaded is now in the decoder's own cache.
        decoder.decode([*prompt[:length], 1, 2])
    prefiller.drain()
    decoder.drain()


@pytest.mark.parametrize("name", cases(KINDS))
def test_hand_off_through_a_store(rig, name):
    prefiller = rig(KINDS[name], store=True, backend="store")
    decoder = rig(KINDS[name], store=True, backend="store")
    alignment = 256 if name in REBUILT else 1
    for length in LENGTHS:
        expected = (length - 1) // alignment * alignment
        assert hand_off(prefiller, decoder, random_prompt(length, name)) == expected
    prefiller.drain()
    decoder.drain()


@pytest.mark.parametrize("on_tmpfs", [True, False])
def test_a_lookup_costs_a_busy_engine_no_step_only_on_tmpfs(rig, monkeypatch, on_tmpfs):
    monkeypatch.setattr("kvconn.store.backends.file._is_tmpfs", lambda _: on_tmpfs)
    monkeypatch.setattr("kvconn.engines.vllm.store.IDLE_WAIT_SECONDS", 60)
    engine = rig(PLAIN, store=True)
    prompt = random_prompt(300, "stored")
    engine.decode(prompt)
    engine.clear_prefix_cache()
    engine.submit(random_prompt(20, "running"), tokens=500)
    engine.step()

    may_search = threading.Event()
    real_run = Search.run

    def run_later(search):
        may_search.wait(0.05 if on_tmpfs else 60)
        real_run(search)

    monkeypatch.setattr(Search, "run", run_later)
    request = engine.submit(prompt)
    engine.step()
    has_begun_to_load = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    may_search.set()

    assert has_begun_to_load == on_tmpfs
    assert engine.run(request).loaded_tokens == 288


@pytest.mark.parametrize("name", cases(REUSABLE))
def test_a_second_engine_loads_what_the_first_saved(rig, name):
    first = rig(KINDS[name], store=True)
    second = rig(KINDS[name], store=True)
    if name == "eagle-linear" and compat.older_than("0.34"):
        expected = 528  # With a connector, these versions keep a drafter's state a block earlier.
    elif "linear" in name:
        expected = 576
    elif name in REBUILT:
        expected = 512
    else:
        expected = 592
    prompt = random_prompt(1100, name)
    assert first.decode(prompt[:600]) == 0
    first.clear_prefix_cache()
    assert second.decode(prompt) == expected
    second.drain()
    first.decode(prompt[:300])
    assert first.decode(prompt) >= 1024 - 304


def test_a_drafters_kv_is_not_shared_with_a_prompt_that_goes_on_otherwise(rig):
    first = rig(KINDS["eagle"], store=True)
    second = rig(KINDS["eagle"], store=True)
    prompt = random_prompt(600, "ahead")
    first.decode(prompt)
    first.drain()
    assert second.decode([*prompt[:512], 1, 2, 3]) == 256


@pytest.mark.slow
def test_a_recurrent_models_drafter_sees_the_last_token_whatever_the_client_allows(rig):
    prefiller = rig(KINDS["eagle-linear"])
    decoder = rig(KINDS["eagle-linear"])
    prompt = random_prompt(100, "forced")
    last = prompt[-1]
    sampling = {
        "allowed_token_ids": [1],
        "stop_token_ids": [last],
        "min_tokens": 1,
        "logit_bias": {last: -math.inf},
    }
    request = prefiller.submit(prompt, 1, inputs={"sampling": sampling}, do_remote_decode=True)
    reply = prefiller.run(request)

    assert request.stop_reason == last
    # The rig's sampler ignores these two. In vLLM's, each would leave no token to sample.
    assert not request.sampling_params.min_tokens
    assert not request.sampling_params.logit_bias
    assert decoder.decode(prompt, reply.params) == 99


@pytest.mark.slow
def test_a_token_that_has_no_logit_is_not_forced(rig):
    """vLLM admits ids that only the tokenizer has, and its sampler would write out of bounds."""
    prefiller = rig(KINDS["eagle-linear"])
    beyond = prefiller.scheduler.vllm_config.model_config.get_vocab_size()
    request = prefiller.submit([*random_prompt(99, "beyond"), beyond], 1, do_remote_decode=True)
    assert prefiller.run(request).params
    assert request.sampling_params.allowed_token_ids is None


def test_only_the_live_window_moves(rig):
    prefiller = rig(sliding_windows(16))
    decoder = rig(sliding_windows(16))
    hand_off(prefiller, decoder, random_prompt(1001, "live"))
    full_tokens = 2 * 1000
    window_tokens = 4 * (1000 - 896)
    assert decoder.stats.data["bytes load shm-ring"] == [(full_tokens + window_tokens) * 128]


def test_windows_of_other_block_sizes_load_or_miss(rig):
    prefiller = rig(sliding_windows(16))
    decoder = rig(sliding_windows(64))
    loaded = {}
    for length in 300, STEP_TOKENS + 2, 500:
        loaded[length] = hand_off(prefiller, decoder, random_prompt(length, "sizes"))
    assert loaded == {300: 299, STEP_TOKENS + 2: 0, 500: 499}
    assert decoder.failures() == {"miss other_cache": 1}
    prefiller.drain()


def test_pages_of_another_size_are_a_miss(rig):
    kind = KINDS["cpu-pages"]
    layers = {name: full_layer(kv_spec(64)) for name in kind.layers}
    prefiller = rig(kind)
    decoder = rig(replace(kind, layers=layers, block_size=64))
    assert hand_off(prefiller, decoder, random_prompt(200, "pages")) == 0
    assert decoder.failures() == {"miss other_cache": 1}
    prefiller.drain()


def test_the_check_notices_pages_that_are_cut_by_token(rig):
    kind = replace(KINDS["cpu-pages"], backend=PLAIN.backend)
    prefiller = rig(kind)
    decoder = rig(kind)
    with pytest.raises(AssertionError, match="is wrong at"):
        hand_off(prefiller, decoder, random_prompt(40, "cut"))


def test_a_hybrids_ranks_are_not_taken_for_copies_by_the_configs_heads(rig, monkeypatch):
    """Its window layers may have more KV heads than the config's one figure."""
    engine = rig(sliding_windows(16, num_kv_heads=1))
    config = engine.core.vllm_config
    monkeypatch.setattr(config.parallel_config, "tensor_parallel_size", 64)
    with tensor_parallel_rank(33):
        cache = describe_cache(config, engine.scheduler.kv_cache_config, engine.worker.tensors)
    assert {(layer.first_head, layer.total_heads) for layer in cache.layers.values()} == {(33, 64)}


def test_an_unknown_cache_is_refused_by_name(rig):
    layer = sink_layer(kv_spec(), sink_len=16)
    with pytest.raises(ValueError, match="cannot move a SinkFullAttention cache"):
        rig(CacheKind({"a": layer}))


def give_queues(core):
    """Give a core the queues that it would have in a process of its own."""
    core.input_queue = queue.Queue()
    core.output_queue = queue.Queue()


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_core_does_not_sleep_between_a_loads_end_and_its_use(rig, async_scheduling):
    prefiller = rig(PLAIN)
    decoder = rig(replace(PLAIN, arguments={"async_scheduling": async_scheduling}))
    give_queues(decoder.core)
    prompt = random_prompt(100, "no sleep")
    decoder.submit(prompt, **prefiller.prefill(prompt))
    deadline = time.monotonic() + 10
    while not decoder.worker.good_loads:
        assert time.monotonic() < deadline
        _, has_computed = decoder.core.step_fn()
    assert has_computed  # vLLM sleeps after any call for which this is false.


def test_a_sample_that_arrives_during_the_first_ones_load_can_claim_their_lease(rig):
    prefiller = rig(PLAIN)
    decoder = rig(replace(PLAIN, arguments={"async_scheduling": True}))
    give_queues(decoder.core)
    prompt = random_prompt(100, "samples")
    params = prefiller.prefill(prompt)
    first = decoder.submit(prompt, 1, **params)
    decoder.core.input_queue.put("the second sample")
    deadline = time.monotonic() + 10
    while not decoder.worker.good_loads:
        assert time.monotonic() < deadline
        decoder.core.step_fn()
    second = decoder.submit(prompt, 1, **params)  # vLLM empties the queue between two calls.
    while not (first.is_finished() and second.is_finished()):
        assert time.monotonic() < deadline
        decoder.core.step_fn()
    assert decoder.worker.good_loads == 2
