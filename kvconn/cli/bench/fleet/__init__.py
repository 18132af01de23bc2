"""`kvconn bench --fleet`: what hundreds of peers cost an engine, and how loads share a slow link.

The engine that is measured has a process of its own, with a common limit on its file descriptors.
Its peers are real engines too. They are on the CPU, and share a few processes.

    engines.py  The child processes.
    usage.py    Measuring one of them.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from kvconn.cli.bench.fleet.engines import BLOCK_BYTES, Decoders, Offer, Outcome, Prefillers
from kvconn.cli.bench.fleet.usage import Peak, Usage
from kvconn.cli.bench.relay import Relay
from kvconn.cli.bench.report import MIB, Output, to_ms, yes_or_no
from kvconn.cli.child import Child

DESCRIPTORS = 1024
REQUEST_BLOCKS = 4 * MIB // BLOCK_BYTES  # This is enough for a load to use several sockets.
PEERS_PER_PROCESS = 125
LINK_MBITS = 100
SHORT_LOADS = 10

LOAD_METHODS = {"in turn": "load_in_turn", "at once": "load_at_once"}


class Scale(NamedTuple):
    """The size of the benchmark."""

    prefillers: int = 200
    decoders: int = 500
    idle_seconds: float = 60
    long_load_mib: int = 128


class FleetRow(NamedTuple):
    """One stage of a case. A figure that does not apply to the stage is None."""

    case: str
    stage: str
    threads: int | None = None
    descriptors: int | None = None
    host_mib: int | None = None  # Without the KV cache.
    loads: int = 0
    failed: int = 0
    slowest_ms: float | None = None
    exact: bool = True


def run(scale: Scale, device: str, output: Output) -> int:
    """Measure and print. Return 1 if a load failed or a wrong byte arrived."""
    benchmark = _Benchmark(scale, device, output)
    output.progress(f"[1/3] a decoder with {scale.prefillers} prefillers")
    rows = list(benchmark.one_decoder())
    output.progress(f"[2/3] a prefiller with {scale.decoders} decoders")
    rows += benchmark.one_prefiller()
    output.progress(f"[3/3] short loads beside a long one, at {LINK_MBITS} Mbit/s")
    rows += benchmark.slow_link()
    output.results(rows, _table(rows, benchmark.hardware))
    return 0 if all(row.exact and not row.failed for row in rows) else 1


class _Benchmark:
    """The three cases. The parent's main thread runs them, one after another."""

    def __init__(self, scale: Scale, device: str, output: Output) -> None:
        self._scale = scale
        self._device = device
        self._output = output
        self.hardware = ""

    def one_decoder(self) -> Iterator[FleetRow]:
        count = self._scale.prefillers
        with ExitStack() as stack:
            decoder = stack.enter_context(self._measured(Decoders))
            peers = _start_peers(Prefillers, count, stack)
            for child, share in peers.items():
                child.call("open", share)
            cache_bytes = decoder.call("allocate", count)
            self.hardware = decoder.call("hardware")

            def load(method: str) -> list[Outcome]:
                offers = []
                for child in peers:
                    offers += child.call("offer", 1, REQUEST_BLOCKS)
                return decoder.call(method, offers)

            yield from self._stages(f"decoder, {count} peers", decoder, cache_bytes, load)

    def one_prefiller(self) -> Iterator[FleetRow]:
        count = self._scale.decoders
        with ExitStack() as stack:
            prefiller = stack.enter_context(self._measured(Prefillers))
            peers = _start_peers(Decoders, count, stack)
            for child, share in peers.items():
                child.call("allocate", share)
                child.call("open", share)
            prefiller.call("hardware")  # The process has started once it answers.

            def load(method: str) -> list[Outcome]:
                for child, share in peers.items():
                    child.begin(method, prefiller.call("offer", share, REQUEST_BLOCKS))
                outcomes = []
                for child in peers:
                    outcomes += child.result()
                prefiller.call("collect")
                return outcomes

            yield from self._stages(f"prefiller, {count} peers", prefiller, 0, load)

    def slow_link(self) -> Iterator[FleetRow]:
        """Time loads of one block through a paced relay, beside a long load and then alone."""
        long_mib = self._scale.long_load_mib
        blocks = long_mib * MIB // BLOCK_BYTES
        rate = LINK_MBITS * 1e6 / 8
        with (
            Child(Prefillers, self._device, blocks, DESCRIPTORS) as prefiller,
            Child(Decoders, self._device, blocks, DESCRIPTORS) as decoder,
            Child(Relay, rate) as relay,
        ):
            prefiller.call("open", 1)
            decoder.call("allocate", 2)
            decoder.call("open", 1)
            decoder.call("dial_through", relay.call("open", prefiller.call("tcp_port")))
            long: list[Offer] = prefiller.call("offer", 1, blocks)
            shorts: list[Offer] = prefiller.call("offer", SHORT_LOADS + 1, 1)
            # The pauses take half of the long load's time, so every short load meets it.
            pause = long_mib * MIB / rate / 2 / SHORT_LOADS
            long_outcome, *beside = decoder.call("load_beside", long[0], shorts[1:], pause)
            alone = decoder.call("load_in_turn", shorts[:1])
            decoder.call("close")
            prefiller.call("close")
        case = f"{LINK_MBITS} Mbit/s"
        short = f"{BLOCK_BYTES >> 10} KiB"
        yield self._with_loads(FleetRow(case, f"{long_mib} MiB"), [long_outcome])
        yield self._with_loads(FleetRow(case, f"{short} beside it"), beside)
        yield self._with_loads(FleetRow(case, f"{short} alone"), alone)

    def _measured(self, kind: type) -> Child:
        return Child(kind, self._device, REQUEST_BLOCKS, DESCRIPTORS)

    def _stages(
        self, case: str, engine: Child, cache_bytes: int, load: Callable[[str], list[Outcome]]
    ) -> Iterator[FleetRow]:
        """Start the engine, let it meet every peer twice, and leave it idle. Yield each stage."""
        pid = engine.process.pid
        assert pid is not None

        def row(stage: str, usage: Usage) -> FleetRow:
            host_mib = (usage.memory - cache_bytes) // MIB
            return FleetRow(case, stage, usage.threads, usage.descriptors, host_mib)

        yield row("without kvconn", Usage.of(pid))
        engine.call("open", 1)
        yield row("started", Usage.of(pid))
        for stage, method in LOAD_METHODS.items():
            with Peak(pid) as peak:
                outcomes = load(method)
            yield self._with_loads(row(stage, peak.usage), outcomes)
        time.sleep(self._scale.idle_seconds)
        yield row(f"idle for {self._scale.idle_seconds:g} s", Usage.of(pid))
        engine.call("close")

    def _with_loads(self, row: FleetRow, outcomes: Sequence[Outcome]) -> FleetRow:
        errors = [outcome.error for outcome in outcomes if outcome.error]
        if errors:
            self._output.progress(f"{row.case}, {row.stage}: a load failed: {errors[0]}")
        return row._replace(
            loads=len(outcomes),
            failed=len(errors),
            slowest_ms=to_ms(max(outcome.seconds for outcome in outcomes)),
            exact=not any(outcome.wrong for outcome in outcomes),
        )


def _start_peers(kind: type, count: int, stack: ExitStack) -> dict[Child, int]:
    """Start the processes for `count` peers, and return how many each is to hold."""
    shares = {}
    for first in range(0, count, PEERS_PER_PROCESS):
        child = stack.enter_context(Child(kind, "cpu", REQUEST_BLOCKS, None))
        shares[child] = min(PEERS_PER_PROCESS, count - first)
    for child in shares:
        child.call("give_way")
    return shares


def _table(rows: Sequence[FleetRow], hardware: str) -> str:
    line = "{:<22}{:<17}{:>8}{:>13}{:>10}{:>7}{:>8}{:>12}{:>7}".format
    headings = ["threads", "descriptors", "host MiB", "loads", "failed", "slowest ms", "exact"]
    lines = [hardware, "", line("", "", *headings)]
    for row in rows:
        held = (row.threads, row.descriptors, row.host_mib)
        cells = ["" if figure is None else str(figure) for figure in held]
        if row.loads:
            cells += [str(row.loads), str(row.failed), f"{row.slowest_ms:.0f}"]
            cells.append(yes_or_no(row.exact))
        else:
            cells += [""] * 4
        lines.append(line(row.case, row.stage, *cells).rstrip())
    return "\n".join(lines)
