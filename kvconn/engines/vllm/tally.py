"""What this process has done since vLLM last asked, as plain data for its front end."""

import logging
from typing import Any

from kvconn.engines.vllm.causes import cause_of
from kvconn.loads import Result

log = logging.getLogger(__name__)

# A series' name and labels, with spaces between, and the values observed.
Series = dict[str, list[float]]

_series: Series = {}


def observe(series: str, value: float = 1) -> None:
    _series.setdefault(series, []).append(value)


def missed(request_id: str, cause: str) -> None:
    log.warning("kvconn: computing request %r here: %s", request_id, cause)
    failed("miss", cause)


def failed(stage: str, message: str) -> None:
    observe(f"failures {stage} {cause_of(message)}")


def ended(operation: str, result: Result) -> None:
    if result.error:
        failed(operation, result.error)
    else:
        observe(f"bytes {operation} {result.backend}", result.nbytes)
        observe(f"seconds {operation} {result.backend}", result.seconds)


def take() -> dict[str, Any]:
    return {series: _series.pop(series) for series in list(_series)}
