"""The prefiller's side of a direct hand-off: holding a prompt's blocks until its lease ends.

The record of a request that asks for a hand-off has an `offer`. kvconn takes its own references to
the prompt's blocks, so vLLM can free the request as usual. When the request finishes, it gets a
ticket and is LEASED. An aborted request gets no ticket. Once the decoder has released the lease, or
the lease has expired, the scheduler's next step frees the blocks.

If the request's decoder has started at the same time, streams.py lets it read even earlier.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kvconn.cache.groups import NULL_BLOCK, BlockTables
from kvconn.engines.requests import OfferState, Phase, RequestTable
from kvconn.engines.vllm import compat, metrics
from kvconn.engines.vllm.cache import SchedulerBlocks
from kvconn.engines.vllm.calls import Calls
from kvconn.engines.vllm.first_token import TokenSender
from kvconn.engines.vllm.profiling import Stages
from kvconn.engines.vllm.prompt import PrefillChunk, Prompt, State
from kvconn.engines.vllm.streams import Streams
from kvconn.handoff.producer import Producer
from kvconn.tracing import span

# A sliding window's blocks are held from a multiple of this many tokens. A decoder loads a window
# from the start of one of its own blocks, which may be larger than the prefiller's.
WINDOW_ALIGNMENT = 256


class PrefillOutcome(NamedTuple):
    """What a finished prefill has for its router."""

    ticket: str | None = None
    released: bool = False  # There is no ticket because the decoder has given the lease up.


class PrefillSide:
    """Holds the Producer, and moves requests in and out of LEASED, on the scheduler's thread."""

    def __init__(
        self,
        producer: Producer,
        requests: RequestTable[Prompt],
        blocks: SchedulerBlocks,
        stages: Stages,
        tokens: TokenSender,
        *,
        lookahead: int,
    ) -> None:
        self.tokens = tokens
        self.streams = Streams(producer, blocks, lookahead)
        self._producer = producer
        self._requests = requests
        self._leased = requests.in_phase(Phase.LEASED)
        self._blocks = blocks
        self._stages = stages
        self._calls = Calls()
        self._expired_leases = 0
        # vLLM reuses the blocks of a sliding window or a recurrent state while the request runs.
        # So a model that has either holds its blocks from the step that computes the prompt's end.
        # Any other model holds them only from when the request finishes.
        self._holds_early = not all(group.full_attention for group in blocks.groups)

    def close(self) -> None:
        self._producer.close()

    def add_request(self, state: State, params: Mapping[str, object]) -> None:
        """Note that a request has arrived whose prompt is to be handed off."""
        state.offer = OfferState(self._calls.add(state.prompt.original, params).number)
        self.tokens.add_request(state, params)

    def announce(self, state: State, call: str, resets: int, weights: str) -> None:
        """Let the decoder of an at-once `call` find the request.

        A request that will get no ticket is withdrawn at once, so that its decoder does not wait.
        """
        address = self._producer.address(resets, weights)
        self.streams.announce(state, address, call, self.tokens.held_tokens(state))
        if state.offer is None:
            self.streams.end(state)

    def signed_address(self, resets: int, weights: str) -> str:
        return self._producer.sign(self._producer.address(resets, weights))

    def withdraw(self, state: State) -> None:
        """Give a request that has not finished no ticket after all."""
        self.streams.end(state)
        if state.offer:
            self._free_blocks(state.offer)
            state.offer = None

    def plan_step(self, output: compat.SchedulerOutput, chunks: Iterable[PrefillChunk]) -> bool:
        """Hold blocks early if need be. Return whether the step ends a prompt to be handed off."""
        for request_id in output.preempted_req_ids or ():
            state = self._requests.get(request_id)
            if state and state.offer:  # Its prompt will be computed again, in other blocks.
                self._free_blocks(state.offer)

        completes_offer = False
        for chunk in chunks:
            state = chunk.state
            if state.offer is None or state.offer.tables is not None:
                continue
            if chunk.stop < state.prompt.limit:
                continue
            if chunk.start < state.prompt.request.num_prompt_tokens:
                completes_offer = True
            if self._holds_early:
                block_ids = output.kv_connector_block_state.get_block_ids(state.request_id)
                self._hold_blocks(state, state.offer, block_ids)
        return completes_offer

    def finish_request(
        self, state: State, block_ids: compat.BlockIds, prefilled: bool, resets: int
    ) -> PrefillOutcome:
        """Lease the request's blocks and return the ticket, if it can be handed off."""
        outcome = self._lease(state, block_ids, prefilled, resets)
        self.tokens.forget(state)
        self.streams.end(state)
        return outcome

    def _lease(
        self, state: State, block_ids: compat.BlockIds, prefilled: bool, resets: int
    ) -> PrefillOutcome:
        if state.offer and prefilled and not self._holds_early:
            self._hold_blocks(state, state.offer, block_ids)
        offer = state.offer
        if offer is None or offer.tables is None:
            return PrefillOutcome()
        # The Producer names leases by request id, so a request gets none while an earlier request
        # with the same id is still LEASED.
        if not prefilled or state.request_id in self._leased:
            self._free_blocks(offer)
            return PrefillOutcome()

        inputs = state.prompt.ticket_inputs(resets)
        ticket = self._producer.offer(
            state.request_id,
            inputs.tokens,
            offer.tables,
            context=inputs.context,
            written=True,  # The engine has the request's output, so every rank has written its KV.
            family=compat.call_id(state.request_id),
            call=offer.call,
            held_tokens=self.tokens.held_tokens(state),
            first_token=self.tokens.encoded_token(state),
            announced=state.request_id in self.streams,
        )
        if not ticket:
            self._free_blocks(offer)
            return PrefillOutcome(released=True)
        self._requests.move(state, Phase.LEASED)
        metrics.observe("leases", len(self._leased))
        self._stages.enter(state, "lease")
        return PrefillOutcome(ticket)

    def free_ended_leases(self) -> None:
        for request_id in self._producer.ended():
            state = self._leased[request_id]
            with span("release", request_id):
                if state.offer:
                    self._free_blocks(state.offer)
            self._requests.move(state, Phase.DONE)
            self._stages.end(state)
            metrics.observe("leases", len(self._leased))
            self._count_expired_leases()

    def _count_expired_leases(self) -> None:
        newly_expired = self._producer.expired_leases - self._expired_leases
        if newly_expired:
            self._expired_leases += newly_expired
            metrics.observe("leases_expired", newly_expired)

    def _hold_blocks(self, state: State, offer: OfferState, block_ids: compat.BlockIds) -> None:
        """Hold the blocks that a decoder needs, or drop the offer if vLLM no longer has them."""
        stop = self.tokens.held_tokens(state)
        tables = self._blocks.tables(block_ids, stop)
        if not self._blocks.can_resume(tables, stop):
            state.offer = None
            return
        needed_tables = []
        for group, table in zip(self._blocks.groups, tables, strict=True):
            first_token = group.first(stop)
            first_token -= first_token % WINDOW_ALIGNMENT
            skipped = first_token // group.block_size
            needed_tables.append([NULL_BLOCK] * skipped + list(table[skipped:]))
        offer.held_blocks = self._blocks.hold(itertools.chain(*needed_tables))
        offer.tables = BlockTables(needed_tables)

    def _free_blocks(self, offer: OfferState) -> None:
        if offer.tables is not None:
            self._blocks.free(offer.held_blocks)
            offer.tables = None
            offer.held_blocks = ()
