"""The ZeroMQ sockets that carry lease messages to a prefiller's scheduler and back.

All of a process's sockets share one ZeroMQ context, and so one I/O thread. The context is never
terminated, since that would disturb its other users. Each user waits for its own sockets to close.

Only a client can end a connection, because it would at once remake one that the server had ended.
So a server that is short of descriptors says in its replies that it is crowded.
"""

import hmac
import logging
import math
import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Container, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

import zmq
from zmq.utils import z85

from kvconn.config.options import Options
from kvconn.errors import Cause, Failure, TransferError
from kvconn.executor import start_thread
from kvconn.handoff.limits import descriptor_budget, require_room
from kvconn.handoff.protocol.messages import RELEASE, LeaseReply, LeaseRequest
from kvconn.net import sockets, wire

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 4096
DESCRIPTOR_SHARE = 1 / 8  # The part of `ulimit -n` that a client or a server leaves to idle peers.
SOCKET_DESCRIPTORS = 2  # A client's socket has one for its connection, and one that wakes it.
CONTEXT_DESCRIPTORS = 8
CONTEXT_THREADS = 2
MAX_SOCKETS = 16384  # ZeroMQ's default of 1,023 is too few for all of a process's sessions.
IDLE_SECONDS = 30
KEEPALIVE_SECONDS = 120
LATE_SECONDS = 0.05  # If a reply takes longer, ZeroMQ may have had no descriptor to connect with.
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
    """A prefiller's socket, and the thread that owns it and calls `handle` for each request.

    `handle` also gets the request's sender, to whom `tell` can send more later.
    """

    def __init__(
        self,
        secret: bytes,
        options: Options,
        handle: Callable[[LeaseRequest, bytes], LeaseReply | None],
    ) -> None:
        self._secret = secret
        self._handle = handle
        # These clients may keep their connections. Each has the time of its last request.
        self._welcome: dict[bytes, float] = {}  # The least recent first.
        listening, host_and_port = sockets.listen(options)
        self.address = f"tcp://{host_and_port}"
        with listening, ExitStack() as on_failure:
            context = shared_context()
            self._socket = on_failure.enter_context(context.socket(zmq.ROUTER))
            _configure(self._socket, self.address, secret)
            self._socket.linger = 0
            self._socket.maxmsgsize = MAX_REQUEST_BYTES

            # Other threads wake the server's with these in-process messages, which no peer knows.
            self._stop_message = os.urandom(16)
            self._wake_message = os.urandom(16)
            self._queued_replies: deque[tuple[bytes, LeaseReply]] = deque()
            self._waker = on_failure.enter_context(context.socket(zmq.DEALER))
            wake_address = _new_inproc_address()
            self._socket.bind(wake_address)
            self._waker.connect(wake_address)

            listening.setblocking(False)
            self._socket.use_fd = listening.detach()
            self._socket.bind(self.address)
            self._waker_lock = threading.Lock()
            self._thread = start_thread("kvconn-leases", self._serve)
            on_failure.pop_all()

    def tell(self, replies: Iterable[tuple[bytes, LeaseReply]]) -> None:
        """Send each reply to the sender that is given with it. Any thread may call this."""
        with self._waker_lock:
            if self._waker.closed:
                return
            self._queued_replies.extend(replies)
            with suppress(zmq.Again):  # The thread has many such messages to read already.
                self._waker.send(self._wake_message, zmq.NOBLOCK)

    def close(self) -> None:
        """Return once no request is being handled and the port is free. Any thread may call it."""
        with self._waker_lock:
            if self._thread.is_alive() and not self._waker.closed:
                self._waker.send(self._stop_message)
            # ZeroMQ cannot finish closing a socket while one that is connected in-process is idle.
            self._waker.close()
        self._thread.join()

    def _serve(self) -> None:
        try:
            while True:
                sender, data = self._receive()
                if data == self._stop_message:
                    return
                if data == self._wake_message:
                    self._send_queued()
                else:
                    self._answer(sender, data)
        finally:
            _close_and_wait([self._socket])

    def _receive(self) -> tuple[bytes, bytes]:
        """Return the next message's sender and its last frame. A real request has only one."""
        sender = self._socket.recv()
        frame = self._socket.recv(copy=False)
        while frame.more:
            frame = self._socket.recv(copy=False)
        return sender, frame.bytes

    def _answer(self, sender: bytes, data: bytes) -> None:
        try:
            request = wire.unseal(self._secret, LeaseRequest, data)
            reply = self._handle(request, sender)
            if reply is not None:
                self._send(sender, reply)
        except TransferError as error:
            log.debug("kvconn: dropped a message: %s", error)
        except Exception:
            log.exception("kvconn: could not answer a decoder")

    def _send_queued(self) -> None:
        while self._queued_replies:
            try:
                self._send(*self._queued_replies.popleft())
            except Exception:  # The decoder will ask again.
                log.exception("kvconn: could not tell a decoder about its lease")

    def _send(self, receiver: bytes, reply: LeaseReply) -> None:
        if not self._has_room_for(receiver):
            reply = reply._replace(crowded=True)
        sealed = wire.seal(self._secret, reply)
        self._socket.send(receiver, zmq.SNDMORE)
        self._socket.send(sealed)

    def _has_room_for(self, sender: bytes) -> bool:
        """Return whether a client may keep its connection while it is idle."""
        now = time.monotonic()
        if self._welcome.pop(sender, None) is None:
            while self._welcome:
                oldest = next(iter(self._welcome))
                if now - self._welcome[oldest] <= IDLE_SECONDS:
                    break
                del self._welcome[oldest]  # That client has closed its socket by now.
            if len(self._welcome) >= descriptor_budget() * DESCRIPTOR_SHARE:
                return False
        self._welcome[sender] = now
        return True


