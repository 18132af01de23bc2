"""A decoder's side of a direct hand-off: from a ticket to a load, or to a miss."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kvconn.engines.vllm import tally
from kvconn.engines.vllm.blocks import Blocks
from kvconn.engines.vllm.identity import handed_off
from kvconn.engines.vllm.prompts import Prompt
from kvconn.errors import TransferError
from kvconn.handoff.consumer import Consumer
from kvconn.loads import Grant, Load

# A prefiller on this host answers well within this, and asking again costs a whole step.
CLAIM_WAIT_SECONDS = 0.002


@dataclass
class _Wanted:
    """A request whose KV may yet be loaded."""

    limit: int
    wait_until: float
    grant: Grant | None = None
    start: int = 0


class Peers:
    def __init__(self, consumer: Consumer, blocks: Blocks, timeout: float) -> None:
        self._consumer, self._blocks, self._timeout = consumer, blocks, timeout
        self._wanted: dict[str, _Wanted] = {}
        self._loading: set[str] = set()
        self.served: set[str] = set()  # whose last load was from a peer
        self._moved_at = time.monotonic()

    def arrived(self, prompt: Prompt, ticket: Any, resets: int, refusal: str | None) -> None:
        """A ticket that is refused is still claimed, so that its blocks are freed."""
        request_id, (tokens, context) = prompt.request.request_id, handed_off(prompt, resets)
        self._consumer.claim(request_id, ticket, tokens, context=context)
        if refusal:
            if not prompt.request.abort_immediately:  # a rejection, which computes nothing
                tally.missed(request_id, refusal)
            self._consumer.release(request_id)
        else:
            self._wanted[request_id] = _Wanted(prompt.limit, time.monotonic() + CLAIM_WAIT_SECONDS)

    def expects(self, request_id: str) -> bool:
        return request_id in self._wanted

    def loadable(self, request: Any, computed: int) -> int | None:
        """How many tokens after the local hit can be loaded, or None if that is not yet known."""
        wanted = self._wanted[request.request_id]
        if wanted.limit <= computed:
            return 0
        try:
            wanted.grant = self._consumer.grant(
                request.request_id, wanted.wait_until - time.monotonic()
            )
        except TransferError as error:
            tally.missed(request.request_id, str(error))
            del self._wanted[request.request_id]
            return 0
        wanted.start = computed
        return wanted.limit - computed if wanted.grant else None

    def allocated(self, request: Any, blocks: Any, tokens: int) -> Load | None:
        # A ticket gets one try, so a failed or preempted request is recomputed and cannot loop.
        wanted = self._wanted.pop(request.request_id, None)
        if wanted and wanted.grant and tokens:
            self._loading.add(request.request_id)
            self.served.add(request.request_id)
            tables = self._blocks.tables(blocks.get_block_ids(), stop := wanted.start + tokens)
            return Load(request.request_id, wanted.grant, tables, wanted.start, stop)
        if wanted:
            self._consumer.release(request.request_id)
        return None

    def stepped(self, tokens: int, lends: bool) -> None:
        """Break a deadlock: engines that each hold blocks for the other, and have none to spare."""
        now = time.monotonic()
        if tokens or self._loading or not (self._wanted and lends):
            self._moved_at = now
        elif now - self._moved_at > self._timeout:
            while self._wanted:
                request_id, _ = self._wanted.popitem()
                tally.missed(
                    request_id, "the cache is full of blocks that are held for other engines"
                )
                self._consumer.release(request_id)

    def loaded(self, request_ids: Iterable[str]) -> None:
        for request_id in self._loading.intersection(request_ids):
            self._loading.remove(request_id)
            self._consumer.release(request_id)

    def finished(self, request_id: str) -> None:
        self._wanted.pop(request_id, None)
        self.served.discard(request_id)
        if request_id not in self._loading:
            self._consumer.release(request_id)

    def close(self) -> None:
        self._consumer.close()
