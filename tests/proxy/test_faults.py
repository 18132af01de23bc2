"""Engines that die, err or freeze, and clients that hang up."""

import asyncio
import json

import aiohttp
import pytest

from tests.helpers.proxy import DONE, EVENT, PARAMS, answers, drops, stream, until, waits

ERROR = b'data: {"error": {"message": "the core died", "code": %d}}\n\n'
ABORTED = '{"choices":[{"text":"","finish_reason":"abort"}]}'
QUICK = {"timeout": 1, "step_timeout": 2}


async def fail(engine, fault):
    async def headers_only(request):
        await stream(request, b"data: {")
        return await drops(request)

    if fault == "dead":
        await engine.stop()
    elif fault == "frozen":
        engine.awake.clear()
    elif fault == "frozen core":
        engine.stepping.clear()
    else:
        engine.act = {
            "500": answers(500),
            "redirect": answers(307, Location=engine.url),
            "drops": drops,
            "aborts": answers(200, ABORTED),
            "abort event": lambda request: stream(request, f"data: {ABORTED}\n\n".encode(), DONE),
            "headers only": headers_only,
            "error event": lambda request: stream(request, ERROR % 500, DONE),
        }[fault]


FAULTS = ["dead", "frozen", "frozen core", "500", "redirect", "drops", "headers only", "aborts"]


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_failed_prefiller_is_passed_over(site, fault):
    first, second, decoder = await site.start(2, 1, **QUICK)
    await fail(first, fault)
    assert (await site.ask())["ticket"] and len(second.calls) == 1
    await fail(second, fault)
    assert await site.ask() == {"by": decoder.url, "ticket": False}


@pytest.mark.parametrize("fault", [*FAULTS, "error event", "abort event"])
async def test_a_failed_decoder_is_passed_over(site, fault):
    prefiller, first, second = await site.start(1, 2, **QUICK)
    await fail(first, fault)
    assert await site.ask(stream=True) == EVENT + DONE
    assert PARAMS in second.calls[0].body and len(prefiller.calls) == 1
    assert await site.metric("engine_failures_total", role="decode") == 1


async def test_a_request_that_fails_wherever_it_goes_spares_most_of_the_fleet(site):
    engines = await site.start(4, 4)
    for engine in engines:
        engine.act = answers(500)
    async with site.post() as reply:
        assert reply.status == 500
    assert [sum(len(e.calls) for e in some) for some in (engines[:4], engines[4:])] == [2, 2]


async def test_a_prefiller_that_thaws_is_told_to_let_go(site):
    prefiller, _ = await site.start(**QUICK)
    prefiller.awake.clear()
    assert not (await site.ask())["ticket"]
    prefiller.awake.set()
    await until(lambda: prefiller.rejected)


async def test_an_erring_engine_is_shunned_unless_the_request_was_at_fault(site):
    first, second = await site.start(0, 2)
    first.act = second.act = answers(500)
    async with site.post() as reply:
        assert (reply.status, await reply.text()) == (500, "its own words")
    first.act = second.act = None
    assert {(await site.ask())["by"] for _ in range(2)} == {first.url, second.url}
    first.act, before = answers(500), len(first.calls)
    for _ in range(4):
        await site.ask()
    assert len(first.calls) == before + 1


async def test_a_failed_load_is_computed_by_the_only_decoder(site):
    prefiller, decoder = await site.start()

    async def fails_to_load(request):
        return await answers(500)(request) if PARAMS in decoder.calls[-1].body else None

    decoder.act = fails_to_load
    assert not (await site.ask())["ticket"]
    await until(lambda: prefiller.rejected)


@pytest.mark.parametrize("reply", ["not JSON", "[]", '{"kv_transfer_params": null}'])
async def test_a_prefiller_that_gives_no_ticket(site, reply, caplog):
    prefiller, _ = await site.start()
    prefiller.act = answers(200, reply)
    for _ in range(2):
        assert not (await site.ask())["ticket"]
    assert caplog.text.count("gave no ticket") == 1


async def test_no_decoder_frees_the_ticket_and_one_that_returns_serves_at_once(site):
    prefiller, decoder = await site.start()
    prefiller.act = lambda _: decoder.stop()
    for _ in range(2):
        async with site.post() as reply:
            assert (await reply.json())["error"]["code"] == reply.status == 503
    await until(lambda: prefiller.rejected == [f"{prefiller.url} 1"])
    async with site.session.get(f"{site.url}/health") as reply:
        assert reply.status == 503
        assert (await reply.json())["decoders"] == {"healthy": 0, "known": 1}
    assert len(prefiller.calls) == 1 and await site.metric("engine_healthy") == 1
    assert await site.metric("requests_total", outcome="no_decoder") == 2
    await decoder.start(decoder.port)
    await site.ask()


@pytest.mark.parametrize("fault", ["frozen", "frozen core"])
async def test_a_frozen_decoder_is_used_again_once_it_thaws(site, fault):
    (decoder,) = await site.start(0, **QUICK)
    await fail(decoder, fault)
    for _ in range(2):
        async with site.post() as reply:
            assert reply.status == 503
    assert await site.metric("engine_failures_total", cause="frozen") == 1
    await until(lambda: not decoder.running)
    decoder.awake.set()
    decoder.stepping.set()
    await site.wait_healthy(0, 1)
    await site.ask()


async def test_connections_that_the_engine_closed_lose_nothing(site):
    (decoder,) = await site.start(0)
    decoder.act = waits(gate := asyncio.Event())
    asked = asyncio.gather(*(site.ask() for _ in range(4)))
    await until(lambda: decoder.running == 4)
    gate.set()
    await asked
    stale = {handler.transport for handler in decoder.connections}

    async def closes_as_the_request_arrives(request):
        return await drops(request) if request.transport in stale else None

    decoder.act = closes_as_the_request_arrives
    await site.ask()
    assert len(decoder.calls) == 6 and await site.metric("engine_failures_total") == 0


