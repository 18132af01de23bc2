"""How many engines one request reaches, and what comes of their refusals."""

import pytest
from aiohttp import web

from kvconn.net.health import DRAINING_REPLY
from tests.helpers.proxy import (
    DONE,
    EVENT,
    HAND_OFF,
    PARAMS,
    SHORT_TIMEOUTS,
    answers,
    drops_connection,
    error_event,
    never_finishes,
    streams,
    until,
)


@pytest.fixture(params=["at-once", "in-turn"])
def start(request, rig):
    """Return the function that starts the rig with its legs going this way."""
    return rig.start_at_once if request.param == "at-once" else rig.start


def reached(engines):
    return sum(bool(engine.calls) for engine in engines)


def dies(engine):
    """Return a handler that ends the engine's server, as running out of memory does."""

    async def handler(request):
        await engine.stop_listening()
        return await drops_connection(request)

    return handler


@pytest.mark.parametrize("fault", ["dies", "drops", "aborts", "500", "503", "mixed"])
async def test_a_request_reaches_two_engines_of_each_role_at_most(rig, start, fault):
    engines = await start(prefillers=4, decoders=4)
    for number, engine in enumerate(engines):
        kind = ["500", "drops", "aborts", "dies"][number % 4] if fault == "mixed" else fault
        if kind == "dies":
            engine.handler = dies(engine)
        else:
            await engine.inject(kind)
    async with rig.post() as reply:
        assert reply.status >= 500
    await rig.restart()  # Stopping waits for the releases that are under way.
    assert 1 <= reached(engines[:4]) <= 2
    assert reached(engines[4:]) <= 2


async def test_decoding_alone_goes_to_no_third_decoder(rig, start):
    _, *decoders = await start(decoders=4)
    for decoder in decoders:
        decoder.handler = answers(500)
    async with rig.post() as reply:
        assert reply.status == 500
    assert sorted(len(decoder.calls) for decoder in decoders) == [0, 0, 2, 2]


@pytest.mark.parametrize("fault", ["dead", "draining"])
async def test_a_call_that_never_started_is_no_try(rig, fault):
    engines = await rig.start(prefillers=4, decoders=4, timeout=60)
    for engine in engines[:3] + engines[4:7]:
        if fault == "dead":
            await engine.stop()
        else:
            engine.handler = answers(503, DRAINING_REPLY.decode())
    assert await rig.ask() == {"by": engines[7].url, "ticket": True}
    if fault == "draining":
        assert reached(engines) == 8
        assert await rig.metric("engine_failures_total") == 0


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_overload_reaches_the_client_and_is_no_failure(rig, start, role, status):
    engines = await start(prefillers=3, decoders=3)
    busy, others = (engines[:3], engines[3:]) if role == "prefill" else (engines[3:], engines[:3])
    for engine in busy:
        engine.handler = answers(status)
    if role == "prefill":
        for decoder in others:
            decoder.handler = never_finishes()
    async with rig.post(stream=True) as reply:
        assert reply.status == status
        assert await reply.text() == "its own words"
        assert reply.headers["Retry-After"] == "1"
    assert sorted(len(engine.calls) for engine in busy) == [0, 1, 1]
    assert sum(len(engine.calls) for engine in others) <= 1
    assert await rig.metric("engine_failures_total") == 0
    assert await rig.counts("healthy") == {"prefillers": 3, "decoders": 3}


async def test_an_engine_with_room_takes_what_another_has_none_for(rig):
    engines = await rig.start(prefillers=2, decoders=2)
    engines[0].handler = answers(503)
    engines[2].handler = streams(error_event(503), DONE)
    assert await rig.ask(stream=True) == EVENT + DONE
    assert reached(engines) == 4
    assert engines[3].calls[0].body[PARAMS]["kvconn_ticket"] == f"{engines[1].url} 1"


@pytest.mark.parametrize(
    ("handler", "seconds"),
    [(answers(503, **{"Retry-After": "7"}), "7"), (streams(error_event(503), DONE), "1")],
    ids=["its own header", "an event"],
)
async def test_the_only_decoders_overload_is_not_tried_again(rig, start, handler, seconds):
    prefiller, decoder = await start()
    decoder.handler = handler
    async with rig.post(stream=True) as reply:
        assert (reply.status, reply.headers["Retry-After"]) == (503, seconds)
    assert len(decoder.calls) == 1
    await until(lambda: prefiller.released)


async def test_without_a_decoder_the_client_is_told_when_to_come_back(rig):
    await rig.start(decoders=0, **SHORT_TIMEOUTS)
    async with rig.post() as reply:
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")


async def test_a_decoder_has_the_last_word_on_what_a_prefiller_rejects(rig, start, caplog):
    first, second, decoder = await start(prefillers=2)
    first.handler = second.handler = answers(400, "the prefiller's words")
    verdict = None

    async def judges(request):
        if PARAMS in decoder.calls[-1].body:
            return await never_finishes()(request)
        return verdict

    decoder.handler = judges
    assert await rig.way() == "failed"
    assert "which a decoder then served" in caplog.text
    assert reached([first, second]) == 1

    verdict = web.Response(status=400, text="the decoder's words")
    async with rig.post() as reply:
        assert await reply.text() == "the decoder's words"
        assert reply.headers[HAND_OFF] == "skipped"


async def test_an_adapter_is_found_on_the_one_decoder_that_has_it(rig):
    decoders = await rig.start(prefillers=0, decoders=4)

    def serving(*names):
        async def handler(request):
            if request.path == "/v1/models":
                return web.json_response({"data": [{"id": name} for name in names]})
            return None if "tuned" in names else web.Response(status=404)

        return handler

    def posts():
        return sum(bool(call.raw) for decoder in decoders for call in decoder.calls)

    for decoder in decoders:
        decoder.handler = serving("m")
    async with rig.post(model="tuned") as reply:
        assert reply.status == 404
    assert posts() == 1

    decoders[-1].handler = serving("m", "tuned")
    for _ in range(4):
        assert (await rig.ask(model="tuned"))["by"] == decoders[-1].url
    assert posts() <= 1 + 4 * 2


async def test_a_route_that_the_model_lacks_is_no_failure(rig):
    for decoder in await rig.start(prefillers=0, decoders=2):
        decoder.handler = answers(501)
    async with rig.post("/tokenize") as reply:
        assert reply.status == 501
    assert await rig.metric("engine_failures_total") == 0
