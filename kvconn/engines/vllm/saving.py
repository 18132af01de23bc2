"""What each of vLLM's steps leaves to be stored, and keeping its blocks until it is."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from kvconn.cache.groups import BlockTables
from kvconn.engines.vllm.blocks import Blocks
from kvconn.engines.vllm.events import Events
from kvconn.engines.vllm.prompts import Prompt
from kvconn.store.prefixes import Prefixes
from kvconn.store.save import Save


class Saving:
    def __init__(self, prefixes: Prefixes, blocks: Blocks, events: Events) -> None:
        self._prefixes, self._blocks, self._events = prefixes, blocks, events
        self._states = {i for i, group in enumerate(blocks.groups) if group.stored and group.state}
        self.unsaved: dict[str, tuple[Prompt, bool]] = {}  # with whether it is a hand-off
        self.held: dict[int, tuple[Any, list[Any]]] = {}

    def step(self, output: Any) -> list[Save]:
        if output.has_sync_kv_loads:  # another connector's, which may fail after we have saved
            for new in output.scheduled_new_reqs:
                self.unsaved.pop(new.req_id, None)
        saves, scheduled = [], output.num_scheduled_tokens
        for request_id in self.unsaved.keys() & scheduled.keys():
            prompt, hand_off = self.unsaved[request_id]
            computed = prompt.request.num_computed_tokens + scheduled[request_id]
            if computed >= prompt.request.num_prompt_tokens:
                del self.unsaved[request_id]
            for save in self._saves(prompt, hand_off, computed, output.kv_connector_block_state):
                blocks = self._blocks.hold(self._prefixes.blocks_read(save))
                self.held[save.number] = prompt.request, blocks
                saves.append(save)
        return saves

    def collect(self) -> None:
        for save, error in self._prefixes.ended():
            request, blocks = self.held.pop(save.number)
            self._blocks.let_go(blocks)
            if not error:
                self._events.saved(request, save)

    def _saves(self, prompt: Prompt, hand_off: bool, computed: int, offered: Any) -> Iterator[Save]:
        request_id, prefixes = prompt.request.request_id, self._prefixes
        ids = offered.get_block_ids(request_id)
        tables = self._blocks.tables(ids, computed)
        if save := prefixes.save(request_id, tables, computed, hand_off=hand_off):
            yield save
        if not self._blocks.needs_checkpoints:
            return
        if self._states:
            points = self._left_states(offered.boundary_state_offloads.get(request_id, ()))
            if hand_off and computed >= prompt.limit:  # its last state stays as it is
                points.setdefault(prompt.limit, {})
        else:
            points = {
                p: {} for p in prefixes.wanted_checkpoints(request_id, hand_off) if p <= computed
            }
        for position, states in points.items():
            tables = self._blocks.tables(ids, position)
            tables = BlockTables(states.get(group, table) for group, table in enumerate(tables))
            covered = self._blocks.cover(tables, position, stored_only=True)
            if covered and (
                save := prefixes.save_checkpoint(request_id, tables, position, hand_off)
            ):
                yield save

    def _left_states(self, offered: Any) -> dict[int, dict[int, list[int]]]:
        """The positions at which vLLM leaves a copy of every state, with their tables by group."""
        points: dict[int, dict[int, list[int]]] = defaultdict(dict)
        for group, block, position in offered:
            points[position][group] = [block]
        return {p: states for p, states in points.items() if states.keys() == self._states}
