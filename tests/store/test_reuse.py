"""Reusing prefixes: what one engine saves, another loads, unless its KV could differ."""

import math
import random
from dataclasses import replace

import pytest
import torch

import kvconn
from tests.helpers.caches import LAYOUTS
from tests.helpers.store.engines import KV, MLA, STORE_KINDS, Engine, entry_files, prompt, tp
from tests.helpers.store.places import place


@pytest.mark.parametrize("kind", STORE_KINDS)
@pytest.mark.parametrize("model", [KV, MLA], ids=["kv", "mla"])
def test_every_store_serves_an_engine_of_another_shape(kind, model, device, tmp_path):
    other = replace(model, layout="BHLNC", block_size=24, offset=1)
    tokens = prompt(700)
    token_bytes = len(model.layers) * model.heads * sum(model.widths) * 2
    with (
        place(kind, tmp_path) as (options, _),
        Engine(tp(model, 2), device, **options) as writer,
        Engine([other], device, **options) as reader,
    ):
        assert reader.find(tokens) == 0
        written = sum(result.nbytes for result in writer.save(tokens))
        assert written == 688 * token_bytes  # Both ranks hold a latent, but only one writes it.
        assert reader.load(tokens) == 688
        assert reader.save(tokens) == []


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_and_spans(start, device, seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.uint8, torch.bfloat16, torch.float32])
    model = replace(KV, dtype=dtype, widths=(rng.choice([3, 8, 17]), 8), heads=2)

    def random_engine():
        block_size = rng.choice([8, 16, 48, 320])
        shape = replace(
            model,
            layers=tuple(rng.sample(KV.layers, 2)),
            form=rng.choice(["packed", "separate"]),
            layout=rng.choice(LAYOUTS),
            block_size=block_size,
            blocks=math.ceil(1400 / block_size),
        )
        ring_size = rng.choice(["64KiB", "256KiB", "8MiB"])
        ranks = tp(shape, rng.choice([1, 2, 4]))
        return start(*ranks, device=device, ring_size=ring_size)

    tokens = prompt(rng.randrange(2, 1400), seed)
    assert not any(result.error for result in random_engine().save(tokens, hand_off=True))
    first, stop = sorted(rng.sample(range(len(tokens) + 1), 2))
    assert random_engine().load(tokens, first, stop) == len(tokens)


def test_a_cache_on_a_gpu_and_one_on_a_cpu_share_entries(start, device):
    tokens = prompt(304)
    start(KV, device=device).save(tokens)
    start(KV).save(tokens[::-1])
    assert start(KV).load(tokens) == 304
    assert start(KV, device=device).load(tokens[::-1]) == 304


def test_the_longest_stored_prefix_is_found(start):
    engine = start(KV)
    tokens = prompt(900)
    for length in 15, 300, 600:
        engine.save(tokens[:length])
    other = prompt(400, "other")
    assert engine.find(tokens[:15]) == engine.find(other) == 0
    assert engine.load(tokens) == 592
    assert engine.load(tokens[:591] + other) == 512
    assert engine.load(tokens[:500] + other) == 288
    assert engine.load(tokens[:256]) == 256
    assert engine.find(tokens[:255] + other) == 0


def test_a_prompt_is_saved_step_by_step_and_only_once(start, tmp_path):
    engine = start(KV)
    tokens = prompt(800)
    assert engine.find(tokens) == 0
    blocks = engine.compute(tokens)
    saves = [engine.prefixes.save("r", blocks, computed) for computed in (200, 400, 500, 800, 801)]
    spans = [(save.start, save.stop) if save else None for save in saves]
    assert spans == [None, (0, 256), None, (256, 800), None]
    engine.start(saves=[save for save in saves if save])
    assert not any(result.error for result in engine.finish("poll_saves", 2))
    assert len(engine.prefixes.ended()) == 2
    assert engine.prefixes.ended() == []
    assert len(entry_files(tmp_path)) == 4 * 4  # Four chunks of four heads.
    assert start(KV).load(tokens) == 800


def test_the_ranks_take_turns_at_storing_a_latent(start, tmp_path):
    results = start(*tp(MLA, 4)).save(prompt(1024))
    assert [result.nbytes for result in results] == [256 * 2 * 144] * 4
    assert len(entry_files(tmp_path)) == 4


