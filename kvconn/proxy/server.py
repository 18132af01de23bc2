"""The proxy as a process: its socket, its limits and its end."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvconn.proxy.routes import Routes
from kvconn.proxy.settings import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")
BACKLOG = 4096
DRAIN_SECONDS = 4.0
UNREAD_SECONDS = 300


def serve(settings: Settings) -> None:
    """Until SIGINT or SIGTERM."""
    logging.getLogger("aiohttp.server").addFilter(_not_a_clients_fault)
    gc.freeze()  # or each full collection walks all of torch, and every stream waits
    run_loop(_serve(settings))


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    """With room for many connections, and on uvloop if it is there."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        import uvloop
    except ImportError:
        return asyncio.run(main)
    return uvloop.run(main)


@contextlib.asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[str]:
    """Gives the proxy's URL."""
    with _listen(settings.host, settings.port) as listener:
        routes = Routes(settings)
        runner = web.AppRunner(
            routes.application(),
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,
            shutdown_timeout=DRAIN_SECONDS / 2,  # aiohttp waits this long twice
        )
        await runner.setup()
        try:
            host, port = listener.getsockname()[:2]
            await web.SockSite(runner, listener, backlog=BACKLOG).start()
            yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        finally:
            await runner.cleanup()
            await routes.close()


async def _serve(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with running(settings) as url:
        log.info("listening on %s", url)
        await stop.wait()
        log.info("stopping; running requests have %g s", DRAIN_SECONDS)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        cause = str(error).partition(" (while")[0]
        raise ValueError(f"cannot listen on {host}, port {port}: {cause}") from None
    # Connections inherit this. It drops a client that vanishes, or stops reading for good.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)
    return listener


def _not_a_clients_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback, with the client's bytes, for each request that is not HTTP."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
