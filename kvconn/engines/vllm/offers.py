"""A prefiller's side of a direct hand-off: holding a prompt's blocks until its lease ends."""

from collections.abc import Iterable, Sequence
from typing import Any

from kvconn.cache.groups import NULL_BLOCK, BlockTables
from kvconn.engines.vllm import tally
from kvconn.engines.vllm.blocks import Blocks
from kvconn.engines.vllm.identity import handed_off
from kvconn.engines.vllm.profiling import Stages
from kvconn.engines.vllm.prompts import Prompt, call_id
from kvconn.handoff.producer import Producer
from kvconn.tracing import span

SPARE_TOKENS = 256  # of a window, for a decoder whose blocks are larger


class Offers:
    """A hybrid's blocks are taken in the step that computes them, before a window moves on."""

    def __init__(self, producer: Producer, blocks: Blocks, stages: Stages) -> None:
        self._producer, self._blocks, self._stages = producer, blocks, stages
        self._expired = 0
        self._early = not all(group.full_attention for group in blocks.groups)
        self._wanted: dict[str, Prompt] = {}
        self._taken: dict[str, tuple[BlockTables, list[Any]]] = {}
        self.leased: dict[str, list[Any]] = {}

    def arrived(self, prompt: Prompt) -> None:
        self._wanted[prompt.request.request_id] = prompt

    def step(self, output: Any) -> bool:
        """Whether this step computes the last of a prompt that will be handed off."""
        for request_id in self._producer.ended():
            self._ended(request_id)
        self._drop(output.preempted_req_ids or ())
        scheduled, took = output.num_scheduled_tokens, False
        for request_id in (self._wanted.keys() & scheduled.keys()) - self._taken.keys():
            prompt = self._wanted[request_id]
            before = prompt.request.num_computed_tokens
            if before + scheduled[request_id] >= prompt.limit:
                took |= before < prompt.request.num_prompt_tokens
                if self._early:
                    self._take(prompt, output.kv_connector_block_state.get_block_ids(request_id))
        return took

    def finished(
        self, request_id: str, ids: Sequence[Sequence[int]], prefilled: bool, resets: int
    ) -> str | None:
        """The ticket, if there is one."""
        if prefilled and not self._early and request_id in self._wanted:
            self._take(self._wanted[request_id], ids)
        prompt = self._wanted.pop(request_id, None)
        if not (prompt and prefilled and request_id in self._taken) or request_id in self.leased:
            self._drop([request_id])
            return None
        tables, self.leased[request_id] = self._taken.pop(request_id)
        tally.observe("leases", len(self.leased))
        tokens, context = handed_off(prompt, resets)
        # The engine has the request's output, so every rank has written its KV.
        return self._producer.offer(
            request_id, tokens, tables, context=context, written=True, family=call_id(request_id)
        )

    def close(self) -> None:
        self._producer.close()

    def _ended(self, request_id: str) -> None:
        with span("release", request_id):
            self._blocks.let_go(self.leased.pop(request_id))
        self._stages.enter(request_id, None)
        tally.observe("leases", len(self.leased))
        if expired := self._producer.expired_leases - self._expired:
            self._expired += expired
            tally.observe("leases_expired", expired)

    def _take(self, prompt: Prompt, ids: Sequence[Sequence[int]]) -> None:
        request_id, stop = prompt.request.request_id, prompt.offered
        tables, kept = self._blocks.tables(ids, stop), []
        if not self._blocks.cover(tables, stop):
            del self._wanted[request_id]
            return
        for group, table in zip(self._blocks.groups, tables, strict=True):
            holes = group.first(stop) // SPARE_TOKENS * SPARE_TOKENS // group.block_size
            kept.append([NULL_BLOCK] * holes + list(table[holes:]))
        held = self._blocks.hold(block for table in kept for block in table)
        self._taken[request_id] = BlockTables(kept), held

    def _drop(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if taken := self._taken.pop(request_id, None):
                self._blocks.let_go(taken[1])
