"""Accepting links: one thread for each, so that a frozen peer holds up no other."""

import contextlib
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable

from kvconn.backends.shm.link import Link
from kvconn.errors import TransferError

log = logging.getLogger(__name__)

MAX_LINKS = 256


class Listener:
    def __init__(
        self,
        serve: Callable[[Link], None],
        secret: bytes,
        timeout: float,
        address: str | None = None,
    ) -> None:
        self._serve, self._secret, self._timeout = serve, secret, timeout
        self.address = address or f"kvconn-{secrets.token_hex(16)}"
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind("\0" + self.address)
        self._socket.listen(MAX_LINKS)
        self._peers: dict[socket.socket, threading.Thread] = {}
        self._closing = False
        self._thread = threading.Thread(target=self._accept, name="kvconn-accept", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Hang up on every peer, and return once none is being served."""
        if self._closing:
            return
        self._closing = True
        self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._socket.close()
        for connection, thread in self._peers.copy().items():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()

    def _accept(self) -> None:
        while not self._closing:
            try:
                connection, _ = self._socket.accept()
            except OSError:
                time.sleep(0.01)  # closing, or out of descriptors for now
                continue
            if len(self._peers) >= MAX_LINKS:
                log.warning("kvconn: turned a decoder away: %d are connected", MAX_LINKS)
                connection.close()
                continue
            thread = threading.Thread(
                target=self._attend, args=(connection,), name="kvconn-link", daemon=True
            )
            self._peers[connection] = thread
            thread.start()

    def _attend(self, connection: socket.socket) -> None:
        try:
            with connection:
                self._serve(Link(connection, self.address, self._secret, self._timeout))
        except Exception as error:
            expected = isinstance(error, TransferError | OSError | ValueError)
            if not self._closing:
                log.warning("kvconn: dropped a decoder's link: %s", error, exc_info=not expected)
        finally:
            del self._peers[connection]
