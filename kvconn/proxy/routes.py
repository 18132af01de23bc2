"""The proxy's HTTP interface."""

import asyncio
import os

from aiohttp import web
from aiohttp.typedefs import Handler

from kvconn.net import registration
from kvconn.proxy import intake, profiling
from kvconn.proxy.bodies import CHAT, COMPLETIONS, Body
from kvconn.proxy.client import Client
from kvconn.proxy.errors import Refusal
from kvconn.proxy.exchange import Exchange, Services
from kvconn.proxy.fleet import Fleet
from kvconn.proxy.leases import Leases
from kvconn.proxy.metrics import Metrics, Record, outcome
from kvconn.proxy.settings import Settings

MODELS = "/v1/models"
MAX_PROFILE_BYTES = 1 << 16


class Routes:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._client = settings, Client()
        self._fleet, self._leases = Fleet(self._client, settings), Leases(self._client)
        self._metrics = Metrics(self._fleet)
        self._services = Services(self._client, self._fleet, self._leases, self._metrics)
        self._gate = registration.Authenticator(settings.secret) if settings.secret else None

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_as_openai])
        app.add_routes(
            [
                *(web.post(path, self._complete) for path in (COMPLETIONS, CHAT)),
                *(web.post(path, self._profile) for path in profiling.PATHS),
                web.get(MODELS, self._models),
                web.get("/health", self._health),
                web.get("/metrics", self._report),
                web.get(registration.PATH, self._members),
                web.post(registration.PATH, self._members),
            ]
        )
        return app

    async def close(self) -> None:
        await asyncio.sleep(0.05)  # for the requests that were cancelled to give up their tickets
        self._fleet.close()
        await self._leases.close()
        await self._client.close()

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        # Never the client's id: calls that share one can free each other's blocks.
        record = Record(os.urandom(16).hex())
        self._metrics.in_flight.inc()
        try:
            try:
                headers = intake.engine_headers(request, record.id)
                body = Body(request.path, await intake.read_json(request, self._settings.max_body))
            except Refusal as refusal:
                response: web.StreamResponse = refusal.response()
            else:
                response = await Exchange(self._services, request, headers, record).complete(body)
            if isinstance(response, web.Response):  # a stream has seen to both
                response.headers["X-Request-Id"] = record.id
                if record.outcome == "hung_up":
                    record.outcome = outcome(response.status)
            return response
        finally:
            self._metrics.in_flight.dec()
            self._metrics.ended(record)

    async def _models(self, request: web.Request) -> web.StreamResponse:
        record = Record(os.urandom(16).hex())
        headers = intake.engine_headers(request, record.id)
        return await Exchange(self._services, request, headers, record).get(MODELS)

    async def _health(self, _: web.Request) -> web.Response:
        counts = {
            name: {"healthy": self._fleet.healthy(role), "known": len(self._fleet.serving[role])}
            for name, role in zip(("prefillers", "decoders"), registration.ROLES, strict=True)
        }
        return web.json_response(counts, status=200 if counts["decoders"]["healthy"] else 503)

    async def _report(self, _: web.Request) -> web.Response:
        kind = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=self._metrics.text(), headers=kind)

    async def _profile(self, request: web.Request) -> web.Response:
        headers = intake.engine_headers(request, os.urandom(16).hex())
        body = await intake.read_body(request, MAX_PROFILE_BYTES)
        return await profiling.fan_out(
            self._client, self._fleet.engines, request.path, headers, body, self._settings.timeout
        )

    async def _members(self, request: web.Request) -> web.Response:
        if not self._gate:
            raise Refusal(403, "it was started without a secret")
        if request.method != "POST":
            return web.Response(text=self._gate.challenge(), headers={"Cache-Control": "no-store"})
        signed = await intake.read_body(request, registration.MAX_BYTES)
        try:
            self._fleet.apply(self._gate.admit(signed))
        except (PermissionError, ValueError) as error:
            raise Refusal(403 if isinstance(error, OSError) else 400, str(error)) from None
        return web.Response()


@web.middleware
async def _as_openai(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as refusal:
        return refusal.response()
    except web.HTTPClientError as error:
        served = f"POST {COMPLETIONS}, POST {CHAT} and GET {MODELS}"
        response = Refusal(error.status, f"{error.reason}. The proxy serves {served}.").response()
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
        return response
