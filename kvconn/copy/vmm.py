"""Allocating and mapping GPU memory through CUDA's virtual memory management (VMM).

Call everything here inside the copier's `device_context`.
"""

from contextlib import ExitStack
from ctypes import c_int

from kvconn.cache.spec import ceil_div
from kvconn.copy import driver
from kvconn.copy.free_memory import require_free_memory

POSIX_FD = 1  # CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
READ_ONLY = 1  # CU_MEM_ACCESS_FLAGS_PROT_READ
_READ_WRITE = 3  # CU_MEM_ACCESS_FLAGS_PROT_READWRITE
_PINNED = 1  # CU_MEM_ALLOCATION_TYPE_PINNED
_LOCATION_DEVICE = 1  # CU_MEM_LOCATION_TYPE_DEVICE
_MINIMUM_GRANULARITY = 0  # CU_MEM_ALLOC_GRANULARITY_MINIMUM


def allocate_vmm(size: int, stack: ExitStack) -> int:
    """Return the address of new memory that can be exported, which `stack` will free."""
    device = driver.get("cuCtxGetDevice")
    properties = (c_int * 8)(_PINNED, POSIX_FD, _LOCATION_DEVICE, device)  # A CUmemAllocationProp.
    granularity = driver.get("cuMemGetAllocationGranularity", properties, _MINIMUM_GRANULARITY)
    size = ceil_div(size, granularity) * granularity
    require_free_memory(size, "a buffer", spare=0)
    address = reserve_addresses(size, stack)
    handle = driver.get("cuMemCreate", size, properties, 0)
    map_and_release(handle, address, size, stack)
    allow_access(address, size, _READ_WRITE)
    return address


def reserve_addresses(size: int, stack: ExitStack) -> int:
    """Return the start of a range of addresses with no memory in it, which `stack` will free."""
    address = driver.get("cuMemAddressReserve", size, 0, 0, 0)
    stack.callback(driver.call, "cuMemAddressFree", address, size)
    return address


def map_and_release(handle: int, address: int, size: int, stack: ExitStack) -> None:
    """Map an allocation until `stack` closes, and give up its handle."""
    try:
        driver.call("cuMemMap", address, size, 0, handle, 0)
    finally:
        driver.call("cuMemRelease", handle)  # The mapping keeps the memory alive.
    stack.callback(driver.call, "cuMemUnmap", address, size)


def allow_access(address: int, size: int, flags: int) -> None:
    """Let the current GPU use a mapped range."""
    device = driver.get("cuCtxGetDevice")
    access = (c_int * 3)(_LOCATION_DEVICE, device, flags)  # This is a CUmemAccessDesc.
    driver.call("cuMemSetAccess", address, size, access, 1)
