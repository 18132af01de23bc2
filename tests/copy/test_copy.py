"""Plans, run on a CPU and on a GPU, and compared bit for bit with the naive copy."""

import random
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from kvconn.cache.plan import Route, plan
from kvconn.cache.sharding import assign
from kvconn.copy import host, kernel, make_copier
from tests.helpers.caches import DTYPES, LAYOUTS, Geometry, naive_copy, random_engine


def check_copy(device, sources, dest, source_blocks, dest_blocks, tokens, rank=0, **starts):
    """Copy from the ranks of geometries `sources` into one of geometry `dest`, and check it."""
    built = [geometry.build(seed, device) for seed, geometry in enumerate(sources)]
    specs = [source.spec for source, _ in built]
    cache, raw = dest.build(1000, device)
    expected = raw.cpu().clone()

    slices_by_source = assign(specs, cache.spec, rank)
    with closing(make_copier(cache.device)) as copier:
        copier.fence().synchronize()
        for index, slices in slices_by_source.items():
            route = Route(specs[index], cache.spec, slices)
            copier.run([plan(route, source_blocks, dest_blocks, tokens, **starts)])

    source_bytes = [source_raw.cpu() for _, source_raw in built]
    on_cpu = [sources[index].over(source_bytes[index]) for index in slices_by_source]
    naive_copy(on_cpu, source_blocks, dest.over(expected), dest_blocks, tokens, **starts)
    assert torch.equal(raw.cpu(), expected)  # This also covers every byte that must not change.


def check_random_copy(device, seed):
    rng = random.Random(seed)
    aligned = rng.random() < 0.5
    mla = rng.random() < 0.25
    widths = [16, 32, 64, 128] if aligned else [1, 3, 8, 20, 64]
    model = Geometry(
        form="mla" if mla else "packed",
        dtype=rng.choice(DTYPES),
        heads=1 if mla else rng.choice([1, 2, 4, 8]),
        widths=(rng.choice(widths), rng.choice(widths)),
    )
    sources = random_engine(rng, model, aligned)
    dests = random_engine(rng, model, aligned)
    rank = rng.randrange(len(dests))
    check_copy(
        device,
        sources,
        dests[rank],
        rank=rank,
        source_blocks=rng.sample(range(sources[0].blocks), sources[0].blocks),
        dest_blocks=rng.sample(range(dests[0].blocks), dests[0].blocks),
        source_start=rng.choice([0, rng.randrange(40)]),
        dest_start=rng.choice([0, rng.randrange(40)]),
        tokens=rng.randrange(61),
    )


@pytest.mark.parametrize("seed", range(200))
def test_any_engine_to_any_other(device, seed):
    check_random_copy(device, seed)


@pytest.mark.parametrize("seed", range(60))
def test_a_cpu_copies_long_runs_as_it_does_short_ones(seed, monkeypatch):
    monkeypatch.setattr(host, "DIRECT_BYTES", 1)
    check_random_copy("cpu", seed)


@pytest.mark.parametrize("source_layout", LAYOUTS)
@pytest.mark.parametrize("dest_layout", LAYOUTS)
def test_every_pair_of_layouts(device, source_layout, dest_layout):
    model = Geometry(heads=4, widths=(128, 128), blocks=4)
    source = replace(model, layout=source_layout)
    dest = replace(model, layout=dest_layout)
    check_copy(device, [source], dest, [3, 0, 2], [1, 2, 0], tokens=37)


def test_pages_longer_than_a_run(device):
    source = Geometry(blocks=2, block_size=700)
    dest = replace(source, layout="LBHNC")
    check_copy(device, [source], dest, [1, 0], [0, 1], tokens=900)


@pytest.mark.gpu
def test_a_plan_larger_than_the_table(monkeypatch):
    monkeypatch.setattr(kernel, "TABLE_BYTES", 512)
    model = Geometry(block_size=1)
    blocks = range(64)
    check_copy("cuda", [model], model, blocks, blocks[::-1], tokens=64)


@pytest.mark.gpu
@pytest.mark.parametrize("runs", [kernel.INLINE_RUNS, kernel.INLINE_RUNS + 1])
def test_runs_as_parameters_and_as_an_upload(runs):
    model = Geometry(block_size=1, blocks=runs)
    blocks = range(runs)
    check_copy("cuda", [model], model, blocks, blocks[::-1], tokens=runs)
