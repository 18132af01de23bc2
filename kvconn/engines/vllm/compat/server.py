"""kvconn's way into vLLM's HTTP server, which has no hook for its requests or its shutdown."""

import asyncio
import functools
import sys
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, NamedTuple, Protocol

from kvconn.engines.vllm.compat.responses import cancel_aborted_responses
from kvconn.engines.vllm.compat.version import installed, log

# The types of ASGI, the interface between an HTTP server and its application.
AsgiScope = MutableMapping[str, Any]
AsgiMessage = MutableMapping[str, Any]
AsgiReceive = Callable[[], Awaitable[AsgiMessage]]
AsgiSend = Callable[[AsgiMessage], Awaitable[None]]
AsgiApp = Callable[[AsgiScope, AsgiReceive, AsgiSend], Awaitable[None]]


class StopEngine(Protocol):
    """Stops the engine's cores, which get `timeout` seconds to finish their work."""

    def __call__(self, timeout: float | None = None) -> None: ...


class HttpServer(NamedTuple):
    """The parts of an API server that kvconn uses. It replaces the first two.

    On SIGTERM, vLLM calls `stop_engine` on a thread of its own, with the `--shutdown-timeout`. It
    serves HTTP until that returns. It calls it again on the event loop as the process ends.

    The HTTP server then closes. It waits until its clients have read their replies, for as many
    seconds as `limit_closing` was given, and otherwise for ever.
    """

    app: AsgiApp
    stop_engine: StopEngine
    limit_closing: Callable[[float], None]


@functools.cache
def wrap_http_server(wrap: Callable[[HttpServer], HttpServer]) -> None:
    """Have `wrap` replace those parts, on the event loop, if this process comes to serve HTTP."""
    if "uvicorn" not in sys.modules:  # Other processes need not import the server.
        return
    try:
        from vllm.entrypoints.launchers.launcher import NoSignalServer

        start = NoSignalServer.startup
    except (AttributeError, ImportError) as error:
        _warn_of_no_hook(error)
        return

    @functools.wraps(start)
    async def wrap_and_start(server: Any, *args: Any, **kwargs: Any) -> None:
        try:
            _replace_parts(server.config, wrap)
        except AttributeError as error:
            _warn_of_no_hook(error)
        await start(server, *args, **kwargs)

    NoSignalServer.startup = wrap_and_start


def _replace_parts(config: Any, wrap: Callable[[HttpServer], HttpServer]) -> None:
    engine = config.app.state.engine_client
    if engine is None:  # This server only renders prompts.
        return

    def limit_closing(seconds: float) -> None:
        config.timeout_graceful_shutdown = seconds

    wrapped = wrap(HttpServer(config.loaded_app, engine.shutdown, limit_closing))
    engine.shutdown = wrapped.stop_engine
    config.loaded_app = wrapped.app
    if not hasattr(engine, "check_health_generate"):
        _add_step_check(config.app, engine)
    try:
        cancel_aborted_responses(config.app)
    except AttributeError as error:
        log.warning("kvconn: an aborted answer of /v1/responses may pass for whole: %s", error)


def _add_step_check(app: Any, engine: Any) -> None:
    """Give a vLLM before 0.35 the route by which a proxy finds a frozen model.

    A core answers any question between two steps, so asking whether it sleeps shows that it steps.
    """
    from fastapi.responses import JSONResponse, Response

    async def health_generate(timeout_s: float = 20.0) -> Response:
        try:
            async with asyncio.timeout(timeout_s):
                reason = "sleeping" if await engine.is_sleeping() else None
        except TimeoutError:
            reason = "probe_timeout"
        except Exception:  # vLLM raises a plain Exception for a core that is shutting down.
            reason = "probe_failed"
        if reason is None:
            return Response()
        return JSONResponse({"status": "not_ready", "reason": reason}, status_code=503)

    app.add_api_route("/health_generate", health_generate, include_in_schema=False)


def _warn_of_no_hook(error: Exception) -> None:
    log.warning(
        "kvconn: draining is off, because the HTTP server of vLLM %s is not as expected (%s). "
        "After SIGTERM this engine may fail requests, and it logs the proxy's health checks.",
        installed(),
        error,
    )
