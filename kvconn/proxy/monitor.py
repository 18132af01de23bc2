"""The checks that tell a dead engine from a busy one, and set its state (see upstream.py).

A call to an engine has no deadline, because a long prefill or generation may take any time.
Instead, all of an engine's calls are given up once it has shown no sign of life for too long. There
are two checks, because vLLM's HTTP server and its model run in different processes, and /health
still answers 200 while the model's process is frozen.

Load must not pass for a fault, so:

- The checks have connections of their own, and never queue behind a burst of new connections.
- Any output of the engine is a sign of life, however late its checks are.
- A check's time is counted in ticks of the proxy's event loop. If that loop is behind, and may not
  have sent the check or read its answer, the ticks are late too.
- A burst reaches the engine only as fast as it is taken in. See pacing.py.
"""

import asyncio
import errno
import json
import time
from http import HTTPStatus

from kvconn.proxy import ProxySettings
from kvconn.proxy.client import CALL_ERRORS, UpstreamClient, UpstreamReply, describe_error
from kvconn.proxy.upstream import Upstream

TICKS = 20  # `timeout` is this many ticks.
# An HTTP server's pauses, as for garbage collection, grow with its open requests. So it may be
# quiet for one more tick for this many calls, which is another `timeout` for each thousand.
CALLS_PER_TICK = 50

