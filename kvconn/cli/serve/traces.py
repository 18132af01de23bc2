"""Merging the torch profiles of all engines into one trace that Perfetto can show.

The traces are in Chrome's Trace Event Format. Each event lies on the track that its "pid" and "tid"
name, begins at "ts" microseconds, and has a type "ph": "X" is a slice of length "dur", "M" names a
process or a thread, and "s" and "f" are the two ends of an arrow.

The merge puts all events on one clock, and renumbers processes and arrows so that those of
different engines stay apart. It also expands the spans that kvconn recorded outside the profiler
(see kvconn/tracing.py). A scheduler's spans get a process for each engine. The stages of requests
go into one process named "requests", which has a track for each request in each engine, and an
arrow for each hand-off.
"""

import gzip
import itertools
import json
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kvconn import tracing

Event = dict[str, Any]

REQUESTS_PID = 1
KERNEL_GAP_MICROSECONDS = 0.002


def merge(folder: Path) -> Path:
    """Merge the traces in `folder`, which has a subfolder for each engine, and return the file.

    Traces are large, so only one is in memory at a time.
    """
    files = sorted(folder.glob("*/*.pt.trace.json*"), key=_prefillers_first)
    if not files:
        raise ValueError(f"no engine wrote a trace into {folder}; their logs may say why")
    merged = folder / "merged.json.gz"
    with gzip.open(merged, "wt", compresslevel=3) as output:
        output.write('{"displayTimeUnit":"ms","traceEvents":[\n')
        separator = ""
        for event in _TraceMerger().events(files):
            output.write(separator + json.dumps(event, separators=(",", ":")))
            separator = ",\n"
        output.write("\n]}\n")
    return merged


class _Track(NamedTuple):
    """One row of the merged trace."""

    pid: int
    tid: int


class _RequestStage(NamedTuple):
    """A stage of a request's life, such as its lease or its load, and the engine that it ran in."""

    span: tracing.RecordedSpan
    engine: str


