"""Giving a prefiller its blocks back when no decoder will take them."""

import asyncio
import contextlib
from collections.abc import Coroutine, Mapping
from typing import Any

from msgspec import Raw

from kvconn.proxy.bodies import COMPLETIONS, Body, params_in, rejection
from kvconn.proxy.client import FAILURES, Client
from kvconn.proxy.engine import Engine

CALL_SECONDS = 30.0  # by then the lease has run out anyway
CLOSE_SECONDS = 1.0


class Leases:
    """The prefiller itself is asked: it is the one engine that is sure to accept the caller."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._tasks: set[asyncio.Task[None]] = set()

    def release(self, prefiller: Engine, headers: Mapping[str, str], params: Raw) -> None:
        """Harmless if a decoder holds the ticket, or has used it."""
        self._start(self._reject(prefiller, headers, params))

    def release_unseen(self, prefiller: Engine, headers: Mapping[str, str], body: Body) -> None:
        """For a prefill that was hung up on, when some or all of it may just have finished.

        Its ticket is lost. But prefills under one request id are a family, which a rejection of
        any one ticket frees, so a tiny prefill gets another.
        """
        self._start(self._sweep(prefiller, headers, body.path, body.smallest_prefill()))

    async def close(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=CLOSE_SECONDS)
        for task in self._tasks:
            task.cancel()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _sweep(
        self, prefiller: Engine, headers: Mapping[str, str], path: str, body: bytes
    ) -> None:
        with contextlib.suppress(*FAILURES):
            _, reply = await self._client.fetch(prefiller.url + path, CALL_SECONDS, headers, body)
            if params := params_in(reply):
                await self._reject(prefiller, headers, params)

    async def _reject(self, prefiller: Engine, headers: Mapping[str, str], params: Raw) -> None:
        with contextlib.suppress(*FAILURES):
            url = prefiller.url + COMPLETIONS
            await self._client.fetch(url, CALL_SECONDS, headers, rejection(params))