# With these, nothing came back from the engine's host, not even a refusal.
_NO_ANSWER_ERRNOS = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)
# With these, the proxy itself ran out of something, which says nothing about the engine.
_LOCAL_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class HealthMonitor:
    """The tasks that check one upstream and pace its calls until `stop`. The event loop owns it."""

    def __init__(self, upstream: Upstream, client: UpstreamClient, settings: ProxySettings) -> None:
        self._upstream = upstream
        self._client = client
        self._timeout = settings.timeout
        self._step_timeout = settings.step_timeout
        self._interval = min(settings.timeout / 5, 1)
        self._last_passed = time.monotonic()
        self._failed_checks = 0  # Since one last passed.
        self._quiet_ticks = 0  # Since the last answer or output, while a check was waiting.
        self._late_markers = 0  # In a row. Each took `timeout`.
        self._tasks = [
            asyncio.create_task(self._watch_server()),
            asyncio.create_task(self._watch_steps()),
            asyncio.create_task(upstream.pacer.run(self._send_marker)),
        ]

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _send_marker(self) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                reply = await self._client.check_on_new_connection(f"{self._upstream.url}/health")
        except CALL_ERRORS as error:
            self._late_markers = self._late_markers + 1 if isinstance(error, TimeoutError) else 0
            raise
        self._late_markers = 0
        self._upstream.note_refusal(reply.status, reply.content)

    async def _watch_server(self) -> None:
        while True:
            if await self._wait_for_check():
                await asyncio.sleep(self._interval / 2 if self._upstream.fault else self._interval)

    async def _wait_for_check(self) -> bool:
        """Check the HTTP server, and return whether that ended within `timeout`."""
        check = asyncio.create_task(self._check_server())
        try:
            for _ in range(TICKS):
                tick_began = time.monotonic()
                await asyncio.wait([check], timeout=self._timeout / TICKS)
                if check.done():
                    self._quiet_ticks = 0
                    return True
                self._note_late_check(tick_began)
            return False
        finally:
            check.cancel()

    def _note_late_check(self, tick_began: float) -> None:
        upstream = self._upstream
        if upstream.last_output > tick_began:  # It is alive, and only too busy to answer.
            self._quiet_ticks = 0
            if not self._failed_checks:
                upstream.set_fault(None)
            return
        self._quiet_ticks += 1
        if self._quiet_ticks >= TICKS // 2:
            upstream.set_fault(describe_error(TimeoutError()))
        sent_calls = len(upstream.calls) - upstream.pacer.waiting
        if self._quiet_ticks >= TICKS + sent_calls // CALLS_PER_TICK:
            upstream.give_up_calls()

    async def _check_server(self) -> None:
        upstream = self._upstream
        was_draining = upstream.draining
        try:
            reply = await self._ask_for_health()
        except CALL_ERRORS as error:
            error_number = getattr(error, "errno", None)
            if error_number not in _LOCAL_ERRNOS:
                reached_host = error_number not in _NO_ANSWER_ERRNOS
                self._note_failed_check(describe_error(error), reached_host)
            return

        if upstream.note_refusal(reply.status, reply.content):
            self._note_passed_check()
        elif reply.status != HTTPStatus.OK:
            self._note_failed_check(f"its /health answers {reply.status}", reached_host=True)
        else:
            self._note_passed_check()
            if was_draining:  # Otherwise a refusal may have overtaken this answer.
                upstream.set_draining(False)

    async def _ask_for_health(self) -> UpstreamReply:
        """Call /health, on a new connection if no marker has been answered for `step_timeout`.

        A server that accepts no connection would otherwise pass its checks on their old one, while
        calls waited in the pacer for ever.
        """
        url = f"{self._upstream.url}/health"
        if self._late_markers * self._timeout >= self._step_timeout:
            return await self._client.check_on_new_connection(url)
        return await self._client.check(url)

    def _note_passed_check(self) -> None:
        upstream = self._upstream
        self._failed_checks = 0
        self._last_passed = time.monotonic()
        upstream.set_fault(None)
        if not upstream.stalled:
            upstream.silent = False

    def _note_failed_check(self, fault: str, reached_host: bool) -> None:
        """Mark the engine as down, and give up its calls once it has been so for `timeout`.

        That holds even if the engine refuses connections, because vLLM can close its port after
        SIGTERM and leave its open requests hanging.
        """
        upstream = self._upstream
        self._failed_checks += 1
        upstream.set_fault(fault)
        upstream.set_draining(False)
        # One failure is not enough, because the proxy itself may have paused since the last pass.
        quiet_seconds = time.monotonic() - max(self._last_passed, upstream.last_output)
        if self._failed_checks > 1 and quiet_seconds >= self._timeout:
            upstream.give_up_calls()
        if reached_host and not upstream.stalled:
            upstream.silent = False

    async def _watch_steps(self) -> None:
        """Check that the model steps while a call waits, and give up after `step_timeout`."""
        upstream = self._upstream
        last_stepping = time.monotonic()
        while True:
            await asyncio.sleep(self._interval)
            if not upstream.stalled:
                last_stepping = time.monotonic()
                if not self._needs_step_check(last_stepping):
                    continue

            stepped = await self._check_step()
            upstream.set_stalled(not stepped)
            if upstream.control_calls:
                last_stepping = time.monotonic()
            elif upstream.stalled and time.monotonic() - last_stepping >= self._step_timeout:
                upstream.give_up_calls()

    def _needs_step_check(self, now: float) -> bool:
        """An idle engine needs none, and would run its model just to answer."""
        upstream = self._upstream
        if upstream.fault or not upstream.known.has_step_check:
            return False
        return upstream.waiting_seconds(now) >= self._interval

    async def _check_step(self) -> bool:
        """Return whether the model ends a step within `step_timeout`."""
        try:
            reply = await self._ask_for_step()
        except CALL_ERRORS:
            return True  # The HTTP server has failed, and `_watch_server` deals with that.
        if reply.status == HTTPStatus.NOT_FOUND:  # Each further check would add to its log.
            self._upstream.known.has_step_check = False
        if reply.status != HTTPStatus.SERVICE_UNAVAILABLE:
            return True
        # An idle vLLM tries a dummy batch, which fails on some devices. It has still answered.
        return _reason_in(reply.content) == "probe_failed"

    async def _ask_for_step(self) -> UpstreamReply:
        """Call /health_generate, which vLLM answers between two steps.

        Once the engine has neither answered nor sent output for `timeout`, it counts as stalled, so
        that new requests go elsewhere.
        """
        url = f"{self._upstream.url}/health_generate?timeout_s={self._step_timeout}"
        timer = asyncio.create_task(self._stall_when_quiet())
        try:
            async with asyncio.timeout(self._step_timeout + self._timeout):
                return await self._client.check(url)
        finally:
            timer.cancel()

    async def _stall_when_quiet(self) -> None:
        upstream = self._upstream
        quiet_ticks = 0
        while quiet_ticks < TICKS:
            tick_began = time.monotonic()
            await asyncio.sleep(self._timeout / TICKS)
            quiet_ticks = 0 if upstream.last_output > tick_began else quiet_ticks + 1
        if not upstream.fault:
            upstream.set_stalled(True)


def _reason_in(content: bytes) -> object:
    """Return the code by which a reply of /health_generate says why the engine is not ready."""
    try:
        return json.loads(content)["reason"]
    except (LookupError, TypeError, ValueError, RecursionError):
        return None
