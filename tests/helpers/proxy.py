"""Small servers that pass for vLLM and fail on demand, and a real proxy in front of them.

All of them run on the test's own event loop, and listen on loopback.
"""

import asyncio
import inspect
import json
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import NamedTuple

import aiohttp
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from kvconn.config.urls import join_host_port
from kvconn.proxy import ProxySettings
from kvconn.proxy.server import running

SECRET = b"a secret for the tests"
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
PARAMS = "kv_transfer_params"
HAND_OFF = "X-Kvconn-Hand-Off"
JSON = {"Content-Type": "application/json"}
EVENT = b'data: {"choices":[{"text":"a"}]}\n\n'
DONE = b"data: [DONE]\n\n"
ABORTED = '{"choices":[{"text":"","finish_reason":"abort"}]}'

# With these settings, the proxy gives up on a frozen engine within a few seconds.
SHORT_TIMEOUTS = {"timeout": 1, "step_timeout": 2}


async def until(condition, seconds=20):
    """Wait until `condition`, a plain function or a coroutine function, returns a true value."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)


class Call(NamedTuple):
    """A request that a FakeEngine has received."""

    path: str
    headers: Mapping[str, str]
    raw: bytes
    body: dict


class FakeEngine:
    """An HTTP server that answers as a prefiller and as a decoder, and records what it is sent.

    A test changes the answers by setting `handler` to a coroutine function of the request. If that
    returns None, the engine answers as usual.
    """

    def __init__(self):
        self.handler = None
        self.health_status = 200
        self.awake = asyncio.Event()  # While this is clear, the whole server is frozen.
        self.awake.set()
        self.stepping = asyncio.Event()  # While this is clear, only the model is frozen.
        self.stepping.set()
        # As they are here, these two are those of a released engine.
        self.address = None
        self.description = {}
        self.metrics = ""

        self.calls = []  # All but health checks, questions and releases.
        self.questions = []  # The headers of each request for its description.
        self.released = []  # The tickets and calls that came in requests that vLLM would reject.
        self.running = 0
        self.hang_ups = 0
        self.health_checks = 0
        self.step_checks = 0

    async def start(self, port=0, host="127.0.0.1"):
        server = web.Server(self._handle, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port, backlog=1024).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://{join_host_port(host, self.port)}"

    async def stop(self):
        await self._runner.cleanup()

    async def stop_listening(self):
        for site in self._runner.sites:
            await site.stop()

    @property
    def connections(self):
        return self._runner.server.connections

    def upgrade(self):
        """Let the engine take legs at once, in both roles."""
        self.address = f"the address of {self.url}"
        self.description = {"kvconn_at_once": True}

    async def inject(self, fault):
        """Make the engine fail from now on, in the way that `fault` names."""
        if fault == "dead":
            await self.stop()
        elif fault == "frozen":
            self.awake.clear()
        elif fault == "frozen core":
            self.stepping.clear()
        else:
            handlers = {
                "500": answers(500),
                "503": answers(503),
                "redirect": answers(307, Location=self.url),
                "drops": drops_connection,
                "headers only": _drops_in_first_event,
                "aborts": answers(200, ABORTED),
                "abort event": streams(f"data: {ABORTED}\n\n".encode(), DONE),
                "error event": streams(error_event(500), DONE),
            }
            self.handler = handlers[fault]

    async def _handle(self, request):
        await self.awake.wait()
        if request.path == "/health":
            self.health_checks += 1
            return web.Response(status=self.health_status)
        if request.path == "/health_generate":
            self.step_checks += 1
            return await self._check_step(float(request.query["timeout_s"]))
        if request.path == "/metrics":
            return web.Response(text=self.metrics)

        raw = await request.content.read()
        body = json.loads(raw or "{}")
        if "kvconn_describe" in body.get(PARAMS, {}):
            self.questions.append(request.headers)
            return web.json_response({PARAMS: self.description or None})
        if body.get("use_beam_search") and body.get("stream"):
            self.released.append(body[PARAMS].get("kvconn_ticket") or body[PARAMS]["kvconn_call"])
            return web.Response(status=400)
        self.calls.append(Call(path=request.path, headers=request.headers, raw=raw, body=body))
        self.running += 1
        try:
            await self.stepping.wait()
            return await self._answer(request, body)
        except asyncio.CancelledError:
            self.hang_ups += 1
            raise
        finally:
            self.running -= 1

    async def _check_step(self, seconds):
        try:
            await asyncio.wait_for(self.stepping.wait(), seconds)
        except TimeoutError:
            return web.json_response({"reason": "probe_timeout"}, status=503)
        if self.running:
            return web.Response()
        return web.json_response({"reason": "probe_failed"}, status=503)  # As an idle vLLM may.

    async def _answer(self, request, body):
        if self.handler:
            response = await self.handler(request)
            if response is not None:
                return response
        if body.get(PARAMS, {}).get("do_remote_decode"):
            ticket = f"{self.url} {len(self.calls)}"
            params = {"do_remote_prefill": True, "kvconn_ticket": ticket}
            if self.address:
                params["kvconn_prefiller"] = self.address
            return web.json_response({PARAMS: params})
        if body.get("stream"):
            return await start_stream(request, EVENT, DONE)
        return web.json_response({"by": self.url, "ticket": PARAMS in body})


def error_event(status):
    return b'data: {"error": {"message": "the core died", "code": %d}}\n\n' % status


def named_event(name, **fields):
    """Return an event as vLLM sends them for responses and messages."""
    data = json.dumps({"type": name, **fields}, separators=(",", ":"))
    return f"event: {name}\ndata: {data}\n\n".encode()


async def start_stream(request, *writes):
    """Begin an event stream with `writes`, each in a packet of its own, and return the response."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    await response.prepare(request)
    for data in writes:
        await response.write(data)
        await asyncio.sleep(0.01)
    return response


