"""Point-to-point NCCL between two ranks' GPUs, steered over a TCP link."""

from kvconn.handoff.transports.nccl.pool import NcclContext
from kvconn.handoff.transports.nccl.transport import NAME, NcclReader, attend

__all__ = ["NAME", "NcclContext", "NcclReader", "attend"]
