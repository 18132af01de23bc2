"""A request's leg to a decoder: trying decoders, and passing one's answer on to the client."""

import asyncio
import contextlib
import time

import aiohttp
from aiohttp import web

from kvconn.proxy.affinity import Prompt
from kvconn.proxy.calls import MAX_ERRORS, EngineCalls, copy_response, returned_headers
from kvconn.proxy.client import CALL_ERRORS, check_not_aborted
from kvconn.proxy.errors import ProxyError, is_client_error
from kvconn.proxy.events import (
    EVENT_STREAM,
    EventReader,
    ReplyMeter,
    error_event,
    error_event_as_response,
)
from kvconn.proxy.record import RequestOutcome
from kvconn.proxy.upstream import Upstream

_DECODER_LOST_EVENT = error_event(ProxyError(502, "The decoder was lost before the answer's end."))


class _ClientGone(Exception):
    """A write to the client failed. As a ConnectionError, that would be blamed on the decoder."""


class DecodeLeg:
    """The decoders that one request has tried, and what came of it. The request's task owns it.

    If it is given a prompt, it favours the decoder that holds that prompt, and the proxy remembers
    which decoder holds it afterwards.
    """

    def __init__(self, calls: EngineCalls, request: web.Request, prompt: Prompt | None) -> None:
        self._calls = calls
        self._record = calls.record
        self._request = request
        self._prompt = prompt
        self._failed: list[Upstream] = []
        self._errors = 0
        self._withdrawal: asyncio.Timeout | None = None  # Set while a call can be withdrawn.
        self.last_error: web.Response | None = None  # The latest 5xx of a decoder.
        self.served_at: float | None = None  # When a decoder first had output.
        self.asks_about_legs = False  # Whether to ask that decoder if it takes legs at once.

    def choose(self) -> Upstream | None:
        """Return the decoder to try next, if any is left."""
        if self._errors >= MAX_ERRORS:
            return None
        return self._calls.services.balancer.choose_decoder(self._prompt, self._failed)

    def start_over(self) -> None:
        """Let the decoders that have failed be tried again."""
        self._failed.clear()
        self._errors = 0

    async def try_decoders(self, data: bytes | None) -> web.StreamResponse | None:
        """Try decoders until one gives the client a response. Return None if none does."""
        while decoder := self.choose():
            response = await self.try_decoder(decoder, data)
            if response is not None:
                return response
        return None

    async def try_decoder(self, decoder: Upstream, data: bytes | None) -> web.StreamResponse | None:
        """Return the client's response, or None if the call failed or was withdrawn before that."""
        try:
            async with asyncio.timeout(None) as self._withdrawal:
                response = await self._call(decoder, data)
        except TimeoutError:  # `_call` catches the decoder's own, so this one is from `withdraw`.
            return None
        finally:
            self._withdrawal = None
        if response is None:
            self._failed.append(decoder)
        return response

    def withdraw(self) -> None:
        """Hang up on the decoder, unless the client has begun to get its answer."""
        if self._withdrawal and not self._withdrawal.expired():
            self._withdrawal.reschedule(0)

    def give_up(self) -> web.Response:
        """Return the response to a request that no decoder has served."""
        if self.last_error is not None:
            return self.last_error
        self._record.outcome = RequestOutcome.NO_DECODER
        return ProxyError(503, "No decoder is available.").response()

    async def _call(self, decoder: Upstream, data: bytes | None) -> web.StreamResponse | None:
        stream = web.StreamResponse(headers=self._record.response_headers())
        try:
            async with decoder.call(), await self._calls.open(decoder, data) as reply:
                if reply.status == 200 and reply.content_type == EVENT_STREAM:
                    return await self._relay(decoder, reply, stream)
                return await self._read_whole(decoder, reply)
        except _ClientGone:
            return stream
        except CALL_ERRORS as error:
            self._calls.note_lost(decoder, error)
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
        response = copy_response(reply, content)
        if reply.status != 200 and not is_client_error(reply.status):
            self._note_error(decoder, reply.status, response)
            return None

        self._commit()
        if reply.status == 200:
            decoder.note_output()
            self._note_served(decoder)
            if self._prompt:
                meter = ReplyMeter()
                meter.add_answer(content)
                decoder.known.prefixes.add(self._prompt, meter.tokens)
        return response

    async def _relay(
        self, decoder: Upstream, reply: aiohttp.ClientResponse, stream: web.StreamResponse
    ) -> web.StreamResponse | None:
        """Copy the decoder's events to `stream`. Return None if it begins with a server error.

        The client gets nothing before the first event, not even headers, so that until then
        another decoder can take over.
        """
        reader = EventReader(decoder, reply)
        events = await reader.read()
        if reader.error_status and reader.error_status >= 500 and not reader.has_output:
            self._note_error(decoder, reader.error_status, error_event_as_response(events))
            return None

        self._commit()
        stream.headers.update(returned_headers(reply))
        self._record.note_first_event()
        meter = ReplyMeter()
        while events:
            is_first_output = reader.has_output and self.served_at is None
            if is_first_output:
                self._note_served(decoder)
            if reader.done:  # Set the outcome first: the client may hang up once it reads [DONE].
                self._record.outcome = RequestOutcome.of_status(reader.error_status or 200)
            await self._write(stream, events)
            if self._prompt and reader.has_output:
                meter.add_events(events)
                if is_first_output or reader.done:
                    decoder.known.prefixes.add(self._prompt, meter.tokens)
            events = await reader.read()
        return stream

    async def _write(self, stream: web.StreamResponse, events: bytes) -> None:
        try:
            if not stream.prepared:
                await stream.prepare(self._request)
            await stream.write(events)  # This waits for a slow client, so nothing piles up.
        except ConnectionError:
            raise _ClientGone from None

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

    def _commit(self) -> None:
        """Settle on this decoder's answer, even if `withdraw` was called a moment ago."""
        if self._withdrawal and not self._withdrawal.expired():
            self._withdrawal.reschedule(None)
        self._withdrawal = None

    def _note_served(self, decoder: Upstream) -> None:
        self.served_at = time.monotonic()
        self._calls.note_served(decoder)
        questioner = self._calls.services.questioner
        if self.asks_about_legs:
            questioner.ask_about_legs(decoder, self._calls.headers)
        if self._prompt:
            questioner.ask_about_cache(decoder)

    def _note_error(self, decoder: Upstream, status: int, response: web.Response) -> None:
        self._calls.note_error(decoder, status)
        self._errors += 1
        self.last_error = response
