"""Telling an engine that is dead or frozen from one that is busy or draining."""

import asyncio
import contextlib
import time
import types

import aiohttp
import pytest
from aiohttp import web

from kvconn.net.health import DRAINING_REPLY, DRAINING_STATUS
from kvconn.net.registration import DECODE
from kvconn.proxy import ProxySettings
from kvconn.proxy.client import UpstreamReply
from kvconn.proxy.monitor import CALLS_PER_TICK, TICKS, HealthMonitor
from kvconn.proxy.pacing import WINDOW
from kvconn.proxy.upstream import Upstream
from tests.helpers.proxy import (
    COMPLETIONS,
    DONE,
    EVENT,
    SHORT_TIMEOUTS,
    FakeEngine,
    never_finishes,
    start_stream,
    until,
    waits_for,
)


class DrainingEngine(FakeEngine):
    """While `draining` is set, it refuses the `paths` as an engine does after SIGTERM."""

    def __init__(self, paths=("/health", COMPLETIONS)):
        super().__init__()
        self.draining = False
        self.refused = []
        self._paths = paths

    async def _handle(self, request):
        await self.awake.wait()
        if self.draining and request.path in self._paths:
            self.refused.append(request.path)
            return web.Response(status=DRAINING_STATUS, body=DRAINING_REPLY)
        return await super()._handle(request)


class EngineWithoutStepCheck(FakeEngine):
    async def _check_step(self, seconds):
        return web.Response(status=404)


class EngineThatStopsAccepting(EngineWithoutStepCheck):
    """While `accepting` is clear, it serves only the connections that it has served before."""

    def __init__(self):
        super().__init__()
        self.accepting = asyncio.Event()
        self.accepting.set()
        self._accepted = set()

    async def _handle(self, request):
        if request.transport not in self._accepted:
            await self.accepting.wait()
            self._accepted.add(request.transport)
        return await super()._handle(request)


async def start_engine(rig, engine, **settings):
    """Start `engine`, and a proxy whose only engine is that decoder."""
    await engine.start()
    rig.push_async_callback(engine.stop)
    await rig.start(prefillers=0, decoders=0)
    await rig.restart(decode=[engine.url], **settings)
    await rig.wait_healthy(decoders=1)
    return engine


async def start_request(rig, decoder, finish):
    """Return the task of a request that `decoder` has, and holds until `finish` is set."""
    decoder.handler = waits_for(finish)
    request = asyncio.create_task(rig.ask())
    await until(lambda: decoder.running)
    return request


async def has_state(rig, state):
    async with rig.session.get(f"{rig.url}/kvconn/engines") as reply:
        (engine,) = (await reply.json())["engines"]
    return engine["state"] == state


async def wait_for_calls(rig, count):
    async def reached():
        return await rig.metric("engine_calls") == count

    await until(reached)


@pytest.mark.parametrize("fault", ["frozen", pytest.param("frozen core", marks=pytest.mark.slow)])
async def test_a_frozen_decoder_is_used_again_once_it_thaws(rig, fault):
    (decoder,) = await rig.start(prefillers=0, **SHORT_TIMEOUTS)
    await decoder.inject(fault)
    for _ in range(2):
        async with rig.post() as reply:
            assert reply.status == 503
    # The second request was not sent to the decoder, which was silent by then.
    assert await rig.metric("engine_failures_total", cause="frozen") == 1

    await until(lambda: not decoder.running)
    decoder.awake.set()
    decoder.stepping.set()
    await rig.wait_healthy(decoders=1)
    await rig.ask()


@pytest.mark.slow
@pytest.mark.parametrize("role", ["prefiller", "decoder"])
async def test_long_work_is_never_given_up_while_the_model_steps(rig, role):
    prefiller, decoder = await rig.start(timeout=0.5, step_timeout=0.5)
    engine = prefiller if role == "prefiller" else decoder
    await until(lambda: engine.health_checks > 3)
    assert not engine.step_checks  # They would make an idle engine run its model.

    finish = asyncio.Event()
    engine.handler = waits_for(finish)
    request = asyncio.create_task(rig.ask())
    await until(lambda: engine.step_checks > 15)
    finish.set()
    reply = await request
    assert reply["ticket"]
    assert len(engine.calls) == 1


