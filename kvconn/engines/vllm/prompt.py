"""A request's prompt: how much of it can be loaded, and everything that its KV depends on.

Beside the tokens, the KV depends on the cache salt, the LoRA adapter, prompt embeddings and
images. vLLM's block hashes cover the same inputs, but they also depend on the block size, so
kvconn encodes the inputs itself. Tickets and store keys are made from these bytes, so the encoding
must never change.
"""

import copy
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import msgpack
import torch

from kvconn.engines.requests import RequestState
from kvconn.engines.vllm import compat
from kvconn.engines.vllm.lora import adapter_identity, adapter_store_identity

ExtraKeys = list[tuple[int, bytes]]  # The KV depends on each key from its position onward.


class TicketInputs(NamedTuple):
    """What a prefiller and a decoder must agree on for a ticket to fit."""

    tokens: Sequence[int]
    context: bytes


class StoreInputs(NamedTuple):
    """What a prompt's keys in a store are made from."""

    tokens: Sequence[int]
    context: bytes
    extra_keys: ExtraKeys


class Prompt:
    """Holds vLLM's request, and its original if it is truncated. The scheduler's thread owns it."""

    def __init__(self, request: compat.Request, lookahead: int) -> None:
        self.request = request
        self.original = request  # As the client sent it.
        # Only the first `limit` tokens can be loaded. The decoder must compute the last token to
        # get its logits, and a drafter's KV depends on the `lookahead` tokens that follow.
        self.limit = max(request.num_prompt_tokens - max(lookahead, 1), 0)
        self.ticket_tokens = max(self.limit, 1)  # A ticket is for at least one token.

    @property
    def is_truncated(self) -> bool:
        return self.original is not self.request

    def truncate(self, config: compat.VllmConfig, hash_block_size: int) -> bool:
        """Make the request stop at `limit`, and return False if it cannot.

        A decoder goes on from `limit`, and a recurrent state cannot be wound back to there.
        """
        request = self.request
        for item in request.mm_features or ():
            if item.mm_position.offset + item.mm_position.length > self.limit:
                return False  # An image cannot be cut.
        # Prompt logprobs and pooling need the whole prompt.
        if request.skip_reading_external_kv or not request.sampling_params:
            return False
        self.original = copy.copy(request)
        lookahead = config.num_hash_lookahead_tokens
        compat.truncate_prompt(request, self.limit, hash_block_size, lookahead)
        return True

    def ticket_inputs(self, resets: int) -> TicketInputs:
        """Describe the prompt for a ticket that was made after `resets` resets of the cache."""
        request = self.original
        adapter = None
        if request.lora_request:
            adapter = adapter_identity(request.lora_request)
        tokens = _token_ids(request)
        rest = list(tokens[self.ticket_tokens :])  # A drafter's KV depends on these too.
        context = _pack([_context(request, adapter), _image_keys(request), str(resets), rest])
        return TicketInputs(tokens[: self.ticket_tokens], context)


State = RequestState[Prompt]


class PrefillChunk(NamedTuple):
    """The positions that one step computes for a PREFILLING request."""

    state: State
    start: int
    stop: int  # This can lie beyond the prompt, since vLLM pads a short chunk with draft tokens.

    @property
    def ends_prompt(self) -> bool:
        return self.stop >= self.state.prompt.request.num_prompt_tokens


def store_inputs(
    request: compat.Request, adapters_load_late: bool, lookahead: int = 0, count: int | None = None
) -> StoreInputs | None:
    """Describe the first `count` positions for a store, or return None if it must not be used.

    A drafter's KV at a position depends on the next `lookahead` tokens. So each position is named
    by the token that far ahead of it, and the tokens that this skips go into the context.
    """
    adapter = None
    if request.lora_request:
        adapter = adapter_store_identity(request.lora_request, adapters_load_late)
        if not adapter:
            return None
    context = _context(request, adapter)
    tokens = _token_ids(request)
    if lookahead:
        context = _pack([context, list(tokens[:lookahead])])
    tokens = tokens[lookahead:][:count]
    extra_keys = []
    for offset, key in _image_keys(request):
        position = max(offset - lookahead, 0)
        if position < len(tokens):
            extra_keys.append((position, key))
    return StoreInputs(tokens, context, extra_keys)


def _token_ids(request: compat.Request) -> Sequence[int]:
    """Return the prompt's tokens, or zeros for a prompt that has only embeddings."""
    return request.prompt_token_ids or [0] * request.num_prompt_tokens


def _context(request: compat.Request, adapter: str | None) -> bytes:
    """Encode the inputs on which all of the prompt's KV depends."""
    embeddings_hash = None
    if request.prompt_embeds is not None:
        raw = request.prompt_embeds.contiguous().view(torch.uint8).numpy()
        embeddings_hash = hashlib.sha256(raw.data).digest()
    salt = request.cache_salt or None
    return _pack([salt, adapter, embeddings_hash, request.prompt_is_token_ids])


def _image_keys(request: compat.Request) -> ExtraKeys:
    """Return a key for each image or other multimodal input, at its place in the prompt."""
    keys = []
    for item in request.mm_features or ():
        place = item.mm_position
        if place.length:
            keys.append((place.offset, _pack([item.identifier, place.length])))
    return keys


def _pack(value: object) -> bytes:
    # A client's JSON may hold a lone surrogate, which strict UTF-8 would refuse.
    return msgpack.packb(value, unicode_errors="surrogatepass")
