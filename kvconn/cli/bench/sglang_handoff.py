"""`kvconn bench --sglang handoff`: kvconn against SGLang's own transfer backends, on one host.

No server runs. Every backend moves the same scattered pages between two of SGLang's device pools,
through the sender and the receiver that SGLang's scheduler would use.
"""

import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from kvconn.cache.spec import ceil_div
from kvconn.cli.bench.report import MIB, Output, to_gbps, to_ms, yes_or_no
from kvconn.cli.bench.sample import Timing
from kvconn.cli.bench.sglang_sides import (
    Arrival,
    Backend,
    Request,
    SglangDecoder,
    SglangPrefiller,
    write_model,
)
from kvconn.cli.bench.shapes import SHAPES
from kvconn.cli.bench.sides import describe_hardware
from kvconn.cli.bench.sweep import CONNECT_SECONDS, DEFAULT_TOKENS
from kvconn.cli.bench.targets import TIMES_NIXL
from kvconn.cli.child import Child, ChildError
from kvconn.cli.vllm_process import free_port

# The other shapes have layouts that SGLang lacks. The first of these is the default.
SGLANG_SHAPES = ("llama-8b", "llama-8b-block16", "llama-70b-tp8", "deepseek-v3")
WARM_UP_RUNS = 2
# A slow backend's warm-up ends after a run of this length, and its timed runs after this in all.
ROW_SECONDS = 2
LOG_TAIL_CHARACTERS = 2000

