"""Letting an API server finish its requests after SIGTERM, while it refuses new ones.

By itself, vLLM drains only the requests that have reached an engine core. It goes on answering 200
to /health, fails the requests that it is still reading or tokenizing, and accepts new ones only to
abort them. With several API servers, each ends at once and cuts its streams. So kvconn holds vLLM's
own shutdown back until this API server has no open request.

    Phase      Begins when                           /health and new requests   Open requests
    serving    the server starts                     are served                 run
    draining   SIGTERM comes, if there is a          get DRAINING_REPLY         run
               `--shutdown-timeout`
    stopping   no request is open and NOTICE_SECONDS get DRAINING_REPLY         run
               have passed, or the time is up
    stopped    the cores have stopped                get DRAINING_REPLY         are ended

Until the last phase, a request that only reads, cancels or releases is still served. The drain does
not wait for one that began after the signal, since any client can claim to release something.

While it stops, vLLM gives its cores what is left of the time. A prefiller's core uses that to serve
its leases, since it keeps stepping for as long as it holds blocks.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from kvconn.engines.vllm import probes
from kvconn.engines.vllm.compat.server import (
    AsgiReceive,
    AsgiScope,
    AsgiSend,
    HttpServer,
)
from kvconn.net.health import DRAINING_REPLY, DRAINING_STATUS, RELEASE

log = logging.getLogger(__name__)

# Even an idle server says for this long that it is draining. A proxy checks it every second, and
# so learns of the drain before the port closes.
NOTICE_SECONDS = 2.0
# vLLM stops a core with SIGTERM. Python does not act on a signal that comes just as its main thread
# goes to sleep, which a core does after its last request. It would then be killed at the timeout.
SETTLE_SECONDS = 0.25
CLOSE_SECONDS = 1.0  # Clients have this long, after the time is up, to read what was sent to them.
HEALTH_PATHS = ("/health", "/ping")
ENDING_PATHS = ("/cancel", "/abort_requests", "/stop_profile")
READING_METHODS = ("GET", "HEAD", "OPTIONS")


class Drain:
    """An ASGI application around vLLM's, with the requests that are open.

    The event loop owns it, except that vLLM calls `stop_engine` on another thread.
    """

    def __init__(self, server: HttpServer) -> None:
        self._server = server
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.current_thread()
        self._draining = False
        self._stopped = False
        self._deadlines: set[asyncio.Timeout] = set()  # Each can end an open request.
        self._working = 0  # The open requests that the drain waits for.
        self._idle = asyncio.Event()
        self._idle.set()

    async def __call__(self, scope: AsgiScope, receive: AsgiReceive, send: AsgiSend) -> None:
        if scope["type"] != "http":
            await self._server.app(scope, receive, send)
        elif self._stopped or (self._draining and _is_refused_in_drain(scope)):
            await _refuse(send)
        elif self._draining or scope["method"] in READING_METHODS:
            await self._serve(scope, receive, send)
        else:
            with self._as_work():
                await self._serve(scope, receive, send)

    def stop_engine(self, timeout: float | None = None) -> None:
        """Wait for the open requests and then stop the engine, all within `timeout`."""
        blocks_loop = threading.current_thread() is self._loop_thread
        if blocks_loop or not self._loop.is_running():  # No request could go on meanwhile.
            self._server.stop_engine(timeout=timeout)
            return
        self._draining = True
        deadline = time.monotonic() + (timeout or 0)
        if timeout:
            asyncio.run_coroutine_threadsafe(self._drain(timeout), self._loop).result()
            timeout = _seconds_until(deadline)
        self._server.stop_engine(timeout=timeout)
        self._server.limit_closing(_seconds_until(deadline) + CLOSE_SECONDS)
        self._loop.call_soon_threadsafe(self._end_open_requests)

    async def _drain(self, seconds: float) -> None:
        log.info("kvconn: draining %d open requests, for up to %g s", self._working, seconds)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.sleep(min(NOTICE_SECONDS, seconds / 2))
                await self._idle.wait()
                await asyncio.sleep(min(SETTLE_SECONDS, seconds / 4))

    def _end_open_requests(self) -> None:
        """End the requests that have lost their engine. vLLM would wait for them for ever."""
        self._stopped = True
        if self._working:
            log.warning(
                "kvconn: ending %d requests that did not finish within --shutdown-timeout",
                self._working,
            )
        for deadline in self._deadlines:
            deadline.reschedule(0)

    @contextlib.contextmanager
    def _as_work(self) -> Iterator[None]:
        """Count the body of the `with` as a request that a drain waits for."""
        self._working += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._working -= 1
            if not self._working:
                self._idle.set()

    async def _serve(self, scope: AsgiScope, receive: AsgiReceive, send: AsgiSend) -> None:
        """Serve a request, until `_end_open_requests` at the latest.

        If it is ended early, uvicorn answers 500, or closes the connection if a stream has begun.
        """
        try:
            async with asyncio.timeout(None) as deadline:
                self._deadlines.add(deadline)
                await self._server.app(scope, receive, send)
        except TimeoutError:
            if not deadline.expired():
                raise
        finally:
            self._deadlines.remove(deadline)


def _seconds_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)


def _is_refused_in_drain(scope: AsgiScope) -> bool:
    if scope["method"] in READING_METHODS:
        return bool(scope["path"].endswith(HEALTH_PATHS))  # It may begin with `--root-path`.
    ends_work = scope["path"].endswith(ENDING_PATHS) or probes.purpose(scope) == RELEASE
    return not ends_work


async def _refuse(send: AsgiSend) -> None:
    headers = [
        (b"content-type", b"application/json"),
        (b"content-length", b"%d" % len(DRAINING_REPLY)),
        (b"retry-after", b"1"),
    ]
    await send({"type": "http.response.start", "status": int(DRAINING_STATUS), "headers": headers})
    await send({"type": "http.response.body", "body": DRAINING_REPLY})
