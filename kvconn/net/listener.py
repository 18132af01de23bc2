"""Accepting links: one thread for each, so that a frozen peer holds up no other."""

import contextlib
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable

from kvconn.config.options import Options
from kvconn.errors import TransferError
from kvconn.net import sockets
from kvconn.net.connection import Connection, hang_up

log = logging.getLogger(__name__)

MAX_LINKS = 1024
MAX_UNPROVED = 128  # beyond this the oldest goes, so that silent strangers keep nobody out


class Listener:
    """On an abstract Unix socket, or with `tcp` at the options' host and ports."""

    def __init__(
        self,
        serve: Callable[[Connection], None],
        secret: bytes,
        options: Options,
        tcp: bool = False,
    ) -> None:
        self._serve, self._secret, self._timeout = serve, secret, options.timeout
        self.address = f"kvconn-{secrets.token_hex(16)}"
        if tcp:
            self._socket, place = sockets.listen(options)
            self.address += f"@{place}"
        else:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.bind("\0" + self.address)
            self._socket.listen(sockets.BACKLOG)
        self._peers: dict[socket.socket, threading.Thread] = {}
        self._unproved: dict[socket.socket, None] = {}
        self._lock, self._paused, self._closed = threading.Lock(), False, False
        self._thread = threading.Thread(target=self._accept, name="kvconn-accept", daemon=True)
        self._thread.start()

    def pause(self) -> None:
        """Hang up on every peer, new ones too, and return once none is being served."""
        with self._lock:
            self._paused = True
            peers = self._peers.copy()
        for connection in peers:
            hang_up(connection)
        for thread in peers.values():
            thread.join()

    def resume(self) -> None:
        self._paused = False

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._socket.shutdown(socket.SHUT_RDWR)
            self._thread.join()
            self._socket.close()
            self.pause()

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, _ = self._socket.accept()
            except OSError:
                time.sleep(0.01)  # closing, or out of descriptors for now
                continue
            with self._lock:
                if self._paused or not self._admit(connection):
                    connection.close()

    def _admit(self, connection: socket.socket) -> bool:
        thread = threading.Thread(
            target=self._attend, args=(connection,), name="kvconn-link", daemon=True
        )
        if len(self._unproved) >= MAX_UNPROVED:
            hang_up(oldest := next(iter(self._unproved)))
            del self._unproved[oldest]
        if len(self._peers) - len(self._unproved) < MAX_LINKS:
            with contextlib.suppress(RuntimeError):  # out of threads
                thread.start()
                self._peers[connection], self._unproved[connection] = thread, None
                return True
        log.warning("kvconn: turned a connection away: %d are open", len(self._peers))
        return False

    def _attend(self, connection: socket.socket) -> None:
        link = None
        try:
            link = Connection(connection, self.address, self._secret, self._timeout, dialled=False)
            with self._lock:
                self._unproved.pop(connection, None)
            self._serve(link)
        except Exception as error:
            expected = isinstance(error, TransferError | OSError | ValueError)
            # A stranger, such as a port scanner or a health check, must not fill the log.
            level = logging.WARNING if link and not self._paused else logging.DEBUG
            log.log(level, "kvconn: dropped a decoder's link: %r", error, exc_info=not expected)
        finally:
            with self._lock:
                (link or connection).close()
                del self._peers[connection]
                self._unproved.pop(connection, None)
