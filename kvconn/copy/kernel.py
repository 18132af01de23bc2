"""Compiling the files in kernels/, and launching the kernels of kernels/copy.cu.

The copy kernel cuts each run of each descriptor into *tiles* of TILE_BYTES, and one warp moves one
tile at a time.
"""

import ctypes
import functools
import importlib.util
import signal
import struct
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, Protocol

import torch

from kvconn.cache.plan import Checksum, Plan, Route
from kvconn.cache.spec import ceil_div
from kvconn.copy import checksum, driver
from kvconn.signals import keeping_handlers

THREADS = 256  # In each thread block.
WARPS = THREADS // 32
TILE_BYTES = 4096
MAX_TILES = 1 << 31
PCIE_BLOCKS = 16  # This many thread blocks fill PCIe, and leave the rest of the GPU to the model.
TABLE_BYTES = 2 << 20  # The GPU memory for a route's descriptors and a plan's runs.
INLINE_RUNS = 256  # Up to this many runs fit in the kernel's parameters.
SUM_SLOTS = 32  # The most slots that one launch checksums.
SUM_BLOCKS = 64  # The thread blocks that checksum one slot.

OPTIONS = (
    "-std=c++17",
    f"-DTHREADS={THREADS}",
    f"-DTILE_BYTES={TILE_BYTES}",
    f"-DSLOTS={SUM_SLOTS}",
    f"-DINLINE_RUNS={INLINE_RUNS}",
)

_JOB_HEADER = struct.Struct("5Q3I4x")  # The struct Job of copy.cu, up to its `runs`.
_RUN_BYTES = 12
_NO_CHECKSUM = Checksum(address=0, size=0, result=0)


class Kernel(Protocol):
    """A kernel that CuPy has compiled and loaded. It stays loaded while this object lives."""

    ptr: int


class CopyKernels(NamedTuple):
    """The kernels of copy.cu on one GPU, by their names in that file."""

    copy_plan: Kernel
    copy_and_sum: Kernel
    sum_slots: Kernel


