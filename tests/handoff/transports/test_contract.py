"""The contract that every transport meets, tested against a prefiller in another process."""

import logging
import os
import random
import signal
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kvconn.cli.child import Child
from kvconn.errors import Cause
from tests.helpers.caches import Geometry
from tests.helpers.peers import Both, Prefiller, until
from tests.helpers.transports import EACH_BACKEND, SOURCE, WAYS, released, sharded, ways

SOURCE_HEAD_BYTES = 384  # This is one token of one head, K and V together.


@pytest.fixture(scope="module", params=ways(*WAYS))
def way(request):
    return WAYS[request.param]


@pytest.fixture(scope="module")
def prefiller(way):
    with Child(Prefiller, [SOURCE], way.source, way.options, way.vmm) as child:
        yield child


def load_first_block(decoder, prefiller, name):
    """Hand off a few tokens, which connects the two if they are not connected."""
    ticket = prefiller.call("offer", name, 9, [0])
    assert not decoder.load("d", ticket, 9, [0]).error


@pytest.mark.parametrize(
    "dest",
    [
        pytest.param(SOURCE, id="same", marks=pytest.mark.slow),
        pytest.param(
            replace(SOURCE, form="separate", layout="BLNHC", block_size=24, offset=1),
            id="other-layout",
        ),
        pytest.param(
            replace(SOURCE, heads=2, first_head=2, total_heads=4, layers=("b",)), id="shard"
        ),
    ],
)
def test_the_bytes_arrive_and_the_lease_ends(way, prefiller, dest, caplog):
    rng = random.Random(0)
    caplog.set_level(logging.INFO, "kvconn")
    token_bytes = len(dest.layers) * dest.heads * SOURCE_HEAD_BYTES
    with way.decoder(dest) as decoder:
        for tokens, start in [(1, 0), (16, 0), (17, 16), (48, 48), (150, 37)]:
            source_blocks = rng.sample(range(96), 10)
            dest_blocks = rng.sample(range(96), 10)
            ticket = prefiller.call("offer", "p", tokens, source_blocks)
            result = decoder.load("d", ticket, tokens, dest_blocks, start)
            decoder.expect([SOURCE], source_blocks, dest_blocks, tokens, start)
            assert result.error is None, caplog.text
            assert result.backend == way.backend, caplog.text
            assert result.nbytes == (tokens - start) * token_bytes
            assert decoder.exact()
            assert released(prefiller, "p")
    (line,) = caplog.messages
    assert f"over {way.backend}:" in line
    gives_a_reason = "because" in line or "; not " in line
    assert gives_a_reason == (way.backend != "shm")


@pytest.mark.slow
@pytest.mark.parametrize("name", ways(*EACH_BACKEND))
@pytest.mark.parametrize("form", ["packed", "mla"])
def test_tp_pp_block_size_and_layout_all_differ(name, form):
    way = WAYS[name]
    model = Geometry(form, heads=1 if form == "mla" else 2, widths=(512, 64), blocks=48)
    head_bytes = 1152
    sources = sharded(replace(model, layout="BHLNC"), tp=2, stages=[("a",), ("b", "c")])
    expected_sources = list(sources)
    if form == "mla":
        # In an engine every TP rank holds the same latent. Here they differ, and the first
        # rank's must be the one that arrives.
        expected_sources[1] = None
        expected_sources[3] = None
    whole = replace(model, layout="LBHNC", block_size=24)
    last_shard = sharded(whole, tp=4, stages=[("a", "b")])[3]
    source_blocks = random.Random(1).sample(range(48), 44)
    dest_blocks = random.Random(2).sample(range(48), 44)

    with Child(Prefiller, sources, way.source, way.options) as prefiller:
        for dest in [whole, last_shard]:
            with way.decoder(dest) as decoder:
                ticket = prefiller.call("offer", "p", 700, source_blocks)
                result = decoder.load("d", ticket, 700, dest_blocks)
                decoder.expect(expected_sources, source_blocks, dest_blocks, 700)
                assert result.error is None
                assert result.backend == way.backend
                assert decoder.exact()
                assert result.nbytes == 700 * len(dest.layers) * dest.heads * head_bytes
            assert released(prefiller, "p")


@pytest.mark.slow
@pytest.mark.parametrize("name", ways(*EACH_BACKEND))
def test_three_engines_load_from_each_other_at_once(name):
    way = WAYS[name]
    options = dict(way.options)
    if way.backend == "nccl":
        options["nccl_staging"] = "2MiB"
    with ExitStack() as stack:
        engines = [
            stack.enter_context(Child(Both, SOURCE, way.source, options, seed)) for seed in range(3)
        ]

        def tickets_for(decoder):
            others = [index for index in range(3) if index != decoder]
            return [
                (other, engines[other].call("offer", f"{decoder} {request}"))
                for request in range(5)
                for other in others
            ]

        tickets = [tickets_for(decoder) for decoder in range(3)]
        for engine, its_tickets in zip(engines, tickets, strict=True):
            engine.begin("load_all", its_tickets)
        assert [engine.result(120) for engine in engines] == [{way.backend}] * 3


