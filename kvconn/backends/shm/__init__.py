"""One host: map the peer's GPU memory, or else pass the bytes through a ring in host memory."""

from kvconn.backends.shm.readers import connect
from kvconn.backends.shm.server import Server

NAME = "shm"

__all__ = ["NAME", "Server", "connect"]
