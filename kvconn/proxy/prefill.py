"""A request's leg to a prefiller: getting a ticket, and releasing it if no decoder takes it.

When the legs go at once, the first call runs in a task of its own, and the client never waits for
its reply. Any further call runs in the request's task.
"""

import asyncio
import enum
import time
from typing import NamedTuple

from aiohttp import web
from msgspec import Raw

from kvconn.net.registration import PREFILL
from kvconn.proxy.affinity import Prompt
from kvconn.proxy.bodies import AtOnceCall, RequestBody, read_prefill_reply
from kvconn.proxy.calls import EngineCalls, Refusal, copy_response
from kvconn.proxy.client import CALL_ERRORS
from kvconn.proxy.upstream import Upstream

# A decoder that waits for a prefill has its first output at about the time of the prefiller's
# reply. If the reply comes this much later, the decoder has probably done without the prefill.
LATE_SECONDS = 0.25


class PrefillResult(enum.Enum):
    """How a call to a prefiller ended."""

    TICKET = enum.auto()
    STALE = enum.auto()  # There is a ticket, but the decoder was sent an outdated address.
    RELEASED = enum.auto()  # There is no ticket, since the decoder has given the lease up already.
    NO_TICKET = enum.auto()
    REJECTED = enum.auto()  # It answered 4xx, though a decoder may yet accept the request.
    FAILED = enum.auto()  # It was overloaded or draining, answered 5xx, or the call failed.


class _Held(NamedTuple):
    """A prefiller that may hold blocks for the request, and the parameters that release them."""

    prefiller: Upstream
    params: Raw


class PrefillLeg:
    """The prefillers that one request has tried, and what they gave. The event loop owns it."""

    def __init__(self, calls: EngineCalls, body: RequestBody, prompt: Prompt) -> None:
        self._calls = calls
        self._balancer = calls.services.balancer
        self._releaser = calls.services.releaser
        self._body = body
        self._prompt = prompt
        self._tries = calls.tries[PREFILL]
        self._headers = calls.prefiller_headers
        self._task: asyncio.Task[PrefillResult] | None = None  # The call that went at once.
        self._stale = False
        self._replied_at = 0.0
        self._held: _Held | None = None
        self.gave_address = False  # The prefiller that answered can take legs at once.
        self.params: Raw | None = None  # The transfer parameters that hold its ticket.
        self.rejection: tuple[Upstream, int] | None = None  # A prefiller, and its status of 4xx.
        self.overload: web.Response | None = None  # If set, no prefiller had room for the request.

    def choose(self) -> Upstream | None:
        """Return the prefiller to try next, if any is left."""
        return self._balancer.choose_prefiller(self._prompt, self._tries.excluded())

    def start(self, prefiller: Upstream, at_once: AtOnceCall) -> asyncio.Task[PrefillResult]:
        """Start a call that goes at once with the decoder's."""
        self._task = asyncio.create_task(self._call(prefiller, at_once))
        return self._task

    async def finish(self) -> None:
        """Wait for the call that `start` began, if any, and try prefillers until one answers."""
        result = await self._task if self._task else PrefillResult.FAILED
        if result is PrefillResult.RELEASED:  # The decoder that gave the lease up has failed since.
            self._release()  # The call may have other prompts.
            result = PrefillResult.FAILED
        while result is PrefillResult.FAILED:
            prefiller = self.choose()
            if prefiller is None:
                return
            result = await self._call(prefiller)
        self.overload = None

    def close(self, served_at: float | None) -> None:
        """Make the prefiller free whatever no decoder has taken.

        `served_at` is when a decoder that was told of this prefill first had output, if one did.
        """
        if self._task is None or self._task.done():
            self._release_unless_taken(served_at)
        elif served_at is None:
            self._task.cancel()
        else:
            self._calls.services.background.start(self._close_soon(self._task, served_at))

    async def _close_soon(self, task: asyncio.Task[PrefillResult], served_at: float) -> None:
        """Wait a moment for a reply that a short answer has overtaken.

        Hanging up on it would cost the prefiller a connection and two more requests.
        """
        await asyncio.wait([task], timeout=LATE_SECONDS)
        task.cancel()
        await asyncio.wait([task])
        self._release_unless_taken(served_at)

    def _release_unless_taken(self, served_at: float | None) -> None:
        if served_at is None or self._stale or self._came_late(served_at):
            self._release()

    def _came_late(self, served_at: float) -> bool:
        return self.params is not None and self._replied_at > served_at + LATE_SECONDS

    def _release(self) -> None:
        if self._held:
            self._releaser.release(self._held.prefiller, self._headers, self._held.params)
            self._held = None

    def _release_unanswered(self, prefiller: Upstream, at_once: AtOnceCall | None) -> None:
        """Release a prefill that may finish, or may have finished, with nobody to get its reply."""
        if at_once:
            self._releaser.release(prefiller, self._headers, at_once.params())
        else:
            self._releaser.release_lost_ticket(prefiller, self._headers, self._body)

    async def _call(self, prefiller: Upstream, at_once: AtOnceCall | None = None) -> PrefillResult:
        self._balancer.note_prefill(prefiller, self._prompt)
        data = self._body.for_prefiller(self._calls.record.id, at_once)
        began = time.monotonic()
        try:
            async with prefiller.call(), await self._calls.open(prefiller, data) as reply:
                content = await reply.read()
                self._body.api.answers.check_whole(content)
        except CALL_ERRORS as error:
            self._calls.note_lost(prefiller, error)
            if isinstance(error, TimeoutError):  # It may wake up and finish the prefill.
                self._release_unanswered(prefiller, at_once)
            return PrefillResult.FAILED
        except asyncio.CancelledError:
            self._release_unanswered(prefiller, at_once)
            raise

        if reply.status != 200:
            refusal = self._calls.note_refusal(prefiller, reply.status, content)
            if refusal is Refusal.REJECTED:
                self.rejection = prefiller, reply.status
                return PrefillResult.REJECTED
            if refusal is Refusal.OVERLOADED:
                self.overload = copy_response(reply, content)
            return PrefillResult.FAILED
        prefiller.note_output()
        self._replied_at = prefiller.last_output
        self._calls.services.metrics.prefill_seconds.observe(self._replied_at - began)
        return self._keep_reply(prefiller, content, at_once)

    def _keep_reply(
        self, prefiller: Upstream, content: bytes, at_once: AtOnceCall | None
    ) -> PrefillResult:
        reply = read_prefill_reply(content)
        prefiller.known.address = reply.address
        self.gave_address = reply.address is not None
        self.params = reply.params
        if reply.params is not None:
            self._held = _Held(prefiller, reply.params)
        elif at_once:  # The reply speaks only for the call's first prompt.
            self._held = _Held(prefiller, at_once.params())

        if reply.released:
            return PrefillResult.RELEASED
        if reply.params is None:
            prefiller.warn_rarely("gave no ticket; does it run kvconn as a kv_producer?")
            return PrefillResult.NO_TICKET
        self._stale = at_once is not None and at_once.address != reply.address
        return PrefillResult.STALE if self._stale else PrefillResult.TICKET
