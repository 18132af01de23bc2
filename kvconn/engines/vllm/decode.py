"""The decoder's side of a direct hand-off: from a ticket to a load, or to a miss.

The ticket is claimed as soon as the request arrives, which keeps the prefiller's lease alive for
as long as the request waits in vLLM's queue. The claim is released when the load has ended, or as
soon as it is clear that there will be no load.
"""

import time

from kvconn.engines.requests import ClaimState, LoadSource, Phase, PlannedLoad, RequestTable
from kvconn.engines.vllm import metrics
from kvconn.engines.vllm.first_token import TokenReceiver
from kvconn.engines.vllm.prompt import Prompt, State
from kvconn.errors import Cause, Failure, TransferError
from kvconn.handoff.consumer import Consumer

# The scheduler blocks this long for the reply to a claim. A prefiller on this host answers much
# sooner, and without the reply the request would wait a whole step.
CLAIM_WAIT_SECONDS = 0.002

DEADLOCK = Failure("the cache is full of blocks that are held for other engines", Cause.NO_ROOM)


class DecodeSide:
    """Holds the Consumer, and sets each request's `claim`. The scheduler's thread owns it."""

    def __init__(
        self,
        consumer: Consumer,
        requests: RequestTable[Prompt],
        timeout: float,
        tokens: TokenReceiver,
    ) -> None:
        self.tokens = tokens
        self._consumer = consumer
        self._requests = requests
        self._timeout = timeout
        self._last_progress = time.monotonic()

    def close(self) -> None:
        self._consumer.close()

    def claim(self, state: State, ticket: str, resets: int) -> None:
        """Start claiming a ticket that the prefiller made after `resets` resets of its cache."""
        appended = self._has_appended_token(state.prompt, ticket, resets)
        inputs = state.prompt.ticket_inputs(resets, appended)
        self._consumer.claim(state.request_id, ticket, inputs.tokens, context=inputs.context)
        state.claim = ClaimState(wait_until=time.monotonic() + CLAIM_WAIT_SECONDS)
        self.tokens.add_request(state, appended)

    def _has_appended_token(self, prompt: Prompt, ticket: str, resets: int) -> bool:
        """Return whether a router has put the prefiller's token at the end of the prompt."""
        if not prompt.may_be_appended_to:
            return False
        if self._consumer.tokens_in(ticket) != prompt.ticket_tokens - 1:
            return False
        # The ticket could also be for another prompt of the same call that is one token shorter.
        inputs = prompt.ticket_inputs(resets, appended=1)
        return self._consumer.is_for(ticket, inputs.tokens, inputs.context)

    def refuse(self, state: State, failure: Failure) -> None:
        """Give up a claim that was made only so that releasing it would end the lease at once."""
        if not state.prompt.request.abort_immediately:  # A rejected call computes nothing.
            metrics.record_miss(state.request_id, failure)
        self.release(state)

    def release(self, state: State) -> None:
        """Let the prefiller have its blocks back. This is harmless if there was no claim."""
        state.claim = None
        self._consumer.release(state.request_id)

    def loadable_tokens(self, state: State, claim: ClaimState, computed: int) -> int | None:
        """Return how many tokens after the first `computed` the prefiller can supply.

        None means that the prefiller has yet to answer. After a miss, the request has no `claim`.
        """
        if computed >= state.prompt.limit:
            return 0
        try:
            grant = self._consumer.grant(state.request_id, claim.wait_until - time.monotonic())
            if grant and state.prompt.request.mm_features:
                self._consumer.check_media(state.request_id)
        except TransferError as error:
            metrics.record_miss(state.request_id, state.prompt.explain(Failure.of(error)))
            # The Consumer keeps the claim until the request finishes. If the ticket was for
            # another prompt of the same call, that prompt's request may still need the lease.
            state.claim = None
            return 0
        if grant is None:
            return None
        state.planned_load = PlannedLoad(grant, start=computed)
        return max(self.tokens.load_stop(state, grant.tokens) - computed, 0)

    def blocks_allocated(self, state: State, loads: bool) -> None:
        """Clear the request's `claim`, so that a failed load is not tried again with the ticket.

        If the request loads, the Consumer goes on renewing the claim until `release`.
        """
        if not (state.claim and loads):
            self.tokens.no_load(state)
        if state.claim and not loads:
            self.release(state)
        state.claim = None

    def finish_request(self, state: State) -> None:
        """Release the claim, unless a load is still reading the prefiller's blocks."""
        self.tokens.forget(state)
        if not (state.phase is Phase.LOADING and state.source is LoadSource.PEER):
            self.release(state)

    def break_deadlock(self, scheduled_tokens: int) -> None:
        """Give up all waiting claims if this engine has been stuck for the whole timeout.

        Two engines that hand off to each other can each fill their cache with leases. Neither then
        has room to load, and their claims keep each other's leases alive.
        """
        now = time.monotonic()
        if scheduled_tokens or not self._may_be_stuck():
            self._last_progress = now
            return
        if now - self._last_progress <= self._timeout:
            return
        for state in self._requests.in_phase(Phase.WAITING).values():
            if state.claim:
                metrics.record_miss(state.request_id, DEADLOCK)
                state.planned_load = None
                self.release(state)

    def _may_be_stuck(self) -> bool:
        if not self._requests.in_phase(Phase.LEASED):
            return False
        if self._requests.any_loading_from(LoadSource.PEER):
            return False
        return any(state.claim for state in self._requests.in_phase(Phase.WAITING).values())