def test_layers_of_both_kinds_in_one_cache(tmp_path, device):
    def cache(fill):
        kv = fill(8, 2, 64, 16, device=device)
        latent = fill(8, 64, 72, device=device)
        return kvconn.KVCache({"kv": kvconn.Layer.packed_kv(kv), "mla": kvconn.Layer.mla(latent)})

    source = cache(torch.randn)
    dest = cache(torch.zeros)
    store = f"file://{tmp_path}"
    with (
        kvconn.Connector(source, store=store) as writer,
        kvconn.Connector(dest, store=store) as reader,
        kvconn.Prefixes({"weights": "w"}, [writer.endpoint], store=store) as prefixes,
    ):
        prefixes.look_up("r", range(512))
        writer.bind(kvconn.Step(saves=[prefixes.save("r", range(8), 512)]))
        writer.start_saves()
        assert not writer.poll_saves(30)[0].error
        prefixes.look_up("r", range(512))
        reader.bind(kvconn.Step([kvconn.Load("r", prefixes.grant("r"), range(8))]))
        reader.start_loads()
        assert reader.poll(30)[0].nbytes == 512 * (32 + 72) * 4
    saved = kvconn.get_kv(source, range(8), 512)
    loaded = kvconn.get_kv(dest, range(8), 512)
    torch.testing.assert_close(saved, loaded, atol=0, rtol=0)


def test_whatever_changes_the_kv_changes_the_key(start):
    tokens = prompt(528)
    inputs = {"context": b"salt", "marks": [(300, b"image-1234")]}
    engine = start(KV)
    engine.save(tokens, **inputs)
    assert start(KV).load(tokens, **inputs) == 528
    for other in [
        start(KV, model={"weights": "other"}),
        start(KV, store_namespace="other"),
        start(replace(KV, dtype=torch.float16)),
        start(replace(KV, widths=(8, 16))),
        start(replace(KV, layers=("a", "c"))),
        start(replace(KV, heads=2)),
        start(replace(KV, scales=(0.5, 1.0))),
    ]:
        assert other.find(tokens, **inputs) == 0
    assert engine.find(tokens, context=b"pepper", marks=inputs["marks"]) == 0
    for marks in [], [(300, b"other-1234")], [(301, b"image-1234")]:
        assert engine.find(tokens, context=b"salt", marks=marks) == 256
    more_marks = [*inputs["marks"], (520, b"more")]
    assert engine.find(tokens, context=b"salt", marks=more_marks) == 512


def test_after_a_reset_an_engine_neither_takes_nor_gives_stale_kv(start):
    engine = start(KV)
    other = start(KV)
    old = prompt(64, "old")
    new = prompt(64, "new")
    engine.save(old)
    engine.prefixes.reset()
    with pytest.raises(ValueError, match="no lookup"):
        engine.prefixes.grant("r")
    assert engine.find(old) == 0
    assert other.load(old) == 64
    engine.save(new)
    assert engine.load(new) == 64
    assert other.find(new) == 0


@pytest.mark.gpu
def test_work_on_the_gpu_comes_before_a_save_and_before_a_load(start):
    engine = start(KV, device="cuda")
    tokens = prompt(256)
    engine.find(tokens)
    blocks = engine.compute(tokens)
    (raw,) = engine.raws

    # The KV appears only after a long kernel, so a save that did not wait would store zeros.
    computed = raw.clone()
    raw.zero_()
    torch.cuda._sleep(400_000_000)
    raw.copy_(computed)
    engine.start(saves=[engine.prefixes.save("r", blocks, 256)])
    engine.finish("poll_saves")
    assert engine.load(tokens) == 256

    # The blocks are zeroed after a long kernel, which would undo a load that did not wait.
    cache = engine.ranks[0].cache
    expected = kvconn.get_kv(KV.over(computed), blocks, 256)
    torch.cuda._sleep(400_000_000)
    raw.zero_()
    engine.start(loads=[kvconn.Load("r", engine.prefixes.grant("r"), blocks)])
    assert not engine.finish("poll")[0].error
    loaded = kvconn.get_kv(cache, blocks, 256)
    for got, wanted in zip(loaded["b"], expected["b"], strict=True):
        assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))


@pytest.mark.gpu
def test_a_load_that_overlaps_the_previous_step_waits_for_all_before_that(start):
    engine = start(KV, device="cuda")
    tokens = prompt(256)
    engine.save(tokens)
    assert engine.load(tokens) == 256  # This loads the kernels, which could wait for the GPU.
    blocks = engine.compute(tokens)
    cache = engine.ranks[0].cache
    expected = kvconn.get_kv(cache, blocks, 256)
    load = kvconn.Load("r", engine.prefixes.grant("r"), blocks)
    (raw,) = engine.raws

    torch.cuda._sleep(400_000_000)
    raw.zero_()  # This would undo a load that did not wait.
    engine.start(overlaps_previous=True)
    torch.cuda._sleep(8_000_000_000)
    engine.start(loads=[load], overlaps_previous=True)
    assert not engine.finish("poll")[0].error
    assert not torch.cuda.current_stream().query()
    loaded = kvconn.get_kv(cache, blocks, 256)
    for got, wanted in zip(loaded["b"], expected["b"], strict=True):
        assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))
