"""What an engine's scheduler knows about each request: one record, in one named phase.

The phases are the same in every engine, so this module imports no engine. An engine adapter reports
what its engine does by moving a request from phase to phase:

                +---------------------- preempted -----------------------+
                v                                                        |
    arrival > WAITING -----------------------> PREFILLING ----> GENERATING
                |                               ^      ^                 |
                v                               |      |                 v
             LOADING ------> LOAD_ENDED --------+      |              LEASED
              |   ^              |                     |                 |
              |   |              v                     |                 v
              |   +-------- LOAD_FAILED ---------------+               DONE
              v                                                          ^
           DRAINING -----------------------------------------------------+

A request can finish in any phase, since its client may hang up. One whose streamed load has failed
goes back from LOAD_ENDED to WAITING. `TRANSITIONS` has every move.

Three things can outlive a request:

- A load goes on writing to the request's blocks. The request stays in DRAINING.
- A lease holds its blocks for a decoder. The request stays in LEASED.
- A save holds the blocks that it reads. Saves are not a phase, because a prompt has several and
  they run beside any phase. The adapter keeps each under its own number.
"""

import enum
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from kvconn.cache.groups import BlockTables
from kvconn.loads import Grant

log = logging.getLogger(__name__)

PromptT = TypeVar("PromptT")


class Phase(enum.StrEnum):
    """Where a request stands."""

    WAITING = "waiting"  # It has no blocks. A claim or a lookup may be under way.
    LOADING = "loading"  # The ranks are filling its blocks.
    LOAD_ENDED = "load_ended"  # Every rank has reported, and the engine has yet to act on that.
    LOAD_FAILED = "load_failed"  # The engine has taken its blocks back, and it waits for others.
    PREFILLING = "prefilling"  # It has blocks, and some of its prompt is still to be computed.
    GENERATING = "generating"  # The step that computes the end of its prompt has been planned.
    DRAINING = "draining"  # It has finished, but its load has not.
    LEASED = "leased"  # It has finished, and its blocks are held for a decoder.
    DONE = "done"  # Nothing is left of it, and the table has dropped its record.


# For each phase, the phases that may follow it.
TRANSITIONS: Mapping[Phase, set[Phase]] = {
    Phase.WAITING: {Phase.LOADING, Phase.PREFILLING, Phase.DONE},
    Phase.LOADING: {Phase.LOAD_ENDED, Phase.DRAINING},
    Phase.LOAD_ENDED: {Phase.PREFILLING, Phase.LOAD_FAILED, Phase.WAITING, Phase.DONE},
    Phase.LOAD_FAILED: {Phase.LOADING, Phase.PREFILLING, Phase.DONE},
    # A request is admitted twice if another connector loads it, or if its prompt is streamed.
    Phase.PREFILLING: {Phase.GENERATING, Phase.PREFILLING, Phase.WAITING, Phase.DONE},
    Phase.GENERATING: {Phase.LEASED, Phase.PREFILLING, Phase.WAITING, Phase.DONE},
    Phase.DRAINING: {Phase.DONE},
    Phase.LEASED: {Phase.DONE},
    Phase.DONE: set(),
}

_FINISHED = {Phase.DRAINING, Phase.LEASED, Phase.DONE}


class LoadSource(enum.StrEnum):
    """Where a load comes from. The values are labels in metrics, so they never change."""

    PEER = "peer"
    STORE = "store"


class PlannedLoad(NamedTuple):
    """A load that the engine was told of, and has yet to allocate blocks for."""

    grant: Grant
    start: int  # The tokens before this are in the engine's own prefix cache.


@dataclass
class ClaimState:
    """A decoder's claim on a prefiller's KV, until the request gets blocks for its last try."""

    wait_until: float = 0.0  # Until then, the scheduler may block for the prefiller's answer.
    early: bool = False  # It was made with no ticket, while the prefill may still be running.
    put_off: bool = False  # The engine has been told that the prefiller has nothing for it yet.
    try_again: bool = False  # A streamed load has failed, so the next waits for the finished KV.


@dataclass
class OfferState:
    """A prefiller's intent to hand the prompt off directly, and then the blocks that it holds."""

    call: int = 0  # Tells its HTTP call from others that have the same id.
    tables: BlockTables | None = None  # Set once the blocks are held.
    held_blocks: tuple[int, ...] = ()


