"""Both legs at once: when the proxy sends them so, and how each failure ends."""

import asyncio
import json

import pytest

from kvconn.proxy import prefill
from tests.helpers.proxy import (
    DONE,
    EVENT,
    HAND_OFF,
    PARAMS,
    SHORT_TIMEOUTS,
    answers,
    never_finishes,
    until,
    waits_for,
)

RELEASED_REPLY = {PARAMS: {"kvconn_released": True, "kvconn_prefiller": "the same"}}


def hold_legs_that_came_at_once(decoder):
    """Make the decoder wait for KV that never comes, as a real one would for a failed prefill."""

    async def handler(request):
        if "kvconn_call" in decoder.calls[-1].body.get(PARAMS, {}):
            await asyncio.Event().wait()

    decoder.handler = handler


def after_call_to(engine, handler):
    """Return a handler that answers as `handler` does, once `engine` has had a call."""

    async def delayed(request):
        await until(lambda: engine.calls)
        return await handler(request)

    return delayed


async def test_the_first_token_does_not_wait_for_the_prefillers_reply(rig):
    prefiller, decoder = await rig.start_at_once()
    reply_now = asyncio.Event()
    end_now = asyncio.Event()
    prefiller.handler = waits_for(reply_now)
    decoder.handler = waits_for(end_now, EVENT)
    before = await rig.metric("hand_offs_total", way="at-once")
    async with rig.post(stream=True) as reply:
        assert await reply.content.readuntil(b"\n\n") == EVENT
        assert reply.headers[HAND_OFF] == "at-once"
        assert await rig.metric("engine_calls") == 2
        reply_now.set()
        await until(lambda: not prefiller.running)
        assert await rig.metric("engine_calls", role="prefill") == 0
        assert await rig.metric("engine_calls", role="decode") == 1
        end_now.set()
        assert await reply.read() == DONE

    (to_prefiller,) = prefiller.calls
    (to_decoder,) = decoder.calls
    assert to_prefiller.headers["X-Request-Id"] == to_decoder.headers["X-Request-Id"]
    assert to_decoder.body[PARAMS] == {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "kvconn_prefiller": prefiller.address,
        "kvconn_call": to_prefiller.body[PARAMS]["kvconn_call"],
    }
    assert await rig.metric("hand_offs_total", way="at-once") == before + 1


async def test_a_prefill_that_the_decoder_waited_for_is_not_released(rig):
    prefiller, decoder = await rig.start_at_once()
    decoder.handler = after_call_to(prefiller, answers(200, "{}"))
    for _ in range(2):
        assert await rig.way() == "at-once"
    await rig.restart()  # Stopping waits for the releases that are under way.
    assert not prefiller.released
    first, second = (call.body[PARAMS]["kvconn_call"] for call in prefiller.calls)
    assert first != second


@pytest.mark.parametrize("cause", ["released prefiller", "released decoder", "flag"])
async def test_legs_go_in_turn_unless_both_engines_and_the_flag_allow_more(rig, cause):
    prefiller, decoder = await rig.start(legs="in-turn" if cause == "flag" else "at-once")
    if cause != "released prefiller":
        prefiller.upgrade()
    if cause != "released decoder":
        decoder.upgrade()
    for _ in range(4):
        assert await rig.way() == "in-turn"
        await asyncio.sleep(0.02)
    assert all("kvconn_ticket" in call.body[PARAMS] for call in decoder.calls)
    assert len(decoder.questions) == (cause == "released decoder")
    assert await rig.metric("hand_offs_total", way="in-turn") == 4


async def test_each_pair_of_a_mix_goes_its_own_way(rig):
    prefiller, old, new = await rig.start(decoders=2)
    prefiller.upgrade()
    new.upgrade()
    for _ in range(2):
        await rig.ask(headers={"Authorization": "key"})
    await until(lambda: old.questions and new.questions)
    await asyncio.sleep(0.02)
    assert [await rig.way() for _ in range(4)] == ["in-turn", "at-once"] * 2
    assert new.questions[0]["Authorization"] == "key"
    assert new.questions[0]["X-Request-Id"] != new.calls[0].headers["X-Request-Id"]


