"""Keeping a proxy's health checks and scrapes out of an API server's access log.

The proxy marks those calls with a header. Any client could send it, so it hides only a GET of one
of PROBED_PATHS that is answered with 200.
"""

import contextvars
import logging
from http import HTTPStatus

from kvconn.engines.vllm.compat.server import AsgiApp, AsgiMessage, AsgiReceive, AsgiScope, AsgiSend
from kvconn.net.health import PROBE, PURPOSE_HEADER

ACCESS_LOGGER = "uvicorn.access"
PROBED_PATHS = ("/health", "/health_generate", "/metrics")

_PURPOSE_NAME = PURPOSE_HEADER.lower().encode()
# uvicorn logs a request while the application sends its status, and tells a filter no headers.
_unlogged = contextvars.ContextVar("kvconn_unlogged", default=False)


def purpose(scope: AsgiScope) -> str | None:
    """Return why a proxy made this request, if it made it for itself."""
    for name, value in scope["headers"]:
        if name == _PURPOSE_NAME:
            return str(value.decode("latin-1"))
    return None


def without_logged_probes(app: AsgiApp) -> AsgiApp:
    """Return an application like `app`, whose answers of 200 to probes are not logged."""
    logging.getLogger(ACCESS_LOGGER).addFilter(_is_logged)

    async def serve(scope: AsgiScope, receive: AsgiReceive, send: AsgiSend) -> None:
        async def send_unlogged(message: AsgiMessage) -> None:
            token = _unlogged.set(message.get("status") == HTTPStatus.OK)
            try:
                await send(message)
            finally:
                _unlogged.reset(token)

        await app(scope, receive, send_unlogged if _is_probe(scope) else send)

    return serve


def _is_probe(scope: AsgiScope) -> bool:
    if scope.get("method") != "GET":
        return False
    return scope["path"].endswith(PROBED_PATHS) and purpose(scope) == PROBE


def _is_logged(record: logging.LogRecord) -> bool:
    return not _unlogged.get()