@dataclass
class AnswerState:
    """How far a request's generated tokens have been saved. Positions count from the prompt's 0."""

    due_at: int  # Nothing more is done until this many positions have their final KV.
    hashed_tokens: int | None = None  # The positions that have keys, once there is a lookup.


@dataclass
class StoreState:
    """A request's use of the store: its latest lookup, its loads, and whether it is being saved."""

    ticket: str | None  # A prefiller's promise that the whole prompt is on its way to the store.
    hand_off: bool  # This engine is that prefiller.
    looked_up: bool = False  # A lookup has started since the request last got blocks.
    lookup_tokens: int = 0
    lookup_began: float = 0.0
    load_attempts: int = 0
    saving: bool = False  # What the next steps compute of the prompt is to be saved.
    answer: AnswerState | None = None  # Without it, generated tokens are not saved.
    outage_counted: bool = False


class OpenStage(NamedTuple):
    """The span of a request's life that is now open in a profile."""

    name: str
    start_ns: int


@dataclass(eq=False)
class RequestState(Generic[PromptT]):
    """The record of one request. `prompt` is the engine adapter's own view of it."""

    request_id: str
    prompt: PromptT
    arrived_at: float
    phase: Phase = Phase.WAITING  # Only `RequestTable.move` changes this.
    planned_load: PlannedLoad | None = None
    source: LoadSource | None = None  # Its latest load's source, until it waits for blocks again.
    loads: int = 0
    streamed: bool = False  # One of its loads has started before the end of the prefill.
    claim: ClaimState | None = None
    offer: OfferState | None = None
    store: StoreState | None = None
    stage: OpenStage | None = None


class RequestTable(Generic[PromptT]):
    """Every request's record, from its arrival until it is DONE. The scheduler's thread owns it.

    The records are filed by phase, so that a step visits only the few requests that it concerns.
    That also lets a new request take the id of a finished one that is still LEASED.
    """

    def __init__(self) -> None:
        self._by_phase: dict[Phase, dict[str, RequestState[PromptT]]] = {}
        for phase in Phase:
            self._by_phase[phase] = {}
        self._unfinished: dict[str, RequestState[PromptT]] = {}
        self._reported: set[tuple[Phase, Phase]] = set()

    def __len__(self) -> int:
        return sum(len(states) for states in self._by_phase.values())

    def add(self, request_id: str, prompt: PromptT, now: float) -> RequestState[PromptT]:
        """Make the record of a request that has just arrived."""
        state = RequestState(request_id, prompt, arrived_at=now)
        self._unfinished[request_id] = state
        self._by_phase[state.phase][request_id] = state
        return state

    def get(self, request_id: str) -> RequestState[PromptT] | None:
        """Return the record of a request that has not finished."""
        return self._unfinished.get(request_id)

    def unfinished(self) -> Collection[RequestState[PromptT]]:
        return self._unfinished.values()

    def in_phase(self, phase: Phase) -> Mapping[str, RequestState[PromptT]]:
        """Return the records in `phase` by request id. The mapping changes as requests move."""
        return self._by_phase[phase]

    def loading(self, request_id: str) -> RequestState[PromptT] | None:
        """Return the record of a request whose load is running, finished or not."""
        state = self._by_phase[Phase.LOADING].get(request_id)
        return state or self._by_phase[Phase.DRAINING].get(request_id)

    def any_loading_from(self, source: LoadSource) -> bool:
        for phase in (Phase.LOADING, Phase.DRAINING):
            if any(state.source is source for state in self._by_phase[phase].values()):
                return True
        return False

    def move(self, state: RequestState[PromptT], phase: Phase) -> None:
        """Put a request into `phase`.

        A move that `TRANSITIONS` lacks is logged and then made all the same. The engine has
        already done what the move describes, and an exception here would stop it.
        """
        if phase not in TRANSITIONS[state.phase]:
            self._report_unexpected(state, phase)
        request_id = state.request_id
        self._by_phase[state.phase].pop(request_id, None)
        state.phase = phase
        if phase is not Phase.DONE:
            self._by_phase[phase][request_id] = state
        if phase in _FINISHED and self._unfinished.get(request_id) is state:
            del self._unfinished[request_id]

    def _report_unexpected(self, state: RequestState[PromptT], phase: Phase) -> None:
        transition = (state.phase, phase)
        if transition in self._reported:
            return
        self._reported.add(transition)
        log.error(
            "kvconn: request %r went from %s to %s, which kvconn does not expect. Please report "
            "this, with the engine's version.",
            state.request_id,
            state.phase,
            phase,
        )
