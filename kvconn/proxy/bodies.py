"""A client's JSON request, and the bodies that the proxy makes of it for the engines.

Only the top level of the JSON is parsed. Each value passes on as the bytes that it came in, so no
number is rounded, and a long prompt costs little time.
"""

import msgspec
from msgspec import Raw

from kvconn.proxy.errors import ProxyError

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
PARAMS = "kv_transfer_params"  # The field that carries a ticket.
MAX_FIELDS = 1024

_NULL = Raw(b"null")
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
_PREFILL_PARAMS = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}
_PREFILL_FIELDS = {"max_tokens": 1, "stream": False, PARAMS: _PREFILL_PARAMS}

_split_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_encode = msgspec.json.Encoder().encode


class RequestBody:
    """The top-level fields of one completion or chat request, without any ticket of the client's.

    A body that is not an acceptable JSON object raises ProxyError.
    """

    def __init__(self, path: str, data: bytes) -> None:
        try:
            self._fields = _split_fields(data)
        except RecursionError:
            raise ProxyError(400, "The body is nested too deeply.") from None
        except ValueError as error:
            raise ProxyError(400, f"The body must be a JSON object: {error}") from None
        if len(self._fields) > MAX_FIELDS:
            raise ProxyError(400, f"The body has more than {MAX_FIELDS} fields.")
        self.path = path
        self._drop_transfer_params()

    def can_hand_off(self) -> bool:
        """Return whether a decoder could use a prefiller's KV for this request.

        Scoring or echoing a prompt needs the prompt's logits, which no KV cache holds. vLLM never
        loads KV for a beam search.
        """
        return (
            self._get("prompt_logprobs") == _NULL
            and self._get("echo") in _OFF
            and self._get("use_beam_search") in _OFF
        )

    def prompt(self) -> bytes:
        """Return bytes that share a prefix whenever two requests' tokens are likely to."""
        name = "messages" if self.path == CHAT else "prompt"
        # The tools come first, since chat templates put them before the messages.
        parts = (self._fields.get("tools", b""), self._fields.get(name, b""))
        return b"".join(parts)

    def cache_scope(self) -> tuple[bytes, bytes]:
        """Return the model and the cache salt. Two prompts share KV only if both are equal."""
        return bytes(self._get("model")), bytes(self._get("cache_salt"))

    def for_prefiller(self) -> bytes:
        kept = {name: value for name, value in self._fields.items() if name not in _NOT_FOR_PREFILL}
        return _encode(kept | _PREFILL_FIELDS)

    def for_decoder(self, params: Raw | None) -> bytes:
        """Return the client's request, with a prefiller's transfer parameters if there are any."""
        if params is None:
            return _encode(self._fields)
        return _encode(self._fields | {PARAMS: params})

    def smallest_prefill(self) -> bytes:
        """Return a prefill for the same model that costs next to nothing. See release.py.

        Its prompt has more than one token. vLLM reports a rejected request to the connector with
        a placeholder prompt of one token. If that matched this prompt, the connector would free
        only this prefill and not the others under the same request id.

        `kvconn_same_call` makes the prefiller count it as part of the latest call under that id.
        """
        fields: dict[str, object] = {"model": self._get("model")}
        if self.path == CHAT:
            fields["messages"] = [{"role": "user", "content": "a b"}]
        else:
            fields["prompt"] = [1, 1]
        params = _PREFILL_PARAMS | {"kvconn_same_call": True}
        return _encode(fields | _PREFILL_FIELDS | {PARAMS: params})

    def _get(self, name: str) -> Raw:
        return self._fields.get(name, _NULL)

    def _drop_transfer_params(self) -> None:
        """Remove the client's own transfer parameters from both places where vLLM reads them."""
        self._fields.pop(PARAMS, None)
        try:
            extra_args = _split_fields(self._fields["vllm_xargs"])
        except (KeyError, ValueError, RecursionError):
            return
        if extra_args.pop(PARAMS, None) is not None:
            self._fields["vllm_xargs"] = Raw(_encode(extra_args))


def transfer_params_in(reply: bytes) -> Raw | None:
    """Return the transfer parameters in a prefiller's reply, or None if it has none to use."""
    try:
        params = _split_fields(reply)[PARAMS]
        fields = _split_fields(params)
    except (KeyError, ValueError, RecursionError):
        return None
    return params if fields else None


def rejected_completion(params: Raw) -> bytes:
    """Return a completion that carries `params` and that vLLM rejects before it does any work.

    vLLM cannot stream a beam search. It tells the connector of the rejection, and the connector
    then releases the ticket in `params`.
    """
    return _encode({"prompt": [0], "stream": True, "use_beam_search": True, PARAMS: params})
