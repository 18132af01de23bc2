"""The proxy's HTTP interface: all of its routes, and what happens around each request."""

import contextlib
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from kvconn.proxy import logs, metrics
from kvconn.proxy.admission import Admission
from kvconn.proxy.apis import APIS
from kvconn.proxy.calls import Services, checked_header
from kvconn.proxy.client import new_request_id
from kvconn.proxy.control import Control
from kvconn.proxy.errors import ProxyError
from kvconn.proxy.fleet import Fleet
from kvconn.proxy.generation import Generation
from kvconn.proxy.passthrough import Passthrough
from kvconn.proxy.record import ID_HEADER, RECORD, RequestOutcome, RequestRecord


class Routes:
    """The application, and the count of its open requests. The event loop owns it.

    Operators' routes are not subject to the limits on clients, so they work under overload.
    """

    def __init__(self, services: Services, admission: Admission) -> None:
        self._services = services
        self._admission = admission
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
            if resource in self._for_clients:
                return await self._serve_client(request, handler)
            return await _serve_operator(request, handler)
        except Exception:  # This is a bug in the proxy. aiohttp logs it, and answers 500.
            request.setdefault(_STATUS, 500)
            raise
        finally:
            self.open_requests -= 1
            status = request.get(_STATUS, logs.HUNG_UP_STATUS)
            # Probes, scrapes and announcements come every few seconds, and would bury the rest.
            is_routine = resource in self._polled and status in (200, 503)
            if self._services.settings.access_log and not is_routine:
                logs.log_request(request, status, time.monotonic() - began)

    async def _serve_client(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Serve a request within the limits, and keep its record."""
        record = RequestRecord(new_request_id())
        request[RECORD] = record
        is_generation = request.method == "POST" and request.path in APIS
        with contextlib.ExitStack() as until_sent:
            until_sent.enter_context(self._services.metrics.counting(record, is_generation))
            try:
                record.client_id = checked_header(request, ID_HEADER)
                until_sent.enter_context(self._admission.admit(request))
                response = await handler(request)
            except ProxyError as error:
                response = error.response(request.path)
            except Exception:
                record.outcome = RequestOutcome.ERROR
                raise
            # A stream has been sent by now, and its leg has set its headers and its outcome.
            if isinstance(response, web.Response):
                response.headers.update(record.response_headers())
                if record.outcome is RequestOutcome.HUNG_UP:
                    record.outcome = RequestOutcome.of_status(response.status)
            return await _send(request, response)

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


async def _serve_operator(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Serve a request for any route that is not for clients, or for none."""
    try:
        response = await handler(request)
    except ProxyError as error:
        response = error.response(request.path)
    except web.HTTPClientError as error:
        response = _response_to_unknown_route(request, error)
    return await _send(request, response)


async def _send(request: web.Request, response: web.StreamResponse) -> web.StreamResponse:
    """Send what is left of a response. aiohttp would do that too, but after the middleware."""
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        await response.write_eof()
    return response


def _response_to_unknown_route(request: web.Request, error: web.HTTPClientError) -> web.Response:
    """Give aiohttp's own 404 and 405 the format that clients parse."""
    message = f"{error.reason}. The proxy does not serve this route."
    response = ProxyError(error.status, message).response(request.path)
    if "Allow" in error.headers:
        response.headers["Allow"] = error.headers["Allow"]
    return response
