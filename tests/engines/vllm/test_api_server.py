"""kvconn's additions to an API server, in vLLM's own HTTP server around a stand-in for an engine.

test_rolling_restart.py drains real engines. These tests cover what is hard to provoke in one.
"""

import asyncio
import contextlib
import inspect
import logging
import socket
import time
from http import HTTPStatus

import aiohttp
import pytest

from kvconn.engines.vllm import api_server
from kvconn.engines.vllm.compat.server import wrap_http_server
from kvconn.engines.vllm.draining import SETTLE_SECONDS
from kvconn.engines.vllm.intake import REQUESTS_PER_TURN, with_paced_intake
from kvconn.net.health import PURPOSE_HEADER, RELEASE, says_draining
from kvconn.proxy.client import PROBE_HEADERS
from tests.helpers.proxy import until

pytestmark = pytest.mark.slow  # Importing vLLM's server takes seconds.

LARGE_BYTES = 32 << 20  # This is more than the kernel's buffers hold.


class Engine:
    """What kvconn uses of the engine's client in a vLLM that has no /health_generate."""

    def __init__(self):
        self.stopped_with = []
        self.stepping = asyncio.Event()
        self.requests = 0
        self.step_checks = 0
        self.health = HTTPStatus.OK
        self.address = None
        self.stop_serving = None  # A coroutine function, which ends its server as vLLM does.

    def shutdown(self, timeout=None):
        self.stopped_with.append(timeout)

    async def is_sleeping(self):
        self.step_checks += 1
        await self.stepping.wait()
        return False


@pytest.fixture
def server_class(monkeypatch):
    """Return vLLM's server with kvconn's hook, which is taken out again after the test."""
    from vllm.entrypoints.launchers.launcher import NoSignalServer

    monkeypatch.setattr(NoSignalServer, "startup", inspect.unwrap(NoSignalServer.startup))
    monkeypatch.setattr(api_server, "log_through_vllm", lambda: None)
    wrap_http_server.cache_clear()
    api_server.install()
    return NoSignalServer


def make_app(engine):
    from fastapi import FastAPI, Response

    app = FastAPI()
    app.state.engine_client = engine

    @app.get("/health")
    @app.get("/metrics")
    @app.get("/v1/models")
    async def read():
        return Response(status_code=engine.health)

    @app.get("/large")
    async def large():
        return Response(bytes(LARGE_BYTES))

    @app.post("/v1/completions")
    @app.post("/v1/responses/id/cancel")
    async def complete(waits: bool = False, hangs: bool = False):
        engine.requests += 1
        if hangs:
            await asyncio.Event().wait()
        if waits:
            await engine.stepping.wait()

    return app


