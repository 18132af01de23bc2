"""Starting and stopping the profilers of all engines at once, so that their traces overlap."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import TypedDict

from aiohttp import web

from kvconn.proxy.client import CALL_ERRORS, UpstreamClient, UpstreamReply, describe_error
from kvconn.proxy.upstream import Upstream

PATHS = ("/start_profile", "/stop_profile")
CALL_SECONDS = 1800.0  # Writing a trace can take an engine many minutes.
MAX_ERROR_BYTES = 500


class _EngineReport(TypedDict):
    """One engine's part of the JSON that the client gets."""

    url: str
    roles: list[str]
    status: int | None  # None if the engine did not answer.
    error: str | None


async def broadcast(
    client: UpstreamClient,
    upstreams: Sequence[Upstream],
    *,
    path: str,
    headers: Mapping[str, str],
    body: bytes,
    seconds_if_down: float,
) -> web.Response:
    """Send one of PATHS to every engine, and return a response that lists how each one answered."""

    async def call(url: str) -> _EngineReport:
        # An engine that has both roles is two upstreams, and is called only once.
        at_url = [upstream for upstream in upstreams if upstream.url == url]
        roles = [upstream.role for upstream in at_url]
        down = any(upstream.fault or upstream.silent for upstream in at_url)
        seconds = seconds_if_down if down else CALL_SECONDS
        for upstream in at_url:
            upstream.profile_calls += 1
        try:
            reply = await client.fetch(url + path, seconds, headers, body)
        except CALL_ERRORS as error:
            return _EngineReport(url=url, roles=roles, status=None, error=describe_error(error))
        finally:
            for upstream in at_url:
                upstream.profile_calls -= 1
        return _EngineReport(url=url, roles=roles, status=reply.status, error=_error_in(reply))

    urls = dict.fromkeys(upstream.url for upstream in upstreams)
    calls = asyncio.gather(*(call(url) for url in urls))
    # The calls go on if the client hangs up. Otherwise `profile_calls` would drop to 0, and an
    # engine that is still writing its trace would be taken for frozen.
    reports = await asyncio.shield(calls)

    if not reports:
        status = 503
    elif any(report["error"] for report in reports):
        status = 502
    else:
        status = 200
    return web.json_response({"engines": reports}, status=status)


def _error_in(reply: UpstreamReply) -> str | None:
    if 200 <= reply.status < 300:
        return None
    if reply.status == 404:
        return "it has no profiler; start vLLM with --profiler-config"
    return reply.content[:MAX_ERROR_BYTES].decode(errors="replace") or f"HTTP {reply.status}"
