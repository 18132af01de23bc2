"""Stand-ins for CUDA's sharing of memory and for a second GPU."""

import os

from kvconn.handoff.transports.shm import cuda_ipc
from kvconn.handoff.transports.shm.messages import Allocation


def map_host_memory(monkeypatch):
    """Make decoders map the CPU caches of prefillers that are in this process.

    Only CUDA's own calls are replaced, and every rank seems to be on one GPU. Call this before any
    rank is made.
    """

    def export(cache, stack):
        return [Allocation(0, 1 << 63, ipc_handle=b"legacy")], []

    monkeypatch.setattr(cuda_ipc, "is_on_gpu", lambda cache: True)
    monkeypatch.setattr(cuda_ipc, "is_vmm", lambda cache: False)
    monkeypatch.setattr(cuda_ipc, "gpu_id", lambda: b"the one GPU")
    monkeypatch.setattr(cuda_ipc, "export", export)
    monkeypatch.setattr(cuda_ipc, "map_cache", lambda cache, allocations, fds, stack: cache)


def pretend_other_gpu(monkeypatch):
    """Make each rank that this process makes from now on seem to have a GPU of its own."""
    monkeypatch.setattr(cuda_ipc, "gpu_id", lambda: os.urandom(16))