def source_path(name: str = "copy.cu") -> Path:
    """Find a kernel's source, which is inside an installed package and beside a checked-out one."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "kernels" / name
    return installed if installed.exists() else package.parent / "kernels" / name


def check_gpu_support() -> None:
    """Raise if no cache on a GPU can work here. This starts no CUDA, so the caller may fork."""
    if torch.version.hip:
        raise ValueError("kvconn needs NVIDIA GPUs, and this torch is built for ROCm")
    if not importlib.util.find_spec("cupy"):
        raise _cupy_error("it is not installed")


def import_cupy() -> ModuleType:
    """Import CuPy, or raise an ImportError that says which build of it to install."""
    try:
        import cupy
    except ImportError as error:
        raise _cupy_error(str(error)) from error
    return cupy


def _cupy_error(reason: str) -> ImportError:
    extra = "cuda12" if (torch.version.cuda or "").startswith("12") else "cuda13"
    return ImportError(
        f"a cache on a GPU needs CuPy ({reason}). Install kvconn with the extra [{extra}], "
        f"or run: pip install cupy-{extra}x"
    )


@functools.cache
def compile_kernels(
    index: int, source: Path, names: tuple[str, ...], options: tuple[str, ...]
) -> tuple[Kernel, ...]:
    """Compile the named kernels for GPU `index`, once. CuPy also keeps the binary on disk."""
    cupy = import_cupy()
    # NVRTC sets SA_RESTART on these signals. They would then no longer wake a main thread that is
    # waiting, so an idle engine would ignore them.
    with cupy.cuda.Device(index), keeping_handlers(signal.SIGINT, signal.SIGTERM):
        code = source.read_text()
        return tuple(cupy.RawKernel(code, name, options).kernel for name in names)


@functools.cache
def load(index: int) -> CopyKernels:
    check_gpu_support()
    return CopyKernels(*compile_kernels(index, source_path(), CopyKernels._fields, OPTIONS))


def launch(
    function: int, grid: tuple[int, int], threads: int, parameter: ctypes.Array, stream: int
) -> None:
    """Queue a kernel whose one parameter is a struct. The driver copies the struct at once."""
    pointers = (ctypes.c_uint64 * 1)(ctypes.addressof(parameter))
    columns, rows = grid
    # After the grid come the block's shape and the bytes of dynamic shared memory.
    driver.call("cuLaunchKernel", function, columns, rows, 1, threads, 1, 1, 0, stream, pointers, 0)


def launch_sum(
    kernels: CopyKernels, slots: range, sizes: Sequence[int], results: int, stream: int
) -> None:
    """Queue the checksums of the first slots. Each result is SUM_BLOCKS words to add up."""
    # This is the struct Slots of copy.cu.
    parameter = (ctypes.c_uint64 * (3 + SUM_SLOTS))(slots.start, slots.step, results, *sizes)
    launch(kernels.sum_slots.ptr, (SUM_BLOCKS, len(sizes)), THREADS, parameter, stream)


class Launcher:
    """Queues plans on one stream, for one thread at a time.

    `table` is the address of TABLE_BYTES of GPU memory that nothing else uses. An upload before
    the kernel costs as much as a short copy does. A route's descriptors therefore stay in the
    table until another route needs it, and a few runs travel in the kernel's parameters.
    """

    def __init__(self, kernels: CopyKernels, stream: int, table: int) -> None:
        self._copy_plan = kernels.copy_plan.ptr
        self._copy_and_sum = kernels.copy_and_sum.ptr
        self._stream = stream
        self._table = table
        self._resident = b""  # The descriptors that the table now holds.
        # Every hand-off waits for a launch, so its parameters are allocated only once.
        self._job = ctypes.create_string_buffer(_JOB_HEADER.size + INLINE_RUNS * _RUN_BYTES)
        self._pointers = (ctypes.c_uint64 * 1)(ctypes.addressof(self._job))

    def queue(self, plan: Plan, max_blocks: int = 0) -> None:
        """Queue a plan, with at most `max_blocks` thread blocks unless that is 0."""
        route = plan.route
        run_count = len(plan.runs)
        if not run_count:
            return
        tiles_per_run = ceil_div(route.widest * plan.longest, TILE_BYTES)
        # One launch is enough unless a plan has some 170,000 runs.
        runs_per_launch = min(
            (TABLE_BYTES - len(route.table)) // _RUN_BYTES,
            MAX_TILES // (tiles_per_run * len(route.descriptors)),
        )
        if runs_per_launch < 1:
            raise ValueError(f"a cache of {len(route.descriptors)} tensors is too large to copy")
        if route.table != self._resident:
            self._upload_descriptors(route)
        for first in range(0, run_count, runs_per_launch):
            runs = plan.runs[first : first + runs_per_launch]
            self._launch(plan, runs.tobytes(), tiles_per_run, max_blocks)

    def _launch(self, plan: Plan, runs: bytes, tiles_per_run: int, max_blocks: int) -> None:
        route = plan.route
        run_count = len(runs) // _RUN_BYTES
        tiles = tiles_per_run * len(route.descriptors) * run_count

        blocks = ceil_div(tiles, WARPS)
        if route.source.device != route.dest.device:
            blocks = min(blocks, PCIE_BLOCKS)
        if max_blocks:
            blocks = min(blocks, max_blocks)
        function = self._copy_plan
        if plan.checksum:
            function = self._copy_and_sum
            blocks = min(blocks, checksum.PARTS)  # Each block needs a word of its own.

        uploaded_runs = 0
        inline_runs = runs
        if run_count > INLINE_RUNS:
            uploaded_runs = self._table + len(route.table)
            inline_runs = b""
            self._upload(uploaded_runs, runs)

        summed = plan.checksum or _NO_CHECKSUM
        header = _JOB_HEADER.pack(
            self._table, uploaded_runs, *summed, run_count, tiles_per_run, tiles
        )
        self._job.raw = header + inline_runs
        shape = (blocks, 1, 1, THREADS, 1, 1)
        driver.call("cuLaunchKernel", function, *shape, 0, self._stream, self._pointers, 0)

    def _upload_descriptors(self, route: Route) -> None:
        self._resident = b""  # If the upload fails, the table's content is unknown.
        self._upload(self._table, route.table)
        self._resident = route.table

    def _upload(self, address: int, data: bytes) -> None:
        # The driver has staged pageable memory by the time this returns, so `data` may be freed.
        driver.call("cuMemcpyHtoDAsync_v2", address, data, len(data), self._stream)
