"""A client's JSON request, and the bodies that the proxy makes of it for the engines.

Only the top level of the JSON is parsed. Each value passes on as the bytes that it came in, so no
number is rounded, and a long prompt costs little time.
"""

import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from msgspec import Raw

from kvconn.proxy.answers import AnswerFormat, StoredResponseAnswers
from kvconn.proxy.apis import APIS
from kvconn.proxy.errors import ProxyError

PARAMS = "kv_transfer_params"  # The field that carries a ticket.
MAX_FIELDS = 1024
MAX_ID_CHARACTERS = 8192  # A header can be about as long.

_PARAMS_PATHS = (PARAMS,), ("vllm_xargs", PARAMS), ("sampling_params", "extra_args", PARAMS)

_NULL = Raw(b"null")
_TRUE = Raw(b"true")
_OFF = (_NULL, Raw(b"false"))

# A prefill asks for one sample of one token. These fields would contradict that, or would only
# make the reply longer.
_NOT_FOR_PREFILL = {
    "max_completion_tokens",
    "min_tokens",
    "n",
    "stream_options",
    "return_token_ids",
}
# These fields turn a request into a prefill. They are those that routers send to NixlConnector.
_PREFILL_PARAMS: dict[str, object] = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}
# vLLM runs tools of these types itself, and then generates again under the same parameters.
_SERVER_TOOL = re.compile(rb'"type"\s*:\s*"(?:web_search_preview|code_interpreter|container|mcp)"')

# kvconn's own transfer parameters.
_SAMPLING_KEPT = "kvconn_sampling_kept"  # The prefill samples as the client's request would.
_CALL = "kvconn_call"  # The name that two legs share when they go at once.
_PREFILLER = "kvconn_prefiller"  # The address at which a decoder finds a prefiller's leases.
_RELEASED = "kvconn_released"
_SAME_CALL = "kvconn_same_call"
_DESCRIBE = "kvconn_describe"
_AT_ONCE = "kvconn_at_once"

_split_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_encode = msgspec.json.Encoder().encode
_read_number = msgspec.json.Decoder(float, strict=False).decode  # vLLM takes "5" for 5 too.

# A decoder's connector replies to this completion with what it can do.
DESCRIBE_REQUEST = _encode({"prompt": [0], "max_tokens": 1, PARAMS: {_DESCRIBE: True}})


class AtOnceCall(NamedTuple):
    """What joins two legs that go at once, in place of a ticket."""

    name: str  # It is random, and both legs carry it.
    address: str  # The prefiller's, from an earlier reply.

    def params(self) -> Raw:
        """Return the transfer parameters by which a decoder finds the prefill."""
        flags = {"do_remote_prefill": True, "do_remote_decode": False}
        return Raw(_encode(flags | {_PREFILLER: self.address, _CALL: self.name}))


