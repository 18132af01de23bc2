"""Sharing GPU memory between the processes of one host.

Memory from CUDA's virtual memory management (VMM) is shared by file descriptor, and is mapped
read-only. All other memory is shared by a legacy CUDA IPC handle.

Call everything here inside the copier's `device_context`.
"""

import bisect
import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from ctypes import byref, c_uint64

from kvconn.cache.groups import extents
from kvconn.cache.spec import CacheSpec
from kvconn.copy import driver, vmm
from kvconn.copy.driver import CudaError
from kvconn.handoff.transports.shm.messages import Allocation

_LAZY_PEER_ACCESS = 1  # CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
_UUID_BYTES = 16

# A region is mapped in one piece. It is one legacy allocation, or VMM allocations that adjoin.
_Region = list[Allocation]


class _IpcHandle(ctypes.Structure):
    """CUipcMemHandle."""

    _fields_ = (("data", ctypes.c_ubyte * 64),)


def is_on_gpu(cache: CacheSpec) -> bool:
    return cache.device == "cuda"


def gpu_id() -> bytes:
    """Return the current GPU's UUID. Unlike its index, that is the same in every process."""
    uuid = ctypes.create_string_buffer(_UUID_BYTES)
    driver.call("cuDeviceGetUuid_v2", uuid, driver.get("cuCtxGetDevice"))
    return uuid.raw


def is_vmm(cache: CacheSpec) -> bool:
    """Return whether a cache's first tensor is in VMM memory."""
    try:
        handle = driver.get("cuMemRetainAllocationHandle", cache.layers[0].fields[0].address)
    except CudaError:
        return False
    driver.call("cuMemRelease", handle)
    return True


def export(cache: CacheSpec, stack: ExitStack) -> tuple[list[Allocation], list[int]]:
    """Return the allocations that hold a cache, and a file descriptor for each VMM allocation.

    Both lists are in order of address. `stack` will close the file descriptors.
    """
    allocations = []
    fds = []
    for address, size in _allocated_ranges(cache):
        try:
            handle = driver.get("cuMemRetainAllocationHandle", address)
        except CudaError:  # Only VMM memory has an allocation handle.
            ipc_handle = _IpcHandle()
            driver.call("cuIpcGetMemHandle", byref(ipc_handle), address)
            allocations.append(Allocation(address, size, bytes(ipc_handle)))
            continue
        try:
            fd = driver.get("cuMemExportToShareableHandle", handle, vmm.POSIX_FD, 0)
        except CudaError as error:
            raise CudaError(f"the cache is VMM memory not made for export ({error})") from None
        finally:
            driver.call("cuMemRelease", handle)
        stack.callback(os.close, fd)
        fds.append(fd)
        allocations.append(Allocation(address, size, ipc_handle=b""))
    return allocations, fds


def map_cache(
    cache: CacheSpec, allocations: Sequence[Allocation], fds: Sequence[int], stack: ExitStack
) -> CacheSpec:
    """Map what a peer exported until `stack` closes. Return its cache as it lies here."""
    # Each region spans from its start to its stop in the peer, and is mapped at its base here.
    starts = []
    stops = []
    bases = []
    unused_fds = iter(fds)
    for region in _regions(allocations):
        starts.append(region[0].address)
        stops.append(region[-1].address + region[-1].size)
        if region[0].ipc_handle:
            bases.append(_map_legacy(region[0].ipc_handle, stack))
        else:
            bases.append(_map_vmm(region, unused_fds, stack))

    def region_of(address: int) -> int:
        return bisect.bisect_right(starts, address) - 1

    def translate(address: int) -> int:
        index = region_of(address)
        return bases[index] + address - starts[index]

    for start, stop in extents(cache):
        index = region_of(start)
        if index < 0 or stop > stops[index]:
            raise CudaError("the exported memory does not cover the cache")
    return cache.moved(translate)


def _allocated_ranges(cache: CacheSpec) -> Iterator[tuple[int, int]]:
    """Yield the address and size of each allocation that holds part of a cache, once."""
    covered = 0  # The allocations that were yielded so far end at this address.
    for start, stop in sorted(extents(cache)):
        address = max(start, covered)
        while address < stop:
            base = c_uint64()
            size = c_uint64()
            driver.call("cuMemGetAddressRange_v2", byref(base), byref(size), address)
            yield base.value, size.value
            covered = base.value + size.value
            address = max(start, covered)


def _regions(allocations: Sequence[Allocation]) -> list[_Region]:
    """Group the VMM allocations that adjoin, since one tensor may span several."""
    regions: list[_Region] = []
    for allocation in allocations:
        if regions and _continues(regions[-1][-1], allocation):
            regions[-1].append(allocation)
        else:
            regions.append([allocation])
    return regions


def _continues(previous: Allocation, allocation: Allocation) -> bool:
    both_vmm = not previous.ipc_handle and not allocation.ipc_handle
    return both_vmm and previous.address + previous.size == allocation.address


def _map_legacy(ipc_handle: bytes, stack: ExitStack) -> int:
    handle = _IpcHandle.from_buffer_copy(ipc_handle)
    base = driver.get("cuIpcOpenMemHandle_v2", handle, _LAZY_PEER_ACCESS)
    stack.callback(driver.call, "cuIpcCloseMemHandle", base)
    return base


def _map_vmm(region: _Region, fds: Iterator[int], stack: ExitStack) -> int:
    """Map a region at a new range of addresses, taking one of `fds` for each allocation."""
    size = sum(allocation.size for allocation in region)
    base = vmm.reserve_addresses(size, stack)
    for allocation in region:
        address = base + allocation.address - region[0].address
        handle = driver.get("cuMemImportFromShareableHandle", next(fds), vmm.POSIX_FD)
        vmm.map_and_release(handle, address, allocation.size, stack)
    vmm.allow_access(base, size, vmm.READ_ONLY)
    return base
