"""The form of each API's answers: how a stream begins, ends and fails, and where the text is.

A decoder's answer passes on as the bytes that it came in. The proxy searches those bytes where it
can, because that is much cheaper than parsing every event. Generated text cannot match what it
searches for, since a JSON string has its quotes and line ends escaped.
"""

import json
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Raw

from kvconn.proxy.client import RequestAborted, check_not_aborted
from kvconn.proxy.errors import ProxyError, status_of_anthropic_error

T = TypeVar("T")

EVENT_END = b"\n\n"
DATA_FIELD = b"data:"

_ONLY_OK = range(200, 201)
_NAMED_ERROR = b"event: error\n"
_NO_TEXT = Raw(b"null")


class Generated(NamedTuple):
    """What the model wrote in a whole answer or in one event."""

    texts: list[Raw]  # Each is a JSON value.
    reasoned: bool = False


class AnswerFormat:
    """What the proxy must know of one API's answers. An instance has no state.

    This class serves for the routes that the proxy only passes on, of which it knows little.
    """

    successes = range(200, 400)

    # Each of these is the start of an event.
    preamble: tuple[bytes, ...] = ()  # These come first, and hold no output.
    last_events: tuple[bytes, ...] = ()  # With none, a stream ends where its HTTP reply does.
    error_start = b'data: {"error"'
    # Whether vLLM reports a failed request by closing its stream, and not with an error event.
    fails_by_closing = False

    def check_whole(self, content: bytes) -> None:
        """Raise RequestAborted if the engine ended this successful answer early."""

    def check_events(self, events: bytes) -> None:
        """Raise RequestAborted if these events say that the engine ended the answer early."""

    def error_status(self, payload: bytes) -> int:
        """Return the HTTP status that the data of an error event stands for."""
        try:
            return int(json.loads(payload)["error"]["code"])
        except (LookupError, TypeError, ValueError):
            return 500

    def error_event(self, error: ProxyError) -> bytes:
        """Return an event on which the API's official client raises an exception."""
        return _data(error.as_openai())

    def generated(self, content: bytes) -> Generated:
        """Read a whole answer or one event's data. Anything else has no text."""
        return Generated([])

    def stored_id(self, content: bytes) -> str | None:
        """Return the id under which the decoder may have stored this answer, if the API has one."""
        return None


class _Function(msgspec.Struct):
    arguments: Raw = _NO_TEXT


class _ToolCall(msgspec.Struct):
    function: _Function | None = None


class _ChatMessage(msgspec.Struct):
    content: Raw = _NO_TEXT
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct):
    index: int = 0
    text: Raw = _NO_TEXT
    message: _ChatMessage | None = None
    delta: _ChatMessage | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice] = []


class CompletionAnswers(AnswerFormat):
    """The answers to OpenAI's completions and chats."""

    successes = _ONLY_OK
    last_events = (b"data: [DONE]",)

    def check_whole(self, content: bytes) -> None:
        check_not_aborted(content)

    def check_events(self, events: bytes) -> None:
        check_not_aborted(events)

    def generated(self, content: bytes) -> Generated:
        for choice in _read(content, _Completion).choices:
            if choice.index == 0:
                message = choice.delta or choice.message or _ChatMessage()
                calls = message.tool_calls or ()
                arguments = [call.function.arguments for call in calls if call.function]
                texts = [choice.text, message.content, *arguments]
                return Generated(texts, reasoned=bool(message.reasoning))
        return Generated([])


class _Block(msgspec.Struct):
    """A block of a message's content, or a piece of one."""

    text: Raw = _NO_TEXT
    thinking: str | None = None
    input: Raw = _NO_TEXT
    partial_json: Raw = _NO_TEXT


class _Message(msgspec.Struct):
    """A whole message, or one event."""

    type: str = ""
    content: list[_Block] = []
    delta: _Block | None = None
    stop_reason: str | None = None


