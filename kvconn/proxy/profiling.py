"""Starting and stopping the profilers of all engines at once."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from aiohttp import web

from kvconn.proxy.client import FAILURES, Client, cause
from kvconn.proxy.engine import Engine

PATHS = "/start_profile", "/stop_profile"
SECONDS = 1800.0


async def fan_out(
    client: Client,
    engines: Sequence[Engine],
    path: str,
    headers: Mapping[str, str],
    body: bytes,
    timeout: float,
) -> web.Response:
    """An engine that is already known to be down gets only `timeout`."""

    async def call(url: str) -> dict[str, Any]:
        same = [engine for engine in engines if engine.url == url]  # one may have both roles
        result: dict[str, Any] = {"url": url, "roles": [engine.role for engine in same]}
        seconds = timeout if any(e.fault or e.silent for e in same) else SECONDS
        for engine in same:
            engine.profiling += 1
        try:
            status, reply = await client.fetch(url + path, seconds, headers, body)
        except FAILURES as error:
            return result | {"status": None, "error": cause(error)}
        finally:
            for engine in same:
                engine.profiling -= 1
        problem = reply[:500].decode(errors="replace") or f"HTTP {status}"
        if status == 404:
            problem = "it has no profiler; start vLLM with --profiler-config"
        return result | {"status": status, "error": None if 200 <= status < 300 else problem}

    urls = dict.fromkeys(engine.url for engine in engines)
    # Shielded, or a caller who gives up would leave engines that write traces to pass for frozen.
    results = await asyncio.shield(asyncio.gather(*map(call, urls)))
    status = 502 if any(result["error"] for result in results) else 200 if results else 503
    return web.json_response({"engines": results}, status=status)
