"""The proxy's listening socket, its TLS, and the limits on the connections that it accepts."""

import asyncio
import resource
import socket
import ssl
import weakref
from pathlib import Path
from typing import NamedTuple, cast

from aiohttp import web

from kvconn.config.urls import join_host_port
from kvconn.proxy import ProxySettings
from kvconn.proxy.errors import RETRY_SECONDS, ProxyError
from kvconn.proxy.metrics import Limit, ProxyMetrics

BACKLOG = 4096
UNREAD_SECONDS = 300  # How long a client may leave what the proxy sends unread.
# How long a connection may take to send a request's header. A load balancer must be the one to
# close an idle connection, and most do so after 60 s.
IDLE_SECONDS = 75
MAX_HEADER_BYTES = 1 << 15  # For each header. A bearer token can pass aiohttp's default of 8 KiB.
READ_AHEAD_BYTES = 1 << 14  # What aiohttp reads before a handler asks is outside the limits.
REFUSAL_SECONDS = 1.0
MAX_CONNECTIONS = 1 << 16
ENGINE_FILES_PER_REQUEST = 2  # A request that is running has a connection for each leg.
MIN_RUNNING = 2048  # If open files are short, this many requests run before any may wait.
ADMITTED_SHARE = 15 / 16  # The other connections are for operators, and for answering 429.


class Capacity(NamedTuple):
    """How much the proxy can take on before an admitted request might run out of open files."""

    requests: int  # Admitted at once.
    running: int  # Those of them that may be calling engines.
    connections: int  # From clients.

    @classmethod
    def within_open_files(cls, max_requests: int) -> "Capacity":
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        files = limit - limit // 8  # An eighth is for health checks and the like.
        least_running = min(max_requests, MIN_RUNNING, files // 4)
        client_files = files - ENGINE_FILES_PER_REQUEST * least_running
        requests = min(max_requests, int(client_files * ADMITTED_SHARE))
        engine_files = files - int(requests / ADMITTED_SHARE)
        running = min(requests, engine_files // ENGINE_FILES_PER_REQUEST)
        client_files = files - ENGINE_FILES_PER_REQUEST * running
        connections = min(client_files, max(MAX_CONNECTIONS, 2 * requests))
        return cls(requests, running, connections)


class Listener:
    """Accepts clients for aiohttp's server, up to a limit. The event loop owns it."""

    def __init__(self, settings: ProxySettings, limit: int) -> None:
        self._tls = _tls_context(settings.ssl_certfile, settings.ssl_keyfile)
        self._socket = _listen(settings.host, settings.port)
        self._server: asyncio.Server | None = None
        # A connection whose TLS handshake fails is never reported as lost, hence the weak set.
        self._open: weakref.WeakSet[_Connection] = weakref.WeakSet()
        self._limit = limit
        host, port = self._socket.getsockname()[:2]
        self.url = f"{'https' if self._tls else 'http'}://{join_host_port(host, port)}"

    async def start(self, http_server: web.Server, metrics: ProxyMetrics) -> None:
        def accept() -> asyncio.Protocol:
            if len(self._open) >= self._limit:
                metrics.count_refusal(Limit.CONNECTIONS)
                return _RefusedConnection()
            return _Connection(http_server, self._open)

        self._server = await asyncio.get_running_loop().create_server(
            accept, sock=self._socket, ssl=self._tls, backlog=BACKLOG
        )

    def close(self) -> None:
        """Refuse new connections. The open ones stay."""
        if self._server:
            self._server.close()
        self._socket.close()


class _Connection(web.RequestHandler):
    """aiohttp's protocol for one client, which is in `open_connections` until it is lost."""

    def __init__(self, server: web.Server, open_connections: "weakref.WeakSet[_Connection]"):
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=IDLE_SECONDS,
            access_log=None,  # type: ignore[arg-type]  # It would miss a client that hangs up.
            auto_decompress=False,
            read_bufsize=READ_AHEAD_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        self._open_connections = open_connections
        open_connections.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._open_connections.discard(self)
        super().connection_lost(exc)


class _RefusedConnection(asyncio.Protocol):
    """Answers 503 and closes. It waits for the request, or the client would only see a reset."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        asyncio.get_running_loop().call_later(REFUSAL_SECONDS, self._transport.abort)

    def data_received(self, data: bytes) -> None:
        body = ProxyError(503, "The proxy has too many connections. Try again later.").body()
        header = (
            "HTTP/1.1 503 Service Unavailable\r\n"
            "Connection: close\r\n"
            "Content-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n"
            f"Retry-After: {RETRY_SECONDS}\r\n\r\n"
        )
        self._transport.write(header.encode() + body)
        self._transport.close()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:  # A host name that cannot be encoded is a TypeError.
        # Python appends the address in parentheses, and the message below has it already.
        reason, _, _ = str(error).partition(" (while")
        raise ValueError(f"cannot listen on {host}, port {port}: {reason}") from None
    # Accepted connections inherit this option. It drops a client that vanishes or stops reading.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)
    return listener


def _tls_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key is not None:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        return None

    def refuse_password() -> str:  # OpenSSL would otherwise wait for it at the terminal.
        raise ValueError("the TLS key has a password; remove that with `openssl pkey`")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    files = f"{certificate} and {key}" if key else str(certificate)
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError:
        raise ValueError(
            f"cannot serve TLS with {files}: give a certificate in --ssl-certfile and its own key "
            "in --ssl-keyfile, both as PEM"
        ) from None
    except OSError as error:
        raise ValueError(f"cannot read {files}: {error.strerror}") from None
    return context
