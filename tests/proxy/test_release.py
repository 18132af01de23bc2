"""A prefiller gets its blocks back whenever no decoder takes the ticket."""

import asyncio

import aiohttp
import pytest

from tests.helpers.proxy import (
    COMPLETIONS,
    DONE,
    EVENT,
    MESSAGES,
    RESPONSES,
    SHORT_TIMEOUTS,
    error_event,
    never_finishes,
    streams,
    until,
    waits_for,
)


async def test_a_prefiller_that_thaws_gets_a_release(rig):
    prefiller, _ = await rig.start(**SHORT_TIMEOUTS)
    prefiller.awake.clear()
    reply = await rig.ask()
    assert not reply["ticket"]
    prefiller.awake.set()
    await until(lambda: prefiller.released)


async def test_no_decoder_releases_the_ticket_and_one_that_returns_serves_at_once(rig):
    prefiller, decoder = await rig.start()

    async def stops_the_decoder(request):
        await decoder.stop()

    prefiller.handler = stops_the_decoder
    for _ in range(2):
        async with rig.post() as reply:
            answer = await reply.json()
        assert reply.status == 503
        assert answer["error"]["code"] == 503
    await until(lambda: prefiller.released == [f"{prefiller.url} 1"])

    async with rig.session.get(f"{rig.url}/health") as reply:
        health = await reply.json()
    assert reply.status == 503
    assert health["decoders"] == {"healthy": 0, "known": 1}
    assert len(prefiller.calls) == 1  # With no healthy decoder, the second request got no prefill.
    assert await rig.metric("engine_healthy") == 1
    assert await rig.metric("requests_total", outcome="no_decoder") == 2

    await decoder.start(decoder.port)
    await rig.ask()


async def test_an_error_event_passes_and_releases_a_ticket_that_was_not_taken(rig):
    prefiller, decoder = await rig.start()
    decoder.handler = streams(error_event(400), DONE)
    assert await rig.ask(stream=True) == error_event(400) + DONE
    await until(lambda: prefiller.released)

    decoder.handler = streams(EVENT + error_event(500), DONE)
    assert await rig.ask(stream=True) == EVENT + error_event(500) + DONE
    assert len(decoder.calls) == 2
    assert await rig.metric("requests_total", outcome="error") == 1


@pytest.mark.parametrize("path", [COMPLETIONS, RESPONSES, MESSAGES])
async def test_a_hang_up_during_the_prefill_releases_it_through_a_tiny_one(rig, path):
    prefiller, decoder = await rig.start()
    prefiller.handler = never_finishes()
    request = asyncio.create_task(rig.ask(path, headers={"Authorization": "k"}))
    await until(lambda: prefiller.running)
    prefiller.handler = None
    request.cancel()
    await until(lambda: prefiller.hang_ups and prefiller.released)

    whole, tiny = prefiller.calls
    assert tiny.headers["X-Request-Id"] == whole.headers["X-Request-Id"]
    assert tiny.body.get("request_id") == whole.body.get("request_id")
    assert tiny.path == path
    assert tiny.headers["Authorization"] == "k"
    assert not decoder.calls
    assert await rig.metric("requests_total", outcome="hung_up") == 1


@pytest.mark.parametrize(
    ("sent", "releases"),
    [
        pytest.param([], 1, id="nothing"),
        pytest.param([b": keep-alive\n\n"], 1, id="comment"),
        pytest.param([EVENT], 0, id="output"),
    ],
)
async def test_a_hang_up_at_the_decoder_releases_the_ticket_until_there_is_output(
    rig, sent, releases
):
    prefiller, decoder = await rig.start()
    decoder.handler = never_finishes(*sent)
    request = asyncio.ensure_future(rig.post(stream=True))
    await until(lambda: decoder.running)
    if sent:
        reply = await request
        reply.close()
    request.cancel()
    await until(lambda: decoder.hang_ups)

    assert await rig.counts("healthy") == {"prefillers": 1, "decoders": 1}
    assert await rig.metric("engine_calls") == 0
    await rig.restart()  # Stopping waits for the releases that are under way.
    assert len(prefiller.released) == releases


@pytest.mark.slow
async def test_stopping_lets_short_requests_end_and_releases_the_tickets_of_others(rig):
    prefiller, quick_decoder, stuck_decoder = await rig.start(decoders=2)
    finish = asyncio.Event()
    quick_decoder.handler = waits_for(finish)
    stuck_decoder.handler = never_finishes()
    short_request = asyncio.create_task(rig.ask())
    await until(lambda: quick_decoder.running)
    long_request = asyncio.create_task(rig.ask())
    await until(lambda: stuck_decoder.running)

    asyncio.get_running_loop().call_later(0.3, finish.set)
    await rig.restart()
    reply = await short_request
    assert reply["ticket"]
    assert prefiller.released == [f"{prefiller.url} 2"]
    with pytest.raises(aiohttp.ClientError):
        await long_request
