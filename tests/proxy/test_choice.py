"""Which engine gets a request."""

import asyncio
import random

from kvconn.proxy import balancer
from tests.helpers.proxy import EVENT, until, waits

CHAT = "/v1/chat/completions"


def turn(seed, size=600, role="user"):
    return {"role": role, "content": random.Random(seed).randbytes(size // 2).hex()}


async def prefiller_of(site, prefillers, *messages, **fields):
    before = [len(engine.calls) for engine in prefillers]
    await site.ask(CHAT, messages=messages, **fields)
    (chosen,) = (i for i, engine in enumerate(prefillers) if len(engine.calls) > before[i])
    return chosen


async def test_the_least_loaded_decoder_is_chosen(site):
    first, second = await site.start(0, 2)
    first.act = waits(asyncio.Event(), EVENT)
    async with site.post(stream=True):
        assert {(await site.ask())["by"] for _ in range(3)} == {second.url}


async def test_chats_spread_and_then_keep_their_prefillers_as_they_grow(site):
    *prefillers, _ = await site.start(3)
    chats = [[turn("system", 100, "system"), turn(i)] for i in range(6)]
    homes = [await prefiller_of(site, prefillers, *chat) for chat in chats]
    assert sorted(homes) == [0, 0, 1, 1, 2, 2]
    for step in range(3):
        for i in random.Random(step).sample(range(6), 6):
            chats[i] += turn(f"{i} {step}", 200, "assistant"), turn(f"{step} {i}", 200)
            assert await prefiller_of(site, prefillers, *chats[i]) == homes[i]


async def test_a_shared_prefix_attracts_but_does_not_overload(site):
    *prefillers, _ = await site.start(2)
    system = turn("system", 8000, "system")
    assert {await prefiller_of(site, prefillers, system, turn(i)) for i in range(3)} == {0}
    assert await prefiller_of(site, prefillers, system, cache_salt="another") == 1
    gate = asyncio.Event()
    for engine in prefillers:
        engine.act = waits(gate)
    asked = asyncio.gather(*(site.ask(CHAT, messages=[system, turn(i)]) for i in range(20)))
    await until(lambda: sum(engine.running for engine in prefillers) == 20)
    assert max(engine.running for engine in prefillers) <= 12
    gate.set()
    await asked


def test_old_prefixes_are_forgotten(monkeypatch):
    monkeypatch.setattr(balancer, "MAX_RECENT_PREFIXES", 100)
    seen = balancer.RecentPrefixes()
    hot, *prompts = (
        balancer.hash_prefixes("m", random.Random(i).randbytes(1000)) for i in range(20)
    )
    for prompt in prompts:
        seen.add(hot)
        seen.add(prompt)
    assert seen.match(hot) > 0.85 and seen.match(prompts[-1]) > 0.85 and not seen.match(prompts[0])
