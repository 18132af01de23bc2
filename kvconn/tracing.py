"""Named spans of time, for the torch profiler and for NVTX.

With no profiler listening, a span costs only the check of a few flags. This module imports torch
only when one is listening, so that a program which merely reads traces does without it.

The torch profiler cannot see a span that outlasts a step, or one in a process that is not being
profiled, such as vLLM's scheduler. Such a span is kept as a RecordedSpan and sent to a worker,
which passes it to `replay`. The code that merges traces then reads it back with `replayed`.
"""

import json
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NamedTuple

RELAYED = "kvconn.relayed "  # The start of the name of an event that holds a RecordedSpan.
MAX_ID_LENGTH = 128

_UNSAFE_CHARACTER = re.compile(r"[^A-Za-z0-9_.-]")
_NO_SPAN = nullcontext()


class RecordedSpan(NamedTuple):
    """A span that no profiler saw. Its times are wall-clock nanoseconds, as in torch's traces."""

    name: str
    request_id: str
    start: int
    stop: int
    thread: str = ""
    call: str = ""  # For a stage in a request's life: an id that is the same in both engines.


def _nsight_is_listening() -> bool:
    if not os.environ.get("NVTX_INJECTION64_PATH"):  # Nsight Systems sets this.
        return False
    import torch

    return bool(torch.version.cuda)


NVTX = _nsight_is_listening()

# A process whose spans another must replay sets this, and every thread's spans are then added.
kept: deque[RecordedSpan] | None = None


def span(name: str, request_id: str = "") -> AbstractContextManager[None]:
    """Return a context manager that shows its body in traces as "kvconn.NAME REQUEST_ID"."""
    if _torch_is_profiling() or NVTX or kept is not None:
        return _record(f"kvconn.{name}", request_id)
    return _NO_SPAN


def replay(spans: Iterable[RecordedSpan]) -> None:
    """Put recorded spans into the torch profiler's trace, if it is running.

    The profiler accepts no timestamps from outside, so each span goes in as an empty event whose
    name encodes it.
    """
    if not _torch_is_profiling():
        return
    from torch.autograd import profiler

    for recorded in spans:
        encoded = json.dumps(recorded).encode().hex()
        with profiler.record_function(RELAYED + encoded):
            pass


def replayed(name: str) -> RecordedSpan:
    """Decode the name of an event that `replay` made."""
    encoded = name.removeprefix(RELAYED)
    return RecordedSpan(*json.loads(bytes.fromhex(encoded)))


def _torch_is_profiling() -> bool:
    # torch's `_profiler_enabled()` answers only for the calling thread. This flag is global.
    profiler = sys.modules.get("torch.autograd.profiler")
    return getattr(profiler, "_is_profiler_enabled", False)


@contextmanager
def _record(name: str, request_id: str) -> Iterator[None]:
    import torch

    # A client chooses the id, and torch writes names into its JSON without escaping them.
    safe_id = _UNSAFE_CHARACTER.sub("?", request_id[:MAX_ID_LENGTH])
    label = f"{name} {safe_id}".rstrip()
    start = time.time_ns()
    with ExitStack() as stack:
        if NVTX:
            stack.enter_context(torch.cuda.nvtx.range(label))
        if _torch_is_profiling():
            stack.enter_context(torch.autograd.profiler.record_function(label))
        try:
            yield
        finally:
            if kept is not None:
                thread = threading.current_thread().name
                kept.append(RecordedSpan(name, safe_id, start, time.time_ns(), thread=thread))
