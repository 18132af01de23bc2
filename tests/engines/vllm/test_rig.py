"""Every kind of cache under vLLM's real scheduler. Each step checks every byte that it attends."""

from dataclasses import replace

import pytest
from vllm.v1.core.single_type_kv_cache_manager import SinkFullAttentionManager

from kvconn.engines.vllm import caches
from tests.helpers.models import random_prompt
from tests.helpers.vllm.rig import CHUNK, Kind
from tests.helpers.vllm.rig_kinds import KINDS, PLAIN, kv, windowed

LENGTHS = 1, 2, 17, 33, 49, 115, 129, 256, 257, CHUNK + 1, CHUNK + 4, 383, 700
MANY_LEGS = "window", "linear", "sparse", "v4-ring"
ALIGNED = "v4-replay", "v4-ring"  # vLLM rebuilds their windows, from the end of a block


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "shm") for name in KINDS), *((name, "tcp") for name in MANY_LEGS)],
)
def test_hand_off(rig, name, backend):
    prefiller, decoder = (rig(KINDS[name], backend=backend) for _ in range(2))
    for length in LENGTHS:
        prompt = random_prompt(length, name)
        assert decoder.decode(prompt, prefiller.prefill(prompt)) == length - 1
    longer = prompt + random_prompt(300, name)  # past a local hit on both sides
    assert decoder.decode(longer, prefiller.prefill(longer)) >= 299
    for length in range(640, 700, 7):  # what was loaded is now in the decoder's own cache
        decoder.decode([*prompt[:length], 1, 2])
    prefiller.drain(), decoder.drain()


@pytest.mark.parametrize("name", KINDS)
def test_hand_off_through_a_store(rig, name):
    prefiller, decoder = (rig(KINDS[name], store=True, backend="store") for _ in range(2))
    for length in LENGTHS:
        prompt, unit = random_prompt(length, name), 256 if name in ALIGNED else 1
        assert decoder.decode(prompt, prefiller.prefill(prompt)) == (length - 1) // unit * unit
    prefiller.drain(), decoder.drain()


@pytest.mark.parametrize(
    "name", [name for name in KINDS if name not in ("linear-uncached", "dflash")]
)
def test_a_second_engine_loads_what_the_first_saved(rig, name):
    first, second = (rig(KINDS[name], store=True) for _ in range(2))
    prompt = random_prompt(1100, name)
    assert first.decode(prompt[:600]) == 0
    first.forget()
    assert second.decode(prompt) == (576 if "linear" in name else 512 if name in ALIGNED else 592)
    second.drain()
    first.decode(prompt[:300])
    assert first.decode(prompt) >= 1024 - 304


def test_a_drafters_kv_is_not_shared_with_a_prompt_that_goes_on_otherwise(rig):
    first, second = (rig(KINDS["eagle"], store=True) for _ in range(2))
    prompt = random_prompt(600, "ahead")
    first.decode(prompt)
    first.drain()
    assert second.decode([*prompt[:512], 1, 2, 3]) == 256


def test_only_the_live_window_moves(rig):
    prefiller, decoder = rig(windowed(16)), rig(windowed(16))
    results, poll = [], decoder.worker.connector._worker.poll
    decoder.worker.connector._worker.poll = lambda wait: results.extend(new := poll(wait)) or new
    decoder.decode(prompt := random_prompt(1001, "live"), prefiller.prefill(prompt))
    assert [result.nbytes for result in results] == [(2 * 1000 + 4 * (1000 - 896)) * 128]


def test_windows_of_other_block_sizes_load_or_miss(rig):
    prefiller, decoder, loaded = rig(windowed(16)), rig(windowed(64)), {}
    for length in 300, CHUNK + 2, 500:
        prompt = random_prompt(length, "sizes")
        loaded[length] = decoder.decode(prompt, prefiller.prefill(prompt))
    assert loaded == {300: 299, CHUNK + 2: 0, 500: 499}
    prefiller.drain()


def test_pages_of_another_size_are_a_miss(rig):
    kind = KINDS["cpu-pages"]
    layers = {name: replace(layer, spec=kv(64)) for name, layer in kind.layers.items()}
    prefiller, decoder = rig(kind), rig(replace(kind, layers=layers, block_size=64))
    prompt = random_prompt(200, "pages")
    assert decoder.decode(prompt, prefiller.prefill(prompt)) == 0
    prefiller.drain()


def test_the_check_notices_pages_that_are_cut_by_token(rig):
    kind = replace(KINDS["cpu-pages"], backend=PLAIN.backend)
    prefiller, decoder = rig(kind), rig(kind)
    with pytest.raises(AssertionError, match="is wrong at"):
        decoder.decode(prompt := random_prompt(40, "cut"), prefiller.prefill(prompt))


def test_a_hybrids_ranks_are_not_taken_for_copies_by_the_configs_heads(rig, monkeypatch):
    """Its window layers may have more KV heads than the config's one figure."""
    engine = rig(windowed(16, num_kv_heads=1))
    config, cache = engine.core.vllm_config, engine.scheduler.kv_cache_config
    monkeypatch.setattr(config.parallel_config, "tensor_parallel_size", 64)
    monkeypatch.setattr(caches, "get_tensor_model_parallel_rank", lambda: 33)
    layers = caches.describe(config, cache, engine.worker._tensors).layers.values()
    assert {(layer.first_head, layer.total_heads) for layer in layers} == {(33, 64)}


def test_an_unknown_cache_is_refused_by_name(rig):
    with pytest.raises(ValueError, match="cannot move a SinkFullAttention cache"):
        rig(Kind({"a": SinkFullAttentionManager.layer_config(kv(), sink_len=16)}))
