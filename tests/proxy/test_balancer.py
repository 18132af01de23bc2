"""Which engine gets a request. test_registration.py tests how engines join and leave."""

import asyncio
import random

from tests.helpers.proxy import CHAT, EVENT, never_finishes, until, waits_for


def message(seed, size=600, role="user"):
    return {"role": role, "content": random.Random(seed).randbytes(size // 2).hex()}


async def prefiller_of(rig, prefillers, messages, **fields):
    """Send a chat, and return the index of the one prefiller that got it."""
    before = [len(engine.calls) for engine in prefillers]
    await rig.ask(CHAT, messages=messages, **fields)
    (chosen,) = [i for i, engine in enumerate(prefillers) if len(engine.calls) > before[i]]
    return chosen


async def test_the_least_loaded_decoder_is_chosen(rig):
    busy, idle = await rig.start(prefillers=0, decoders=2)
    busy.handler = never_finishes(EVENT)
    async with rig.post(stream=True):
        for _ in range(3):
            reply = await rig.ask()
            assert reply["by"] == idle.url


async def test_chats_spread_and_then_keep_their_prefillers_as_they_grow(rig):
    *prefillers, _ = await rig.start(prefillers=3)
    short_system_prompt = message("system", size=100, role="system")
    chats = [[short_system_prompt, message(i)] for i in range(6)]
    first_choices = [await prefiller_of(rig, prefillers, chat) for chat in chats]
    assert sorted(first_choices) == [0, 0, 1, 1, 2, 2]

    for turn in range(3):
        for i in random.Random(turn).sample(range(6), 6):
            chats[i].append(message(f"{i} {turn}", size=200, role="assistant"))
            chats[i].append(message(f"{turn} {i}", size=200))
            assert await prefiller_of(rig, prefillers, chats[i]) == first_choices[i]


async def test_a_shared_prefix_attracts_requests_but_does_not_overload_a_prefiller(rig):
    *prefillers, _ = await rig.start(prefillers=2)
    system_prompt = message("system", size=8000, role="system")
    chats = [[system_prompt, message(i)] for i in range(20)]
    for chat in chats[:3]:
        assert await prefiller_of(rig, prefillers, chat) == 0
    assert await prefiller_of(rig, prefillers, [system_prompt], cache_salt="another") == 1

    finish = asyncio.Event()
    for engine in prefillers:
        engine.handler = waits_for(finish)
    requests = asyncio.gather(*(rig.ask(CHAT, messages=chat) for chat in chats))
    await until(lambda: sum(engine.running for engine in prefillers) == 20)
    assert max(engine.running for engine in prefillers) <= 12
    finish.set()
    await requests
