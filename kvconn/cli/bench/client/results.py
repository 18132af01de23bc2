"""The rows that a run gives, the file that keeps them, and their tables."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from kvconn.cli.bench.client import paths
from kvconn.cli.bench.client.settings import SECOND_TURN, STEADY, TOKENS

MIN_LOADED = 0.95  # A decoder may compute a prompt's last token itself.
MIN_ON_LINK = 0.3  # Compression shrinks KV far less than this.


class SetupRow(NamedTuple):
    model: str
    hardware: str
    engines: int
    start_seconds: float
    steady_rate: int
    options: Mapping[str, str]


class LinkRow(NamedTuple):
    model: str
    link: str
    plain_sockets_gbit: float
    shapes: str  # What the rate applies to, or "nothing".


class TimeRow(NamedTuple):
    """The times of like requests on one path. They are medians, unless their name says p99."""

    model: str
    part: str
    link: str
    path: str
    tokens: int
    kv_bytes: int
    first_ms: float
    second_ms: float
    first_p99_ms: float
    second_p99_ms: float
    prefill_ms: float  # As vLLM counts it in the engine that prefilled.
    # The next five are shares, from 0 to 1.
    loaded: float  # Of the KV, which came from a prefiller.
    cached: float  # Of the KV, which the engine that answered had already.
    early: float  # Of the first tokens, which came from a prefiller.
    streamed: float  # Of the KV, which was read before its prefill ended.
    on_link: float  # The bytes that crossed a link with a rate, against those of the KV.
    ways: Mapping[str, int]  # The requests by the proxy's header.
    counters: Mapping[str, float]  # How far kvconn's counters rose in the engine that answered.
    samples_ms: Sequence[Sequence[float]]  # Each request's first and second token.


class ThroughputRow(NamedTuple):
    model: str
    link: str
    path: str
    tokens: int
    tokens_per_s: int
    loaded: float
    streamed: float


class SharingRow(NamedTuple):
    model: str
    link: str
    beside: str
    tokens: int
    prefill_ms: float


class FailureRow(NamedTuple):
    model: str
    failed: str
    error: str


class TargetRow(NamedTuple):
    model: str
    target: str
    link: str
    tokens: int
    measured: float
    bound: float
    unit: str
    verdict: str


Row = SetupRow | LinkRow | TimeRow | ThroughputRow | SharingRow | FailureRow | TargetRow
_KINDS = (SetupRow, LinkRow, TimeRow, ThroughputRow, SharingRow, FailureRow, TargetRow)
R = TypeVar("R", bound=Row)


def of_kind(rows: Iterable[Row], kind: type[R]) -> list[R]:
    return [row for row in rows if isinstance(row, kind)]


def flaw(row: TimeRow | ThroughputRow) -> str:
    """Say why a row's figures are not those of its path, or return ""."""
    is_second_turn = isinstance(row, TimeRow) and row.part == SECOND_TURN
    if not paths.hands_off(row.path) or is_second_turn:
        return ""
    if row.loaded < MIN_LOADED:
        return f"only {row.loaded:.0%} of the KV was loaded"
    if isinstance(row, TimeRow) and row.link.endswith("bit/s") and row.on_link < MIN_ON_LINK:
        return "the KV did not cross the slow link"
    return ""


def are_sound(rows: Sequence[Row]) -> bool:
    """Tell whether nothing failed, and every path did what its name says."""
    measured = [row for row in rows if isinstance(row, TimeRow | ThroughputRow)]
    return not of_kind(rows, FailureRow) and not any(map(flaw, measured))


def save(rows: Sequence[Row], path: Path) -> None:
    """Replace the file in one step, so that a run that is cut off leaves a whole list."""
    lines = ",\n".join(json.dumps(row._asdict()) for row in rows)
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(f"[\n{lines}\n]\n")
        partial.replace(path)
    except OSError as error:
        raise ValueError(f"--save cannot write {str(path)!r}: {error.strerror}") from None


