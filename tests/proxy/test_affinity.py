"""`--hand-off auto`, and the guess at an engine's prefix cache on which it rests."""

import asyncio
import json
import random

import pytest
from aiohttp import web

from kvconn.proxy import affinity
from kvconn.proxy.affinity import Prompt, RecentPrefixes
from kvconn.proxy.apis import APIS
from kvconn.proxy.bodies import RequestBody
from kvconn.proxy.events import ReplyMeter
from tests.helpers.proxy import (
    CHAT,
    COMPLETIONS,
    DONE,
    PARAMS,
    start_stream,
    until,
    waits_for,
)


def text(seed, tokens):
    return random.Random(seed).randbytes(tokens * affinity.BYTES_PER_TOKEN // 2).hex()


def message(seed, tokens, role="user"):
    return {"role": role, "content": text(seed, tokens)}


def prompt_of(path=CHAT, indent=None, **fields):
    return Prompt(RequestBody(path, json.dumps(fields, indent=indent).encode()))


def event(**choice):
    return b"data: %s\n\n" % json.dumps({"choices": [choice]}).encode()


def replies_with(decoder, content):
    async def handler(request):
        if not decoder.calls[-1].body.get("stream"):
            return web.json_response({"choices": [{"message": {"content": content}}]})
        half = len(content) // 2
        events = [event(delta={"content": part}) for part in (content[:half], content[half:])]
        return await start_stream(request, *events, DONE)

    decoder.handler = handler


async def send(rig, decoders, messages, **fields):
    """Send a chat. Return its way, and the index of the one decoder that got it."""
    before = [len(engine.calls) for engine in decoders]
    way = await rig.way(CHAT, messages=messages, **fields)
    (chosen,) = [i for i, engine in enumerate(decoders) if len(engine.calls) > before[i]]
    return way, chosen


async def test_only_auto_skips_the_prefiller_and_only_below_the_threshold(rig):
    prefiller, decoder = await rig.start(hand_off="auto", hand_off_tokens=100)
    assert await rig.way(prompt=list(range(1000, 1099))) == "skipped"
    assert await rig.way(prompt=text("short", 90)) == "skipped"
    assert not prefiller.calls
    assert PARAMS not in decoder.calls[0].body
    assert await rig.way(prompt=list(range(100))) == "in-turn"
    assert await rig.way(prompt=text("long", 110)) == "in-turn"
    assert await rig.metric("hand_offs_total", way="skipped") == 2
    assert await rig.metric("requests_total", route="alone") == 2

    await rig.restart(hand_off="always")
    await rig.wait_healthy(prefillers=1, decoders=1)
    assert await rig.way(prompt="short") == "in-turn"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_conversation_stays_on_its_decoder_whose_own_replies_are_not_new(rig, stream):
    _, *decoders = await rig.start(decoders=3, hand_off="auto")
    reply = message("reply", 2000, role="assistant")
    for decoder in decoders:
        replies_with(decoder, reply["content"])
    system = message("system", 100, role="system")
    chats = [[system, message(i, 30_000 if i % 2 else 600)] for i in range(6)]
    first_turns = [await send(rig, decoders, chat, stream=stream) for chat in chats]
    assert first_turns == [("in-turn", i % 3) for i in range(6)]

    for turn, (tokens, way) in enumerate([(400, "skipped"), (600, "in-turn"), (5, "skipped")]):
        for i in random.Random(turn).sample(range(6), 6):
            chats[i] += [reply, message(f"{turn} {i}", tokens)]
            assert await send(rig, decoders, chats[i], stream=stream) == (way, i % 3)


async def test_a_decoder_that_is_far_busier_loses_the_conversation(rig):
    _, *decoders = await rig.start(decoders=2, hand_off="auto")
    chat = [message("history", 1000)]
    assert await send(rig, decoders, chat) == ("in-turn", 0)
    finish = asyncio.Event()
    for decoder in decoders:
        decoder.handler = waits_for(finish)
    requests = asyncio.gather(*(rig.way(CHAT, messages=chat) for _ in range(6)))
    await until(lambda: sum(decoder.running for decoder in decoders) == 6)
    assert [decoder.running for decoder in decoders] == [5, 1]
    finish.set()
    assert sorted(await requests) == ["in-turn"] + ["skipped"] * 5


async def test_a_decoder_holds_nothing_of_a_request_that_it_refused_or_after_it_was_down(rig):
    _, decoder = await rig.start(hand_off="auto", timeout=1)
    prompt = text("history", 1000)
    await decoder.inject("500")
    async with rig.post(prompt=prompt) as reply:
        assert reply.status == 500
    decoder.handler = None
    assert [await rig.way(prompt=prompt) for _ in range(2)] == ["in-turn", "skipped"]

    await decoder.stop()
    await rig.wait_healthy(prefillers=1)
    await decoder.start(decoder.port)
    await rig.wait_healthy(prefillers=1, decoders=1)
    assert await rig.way(prompt=prompt) == "in-turn"


@pytest.mark.parametrize(
    ("labels", "ways"),
    [
        ('enable_prefix_caching="True",kv_cache_size_tokens="2100"', ["skipped", "in-turn"]),
        ('enable_prefix_caching="False",kv_cache_size_tokens="9000"', ["in-turn", "in-turn"]),
        ('kv_cache_size_tokens="None"', ["skipped", "skipped"]),
    ],
)
async def test_the_proxy_remembers_no_more_than_the_decoders_cache_holds(rig, labels, ways):
    _, decoder = await rig.start(hand_off="auto")
    decoder.metrics = f"# HELP\nvllm:cache_config_info{{{labels}}} 1.0\n"
    prompts = [text(i, 1000) for i in range(3)]
    for prompt in prompts:
        await rig.way(prompt=prompt)
        await asyncio.sleep(0.05)
    assert [await rig.way(prompt=prompt) for prompt in (prompts[2], prompts[0])] == ways


@pytest.mark.parametrize("indent", [None, 2])
def test_the_new_part_of_any_next_turn_is_measured_closely(indent):
    chance = random.Random(0)
    for _ in range(50):
        sizes = [chance.choice([1, 10, 300, 20_000]) for _ in range(chance.randint(1, 5))]
        history = [message(chance.random(), size) for size in sizes]
        tools = [{"name": "a"}, {"name": "b"}]
        recent = RecentPrefixes()
        recent.add(prompt_of(messages=history, tools=tools, indent=indent), reply_tokens=900)
        history += [message("reply", 900, role="assistant"), message("next", 100)]
        match = recent.match(prompt_of(messages=history, tools=tools, indent=indent))
        assert 100 < match.new_tokens < 140


@pytest.mark.parametrize("ids", [False, True])
def test_a_completion_that_continues_another_is_recognised(ids):
    whole = random.Random(0).choices(range(10_000, 99_999), k=8300) if ids else text(0, 8300)
    earlier = whole[: len(whole) * 8000 // 8300]
    recent = RecentPrefixes()
    recent.add(prompt_of(COMPLETIONS, prompt=earlier), reply_tokens=200)
    assert 95 < recent.match(prompt_of(COMPLETIONS, prompt=whole)).new_tokens < 230
    assert recent.match(prompt_of(COMPLETIONS, prompt=whole, cache_salt="s")).held_tokens == 0


def test_new_media_count_as_a_long_prompt():
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
    recent = RecentPrefixes()
    assert recent.match(prompt_of(messages=[picture])).new_tokens > 1e9
    assert recent.match(prompt_of(COMPLETIONS, prompt_embeds="AAAA")).new_tokens > 1e9
    recent.add(prompt_of(messages=[picture]))
    question = {"role": "user", "content": 'What is "image_url"?'}
    assert recent.match(prompt_of(messages=[picture, question])).new_tokens < 30


@pytest.mark.parametrize("value", [None, "", [], {}, 5, [[]], [{}] * 100_000, [{"a": 1}] * 100_000])
def test_any_prompt_has_a_bounded_number_of_prefixes(value):
    for prompt in prompt_of(messages=value), prompt_of(COMPLETIONS, prompt=value), prompt_of():
        recent = RecentPrefixes()
        recent.add(prompt)
        assert len(prompt.prefixes) <= affinity.MAX_PIECES
        assert 0 <= recent.match(prompt).new_tokens <= prompt.tokens


def test_old_prefixes_are_forgotten(monkeypatch):
    monkeypatch.setattr(affinity, "MAX_RECENT_PREFIXES", 100)
    popular, *prompts = [prompt_of(messages=[message(i, 250)]) for i in range(20)]
    recent = RecentPrefixes()
    for prompt in prompts:
        recent.add(popular)
        recent.add(prompt)
    assert recent.match(popular).new_tokens == 0
    assert recent.match(prompts[-1]).new_tokens == 0
    assert recent.match(prompts[0]).held_tokens == 0


@pytest.mark.parametrize(
    ("events", "tokens"),
    [
        (event(text="abcd") + event(text="efgh") + b": comment\n\n" + DONE, 2),
        (event(delta={"content": None, "tool_calls": [{"function": {"arguments": "abcd"}}]}), 1),
        (event(index=0, text="abcd") + event(index=1, text="efgh"), 1),
        (event(delta={"reasoning": "hm"}) + event(delta={"content": "abcd"}), 0),
        (event(delta=5) + b"data: [\n\n", 0),
    ],
)
def test_a_replys_size_is_that_of_the_text_which_the_next_turn_repeats(events, tokens):
    meter = ReplyMeter(APIS[CHAT].answers)
    meter.add_events(events)
    assert meter.tokens == tokens
