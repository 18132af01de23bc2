"""Seeing that an engine's weights have changed, and naming the new ones.

vLLM tells a connector of no update, and has many routes for one: `reload_weights`, the weight
transfer engines, `apply_model`, a worker extension's methods, and a sleep that drops the weights.
But each of them is a call from the executor to the workers. So any call that is not known to be
harmless puts the weights in doubt. A reset of the prefix cache or a new `weight_version` does too,
since a program may have written to the tensors directly. The workers then checksum their weights
before the next step. A step with nothing in doubt costs no call to the workers.

    State     Event                                  Next state  Effect
    --------  -------------------------------------  ----------  --------------------------------
    known     a call that may write                  in doubt
    known     a reset, or a new version              in doubt    `check` follows at once.
    in doubt  `check`, while the weights sleep       in doubt    None, as nothing is computed.
    in doubt  `check`, and the checksums are equal   known
    in doubt  `check`, and they differ or fail       known       The weights get a new name.

Two engines hand off only if their weights have the same name. The first row that applies gives it:

    Name            When
    --------------  -------------------------------------------------------------------------------
    "version ..."   The user has set vLLM's `weight_version` after an update, and none has followed.
    ""              The weights are those of start-up.
    "checksum ..."  The checksums can tell the weights from others.
    "unknown ..."   Otherwise. The rest is random, so that no other engine has this name.
"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from vllm.lora.request import LoRARequest

from kvconn.engines.vllm import compat
from kvconn.engines.vllm.weight_sums import RankSums, content_name, sum_weights
from kvconn.errors import Cause, Failure

MAX_NAME_CHARS = 200

# These methods of vLLM's workers leave the model's weights as they are. A method that is missing
# here costs a checksum, and counts as an update in an engine that has no checksums.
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
        "get_compilation_match_table",
        "get_encoder_timing_stats",
        "get_kv_connector_handshake_metadata",
        "get_model_inspection",
        "get_supported_tasks",
        "has_incomplete_weight_update",
        "profile",
        "save_sharded_state",
        "save_tensorized_model",
        "supports_draft_weight_updates",
        # Adapters, which lora.py identifies.
        "add_lora",
        "list_loras",
        "pin_lora",
        "remove_lora",
        # Caches and memory. A sleep that drops the weights is what puts them in doubt.
        "checkpoint_prepare",
        "checkpoint_restore",
        "discard",
        "release_late_interaction_query_cache",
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
    `on_adapter` is called just before the workers are told to load a LoRA adapter.
    """

    def __init__(
        self,
        core: compat.EngineCore,
        config: compat.VllmConfig,
        on_change: Callable[[], None],
        on_adapter: Callable[[compat.LoRARequest], None],
    ) -> None:
        self._core = core
        self._on_change = on_change
        self._on_adapter = on_adapter
        self._call_workers = core.model_executor.collective_rpc
        self._has_checksums = _checksums_are_telling(config)
        self._first = self._checksums()
        self._latest = self._first
        self._has_checksums = self._first is not None
        self._in_doubt = False
        self._may_have_been_written = False  # There has been a call that could write.
        self._content_name = ""
        # vLLM's `weight_version` as it was before the latest call that could write, and before the
        # latest change. A version that is as old as that stands for earlier weights.
        self._version_before_call = core.get_weight_version()
        self._version_before_change = self._version_before_call

        self._wrappers = ExitStack()
        self._wrap(core.model_executor, "collective_rpc", self._watch_call)
        self._wrap(core.scheduler, "reset_prefix_cache", self._check_after)
        self._wrap(core, "set_weight_version", self._check_after)
        self._wrap(core.scheduler, "schedule", self._check_before)

    def close(self) -> None:
        self._wrappers.close()

    @property
    def name(self) -> str:
        """What two engines of one identity must agree on. It is empty for the first weights."""
        version = self._core.get_weight_version()
        # An update that changed nothing counts here, since another engine may be unable to tell.
        was_updated = self._may_have_been_written or self._content_name
        if was_updated and version != self._version_before_change:
            name = f"version {version!a}"
            if len(name) <= MAX_NAME_CHARS:
                return name
        return self._content_name

    def check(self) -> None:
        """Find out whether the weights have changed, if they are in doubt and can be read."""
        if not self._in_doubt or self._core.model_executor.is_sleeping:
            return
        if any(self._call_workers(compat.weights_are_unmapped)):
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
        if not _is_harmless(method, args, kwargs):
            self._may_have_been_written = True
            self._doubt()
        if method == "add_lora":
            lora = _first_argument(*args, **kwargs)
            if isinstance(lora, LoRARequest):  # A user's own call may pass anything.
                self._on_adapter(lora)
        return call(method, *args, **kwargs)

    def _check_after(self, call: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        """Make a call that may follow a direct write to the weights, and then check them."""
        if self._has_checksums and not self._in_doubt:
            self._doubt()
        result = call(*args, **kwargs)
        self.check()  # The next request would otherwise wait for this.
        return result

    def _check_before(self, schedule: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        self.check()
        return schedule(*args, **kwargs)


def other_weights(theirs: str, ours: str) -> Failure:
    """Explain why engines whose weights have different names cannot hand off."""
    theirs = theirs[:MAX_NAME_CHARS] or "as at start-up"
    ours = ours or "as at start-up"
    return Failure(
        f"after an update, the prefiller's weights are {theirs!a} and this engine's are {ours!a}. "
        "Give both engines the same update, and then the same name with /update_weight_version",
        Cause.OTHER_MODEL,
    )


def _is_harmless(method: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether `collective_rpc(method, *args, **kwargs)` is known to write no weights."""
    if method == "sleep":
        return _first_argument(*args, **kwargs) in (None, 1)  # Level 1 keeps the weights.
    if isinstance(method, str):
        return method in HARMLESS_CALLS
    # A MultiConnector may hold a second kvconn, whose own calls come through here.
    return str(getattr(method, "__module__", "")).startswith(f"{__package__}.")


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
