"""The proxy's HTTP interface: the requests that it refuses, and the list of models."""

import gzip
import io
import json

from kvconn.proxy import admission
from tests.helpers.proxy import JSON, answers


async def test_bad_requests_reach_no_engine(rig):
    engines = await rig.start(max_body=1 << 20)

    async def body_of_undeclared_length():
        for _ in range(64):
            yield b" " * (1 << 16)

    cases = [
        (400, b"", JSON),
        (400, b"{", JSON),
        (400, b"[]", JSON),
        (400, b"null", JSON),
        (400, b'{"a":1}x', JSON),
        (400, b'{"\xff":1}', JSON),
        (400, b'{"temperature": NaN}', JSON),
        (400, rb'{"prompt": "\ud800"}', JSON),
        (400, b'{"a":' + b"[" * 400_000 + b"]" * 400_000 + b"}", JSON),
        (400, json.dumps(dict.fromkeys(range(2000))).encode(), JSON),
        (400, b"{}", JSON | {"Authorization": "Bearer é"}),
        (413, io.BytesIO(b" " * (2 << 20)), JSON),
        (413, body_of_undeclared_length(), JSON),
        (415, gzip.compress(b"{}"), JSON | {"Content-Encoding": "gzip"}),
        (415, b"{}", {"Content-Type": "text/plain"}),
    ]
    for status, body, headers in cases:
        async with rig.post_bytes(body, headers) as reply:
            answer = await reply.json()
        assert reply.status == status
        assert answer["error"]["code"] == status

    for path, status in ("/v1/unknown", 404), ("/v1/models", 405):
        async with rig.post(path) as reply:
            answer = await reply.json()
        assert answer["error"]["code"] == status

    assert not any(engine.calls for engine in engines)
    assert await rig.metric("requests_total", outcome="rejected") == len(cases)


async def test_a_body_that_never_arrives_times_out(rig, monkeypatch):
    monkeypatch.setattr(admission, "BODY_SECONDS", 0.1)
    await rig.start()
    reader, writer = await rig.post_by_socket(b"{", length=9)
    assert b" 408 " in await reader.readline()
    writer.close()


async def test_models_come_from_a_decoder_that_works(rig):
    _, broken, working = await rig.start(decoders=2)
    broken.handler = answers(500)
    working.handler = answers(200, "the list")
    async with rig.session.get(f"{rig.url}/v1/models", headers={"Authorization": "k"}) as reply:
        assert await reply.text() == "the list"
    assert working.calls[0].headers["Authorization"] == "k"


async def test_its_own_address_as_an_engine_is_an_error(rig):
    await rig.start(prefillers=0, decoders=0)
    await rig.restart(decode=[rig.url])
    async with rig.post() as reply:
        answer = await reply.json()
    assert "its own address" in answer["error"]["message"]
