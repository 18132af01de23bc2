"""Seeing the outputs of vLLM's steps, and adding outputs, which no hook of a connector allows.

Everything here is optional. If vLLM is not as this module expects, `OutputHooks` raises
`UnsupportedVllm` before it has changed anything, and the adapter goes on without it.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kvconn.engines.vllm.compat.fields import collects_stats
from kvconn.engines.vllm.compat.private import discard_load, recount_queued
from kvconn.engines.vllm.compat.protocols import EngineCore, ModelOutput, Request
from kvconn.engines.vllm.compat.version import UnsupportedVllm, older_than

_UPDATE_PARAMETERS = ["scheduler_output", "model_runner_output"]
# The attributes of vLLM's scheduler that this module uses, by the first version that has them.
_SCHEDULER_NAMES = {
    "0.32": """
        aux_output_connector failed_recving_kv_req_ids finish_requests
        structured_output_manager.accept_tokens structured_output_manager._get_constraint_bounds
        _inflight_prefill_reserved_blocks _inflight_prefills
    """,
    "0.34": "_reserve_parked _unreserve_parked",
    "0.35": "collect_stats _refresh_queued_workload",
}
# An output with any other field could hold something that `emit` would leave out of a reply.
_OUTPUT_FIELDS = {
    "0.32": """
        request_id new_token_ids new_logprobs new_prompt_logprobs_tensors pooling_output
        finish_reason stop_reason events kv_transfer_params ec_transfer_params trace_headers
        prefill_stats routed_experts num_nans_in_logits mm_cache_miss_hashes new_sampling_mask
        spec_decode_metrics prompt_token_id_logprobs
    """,
    "0.33": "error",
    "0.34": "watermarking",
}


class Sample(NamedTuple):
    """A sampled token. If its request asks for logprobs, the token's own comes first."""

    token: int
    logprob_tokens: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    rank: int = 0


class OutputHooks:
    """Wraps one scheduler's `update_from_output`. The scheduler's thread owns it.

    `before` is called with each step's output, ahead of vLLM and of the connector's hooks
    `request_finished` and `update_connector_output`. It may finish requests.
    """

    def __init__(self, core: EngineCore, before: Callable[[ModelOutput], None]) -> None:
        _check_internals(core.scheduler)
        self._core = core
        scheduler: Any = core.scheduler
        self._scheduler = scheduler
        self._unsent: list[tuple[int, Any]] = []  # Each output has the index of its front end.
        update = scheduler.update_from_output

        def update_with_hooks(scheduler_output: object, model_runner_output: ModelOutput) -> Any:
            before(model_runner_output)
            batches = update(scheduler_output, model_runner_output)
            self._add_unsent(batches)
            return batches

        scheduler.update_from_output = update_with_hooks

    def close(self) -> None:
        vars(self._scheduler).pop("update_from_output", None)

    @property
    def has_unsent(self) -> bool:
        """Whether an output of `emit` is waiting for the end of the step."""
        return bool(self._unsent)

    @property
    def returns_worker_data(self) -> bool:
        """Whether each token comes with data from the workers, such as its routed experts."""
        return self._scheduler.aux_output_connector is not None

    def forgive_failed_load(self, output: ModelOutput, request: Request) -> bool:
        """If `output` reports that the request's load failed, have vLLM ask about it anew.

        The request then does not fail, whatever the policy for failures. Call this from `before`.
        It returns whether there was such a failure.
        """
        from vllm.v1.request import RequestStatus

        report = output.kv_connector_output
        if report is None or request.request_id not in report.failed_recving:
            return False
        if request.status != RequestStatus.WAITING_FOR_REMOTE_KVS:
            return False
        report.failed_recving = report.failed_recving - {request.request_id}
        discard_load(self._scheduler, request)
        return True

    def cancel_reservation(self, request: Request) -> None:
        """Stop reserving blocks for a request whose load has failed, and which now holds none."""
        if _reserves_for_parked():
            self._scheduler._unreserve_parked(request)
        self._scheduler._inflight_prefills.discard(request)

    def unreserved_blocks(self) -> int:
        """Return how many blocks are free, and not promised to a request that vLLM has admitted."""
        free = self._scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        return free - self._scheduler._inflight_prefill_reserved_blocks()

    def grammar_allows(self, request: Any, token: int) -> bool:
        """Return whether the request's grammar, if it has one, would accept this next token."""
        if not request.use_structured_output:
            return True
        manager = self._scheduler.structured_output_manager
        grammar_start, _ = manager._get_constraint_bounds(request, [token])
        if grammar_start > 0:  # The model is still reasoning.
            return True
        return bool(request.structured_output_request.grammar.validate_tokens([token]))

    def emit(self, request: Any, sample: Sample, created_tokens: int) -> None:
        """Give a request that waits for its load its first token, and send that to the client.

        The workers later take the request for one that resumes after a preemption. A token that
        ends its request may be emitted only from `before`. The reply's `usage` will say that the
        prefill has added `created_tokens` to the prefix cache.
        """
        from vllm.v1.core.sched.utils import check_stop
        from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput
        from vllm.v1.request import RequestStatus

        scheduler = self._scheduler
        request.append_output_token_ids(sample.token)
        scheduler.structured_output_manager.accept_tokens(request, [sample.token])
        recount_queued(scheduler, request)
        if _reserves_for_parked():
            scheduler._reserve_parked(request)  # The token may need another block.
        if collects_stats(scheduler):  # Without this event, the prefill's time would be negative.
            request.record_event(EngineCoreEventType.SCHEDULED)
        if check_stop(request, scheduler.max_model_len):
            # vLLM keeps the blocks from reuse during the load only if it sees the earlier status.
            final_status = request.status
            request.status = RequestStatus.WAITING_FOR_REMOTE_KVS
            scheduler.finish_requests(request.request_id, final_status)

        stats = request.take_prefill_stats()
        if stats:
            stats.num_cache_creation_tokens = created_tokens
        output = EngineCoreOutput(
            request_id=request.request_id,
            new_token_ids=[sample.token],
            new_logprobs=_logprobs_of(sample),
            finish_reason=request.get_finished_reason(),
            stop_reason=request.stop_reason,
            events=request.take_events(),
            trace_headers=request.trace_headers,
            prefill_stats=stats,
        )
        self._send(request.client_index, output)

    def _send(self, client: int, output: object) -> None:
        """Send an output now if the core has a process of its own, or else with the step's."""
        from vllm.v1.engine import EngineCoreOutputs

        queue = getattr(self._core, "output_queue", None)
        if queue is None:
            self._unsent.append((client, output))
            return
        version = self._core.get_weight_version()
        queue.put_nowait((client, EngineCoreOutputs(outputs=[output], weight_version=version)))

    def _add_unsent(self, batches: dict[int, Any]) -> None:
        while self._unsent:
            from vllm.v1.engine import EngineCoreOutputs

            client, output = self._unsent.pop()
            batch = batches.setdefault(client, EngineCoreOutputs())
            batch.outputs = [output, *batch.outputs]  # The step may have ended the same request.


