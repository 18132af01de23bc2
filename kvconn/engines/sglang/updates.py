"""Whether an engine's weights are still those that its keys stand for. SGLang tells no back end."""

import functools
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from sglang.srt.runtime_context import get_context

log = logging.getLogger(__name__)

RUNNER = "sglang.srt.model_executor.model_runner"
WRITERS = (
    "WeightUpdater.begin_weight_update",  # a trainer may then write them over RDMA
    "WeightUpdater.end_weight_update",
    "WeightUpdater.load_weights_from_distributed",
    "WeightUpdater.update_weights_from_disk",
    "WeightUpdater.update_weights_from_ipc",
    "WeightUpdater.update_weights_from_tensor",
    "WeightChecker._reset_tensors",
)

_writes = 0
_edition_of_root: dict[bytes, int] = {}


def watch_weights(root: bytes) -> int:
    """The edition that the keys under `root` stand for."""
    if runner := sys.modules.get(RUNNER):  # without it, this process has no model
        _watch(runner)
    if _edition_of_root.setdefault(root, now := weights_edition()) != now:
        raise ValueError(
            "kvconn has used these keys for this server's earlier weights. Set the option "
            "store_namespace to a new name for the present ones."
        )
    return now


def weights_edition() -> int:
    """It grows as an update begins: one that fails may have written some weights."""
    changes = (fields for _, fields in get_context().overrides_log())
    return _writes + sum("weight_version" in f or "model_path" in f for f in changes)


@functools.cache
def _watch(runner: ModuleType) -> None:
    """SGLang records only an update that has succeeded, from disk or with a new version."""
    for writer in WRITERS:
        class_name, name = writer.split(".")
        owner = getattr(runner, class_name, None)
        if method := getattr(owner, name, None):
            setattr(owner, name, _counted(method))
        else:
            log.warning(
                "kvconn: this SGLang has no %s to watch. Send a new weight_version with every "
                "weight update, or wrong KV will be loaded and stored.",
                writer,
            )


def _counted(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def counted(*args: Any, **kwargs: Any) -> Any:
        global _writes
        _writes += 1
        return method(*args, **kwargs)

    return counted
