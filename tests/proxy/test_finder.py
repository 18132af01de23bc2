"""Finding a stored response among decoders that restart, fail or are many."""

import asyncio
import contextlib
import http.client
import urllib.parse

import pytest
from aiohttp import web

from kvconn.proxy import finder
from tests.helpers.proxy import RESPONSES, answers


def store_responses(*decoders):
    """Make each decoder keep the responses that it makes, as vLLM does."""

    def handler_of(decoder):
        stored = set()

        async def handler(request):
            body = decoder.calls[-1].body
            wanted = body.get("previous_response_id")
            if request.path != RESPONSES:
                wanted = request.path.split("/")[3]
            if wanted is not None and wanted not in stored:
                return web.Response(status=404, text="its own words")
            name = f"resp_{decoder.port}_{len(stored)}" if body else wanted
            stored.add(name)
            return web.json_response({"id": name, "by": decoder.url})

        return handler

    for decoder in decoders:
        decoder.handler = handler_of(decoder)


async def get(rig, name):
    """Return the status and the text of the reply to a GET of this response."""
    async with rig.session.get(f"{rig.url}{RESPONSES}/{name}") as reply:
        return reply.status, await reply.text()


async def test_a_response_is_remembered_and_after_a_restart_is_found_again(rig):
    prefiller, *decoders = await rig.start(decoders=4)
    store_responses(*decoders)
    made = [await rig.ask(RESPONSES) for _ in decoders]
    for response in reversed(made):
        status, text = await get(rig, response["id"])
        assert status == 200 and response["by"] in text
    assert [len(decoder.calls) for decoder in decoders] == [2] * 4  # No other decoder was asked.

    await rig.restart()
    await rig.wait_healthy(prefillers=1, decoders=4)
    for response in reversed(made):
        following = await rig.ask(RESPONSES, previous_response_id=response["id"])
        assert following["by"] == response["by"]
    assert len(prefiller.calls) == 4


async def test_a_response_that_the_proxy_has_forgotten_is_found_again(rig, monkeypatch):
    monkeypatch.setattr(finder, "REMEMBERED_RESPONSES", 1)
    first, second = await rig.start(prefillers=0, decoders=2)
    store_responses(first, second)
    forgotten = await rig.ask(RESPONSES)
    await rig.ask(RESPONSES)
    status, text = await get(rig, forgotten["id"])
    assert status == 200 and first.url in text
    assert len(first.calls) == 3  # It made the response, was asked for it, and then returned it.


async def test_a_response_is_not_found_only_if_every_live_decoder_says_so(rig):
    first, second = await rig.start(prefillers=0, decoders=2)
    store_responses(first, second)
    assert await get(rig, "none") == (404, "its own words")

    second.handler = answers(500)
    async with rig.post(RESPONSES, previous_response_id="none") as reply:
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")

    await second.stop()
    await rig.wait_healthy(decoders=1)
    assert await get(rig, "none") == (404, "its own words")


async def test_a_frozen_decoder_does_not_hold_up_anothers_response(rig):
    first, second = await rig.start(prefillers=0, decoders=2)
    store_responses(first, second)
    made = await rig.ask(RESPONSES)
    await rig.restart(timeout=600)
    await rig.wait_healthy(decoders=2)
    second.awake.clear()
    status, _ = await get(rig, made["id"])
    assert status == 200


async def test_an_id_stays_one_segment_of_a_path(rig):
    decoders = await rig.start(prefillers=0, decoders=2)
    paths = set()

    async def notes_path(request):
        paths.add(request.raw_path)
        return web.Response(status=404)

    for decoder in decoders:
        decoder.handler = notes_path
    for name in "..%?a#b", "x" * 100_000:
        async with rig.post(RESPONSES, previous_response_id=name) as reply:
            assert reply.status == 404
    assert paths == {RESPONSES, f"{RESPONSES}/..%25%3Fa%23b"}


@pytest.mark.parametrize("name", ["", ".", "..", "a/"])
async def test_no_decoder_is_asked_for_an_id_that_no_path_can_hold(rig, name):
    decoders = await rig.start(prefillers=0, decoders=2)

    async def routes_as_vllm(request):
        return web.Response(status=404 if request.path == RESPONSES else 307)

    for decoder in decoders:
        decoder.handler = routes_as_vllm
    async with rig.post(RESPONSES, previous_response_id=name) as reply:
        assert reply.status == 404
    connection = http.client.HTTPConnection("127.0.0.1", rig.settings.port)  # It keeps the dots.
    with contextlib.closing(connection):
        connection.request("GET", f"{RESPONSES}/{urllib.parse.quote(name, safe='')}")
        reply = await asyncio.to_thread(connection.getresponse)
        assert reply.status == 404
    assert [call.path for decoder in decoders for call in decoder.calls] == [RESPONSES]


async def test_an_id_may_have_braces(rig):
    await rig.start()
    status, _ = await get(rig, "{6b29fc40}")
    assert status == 200
