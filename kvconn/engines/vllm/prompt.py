"""A request's prompt: how much of it can be loaded, and everything that its KV depends on.

Beside the tokens, the KV depends on the cache salt, the LoRA adapter, prompt embeddings and
media. vLLM's block hashes cover the same inputs, but they also depend on the block size, so
kvconn encodes the inputs itself. Tickets and store keys are made from these bytes, so the encoding
must never change.

A prompt is not shared at all if one of its inputs cannot be identified by its content. lora.py
decides that for adapters, media.py for media, and inputs.py for whatever else a request holds.
"""

import copy
import functools
import hashlib
import logging
import os
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import msgpack
import torch
from vllm import envs

from kvconn.engines.requests import RequestState
from kvconn.engines.vllm import compat
from kvconn.engines.vllm.causality import Reach, attends_ahead, check_reach
from kvconn.engines.vllm.identity import lookahead
from kvconn.engines.vllm.inputs import other_inputs
from kvconn.engines.vllm.lora import Adapter, Adapters
from kvconn.engines.vllm.media import MediaRules
from kvconn.errors import Cause, Failure, TransferError

log = logging.getLogger(__name__)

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


class PromptRules:
    """What all prompts of one engine are described with. The scheduler's thread owns it."""

    def __init__(self, config: compat.VllmConfig, reach: Reach = Reach.CAUSAL) -> None:
        self.reach = reach
        self.weights = ""  # The name of the weights, once they have been updated.
        self.lookahead = lookahead(config)
        self._vocabulary = range(config.model_config.get_vocab_size())
        self._masked_tokens = frozenset(compat.masked_token_ids(config.model_config) or ())
        self.adapters = Adapters(loads_late=envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING)
        self.media = MediaRules(config)
        self.media.log_limits()

    def can_sample(self, token: int) -> bool:
        """Return whether the model could sample a token. A prompt may hold others too."""
        return token in self._vocabulary and token not in self._masked_tokens

    def close(self) -> None:
        self.adapters.close()