class RequestBody:
    """The top-level fields of one request to generate, without any ticket of the client's.

    A body that is not an acceptable JSON object raises ProxyError.
    """

    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self.api = APIS[path]
        self._fields = _split_body(data)
        _drop_transfer_params(self._fields)
        self._id_field = self._take_id_field() if self.api.has_id_field else None

    @property
    def answers(self) -> AnswerFormat:
        return StoredResponseAnswers() if self.is_background() else self.api.answers

    def id_for_answer(self, header: str | None) -> str | None:
        """Return the client's id that one engine would put in its answer, given the header's."""
        if self.api.stores_answers:  # The decoder gets the field as it is.
            return None
        return self._id_field if header is None else header

    def model(self) -> str | None:
        return self._get_text("model")

    def previous_response(self) -> str | None:
        """Return the id of the stored response that this request continues, if any."""
        return self._get_text("previous_response_id") if self.api.stores_answers else None

    def is_background(self) -> bool:
        """Return whether the decoder answers at once, and then generates without the call."""
        return self.api.stores_answers and self._get("background") not in _OFF

    def can_hand_off(self) -> bool:
        """Return whether a decoder could use a prefiller's KV for this request.

        Scoring or echoing a prompt needs the prompt's logits, which no KV cache holds. vLLM never
        loads KV for a beam search. Only a decoder knows the prompt that continues a stored
        response. After a tool that it runs itself, it would wait for a prefill that never comes.
        """
        if self.previous_response() is not None:
            return False
        if self.api.stores_answers and _SERVER_TOOL.search(self._get("tools")):
            return False
        return (
            self._get("prompt_logprobs") == _NULL
            and self._get("echo") in _OFF
            and self._get("use_beam_search") in _OFF
        )

    def may_cut_prompt(self) -> bool:
        """Return whether each engine is to cut the prompt to its own `--max-model-len`."""
        if self._get_text("truncation") == "auto":
            return True
        return self._get_number("truncate_prompt_tokens") < 0

    def has_embeddings(self) -> bool:
        return self._get("prompt_embeds") != _NULL

    def prompt(self) -> bytes:
        """Return bytes that share a prefix whenever two requests' tokens are likely to."""
        return b"".join(self._fields.get(field, b"") for field in self.api.prompt_fields)

    def cache_scope(self) -> tuple[bytes, bytes]:
        """Return the model and the cache salt. Two prompts share KV only if both are equal."""
        return bytes(self._get("model")), bytes(self._get("cache_salt"))

    def for_prefiller(self, request_id: str, at_once: AtOnceCall | None) -> bytes:
        """Return the client's request as a prefill.

        The prefiller's token can become the client's first, so all that affects it is kept.
        """
        kept = {name: value for name, value in self._fields.items() if name not in _NOT_FOR_PREFILL}
        if self._get_number("min_tokens") > 0:  # The first token must not end the answer.
            kept["min_tokens"] = Raw(b"1")  # It cannot be more than `max_tokens`.
        params = _PREFILL_PARAMS | {_SAMPLING_KEPT: True}
        if at_once:
            params[_CALL] = at_once.name
        return self._as_prefill(kept, request_id, params)

    def for_decoder(self, params: Raw | None) -> bytes:
        """Return the client's request, with these transfer parameters if there are any."""
        if params is None:
            return _encode(self._fields)
        return _encode(self._fields | {PARAMS: params})

    def smallest_prefill(self, request_id: str) -> bytes:
        """Return a prefill for the same model that costs next to nothing. See release.py.

        Its prompt has more than one token. vLLM reports a rejected request to the connector with
        a placeholder prompt of one token. If that matched this prompt, the connector would free
        only this prefill and not the others under the same request id.

        `kvconn_same_call` makes the prefiller count it as part of the latest call under that id.
        """
        fields = {"model": self._get("model"), **self.api.tiny_prompt}
        return self._as_prefill(fields, request_id, _PREFILL_PARAMS | {_SAME_CALL: True})

    def _as_prefill(
        self, fields: Mapping[str, object], request_id: str, params: Mapping[str, object]
    ) -> bytes:
        prefill = {**fields, **self.api.prefill_fields, PARAMS: params}
        if self.api.stores_answers:  # Prefills that shared the client's id could free each other.
            prefill["request_id"] = f"resp_{request_id}"
        return _encode(prefill)

    def _get(self, name: str) -> Raw:
        return self._fields.get(name, _NULL)

    def _get_text(self, name: str) -> str | None:
        """Return a field if it is a string. The engine will reject any other value but null."""
        try:
            return msgspec.json.decode(self._fields[name], type=str)
        except (KeyError, ValueError):
            return None

    def _get_number(self, name: str) -> float:
        """Return a field if it is a number, and otherwise 0."""
        try:
            return _read_number(self._fields[name])
        except (KeyError, ValueError, RecursionError):
            return 0

    def _take_id_field(self) -> str | None:
        """Remove the field `request_id`, under which vLLM would report a rejected request."""
        request_id = self._get_text("request_id")
        if request_id is None:
            return None
        if len(request_id) > MAX_ID_CHARACTERS:
            raise ProxyError(400, f"request_id has more than {MAX_ID_CHARACTERS} characters.")
        del self._fields["request_id"]
        return request_id


