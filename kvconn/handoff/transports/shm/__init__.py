"""The transport for one host, which maps the prefiller's GPU memory or else shares a ring.

transport.py  Both ends, and the choice between the two ways.
messages.py   What the two ends say to each other.
cuda_ipc.py   Exporting and mapping GPU memory.
host_ring.py  The ring in shared host memory.
"""

from kvconn.handoff.transports.shm.transport import NAME, ShmTransport

__all__ = ["NAME", "ShmTransport"]
