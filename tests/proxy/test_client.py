"""The proxy's connections to its engines."""

import asyncio

from tests.helpers.proxy import DONE, EVENT, drops_connection, until, waits_for


async def test_there_can_be_more_streams_than_aiohttps_default_pool_holds(rig):
    _, decoder = await rig.start()
    finish = asyncio.Event()
    decoder.handler = waits_for(finish, EVENT)
    requests = asyncio.gather(*(rig.ask(stream=True) for _ in range(130)))
    await until(lambda: decoder.running == 130)
    assert await rig.metric("engine_calls", role="decode") == 130
    assert await rig.metric("in_flight") == 130
    finish.set()
    assert set(await requests) == {EVENT + DONE}


async def test_pooled_connections_that_the_engine_closed_lose_no_request(rig):
    (decoder,) = await rig.start(prefillers=0)
    finish = asyncio.Event()
    decoder.handler = waits_for(finish)
    requests = asyncio.gather(*(rig.ask() for _ in range(4)))
    await until(lambda: decoder.running == 4)
    finish.set()
    await requests
    pooled = {connection.transport for connection in decoder.connections}

    async def closes_as_the_request_arrives(request):
        if request.transport in pooled:
            return await drops_connection(request)
        return None

    decoder.handler = closes_as_the_request_arrives
    await rig.ask()
    assert len(decoder.calls) == 6  # The last request came twice.
    assert await rig.metric("engine_failures_total") == 0
