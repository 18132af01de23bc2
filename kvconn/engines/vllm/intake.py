"""Keeping an API server responsive while it takes in a burst of requests.

An event loop runs all that is ready before it looks at its sockets again. If thousands of requests
arrive together, vLLM parses them all in one turn, and for many seconds it sends no token and
answers no health check. A proxy paces its own calls, but the engine may have other clients.
"""

import asyncio

from kvconn.engines.vllm.compat.server import AsgiApp, AsgiReceive, AsgiScope, AsgiSend

REQUESTS_PER_TURN = 32


def with_paced_intake(app: AsgiApp) -> AsgiApp:
    """Return an application like `app`, which starts only a few POSTs in each turn of the loop."""
    loop = asyncio.get_running_loop()
    places = asyncio.Semaphore(REQUESTS_PER_TURN)

    async def serve(scope: AsgiScope, receive: AsgiReceive, send: AsgiSend) -> None:
        if scope.get("method") == "POST":
            await places.acquire()
            loop.call_soon(places.release)
        await app(scope, receive, send)

    return serve