@pytest.mark.parametrize("side", [0, 1])
async def test_long_honest_work_is_never_cut(site, side):
    engine = (await site.start(timeout=0.5, step_timeout=0.5))[side]
    await until(lambda: engine.checks > 3)
    assert not engine.step_checks  # they make an idle engine run its model
    engine.act = waits(gate := asyncio.Event())
    asked = asyncio.create_task(site.ask())
    await until(lambda: engine.step_checks > 15)
    gate.set()
    assert (await asked)["ticket"] and len(engine.calls) == 1


async def test_a_long_step_keeps_its_request_and_gets_no_new_one(site):
    first, second = await site.start(0, 2, timeout=0.5)
    first.stepping.clear()
    asked = asyncio.create_task(site.ask())
    await site.wait_healthy(0, 1)
    second.act = waits(gate := asyncio.Event())
    others = asyncio.gather(*(site.ask() for _ in range(3)))
    await until(lambda: second.running == 3)
    gate.set()
    first.stepping.set()
    assert (await asked)["by"] == first.url and await others
    await site.wait_healthy(0, 2)


async def test_an_engine_that_fails_its_checks_loses_only_silent_calls(site):
    (decoder,) = await site.start(0, timeout=1)
    gate = asyncio.Event()

    async def trickles(request):
        response = await stream(request, EVENT)
        while not gate.is_set():
            await response.write(EVENT)
            await asyncio.sleep(0.01)
        await asyncio.Event().wait()

    decoder.act = trickles
    async with site.post(stream=True) as reply:
        decoder.health, checks = 503, decoder.checks
        await until(lambda: decoder.checks > checks + 20)
        assert await site.counts("healthy") == (0, 0) and decoder.running
        gate.set()
        await until(lambda: decoder.hung_up)
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()


@pytest.mark.parametrize("fault", ["dies", "ends early", "aborts", "freezes"])
async def test_a_broken_stream_is_an_error(site, fault):
    _, first, second = await site.start(1, 2, **QUICK)
    gate = asyncio.Event()

    async def breaks(request):
        response = await stream(request, EVENT[:9], EVENT[9:] + EVENT[:12])
        await gate.wait()
        if fault == "aborts":
            await response.write(ABORTED[6:].encode() + b"\n\n" + DONE)
        if fault == "freezes":
            first.awake.clear()
            await first.awake.wait()
        return await drops(request) if fault == "dies" else response

    first.act = breaks
    reader, writer = await asyncio.open_connection("127.0.0.1", site.settings.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: 15\r\n")
    writer.write(b'Content-Type: application/json\r\n\r\n{"stream":true}')
    await reader.readuntil(EVENT)
    gate.set()
    _, _, event, end = (await reader.read()).split(b"\r\n")  # one chunk, and no last one
    writer.close()
    assert json.loads(event.removeprefix(b"data:"))["error"]["code"] == 502 and not end
    assert not second.calls and await site.metric("requests_total", outcome="broken") == 1


async def test_an_error_event_passes_and_frees_a_ticket_that_was_not_taken(site):
    prefiller, decoder = await site.start()
    decoder.act = lambda request: stream(request, ERROR % 400, DONE)
    assert await site.ask(stream=True) == ERROR % 400 + DONE
    await until(lambda: prefiller.rejected)
    decoder.act = lambda request: stream(request, EVENT + ERROR % 500, DONE)
    assert await site.ask(stream=True) == EVENT + ERROR % 500 + DONE
    assert len(decoder.calls) == 2 and await site.metric("requests_total", outcome="error") == 1


async def test_a_hang_up_during_prefill(site):
    prefiller, decoder = await site.start()
    prefiller.act = waits(asyncio.Event())
    asked = asyncio.create_task(site.ask(headers={"Authorization": "k"}))
    await until(lambda: prefiller.running)
    prefiller.act = None
    asked.cancel()
    await until(lambda: prefiller.hung_up and prefiller.rejected)
    whole, tiny = prefiller.calls
    assert tiny.headers["X-Request-Id"] == whole.headers["X-Request-Id"]
    assert tiny.headers["Authorization"] == "k" and not decoder.calls
    assert await site.metric("requests_total", outcome="hung_up") == 1


@pytest.mark.parametrize("sent", [(), (b": keep-alive\n\n",), (EVENT,)])
async def test_a_hang_up_at_the_decoder(site, sent):
    prefiller, decoder = await site.start()
    decoder.act = waits(asyncio.Event(), *sent)
    asked = asyncio.ensure_future(site.post(stream=True))
    await until(lambda: decoder.running)
    if sent:
        (await asked).close()
    asked.cancel()
    await until(lambda: decoder.hung_up)
    assert await site.counts("healthy") == (1, 1) and await site.metric("engine_calls") == 0
    await site.restart()  # which waits for releases
    assert len(prefiller.rejected) == (EVENT not in sent)


async def test_stopping_lets_short_requests_end_and_frees_the_tickets_of_others(site):
    prefiller, first, second = await site.start(1, 2)
    first.act, second.act = waits(gate := asyncio.Event()), waits(asyncio.Event())
    short = asyncio.create_task(site.ask())
    await until(lambda: first.running)
    long = asyncio.create_task(site.ask())
    await until(lambda: second.running)
    asyncio.get_running_loop().call_later(0.3, gate.set)
    await site.restart()
    assert (await short)["ticket"] and prefiller.rejected == [f"{prefiller.url} 2"]
    with pytest.raises(aiohttp.ClientError):
        await long
