"""vLLM's scheduler and a store: looking prompts up, loading what is found, saving the rest.

A request that may use the store has a `store` record. Its prompt is looked up when it arrives, and
vLLM is told that it can load what was found. Each step that computes more of the prompt then makes
saves, which hold their blocks until every rank has reported them. answers.py goes on from the
prompt's end.

A hand-off through the store is the same with two differences. The prefiller saves every token and
gives a store ticket, and the decoder's lookup waits for all that the ticket promises.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from kvconn.cache.groups import BlockTables
from kvconn.config.options import Options
from kvconn.engines.requests import PlannedLoad, StoreState
from kvconn.engines.vllm import compat, metrics
from kvconn.engines.vllm.answers import AnswerSaves
from kvconn.engines.vllm.cache import SchedulerBlocks
from kvconn.engines.vllm.identity import lookahead, store_identity
from kvconn.engines.vllm.kv_events import KVEvents
from kvconn.engines.vllm.prompt import PrefillChunk, Prompt, State
from kvconn.engines.vllm.saves import HeldSaves
from kvconn.errors import Failure, TransferError
from kvconn.loads import Grant, Result
from kvconn.rank import Endpoint
from kvconn.store.keys import CHUNK_TOKENS
from kvconn.store.prefixes import Prefixes
from kvconn.store.save import Save

log = logging.getLogger(__name__)

# After a failed load, a second one gets the part before the damaged or evicted entry.
MAX_FAILED_LOADS = 2
# Under async scheduling, a save is reported this many steps after it was planned.
LAG_STEPS = 4
# An idle scheduler waits this long for a lookup, which is cheaper than running empty steps.
IDLE_WAIT_SECONDS = 0.005

StateBlocks = dict[int, list[int]]  # The table of each group that keeps a recurrent state.


class StoreSide:
    """Holds the Prefixes and the open saves. The scheduler's thread owns it."""

    def __init__(
        self,
        config: compat.VllmConfig,
        options: Options,
        model: dict[str, str],
        ranks: Sequence[Endpoint],
        blocks: SchedulerBlocks,
        saves_answers: bool,
    ) -> None:
        self._blocks = blocks
        self._lookahead = lookahead(config)
        self._events = KVEvents(blocks)
        # A load costs a step or two, so one that gains less than a block is not worth it.
        block_sizes = [group.block_size for group in blocks.groups]
        self._min_load_tokens = min(CHUNK_TOKENS, *block_sizes)

        self._prefixes = Prefixes(store_identity(model, config, options), ranks, parsed=options)
        self._prefixes.allow_lag(LAG_STEPS * config.scheduler_config.max_num_batched_tokens)
        self._saves = HeldSaves(self._prefixes, blocks, self._events)
        self._answers = AnswerSaves(config, self._prefixes, blocks, self._saves, saves_answers)
        # An engine that starts without weights has a `store_namespace` for those that it is sent.
        no_weights = config.load_config.load_format == "dummy"
        self._shares_after_update = bool(no_weights and config.weight_transfer_config)

    def close(self) -> None:
        self._prefixes.close()

    @property
    def prefixes(self) -> Prefixes:
        return self._prefixes

    @property
    def needs_step(self) -> bool:
        return self._saves.holds_blocks or self._answers.needs_step

    def take_events(self) -> list[object]:
        return self._events.take()

    # Lookups and loads.

    def add_request(self, state: State, ticket: str | None, hand_off: bool) -> None:
        """Start the lookup. A request that has a claim is looked up only if the claim misses."""
        self._answers.forget(state.request_id)  # A finished request may have had this id.
        if state.prompt.request.resumable:  # A streamed prompt changes as it goes.
            return
        state.store = StoreState(ticket, hand_off, answer=self._answers.start(state))
        if hand_off or not state.claim:
            self._look_up(state, state.store)

    def may_load(self, state: State, computed: int) -> bool:
        """Return whether a request could load anything after `computed`, if the store had it."""
        store = state.store
        request = state.prompt.request
        if store is None or compat.skips_external_kv(request):
            return False
        if store.load_attempts >= MAX_FAILED_LOADS + request.num_preemptions:
            return False
        return _last_loadable(state.prompt) - computed >= self._min_tokens(store)

    def loadable_tokens(
        self, state: State, computed: int, is_idle: Callable[[], bool]
    ) -> int | None:
        """Return how many tokens after the first `computed` the store can supply.

        None means that the lookup has not ended yet.
        """
        if state.store and not state.store.looked_up:
            self._look_up(state, state.store)
        store = state.store
        if store is None or not self.may_load(state, computed):
            return 0

        grant = self._poll_lookup(state, store, is_idle)
        if grant is None:
            return None
        last = _last_loadable(state.prompt)
        if self._blocks.needs_checkpoints and grant.tokens > last:
            return 0  # The checkpoint is at a truncated prompt's end, and cannot be loaded in part.
        stop = min(grant.tokens, last)
        stop -= stop % self._prefixes.alignment
        if stop - computed < self._min_tokens(store):
            return 0
        state.planned_load = PlannedLoad(grant, start=computed)
        return stop - computed

    def blocks_allocated(self, state: State, loads: bool) -> None:
        """Discard what the lookup found, so that a new one runs if vLLM asks again."""
        if state.store:
            state.store.looked_up = False
            if loads:
                state.store.load_attempts += 1

    def _min_tokens(self, store: StoreState) -> int:
        return 1 if store.ticket else self._min_load_tokens

    def _look_up(self, state: State, store: StoreState) -> None:
        """Start a lookup. If the request must not use the store, remove its `store` instead."""
        store.lookup_tokens = self._tokens_to_look_up(state.prompt)
        inputs = state.prompt.store_inputs(store.lookup_tokens)
        if inputs is None:
            state.store = None
            return
        if store.load_attempts:  # A store ticket serves only the request's first load.
            store.ticket = None
        try:
            self._prefixes.look_up(
                state.request_id,
                inputs.tokens,
                context=inputs.context,
                marks=inputs.extra_keys,
                ticket=store.ticket,
            )
        except TransferError as error:
            self._drop_ticket(state, store, Failure.of(error))
            return
        metrics.observe("lookups")
        store.looked_up = True
        store.saving = True
        store.answer = self._answers.start(state, store.lookup_tokens)
        store.lookup_began = time.monotonic()

    def _tokens_to_look_up(self, prompt: Prompt) -> int:
        alignment = self._prefixes.alignment
        if self._blocks.needs_checkpoints or alignment > 1:
            # Such a hit is loaded whole or not at all, so it must end where a load may end.
            return prompt.limit - prompt.limit % alignment
        return max(prompt.original.num_prompt_tokens - self._lookahead, 0)

    def _poll_lookup(
        self, state: State, store: StoreState, is_idle: Callable[[], bool]
    ) -> Grant | None:
        """Return what the lookup found, or None if vLLM must ask again."""
        grant = self._prefixes.grant(state.request_id, self._seconds_to_wait(store, is_idle))
        if grant is None:
            return None
        if not store.outage_counted:  # vLLM asks again and again until it has room.
            outage = self._prefixes.outage()
            if outage:
                store.outage_counted = True
                metrics.record_failure("lookup", outage)
        if store.ticket and grant.tokens < store.lookup_tokens:
            self._drop_ticket(state, store, self._prefixes.why_incomplete())
            return None
        self._events.looked_up(self._prefixes, state.request_id, grant.tokens)
        return grant

    def _seconds_to_wait(self, store: StoreState, is_idle: Callable[[], bool]) -> float:
        """Return how much longer the scheduler may block for a lookup."""
        waited = time.monotonic() - store.lookup_began
        if waited < IDLE_WAIT_SECONDS and is_idle():
            return IDLE_WAIT_SECONDS - waited
        return 0

    def _drop_ticket(self, state: State, store: StoreState, failure: Failure) -> None:
        """Count a store ticket's miss, and look for whatever prefix the store has without it."""
        metrics.record_miss(state.request_id, failure)
        store.ticket = None
        self._look_up(state, store)

    # Saves.

    def plan_saves(
        self,
        output: compat.SchedulerOutput,
        chunks: Iterable[PrefillChunk],
        generating: Mapping[str, State],
    ) -> list[Save]:
        """Return the saves that go with this step. Their blocks are held until they end."""
        # Another connector's synchronous load may be reported as failed after its KV was saved.
        # vLLM does not say which of the step's new requests has such a load, so none is saved.
        unsafe = set()
        if output.has_sync_kv_loads:
            unsafe = {new.req_id for new in output.scheduled_new_reqs}

        for chunk in chunks:
            store = chunk.state.store
            if store is None:
                continue
            if chunk.state.request_id in unsafe:
                store.saving = False
                store.answer = None
            if store.saving:
                self._save_chunk(chunk, store.hand_off, output.kv_connector_block_state)
            if chunk.ends_prompt:
                store.saving = False
        self._answers.plan_step(output, generating)
        return self._saves.take_unsent()

    def report(self, results: Iterable[Result]) -> None:
        self._saves.report(results)

    def _save_chunk(
        self, chunk: PrefillChunk, hand_off: bool, step_blocks: compat.StepBlocks
    ) -> None:
        """Make the save of the full-attention layers, and then one for each checkpoint."""
        request = chunk.state.prompt.request
        request_id = chunk.state.request_id
        block_ids = step_blocks.get_block_ids(request_id)
        tables = self._blocks.tables(block_ids, chunk.stop)
        save = self._prefixes.save(request_id, tables, chunk.stop, hand_off=hand_off)
        self._saves.add(request, save)
        if not self._blocks.needs_checkpoints:
            return
        for position, states in self._checkpoints(chunk, hand_off, step_blocks).items():
            tables = self._blocks.tables(block_ids, position)
            tables = BlockTables(states.get(group, table) for group, table in enumerate(tables))
            if self._blocks.can_resume(tables, position, stored_only=True):
                save = self._prefixes.save_checkpoint(request_id, tables, position, hand_off)
                self._saves.add(request, save)

    def _checkpoints(
        self, chunk: PrefillChunk, hand_off: bool, step_blocks: compat.StepBlocks
    ) -> Mapping[int, StateBlocks]:
        """Return the positions that can be saved as checkpoints, with the states' blocks there."""
        request_id = chunk.state.request_id
        state_groups = set(self._blocks.stored_states)
        if not state_groups:  # Windows can be saved anywhere, while vLLM still has them.
            wanted = self._prefixes.wanted_checkpoints(request_id, hand_off)
            return {position: {} for position in wanted if position <= chunk.stop}

        # A state is overwritten as the request goes on, except where vLLM leaves a copy of it.
        copies: dict[int, StateBlocks] = defaultdict(dict)
        for group, block, position in step_blocks.boundary_state_offloads.get(request_id, ()):
            copies[position][group] = [block]
        checkpoints = {
            position: states for position, states in copies.items() if states.keys() == state_groups
        }
        limit = chunk.state.prompt.limit
        if hand_off and chunk.stop >= limit:  # The request ends here, so its last state stays.
            checkpoints.setdefault(limit, {})
        return checkpoints

    # The end of a request, and resets.

    def finish_request(
        self, state: State, block_ids: compat.BlockIds, prefilled: bool
    ) -> str | None:
        """Save the rest of the answer. Return a store ticket, if a hand-off went into the store."""
        ticket = None
        if state.store and state.store.hand_off and prefilled:
            try:
                ticket = self._prefixes.offer(state.request_id)
            except TransferError as error:  # Prefixes has already warned of the reason.
                log.debug("kvconn: request %r gets no ticket: %s", state.request_id, error)
        self._answers.finish_request(state, block_ids)
        return ticket

    def reset(self, resets: int, unfinished: Iterable[State]) -> None:
        """Go on under keys that no other engine has, since the weights may have changed."""
        self._prefixes.use_private_keys(resets)
        self._forget_lookups(unfinished)
        log.info("kvconn: this engine now shares no prefixes with others until it is restarted")

    def weights_changed(self, resets: int, unfinished: Iterable[State]) -> None:
        """Go on under keys that the earlier weights did not have.

        Keys include the name of the new weights, but another run may have used that name for other
        weights. So they are also made private, unless the user has given this run a namespace.
        """
        if self._shares_after_update:
            self._forget_lookups(unfinished)
        else:
            self.reset(resets, unfinished)

    def _forget_lookups(self, unfinished: Iterable[State]) -> None:
        self._events.remove_all()
        self._answers.forget_all()
        for state in unfinished:
            if state.store:
                state.store.ticket = None
                state.store.hand_off = False
                state.store.looked_up = False
                state.store.saving = False
                state.store.answer = None


def _last_loadable(prompt: Prompt) -> int:
    """Return the position at which a load must end, at the latest.

    `limit` leaves the original prompt's last token to be computed. If the prompt was truncated to
    `limit`, vLLM must likewise compute the last token of what is left.
    """
    return min(prompt.limit, prompt.request.num_prompt_tokens - 1)
