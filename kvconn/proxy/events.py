"""Reading a decoder's answer: its server-sent events, and the size of the text that it holds."""

import contextlib
import json

import aiohttp
import msgspec
from aiohttp import web
from msgspec import Raw

from kvconn.proxy.affinity import estimate_tokens
from kvconn.proxy.client import check_not_aborted
from kvconn.proxy.errors import ProxyError
from kvconn.proxy.upstream import Upstream

EVENT_STREAM = "text/event-stream"

_EVENT_END = b"\n\n"
_DATA_FIELD = b"data:"
_ERROR_EVENT_START = b'data: {"error"'
_DONE_EVENT = b"data: [DONE]\n\n"
_NO_TEXT = Raw(b"null")


class EventReader:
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


def error_event_as_response(events: bytes) -> web.Response:
    """Turn the error event that `events` begins with into a response of status 502."""
    event, _, _ = events.partition(_EVENT_END)
    _, _, payload = event.partition(b"data: ")
    return web.Response(status=502, body=payload, content_type="application/json")


def error_event(error: ProxyError) -> bytes:
    return b"data: " + error.body() + _EVENT_END


class _Function(msgspec.Struct):
    arguments: Raw = _NO_TEXT


class _ToolCall(msgspec.Struct):
    function: _Function | None = None


class _Message(msgspec.Struct):
    content: Raw = _NO_TEXT
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct):
    index: int = 0
    text: Raw = _NO_TEXT
    message: _Message | None = None
    delta: _Message | None = None


class _Answer(msgspec.Struct):
    """The fields that hold generated text, in a whole answer or in one event."""

    choices: list[_Choice]


_decode_answer = msgspec.json.Decoder(_Answer).decode


class ReplyMeter:
    """Estimates how much of a decoder's reply the next turn will find in that decoder's cache."""

    def __init__(self) -> None:
        self._tokens = 0.0
        self._reasoned = False

    @property
    def tokens(self) -> float:
        # Chat templates drop past reasoning, so the text after it moves and is computed again.
        return 0 if self._reasoned else self._tokens

    def add_events(self, events: bytes) -> None:
        for event in events.split(_EVENT_END):
            if event.startswith(_DATA_FIELD):
                self.add_answer(event.removeprefix(_DATA_FIELD))

    def add_answer(self, content: bytes) -> None:
        """Count the first choice's text. Anything that is not an answer counts for nothing."""
        try:
            answer = _decode_answer(content)
        except (ValueError, RecursionError):
            return
        for choice in answer.choices:
            if choice.index == 0:
                self._add_choice(choice)

    def _add_choice(self, choice: _Choice) -> None:
        self._add_text(choice.text)
        message = choice.delta or choice.message
        if message is None:
            return
        if message.reasoning:
            self._reasoned = True
        self._add_text(message.content)
        for call in message.tool_calls or ():
            if call.function:
                self._add_text(call.function.arguments)

    def _add_text(self, value: Raw) -> None:
        # The text is measured as JSON, because the next prompt will be.
        text = bytes(value)
        if text.startswith(b'"'):
            self._tokens += estimate_tokens(text[1:-1])
