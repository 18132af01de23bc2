"""Accepting connections, with a thread for each, so that a frozen peer holds up no other."""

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

MAX_CONNECTIONS = 1024  # This counts only the peers that have proved that they hold the secret.
MAX_UNAUTHENTICATED = 128
ACCEPT_RETRY_SECONDS = 0.01


class Listener:
    """A listening socket, and the connections that it has accepted.

    It listens on an abstract Unix socket, or with `tcp` at the options' host and ports. The thread
    "kvconn-accept" accepts. Each connection has a thread "kvconn-link", which authenticates the
    peer, calls `serve`, and then closes the connection. The owner's thread calls the methods.

        State    A new peer is   `pause`   `resume`   `close`
        open     served          paused    open       closed
        paused   hung up on      paused    open       closed
        closed   refused         closed    closed     closed
    """

    def __init__(
        self,
        serve: Callable[[Connection], None],
        secret: bytes,
        options: Options,
        tcp: bool = False,
    ) -> None:
        self._serve = serve
        self._secret = secret
        self._timeout = options.timeout
        # The name is part of every key, so a process that later takes the port cannot pass for
        # this listener.
        name = f"kvconn-{secrets.token_hex(16)}"
        if tcp:
            self._socket, host_port = sockets.listen(options)
            self.address = f"{name}@{host_port}"
        else:
            self._socket = sockets.listen_unix(name)
            self.address = name
        self._lock = threading.Lock()
        self._peers: dict[socket.socket, threading.Thread] = {}
        self._unauthenticated: dict[socket.socket, None] = {}  # An ordered set, oldest first.
        self._paused = False
        self._closed = False
        self._thread = threading.Thread(target=self._accept, name="kvconn-accept", daemon=True)
        self._thread.start()

    def pause(self) -> None:
        """Hang up on every peer, new ones too, and return once none is being served."""
        with self._lock:
            self._paused = True
            peers = self._peers.copy()
        for peer in peers:
            hang_up(peer)
        for thread in peers.values():
            thread.join()

    def resume(self) -> None:
        self._paused = False

    def close(self) -> None:
        """Stop listening, and return once no peer is being served."""
        if self._closed:
            return
        self._closed = True
        self._socket.shutdown(socket.SHUT_RDWR)  # This wakes the thread that accepts.
        self._thread.join()
        self._socket.close()
        self.pause()

    def _accept(self) -> None:
        while not self._closed:
            try:
                peer, _ = self._socket.accept()
            except OSError:  # The listener is closing, or the process has no free descriptor.
                time.sleep(ACCEPT_RETRY_SECONDS)
                continue
            with self._lock:
                if self._paused:
                    peer.close()
                elif not self._admit(peer):
                    log.warning("kvconn: turned a connection away: %d are open", len(self._peers))
                    peer.close()

    def _admit(self, peer: socket.socket) -> bool:
        """Start a thread for a new peer, if there is room. The caller holds the lock."""
        if len(self._unauthenticated) >= MAX_UNAUTHENTICATED:
            # Dropping the oldest keeps silent strangers from shutting a real decoder out.
            oldest = next(iter(self._unauthenticated))
            hang_up(oldest)
            del self._unauthenticated[oldest]
        if len(self._peers) - len(self._unauthenticated) >= MAX_CONNECTIONS:
            return False
        thread = threading.Thread(
            target=self._serve_peer, args=(peer,), name="kvconn-link", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:  # The process is out of threads.
            return False
        self._peers[peer] = thread
        self._unauthenticated[peer] = None
        return True

    def _serve_peer(self, peer: socket.socket) -> None:
        connection = None
        try:
            connection = Connection(peer, self.address, self._secret, self._timeout, dialled=False)
            with self._lock:
                self._unauthenticated.pop(peer, None)
            self._serve(connection)
        except Exception as error:
            self._log_error(error, authenticated=connection is not None)
        finally:
            with self._lock:
                if connection is None:
                    peer.close()
                else:
                    connection.close()
                del self._peers[peer]
                self._unauthenticated.pop(peer, None)

    def _log_error(self, error: Exception, authenticated: bool) -> None:
        # A stranger, such as a port scanner or a health check, must not fill the log.
        level = logging.WARNING if authenticated and not self._paused else logging.DEBUG
        expected = isinstance(error, TransferError | OSError | ValueError)
        log.log(level, "kvconn: dropped a decoder's connection: %r", error, exc_info=not expected)
