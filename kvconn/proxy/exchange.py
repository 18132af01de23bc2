"""One client's request, on its way through a prefiller and a decoder.

    Step            What happens                                  Next step
    start           The request cannot use a prefiller's KV,      decode alone
                    or no decoder is healthy.
                    Otherwise.                                    prefill
    prefill         A prefiller returns a ticket.                 decode
                    It returns 200 without a ticket.              decode alone
                    It answers 4xx, which the client gets.        end
                    It answers 5xx, or its call fails.            prefill, on another prefiller
                    No prefiller is left to try.                  decode alone
    decode, or      A decoder sends a stream's first event.       relay
    decode alone    It answers 200 or 4xx, which the client gets. end
                    It answers 5xx, or its call fails.            the same, on another decoder
    decode          No decoder is left, and one answered 5xx.     decode alone
                    No decoder is left, and none answered: 503.   end
    decode alone    No decoder is left: the last 5xx, or 503.     end
    relay           The stream ends.                              end
                    The decoder is lost: an error event.          end
    any             The client hangs up.                          end
    end             A ticket that no decoder is known to have taken is released.

"Decode" sends the ticket with the request. "Decode alone" does not, so the decoder computes the
prompt itself. Each of the three steps that try engines stops after MAX_ERRORS answers of 5xx. When
the client hangs up, aiohttp cancels the task that runs the exchange.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import Mapping
from typing import NamedTuple

import aiohttp
from aiohttp import web
from msgspec import Raw

from kvconn.net.registration import DECODE
from kvconn.proxy.balancer import Balancer, hash_prefixes
from kvconn.proxy.bodies import RequestBody, transfer_params_in
from kvconn.proxy.client import CALL_ERRORS, UpstreamClient, check_not_aborted, describe_error
from kvconn.proxy.errors import ProxyError, is_client_error
from kvconn.proxy.metrics import (
    HandOff,
    ProxyMetrics,
    RequestOutcome,
    RequestRecord,
    RequestRoute,
    UpstreamFailure,
)
from kvconn.proxy.release import Releaser
from kvconn.proxy.upstream import Upstream

RETURNED_HEADERS = ("Content-Type", "Cache-Control", "Retry-After", "WWW-Authenticate")
AVOID_SECONDS = 5.0
MAX_ERRORS = 2  # The request itself may be what crashes engines, so it must not reach them all.

_EVENT_STREAM = "text/event-stream"
_EVENT_END = b"\n\n"
_DATA_FIELD = b"data:"
_ERROR_EVENT_START = b'data: {"error"'
_DONE_EVENT = b"data: [DONE]\n\n"
_DECODER_LOST = ProxyError(502, "The decoder was lost before the answer's end.")
_DECODER_LOST_EVENT = b"data: " + _DECODER_LOST.body() + _EVENT_END


class Services(NamedTuple):
    """The parts of the proxy that all exchanges share."""

    client: UpstreamClient
    balancer: Balancer
    releaser: Releaser
    metrics: ProxyMetrics


class _HeldTicket(NamedTuple):
    """The transfer parameters that hold a ticket, and the prefiller that issued it."""

    prefiller: Upstream
    params: Raw


class _ClientGone(Exception):
    """A write to the client failed. As a ConnectionError, that would be blamed on the decoder."""


class Exchange:
    """The state of one request between the module's steps. The request's task owns it."""

    def __init__(
        self,
        services: Services,
        request: web.Request,
        headers: Mapping[str, str],
        record: RequestRecord,
    ) -> None:
        self._client = services.client
        self._balancer = services.balancer
        self._releaser = services.releaser
        self._metrics = services.metrics
        self._request = request
        self._headers = headers  # Every call to an engine carries these.
        self._record = record
        self._ticket: _HeldTicket | None = None  # Set until a decoder has surely taken it.
        self._answered_error: list[Upstream] = []
        self._last_decoder_error: web.Response | None = None

    async def complete(self, body: RequestBody) -> web.StreamResponse:
        """Serve a completion or a chat, from the step "start" to the end."""
        try:
            if body.can_hand_off() and self._balancer.count_healthy(DECODE):
                rejection = await self._prefill(body)
                if rejection is not None:
                    return rejection

            if self._ticket:
                self._record.hand_off = HandOff.IN_TURN
                response = await self._decode(body.path, body.for_decoder(self._ticket.params))
                if response is not None:
                    return response
                if self._last_decoder_error is None:
                    return self._give_up()
                # Under vLLM's default policy, a sound decoder answers 5xx when its load fails.
                # So the same decoders may well succeed without the ticket.

            self._record.hand_off = HandOff.FAILED if body.can_hand_off() else HandOff.SKIPPED
            response = await self._decode(body.path, body.for_decoder(None))
            return self._give_up() if response is None else response
        finally:
            if self._ticket:
                self._releaser.release(self._ticket.prefiller, self._headers, self._ticket.params)

    async def get(self, path: str) -> web.StreamResponse:
        """Pass a GET on to a decoder that works."""
        response = await self._decode(path, None)
        return self._give_up() if response is None else response

    async def _prefill(self, body: RequestBody) -> web.Response | None:
        """Try prefillers until one answers, and keep its ticket. Return only a 4xx response."""
        prompt = hash_prefixes(body.cache_scope(), body.prompt())
        data = body.for_prefiller()
        tried: list[Upstream] = []
        while len(self._answered_error) < MAX_ERRORS:
            prefiller = self._balancer.choose_prefiller(prompt, tried)
            if prefiller is None:
                break
            tried.append(prefiller)

            began = time.monotonic()
            try:
                async with prefiller.call(), await self._open(prefiller, body.path, data) as reply:
                    content = await reply.read()
                    check_not_aborted(content)
            except CALL_ERRORS as error:
                self._note_lost(prefiller, error)
                if isinstance(error, TimeoutError):  # It may wake up and finish the prefill.
                    self._releaser.release_lost_ticket(prefiller, self._headers, body)
                continue
            except asyncio.CancelledError:
                self._releaser.release_lost_ticket(prefiller, self._headers, body)
                raise

            if is_client_error(reply.status):
                return _copy_response(reply, content)
            if reply.status == 200:
                prefiller.note_output()
                self._metrics.prefill_seconds.observe(prefiller.last_output - began)
                self._keep_ticket(prefiller, content)
                break
            self._note_error(prefiller, reply.status)
        return None

    def _keep_ticket(self, prefiller: Upstream, content: bytes) -> None:
        params = transfer_params_in(content)
        if params is None:
            prefiller.warn_rarely("gave no ticket; does it run kvconn as a kv_producer?")
        else:
            self._ticket = _HeldTicket(prefiller, params)

    async def _decode(self, path: str, data: bytes | None) -> web.StreamResponse | None:
        """Try decoders until one gives the client a response. Return None if none does."""
        tried: list[Upstream] = []
        error_limit = len(self._answered_error) + MAX_ERRORS
        while len(self._answered_error) < error_limit:
            decoder = self._balancer.choose_decoder(tried)
            if decoder is None:
                break
            tried.append(decoder)
            response = await self._try_decoder(decoder, path, data)
            if response is not None:
                return response
        return None

    async def _try_decoder(
        self, decoder: Upstream, path: str, data: bytes | None
    ) -> web.StreamResponse | None:
        """Return the client's response, or None if another decoder can still take the request."""
        stream = web.StreamResponse(headers=self._record.response_headers())
        try:
            async with decoder.call(), await self._open(decoder, path, data) as reply:
                if reply.status == 200 and reply.content_type == _EVENT_STREAM:
                    return await self._relay(decoder, reply, stream)
                return await self._read_whole(decoder, reply)
        except _ClientGone:
            return stream
        except CALL_ERRORS as error:
            self._note_lost(decoder, error)
            if not stream.prepared:
                return None
            await self._break_stream(stream)
            return stream

    async def _read_whole(
        self, decoder: Upstream, reply: aiohttp.ClientResponse
    ) -> web.Response | None:
        """Read a reply that is not a stream. Return None if it is the decoder's own error."""
        content = await reply.read()
        check_not_aborted(content)
        response = _copy_response(reply, content)
        if reply.status == 200:
            decoder.note_output()
            self._note_served(decoder)
        elif not is_client_error(reply.status):
            self._note_error(decoder, reply.status)
            self._last_decoder_error = response
            return None
        return response

    async def _relay(
        self, decoder: Upstream, reply: aiohttp.ClientResponse, stream: web.StreamResponse
    ) -> web.StreamResponse | None:
        """Copy the decoder's events to `stream`. Return None if it begins with a server error.

        The client gets nothing before the first event, not even headers, so that until then
        another decoder can take over.
        """
        reader = _EventReader(decoder, reply)
        events = await reader.read()
        if reader.error_status and reader.error_status >= 500 and not reader.has_output:
            self._note_error(decoder, reader.error_status)
            self._last_decoder_error = _error_event_as_response(events)
            return None

        stream.headers.update(_returned_headers(reply))
        self._record.note_first_event()
        while events:
            if reader.has_output and (self._ticket or self._answered_error):
                self._note_served(decoder)
            if reader.done:  # Set the outcome first: the client may hang up once it reads [DONE].
                self._record.outcome = RequestOutcome.of_status(reader.error_status or 200)
            try:
                if not stream.prepared:
                    await stream.prepare(self._request)
                await stream.write(events)  # This waits for a slow client, so nothing piles up.
            except ConnectionError:
                raise _ClientGone from None
            events = await reader.read()
        return stream

    async def _break_stream(self, stream: web.StreamResponse) -> None:
        """End a stream in a way that no client can take for a complete answer.

        A client that parses events gets an error event. Any other sees the connection close
        without HTTP's last chunk.
        """
        self._record.outcome = RequestOutcome.BROKEN
        with contextlib.suppress(ConnectionError):
            await stream.write(_DECODER_LOST_EVENT)
        if self._request.transport:
            self._request.transport.close()

    def _give_up(self) -> web.Response:
        """Return the response to a request that no decoder has served."""
        if self._last_decoder_error is not None:
            return self._last_decoder_error
        self._record.outcome = RequestOutcome.NO_DECODER
        return ProxyError(503, "No decoder is available.").response()

    async def _open(
        self, upstream: Upstream, path: str, data: bytes | None
    ) -> aiohttp.ClientResponse:
        return await self._client.open(upstream.url + path, self._headers, data)

    def _note_served(self, decoder: Upstream) -> None:
        """Note that `decoder` has produced output for this request.

        That shows the request to be sound, so the engines that answered it with an error were at
        fault. It also shows that the decoder has dealt with any ticket that it was sent.
        """
        for upstream in self._answered_error:
            if upstream is not decoder:
                upstream.avoid_until = time.monotonic() + AVOID_SECONDS
        self._answered_error.clear()
        if self._record.route is RequestRoute.HANDED_OFF:
            self._ticket = None

    def _note_error(self, upstream: Upstream, status: int) -> None:
        """Note an answer that is neither a success nor a 4xx. The upstream stays healthy."""
        self._answered_error.append(upstream)
        self._metrics.count_failure(upstream.role, UpstreamFailure.ERROR)
        upstream.warn_rarely(f"answered {status} to request {self._record.id}")

    def _note_lost(self, upstream: Upstream, error: Exception) -> None:
        """Note a call that got no whole answer. The upstream is down until it passes a check."""
        cause = UpstreamFailure.FROZEN if isinstance(error, TimeoutError) else UpstreamFailure.LOST
        self._metrics.count_failure(upstream.role, cause)
        upstream.set_fault(describe_error(error))


