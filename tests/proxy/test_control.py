"""Starting and stopping the profilers of all engines."""

import asyncio

import pytest

from tests.helpers.proxy import answers, until, waits_for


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
