"""An engine that answers at once, with replies of vLLM's shape and size."""

import asyncio
import json
import socket
import threading

from aiohttp import web

from kvconn.proxy.server import BACKLOG, run_loop

EVENTS, EVENT_SECONDS = 100, 0.05
PARAMS = {"do_remote_prefill": True, "kvconn_ticket": "t" * 1600}  # as for 4,096 tokens
_REPLY = {
    "id": "cmpl-" + "0" * 32,
    "object": "text_completion",
    "created": 0,
    "model": "m",
    "choices": [{"index": 0, "text": " word", "logprobs": None, "finish_reason": None}],
}
EVENT = f"data: {json.dumps(_REPLY)}\n\n".encode()
_ANSWER = json.dumps(_REPLY).encode()
_TICKET = json.dumps(_REPLY | {"kv_transfer_params": PARAMS}).encode()


class StandIn:
    def __init__(self) -> None:
        self._held, self._go = 0, asyncio.Event()

    def start(self) -> str:
        listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=run_loop, args=(self._serve(listener),), daemon=True).start()
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def _serve(self, listener: socket.socket) -> None:
        runner = web.ServerRunner(web.Server(self._answer, access_log=None))
        await runner.setup()
        await web.SockSite(runner, listener, backlog=BACKLOG).start()
        await asyncio.Event().wait()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/go":
            self._go.set()
            return web.Response(text=str(self._held))
        body = await request.content.read()
        ends = body[:100] + body[-2000:]  # the prompt is not looked at
        if b'"do_remote_decode":' in ends:
            return web.Response(body=_TICKET, content_type="application/json")
        if b'"stream":true' not in ends:
            return web.Response(body=_ANSWER, content_type="application/json")
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        await stream.write(EVENT)
        if b'"hold":true' in ends:
            await self._hold(stream)
        await stream.write(b"data: [DONE]\n\n")
        return stream

    async def _hold(self, stream: web.StreamResponse) -> None:
        self._held += 1
        await self._go.wait()
        loop = asyncio.get_running_loop()
        began = loop.time()
        for number in range(1, EVENTS + 1):
            await asyncio.sleep(began + number * EVENT_SECONDS - loop.time())
            await stream.write(EVENT)
