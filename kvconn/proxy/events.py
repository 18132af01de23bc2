"""Reading a decoder's answer: its server-sent events, and the size of the text that it holds."""

import contextlib
from typing import NamedTuple

import aiohttp

from kvconn.proxy.affinity import estimate_tokens
from kvconn.proxy.answers import DATA_FIELD, EVENT_END, AnswerFormat, first_payload
from kvconn.proxy.upstream import Upstream

EVENT_STREAM = "text/event-stream"


class StreamError(NamedTuple):
    """An error event of the decoder's."""

    status: int  # The HTTP status that it stands for.
    payload: bytes


class EventReader:
    """A decoder's stream of server-sent events, and what it has shown so far. One task owns it."""

    def __init__(
        self, decoder: Upstream, reply: aiohttp.ClientResponse, answers: AnswerFormat
    ) -> None:
        self._decoder = decoder
        self._content = reply.content
        self._answers = answers
        self._held = bytearray()
        self.done = False  # The stream's last event has been read.
        self.has_output = False  # An event with output came before any error event.
        self.error: StreamError | None = None

    async def read(self) -> bytes:
        """Return one or more whole events, or no bytes after the last.

        Part of an event is held back, so that the proxy can always add an error event of its own.
        A preamble is held back until another event follows, so that the client has seen nothing
        of a decoder that fails before its first token. A stream that ends without its last event
        raises one of CALL_ERRORS.
        """
        if self.done:
            # aiohttp reuses a connection only if its reply was read to the end.
            with contextlib.suppress(aiohttp.ClientError):
                await self._content.read()
            return b""
        while received := await self._content.readany():
            events = self._add(received)
            if events and (self.has_output or not self._is_preamble(events)):
                del self._held[: len(events)]
                self._answers.check_events(events)
                self._inspect(events)
                return events
        if self._answers.last_events:
            raise aiohttp.ClientPayloadError("the stream has no end")
        self.done = True
        return bytes(self._held)

    def _add(self, received: bytes) -> bytes:
        """Hold these bytes too. If they end an event, return all the whole events that are held.

        Only the new bytes are searched, because an event that repeats a request can be megabytes.
        """
        start = max(len(self._held) - len(EVENT_END) + 1, 0)
        self._held += received
        last_end = self._held.rfind(EVENT_END, start)
        return bytes(self._held[: last_end + len(EVENT_END)]) if last_end >= 0 else b""

    def _inspect(self, events: bytes) -> None:
        self.done = _ends_with(events, self._answers.last_events)
        error_start = events.find(self._answers.error_start)
        if error_start >= 0:
            self._note_any_output(events[:error_start])
            payload = first_payload(events[error_start:])
            self.error = StreamError(self._answers.error_status(payload), payload)
        elif not self.error:
            self._note_any_output(events)

    def _note_any_output(self, events: bytes) -> None:
        # A keep-alive comment has no data.
        if DATA_FIELD in events and (self.has_output or not self._is_preamble(events)):
            self.has_output = True
            self._decoder.note_output()

    def _is_preamble(self, events: bytes) -> bool:
        return _ends_with(events, self._answers.preamble)


def _ends_with(events: bytes, starts: tuple[bytes, ...]) -> bool:
    """Return whether the last of these whole events begins with one of `starts`."""
    previous_end = events.rfind(EVENT_END, 0, -len(EVENT_END))
    last_start = previous_end + len(EVENT_END) if previous_end >= 0 else 0
    return events.startswith(starts, last_start)


class ReplyMeter:
    """Estimates how much of a decoder's reply the next turn will find in that decoder's cache."""

    def __init__(self, answers: AnswerFormat) -> None:
        self._answers = answers
        self._tokens = 0.0
        self._reasoned = False

    @property
    def tokens(self) -> float:
        # Chat templates drop past reasoning, so the text after it moves and is computed again.
        return 0 if self._reasoned else self._tokens

    def add_events(self, events: bytes) -> None:
        for event in events.split(EVENT_END):
            if payload := first_payload(event):
                self.add_answer(payload)

    def add_answer(self, content: bytes) -> None:
        """Count the first choice's text. Anything that is not an answer counts for nothing."""
        generated = self._answers.generated(content)
        self._reasoned |= generated.reasoned
        for value in generated.texts:
            # The text is measured as JSON, because the next prompt will be.
            text = bytes(value)
            if text.startswith((b'"', b"{")):
                self._tokens += estimate_tokens(text[1:-1])
