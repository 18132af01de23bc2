"""One engine behind the proxy: its state, and its open calls. monitor.py has the checks.

    State     Field     Begins when                      Ends when                New requests
    healthy   -         no other field is set            one is set               yes
    stalled   stalled   /health_generate reports no      it reports a step        a decoder, as a
                        step within `timeout`                                     last resort
    down      fault     the proxy learns of the engine,  /health answers 200, or  as when stalled
                        a call or /health fails, or      that it is draining, or
                        /health is late by half of       is late and output comes
                        `timeout`, with no output
    draining  draining  a reply says so                  /health says otherwise,  no
                                                         or is refused
    silent    silent    /health fails or is late for     /health is answered or   no
                        `timeout` with no output, or     refused, and it is not
                        stalled for `step_timeout`       stalled

If several fields are set, the engine's state is the last of them in the table. Its open calls fail
with TimeoutError when it becomes silent, and go on in every other state. No engine becomes silent
while a call that controls it is open.
"""

import asyncio
import contextlib
import enum
import logging
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

from kvconn.net.health import says_draining
from kvconn.net.registration import PREFILL
from kvconn.proxy.affinity import RecentPrefixes
from kvconn.proxy.pacing import WINDOW, Pacer

log = logging.getLogger(__name__)

WARNING_INTERVAL_SECONDS = 10.0
LONG_QUEUE = 2 * WINDOW


class EngineState(enum.StrEnum):
    """An engine's health in one word, as in the module's table."""

    HEALTHY = "healthy"
    DRAINING = "draining"
    STALLED = "stalled"
    DOWN = "down"
    SILENT = "silent"


@dataclass
class Knowledge:
    """What the proxy has learned of an engine since it was last down.

    An engine that was down may have restarted, with an empty cache or as another version.
    """

    prefixes: RecentPrefixes = field(default_factory=RecentPrefixes)
    address: str | None = None  # What a decoder needs to find this prefiller without a ticket.
    takes_legs_at_once: bool | None = None  # None until this decoder has said.
    ask_about_legs_at: float = 0.0  # It is not asked again before then.
    asked_about_cache: bool = False
    has_step_check: bool = True  # False once /health_generate has answered 404.


class Upstream:
    """The health and the open calls of one engine in one role. The event loop owns it.

    All times are those of `time.monotonic`.
    """

    def __init__(self, role: str, url: str) -> None:
        self.role = role
        self.url = url
        self.fault: str | None = "it has not been checked yet"  # Why its HTTP server is down.
        self.draining = False
        self.stalled = False
        self.silent = False
        self.control_calls = 0  # The open calls that control it, as to write a trace or to sleep.
        self.last_output = 0.0  # When it last sent a good reply or event.
        self.avoid_until = 0.0  # Until then it is chosen last, since it failed a sound request.
        self.calls: dict[asyncio.Timeout, float] = {}  # When each open call began, oldest first.
        self.last_chosen = 0.0
        self.known = Knowledge()
        self.pacer = Pacer()
        self._reserved_calls = 0
        self._next_warning = 0.0

    def __str__(self) -> str:
        name = "prefiller" if self.role == PREFILL else "decoder"
        return f"{name} {self.url}"

    @property
    def state(self) -> EngineState:
        if self.silent and (self.fault or self.stalled):
            return EngineState.SILENT
        if self.draining:
            return EngineState.DRAINING
        if self.fault:
            return EngineState.DOWN
        return EngineState.STALLED if self.stalled else EngineState.HEALTHY

    @property
    def healthy(self) -> bool:
        """Whether the engine is a first choice for new requests."""
        return not (self.fault or self.stalled or self.draining)

    @property
    def last_resort(self) -> bool:
        """Whether the engine may get a request when no healthy one is left."""
        return self.state not in (EngineState.DRAINING, EngineState.SILENT)

    @property
    def has_long_queue(self) -> bool:
        """Whether a new call would wait in the proxy for some time, behind a burst."""
        return self.pacer.waiting + self._reserved_calls >= LONG_QUEUE

    @property
    def load(self) -> int:
        return len(self.calls) + self._reserved_calls

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Count a call that is about to begin, so that requests which arrive together spread."""
        self.last_chosen = time.monotonic()
        self._reserved_calls += 1
        try:
            yield
        finally:
            self._reserved_calls -= 1

    @contextlib.asynccontextmanager
    async def call(self) -> AsyncIterator[None]:
        """Count the body of the `async with` as an open call, which `give_up_calls` can end.

        In a burst, the call first waits for its turn.
        """
        async with asyncio.timeout(None) as deadline:
            self.last_chosen = time.monotonic()
            self.calls[deadline] = self.last_chosen
            try:
                await self.pacer.wait_for_turn()
                yield
            finally:
                del self.calls[deadline]

    def give_up_calls(self) -> None:
        """Mark the engine as silent, and make each of its open calls raise TimeoutError."""
        if self.control_calls:  # Such a call may stop an engine for minutes.
            return
        if self.calls:
            log.warning("%s is silent; giving up its calls (%d)", self, len(self.calls))
        self.silent = True
        for deadline in self.calls:
            if not deadline.expired():
                deadline.reschedule(0)

    def waiting_seconds(self, now: float) -> float:
        """Return how long the oldest open call has waited since the engine's last output."""
        oldest_call = next(iter(self.calls.values()), now)
        return now - max(oldest_call, self.last_output)

    def note_output(self) -> None:
        self.last_output = time.monotonic()

    def note_refusal(self, status: int, content: bytes) -> bool:
        """Return whether a reply says that the engine is draining and did not start the request."""
        refused = says_draining(status, content)
        if refused:
            self.set_draining(True)
        return refused

    def set_draining(self, draining: bool) -> None:
        if draining and not self.draining:
            log.info("%s is draining", self)
        elif self.draining and not draining:
            self.known = Knowledge()
        self.draining = draining

    def set_fault(self, fault: str | None) -> None:
        if self.fault and not fault:
            log.info("%s is up", self)
        elif fault and not self.fault:
            log.warning("%s is down: %s", self, fault)
            self.known = Knowledge()
        self.fault = fault

    def set_stalled(self, stalled: bool) -> None:
        if stalled and not self.stalled:
            log.warning("%s does not step; avoiding it", self)
        elif self.stalled and not stalled:
            log.warning("%s steps again", self)
        self.stalled = stalled

    def warn_rarely(self, text: str) -> None:
        """Log a warning that every request might cause, unless one was logged a moment ago."""
        now = time.monotonic()
        if now >= self._next_warning:
            self._next_warning = now + WARNING_INTERVAL_SECONDS
            log.warning("%s %s", self, text)
