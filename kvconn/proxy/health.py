"""Telling a dead or frozen engine from a busy one."""

import asyncio
import errno
import time

from kvconn.proxy.client import FAILURES, Client, cause
from kvconn.proxy.engine import Engine
from kvconn.proxy.settings import Settings

UNREACHABLE = errno.EHOSTUNREACH, errno.ENETUNREACH


class Watch:
    def __init__(self, engine: Engine, client: Client, settings: Settings) -> None:
        self._engine, self._client = engine, client
        self._timeout, self._step_timeout = settings.timeout, settings.step_timeout
        self._pause = min(settings.timeout / 5, 1)
        self._tasks = asyncio.create_task(self._server()), asyncio.create_task(self._steps())

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _server(self) -> None:
        engine, misses, well = self._engine, 0, time.monotonic()
        while True:
            asked = time.monotonic()
            fault, mute = await self._check()
            if mute and engine.heard > asked:  # overloaded, and still serving
                misses = 0
                await asyncio.sleep(self._pause)
                continue
            engine.set_fault(fault)
            misses = misses + 1 if mute else 0
            well = max(well, engine.heard) if fault else time.monotonic()
            # It takes two misses, or a pause of this process would pass for the engine's.
            # One that refuses checks may be finishing its requests before it stops.
            if misses > 1 or (engine.calls and asked - well > self._step_timeout):
                engine.cut()
            elif not (mute or engine.stalled):
                engine.silent = False
            if misses != 1:
                await asyncio.sleep(self._pause / 2 if fault else self._pause)

    async def _check(self) -> tuple[str | None, bool]:
        """Its fault, and whether nothing at all came back."""
        try:
            status, _ = await self._client.fetch(f"{self._engine.url}/health", self._timeout / 2)
        except FAILURES as error:
            mute = isinstance(error, TimeoutError) or getattr(error, "errno", 0) in UNREACHABLE
            return cause(error), mute
        return None if status == 200 else f"its /health answers {status}", False

    async def _steps(self) -> None:
        """vLLM's /health stays well when the process that runs the model is frozen."""
        engine, well = self._engine, time.monotonic()
        while True:
            await asyncio.sleep(self._pause)
            if not engine.stalled:
                well = time.monotonic()
                # Asking an idle engine would make it run the model.
                waiting_since = max(next(iter(engine.calls.values()), well), engine.heard)
                if engine.fault or well - waiting_since < self._pause:
                    continue
            engine.set_stalled(not await self._stepped())
            if engine.profiling:
                well = time.monotonic()
            elif engine.stalled and time.monotonic() - well >= self._step_timeout:
                engine.cut()

    async def _stepped(self) -> bool:
        """The engine answers this between two steps."""
        engine, seconds = self._engine, self._step_timeout
        late = asyncio.get_running_loop().call_later(self._timeout, self._late)
        try:
            url = f"{engine.url}/health_generate?timeout_s={seconds}"
            status, reply = await self._client.fetch(url, seconds + self._timeout)
        except FAILURES:
            return True  # the server's fault, which the other check finds
        finally:
            late.cancel()
        # An idle engine tries its model, which some devices cannot do. That is still an answer.
        return status != 503 or b"probe_failed" in reply

    def _late(self) -> None:
        if not self._engine.fault:
            self._engine.set_stalled(True)
