"""The decoder's side of a direct hand-off: from a ticket to a load, or to a miss.

The ticket is claimed as soon as the request arrives, which keeps the prefiller's lease alive for
as long as the request waits in vLLM's queue. The claim is released when the load has ended, or as
soon as it is clear that there will be no load.

With the legs at once there is no ticket, and the claim is an early one. The request takes no blocks
until its prefill has begun, so a decoder never holds memory for a prefiller's queue. A prefiller
never waits for a decoder, so neither can block the other. If the load that follows the prefill
fails, as it does when the prefiller preempts the request, the blocks are freed and the request
waits for the finished KV.

    Phase    Event                                        Next phase  What is noted
    -------  -------------------------------------------  ----------  ------------------------------
    (none)   `claim_early`                                WAITING     `claim`, and in `_unfinished`
    WAITING  the prefill begins, and the load may stream  LOADING     `streamed`
    either   the prefill ends                             unchanged   It leaves `_unfinished`.
    WAITING  there is a finished ticket, and room         LOADING
    LOADING  the streamed load fails                      WAITING     `claim.try_again`
    LOADING  any other end of a load                      LOAD_ENDED  The claim is released.
    WAITING  a miss                                       WAITING     It has no `claim`.
"""

import time

from kvconn.engines.requests import ClaimState, LoadSource, Phase, PlannedLoad, RequestTable
from kvconn.engines.vllm import compat, metrics
from kvconn.engines.vllm.cache import SchedulerBlocks
from kvconn.engines.vllm.first_token import TokenReceiver
from kvconn.engines.vllm.prompt import Prompt, State
from kvconn.errors import Cause, Failure, TransferError
from kvconn.handoff.consumer import Consumer
from kvconn.handoff.protocol.tickets import PrefillerAddress, Ticket
from kvconn.loads import Grant

# The scheduler blocks this long for the reply to a claim. A prefiller on this host answers much
# sooner, and without the reply the request would wait a whole step.
CLAIM_WAIT_SECONDS = 0.002
# Loads that follow a prefill may hold this share of the cache. Others wait for their finished KV.
STREAMING_SHARE = 0.5

DEADLOCK = Failure("the cache is full of blocks that are held for other engines", Cause.NO_ROOM)


