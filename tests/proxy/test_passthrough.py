"""The routes that the proxy only passes on to a decoder."""

from aiohttp import web

from tests.helpers.proxy import EVENT, PARAMS, answers, streams


async def test_models_come_from_a_decoder_that_works(rig):
    _, broken, working = await rig.start(decoders=2)
    broken.handler = answers(500)
    working.handler = answers(200, "the list")
    async with rig.session.get(f"{rig.url}/v1/models", headers={"Authorization": "k"}) as reply:
        assert await reply.text() == "the list"
    assert working.calls[0].headers["Authorization"] == "k"
    assert await rig.metric("passed_requests_total", outcome="ok") == 1


async def test_the_body_its_type_and_the_query_pass_unchanged(rig):
    prefiller, decoder = await rig.start()

    async def echo_query(request):
        return web.json_response(dict(request.query))

    decoder.handler = echo_query
    headers = {"Content-Type": "multipart/form-data; boundary=Xy"}
    url = f"{rig.url}/v1/audio/transcriptions?a=1%262&b=%C3%A9"
    async with rig.session.post(url, data=b"{ }", headers=headers) as reply:
        assert await reply.json() == {"a": "1&2", "b": "é"}
    assert decoder.calls[0].raw == b"{ }"
    assert decoder.calls[0].headers["Content-Type"] == headers["Content-Type"]
    assert not prefiller.calls


async def test_a_stream_passes_and_a_clients_transfer_parameters_do_not(rig):
    _, decoder = await rig.start()
    decoder.handler = streams(EVENT, EVENT)
    forged = {PARAMS: {"forged": 1}}
    fields = {"sampling_params": {"extra_args": forged}, **forged}
    assert await rig.ask("/inference/v1/generate", stream=True, **fields) == 2 * EVENT
    assert b"forged" not in decoder.calls[0].raw
