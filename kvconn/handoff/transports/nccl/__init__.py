"""The transport that sends between two ranks' GPUs with NCCL, steered over a TCP connection.

transport.py  Both ends, and the communicator between them.
pool.py       What all of a rank's communicators share, and the limit on their number.
barrier.py    Waiting together for something slow, without mistaking it for a silent peer.
bindings.py   The NCCL library.
"""

from kvconn.handoff.transports.nccl.transport import NAME, NcclTransport

__all__ = ["NAME", "NcclTransport"]
