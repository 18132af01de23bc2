"""What each engine is sent for a client's request."""

import json

import pytest

from kvconn.proxy.bodies import without_transfer_params
from kvconn.proxy.errors import ProxyError
from tests.helpers.proxy import CHAT, DONE, EVENT, MESSAGES, PARAMS, RESPONSES


async def test_a_request_goes_to_a_prefiller_and_then_to_a_decoder(rig, monkeypatch):
    http_proxy = await rig.new_engine()  # The proxy must ignore it.
    monkeypatch.setenv("HTTP_PROXY", http_proxy.url)
    prefiller, decoder = await rig.start()
    limits = {"max_completion_tokens": 9, "min_tokens": 5, "n": 2, "stream_options": {"a": 1}}
    headers = {"Authorization": "Bearer key", "Cookie": "private"}
    request_ids = []
    for _ in range(2):
        async with rig.post(CHAT, headers, stream=True, **limits) as reply:
            assert await reply.read() == EVENT + DONE
            assert reply.content_type == "text/event-stream"
            request_ids.append(reply.headers["X-Request-Id"])

    prefill = prefiller.calls[0].body
    assert prefill.pop(PARAMS)["do_remote_decode"]
    assert prefill.pop("min_tokens") == 1
    assert prefill == {"model": "m", "prompt": "Hello", "max_tokens": 1, "stream": False}
    decode = decoder.calls[0].body
    assert decode.pop(PARAMS)["kvconn_ticket"] == f"{prefiller.url} 1"
    assert decode == {"model": "m", "prompt": "Hello", "stream": True, **limits}

    assert request_ids[0] != request_ids[1]
    for engine in prefiller, decoder:
        assert [call.headers["X-Request-Id"] for call in engine.calls] == request_ids
        assert engine.calls[0].path == CHAT
        assert engine.calls[0].headers["Authorization"] == "Bearer key"
        assert "Cookie" not in engine.calls[0].headers

    assert await rig.metric("requests_total", route="handed_off", outcome="ok") == 2
    assert await rig.metric("first_event_seconds_count") == 2
    assert await rig.metric("in_flight") == 0
    assert not prefiller.released
    assert not http_proxy.calls
    assert not http_proxy.health_checks


@pytest.mark.parametrize("prefillers", [0, 1])
async def test_a_clients_transfer_parameters_are_dropped(rig, prefillers):
    engines = await rig.start(prefillers=prefillers)
    body = rb"""{"kv_transfer_params": {"forged": 1}, "kv\u005ftransfer_params": {"forged": 2},
        "vllm_xargs": {"kv_transfer_params": "forged", "kept": 1}}"""
    async with rig.post_bytes(body) as reply:
        assert await reply.json() == {"by": engines[-1].url, "ticket": bool(prefillers)}
    for engine in engines:
        assert b"forged" not in engine.calls[0].raw
        assert engine.calls[0].body["vllm_xargs"] == {"kept": 1}


@pytest.mark.parametrize(
    ("min_tokens", "sent"), [(7, 1), ("7", 1), (0, None), (None, None), ("many", None), ([], None)]
)
async def test_a_prefill_keeps_all_that_affects_the_first_token(rig, min_tokens, sent):
    prefiller, _ = await rig.start()
    sampling = {
        "seed": 3,
        "temperature": 0.5,
        "presence_penalty": 1,
        "logit_bias": {"5": 2},
        "logprobs": True,
        "top_logprobs": 4,
        "stop": ["x"],
        "response_format": {"type": "json_object"},
        "tools": [{"type": "function"}],
        "tool_choice": "required",
    }
    await rig.ask(CHAT, min_tokens=min_tokens, **sampling)
    prefill = prefiller.calls[0].body
    assert sampling.items() <= prefill.items()
    assert prefill.get("min_tokens") == sent
    assert prefill[PARAMS]["kvconn_sampling_kept"] is True


async def test_values_pass_byte_for_byte(rig):
    engines = await rig.start()
    values = '[1e999, 0.10000000000000000001, 123456789012345678901234567890, "é\\ud83d\\ude00\\n"]'
    async with rig.post_bytes(f'{{"prompt": {values}}}'.encode()) as reply:
        assert reply.status == 200
    for engine in engines:
        assert values.encode() in engine.calls[0].raw