class Prompt:
    """Holds vLLM's request, and its original if it is truncated. The scheduler's thread owns it."""

    def __init__(self, request: compat.Request, rules: PromptRules) -> None:
        self._rules = rules
        self.request = request
        self.original = request  # As the client sent it.
        # Only the first `limit` tokens can be loaded. The decoder must compute the last token to
        # get its logits, and a drafter's KV depends on the `lookahead` tokens that follow.
        self.limit = max(request.num_prompt_tokens - max(rules.lookahead, 1), 0)
        self.ticket_tokens = max(self.limit, 1)  # A ticket is for at least one token.

        self.unshared: Failure | None = None  # Why it takes no part in a hand-off or a store.
        self._adapter: Adapter | None = None
        self._other_inputs: str | None = None
        try:
            if request.lora_request:  # The files are read now, as the workers will read them.
                self._adapter = rules.adapters.identify(request.lora_request)
            check_reach(rules.reach)
            rules.media.check(request)
            self._other_inputs = other_inputs(request)
        except TransferError as error:
            self._stop_sharing(error)

    @property
    def is_truncated(self) -> bool:
        return self.original is not self.request

    def truncate(self, config: compat.VllmConfig, hash_block_size: int) -> bool:
        """Make the request stop at `limit`, and return False if it cannot.

        A decoder goes on from `limit`, and a recurrent state cannot be wound back to there.
        """
        request = self.request
        if self._rules.reach >= Reach.PROMPT:
            return False  # All of its KV depends on the tokens that would be cut off.
        for item in request.mm_features or ():
            if item.mm_position.offset + item.mm_position.length > self.limit:
                return False  # An image cannot be cut.
        # Prompt logprobs and pooling need the whole prompt.
        if compat.skips_external_kv(request) or not request.sampling_params:
            return False
        self.original = copy.copy(request)
        hash_lookahead = compat.hash_lookahead(config)
        compat.truncate_prompt(request, self.limit, hash_block_size, hash_lookahead)
        return True

    def show_drafter_next_token(self) -> None:
        """Make a truncated request, which has got its blocks, sample the first token that was cut.

        A drafter computes its KV at the last position from the sampled token.
        """
        if not (self.is_truncated and self._rules.lookahead):
            return
        tokens = self.original.prompt_token_ids
        # vLLM's sampler does not check a forced token, and uses it as an index into the logits.
        if tokens and self._rules.can_sample(tokens[self.limit]):
            compat.force_token(self.request, tokens[self.limit])

    def ticket_inputs(self, resets: int, appended: int = 0) -> TicketInputs:
        """Describe the prompt for a ticket that was made after `resets` resets of the cache.

        The last `appended` tokens are left out, as they were not in the prefiller's prompt.
        """
        self._check_adapter_again()
        request = self.original
        tokens = _token_ids(request)
        count = self.ticket_tokens - appended
        if self.unshared:  # A random context matches no other.
            return TicketInputs(tokens[:count], os.urandom(16))
        rest = list(tokens[count : len(tokens) - appended])  # A drafter's KV depends on these too.
        context = _pack([self._context(), _media_keys(request), str(resets), rest])
        return TicketInputs(tokens[:count], context)

    @property
    def may_be_appended_to(self) -> bool:
        """Whether the KV of this prompt without its last token would serve for this prompt."""
        return self.limit > 1 and self._rules.reach < Reach.PROMPT

    @property
    def may_share_answer(self) -> bool:
        """Whether a prompt that goes on with this one's answer would have the same keys and KV."""
        request = self.request
        # The context has all of a prompt's embeddings, and the first tokens of a drafter's.
        if request.prompt_embeds is not None or request.num_prompt_tokens < self._rules.lookahead:
            return False
        # Nothing says that an unknown input acts on generated tokens as it does on a prompt.
        if self._other_inputs or attends_ahead(self._rules.reach, request):
            return False
        return not self._rules.media.may_search_tokens(request)

    def may_use_store(self) -> bool:
        """Return whether the request may still use a store. Its adapter's files can change."""
        self._check_adapter_again()
        if self.unshared:
            return False
        lora = self.request.lora_request
        if lora and self._adapter and not self._adapter.storable:
            _warn_once(
                f"the adapter {lora.lora_path!r} does not use the store, since it is in no local "
                "folder or has changed there. Give each version a folder of its own."
            )
            return False
        return True

    def store_inputs(self, count: int | None = None) -> StoreInputs | None:
        """Describe the first `count` positions for a store, or return None if it must not be used.

        A drafter's KV at a position depends on the next few tokens. So each position is named by
        the token that far ahead of it, and the tokens that this skips go into the context.
        """
        if not self.may_use_store():
            return None
        request = self.original
        context = self._context()
        tokens = _token_ids(request)
        is_one_piece = attends_ahead(self._rules.reach, request)
        if is_one_piece:  # A ticket covers the whole prompt anyway.
            context = _pack([context, list(tokens), _media_keys(request)])
        ahead = self._rules.lookahead
        if ahead:
            context = _pack([context, list(tokens[:ahead])])
        tokens = tokens[ahead:][:count]
        extra_keys = []
        for offset, key in _media_keys(request):
            position = 0 if is_one_piece else max(offset - ahead, 0)
            if position < len(tokens):
                extra_keys.append((position, key))
        return StoreInputs(tokens, context, extra_keys)

    def explain(self, miss: Failure) -> Failure:
        """Add the likely reason to the miss of a ticket that was for another prompt."""
        if miss.cause is Cause.OTHER_PROMPT and self.request.mm_features:
            return miss._replace(message=f"{miss.message}; {self._rules.media.path_rule}")
        return miss

    def _check_adapter_again(self) -> None:
        """Stop sharing if the adapter changed before the workers could read it for this request."""
        lora = self.request.lora_request
        if lora and self.request.num_computed_tokens and not self.unshared:
            try:
                self._adapter = self._rules.adapters.identify(lora)
            except TransferError as error:
                self._stop_sharing(error)

    def _stop_sharing(self, error: TransferError) -> None:
        self.unshared = Failure.of(error)
        _warn_once(f"some prompts are not shared: {error}")

    def _context(self) -> bytes:
        """Encode the inputs on which all of the prompt's KV depends."""
        request = self.original
        embeddings_hash = None
        if request.prompt_embeds is not None:
            raw = request.prompt_embeds.contiguous().view(torch.uint8).numpy()
            embeddings_hash = hashlib.sha256(raw.data).digest()
        salt = request.cache_salt or None
        adapter = self._adapter.content if self._adapter else None
        inputs: list[object] = [salt, adapter, embeddings_hash, request.prompt_is_token_ids]
        if self._other_inputs:  # Without any, the encoding is that of the first release.
            inputs.append(self._other_inputs)
        if self._rules.weights:
            inputs.append({"weights": self._rules.weights})
        return _pack(inputs)


State = RequestState[Prompt]


class PrefillChunk(NamedTuple):
    """The positions that one step computes for a PREFILLING request."""

    state: State
    start: int
    stop: int  # This can lie beyond the prompt, since vLLM pads a short chunk with draft tokens.

    @property
    def ends_prompt(self) -> bool:
        return self.stop >= self.state.prompt.request.num_prompt_tokens


def _token_ids(request: compat.Request) -> Sequence[int]:
    """Return the prompt's tokens, or zeros for a prompt that has only embeddings.

    A slice of vLLM's own array is a list, which takes a millisecond for a long prompt.
    """
    return array("i", request.prompt_token_ids or [0] * request.num_prompt_tokens)


def _media_keys(request: compat.Request) -> ExtraKeys:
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


@functools.lru_cache(4096)
def _warn_once(message: str) -> None:
    log.warning("kvconn: %s", message)
