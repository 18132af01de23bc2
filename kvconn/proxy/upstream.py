"""One engine behind the proxy: its open calls, and the checks that tell dead from busy.

A call to an engine has no deadline, because a long prefill or generation may take any time.
Instead, a HealthMonitor watches the engine, and gives up all of its calls once it has shown no sign
of life for too long. There are two checks, because vLLM's HTTP server and its model run in
different processes, and /health still answers 200 while the model's process is frozen.

    State     Field     Begins when                       Ends when              New requests
    healthy   -         no fault, and not stalled         either is set          yes
    down      fault     the proxy learns of the engine,   /health answers 200    a decoder, as a
                        /health fails, or a call fails                           last resort
    stalled   stalled   /health_generate reports no       it reports a step      as when down
                        step within `timeout`
    silent    silent    down for `timeout` with no        /health is answered    no
                        output, or stalled for            or refused, and it
                        `step_timeout`                    is not stalled

An engine can be down and stalled at once. Its open calls go on in both states, and fail with
TimeoutError when it becomes silent. No engine becomes silent while it starts or stops a profile.
"""

import asyncio
import contextlib
import enum
import errno
import json
import logging
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvconn.net.health import says_draining
from kvconn.net.registration import PREFILL
from kvconn.proxy import ProxySettings
from kvconn.proxy.affinity import RecentPrefixes
from kvconn.proxy.client import CALL_ERRORS, UpstreamClient, describe_error

log = logging.getLogger(__name__)

WARNING_INTERVAL_SECONDS = 10.0

# With these, nothing came back from the engine's host, not even a refusal.
_NO_ANSWER_ERRNOS = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)
# With these, the proxy itself ran out of something, which says nothing about the engine.
_LOCAL_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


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
        self.profile_calls = 0  # The calls to /start_profile and /stop_profile that are open.
        self.last_output = 0.0  # When it last sent a good reply or event.
        self.avoid_until = 0.0  # Until then it is chosen last, since it failed a sound request.
        self.calls: dict[asyncio.Timeout, float] = {}  # When each open call began, oldest first.
        self.last_chosen = 0.0
        self.known = Knowledge()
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
        """Count the body of the `async with` as an open call, which `give_up_calls` can end."""
        async with asyncio.timeout(None) as deadline:
            self.last_chosen = time.monotonic()
            self.calls[deadline] = self.last_chosen
            try:
                yield
            finally:
                del self.calls[deadline]

    def give_up_calls(self) -> None:
        """Mark the engine as silent, and make each of its open calls raise TimeoutError."""
        if self.profile_calls:  # Writing a trace stops an engine for minutes.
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


class _ServerCheck(NamedTuple):
    """The result of one call to /health."""

    fault: str | None = None
    error_number: int | None = None


class HealthMonitor:
    """The two tasks that check one upstream until `stop`. The event loop owns them."""

    def __init__(self, upstream: Upstream, client: UpstreamClient, settings: ProxySettings) -> None:
        self._upstream = upstream
        self._client = client
        self._timeout = settings.timeout
        self._step_timeout = settings.step_timeout
        self._interval = min(settings.timeout / 5, 1)
        self._tasks = [
            asyncio.create_task(self._watch_server()),
            asyncio.create_task(self._watch_steps()),
        ]

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _watch_server(self) -> None:
        """Poll /health, and give up the engine's calls once it has been down for `timeout`.

        That holds even if the engine refuses connections, because vLLM closes its port after
        SIGTERM and leaves its open requests hanging.
        """
        upstream = self._upstream
        misses = 0
        last_passed = time.monotonic()
        while True:
            asked = time.monotonic()
            check = await self._check_server()
            unanswered = check.error_number in _NO_ANSWER_ERRNOS
            # An engine that sent output during the check is alive, and only too busy to answer.
            overloaded = unanswered and upstream.last_output > asked
            if not check.fault:
                misses = 0
                last_passed = time.monotonic()
                upstream.set_fault(None)
                upstream.set_draining(False)
            elif check.error_number not in _LOCAL_ERRNOS and not overloaded:
                misses += 1
                upstream.set_fault(check.fault)

            # One miss is not enough, because a pause of the proxy itself would cause one.
            quiet_seconds = time.monotonic() - max(last_passed, upstream.last_output)
            if misses > 1 and quiet_seconds >= self._timeout:
                upstream.give_up_calls()
            if not (unanswered or upstream.stalled):
                upstream.silent = False

            if unanswered and misses == 1:
                continue  # The first miss took half of `timeout`, so confirm it at once.
            await asyncio.sleep(self._interval / 2 if check.fault else self._interval)

    async def _check_server(self) -> _ServerCheck:
        try:
            reply = await self._client.fetch(f"{self._upstream.url}/health", self._timeout / 2)
        except TimeoutError as error:
            return _ServerCheck(describe_error(error), errno.ETIMEDOUT)
        except CALL_ERRORS as error:
            return _ServerCheck(describe_error(error), getattr(error, "errno", None))
        if reply.status != 200:
            return _ServerCheck(f"its /health answers {reply.status}")
        return _ServerCheck()

    async def _watch_steps(self) -> None:
        """Check that the model steps while a call waits, and give up after `step_timeout`."""
        upstream = self._upstream
        last_stepping = time.monotonic()
        while True:
            await asyncio.sleep(self._interval)
            if not upstream.stalled:
                last_stepping = time.monotonic()
                # An idle engine is not asked, because it would run its model just to answer.
                if upstream.fault or upstream.waiting_seconds(last_stepping) < self._interval:
                    continue

            stepped = await self._check_step()
            upstream.set_stalled(not stepped)
            if upstream.profile_calls:
                last_stepping = time.monotonic()
            elif upstream.stalled and time.monotonic() - last_stepping >= self._step_timeout:
                upstream.give_up_calls()

    async def _check_step(self) -> bool:
        """Return whether the model ends a step within `step_timeout`.

        vLLM answers /health_generate between two steps. If that takes longer than `timeout`, the
        upstream counts as stalled from then on, so that new requests go elsewhere.
        """
        url = f"{self._upstream.url}/health_generate?timeout_s={self._step_timeout}"
        timer = asyncio.get_running_loop().call_later(self._timeout, self._step_is_late)
        try:
            reply = await self._client.fetch(url, self._step_timeout + self._timeout)
        except CALL_ERRORS:
            return True  # The HTTP server has failed, and `_watch_server` deals with that.
        finally:
            timer.cancel()
        if reply.status != 503:
            return True
        # An idle vLLM tries a dummy batch, which fails on some devices. It has still answered.
        return _reason_in(reply.content) == "probe_failed"

    def _step_is_late(self) -> None:
        if not self._upstream.fault:
            self._upstream.set_stalled(True)


def _reason_in(content: bytes) -> object:
    """Return the code by which a reply of /health_generate says why the engine is not ready."""
    try:
        return json.loads(content)["reason"]
    except (LookupError, TypeError, ValueError, RecursionError):
        return None