class DecodeSide:
    """Holds the Consumer, and sets each request's `claim`. The scheduler's thread owns it."""

    def __init__(
        self,
        consumer: Consumer,
        requests: RequestTable[Prompt],
        timeout: float,
        tokens: TokenReceiver,
        *,
        blocks: SchedulerBlocks,
        hooks: compat.OutputHooks | None,
        is_data_parallel: bool,
    ) -> None:
        self.tokens = tokens
        self._blocks = blocks
        self._hooks = hooks  # Without them, a failed load could fail its request, so none streams.
        self._unfinished: dict[str, State] = {}  # These wait for the ends of their prefills.
        self._has_listened = False  # Whether this step has taken the prefillers' replies.
        # Data-parallel ranks step together, so an idle one that waited would hold up the others.
        self._idle_wait = 0 if is_data_parallel else CLAIM_WAIT_SECONDS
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

    def read_address(self, text: object) -> PrefillerAddress:
        return self._consumer.read_address(text)

    def claim_early(self, state: State, prefiller: PrefillerAddress, call: str) -> None:
        """Start claiming a prompt of `call`, whose other leg is on its way to `prefiller`."""
        inputs = state.prompt.ticket_inputs(prefiller.resets)
        self._consumer.claim_early(
            state.request_id, prefiller, call, inputs.tokens, context=inputs.context
        )
        state.claim = ClaimState(early=True)
        self._unfinished[state.request_id] = state
        self.tokens.add_request(state)

    def release_call(self, prefiller: PrefillerAddress, call: str) -> None:
        """Tell the prefiller to hold nothing for a `call` that this engine will not claim."""
        self._consumer.release_call(prefiller, call)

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
        self._unfinished.pop(state.request_id, None)
        self._consumer.release(state.request_id)

    def loadable_tokens(self, state: State, claim: ClaimState, computed: int) -> int | None:
        """Return how many tokens after the first `computed` the prefiller can supply.

        None means that the prefiller has yet to answer. After a miss, the request has no `claim`.
        """
        if computed >= state.prompt.limit or compat.skips_external_kv(state.prompt.request):
            return 0
        try:
            grant = self._grant(state, claim)
            if grant and state.prompt.request.mm_features:
                self._consumer.check_media(state.request_id)
        except TransferError as error:
            metrics.record_miss(state.request_id, state.prompt.explain(Failure.of(error)))
            # The Consumer keeps the claim until the request finishes. If the ticket was for
            # another prompt of the same call, that prompt's request may still need the lease.
            state.claim = None
            self._unfinished.pop(state.request_id, None)
            return 0
        if grant is None:
            claim.put_off = True
            return None
        state.planned_load = PlannedLoad(grant, start=computed)
        return max(self.tokens.load_stop(state, grant.tokens) - computed, 0)

    def awaits_prefill(self, request_id: str) -> bool:
        """Return whether a request that was told to wait for its prefill must go on waiting."""
        state = self._unfinished.get(request_id)
        if not (state and state.phase is Phase.WAITING and state.claim and state.claim.put_off):
            return False
        try:
            return self._grant(state, state.claim) is None
        except TransferError:  # `loadable_tokens` will record the miss.
            return False

    def _grant(self, state: State, claim: ClaimState) -> Grant | None:
        if not claim.early:
            return self._consumer.grant(state.request_id, claim.wait_until - time.monotonic())
        self._listen_once()
        grant = self._consumer.current_grant(state.request_id)
        if grant and _is_unfinished(grant) and not self._may_stream(state, grant):
            return None
        return grant

    def _may_stream(self, state: State, grant: Grant) -> bool:
        if self._hooks is None or state.streamed:
            return False
        streaming = [other for other in self._unfinished.values() if other.phase is Phase.LOADING]
        if not streaming:  # Even the longest prompt may stream by itself.
            return True
        tokens = grant.tokens + sum(other.prompt.limit for other in streaming)
        return tokens <= self._blocks.capacity_tokens * STREAMING_SHARE

    def blocks_allocated(self, state: State, planned: PlannedLoad | None) -> None:
        """Act on vLLM's choice to start the `planned` load, or none.

        Only a streamed load gets a second try, so any other request loses its `claim` here. If the
        request loads, the Consumer goes on renewing the claim until `release`.
        """
        claim = state.claim
        if claim is None or planned is None:
            self.tokens.no_load(state)
            if claim:
                self.release(state)
        elif _is_unfinished(planned.grant):
            state.streamed = True
        elif not state.streamed:
            state.claim = None

    def plan_step(self) -> None:
        """Emit the first tokens that have come by now."""
        self._listen_once()
        self._has_listened = False
        self.tokens.emit_tokens(may_finish=False)

    def before_output(self, output: compat.ModelOutput) -> None:
        """Emit more first tokens, and keep a request that has streamed from failing with its load.

        The client has not chosen streaming, so its failure is not one for vLLM's policy.
        """
        report = output.kv_connector_output
        if self.tokens.is_urgent or (report and report.finished_recving):
            self._listen(wait=0)
        self.tokens.emit_tokens(may_finish=True)
        if report is None or self._hooks is None:
            return
        for request_id in list(report.failed_recving):
            state = self._requests.loading(request_id)
            if state is None or not state.streamed:
                continue
            forgiven = self._hooks.forgive_failed_load(output, state.prompt.request)
            if state.claim:  # A weight update takes the claim away.
                state.claim.try_again = forgiven and state.loads == 1

    def load_ended(self, state: State) -> None:
        """Release the claim of a load from a prefiller, unless the request gets a second try."""
        if not (state.claim and state.claim.try_again and state.phase is Phase.LOADING):
            self.release(state)

    def wait_for_second_try(self, state: State) -> None:
        """Let a request whose streamed load has failed wait as if it had just arrived.

        vLLM would reserve blocks for it until the prefill ends. No load could use those blocks, not
        even the request's own.
        """
        if self._hooks:
            self._hooks.cancel_reservation(state.prompt.request)
        self._requests.move(state, Phase.WAITING)

    def _listen_once(self) -> None:
        """Take the prefillers' replies, if this step has not. An idle engine waits for them.

        vLLM sleeps between empty steps, and a token that comes during that sleep would be late.
        """
        if not self._has_listened:
            self._has_listened = True
            is_idle = len(self._unfinished) == len(self._requests.unfinished())
            self._listen(self._idle_wait if is_idle else 0)

    def _listen(self, wait: float) -> None:
        if self._unfinished and self._consumer.receive(wait):
            for request_id in list(self._unfinished):
                if not self._consumer.is_unfinished(request_id):
                    del self._unfinished[request_id]

    def finish_request(self, state: State) -> None:
        """Release the claim, unless a load is still reading the prefiller's blocks."""
        self.tokens.forget(state)
        self._unfinished.pop(state.request_id, None)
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
        for state in self._waiting_for_room():
            metrics.record_miss(state.request_id, DEADLOCK)
            state.planned_load = None
            self.release(state)

    def _may_be_stuck(self) -> bool:
        if not self._requests.in_phase(Phase.LEASED):
            return False
        if self._requests.any_loading_from(LoadSource.PEER):
            return False
        return bool(self._waiting_for_room())

    def _waiting_for_room(self) -> list[State]:
        """Return the requests that have claims and no blocks, but wait for no prefill."""
        waiting = []
        for state in self._requests.in_phase(Phase.WAITING).values():
            if state.claim and state.request_id not in self._unfinished:
                waiting.append(state)
        return waiting


def _is_unfinished(grant: Grant) -> bool:
    return isinstance(grant.source, Ticket) and grant.source.unfinished
