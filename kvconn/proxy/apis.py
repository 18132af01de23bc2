"""The APIs whose requests can be handed off, and all that the proxy must know to tell them apart.

No other module names one of these paths to decide what to do. answers.py has the other half of each
description, which is the form of the API's answers.
"""

from collections.abc import Mapping
from typing import NamedTuple

from kvconn.proxy.answers import AnswerFormat, CompletionAnswers, MessageAnswers, ResponseAnswers

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"

_ONE_TOKEN: dict[str, object] = {"max_tokens": 1, "stream": False}
_TINY_CHAT = {"messages": [{"role": "user", "content": "a b"}]}


class Api(NamedTuple):
    """One API that generates text."""

    answers: AnswerFormat
    prompt_fields: tuple[str, ...]  # In the order in which chat templates put them.
    prefill_fields: Mapping[str, object]  # These make a request ask for one token and nothing else.
    tiny_prompt: Mapping[str, object]  # It has more than one token. See `smallest_prefill`.
    has_messages: bool = True
    media_key: bytes = b'_url"'  # A prompt with media has a key that ends so, as "image_url" does.
    # Whether the field `request_id` stands in for a missing header X-Request-Id.
    has_id_field: bool = False
    # Whether a decoder keeps its answers. It then ignores that header, and names them by the field.
    stores_answers: bool = False


APIS = {
    COMPLETIONS: Api(
        CompletionAnswers(),
        prompt_fields=("prompt",),
        prefill_fields=_ONE_TOKEN,
        tiny_prompt={"prompt": [1, 1]},
        has_messages=False,
        has_id_field=True,
    ),
    CHAT: Api(
        CompletionAnswers(),
        prompt_fields=("tools", "messages"),
        prefill_fields=_ONE_TOKEN,
        tiny_prompt=_TINY_CHAT,
        has_id_field=True,
    ),
    RESPONSES: Api(
        ResponseAnswers(),
        prompt_fields=("tools", "instructions", "input"),
        prefill_fields={
            "max_output_tokens": 1,
            "stream": False,
            "store": False,
            "background": False,
        },
        tiny_prompt={"input": "a b"},
        stores_answers=True,
    ),
    MESSAGES: Api(
        MessageAnswers(),
        prompt_fields=("tools", "system", "messages"),
        # If the request names a tool, vLLM may parse the reply's text as that tool's arguments. It
        # would fail on a lone "{", and the ticket would be lost. The token itself is not affected.
        prefill_fields=_ONE_TOKEN | {"stop_sequences": ["{"]},
        tiny_prompt=_TINY_CHAT,
        media_key=b'"source"',
    ),
}