async def test_an_engine_in_a_long_step_keeps_its_request_and_gets_no_new_one(rig):
    stalled, other = await rig.start(prefillers=0, decoders=2, timeout=0.5)
    stalled.stepping.clear()
    first_request = asyncio.create_task(rig.ask())
    await rig.wait_healthy(decoders=1)

    finish = asyncio.Event()
    other.handler = waits_for(finish)
    later_requests = asyncio.gather(*(rig.ask() for _ in range(3)))
    await until(lambda: other.running == 3)
    finish.set()
    stalled.stepping.set()
    reply = await first_request
    assert reply["by"] == stalled.url
    assert await later_requests
    await rig.wait_healthy(decoders=2)


@pytest.mark.slow
async def test_an_engine_that_fails_its_checks_keeps_its_calls_while_it_sends_output(rig):
    (decoder,) = await rig.start(prefillers=0, timeout=1)
    fall_silent = asyncio.Event()

    async def trickles(request):
        response = await start_stream(request, EVENT)
        while not fall_silent.is_set():
            await response.write(EVENT)
            await asyncio.sleep(0.01)
        await asyncio.Event().wait()

    decoder.handler = trickles
    async with rig.post(stream=True) as reply:
        decoder.health_status = 503
        checks_before = decoder.health_checks
        await until(lambda: decoder.health_checks > checks_before + 20)
        assert await rig.counts("healthy") == {"prefillers": 0, "decoders": 0}
        assert decoder.running

        fall_silent.set()
        await until(lambda: decoder.hang_ups)
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()


@pytest.mark.slow
async def test_a_proxy_whose_own_loop_is_behind_gives_up_no_call(rig):
    (decoder,) = await rig.start(prefillers=0, timeout=0.2)
    finish = asyncio.Event()
    request = await start_request(rig, decoder, finish)
    checks_before = decoder.health_checks
    while decoder.health_checks < checks_before + 2:
        time.sleep(0.11)  # Every turn of the loop takes over half of the timeout.
        await asyncio.sleep(0)
    finish.set()
    await request
    assert await rig.metric("engine_failures_total") == 0


@pytest.mark.slow
async def test_an_engine_that_answers_its_checks_late_keeps_its_calls(rig):
    (decoder,) = await rig.start(prefillers=0, timeout=1)
    finish = asyncio.Event()
    request = await start_request(rig, decoder, finish)
    for _ in range(2):
        decoder.awake.clear()
        await rig.wait_healthy(decoders=0)  # Its check is late by half of the timeout.
        decoder.awake.set()
        await rig.wait_healthy(decoders=1)
    finish.set()
    await request


@pytest.mark.slow
async def test_an_engine_that_sends_output_is_healthy_however_late_its_checks_are(rig):
    (decoder,) = await rig.start(prefillers=0, timeout=2)
    resume = asyncio.Event()

    async def pauses(request):
        response = await start_stream(request, EVENT)
        await resume.wait()
        while True:
            await response.write(EVENT)
            await asyncio.sleep(0.01)

    decoder.handler = pauses
    async with rig.post(stream=True):
        decoder.awake.clear()  # It takes in no request from now on.
        await rig.wait_healthy(decoders=0)
        resume.set()
        await rig.wait_healthy(decoders=1)
        assert decoder.running


@pytest.mark.slow
async def test_a_burst_waits_for_an_engine_that_is_behind_and_is_then_served(rig):
    (decoder,) = await rig.start(prefillers=0, timeout=60)
    finish = asyncio.Event()
    decoder.handler = waits_for(finish)
    decoder.awake.clear()
    count = 3 * WINDOW
    requests = asyncio.gather(*(rig.ask() for _ in range(count)))
    await wait_for_calls(rig, count)
    await until(lambda: len(decoder.connections) >= WINDOW)
    await asyncio.sleep(0.1)
    assert len(decoder.connections) <= WINDOW + 3  # The others are the checks' and the marker's.

    decoder.awake.set()
    await until(lambda: decoder.running == count)  # Pacing does not limit the open calls.
    finish.set()
    assert len(await requests) == count


@pytest.mark.slow
async def test_a_burst_that_waits_for_a_frozen_engine_moves_to_another(rig):
    frozen, other = await rig.start(prefillers=0, decoders=2, timeout=2)
    await frozen.inject("frozen")
    replies = await asyncio.gather(*(rig.ask() for _ in range(3 * WINDOW)))
    assert {reply["by"] for reply in replies} == {other.url}
    assert await rig.metric("engine_failures_total", cause="frozen") > WINDOW


