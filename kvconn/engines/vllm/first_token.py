"""The prefiller's token as a request's first token, which the decoder emits while its load runs.

`TokenSender` puts the token that a prefill sampled into its ticket. `TokenReceiver` gives it to the
decoder's request as soon as that has blocks, or as soon as the token comes if that is later. The
client then gets one ordinary stream, so parsers and stop strings need no code here.

If the reply could differ from one engine's, the decoder samples the first token itself, and
`Skip` says why. That choice must not depend on which token was drawn. To draw again only after
certain tokens would make those tokens rarer than they should be.
"""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec
from vllm.v1.request import RequestStatus

from kvconn.bounded import BoundedDict
from kvconn.engines.requests import Phase
from kvconn.engines.vllm import compat, metrics, sampling
from kvconn.engines.vllm.prompt import State
from kvconn.engines.vllm.token_rules import Skip, TokenRules

log = logging.getLogger(__name__)

REMEMBERED_DRAWS = 4096


class FirstToken(msgspec.Struct, array_like=True, frozen=True):
    """The content of `Ticket.first_token`. It goes on the wire, so fields are only appended."""

    # The reply's `usage` gives these two counts of the prefiller's, with or without its token.
    cached_tokens: int
    created_tokens: int
    sample: compat.Sample | None
    digest: bytes  # From `sampling_digest`.
    draw: bytes  # This is random, and tells the token from that of any other prefill.


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(FirstToken).decode


@dataclass
class _Prefill:
    """A prefill that has yet to get its ticket."""

    request: compat.Request
    stats: compat.PrefillStats | None  # vLLM takes these from the request before it finishes.
    digest: bytes = b""  # This is empty if the prefill can give no token.
    sample: compat.Sample | None = None


class TokenSender:
    """Holds the token of each prefill until it finishes. The scheduler's thread owns it."""

    def __init__(self, rules: TokenRules) -> None:
        self._rules = rules
        self._prefills: dict[str, _Prefill] = {}

    def add_request(self, state: State, params: Mapping[str, object]) -> None:
        """Note a prefill that has just arrived with these `kv_transfer_params`."""
        request = state.prompt.request
        prefill = _Prefill(request, request.prefill_stats)
        self._prefills[state.request_id] = prefill
        if not self._rules.skip(request):
            sampling.undo_routers_min_tokens(request, params)
            prefill.digest = sampling.sampling_digest(self._rules.config, request)

    def held_tokens(self, state: State) -> int:
        """Return for how many tokens a prefill's lease holds KV. This is known from its arrival."""
        prefill = self._prefills.get(state.request_id)
        if prefill and prefill.digest and self._rules.whole_prompts:
            return prefill.request.num_prompt_tokens
        return state.prompt.ticket_tokens

    def note_samples(self, output: compat.ModelOutput) -> None:
        """Keep the first tokens in a step's output, which vLLM has yet to act on."""
        if not self._prefills:
            return
        for index, request_id in enumerate(output.req_ids):
            prefill = self._prefills.get(request_id)
            if prefill and prefill.digest and not prefill.request.num_output_tokens:
                prefill.sample = compat.sample_in(output, index, _num_logprobs(prefill.request))

    def encoded_token(self, state: State) -> bytes:
        """Return the `first_token` for the ticket of a prefill that is finishing."""
        prefill = self._prefills.get(state.request_id)
        if prefill is None or prefill.stats is None:
            return b""
        token = FirstToken(
            cached_tokens=prefill.stats.num_cached_tokens,
            created_tokens=prefill.stats.num_cache_creation_tokens,
            sample=prefill.sample,
            digest=prefill.digest,
            draw=os.urandom(8),
        )
        return _encode(token)

    def forget(self, state: State) -> None:
        self._prefills.pop(state.request_id, None)


@dataclass
class _Decode:
    """A request that claims a prefiller's KV, until it has used what the prefiller sent."""

    state: State
    digest: bytes = b""  # This is empty once it is clear that the request will take no token.
    answered: bool = False  # Whether the prefiller's finished ticket has come.
    token: FirstToken | None = None
    has_room: bool | None = None  # Whether there was a block for the token, at its first chance.