def answers(status, text="its own words", **headers):
    """Return a handler that gives every request this answer."""

    async def handler(request):
        return web.Response(status=status, text=text, headers=headers)

    return handler


def streams(*writes):
    """Return a handler that gives every request a stream of `writes`."""

    async def handler(request):
        return await start_stream(request, *writes)

    return handler


def waits_for(event, *first_writes):
    """Return a handler that holds its answer until `event` is set.

    With `first_writes`, it streams those at once, and holds only the end of the stream.
    """

    async def handler(request):
        if not first_writes:
            await event.wait()
            return None
        response = await start_stream(request, *first_writes)
        await event.wait()
        await response.write(DONE)
        return response

    return handler


def never_finishes(*first_writes):
    """Return a handler like that of `waits_for`, whose event never comes."""
    return waits_for(asyncio.Event(), *first_writes)


async def drops_connection(request):
    request.transport.abort()
    return web.Response()


async def _drops_in_first_event(request):
    await start_stream(request, b"data: {")
    return await drops_connection(request)


class ProxyRig(AsyncExitStack):
    """A proxy, its fake engines and a client. Leaving the `async with` stops them all."""

    async def new_engine(self):
        """Start an engine that the proxy does not know."""
        engine = FakeEngine()
        await engine.start()
        self.push_async_callback(engine.stop)
        return engine

    async def start(self, *, prefillers=1, decoders=1, **settings):
        """Start the engines and the proxy, and return the engines, prefillers first."""
        engines = [await self.new_engine() for _ in range(prefillers + decoders)]
        urls = [engine.url for engine in engines]
        self.settings = ProxySettings(
            port=0, prefill=urls[:prefillers], decode=urls[prefillers:], secret=SECRET
        )
        self._proxy = await self.enter_async_context(AsyncExitStack())
        await self.restart(**settings)
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self.session = await self.enter_async_context(session)
        await self.wait_healthy(prefillers=prefillers, decoders=decoders)
        return engines

    async def start_at_once(self, **options):
        """Start as `start` does, and send requests until every engine gets its legs at once.

        Of engines that are equally busy, the proxy will then choose the first in each role.
        """
        engines = await self.start(**options)
        for engine in engines:
            engine.upgrade()
        ways = []
        while ways[-len(engines) :] != ["at-once"] * len(engines):
            for _ in range(max(len(self.settings.prefill) * len(self.settings.decode), 1)):
                ways.append(await self.way())
                await self.wait_idle()
        await self.wait_for_releases()
        for engine in engines:
            engine.calls.clear()
            engine.released.clear()
        return engines

    async def restart(self, **settings):
        """Stop the proxy, and start a new one on the same port with these settings changed."""
        await self._proxy.aclose()
        self.settings = self.settings._replace(**settings)
        self.url = await self._proxy.enter_async_context(running(self.settings))
        _, _, port = self.url.rpartition(":")
        self.settings = self.settings._replace(port=int(port))

    async def counts(self, kind):
        """Return how many prefillers and decoders /health lists as "healthy", or as "known"."""
        async with self.session.get(f"{self.url}/health") as reply:
            health = await reply.json()
        return {role: counts[kind] for role, counts in health.items()}

    async def wait_healthy(self, *, prefillers=0, decoders=0):
        await self._wait_for_counts("healthy", prefillers, decoders)

    async def wait_known(self, *, prefillers=0, decoders=0):
        await self._wait_for_counts("known", prefillers, decoders)

    def post(self, path=COMPLETIONS, headers=None, **fields):
        body = {"model": "m", "prompt": "Hello", **fields}
        return self.session.post(self.url + path, json=body, headers=headers)

    def post_bytes(self, body, headers=JSON):
        return self.session.post(self.url + COMPLETIONS, data=body, headers=headers)

    async def post_by_socket(self, body, length):
        """Send a completion that declares `length` bytes. Return the socket's reader and writer."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.settings.port)
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: h\r\n")
        writer.write(b"Content-Length: %d\r\nContent-Type: application/json\r\n\r\n" % length)
        writer.write(body)
        return reader, writer

    async def ask(self, path=COMPLETIONS, headers=None, **fields):
        """Send a request that must succeed, and return its JSON, or the bytes of its stream."""
        async with self.post(path, headers, **fields) as reply:
            assert reply.status == 200, await reply.text()
            if fields.get("stream"):
                return await reply.read()
            return await reply.json()

    async def way(self, path=COMPLETIONS, headers=None, **fields):
        """Send a request that must succeed, and return the way that it went."""
        async with self.post(path, headers, **fields) as reply:
            assert reply.status == 200, await reply.text()
            await reply.read()
            return reply.headers[HAND_OFF]

    async def wait_idle(self):
        """Wait until the proxy has no request and no open call."""

        async def idle():
            return await self.metric("in_flight") == await self.metric("engine_calls") == 0

        await until(idle)

    async def wait_for_releases(self):
        """Give a release that the proxy has just started the time to arrive."""
        await asyncio.sleep(0.05)

    async def metric(self, name, **labels):
        """Return the sum of the proxy's series of this name that have these labels."""
        async with self.session.get(f"{self.url}/metrics") as reply:
            families = text_string_to_metric_families(await reply.text())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"kvconn_proxy_{name}" and labels.items() <= sample.labels.items()
        )

    async def _wait_for_counts(self, kind, prefillers, decoders):
        async def reached():
            return await self.counts(kind) == {"prefillers": prefillers, "decoders": decoders}

        await until(reached)
