"""One host: map the peer's GPU memory, or else pass the bytes through a ring in host memory."""

from kvconn.backends.shm.board import Board, BoardView
from kvconn.backends.shm.readers import connect
from kvconn.backends.shm.server import serve

NAME = "shm"

__all__ = ["NAME", "Board", "BoardView", "connect", "serve"]
