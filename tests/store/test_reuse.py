"""What one engine saves, another loads."""

import random
import threading
from dataclasses import replace

import pytest
import torch

import kvconn
from tests.helpers.caches import LAYOUTS
from tests.helpers.store.engines import KV, MLA, Engine, entry_files, prompt, tp
from tests.helpers.store.places import KINDS, place
from tests.helpers.transports import sharded


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model", [KV, MLA], ids=["kv", "mla"])
def test_every_store_serves_an_engine_of_another_shape(kind, model, device, tmp_path):
    other, tokens = replace(model, layout="BHLNC", block_size=24, offset=1), prompt(700)
    with (
        place(kind, tmp_path) as (options, _),
        Engine(tp(model, 2), device, **options) as writer,
        Engine([other], device, **options) as reader,
    ):
        assert reader.find(tokens) == 0
        written = sum(result.nbytes for result in writer.save(tokens))
        assert written == 688 * 2 * model.heads * 2 * sum(model.widths)  # a latent only once
        assert reader.load(tokens) == 688
        assert reader.save(tokens) == []


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_and_spans(start, device, seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.uint8, torch.bfloat16, torch.float32])
    model = replace(KV, dtype=dtype, widths=(rng.choice([3, 8, 17]), 8), heads=2)

    def engine():
        size, layers = rng.choice([8, 16, 48, 320]), tuple(rng.sample(KV.layers, 2))
        form, layout = rng.choice(["packed", "separate"]), rng.choice(LAYOUTS)
        shape = replace(model, form=form, layout=layout, layers=layers, block_size=size)
        ring = rng.choice(["64KiB", "256KiB", "8MiB"])
        ranks = tp(replace(shape, blocks=-(-1400 // size)), rng.choice([1, 2, 4]))
        return start(*ranks, device=device, ring_size=ring)

    tokens = prompt(rng.randrange(2, 1400), seed)
    assert not any(result.error for result in engine().save(tokens, hand_off=True))
    first, stop = sorted(rng.sample(range(len(tokens) + 1), 2))
    assert engine().load(tokens, first, stop) == len(tokens)


def test_a_cache_on_a_gpu_and_one_on_a_cpu_share_entries(start, device):
    tokens = prompt(304)
    start(KV, device=device).save(tokens)
    start(KV).save(tokens[::-1])
    assert start(KV).load(tokens) == start(KV, device=device).load(tokens[::-1]) == 304


def test_the_longest_stored_prefix_is_found(start):
    engine, tokens = start(KV), prompt(900)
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
    engine, tokens = start(KV), prompt(800)
    assert engine.find(tokens) == 0
    blocks = engine.compute(tokens)
    saves = [engine.prefixes.save("r", blocks, computed) for computed in (200, 400, 500, 800, 801)]
    assert [save and (save.start, save.stop) for save in saves] == [
        *(None, (0, 256), None, (256, 800), None)
    ]
    engine.start(saves=list(filter(None, saves)))
    assert not any(result.error for result in engine.finish("poll_saves", 2))
    assert len(engine.prefixes.ended()) == 2 and engine.prefixes.ended() == []
    assert len(entry_files(tmp_path)) == 4 * 4 and start(KV).load(tokens) == 800


def test_the_ranks_take_turns_at_storing_a_latent(start, tmp_path):
    results = start(*tp(MLA, 4)).save(prompt(1024))
    assert [result.nbytes for result in results] == [256 * 2 * 144] * 4
    assert len(entry_files(tmp_path)) == 4


def test_layers_of_both_kinds_in_one_cache(tmp_path, device):
    def cache(fill):
        kv, latent = fill(8, 2, 64, 16, device=device), fill(8, 64, 72, device=device)
        return kvconn.KVCache({"kv": kvconn.Layer.packed_kv(kv), "mla": kvconn.Layer.mla(latent)})

    source, dest, store = cache(torch.randn), cache(torch.zeros), f"file://{tmp_path}"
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
    torch.testing.assert_close(
        *(kvconn.get_kv(c, range(8), 512) for c in (source, dest)), atol=0, rtol=0
    )


def test_whatever_changes_the_kv_changes_the_key(start):
    tokens, inputs = prompt(528), {"context": b"salt", "marks": [(300, b"image-1234")]}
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
    assert engine.find(tokens, **inputs | {"context": b"pepper"}) == 0
    for marks in [], [(300, b"other-1234")], [(301, b"image-1234")]:
        assert engine.find(tokens, **inputs | {"marks": marks}) == 256
    assert engine.find(tokens, **inputs | {"marks": [*inputs["marks"], (520, b"more")]}) == 512


def test_after_a_reset_an_engine_neither_takes_nor_gives_stale_kv(start):
    engine, other, old, new = start(KV), start(KV), prompt(64, "old"), prompt(64, "new")
    engine.save(old)
    engine.prefixes.reset()
    with pytest.raises(ValueError, match="no lookup"):
        engine.prefixes.grant("r")
    assert engine.find(old) == 0 and other.load(old) == 64
    engine.save(new)
    assert engine.load(new) == 64 and other.find(new) == 0


@pytest.mark.parametrize("length", [1, 17, 256, 600])
def test_a_hand_off_is_waited_for_and_brings_the_last_partial_block(start, length):
    prefiller, decoder, tokens = start(*tp(KV, 2)), start(KV), prompt(length)
    prefiller.find(tokens)
    save = prefiller.prefixes.save("r", prefiller.compute(tokens), length, hand_off=True)
    ticket = prefiller.prefixes.offer("r")
    decoder.prefixes.look_up("r", tokens, ticket=ticket)
    assert decoder.prefixes.grant("r", 0.1) is None
    late = threading.Timer(0.1, lambda: prefiller.start(saves=[save]))
    late.start()
    assert decoder.load(tokens, ticket=ticket) == length
    late.join()


def test_a_ticket_that_does_not_fit_names_the_cause(start):
    prefiller, tokens = start(KV), prompt(40)
    prefiller.find(tokens)
    with pytest.raises(kvconn.TransferError, match="did not take"):
        prefiller.prefixes.offer("r")
    prefiller.save(tokens, hand_off=True)
    ticket, updated = prefiller.prefixes.offer("r"), start(KV)
    updated.prefixes.reset()
    for decoder, text, asked, cause in [
        (start(KV, model={"weights": "other"}), ticket, tokens, "other weights"),
        (start(*sharded(KV, 1, [("a",), ("b",)])), ticket, tokens, "another PP"),
        (updated, ticket, tokens, "reset 0 times and this one 1"),
        (prefiller, ticket, tokens[1:], "another prompt"),
        (prefiller, ticket[:-8], tokens, "bad signature"),
        (prefiller, ticket[6:], tokens, "not for a hand-off through a store"),
    ]:
        with pytest.raises(kvconn.TransferError, match=cause):
            decoder.find(asked, ticket=text)
    prefiller.prefixes.reset()
    prefiller.save(tokens, hand_off=True)
    assert updated.load(tokens, ticket=prefiller.prefixes.offer("r")) == 40


def test_a_hand_off_that_never_arrives_ends_after_the_timeout(start):
    prefiller, decoder, tokens = start(KV), start(KV, timeout=0.3), prompt(300)
    prefiller.save(tokens[:256])
    prefiller.find(tokens)
    prefiller.prefixes.save("r", range(80), 300, hand_off=True)
    assert decoder.find(tokens, ticket=prefiller.prefixes.offer("r")) == 256


@pytest.mark.gpu
def test_work_on_the_gpu_comes_before_a_save_and_before_a_load(start):
    engine, tokens = start(KV, device="cuda"), prompt(256)
    engine.find(tokens)
    blocks, (raw,) = engine.compute(tokens), engine.raws
    computed = raw.clone()
    raw.zero_()
    torch.cuda._sleep(400_000_000)
    raw.copy_(computed)
    engine.start(saves=[engine.prefixes.save("r", blocks, 256)])
    engine.finish("poll_saves")
    assert engine.load(tokens) == 256

    cache = engine.ranks[0].cache
    expected = kvconn.get_kv(KV.over(computed), blocks, 256)
    torch.cuda._sleep(400_000_000)
    raw.zero_()
    engine.start(loads=[kvconn.Load("r", engine.prefixes.grant("r"), blocks)])
    assert not engine.finish("poll")[0].error
    for got, wanted in zip(kvconn.get_kv(cache, blocks, 256)["b"], expected["b"], strict=True):
        assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))
