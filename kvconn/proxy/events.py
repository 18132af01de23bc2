"""An engine's stream of server-sent events."""

import contextlib
import json
import time

import aiohttp

from kvconn.proxy.client import unaborted
from kvconn.proxy.engine import Engine

CONTENT_TYPE = "text/event-stream"
_ERROR, _DONE, _END = b'data: {"error"', b"data: [DONE]\n\n", b"\n\n"


class Events:
    def __init__(self, engine: Engine, reply: aiohttp.ClientResponse) -> None:
        self._engine, self._content, self._rest = engine, reply.content, b""
        self.done = False
        self.flowing = False  # the engine has produced output, so it has dealt with the ticket
        self.error: int | None = None  # the status in an error event

    async def read(self) -> bytes:
        """Whole events only, so that an error can follow them. Empty at the proper end."""
        if self.done:
            with contextlib.suppress(aiohttp.ClientError):
                await self._content.read()  # only a reply that is read out frees its connection
            return b""
        while piece := await self._content.readany():
            whole, end, self._rest = (self._rest + piece).rpartition(_END)
            if end:
                self._note(whole := unaborted(whole + end))
                return whole
        raise aiohttp.ClientPayloadError("the stream has no end")

    def _note(self, events: bytes) -> None:
        self.done = events.endswith(_DONE)
        if (at := events.find(_ERROR)) >= 0:
            self.flowing = self.flowing or b"data:" in events[:at]
            self.error = 500
            with contextlib.suppress(LookupError, TypeError, ValueError):
                event = events[at:].partition(_END)[0].removeprefix(b"data:")
                self.error = int(json.loads(event)["error"]["code"])
        elif not self.error and b"data:" in events:  # not a keep-alive comment
            self.flowing, self._engine.heard = True, time.monotonic()
