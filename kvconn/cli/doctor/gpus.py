"""Checks of the GPUs, CuPy and NCCL. Only the kernel's check takes GPU memory."""

import ctypes
import itertools
import os
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import packages_distributions

import torch

from kvconn.cli.doctor.findings import FAIL, NOTE, OK, WARN, Finding, failure
from kvconn.cli.doctor.settings import Settings
from kvconn.copy import kernel
from kvconn.handoff.transports.nccl import bindings

DRIVER = "/dev/nvidiactl"
MEMORY_FIX = "Choose GPUs with 1 GiB free through CUDA_VISIBLE_DEVICES, or add --device cpu."


def check_gpus(settings: Settings) -> Iterator[Finding]:
    if not (count := _count(settings)):
        yield _no_gpu(settings)
        return
    if not torch.version.cuda:
        yield Finding("gpu", FAIL, "these GPUs are not CUDA's", "kvconn needs NVIDIA GPUs.")
        return
    names = Counter(torch.cuda.get_device_name(index) for index in range(count))
    text = ", ".join(f"{number} x {name}" for name, number in names.items())
    yield Finding("gpu", OK, f"{text}; torch {torch.__version__}", facts={"gpus": count})
    pairs = itertools.combinations(range(count), 2)
    if apart := [f"{a}-{b}" for a, b in pairs if not torch.cuda.can_device_access_peer(a, b)]:
        yield Finding(
            *("gpu", WARN, f"no peer access between {', '.join(apart)}: they use host memory"),
            "Give a prefiller and its decoder GPUs that `nvidia-smi topo -p2p r` shows as OK.",
        )
    elif count > 1:
        yield Finding("gpu", OK, "every pair has peer access")


def check_cupy(settings: Settings) -> Iterator[Finding]:
    if not (_count(settings) and torch.version.cuda):
        return
    try:
        cupy = kernel.import_cupy()
    except ImportError as error:
        text, _, fix = str(error).rpartition("). ")
        yield Finding("cupy", FAIL, f"{text})", fix)
        return
    major = torch.version.cuda.partition(".")[0]
    wanted, builds = f"cupy-cuda{major}x", sorted(set(packages_distributions().get("cupy", ())))
    fix = f"Run: pip uninstall {' '.join(builds) or 'cupy'}; pip install {wanted}"
    # A build from source, or conda's, is named plain cupy.
    if {build.replace("_", "-") for build in builds} - {wanted, "cupy"}:
        yield Finding("cupy", WARN, f"torch uses CUDA {major}; found {', '.join(builds)}", fix)
    try:
        kernel.load(0)
    except Exception as error:
        text = f"the copy kernel does not load: {error}"
        yield Finding("cupy", FAIL, text, MEMORY_FIX if is_out_of_memory(error) else fix)
    else:
        yield Finding("cupy", OK, f"CuPy {cupy.__version__} compiles the copy kernel")


def check_nccl(settings: Settings) -> Iterator[Finding]:
    if not _count(settings):
        return
    version = ctypes.c_int()
    try:
        bindings.load().ncclGetVersion(ctypes.byref(version))
    except ValueError as error:
        found = failure("nccl", error, "Only the nccl back end needs it; tcp serves instead.")
        yield found if settings.options.backend == "nccl" else found._replace(level=WARN)
    else:
        number = version.value
        yield Finding("nccl", OK, f"NCCL {number // 10000}.{number // 100 % 100}.{number % 100}")


def is_out_of_memory(error: Exception) -> bool:
    return "out of memory" in str(error).lower()


def _count(settings: Settings) -> int:
    usable = settings.device != "cpu" and torch.cuda.is_available()
    return torch.cuda.device_count() if usable else 0


def _no_gpu(settings: Settings) -> Finding:
    if settings.device == "cpu":
        return Finding("gpu", NOTE, "not checked, with --device cpu")
    text = f"torch {torch.__version__} finds no GPU"
    expected = os.path.exists(DRIVER) and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    if settings.device != "cuda" and not expected:
        return Finding("gpu", NOTE, f"{text}, so the caches here are in host memory")
    fix = "Install a CUDA build of torch."
    if torch.version.cuda:
        fix = f"Check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` shows CUDA {torch.version.cuda}."
    return Finding("gpu", FAIL, text, f"{fix} For engines on the CPU, add --device cpu.")
