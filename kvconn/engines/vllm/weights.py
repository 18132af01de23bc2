"""Seeing that an engine's weights have changed, and naming the new ones.

vLLM tells a connector of no update, and has many routes for one: `reload_weights`, the weight
transfer engines, `apply_model`, a worker extension's methods, and a sleep that drops the weights.
But each of them is a call from the executor to the workers. So any call that is not known to be
harmless puts the weights in doubt. A reset of the prefix cache does too, since a program that
writes to the tensors directly must make one. The workers then checksum their weights before the
next step. A step with nothing in doubt costs no call to the workers.

    State     Event                                  Next state  Effect
    --------  -------------------------------------  ----------  --------------------------------
    known     a call that may write, or a reset      in doubt
    in doubt  `check`, while the engine sleeps       in doubt    None, as it computes nothing.
    in doubt  `check`, and the checksums are equal   known
    in doubt  `check`, and they differ or fail       known       The weights get a new name.
"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from kvconn.engines.vllm import compat
from kvconn.engines.vllm.weight_sums import RankSums, content_name, sum_weights
from kvconn.errors import Cause, Failure

MAX_NAME_CHARS = 200

# These methods of vLLM's workers leave the model's weights as they are. A method that is missing
# here costs only a checksum.
HARMLESS_CALLS = frozenset(
    {
        # Steps.
        "execute_model",
        "sample_tokens",
        "take_draft_token_ids",
        "execute_dummy_batch",
        "probe_forward",
        "synchronize_device",
        # Questions.
        "check_health",
        "compute_weight_checksums",
        "get_encoder_timing_stats",
        "get_kv_connector_handshake_metadata",
        "get_supported_tasks",
        "has_incomplete_weight_update",
        "profile",
        "save_sharded_state",
        "supports_draft_weight_updates",
        # Adapters, which lora.py identifies.
        "add_lora",
        "list_loras",
        "pin_lora",
        "remove_lora",
        # Caches and memory. A sleep that drops the weights is what puts them in doubt.
        "discard",
        "reset_encoder_cache",
        "reset_mm_cache",
        "set_kv_cache_reclaimable",
        "wake_up",
        # Connections, and moving the same weights between ranks.
        "elastic_ep_execute",
        "handle_ft_command",
        "init_weight_transfer_engine",
        "shutdown_weight_transfer_engine",
    }
)


class Weights:
    """Watches one engine's weights. The scheduler's thread owns it, and calls the workers too.

    `on_change` is called between steps, before any step is planned for the new weights.
    """

    def __init__(
        self, core: compat.EngineCore, config: compat.VllmConfig, on_change: Callable[[], None]
    ) -> None:
        self._core = core
        self._on_change = on_change
        self._call_workers = core.model_executor.collective_rpc
        self._has_checksums = _checksums_are_telling(config)
        self._first = self._checksums()
        self._latest = self._first
        self._has_checksums = self._first is not None
        self._in_doubt = False
        # Some trainers put the workers to sleep without the executor's knowing. To read their
        # weights then would crash them.
        self._workers_asleep = False
        self._content_name = ""
        # vLLM's `weight_version` as it was before the latest call that could write, and before the
        # latest change. A version that is as old as that stands for earlier weights.
        self._version_before_call = core.get_weight_version()
        self._version_before_change = self._version_before_call

        self._wrappers = ExitStack()
        self._wrap(core.model_executor, "collective_rpc", self._watch_call)
        self._wrap(core.scheduler, "reset_prefix_cache", self._watch_reset)
        self._wrap(core.scheduler, "schedule", self._check_before)

    def close(self) -> None:
        self._wrappers.close()

    @property
    def name(self) -> str:
        """What two engines of one identity must agree on. It is empty for the first weights."""
        version = self._core.get_weight_version()
        if self._content_name and version != self._version_before_change:
            name = f"version {version!a}"
            if len(name) <= MAX_NAME_CHARS:
                return name
        return self._content_name

    def check(self) -> None:
        """Find out whether the weights have changed, if they are in doubt and can be read."""
        if not self._in_doubt or self._workers_asleep or self._core.model_executor.is_sleeping:
            return
        sums = self._checksums()
        self._in_doubt = False
        if sums is not None and sums == self._latest:
            return
        self._content_name = self._name_by_content(sums)
        self._latest = sums
        self._version_before_change = self._version_before_call
        self._on_change()

    def _doubt(self) -> None:
        self._in_doubt = True
        self._version_before_call = self._core.get_weight_version()

    def _checksums(self) -> list[RankSums] | None:
        if not self._has_checksums:
            return None
        ranks = self._call_workers(sum_weights)
        return ranks if all(ranks) else None

    def _name_by_content(self, sums: list[RankSums] | None) -> str:
        if sums is not None and sums == self._first:
            return ""
        # The totals miss a change that only moves values around.
        if sums is None or (self._latest and content_name(sums) == content_name(self._latest)):
            return f"unknown {os.urandom(16).hex()}"
        return f"checksum {content_name(sums)}"

    def _wrap(self, owner: object, method: str, wrapper: Callable[..., Any]) -> None:
        """Send one object's calls of `method` to `wrapper`, which is also given the original."""
        original = getattr(owner, method)
        setattr(owner, method, functools.partial(wrapper, original))
        self._wrappers.callback(vars(owner).pop, method, None)

    def _watch_call(
        self, call: Callable[..., Any], method: object, *args: Any, **kwargs: Any
    ) -> Any:
        harmless = isinstance(method, str) and method in HARMLESS_CALLS
        if method == "sleep":
            harmless = _first_argument(*args, **kwargs) in (None, 1)  # Level 1 keeps the weights.
        if not harmless:
            self._doubt()
        result = call(method, *args, **kwargs)
        if method == "sleep":
            self._workers_asleep = True
        elif method == "wake_up":
            tags = _first_argument(*args, **kwargs)
            if tags is None or "weights" in tags:
                self._workers_asleep = False
        return result

    def _watch_reset(self, reset: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        if self._has_checksums and not self._in_doubt:
            self._doubt()
        succeeded = reset(*args, **kwargs)
        self.check()  # The next request would otherwise wait for this.
        return succeeded

    def _check_before(self, schedule: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        if self._workers_asleep and self._core.scheduler.has_unfinished_requests():
            self._workers_asleep = False  # They are about to compute, so something has woken them.
        self.check()
        return schedule(*args, **kwargs)


def other_weights(theirs: str, ours: str) -> Failure:
    """Explain why engines whose weights have different names cannot hand off."""
    theirs = theirs[:MAX_NAME_CHARS] or "as at start-up"
    ours = ours or "as at start-up"
    return Failure(
        f"after an update, the prefiller's weights are {theirs!a} and this engine's are {ours!a}. "
        "If they are the same, give both engines one name for them with /update_weight_version",
        Cause.OTHER_MODEL,
    )


def _first_argument(
    timeout: object = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    **_: object,
) -> Any:
    """Given the arguments of `collective_rpc`, return the one that the workers get, or None."""
    return next(iter([*args, *(kwargs or {}).values()]), None)


def _checksums_are_telling(config: compat.VllmConfig) -> bool:
    """Return whether this engine's checksums change exactly when its model does."""
    parallel = config.parallel_config
    weights_move = parallel.enable_eplb or config.offload_config.prefetch.offload_group_size
    # vLLM runs a dense model's data-parallel ranks as engines of size 1.
    experts_are_elsewhere = parallel.data_parallel_size > 1
    return not (weights_move or experts_are_elsewhere)
