"""The default benchmark: whole hand-offs, their parts, the store, the limits and NIXL."""

import importlib.util
import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from kvconn.cli.bench import report
from kvconn.cli.bench.baselines import NixlSide
from kvconn.cli.bench.client.network import Network, shaped_network
from kvconn.cli.bench.given_store import measure_given_store, read_stores
from kvconn.cli.bench.report import (
    ENCRYPTED_TCP,
    MIB,
    NIXL_TRANSPORT,
    PINNED_STORE,
    Output,
    SweepRow,
    to_gbps,
    to_ms,
)
from kvconn.cli.bench.sample import SOURCE_SEED, Sample, Timing, quick_runs
from kvconn.cli.bench.shapes import CONVERSIONS, SHAPES
from kvconn.cli.bench.sides import BenchDecoder, BenchPair, BenchPrefiller, KernelTimes, RingTimes
from kvconn.cli.bench.store import LOOKUP_ENTRIES, measure_store
from kvconn.cli.bench.targets import SHAPE, SLOW_LINK, with_targets
from kvconn.cli.child import Child, ChildError
from kvconn.config.options import STORE, Options

DEFAULT_TOKENS = {"cuda": 4096, "cpu": 512}
PLOT_TOKENS = {"cuda": 16384, "cpu": 1024}
PLOT_SHAPES = ("llama-8b", "llama-8b-block-outer")
MIN_PLOT_TOKENS = 64
MAX_PLOT_POINTS = 11

CONNECT_SECONDS = 0.3
IDLE_SECONDS = 0.02  # This is long enough for a core to sleep and lose its caches.
MAX_LIMIT_BYTES = 512 << 20  # A link is no faster for more bytes than these.
MAX_NCCL_RUNS = 5
MAX_NIXL_TCP_RUNS = 3
MAX_SLOW_LINK_RUNS = 7

# Each way in which NIXL reads by itself, and the back ends of kvconn that it is compared with.
NIXL_PEERS = {"nixl": ("shm", "shm-ring", NIXL_TRANSPORT), "nixl-tcp": ("tcp",)}


