"""Point-to-point NCCL between two ranks' GPUs, steered over a TCP link."""

from kvconn.backends.nccl.channel import NAME, NcclReader, attend
from kvconn.backends.nccl.hub import Hub

__all__ = ["NAME", "Hub", "NcclReader", "attend"]
