"""Compiling and launching kernels/copy.cu."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from kvconn.cache.plan import Plan
from kvconn.copy import checksum, driver

THREADS = 256
TILE_BYTES = 4096
# A few thread blocks fill PCIe, which leaves the rest of the GPU to the model.
PCIE_BLOCKS = 16
TABLE_BYTES = 2 << 20
MAX_TILES = 1 << 31
SUM_SLOTS, SUM_BLOCKS = 32, 64
INLINE_RUNS = 256
OPTIONS = (
    *("-std=c++17", f"-DTHREADS={THREADS}", f"-DTILE_BYTES={TILE_BYTES}"),
    *(f"-DSLOTS={SUM_SLOTS}", f"-DINLINE_RUNS={INLINE_RUNS}"),
)
_JOB = struct.Struct("5Q3I4x")  # up to its runs
_RUN_BYTES = 12


def source_path() -> Path:
    package = Path(__file__).resolve().parents[1]
    installed = package / "kernels/copy.cu"
    return installed if installed.exists() else package.parent / "kernels/copy.cu"


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        extra = "cuda12" if (torch.version.cuda or "").startswith("12") else "cuda13"
        raise ImportError(
            f"a cache on a GPU needs CuPy ({error}). Install kvconn with the extra [{extra}], "
            f"or run: pip install cupy-{extra}x"
        ) from error
    return cupy


@functools.cache
def load(index: int) -> Any:
    """The plain copy, the one with a checksum, and the sum. CuPy keeps the binary on disk."""
    cupy = import_cupy()
    names = "copy_plan", "copy_and_sum", "sum_slots"
    with cupy.cuda.Device(index):
        source = source_path().read_text()
        return [cupy.RawKernel(source, name, OPTIONS).kernel for name in names]


class Launcher:
    """Queues plans on one stream. `table` is TABLE_BYTES of GPU memory for it alone.

    An upload before the kernel costs as much as a short copy. So a route stays in the table, and
    up to INLINE_RUNS runs travel as the kernel's parameters.
    """

    def __init__(self, functions: Any, stream: int, table: int) -> None:
        self._functions = [function.ptr for function in functions]
        self._stream, self._table = stream, table
        self._resident = b""
        self._job = ctypes.create_string_buffer(_JOB.size + INLINE_RUNS * _RUN_BYTES)
        self._params = (ctypes.c_uint64 * 1)(ctypes.addressof(self._job))

    def queue(self, plan: Plan) -> None:
        route, count = plan.route, len(plan.runs)
        if not count:
            return
        tiles_per_run = -(-route.widest * plan.longest // TILE_BYTES)
        tiles_across = tiles_per_run * len(route.descriptors)
        # One launch, unless a plan has some 170,000 runs.
        batch = min((TABLE_BYTES - len(route.table)) // _RUN_BYTES, MAX_TILES // tiles_across)
        if batch < 1:
            raise ValueError(f"a cache of {len(route.descriptors)} tensors is too large to copy")
        if route.table != self._resident:
            self._resident = b""
            self._upload(self._table, route.table)
            self._resident = route.table
        for first in range(0, count, batch):
            self._launch(plan, plan.runs[first : first + batch].tobytes(), tiles_per_run)

    def _launch(self, plan: Plan, runs: bytes, tiles_per_run: int) -> None:
        route, count, uploaded = plan.route, len(runs) // _RUN_BYTES, 0
        tiles = tiles_per_run * len(route.descriptors) * count
        blocks = -(-tiles * 32 // THREADS)
        if route.source.device != route.dest.device:
            blocks = min(blocks, PCIE_BLOCKS)
        if plan.checksum:
            blocks = min(blocks, checksum.PARTS * 32 // THREADS)
        if count > INLINE_RUNS:
            self._upload(uploaded := self._table + len(route.table), runs)
            runs = b""
        summed = plan.checksum or (0, 0, 0)
        self._job.raw = (
            _JOB.pack(self._table, uploaded, *summed, count, tiles_per_run, tiles) + runs
        )
        function, shape = self._functions[bool(plan.checksum)], (blocks, 1, 1, THREADS, 1, 1)
        driver.call("cuLaunchKernel", function, *shape, 0, self._stream, self._params, 0)

    def _upload(self, address: int, data: bytes) -> None:
        # The driver has staged pageable memory by the time this returns.
        driver.call("cuMemcpyHtoDAsync_v2", address, data, len(data), self._stream)


def launch_sum(
    functions: Any, slots: range, sizes: Sequence[int], results: int, stream: int
) -> None:
    """Queue the checksums of the first slots. Each result is SUM_BLOCKS words to add up."""
    values = (ctypes.c_uint64 * (3 + SUM_SLOTS))(slots.start, slots.step, results, *sizes)
    params = (ctypes.c_uint64 * 1)(ctypes.addressof(values))
    shape = SUM_BLOCKS, len(sizes), 1, THREADS, 1, 1
    driver.call("cuLaunchKernel", functions[2].ptr, *shape, 0, stream, params, 0)
