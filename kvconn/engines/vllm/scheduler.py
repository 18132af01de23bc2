"""The scheduler's side: `kv_transfer_params` in and out, and which of peer and store serves."""

import functools
import logging
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from vllm.v1.request import RequestStatus

from kvconn.config.options import STORE, Options
from kvconn.config.secret import load_secret
from kvconn.connector import Step
from kvconn.engines.vllm import tally
from kvconn.engines.vllm.adapters import adapter_identity
from kvconn.engines.vllm.blocks import Blocks
from kvconn.engines.vllm.failures import Failures
from kvconn.engines.vllm.identity import engine_identity, lookahead
from kvconn.engines.vllm.offers import Offers
from kvconn.engines.vllm.peers import Peers
from kvconn.engines.vllm.profiling import Stages
from kvconn.engines.vllm.prompts import Prompt
from kvconn.engines.vllm.store import StoreScheduler
from kvconn.handoff.consumer import Consumer
from kvconn.handoff.producer import Producer
from kvconn.loads import Load, Result
from kvconn.net.registration import DECODE, PREFILL, Registration
from kvconn.net.wire import is_store_ticket
from kvconn.rank import Endpoint
from kvconn.store.ticket import unequal_resets

log = logging.getLogger(__name__)

TICKET_KEY = "kvconn_ticket"
RESETS_KEY = "kvconn_resets"  # a ticket fits only with the count that it was made under


