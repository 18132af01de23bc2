"""The proxy's HTTP interface: its routes, and the checks on what a client sends."""

import asyncio
import os

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from kvconn.net import registration
from kvconn.net.registration import DECODE, PREFILL
from kvconn.proxy import ProxySettings, metrics, profiling
from kvconn.proxy.background import Background
from kvconn.proxy.balancer import Balancer
from kvconn.proxy.bodies import CHAT, COMPLETIONS, RequestBody
from kvconn.proxy.calls import EngineCalls, Services
from kvconn.proxy.client import UpstreamClient, new_request_id
from kvconn.proxy.errors import ProxyError
from kvconn.proxy.exchange import Exchange, pass_get
from kvconn.proxy.metrics import ProxyMetrics, RequestOutcome, RequestRecord
from kvconn.proxy.questions import Questioner
from kvconn.proxy.release import Releaser

MODELS = "/v1/models"
MAX_PROFILE_BYTES = 1 << 16
BODY_SECONDS = 60.0  # The longest pause that a client may make while it sends a body.
FORWARDED_HEADERS = (
    "Authorization",
    "X-Session-ID",
    "X-Vllm-Priority",
    "traceparent",
    "tracestate",
)
# Calls to engines carry this in the header Via, so the proxy knows one that comes back to it.
VIA = f"1.1 kvconn-{os.urandom(6).hex()}"


class Routes:
    """The request handlers, and the parts of the proxy that they share. The event loop owns it."""

    def __init__(self, settings: ProxySettings) -> None:
        self._settings = settings
        self._client = UpstreamClient()
        self._balancer = Balancer(self._client, settings)
        self._background = Background()
        self._metrics = ProxyMetrics(self._balancer)
        self._services = Services(
            settings=settings,
            client=self._client,
            balancer=self._balancer,
            background=self._background,
            releaser=Releaser(self._client, self._background),
            questioner=Questioner(self._client, self._background),
            metrics=self._metrics,
        )
        self._authenticator: registration.Authenticator | None = None
        if settings.secret:
            self._authenticator = registration.Authenticator(settings.secret)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_answer_errors_as_openai])
        app.router.add_post(COMPLETIONS, self._complete)
        app.router.add_post(CHAT, self._complete)
        for path in profiling.PATHS:
            app.router.add_post(path, self._profile)
        app.router.add_get(MODELS, self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._scrape)
        app.router.add_get(registration.PATH, self._challenge)
        app.router.add_post(registration.PATH, self._join_or_leave)
        return app

    async def close(self) -> None:
        # Requests that were just cancelled need a moment to start releasing their tickets.
        await asyncio.sleep(0.05)
        self._balancer.close()
        await self._background.close()
        await self._client.close()

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        record = RequestRecord(new_request_id())
        self._metrics.in_flight.inc()
        try:
            response = await self._run_exchange(request, record)
            # A stream has been sent by now, and the exchange has set its id and its outcome.
            if isinstance(response, web.Response):
                response.headers.update(record.response_headers())
                if record.outcome is RequestOutcome.HUNG_UP:
                    record.outcome = RequestOutcome.of_status(response.status)
            return response
        finally:
            self._metrics.in_flight.dec()
            self._metrics.count_request(record)

    async def _run_exchange(
        self, request: web.Request, record: RequestRecord
    ) -> web.StreamResponse:
        try:
            headers = _upstream_headers(request, record.id)
            body = await _read_completion(request, self._settings.max_body)
        except ProxyError as error:
            return error.response()  # Not raised, so that it gets an id and is counted.
        calls = EngineCalls(self._services, request.path, headers, record)
        return await Exchange(calls, request, body).complete()

    async def _models(self, request: web.Request) -> web.StreamResponse:
        record = RequestRecord(new_request_id())
        headers = _upstream_headers(request, record.id)
        return await pass_get(EngineCalls(self._services, MODELS, headers, record), request)

    async def _health(self, request: web.Request) -> web.Response:
        counts = {"prefillers": self._count(PREFILL), "decoders": self._count(DECODE)}
        status = 200 if counts["decoders"]["healthy"] else 503
        return web.json_response(counts, status=status)

    def _count(self, role: str) -> dict[str, int]:
        return {
            "healthy": self._balancer.count_healthy(role),
            "known": self._balancer.count_joined(role),
        }

    async def _scrape(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": metrics.CONTENT_TYPE}
        return web.Response(body=self._metrics.render(), headers=headers)

    async def _profile(self, request: web.Request) -> web.Response:
        headers = _upstream_headers(request, new_request_id())
        body = await _read_body(request, MAX_PROFILE_BYTES)
        return await profiling.broadcast(
            self._client,
            self._balancer.upstreams,
            path=request.path,
            headers=headers,
            body=body,
            seconds_if_down=self._settings.timeout,
        )

    async def _challenge(self, request: web.Request) -> web.Response:
        challenge = self._require_authenticator().challenge()
        return web.Response(text=challenge, headers={"Cache-Control": "no-store"})

    async def _join_or_leave(self, request: web.Request) -> web.Response:
        authenticator = self._require_authenticator()
        signed = await _read_body(request, registration.MAX_BYTES)
        try:
            notice = authenticator.admit(signed)
        except PermissionError as error:
            raise ProxyError(403, str(error)) from None
        except ValueError as error:
            raise ProxyError(400, str(error)) from None
        self._balancer.apply(notice)
        return web.Response()

    def _require_authenticator(self) -> registration.Authenticator:
        if self._authenticator is None:
            raise ProxyError(403, "it was started without a secret")
        return self._authenticator


@web.middleware
async def _answer_errors_as_openai(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Give a ProxyError, and aiohttp's own 404 and 405, the format that OpenAI clients parse."""
    try:
        return await handler(request)
    except ProxyError as error:
        return error.response()
    except web.HTTPClientError as error:
        served = f"POST {COMPLETIONS}, POST {CHAT} and GET {MODELS}"
        message = f"{error.reason}. The proxy serves {served}."
        response = ProxyError(error.status, message).response()
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
        return response


def _upstream_headers(request: web.Request, request_id: str) -> dict[str, str]:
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


async def _read_completion(request: web.Request, limit: int) -> RequestBody:
    # vLLM insists on this type too. A browser lets any web page post plain text or a form to a
    # local port, but asks the server before it posts JSON.
    if request.content_type != "application/json":
        raise ProxyError(415, "Send the header Content-Type: application/json.")
    data = await _read_body(request, limit)
    return RequestBody(request.path, data)


async def _read_body(request: web.Request, limit: int) -> bytes:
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
