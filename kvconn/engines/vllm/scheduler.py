"""A request's way through vLLM's scheduler, and the choice between a prefiller and the store.

vLLM's hooks arrive here and move the request through the phases of `kvconn.engines.requests`:

    add_request        Read `kv_transfer_params`, and start a claim or a lookup.   WAITING
    loadable_tokens    Say how much can be loaded. vLLM asks until it has room.
    blocks_allocated   Make the Load, if there is one.                             LOADING
    plan_step          Send the step's loads and saves to the workers.
    _before_output     Emit the prefiller's token, unless `plan_step` already has.
    loads_ended        Every rank has reported the load.                           LOAD_ENDED
    blocks_allocated   vLLM calls this again, for the rest of the prompt.          PREFILLING
    plan_step          The step computes the end of the prompt.                    GENERATING
    plan_step          Save each chunk of the answer, once vLLM has accepted it.
    finish_request     Put a ticket into the reply, if one was asked for.          LEASED or DONE

A failed load leads to LOAD_FAILED, and from there to another load or to computing the prompt. If
it was streamed, the request is WAITING again, for the finished KV. A request that is aborted during
its load is DRAINING until the load ends.

`DecodeSide`, `PrefillSide` and `StoreSide` do the work. `Legs` reads what a router asks of them,
and `Updates` follows the weights.

connector.py shows which of vLLM's hooks calls each method, and holds the workers' hooks.
"""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from vllm.v1.request import RequestStatus

from kvconn.config.options import STORE, Options
from kvconn.connector import Step
from kvconn.engines.requests import LoadSource, Phase, RequestTable
from kvconn.engines.vllm import causality, compat, metrics
from kvconn.engines.vllm.answers import saves_answers
from kvconn.engines.vllm.cache import SchedulerBlocks
from kvconn.engines.vllm.decode import DecodeSide
from kvconn.engines.vllm.first_token import TokenReceiver, TokenSender
from kvconn.engines.vllm.identity import engine_identity, lookahead
from kvconn.engines.vllm.legs import Legs
from kvconn.engines.vllm.params import transfer_params
from kvconn.engines.vllm.prefill import PrefillOutcome, PrefillSide
from kvconn.engines.vllm.profiling import Stages
from kvconn.engines.vllm.prompt import PrefillChunk, Prompt, PromptRules, State
from kvconn.engines.vllm.store import StoreSide
from kvconn.engines.vllm.streams import StreamPlan
from kvconn.engines.vllm.token_rules import TokenRules
from kvconn.engines.vllm.updates import Updates
from kvconn.errors import Failure
from kvconn.handoff.consumer import Consumer
from kvconn.handoff.producer import Producer
from kvconn.loads import Load, Result
from kvconn.net.registration import DECODE, PREFILL, Registration
from kvconn.rank import Endpoint
from kvconn.store.prefixes import Prefixes
from kvconn.tracing import RecordedSpan

log = logging.getLogger(__name__)


class PlannedStep(NamedTuple):
    step: Step
    completes_offer: bool  # The step computes the end of a prompt for a direct hand-off.


