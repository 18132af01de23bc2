"""What is taken from a client's request."""

import asyncio
import os

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvconn.proxy.errors import Refusal

BODY_SECONDS = 60.0  # between two pieces of it
PASSED = "Authorization", "X-Session-ID", "X-Vllm-Priority", "traceparent", "tracestate"
VIA = f"1.1 kvconn-{os.urandom(6).hex()}"


def engine_headers(request: web.Request, request_id: str) -> dict[str, str]:
    if request.headers.get("Via") == VIA:
        raise Refusal(508, "The proxy was given its own address as an engine's.")
    headers = {"Content-Type": "application/json", "Via": VIA, "X-Request-Id": request_id}
    for name in PASSED:
        if (value := request.headers.get(name)) is not None:
            if not (value.isascii() and value.isprintable()):
                raise Refusal(400, f"The header {name} must be printable ASCII.")
            headers[name] = value
    return headers


async def read_json(request: web.Request, limit: int) -> bytes:
    # As in vLLM. A web page can send any other type to a local port without asking first.
    if request.content_type != "application/json":
        raise Refusal(415, "Send the header Content-Type: application/json.")
    return await read_body(request, limit)


async def read_body(request: web.Request, limit: int) -> bytes:
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise Refusal(415, "Send the body uncompressed.")
    pieces: list[bytes] = []
    size, content = 0, request.content
    try:
        while max(size, request.content_length or 0) <= limit:
            if content.is_eof():
                piece = content.read_nowait()
            else:
                async with asyncio.timeout(BODY_SECONDS):
                    piece = await content.readany()
            if not piece:
                return b"".join(pieces)
            pieces.append(piece)
            size += len(piece)
    except TimeoutError:
        raise Refusal(408, "The body did not arrive.") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise Refusal(400, "The body is cut short or badly framed.") from None
    raise Refusal(413, f"The body is over the proxy's limit of {limit} bytes.")
