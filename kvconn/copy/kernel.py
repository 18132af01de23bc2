"""Compiling and launching kernels/copy.cu."""

import ctypes
import functools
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
OPTIONS = "-std=c++17", f"-DTHREADS={THREADS}", f"-DTILE_BYTES={TILE_BYTES}", f"-DSLOTS={SUM_SLOTS}"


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


def launch(functions: Any, plan: Plan, stream: int, table: int) -> None:
    """Queue `plan` on `stream`. `table` is TABLE_BYTES of GPU memory for that stream alone."""
    route, function = plan.route, functions[bool(plan.checksum)]
    if not len(plan.runs):
        return
    tiles_per_run = -(-route.widest * plan.longest // TILE_BYTES)
    tiles_across = tiles_per_run * len(route.strips)
    # One launch, unless a plan has some 170,000 runs.
    batch = min((TABLE_BYTES - len(route.table)) // plan.runs[0].nbytes, MAX_TILES // tiles_across)
    if batch < 1:
        raise ValueError(f"a cache of {len(route.strips)} tensors is too large to copy")
    for first in range(0, len(plan.runs), batch):
        runs = plan.runs[first : first + batch]
        tiles = tiles_across * len(runs)
        blocks = -(-tiles * 32 // THREADS)
        if route.source.device != route.dest.device:
            blocks = min(blocks, PCIE_BLOCKS)
        if plan.checksum:
            blocks = min(blocks, checksum.PARTS * 32 // THREADS)
        # The driver has staged pageable memory by the time this returns.
        data = route.table + runs.tobytes()
        driver.call("cuMemcpyHtoDAsync_v2", table, data, len(data), stream)
        values = (ctypes.c_uint64 * 8)(
            table, table + len(route.table), len(runs), tiles_per_run, tiles, *plan.checksum or ()
        )
        base = ctypes.addressof(values)
        params = (ctypes.c_uint64 * 8)(*range(base, base + 64, 8))
        driver.call(
            "cuLaunchKernel", function.ptr, blocks, 1, 1, THREADS, 1, 1, 0, stream, params, 0
        )


def launch_sum(
    functions: Any, slots: range, sizes: Sequence[int], results: int, stream: int
) -> None:
    """Queue the checksums of the first slots. Each result is SUM_BLOCKS words to add up."""
    values = (ctypes.c_uint64 * (3 + SUM_SLOTS))(slots.start, slots.step, results, *sizes)
    params = (ctypes.c_uint64 * 1)(ctypes.addressof(values))
    shape = SUM_BLOCKS, len(sizes), 1, THREADS, 1, 1
    driver.call("cuLaunchKernel", functions[2].ptr, *shape, 0, stream, params, 0)
