"""Named spans for the torch profiler and NVTX. With neither listening, one is a flag's check."""

import json
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch.autograd import profiler

RELAYED = "kvconn.relayed "
NVTX = bool(torch.version.cuda and os.environ.get("NVTX_INJECTION64_PATH"))  # set by Nsight

_OFF = nullcontext()


class RecordedSpan(NamedTuple):
    """A span that no profiler saw: it outlasted a step, or ran in a process that has none."""

    name: str
    request_id: str
    start: int  # nanoseconds of the wall clock, as in torch's traces
    stop: int
    thread: str = ""
    call: str = ""  # the same in both engines; set for a stage of a request's life


kept: deque[RecordedSpan] | None = None  # set in a process whose spans another must replay


def span(name: str, request_id: str = "") -> AbstractContextManager[None]:
    if profiler._is_profiler_enabled or NVTX or kept is not None:
        return _span(f"kvconn.{name}", request_id)
    return _OFF


def replay(spans: Iterable[RecordedSpan]) -> None:
    """A profiler takes no times from us, so each goes in as a mark that a merge expands."""
    if profiler._is_profiler_enabled:
        for past in spans:
            with profiler.record_function(RELAYED + json.dumps(past).encode().hex()):
                pass


def replayed(name: str) -> RecordedSpan:
    return RecordedSpan(*json.loads(bytes.fromhex(name.removeprefix(RELAYED))))


@contextmanager
def _span(name: str, request_id: str) -> Iterator[None]:
    # torch writes names into its JSON as they are, and a client chooses the id.
    plain = "".join(c if c.isascii() and (c.isalnum() or c in "-_.") else "?" for c in request_id)
    label, began = f"{name} {plain[:128]}".rstrip(), time.time_ns()
    with ExitStack() as stack:
        if NVTX:
            stack.enter_context(torch.cuda.nvtx.range(label))
        if profiler._is_profiler_enabled:
            stack.enter_context(profiler.record_function(label))
        try:
            yield
        finally:
            if kept is not None:
                thread = threading.current_thread().name
                kept.append(RecordedSpan(name, plain[:128], began, time.time_ns(), thread))