def without_transfer_params(data: bytes) -> bytes:
    """Return the JSON body of any other route, without any ticket of the client's.

    A body that is not an acceptable JSON object raises ProxyError.
    """
    fields = _split_body(data)
    _drop_transfer_params(fields)
    return _encode(fields)


class PrefillReply(NamedTuple):
    """What the proxy needs of a prefiller's reply."""

    params: Raw | None  # The transfer parameters that hold a ticket, if there is one.
    address: str | None  # Only a prefiller that can take legs at once gives one.
    released: bool  # A decoder has given the lease up already, so there is no ticket.


def read_prefill_reply(reply: bytes) -> PrefillReply:
    fields = _transfer_params_in(reply)
    released = fields.get(_RELEASED) == _TRUE
    params = Raw(_encode(fields)) if fields and not released else None
    try:
        address = msgspec.json.decode(fields[_PREFILLER], type=str)
    except (KeyError, ValueError, RecursionError):
        address = None
    return PrefillReply(params, address, released)


def takes_legs_at_once(reply: bytes) -> bool:
    """Read a decoder's reply to DESCRIBE_REQUEST."""
    return _transfer_params_in(reply).get(_AT_ONCE) == _TRUE


def rejected_completion(params: Raw) -> bytes:
    """Return a completion that carries `params` and that vLLM rejects before it does any work.

    vLLM cannot stream a beam search. It tells the connector of the rejection, and the connector
    then releases the ticket or the call that `params` name.
    """
    return _encode({"prompt": [0], "stream": True, "use_beam_search": True, PARAMS: params})


class _FieldName:
    """Stands for a field's name, because msgspec calls a hook only for a type that it lacks."""

    def __init__(self, text: str) -> None:
        self.text = text


_CountedFields = dict[_FieldName, Raw]


def _split_body(data: bytes | Raw) -> dict[str, Raw]:
    try:
        return _split_client_fields(data)
    except RecursionError:
        raise ProxyError(400, "The body is nested too deeply.") from None
    except ValueError as error:
        raise ProxyError(400, f"The body must be a JSON object: {error}") from None


def _drop_transfer_params(fields: dict[str, Raw]) -> None:
    """Remove the client's own transfer parameters from every place where vLLM reads them."""
    for path in _PARAMS_PATHS:
        _drop_field(fields, path)


def _drop_field(fields: dict[str, Raw], path: tuple[str, ...]) -> bool:
    """Remove the field to which these names lead, and return whether there was one."""
    name = path[0]
    if name not in fields:
        return False
    if len(path) == 1:
        del fields[name]
        return True
    if memoryview(fields[name])[:1] != b"{":
        return False
    inner_fields = _split_body(fields[name])
    dropped = _drop_field(inner_fields, path[1:])
    if dropped:
        fields[name] = Raw(_encode(inner_fields))
    return dropped


def _split_client_fields(data: bytes | Raw) -> dict[str, Raw]:
    """Split a JSON object, and stop at MAX_FIELDS. Millions would hold up every stream."""
    count = itertools.count(1)

    def count_name(kind: type, text: str) -> _FieldName:
        if next(count) > MAX_FIELDS:
            raise ProxyError(400, f"An object in the body has more than {MAX_FIELDS} fields.")
        return _FieldName(text)

    fields = msgspec.json.decode(data, type=_CountedFields, dec_hook=count_name)
    return {name.text: value for name, value in fields.items()}


def _transfer_params_in(reply: bytes) -> dict[str, Raw]:
    try:
        return _split_fields(_split_fields(reply)[PARAMS])
    except (KeyError, ValueError, RecursionError):
        return {}
