"""The proxy's limits on requests, on bodies, and on clients that are slow to send."""

import asyncio
import tracemalloc

import pytest

from kvconn.proxy import admission, connections
from tests.helpers.proxy import COMPLETIONS, never_finishes, until, waits_for


def body_of(size):
    return b'{"prompt":"%s"}' % (b"a" * (size - 13))


async def status_of(rig, body):
    async with rig.post_bytes(body) as reply:
        await reply.read()
        return reply.status


async def test_past_the_limit_requests_are_refused_and_the_admitted_ones_finish(rig):
    prefiller, decoder = await rig.start(max_requests=3)
    finish = asyncio.Event()
    decoder.handler = waits_for(finish)
    admitted = asyncio.gather(rig.ask(), rig.ask(stream=True), rig.ask("/tokenize"))
    await until(lambda: decoder.running == 3)

    for path in COMPLETIONS, "/tokenize":
        async with rig.post(path) as reply:
            assert reply.status == 429
            assert reply.headers["Retry-After"] == "1"
    assert len(prefiller.calls) == 2
    assert await rig.metric("refused_total", cause="requests") == 2
    await rig.wait_healthy(prefillers=1, decoders=1)  # Operators' routes still answer.

    finish.set()
    await admitted
    await rig.ask()


async def test_with_few_open_files_admitted_requests_take_turns(rig, monkeypatch):
    few = connections.Capacity(requests=5, running=2, connections=99)
    monkeypatch.setattr(connections.Capacity, "within_open_files", lambda max_requests: few)
    prefiller, decoder = await rig.start()
    finish = asyncio.Event()
    decoder.handler = waits_for(finish)
    requests = [asyncio.create_task(rig.ask()) for _ in range(5)]

    async def all_admitted():
        return await rig.metric("in_flight") == 5 and decoder.running == 2

    await until(all_admitted)
    assert len(prefiller.calls) == 2
    requests.pop().cancel()
    finish.set()
    await asyncio.gather(*requests)


@pytest.mark.parametrize("files", [64, 1024, 4096, 20_000, 65_536, 1 << 20])
@pytest.mark.parametrize("max_requests", [1, 500, 16_384, 1 << 20])
def test_the_limits_fit_the_open_files(monkeypatch, files, max_requests):
    monkeypatch.setattr(connections.resource, "getrlimit", lambda kind: (files, files))
    capacity = connections.Capacity.within_open_files(max_requests)
    assert 1 <= capacity.running <= capacity.requests < capacity.connections
    assert capacity.connections + 2 * capacity.running < files
    if files >= 4 * max_requests:
        assert capacity.running == max_requests


@pytest.mark.parametrize("declared", [True, False])
async def test_bodies_share_one_limit(rig, declared):
    _, decoder = await rig.start(max_total_body=10_000)
    finish = asyncio.Event()
    decoder.handler = waits_for(finish)
    held = asyncio.create_task(status_of(rig, body_of(6000)))
    await until(lambda: decoder.running)

    async def in_parts():
        yield body_of(5000)[:2500]
        await asyncio.sleep(0.02)
        yield body_of(5000)[2500:]

    async with rig.post_bytes(body_of(5000) if declared else in_parts()) as reply:
        assert reply.status == 503
        assert reply.headers["Retry-After"] == "1"
    assert await rig.metric("body_bytes") == 6000
    assert await rig.metric("refused_total", cause="bodies") == 1

    fits = asyncio.create_task(status_of(rig, body_of(4000)))
    await until(lambda: decoder.running == 2)
    finish.set()
    assert await asyncio.gather(held, fits) == [200, 200]
    assert await rig.metric("body_bytes") == 0


async def test_a_declared_length_takes_no_room_and_a_hang_up_gives_all_back(rig):
    _, decoder = await rig.start(max_requests=2, max_total_body=10_000)
    _, idler = await rig.post_by_socket(b"{", length=10_000)
    await until(lambda: rig.metric("body_bytes"))
    decoder.handler = never_finishes()
    _, waiter = await rig.post_by_socket(body_of(9000), length=9000)
    await until(lambda: decoder.running)

    idler.close()
    waiter.close()
    await rig.wait_idle()
    decoder.handler = None
    assert await status_of(rig, body_of(10_000)) == 200


@pytest.mark.parametrize("trickles", [False, True])
async def test_a_body_that_does_not_arrive_times_out(rig, monkeypatch, trickles):
    monkeypatch.setattr(admission, "BODY_SECONDS", 0.3)
    await rig.start()
    reader, writer = await rig.post_by_socket(b"{", length=1 << 20)
    status_line = asyncio.create_task(reader.readline())
    while trickles and not status_line.done():
        writer.write(b" ")
        await asyncio.sleep(0.02)
    assert b" 408 " in await status_line
    writer.close()


@pytest.mark.parametrize("before", [b"", b"GET /health HTTP/1.1\r\nHost: h\r\n\r\n"])
async def test_a_header_that_never_ends_is_cut_and_a_long_answer_is_not(rig, monkeypatch, before):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.5)
    _, decoder = await rig.start()
    finish = asyncio.Event()
    decoder.handler = waits_for(finish)
    long_answer = asyncio.create_task(rig.ask())
    await until(lambda: decoder.running)

    reader, writer = await asyncio.open_connection("127.0.0.1", rig.settings.port)
    writer.write(before + b"POST /v1/completions HTTP/1.1\r\nHost: ")
    await reader.read()
    writer.close()
    finish.set()
    await long_answer


@pytest.mark.parametrize("frame", [b"%s", b'{"vllm_xargs":%s}'])
async def test_the_fields_of_a_huge_object_are_not_all_parsed(rig, frame):
    await rig.start()
    body = frame % (b"{%s}" % b",".join(b'"%d":0' % number for number in range(200_000)))
    tracemalloc.start()
    try:
        reader, writer = await rig.post_by_socket(body, len(body))
        assert b" 400 " in await reader.readline()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    writer.close()
    assert peak_bytes < 6 * len(body)  # A dict of them all would be over ten times the body.


async def test_a_body_that_an_engine_has_not_read_is_dropped_with_its_client(rig):
    (decoder,) = await rig.start(prefillers=0)
    decoder.awake.clear()
    body = body_of(24 << 20)  # The kernel's buffers take only a part of it.
    tracemalloc.start()
    try:
        _, writer = await rig.post_by_socket(body, len(body))
        await until(lambda: rig.metric("engine_calls"))
        await asyncio.sleep(0.1)
        writer.close()
        await rig.wait_idle()
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held_bytes < len(body) / 4