@contextlib.asynccontextmanager
async def serving(server_class, engine):
    """Yield a function that sends a request to the engine and returns the status and the body."""
    import uvicorn

    config = uvicorn.Config(make_app(engine), log_config=None)
    config.load()
    server = server_class(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        task = asyncio.create_task(server.serve([listener]))

        async def stop_serving():
            server.should_exit = True
            await until(task.done)

        engine.address = listener.getsockname()
        engine.stop_serving = stop_serving
        async with asyncio.timeout(60), aiohttp.ClientSession(url) as session:

            async def call(method, path, headers=None):
                async with session.request(method, path, headers=headers) as reply:
                    return reply.status, await reply.read()

            try:
                yield call
            finally:
                server.should_exit = server.force_exit = True
                await task


def run(server_class, test):
    """Run the coroutine function `test` with an engine, and with the way to call its server."""

    async def main():
        engine = Engine()
        async with serving(server_class, engine) as call:
            await test(engine, call)

    asyncio.run(main())


async def start_request(engine, call):
    request = asyncio.create_task(call("POST", "/v1/completions?waits=true"))
    await until(lambda: engine.requests)
    return request


async def is_draining(call):
    return says_draining(*await call("GET", "/health"))


def send_sigterm(engine, timeout):
    """Do as vLLM does on that signal."""
    return asyncio.create_task(asyncio.to_thread(engine.shutdown, timeout=timeout))


def test_a_drain_waits_for_open_requests_and_refuses_only_new_work(server_class, monkeypatch):
    monkeypatch.setattr("kvconn.engines.vllm.draining.NOTICE_SECONDS", 0)

    async def test(engine, call):
        request = await start_request(engine, call)
        stopping = send_sigterm(engine, 600)
        await until(lambda: is_draining(call))
        assert says_draining(*await call("POST", "/v1/completions"))
        assert engine.requests == 1
        for allowed in [
            ("GET", "/metrics"),
            ("POST", "/v1/responses/id/cancel"),
            ("POST", "/v1/completions", {PURPOSE_HEADER: RELEASE}),
        ]:
            status, _ = await call(*allowed)
            assert status == 200
        assert not engine.stopped_with

        ended = time.monotonic()
        engine.stepping.set()
        status, _ = await request
        assert status == 200
        await stopping
        assert time.monotonic() - ended > 0.9 * SETTLE_SECONDS  # The core is asleep by then.
        (time_for_cores,) = engine.stopped_with
        assert 0 < time_for_cores < 600

    run(server_class, test)


@pytest.mark.parametrize("timeout", [0, 0.2])
def test_a_request_that_outlasts_the_drain_fails_and_does_not_hang(server_class, timeout):
    async def test(engine, call):
        request = await start_request(engine, call)
        step_check = asyncio.create_task(call("GET", "/health_generate?timeout_s=600"))
        await until(lambda: engine.step_checks)
        await send_sigterm(engine, timeout)
        assert engine.stopped_with == [0]
        for status, _ in await asyncio.gather(request, step_check):
            assert status == 500

    run(server_class, test)


async def start_large_reply(engine):
    """Return the two ends of a connection whose reply the server has written, but not yet sent."""
    reader, writer = await asyncio.open_connection(*engine.address)
    writer.write(b"GET /large HTTP/1.1\r\nHost: engine\r\n\r\n")
    await reader.readuntil(b"\r\n\r\n")
    return reader, writer


def test_a_client_that_does_not_read_cannot_keep_the_server_running(server_class):
    async def test(engine, call):
        _, writer = await start_large_reply(engine)
        with contextlib.closing(writer):
            await send_sigterm(engine, 0.2)
            engine.shutdown()  # vLLM calls it again, before it closes the server.
            await engine.stop_serving()

    run(server_class, test)


def test_a_client_that_reads_slowly_has_the_rest_of_the_drains_time(server_class, monkeypatch):
    monkeypatch.setattr("kvconn.engines.vllm.draining.NOTICE_SECONDS", 0)
    monkeypatch.setattr("kvconn.engines.vllm.draining.CLOSE_SECONDS", 0)

    async def test(engine, call):
        reader, writer = await start_large_reply(engine)
        with contextlib.closing(writer):
            await send_sigterm(engine, 600)
            engine.shutdown()
            stopping = asyncio.create_task(engine.stop_serving())
            await asyncio.wait([stopping], timeout=0.5)
            assert not stopping.done()
            assert len(await reader.read()) == LARGE_BYTES
            await stopping

    run(server_class, test)


def test_a_request_that_gets_past_a_drain_cannot_prolong_it(server_class, monkeypatch):
    monkeypatch.setattr("kvconn.engines.vllm.draining.NOTICE_SECONDS", 0)

    async def test(engine, call):
        first = await start_request(engine, call)
        stopping = send_sigterm(engine, 600)
        await until(lambda: is_draining(call))
        marked = {PURPOSE_HEADER: RELEASE}
        late = asyncio.create_task(call("POST", "/v1/completions?hangs=true", marked))
        await until(lambda: engine.requests == 2)
        engine.stepping.set()
        await until(stopping.done)
        assert [status for status, _ in await asyncio.gather(first, late)] == [200, 500]

        # Nothing reaches an engine that has stopped, since it might never answer.
        assert says_draining(*await call("POST", "/v1/completions", marked))
        assert says_draining(*await call("GET", "/health_generate"))

    run(server_class, test)


def test_only_a_proxys_probes_that_succeed_are_left_out_of_the_log(server_class, caplog):
    caplog.set_level(logging.INFO, "uvicorn.access")

    async def test(engine, call):
        for path in "/health", "/metrics", "/v1/models":
            await call("GET", path, PROBE_HEADERS)
        await call("GET", "/health")
        await call("POST", "/v1/completions", PROBE_HEADERS)
        engine.health = HTTPStatus.SERVICE_UNAVAILABLE
        await call("GET", "/health", PROBE_HEADERS)

    run(server_class, test)
    records = [record for record in caplog.records if record.name == "uvicorn.access"]
    assert [record.getMessage().partition(" - ")[2] for record in records] == [
        '"GET /v1/models HTTP/1.1" 200',
        '"GET /health HTTP/1.1" 200',
        '"POST /v1/completions HTTP/1.1" 200',
        '"GET /health HTTP/1.1" 503',
    ]


def test_a_vllm_without_a_step_check_gets_one(server_class):
    async def test(engine, call):
        status, content = await call("GET", "/health_generate?timeout_s=0.01")
        assert status == 503
        assert b"probe_timeout" in content
        engine.stepping.set()
        assert await call("GET", "/health_generate") == (200, b"")

    run(server_class, test)


def test_a_server_that_is_not_as_expected_still_serves_and_warns(server_class, monkeypatch):
    warnings = []
    monkeypatch.setattr(logging.getLogger("vllm.kvconn"), "warning", lambda *w: warnings.append(w))
    monkeypatch.delattr(Engine, "shutdown")

    async def test(engine, call):
        assert await call("GET", "/health") == (200, b"")

    run(server_class, test)
    ((text, *_),) = warnings
    assert "draining is off" in text


def test_a_health_check_overtakes_a_burst_of_requests():
    served = []

    async def app(scope, receive, send):
        served.append(scope["number"])

    async def main():
        paced = with_paced_intake(app)
        scopes = [{"method": "POST", "number": number} for number in range(1000)]
        scopes.append({"method": "GET", "number": "check"})
        await asyncio.gather(*(paced(scope, None, None) for scope in scopes))

    asyncio.run(main())
    assert served.pop(REQUESTS_PER_TURN) == "check"
    assert served == list(range(1000))
