"""A slow link on loopback: a relay whose connections share one rate."""

import socket
import threading
import time
from contextlib import suppress

LOOPBACK = "127.0.0.1"
PIECE_SECONDS = 0.0004  # of the link's time, for the most that one call moves
BURST_SECONDS = 0.002  # how much it makes up for after a late wake-up, or a rest


class Relay:
    """Runs in a process of its own, so that it takes no end's GIL."""

    def __init__(self, bytes_per_second: float) -> None:
        self._rate, self._lock, self._busy_until = bytes_per_second, threading.Lock(), 0.0

    def open(self, port: int) -> int:
        """A new port that leads to `port`."""
        server = socket.create_server((LOOPBACK, 0))
        threading.Thread(target=self._accept, args=(server, port), daemon=True).start()
        return int(server.getsockname()[1])

    def _accept(self, server: socket.socket, port: int) -> None:
        while True:
            near, far = server.accept()[0], socket.create_connection((LOOPBACK, port))
            for ends in (near, far), (far, near):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source: socket.socket, dest: socket.socket) -> None:
        piece = memoryview(bytearray(int(self._rate * PIECE_SECONDS) + 4096))
        with suppress(OSError):
            while count := source.recv_into(piece):
                with self._lock:
                    now = time.perf_counter()
                    began = max(self._busy_until, now - BURST_SECONDS)
                    due = self._busy_until = began + count / self._rate
                time.sleep(max(0, due - now))
                dest.sendall(piece[:count])
        with suppress(OSError):
            dest.shutdown(socket.SHUT_RDWR)
