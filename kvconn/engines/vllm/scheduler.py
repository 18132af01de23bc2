"""The scheduler's side: `kv_transfer_params` in and out, and which of peer and store serves."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from vllm.v1.request import RequestStatus

from kvconn.connector import Step
from kvconn.engines.vllm.adapters import adapter_identity
from kvconn.engines.vllm.identity import engine_identity
from kvconn.engines.vllm.logs import log_miss
from kvconn.engines.vllm.peers import PeerScheduler
from kvconn.engines.vllm.store import StoreScheduler
from kvconn.loading import Load, Result
from kvconn.options import STORE, Options
from kvconn.protocol.messages import Endpoint
from kvconn.protocol.vouchers import is_voucher, unequal_resets

log = logging.getLogger(__name__)

TICKET_KEY = "kvconn_ticket"
RESETS_KEY = "kvconn_resets"  # a ticket fits only with the count that it was made under


class Scheduler:
    def __init__(self, config: Any, ranks: Sequence[Endpoint], pool: Any) -> None:
        self._transfer, model = config.kv_transfer_config, engine_identity(config)
        options = Options.parse(self._transfer.kv_connector_extra_config)
        self.store = StoreScheduler(config, model, ranks, pool) if options.store else None
        self.peers = PeerScheduler(self._transfer, model, ranks)
        self._through_store = options.backend == STORE and self._transfer.is_kv_producer
        self._loads: list[Load] = []
        self._requests: dict[str, Any] = {}
        self._pool, self._resets, self._reset_failed = pool, 0, False

    def idle(self) -> bool:
        """Then a short wait holds up no model, and saves the empty steps that hog the GIL."""
        return all(r.status != RequestStatus.RUNNING for r in self._requests.values())

    def arrived(self, request: Any) -> None:
        params, voucher = _params(request), None
        self._requests[request.request_id] = request
        if request.lora_request:
            adapter_identity(request.lora_request)  # now, when the workers read it too
        if not params.get("do_remote_prefill"):
            pass
        elif TICKET_KEY not in params:
            log_miss(request.request_id, "it has no kvconn ticket; does the prefiller run kvconn?")
        elif self.store and is_voucher(params[TICKET_KEY]):
            voucher = params[TICKET_KEY]
        else:
            self._claim(request, params)
        if self.store:
            hand_off = self._through_store and bool(params.get("do_remote_decode"))
            self.store.arrived(
                request, voucher, hand_off, not self.peers.expects(request.request_id)
            )

    def loadable(self, request: Any, computed: int) -> int | None:
        """How many tokens after the local hit can be loaded, or None if that is not yet known."""
        if self.peers.expects(request.request_id):
            tokens = self.peers.loadable(request, computed)
            if self.peers.expects(request.request_id):  # else the ticket has failed
                return tokens
        return self.store.loadable(request, computed, self.idle) if self.store else 0

    def allocated(self, request: Any, blocks: Any, tokens: int) -> None:
        load = self.peers.allocated(request, blocks, tokens)
        if self.store and not load:
            load = self.store.allocated(request, blocks, tokens)
        if load:
            self._loads.append(load)

    def step(self, output: Any) -> Step:
        self.peers.stepped(output.total_num_scheduled_tokens)
        loads, self._loads = self._loads, []
        if not self.store:
            return Step(loads)
        return Step(
            loads, self.store.saves(output.num_scheduled_tokens, output.kv_connector_block_state)
        )

    def reported(self, loaded: Collection[str], results: Sequence[Result]) -> None:
        self.peers.loaded(loaded)
        if self.store:
            self.store.reported(results, loaded)

    def finished(self, request: Any, blocks: Sequence[int]) -> tuple[bool, dict[str, Any] | None]:
        """Whether the request's blocks are now under a lease, and its reply's parameters."""
        self._requests.pop(request.request_id, None)
        self.peers.finished(request.request_id)
        wanted = bool(_params(request).get("do_remote_decode")) and _prefilled(request)
        ticket = self.store.finished(request, wanted) if self.store else None
        if wanted and not self._transfer.is_kv_producer:
            log.warning("kvconn: a kv_consumer gives no ticket; use kv_producer or kv_both")
        elif wanted and not self._through_store:
            return True, self._reply(self.peers.offer(request, blocks, self._resets))
        return False, self._reply(ticket) if ticket else None

    def reset(self) -> bool:
        """Engines compare their counts, so the tries of one reset count once."""
        self._resets += not self._reset_failed
        self._reset_failed = self._pool.get_usage() > 0
        return self.store.reset(self._resets) if self.store else True

    def close(self) -> None:
        self.peers.close()
        if self.store:
            self.store.close()

    def _claim(self, request: Any, params: Mapping[str, Any]) -> None:
        resets, refusal = params.get(RESETS_KEY, 0), None
        if type(resets) is not int:
            resets = 0
        if not self._transfer.is_kv_consumer:
            refusal = "a kv_producer does not load; use kv_consumer or kv_both"
        elif self.store and resets != self._resets:  # what it loads could end up in the store
            refusal = unequal_resets(resets, self._resets)
        self.peers.arrived(request, params[TICKET_KEY], resets, refusal)

    def _reply(self, ticket: str) -> dict[str, Any]:
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self._transfer.engine_id,
            TICKET_KEY: ticket,
            RESETS_KEY: self._resets,
        }


def _params(request: Any) -> Mapping[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) and not request.resumable else {}


def _prefilled(request: Any) -> bool:
    done = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
    written = request.num_computed_tokens - request.num_in_flight_tokens
    return bool(done and written >= request.num_prompt_tokens)
