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
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller, until
from tests.helpers.transports import SOURCE, WAYS, released, ways

TIMEOUT = 0.4


@pytest.mark.parametrize("fault", ["freeze", "cut"])
@pytest.mark.parametrize(
    "name", ways("cpu", "tcp", "gpu-ipc", "gpu-ring", "gpu-tcp-to-cpu", "gpu-nccl")
)
def test_a_fault_at_any_message_costs_at_most_the_timeout(name, fault):
    """From first contact to the last byte. The next hand-off then works at once."""
    way, tokens, errors = WAYS[name], 20, 0
    with Child(Prefiller, [SOURCE], way.source, way.options) as prefiller:
        for nth in itertools.count():
            with way.decoder(SOURCE, timeout=TIMEOUT, tcp_sockets=1) as decoder:
                load = decoder.claim(
                    "d", prefiller.call("offer", "p", tokens, [3, 4]), tokens, [5, 6]
                )
                prefiller.call("fail_at", fault, nth)
                decoder.start(load)
                try:
                    (result,) = decoder.finish()
                finally:
                    os.kill(prefiller.process.pid, signal.SIGCONT)
                failed = prefiller.call("did_fail")
                decoder.expect([SOURCE], [3, 4], [5, 6], tokens)
                assert result.error or decoder.exact()
                assert result.seconds < 2 * TIMEOUT or not failed
                assert released(prefiller, "p")
                errors += bool(result.error)

                ticket = prefiller.call("offer", "p", tokens, [7, 8])
                assert not decoder.load("d", ticket, tokens, [5, 6]).error
                decoder.expect([SOURCE], [7, 8], [5, 6], tokens)
                assert decoder.exact() and released(prefiller, "p")
            if not failed:
                break
    assert nth >= 2 and (errors or fault == "cut")


def each_is_whole_when_reported(prefiller, decoder, shape, count):
    sources, dest = shape.build(0)[0].layers["a"].tensors[0], decoder.cache.layers["a"].tensors[0]
    sources, half = sources.to(dest.device).view(torch.int16), shape.blocks // 2
    for i in range(count):
        theirs, tokens = range(i % half, i % half + half), half * shape.block_size
        result = decoder.load(
            "d", prefiller.call("offer", str(i), tokens, theirs), tokens, range(half)
        )
        assert not result.error
        assert torch.equal(dest[:half].view(torch.int16), sources[theirs.start : theirs.stop])


def test_four_hundred_transfers_over_tcp_are_whole_when_reported():
    shape = Geometry("mla", layers=("a",), heads=1, widths=(512, 64), blocks=260)  # 2.4 MB each
    with Child(Prefiller, [shape]) as prefiller, Decoder(shape, backend="tcp") as decoder:
        each_is_whole_when_reported(prefiller, decoder, shape, 400)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["shm", "tcp", "nccl"])
def test_transfers_beside_a_model_that_allocates_and_writes(backend):
    shape, done = Geometry("mla", layers=("a",), heads=1, widths=(512, 64)), threading.Event()

    def model():
        while not done.is_set():
            torch.full([1 << 20], 33, device="cuda").mul_(2)
            time.sleep(0)

    with (
        Child(Prefiller, [shape], "cuda", {"backend": backend}) as prefiller,
        Decoder(shape, "cuda", backend=backend) as decoder,
    ):
        (thread := threading.Thread(target=model)).start()
        try:
            each_is_whole_when_reported(prefiller, decoder, shape, 300)
        finally:
            done.set()
            thread.join()


@pytest.mark.parametrize("name", ways("cpu", "gpu-ipc", "gpu-vmm", "gpu-nccl"))
def test_an_idle_decoder_lets_go_of_a_dead_prefillers_memory(name):
    way = WAYS[name]
    gpu, shape = way.source == "cuda", Geometry(heads=8, widths=(128, 128))
    theirs = replace(shape, blocks=8192 if gpu else 64)  # 1.5 GiB, well above a CUDA context

    def rings():
        return Path("/proc/self/maps").read_text().count("kvconn-ring")

    with way.decoder(shape) as decoder:
        with Child(Prefiller, [theirs], way.source, way.options, way.vmm) as prefiller:
            ticket = prefiller.call("offer", "p", 9, [0])
            assert decoder.load("d", ticket, 9, [0]).backend == way.backend
            free = torch.cuda.mem_get_info()[0] if gpu else 0
            assert gpu or rings()
            prefiller.process.kill()
        until(lambda: torch.cuda.mem_get_info()[0] - free > 3 << 29 if gpu else not rings(), 3)
