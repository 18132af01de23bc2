"""The doctor's check of every pair of GPUs, with one GPU or a CPU playing several."""

import itertools
import os
from types import SimpleNamespace

import pytest
import torch

from kvconn.cli.child import ChildError
from kvconn.cli.doctor import pairs
from kvconn.cli.doctor.settings import Settings
from kvconn.config.options import Options
from kvconn.handoff.transports.shm import cuda_ipc, trial
from tests.helpers.mapping import map_host_memory, pretend_other_gpu

OPTIONS = Options(ring_size=4 << 20)


def outcomes(findings):
    """Return the level and the transport of each finding about a pair."""
    by_pair = {}
    for finding in findings:
        facts = finding.facts
        if facts:
            key = facts["source"], facts["dest"], facts["memory"]
            by_pair[key] = finding.level, facts.get("backend")
    return by_pair


class FaultySide(pairs.GpuSide):
    """A side that passes for a GPU of its own, and whose mappings of VMM memory are askew."""

    def __init__(self, settings, env):
        cuda_ipc.gpu_id = lambda: os.getpid().to_bytes(16)
        map_cache = cuda_ipc.map_cache

        def map_askew(cache, allocations, fds, stack):
            mapped = map_cache(cache, allocations, fds, stack)
            return mapped.moved(lambda address: address + 16) if fds else mapped

        cuda_ipc.map_cache = map_askew
        super().__init__(settings, env)


@pytest.mark.gpu
@pytest.mark.slow
def test_two_gpus_whose_vmm_memory_arrives_wrong(monkeypatch):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"{first},{first}")
    monkeypatch.setattr(pairs, "GpuSide", FaultySide)
    findings = list(pairs.check_gpu_pairs(Settings(OPTIONS, device="cuda"), gpus=2))
    print(*findings, sep="\n")
    assert outcomes(findings) == {
        (0, 1, "plain"): ("ok", "shm"),
        (1, 0, "plain"): ("ok", "shm"),
        (0, 1, "VMM"): ("warn", "shm-ring"),
        (1, 0, "VMM"): ("warn", "shm-ring"),
    }
    assert "thread blocks" in findings[0].text
    assert "IOMMU" in findings[1].text


@pytest.mark.slow
def test_every_pair_is_tried_although_some_fail(monkeypatch):
    """GPU 1 is full, GPU 2 crashes in its first load, and GPU 3 gets wrong bytes in its loads."""
    crashes = ["a child process died with status -11"]

    class InProcessChild:
        process = SimpleNamespace(kill=lambda: None)

        def __init__(self, factory, settings, env):
            self._gpu = int(env["CUDA_VISIBLE_DEVICES"])
            self._side = factory(settings, {})

        def call(self, method, *args, timeout=None):
            if self._gpu == 1 and method != "close":
                raise ChildError("CUDA error: out of memory")
            if self._gpu == 2 and method == "load" and crashes:
                raise ChildError(crashes.pop())
            result = getattr(self._side, method)(*args)
            return (result[0], b"wrong") if self._gpu == 3 and method == "load" else result

        begin = call

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

    map_host_memory(monkeypatch)
    pretend_other_gpu(monkeypatch)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(trial.RingTrial, "time", lambda *_: trial.Timing(16, mapped=2, ring=1))
    monkeypatch.setattr(pairs, "Child", InProcessChild)
    monkeypatch.setattr(pairs, "print_to_stderr", lambda: None)
    monkeypatch.setattr(pairs, "SHAPE", (2, 16, 16, 1, 512))
    monkeypatch.setattr(pairs, "CACHE_BYTES", 1 << 18)
    monkeypatch.setattr(pairs, "_allocate_vmm_tensor", lambda: torch.empty(1 << 18).byte())
    findings = list(pairs.check_gpu_pairs(Settings(OPTIONS, device="cpu"), gpus=4))

    assert findings[0][1:3] == ("warn", "GPU 1 has no room for the trials")
    expected = {}
    for source, dest in itertools.permutations([0, 2, 3], 2):
        for memory in ("plain", "VMM"):
            expected[source, dest, memory] = ("fail" if dest == 3 else "ok", "shm")
    expected[0, 2, "plain"] = ("fail", None)
    assert outcomes(findings) == expected


@pytest.mark.parametrize("options", [Options(backend="tcp"), Options(map_gpu=False)])
def test_engines_that_never_map_need_no_pair(options):
    assert not list(pairs.check_gpu_pairs(Settings(options, device="cuda"), gpus=2))