async def test_a_decoder_that_was_down_is_asked_again(rig):
    _, decoder = await rig.start_at_once(timeout=1)
    await decoder.stop()
    await rig.wait_healthy(prefillers=1)
    decoder.description = {}
    await decoder.start(decoder.port)
    await rig.wait_healthy(prefillers=1, decoders=1)
    assert await rig.way() == "in-turn"
    await until(lambda: len(decoder.questions) == 2)


@pytest.mark.parametrize(
    "fault", ["dead", pytest.param("frozen", marks=pytest.mark.slow), "500", "drops", "aborts"]
)
async def test_a_failed_prefiller_ends_the_decoders_leg_and_another_takes_over(rig, fault):
    first, second, decoder = await rig.start_at_once(prefillers=2, **SHORT_TIMEOUTS)
    hold_legs_that_came_at_once(decoder)
    await first.inject(fault)
    assert await rig.way(stream=True) == "in-turn"
    assert decoder.calls[-1].body[PARAMS]["kvconn_ticket"] == f"{second.url} 1"

    await second.inject(fault)
    assert await rig.way(stream=True) == "failed"
    assert PARAMS not in decoder.calls[-1].body
    await until(lambda: not decoder.running)
    assert await rig.metric("engine_failures_total", role="decode") == 0


async def test_a_restarted_prefillers_ticket_goes_in_turn_and_its_address_is_learned(rig):
    prefiller, decoder = await rig.start_at_once()
    hold_legs_that_came_at_once(decoder)
    prefiller.address = "another"
    assert await rig.way() == "in-turn"
    assert decoder.calls[-1].body[PARAMS]["kvconn_ticket"] == f"{prefiller.url} 1"
    await until(lambda: not decoder.running)

    decoder.handler = None
    assert await rig.way() == "at-once"
    assert decoder.calls[-1].body[PARAMS]["kvconn_prefiller"] == "another"


async def test_without_a_ticket_the_decoder_computes_the_prompt(rig):
    prefiller, decoder = await rig.start_at_once()
    hold_legs_that_came_at_once(decoder)
    prefiller.handler = answers(200, "{}")
    assert await rig.way() == "failed"
    await until(lambda: not decoder.running)


async def test_a_lease_that_the_decoder_gave_up_does_not_end_its_leg(rig):
    prefiller, decoder = await rig.start_at_once()
    prefiller.handler = answers(200, json.dumps(RELEASED_REPLY))
    finish = asyncio.Event()
    decoder.handler = waits_for(finish)
    asyncio.get_running_loop().call_later(0.1, finish.set)
    assert await rig.way() == "at-once"
    assert len(decoder.calls) == 1


async def test_a_prefiller_that_fails_after_the_first_event_leaves_the_stream_alone(rig):
    prefiller, decoder = await rig.start_at_once()
    fail_now = asyncio.Event()
    end_now = asyncio.Event()

    async def fails(request):
        await fail_now.wait()
        return await answers(500)(request)

    prefiller.handler = fails
    decoder.handler = waits_for(end_now, EVENT)
    async with rig.post(stream=True) as reply:
        fail_now.set()
        await until(lambda: rig.metric("engine_failures_total"))
        end_now.set()
        assert await reply.read() == EVENT + DONE
    assert len(decoder.calls) == 1


@pytest.mark.parametrize("role", ["prefiller", "decoder"])
async def test_a_429_of_either_engine_reaches_the_client_and_stops_the_other(rig, role):
    engines = await rig.start_at_once()
    refusing, other = engines if role == "prefiller" else reversed(engines)
    refusing.handler = after_call_to(other, answers(429))
    other.handler = never_finishes()
    async with rig.post(stream=True) as reply:
        assert reply.status == 429
        assert await reply.text() == "its own words"
    await until(lambda: other.hang_ups)
    assert len(refusing.calls) == 1


@pytest.mark.parametrize(
    "fault",
    ["dead", pytest.param("frozen", marks=pytest.mark.slow), "500", "drops", "error event"],
)
async def test_after_a_failed_decoder_another_gets_the_same_prefill(rig, fault):
    prefiller, first, second = await rig.start_at_once(decoders=2, **SHORT_TIMEOUTS)
    await first.inject(fault)
    assert await rig.way(stream=True) == "in-turn"
    assert second.calls[0].body[PARAMS]["kvconn_ticket"] == f"{prefiller.url} 1"
    assert len(prefiller.calls) == 1


