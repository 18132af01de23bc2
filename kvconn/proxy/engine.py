"""What the proxy knows of one engine, and the calls that wait on it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

from kvconn.net.registration import PREFILL
from kvconn.proxy.affinity import Seen

log = logging.getLogger(__name__)

COMPLAIN_SECONDS = 10.0


class Engine:
    def __init__(self, role: str, url: str) -> None:
        self.role, self.url, self.seen = role, url, Seen()
        self.fault: str | None = "it has not been checked yet"  # of its HTTP server
        self.stalled = False  # the server answers, and the model does not step
        self.silent = False  # so long that its calls were cut
        self.profiling = 0
        self.heard = self.picked = self.shunned_until = self._complain_at = 0.0
        self.calls: dict[asyncio.Timeout, float] = {}  # with their starts, oldest first

    def __str__(self) -> str:
        return f"{'prefiller' if self.role == PREFILL else 'decoder'} {self.url}"

    @property
    def healthy(self) -> bool:
        return not (self.fault or self.stalled)

    @contextlib.asynccontextmanager
    async def call(self) -> AsyncIterator[None]:
        """No deadline of its own, since honest work takes any time. `cut` raises TimeoutError."""
        async with asyncio.timeout(None) as deadline:
            self.calls[deadline] = time.monotonic()
            try:
                yield
            finally:
                del self.calls[deadline]

    def cut(self) -> None:
        if self.profiling:  # writing a trace stops an engine for minutes
            return
        if self.calls:
            log.warning("%s is silent; giving up its calls (%d)", self, len(self.calls))
        self.silent = True
        for deadline in self.calls:
            if not deadline.expired():
                deadline.reschedule(0)

    def set_fault(self, fault: str | None) -> None:
        if self.fault and not fault:
            log.info("%s is up", self)
        elif fault and not self.fault:
            log.warning("%s is down: %s", self, fault)
        self.fault = fault

    def set_stalled(self, stalled: bool) -> None:
        if stalled != self.stalled:
            log.warning("%s %s", self, "does not step; avoiding it" if stalled else "steps again")
        self.stalled = stalled

    def complain(self, text: str) -> None:
        """For what may happen on every request."""
        if (now := time.monotonic()) >= self._complain_at:
            self._complain_at = now + COMPLAIN_SECONDS
            log.warning("%s %s", self, text)
