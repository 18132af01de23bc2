"""The check before kvconn takes GPU memory."""

from contextlib import ExitStack

import pytest
import torch

from kvconn.copy import cuda, driver
from kvconn.copy.free_memory import MIB, OutOfGpuMemory, require_free_memory
from kvconn.errors import Cause


def test_memory_that_the_engine_needs_is_refused_with_the_figures_and_the_fix(monkeypatch):
    monkeypatch.setattr(driver, "free_memory", lambda: 300 * MIB)
    require_free_memory(44 * MIB, "a test")
    require_free_memory(300 * MIB, "a test", spare=0)
    message = "300 MiB free, and kvconn needs 45 MiB for a test .* --gpu-memory-utilization"
    with pytest.raises(OutOfGpuMemory, match=message) as raised:
        require_free_memory(44 * MIB + 1, "a test")
    assert raised.value.cause == Cause.LOCAL_LIMIT


@pytest.mark.gpu
def test_a_buffer_larger_than_the_gpu_is_refused_and_a_small_one_is_not():
    too_much = 2 * torch.cuda.get_device_properties(0).total_memory
    with driver.on_device(0), ExitStack() as stack:
        assert cuda.allocate_on_device(MIB, stack)
        with pytest.raises(OutOfGpuMemory, match="MiB free"):
            cuda.allocate_on_device(too_much, stack)
