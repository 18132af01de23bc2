"""Timing the steps that prefill, so that a slow store can be compared with computing."""

import time
from collections import deque
from typing import NamedTuple

from kvconn.engines.vllm import compat
from kvconn.store.speeds import Speeds

# A step that computes fewer tokens of any one prompt is mostly overhead, or mostly decoding.
MIN_PREFILL_TOKENS = 64


class _RunningStep(NamedTuple):
    """A step that prefills. It has ended once `request` has its KV written up to `stop`."""

    request: compat.Request
    stop: int
    tokens: int
    planned_at: float


class PrefillTimer:
    """The admitted requests, and the running steps that prefill. The scheduler's thread owns it.

    vLLM may plan a step before the last has ended, and no hook says which step an output belongs
    to. So the end of a step is read from one of its requests.
    """

    def __init__(self, speeds: Speeds) -> None:
        self._speeds = speeds
        self._requests: dict[str, compat.Request] = {}
        self._running: deque[_RunningStep] = deque()
        self._last_end = 0.0

    def add_request(self, request: compat.Request) -> None:
        self._requests[request.request_id] = request

    def remove_request(self, request_id: str) -> None:
        self._requests.pop(request_id, None)

    def step_planned(self, output: compat.SchedulerOutput) -> None:
        if output.total_num_scheduled_tokens < MIN_PREFILL_TOKENS:
            return
        prefills = {
            request_id: tokens
            for request_id, tokens in output.num_scheduled_tokens.items()
            if tokens >= MIN_PREFILL_TOKENS
        }
        request = self._requests.get(next(iter(prefills), ""))
        if request is not None:
            stop = request.num_computed_tokens + prefills[request.request_id]
            step = _RunningStep(request, stop, sum(prefills.values()), time.monotonic())
            self._running.append(step)

    def output_arrived(self) -> None:
        """Record the time of each step that has ended. One whose request is gone is not timed."""
        while self._running:
            step = self._running[0]
            request = step.request
            if request.num_computed_tokens - request.num_in_flight_tokens >= step.stop:
                now = time.monotonic()
                self._speeds.note_prefill(step.tokens, now - max(step.planned_at, self._last_end))
                self._last_end = now
            elif request.num_in_flight_tokens and request.request_id in self._requests:
                return
            self._running.popleft()
