"""How the proxy drains when it is told to stop."""

import asyncio

import aiohttp
import pytest

from tests.helpers.proxy import DONE, EVENT, never_finishes, until, waits_for


async def port_is_closed(rig):
    try:
        _, writer = await asyncio.open_connection("127.0.0.1", rig.settings.port)
    except ConnectionError:
        return True
    writer.close()
    return False


async def test_open_requests_finish_and_new_connections_are_refused(rig):
    _, decoder = await rig.start()
    finish = asyncio.Event()
    decoder.handler = waits_for(finish, EVENT)
    stream = asyncio.create_task(rig.ask(stream=True))
    reader, uploader = await rig.post_by_socket(b"{", length=2)
    await until(lambda: decoder.running)

    stopped = asyncio.create_task(rig.restart())
    await until(lambda: port_is_closed(rig))
    decoder.handler = None
    uploader.write(b"}")
    response = await reader.read()
    assert response.startswith(b"HTTP/1.1 200 ")
    assert b"Connection: close" in response
    uploader.close()
    assert not stopped.done()

    finish.set()
    assert await stream == EVENT + DONE
    await stopped


async def test_a_stream_that_outlasts_the_timeout_cannot_be_taken_for_whole(rig):
    _, decoder = await rig.start(shutdown_timeout=0.2)
    decoder.handler = never_finishes(EVENT)
    async with rig.post(stream=True) as reply:
        await rig.restart()
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()
    await until(lambda: decoder.hang_ups)


async def test_during_the_delay_health_fails_and_requests_are_served(rig):
    await rig.start(shutdown_delay=600)
    stopped = asyncio.create_task(rig.restart())

    async def health_fails():
        async with rig.session.get(f"{rig.url}/health") as reply:
            return reply.status == 503

    await until(health_fails)
    async with rig.post() as reply:
        assert reply.status == 200
        assert reply.headers["Connection"] == "close"
    stopped.cancel()  # As a second signal does.
    await until(lambda: port_is_closed(rig))