@dataclass(frozen=True)
class Sweep:
    """The flags of one run. None stands for a flag that was not given."""

    shapes: Sequence[str] | None
    backends: Sequence[str] | None
    device: str
    tokens: int | None
    repeat: int
    plot: Path | None
    encrypt: bool = False
    stores: Sequence[str] = ()  # The URLs of the user's own stores.

    def run(self, output: Output) -> int:
        """Measure and print. Return 1 if kvconn moved a wrong byte, whatever NIXL did."""
        if self.device != "cuda" and "nccl" in (self.backends or ()):
            raise ValueError("the nccl transport needs a GPU")
        if self.encrypt and "tcp" not in self._backends(first_case=True):
            raise ValueError("--encrypt times the tcp transport; add --backend tcp")
        if self.plot:
            report.check_plot(self.plot)
        stores = read_stores(self.stores)

        with self._start_pair() as pair:
            ours = list(self._measure_kvconn(pair, stores, output))
            hardware = pair.decoder.call("hardware")
        if self.encrypt:
            ours += self._measure_slow_link(output)
        rows = with_targets([*ours, *self._measure_nixl(ours, output)])

        names = self._shape_names()
        rows.sort(key=lambda row: (names.index(row.shape), row.tokens))
        output.results(rows, report.sweep_table(rows, hardware))
        if self.plot:
            report.draw_plot(rows, hardware, self.plot)
        return 0 if all(row.exact for row in ours) else 1

    @contextmanager
    def _start_pair(self) -> Iterator[BenchPair]:
        with (
            Child(BenchPrefiller, self.device) as prefiller,
            Child(BenchDecoder, self.device) as decoder,
        ):
            yield BenchPair(prefiller, decoder)

    def _shape_names(self) -> list[str]:
        if self.stores and not self.shapes:
            return [SHAPE]
        default = PLOT_SHAPES if self.plot else SHAPES
        return list(dict.fromkeys(self.shapes or default))

    def _sizes(self) -> list[int]:
        """Return the request sizes in tokens. In a chart, each is four times the one before."""
        if not self.plot:
            return [self.tokens or DEFAULT_TOKENS[self.device]]
        sizes = [self.tokens or PLOT_TOKENS[self.device]]
        while sizes[0] // 4 >= MIN_PLOT_TOKENS and len(sizes) < MAX_PLOT_POINTS:
            sizes.insert(0, sizes[0] // 4)
        return sizes

    def _backends(self, first_case: bool) -> list[str]:
        """Return the transports to measure, and the store if it is to be measured too.

        Unless --backend names them, the slow ones run only on the first shape, and not in a chart.
        With --store, none runs unless it is named.
        """
        if self.backends:
            return list(dict.fromkeys(self.backends))
        if self.stores:
            return []
        if self.plot or not first_case:
            return ["shm"]
        if self.device == "cuda":
            return ["shm", STORE, "tcp", "nccl"]
        return ["shm", STORE, "tcp"]

    def _measure_kvconn(
        self, pair: BenchPair, stores: Sequence[Options], output: Output
    ) -> Iterator[SweepRow]:
        cases = list(itertools.product(self._shape_names(), self._sizes()))
        for number, (name, tokens) in enumerate(cases, 1):
            case = SweepCase(pair, name, tokens, self.device, self.repeat)
            for backend in self._backends(first_case=number == 1):
                output.progress(f"[{number}/{len(cases)}] {name}: {backend}")
                if backend == STORE:
                    yield from case.store()
                elif backend == "tcp":
                    yield from case.tcp(self.encrypt)
                elif backend == "nixl":
                    yield case.nixl()
                elif backend == "nccl":
                    yield case.nccl()
                else:
                    yield case.shm()
                    if self.device == "cuda" and not self.plot:
                        yield from case.shm_parts()
            for options in stores:
                output.progress(f"[{number}/{len(cases)}] {name}: {options.store}")
                yield from case.given_store(options)

    def _measure_slow_link(self, output: Output) -> Iterator[SweepRow]:
        """Time the first shape on a slow link, between processes in the link's own namespace."""
        name = self._shape_names()[0]
        output.progress(f"{name}: {SLOW_LINK.name}")
        with ExitStack() as stack:
            try:
                network = stack.enter_context(shaped_network("do without these rows"))
            except ValueError as error:
                print(f"The rows for {SLOW_LINK.name} are left out: {error}", file=sys.stderr)
                return
            pair = stack.enter_context(self._start_pair())
            case = SweepCase(pair, name, self._sizes()[0], self.device, self.repeat)
            yield from case.slow_link(network)

    def _measure_nixl(self, ours: Sequence[SweepRow], output: Output) -> Iterator[SweepRow]:
        if not importlib.util.find_spec("nixl"):
            output.progress("NIXL is not installed, so there is no peer to compare with.")
            return
        for peer, backends in NIXL_PEERS.items():
            # The first row of each case over a transport is its whole hand-off.
            hand_offs: dict[tuple[str, int], SweepRow] = {}
            for row in ours:
                if row.backend in backends:
                    hand_offs.setdefault((row.shape, row.tokens), row)
            # With --encrypt, tcp is there only as the peer of encrypted tcp.
            if not hand_offs or (self.encrypt and peer == "nixl-tcp"):
                continue
            try:
                yield from self._nixl_rows(list(hand_offs.values()), peer, output)
            except ChildError as error:
                print(f"NIXL failed, and its remaining rows are left out: {error}", file=sys.stderr)

    def _nixl_rows(
        self, hand_offs: Sequence[SweepRow], backend: str, output: Output
    ) -> Iterator[SweepRow]:
        """Yield NIXL's figure for each of kvconn's, against the same limit."""
        over_tcp = backend == "nixl-tcp"
        repeat = min(self.repeat, MAX_NIXL_TCP_RUNS) if over_tcp else self.repeat
        with (
            Child(NixlSide, self.device, over_tcp) as server,
            Child(NixlSide, self.device, over_tcp) as reader,
        ):
            for number, ours in enumerate(hand_offs, 1):
                output.progress(f"[{number}/{len(hand_offs)}] {ours.shape}: {backend}")
                shape = SHAPES[ours.shape]
                tokens = ours.tokens * shape.shrink
                source = server.call("serve", shape, tokens, timeout=120)
                timing: Timing = reader.call("read", shape, tokens, source, repeat, timeout=600)
                yield ours._replace(
                    backend=backend,
                    measure="read",
                    ms=to_ms(timing.seconds),
                    gbps=to_gbps(ours.bytes, timing.seconds),
                    exact=timing.exact,
                    gpu_mib=None,
                    host_mib=None,
                )


class SweepCase:
    """The measurements of kvconn on one shape at one size. The parent's main thread runs them."""

    def __init__(self, pair: BenchPair, name: str, tokens: int, device: str, repeat: int) -> None:
        self._pair = pair
        self._name = name
        self._asked_tokens = tokens
        self._device = device
        self._repeat = repeat
        self._request = pair.prepare(SHAPES[name], tokens)
        self._limit_bytes = min(self._request.nbytes, MAX_LIMIT_BYTES)

    def shm(self) -> SweepRow:
        return self._within_host()

    def shm_parts(self) -> Iterator[SweepRow]:
        """Yield the other figures for shm on a GPU: the kernel, idle cores, and the host ring."""
        decoder = self._pair.decoder
        repeat = self._repeat
        limit = decoder.call("time_contiguous_copy", repeat)
        yield self._row("shm", "kernel", limit, decoder.call("time_kernel", repeat))

        if self._name == "llama-8b":
            for conversion, shape in CONVERSIONS.items():
                times: KernelTimes = decoder.call("time_conversion", shape, repeat)
                yield self._row("shm", conversion, times.limit_seconds, times.kernel, times.nbytes)

        yield self._hand_off("from idle", limit, repeat, pause=IDLE_SECONDS)

        ring: RingTimes = decoder.call("time_ring", repeat)
        slower_copy = max(ring.copy_to_host, ring.copy_from_host)
        yield self._hand_off("hand-off", slower_copy, repeat, map_gpu=False)
        fill = Timing(ring.fill, ring.exact)
        yield self._row("shm-ring", "to host", ring.copy_to_host, fill)
        drain = Timing(ring.drain, ring.exact)
        yield self._row("shm-ring", "from host", ring.copy_from_host, drain)

    def nixl(self) -> SweepRow:
        return self._within_host(backend="nixl")._replace(backend=NIXL_TRANSPORT)

    def _within_host(self, **options: object) -> SweepRow:
        """Time hand-offs that cross no socket, and whose limit is therefore a contiguous copy."""
        limit = self._pair.decoder.call("time_contiguous_copy", self._repeat)
        repeat = quick_runs(self._repeat) if self._device == "cuda" else self._repeat
        return self._hand_off("hand-off", limit, repeat, pause=0, **options)

    def tcp(self, also_encrypted: bool) -> Iterator[SweepRow]:
        seconds = self._pair.time_plain_sockets(self._limit_bytes, self._repeat)
        limit = seconds * self._request.nbytes / self._limit_bytes
        yield self._hand_off("hand-off", limit, self._repeat, backend="tcp")
        if also_encrypted:
            row = self._hand_off("hand-off", limit, self._repeat, backend="tcp", encrypt=True)
            yield row._replace(backend=ENCRYPTED_TCP)

    def slow_link(self, network: Network) -> Iterator[SweepRow]:
        """Yield tcp's figures on SLOW_LINK, in the clear and encrypted."""
        network.use(SLOW_LINK)
        limit = self._request.nbytes * 8 / (network.measure(SLOW_LINK) * 1e9)
        measure = f"{SLOW_LINK.gbit:g} Gbit/s"
        repeat = min(self._repeat, MAX_SLOW_LINK_RUNS)
        options = {"backend": "tcp", "ports": network.prefiller_ports}
        for backend, encrypt in ("tcp", False), (ENCRYPTED_TCP, True):
            before = network.shaped_bytes()
            row = self._hand_off(measure, limit, repeat, pause=0, encrypt=encrypt, **options)
            if network.shaped_bytes() - before < repeat * row.bytes:
                raise ValueError(f"the KV did not cross the link of {measure}; run this again")
            yield row._replace(backend=backend)

    def nccl(self) -> SweepRow:
        repeat = min(self._repeat, MAX_NCCL_RUNS)
        seconds = self._pair.time_plain_nccl(self._limit_bytes, repeat)
        limit = seconds * self._request.nbytes / self._limit_bytes
        return self._hand_off("hand-off", limit, repeat, backend="nccl")

    def store(self) -> Iterator[SweepRow]:
        if self._device == "cuda":
            yield from self._store(PINNED_STORE, lookup_entries=(), store_pin=True)
        yield from self._store(STORE, lookup_entries=LOOKUP_ENTRIES, store_pin=False)

    def given_store(self, options: Options) -> Iterator[SweepRow]:
        source = Sample(SHAPES[self._name], self._asked_tokens, self._device, SOURCE_SEED)
        kind, figures = measure_given_store(source, self._repeat, options)
        for figure in figures:
            assert figure.limit_seconds
            yield self._row(kind, figure.measure, figure.limit_seconds, figure.timing)

    def _store(
        self, backend: str, lookup_entries: Sequence[int], **options: object
    ) -> Iterator[SweepRow]:
        source = Sample(SHAPES[self._name], self._asked_tokens, self._device, SOURCE_SEED)
        for figure in measure_store(source, self._repeat, options, lookup_entries):
            if figure.limit_seconds is None:
                row = self._row(backend, figure.measure, figure.timing.seconds, figure.timing)
                yield row._replace(bytes=0, gbps=0, limit_gbps=0)
            else:
                yield self._row(backend, figure.measure, figure.limit_seconds, figure.timing)

    def _hand_off(
        self, measure: str, limit: float, repeat: int, pause: float = 0, **options: object
    ) -> SweepRow:
        """Time hand-offs from the offer until the prefiller has its blocks back."""
        pair = self._pair
        before = pair.memory_use()
        pair.open(options)

        # The first hand-off makes contact, but the two sides are connected only a moment later.
        exact = pair.warm_up(1)
        pair.collect(1)
        time.sleep(CONNECT_SECONDS)
        warm_ups = 1 + repeat // 6
        exact &= pair.warm_up(warm_ups)
        pair.collect(warm_ups)

        loads = pair.hand_off(repeat, pause)
        seconds = loads.seconds + pair.collect(repeat)
        after = pair.memory_use()
        pair.close()

        row = self._row(loads.backend, measure, limit, Timing(seconds, exact and loads.exact))
        return row._replace(
            gpu_mib=_growth_mib(before.gpu_bytes, after.gpu_bytes),
            host_mib=_growth_mib(before.host_bytes, after.host_bytes),
        )

    def _row(
        self, backend: str, measure: str, limit: float, timing: Timing, nbytes: int | None = None
    ) -> SweepRow:
        """Make a row. `limit` is in seconds, and `nbytes` defaults to the request's."""
        nbytes = nbytes or self._request.nbytes
        return SweepRow(
            shape=self._name,
            backend=backend,
            measure=measure,
            tokens=self._request.tokens,
            bytes=nbytes,
            ms=to_ms(timing.seconds),
            gbps=to_gbps(nbytes, timing.seconds),
            limit_gbps=to_gbps(nbytes, limit),
            exact=timing.exact,
        )


def _growth_mib(before: int, after: int) -> float | None:
    """Return how much a memory figure grew. It is None for GPU memory in a run on the CPU."""
    if not before:
        return None
    return round((after - before) / MIB, 1)
