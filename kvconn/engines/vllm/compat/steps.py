"""Shortcuts in a decoder's steps. No result depends on them.

Each uses private names of vLLM's, and does nothing unless vLLM is as expected.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any

from kvconn.engines.vllm.compat.protocols import EngineCore

_MAX_EXTRA_STEPS = 2  # New requests wait during these.
_CORE_NAMES = "step_fn batch_queue input_queue output_queue scheduler.finished_recving_kv_req_ids"


def pass_over_requests(engine_core: EngineCore, must_wait: Callable[[str], bool]) -> None:
    """Make vLLM pass over a waiting request for as long as `must_wait` is true of its id.

    A connector can say the same by answering None. But in every step, vLLM searches its prefix
    cache for a request before it asks the connector, which takes a microsecond for each cached
    block. A decoder may have hundreds of requests that wait in prefillers' queues.
    """
    scheduler: Any = engine_core.scheduler
    is_ready = getattr(scheduler, "_handle_blocked_waiting_request", None)
    if is_ready is None or list(inspect.signature(is_ready).parameters) != ["request"]:
        return

    def is_ready_and_need_not_wait(request: Any) -> bool:
        return not must_wait(request.request_id) and is_ready(request)

    scheduler._handle_blocked_waiting_request = is_ready_and_need_not_wait


def running_step_keeps_its_blocks(engine_core: EngineCore) -> bool:
    """Return whether a step is running, and vLLM frees none of its requests' blocks meanwhile.

    Under async scheduling, vLLM plans a step while the one before runs. In an engine that may load,
    it then holds back the blocks of a request that ends or is preempted, until that step has ended.
    """
    scheduler: Any = engine_core.scheduler
    try:
        is_running: bool = scheduler.sched_step_seq > scheduler.processed_step_seq
        return is_running and scheduler.defer_block_free is True
    except AttributeError:
        return False


def step_again_after_loads(engine_core: EngineCore) -> None:
    """Make a core that has been built step at once when a load has ended, and not sleep first.

    vLLM's core sleeps for a millisecond after each step that computes nothing. An idle engine takes
    two such steps to act on a load's end: under async scheduling, one step only reads the output of
    the one before. Both sleeps would come between a client's first token and its second.

    Requests that have arrived go before the step that reads a load's end. That step releases the
    claim, and they may be further samples that need the same lease.

    A core with no process of its own has no `output_queue`, and does not sleep.
    """
    core: Any = engine_core
    try:
        operator.attrgetter(*_CORE_NAMES.split())(core)
    except AttributeError:
        return
    step = core.step_fn

    def step_until_loads_are_used() -> tuple[dict[int, object] | None, bool]:
        extra_steps = 0
        while True:
            ended_before = len(core.scheduler.finished_recving_kv_req_ids)
            outputs, has_computed = step()
            if has_computed or extra_steps == _MAX_EXTRA_STEPS:
                return outputs, has_computed
            has_ended = len(core.scheduler.finished_recving_kv_req_ids) > ended_before
            may_read = core.input_queue.empty() and _has_unread_load(core)
            if not (has_ended or may_read):
                return outputs, has_computed
            for output in (outputs or {}).items():
                core.output_queue.put_nowait(output)
            extra_steps += 1

    core.step_fn = step_until_loads_are_used


def _has_unread_load(core: Any) -> bool:
    """Return whether a step's output reports a load, and the scheduler has yet to read it."""
    for future, *_ in core.batch_queue or ():
        if future.done() and not future.exception():
            report = getattr(future.result(), "kv_connector_output", None)
            if report and report.finished_recving:
                return True
    return False
