"""The ZeroMQ sockets that carry lease messages to a prefiller's scheduler and back.

All of a process's sockets share one ZeroMQ context, and so one I/O thread. The context is never
terminated, since that would disturb its other users. Each user waits for its own sockets to close.
"""

import hmac
import logging
import math
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import NamedTuple

import zmq
from zmq.utils import z85

from kvconn.config.options import Options
from kvconn.errors import TransferError
from kvconn.handoff.protocol.messages import LeaseReply, LeaseRequest
from kvconn.net import sockets, wire

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 4096
MAX_PEERS = 256  # A client with more closes the socket that it used least recently.
MAX_SOCKETS = 16384  # ZeroMQ's default of 1,023 is too few for all of a process's sessions.
IDLE_SECONDS = 120
CONNECT_TIMEOUT_MS = 3000
MAX_RECONNECT_INTERVAL_MS = 1000
LINGER_MS = 200  # Long enough for a last release to leave.
CLOSE_MARGIN_MS = 5000  # A close that takes this much longer than LINGER_MS is not waited for.


class _Scope(NamedTuple):
    """Where a context works. Its threads stay in their network namespace, and no fork has them."""

    pid: int
    network_namespace: int


_contexts: dict[_Scope, zmq.Context] = {}

# If a monitor is closed before its message has come, ZeroMQ's own thread blocks for good, and no
# socket of the process ever closes again. This set keeps a monitor open if its wait is cut short.
_unread_monitors: set[zmq.Socket] = set()


class ControlServer:
    """A prefiller's socket, and the thread that owns it and calls `handle` for each request."""

    def __init__(
        self, secret: bytes, options: Options, handle: Callable[[LeaseRequest], LeaseReply | None]
    ) -> None:
        self._secret = secret
        self._handle = handle
        listening, host_and_port = sockets.listen(options)
        self.address = f"tcp://{host_and_port}"
        with listening, ExitStack() as on_failure:
            context = _shared_context()
            self._socket = on_failure.enter_context(context.socket(zmq.ROUTER))
            _configure(self._socket, self.address, secret)
            self._socket.linger = 0
            self._socket.maxmsgsize = MAX_REQUEST_BYTES

            # `close` wakes the thread with a message from within the process, which no peer knows.
            self._stop_message = os.urandom(16)
            self._stopper = on_failure.enter_context(context.socket(zmq.DEALER))
            stop_address = _new_inproc_address()
            self._socket.bind(stop_address)
            self._stopper.connect(stop_address)

            listening.setblocking(False)
            self._socket.use_fd = listening.detach()
            self._socket.bind(self.address)
            self._close_lock = threading.Lock()
            self._thread = threading.Thread(target=self._serve, name="kvconn-leases", daemon=True)
            self._thread.start()
            on_failure.pop_all()

    def close(self) -> None:
        """Return once no request is being handled and the port is free. Any thread may call it."""
        with self._close_lock:
            if self._thread.is_alive() and not self._stopper.closed:
                self._stopper.send(self._stop_message)
            # ZeroMQ cannot finish closing a socket while one that is connected in-process is idle.
            self._stopper.close()
        self._thread.join()

    def _serve(self) -> None:
        try:
            while True:
                sender, data = self._receive()
                if data == self._stop_message:
                    return
                answer = self._answer(data)
                if answer:
                    self._socket.send(sender, zmq.SNDMORE)
                    self._socket.send(answer)
        finally:
            _close_and_wait([self._socket])

    def _receive(self) -> tuple[bytes, bytes]:
        """Return the next message's sender and its last frame. A real request has only one."""
        sender = self._socket.recv()
        frame = self._socket.recv(copy=False)
        while frame.more:
            frame = self._socket.recv(copy=False)
        return sender, frame.bytes

    def _answer(self, data: bytes) -> bytes | None:
        try:
            request = wire.unseal(self._secret, LeaseRequest, data)
            reply = self._handle(request)
            if reply is not None:
                return wire.seal(self._secret, reply)
        except TransferError as error:
            log.debug("kvconn: dropped a message: %s", error)
        except Exception:
            log.exception("kvconn: could not answer a decoder")
        return None


class _PeerSocket(NamedTuple):
    """A client's socket to one prefiller."""

    socket: zmq.Socket
    last_used: float