@dataclass(slots=True)
class _Peer:
    """A client's socket to one prefiller."""

    socket: zmq.Socket
    last_used: float = 0.0
    asked_at: float = math.inf  # When the first request since its last reply was sent.
    crowded: bool = False


class ControlClient:
    """A decoder's sockets to any number of prefillers. One thread at a time may use it.

    `needed` returns the addresses whose sockets must stay open. Without `linger`, a socket that
    closes drops the messages that have not left.
    """

    def __init__(
        self, secret: bytes, needed: Callable[[], Container[str]] = tuple, linger: bool = True
    ) -> None:
        self._secret = secret
        self._needed = needed
        self._linger = linger
        self._context = shared_context()
        self._pid = os.getpid()
        self._poller = zmq.Poller()
        self._peers: dict[str, _Peer] = {}  # By address, the least recently used first.
        self._by_socket: dict[zmq.Socket, _Peer] = {}

    def __len__(self) -> int:
        """Return the number of open sockets."""
        return len(self._peers)

    def send(self, address: str, request: LeaseRequest) -> None:
        """Send without blocking. A message that cannot go is lost, as the protocol allows.

        This raises TransferError if a limit of this process may keep the message from leaving.
        """
        try:
            self._send(address, request)
        except zmq.ZMQError as error:
            failure = Failure.of(OSError(error.errno, error.strerror))
            if failure.cause is Cause.LOCAL_LIMIT:
                raise failure.as_error() from None

    def receive(self, timeout: float) -> list[LeaseReply]:
        """Return the next reply of each prefiller, after waiting up to `timeout` for the first."""
        timeout = max(timeout, 0)
        if not self._peers:  # A poller with no sockets returns at once, and the caller would spin.
            time.sleep(timeout)
        replies = []
        for socket, _ in self._poller.poll(math.ceil(timeout * 1000)):
            with suppress(zmq.Again, TransferError):
                reply = wire.unseal(self._secret, LeaseReply, socket.recv(zmq.NOBLOCK))
                peer = self._by_socket[socket]
                peer.asked_at = math.inf
                peer.crowded = reply.crowded
                replies.append(reply)
        return replies

    def ask(self, address: str, request: LeaseRequest, timeout: float) -> LeaseReply | None:
        """Send a request and return its reply, or None after `timeout`. Other replies are lost."""
        self.send(address, request)
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            for reply in self.receive(left):
                if reply.nonce == request.nonce:
                    if reply.crowded:
                        self._forget(address).close()
                    return reply
        return None

    def drop_idle(self) -> None:
        """Close the sockets that have been idle for IDLE_SECONDS, or whose prefiller is crowded."""
        now = time.monotonic()
        idle = []
        for address, peer in self._peers.items():
            if peer.crowded or now - peer.last_used > IDLE_SECONDS:
                idle.append(address)
        self._drop(idle, len(idle))

    def close(self) -> None:
        """Close every socket. With `linger`, wait until its messages have left, or for LINGER_MS.

        A later `send` opens a new socket.
        """
        if os.getpid() != self._pid:  # A forked child would wait for threads that it lacks.
            return
        closing = [self._forget(address) for address in list(self._peers)]
        _close_and_wait(closing)

    def _send(self, address: str, request: LeaseRequest) -> None:
        peer = self._peers.pop(address, None) or self._connect(address)
        self._peers[address] = peer
        now = time.monotonic()
        peer.last_used = now
        if request.op != RELEASE:
            peer.asked_at = min(peer.asked_at, now)
        peer.socket.send(wire.seal(self._secret, request), zmq.NOBLOCK)
        if now - peer.asked_at > LATE_SECONDS:
            require_room(descriptors=1)

    def _connect(self, address: str) -> _Peer:
        self._make_room()
        with ExitStack() as on_failure:
            socket = on_failure.enter_context(self._context.socket(zmq.DEALER))
            _configure(socket, address, self._secret)
            socket.linger = LINGER_MS if self._linger else 0
            socket.maxmsgsize = wire.MAX_BYTES
            socket.reconnect_ivl_max = MAX_RECONNECT_INTERVAL_MS
            socket.connect(address)
            on_failure.pop_all()
        self._poller.register(socket, zmq.POLLIN)
        self._by_socket[socket] = _Peer(socket)
        return self._by_socket[socket]

    def _make_room(self) -> None:
        """Close the least recently used sockets if one more is too many. Raise at a limit."""
        allowed = int(descriptor_budget() * DESCRIPTOR_SHARE / SOCKET_DESCRIPTORS)
        self._drop(list(self._peers), len(self._peers) + 1 - allowed)
        try:
            require_room(SOCKET_DESCRIPTORS)
        except TransferError:
            # ZeroMQ closes these in the background, so they help only a later message.
            self._drop(list(self._peers), len(self._peers))
            raise

    def _drop(self, addresses: list[str], count: int) -> None:
        """Close the sockets to the first `count` of these addresses that are not needed."""
        if count <= 0:
            return
        needed = self._needed()
        unneeded = [address for address in addresses if address not in needed]
        for address in unneeded[:count]:
            self._forget(address).close()

    def _forget(self, address: str) -> zmq.Socket:
        """Stop using a prefiller's socket, and return it for the caller to close."""
        socket = self._peers.pop(address).socket
        del self._by_socket[socket]
        self._poller.unregister(socket)
        return socket


def shared_context() -> zmq.Context:
    """Return this process's context. An engine might terminate `zmq.Context.instance()`."""
    scope = _Scope(os.getpid(), _network_namespace())
    if scope not in _contexts:
        require_room(CONTEXT_DESCRIPTORS, CONTEXT_THREADS)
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
    socket.tcp_keepalive_idle = KEEPALIVE_SECONDS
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
        with suppress(zmq.ZMQError, TransferError):  # The process is at a limit, and cannot wait.
            require_room(descriptors=2)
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
