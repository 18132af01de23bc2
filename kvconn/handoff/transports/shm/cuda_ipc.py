"""Sharing GPU memory between processes: VMM memory by descriptor, the rest by legacy CUDA IPC.

Call all of this with the device active.
"""

import bisect
import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from ctypes import byref, c_int, c_uint64

from kvconn.cache.groups import extents
from kvconn.cache.spec import CacheSpec
from kvconn.copy import driver
from kvconn.copy.driver import CudaError
from kvconn.handoff.transports.shm.messages import Allocation

_POSIX_FD = 1
_LAZY_PEER_ACCESS = 1
_LOCATION_DEVICE = 1
_READ_ONLY = 1


class _IpcHandle(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 64),)


def export(cache: CacheSpec, stack: ExitStack) -> tuple[list[Allocation], list[int]]:
    """The allocations under a cache, and descriptors for the VMM ones that `stack` will close."""
    allocations, fds = [], []
    for address, size in _ranges(cache):
        try:
            handle = driver.get("cuMemRetainAllocationHandle", address)
        except CudaError:
            ipc = _IpcHandle()
            driver.call("cuIpcGetMemHandle", byref(ipc), address)
            allocations.append(Allocation(address, size, bytes(ipc)))
            continue
        try:
            fds.append(driver.get("cuMemExportToShareableHandle", handle, _POSIX_FD, 0))
        except CudaError as error:
            raise CudaError(f"the cache is VMM memory not made for export ({error})") from None
        finally:
            driver.call("cuMemRelease", handle)
        stack.callback(os.close, fds[-1])
        allocations.append(Allocation(address, size, b""))
    return allocations, fds


def map_cache(
    cache: CacheSpec, allocations: Sequence[Allocation], fds: Sequence[int], stack: ExitStack
) -> CacheSpec:
    """Map a peer's cache until `stack` closes, and describe it at its addresses here."""
    starts, stops, bases = [], [], []
    descriptors = iter(fds)
    for region in _regions(allocations):
        starts.append(region[0].address)
        stops.append(region[-1].address + region[-1].size)
        if region[0].ipc_handle:
            bases.append(_open_ipc(region[0].ipc_handle, stack))
        else:
            bases.append(_map_vmm(region, descriptors.__next__, stack))
    for first, stop in extents(cache):
        index = bisect.bisect_right(starts, first) - 1
        if index < 0 or stop > stops[index]:
            raise CudaError("the exported memory does not cover the cache")

    def translate(address: int) -> int:
        index = bisect.bisect_right(starts, address) - 1
        return bases[index] + address - starts[index]

    return cache.moved(translate)


def _ranges(cache: CacheSpec) -> Iterator[tuple[int, int]]:
    covered = 0
    for first, stop in sorted(extents(cache)):
        while (address := max(first, covered)) < stop:
            base, size = c_uint64(), c_uint64()
            driver.call("cuMemGetAddressRange_v2", byref(base), byref(size), address)
            covered = base.value + size.value
            yield base.value, size.value


def _regions(allocations: Sequence[Allocation]) -> list[list[Allocation]]:
    """Group VMM allocations that adjoin, since one tensor may span several."""
    regions: list[list[Allocation]] = []
    for allocation in allocations:
        last = regions[-1][-1] if regions else None
        if (
            last
            and last.address + last.size == allocation.address
            and not (last.ipc_handle or allocation.ipc_handle)
        ):
            regions[-1].append(allocation)
        else:
            regions.append([allocation])
    return regions


def _open_ipc(handle: bytes, stack: ExitStack) -> int:
    base = driver.get(
        "cuIpcOpenMemHandle_v2", _IpcHandle.from_buffer_copy(handle), _LAZY_PEER_ACCESS
    )
    stack.callback(driver.call, "cuIpcCloseMemHandle", base)
    return base


def _map_vmm(region: Sequence[Allocation], next_fd: Callable[[], int], stack: ExitStack) -> int:
    size = sum(allocation.size for allocation in region)
    base = driver.get("cuMemAddressReserve", size, 0, 0, 0)
    stack.callback(driver.call, "cuMemAddressFree", base, size)
    for allocation in region:
        address = base + allocation.address - region[0].address
        handle = driver.get("cuMemImportFromShareableHandle", next_fd(), _POSIX_FD)
        try:
            driver.call("cuMemMap", address, allocation.size, 0, handle, 0)
        finally:
            driver.call("cuMemRelease", handle)
        stack.callback(driver.call, "cuMemUnmap", address, allocation.size)
    access = (c_int * 3)(_LOCATION_DEVICE, driver.get("cuCtxGetDevice"), _READ_ONLY)
    driver.call("cuMemSetAccess", base, size, access, 1)
    return base
