"""What this machine has for RDMA, found without importing NIXL or opening a device."""

import importlib.util
from pathlib import Path
from typing import NamedTuple

from kvconn.copy import driver

SYSFS = Path("/sys/class/infiniband")  # RoCE and EFA devices are listed here too.
DEVICE_FILES = Path("/dev/infiniband")

_PEER_MEMORY_MODULES = (Path("/sys/module/nvidia_peermem"), Path("/sys/module/nv_peer_mem"))
_ATTRIBUTE_DMA_BUF_SUPPORTED = 124  # This is a constant of cuda.h.

DRIVER_FIX = (
    "See what UCX printed. NIXL's wheel lacks the drivers of some devices, so install "
    "ibverbs-providers and set LD_PRELOAD=libibverbs.so.1. Also check `ulimit -l`."
)


class RdmaDevice(NamedTuple):
    """One port of an RDMA device, in the kernel's words."""

    name: str  # As UCX_NET_DEVICES takes it, such as "mlx5_0:1".
    link_layer: str  # "InfiniBand", or "Ethernet" for RoCE.
    state: str  # "ACTIVE" if the port can carry traffic.
    rate: str  # Such as "400 Gb/sec (4X NDR)".


class RdmaSupport(NamedTuple):
    """All that the nixl transport needs of a machine in order to use RDMA."""

    devices: list[RdmaDevice]
    has_device_files: bool  # A container can list its host's devices, and yet lack their files.
    nixl_installed: bool

    @property
    def obstacle(self) -> str | None:
        """The reason why no device can be used, or None if one can."""
        if not self.devices:
            return "there is no RDMA device"
        if not any(device.state == "ACTIVE" for device in self.devices):
            return "no RDMA device is active"
        if not self.has_device_files:
            return f"{DEVICE_FILES} is missing, so no RDMA device can be opened"
        return None


def rdma_support() -> RdmaSupport:
    """List the RDMA devices, and say whether NIXL is installed."""
    return RdmaSupport(
        devices=[_describe(port) for port in sorted(SYSFS.glob("*/ports/*"))],
        has_device_files=DEVICE_FILES.is_dir(),
        nixl_installed=importlib.util.find_spec("nixl") is not None,
    )


def reaches_gpu(gpu: int) -> bool:
    """Return whether the kernel has either of the two ways to give RDMA a GPU's memory.

    Without them UCX still registers that memory, but only for CUDA's own copies.
    """
    if any(module.exists() for module in _PEER_MEMORY_MODULES):
        return True
    return bool(driver.get("cuDeviceGetAttribute", _ATTRIBUTE_DMA_BUF_SUPPORTED, gpu))


def _describe(port: Path) -> RdmaDevice:
    _, _, state = _read(port / "state").rpartition(" ")  # The file has, for example, "4: ACTIVE".
    return RdmaDevice(
        name=f"{port.parents[1].name}:{port.name}",
        link_layer=_read(port / "link_layer"),
        state=state,
        rate=_read(port / "rate"),
    )


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # Some drivers give no rate for a port that is down.
        return "unknown"
