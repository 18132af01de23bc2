"""A prefiller that fails at each point of a hand-off in turn, and hand-offs under pressure."""

import itertools
import os
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kvconn.cli.child import Child
from kvconn.errors import Cause
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller, until
from tests.helpers.transports import SOURCE, WAYS, allow_ucx_tcp, released, ways

TIMEOUT = 0.4
TOKENS = 20
LATENT = Geometry("mla", layers=("a",), heads=1, widths=(512, 64))


@pytest.mark.parametrize("fault", [pytest.param("freeze", marks=pytest.mark.slow), "cut"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("tcp", marks=pytest.mark.slow),
        *ways("cpu", "encrypted", "nixl"),
        *ways("gpu-ipc", "gpu-ring", "gpu-tcp-to-cpu", "gpu-nccl", "gpu-nixl"),
    ],
)
def test_a_fault_at_any_message_costs_at_most_the_timeout(name, fault):
    strike_each_message(WAYS[name], fault)


@pytest.mark.slow
def test_a_freeze_at_any_message_costs_no_more_where_nixl_reads_over_tcp(monkeypatch):
    allow_ucx_tcp(monkeypatch)
    strike_each_message(WAYS["nixl"], "freeze")


def strike_each_message(way, fault):
    """The fault strikes each message in turn, from first contact to the last byte."""
    failed_loads = 0
    with Child(Prefiller, [SOURCE], way.source, way.options) as prefiller:
        for nth in itertools.count():
            with way.decoder(SOURCE, timeout=TIMEOUT, tcp_sockets=1) as decoder:
                result = load_with_fault(prefiller, decoder, fault, nth)
                struck = prefiller.call("did_fail")
                if result.error:
                    failed_loads += 1
                else:
                    assert decoder.exact()
                if result.error and fault == "freeze" and way.backend != "nccl":
                    assert result.cause == Cause.TIMEOUT
                if struck:
                    assert result.seconds < 2 * TIMEOUT
                assert released(prefiller, "p")
                assert_the_next_hand_off_works(prefiller, decoder)
            if not struck:
                break
    assert nth >= 2
    assert failed_loads or fault == "cut"


def load_with_fault(prefiller, decoder, fault, nth):
    ticket = prefiller.call("offer", "p", TOKENS, [3, 4])
    load = decoder.claim("d", ticket, TOKENS, [5, 6])
    prefiller.call("fail_at", fault, nth)
    decoder.start(load)
    try:
        (result,) = decoder.finish()
    finally:
        os.kill(prefiller.process.pid, signal.SIGCONT)
    decoder.expect([SOURCE], [3, 4], [5, 6], TOKENS)
    return result


def assert_the_next_hand_off_works(prefiller, decoder):
    ticket = prefiller.call("offer", "p", TOKENS, [7, 8])
    assert not decoder.load("d", ticket, TOKENS, [5, 6]).error
    decoder.expect([SOURCE], [7, 8], [5, 6], TOKENS)
    assert decoder.exact()
    assert released(prefiller, "p")


def assert_each_is_whole_when_reported(prefiller, decoder, shape, loads):
    """Load half of the cache again and again, from other blocks each time."""
    dest = decoder.cache.layers["a"].tensors[0].view(torch.int16)
    source_cache, _ = shape.build(0)
    source = source_cache.layers["a"].tensors[0].to(dest.device).view(torch.int16)
    half = shape.blocks // 2
    tokens = half * shape.block_size
    for index in range(loads):
        first = index % half
        ticket = prefiller.call("offer", str(index), tokens, range(first, first + half))
        assert not decoder.load("d", ticket, tokens, range(half)).error
        assert torch.equal(dest[:half], source[first : first + half])


@pytest.mark.slow
def test_four_hundred_transfers_over_tcp_are_whole_when_reported():
    shape = replace(LATENT, blocks=260)  # Each load has 2.4 MB.
    with Child(Prefiller, [shape]) as prefiller, Decoder(shape, backend="tcp") as decoder:
        assert_each_is_whole_when_reported(prefiller, decoder, shape, loads=400)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["shm", "tcp", "nccl", "nixl"])
def test_transfers_beside_a_model_that_allocates_and_writes(backend):
    done = threading.Event()

    def run_model():
        while not done.is_set():
            torch.full([1 << 20], 33, device="cuda").mul_(2)
            time.sleep(0)

    with (
        Child(Prefiller, [LATENT], "cuda", {"backend": backend}) as prefiller,
        Decoder(LATENT, "cuda", backend=backend) as decoder,
    ):
        model = threading.Thread(target=run_model)
        model.start()
        try:
            assert_each_is_whole_when_reported(prefiller, decoder, LATENT, loads=300)
        finally:
            done.set()
            model.join()


def mapped_rings():
    return Path("/proc/self/maps").read_text().count("kvconn-ring")


def free_gpu_bytes():
    free, _ = torch.cuda.mem_get_info()
    return free


@pytest.mark.slow
def test_an_idle_decoder_unmaps_a_dead_prefillers_ring():
    way = WAYS["cpu"]
    shape = Geometry(heads=8, widths=(128, 128))
    with way.decoder(shape) as decoder:
        with Child(Prefiller, [shape], way.source, way.options) as prefiller:
            ticket = prefiller.call("offer", "p", 9, [0])
            assert decoder.load("d", ticket, 9, [0]).backend == way.backend
            assert mapped_rings()
            prefiller.process.kill()
        until(lambda: not mapped_rings(), 3)


@pytest.mark.whole_gpu
@pytest.mark.parametrize("name", ways("gpu-ipc", "gpu-vmm", "gpu-nccl"))
def test_an_idle_decoder_lets_go_of_a_dead_prefillers_gpu_memory(name):
    way = WAYS[name]
    shape = Geometry(heads=8, widths=(128, 128))
    large = replace(shape, blocks=8192)
    large_bytes = 3 << 29  # Its 1.5 GiB are well above what a CUDA context takes.
    with way.decoder(shape) as decoder:
        with Child(Prefiller, [large], way.source, way.options, way.vmm) as prefiller:
            ticket = prefiller.call("offer", "p", 9, [0])
            assert decoder.load("d", ticket, 9, [0]).backend == way.backend
            free_before = free_gpu_bytes()
            prefiller.process.kill()
        until(lambda: free_gpu_bytes() - free_before > large_bytes, 3)