class Scheduler:
    def __init__(self, config: Any, cache_config: Any, ranks: Sequence[Endpoint], pool: Any):
        self._config, self._transfer = config, config.kv_transfer_config
        model, settings = engine_identity(config), self._transfer.kv_connector_extra_config
        options, self._blocks = Options.parse(settings), Blocks(cache_config, pool)
        self.store = StoreScheduler(config, model, ranks, self._blocks) if options.store else None
        self._peers = Peers(Consumer(model, ranks, **settings), self._blocks, options.timeout)
        self.stages = Stages(config)
        self._through_store, self._offers = options.backend == STORE, None
        if self._transfer.is_kv_producer and not self._through_store:
            self._offers = Offers(Producer(model, ranks, **settings), self._blocks, self.stages)
        self._failures = Failures()
        self._loads: list[Load] = []
        self._requests: dict[str, Any] = {}
        self._resets, self._reset_failed = 0, False
        self._members = _join_proxy(options, self._transfer)
        self._arrivals: dict[str, float] = {}

    @property
    def holds_blocks(self) -> bool:
        return bool(
            (self.store and self.store.saving.held) or (self._offers and self._offers.leased)
        )

    def idle(self) -> bool:
        """Then a short wait holds up no model, and saves the empty steps that hog the GIL."""
        return all(r.status != RequestStatus.RUNNING for r in self._requests.values())

    def arrived(self, request: Any) -> None:
        params, prompt = _params(request), Prompt(request, lookahead(self._config))
        self._requests[request.request_id], voucher = request, None
        self._arrivals[request.request_id] = time.monotonic()
        self.stages.enter(request.request_id, "wait")
        if request.lora_request:
            adapter_identity(request.lora_request)  # now, when the workers read it too
        hand_off = bool(params.get("do_remote_decode")) and self._can_hand_off(prompt)
        if hand_off and self._offers:
            self._offers.arrived(prompt)
        if not params.get("do_remote_prefill"):
            pass
        elif TICKET_KEY not in params:
            if not self.store:  # with one, the hand-off may be another connector's
                tally.missed(
                    request.request_id, "it has no kvconn ticket; does the prefiller run kvconn?"
                )
        elif prompt.original is not request:
            tally.missed(
                request.request_id, "a recurrent model cannot both take and give a hand-off"
            )
        elif self.store and is_store_ticket(params[TICKET_KEY]):
            voucher = params[TICKET_KEY]
        else:
            self._claim(prompt, params)
        if self.store:
            look_now = not self._peers.expects(request.request_id)
            self.store.arrived(prompt, voucher, hand_off and self._through_store, look_now)

    def loadable(self, request: Any, computed: int) -> int | None:
        """How many tokens after the local hit can be loaded, or None if that is not yet known."""
        return self._failures.loadable(request.request_id, lambda: self._find(request, computed))

    def _find(self, request: Any, computed: int) -> int | None:
        self._peers.served.discard(request.request_id)
        if self._peers.expects(request.request_id):
            tokens = self._peers.loadable(request, computed)
            if self._peers.expects(request.request_id):  # else the ticket has failed
                return tokens
        return self.store.loadable(request, computed, self.idle) if self.store else 0

    def fills_all(self, request_id: str) -> bool:
        """Whether its load also brings the groups that a store leaves out."""
        return self._peers.expects(request_id) or request_id in self._peers.served

    def allocated(self, request: Any, blocks: Any, tokens: int) -> None:
        load = self._peers.allocated(request, blocks, tokens)
        source = "peer" if load else "store"
        if self.store and not load:
            load = self.store.allocated(request, blocks, tokens)
        self._failures.allocated(request.request_id, bool(load))
        self.stages.enter(request.request_id, "load" if load else _computing(request))
        if load:
            self._loads.append(load)
            tally.observe(f"hits {source}")
            tally.observe(f"hit_tokens {source}", tokens)
            if arrived := self._arrivals.pop(request.request_id, None):
                tally.observe(f"wait_seconds {source}", time.monotonic() - arrived)

    def step(self, output: Any) -> tuple[Step, bool]:
        """With whether it computes KV that a decoder may read as soon as its output is here."""
        offered = bool(self._offers and self._offers.step(output))
        lends = bool(self._offers and self._offers.leased)
        self._peers.stepped(output.total_num_scheduled_tokens, lends)
        loads, self._loads = self._loads, []
        return Step(loads, self.store.saving.step(output) if self.store else ()), offered

    def reported(self, loaded: Collection[str], results: Sequence[Result]) -> None:
        self._peers.loaded(loaded)
        if self.store:
            self.store.reported(results, loaded)

    def finished(self, request: Any, ids: Sequence[Sequence[int]]) -> dict[str, Any] | None:
        """Its reply's parameters."""
        self._requests.pop(request.request_id, None)
        self._arrivals.pop(request.request_id, None)
        self._failures.forget(request.request_id)
        self._peers.finished(request.request_id)
        prefilled = _prefilled(request)
        ticket = self.store.finished(request, prefilled) if self.store else None
        if self._offers:
            ticket = self._offers.finished(request.request_id, ids, prefilled, self._resets)
        leased = self._offers and request.request_id in self._offers.leased
        self.stages.enter(request.request_id, "lease" if leased else None)
        if not ticket:
            return None
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self._transfer.engine_id,
            TICKET_KEY: ticket,
            RESETS_KEY: self._resets,
        }

    def reset(self) -> bool:
        """Engines compare their counts, so the tries of one reset count once."""
        self._resets += not self._reset_failed
        self._reset_failed = self._blocks.pool.get_usage() > 0
        return self.store.reset(self._resets) if self.store else True

    def close(self) -> None:
        for part in *self._members, self._peers, self._offers, self.store:
            if part:
                part.close()

    def _can_hand_off(self, prompt: Prompt) -> bool:
        if not self._transfer.is_kv_producer:
            _warn_once("kvconn: a kv_consumer gives no ticket; use kv_producer or kv_both")
            return False
        if not (self._blocks.has_state and prompt.limit):
            return True
        return prompt.cut(self._config, self._blocks.pool.hash_block_size)

    def _claim(self, prompt: Prompt, params: Mapping[str, Any]) -> None:
        resets, refusal = params.get(RESETS_KEY, 0), None
        if type(resets) is not int:
            resets = 0
        if not self._transfer.is_kv_consumer:
            refusal = "a kv_producer does not load; use kv_consumer or kv_both"
        elif self.store and resets != self._resets:  # what it loads could end up in the store
            refusal = unequal_resets(resets, self._resets)
        self._peers.arrived(prompt, params[TICKET_KEY], resets, refusal)


def _join_proxy(options: Options, transfer: Any) -> list[Registration]:
    if not (options.proxy and options.url):
        return []
    roles = [PREFILL] * transfer.is_kv_producer + [DECODE] * transfer.is_kv_consumer
    secret = load_secret(options.secret_file)
    return [Registration(options.proxy, options.url, role, secret) for role in roles]


def _computing(request: Any) -> str:
    return "prefill" if _params(request).get("do_remote_decode") else "generate"


@functools.cache
def _warn_once(text: str) -> None:
    log.warning(text)


def _params(request: Any) -> Mapping[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) and not request.resumable else {}


def _prefilled(request: Any) -> bool:
    done = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
    written = request.num_computed_tokens - request.num_in_flight_tokens
    return bool(done and written >= request.num_prompt_tokens)
