"""The proxy's HTTP interface: the requests that it refuses, and its access log."""

import gzip
import io
import json
import logging

from tests.helpers.proxy import JSON, never_finishes, until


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


async def test_its_own_address_as_an_engine_is_an_error(rig):
    await rig.start(prefillers=0, decoders=0)
    await rig.restart(decode=[rig.url])
    async with rig.post() as reply:
        answer = await reply.json()
    assert "its own address" in answer["error"]["message"]


async def test_each_request_of_a_client_is_one_line_of_the_log(rig, caplog):
    caplog.set_level(logging.INFO, "kvconn.proxy.access")

    def lines():
        return [record.message for record in caplog.records if record.name.endswith(".access")]

    _, decoder = await rig.start()  # This polls /health, which is not logged.
    async with rig.post("/v1/completions?key=private", stream=True) as reply:
        await reply.read()
    async with rig.post("/a%0Aforged line"):
        pass
    decoder.handler = never_finishes()
    _, writer = await rig.post_by_socket(b"{}", length=2)
    await until(lambda: decoder.running)
    writer.close()
    await until(lambda: len(lines()) == 3)

    served, unknown, hung_up = lines()
    assert served.startswith('client=127.0.0.1 method=POST path="/v1/completions" status=200 ')
    assert f'outcome=ok id="{reply.headers["X-Request-Id"]}" way=in-turn' in served
    assert r'path="/a\nforged line" status=404' in unknown
    assert "status=499" in hung_up

    decoder.handler = None
    await rig.restart(access_log=False)
    await rig.ask()
    assert len(lines()) == 3


async def test_the_count_of_healthy_engines_is_there_at_zero(rig):
    await rig.start(prefillers=0)
    async with rig.session.get(f"{rig.url}/metrics") as reply:
        text = await reply.text()
    assert 'kvconn_proxy_engines{role="prefill",state="healthy"} 0.0' in text
    assert 'kvconn_proxy_engines{role="decode",state="healthy"} 1.0' in text


async def test_a_bug_in_the_proxy_counts_as_an_error(rig, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "kvconn.proxy.access")
    monkeypatch.setattr("kvconn.proxy.generation.Exchange", None)
    await rig.start()
    async with rig.post() as reply:
        assert reply.status == 500
    assert await rig.metric("requests_total", outcome="error") == 1
    assert "status=500" in caplog.text


async def test_a_long_bearer_token_is_taken(rig):
    await rig.start(prefillers=0, decoders=0)
    async with rig.post(headers={"Authorization": "Bearer " + "a" * 20_000}) as reply:
        assert reply.status == 503  # It got as far as looking for a decoder.