_NIXL_OVER_TCP = {"UCX_TLS": "tcp,cuda_copy,self"}
# After a comma, a label names other settings of the same peer. Which is faster depends on the host.
BACKENDS = {
    "kvconn": Backend("kvconn", {"KVCONN_OPTIONS": "{}"}),
    "kvconn-tcp": Backend("kvconn", {"KVCONN_OPTIONS": json.dumps({"backend": "tcp"})}),
    "mooncake_tcp": Backend("mooncake_tcp", {}),
    "mooncake_tcp, 1 MiB": Backend(
        "mooncake_tcp", {"MC_TCP_ENABLE_CONNECTION_POOL": "1", "MC_TCP_SLICE_SIZE": str(MIB)}
    ),
    "nixl": Backend("nixl", {}),
    "nixl-tcp": Backend("nixl", _NIXL_OVER_TCP),
    "nixl-tcp, 1 MiB": Backend(
        "nixl", _NIXL_OVER_TCP | {"UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}
    ),
}


class Target(NamedTuple):
    """One of kvconn's rows must be `times` as fast as the fastest of a peer's rows."""

    ours: str
    peer: str
    times: int


TARGETS = (
    Target("kvconn", "mooncake_tcp", 1),
    Target("kvconn", "nixl", 1),
    Target("kvconn", "nixl-tcp", TIMES_NIXL),
    Target("kvconn-tcp", "mooncake_tcp", 1),
    Target("kvconn-tcp", "nixl-tcp", TIMES_NIXL),
)


class HandoffRow(NamedTuple):
    shape: str
    backend: str
    tokens: int
    bytes: int
    runs: int
    ms: float
    gbps: float
    exact: bool


class SglangPair(NamedTuple):
    """The parent's handles on an SglangPrefiller and an SglangDecoder."""

    prefiller: Child
    decoder: Child

    def wait_until_idle(self) -> None:
        """Wait for both to start. If one could not, its next call will say so again."""
        for child in self.prefiller, self.decoder:
            with suppress(ChildError):
                child.call("ping")

    def prepare(self, request: Request) -> None:
        bootstrap_port = free_port()
        self.prefiller.begin("prepare", request, bootstrap_port)
        self.decoder.call("prepare", request, bootstrap_port)
        self.prefiller.result()

    def hand_off(self, room: int, chunks: int = 1) -> Timing:
        """Time one request, from the prefiller's first send until the decoder has all of it."""
        self.prefiller.begin("send", room, chunks)
        arrival: Arrival = self.decoder.call("receive", room)
        return Timing(arrival.time - self.prefiller.result(), arrival.exact)


def run(
    shapes: Sequence[str] | None, device: str, tokens: int | None, repeat: int, output: Output
) -> int:
    """Measure and print. Return 1 if kvconn moved a wrong byte, whatever the others did."""
    names = list(dict.fromkeys(shapes or SGLANG_SHAPES[:1]))
    if not set(names) <= set(SGLANG_SHAPES):
        raise ValueError(f"with --sglang handoff, --shape is one of {', '.join(SGLANG_SHAPES)}")
    tokens = tokens or DEFAULT_TOKENS[device]
    cases = list(itertools.product(names, BACKENDS))
    rows = []
    with closing(_pairs_in_turn(device, [BACKENDS[label] for _, label in cases])) as pairs:
        for number, (name, label) in enumerate(cases, 1):
            output.progress(f"[{number}/{len(cases)}] {name}: {label}")
            pair, scope = next(pairs)
            request = Request(SHAPES[name], ceil_div(tokens, SHAPES[name].block_size))
            try:
                with scope:
                    row = _measure(pair, name, label, request, repeat)
            except ChildError as error:
                if label.startswith("kvconn"):
                    raise
                print(f"{label} failed, and its row is left out: {error}", file=sys.stderr)
            else:
                output.progress(f"    {row.ms:.2f} ms")
                rows.append(row)
    output.results(rows, _table(rows, describe_hardware(device)))
    return 0 if all(row.exact for row in rows if row.backend.startswith("kvconn")) else 1


@contextmanager
def start_pair(device: str, backend: Backend) -> Iterator[SglangPair]:
    """Start both sides. A ChildError from within gains the end of what they have printed."""
    with tempfile.TemporaryDirectory(prefix="kvconn-bench-") as name:
        model = Path(name, "model")
        write_model(model)
        log = Path(name, "log")
        log.touch()
        try:
            with (
                Child(SglangPrefiller, model, device, backend, log) as prefiller,
                Child(SglangDecoder, model, device, backend, log) as decoder,
            ):
                yield SglangPair(prefiller, decoder)
        except ChildError as error:
            tail = log.read_text(errors="replace")[-LOG_TAIL_CHARACTERS:]
            raise ChildError(f"{error}\nSGLang's log ends with:\n{tail}") from None


def verdicts(rows: Sequence[HandoffRow]) -> Iterator[str]:
    """Yield a line for each target and shape that has rows of both kvconn and the peer."""
    for target, ours in itertools.product(TARGETS, rows):
        peer_speeds = [
            row.gbps
            for row in rows
            if row.exact and row.shape == ours.shape and row.backend.split(",")[0] == target.peer
        ]
        if ours.backend == target.ours and peer_speeds:
            times = ours.gbps / max(peer_speeds)
            outcome = "met" if ours.exact and times >= target.times else "missed"
            figures = f"{times:.2f} times as fast as {target.peer}; the target is {target.times}"
            yield f"{outcome:<8}{ours.backend}, {ours.shape}: {figures}"


def _pairs_in_turn(
    device: str, backends: Sequence[Backend]
) -> Generator[tuple[SglangPair, ExitStack], None, None]:
    """Yield a new pair for each backend, and the scope that ends its processes.

    No pair serves two rows, since NIXL's threads spin from `prepare` until their process ends. But
    importing SGLang takes far longer than a row, so as many pairs start together as have cores.
    None is yielded until all of those are idle.
    """
    pairs_with_cores = max(len(os.sched_getaffinity(0)) // 2, 1)
    at_once = min(pairs_with_cores, len(BACKENDS))
    for first in range(0, len(backends), at_once):
        with ExitStack() as all_scopes:
            started = []
            for backend in backends[first : first + at_once]:
                scope = all_scopes.enter_context(ExitStack())
                pair = scope.enter_context(start_pair(device, backend))
                started.append((pair, scope))
            for pair, _ in started:
                pair.wait_until_idle()
            yield from started


def _measure(pair: SglangPair, name: str, label: str, request: Request, repeat: int) -> HandoffRow:
    pair.prepare(request)
    rooms = itertools.count(1)
    exact = True
    for _ in range(WARM_UP_RUNS):
        timing = pair.hand_off(next(rooms))
        exact &= timing.exact
        time.sleep(CONNECT_SECONDS)
        if timing.seconds > ROW_SECONDS:
            break

    times: list[float] = []
    while len(times) < repeat and sum(times) < ROW_SECONDS:
        timing = pair.hand_off(next(rooms))
        times.append(timing.seconds)
        exact &= timing.exact
    median = statistics.median(times)
    return HandoffRow(
        shape=name,
        backend=label,
        tokens=request.pages * request.shape.block_size,
        bytes=request.nbytes,
        runs=len(times),
        ms=to_ms(median),
        gbps=to_gbps(request.nbytes, median),
        exact=exact,
    )


def _table(rows: Sequence[HandoffRow], hardware: str) -> str:
    line = "{:<19}{:<21}{:>5}{:>6}{:>10}{:>9}{:>7}".format
    lines = [hardware, "", line("shape", "back end", "MiB", "runs", "ms", "GB/s", "exact")]
    for row in rows:
        figures = (row.bytes // MIB, row.runs, f"{row.ms:.2f}", f"{row.gbps:.2f}")
        lines.append(line(row.shape, row.backend, *figures, yes_or_no(row.exact)))
    return "\n".join([*lines, "", "Targets, against each peer's fastest row:", *verdicts(rows)])