class _TraceMerger:
    """The clock, the ids and the requests' stages of one merge. One thread uses it, once."""

    def __init__(self) -> None:
        # The merged trace's time 0, in nanoseconds since 1970. A float would round it.
        self._origin_ns = 0
        self._unused_ids = itertools.count(REQUESTS_PID + 1)
        self._ids: dict[Hashable, int] = {}
        self._named_ids: set[int] = set()
        self._stages: list[_RequestStage] = []

    def events(self, files: Sequence[Path]) -> Iterator[Event]:
        for file in files:
            try:
                trace = _read_trace(file)
            except (EOFError, OSError, ValueError) as error:  # Its engine died while writing it.
                name = f"{file.parent.name}: unreadable ({error})"
                yield from self._name_process(self._id_of(file), name)
            else:
                yield from self._rank_events(file, trace)
        yield from self._request_events()

    def _rank_events(self, file: Path, trace: dict[str, Any]) -> Iterator[Event]:
        """Yield the events of one rank's trace, on the merged clock and with merged ids."""
        engine = file.parent.name
        rank, _, _ = file.name.partition(".")
        events = trace["traceEvents"]
        base_ns = trace.get("baseTimeNanoseconds", 0)
        if not self._origin_ns:
            earliest = min((event["ts"] for event in events if "ts" in event), default=0)
            self._origin_ns = base_ns + int(earliest * 1e3)
        offset = (base_ns - self._origin_ns) / 1e3
        _shorten_overlapping_kernels(events)

        for event in events:
            if _is_profiler_bookkeeping(event):
                continue
            name = event.get("name", "")
            if name.startswith(tracing.RELAYED):
                if event.get("cat") == "user_annotation":  # torch may repeat it on a GPU's track.
                    yield from self._recorded_span_events(engine, tracing.replayed(name))
                continue

            pid = self._id_of(engine, rank, event["pid"])
            if event["ph"] != "M":
                if event.get("cat", "").startswith(("kernel", "gpu_")):
                    yield from self._name_process(pid, f"{engine} {rank} GPU")
                elif event["ph"] == "X":
                    yield from self._name_process(pid, f"{engine} {rank}")
                event["ts"] = round(event["ts"] + offset, 3)
            event["pid"] = pid
            if "id" in event:  # With its own id, an arrow could end in another engine.
                event["id"] = self._id_of(file, event.get("cat"), event["id"])
            yield event

    def _recorded_span_events(self, engine: str, span: tracing.RecordedSpan) -> Iterator[Event]:
        """Yield the events of a scheduler's span. A request's stage is kept for the end."""
        if span.call:
            self._stages.append(_RequestStage(span, engine))
            return
        track = _Track(pid=self._id_of(engine), tid=self._id_of(engine, span.thread))
        yield from self._name_process(track.pid, f"{engine} scheduler")
        yield from self._name_thread(track, span.thread)
        yield self._slice(span, f"{span.name} {span.request_id}".rstrip(), track)

    def _request_events(self) -> Iterator[Event]:
        """Yield the process "requests", with the requests numbered in the order of their starts."""
        yield from self._name_process(REQUESTS_PID, "requests")
        # The two engines have different ids for a request. A span's `call` is the same in both.
        stages_by_call: dict[str, list[_RequestStage]] = defaultdict(list)
        for stage in sorted(self._stages, key=lambda stage: stage.span.start):
            stages_by_call[stage.span.call].append(stage)
        for number, stages in enumerate(stages_by_call.values(), start=1):
            yield from self._stage_events(number, stages)

    def _stage_events(self, number: int, stages: Sequence[_RequestStage]) -> Iterator[Event]:
        """Yield one request's stages, and an arrow from its first lease to each later load."""
        lease: Event | None = None
        for span, engine in stages:
            track = _Track(pid=REQUESTS_PID, tid=self._id_of("request", engine, span.request_id))
            yield from self._name_thread(track, f"{number:04} {engine} {span.call}")
            event = self._slice(span, span.name, track)
            yield event
            if span.name == "lease" and lease is None:
                lease = event
            elif span.name == "load" and lease is not None:
                yield from self._hand_off_arrow(lease, event)

    def _hand_off_arrow(self, lease: Event, load: Event) -> Iterator[Event]:
        arrow = {"name": "hand-off", "cat": "kvconn", "id": next(self._unused_ids)}
        yield {**arrow, "ph": "s", **_start_of(lease)}
        # With "bp", the arrow ends at the slice that encloses its time, not at the next slice.
        yield {**arrow, "ph": "f", "bp": "e", **_start_of(load)}

    def _slice(self, span: tracing.RecordedSpan, name: str, track: _Track) -> Event:
        start = (span.start - self._origin_ns) // 1000
        stop = (span.stop - self._origin_ns) // 1000
        return {
            "ph": "X",
            "cat": "kvconn",
            "name": name,
            "ts": start,
            "dur": stop - start,
            "args": {"request": span.request_id},
            "pid": track.pid,
            "tid": track.tid,
        }

    def _id_of(self, *key: Hashable) -> int:
        """Return the number of the process, thread or arrow that `key` stands for."""
        if key not in self._ids:
            self._ids[key] = next(self._unused_ids)
        return self._ids[key]

    def _name_process(self, pid: int, name: str) -> Iterator[Event]:
        """Yield the event that names a process, unless the process has a name already."""
        if pid not in self._named_ids:
            self._named_ids.add(pid)
            yield {"ph": "M", "name": "process_name", "args": {"name": name}, "pid": pid}

    def _name_thread(self, track: _Track, name: str) -> Iterator[Event]:
        """Yield the event that names a track, unless the track has a name already."""
        if track.tid not in self._named_ids:
            self._named_ids.add(track.tid)
            yield {"ph": "M", "name": "thread_name", "args": {"name": name}, **track._asdict()}


def _prefillers_first(file: Path) -> tuple[bool, Path]:
    is_prefiller = file.parent.name.startswith("prefill")
    return not is_prefiller, file


def _read_trace(file: Path) -> dict[str, Any]:
    content = file.read_bytes()
    if file.suffix == ".gz":
        content = gzip.decompress(content)
    trace: dict[str, Any] = json.loads(content)
    return trace


def _is_profiler_bookkeeping(event: Event) -> bool:
    """Return whether the event is torch's label for a process, or belongs to no real process."""
    pid = event.get("pid")
    return event.get("name", "").startswith("process_") or not isinstance(pid, int) or pid < 0


def _start_of(event: Event) -> Event:
    return {"pid": event["pid"], "tid": event["tid"], "ts": event["ts"]}


def _shorten_overlapping_kernels(events: Sequence[Event]) -> None:
    """End each kernel before the next one on its stream, and keep its real length as an argument.

    On Hopper GPUs a kernel may start before the one before it has ended. Perfetto drops a slice
    that overlaps another in that way.
    """
    kernels = [event for event in events if event.get("cat") == "kernel"]
    kernels.sort(key=lambda event: (event["pid"], event["tid"], event["ts"]))
    for kernel, following in itertools.pairwise(kernels):
        same_stream = kernel["pid"] == following["pid"] and kernel["tid"] == following["tid"]
        room = round(following["ts"] - kernel["ts"] - KERNEL_GAP_MICROSECONDS, 3)
        if same_stream and kernel["dur"] > room:
            arguments = kernel.setdefault("args", {})
            arguments["whole duration"] = kernel["dur"]
            kernel["dur"] = max(room, 0)
