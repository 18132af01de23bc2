"""The contract that every back end meets, from a prefiller in another process."""

import logging
import os
import random
import signal
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from kvconn.cli.child import Child
from tests.helpers.caches import Geometry
from tests.helpers.peers import Both, Prefiller, until
from tests.helpers.transports import (
    EACH_BACKEND,
    SOURCE,
    WAYS,
    released,
    sharded,
    ways,
)


@pytest.fixture(scope="module", params=ways(*WAYS))
def way(request):
    return WAYS[request.param]


@pytest.fixture(scope="module")
def prefiller(way):
    with Child(Prefiller, [SOURCE], way.source, way.options, way.vmm) as child:
        yield child


@pytest.mark.parametrize(
    "dest",
    [
        SOURCE,
        replace(SOURCE, form="separate", layout="BLNHC", block_size=24, offset=1),
        replace(SOURCE, heads=2, first_head=2, total_heads=4, layers=("b",)),
    ],
    ids=["same", "other-layout", "shard"],
)
def test_the_bytes_arrive_and_the_lease_ends(way, prefiller, dest, caplog):
    rng = random.Random(0)
    caplog.set_level(logging.INFO, "kvconn")
    with way.decoder(dest) as decoder:
        for tokens, start in (1, 0), (16, 0), (17, 16), (48, 48), (150, 37):
            theirs, ours = rng.sample(range(96), 10), rng.sample(range(96), 10)
            ticket = prefiller.call("offer", "p", tokens, theirs)
            result = decoder.load("d", ticket, tokens, ours, start)
            decoder.expect([SOURCE], theirs, ours, tokens, start)
            assert (result.error, result.backend) == (None, way.backend), caplog.text
            assert result.nbytes == (tokens - start) * len(dest.layers) * dest.heads * 384
            assert decoder.exact()
            assert released(prefiller, "p")
    (line,) = caplog.messages
    assert f"over {way.backend}:" in line
    assert ("because" in line or "; not " in line) == (way.backend != "shm")


@pytest.mark.parametrize("name", ways(*EACH_BACKEND))
@pytest.mark.parametrize("form", ["packed", "mla"])
def test_tp_pp_block_size_and_layout_all_differ(name, form):
    way, heads = WAYS[name], 1 if form == "mla" else 2
    model = Geometry(form, heads=heads, widths=(512, 64), blocks=48)
    sources = sharded(replace(model, layout="BHLNC"), 2, [("a",), ("b", "c")])
    other = replace(model, layout="LBHNC", block_size=24)
    dests = [other, sharded(other, 4, [("a", "b")])[3]]
    theirs, ours = (random.Random(seed).sample(range(48), 44) for seed in (1, 2))
    with Child(Prefiller, sources, way.source, way.options) as prefiller:
        for dest in dests:
            with way.decoder(dest) as decoder:
                result = decoder.load("d", prefiller.call("offer", "p", 700, theirs), 700, ours)
                # Copies of a latent are alike in an engine. Here the first rank's must arrive.
                read = [s if form != "mla" or i % 2 == 0 else None for i, s in enumerate(sources)]
                decoder.expect(read, theirs, ours, 700)
                assert (result.error, result.backend) == (None, way.backend) and decoder.exact()
                assert result.nbytes == 700 * len(dest.layers) * dest.heads * 1152
            assert released(prefiller, "p")


@pytest.mark.parametrize("name", ways(*EACH_BACKEND))
def test_three_engines_load_from_each_other_at_once(name):
    way = WAYS[name]
    options = way.options | ({"nccl_staging": "2MiB"} if way.backend == "nccl" else {})
    with ExitStack() as stack:
        work = Both, SOURCE, way.source, options
        engines = [stack.enter_context(Child(*work, seed)) for seed in range(3)]
        tickets = [
            [(p, engines[p].call("offer", f"{d} {n}")) for n in range(5) for p in {0, 1, 2} - {d}]
            for d in range(3)
        ]
        for engine, own in zip(engines, tickets, strict=True):
            engine.begin("load_all", own)
        assert [engine.result(120) for engine in engines] == [{way.backend}] * 3


