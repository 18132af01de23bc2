"""One trace out of every engine's, on one clock, with a lane for each request in each engine."""

import gzip
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvconn import tracing

Event = dict[str, Any]
REQUESTS = 1  # the process that holds the lanes


def merge(folder: Path) -> Path:
    """`folder` has a folder of torch's traces for each engine. One is in memory at a time."""
    files = sorted(folder.glob("*/*.pt.trace.json*"), key=_place)
    if not files:
        raise ValueError(f"no engine wrote a trace into {folder}; their logs may say why")
    merged = folder / "merged.json.gz"
    with gzip.open(merged, "wt", compresslevel=3) as output:
        output.write('{"displayTimeUnit":"ms","traceEvents":[\n')
        for index, event in enumerate(_Merge().events(files)):
            output.write(",\n" * bool(index) + json.dumps(event, separators=(",", ":")))
        output.write("\n]}\n")
    return merged


def _place(file: Path) -> tuple[bool, Path]:
    return not file.parent.name.startswith("prefill"), file


def _part_kernels(events: list[Event]) -> None:
    """On Hopper a kernel may start before the last has ended, and Perfetto would drop it."""
    kernels = [event for event in events if event.get("cat") == "kernel"]
    kernels.sort(key=lambda event: (event["pid"], event["tid"], event["ts"]))
    for first, second in itertools.pairwise(kernels):
        room = round(second["ts"] - first["ts"] - 0.002, 3)
        if (first["pid"], first["tid"]) == (second["pid"], second["tid"]) and first["dur"] > room:
            first.setdefault("args", {})["whole duration"], first["dur"] = (
                first["dur"],
                max(room, 0),
            )


class _Merge:
    def __init__(self) -> None:
        self._zero = 0  # in nanoseconds; a float could not hold them from 1970
        self._numbers = itertools.count(REQUESTS + 1)
        self._ids: dict[tuple[Any, ...], int] = defaultdict(lambda: next(self._numbers))
        self._named: set[int] = set()
        self._stages: list[tuple[tracing.RecordedSpan, str]] = []

    def events(self, files: list[Path]) -> Iterator[Event]:
        for file in files:
            try:
                raw = file.read_bytes()
                trace = json.loads(gzip.decompress(raw) if file.suffix == ".gz" else raw)
            except (EOFError, OSError, ValueError) as error:  # its engine died while writing
                yield from self._process((file,), f"{file.parent.name}: unreadable ({error})")
            else:
                yield from self._engine(file, trace)
        yield from self._lanes()

    def _engine(self, file: Path, trace: Event) -> Iterator[Event]:
        base, engine = trace.get("baseTimeNanoseconds", 0), file.parent.name
        rank = file.name.partition(".")[0]
        if not self._zero:
            times = [event["ts"] for event in trace["traceEvents"] if "ts" in event]
            self._zero = base + int(min(times, default=0) * 1e3)
        _part_kernels(trace["traceEvents"])
        for event in trace["traceEvents"]:
            name, pid = event.get("name", ""), event.get("pid")
            if (
                name.startswith("process_") or not isinstance(pid, int) or pid < 0
            ):  # torch's own notes
                continue
            if name.startswith(tracing.RELAYED):
                if event.get("cat") == "user_annotation":
                    yield from self._relayed(engine, tracing.replayed(name))
                continue
            if event["ph"] != "M":
                on_gpu = event.get("cat", "").startswith(("kernel", "gpu_"))
                if on_gpu or event["ph"] == "X":
                    label = f"{engine} {rank}{' GPU' * on_gpu}"
                    yield from self._process((engine, rank, pid), label)
                event["ts"] = round(event["ts"] + (base - self._zero) / 1e3, 3)
            event["pid"] = self._ids[engine, rank, pid]
            if "id" in event:  # of an arrow, which would otherwise end in another engine
                event["id"] = self._ids[file, event.get("cat"), event["id"]]
            yield event

    def _relayed(self, engine: str, past: tracing.RecordedSpan) -> Iterator[Event]:
        if past.call:
            self._stages.append((past, engine))
            return
        yield from self._process((engine,), f"{engine} scheduler")
        place = {"pid": self._ids[engine,], "tid": self._ids[engine, past.thread]}
        yield from self._thread(place, past.thread)
        yield self._slice(past, f"{past.name} {past.request_id}".rstrip()) | place

    def _lanes(self) -> Iterator[Event]:
        yield _note("process_name", {"pid": REQUESTS}, name="requests")
        calls: dict[str, list[tuple[tracing.RecordedSpan, str]]] = defaultdict(list)
        for past, engine in sorted(self._stages, key=lambda stage: stage[0].start):
            calls[past.call].append((past, engine))
        for number, (call, stages) in enumerate(calls.items(), 1):
            leases: list[Event] = []
            for past, engine in stages:
                place = {"pid": REQUESTS, "tid": self._ids["lane", engine, past.request_id]}
                yield from self._thread(place, f"{number:04} {engine} {call}")
                yield (event := self._slice(past, past.name) | place)
                if past.name == "lease":
                    leases.append(event)
                elif past.name == "load" and leases:
                    arrow = {"name": "hand-off", "cat": "kvconn", "id": next(self._numbers)}
                    for end, kind in (leases[0], {"ph": "s"}), (event, {"ph": "f", "bp": "e"}):
                        yield arrow | kind | {key: end[key] for key in ("pid", "tid", "ts")}

    def _slice(self, past: tracing.RecordedSpan, name: str) -> Event:
        start, stop = (past.start - self._zero) // 1000, (past.stop - self._zero) // 1000
        event = {"ph": "X", "cat": "kvconn", "name": name, "ts": start, "dur": stop - start}
        return event | {"args": {"request": past.request_id}}

    def _process(self, key: tuple[Any, ...], name: str) -> Iterator[Event]:
        if (pid := self._ids[key]) not in self._named:
            self._named.add(pid)
            yield _note("process_name", {"pid": pid}, name=name)

    def _thread(self, place: Event, name: str) -> Iterator[Event]:
        if place["tid"] not in self._named:
            self._named.add(place["tid"])
            yield _note("thread_name", place, name=name)


def _note(kind: str, place: Event, **args: str) -> Event:
    return {"ph": "M", "name": kind, "args": args} | place
