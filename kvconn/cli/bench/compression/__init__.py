"""`kvconn bench --compression`: the codec on real KV, alone, over two links and in a store.

Random bytes do not compress, so this benchmark fills its caches from a file of a model's own KV.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvconn.cache.spec import ceil_div
from kvconn.cli.bench.compression.captured import (
    CapturedDecoder,
    CapturedPrefiller,
    CodecRun,
    fill_request,
    read_kv,
    shape_of,
)
from kvconn.cli.bench.relay import Relay
from kvconn.cli.bench.report import MIB, Output, to_gbps, to_ms, yes_or_no
from kvconn.cli.bench.sample import SOURCE_SEED, Sample, Timing
from kvconn.cli.bench.sides import BenchPair
from kvconn.cli.bench.store import StoreFigure, measure_store
from kvconn.cli.child import Child

REQUEST_BYTES = {"cuda": 512 * MIB, "cpu": 32 * MIB}
SLOW_LINK_GBITS = {"cuda": 10.0, "cpu": 0.5}
WARM_UP_HAND_OFFS = 3


class CompressionRow(NamedTuple):
    what: str
    measure: str
    bytes: int  # Of the KV before compression.
    ms: float
    gbps: float
    exact: bool
    smaller: float | None = None  # The compression ratio.
    faster: float | None = None  # The speed-up over compress=false, on the same link or store.


def run(path: str, device: str, tokens: int | None, repeat: int, output: Output) -> int:
    """Measure and print. Return 1 if a wrong byte arrived."""
    kv = read_kv(path)
    shape = shape_of(kv)
    tokens = tokens or ceil_div(REQUEST_BYTES[device], kv[0].nbytes)
    gbits = SLOW_LINK_GBITS[device]
    with (
        Child(CapturedPrefiller, device) as prefiller,
        Child(CapturedDecoder, device) as decoder,
        Child(Relay, gbits * 1e9 / 8) as relay,
    ):
        pair = BenchPair(prefiller, decoder)
        request = pair.prepare(shape, tokens)
        prefiller.call("fill", path)
        decoder.call("fill", path)
        case = _CompressionCase(pair, request.nbytes, repeat)
        output.progress("[1/4] the codec")
        rows = list(case.codec())
        output.progress(f"[2/4] tcp at {gbits:g} Gbit/s")
        rows += case.link(f"{gbits:g} Gbit/s", relay, ["false", "auto"])
        output.progress("[3/4] tcp on loopback")
        rows += case.link("loopback", None, ["false", "auto", "true"])
        hardware = decoder.call("hardware")

    output.progress("[4/4] a folder on tmpfs")
    source = Sample(shape, tokens, device, SOURCE_SEED)
    fill_request(source, kv)
    rows += case.store(source)
    output.results(rows, _table(rows, hardware))
    return 0 if all(row.exact for row in rows) else 1


class _CompressionCase:
    """The measurements on one request of `nbytes`. The parent's main thread runs them."""

    def __init__(self, pair: BenchPair, nbytes: int, repeat: int) -> None:
        self._pair = pair
        self._nbytes = nbytes
        self._repeat = repeat

    def codec(self) -> Iterator[CompressionRow]:
        yield from self._codec("tcp's chunks", as_entries=False)
        yield from self._codec("store entries", as_entries=True)

    def _codec(self, what: str, as_entries: bool) -> Iterator[CompressionRow]:
        run: CodecRun = self._pair.decoder.call("time_codec", as_entries, self._repeat)
        smaller = round(self._nbytes / run.encoded_bytes, 3)
        encode = self._row(what, "gather, encode", Timing(run.encode_seconds, run.exact))
        yield encode._replace(smaller=smaller)
        decode = self._row(what, "decode, scatter", Timing(run.decode_seconds, run.exact))
        yield decode._replace(smaller=smaller)

    def link(
        self, name: str, relay: Child | None, settings: Sequence[str]
    ) -> Iterator[CompressionRow]:
        """Time hand-offs with each setting of `compress`, and compare them with the first."""
        seconds = self._pair.time_plain_sockets(self._nbytes, self._repeat, relay)
        yield self._row(name, "plain sockets", Timing(seconds, exact=True))
        rows = []
        for setting in settings:
            rows.append(self._row(name, f"compress={setting}", self._hand_off(relay, setting)))
        for row in rows:
            yield row._replace(faster=round(rows[0].ms / row.ms, 3))

    def _hand_off(self, relay: Child | None, setting: str) -> Timing:
        """Time hand-offs over tcp, from the offer to the release."""
        pair = self._pair
        pair.open({"backend": "tcp", "compress": setting})
        relay_port = None
        if relay:
            relay_port = relay.call("open", pair.prefiller.call("tcp_port"))
        pair.decoder.call("dial_through", relay_port)
        exact = pair.warm_up(WARM_UP_HAND_OFFS)
        loads = pair.hand_off(self._repeat)
        pair.close()
        return Timing(loads.seconds, exact and loads.exact)

    def store(self, source: Sample) -> Iterator[CompressionRow]:
        """Time saves and loads in a folder that is not pinned."""
        plain = measure_store(source, self._repeat, {"store_pin": False, "compress": False})
        compressed = measure_store(source, self._repeat, {"store_pin": False, "compress": True})
        for baseline, figure in zip(plain, compressed, strict=True):
            yield self._store_row("false", baseline, baseline)
            yield self._store_row("true", figure, baseline)

    def _store_row(
        self, setting: str, figure: StoreFigure, baseline: StoreFigure
    ) -> CompressionRow:
        row = self._row(f"folder, {figure.measure}", f"compress={setting}", figure.timing)
        return row._replace(faster=round(baseline.timing.seconds / figure.timing.seconds, 3))

    def _row(self, what: str, measure: str, timing: Timing) -> CompressionRow:
        return CompressionRow(
            what=what,
            measure=measure,
            bytes=self._nbytes,
            ms=to_ms(timing.seconds),
            gbps=to_gbps(self._nbytes, timing.seconds, digits=4),
            exact=timing.exact,
        )


def _table(rows: Sequence[CompressionRow], hardware: str) -> str:
    line = "{:<15}{:<17}{:>6}{:>10}{:>10}{:>7}{:>9}{:>8}".format
    lines = [hardware, "", line("", "measure", "MiB", "ms", "GB/s", "exact", "smaller", "faster")]
    for row in rows:
        cells = [row.what, row.measure, f"{row.bytes / MIB:.0f}"]
        cells += [f"{row.ms:.3f}", f"{row.gbps:.3f}", yes_or_no(row.exact)]
        for ratio in (row.smaller, row.faster):
            cells.append(f"{ratio:.2f}x" if ratio else "")
        lines.append(line(*cells).rstrip())
    return "\n".join(lines)
