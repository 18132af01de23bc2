"""The proxy's HTTP interface."""

from aiohttp import web
from aiohttp.typedefs import Handler

from kvconn.proxy import metrics, profiling
from kvconn.proxy.admission import read_body
from kvconn.proxy.apis import CHAT, COMPLETIONS
from kvconn.proxy.calls import EngineCalls, Services, upstream_headers
from kvconn.proxy.client import new_request_id
from kvconn.proxy.errors import ProxyError
from kvconn.proxy.exchange import pass_on
from kvconn.proxy.fleet import Fleet
from kvconn.proxy.generation import Generation
from kvconn.proxy.record import RequestRecord

MODELS = "/v1/models"
MAX_PROFILE_BYTES = 1 << 16


class Routes:
    """The request handlers. The event loop owns it."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._settings = services.settings
        self._client = services.client
        self._balancer = services.balancer
        self._metrics = services.metrics

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_answer_errors_as_openai])
        app.add_routes(Generation(self._services).routes())
        app.add_routes(Fleet(self._services).routes())
        for path in profiling.PATHS:
            app.router.add_post(path, self._profile)
        app.router.add_get(MODELS, self._models)
        app.router.add_get("/metrics", self._scrape)
        return app

    async def _models(self, request: web.Request) -> web.StreamResponse:
        record = RequestRecord(new_request_id())
        headers = upstream_headers(request, record.id)
        return await pass_on(EngineCalls(self._services, MODELS, headers, record), request, None)

    async def _scrape(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": metrics.CONTENT_TYPE}
        return web.Response(body=self._metrics.render(), headers=headers)

    async def _profile(self, request: web.Request) -> web.Response:
        headers = upstream_headers(request, new_request_id())
        body = await read_body(request, MAX_PROFILE_BYTES)
        return await profiling.broadcast(
            self._client,
            self._balancer.upstreams,
            path=request.path,
            headers=headers,
            body=body,
            seconds_if_down=self._settings.timeout,
        )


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
