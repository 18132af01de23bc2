"""A client's JSON, and what each engine gets of it.

Only the top level is parsed. Values pass as the bytes that they came in, which is exact and fast.
"""

import contextlib
from typing import Any

import msgspec
from msgspec import Raw

from kvconn.proxy.errors import Refusal

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PARAMS = "kv_transfer_params"
MAX_FIELDS = 1024

_NULL = Raw(b"null")
_OFF = _NULL, Raw(b"false")
# One sample of one token. These would contradict that, or only make the reply long.
_NOT_FOR_PREFILL = {
    "max_completion_tokens",
    "min_tokens",
    "n",
    "stream_options",
    "return_token_ids",
}
_PREFILL = {
    "max_tokens": 1,
    "stream": False,
    PARAMS: {"do_remote_decode": True, "do_remote_prefill": False}
    | dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}
_split = msgspec.json.Decoder(dict[str, Raw]).decode
_encode = msgspec.json.Encoder().encode


class Body:
    def __init__(self, path: str, data: bytes) -> None:
        try:
            self._fields = _split(data)
        except RecursionError:
            raise Refusal(400, "The body is nested too deeply.") from None
        except ValueError as error:
            raise Refusal(400, f"The body must be a JSON object: {error}") from None
        if len(self._fields) > MAX_FIELDS:
            raise Refusal(400, f"The body has more than {MAX_FIELDS} fields.")
        self.path = path
        self._fields.pop(PARAMS, None)
        with contextlib.suppress(KeyError, ValueError, RecursionError):
            extra = _split(self._fields["vllm_xargs"])  # vLLM looks for them here too
            if extra.pop(PARAMS, None) is not None:
                self._fields["vllm_xargs"] = Raw(_encode(extra))

    def can_hand_off(self) -> bool:
        """Scoring a prompt needs its logits, which no cache holds. A beam search never loads."""
        return self._get("prompt_logprobs") == _NULL and all(
            self._get(name) in _OFF for name in ("echo", "use_beam_search")
        )

    def prompt(self) -> bytes:
        """Bytes that start alike when the prompts do."""
        names = "tools", "messages" if self.path == CHAT else "prompt"
        return b"".join(self._fields.get(name, b"") for name in names)

    def scope(self) -> tuple[bytes, ...]:
        """Prompts share KV only if this is equal."""
        return tuple(bytes(self._get(name)) for name in ("model", "cache_salt"))

    def for_prefiller(self) -> bytes:
        kept = {key: value for key, value in self._fields.items() if key not in _NOT_FOR_PREFILL}
        return _encode(kept | _PREFILL)

    def for_decoder(self, params: Raw | None) -> bytes:
        return _encode(self._fields | {PARAMS: params} if params else self._fields)

    def smallest_prefill(self) -> bytes:
        """Never the one token that vLLM puts in a rejection, or that would free only this."""
        prompt: dict[str, Any] = {"prompt": [1, 1]}
        if self.path == CHAT:
            prompt = {"messages": [{"role": "user", "content": "a b"}]}
        return _encode({"model": self._get("model")} | prompt | _PREFILL)

    def _get(self, name: str) -> Raw:
        return self._fields.get(name, _NULL)


def params_in(reply: bytes) -> Raw | None:
    """What a prefiller's reply has for the decoder."""
    with contextlib.suppress(KeyError, ValueError, RecursionError):
        if _split(params := _split(reply)[PARAMS]):
            return params
    return None


def rejection(params: Raw) -> bytes:
    """A completion that vLLM turns down before any work, and so tells the connector to let go."""
    return _encode({"prompt": [0], "stream": True, "use_beam_search": True, PARAMS: params})
