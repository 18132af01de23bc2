"""Plans and both copy paths, bit for bit against the naive copy."""

import random
import shutil
import subprocess
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from kvconn.cache.plan import Checksum, Route, plan
from kvconn.cache.sharding import HeadSlice, assign
from kvconn.cache.slots import packed_slots, token_bytes
from kvconn.copy import checksum, kernel, make_copier
from tests.helpers.caches import LAYOUTS, Geometry, naive_copy

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]


def random_engine(rng, model, aligned):
    """Every rank of an engine with a random TP, PP, block size, layout and alignment."""
    block_size = rng.choice([1, 3, 4, 16, 48, 64, 300])
    base = replace(
        model,
        form=model.form if model.form == "mla" else rng.choice(["packed", "separate"]),
        layout=rng.choice(LAYOUTS),
        block_size=block_size,
        blocks=100 // block_size + 3,
        pages_per_block=rng.choice([n for n in (1, 1, 2, 3, 4) if block_size % n == 0]),
        padding=0 if aligned else rng.choice([0, 1, 2, 4]),
        offset=0 if aligned else rng.choice([0, 1, 2, 4]),
    )
    tp, total = rng.choice([1, 2, 4, 8]), model.heads
    stages = rng.choice([[model.layers], [model.layers[:1], model.layers[1:]]])
    heads = max(1, total // tp)
    return [
        replace(base, layers=layers, heads=heads, first_head=rank * total // tp, total_heads=total)
        for layers in stages
        for rank in range(tp)
    ]


def check_copy(device, sources, dest, rank, blocks, tokens, starts=(0, 0)):
    built = [geometry.build(seed, device) for seed, geometry in enumerate(sources)]
    cache, raw = dest.build(1000, device)
    expected = raw.cpu().clone()
    specs = [source.spec for source, _ in built]
    chosen = assign(specs, cache.spec, rank)
    with closing(make_copier(cache.device)) as copier:
        copier.fence().synchronize()
        for index, shares in chosen.items():
            copier.run([plan(Route(specs[index], cache.spec, shares), *blocks, tokens, *starts)])
    on_cpu = [sources[index].over(built[index][1].cpu()) for index in chosen]
    naive_copy(on_cpu, blocks[0], dest.over(expected), blocks[1], tokens, *starts)
    assert torch.equal(raw.cpu(), expected)  # which also covers every byte that must not change


@pytest.mark.parametrize("seed", range(200))
def test_any_engine_to_any_other(device, seed):
    rng = random.Random(seed)
    aligned, mla = rng.random() < 0.5, rng.random() < 0.25
    widths = [16, 32, 64, 128] if aligned else [1, 3, 8, 20, 64]
    model = Geometry(
        form="mla" if mla else "packed",
        dtype=rng.choice(DTYPES),
        heads=1 if mla else rng.choice([1, 2, 4, 8]),
        widths=(rng.choice(widths), rng.choice(widths)),
    )
    sources, dests = (random_engine(rng, model, aligned) for _ in range(2))
    rank = rng.randrange(len(dests))
    blocks = [rng.sample(range(g.blocks), g.blocks) for g in (sources[0], dests[0])]
    starts = [rng.choice([0, rng.randrange(40)]) for _ in range(2)]
    check_copy(device, sources, dests[rank], rank, blocks, rng.randrange(61), starts)


def naive_checksum(data):
    def key(index):
        x = (index + 1) * 0x9E3779B97F4A7C15 % 2**64
        x = (x ^ x >> 32) * 0xD6E8FEB86659FD93 % 2**64
        return x ^ x >> 32 | 1

    words = (int.from_bytes(data[i : i + 4], "little") for i in range(0, len(data), 4))
    return sum(w * key(i % 1024) * key(1024 + i // 1024) for i, w in enumerate(words)) % 2**64


@pytest.mark.parametrize("seed", range(30))
def test_the_checksum_is_the_same_at_any_alignment_and_either_end(device, seed):
    rng = random.Random(seed)
    widths = [16, 64] if seed % 2 else [1, 3, 4, 8, 20]
    model = Geometry(dtype=rng.choice(DTYPES), widths=(rng.choice(widths), rng.choice(widths)))
    geometry, tokens = random_engine(rng, model, aligned=seed % 2)[0], rng.randrange(1, 60)
    cache, _ = geometry.build(seed, device)
    spec, blocks = cache.spec, range(geometry.blocks)
    shares = assign([spec], spec)[0]
    size = tokens * token_bytes(spec, shares)
    chunk, result = (torch.zeros(n, dtype=torch.uint8, device=device) for n in (size, 1024))
    slot = range(chunk.data_ptr(), chunk.data_ptr() + 1, 4096)
    slots = packed_slots(spec, shares, device, slot, tokens)
    with closing(make_copier(cache.device)) as copier:
        for route, *ends in (
            (Route(spec, slots, shares), blocks, [0]),
            (Route(slots, spec, shares), [0], blocks[::-1]),
        ):
            result.zero_()
            copier.fence().synchronize()
            summed = Checksum(chunk.data_ptr(), size, result.data_ptr())
            copier.run([plan(route, *ends, tokens)._replace(checksum=summed)])
            total = int(result.cpu().numpy().view(np.uint64).sum())
            assert total == naive_checksum(chunk.cpu().numpy().tobytes()) != 0


def test_the_checksum_notices_flips_and_swaps():
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, 3 * 4096 + 5, np.uint8)
    sums = {checksum.of_bytes(data)}
    for first, second in rng.choice(3072, (300, 2), replace=False):
        flipped, swapped = data.copy(), data.copy()
        flipped[[4 * first + 3, 4 * second + 3]] ^= 0x80
        words = swapped[:-5].view(np.uint32)
        words[[first, second]] = words[[second, first]]
        sums |= {checksum.of_bytes(flipped), checksum.of_bytes(swapped)}
    assert len(sums) == 601


@pytest.mark.parametrize("source", LAYOUTS)
@pytest.mark.parametrize("dest", LAYOUTS)
def test_every_pair_of_layouts(device, source, dest):
    model = Geometry(heads=4, widths=(128, 128), blocks=4)
    ends = [replace(model, layout=source)], replace(model, layout=dest)
    check_copy(device, *ends, 0, ([3, 0, 2], [1, 2, 0]), 37)


def test_pages_longer_than_a_run(device):
    model = Geometry(blocks=2, block_size=700)
    check_copy(device, [model], replace(model, layout="LBHNC"), 0, ([1, 0], [0, 1]), 900)


@pytest.mark.parametrize("seed", range(60))
def test_a_cpu_copies_long_runs_as_it_does_short_ones(seed, monkeypatch):
    monkeypatch.setattr("kvconn.copy.host.DIRECT_BYTES", 1)
    test_any_engine_to_any_other("cpu", seed)


@pytest.mark.gpu
def test_a_plan_larger_than_the_table(monkeypatch):
    monkeypatch.setattr(kernel, "TABLE_BYTES", 512)
    model = Geometry(block_size=1)
    check_copy("cuda", [model], model, 0, (range(64), range(63, -1, -1)), 64)


@pytest.mark.gpu
@pytest.mark.parametrize("runs", [kernel.INLINE_RUNS, kernel.INLINE_RUNS + 1])
def test_runs_as_parameters_and_as_an_upload(runs):
    model = Geometry(block_size=1, blocks=runs)
    check_copy("cuda", [model], model, 0, (range(runs), range(runs - 1, -1, -1)), runs)


def specs_of(model, tp):
    total = model.heads
    shard = {"heads": max(1, total // tp), "total_heads": total}
    ranks = [replace(model, first_head=rank * total // tp, **shard) for rank in range(tp)]
    return [rank.build(0)[0].spec for rank in ranks]


def test_replicated_heads_are_read_once():
    model = Geometry(layers=("a",), heads=2)
    (one,), four = specs_of(model, 1), specs_of(model, 4)
    assert [assign([one], rank)[0][0].first_head for rank in four] == [0, 0, 1, 1]
    assert assign(four, one) == {0: [HeadSlice("a", 0, 1)], 2: [HeadSlice("a", 1, 1)]}


def test_readers_of_a_latent_spread_over_its_copies():
    ranks = specs_of(Geometry(form="mla", heads=1), 4)
    assert [list(assign(ranks, ranks[0], rank)) for rank in range(4)] == [[0], [1], [2], [3]]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"dtype": torch.float16}, "dtype"),
        ({"widths": (16, 48)}, "bytes per head"),
        ({"form": "mla"}, "kind"),
        ({"total_heads": 4}, "KV heads"),
        ({"layers": ("a", "b")}, "lacks head 0 of layer 'c'"),
    ],
)
def test_what_cannot_be_converted_is_named(change, named):
    model = Geometry(heads=1)
    with pytest.raises(ValueError, match=named):
        assign([replace(model, **change).build(0)[0].spec], model.build(0)[0].spec)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_kernel_compiles(tmp_path):
    flags = ["-cubin", "-arch=sm_90", "-Werror=all-warnings", "-o", tmp_path / "copy.cubin"]
    subprocess.run(["nvcc", *kernel.OPTIONS, *flags, kernel.source_path()], check=True)
    assert b"copy_plan" in (tmp_path / "copy.cubin").read_bytes()
