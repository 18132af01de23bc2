"""The check that comes before kvconn takes any GPU memory.

An engine sizes its cache to fill the GPU before kvconn starts, and vLLM leaves only 512 MiB for all
that is outside torch. If kvconn took the last of that, the engine would fail later and elsewhere.
"""

from kvconn.cache.spec import ceil_div
from kvconn.copy import driver
from kvconn.errors import Cause, TransferError

MIB = 1 << 20

# The engine needs this much after start-up, for kernels and libraries that it loads on first use.
SPARE_BYTES = 256 * MIB


class OutOfGpuMemory(TransferError, driver.CudaError):
    """The GPU has too little free memory for something that kvconn would allocate."""

    out_of_memory = True


def require_free_memory(size: int, purpose: str, spare: int = SPARE_BYTES) -> None:
    """Raise OutOfGpuMemory unless taking `size` bytes of the current GPU would leave `spare` free.

    `purpose` is a noun, such as "an NCCL communicator". Only a caller that has no fallback should
    lower `spare`. Call this within the copier's `device_context`.
    """
    free = driver.free_memory()
    if free >= size + spare:
        return
    needed = f"{ceil_div(size, MIB)} MiB for {purpose}"
    if spare:
        needed += f" and leaves {spare // MIB} MiB to the engine"
    raise OutOfGpuMemory(
        f"the GPU is out of memory: it has {free // MIB} MiB free, and kvconn needs {needed}; "
        "give the engine's cache less, as with vLLM's --gpu-memory-utilization",
        cause=Cause.LOCAL_LIMIT,
    )