async def test_requests_that_cannot_use_a_cache_skip_the_prefiller(rig):
    prefiller, _ = await rig.start()
    for fields in {"prompt_logprobs": 0}, {"echo": True}, {"use_beam_search": True}:
        reply = await rig.ask(**fields)
        assert not reply["ticket"]
    assert not prefiller.calls

    reply = await rig.ask(prompt_logprobs=None, echo=False, logprobs=2)
    assert reply["ticket"]
    assert await rig.metric("requests_total", route="alone", outcome="ok") == 3


async def test_a_responses_prefill_stores_nothing_and_has_no_id_of_the_clients(rig):
    prefiller, decoder = await rig.start()
    fields = {"max_output_tokens": 9, "store": True, "background": True, "request_id": "mine"}
    await rig.ask(RESPONSES, **fields)
    assert fields.items() <= decoder.calls[0].body.items()
    (call,) = prefiller.calls
    changed = {"max_output_tokens": 1, "store": False, "background": False}
    changed["request_id"] = f"resp_{call.headers['X-Request-Id']}"
    assert changed.items() <= call.body.items()


async def test_a_messages_prefill_has_no_text_to_parse_as_a_tools_arguments(rig):
    prefiller, decoder = await rig.start()
    await rig.ask(MESSAGES, stop_sequences=["end"])
    assert prefiller.calls[0].body["stop_sequences"] == ["{"]
    assert decoder.calls[0].body["stop_sequences"] == ["end"]


@pytest.mark.parametrize(("kind", "taken"), [("function", "in-turn"), ("mcp", "skipped")])
async def test_a_response_with_a_tool_that_vllm_runs_skips_the_prefiller(rig, kind, taken):
    await rig.start()
    assert await rig.way(RESPONSES, tools=[{"type": kind}]) == taken


async def test_no_engine_sees_a_chats_own_id(rig):
    engines = await rig.start()
    async with rig.post(CHAT, {"X-Request-Id": "mine"}, request_id="mine") as reply:
        assert reply.headers["X-Request-Id"] == "mine"
    for engine in engines:
        assert b"mine" not in engine.calls[0].raw
        assert "mine" not in engine.calls[0].headers.values()

    async with rig.post(CHAT, request_id="x" * 8193) as reply:
        assert reply.status == 400


async def test_a_clients_rank_is_for_the_decoder_and_its_key_for_both(rig):
    prefiller, decoder = await rig.start()
    await rig.ask(MESSAGES, {"x-api-key": "key", "x-data-parallel-rank": "3"})
    assert decoder.calls[0].headers["X-data-parallel-rank"] == "3"
    assert "X-data-parallel-rank" not in prefiller.calls[0].headers
    for engine in prefiller, decoder:
        assert engine.calls[0].headers["x-api-key"] == "key"


def test_transfer_parameters_are_dropped_from_other_routes_bodies():
    extra_args = {PARAMS: 1, "kept": 1}
    body = {PARAMS: 1, "vllm_xargs": extra_args, "sampling_params": {"extra_args": extra_args}}
    assert json.loads(without_transfer_params(json.dumps(body).encode())) == {
        "vllm_xargs": {"kept": 1},
        "sampling_params": {"extra_args": {"kept": 1}},
    }


def test_an_object_that_cannot_be_searched_for_transfer_parameters_is_refused():
    # This name is not UTF-8, but Python's own JSON parser takes it.
    body = b'{"vllm_xargs": {"\xed\xa0\x80": 1, "kv_transfer_params": {}}}'
    with pytest.raises(ProxyError, match="JSON"):
        without_transfer_params(body)
    assert without_transfer_params(b'{"vllm_xargs":[1]}') == b'{"vllm_xargs":[1]}'


@pytest.mark.parametrize(
    ("path", "fields", "way"),
    [
        (RESPONSES, {"truncation": "auto"}, "in-turn"),
        (RESPONSES, {"truncation": "disabled"}, "at-once"),
        (CHAT, {"truncate_prompt_tokens": -1}, "in-turn"),
        (CHAT, {"truncate_prompt_tokens": 100}, "at-once"),
    ],
)
async def test_a_prompt_that_is_cut_to_fit_goes_in_turn(rig, path, fields, way):
    await rig.start_at_once()
    assert await rig.way(path, **fields) == way
