"""The routes that generate text, whose requests can be handed off."""

from aiohttp import web

from kvconn.proxy.admission import read_body
from kvconn.proxy.bodies import CHAT, COMPLETIONS, RequestBody
from kvconn.proxy.calls import EngineCalls, Services, upstream_headers
from kvconn.proxy.client import new_request_id
from kvconn.proxy.errors import ProxyError
from kvconn.proxy.exchange import Exchange
from kvconn.proxy.record import RECORD, RequestOutcome, RequestRecord


class Generation:
    """The handlers of those routes. The event loop owns it."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._settings = services.settings
        self._metrics = services.metrics

    def routes(self) -> list[web.RouteDef]:
        return [web.post(COMPLETIONS, self._complete), web.post(CHAT, self._complete)]

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        record = RequestRecord(new_request_id())
        request[RECORD] = record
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
            headers = upstream_headers(request, record.id)
            body = await _read_completion(request, self._settings.max_body)
        except ProxyError as error:
            return error.response()  # Not raised, so that it gets an id and is counted.
        calls = EngineCalls(self._services, request.path, headers, record)
        return await Exchange(calls, request, body).complete()


async def _read_completion(request: web.Request, limit: int) -> RequestBody:
    # vLLM insists on this type too. A browser lets any web page post plain text or a form to a
    # local port, but asks the server before it posts JSON.
    if request.content_type != "application/json":
        raise ProxyError(415, "Send the header Content-Type: application/json.")
    data = await read_body(request, limit)
    return RequestBody(request.path, data)
