"""HTTP to the engines."""

import asyncio
import os
from collections.abc import Mapping

import aiohttp

FAILURES = aiohttp.ClientError, OSError  # TimeoutError is among them
IDLE_SECONDS = 3.0  # vLLM closes a connection that idles for 5


class Aborted(aiohttp.ClientError):
    pass


class Client:
    def __init__(self) -> None:
        self._pooled = _session(aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS))
        self._fresh = _session(aiohttp.TCPConnector(limit=0, force_close=True))

    async def open(
        self, url: str, headers: Mapping[str, str] | None = None, body: bytes | None = None
    ) -> aiohttp.ClientResponse:
        """A POST if there is a body. Releasing a reply before its end hangs up on the engine."""
        try:
            return await _request(self._pooled, url, headers, body)
        except aiohttp.ClientConnectorError:
            raise
        except (aiohttp.ClientConnectionError, ConnectionError):
            # The engine may have closed a pooled connection just as it was taken.
            return await _request(self._fresh, url, headers, body)

    async def fetch(
        self,
        url: str,
        seconds: float,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
    ) -> tuple[int, bytes]:
        async with asyncio.timeout(seconds), await self.open(url, headers, body) as reply:
            return reply.status, await reply.read()

    async def close(self) -> None:
        await self._pooled.close()
        await self._fresh.close()


def unaborted(content: bytes) -> bytes:
    """An engine that stops may end its requests early, and still answer 200."""
    if b'"finish_reason":"abort"' in content:  # in a JSON string the quotes would be escaped
        raise Aborted
    return content


def cause(error: Exception) -> str:
    """With none of the peer's bytes."""
    if isinstance(error, TimeoutError):
        return "it does not answer"
    if isinstance(error, Aborted):
        return "it aborted a request"
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed; does it speak https, with a trusted certificate?"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else "its name does not resolve"
    return f"its reply is missing, cut short or not HTTP ({type(error).__name__})"


def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Accept-Encoding": "identity"},
        trust_env=False,
    )


async def _request(
    session: aiohttp.ClientSession, url: str, headers: Mapping[str, str] | None, body: bytes | None
) -> aiohttp.ClientResponse:
    method = "GET" if body is None else "POST"
    return await session.request(method, url, headers=headers, data=body, allow_redirects=False)
