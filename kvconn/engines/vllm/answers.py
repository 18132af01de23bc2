"""Saving the KV of generated tokens, under the keys that a conversation's next prompt will have.

That prompt begins with this prompt and its answer. So the answer is added to the prompt's hashes,
and saved as if it were more of the prompt. Only *settled* positions are saved: vLLM has read the
output of the step that computed them, and has accepted their tokens. No later step writes there.

    Event                                      What happens
    -----------------------------------------  -----------------------------------------------------
    a few tokens settle, after a hand-off      A lookup starts, so that saves skip what is stored.
    another whole chunk settles                It is saved, with whatever is missing before it.
    the request ends                           The rest is saved, with a checkpoint of the windows.
    the step after that                        The last recurrent state that vLLM has kept is saved.
    a preemption                               The new lookup starts all this anew.
    a reset or a weight update                 No more of the answer is saved.
"""

import logging
import math
from collections.abc import Mapping
from typing import NamedTuple

from vllm.v1.request import RequestStatus

from kvconn.cache.groups import BlockTables
from kvconn.config.options import Options
from kvconn.engines.requests import AnswerState, Phase
from kvconn.engines.vllm import compat
from kvconn.engines.vllm.cache import SchedulerBlocks
from kvconn.engines.vllm.identity import lookahead
from kvconn.engines.vllm.prompt import State
from kvconn.engines.vllm.saves import HeldSaves
from kvconn.store.keys import CHUNK_TOKENS, TAIL_STEP
from kvconn.store.prefixes import Prefixes

log = logging.getLogger(__name__)

# A shorter answer is not worth writing the prompt's last chunk again. A prefiller's has one token.
MIN_ANSWER_TOKENS = TAIL_STEP
# After a hand-off, the lookup starts at this many tokens. By then the prefiller has had time for
# its own saves, and the lookup has time to end before the first save here.
LOOKUP_AFTER_TOKENS = MIN_ANSWER_TOKENS // 2
# vLLM's front end finds a stop string, and aborts the request some steps later. The next prompt
# lacks the tokens since the string began, and would miss a last chunk that had any of them.
ABORT_MARGIN_TOKENS = 16
# While saves of answers hold this share of the cache, those of running requests are put off. That
# leaves room for the requests that end, whose saves cannot wait.
BUSY_SHARE = 1 / 8
# A batch of more requests than this is checked for settled chunks only every few steps, so that a
# step checks this many requests on average.
REQUESTS_PER_STEP = 16


class _Ended(NamedTuple):
    """A finished request whose chunks are saved up to `stop`, and whose state is yet to be."""

    request: compat.Request
    stop: int


def saves_answers(core: compat.EngineCore, config: compat.VllmConfig, options: Options) -> bool:
    """Return whether this engine saves answers, and log the reason if it cannot."""
    if not options.store_answers:
        return False
    obstacles = {
        "this model attends to them otherwise than to a prompt": config.model_config.rswa_window,
        # The last save would hold its blocks until the next call, and so make a sleep fail.
        "an engine in its caller's process stops stepping when a request ends": (
            not compat.has_own_process(core)
        ),
    }
    for reason, applies in obstacles.items():
        if applies:
            log.info("kvconn: generated tokens are not stored: %s", reason)
            return False
    return True


