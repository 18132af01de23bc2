"""The routes that control all engines: profilers, adapters and the rest, and their key."""

import asyncio

import pytest
from aiohttp import web

from tests.helpers.proxy import answers, until, waits_for

KEY = "X-Kvconn-Admin-Key"


@pytest.mark.slow
async def test_every_engine_is_called_at_once_and_may_then_freeze(rig):
    engines = await rig.start(prefillers=2, decoders=2, timeout=0.5, step_timeout=0.5)
    finish = asyncio.Event()
    for engine in engines:
        engine.handler = waits_for(finish)
    stop_profile = asyncio.create_task(rig.ask("/stop_profile", {"Authorization": "Bearer key"}))
    await until(lambda: all(engine.running for engine in engines))
    assert {engine.calls[0].headers["Authorization"] for engine in engines} == {"Bearer key"}

    # Writing a trace freezes an engine, and a request that waits meanwhile must not be given up.
    completion = asyncio.create_task(rig.ask(echo=True))
    await until(lambda: sum(engine.running for engine in engines) == 5)
    for engine in engines:
        engine.awake.clear()
    await asyncio.sleep(2)
    assert not completion.done()
    assert not stop_profile.done()

    for engine in engines:
        engine.awake.set()
    finish.set()
    await completion
    reports = (await stop_profile)["engines"]
    assert [report["url"] for report in reports] == [engine.url for engine in engines]
    assert [report["status"] for report in reports] == [200, 200, 200, 200]


async def test_each_engines_failure_is_reported(rig):
    engines = await rig.start(prefillers=2, decoders=2)
    engines[0].handler = answers(404)
    await engines[3].stop()
    async with rig.session.post(f"{rig.url}/start_profile") as reply:
        reports = (await reply.json())["engines"]
    assert reply.status == 502
    assert [report["status"] for report in reports] == [404, 200, 200, None]
    assert "--profiler-config" in reports[0]["error"]
    assert "refused" in reports[3]["error"]


async def test_control_routes_are_served_only_on_request(rig):
    engines = await rig.start()
    for method, path in ("POST", "/v1/load_lora_adapter"), ("GET", "/server_info"):
        async with rig.session.request(method, rig.url + path) as reply:
            assert reply.status == 404
            assert "--control-routes" in await reply.text()
    assert not any(engine.calls for engine in engines)


async def test_engines_that_agree_answer_as_one(rig):
    engines = await rig.start(prefillers=2, decoders=2, control_routes=True)
    for status in 200, 400:
        for engine in engines:
            engine.handler = answers(status, "the same words")
        async with rig.post("/v1/load_lora_adapter", lora_name="a") as reply:
            assert reply.status == status
            assert await reply.text() == "the same words"
    for engine in engines:
        assert [call.body["lora_name"] for call in engine.calls] == ["a", "a"]


async def test_engines_that_differ_are_listed(rig):
    prefiller, decoder = await rig.start(control_routes=True)

    async def echo_query(request):
        return web.Response(text=request.query["level"])

    prefiller.handler = echo_query
    decoder.handler = answers(400, "no")
    async with rig.post("/sleep?level=2%263") as reply:
        first, second = (await reply.json())["engines"]
    assert reply.status == 502
    assert first["reply"] == "2&3"
    assert second["error"] == "no"


@pytest.mark.parametrize("path", ["/start_profile", "/v1/unload_lora_adapter"])
async def test_the_admin_key_guards_control_and_not_clients(rig, path):
    engines = await rig.start(control_routes=True, admin_key=b"the admin's key!")
    for headers in {}, {KEY: "the admin's key"}, {KEY: "é"}, {"Authorization": "Bearer other"}:
        async with rig.post(path, headers) as reply:
            assert reply.status == 401
    assert not any(engine.calls for engine in engines)

    await rig.ask(path, {KEY: "the admin's key!", "Authorization": "Bearer the engines' key"})
    assert engines[0].calls[0].headers["Authorization"] == "Bearer the engines' key"
    assert KEY not in engines[0].calls[0].headers
    await rig.ask(path, {"Authorization": "Bearer the admin's key!"})
    assert "Authorization" not in engines[0].calls[1].headers
    await rig.ask()
