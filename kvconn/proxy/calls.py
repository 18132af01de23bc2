"""What the two legs of one request share: the way to call an engine, and the blame for failures."""

import asyncio
import os
import time
from collections.abc import Mapping
from typing import NamedTuple

import aiohttp
from aiohttp import web

from kvconn.proxy import ProxySettings
from kvconn.proxy.background import Background
from kvconn.proxy.balancer import Balancer
from kvconn.proxy.client import UpstreamClient, describe_error
from kvconn.proxy.errors import ProxyError
from kvconn.proxy.metrics import ProxyMetrics, UpstreamFailure
from kvconn.proxy.questions import Questioner
from kvconn.proxy.record import RequestRecord
from kvconn.proxy.release import Releaser
from kvconn.proxy.upstream import Upstream

FORWARDED_HEADERS = (
    "Authorization",
    "X-Session-ID",
    "X-Vllm-Priority",
    "traceparent",
    "tracestate",
)
# Calls to engines carry this in the header Via, so the proxy knows one that comes back to it.
VIA = f"1.1 kvconn-{os.urandom(6).hex()}"
RETURNED_HEADERS = ("Content-Type", "Cache-Control", "Retry-After", "WWW-Authenticate")
AVOID_SECONDS = 5.0
MAX_ERRORS = 2  # The request itself may be what crashes engines, so it must not reach them all.


class Services(NamedTuple):
    """The parts of the proxy that all requests share."""

    settings: ProxySettings
    client: UpstreamClient
    balancer: Balancer
    background: Background
    releaser: Releaser
    questioner: Questioner
    metrics: ProxyMetrics
    stopping: asyncio.Event  # It is set once the proxy has been told to stop.

    @classmethod
    def start(cls, settings: ProxySettings) -> "Services":
        client = UpstreamClient()
        balancer = Balancer(client, settings)
        background = Background()
        return cls(
            settings=settings,
            client=client,
            balancer=balancer,
            background=background,
            releaser=Releaser(client, background),
            questioner=Questioner(client, background),
            metrics=ProxyMetrics(balancer, settings),
            stopping=asyncio.Event(),
        )

    async def close(self) -> None:
        # Requests that were just cancelled need a moment to start releasing their tickets.
        await asyncio.sleep(0.05)
        self.balancer.close()
        await self.background.close()
        await self.client.close()


class EngineCalls:
    """One request's calls to engines. The event loop owns it."""

    def __init__(
        self, services: Services, path: str, headers: Mapping[str, str], record: RequestRecord
    ) -> None:
        self.services = services
        self.headers = headers  # Every call carries these.
        self.record = record
        self._path = path
        self._answered_error: list[Upstream] = []

    async def open(self, upstream: Upstream, data: bytes | None) -> aiohttp.ClientResponse:
        return await self.services.client.open(upstream.url + self._path, self.headers, data)

    def note_served(self, decoder: Upstream) -> None:
        """Note that `decoder` has produced output for this request.

        That shows the request to be sound, so the engines that answered it with an error were at
        fault.
        """
        for upstream in self._answered_error:
            if upstream is not decoder:
                upstream.avoid_until = time.monotonic() + AVOID_SECONDS
        self._answered_error.clear()

    def note_error(self, upstream: Upstream, status: int) -> None:
        """Note an answer that is neither a success nor a 4xx. The upstream stays healthy."""
        self._answered_error.append(upstream)
        self.services.metrics.count_failure(upstream.role, UpstreamFailure.ERROR)
        upstream.warn_rarely(f"answered {status} to request {self.record.id}")

    def note_lost(self, upstream: Upstream, error: Exception) -> None:
        """Note a call that got no whole answer. The upstream is down until it passes a check."""
        cause = UpstreamFailure.FROZEN if isinstance(error, TimeoutError) else UpstreamFailure.LOST
        self.services.metrics.count_failure(upstream.role, cause)
        upstream.set_fault(describe_error(error))


def upstream_headers(request: web.Request, request_id: str) -> dict[str, str]:
    """Return the headers for every call to an engine that is made for this request."""
    if request.headers.get("Via") == VIA:
        raise ProxyError(508, "The proxy was given its own address as an engine's.")
    headers = {"Content-Type": "application/json", "Via": VIA, "X-Request-Id": request_id}
    for name in FORWARDED_HEADERS:
        value = request.headers.get(name)
        if value is None:
            continue
        if not (value.isascii() and value.isprintable()):
            raise ProxyError(400, f"The header {name} must be printable ASCII.")
        headers[name] = value
    return headers


def returned_headers(reply: aiohttp.ClientResponse) -> dict[str, str]:
    return {name: reply.headers[name] for name in RETURNED_HEADERS if name in reply.headers}


def copy_response(reply: aiohttp.ClientResponse, content: bytes) -> web.Response:
    return web.Response(status=reply.status, body=content, headers=returned_headers(reply))
