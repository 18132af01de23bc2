"""One host: map the peer's GPU memory, or else pass the bytes through a ring in host memory."""

from kvconn.handoff.transports.shm.transport import connect, serve

NAME = "shm"

__all__ = ["NAME", "connect", "serve"]
