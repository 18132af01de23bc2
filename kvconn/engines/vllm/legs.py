"""An engine's part in a router's exchange: acting on a request's leg, and replying to the router.

A request is the prefiller's leg of a call, the decoder's leg, both or neither. params.py has the
keys that say which. This module decides whether the engine can do what they ask.
"""

import functools
import logging
from typing import Any

from kvconn.config.options import Options
from kvconn.engines.vllm import compat, metrics
from kvconn.engines.vllm.cache import SchedulerBlocks
from kvconn.engines.vllm.decode import DecodeSide
from kvconn.engines.vllm.params import (
    AT_ONCE_KEY,
    CACHED_KEY,
    DESCRIBE_KEY,
    RELEASED_KEY,
    AtOnceParams,
    TicketParams,
    address_for_reply,
    call_name,
    transfer_params,
)
from kvconn.engines.vllm.prefill import PrefillOutcome, PrefillSide
from kvconn.engines.vllm.prompt import Prompt, State
from kvconn.engines.vllm.updates import Updates
from kvconn.errors import Cause, Failure, TransferError
from kvconn.net.wire import is_store_ticket

log = logging.getLogger(__name__)

NO_TICKET = Failure("it has no kvconn ticket; does the prefiller run kvconn?", Cause.NO_TICKET)
BOTH_ROLES = Failure("a recurrent model cannot both take and give a hand-off", Cause.ROLE)
BOTH_LEGS = Failure("with the legs at once, a request cannot be both of them", Cause.ROLE)
NOT_A_CONSUMER = Failure("a kv_producer does not load; use kv_consumer or kv_both", Cause.ROLE)


class Legs:
    """Passes each leg to the side that serves it. The scheduler's thread owns it."""

    def __init__(
        self,
        config: compat.VllmConfig,
        options: Options,
        blocks: SchedulerBlocks,
        *,
        prefill: PrefillSide | None,
        decode: DecodeSide,
        updates: Updates,
    ) -> None:
        self._config = config
        self._transfer = config.kv_transfer_config
        self._has_store = options.store is not None
        self._blocks = blocks
        self._prefill = prefill
        self._decode = decode
        self._updates = updates
        # An address names one scheduler, and a router cannot tell which of several gets a call.
        self._gives_address = config.parallel_config.data_parallel_size == 1
        self._push = options.push and self._gives_address

    def start_prefill(self, state: State) -> bool:
        """Act on a new request that may be a prefiller's leg. Return whether it gets a ticket."""
        request = state.prompt.request
        params = transfer_params(request)
        if not params.get("do_remote_decode"):
            return False
        hands_off = self._prepare_hand_off(state.prompt)
        if self._prefill is None:
            return hands_off
        if hands_off:
            self._prefill.add_request(state, params)
        call = call_name(request, self._push)
        if call:
            self._prefill.announce(state, call, self._updates.resets, self._updates.weights)
        return hands_off

    def start_decode(self, state: State) -> str | None:
        """Act on a new request that may be a decoder's leg. Return its store ticket, if any."""
        request = state.prompt.request
        params = transfer_params(request)
        if not params.get("do_remote_prefill"):
            return None
        at_once = AtOnceParams.read(request)
        if at_once is None:
            return self._accept_ticket(state, TicketParams.read(params))
        self._claim_early(state, at_once)
        return None

    def count_prefillers_hits(self, state: State) -> None:
        """Act on a request that has got its blocks, so that the counts in its `usage` agree.

        vLLM reports the prefiller's cache hits if a ticket has them, but takes its own hits and
        the load from the prompt to count the tokens that were newly cached.

        With the legs at once, the prefiller's hits come with its token, and a streamed load may end
        before that. Only the decoder's own hits are then known.
        """
        request = state.prompt.request
        params = transfer_params(request)
        hits = params.get(CACHED_KEY)
        stats = request.prefill_stats
        if not (params.get("do_remote_prefill") and stats):
            return
        if type(hits) is int and 0 <= hits <= request.num_prompt_tokens:
            stats.num_cached_tokens = hits
        elif state.streamed and state.claim:
            stats.num_cached_tokens = stats.num_local_cached_tokens

    def reply(self, state: State, outcome: PrefillOutcome) -> dict[str, Any]:
        """Return the `kv_transfer_params` for the reply to a request that has finished."""
        resets = self._updates.resets
        weights = self._updates.weights
        params: dict[str, Any] = {}
        if outcome.ticket:
            ours = TicketParams(outcome.ticket, resets, weights)
            params = ours.for_reply(self._transfer.engine_id)
        elif outcome.released:
            params = {RELEASED_KEY: True}
        if params and self._prefill and self._gives_address:
            params |= address_for_reply(self._prefill.signed_address(resets, weights), self._push)
        if transfer_params(state.prompt.request).get(DESCRIBE_KEY):
            params[AT_ONCE_KEY] = self._transfer.is_kv_consumer
        return params

    def _prepare_hand_off(self, prompt: Prompt) -> bool:
        """Return whether this engine can give a ticket for the prompt.

        A recurrent model's prompt is truncated here, so that its state is the one that the decoder
        continues from.
        """
        if not self._transfer.is_kv_producer:
            _warn_consumer_gives_no_ticket()
            return False
        if prompt.unshared:
            return False
        if self._blocks.has_state and prompt.limit:
            return prompt.truncate(self._config, self._blocks.pool.hash_block_size)
        return True

    def _accept_ticket(self, state: State, theirs: TicketParams | None) -> str | None:
        """Claim the ticket of a direct hand-off. Return a store ticket, which needs no claim."""
        if theirs is None:
            if not self._has_store:  # An engine with one may take hand-offs by another connector.
                metrics.record_miss(state.request_id, NO_TICKET)
            return None
        if state.prompt.is_truncated:
            metrics.record_miss(state.request_id, BOTH_ROLES)
            return None
        mismatch = self._updates.mismatch(theirs.resets, theirs.weights)
        if self._has_store and is_store_ticket(theirs.ticket):
            if mismatch:
                metrics.record_miss(state.request_id, mismatch)
                return None
            return theirs.ticket

        self._decode.claim(state, theirs.ticket, theirs.resets)
        refusal = self._refusal(state) or mismatch
        if refusal:
            self._decode.refuse(state, refusal)
        return None

    def _claim_early(self, state: State, theirs: AtOnceParams) -> None:
        """Claim a prompt whose prefill was sent off at the same time as this request."""
        try:
            prefiller = self._decode.read_address(theirs.prefiller)
        except TransferError as error:
            metrics.record_miss(state.request_id, Failure.of(error))
            return
        if state.prompt.request.abort_immediately:  # The front end has rejected its call.
            self._decode.release_call(prefiller, theirs.call)
            return
        mismatch = self._updates.mismatch(prefiller.resets, prefiller.weights)
        refusal = self._refusal(state) or mismatch
        if state.offer:  # It could wait for its own prefill.
            refusal = BOTH_LEGS
        if refusal:
            metrics.record_miss(state.request_id, refusal)
            self._decode.release_call(prefiller, theirs.call)
        else:
            self._decode.claim_early(state, prefiller, theirs.call)

    def _refusal(self, state: State) -> Failure | None:
        """Return why the request can load from no prefiller at all, if that is so."""
        if not self._transfer.is_kv_consumer:
            return NOT_A_CONSUMER
        return BOTH_ROLES if state.prompt.is_truncated else state.prompt.unshared


@functools.cache
def _warn_consumer_gives_no_ticket() -> None:
    log.warning("kvconn: a kv_consumer gives no ticket; use kv_producer or kv_both")
