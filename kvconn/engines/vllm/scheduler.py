"""The scheduler's side: requests and `kv_transfer_params` in, tickets and loads out."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import RequestStatus

from kvconn.consumer import Consumer
from kvconn.engines.vllm.identity import adapter_identity, engine_identity, request_context
from kvconn.errors import TransferError
from kvconn.loading import Load
from kvconn.options import Options
from kvconn.producer import Producer
from kvconn.protocol.claims import Grant
from kvconn.protocol.messages import Endpoint

log = logging.getLogger(__name__)

TICKET_KEY = "kvconn_ticket"
# A prefiller on this host answers well within this, and asking again costs a whole step.
CLAIM_WAIT_SECONDS = 0.002


@dataclass
class _Wanted:
    """A request whose KV may yet be loaded."""

    wait_until: float
    grant: Grant | None = None
    start: int = 0


class Scheduler:
    def __init__(self, config: Any, ranks: Sequence[Endpoint]) -> None:
        transfer, model = config.kv_transfer_config, engine_identity(config)
        options = transfer.kv_connector_extra_config
        self._engine_id, self._loads_allowed = transfer.engine_id, transfer.is_kv_consumer
        self._producer = Producer(model, ranks, **options) if transfer.is_kv_producer else None
        self._consumer = Consumer(model, ranks, **options)
        self._wanted: dict[str, _Wanted] = {}
        self._loading: set[str] = set()
        self._new_loads: list[Load] = []
        self._leases, self._moved_at = 0, time.monotonic()
        self._timeout = Options.parse(options).timeout

    def arrived(self, request: Any) -> None:
        if request.lora_request:
            adapter_identity(request.lora_request)  # now, when the workers read it too
        params = _params(request)
        if not params.get("do_remote_prefill"):
            return
        if TICKET_KEY not in params:
            _log_miss(request.request_id, "it has no kvconn ticket; does the prefiller run kvconn?")
            return
        self._consumer.claim(
            request.request_id,
            params[TICKET_KEY],
            _tokens(request),
            context=request_context(request),
        )
        if not self._loads_allowed:
            _log_miss(
                request.request_id,
                "a kv_producer does not load; use kv_consumer or kv_both",
            )
            self._consumer.release(request.request_id)
        else:
            self._wanted[request.request_id] = _Wanted(time.monotonic() + CLAIM_WAIT_SECONDS)

    def loadable(self, request: Any, computed: int) -> int | None:
        """How many tokens after the local hit can be loaded, or None if that is not yet known."""
        wanted = self._wanted.get(request.request_id)
        if wanted is None:
            return 0
        # The engine computes the last token in any case, to get its logits.
        missing = request.num_prompt_tokens - 1 - computed
        if missing <= 0:
            return 0
        try:
            wanted.grant = self._consumer.grant(
                request.request_id, wanted.wait_until - time.monotonic()
            )
        except TransferError as error:
            _log_miss(request.request_id, str(error))
            del self._wanted[request.request_id]
            return 0
        wanted.start = computed
        return missing if wanted.grant else None

    def allocated(self, request: Any, blocks: Any, tokens: int) -> None:
        # A ticket gets one try, so a failed or preempted request is recomputed and cannot loop.
        wanted = self._wanted.pop(request.request_id, None)
        if wanted and wanted.grant and tokens:
            (table,), start = blocks.get_block_ids(), wanted.start
            self._new_loads.append(
                Load(request.request_id, wanted.grant, table, start, start + tokens)
            )
            self._loading.add(request.request_id)
        elif wanted:
            self._consumer.release(request.request_id)

    def take_loads(self) -> list[Load]:
        loads, self._new_loads = self._new_loads, []
        return loads

    def take_ended(self) -> list[str]:
        ended = self._producer.ended() if self._producer else []
        self._leases -= len(ended)
        return ended

    def stepped(self, tokens: int) -> None:
        """Break a deadlock: engines that each hold blocks for the other, and have none to spare."""
        now = time.monotonic()
        if tokens or self._loading or not (self._wanted and self._leases):
            self._moved_at = now
        elif now - self._moved_at > self._timeout:
            while self._wanted:
                request_id, _ = self._wanted.popitem()
                _log_miss(request_id, "the cache is full of blocks that are held for other engines")
                self._consumer.release(request_id)

    def loaded(self, request_ids: Iterable[str]) -> None:
        for request_id in self._loading.intersection(request_ids):
            self._loading.remove(request_id)
            self._consumer.release(request_id)

    def finished(self, request: Any, blocks: Sequence[int]) -> dict[str, Any] | None:
        """The reply's `kv_transfer_params`, if the request's blocks are now under a lease."""
        self._wanted.pop(request.request_id, None)
        if request.request_id not in self._loading:
            self._consumer.release(request.request_id)
        if not (_params(request).get("do_remote_decode") and _prefilled(request)):
            return None
        if self._producer is None:
            log.warning("kvconn: a kv_consumer gives no ticket; use kv_producer or kv_both")
            return None
        # The engine has the request's output, so every rank has written its KV.
        context = request_context(request)
        ticket = self._producer.offer(
            request.request_id, _tokens(request), blocks, context=context, written=True
        )
        self._leases += 1
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self._engine_id,
            TICKET_KEY: ticket,
        }

    def close(self) -> None:
        self._consumer.close()
        if self._producer:
            self._producer.close()


def _params(request: Any) -> Mapping[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) and not request.resumable else {}


def _tokens(request: Any) -> Sequence[int]:
    tokens: Sequence[int] = request.prompt_token_ids or [0] * request.num_prompt_tokens
    return tokens


def _prefilled(request: Any) -> bool:
    done = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
    written = request.num_computed_tokens - request.num_in_flight_tokens
    return bool(done and written >= request.num_prompt_tokens)


def _log_miss(request_id: str, cause: str) -> None:
    log.warning("kvconn: computing request %r here: %s", request_id, cause)
