"""Transfers during a real CUDA graph capture, in its strictest mode."""

import threading

import pytest
import torch

import kvconn
from kvconn.cli.child import Child
from kvconn.copy import driver
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller, call_hooks, until


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["ipc", "vmm", "ring", "tcp", "nccl", "nccl-connected"])
def test_a_graph_capture_survives_a_transfer(way, monkeypatch):
    """The whole load, first contact with the peer included, runs inside the capture."""
    shape, options = Geometry(blocks=256, widths=(128, 128)), {"map_gpu": way != "ring"}
    backend = {"ipc": "shm", "vmm": "shm", "ring": "shm-ring"}.get(way, way.partition("-")[0])
    options["backend"] = backend.partition("-")[0]
    with (
        Child(Prefiller, [shape], "cuda", options, way == "vmm") as prefiller,
        Decoder(shape, "cuda", backend=options["backend"]) as decoder,
    ):
        if way == "nccl-connected":
            assert not decoder.load("d", prefiller.call("offer", "warm", 9, [0]), 9, [64]).error
        load = decoder.claim("d", prefiller.call("offer", "p", 500, range(32)), 500, range(64, 96))
        capturing, calls, real_call = threading.Event(), [], driver.call

        def spy(name, *args):
            if threading.current_thread() is not threading.main_thread():
                assert capturing.wait(30)
            calls.append(name)
            real_call(name, *args)

        x = torch.ones(8, device="cuda")
        x.mul_(1)
        monkeypatch.setattr(driver, "call", spy)
        decoder.start(load)
        graph, results = torch.cuda.CUDAGraph(), []
        # NCCL sets a communicator up on a thread of its own, with calls that "global" forbids.
        with torch.cuda.graph(
            graph, capture_error_mode="thread_local" if way == "nccl" else "global"
        ):
            allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
            x.mul_(2)
            assert call_hooks(decoder.connector) == []
            capturing.set()
            until(lambda: results.extend(call_hooks(decoder.connector)) or results, 30)
            with pytest.raises(RuntimeError, match="cannot be captured"):
                kvconn.get_kv(decoder.cache, [0], 1)
            x.mul_(3)
            assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        graph.replay()

        assert x.tolist() == [6] * 8
        assert "cuLaunchKernel" in calls
        assert not [name for name in calls if name.startswith(("cuMemAlloc", "cuMemCreate"))]
        assert [(r.error, r.backend) for r in results] == [(None, backend)]
        decoder.expect([shape], range(32), range(64, 96), 500)
        assert decoder.exact()


@pytest.mark.gpu
def test_a_copy_that_is_already_queued_ends_during_a_capture():
    shape = Geometry()
    with Child(Prefiller, [shape], "cuda") as prefiller, Decoder(shape, "cuda") as decoder:
        assert not decoder.load("d", prefiller.call("offer", "warm", 9, [0]), 9, [1]).error
        load = decoder.claim("d", prefiller.call("offer", "p", 9, [2]), 9, [1])
        x = torch.ones(8, device="cuda").mul_(1)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):  # a first capture waits for the GPU
            x.mul_(2)
        graph = torch.cuda.CUDAGraph()
        torch.cuda._sleep(400_000_000)
        decoder.start(load)
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()  # torch.cuda.graph would first wait for the copy
            x.mul_(2)
            assert call_hooks(decoder.connector) == []
            (result,) = until(lambda: call_hooks(decoder.connector))
            graph.capture_end()
        graph.replay()
        decoder.expect([shape], [2], [1], 9)
        assert x.tolist() == [2] * 8 and not result.error and decoder.exact()
