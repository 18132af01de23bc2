"""The routes that generate text, and those that return to a response that a decoder has stored."""

from aiohttp import web

from kvconn.proxy.admission import read_body, wait_for_turn
from kvconn.proxy.answers import StoredResponseAnswers
from kvconn.proxy.apis import APIS, RESPONSES
from kvconn.proxy.bodies import RequestBody
from kvconn.proxy.calls import EngineCalls, Services, upstream_headers
from kvconn.proxy.decode import DecodeLeg
from kvconn.proxy.errors import ProxyError
from kvconn.proxy.exchange import Exchange
from kvconn.proxy.finder import is_path_segment
from kvconn.proxy.record import RECORD

ONE_RESPONSE = RESPONSES + "/{id:[^/]+}"  # aiohttp's own pattern would match no id with a brace.


class Generation:
    """The handlers of those routes. The event loop owns it."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._settings = services.settings

    def routes(self) -> list[web.RouteDef]:
        routes = [web.post(path, self._generate) for path in APIS]
        routes.append(web.get(ONE_RESPONSE, self._return_to_response, allow_head=False))
        routes.append(web.post(f"{ONE_RESPONSE}/cancel", self._return_to_response))
        return routes

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        record = request[RECORD]
        headers = upstream_headers(request, record.id)
        # vLLM insists on this type too. A browser lets any web page post plain text or a form to a
        # local port, but asks the server before it posts JSON.
        if request.content_type != "application/json":
            raise ProxyError(415, "Send the header Content-Type: application/json.")
        body = RequestBody(request.path, await read_body(request, self._settings.max_body))
        record.id_in_answer = body.id_for_answer(record.client_id)
        calls = EngineCalls(self._services, request.path, headers, record)
        await wait_for_turn(request)
        return await Exchange(calls, request, body).complete()

    async def _return_to_response(self, request: web.Request) -> web.StreamResponse:
        """Get, resume or cancel a stored response, on the decoder that has it."""
        record = request[RECORD]
        headers = upstream_headers(request, record.id)
        response_id = request.match_info["id"]
        if not is_path_segment(response_id):
            raise ProxyError(404, "No response can be read or cancelled under such an id.")
        await wait_for_turn(request)
        decoder = await self._services.finder.find_response(response_id, headers)
        calls = EngineCalls(self._services, request.rel_url.raw_path_qs, headers, record)
        leg = DecodeLeg(calls, request, StoredResponseAnswers())
        leg.only_decoder = decoder  # If none has it, any decoder can say so in vLLM's own words.
        response = await leg.try_decoders(None)
        return leg.give_up() if response is None else response
