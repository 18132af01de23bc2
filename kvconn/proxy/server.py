"""The proxy as a process: its event loop, its listening socket and its shutdown."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
from collections.abc import AsyncIterator, Coroutine
from typing import TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvconn.config.urls import join_host_port
from kvconn.proxy import ProxySettings
from kvconn.proxy.calls import Services
from kvconn.proxy.routes import Routes

log = logging.getLogger(__name__)

T = TypeVar("T")

BACKLOG = 4096
DRAIN_SECONDS = 4.0  # How long running requests may go on after a signal.
UNREAD_SECONDS = 300  # How long a client may leave what the proxy sends unread.


def serve(settings: ProxySettings) -> None:
    """Run the proxy until SIGINT or SIGTERM."""
    logging.getLogger("aiohttp.server").addFilter(_is_worth_logging)
    # Otherwise each full garbage collection walks every imported module while all streams wait.
    gc.freeze()
    run_loop(_serve_until_signal(settings))


def run_loop(main: Coroutine[object, object, T]) -> T:
    """Run `main` with as many open files as the system allows, on uvloop if that is installed."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    try:
        import uvloop
    except ImportError:
        return asyncio.run(main)
    return uvloop.run(main)


@contextlib.asynccontextmanager
async def running(settings: ProxySettings) -> AsyncIterator[str]:
    """Run a proxy on the current event loop for the body of the `async with`. Yield its URL."""
    with _listen(settings.host, settings.port) as listener:
        services = Services.start(settings)
        routes = Routes(services)
        runner = web.AppRunner(
            routes.application(),
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,  # A client's hang-up cancels the task of its request.
            shutdown_timeout=DRAIN_SECONDS / 2,  # aiohttp waits this long twice.
        )
        await runner.setup()
        try:
            host, port = listener.getsockname()[:2]
            await web.SockSite(runner, listener, backlog=BACKLOG).start()
            yield f"http://{join_host_port(host, port)}"
        finally:
            await runner.cleanup()
            await services.close()


async def _serve_until_signal(settings: ProxySettings) -> None:
    stop = asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, stop.set)
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    async with running(settings) as url:
        log.info("listening on %s", url)
        await stop.wait()
        log.info("stopping; running requests have %g s", DRAIN_SECONDS)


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


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop the traceback, with the client's bytes, that aiohttp logs for each malformed request."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError)
