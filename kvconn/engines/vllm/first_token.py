"""The prefiller's token as a request's first token, which the decoder emits while its load runs.

`TokenSender` puts the token that a prefill sampled into its ticket. `TokenReceiver` gives it to the
decoder's request as soon as that has blocks, or as soon as the token comes if that is later. The
client then gets one ordinary stream, so parsers and stop strings need no code here.

If the reply could differ from one engine's, the decoder samples the first token itself, and
`Skip` says why. That choice must not depend on which token was drawn. To draw again only after
certain tokens would make those tokens rarer than they should be.
"""

import enum
import logging
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec
from vllm.v1.request import RequestStatus

from kvconn.engines.vllm import compat, metrics, sampling
from kvconn.engines.vllm.cache import SchedulerBlocks
from kvconn.engines.vllm.causality import Reach
from kvconn.engines.vllm.identity import has_drafter
from kvconn.engines.vllm.params import transfer_params
from kvconn.engines.vllm.prompt import State

log = logging.getLogger(__name__)

MAX_LOGPROBS = 128  # A ticket passes through HTTP. This many add about 2 kB to it.
REMEMBERED_DRAWS = 4096


class Skip(enum.StrEnum):
    """Why a decoder sampled a first token itself. The values are labels in metrics."""

    OFF = "off"  # The option is off here, or vLLM is not as kvconn expects.
    ENGINE = "engine"  # This model or a setting of this engine rules it out.
    REQUEST = "request"  # The request asks for something that a ticket cannot carry.
    ONE_TOKEN = "one_token"  # The request has room for only one token.
    APPENDED = "appended"  # A router has put the token into the prompt.
    NO_LOAD = "no_load"  # The ticket missed, or this engine had the prompt.
    ABSENT = "absent"  # The prefiller sent none, or none before the load had ended.
    SAMPLING = "sampling"  # It was sampled with other parameters, or for another sample.
    USED = "used"  # Another request has had this random draw.
    GRAMMAR = "grammar"  # The request's grammar refuses it.
    NO_ROOM = "no_room"  # The cache might have no block for it.


class FirstToken(msgspec.Struct, array_like=True, frozen=True):
    """The content of `Ticket.first_token`. It goes on the wire, so fields are only appended."""

    digest: bytes  # From `sampling_digest`.
    draw: bytes  # This is random, and tells the token from that of any other prefill.
    sample: compat.Sample
    usage: compat.CacheUsage


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(FirstToken).decode


class TokenRules:
    """Says which of an engine's requests can give or take a first token. It never changes."""

    def __init__(
        self,
        config: compat.VllmConfig,
        blocks: SchedulerBlocks,
        reach: Reach,
        hooks: compat.OutputHooks | None,
    ) -> None:
        self.config = config
        self.groups = len(blocks.groups)
        self.engine_skip = _engine_skip(config, blocks, reach, hooks)
        # A decoder that loads the whole prompt and then gets no token computes the last position
        # again, for which a window may lack a block. A drafter's last KV depends on the token.
        all_full = all(group.full_attention for group in blocks.groups)
        self.whole_prompts = all_full and not has_drafter(config) and not self.engine_skip

    def skip(self, request: compat.Request) -> Skip | None:
        """Return why a request that has just arrived can neither give nor take a token."""
        if self.engine_skip:
            return self.engine_skip
        params = request.sampling_params
        if params is None or request.skip_reading_external_kv or params.trace_decode_token_ids:
            return Skip.REQUEST
        if not 0 <= (params.num_logprobs or 0) <= MAX_LOGPROBS:
            return Skip.REQUEST
        return None


def _engine_skip(
    config: compat.VllmConfig,
    blocks: SchedulerBlocks,
    reach: Reach,
    hooks: compat.OutputHooks | None,
) -> Skip | None:
    if hooks is None:
        return Skip.OFF
    model = config.model_config
    obstacles = {
        "a recurrent model's prefiller stops before the last token": blocks.has_state,
        "this model's prompt would attend to that token": reach >= Reach.PROMPT,
        "a custom logits processor may have to see each step": model.logits_processors,
        "a ticket carries no watermark": config.watermark_config,
        "a ticket carries no sampling mask": model.return_sampling_mask,
        "a ticket carries no routed experts": hooks.returns_worker_data,
    }
    for reason, applies in obstacles.items():
        if applies:
            log.info("kvconn: decoders will sample the first token themselves: %s", reason)
            return Skip.ENGINE
    return None


