"""The proxy as a process: its event loop, its signals and its shutdown.

    Phase      Lasts                                What a client gets
    serving    until SIGINT or SIGTERM              Its answer.
    leaving    for `shutdown_delay`                 Its answer, and its connection is then closed.
                                                    /health answers 503, for load balancers to see.
    draining   until no request is open, or for     The same, but no new connection.
               `shutdown_timeout`
    stopping   a moment                             An answer that is still open is cut.

A second signal goes straight to the last phase.
"""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
from collections.abc import AsyncIterator, Coroutine
from typing import TypeVar

from aiohttp import web

from kvconn.proxy import ProxySettings
from kvconn.proxy.admission import Admission
from kvconn.proxy.calls import Services
from kvconn.proxy.connections import Capacity, Listener
from kvconn.proxy.routes import Routes

log = logging.getLogger(__name__)

T = TypeVar("T")

POLL_SECONDS = 0.02
CUT_SECONDS = 0.05  # aiohttp waits twice this long before it cancels the requests that are left.


def serve(settings: ProxySettings) -> None:
    """Run the proxy until SIGINT or SIGTERM."""
    # Otherwise each full garbage collection walks every imported module while all streams wait.
    gc.freeze()
    with contextlib.suppress(asyncio.CancelledError):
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
    """Run a proxy for the body of the `async with`, and drain it at the end. Yield its URL."""
    capacity = Capacity.within_open_files(settings.max_requests)
    settings = settings._replace(max_requests=capacity.requests)
    async with contextlib.AsyncExitStack() as stack:
        listener = Listener(settings, capacity.connections)
        stack.callback(listener.close)
        services = Services.start(settings)
        stack.push_async_callback(services.close)
        routes = Routes(services, Admission(settings, services.metrics, capacity.running))
        runner = web.AppRunner(
            routes.application,
            handler_cancellation=True,  # A client's hang-up cancels the task of its request.
            shutdown_timeout=CUT_SECONDS,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        stack.callback(listener.close)  # No connection may arrive during that clean-up.
        assert runner.server is not None
        await listener.start(runner.server, services.metrics)
        yield listener.url

        services.stopping.set()
        await asyncio.sleep(settings.shutdown_delay)
        listener.close()
        await _drain(routes, settings.shutdown_timeout)


async def _drain(routes: Routes, seconds: float) -> None:
    """Wait for the open requests. aiohttp's own shutdown would not read the rest of a body."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    await asyncio.sleep(POLL_SECONDS)  # A request may be on its way over a new connection.
    while routes.open_requests and loop.time() < deadline:
        await asyncio.sleep(POLL_SECONDS)
    if routes.open_requests:
        log.warning("cutting the requests that are still open (%d)", routes.open_requests)


async def _serve_until_signal(settings: ProxySettings) -> None:
    task = asyncio.current_task()
    stop = asyncio.Event()

    def on_signal() -> None:
        if task and stop.is_set():
            task.cancel()
        stop.set()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, on_signal)
    loop.add_signal_handler(signal.SIGTERM, on_signal)
    async with running(settings) as url:
        log.info("listening on %s", url)
        _warn_of_settings(settings)
        await stop.wait()
        seconds = settings.shutdown_delay + settings.shutdown_timeout
        log.info("stopping; open requests have %g s, or until a second signal", seconds)


def _warn_of_settings(settings: ProxySettings) -> None:
    capacity = Capacity.within_open_files(settings.max_requests)
    if capacity.running < settings.max_requests:
        log.warning(
            "open files suffice for %d requests, of which %d run at once; raise `ulimit -Hn`",
            capacity.requests,
            capacity.running,
        )
    if settings.control_routes and settings.admin_key is None:
        log.warning("any client can control the engines; --admin-key-file prevents that")
