"""Telling an engine that is dead or frozen from one that is busy."""

import asyncio

import aiohttp
import pytest

from tests.helpers.proxy import EVENT, SHORT_TIMEOUTS, start_stream, until, waits_for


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