class _EventReader:
    """A decoder's stream of server-sent events, and what it has shown so far. One task owns it."""

    def __init__(self, decoder: Upstream, reply: aiohttp.ClientResponse) -> None:
        self._decoder = decoder
        self._content = reply.content
        self._partial_event = b""
        self.done = False  # The event [DONE] has been read.
        self.has_output = False  # An event with output came before any error event.
        self.error_status: int | None = None  # The HTTP status that an error event carried.

    async def read(self) -> bytes:
        """Return one or more whole events, or no bytes after [DONE].

        Part of an event is held back, so that the proxy can always add an error event of its own.
        A stream that ends without [DONE] raises one of CALL_ERRORS.
        """
        if self.done:
            # aiohttp reuses a connection only if its reply was read to the end.
            with contextlib.suppress(aiohttp.ClientError):
                await self._content.read()
            return b""
        while received := await self._content.readany():
            buffered = self._partial_event + received
            events, end, self._partial_event = buffered.rpartition(_EVENT_END)
            if end:
                events += end
                check_not_aborted(events)
                self._inspect(events)
                return events
        raise aiohttp.ClientPayloadError("the stream has no end")

    def _inspect(self, events: bytes) -> None:
        self.done = events.endswith(_DONE_EVENT)
        error_start = events.find(_ERROR_EVENT_START)
        if error_start >= 0:
            if _DATA_FIELD in events[:error_start]:
                self.has_output = True
            self.error_status = _status_of_error_event(events[error_start:])
        elif not self.error_status and _DATA_FIELD in events:  # A keep-alive comment has no data.
            self.has_output = True
            self._decoder.note_output()


def _status_of_error_event(events: bytes) -> int:
    """Return the status in the error event that `events` begins with, or 500 if it has none."""
    event, _, _ = events.partition(_EVENT_END)
    try:
        payload = json.loads(event.removeprefix(_DATA_FIELD))
        return int(payload["error"]["code"])
    except (LookupError, TypeError, ValueError):
        return 500


def _error_event_as_response(events: bytes) -> web.Response:
    """Turn the error event that `events` begins with into a response of status 502."""
    event, _, _ = events.partition(_EVENT_END)
    _, _, payload = event.partition(b"data: ")
    return web.Response(status=502, body=payload, content_type="application/json")


def _returned_headers(reply: aiohttp.ClientResponse) -> dict[str, str]:
    return {name: reply.headers[name] for name in RETURNED_HEADERS if name in reply.headers}


def _copy_response(reply: aiohttp.ClientResponse, content: bytes) -> web.Response:
    return web.Response(status=reply.status, body=content, headers=_returned_headers(reply))