class Scheduler:
    """The table of requests, and the three sides that act on it. The scheduler's thread owns it."""

    def __init__(
        self,
        core: compat.EngineCore,
        config: compat.VllmConfig,
        options: Options,
        ranks: Sequence[Endpoint],
        blocks: SchedulerBlocks,
    ) -> None:
        self._core = core
        self._has_wrapped_step = False
        transfer = config.kv_transfer_config
        self._is_data_parallel = config.parallel_config.data_parallel_size > 1
        self._blocks = blocks
        self._hands_off_through_store = options.backend == STORE
        self._requests: RequestTable[Prompt] = RequestTable()
        self._stages = Stages(config)
        self._new_loads: list[Load] = []
        self._last_offered_load: State | None = None
        # The requests that had an offer and were GENERATING after the last step.
        self._prefilled_offers: list[State] = []

        compat.log_features_off(config)
        model = engine_identity(config)
        self._prompt_rules = PromptRules(config, causality.find_reach(core, config))
        self._store: StoreSide | None = None
        if options.store:
            with_answers = saves_answers(core, config, options)
            self._store = StoreSide(config, options, model, ranks, blocks, with_answers)
        consumer = Consumer(model, ranks, parsed=options)
        self._hooks = _hook_outputs(core, self._before_output)
        token_hooks = self._hooks if options.first_token else None
        token_rules = TokenRules(config, blocks, self._prompt_rules.reach, token_hooks)
        receiver = TokenReceiver(token_rules, token_hooks, consumer.first_token)
        self._decode = DecodeSide(
            consumer,
            self._requests,
            options.timeout,
            receiver,
            blocks=blocks,
            hooks=self._hooks,
            is_data_parallel=self._is_data_parallel,
        )
        compat.pass_over_requests(core, self._decode.awaits_prefill)
        self._prefill: PrefillSide | None = None
        if transfer.is_kv_producer and not self._hands_off_through_store:
            producer = Producer(model, ranks, parsed=options)
            sender = TokenSender(token_rules)
            self._prefill = PrefillSide(
                producer, self._requests, blocks, self._stages, sender, lookahead=lookahead(config)
            )
        self._updates = Updates(
            core,
            config,
            pool=blocks.pool,
            requests=self._requests,
            rules=self._prompt_rules,
            decode=self._decode,
            store=self._store,
            stop_sharing=self._stop_sharing,
        )
        self._legs = Legs(
            config,
            options,
            blocks,
            prefill=self._prefill,
            decode=self._decode,
            updates=self._updates,
        )
        self._registrations = _register_with_proxy(options, transfer)

    def close(self) -> None:
        for registration in self._registrations:
            registration.close()
        if self._hooks:
            self._hooks.close()
        self._prompt_rules.close()
        self._updates.close()
        self._decode.close()
        if self._prefill:
            self._prefill.close()
        if self._store:
            self._store.close()

    @property
    def prefixes(self) -> Prefixes | None:
        return self._store.prefixes if self._store else None

    # Arrival.

    def add_request(self, request: compat.Request) -> None:
        self._wrap_step()
        self._updates.refresh()
        prompt = Prompt(request, self._prompt_rules)
        state = self._requests.add(request.request_id, prompt, time.monotonic())
        self._stages.enter(state, "wait")
        self._updates.add_request(state)

        hands_off = self._legs.start_prefill(state)
        store_ticket = self._legs.start_decode(state)
        if self._store:
            through_store = hands_off and self._hands_off_through_store
            self._store.add_request(state, store_ticket, through_store)

    def _wrap_step(self) -> None:
        """Wrap the core's step at the first request, as vLLM has none yet at the handshake."""
        # Data-parallel ranks must step together, so none may take a step of its own.
        if self._has_wrapped_step or self._is_data_parallel:
            return
        self._has_wrapped_step = True
        compat.step_again_after_loads(self._core)

    # Admission.

    def may_load(self, request_id: str) -> bool:
        """Return whether `loadable_tokens` could turn out to be more than 0."""
        state = self._requests.get(request_id)
        if state is None:
            return False
        if state.claim:
            return True
        return self._store is not None and self._store.may_load(state, computed=0)

    def loadable_tokens(self, request_id: str, computed: int) -> int | None:
        """Return how many tokens after the first `computed` can be loaded.

        None makes vLLM ask again later. vLLM asks only about a request that has no blocks. So if
        the request had blocks before, its load has failed or it was preempted.
        """
        state = self._requests.get(request_id)
        if state is None:
            return 0
        if state.phase is Phase.LOAD_ENDED and state.claim:
            self._decode.wait_for_second_try(state)
            return None
        if state.phase is Phase.LOAD_ENDED:
            self._requests.move(state, Phase.LOAD_FAILED)
            # Computing may need more blocks than loading did, and vLLM's queue stops at the first
            # request that has no room. Returning None lets the requests that hold blocks go first.
            return None
        if state.phase not in (Phase.WAITING, Phase.LOAD_FAILED):
            self._requests.move(state, Phase.WAITING)
        state.source = None
        if causality.starts_wrong(self._prompt_rules.reach, state.prompt.request, computed):
            self._stop_sharing(state, causality.NOT_ONE_PASS)

        tokens = self._find_tokens(state, computed)
        if tokens and self._requests.in_phase(Phase.LOAD_FAILED):
            # vLLM reserves blocks for a request whose load failed. No load may use those blocks,
            # not even that request's own, but a request that computes its prompt may. If vLLM asks
            # about the same load twice, the load did not fit and the queue may be stuck behind it.
            # So the request computes its prompt instead.
            if self._last_offered_load is state:
                return 0
            self._last_offered_load = state
        return tokens

    def _find_tokens(self, state: State, computed: int) -> int | None:
        """Try the prefiller first, and the store if there is no ticket or it misses."""
        state.planned_load = None
        if state.claim:
            tokens = self._decode.loadable_tokens(state, state.claim, computed)
            if state.claim:  # A miss would have removed it.
                return tokens
        if self._store:
            return self._store.loadable_tokens(state, computed, self.is_idle)
        return 0

    def blocks_allocated(
        self, request_id: str, blocks: compat.AllocatedBlocks, tokens: int
    ) -> None:
        """Act on vLLM's choice to load `tokens`, which is at most what `loadable_tokens` said."""
        state = self._requests.get(request_id)
        if state is None:
            return
        if self._last_offered_load is state:
            self._last_offered_load = None
        planned = state.planned_load if tokens else None
        state.planned_load = None
        source = LoadSource.PEER if state.claim else LoadSource.STORE
        self._decode.blocks_allocated(state, planned)
        self._legs.count_prefillers_hits(state)
        if self._store and not (planned and source is LoadSource.PEER):
            self._store.blocks_allocated(state, loads=planned is not None)

        if planned is None:
            self._requests.move(state, Phase.PREFILLING)
            state.prompt.show_drafter_next_token()
            prefills_only = transfer_params(state.prompt.request).get("do_remote_decode")
            self._stages.enter(state, "prefill" if prefills_only else "generate")
            return
        stop = planned.start + tokens
        tables = self._blocks.tables(blocks.get_block_ids(), stop)
        load = Load(request_id, planned.grant, tables, start=planned.start, stop=stop)
        self._queue_load(state, load, source, tokens)

    def _queue_load(self, state: State, load: Load, source: LoadSource, tokens: int) -> None:
        self._new_loads.append(load)
        state.source = source
        state.loads += 1
        self._requests.move(state, Phase.LOADING)
        self._stages.enter(state, "load")
        metrics.observe(f"hits {source}")
        metrics.observe(f"hit_tokens {source}", tokens)
        if state.loads == 1:
            metrics.observe(f"wait_seconds {source}", time.monotonic() - state.arrived_at)

    def loads_from_peer(self, request_id: str) -> bool:
        """Return whether the request's coming or latest load is from a prefiller."""
        state = self._requests.get(request_id)
        if state is None:
            return False
        return state.claim is not None or state.source is LoadSource.PEER

    def loads_from_store(self, request_id: str) -> bool:
        """Return whether a load from the store is running for the request."""
        state = self._requests.loading(request_id)
        return state is not None and state.source is LoadSource.STORE

    # Steps.

    def plan_step(self, output: compat.SchedulerOutput) -> PlannedStep:
        """Collect the loads and saves that go to the workers with vLLM's next step."""
        self._decode.plan_step()
        self._notice_rewound_offers(output)
        chunks = self._prefill_chunks(output)
        reach = self._prompt_rules.reach
        for chunk in chunks:
            if causality.stops_short(reach, chunk.state.prompt.request, chunk.stop):
                self._stop_sharing(chunk.state, causality.NOT_ONE_PASS)
        completes_offer = False
        streams = StreamPlan([], [])
        if self._prefill:
            self._prefill.free_ended_leases()
            completes_offer = self._prefill.plan_step(output, chunks)
            streams = self._prefill.streams.plan_step(output, chunks)
        self._decode.break_deadlock(output.total_num_scheduled_tokens)
        generating = self._requests.in_phase(Phase.GENERATING)
        saves = self._store.plan_saves(output, chunks, generating) if self._store else ()
        for chunk in chunks:
            if chunk.ends_prompt:
                self._requests.move(chunk.state, Phase.GENERATING)
                if chunk.state.offer:
                    self._prefilled_offers.append(chunk.state)

        loads = self._new_loads
        self._new_loads = []
        step = Step(loads, saves, *streams, overlaps_previous=self._may_overlap_previous(output))
        return PlannedStep(step, completes_offer)

    def _may_overlap_previous(self, output: compat.SchedulerOutput) -> bool:
        """Return whether this step's loads may write while the GPU runs the previous step.

        A request in a busy engine then starts up to a step sooner. If this step zeroes or copies
        blocks, the GPU does so only after the previous one, and could overwrite what was loaded.
        """
        if output.new_block_ids_to_zero or output.kv_cache_block_copies:
            return False
        return self._blocks.frees_only_at_end and compat.running_step_keeps_its_blocks(self._core)

    def _notice_rewound_offers(self, output: compat.SchedulerOutput) -> None:
        """Move a request back to PREFILLING if its offered prompt is being computed again.

        When another connector's synchronous load fails, vLLM rewinds the running request and calls
        no hook. The step that then ends the prompt must still count as completing the offer.
        """
        still_generating = []
        for state in self._prefilled_offers:
            if state.phase is not Phase.GENERATING or not state.offer:
                continue
            request = state.prompt.request
            rewound = request.num_computed_tokens < request.num_prompt_tokens
            if rewound and state.request_id in output.num_scheduled_tokens:
                self._requests.move(state, Phase.PREFILLING)
            else:
                still_generating.append(state)
        self._prefilled_offers = still_generating

    def _prefill_chunks(self, output: compat.SchedulerOutput) -> list[PrefillChunk]:
        prefilling = self._requests.in_phase(Phase.PREFILLING)
        scheduled = output.num_scheduled_tokens
        chunks = []
        for request_id in prefilling.keys() & scheduled.keys():
            state = prefilling[request_id]
            start = state.prompt.request.num_computed_tokens
            chunks.append(PrefillChunk(state, start, start + scheduled[request_id]))
        return chunks

    def _before_output(self, output: compat.ModelOutput) -> None:
        """Look at a step's output, before vLLM finishes any request or ends any load with it."""
        if self._prefill:
            self._prefill.tokens.note_samples(output)
        self._decode.before_output(output)

    def loads_ended(self, request_ids: Iterable[str]) -> None:
        """Record the loads that every rank has reported, whether they succeeded or failed."""
        for request_id in request_ids:
            state = self._requests.loading(request_id)
            if state is None:  # It was another connector's load.
                continue
            if state.source is LoadSource.PEER:
                self._decode.load_ended(state)
            still_wanted = state.phase is Phase.LOADING
            self._requests.move(state, Phase.LOAD_ENDED if still_wanted else Phase.DONE)

    def store_reported(self, results: Iterable[Result]) -> None:
        if self._store:
            self._store.report(results)

    def is_idle(self) -> bool:
        """Return whether no request is running, so that a short wait holds up no model."""
        for phase in (Phase.GENERATING, Phase.PREFILLING):
            for state in self._requests.in_phase(phase).values():
                if state.prompt.request.status == RequestStatus.RUNNING:
                    return False
        return True

    @property
    def awaits_token(self) -> bool:
        """Whether a first token is due, which a wait for a load would hold up."""
        return self._decode.tokens.is_urgent

    @property
    def needs_step(self) -> bool:
        """Whether a lease or a save holds any blocks, or the ranks have a stream to forget."""
        if self._requests.in_phase(Phase.LEASED):
            return True
        if self._prefill and self._prefill.streams.has_news:
            return True
        return self._store is not None and self._store.needs_step

    def take_events(self) -> list[object]:
        return self._store.take_events() if self._store else []

    def take_spans(self) -> list[RecordedSpan]:
        return self._stages.take_ended()

    # The end of a request, or of its sharing, and resets.

    def finish_request(self, request_id: str, block_ids: compat.BlockIds) -> dict[str, Any] | None:
        """Return the `kv_transfer_params` of the request's reply, if it gets any."""
        state = self._requests.get(request_id)
        if state is None:
            return None
        if self._last_offered_load is state:
            self._last_offered_load = None
        self._decode.finish_request(state)
        prefilled = _is_prefilled(state.prompt.request)
        outcome = PrefillOutcome()
        if self._store:
            outcome = PrefillOutcome(self._store.finish_request(state, block_ids, prefilled))
        if self._prefill:
            outcome = self._prefill.finish_request(
                state, block_ids, prefilled, self._updates.resets
            )

        if state.phase is not Phase.LEASED:
            loading = state.phase is Phase.LOADING
            self._requests.move(state, Phase.DRAINING if loading else Phase.DONE)
            self._stages.end(state)
        return self._legs.reply(state, outcome) or None

    def reset(self) -> bool:
        """Note that the weights may have changed. Return False if the caller must try again."""
        return self._updates.reset()

    def _stop_sharing(self, state: State, reason: Failure) -> None:
        """Let a request go on without loading, saving or offering anything more."""
        state.prompt.unshared = reason
        state.store = None
        if state.claim:
            self._decode.refuse(state, reason)
        if self._prefill:
            self._prefill.withdraw(state)


def _hook_outputs(
    core: compat.EngineCore, before: Callable[[compat.ModelOutput], None]
) -> compat.OutputHooks | None:
    try:
        return compat.OutputHooks(core, before)
    except compat.UnsupportedVllm as error:
        log.warning(
            "kvconn: decoders will sample the first token themselves, since vLLM %s is not as "
            "kvconn expects: %s",
            compat.installed(),
            error,
        )
        return None


def _register_with_proxy(options: Options, transfer: compat.KVTransferConfig) -> list[Registration]:
    if not (options.proxy and options.url):
        return []
    roles = []
    if transfer.is_kv_producer:
        roles.append(PREFILL)
    if transfer.is_kv_consumer:
        roles.append(DECODE)
    return [Registration(options.proxy, options.url, role, options.secret) for role in roles]


def _is_prefilled(request: compat.Request) -> bool:
    """Return whether the request ended normally, with all of its prompt's KV written."""
    normal_ends = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
    # Under async scheduling, vLLM counts tokens as computed while their step is still running.
    written = request.num_computed_tokens - request.num_in_flight_tokens
    return request.status in normal_ends and written >= request.num_prompt_tokens
