"""Reading a request's body."""

import asyncio

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvconn.proxy.errors import ProxyError

BODY_SECONDS = 60.0  # The longest pause that a client may make while it sends a body.


async def read_body(request: web.Request, limit: int) -> bytes:
    """Read a body of at most `limit` bytes, whether or not the client declared its length."""
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise ProxyError(415, "Send the body uncompressed.")
    declared_size = request.content_length or 0
    content = request.content
    parts: list[bytes] = []
    size = 0
    try:
        while max(size, declared_size) <= limit:
            if content.is_eof():  # The rest has arrived, so no timer is needed.
                part = content.read_nowait()
            else:
                async with asyncio.timeout(BODY_SECONDS):
                    part = await content.readany()
            if not part:
                return b"".join(parts)
            parts.append(part)
            size += len(part)
    except TimeoutError:
        raise ProxyError(408, "The body did not arrive.") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise ProxyError(400, "The body is cut short or badly framed.") from None
    raise ProxyError(413, f"The body is over the proxy's limit of {limit} bytes.")