async def test_a_lease_that_a_failed_decoder_gave_up_is_made_again(rig):
    prefiller, first, second = await rig.start_at_once(decoders=2)

    async def released_at_first(request):
        prefiller.handler = None
        return await answers(200, json.dumps(RELEASED_REPLY))(request)

    prefiller.handler = released_at_first
    await first.inject("500")
    assert await rig.way() == "in-turn"
    assert second.calls[0].body[PARAMS]["kvconn_ticket"] == f"{prefiller.url} 2"
    await until(lambda: prefiller.released == [prefiller.calls[0].body[PARAMS]["kvconn_call"]])


async def test_the_only_decoders_error_stops_the_prefill_and_it_then_computes_the_prompt(rig):
    prefiller, decoder = await rig.start_at_once()

    async def fails_once(request):
        decoder.handler = None
        return await answers(500)(request)

    prefiller.handler = never_finishes()
    decoder.handler = after_call_to(prefiller, fails_once)
    assert await rig.way() == "failed"
    await until(lambda: prefiller.hang_ups and prefiller.released)


async def test_a_request_that_fails_wherever_it_goes_spares_most_engines(rig):
    engines = await rig.start_at_once(prefillers=3, decoders=3)
    for engine in engines[3:]:
        engine.handler = answers(500)
    async with rig.post() as reply:
        assert reply.status == 500
    assert sum(len(decoder.calls) for decoder in engines[3:]) == 4
    await until(lambda: engines[0].released)


@pytest.mark.parametrize("prefilled", [False, True])
async def test_a_hang_up_before_any_output_stops_both_and_releases_the_prefill(rig, prefilled):
    prefiller, decoder = await rig.start_at_once()
    prefiller.handler = None if prefilled else never_finishes()
    decoder.handler = never_finishes()
    request = asyncio.create_task(rig.ask())
    await until(lambda: prefiller.calls and decoder.calls)
    await asyncio.sleep(0.02)
    request.cancel()
    await until(lambda: decoder.hang_ups and prefiller.released)
    await rig.wait_idle()
    (call,) = prefiller.calls
    name = call.body[PARAMS]["kvconn_call"]
    assert prefiller.released == [f"{prefiller.url} 1" if prefilled else name]


async def test_a_prefill_that_outlasts_the_answer_is_stopped(rig):
    prefiller, _ = await rig.start_at_once()
    prefiller.handler = never_finishes()
    assert await rig.way() == "at-once"
    await until(lambda: prefiller.hang_ups and prefiller.released)
    await rig.wait_idle()


@pytest.mark.parametrize("cause", ["late", "stale"])
async def test_a_ticket_that_a_streaming_decoder_did_without_is_released(rig, cause):
    prefiller, decoder = await rig.start_at_once()
    reply_now = asyncio.Event()
    end_now = asyncio.Event()
    prefiller.handler = waits_for(reply_now)
    decoder.handler = waits_for(end_now, EVENT)
    async with rig.post(stream=True) as reply:
        if cause == "late":
            await asyncio.sleep(prefill.LATE_SECONDS)
        else:
            prefiller.address = "another"
        reply_now.set()
        await until(lambda: prefiller.calls and not prefiller.running)
        end_now.set()
        assert await reply.read() == EVENT + DONE
    await until(lambda: prefiller.released == [f"{prefiller.url} 1"])


async def test_requests_that_arrive_together_spread_over_both_kinds_of_engine(rig):
    engines = await rig.start_at_once(prefillers=2, decoders=2)
    finish = asyncio.Event()
    for engine in engines:
        engine.handler = waits_for(finish)
    prompts = [f"{'shared ' * 200}{number}" for number in range(40)]
    requests = asyncio.gather(*(rig.way(prompt=prompt) for prompt in prompts))
    await until(lambda: sum(engine.running for engine in engines) == 80)
    assert max(engine.running for engine in engines) <= 24
    finish.set()
    assert set(await requests) == {"at-once"}
    await rig.wait_idle()
