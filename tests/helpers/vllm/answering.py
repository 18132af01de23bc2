"""A rig whose model writes answers of its own, with steps that overlap and drafts that fail.

Like vLLM's model runner, the worker keeps its own record of each request's tokens. Under async
scheduling it is therefore a step ahead of the scheduler, and it computes past a stop token.
"""

import random
import time
from dataclasses import dataclass
from types import SimpleNamespace

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.outputs import DraftTokenIds

from tests.helpers.vllm.rig import Rig, RigWorker

ANSWER_TOKENS = range(100, 400)


@dataclass
class _Run:
    """A request since its admission or its latest preemption."""

    tokens: list
    computed: int


class AnsweringWorker(RigWorker):
    """It samples random tokens, or those of `script`, and accepts a random number of drafts."""

    def _init_executor(self):
        super()._init_executor()
        self.script = {}  # The token to sample at each position.
        self.accepted_drafts = 0
        self.rejected_drafts = 0
        self._random = random.Random(0)
        self._runs = {}
        self._drafted = []

    def _forward(self, step):
        sampled = []
        for request_id, count in step.num_scheduled_tokens.items():
            drafts = len(step.scheduled_spec_decode_tokens.get(request_id, ()))
            sampled.append(self._run_request(self.scheduler.requests[request_id], count, drafts))
        self._drafted = list(step.num_scheduled_tokens)
        return sampled

    def _run_request(self, request, count, drafts):
        new_run = _Run(list(request.all_token_ids), request.num_computed_tokens - count)
        run = self._runs.setdefault((request, request.num_preemptions), new_run)
        start = run.computed
        stop = start + count - drafts
        seen = SimpleNamespace(
            all_token_ids=run.tokens,
            num_tokens=len(run.tokens),
            replay_start=request.replay_start,
            sampling_params=request.sampling_params,
        )
        sampled = []
        if stop == len(run.tokens):
            accepted = self._random.randint(0, drafts)
            self.accepted_drafts += accepted
            self.rejected_drafts += drafts - accepted
            sampled = [self._sample(position) for position in range(stop, stop + accepted + 1)]
            run.tokens += sampled
            stop += accepted
        run.computed = stop

        tables = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        for table, layers in zip(tables, self._layers_by_group, strict=True):
            for layer in layers:
                layer.version = self._version_for(request)
                # A drafter that reads several tokens ahead writes its last positions again.
                rewritten = min(max(layer.lookahead - 1, 0), start)
                layer.run(seen, table, start - rewritten, stop)
                layer.write_rejected(table, stop, start + count)
        return sampled

    def _sample(self, position):
        return self.script.get(position) or self._random.choice(ANSWER_TOKENS)

    def _take_draft_token_ids(self):
        drafts = self.vllm_config.speculative_config.num_speculative_tokens
        return DraftTokenIds(self._drafted, [[1] * drafts for _ in self._drafted])


class AnsweringRig(Rig):
    worker_class = AnsweringWorker

    @property
    def saves(self):
        return self.scheduler.connector._scheduler._store._saves

    def finish_saves(self):
        """Step until the open saves have ended, while no request goes on."""
        self.scheduler.set_pause_state(PauseState.PAUSED_ALL)
        deadline = time.monotonic() + 30
        while self.saves.holds_blocks:
            assert time.monotonic() < deadline
            self.step()
        self.scheduler.set_pause_state(PauseState.UNPAUSED)

    def _step_core(self):
        outputs_by_client, has_computed = self.core.step_fn()
        self.core.post_step(has_computed)
        return outputs_by_client or {}
