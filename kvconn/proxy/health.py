"""Telling a dead or frozen engine from a busy one."""

import asyncio
import errno
import time

from kvconn.proxy.client import FAILURES, Client, cause
from kvconn.proxy.engine import Engine
from kvconn.proxy.settings import Settings

MUTE = errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH
OURS = errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM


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
        """Even a refusal ends in a cut: after SIGTERM, vLLM leaves its open requests hanging."""
        engine, misses, well = self._engine, 0, time.monotonic()
        while True:
            asked = time.monotonic()
            fault, code = await self._check()
            mute = code in MUTE
            if not fault:
                misses, well = 0, time.monotonic()
                engine.set_fault(None)
            elif code not in OURS and not (mute and engine.heard > asked):  # or merely overloaded
                misses += 1
                engine.set_fault(fault)
            # It takes two misses, or a pause of this process would pass for the engine's.
            if misses > 1 and time.monotonic() - max(well, engine.heard) >= self._timeout:
                engine.cut()
            if not (mute or engine.stalled):
                engine.silent = False
            if not (mute and misses == 1):
                await asyncio.sleep(self._pause / 2 if fault else self._pause)

    async def _check(self) -> tuple[str | None, int | None]:
        """Its fault, with any errno."""
        try:
            status, _ = await self._client.fetch(f"{self._engine.url}/health", self._timeout / 2)
        except TimeoutError as error:
            return cause(error), errno.ETIMEDOUT
        except FAILURES as error:
            return cause(error), getattr(error, "errno", None)
        return None if status == 200 else f"its /health answers {status}", None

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
