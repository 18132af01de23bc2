"""A slow network link, imitated on loopback by a relay that paces the bytes that it forwards."""

import socket
import threading
import time
from contextlib import suppress

from kvconn.net import sockets
from kvconn.net.sockets import LOOPBACK
from kvconn.rank import Endpoint

READ_SECONDS = 0.0004  # One read takes about as many bytes as the link carries in this time.
CATCH_UP_SECONDS = 0.002  # After a late wake-up or an idle spell, the link makes up this much.

_DIRECT_DIAL = sockets.dial


def tcp_port(endpoint: Endpoint) -> int:
    """Return the port on which a rank serves the tcp transport."""
    return int(endpoint.addresses["tcp"].rpartition(":")[2])


def dial_through(relay_port: int | None) -> None:
    """Send this process's TCP connections to a relay, or with None straight to their address.

    The prefiller's address comes in a signed message, so it cannot simply be edited.
    """

    def dial_relay(address: str, timeout: float) -> socket.socket:
        return _DIRECT_DIAL(f"{LOOPBACK}:{relay_port}", timeout)

    sockets.dial = dial_relay if relay_port else _DIRECT_DIAL


class Relay:
    """Forwards TCP connections, which share one rate. Each direction of each has a thread.

    The benchmark gives it a process of its own, so that it competes for neither side's GIL.
    """

    def __init__(self, bytes_per_second: float) -> None:
        self._rate = bytes_per_second
        self._lock = threading.Lock()
        self._busy_until = 0.0

    def open(self, port: int) -> int:
        """Return a new port that leads to `port`."""
        server = socket.create_server((LOOPBACK, 0))
        threading.Thread(target=self._accept, args=(server, port), daemon=True).start()
        return int(server.getsockname()[1])

    def _accept(self, server: socket.socket, port: int) -> None:
        while True:
            client, _ = server.accept()
            target = socket.create_connection((LOOPBACK, port))
            self._start_forwarding(client, target)
            self._start_forwarding(target, client)

    def _start_forwarding(self, source: socket.socket, dest: socket.socket) -> None:
        source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=self._forward, args=(source, dest), daemon=True).start()

    def _forward(self, source: socket.socket, dest: socket.socket) -> None:
        buffer = memoryview(bytearray(int(self._rate * READ_SECONDS) + 4096))
        with suppress(OSError):
            while count := source.recv_into(buffer):
                time.sleep(self._reserve(count))
                dest.sendall(buffer[:count])
        with suppress(OSError):
            dest.shutdown(socket.SHUT_RDWR)

    def _reserve(self, count: int) -> float:
        """Book the link for `count` bytes, and return the seconds until they would have crossed."""
        with self._lock:
            now = time.perf_counter()
            start = max(self._busy_until, now - CATCH_UP_SECONDS)
            self._busy_until = start + count / self._rate
            return max(0, self._busy_until - now)
