"""What the two legs of one request share: the way to call an engine, and the blame for failures."""

import time
from collections.abc import Mapping
from typing import NamedTuple

import aiohttp
from aiohttp import web

from kvconn.proxy import ProxySettings
from kvconn.proxy.background import Background
from kvconn.proxy.balancer import Balancer
from kvconn.proxy.client import UpstreamClient, describe_error
from kvconn.proxy.metrics import ProxyMetrics, RequestRecord, UpstreamFailure
from kvconn.proxy.questions import Questioner
from kvconn.proxy.release import Releaser
from kvconn.proxy.upstream import Upstream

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


def returned_headers(reply: aiohttp.ClientResponse) -> dict[str, str]:
    return {name: reply.headers[name] for name in RETURNED_HEADERS if name in reply.headers}


def copy_response(reply: aiohttp.ClientResponse, content: bytes) -> web.Response:
    return web.Response(status=reply.status, body=content, headers=returned_headers(reply))
