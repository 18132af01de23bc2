"""The routes that control engines. A call to one of them goes to every engine at once.

Profilers must start together so that their traces overlap, and a prefiller and a decoder must have
the same adapters to hand off.
"""

import asyncio
import hmac
from collections.abc import Mapping
from typing import NamedTuple

from aiohttp import web

from kvconn.proxy.admission import read_body
from kvconn.proxy.calls import Services, upstream_headers
from kvconn.proxy.client import CALL_ERRORS, describe_error, new_request_id
from kvconn.proxy.errors import ProxyError
from kvconn.proxy.upstream import Upstream

PROFILER_PATHS = ("/start_profile", "/stop_profile")
# These are served only with --control-routes. vLLM's routes for transferring weights, scaling
# experts and making checkpoints are left out, since each engine needs arguments of its own there.
POST_PATHS = (
    "/v1/load_lora_adapter",
    "/v1/unload_lora_adapter",
    "/reset_prefix_cache",
    "/reset_mm_cache",
    "/reset_encoder_cache",
    "/sleep",
    "/wake_up",
    "/release_kv_cache_memory",
    "/pause",
    "/resume",
    "/abort_requests",
    "/inference/v1/abort_requests",
    "/collective_rpc",
)
GET_PATHS = ("/is_sleeping", "/is_paused", "/server_info", "/weight_info")

KEY_HEADER = "X-Kvconn-Admin-Key"
CALL_SECONDS = 1800.0  # Writing a trace can take an engine many minutes.
MAX_BODY_BYTES = 1 << 16
MAX_ERROR_CHARACTERS = 500


class _Answer(NamedTuple):
    """How one engine answered."""

    status: int | None  # None if it did not.
    text: str  # Its reply, or why there is none.
    content_type: str = "text/plain"

    @property
    def succeeded(self) -> bool:
        return self.status is not None and 200 <= self.status < 300


class Control:
    """The handlers of those routes. The event loop owns it."""

    def __init__(self, services: Services) -> None:
        self._settings = services.settings
        self._client = services.client
        self._balancer = services.balancer

    def routes(self) -> list[web.RouteDef]:
        routes = [web.post(path, self._profile) for path in PROFILER_PATHS]
        routes += [web.post(path, self._control) for path in POST_PATHS]
        routes += [web.get(path, self._control) for path in GET_PATHS]
        return routes

    async def _profile(self, request: web.Request) -> web.Response:
        answers = await self._broadcast(request, self._authorize(request))
        for url, answer in answers.items():
            if answer.status == 404:
                hint = "it has no profiler; start vLLM with --profiler-config"
                answers[url] = answer._replace(text=hint)
        return self._report(answers)

    async def _control(self, request: web.Request) -> web.Response:
        """Answer as one engine would if all engines agree, and otherwise list their answers."""
        if not self._settings.control_routes:
            message = f"The proxy serves {request.path} only if it is given --control-routes."
            raise ProxyError(404, message)
        headers = self._authorize(request)
        headers["Content-Type"] = request.content_type  # vLLM checks it, to keep web pages out.
        answers = await self._broadcast(request, headers)
        match list(set(answers.values())):
            case [_Answer(int(status), text, content_type)]:
                return web.Response(status=status, text=text, content_type=content_type)
        return self._report(answers)

    def _authorize(self, request: web.Request) -> dict[str, str]:
        """Check the admin key, if the proxy has one, and return the headers for the engines.

        The key has a header of its own, because the engines may want their key in Authorization.
        """
        headers = upstream_headers(request, new_request_id())
        key = self._settings.admin_key
        if key is None:
            return headers
        given = request.headers.get(KEY_HEADER)
        if given is None:  # Then the bearer token is the admin key, which no engine may learn.
            _, _, given = headers.pop("Authorization", "").partition(" ")
        if not (given.isascii() and hmac.compare_digest(given.encode(), key)):
            raise ProxyError(401, f"Send the proxy's admin key in the header {KEY_HEADER}.")
        return headers

    async def _broadcast(
        self, request: web.Request, headers: Mapping[str, str]
    ) -> dict[str, _Answer]:
        """Send the request to every engine, and return their answers by URL."""
        body = await read_body(request, MAX_BODY_BYTES) if request.method == "POST" else None
        urls = list(dict.fromkeys(upstream.url for upstream in self._balancer.upstreams))
        calls = [self._call(url, request.rel_url.raw_path_qs, headers, body) for url in urls]
        # The calls go on if the client hangs up. Otherwise the engines could end up in different
        # states, and one that is still writing its trace would be taken for frozen.
        answers = await asyncio.shield(asyncio.gather(*calls))
        return dict(zip(urls, answers, strict=True))

    async def _call(
        self, url: str, path: str, headers: Mapping[str, str], body: bytes | None
    ) -> _Answer:
        upstreams = self._upstreams_at(url)
        down = any(upstream.fault for upstream in upstreams)
        for upstream in upstreams:
            upstream.control_calls += 1
        try:
            async with asyncio.timeout(self._settings.timeout if down else CALL_SECONDS):
                async with await self._client.open(url + path, headers, body) as reply:
                    text = await reply.text("utf-8", errors="replace")
                    return _Answer(reply.status, text, reply.content_type)
        except CALL_ERRORS as error:
            return _Answer(None, describe_error(error))
        finally:
            for upstream in upstreams:
                upstream.control_calls -= 1

    def _upstreams_at(self, url: str) -> list[Upstream]:
        """An engine that has both roles is two upstreams, and is called only once."""
        return [upstream for upstream in self._balancer.upstreams if upstream.url == url]

    def _report(self, answers: Mapping[str, _Answer]) -> web.Response:
        """Return a response that lists how each engine answered."""
        engines = []
        for url, answer in answers.items():
            error = answer.text[:MAX_ERROR_CHARACTERS] or f"HTTP {answer.status}"
            engine = {
                "url": url,
                "roles": [upstream.role for upstream in self._upstreams_at(url)],
                "status": answer.status,
                "error": None if answer.succeeded else error,
                "reply": answer.text if answer.succeeded else None,
            }
            engines.append(engine)
        if not answers:
            status = 503
        elif all(answer.succeeded for answer in answers.values()):
            status = 200
        else:
            status = 502
        return web.json_response({"engines": engines}, status=status)