@pytest.mark.slow
async def test_a_burst_does_not_wait_for_ever_at_an_engine_that_accepts_no_connection(rig):
    decoder = await start_engine(rig, EngineThatStopsAccepting(), timeout=0.5, step_timeout=1)
    decoder.handler = never_finishes()
    first_request = asyncio.create_task(rig.ask())
    await until(lambda: decoder.step_checks)  # No further one will need a connection.
    first_request.cancel()
    decoder.handler = None
    await until(lambda: not decoder.running)
    checks_before = decoder.health_checks
    await until(lambda: decoder.health_checks > checks_before + 2)
    decoder.accepting.clear()

    async def status():
        async with rig.post() as reply:
            return reply.status

    async with asyncio.timeout(30):
        assert set(await asyncio.gather(*(status() for _ in range(WINDOW + 10)))) == {503}
    decoder.accepting.set()
    await rig.wait_healthy(decoders=1)
    await rig.ask()


@pytest.mark.parametrize(("sent", "timeouts"), [(1, 1), (2 * TICKS * CALLS_PER_TICK, 3)])
async def test_a_frozen_engine_gets_another_timeout_for_each_thousand_calls(rig, sent, timeouts):
    checks = []

    async def answer_until_all_are_sent(url):
        if upstream.pacer.waiting:
            return UpstreamReply(200, b"")
        checks.append(url)
        await asyncio.Event().wait()

    async def answer_marker(url):
        return UpstreamReply(200, b"")

    async def checks_until_given_up():
        with contextlib.suppress(TimeoutError):
            async with upstream.call():
                await asyncio.Event().wait()
        return checks.count(f"{upstream.url}/health")

    upstream = Upstream(DECODE, "http://127.0.0.1:1")
    client = types.SimpleNamespace(
        check=answer_until_all_are_sent, check_on_new_connection=answer_marker
    )
    calls = asyncio.gather(*(checks_until_given_up() for _ in range(sent)))
    monitor = HealthMonitor(upstream, client, ProxySettings(timeout=0.2))
    try:
        counts = await calls
    finally:
        monitor.stop()
    # Each check lasts for one timeout, and the next may have begun before the calls have ended.
    assert timeouts <= min(counts) <= timeouts + 1


async def test_an_engine_without_a_step_check_is_asked_only_once(rig):
    decoder = await start_engine(rig, EngineWithoutStepCheck(), timeout=0.5)
    decoder.handler = never_finishes()
    request = asyncio.create_task(rig.ask())
    await until(lambda: decoder.step_checks)
    checks_before = decoder.health_checks
    await until(lambda: decoder.health_checks > checks_before + 5)
    assert decoder.step_checks == 1
    request.cancel()


@pytest.mark.slow
async def test_a_draining_engine_keeps_its_calls_and_gets_no_new_one(rig):
    decoder = await start_engine(rig, DrainingEngine(), timeout=0.5)
    finish = asyncio.Event()
    decoder.handler = waits_for(finish, EVENT)
    stream = asyncio.create_task(rig.ask(stream=True))
    await until(lambda: decoder.running)
    decoder.draining = True
    await until(lambda: decoder.refused.count("/health") > 12)  # That is twice the timeout.
    assert await has_state(rig, "draining")
    async with rig.post() as reply:
        assert reply.status == 503
    assert COMPLETIONS not in decoder.refused
    finish.set()
    assert await stream == EVENT + DONE

    await decoder.stop()
    await until(lambda: has_state(rig, "down"))
    decoder.draining = False
    await decoder.start(decoder.port)
    await rig.wait_healthy(decoders=1)


async def test_a_draining_engine_that_freezes_is_given_up(rig):
    decoder = await start_engine(rig, DrainingEngine(), timeout=0.5)
    decoder.handler = never_finishes(EVENT)
    async with rig.post(stream=True) as reply:
        decoder.draining = True
        await until(lambda: has_state(rig, "draining"))
        await decoder.inject("frozen")
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()


async def test_a_request_that_races_with_a_drain_is_served_by_any_engine_that_is_left(rig):
    (other,) = await rig.start(prefillers=0)
    engines = [DrainingEngine(paths=[COMPLETIONS]) for _ in range(3)]
    for engine in engines:
        await engine.start()
        rig.push_async_callback(engine.stop)
        engine.draining = True
    await rig.restart(decode=[engine.url for engine in [*engines, other]])
    await rig.wait_healthy(decoders=4)
    reply = await rig.ask()
    assert reply["by"] == other.url
    assert [engine.refused for engine in engines] == [[COMPLETIONS]] * 3
    assert await rig.metric("engine_failures_total") == 0
