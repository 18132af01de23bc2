"""Whether an engine's weights are still those that it started with. SGLang tells no back end."""

import functools
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_context

log = logging.getLogger(__name__)

RUNNER = "sglang.srt.model_executor.model_runner"
# An update from tensors, a process group or a plug-in is refused outside `begin_weight_update`.
UPDATES = "begin_weight_update", "update_weights_from_disk", "update_weights_from_ipc"

_begun = threading.Event()


def watch_weights() -> None:
    """SGLang records only an update that has succeeded, from disk or with a new version."""
    if runner := sys.modules.get(RUNNER):  # without it, this process has no model
        _watch(getattr(runner, "WeightUpdater", None))


def weights_replaced() -> bool:
    """From the start of an update: one that fails may have written some of them."""
    changes = get_context().overrides_log()
    recorded = any("weight_version" in fields or "model_path" in fields for _, fields in changes)
    return recorded or _begun.is_set()


@functools.cache
def _watch(updater: type | None) -> None:
    for name in UPDATES:
        if method := getattr(updater, name, None):
            setattr(updater, name, _noted(method))
        else:
            log.warning(
                "kvconn: this SGLang has no WeightUpdater.%s to watch. Send a new weight_version "
                "with every weight update, or wrong KV will be loaded and stored.",
                name,
            )


def _noted(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def noted(*args: Any, **kwargs: Any) -> Any:
        _begun.set()
        return method(*args, **kwargs)

    return noted
