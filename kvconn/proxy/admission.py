"""The limits on what the proxy takes on: clients' requests, and the memory of their bodies.

A request that is past a limit is refused at once, before any engine hears of it. One that has been
admitted, and whose body has arrived, is never dropped to make room. If the proxy has too few open
files to call engines for all admitted requests at once, they take turns in the order of arrival.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvconn.proxy import ProxySettings
from kvconn.proxy.errors import RETRY_SECONDS, ProxyError
from kvconn.proxy.metrics import Limit, ProxyMetrics

BODY_SECONDS = 60.0  # The longest pause that a client may make while it sends a body.
MIN_BODY_RATE = 1024  # After BODY_SECONDS, a body must have come at this many bytes a second.


class Admission:
    """The clients' requests that are under way, and their bodies' size. The event loop owns it."""

    def __init__(self, settings: ProxySettings, metrics: ProxyMetrics, running: int) -> None:
        self.turns = asyncio.Semaphore(running)
        self._settings = settings
        self._metrics = metrics
        self._requests = 0
        self._body_bytes = 0
        metrics.body_bytes.set_function(lambda: self._body_bytes)

    @contextlib.contextmanager
    def admit(self, request: web.Request) -> Iterator[None]:
        """Count the request for the body of the `with`, or raise ProxyError."""
        if self._requests >= self._settings.max_requests:
            self._metrics.count_refusal(Limit.REQUESTS)
            message = "The proxy is serving as many requests as it may. Try again later."
            raise ProxyError(429, message, RETRY_SECONDS)
        request[_ADMISSION] = self
        request[_BODY_BYTES] = 0
        request[_HAS_TURN] = False
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._body_bytes -= request[_BODY_BYTES]
            if request[_HAS_TURN]:
                self.turns.release()

    def check_room(self, size: int) -> None:
        """Raise ProxyError unless the bodies under way can grow by `size` bytes."""
        if self._body_bytes + size > self._settings.max_total_body:
            self._metrics.count_refusal(Limit.BODIES)
            message = "The proxy has no room for this body now. Try again later."
            raise ProxyError(503, message, RETRY_SECONDS)

    def count_body(self, request: web.Request, size: int) -> None:
        """Count `size` more bytes of an admitted request's body, or raise ProxyError."""
        self.check_room(size)
        request[_BODY_BYTES] += size
        self._body_bytes += size


# Only an admitted request has these. Operators' requests are not subject to the limits.
_ADMISSION = web.RequestKey("admission", Admission)
_BODY_BYTES = web.RequestKey("body_bytes", int)
_HAS_TURN = web.RequestKey("has_turn", bool)


async def wait_for_turn(request: web.Request) -> None:
    """Wait until an admitted request may call engines. Read its body first, so that it counts."""
    await request[_ADMISSION].turns.acquire()
    request[_HAS_TURN] = True


async def read_body(request: web.Request, limit: int) -> bytes:
    """Read a body of at most `limit` bytes, whether or not the client declared its length.

    Bytes count as they arrive, so a client cannot take the room of others just by declaring it.
    """
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise ProxyError(415, "Send the body uncompressed.")
    declared_size = request.content_length or 0
    if declared_size > limit:
        raise _too_large(limit)
    admission = request.get(_ADMISSION)
    if admission:
        admission.check_room(declared_size)

    began = time.monotonic()
    parts: list[bytes] = []
    size = 0
    while part := await _read_part(request, began + size / MIN_BODY_RATE):
        size += len(part)
        if size > limit:
            raise _too_large(limit)
        if admission:
            admission.count_body(request, len(part))
        parts.append(part)
    return b"".join(parts)


async def _read_part(request: web.Request, due: float) -> bytes:
    """Return the next bytes of the body, if they come within BODY_SECONDS of now and of `due`."""
    content = request.content
    try:
        if content.is_eof():  # The rest has arrived, so no timer is needed.
            return content.read_nowait()
        late_seconds = max(time.monotonic() - due, 0)
        async with asyncio.timeout(BODY_SECONDS - late_seconds):
            return await content.readany()
    except TimeoutError:
        raise ProxyError(408, "The body did not arrive.") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise ProxyError(400, "The body is cut short or badly framed.") from None


def _too_large(limit: int) -> ProxyError:
    return ProxyError(413, f"The body is over the proxy's limit of {limit} bytes.")