class TokenReceiver:
    """Holds the requests that may yet take a prefiller's token. The scheduler's thread owns it.

    `fetch` returns the `first_token` of a request's ticket, or None while that is yet to come.
    """

    def __init__(
        self,
        rules: TokenRules,
        hooks: compat.OutputHooks | None,
        fetch: Callable[[str], bytes | None],
    ) -> None:
        self._rules = rules
        self._hooks = hooks
        self._fetch = fetch
        self._decodes: dict[str, _Decode] = {}
        self._used_draws: BoundedDict[bytes, None] = BoundedDict(REMEMBERED_DRAWS)

    def add_request(self, state: State, appended: bool = False) -> None:
        """Note a request that has just arrived and claims a prefiller's KV."""
        request = state.prompt.request
        decode = _Decode(state)
        self._decodes[state.request_id] = decode
        skip = Skip.APPENDED if appended else self._rules.skip_in_decoder(request)
        if not skip:
            decode.digest = sampling.sampling_digest(self._rules.config, request)
        if not decode.digest:
            _skip(decode, skip or Skip.REQUEST)

    def load_stop(self, state: State, granted: int) -> int:
        """Return where a request's load should stop, now that it may load `granted` tokens.

        With the prefiller's token, the request needs no logits of the prompt's last position. If it
        loads that position too, its first step has one token, and its batch keeps the full graph.
        """
        request = state.prompt.request
        decode = self._decodes.get(state.request_id)
        if decode:
            self._receive(decode)
        has_token = request.num_output_tokens or (decode and decode.digest)
        if has_token and self._rules.whole_prompts:
            return min(granted, request.num_prompt_tokens)
        return min(granted, state.prompt.limit)

    def emit_tokens(self, may_finish: bool) -> None:
        """Emit each token that has come and whose request has blocks.

        While vLLM plans a step, no request may finish, so a stop token waits for the next call.
        That wait must not change whether the token is used. So the room is judged before it, and
        a request whose load has ended, which vLLM could run meanwhile, waits with any token.
        """
        for decode in self._loading():
            if not may_finish and decode.state.phase is not Phase.LOADING:
                continue
            self._receive(decode)
            if not decode.answered:
                continue
            request = decode.state.prompt.request
            token = decode.token
            if token and request.prefill_stats:  # A client is not to take the load for a cache hit.
                request.prefill_stats.num_cached_tokens = token.cached_tokens
            if token and token.sample and decode.digest and self._hooks:
                if decode.has_room is None:
                    decode.has_room = self._hooks.unreserved_blocks() >= self._rules.groups
                if not may_finish and _is_stop_token(request, token.sample.token):
                    continue
                self._emit(self._hooks, decode, token, token.sample)
            self.forget(decode.state)

    @property
    def is_urgent(self) -> bool:
        """Whether a token is due at any moment, so that no step should wait for a load."""
        if self._hooks and self._hooks.has_unsent:
            return True
        return any(decode.digest for decode in self._loading())

    def no_load(self, state: State) -> None:
        """Note that a request got blocks, and is not to load a prefiller's KV into them."""
        decode = self._decodes.pop(state.request_id, None)
        if decode and decode.digest:
            _skip(decode, Skip.ABSENT if state.loads else Skip.NO_LOAD)

    def forget(self, state: State) -> None:
        self._decodes.pop(state.request_id, None)

    def _loading(self) -> list[_Decode]:
        """Return the requests that have blocks and wait for a load that has not failed."""
        loading = []
        for decode in self._decodes.values():
            request = decode.state.prompt.request
            waits = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
            if waits and request.num_computed_tokens:
                loading.append(decode)
        return loading

    def _receive(self, decode: _Decode) -> None:
        """Take what the prefiller has sent, if it has, and see whether the token is of use."""
        encoded = None if decode.answered else self._fetch(decode.state.request_id)
        if encoded is None:
            return
        request = decode.state.prompt.request
        decode.answered = True
        token = _read_token(encoded, request.num_prompt_tokens)
        decode.token = token
        if not decode.digest:
            return
        if token is None or token.sample is None:
            _skip(decode, Skip.ABSENT)
        elif token.digest != decode.digest:
            _skip(decode, Skip.SAMPLING)
        elif not self._is_well_formed(token.sample, request):
            _skip(decode, Skip.ABSENT)

    def _is_well_formed(self, sample: compat.Sample, request: compat.Request) -> bool:
        wanted = _num_logprobs(request)
        width = 0 if wanted is None else wanted + 1
        if not len(sample.logprobs) == len(sample.logprob_tokens) == width:
            return False
        vocabulary = range(self._rules.config.model_config.get_vocab_size())
        known = all(token in vocabulary for token in (sample.token, *sample.logprob_tokens))
        return known and 0 <= sample.rank <= len(vocabulary)

    def _emit(
        self, hooks: compat.OutputHooks, decode: _Decode, token: FirstToken, sample: compat.Sample
    ) -> None:
        request = decode.state.prompt.request
        if decode.state.prompt.unshared:  # The weights have changed since the prefill.
            _skip(decode, Skip.NO_LOAD)
        elif token.draw in self._used_draws:
            _skip(decode, Skip.USED)
        elif not decode.has_room:
            # vLLM never preempts a request that waits. If all such requests needed one more block
            # than they were admitted with, none of them could ever run.
            _skip(decode, Skip.NO_ROOM)
        elif not hooks.grammar_allows(request, sample.token):
            _skip(decode, Skip.GRAMMAR)
        else:
            hooks.emit(request, sample, token.created_tokens)
            metrics.observe("first_tokens")
            if sampling.is_unrepeatable(request):
                self._used_draws[token.draw] = None


def _read_token(encoded: bytes, prompt_tokens: int) -> FirstToken | None:
    try:
        token = _decode(encoded)
    except msgspec.DecodeError:
        return None
    counts = token.cached_tokens, token.created_tokens
    return token if all(0 <= count <= prompt_tokens for count in counts) else None


def _num_logprobs(request: compat.Request) -> int | None:
    return request.sampling_params.num_logprobs if request.sampling_params else None


def _is_stop_token(request: compat.Request, token: int) -> bool:
    params = request.sampling_params
    return params is not None and token in (params.eos_token_id, *compat.stop_token_ids(params))


def _skip(decode: _Decode, reason: Skip) -> None:
    decode.digest = b""
    log.debug(
        "kvconn: request %r samples its first token here: %s", decode.state.request_id, reason
    )
    metrics.observe(f"first_tokens_skipped {reason}")
