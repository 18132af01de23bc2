"""vLLM's other routes for clients. A request to one of them goes to a decoder, as it is.

The routes are listed, because one that the proxy does not know might control the engine.
"""

from aiohttp import web

from kvconn.proxy.admission import read_body, wait_for_turn
from kvconn.proxy.bodies import without_transfer_params
from kvconn.proxy.calls import EngineCalls, Services, checked_header, upstream_headers
from kvconn.proxy.exchange import pass_on
from kvconn.proxy.record import RECORD

GET_PATHS = (
    "/v1/models",
    "/version",
    "/tokenizer_info",
    "/load",
    "/health_generate",
    "/docs",
    "/openapi.json",
)
POST_PATHS = (
    "/tokenize",
    "/detokenize",
    "/v1/messages/count_tokens",
    "/v1/embeddings",
    "/v2/embed",
    "/pooling",
    "/classify",
    "/score",
    "/v1/score",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
    "/generative_scoring",
    "/v1/decisions",
    "/v1/systemone",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/completions/render",
    "/v1/chat/completions/render",
    "/v1/responses/render",
    "/v1/messages/render",
    "/cohere/v2/chat/render",
    "/v1/completions/derender",
    "/v1/chat/completions/derender",
)
# These generate without a hand-off. vLLM would take a client's transfer parameters from them.
GENERATING_PATHS = (
    "/v1/chat/completions/batch",
    "/inference/v1/generate",
    "/cohere/v2/chat",
    "/invocations",
)


class Passthrough:
    """The handler of those routes. The event loop owns it."""

    def __init__(self, services: Services) -> None:
        self._services = services

    def routes(self) -> list[web.RouteDef]:
        routes = [web.get(path, self._handle) for path in GET_PATHS]
        routes += [web.post(path, self._handle) for path in (*POST_PATHS, *GENERATING_PATHS)]
        return routes

    def preflights(self, routes: list[web.RouteDef]) -> list[web.RouteDef]:
        """Return the routes by which a browser asks whether a page may call these `routes`.

        The engines decide that, by their flag --allowed-origins.
        """
        paths = dict.fromkeys(route.path for route in routes)
        return [web.options(path, self._handle) for path in paths]

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        record = request[RECORD]
        record.id_in_answer = record.client_id
        headers = upstream_headers(request, record.id)
        body = None
        if request.method == "POST":
            # The whole header passes, since that of a form with a file names the form's boundary.
            headers["Content-Type"] = checked_header(request, "Content-Type") or ""
            body = await read_body(request, self._services.settings.max_body)
            if request.path in GENERATING_PATHS:
                body = without_transfer_params(body)
        calls = EngineCalls(self._services, request.rel_url.raw_path_qs, headers, record)
        await wait_for_turn(request)
        return await pass_on(calls, request, body)
