"""The routes that generate text, and those that return to a response that a decoder has stored."""

from aiohttp import web

from kvconn.proxy.admission import read_body
from kvconn.proxy.answers import StoredResponseAnswers
from kvconn.proxy.apis import APIS, RESPONSES
from kvconn.proxy.bodies import RequestBody
from kvconn.proxy.calls import EngineCalls, Services, checked_header, upstream_headers
from kvconn.proxy.client import new_request_id
from kvconn.proxy.decode import DecodeLeg
from kvconn.proxy.errors import ProxyError
from kvconn.proxy.exchange import Exchange
from kvconn.proxy.record import ID_HEADER, RECORD, RequestOutcome, RequestRecord


class Generation:
    """The handlers of those routes. The event loop owns it."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._settings = services.settings
        self._metrics = services.metrics

    def routes(self) -> list[web.RouteDef]:
        routes = [web.post(path, self._generate) for path in APIS]
        routes.append(web.get(RESPONSES + "/{id}", self._return_to_response, allow_head=False))
        routes.append(web.post(RESPONSES + "/{id}/cancel", self._return_to_response))
        return routes

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        record = _start_record(request)
        self._metrics.in_flight.inc()
        try:
            return _finish_record(record, await self._run_exchange(request, record))
        except ProxyError as error:  # It is not raised, so that it gets an id and is counted.
            return _finish_record(record, error.response(request.path))
        finally:
            self._metrics.in_flight.dec()
            self._metrics.count_request(record)

    async def _run_exchange(
        self, request: web.Request, record: RequestRecord
    ) -> web.StreamResponse:
        record.client_id = checked_header(request, ID_HEADER)
        headers = upstream_headers(request, record.id)
        # vLLM insists on this type too. A browser lets any web page post plain text or a form to a
        # local port, but asks the server before it posts JSON.
        if request.content_type != "application/json":
            raise ProxyError(415, "Send the header Content-Type: application/json.")
        body = RequestBody(request.path, await read_body(request, self._settings.max_body))
        record.id_in_answer = body.id_for_answer(record.client_id)
        calls = EngineCalls(self._services, request.path, headers, record)
        return await Exchange(calls, request, body).complete()

    async def _return_to_response(self, request: web.Request) -> web.StreamResponse:
        """Get, resume or cancel a stored response, on the decoder that has it."""
        record = _start_record(request)
        try:
            record.client_id = checked_header(request, ID_HEADER)
            headers = upstream_headers(request, record.id)
            decoder = await self._services.finder.find_response(request.match_info["id"], headers)
        except ProxyError as error:
            return _finish_record(record, error.response(request.path))
        calls = EngineCalls(self._services, request.rel_url.raw_path_qs, headers, record)
        leg = DecodeLeg(calls, request, StoredResponseAnswers())
        leg.only_decoder = decoder  # If none has it, any decoder can say so in vLLM's own words.
        response = await leg.try_decoders(None)
        return _finish_record(record, leg.give_up() if response is None else response)


def _start_record(request: web.Request) -> RequestRecord:
    record = RequestRecord(new_request_id())
    request[RECORD] = record
    return record


def _finish_record(record: RequestRecord, response: web.StreamResponse) -> web.StreamResponse:
    # A stream has been sent by now, and its leg has set its headers and its outcome.
    if isinstance(response, web.Response):
        response.headers.update(record.response_headers())
        if record.outcome is RequestOutcome.HUNG_UP:
            record.outcome = RequestOutcome.of_status(response.status)
    return response
