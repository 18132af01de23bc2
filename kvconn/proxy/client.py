"""The proxy's HTTP calls to its upstreams, and the ways in which such a call fails."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

import aiohttp

from kvconn.net.health import PROBE, PURPOSE_HEADER

# All that a failed call raises. TimeoutError is an OSError.
CALL_ERRORS = (aiohttp.ClientError, OSError)
# With these headers, an engine that has kvconn logs a check or a scrape only if it fails.
PROBE_HEADERS = {PURPOSE_HEADER: PROBE}
IDLE_SECONDS = 3.0  # vLLM closes a connection that has been idle for 5 s, so the proxy goes first.
PIECE_BYTES = 1 << 18


class RequestAborted(aiohttp.ClientError):
    """An engine ended a request early, with the finish reason "abort"."""


class UpstreamReply(NamedTuple):
    """A reply that has been read to its end."""

    status: int
    content: bytes


class _Request(NamedTuple):
    method: str
    url: str
    headers: Mapping[str, str] | None
    body: bytes | None

    async def send(self, session: aiohttp.ClientSession) -> aiohttp.ClientResponse:
        headers = self.headers
        data: bytes | AsyncIterator[memoryview] | None = self.body
        if self.body and len(self.body) > PIECE_BYTES:
            headers = {**(headers or {}), "Content-Length": str(len(self.body))}
            data = _in_pieces(self.body)
        return await session.request(
            self.method, self.url, headers=headers, data=data, allow_redirects=False
        )


class UpstreamClient:
    """The connections to all upstreams. Their number has no limit. The event loop owns them."""

    def __init__(self) -> None:
        self._pooled = _session(aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS))
        self._for_checks = _session(aiohttp.TCPConnector(limit=0))
        self._unpooled = _session(aiohttp.TCPConnector(limit=0, force_close=True))

    async def open(
        self,
        url: str,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        method: str | None = None,
    ) -> aiohttp.ClientResponse:
        """Send a request, and return once the headers have arrived.

        The method is by default POST, or GET if there is no body. Releasing the reply before its
        end closes the connection, and the engine then stops its work on the request.
        """
        method = method or ("GET" if body is None else "POST")
        return await self._send(self._pooled, _Request(method, url, headers, body))

    async def fetch(
        self,
        url: str,
        seconds: float,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        method: str | None = None,
    ) -> UpstreamReply:
        """Send a request as `open` does, and read its whole reply within `seconds`."""
        async with asyncio.timeout(seconds):
            return await _read(await self.open(url, headers, body, method))

    async def check(self, url: str) -> UpstreamReply:
        """Send a health check, on a connection that no other call can take. It has no deadline."""
        request = _Request("GET", url, PROBE_HEADERS, body=None)
        return await _read(await self._send(self._for_checks, request))

    async def check_on_new_connection(self, url: str) -> UpstreamReply:
        """Send a health check that the engine reads only after it has accepted earlier calls."""
        request = _Request("GET", url, PROBE_HEADERS, body=None)
        return await _read(await request.send(self._unpooled))

    async def close(self) -> None:
        await self._pooled.close()
        await self._for_checks.close()
        await self._unpooled.close()

    async def _send(self, pool: aiohttp.ClientSession, request: _Request) -> aiohttp.ClientResponse:
        try:
            return await request.send(pool)
        except aiohttp.ClientConnectorError:
            raise  # A new connection failed, so a second one would fail too.
        except (aiohttp.ClientConnectionError, ConnectionError) as first_error:
            # The engine may have closed a pooled connection just as the proxy took it.
            try:
                return await request.send(self._unpooled)
            except aiohttp.ClientConnectorError:
                raise first_error from None  # The first try may have reached it, and killed it.


def new_request_id() -> str:
    """Return an id under which the engines will know a request.

    A client's own id is never used, because requests that share an id can free each other's
    blocks. See release.py.
    """
    return os.urandom(16).hex()


def check_not_aborted(content: bytes) -> None:
    """Raise RequestAborted if the JSON in `content` has the finish reason "abort".

    A vLLM that is stopping may end its requests early and still answer 200. Searching for the
    field is much cheaper than parsing every event. Generated text cannot match, because its quotes
    are escaped inside a JSON string.
    """
    if b'"finish_reason":"abort"' in content:
        raise RequestAborted


def describe_error(error: Exception) -> str:
    """Say why a call failed. The text holds none of the upstream's bytes, so it is safe to log."""
    if isinstance(error, TimeoutError):
        return "it does not answer"
    if isinstance(error, RequestAborted):
        return "it aborted a request"
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed; does it speak https, with a trusted certificate?"
    if isinstance(error, OSError) and error.errno:
        if error.errno < 0:  # getaddrinfo's codes are negative.
            return "its name does not resolve"
        return os.strerror(error.errno)
    return f"its reply is missing, cut short or not HTTP ({type(error).__name__})"


def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(),  # No deadline: health checks decide when to give up.
        cookie_jar=aiohttp.DummyCookieJar(),  # All clients share the session.
        headers={"Accept-Encoding": "identity"},
        trust_env=False,  # HTTP_PROXY must not divert the calls.
    )


async def _read(reply: aiohttp.ClientResponse) -> UpstreamReply:
    async with reply:
        return UpstreamReply(reply.status, await reply.read())


async def _in_pieces(body: bytes) -> AsyncIterator[memoryview]:
    """Yield a large body as the engine reads it.

    Written whole, it would stay in the connection's buffer after its call had been given up.
    """
    for start in range(0, len(body), PIECE_BYTES):
        yield memoryview(body)[start : start + PIECE_BYTES]
