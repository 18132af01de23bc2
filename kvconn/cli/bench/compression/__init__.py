"""`kvconn bench --compression`: the codec on real KV, alone, over two links and in a store."""

import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kvconn.cli.bench.compression.captured import (
    CapturedDecoder,
    CapturedPrefiller,
    CapturedStore,
    read_kv,
    shape_of,
)
from kvconn.cli.bench.compression.relay import Relay
from kvconn.cli.bench.trial import plain_sockets
from kvconn.cli.child import Child

REQUEST_BYTES = {"cuda": 512 << 20, "cpu": 32 << 20}
LINK_GBITS = {"cuda": 10.0, "cpu": 0.5}
WARM_UPS = 3


class Row(NamedTuple):
    what: str
    measure: str
    bytes: int  # of KV
    ms: float
    gbps: float
    exact: bool
    smaller: float | None = None  # times
    faster: float | None = None  # times, than with compress=false on the same link or store


def run(
    path: str,
    device: str,
    tokens: int | None,
    repeat: int,
    as_json: bool,
    progress: Callable[[str], None],
) -> int:
    kv, gbits = read_kv(path), LINK_GBITS[device]
    tokens = tokens or -(-REQUEST_BYTES[device] // kv[0].nbytes)
    with (
        Child(CapturedPrefiller, device) as prefiller,
        Child(CapturedDecoder, device) as decoder,
        Child(Relay, gbits * 1e9 / 8) as relay,
    ):
        prefiller.call("prepare", shape_of(kv), tokens)
        _, size = decoder.call("prepare", shape_of(kv), tokens)
        for side in prefiller, decoder:
            side.call("fill", path)
        trial = _Trial(prefiller, decoder, size, repeat)
        progress("[1/4] the codec")
        rows = list(trial.codec())
        progress(f"[2/4] tcp at {gbits:g} Gbit/s")
        rows += trial.link(f"{gbits:g} Gbit/s", relay, ["false", "auto"])
        progress("[3/4] tcp on loopback")
        rows += trial.link("loopback", None, ["false", "auto", "true"])
        hardware = decoder.call("hardware")
    progress("[4/4] a folder on tmpfs")
    rows += trial.store(path, tokens, device)
    print(json.dumps([row._asdict() for row in rows]) if as_json else _table(rows, hardware))
    return 0 if all(row.exact for row in rows) else 1


class _Trial:
    def __init__(self, prefiller: Child, decoder: Child, size: int, repeat: int) -> None:
        self._prefiller, self._decoder, self._size, self._repeat = prefiller, decoder, size, repeat

    def codec(self) -> Iterator[Row]:
        for what, entries in ("tcp's chunks", False), ("store entries", True):
            stored, encode, decode, exact = self._decoder.call("codec", entries, self._repeat)
            for measure, seconds in ("gather, encode", encode), ("decode, scatter", decode):
                row = self._row(what, measure, seconds, exact)
                yield row._replace(smaller=round(self._size / stored, 3))

    def link(self, name: str, relay: Child | None, settings: Sequence[str]) -> Iterator[Row]:
        seconds = plain_sockets(self._prefiller, self._decoder, self._size, self._repeat, relay)
        yield self._row(name, "plain sockets", seconds, True)
        rows = [self._row(name, f"compress={s}", *self._hand_off(relay, s)) for s in settings]
        yield from (row._replace(faster=round(rows[0].ms / row.ms, 3)) for row in rows)

    def store(self, path: str, tokens: int, device: str) -> Iterator[Row]:
        settings = "false", "true"
        runs = [CapturedStore(path, tokens, device, s).measure(self._repeat) for s in settings]
        for both in zip(*runs, strict=True):
            for setting, (name, seconds, _, exact) in zip(settings, both, strict=True):
                row = self._row(f"folder, {name}", f"compress={setting}", seconds, exact)
                yield row._replace(faster=round(both[0][1] / seconds, 3))

    def _hand_off(self, relay: Child | None, setting: str) -> tuple[float, bool]:
        """The median seconds from offer to release, and exactness."""
        prefiller, decoder = self._prefiller, self._decoder
        for side in prefiller, decoder:
            side.call("open", {"backend": "tcp", "compress": setting})
        decoder.call("detour", relay and relay.call("open", prefiller.call("port")))
        exact = decoder.call("check", prefiller.call("offer", WARM_UPS, 0)[0])
        tickets, offering = prefiller.call("offer", self._repeat, 0)
        _, loading, right = decoder.call("load", tickets, 0)
        for side in decoder, prefiller:
            side.call("close")
        return statistics.median(offering) + statistics.median(loading), exact and right

    def _row(self, what: str, measure: str, seconds: float, exact: bool) -> Row:
        speed = round(seconds * 1e3, 4), round(self._size / seconds / 1e9, 4)
        return Row(what, measure, self._size, *speed, exact)


def _table(rows: Sequence[Row], hardware: str) -> str:
    line = "{:<15}{:<17}{:>6}{:>10}{:>10}{:>7}{:>9}{:>8}".format
    lines = [hardware, "", line("", "measure", "MiB", "ms", "GB/s", "exact", "smaller", "faster")]
    for row in rows:
        figures = f"{row.bytes / 2**20:.0f}", f"{row.ms:.3f}", f"{row.gbps:.3f}"
        times = (f"{value:.2f}x" if value else "" for value in (row.smaller, row.faster))
        lines.append(line(*row[:2], *figures, "yes" if row.exact else "NO", *times).rstrip())
    return "\n".join(lines)