def sample_in(output: ModelOutput, index: int, num_logprobs: int | None) -> Sample | None:
    """Return the first token that a step sampled for its request `index`, if it sampled any."""
    if not (output.sampled_token_ids and output.sampled_token_ids[index]):
        return None
    token = int(output.sampled_token_ids[index][0])
    if num_logprobs is None or output.logprobs is None:
        return Sample(token)
    tokens, logprobs, ranks, _ = output.logprobs.slice_request(index, 1)
    width = num_logprobs + 1  # A row is as wide as the batch's widest request needs.
    return Sample(token, tokens[0, :width].tolist(), logprobs[0, :width].tolist(), int(ranks[0]))


def _logprobs_of(sample: Sample) -> object:
    import numpy as np
    from vllm.v1.outputs import LogprobsLists

    if not sample.logprobs:
        return None
    return LogprobsLists(
        np.array([sample.logprob_tokens], np.int32),
        np.array([sample.logprobs], np.float32),
        np.array([sample.rank], np.int32),
    )


def _reserves_for_parked() -> bool:
    """Return whether vLLM remembers how many more blocks a loading request needs.

    An older version works that out whenever it is asked, for all of `_inflight_prefills`.
    """
    return not older_than("0.34")


def _in_this_version(names_since: dict[str, str]) -> list[str]:
    lists = [names for since, names in names_since.items() if not older_than(since)]
    return " ".join(lists).split()


def _check_internals(scheduler: Any) -> None:
    """Raise UnsupportedVllm, with the first difference, unless vLLM is as this module expects."""
    try:
        from vllm.v1.core.sched.utils import check_stop
        from vllm.v1.engine import EngineCoreOutput

        operator.attrgetter(*_in_this_version(_SCHEDULER_NAMES))(scheduler)
        inspect.signature(check_stop).bind("request", "max_model_len")
        parameters = list(inspect.signature(scheduler.update_from_output).parameters)
    except (AttributeError, ImportError, TypeError) as error:
        raise UnsupportedVllm(str(error).partition(" (/")[0]) from None
    if parameters != _UPDATE_PARAMETERS:
        raise UnsupportedVllm(f"its update_from_output takes {', '.join(parameters)}")
    changed = set(EngineCoreOutput.__struct_fields__) ^ set(_in_this_version(_OUTPUT_FIELDS))
    if changed:
        raise UnsupportedVllm(f"its EngineCoreOutput differs in {', '.join(sorted(changed))}")
