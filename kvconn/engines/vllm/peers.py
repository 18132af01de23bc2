"""The scheduler's side of a hand-off between two engines that reach each other."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kvconn.consumer import Consumer
from kvconn.engines.vllm.identity import prompt_tokens, request_context
from kvconn.engines.vllm.logs import log_miss
from kvconn.errors import TransferError
from kvconn.loading import Load
from kvconn.options import Options
from kvconn.producer import Producer
from kvconn.protocol.claims import Grant
from kvconn.protocol.messages import Endpoint

# A prefiller on this host answers well within this, and asking again costs a whole step.
CLAIM_WAIT_SECONDS = 0.002


@dataclass
class _Wanted:
    """A request whose KV may yet be loaded."""

    wait_until: float
    grant: Grant | None = None
    start: int = 0


class PeerScheduler:
    def __init__(self, transfer: Any, model: dict[str, str], ranks: Sequence[Endpoint]) -> None:
        options = transfer.kv_connector_extra_config
        serves = all(rank.addresses for rank in ranks)
        self._producer = Producer(model, ranks, **options) if serves else None
        self._consumer = Consumer(model, ranks, **options)
        self._wanted: dict[str, _Wanted] = {}
        self._loading: set[str] = set()
        self._leases, self._moved_at = 0, time.monotonic()
        self._timeout = Options.parse(options).timeout

    def arrived(self, request: Any, ticket: Any, resets: int, refusal: str | None) -> None:
        """A ticket that is refused is still claimed, so that its blocks are freed."""
        context = request_context(request, resets)
        self._consumer.claim(request.request_id, ticket, prompt_tokens(request), context=context)
        if refusal:
            log_miss(request.request_id, refusal)
            self._consumer.release(request.request_id)
        else:
            self._wanted[request.request_id] = _Wanted(time.monotonic() + CLAIM_WAIT_SECONDS)

    def expects(self, request_id: str) -> bool:
        return request_id in self._wanted

    def loadable(self, request: Any, computed: int) -> int | None:
        """How many tokens after the local hit can be loaded, or None if that is not yet known."""
        wanted = self._wanted[request.request_id]
        # The engine computes the last token in any case, to get its logits.
        missing = request.num_prompt_tokens - 1 - computed
        if missing <= 0:
            return 0
        try:
            wanted.grant = self._consumer.grant(
                request.request_id, wanted.wait_until - time.monotonic()
            )
        except TransferError as error:
            log_miss(request.request_id, str(error))
            del self._wanted[request.request_id]
            return 0
        wanted.start = computed
        return missing if wanted.grant else None

    def allocated(self, request: Any, blocks: Any, tokens: int) -> Load | None:
        # A ticket gets one try, so a failed or preempted request is recomputed and cannot loop.
        wanted = self._wanted.pop(request.request_id, None)
        if wanted and wanted.grant and tokens:
            (table,), start = blocks.get_block_ids(), wanted.start
            self._loading.add(request.request_id)
            return Load(request.request_id, wanted.grant, table, start, start + tokens)
        if wanted:
            self._consumer.release(request.request_id)
        return None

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
                log_miss(request_id, "the cache is full of blocks that are held for other engines")
                self._consumer.release(request_id)

    def loaded(self, request_ids: Iterable[str]) -> None:
        for request_id in self._loading.intersection(request_ids):
            self._loading.remove(request_id)
            self._consumer.release(request_id)

    def finished(self, request_id: str) -> None:
        self._wanted.pop(request_id, None)
        if request_id not in self._loading:
            self._consumer.release(request_id)

    def offer(self, request: Any, blocks: Sequence[int], resets: int) -> str:
        """Put the blocks of a finished prefill under a lease."""
        assert self._producer
        # The engine has the request's output, so every rank has written its KV.
        context = request_context(request, resets)
        self._leases += 1
        return self._producer.offer(
            request.request_id, prompt_tokens(request), blocks, context=context, written=True
        )

    def close(self) -> None:
        self._consumer.close()
        if self._producer:
            self._producer.close()
