"""The file of `--report`: the findings, and what a maintainer would ask about the host.

Users attach it to public bug reports. So it holds only what is listed here as safe, and an option
or a variable that is added later stays out until it is listed.
"""

import json
import os
import platform
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from importlib import metadata
from pathlib import Path
from typing import Any

from kvconn.config.options import Options

PACKAGES = ("kvconn", "torch", "vllm", "sglang", "cupy", "cupy-cuda12x", "cupy-cuda13x", "nixl")
VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_SOCKET_IFNAME",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "UCX_NET_DEVICES",
    "UCX_PROTOS",
    "UCX_TLS",
    "VLLM_PLUGINS",
)
NVIDIA_SMI_QUERIES = {
    "gpus": ["--query-gpu=index,name,driver_version,memory.total,memory.free", "--format=csv"],
    "topology": ["topo", "-m"],
}
NVIDIA_SMI_SECONDS = 20
IOMMU_GROUPS = Path("/sys/kernel/iommu_groups")


def check_writable(path: Path) -> None:
    """Raise ValueError now, and not after minutes of checks, if the file cannot be written."""
    try:
        path.open("a").close()
    except OSError as error:
        raise ValueError(f"--report: cannot write {path}: {error.strerror}") from None


def write(path: Path, options: Options, outcome: Mapping[str, Any]) -> None:
    """Write the file. `outcome` is the object that --json prints."""
    content = {
        **outcome,
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": _package_versions(),
        "options": _safe_options(options),
        "environment": {name: os.environ[name] for name in VARIABLES if name in os.environ},
        "iommu": _iommu_modes(),
        **{name: _ask_nvidia_smi(query) for name, query in NVIDIA_SMI_QUERIES.items()},
    }
    path.write_text(json.dumps(content, indent=2) + "\n")


def _package_versions() -> dict[str, str]:
    versions = {}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _safe_options(options: Options) -> dict[str, object]:
    """Return the options that are not at their defaults. Text could hold a password, so it goes."""
    shown: dict[str, object] = {}
    for field in fields(options):
        value = getattr(options, field.name)
        if value != field.default:
            is_safe = isinstance(value, int | float) or field.name == "backend"
            shown[field.name] = value if is_safe else "(set)"
    if options.store:
        shown["store"] = options.store.scheme
    if options.far_stores:
        shown["far_stores"] = [location.scheme for location in options.far_stores]
    return shown


def _iommu_modes() -> list[str]:
    """Return the modes of the host's IOMMU groups. "identity" means that nothing is translated."""
    modes = set()
    for path in IOMMU_GROUPS.glob("*/type"):
        with suppress(OSError):
            modes.add(path.read_text().strip())
    return sorted(modes)


def _ask_nvidia_smi(query: list[str]) -> list[str]:
    try:
        run = subprocess.run(
            ["nvidia-smi", *query], capture_output=True, text=True, timeout=NVIDIA_SMI_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return [str(error)]
    return (run.stdout + run.stderr).splitlines()
