"""`kvconn bench`: whole hand-offs, their parts, the limit and NIXL, all in one run."""

import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kvconn.bench.nixl import NixlSide
from kvconn.bench.shapes import SHAPES
from kvconn.bench.sides import Decoder, Prefiller
from kvconn.child import Child, ChildError

WARM_UP_RUNS = 3
CONNECT_SECONDS = 0.3
IDLE_SECONDS = 0.02  # long enough for a core to sleep and lose its caches
HEADINGS = "shape", "back end", "measure", "MiB", "ms", "GB/s", "limit", "share", "exact", "GPU MiB"


class Row(NamedTuple):
    shape: str
    backend: str
    measure: str
    tokens: int
    bytes: int
    ms: float
    gbps: float
    limit_gbps: float
    exact: bool
    gpu_mib: float | None = None  # what both Connectors took of the GPU


def run(names: Sequence[str], device: str, tokens: int | None, repeat: int, as_json: bool) -> int:
    tokens = tokens or (4096 if device == "cuda" else 512)
    names = list(dict.fromkeys(names))

    def progress(text: str) -> None:
        if not as_json or sys.stderr.isatty():
            print(text, file=sys.stderr, flush=True)

    rows: list[Row] = []
    with Child(Prefiller, device) as prefiller, Child(Decoder, device) as decoder:
        for number, name in enumerate(names, 1):
            progress(f"[{number}/{len(names)}] kvconn: {name}")
            rows += _measure(prefiller, decoder, name, tokens, repeat, device == "cuda")
        hardware = decoder.call("hardware")
    exact = all(row.exact for row in rows)
    if importlib.util.find_spec("nixl"):
        try:
            with Child(NixlSide, device) as server, Child(NixlSide, device) as reader:
                for number, name in enumerate(names, 1):
                    progress(f"[{number}/{len(names)}] NIXL: {name}")
                    ours = next(row for row in rows if row.shape == name)
                    rows.append(_measure_nixl(server, reader, ours, tokens, repeat))
        except ChildError as error:
            print(f"NIXL failed, and its remaining rows are left out: {error}", file=sys.stderr)
    else:
        progress("NIXL is not installed, so there is no peer to compare with.")
    rows.sort(key=lambda row: names.index(row.shape))
    print(json.dumps([row._asdict() for row in rows]) if as_json else _table(rows, hardware))
    return 0 if exact else 1


def _measure(
    prefiller: Child, decoder: Child, name: str, tokens: int, repeat: int, gpu: bool
) -> Iterator[Row]:
    prefiller.call("prepare", SHAPES[name], tokens)
    tokens, size = decoder.call("prepare", SHAPES[name], tokens)
    copy = decoder.call("copy_limit", repeat)

    def row(backend: str, measure: str, limit: float, seconds: float, *rest: Any) -> Row:
        speeds = (
            round(seconds * 1e3, 4),
            round(size / seconds / 1e9, 3),
            round(size / limit / 1e9, 3),
        )
        return Row(name, backend, measure, tokens, size, *speeds, *rest)

    def hand_off(measure: str, limit: float, pause: float = 0, **options: Any) -> Row:
        backend, seconds, exact, memory = _hand_off(prefiller, decoder, repeat, options, pause)
        return row(backend, measure, limit, seconds, exact, memory)

    yield hand_off("hand-off", copy)
    if gpu:
        yield hand_off("from idle", copy, IDLE_SECONDS)
        yield row("shm", "kernel", copy, *decoder.call("kernel", repeat))
        (fill, to_host, drain, from_host), exact = decoder.call("legs", repeat)
        yield hand_off("hand-off", max(to_host, from_host), map_gpu=False)
        yield row("shm-ring", "to host", to_host, fill, exact)
        yield row("shm-ring", "from host", from_host, drain, exact)


def _hand_off(
    prefiller: Child, decoder: Child, repeat: int, options: dict[str, Any], pause: float
) -> tuple[str, float, bool, float | None]:
    """The back end, the median seconds from offer to release, exactness, and GPU memory."""
    free = decoder.call("free_memory")
    for side in prefiller, decoder:
        side.call("open", options)
    exact = True
    # First contact, which leaves the two connected a moment later; a warm-up; the timed runs.
    for count, rest in (1, CONNECT_SECONDS), (WARM_UP_RUNS, 0), (repeat, 0):
        tickets, offering = prefiller.call("offer", count, pause)
        backend, loading, right = decoder.call("load", tickets, pause)
        exact &= right
        time.sleep(rest)
    taken = (free - decoder.call("free_memory")) / 2**20 if free else None
    for side in decoder, prefiller:
        side.call("close")
    return backend, statistics.median(offering) + statistics.median(loading), exact, taken


def _measure_nixl(server: Child, reader: Child, ours: Row, tokens: int, repeat: int) -> Row:
    shape = SHAPES[ours.shape]
    peer = server.call("serve", shape, tokens, timeout=120)
    seconds, exact = reader.call("read", shape, tokens, peer, repeat, timeout=600)
    ms, gbps = round(seconds * 1e3, 4), round(ours.bytes / seconds / 1e9, 3)
    return ours._replace(
        backend="nixl", measure="read", ms=ms, gbps=gbps, exact=exact, gpu_mib=None
    )


def _table(rows: Sequence[Row], hardware: str) -> str:
    line = "{:<22}{:<10}{:<10}{:>7}{:>9}{:>9}{:>9}{:>10}{:>7}{:>9}".format
    lines = [hardware, ""]
    lines += [line(*HEADINGS)]
    for row in rows:
        figures = f"{row.bytes / 2**20:.0f}", f"{row.ms:.3f}", f"{row.gbps:.1f}"
        limit = f"{row.limit_gbps:.1f}", f"{row.gbps / row.limit_gbps:.0%}"
        memory = "" if row.gpu_mib is None else f"{row.gpu_mib:.0f}"
        lines.append(
            line(*row[:3], *figures, *limit, "yes" if row.exact else "NO", memory).rstrip()
        )
    return "\n".join(lines)
