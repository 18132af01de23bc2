"""The checksums of a worker's weights, over the kinds of tensor that vLLM's models hold."""

import math
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("vllm")

from kvconn.engines.vllm.weight_sums import content_name, sum_weights
from tests.helpers import ROOT

MIB = 1 << 20


def sums_of(**tensors):
    model = torch.nn.ParameterDict(
        {name: torch.nn.Parameter(tensor, requires_grad=False) for name, tensor in tensors.items()}
    )
    return sum_weights(SimpleNamespace(get_model=lambda: model, get_draft_model=lambda: None))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float32])
@pytest.mark.parametrize("shape", [(), (1,), (7,), (301, 203)])
def test_a_checksum_sees_one_bit_anywhere(dtype, shape):
    memory = torch.randn(math.prod(shape) + 1).to(dtype)[1:]  # It is not aligned to a word.
    weight = memory.view(shape).t()
    data = memory.view(torch.uint8)
    digests = {sums_of(weight=weight).digest}
    places = {0, len(data) // 2, len(data) - 1}
    for place in places:
        data[place] ^= 1
        digests.add(sums_of(weight=weight).digest)
    assert len(digests) == len(places) + 1


def test_a_checksum_sees_two_rows_swapped():
    weight = torch.randn(300, 200)
    swapped = weight[[1, 0, *range(2, 300)]]
    assert sums_of(weight=weight).digest != sums_of(weight=swapped).digest


def test_the_name_of_the_weights_does_not_depend_on_their_split():
    rows, columns, copied = torch.randn(3, 256, 128).bfloat16()
    whole = content_name([sums_of(rows=rows, columns=columns, copied=copied)])
    shards = zip(rows.chunk(2), columns.chunk(2, dim=1), strict=True)
    split = [sums_of(rows=part, columns=other, copied=copied) for part, other in shards]
    assert content_name(split) == whole
    assert content_name([sums_of(rows=rows), sums_of(columns=columns, copied=copied)]) == whole
    assert content_name([sums_of(rows=columns, columns=rows, copied=copied)]) != whole


class Allocations(TorchDispatchMode):
    """Records the size of the largest memory that any operation returns, other than `weight`'s."""

    def __init__(self, weight):
        super().__init__()
        self._weight_address = weight.untyped_storage().data_ptr()
        self.largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            if storage.data_ptr() != self._weight_address:
                self.largest = max(self.largest, storage.nbytes())
        return result


LAYOUTS = {
    "dense": lambda memory: memory,
    "transposed": lambda memory: memory.view(4, 8192, -1).transpose(1, 2),
    "padded": lambda memory: memory.view(1, 8192, -1)[..., :-256],
    "unaligned": lambda memory: memory[1:-7],
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_tensor_is_summed_in_little_memory(layout, device):
    words = torch.randint(-(2**63), 2**63 - 1, [96 * MIB // 8], device=device)
    weight = LAYOUTS[layout](words.view(torch.uint8))
    with Allocations(weight) as allocations:
        sums = sums_of(weight=weight)
    assert allocations.largest <= 32 * MIB
    in_memory_order = weight.mT if layout == "transposed" else weight
    expected = in_memory_order.cpu().flatten().clone().view(torch.int64).sum()
    assert (sums.totals["weight"] - int(expected)) % 2**64 == 0


@pytest.mark.parametrize("dtype", [torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, torch.uint4])
def test_packed_and_empty_tensors_are_summed_by_their_bytes(dtype, device):
    data = torch.randint(0, 256, [300, 200], dtype=torch.uint8)
    packed = data.to(device).view(dtype)
    expected = sums_of(weight=data[:, :150], unused=data[:0])
    assert sums_of(weight=packed[:, :150], unused=packed[:0]) == expected


@pytest.mark.parametrize("columns", [200, 150])
def test_a_tensor_whose_memory_was_freed_is_not_read(columns, device):
    model = torch.nn.Linear(1, 1)
    model.weight.data = torch.randn(300, 200, device=device)[:, :columns]
    model.weight.untyped_storage().resize_(0)
    worker = SimpleNamespace(get_model=lambda: model, get_draft_model=lambda: None)
    assert sum_weights(worker) is None


SLEEP_AND_WAKE = """
import torch
from vllm.device_allocator.cumem import CuMemAllocator
from kvconn.engines.vllm.compat import weights_are_unmapped

allocator = CuMemAllocator.get_instance()
with allocator.use_memory_pool("weights"):
    weight = torch.ones(1 << 20, device="cuda")
with allocator.use_memory_pool("kv_cache"):
    cache = torch.ones(1 << 20, device="cuda")
assert not weights_are_unmapped(None)
allocator.sleep("weights")
assert weights_are_unmapped(None)
allocator.wake_up(["weights"])
assert not weights_are_unmapped(None)
allocator.wake_up()
"""


@pytest.mark.gpu
def test_vllms_allocator_tells_when_the_weights_cannot_be_read():
    subprocess.run([sys.executable, "-c", SLEEP_AND_WAKE], check=True, cwd=ROOT)