class ControlClient:
    """A decoder's sockets to any number of prefillers. One thread at a time may use it."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._context = _shared_context()
        self._pid = os.getpid()
        self._poller = zmq.Poller()
        self._peers: dict[str, _PeerSocket] = {}  # By address, the least recently used first.

    def send(self, address: str, request: LeaseRequest) -> None:
        """Send without blocking. A message that cannot go is lost, as the protocol allows."""
        with suppress(zmq.ZMQError):
            peer = self._peers.pop(address, None)
            socket = peer.socket if peer else self._connect(address)
            self._peers[address] = _PeerSocket(socket, time.monotonic())
            socket.send(wire.seal(self._secret, request), zmq.NOBLOCK)

    def receive(self, timeout: float) -> list[LeaseReply]:
        """Return the next reply of each prefiller, after waiting up to `timeout` for the first."""
        timeout = max(timeout, 0)
        if not self._peers:  # A poller with no sockets returns at once, and the caller would spin.
            time.sleep(timeout)
        replies = []
        for socket, _ in self._poller.poll(math.ceil(timeout * 1000)):
            with suppress(zmq.Again, TransferError):
                data = socket.recv(zmq.NOBLOCK)
                replies.append(wire.unseal(self._secret, LeaseReply, data))
        return replies

    def ask(self, address: str, request: LeaseRequest, timeout: float) -> LeaseReply | None:
        """Send a request and return its reply, or None after `timeout`. Other replies are lost."""
        self.send(address, request)
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            for reply in self.receive(left):
                if reply.nonce == request.nonce:
                    return reply
        return None

    def drop_idle(self) -> None:
        """Close the sockets on which nothing was sent for IDLE_SECONDS."""
        now = time.monotonic()
        for address, peer in list(self._peers.items()):
            if now - peer.last_used > IDLE_SECONDS:
                self._forget(address).close()

    def close(self) -> None:
        """Return once every message has left, or has waited LINGER_MS for its prefiller."""
        if os.getpid() == self._pid:  # A forked child would wait for threads that it lacks.
            _close_and_wait([self._forget(address) for address in list(self._peers)])

    def _connect(self, address: str) -> zmq.Socket:
        if len(self._peers) >= MAX_PEERS:
            least_recent = next(iter(self._peers))
            self._forget(least_recent).close()
        with ExitStack() as on_failure:
            socket = on_failure.enter_context(self._context.socket(zmq.DEALER))
            _configure(socket, address, self._secret)
            socket.linger = LINGER_MS
            socket.maxmsgsize = wire.MAX_BYTES
            socket.reconnect_ivl_max = MAX_RECONNECT_INTERVAL_MS
            socket.connect(address)
            on_failure.pop_all()
        self._poller.register(socket, zmq.POLLIN)
        return socket

    def _forget(self, address: str) -> zmq.Socket:
        """Stop using a prefiller's socket, and return it for the caller to close."""
        socket = self._peers.pop(address).socket
        self._poller.unregister(socket)
        return socket


def _shared_context() -> zmq.Context:
    """Return this process's context. An engine might terminate `zmq.Context.instance()`."""
    scope = _Scope(os.getpid(), _network_namespace())
    if scope not in _contexts:
        context = zmq.Context()
        context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        context.socket(zmq.PAIR).close()  # The first socket starts the threads, so start them here.
        if _contexts.setdefault(scope, context) is not context:  # Another thread was first.
            context.term()
    return _contexts[scope]


def _network_namespace() -> int:
    try:
        return os.stat("/proc/thread-self/ns/net").st_ino
    except OSError:
        return 0


def _configure(socket: zmq.Socket, address: str, secret: bytes) -> None:
    """Set the options that both ends share."""
    # ZeroMQ buffers a message of any number of frames, so a stranger must not get to send one.
    # CURVE admits only those who know the server's key, which is derived from the secret.
    secret_key = z85.encode(hmac.digest(secret, b"curve", "sha256"))
    public_key = zmq.curve_public(secret_key)
    socket.curve_secretkey = secret_key
    socket.curve_publickey = public_key
    if socket.type == zmq.ROUTER:
        socket.curve_server = True
    else:
        socket.curve_serverkey = public_key

    socket.ipv6 = "[" in address
    # A host that vanishes sends no hang-up, and TCP's own retries slow to minutes apart.
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = IDLE_SECONDS
    socket.tcp_maxrt = CONNECT_TIMEOUT_MS
    socket.connect_timeout = CONNECT_TIMEOUT_MS


def _new_inproc_address() -> str:
    return f"inproc://kvconn-{uuid.uuid4().hex}"


def _close_and_wait(closing: Iterable[zmq.Socket]) -> None:
    """Close sockets, and wait until their last messages have left and their ports are free.

    ZeroMQ closes a socket in the background, which takes at most its linger time. It reports the
    end only to a monitor of that socket.
    """
    monitors = []
    for socket in closing:
        with suppress(zmq.ZMQError):  # The process is out of descriptors, and cannot wait.
            monitors.append(_monitor(socket))
        socket.close()
    deadline = time.monotonic() + (LINGER_MS + CLOSE_MARGIN_MS) / 1000
    for monitor in monitors:
        seconds_left = max(deadline - time.monotonic(), 0)
        if monitor.poll(math.ceil(seconds_left * 1000)):
            monitor.close()
            _unread_monitors.remove(monitor)


def _monitor(socket: zmq.Socket) -> zmq.Socket:
    """Return a socket that gets one message, once `socket` is destroyed."""
    address = _new_inproc_address()
    with ExitStack() as on_failure:
        monitor = on_failure.enter_context(socket.context.socket(zmq.PAIR))
        socket.monitor(address, zmq.EVENT_MONITOR_STOPPED)
        monitor.connect(address)
        _unread_monitors.add(monitor)
        on_failure.pop_all()
    return monitor