def load(path: Path) -> list[Row]:
    """Read what `save` wrote or --json printed. Targets are left out, to be judged again."""
    kinds = {frozenset(kind._fields): kind for kind in _KINDS}
    try:
        rows = [kinds[frozenset(row)](**row) for row in json.loads(path.read_text())]
    except OSError as error:
        raise ValueError(f"--load cannot read {str(path)!r}: {error.strerror}") from None
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{str(path)!r} is not a file of `kvconn bench --client`") from None
    return [row for row in rows if not isinstance(row, TargetRow)]


_TIME_LINE = "{:<16}{:<20}{:>7}{:>9}{:>9}{:>9}{:>9}{:>9}{:>8}{:>7}{:>7}{:>10}{:>9}  {}"
_TIME_HEADINGS = _TIME_LINE.format(
    *("link", "path", "tokens", "first", "p99", "second", "p99", "prefill"),
    *("loaded", "cached", "early", "streamed", "on link", "ways"),
)
_PART_TITLES = {
    TOKENS: "One request at a time, in ms",
    SECOND_TURN: "A conversation's second turn, in ms",
    STEADY: "A steady arrival rate, in ms",
}


def line(row: Row) -> str:
    match row:
        case SetupRow():
            started = f"{row.engines} engines started in {row.start_seconds:.0f} s"
            return f"{row.model} on {row.hardware}; {started}"
        case LinkRow():
            speed = f"plain sockets move {row.plain_sockets_gbit:.3g} Gbit/s"
            return f"{row.link:<16}{speed}; the link slows {row.shapes}"
        case TimeRow():
            return _time_line(row)
        case ThroughputRow():
            shares = f"{row.loaded:.0%} loaded, {row.streamed:.0%} streamed"
            return f"{row.link:<16}{row.path:<20}{row.tokens_per_s:>9,} tokens/s; {shares}"
        case SharingRow():
            prefill = f"{row.tokens:,} tokens take {row.prefill_ms:.1f} ms"
            return f"{row.link:<16}{prefill} beside {row.beside}"
        case FailureRow():
            return f"FAILED: {row.failed}: {row.error}"
        case TargetRow():
            figures = f"{row.measured:>9.1f}{row.bound:>9.1f} {row.unit:<3}"
            return f"{row.target:<31}{row.link:<16}{row.tokens:>7}{figures} {row.verdict}"


def _time_line(row: TimeRow) -> str:
    times = (row.first_ms, row.first_p99_ms, row.second_ms, row.second_p99_ms, row.prefill_ms)
    shares = (row.loaded, row.cached, row.early, row.streamed, row.on_link)
    notes = [f"{requests} {way}" for way, requests in row.ways.items()]
    if flaw(row):
        notes.append(f"VOID: {flaw(row)}")
    cells = [f"{ms:.1f}" for ms in times] + [f"{share:.0%}" for share in shares]
    return _TIME_LINE.format(row.link, row.path, row.tokens, *cells, ", ".join(notes)).rstrip()


def tables(rows: Sequence[Row]) -> str:
    """Return the tables of each model in turn, with its targets last."""
    blocks = []
    for model in dict.fromkeys(row.model for row in rows):
        own = [row for row in rows if row.model == model]
        for headings, members in _sections(own):
            if members:
                blocks.append("\n".join([*headings, *map(line, members)]))
    return "\n\n".join(blocks)


def _sections(rows: Sequence[Row]) -> Iterable[tuple[list[str], Sequence[Row]]]:
    yield [], [*of_kind(rows, SetupRow), *of_kind(rows, LinkRow)]
    for part, title in _PART_TITLES.items():
        yield [title, _TIME_HEADINGS], [row for row in of_kind(rows, TimeRow) if row.part == part]
    yield ["Prefill throughput"], of_kind(rows, ThroughputRow)
    yield ["A plain engine's prefill on a shared GPU"], of_kind(rows, SharingRow)
    yield [], of_kind(rows, FailureRow)
    headings = f"{'target':<31}{'link':<16}{'tokens':>7}{'measured':>9}{'bound':>9}"
    yield [headings], of_kind(rows, TargetRow)