class MessageAnswers(AnswerFormat):
    """The answers to Anthropic's messages. An aborted one has no `stop_reason`."""

    successes = _ONLY_OK
    preamble = (b"event: message_start\n",)
    last_events = (b"event: message_stop\n", _NAMED_ERROR)
    error_start = _NAMED_ERROR

    def check_whole(self, content: bytes) -> None:
        message = _read(content, _Message)
        if message.type == "message" and message.stop_reason is None:
            raise RequestAborted

    def check_events(self, events: bytes) -> None:
        if b'"delta":{"stop_reason":null' in events:
            raise RequestAborted

    def error_status(self, payload: bytes) -> int:
        try:
            return status_of_anthropic_error(json.loads(payload)["error"]["type"])
        except (LookupError, TypeError, ValueError):
            return 500

    def error_event(self, error: ProxyError) -> bytes:
        return _NAMED_ERROR + _data(error.as_anthropic())

    def generated(self, content: bytes) -> Generated:
        message = _read(content, _Message)
        blocks = [message.delta] if message.delta else message.content
        texts = [text for block in blocks for text in (block.text, block.input, block.partial_json)]
        return Generated(texts, reasoned=any(block.thinking for block in blocks))


class _Item(msgspec.Struct):
    """An item of a response's output."""

    type: str = ""
    content: list[_Block] | None = None
    arguments: Raw = _NO_TEXT


class _Usage(msgspec.Struct):
    output_tokens: int


class _Response(msgspec.Struct):
    """A whole response, or an event. A stream's first and last events hold the response."""

    id: str | None = None
    status: str | None = None
    output: list[_Item] = []
    usage: _Usage | None = None
    response: "_Response | None" = None


class StoredResponseAnswers(AnswerFormat):
    """The answers about a response that does not depend on its call, as one in the background.

    A client may have cancelled such a response. To do that, or to resume the stream, it needs the
    id in the first event, so no event counts as a preamble.
    """

    successes = _ONLY_OK
    last_events = (
        b"event: response.completed\n",
        b"event: response.incomplete\n",
        b"event: response.failed\n",
        _NAMED_ERROR,
    )
    error_start = _NAMED_ERROR
    fails_by_closing = True

    def error_event(self, error: ProxyError) -> bytes:
        # The API defines the fields at the top level, but the client raises only on "error".
        fields = {"type": "error", "code": "server_error", "message": str(error), "param": None}
        return _NAMED_ERROR + _data(fields | error.as_openai())

    def generated(self, content: bytes) -> Generated:
        items = _read_response(content).output
        texts = [part.text for item in items for part in item.content or ()]
        texts += [item.arguments for item in items]
        return Generated(texts, reasoned=any(item.type == "reasoning" for item in items))

    def stored_id(self, content: bytes) -> str | None:
        return _read_response(content).id


class ResponseAnswers(StoredResponseAnswers):
    """The answers to OpenAI's responses, for which the client waits."""

    preamble = (b"event: response.created\n", b"event: response.in_progress\n")

    def check_whole(self, content: bytes) -> None:
        # For most models vLLM calls an aborted response "completed". One that has no token at all,
        # not even a stop token, still shows what it is.
        response = _read_response(content)
        if response.status == "cancelled" or response.usage == _Usage(output_tokens=0):
            raise RequestAborted

    def check_events(self, events: bytes) -> None:
        start = events.find(b"event: response.completed\n")
        if start >= 0:
            self.check_whole(first_payload(events[start:]))


def first_payload(events: bytes) -> bytes:
    """Return the data of the first event."""
    event, _, _ = events.partition(EVENT_END)
    _, _, payload = event.partition(DATA_FIELD)
    return payload.lstrip()


def _data(fields: object) -> bytes:
    return b"data: " + json.dumps(fields).encode() + EVENT_END


def _read_response(content: bytes) -> _Response:
    whole = _read(content, _Response)
    return whole.response or whole


def _read(content: bytes, kind: type[T]) -> T:
    """Parse the fields that `kind` has. If the content has another shape, they are all empty."""
    try:
        return msgspec.json.decode(content, type=kind)
    except (ValueError, RecursionError):
        return kind()
