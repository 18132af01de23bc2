"""The examples that need no server, run as a user would run them."""

import pytest
import torch

from tests.helpers import ROOT
from tests.helpers.commands import run_python

EXAMPLES = ROOT / "examples"
ON_A_GPU = [pytest.param(backend, marks=pytest.mark.gpu) for backend in ("auto", "nccl")]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["shm", "tcp", *ON_A_GPU])
def test_a_round_trip_on_two_gpus_or_what_there_is(backend):
    gpus = min(torch.cuda.device_count(), 2)
    placement = {0: "on the CPU", 1: "on one GPU", 2: "two GPUs"}[gpus]
    variants = [[], ["--see-all"]] if gpus == 2 else [[]]
    for flags in variants:
        report = run_python(EXAMPLES / "round_trip.py", "--backend", backend, *flags)
        print(report)
        assert placement in report
        transport = backend.replace("auto", "shm")
        in_place = gpus > 0 and transport == "shm"
        assert ("memory VMM" in report) == in_place
        assert report.count(f"5248000 bytes over {transport}") == (4 if in_place else 2)
        if gpus == 1:
            assert "over shm-ring" not in report
        assert "every bit" in report


@pytest.mark.slow
def test_the_hand_off_example():
    assert "133120 bytes arrived exactly" in run_python(EXAMPLES / "handoff.py")


@pytest.mark.slow
def test_the_store_example():
    assert "327680 bytes arrived exactly, over store" in run_python(EXAMPLES / "store.py")
