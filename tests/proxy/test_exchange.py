"""What a client gets when engines die, answer with errors or freeze, or when it reads slowly."""

import asyncio
import json

import pytest

from tests.helpers.proxy import (
    ABORTED,
    DONE,
    EVENT,
    PARAMS,
    SHORT_TIMEOUTS,
    answers,
    drops_connection,
    start_stream,
    until,
)

FAULTS = [
    "dead",
    pytest.param("frozen", marks=pytest.mark.slow),
    pytest.param("frozen core", marks=pytest.mark.slow),
    "500",
    "redirect",
    "drops",
    "headers only",
    "aborts",
]


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_failed_prefiller_is_passed_over(rig, fault):
    first, second, decoder = await rig.start(prefillers=2, **SHORT_TIMEOUTS)
    await first.inject(fault)
    reply = await rig.ask()
    assert reply["ticket"]
    assert len(second.calls) == 1

    await second.inject(fault)
    assert await rig.ask() == {"by": decoder.url, "ticket": False}


@pytest.mark.parametrize("fault", [*FAULTS, "error event", "abort event"])
async def test_a_failed_decoder_is_passed_over(rig, fault):
    prefiller, first, second = await rig.start(decoders=2, **SHORT_TIMEOUTS)
    await first.inject(fault)
    assert await rig.ask(stream=True) == EVENT + DONE
    assert PARAMS in second.calls[0].body
    assert len(prefiller.calls) == 1
    assert await rig.metric("engine_failures_total", role="decode") == 1


async def test_a_decoders_4xx_passes_unchanged_and_is_not_retried(rig):
    engines = await rig.start(prefillers=2, decoders=2)
    for decoder in engines[2:]:
        decoder.handler = answers(401, **{"WWW-Authenticate": "Bearer"})
    async with rig.post(stream=True) as reply:
        assert reply.status == 401
        assert await reply.text() == "its own words"
        assert reply.content_type == "text/plain"
        assert reply.headers["WWW-Authenticate"] == "Bearer"
        assert reply.headers["X-Request-Id"] == engines[0].calls[0].headers["X-Request-Id"]

    assert [len(engine.calls) for engine in engines] == [1, 0, 1, 0]
    await until(lambda: engines[0].released)


async def test_a_request_that_fails_wherever_it_goes_spares_most_engines(rig):
    engines = await rig.start(prefillers=4, decoders=4)
    for engine in engines:
        engine.handler = answers(500)
    async with rig.post() as reply:
        assert reply.status == 500
    assert sum(len(prefiller.calls) for prefiller in engines[:4]) == 2
    assert sum(len(decoder.calls) for decoder in engines[4:]) == 2


async def test_an_engine_that_answers_5xx_is_avoided_unless_the_request_was_at_fault(rig):
    first, second = await rig.start(prefillers=0, decoders=2)

    # Both fail, so the request is to blame, and both are used again.
    first.handler = answers(500)
    second.handler = answers(500)
    async with rig.post() as reply:
        assert reply.status == 500
        assert await reply.text() == "its own words"
    first.handler = None
    second.handler = None
    replies = [await rig.ask() for _ in range(2)]
    assert {reply["by"] for reply in replies} == {first.url, second.url}

    # Only one fails, so it is to blame, and it is tried only once.
    first.handler = answers(500)
    calls_before = len(first.calls)
    for _ in range(4):
        await rig.ask()
    assert len(first.calls) == calls_before + 1


async def test_after_a_failed_load_the_only_decoder_computes_the_prompt(rig):
    prefiller, decoder = await rig.start()

    async def fails_to_load(request):
        if PARAMS in decoder.calls[-1].body:
            return await answers(500)(request)
        return None

    decoder.handler = fails_to_load
    reply = await rig.ask()
    assert not reply["ticket"]
    await until(lambda: prefiller.released)


@pytest.mark.parametrize("text", ["not JSON", "[]", '{"kv_transfer_params": null}'])
async def test_a_prefiller_that_gives_no_ticket_is_logged_once(rig, text, caplog):
    prefiller, _ = await rig.start()
    prefiller.handler = answers(200, text)
    for _ in range(2):
        reply = await rig.ask()
        assert not reply["ticket"]
    assert caplog.text.count("gave no ticket") == 1


@pytest.mark.parametrize("fault", ["dies", "ends early", "aborts", "freezes"])
async def test_a_broken_stream_ends_with_an_error(rig, fault):
    _, first, second = await rig.start(decoders=2, **SHORT_TIMEOUTS)
    break_now = asyncio.Event()

    async def breaks_in_the_second_event(request):
        response = await start_stream(request, EVENT[:9], EVENT[9:] + EVENT[:12])
        await break_now.wait()
        if fault == "dies":
            return await drops_connection(request)
        if fault == "aborts":
            await response.write(ABORTED[6:].encode() + b"\n\n" + DONE)
        if fault == "freezes":
            first.awake.clear()
            await first.awake.wait()
        return response

    first.handler = breaks_in_the_second_event
    body = b'{"stream":true}'
    reader, writer = await rig.post_by_socket(body, length=len(body))
    await reader.readuntil(EVENT)
    break_now.set()
    rest = await reader.read()
    writer.close()

    # One more HTTP chunk follows, and not the empty one that would end a sound reply.
    _, _, event, after_event = rest.split(b"\r\n")
    assert json.loads(event.removeprefix(b"data:"))["error"]["code"] == 502
    assert not after_event
    assert not second.calls
    assert await rig.metric("requests_total", outcome="broken") == 1


@pytest.mark.slow
async def test_a_slow_client_holds_the_engine_back_and_is_not_dropped(rig):
    _, decoder = await rig.start(timeout=1)
    event = b"data: " + b"x" * (1 << 16) + b"\n\n"
    total_events = 2048
    sent_events = 0

    async def floods(request):
        nonlocal sent_events
        response = await start_stream(request)
        for _ in range(total_events):
            await response.write(event)
            sent_events += 1
        await response.write(DONE)
        return response

    decoder.handler = floods
    received_bytes = 0
    async with rig.post(stream=True) as reply:
        checks_before = decoder.health_checks
        await until(lambda: decoder.health_checks > checks_before + 10)
        assert sent_events < total_events / 2
        async for data in reply.content.iter_any():
            received_bytes += len(data)
    assert received_bytes == total_events * len(event) + len(DONE)
