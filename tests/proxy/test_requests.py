"""What each engine is sent, and what a client gets back."""

import asyncio
import gzip
import io
import json

import pytest

from tests.helpers.proxy import DONE, EVENT, JSON, PARAMS, answers, stream, until, waits


async def test_the_two_legs(site, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", (trap := await site.engine()).url)
    prefiller, decoder = await site.start()
    limits = {"max_completion_tokens": 9, "min_tokens": 5, "n": 2, "stream_options": {"a": 1}}
    headers = {"Authorization": "Bearer key", "X-Request-Id": "mine", "Cookie": "private"}
    ids = []
    for _ in range(2):
        async with site.post("/v1/chat/completions", headers, stream=True, **limits) as reply:
            assert await reply.read() == EVENT + DONE
            assert reply.content_type == "text/event-stream"
            ids.append(reply.headers["X-Request-Id"])
    first, second = prefiller.calls[0].body, decoder.calls[0].body
    assert first.pop(PARAMS)["do_remote_decode"]
    assert first == {"model": "m", "prompt": "Hello", "max_tokens": 1, "stream": False}
    assert second.pop(PARAMS)["kvconn_ticket"] == f"{prefiller.url} 1"
    assert second == {"model": "m", "prompt": "Hello", "stream": True} | limits
    assert len({*ids, "mine"}) == 3
    for engine in prefiller, decoder:
        assert [call.headers["X-Request-Id"] for call in engine.calls] == ids
        assert engine.calls[0].path == "/v1/chat/completions"
        assert engine.calls[0].headers["Authorization"] == "Bearer key"
        assert "Cookie" not in engine.calls[0].headers
    assert await site.metric("requests_total", route="handed_off", outcome="ok") == 2
    assert await site.metric("first_event_seconds_count") == 2
    assert await site.metric("in_flight") == 0
    assert not (prefiller.rejected or trap.calls or trap.checks)


@pytest.mark.parametrize("prefillers", [0, 1])
async def test_a_clients_transfer_parameters_are_dropped(site, prefillers):
    engines = await site.start(prefillers)
    body = rb"""{"kv_transfer_params": {"forged": 1}, "kv\u005ftransfer_params": {"forged": 2},
        "vllm_xargs": {"kv_transfer_params": "forged", "kept": 1}}"""
    async with site.session.post(f"{site.url}/v1/completions", data=body, headers=JSON) as reply:
        assert await reply.json() == {"by": engines[-1].url, "ticket": bool(prefillers)}
    for engine in engines:
        assert b"forged" not in engine.calls[0].raw
        assert engine.calls[0].body["vllm_xargs"] == {"kept": 1}


async def test_values_pass_byte_for_byte(site):
    engines = await site.start()
    values = '[1e999, 0.10000000000000000001, 123456789012345678901234567890, "é\\ud83d\\ude00\\n"]'
    body = f'{{"prompt": {values}}}'.encode()
    async with site.session.post(f"{site.url}/v1/completions", data=body, headers=JSON) as reply:
        assert reply.status == 200
    assert all(values.encode() in engine.calls[0].raw for engine in engines)


async def test_requests_that_cannot_use_a_cache_skip_the_prefiller(site):
    prefiller, _ = await site.start()
    for fields in {"prompt_logprobs": 0}, {"echo": True}, {"use_beam_search": True}:
        assert not (await site.ask(**fields))["ticket"]
    assert not prefiller.calls
    assert (await site.ask(prompt_logprobs=None, echo=False, logprobs=2))["ticket"]
    assert await site.metric("requests_total", route="alone", outcome="ok") == 3


async def test_bad_requests_reach_no_engine(site):
    engines = await site.start(max_body=1 << 20)

    async def endless():
        for _ in range(64):
            yield b" " * (1 << 16)

    cases = [
        *((400, body, JSON) for body in (b"", b"{", b"[]", b"null", b'{"a":1}x', b'{"\xff":1}')),
        (400, b'{"temperature": NaN}', JSON),
        (400, rb'{"prompt": "\ud800"}', JSON),
        (400, b'{"a":' + b"[" * 400_000 + b"]" * 400_000 + b"}", JSON),
        (400, json.dumps(dict.fromkeys(range(2000))).encode(), JSON),
        (400, b"{}", JSON | {"Authorization": "Bearer é"}),
        (413, io.BytesIO(b" " * (2 << 20)), JSON),
        (413, endless(), JSON),
        (415, gzip.compress(b"{}"), JSON | {"Content-Encoding": "gzip"}),
        (415, b"{}", {"Content-Type": "text/plain"}),
    ]
    for status, body, headers in cases:
        url = f"{site.url}/v1/completions"
        async with site.session.post(url, data=body, headers=headers) as reply:
            assert (reply.status, (await reply.json())["error"]["code"]) == (status, status)
    for path, status in ("/v1/embeddings", 404), ("/v1/models", 405):
        async with site.post(path) as reply:
            assert (await reply.json())["error"]["code"] == status
    assert not any(engine.calls for engine in engines)
    assert await site.metric("requests_total", outcome="rejected") == len(cases)


async def test_a_body_that_never_comes(site, monkeypatch):
    monkeypatch.setattr("kvconn.proxy.routes.BODY_SECONDS", 0.1)
    await site.start()
    reader, writer = await asyncio.open_connection("127.0.0.1", site.settings.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: 9\r\n")
    writer.write(b"Content-Type: application/json\r\n\r\n{")
    assert b" 408 " in await reader.readline()
    writer.close()


@pytest.mark.parametrize("side", [0, 1])
async def test_a_4xx_passes_unchanged_and_is_not_retried(site, side):
    engines = await site.start(2, 2)
    for engine in engines[2 * side :][:2]:
        engine.act = answers(429, **{"Retry-After": "7"})
    async with site.post(stream=True) as reply:
        assert (reply.status, await reply.text()) == (429, "its own words")
        assert (reply.content_type, reply.headers["Retry-After"]) == ("text/plain", "7")
        assert reply.headers["X-Request-Id"] == engines[0].calls[0].headers["X-Request-Id"]
    assert [len(engine.calls) for engine in engines] == [1, 0, side, 0]
    if side:
        await until(lambda: engines[0].rejected)


async def test_models_come_from_a_decoder_that_works(site):
    _, first, second = await site.start(1, 2)
    first.act, second.act = answers(500), answers(200, "the list")
    async with site.session.get(f"{site.url}/v1/models", headers={"Authorization": "k"}) as reply:
        assert await reply.text() == "the list"
    assert second.calls[0].headers["Authorization"] == "k"


async def test_a_slow_client_holds_the_engine_back_and_is_not_cut(site):
    _, decoder = await site.start(timeout=1)
    event, count, sent = b"data: " + b"x" * (1 << 16) + b"\n\n", 2048, []

    async def flood(request):
        response = await stream(request)
        for _ in range(count):
            sent.append(await response.write(event))
        await response.write(DONE)
        return response

    decoder.act = flood
    async with site.post(stream=True) as reply:
        checks = decoder.checks
        await until(lambda: decoder.checks > checks + 10)
        assert len(sent) < count / 2
        size = sum([len(piece) async for piece in reply.content.iter_any()])
    assert size == count * len(event) + len(DONE)


async def test_more_streams_than_a_default_pool(site):
    _, decoder = await site.start()
    decoder.act = waits(gate := asyncio.Event(), EVENT)
    asked = asyncio.gather(*(site.ask(stream=True) for _ in range(130)))
    await until(lambda: decoder.running == 130)
    assert await site.metric("engine_calls", role="decode") == await site.metric("in_flight") == 130
    gate.set()
    assert set(await asked) == {EVENT + DONE}


async def test_its_own_address_as_an_engine_is_an_error(site):
    await site.start(0, 0)
    await site.restart(decode=[site.url])
    async with site.post() as reply:
        assert "its own address" in (await reply.json())["error"]["message"]


async def test_profiling_reaches_every_engine_at_once(site):
    engines = await site.start(2, 2, timeout=0.5, step_timeout=0.5)
    gate = asyncio.Event()
    for engine in engines:
        engine.act = waits(gate)
    asked = asyncio.create_task(site.ask("/stop_profile", {"Authorization": "Bearer key"}))
    await until(lambda: all(engine.running for engine in engines))
    assert {engine.calls[0].headers["Authorization"] for engine in engines} == {"Bearer key"}

    # Writing a trace stops an engine, and the request that waits meanwhile is kept.
    waiting = asyncio.create_task(site.ask(echo=True))
    await until(lambda: sum(engine.running for engine in engines) == 5)
    for engine in engines:
        engine.awake.clear()
    await asyncio.sleep(2)
    assert not (waiting.done() or asked.done())
    for engine in engines:
        engine.awake.set()
    gate.set()
    await waiting
    assert [(r["url"], r["status"]) for r in (await asked)["engines"]] == [
        (engine.url, 200) for engine in engines
    ]

    engines[0].act = answers(404)
    await engines[3].stop()
    async with site.session.post(f"{site.url}/start_profile") as reply:
        results = (await reply.json())["engines"]
    assert reply.status == 502 and [r["status"] for r in results] == [404, 200, 200, None]
    assert "--profiler-config" in results[0]["error"] and "refused" in results[3]["error"]
