"""How the streams of responses and messages end and fail, which a real engine seldom shows."""

import asyncio
import json

import pytest

from tests.helpers.proxy import (
    MESSAGES,
    PARAMS,
    RESPONSES,
    answers,
    drops_connection,
    named_event,
    never_finishes,
    start_stream,
    streams,
    until,
)

PREAMBLE = {
    RESPONSES: named_event("response.created") + named_event("response.in_progress"),
    MESSAGES: named_event("message_start"),
}
OUTPUT = {
    RESPONSES: named_event("response.output_text.delta", delta="a"),
    MESSAGES: named_event("content_block_delta", delta={"text": "a"}),
}
END = {RESPONSES: named_event("response.incomplete"), MESSAGES: named_event("message_stop")}
ABORTED_END = {
    RESPONSES: named_event("response.completed", response={"status": "cancelled"}),
    MESSAGES: named_event("message_delta", delta={"stop_reason": None}) + END[MESSAGES],
}
ABORTED = {
    RESPONSES: {"status": "completed", "usage": {"output_tokens": 0}},
    MESSAGES: {"type": "message", "content": []},
}

both_apis = pytest.mark.parametrize("path", [RESPONSES, MESSAGES])


def whole_stream(path):
    return PREAMBLE[path] + OUTPUT[path] + END[path]


def message_error(kind):
    return named_event("error", error={"type": kind, "message": "its own words"})


def breaks_after(*writes):
    async def handler(request):
        await start_stream(request, *writes)
        return await drops_connection(request)

    return handler


@both_apis
@pytest.mark.parametrize("fault", ["breaks", "aborts"])
async def test_a_decoder_that_fails_after_its_preamble_is_passed_over(rig, path, fault):
    _, first, second = await rig.start(decoders=2)
    if fault == "breaks":
        first.handler = breaks_after(PREAMBLE[path])
    else:
        first.handler = streams(PREAMBLE[path], ABORTED_END[path])
    stream = whole_stream(path)
    second.handler = streams(stream[:9], stream[9:60], stream[60:])
    assert await rig.ask(path, stream=True) == stream
    assert len(first.calls) == 1
    assert await rig.metric("requests_total", outcome="ok") == 1


@both_apis
async def test_after_a_failed_load_the_only_decoder_computes_the_prompt(rig, path):
    prefiller, decoder = await rig.start()

    async def fails_to_load(request):
        if PARAMS not in decoder.calls[-1].body:
            return await start_stream(request, whole_stream(path))
        if path == RESPONSES:
            return await breaks_after(PREAMBLE[path])(request)
        return await start_stream(request, PREAMBLE[path], message_error("api_error"))

    decoder.handler = fails_to_load
    assert await rig.ask(path, stream=True) == whole_stream(path)
    assert await rig.metric("engine_failures_total", cause="error") == 1
    await until(lambda: prefiller.released)


@both_apis
async def test_an_aborted_answer_is_not_passed_on(rig, path):
    first, second = await rig.start(prefillers=0, decoders=2)
    first.handler = answers(200, json.dumps(ABORTED[path]))
    assert (await rig.ask(path))["by"] == second.url
    assert first.calls


async def test_metadata_that_a_response_repeats_is_not_taken_for_an_abort(rig):
    (decoder,) = await rig.start(prefillers=0)
    text = '{"status":"completed","metadata":{"finish_reason":"abort","status":"cancelled"}}'
    decoder.handler = answers(200, text)
    async with rig.post(RESPONSES) as reply:
        assert await reply.text() == text


@both_apis
async def test_a_broken_stream_ends_with_the_apis_own_error_event(rig, path):
    _, decoder = await rig.start()
    decoder.handler = streams(PREAMBLE[path] + OUTPUT[path])
    async with rig.post(path, stream=True) as reply:
        await reply.content.readuntil(OUTPUT[path])
        name, data, _, _ = (await reply.content.readuntil(b"\n\n")).split(b"\n")
    error = json.loads(data.removeprefix(b"data:"))
    assert (name, error["type"]) == (b"event: error", "error")
    assert "was lost" in error["error"]["message"]
    assert await rig.metric("requests_total", outcome="broken") == 1


async def test_a_messages_error_event_is_its_end(rig):
    _, decoder = await rig.start()
    stream = PREAMBLE[MESSAGES] + OUTPUT[MESSAGES] + message_error("api_error")
    decoder.handler = streams(stream)
    assert await rig.ask(MESSAGES, stream=True) == stream
    assert await rig.metric("requests_total", outcome="error") == 1

    decoder.handler = streams(message_error("overloaded_error"))
    async with rig.post(MESSAGES, stream=True) as reply:
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        assert (await reply.json())["error"]["type"] == "overloaded_error"


async def test_the_proxys_own_errors_have_anthropics_format_on_its_route(rig):
    await rig.start(decoders=0)
    async with rig.post(MESSAGES) as reply:
        error = {"type": "overloaded_error", "message": "No decoder is available."}
        assert await reply.json() == {"type": "error", "error": error}
    async with rig.session.post(rig.url + MESSAGES, json=[]) as reply:
        assert (await reply.json())["error"]["type"] == "invalid_request_error"
        assert (await reply.json())["type"] == "error"


@both_apis
async def test_a_hang_up_after_the_preamble_releases_the_ticket(rig, path):
    prefiller, decoder = await rig.start()
    decoder.handler = never_finishes(PREAMBLE[path])
    request = asyncio.ensure_future(rig.post(path, stream=True))
    await until(lambda: decoder.running)
    await asyncio.sleep(0.05)
    request.cancel()
    await until(lambda: decoder.hang_ups and prefiller.released)


async def test_a_background_stream_begins_without_waiting_for_output(rig):
    prefiller, decoder = await rig.start_at_once()
    decoder.handler = never_finishes(PREAMBLE[RESPONSES])
    async with rig.post(RESPONSES, stream=True, background=True) as reply:
        assert b"response.created" in await reply.content.readline()
    await until(lambda: decoder.hang_ups)
    await rig.restart()  # Stopping waits for the releases that are under way.
    assert "kvconn_ticket" in decoder.calls[0].body[PARAMS]
    assert not prefiller.released  # The decoder goes on without its client.


@pytest.mark.parametrize("size", [1, 7])
async def test_events_are_whole_wherever_their_packets_end(rig, size):
    _, decoder = await rig.start()
    stream = whole_stream(MESSAGES)
    decoder.handler = streams(*(stream[i : i + size] for i in range(0, len(stream), size)))
    assert await rig.ask(MESSAGES, stream=True) == stream
