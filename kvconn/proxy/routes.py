"""The proxy's HTTP interface: all of its routes, and what happens around each request."""

import contextlib
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from kvconn.proxy import logs, metrics
from kvconn.proxy.admission import Admission
from kvconn.proxy.calls import Services
from kvconn.proxy.control import Control
from kvconn.proxy.errors import ProxyError
from kvconn.proxy.fleet import Fleet
from kvconn.proxy.generation import Generation
from kvconn.proxy.passthrough import Passthrough


class Routes:
    """The application, and the count of its open requests. The event loop owns it.

    Operators' routes are not subject to the limits on clients, so they work under overload.
    """

    def __init__(self, services: Services) -> None:
        self._services = services
        self._admission = Admission(services.settings, services.metrics)
        self.open_requests = 0

        self.application = web.Application(middlewares=[self._serve])
        self.application.on_response_prepare.append(self._before_headers)
        add = self.application.add_routes
        passthrough = Passthrough(services)
        routes = [*Generation(services).routes(), *passthrough.routes()]
        client_routes = add([*routes, *passthrough.preflights(routes)])
        polled_routes = add([*Fleet(services).routes(), web.get("/metrics", self._scrape)])
        add(Control(services).routes())
        # The route for HEAD comes with the one for GET, and shares its resource.
        self._for_clients = {route.resource for route in client_routes}
        self._polled = {route.resource for route in polled_routes}

    @web.middleware
    async def _serve(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Answer a request and log it. It counts as open until its response has been sent."""
        began = time.monotonic()
        resource = request.match_info.route.resource
        self.open_requests += 1
        try:
            with contextlib.ExitStack() as admitted:
                try:
                    if resource in self._for_clients:
                        admitted.enter_context(self._admission.admit(request))
                    response = await handler(request)
                except ProxyError as error:
                    response = error.response(request.path)
                except web.HTTPClientError as error:
                    response = _response_to_unknown_route(request, error)
                await _send(request, response)
                return response
        finally:
            self.open_requests -= 1
            status = request.get(_STATUS, logs.HUNG_UP_STATUS)
            # Probes, scrapes and announcements come every few seconds, and would bury the rest.
            is_routine = resource in self._polled and status in (200, 503)
            if self._services.settings.access_log and not is_routine:
                logs.log_request(request, status, time.monotonic() - began)

    async def _before_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """Note a response's status, and send its client elsewhere if the proxy is stopping."""
        request[_STATUS] = response.status
        if self._services.stopping.is_set():
            response.force_close()
            response.headers["Connection"] = "close"

    async def _scrape(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": metrics.CONTENT_TYPE}
        return web.Response(body=self._services.metrics.render(), headers=headers)


_STATUS = web.RequestKey("status", int)  # It is set once the response's headers are sent.


async def _send(request: web.Request, response: web.StreamResponse) -> None:
    """Send what is left of a response. aiohttp would do that too, but after the middleware."""
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        await response.write_eof()


def _response_to_unknown_route(request: web.Request, error: web.HTTPClientError) -> web.Response:
    """Give aiohttp's own 404 and 405 the format that clients parse."""
    message = f"{error.reason}. The proxy does not serve this route."
    response = ProxyError(error.status, message).response(request.path)
    if "Allow" in error.headers:
        response.headers["Allow"] = error.headers["Allow"]
    return response
