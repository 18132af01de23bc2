"""A request's leg to a decoder: trying decoders, and passing one's answer on to the client."""

import asyncio
import contextlib
import time

import aiohttp
from aiohttp import web

from kvconn.net.registration import DECODE
from kvconn.proxy.affinity import Prompt
from kvconn.proxy.answers import AnswerFormat, first_payload
from kvconn.proxy.calls import (
    EngineCalls,
    Refusal,
    copy_response,
    engines_response,
    returned_headers,
)
from kvconn.proxy.client import CALL_ERRORS
from kvconn.proxy.errors import RETRY_SECONDS, ProxyError, is_overload, is_rejection
from kvconn.proxy.events import EVENT_STREAM, EventReader, ReplyMeter, StreamError
from kvconn.proxy.record import RequestOutcome
from kvconn.proxy.upstream import Upstream

_DECODER_LOST = ProxyError(502, "The decoder was lost before the answer's end.")
_NO_OUTPUT = ProxyError(502, "The decoder ended its stream before any output. Its log says why.")
_NO_DECODER = ProxyError(503, "No decoder is available.", retry_after=RETRY_SECONDS)


class _ClientGone(Exception):
    """A write to the client failed. As a ConnectionError, that would be blamed on the decoder."""


class DecodeLeg:
    """The decoders that one request has tried, and what came of it. The request's task owns it.

    If it is given a prompt, it favours the decoder that holds that prompt, and the proxy remembers
    which decoder holds it afterwards.
    """

    def __init__(
        self,
        calls: EngineCalls,
        request: web.Request,
        answers: AnswerFormat,
        prompt: Prompt | None = None,
    ) -> None:
        self._calls = calls
        self._record = calls.record
        self._tries = calls.tries[DECODE]
        self._request = request
        self._answers = answers
        self._prompt = prompt
        self._withdrawal: asyncio.Timeout | None = None  # Set while a call can be withdrawn.
        self._last_refusal: web.Response | None = None  # The latest 429 or 5xx of a decoder.
        self.only_decoder: Upstream | None = None  # If set, no other can serve the request.
        self.answered_error: list[Upstream] = []
        self.overloaded = False  # Whether a decoder had no room for the request.
        self.served_at: float | None = None  # When a decoder first had output.
        self.asks_about_legs = False  # Whether to ask that decoder if it takes legs at once.

    def choose(self) -> Upstream | None:
        """Return the decoder to try next, if any is left."""
        excluded = self._tries.excluded()
        decoder = self.only_decoder
        if decoder is None:
            return self._calls.services.balancer.choose_decoder(self._prompt, excluded)
        return None if decoder in excluded or decoder.silent else decoder

    def forgive_errors(self) -> None:
        """Let the decoders that answered with errors of their own be tried again."""
        while self.answered_error:
            self._tries.allow_again(self.answered_error.pop())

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
                return await self._call(decoder, data)
        except TimeoutError:  # `_call` catches the decoder's own, so this one is from `withdraw`.
            return None
        finally:
            self._withdrawal = None

    def withdraw(self) -> None:
        """Hang up on the decoder, unless the client has begun to get its answer."""
        if self._withdrawal and not self._withdrawal.expired():
            self._withdrawal.reschedule(0)

    def give_up(self) -> web.Response:
        """Return the response to a request that no decoder has served."""
        if self._last_refusal is not None:
            return self._last_refusal
        self._record.outcome = RequestOutcome.NO_DECODER
        return _NO_DECODER.response(self._request.path)

    async def _call(self, decoder: Upstream, data: bytes | None) -> web.StreamResponse | None:
        method = self._request.method
        stream = web.StreamResponse(headers=self._record.response_headers())
        try:
            async with decoder.call(), await self._calls.open(decoder, data, method) as reply:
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
        """Read a reply that is not a stream. Return None if another decoder might do better."""
        content = await reply.read()
        response = copy_response(reply, self._record.with_clients_id(content))
        if reply.status not in self._answers.successes:
            if self._note_refusal(decoder, reply.status, content, response) is not Refusal.REJECTED:
                return None
            self._commit()
            return response

        self._answers.check_whole(content)
        self._commit()
        decoder.note_output()
        self._note_served(decoder, content)
        if self._prompt:
            meter = ReplyMeter(self._answers)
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
        reader = EventReader(decoder, reply, self._answers)
        events = await self._read_first_events(decoder, reply, reader)
        if events is None:
            return None

        self._commit()
        stream.headers.update(returned_headers(reply))
        self._record.note_first_event()
        meter = ReplyMeter(self._answers)
        while events:
            is_first_output = reader.has_output and self.served_at is None
            if is_first_output:
                self._note_served(decoder, first_payload(events))
            if reader.done:  # Set the outcome first: the client may hang up on the last event.
                self._note_outcome(reader)
            await self._write(stream, self._record.with_clients_id(events))
            if self._prompt and reader.has_output:
                meter.add_events(events)
                if is_first_output or reader.done:
                    decoder.known.prefixes.add(self._prompt, meter.tokens)
            events = await reader.read()
        self._note_outcome(reader)
        return stream

    async def _read_first_events(
        self, decoder: Upstream, reply: aiohttp.ClientResponse, reader: EventReader
    ) -> bytes | None:
        """Return a stream's first events, or None if the decoder failed before any output."""
        events = b""
        try:
            events = await reader.read()
            error = reader.error
        except aiohttp.ClientPayloadError:
            if not self._answers.fails_by_closing:
                raise
            error = StreamError(_NO_OUTPUT.status, _NO_OUTPUT.body(self._request.path))
        if error is None or reader.has_output or is_rejection(error.status):
            return events

        status = error.status if is_overload(error.status) else 502
        headers = returned_headers(reply) | {"Content-Type": "application/json"}
        response = engines_response(status, self._record.with_clients_id(error.payload), headers)
        self._note_refusal(decoder, error.status, error.payload, response)
        return None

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
            await stream.write(self._answers.error_event(_DECODER_LOST))
        if self._request.transport:
            self._request.transport.close()

    def _note_outcome(self, reader: EventReader) -> None:
        status = reader.error.status if reader.error else 200
        self._record.outcome = RequestOutcome.of_status(status)

    def _commit(self) -> None:
        """Settle on this decoder's answer, even if `withdraw` was called a moment ago."""
        if self._withdrawal and not self._withdrawal.expired():
            self._withdrawal.reschedule(None)
        self._withdrawal = None

    def _note_served(self, decoder: Upstream, content: bytes) -> None:
        """Note a decoder's first output, given its whole answer or its first event's data."""
        self.served_at = time.monotonic()
        self._calls.note_served(decoder)
        if stored_id := self._answers.stored_id(content):
            self._calls.services.finder.note_response(stored_id, decoder)
        questioner = self._calls.services.questioner
        if self.asks_about_legs:
            questioner.ask_about_legs(decoder, self._calls.headers)
        if self._prompt:
            questioner.ask_about_cache(decoder)

    def _note_refusal(
        self, decoder: Upstream, status: int, content: bytes, response: web.Response
    ) -> Refusal:
        """Note a failed answer. The client gets `response` if no decoder does better."""
        refusal = self._calls.note_refusal(decoder, status, content)
        if refusal is Refusal.ERROR:
            self.answered_error.append(decoder)
            self._last_refusal = response
        elif refusal is Refusal.OVERLOADED:
            self.overloaded = True
            self._last_refusal = response
        return refusal
