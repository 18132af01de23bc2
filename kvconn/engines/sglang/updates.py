"""Noticing that an SGLang engine's weights are no longer those that its keys stand for.

SGLang does not tell a storage backend about a weight update. Its own log of changed arguments shows
only an update that has succeeded, and only one from disk or with a new `weight_version`. So this
module also wraps the methods that write weights, and counts their calls. The count belongs to the
process, because it must outlast a backend that is detached.
"""

import functools
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import ParamSpec, TypeVar

from sglang.srt.runtime_context import get_context

log = logging.getLogger(__name__)

RUNNER_MODULE = "sglang.srt.model_executor.model_runner"
WEIGHT_WRITERS = (
    "WeightUpdater.begin_weight_update",  # After this, a trainer may write weights over RDMA.
    "WeightUpdater.end_weight_update",
    "WeightUpdater.load_weights_from_distributed",
    "WeightUpdater.update_weights_from_disk",
    "WeightUpdater.update_weights_from_ipc",
    "WeightUpdater.update_weights_from_tensor",
    "WeightChecker._reset_tensors",
)

P = ParamSpec("P")
T = TypeVar("T")

_writer_calls = 0
_update_count_by_root: dict[bytes, int] = {}  # The count when each root hash was first used.


def watch_weights(root: bytes) -> int:
    """Start counting updates, and return the count that the keys under a root hash stand for.

    Raise ValueError if this process has used the same keys before its last update.
    """
    start_counting()
    count = update_count()
    count_at_first_use = _update_count_by_root.setdefault(root, count)
    if count_at_first_use != count:
        raise ValueError(
            "kvconn has used these keys for this server's earlier weights. Set the option "
            "store_namespace to a new name for the present ones."
        )
    return count


def start_counting() -> None:
    """Let `update_count` see the methods that write weights."""
    runner = sys.modules.get(RUNNER_MODULE)
    if runner:  # A process that has not imported it has no model.
        _wrap_writers(runner)


def update_count() -> int:
    """Return a number that grows with every weight update.

    It grows as an update begins, because even one that fails may have written some weights.
    """
    count = _writer_calls
    for _, changed in get_context().overrides_log():
        if "weight_version" in changed or "model_path" in changed:
            count += 1
    return count


@functools.cache  # The methods are wrapped only once.
def _wrap_writers(runner: ModuleType) -> None:
    for writer in WEIGHT_WRITERS:
        class_name, method_name = writer.split(".")
        owner = getattr(runner, class_name, None)
        method = getattr(owner, method_name, None)
        if method:
            setattr(owner, method_name, _counted(method))
        else:
            log.warning(
                "kvconn: this SGLang has no %s to watch. Send a new weight_version with every "
                "weight update, or wrong KV will be loaded and stored.",
                writer,
            )


def _counted(method: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(method)
    def counted(*args: P.args, **kwargs: P.kwargs) -> T:
        global _writer_calls
        _writer_calls += 1
        return method(*args, **kwargs)

    return counted
