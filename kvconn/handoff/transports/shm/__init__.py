"""The transport for one host, which maps the prefiller's GPU memory or else shares a ring.

transport.py  Both ends, and the choice between the two ways.
exporter.py   The prefiller's end of a mapping.
importer.py   The decoder's end of a mapping, and the reader that uses it.
trial.py      The reads by which a mapping proves itself.
messages.py   What the two ends say to each other.
cuda_ipc.py   CUDA's calls for exporting and mapping GPU memory.
host_ring.py  The ring in shared host memory.
"""

from kvconn.handoff.transports.shm.messages import NAME
from kvconn.handoff.transports.shm.transport import ShmTransport

__all__ = ["NAME", "ShmTransport"]
