"""The scheduler's part of a torch profile: the stages of each request's life.

vLLM profiles only its workers, and a stage lasts for many steps. So the scheduler records each
stage with its own times, and the next step carries it to a worker, which puts it into the profile.
"""

import time
from collections import deque

from kvconn import tracing
from kvconn.engines.requests import OpenStage
from kvconn.engines.vllm import compat
from kvconn.engines.vllm.prompt import State

MAX_SPANS = 4096  # Between two steps. Beyond that, the oldest are dropped.
MAX_ID_LENGTH = 128  # A client chooses the request's id.


def can_profile(config: compat.VllmConfig) -> bool:
    return config.profiler_config.profiler == "torch"


class Stages:
    """Holds the spans that have ended since the last step. The scheduler's thread owns it.

    The stages are "wait", "load", "prefill", "generate" and "lease". They are coarser than a
    request's phases: a failed load or a preemption does not begin a new one.
    """

    def __init__(self, config: compat.VllmConfig) -> None:
        self._enabled = can_profile(config)
        self._ended: deque[tracing.RecordedSpan] = deque(maxlen=MAX_SPANS)
        # A scheduler in a process of its own has no profiler, so all of its spans go this way.
        if self._enabled and config.parallel_config.distributed_executor_backend != "uni":
            tracing.kept = self._ended

    def enter(self, state: State, name: str) -> None:
        """End the request's stage and begin the stage `name`, unless it is already in that one."""
        if not self._enabled or (state.stage and state.stage.name == name):
            return
        now = time.time_ns()
        self._end_at(state, now)
        state.stage = OpenStage(name, now)

    def end(self, state: State) -> None:
        """End the request's last stage."""
        if self._enabled:
            self._end_at(state, time.time_ns())

    def take_ended(self) -> list[tracing.RecordedSpan]:
        # Other threads may append spans meanwhile, so the deque is not copied and then cleared.
        return [self._ended.popleft() for _ in range(len(self._ended))]

    def _end_at(self, state: State, now: int) -> None:
        if state.stage is None:
            return
        span = tracing.RecordedSpan(
            name=state.stage.name,
            request_id=state.request_id[:MAX_ID_LENGTH],
            start=state.stage.start_ns,
            stop=now,
            call=compat.call_id(state.request_id)[:MAX_ID_LENGTH] or "?",
        )
        self._ended.append(span)
        state.stage = None
