"""What the two legs of one request share: the way to call an engine, and the blame for failures."""

import asyncio
import enum
import os
import time
from collections.abc import Mapping
from typing import NamedTuple

import aiohttp
from aiohttp import web

from kvconn.net.registration import PREFILL, ROLES
from kvconn.proxy import ProxySettings
from kvconn.proxy.background import Background
from kvconn.proxy.balancer import Balancer
from kvconn.proxy.client import RequestAborted, UpstreamClient, describe_error
from kvconn.proxy.errors import RETRY_SECONDS, ProxyError, is_overload, is_rejection
from kvconn.proxy.finder import Finder
from kvconn.proxy.metrics import ProxyMetrics, UpstreamFailure
from kvconn.proxy.questions import Questioner
from kvconn.proxy.record import ID_HEADER, RequestRecord
from kvconn.proxy.release import Releaser
from kvconn.proxy.tries import Tries
from kvconn.proxy.upstream import Upstream

RANK_HEADER = "X-Data-Parallel-Rank"
# These are the headers that vLLM reads, and Anthropic's, which its middleware may.
FORWARDED_HEADERS = (
    "Authorization",
    "X-Api-Key",
    "Anthropic-Version",
    "Anthropic-Beta",
    "X-Session-ID",
    "X-Vllm-Priority",
    RANK_HEADER,
    "Endpoint-Load-Metrics-Format",
    "traceparent",
    "tracestate",
    "Origin",
    "Access-Control-Request-Method",
    "Access-Control-Request-Headers",
)
RETURNED_HEADERS = (
    "Content-Type",
    "Cache-Control",
    "Retry-After",
    "WWW-Authenticate",
    "Endpoint-Load-Metrics",
    "Vary",
    "Access-Control-Allow-Origin",
    "Access-Control-Allow-Credentials",
    "Access-Control-Allow-Methods",
    "Access-Control-Allow-Headers",
    "Access-Control-Expose-Headers",
    "Access-Control-Max-Age",
)
# Calls to engines carry this in the header Via, so the proxy knows one that comes back to it.
VIA = f"1.1 kvconn-{os.urandom(6).hex()}"
AVOID_SECONDS = 5.0


class Refusal(enum.Enum):
    """Why an engine answered a call with another status than 200."""

    DRAINING = enum.auto()  # It did not start the request.
    OVERLOADED = enum.auto()  # It answered 429 or 503.
    REJECTED = enum.auto()  # It answered another 4xx, or 501.
    ERROR = enum.auto()  # It answered anything else.


class Services(NamedTuple):
    """The parts of the proxy that all requests share."""

    settings: ProxySettings
    client: UpstreamClient
    balancer: Balancer
    background: Background
    releaser: Releaser
    questioner: Questioner
    finder: Finder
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
            finder=Finder(client, balancer),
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
        self.tries = {role: Tries(services.balancer) for role in ROLES}
        self._path = path
        self._suspects: list[Upstream] = []  # They failed, and either they or the request is bad.

    @property
    def prefiller_headers(self) -> Mapping[str, str]:
        """The headers for a prefiller. A rank that the client has chosen is one of a decoder's."""
        if RANK_HEADER not in self.headers:
            return self.headers
        return {name: value for name, value in self.headers.items() if name != RANK_HEADER}

    async def open(
        self, upstream: Upstream, data: bytes | None, method: str | None = None
    ) -> aiohttp.ClientResponse:
        headers = self.prefiller_headers if upstream.role == PREFILL else self.headers
        self.tries[upstream.role].note_call(upstream)
        return await self.services.client.open(upstream.url + self._path, headers, data, method)

    def note_served(self, decoder: Upstream) -> None:
        """Note that `decoder` has produced output for this request.

        That shows the request to be sound, so the engines that answered it with an error, or
        aborted it, were at fault.
        """
        for upstream in self._suspects:
            if upstream is not decoder:
                upstream.avoid_until = time.monotonic() + AVOID_SECONDS
        self._suspects.clear()

    def note_refusal(self, upstream: Upstream, status: int, content: bytes) -> Refusal:
        """Note an answer that is not a success, and say what kind it is."""
        tries = self.tries[upstream.role]
        if upstream.note_refusal(status, content):
            tries.note_failed(upstream, started=False)
            return Refusal.DRAINING
        if is_overload(status) or is_rejection(status):
            tries.note_failed(upstream)
            return Refusal.OVERLOADED if is_overload(status) else Refusal.REJECTED
        self.note_error(upstream, status)
        return Refusal.ERROR

    def note_error(self, upstream: Upstream, status: int) -> None:
        """Note an error of the engine's own. The upstream stays healthy."""
        self.tries[upstream.role].note_failed(upstream)
        self._suspects.append(upstream)
        self.services.metrics.count_failure(upstream.role, UpstreamFailure.ERROR)
        upstream.warn_rarely(f"answered {status} to request {self.record.id}")

    def note_lost(self, upstream: Upstream, error: Exception) -> None:
        """Note a call that got no whole answer. The upstream is down until it passes a check."""
        connected = not isinstance(error, aiohttp.ClientConnectorError)
        self.tries[upstream.role].note_failed(upstream, started=connected)
        # An engine of the first release shows in no other way that it is draining.
        if isinstance(error, RequestAborted):
            self._suspects.append(upstream)
        cause = UpstreamFailure.FROZEN if isinstance(error, TimeoutError) else UpstreamFailure.LOST
        self.services.metrics.count_failure(upstream.role, cause)
        upstream.set_fault(describe_error(error))


def upstream_headers(request: web.Request, request_id: str) -> dict[str, str]:
    """Return the headers for every call to an engine that is made for this request."""
    if request.headers.get("Via") == VIA:
        raise ProxyError(508, "The proxy was given its own address as an engine's.")
    headers = {"Content-Type": "application/json", "Via": VIA, ID_HEADER: request_id}
    for name in FORWARDED_HEADERS:
        value = checked_header(request, name)
        if value is not None:
            headers[name] = value
    return headers


def checked_header(request: web.Request, name: str) -> str | None:
    """Return a header of the client's, which the proxy is going to send on or to send back."""
    value = request.headers.get(name)
    if value and not (value.isascii() and value.isprintable()):
        raise ProxyError(400, f"The header {name} must be printable ASCII.")
    return value


def returned_headers(reply: aiohttp.ClientResponse) -> dict[str, str]:
    return {name: reply.headers[name] for name in RETURNED_HEADERS if name in reply.headers}


def copy_response(reply: aiohttp.ClientResponse, content: bytes) -> web.Response:
    return engines_response(reply.status, content, returned_headers(reply))


def engines_response(status: int, content: bytes, headers: Mapping[str, str]) -> web.Response:
    """Return an engine's answer for the client. vLLM does not say when to come back."""
    response = web.Response(status=status, body=content, headers=headers)
    if is_overload(status):
        response.headers.setdefault("Retry-After", str(RETRY_SECONDS))
    return response