@dataclass
class _Prefill:
    """A prefill whose token is to go into its ticket."""

    request: compat.Request
    digest: bytes
    num_logprobs: int | None
    stats: compat.PrefillStats | None  # vLLM takes these from the request before it finishes.
    sample: compat.Sample | None = None


class TokenSender:
    """Holds the token of each prefill until it finishes. The scheduler's thread owns it."""

    def __init__(self, rules: TokenRules) -> None:
        self._rules = rules
        self._prefills: dict[str, _Prefill] = {}

    def add_request(self, state: State, params: Mapping[str, object]) -> None:
        """Note a prefill that has just arrived with these `kv_transfer_params`."""
        request = state.prompt.request
        if self._rules.skip(request):
            return
        sampling.undo_routers_min_tokens(request, params)
        digest = sampling.sampling_digest(self._rules.config, request)
        if digest and request.sampling_params:
            num_logprobs = request.sampling_params.num_logprobs
            prefill = _Prefill(request, digest, num_logprobs, request.prefill_stats)
            self._prefills[state.request_id] = prefill

    def held_tokens(self, state: State) -> int:
        """Return for how many tokens a prefill's lease holds KV. This is known from its arrival."""
        if self._rules.whole_prompts and state.request_id in self._prefills:
            return state.prompt.request.num_prompt_tokens
        return state.prompt.ticket_tokens

    def note_samples(self, output: compat.ModelOutput) -> None:
        """Keep the first tokens in a step's output, which vLLM has yet to act on."""
        if not self._prefills:
            return
        for index, request_id in enumerate(output.req_ids):
            prefill = self._prefills.get(request_id)
            if prefill is None or prefill.request.num_output_tokens:
                continue
            prefill.sample = compat.sample_in(output, index, prefill.num_logprobs)

    def encoded_token(self, state: State) -> bytes:
        """Return the `first_token` for the ticket of a prefill that is finishing."""
        prefill = self._prefills.get(state.request_id)
        if prefill is None or prefill.sample is None or prefill.stats is None:
            return b""
        stats = prefill.stats
        usage = compat.CacheUsage(stats.num_cached_tokens, stats.num_cache_creation_tokens)
        return _encode(FirstToken(prefill.digest, os.urandom(8), prefill.sample, usage))

    def forget(self, state: State) -> None:
        self._prefills.pop(state.request_id, None)


