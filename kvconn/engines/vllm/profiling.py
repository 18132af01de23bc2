"""Getting into vLLM's torch profiles what they would miss: threads, and the scheduler's side."""

import functools
import logging
import time
from collections import deque
from typing import Any

from kvconn import tracing
from kvconn.engines.vllm.prompts import call_id

log = logging.getLogger(__name__)

MAX_KEPT = 4096  # between two steps


def can_profile(config: Any) -> bool:
    return bool(config.profiler_config.profiler == "torch")


@functools.cache
def profile_all_threads() -> None:
    """torch sees only the thread that started it, unless told, and vLLM has no flag for that."""
    try:
        from torch._C._profiler import _ExperimentalConfig
        from vllm.profiler.wrapper import TorchProfilerWrapper

        ours = {"experimental_config": _ExperimentalConfig(profile_all_threads=True)}
        original = TorchProfilerWrapper.set_profiler_kwargs
    except (AttributeError, ImportError, TypeError) as error:
        log.warning("kvconn: profiles will lack its background threads: %s", error)
    else:
        TorchProfilerWrapper.set_profiler_kwargs = lambda self, given: original(
            self, ours | (given or {})
        )


class Stages:
    """Each request's way through this engine. A step carries it to a worker's profiler."""

    def __init__(self, config: Any) -> None:
        self._on = can_profile(config)
        self._open: dict[str, tuple[str, int]] = {}
        self._ended: deque[tracing.RecordedSpan] = deque(maxlen=MAX_KEPT)
        if self._on and config.parallel_config.distributed_executor_backend != "uni":
            tracing.kept = self._ended

    def enter(self, request_id: str, stage: str | None) -> None:
        """None ends its last."""
        if not self._on or self._open.get(request_id, [None])[0] == stage:
            return
        now = time.time_ns()
        if last := self._open.pop(request_id, None):
            ids = request_id[:128], call_id(request_id)[:128] or "?"
            self._ended.append(tracing.RecordedSpan(last[0], ids[0], last[1], now, call=ids[1]))
        if stage:
            self._open[request_id] = stage, now

    def take(self) -> list[tracing.RecordedSpan]:
        return [self._ended.popleft() for _ in range(len(self._ended))]
