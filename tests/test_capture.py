"""Transfers that run during a real CUDA graph capture, in its strictest mode."""

import threading
from typing import NamedTuple

import pytest
import torch

import kvconn
from kvconn.cli.child import Child
from kvconn.copy import driver
from tests.helpers.caches import Geometry
from tests.helpers.mapping import pretend_other_gpu
from tests.helpers.peers import Decoder, Prefiller, call_hooks, until

pytestmark = pytest.mark.gpu


class Case(NamedTuple):
    option: str  # The value of the option `backend`.
    reported: str  # The `backend` of the load's Result.
    vmm: bool = False
    map_gpu: bool = True
    connect_first: bool = False
    capture_mode: str = "global"
    other_gpu: bool = False  # First contact then times the mapping against a ring.


CASES = {
    "ipc": Case("shm", "shm"),
    "vmm": Case("shm", "shm", vmm=True),
    "other-gpu": Case("shm", "shm", vmm=True, other_gpu=True),
    "ring": Case("shm", "shm-ring", map_gpu=False),
    "tcp": Case("tcp", "tcp"),
    "nixl": Case("nixl", "nixl"),
    # NCCL sets a communicator up on a thread of its own, with calls that "global" forbids.
    "nccl": Case("nccl", "nccl", capture_mode="thread_local"),
    "nccl-connected": Case("nccl", "nccl", connect_first=True),
}


def connect(prefiller, decoder, block):
    """Run a first load, which opens the transport."""
    ticket = prefiller.call("offer", "warm", 9, [0])
    assert not decoder.load("d", ticket, 9, [block]).error


def spy_on_driver(monkeypatch, released):
    """Record the names of driver calls, and hold other threads' calls until `released` is set."""
    names = []
    real_call = driver.call

    def spy(name, *args):
        if threading.current_thread() is not threading.main_thread():
            assert released.wait(30)
        names.append(name)
        real_call(name, *args)

    monkeypatch.setattr(driver, "call", spy)
    return names


def torch_allocations():
    return torch.cuda.memory_stats()["allocation.all.allocated"]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
def test_a_graph_capture_survives_a_transfer(case, monkeypatch):
    """The whole load, first contact with the peer included, runs inside the capture."""
    geometry = Geometry(blocks=256, widths=(128, 128))
    options = {"map_gpu": case.map_gpu, "backend": case.option}
    source_blocks = range(32)
    dest_blocks = range(64, 96)
    if case.other_gpu:
        pretend_other_gpu(monkeypatch)
    with (
        Child(Prefiller, [geometry], "cuda", options, case.vmm) as prefiller,
        Decoder(geometry, "cuda", backend=case.option) as decoder,
    ):
        if case.connect_first:
            connect(prefiller, decoder, block=64)
        ticket = prefiller.call("offer", "p", 500, source_blocks)
        load = decoder.claim("d", ticket, 500, dest_blocks)
        x = torch.ones(8, device="cuda")
        x.mul_(1)  # Load this kernel before the capture.

        capturing = threading.Event()
        calls = spy_on_driver(monkeypatch, released=capturing)
        decoder.start(load)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode=case.capture_mode):
            allocations = torch_allocations()
            x.mul_(2)
            assert call_hooks(decoder.connector) == []
            capturing.set()
            results = until(lambda: call_hooks(decoder.connector), 30)
            with pytest.raises(RuntimeError, match="cannot be captured"):
                kvconn.get_kv(decoder.cache, [0], 1)
            x.mul_(3)
            assert torch_allocations() == allocations
        graph.replay()

        assert x.tolist() == [6] * 8
        assert "cuLaunchKernel" in calls
        assert not [name for name in calls if name.startswith(("cuMemAlloc", "cuMemCreate"))]
        assert [(result.error, result.backend) for result in results] == [(None, case.reported)]
        decoder.expect([geometry], source_blocks, dest_blocks, 500)
        assert decoder.exact()


def test_a_copy_that_is_already_queued_ends_during_a_capture():
    geometry = Geometry()
    with Child(Prefiller, [geometry], "cuda") as prefiller, Decoder(geometry, "cuda") as decoder:
        connect(prefiller, decoder, block=1)
        ticket = prefiller.call("offer", "p", 9, [2])
        load = decoder.claim("d", ticket, 9, [1])
        x = torch.ones(8, device="cuda").mul_(1)
        # A process's first capture waits for the GPU, so get that over with.
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.mul_(2)

        graph = torch.cuda.CUDAGraph()
        torch.cuda._sleep(400_000_000)  # The copy is queued behind this.
        decoder.start(load)
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()  # torch.cuda.graph would first wait for the copy.
            x.mul_(2)
            assert call_hooks(decoder.connector) == []
            (result,) = until(lambda: call_hooks(decoder.connector))
            graph.capture_end()
        graph.replay()

        assert x.tolist() == [2] * 8
        assert not result.error
        decoder.expect([geometry], [2], [1], 9)
        assert decoder.exact()
