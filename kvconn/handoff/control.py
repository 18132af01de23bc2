"""Lease messages over ZeroMQ."""

import contextlib
import hmac
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import zmq
from zmq.utils import z85

from kvconn.config.options import Options
from kvconn.errors import TransferError
from kvconn.handoff.protocol.messages import CHECK, GONE_CAUSE, HELD, LeaseReply, LeaseRequest
from kvconn.net import sockets, wire

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 4096
MAX_PEERS = 256
IDLE_SECONDS = 120
RECONNECT_MS = 3000
LINGER_MS = 200  # long enough for a last release to leave


class ControlServer:
    """Answers signed requests from a thread of its own."""

    def __init__(
        self, secret: bytes, options: Options, handle: Callable[[LeaseRequest], LeaseReply | None]
    ) -> None:
        self._secret, self._handle = secret, handle
        server, place = sockets.listen(options)
        server.setblocking(False)
        self.address = f"tcp://{place}"
        self._context = zmq.Context()
        self._socket = _socket(self._context, zmq.ROUTER, self.address, secret)
        self._socket.linger = 0
        self._socket.maxmsgsize = MAX_REQUEST_BYTES
        self._socket.use_fd = server.detach()
        self._socket.bind(self.address)
        self._thread = threading.Thread(target=self._serve, name="kvconn-leases", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._context.term()
        self._thread.join()

    def _serve(self) -> None:
        with self._socket as socket, contextlib.suppress(zmq.ContextTerminated):
            while True:
                sender, data = socket.recv(), socket.recv(copy=False)
                while data.more:
                    data = socket.recv(copy=False)
                if answer := self._answer(data.bytes):
                    socket.send(sender, zmq.SNDMORE)
                    socket.send(answer)

    def _answer(self, data: bytes) -> bytes | None:
        try:
            reply = self._handle(wire.unseal(self._secret, LeaseRequest, data))
            return None if reply is None else wire.seal(self._secret, reply)
        except TransferError as error:
            log.debug("kvconn: dropped a message: %s", error)
        except Exception:
            log.exception("kvconn: could not answer a decoder")
        return None


class ControlClient:
    """Talks to any number of prefillers. It never blocks in a send. One thread at a time."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._context = zmq.Context()
        self._poller = zmq.Poller()
        self._peers: dict[str, tuple[Any, float]] = {}  # least recently used first

    def send(self, address: str, request: LeaseRequest) -> None:
        """A message that cannot be sent is lost, which the protocol allows for."""
        with contextlib.suppress(zmq.ZMQError):
            socket = self._peers.pop(address)[0] if address in self._peers else self._dial(address)
            self._peers[address] = socket, time.monotonic()
            socket.send(wire.seal(self._secret, request), zmq.NOBLOCK)

    def receive(self, timeout: float) -> list[LeaseReply]:
        """The replies that have come, after waiting up to `timeout` for the first."""
        if not self._peers:
            time.sleep(max(timeout, 0))
        replies = []
        for socket, _ in self._poller.poll(math.ceil(max(timeout, 0) * 1000)):
            with contextlib.suppress(zmq.Again, TransferError):
                replies.append(wire.unseal(self._secret, LeaseReply, socket.recv(zmq.NOBLOCK)))
        return replies

    def check(
        self, address: str, lease: bytes, timeout: float, describe: bool = False
    ) -> LeaseReply:
        """Raise TransferError if the lease is over, and TimeoutError if nobody says."""
        request = LeaseRequest(CHECK, os.urandom(16), lease, describe)
        for _ in range(4):
            self.send(address, request)
            resend = time.monotonic() + timeout / 4
            while (left := resend - time.monotonic()) > 0:
                for reply in self.receive(left):
                    if reply.nonce == request.nonce:
                        if reply.state != HELD:
                            raise TransferError(GONE_CAUSE)
                        return reply
        raise TimeoutError

    def drop_idle(self) -> None:
        for address, (_, used) in list(self._peers.items()):
            if time.monotonic() - used > IDLE_SECONDS:
                self._drop(address)

    def close(self) -> None:
        self._context.destroy(LINGER_MS)

    def _dial(self, address: str) -> Any:
        if len(self._peers) >= MAX_PEERS:
            self._drop(next(iter(self._peers)))
        socket = _socket(self._context, zmq.DEALER, address, self._secret)
        socket.linger = LINGER_MS
        socket.maxmsgsize = wire.MAX_BYTES
        socket.reconnect_ivl_max = 1000
        socket.connect(address)
        self._poller.register(socket, zmq.POLLIN)
        return socket

    def _drop(self, address: str) -> None:
        socket, _ = self._peers.pop(address)
        self._poller.unregister(socket)
        socket.close()


def _socket(context: Any, kind: int, address: str, secret: bytes) -> Any:
    socket = context.socket(kind)
    # ZeroMQ buffers a message of any number of frames, so a stranger must not get to send one.
    # CURVE lets only those connect who know the server's key, which comes from the secret.
    key = z85.encode(hmac.digest(secret, b"curve", "sha256"))
    public = zmq.curve_public(key)
    socket.curve_secretkey, socket.curve_publickey = key, public
    if kind == zmq.ROUTER:
        socket.curve_server = True
    else:
        socket.curve_serverkey = public
    socket.ipv6 = "[" in address
    # A host that vanishes sends no hang-up, and TCP's own retries slow to minutes apart.
    socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, IDLE_SECONDS
    socket.tcp_maxrt = socket.connect_timeout = RECONNECT_MS
    return socket
