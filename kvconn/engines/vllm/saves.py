"""The saves that hold blocks of vLLM's cache, from when they are made until they have ended.

    State    Event                            Next state
    unsent   vLLM plans a step                running
    running  every rank has reported the save (its blocks are free)

Most saves are made while a step is planned, and go with that step. The last save of an answer is
made between two steps, just before vLLM would free the request's blocks.
"""

from collections.abc import Iterable
from typing import NamedTuple

from kvconn.engines.vllm import compat
from kvconn.engines.vllm.cache import SchedulerBlocks
from kvconn.engines.vllm.kv_events import KVEvents
from kvconn.loads import Result
from kvconn.store.prefixes import Prefixes
from kvconn.store.save import Save


class _HeldSave(NamedTuple):
    """A save that some rank has yet to report. It may outlive its request."""

    request: compat.Request
    blocks: tuple[int, ...]


class HeldSaves:
    """Holds a reference to each block that an open save reads. The scheduler's thread owns it."""

    def __init__(self, prefixes: Prefixes, blocks: SchedulerBlocks, events: KVEvents) -> None:
        self.answer_blocks = 0  # How many blocks the saves of answers hold.
        self._prefixes = prefixes
        self._blocks = blocks
        self._events = events
        self._open: dict[int, _HeldSave] = {}  # By the save's number.
        self._unsent: list[Save] = []

    @property
    def holds_blocks(self) -> bool:
        return bool(self._open)

    def add(self, request: compat.Request, save: Save | None) -> None:
        """Hold the blocks of a save, if the store has given one, and queue it for the ranks."""
        if save is None:
            return
        blocks = self._blocks.hold(self._prefixes.blocks_read(save))
        self._open[save.number] = _HeldSave(request, blocks)
        self._unsent.append(save)
        if save.of_answer:
            self.answer_blocks += len(blocks)

    def take_unsent(self) -> list[Save]:
        unsent = self._unsent
        self._unsent = []
        return unsent

    def report(self, results: Iterable[Result]) -> None:
        """Take the ranks' results of loads and saves, and free the blocks of saves that ended."""
        for result in results:
            self._prefixes.report(result)
        for save, error in self._prefixes.ended():
            ended = self._open.pop(save.number)
            self._blocks.free(ended.blocks)
            if save.of_answer:
                self.answer_blocks -= len(ended.blocks)
            if not error:
                self._events.saved(ended.request, save)
