"""Small servers that pass for vLLM and fail on demand, and a proxy in front of them."""

import asyncio
import json
import time
from contextlib import AsyncExitStack
from typing import NamedTuple

import aiohttp
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from kvconn.proxy import ProxySettings
from kvconn.proxy.server import running

SECRET = b"a secret for the tests"
JSON = {"Content-Type": "application/json"}
EVENT, DONE = b'data: {"choices":[{"text":"a"}]}\n\n', b"data: [DONE]\n\n"
PARAMS = "kv_transfer_params"


async def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (await value if asyncio.iscoroutine(value := condition()) else value):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)


class Call(NamedTuple):
    path: str
    headers: dict
    raw: bytes
    body: dict


class Fake:
    """`act`, if set, answers a request in its place, or returns None to let it."""

    def __init__(self):
        self.calls, self.rejected, self.act = [], [], None
        self.running = self.hung_up = self.checks = self.step_checks = 0
        self.health = 200
        self.awake, self.stepping = asyncio.Event(), asyncio.Event()
        self.awake.set()
        self.stepping.set()

    async def start(self, port=0):
        server = web.Server(self._handle, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", port, backlog=1024).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    @property
    def connections(self):
        return self._runner.server.connections

    async def stop(self):
        await self._runner.cleanup()

    async def _handle(self, request):
        await self.awake.wait()
        if request.path == "/health":
            self.checks += 1
            return web.Response(status=self.health)
        if request.path == "/health_generate":
            self.step_checks += 1
            try:
                await asyncio.wait_for(self.stepping.wait(), float(request.query["timeout_s"]))
            except TimeoutError:
                return web.json_response({"reason": "probe_timeout"}, status=503)
            if self.running:
                return web.Response()
            return web.json_response({"reason": "probe_failed"}, status=503)
        raw = await request.content.read()
        body = json.loads(raw or "{}")
        if body.get("use_beam_search") and body.get("stream"):
            self.rejected.append(body[PARAMS]["kvconn_ticket"])
            return web.Response(status=400)
        self.calls.append(Call(request.path, request.headers, raw, body))
        self.running += 1
        try:
            await self.stepping.wait()
            response = await self.act(request) if self.act else None
            return await self._answer(request, body) if response is None else response
        except asyncio.CancelledError:
            self.hung_up += 1
            raise
        finally:
            self.running -= 1

    async def _answer(self, request, body):
        if body.get(PARAMS, {}).get("do_remote_decode"):
            ticket = f"{self.url} {len(self.calls)}"
            return web.json_response({PARAMS: {"do_remote_prefill": True, "kvconn_ticket": ticket}})
        if body.get("stream"):
            return await stream(request, EVENT, DONE)
        return web.json_response({"by": self.url, "ticket": PARAMS in body})


async def stream(request, *pieces):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    await response.prepare(request)
    for piece in pieces:
        await response.write(piece)
        await asyncio.sleep(0.01)
    return response


def answers(status, text="its own words", **headers):
    async def act(_):
        return web.Response(status=status, text=text, headers=headers)

    return act


def waits(gate, *before):
    """Holds the answer, or a stream's end after the pieces `before`, until `gate` is set."""

    async def act(request):
        response = await stream(request, *before) if before else None
        await gate.wait()
        if before:
            await response.write(DONE)
        return response

    return act


async def drops(request):
    request.transport.abort()
    return web.Response()


class Site(AsyncExitStack):
    async def engine(self):
        fake = await Fake().start()
        self.push_async_callback(fake.stop)
        return fake

    async def start(self, prefillers=1, decoders=1, **settings):
        """Returns the engines."""
        engines = [await self.engine() for _ in range(prefillers + decoders)]
        urls = [engine.url for engine in engines]
        self.settings = ProxySettings("127.0.0.1", 0, urls[:prefillers], urls[prefillers:], SECRET)
        self._proxy = await self.enter_async_context(AsyncExitStack())
        await self.restart(**settings)
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self.session = await self.enter_async_context(session)
        await self.wait_healthy(prefillers, decoders)
        return engines

    async def restart(self, **settings):
        await self._proxy.aclose()
        self.settings = self.settings._replace(**settings)
        self.url = await self._proxy.enter_async_context(running(self.settings))
        self.settings = self.settings._replace(port=int(self.url.rpartition(":")[2]))

    async def counts(self, kind):
        async with self.session.get(f"{self.url}/health") as reply:
            return tuple(count[kind] for count in (await reply.json()).values())

    async def wait_healthy(self, *counts, kind="healthy"):
        async def reached():
            return await self.counts(kind) == counts

        await until(reached)

    def post(self, path="/v1/completions", headers=None, **fields):
        body = {"model": "m", "prompt": "Hello"} | fields
        return self.session.post(self.url + path, json=body, headers=headers)

    async def ask(self, *args, **fields):
        async with self.post(*args, **fields) as reply:
            assert reply.status == 200, await reply.text()
            return await reply.read() if fields.get("stream") else await reply.json()

    async def metric(self, name, **labels):
        async with self.session.get(f"{self.url}/metrics") as reply:
            families = text_string_to_metric_families(await reply.text())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"kvconn_proxy_{name}" and labels.items() <= sample.labels.items()
        )
