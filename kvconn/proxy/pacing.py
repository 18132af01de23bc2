"""Feeding a burst of calls to an engine no faster than its HTTP server takes them in.

vLLM's HTTP server has one event loop. Given thousands of requests at once, it answers nothing for
many seconds, not even /health, and cannot be told from a frozen one. So the proxy sends only WINDOW
calls ahead of a marker. That is a call to /health on a new connection, so its answer shows that the
server has accepted theirs. A busy server accepts slowly, and a call could otherwise starve while
later ones reuse old connections. The other calls wait their turn, with no socket.

This limits how fast calls begin, and not how many are open. At least half of WINDOW can begin in
the time that one marker takes.
"""

import asyncio
from collections.abc import Awaitable, Callable

from kvconn.proxy.client import CALL_ERRORS

WINDOW = 128


class Pacer:
    """The calls to one engine that wait, or that no marker has followed. The event loop owns it."""

    def __init__(self) -> None:
        self.waiting = 0
        self._places = asyncio.Semaphore(WINDOW)
        self._unmarked = 0
        self._needs_marker = asyncio.Event()

    async def wait_for_turn(self) -> None:
        """Return when a call may begin, which is at once unless there is a burst."""
        self.waiting += 1
        try:
            await self._places.acquire()
        finally:
            self.waiting -= 1
        self._unmarked += 1
        if self._unmarked >= WINDOW // 2:  # With half of the places left, steady calls never wait.
            self._needs_marker.set()

    async def run(self, send_marker: Callable[[], Awaitable[object]]) -> None:
        """Send markers when they are needed, until cancelled."""
        while True:
            await self._needs_marker.wait()
            self._needs_marker.clear()
            marked = self._unmarked
            self._unmarked = 0
            await _wait_for_marker(send_marker)
            for _ in range(marked):
                self._places.release()


async def _wait_for_marker(send_marker: Callable[[], Awaitable[object]]) -> None:
    """Return once a marker is answered or fails, but send another for one that is only late.

    If the engine is frozen or accepts no connection, the health checks give up the calls that wait.
    """
    while True:
        try:
            await send_marker()
        except TimeoutError:
            continue
        except CALL_ERRORS:
            pass  # The calls that wait will fail as quickly, and go to other engines.
        return