class AnswerSaves:
    """Makes the saves of answers, and keeps each `answer` record. The scheduler's thread owns it.

    `enabled` is what `saves_answers` said. If it is false, no request gets a record.
    """

    def __init__(
        self,
        config: compat.VllmConfig,
        prefixes: Prefixes,
        blocks: SchedulerBlocks,
        saves: HeldSaves,
        enabled: bool,
    ) -> None:
        self._prefixes = prefixes
        self._blocks = blocks
        self._saves = saves
        self._enabled = enabled
        self._lookahead = lookahead(config)
        self._tail_step = math.lcm(TAIL_STEP, prefixes.alignment)
        self._busy_blocks = len(blocks.pool.blocks) * BUSY_SHARE
        self._has_windows = any(
            group.stored and not (group.full_attention or group.state) for group in blocks.groups
        )
        self._ended: dict[str, _Ended] = {}  # By request id.
        self._unchecked_steps = 0

    @property
    def needs_step(self) -> bool:
        return bool(self._ended)

    def start(self, state: State, lookup_tokens: int | None = None) -> AnswerState | None:
        """Return the record for a request that has no blocks, or None if its answer is not saved.

        `lookup_tokens` is how much of the prompt its lookup covers, if it has one.
        """
        prompt = state.prompt
        if not (self._enabled and prompt.may_share_answer):
            return None
        prompt_tokens = prompt.request.num_prompt_tokens
        # A lookup that stops short of the prompt's end may have left an image out of its hashes.
        is_short = lookup_tokens != prompt_tokens - self._lookahead
        if lookup_tokens is None or (is_short and prompt.request.mm_features):
            return AnswerState(due_at=prompt_tokens + LOOKUP_AFTER_TOKENS)
        return AnswerState(prompt_tokens + MIN_ANSWER_TOKENS, lookup_tokens)

    def plan_step(self, output: compat.SchedulerOutput, generating: Mapping[str, State]) -> None:
        """Save the states of the requests that have just ended, and the chunks that are settled."""
        for request_id, ended in list(self._ended.items()):
            self._save_state(ended)
            self.forget(request_id)

        self._unchecked_steps += 1
        if self._unchecked_steps * REQUESTS_PER_STEP < len(generating):
            return
        self._unchecked_steps = 0
        for request_id, state in generating.items():
            answer = state.store.answer if state.store else None
            if answer is None or state.prompt.request.num_computed_tokens < answer.due_at:
                continue
            if request_id in output.num_scheduled_tokens:  # vLLM shows only these requests' blocks.
                self._advance(state, answer, output.kv_connector_block_state)

    def finish_request(self, state: State, block_ids: compat.BlockIds) -> None:
        """Save the rest of the answer, and release the request from the Prefixes, now or soon."""
        request = state.prompt.request
        stop = self._save_rest(state, block_ids)
        if stop and self._has_windows:
            self._save_windows(request, block_ids, stop)
        elif stop and self._blocks.stored_states:
            self._ended[state.request_id] = _Ended(request, stop)
            return
        self._prefixes.release(state.request_id)

    def forget(self, request_id: str) -> None:
        """Release a finished request whose state is yet to be saved, if there is one."""
        if self._ended.pop(request_id, None):
            self._prefixes.release(request_id)

    def forget_all(self) -> None:
        for request_id in list(self._ended):
            self.forget(request_id)

    def _settled_tokens(self, request: compat.Request) -> int:
        """Return how many of a request's first positions have their final KV.

        vLLM counts tokens as computed from when it plans their step, drafts included, and takes the
        rejected ones off when it reads the step's output. The last token has no KV yet, or none
        that is known to be its own. A drafter's KV also needs the `lookahead` tokens that follow.
        """
        written = request.num_computed_tokens - request.num_in_flight_tokens
        return min(written, request.num_tokens - max(self._lookahead, 1))

    def _advance(self, state: State, answer: AnswerState, step_blocks: compat.StepBlocks) -> None:
        settled = self._settled_tokens(state.prompt.request)
        if settled < answer.due_at:
            return
        if answer.hashed_tokens is None:
            answer.due_at = state.prompt.request.num_prompt_tokens + MIN_ANSWER_TOKENS
            self._look_up(state, answer)
        elif self._saves.answer_blocks < self._busy_blocks:
            stop = settled - settled % CHUNK_TOKENS
            answer.due_at = stop + CHUNK_TOKENS
            if stop > answer.hashed_tokens:
                self._save_chunks(state, answer, step_blocks.get_block_ids(state.request_id), stop)

    def _look_up(self, state: State, answer: AnswerState) -> None:
        """Give the request hashes of its whole prompt. Nothing waits for what the lookup finds."""
        inputs = state.prompt.store_inputs()
        if inputs is None:
            state.store = None
            return
        self._prefixes.look_up(
            state.request_id, inputs.tokens, context=inputs.context, marks=inputs.extra_keys
        )
        answer.hashed_tokens = len(inputs.tokens)

    def _save_rest(self, state: State, block_ids: compat.BlockIds) -> int:
        """Save the chunks that a finished request has left. Return where they end, or 0."""
        request = state.prompt.request
        answer = state.store.answer if state.store else None
        # In any other phase, vLLM may be counting tokens that a load has yet to bring.
        if answer is None or state.phase is not Phase.GENERATING:
            return 0
        has_failed = request.status == RequestStatus.FINISHED_ERROR
        if has_failed or request.num_output_tokens < MIN_ANSWER_TOKENS:
            return 0
        stop = self._settled_tokens(request)
        # vLLM has freed the windows of earlier positions, so those models get no margin.
        if request.status == RequestStatus.FINISHED_ABORTED and not self._has_windows:
            stop -= ABORT_MARGIN_TOKENS
        stop -= stop % self._tail_step
        if answer.hashed_tokens is None:
            self._look_up(state, answer)
        return stop if self._save_chunks(state, answer, block_ids, stop) else 0

    def _save_chunks(
        self, state: State, answer: AnswerState, block_ids: compat.BlockIds, stop: int
    ) -> bool:
        """Extend the hashes to `stop`, and save up to there. Return False if that is ruled out."""
        start = answer.hashed_tokens
        if start is None or stop < start or not state.prompt.may_use_store():
            return False
        request = state.prompt.request
        # As in `Prompt.store_inputs`, a position is named by the token `lookahead` places on.
        tokens = request.all_token_ids[start + self._lookahead : stop + self._lookahead]
        self._prefixes.extend(state.request_id, tokens)
        answer.hashed_tokens = stop
        tables = self._blocks.tables(block_ids, stop)
        save = self._prefixes.save(state.request_id, tables, stop)
        self._saves.add(request, save)
        return True

    def _save_windows(self, request: compat.Request, block_ids: compat.BlockIds, stop: int) -> None:
        """Save a checkpoint at `stop`, if vLLM still has all of each window there."""
        if self._blocks.stored_states:  # vLLM has no copy of a state where the windows end.
            return
        tables = self._blocks.tables(block_ids, stop)
        if self._blocks.can_resume(tables, stop, stored_only=True):
            self._save_checkpoint(request, tables, stop)

    def _save_state(self, ended: _Ended) -> None:
        """Save the answer's last state that is in vLLM's prefix cache.

        A request's own state has moved on past the end of a block, and perhaps past rejected
        drafts. vLLM puts a copy from the end of a block into its cache as it frees the request,
        which is after the hook `request_finished`.
        """
        request = ended.request
        sizes = [self._blocks.groups[group].block_size for group in self._blocks.stored_states]
        step = math.lcm(self._tail_step, *sizes)
        last = ended.stop - ended.stop % step
        for position in range(last, request.num_prompt_tokens - 1, -step):
            tables = self._blocks.cached_states(request, position)
            if tables:
                self._save_checkpoint(request, tables, position)
                return

    def _save_checkpoint(self, request: compat.Request, tables: BlockTables, position: int) -> None:
        save = self._prefixes.save_checkpoint(request.request_id, tables, position, hand_off=False)
        self._saves.add(request, save)
