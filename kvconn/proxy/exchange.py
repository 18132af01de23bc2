"""One client's request, on its way through a prefiller and a decoder."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import NamedTuple

import aiohttp
from aiohttp import web
from msgspec import Raw

from kvconn.net.registration import DECODE
from kvconn.proxy import affinity, events
from kvconn.proxy.bodies import Body, params_in
from kvconn.proxy.client import FAILURES, Client, cause, unaborted
from kvconn.proxy.engine import Engine
from kvconn.proxy.errors import Refusal
from kvconn.proxy.fleet import Fleet
from kvconn.proxy.leases import Leases
from kvconn.proxy.metrics import Metrics, Record, outcome

RETURNED = "Content-Type", "Cache-Control", "Retry-After", "WWW-Authenticate"
SHUN_SECONDS = 5.0
MAX_ERRORS = 2  # in one round of tries: the request itself may be what crashes them
BROKEN = b"data: %b\n\n" % Refusal(502, "The decoder was lost before the answer's end.").body()


class Services(NamedTuple):
    client: Client
    fleet: Fleet
    leases: Leases
    metrics: Metrics


class _HungUp(Exception):
    """Keeps a failed write to the client from passing for the engine's fault."""


class Exchange:
    def __init__(
        self, services: Services, request: web.Request, headers: Mapping[str, str], record: Record
    ) -> None:
        self._client, self._fleet, self._leases, self._metrics = services
        self._request, self._headers, self._record = request, headers, record
        self._ticket: tuple[Engine, Raw] | None = None  # until a decoder has surely taken it
        self._erred: list[Engine] = []  # they answered, with an error of their own
        self._last_error: web.Response | None = None

    async def complete(self, body: Body) -> web.StreamResponse:
        try:
            hand_off = body.can_hand_off() and self._fleet.healthy(DECODE)
            if hand_off and (refused := await self._prefill(body)) is not None:
                return refused
            params = self._ticket[1] if self._ticket else None
            self._record.route = "handed_off" if params else "alone"
            response = await self._decode(body.path, body.for_decoder(params))
            if response is None and params and self._last_error is not None:
                # Under vLLM's default policy, a load that fails is a sound decoder's error.
                self._record.route = "alone"
                response = await self._decode(body.path, body.for_decoder(None))
            return self._failure() if response is None else response
        finally:
            if self._ticket:
                self._leases.release(self._ticket[0], self._headers, self._ticket[1])

    async def get(self, path: str) -> web.StreamResponse:
        response = await self._decode(path, None)
        return self._failure() if response is None else response

    async def _prefill(self, body: Body) -> web.Response | None:
        """Sets the ticket if one can be had. Returns a response that ends the request."""
        prompt, data = affinity.marks(body.scope(), body.prompt()), body.for_prefiller()
        tried: list[Engine] = []
        while len(self._erred) < MAX_ERRORS and (engine := self._fleet.prefiller(prompt, tried)):
            tried.append(engine)
            began = time.monotonic()
            try:
                async with engine.call(), await self._open(engine, body.path, data) as reply:
                    content = unaborted(await reply.read())
            except FAILURES as error:
                self._lost(engine, error)
                if isinstance(error, TimeoutError):  # it may thaw
                    self._leases.release_unseen(engine, self._headers, body)
                continue
            except asyncio.CancelledError:
                self._leases.release_unseen(engine, self._headers, body)
                raise
            if 400 <= reply.status < 500:
                return _whole(reply, content)
            if reply.status != 200:
                self._erring(engine, reply.status)
                continue
            engine.heard = time.monotonic()
            self._metrics.prefill_seconds.observe(engine.heard - began)
            if params := params_in(content):
                self._ticket = engine, params
            else:
                engine.complain("gave no ticket; does it run kvconn as a kv_producer?")
            break
        return None

    async def _decode(self, path: str, data: bytes | None) -> web.StreamResponse | None:
        """Tries each decoder until one answers."""
        tried: list[Engine] = []
        most = len(self._erred) + MAX_ERRORS
        while len(self._erred) < most and (engine := self._fleet.decoder(tried)):
            tried.append(engine)
            stream = web.StreamResponse(headers={"X-Request-Id": self._record.id})
            try:
                async with engine.call(), await self._open(engine, path, data) as reply:
                    if reply.status == 200 and reply.content_type == events.CONTENT_TYPE:
                        response = await self._relay(engine, reply, stream)
                    else:
                        response = self._judge(engine, reply, unaborted(await reply.read()))
            except _HungUp:
                return stream
            except FAILURES as error:
                self._lost(engine, error)
                if stream.prepared:
                    return await self._break(stream)
            else:
                if response is not None:
                    return response
        return None

    def _judge(
        self, engine: Engine, reply: aiohttp.ClientResponse, content: bytes
    ) -> web.Response | None:
        response = _whole(reply, content)
        if reply.status == 200:
            engine.heard = time.monotonic()
            self._served(engine)
        elif not 400 <= reply.status < 500:
            self._erring(engine, reply.status)
            self._last_error = response
            return None
        return response

    async def _relay(
        self, engine: Engine, reply: aiohttp.ClientResponse, stream: web.StreamResponse
    ) -> web.StreamResponse | None:
        """Nothing is sent before the first event, so until then another decoder can take over."""
        source = events.Events(engine, reply)
        data = await source.read()
        if source.error and source.error >= 500 and not source.flowing:
            self._erring(engine, source.error)
            self._last_error = Refusal(502, "The decoder failed.").response()
            self._last_error.body = data.partition(b"\n\n")[0].partition(b"data: ")[2]
            return None
        stream.headers.update(_returned(reply))
        self._record.answered()
        while data:
            if source.flowing and (self._ticket or self._erred):
                self._served(engine)
            if source.done:  # a client may hang up as soon as it has read this
                self._record.outcome = outcome(source.error or 200)
            try:
                if not stream.prepared:
                    await stream.prepare(self._request)
                await stream.write(data)  # waits for a slow client, and so the engine does
            except ConnectionError:
                raise _HungUp from None
            data = await source.read()
        return stream

    async def _break(self, stream: web.StreamResponse) -> web.StreamResponse:
        """An error event for clients that parse events, and no last chunk for those that don't."""
        self._record.outcome = "broken"
        with contextlib.suppress(ConnectionError):
            await stream.write(BROKEN)
        if self._request.transport:
            self._request.transport.close()
        return stream

    async def _open(self, engine: Engine, path: str, data: bytes | None) -> aiohttp.ClientResponse:
        return await self._client.open(engine.url + path, self._headers, data)

    def _served(self, decoder: Engine) -> None:
        """Only now is it known that the errors were not the request's own."""
        for engine in self._erred:
            if engine is not decoder:
                engine.shunned_until = time.monotonic() + SHUN_SECONDS
        self._erred.clear()
        if self._record.route == "handed_off":
            self._ticket = None

    def _erring(self, engine: Engine, status: int) -> None:
        self._erred.append(engine)
        self._metrics.failures.labels(engine.role, "error").inc()
        engine.complain(f"answered {status} to request {self._record.id}")

    def _lost(self, engine: Engine, error: Exception) -> None:
        kind = "frozen" if isinstance(error, TimeoutError) else "lost"
        self._metrics.failures.labels(engine.role, kind).inc()
        engine.set_fault(cause(error))

    def _failure(self) -> web.Response:
        if self._last_error is not None:
            return self._last_error
        self._record.outcome = "no_decoder"
        return Refusal(503, "No decoder is available.").response()


def _returned(reply: aiohttp.ClientResponse) -> dict[str, str]:
    return {name: reply.headers[name] for name in RETURNED if name in reply.headers}


def _whole(reply: aiohttp.ClientResponse, content: bytes) -> web.Response:
    return web.Response(status=reply.status, body=content, headers=_returned(reply))