@pytest.mark.slow
def test_many_loads_at_once(way, prefiller):
    count = 48
    names = [f"p{index}" for index in range(count)]
    with way.decoder(SOURCE) as decoder:
        loads = []
        for index, name in enumerate(names):
            source_blocks = [2 * index, 2 * index + 1]
            dest_blocks = [95 - index, index]
            ticket = prefiller.call("offer", name, 20, source_blocks)
            loads.append(decoder.claim(str(index), ticket, 20, dest_blocks))
            decoder.expect([SOURCE], source_blocks, dest_blocks, 20)
        decoder.start(*loads)
        results = decoder.finish(count)
        succeeded = [int(result.request_id) for result in results if not result.error]
        assert sorted(succeeded) == list(range(count))
        assert decoder.exact()
        assert decoder.connector.poll(0.05) == []
        assert released(prefiller, *names)


def test_a_bad_block_fails_the_load_before_any_byte_moves(way, prefiller):
    with way.decoder(SOURCE) as decoder:
        ticket = prefiller.call("offer", "p", 64, range(4))
        result = decoder.load("d", ticket, 64, [0, 1, 2, 96])
        assert "96 is outside" in result.error
        assert result.cause == Cause.OTHER
        assert decoder.exact()
        assert released(prefiller, "p")


@pytest.mark.slow
def test_a_frozen_prefiller_costs_at_most_one_timeout_and_then_works_again(way, prefiller):
    names = [f"p{index}" for index in range(8)]
    with way.decoder(SOURCE, timeout=1) as decoder:
        load_first_block(decoder, prefiller, "warm")
        loads = []
        for name in names:
            ticket = prefiller.call("offer", name, 9, [1])
            loads.append(decoder.claim(name, ticket, 9, [1]))
        os.kill(prefiller.process.pid, signal.SIGSTOP)
        try:
            time.sleep(0.1)
            decoder.start(*loads)
            results = decoder.finish()
            results += decoder.connector.poll(0.5)
        finally:
            os.kill(prefiller.process.pid, signal.SIGCONT)
        results += decoder.connector.poll(0.1)

        if way.backend == "shm":  # A mapping and the lease table need nothing from the prefiller.
            results += decoder.finish(len(names) - len(results))
            assert [result.error for result in results] == [None] * len(names)
        else:
            assert [result.cause for result in results] == [Cause.TIMEOUT] * len(names)
            assert all("did not answer" in result.error for result in results)

        for name in names:
            decoder.consumer.release(name)
        load_first_block(decoder, prefiller, "after")
        assert released(prefiller, "warm", "after", *names)


def test_gpu_work_on_either_side_comes_before_the_copy(way, prefiller):
    if "cpu" in (way.source, way.dest):
        pytest.skip("needs a GPU on both sides")
    with way.decoder(SOURCE) as decoder:
        load_first_block(decoder, prefiller, "warm")
        decoder.expect([SOURCE], [0], [0], 9)

        # The prefiller's GPU has not yet written the blocks that it offers.
        ticket = prefiller.call("offer_while_writing", "p", 9, [3])
        result = decoder.load("d", ticket, 9, [4])
        decoder.expect([SOURCE], [3], [4], 9)
        assert not result.error
        assert decoder.exact()

        # The decoder's GPU has yet to zero the blocks that it loads into.
        load = decoder.claim("d", prefiller.call("offer", "q", 9, [5]), 9, [6])
        torch.cuda._sleep(400_000_000)
        decoder.raw.zero_()
        decoder.start(load)
        decoder.expected.zero_()
        decoder.expect([SOURCE], [5], [6], 9)
        assert not decoder.finish()[0].error
        assert decoder.exact()
        assert released(prefiller, "warm", "p", "q")


def mapped_rings():
    return Path("/proc/self/maps").read_text().count("kvconn-ring")


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ways(*EACH_BACKEND, "gpu-vmm"))
def test_a_killed_prefiller_fails_the_load_and_leaves_nothing(name):
    way = WAYS[name]
    with (
        Child(Prefiller, [SOURCE], way.source, way.options, way.vmm) as prefiller,
        way.decoder(SOURCE, timeout=1) as decoder,
    ):
        load_first_block(decoder, prefiller, "warm")
        load = decoder.claim("d", prefiller.call("offer", "p", 9, [1]), 9, [1])
        while_connected = open_descriptors()
        prefiller.process.kill()
        prefiller.process.join()
        decoder.start(load)
        assert decoder.finish()[0].error
        until(lambda: mapped_rings() == 0 and open_descriptors() < while_connected - 2)