def test_many_loads_at_once(way, prefiller):
    with way.decoder(SOURCE) as decoder:
        loads = []
        for i in range(48):
            theirs, ours = [2 * i, 2 * i + 1], [95 - i, i]
            ticket = prefiller.call("offer", f"p{i}", 20, theirs)
            loads.append(decoder.claim(str(i), ticket, 20, ours))
            decoder.expect([SOURCE], theirs, ours, 20)
        decoder.start(*loads)
        results = decoder.finish(48)
        assert sorted(int(r.request_id) for r in results if not r.error) == list(range(48))
        assert decoder.exact() and decoder.connector.poll(0.05) == []
        assert released(prefiller, *(f"p{i}" for i in range(48)))


def test_a_bad_block_fails_the_load_before_any_byte_moves(way, prefiller):
    with way.decoder(SOURCE) as decoder:
        result = decoder.load("d", prefiller.call("offer", "p", 64, range(4)), 64, [0, 1, 2, 96])
        assert "96 is outside" in result.error and decoder.exact()
        assert released(prefiller, "p")


def test_a_frozen_prefiller_costs_at_most_one_timeout_and_then_works_again(way, prefiller):
    with way.decoder(SOURCE, timeout=1) as decoder:
        assert not decoder.load("d", prefiller.call("offer", "warm", 9, [0]), 9, [0]).error
        names = [f"p{i}" for i in range(8)]
        loads = [decoder.claim(n, prefiller.call("offer", n, 9, [1]), 9, [1]) for n in names]
        os.kill(prefiller.process.pid, signal.SIGSTOP)
        try:
            time.sleep(0.1)
            decoder.start(*loads)
            first = decoder.finish()
            rest = decoder.connector.poll(0.5)
        finally:
            os.kill(prefiller.process.pid, signal.SIGCONT)
        rest += decoder.connector.poll(0.1)
        if way.backend == "shm":  # a mapping and the board need nothing of the prefiller
            rest += decoder.finish(8 - len(first + rest))
            assert [r.error for r in first + rest] == [None] * 8
        else:
            assert [r.error and "did not answer" in r.error for r in first + rest] == [True] * 8
        for name in names:
            decoder.consumer.release(name)
        assert not decoder.load("d", prefiller.call("offer", "after", 9, [0]), 9, [0]).error
        assert released(prefiller, "warm", "after", *names)


def test_gpu_work_on_either_side_comes_before_the_copy(way, prefiller):
    if "cpu" in way[:2]:
        pytest.skip("needs a GPU on both sides")
    with way.decoder(SOURCE) as decoder:
        assert not decoder.load("d", prefiller.call("offer", "warm", 9, [0]), 9, [0]).error
        decoder.expect([SOURCE], [0], [0], 9)
        result = decoder.load("d", prefiller.call("offer_while_writing", "p", 9, [3]), 9, [4])
        decoder.expect([SOURCE], [3], [4], 9)
        assert not result.error and decoder.exact()

        load = decoder.claim("d", prefiller.call("offer", "q", 9, [5]), 9, [6])
        torch.cuda._sleep(400_000_000)
        decoder.raw.zero_()
        decoder.start(load)
        decoder.expected.zero_()
        decoder.expect([SOURCE], [5], [6], 9)
        assert not decoder.finish()[0].error and decoder.exact()
        assert released(prefiller, "warm", "p", "q")


@pytest.mark.parametrize("name", ways(*EACH_BACKEND, "gpu-vmm"))
def test_a_killed_prefiller_fails_the_load_and_leaves_nothing(name):
    way = WAYS[name]

    def held():
        with open("/proc/self/maps") as maps:
            return maps.read().count("kvconn-ring"), len(os.listdir("/proc/self/fd"))

    with (
        Child(Prefiller, [SOURCE], way.source, way.options, way.vmm) as prefiller,
        way.decoder(SOURCE, timeout=1) as decoder,
    ):
        assert not decoder.load("d", prefiller.call("offer", "warm", 9, [0]), 9, [0]).error
        load = decoder.claim("d", prefiller.call("offer", "p", 9, [1]), 9, [1])
        _, descriptors = held()
        prefiller.process.kill()
        prefiller.process.join()
        decoder.start(load)
        assert decoder.finish()[0].error
        until(lambda: held()[0] == 0 and held()[1] < descriptors - 2)
