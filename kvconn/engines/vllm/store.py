"""The scheduler's side of a store: vLLM's requests and block pool, passed on to Prefixes."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import vllm
from vllm import envs

from kvconn.config.options import Options
from kvconn.engines.vllm import tally
from kvconn.engines.vllm.blocks import Blocks
from kvconn.engines.vllm.events import Events
from kvconn.engines.vllm.identity import lookahead, store_identity, stored_inputs
from kvconn.engines.vllm.prompts import Prompt
from kvconn.engines.vllm.saving import Saving
from kvconn.errors import TransferError
from kvconn.loads import Grant, Load, Result
from kvconn.rank import Endpoint
from kvconn.store.keys import CHUNK_TOKENS
from kvconn.store.prefixes import Prefixes

log = logging.getLogger(__name__)

# The second try gets what came before a damaged or evicted entry.
MAX_FAILED_LOADS = 2
LAG_STEPS = 4  # from planning a save to hearing of it, under async scheduling
IDLE_WAIT_SECONDS = 0.005


@dataclass
class _Request:
    prompt: Prompt
    ticket: str | None
    hand_off: bool
    looking: bool = False  # Prefixes has a lookup that no allocation has used up
    wait_until: float = 0
    tokens: int = 0  # that were looked up
    grant: Grant | None = None
    start: int = 0
    loads: int = 0
    troubled: bool = False  # counted once, though vLLM asks until there is room


class StoreScheduler:
    def __init__(
        self, config: Any, model: dict[str, str], ranks: Sequence[Endpoint], blocks: Blocks
    ) -> None:
        options = config.kv_transfer_config.kv_connector_extra_config
        self._options = Options.parse(options)
        model = store_identity(model, config, self._options, vllm.__version__)
        self._prefixes = Prefixes(model, ranks, **options)
        self._prefixes.allow_lag(LAG_STEPS * config.scheduler_config.max_num_batched_tokens)
        if config.weight_transfer_config and not self._options.store_namespace:
            self._prefixes.use_private_keys(
                0
            )  # one update without a reset would mislead every engine
            log.info("kvconn: these weights can change; to share prefixes, set store_namespace")
        self._blocks, self._lookahead = blocks, lookahead(config)
        self._least = min(CHUNK_TOKENS, *(group.block_size for group in blocks.groups))
        self.events = Events(blocks)
        self.saving = Saving(self._prefixes, blocks, self.events)
        self._requests: dict[str, _Request] = {}
        self._loading: set[str] = set()

    def loads(self, request_id: str) -> bool:
        return request_id in self._loading

    def arrived(self, prompt: Prompt, ticket: str | None, hand_off: bool, look_now: bool) -> None:
        """A request that a prefiller may hand off directly is looked up only if that fails."""
        if not (request := prompt.request).resumable:  # a streamed prompt changes as it goes
            state = _Request(prompt, ticket, hand_off)
            self._requests[request.request_id] = state
            if look_now or hand_off:
                self._look_up(state)

    def loadable(self, request: Any, computed: int, idle: Callable[[], bool]) -> int | None:
        """How many tokens after the local hit can be loaded, or None if that is not yet known."""
        state = self._requests.get(request.request_id)
        if state is None or not (state.looking or self._look_up(state)):
            return 0
        state.grant, last = None, min(state.prompt.limit, request.num_prompt_tokens - 1)
        least = 1 if state.ticket else self._least  # a load costs a step or two
        tried = state.loads >= MAX_FAILED_LOADS + request.num_preemptions
        if last - computed < least or tried or request.skip_reading_external_kv:
            return 0
        left = state.wait_until - time.monotonic()
        grant = self._prefixes.grant(request.request_id, left if left > 0 and idle() else 0)
        if grant is None:
            return None
        if not state.troubled and (trouble := self._prefixes.outage()):
            state.troubled = True
            tally.failed("lookup", trouble.message)
        if state.ticket and grant.tokens < state.tokens:
            tally.missed(
                request.request_id, f"the prefiller's KV did not all reach {self._options.store}"
            )
            self._look_up(state, forget_ticket=True)
            return None
        self.events.looked_up(self._prefixes, request.request_id, grant.tokens)
        stop = min(grant.tokens, last)
        if self._blocks.needs_checkpoints and stop < grant.tokens:
            return 0  # a prefiller that was cut short at this point
        tokens = stop - stop % self._prefixes.alignment - computed
        state.grant, state.start = grant, computed
        return tokens if tokens >= least else 0

    def allocated(self, request: Any, blocks: Any, tokens: int) -> Load | None:
        state = self._requests.get(request.request_id)
        if state is None:
            return None
        grant, state.grant, state.looking = state.grant, None, False
        if not (grant and tokens):
            return None
        state.loads += 1
        self._loading.add(request.request_id)
        tables = self._blocks.tables(blocks.get_block_ids(), stop := state.start + tokens)
        return Load(request.request_id, grant, tables, state.start, stop)

    def reported(self, results: Iterable[Result], loaded: Iterable[str]) -> None:
        for result in results:
            self._prefixes.report(result)
        self._loading.difference_update(loaded)
        self.saving.collect()

    def finished(self, request: Any, prefilled: bool) -> str | None:
        """The ticket, if the request is a hand-off that went into the store."""
        state, ticket = self._requests.pop(request.request_id, None), None
        self.saving.unsaved.pop(request.request_id, None)
        if state and state.hand_off and prefilled:
            try:
                ticket = self._prefixes.offer(request.request_id)
            except TransferError as error:  # its cause has had a warning
                log.debug("kvconn: request %r gets no ticket: %s", request.request_id, error)
        self._prefixes.release(request.request_id)
        return ticket

    def reset(self, resets: int) -> bool:
        """False if a load that began before the reset is still on its way."""
        self._prefixes.use_private_keys(resets)
        self.events.forget()
        self.saving.unsaved.clear()
        for state in self._requests.values():
            state.looking, state.ticket, state.hand_off = False, None, False
        log.info(
            "kvconn: after a reset, this engine shares no prefixes with others until restarted"
        )
        return not self._loading

    def close(self) -> None:
        self._prefixes.close()

    def _look_up(self, state: _Request, forget_ticket: bool = False) -> bool:
        request = state.prompt.request
        prompt, unit, late = (
            state.prompt,
            self._prefixes.alignment,
            envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING,
        )
        count = max(prompt.original.num_prompt_tokens - self._lookahead, 0)
        if (
            self._blocks.needs_checkpoints or unit > 1
        ):  # they cannot be loaded but for their last token
            count = prompt.limit - prompt.limit % unit
        state.tokens, inputs = count, stored_inputs(prompt.original, late, self._lookahead, count)
        if inputs is None:
            del self._requests[request.request_id]
            self.saving.unsaved.pop(request.request_id, None)
            return False
        if forget_ticket or state.loads:
            state.ticket = None
        try:
            self._prefixes.look_up(request.request_id, **inputs, ticket=state.ticket)
        except TransferError as error:
            tally.missed(request.request_id, str(error))
            return self._look_up(state, forget_ticket=True)
        tally.observe("lookups")
        state.looking, self.saving.unsaved[request.request_id] = True, (prompt, state.hand_off)
        state.wait_until = time.monotonic() + IDLE_WAIT_SECONDS
        return True