@dataclass
class _Decode:
    """A request that may yet take the prefiller's token."""

    state: State
    params: compat.SamplingParams
    digest: bytes
    token: FirstToken | None = None  # It is set once the token has come, and fits the request.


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
        self._used_draws: OrderedDict[bytes, None] = OrderedDict()  # The oldest first.

    def add_request(self, state: State, appended: bool = False) -> None:
        """Note a request that has just arrived and claims a prefiller's KV."""
        request = state.prompt.request
        params = request.sampling_params
        skip = Skip.APPENDED if appended else self._rules.skip(request) or self._skip_here(request)
        digest = None if skip else sampling.sampling_digest(self._rules.config, request)
        if params and digest:
            self._decodes[state.request_id] = _Decode(state, params, digest)
        else:
            _count_skip(state, skip or Skip.REQUEST)

    def load_stop(self, state: State, granted: int) -> int:
        """Return where a request's load should stop, now that it may load `granted` tokens.

        With the prefiller's token, the request needs no logits of the prompt's last position. If it
        loads that position too, its first step has one token, and its batch keeps the full graph.
        """
        request = state.prompt.request
        decode = self._decodes.get(state.request_id)
        if decode:
            self._receive(decode)
        has_token = state.request_id in self._decodes or request.num_output_tokens
        if has_token and self._rules.whole_prompts:
            return min(granted, request.num_prompt_tokens)
        return min(granted, state.prompt.limit)

    def emit_tokens(self, may_finish: bool) -> None:
        """Emit each token that has come and whose request has blocks.

        While vLLM plans a step, no request may finish, so a stop token waits for the next call.
        """
        if self._hooks is None:
            return
        for decode in self._loading():
            self._receive(decode)
            token = decode.token
            if token and (may_finish or not _is_stop_token(decode.params, token.sample.token)):
                self._emit(self._hooks, decode, token)

    @property
    def is_urgent(self) -> bool:
        """Whether a token is due at any moment, so that no step should wait for a load."""
        return self._hooks is not None and (self._hooks.has_unsent or bool(self._loading()))

    def no_load(self, state: State) -> None:
        """Note that a request got blocks, and is not to load a prefiller's KV into them."""
        if state.request_id in self._decodes:
            self._skip(state, Skip.ABSENT if state.loads else Skip.NO_LOAD)

    def forget(self, state: State) -> None:
        self._decodes.pop(state.request_id, None)

    def _skip_here(self, request: compat.Request) -> Skip | None:
        """Return why the request cannot take a token, though a prefill like it could give one."""
        config = self._rules.config
        room = config.model_config.max_model_len - request.num_prompt_tokens
        if min(request.max_tokens, room) <= 1:
            return Skip.ONE_TOKEN
        if transfer_params(request).get("do_remote_decode"):
            return Skip.REQUEST
        # One engine would verify drafts for the second token, and here there are none. That changes
        # what a seed draws, and the count of drafts that a reply may hold.
        params = request.sampling_params
        seeded = params is not None and sampling.is_seeded(params)
        if config.speculative_config and (seeded or request.spec_decode_metrics):
            return Skip.ENGINE
        return None

    def _loading(self) -> list[_Decode]:
        """Return the requests that have blocks and wait for a load that has not failed."""
        loading = []
        for decode in self._decodes.values():
            request = decode.state.prompt.request
            if (
                request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
                and request.num_computed_tokens
            ):
                loading.append(decode)
        return loading

    def _receive(self, decode: _Decode) -> None:
        """Take the request's token if it has come, or give the request up if it is of no use."""
        if decode.token:
            return
        encoded = self._fetch(decode.state.request_id)
        if encoded is None:
            return
        try:
            token = _decode(encoded)
        except msgspec.DecodeError:
            self._skip(decode.state, Skip.ABSENT)
            return
        if token.digest != decode.digest:
            self._skip(decode.state, Skip.SAMPLING)
        elif not self._is_well_formed(token, decode):
            self._skip(decode.state, Skip.ABSENT)
        else:
            decode.token = token

    def _is_well_formed(self, token: FirstToken, decode: _Decode) -> bool:
        sample = token.sample
        wanted = decode.params.num_logprobs
        width = 0 if wanted is None else wanted + 1
        if not len(sample.logprobs) == len(sample.logprob_tokens) == width:
            return False
        vocabulary = self._rules.config.model_config.get_vocab_size()
        if not all(
            0 <= token_id < vocabulary for token_id in (sample.token, *sample.logprob_tokens)
        ):
            return False
        prompt_tokens = decode.state.prompt.request.num_prompt_tokens
        counts_fit = all(0 <= count <= prompt_tokens for count in token.usage)
        return counts_fit and 0 <= sample.rank <= vocabulary

    def _emit(self, hooks: compat.OutputHooks, decode: _Decode, token: FirstToken) -> None:
        state = decode.state
        request = state.prompt.request
        if state.prompt.unshared:  # The weights have changed since the prefill.
            self._skip(state, Skip.NO_LOAD)
        elif token.draw in self._used_draws:
            self._skip(state, Skip.USED)
        elif hooks.unreserved_blocks() < self._rules.groups:
            # vLLM never preempts a request that waits. If all such requests needed one more block
            # than they were admitted with, none of them could ever run.
            self._skip(state, Skip.NO_ROOM)
        elif not hooks.grammar_allows(request, token.sample.token):
            self._skip(state, Skip.GRAMMAR)
        else:
            self.forget(state)
            hooks.emit(request, token.sample, token.usage)
            metrics.observe("first_tokens")
            if sampling.is_unrepeatable(decode.params):
                self._remember_draw(token.draw)

    def _remember_draw(self, draw: bytes) -> None:
        self._used_draws[draw] = None
        if len(self._used_draws) > REMEMBERED_DRAWS:
            self._used_draws.popitem(last=False)

    def _skip(self, state: State, reason: Skip) -> None:
        self.forget(state)
        _count_skip(state, reason)


def _is_stop_token(params: compat.SamplingParams, token: int) -> bool:
    return token == params.eos_token_id or token in params.stop_token_ids_set


def _count_skip(state: State, reason: Skip) -> None:
    log.debug("kvconn: request %r samples its first token here: %s", state.request_id, reason)
    metrics.observe(f"first_tokens_skipped {reason}")
