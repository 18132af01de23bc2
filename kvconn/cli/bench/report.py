"""How the benchmarks print, and the sweep's results as rows, as a table and as a chart."""

import importlib.util
import json
import mmap
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MIB = 1 << 20
PLOT_FORMATS = (".svg", ".png", ".pdf")
PLOTTED_MEASURES = ("hand-off", "load", "read")  # Whole transfers, and not their parts.

# The back end "nixl" is NIXL's own read, so kvconn's transport of that name goes by another.
NIXL_TRANSPORT = "kvconn-nixl"
PINNED_STORE = "store-pin"
ENCRYPTED_TCP = "tcp-tls"

_TABLE_LINE = "{:<22}{:<13}{:<10}{:>6}{:>10}{:>9}{:>9}{:>7}{:>7}{:>9}{:>10}"
_HEADINGS = (
    "shape",
    "back end",
    "measure",
    "MiB",
    "ms",
    "GB/s",
    "limit",
    "share",
    "exact",
    "GPU MiB",
    "host MiB",
)


class Output(NamedTuple):
    """Results go to standard output, and progress to standard error."""

    as_json: bool = False

    def progress(self, text: str) -> None:
        """With --json, progress is shown only to a person at a terminal."""
        if not self.as_json or sys.stderr.isatty():
            print(text, file=sys.stderr, flush=True)

    def results(self, rows: Sequence[NamedTuple], table: str) -> None:
        """Print either the table or the rows. A row's field names are its JSON keys."""
        if self.as_json:
            print(json.dumps([row._asdict() for row in rows]))
        else:
            print(table)


class SweepRow(NamedTuple):
    """One figure of the sweep. A lookup moves no KV, so its bytes and speeds are zero."""

    shape: str
    backend: str
    measure: str
    tokens: int
    bytes: int
    ms: float
    gbps: float
    limit_gbps: float
    exact: bool
    # The memory that both processes gained, from before they connected to after the last run.
    gpu_mib: float | None = None
    host_mib: float | None = None
    # What the row should reach, in words and as a speed. Most rows have no target.
    target: str | None = None
    target_gbps: float | None = None


def to_ms(seconds: float) -> float:
    return round(seconds * 1e3, 4)


def to_gbps(nbytes: int, seconds: float, digits: int = 3) -> float:
    return round(nbytes / seconds / 1e9, digits)


def resident_bytes(pid: int) -> int:
    """Return the host memory of a process, as the benchmarks report it."""
    pages = Path(f"/proc/{pid}/statm").read_text().split()[1]
    return int(pages) * mmap.PAGESIZE


def cpu_seconds(pid: int) -> float:
    """Return the CPU time that a process has used so far."""
    # The fields are counted from the end of the command's name, which may hold spaces.
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks = int(fields[11])
    system_ticks = int(fields[12])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")


def yes_or_no(exact: bool) -> str:
    return "yes" if exact else "NO"


def sweep_table(rows: Sequence[SweepRow], hardware: str) -> str:
    lines = [hardware, "", _TABLE_LINE.format(*_HEADINGS)]
    for row in rows:
        lines.append(_TABLE_LINE.format(*_cells(row)).rstrip())
    verdicts = [_verdict(row, row.target_gbps) for row in rows if row.target_gbps is not None]
    if verdicts:
        lines += ["", "Targets, which are set for 4,096 tokens on an H100:", *verdicts]
    return "\n".join(lines)


def _verdict(row: SweepRow, target_gbps: float) -> str:
    outcome = "met" if row.exact and row.gbps >= target_gbps else "missed"
    figures = f"{row.gbps:.2f} GB/s, and {row.target} is {target_gbps:.2f}"
    return f"{outcome:<8}{row.backend}, {row.measure}: {figures}"


def _cells(row: SweepRow) -> list[str]:
    cells = [row.shape, row.backend, row.measure]
    ms = f"{row.ms:.3f}"
    if row.bytes:
        share = row.gbps / (row.limit_gbps or 1)
        cells += [f"{row.bytes / MIB:.0f}", ms]
        cells += [f"{row.gbps:.2f}", f"{row.limit_gbps:.2f}", f"{share:.0%}"]
    else:
        cells += ["", ms, "", "", ""]
    cells.append(yes_or_no(row.exact))
    for mib in (row.gpu_mib, row.host_mib):
        cells.append("" if mib is None else f"{mib:.0f}")
    return cells


def check_plot(path: Path) -> None:
    """Refuse a chart that could not be drawn, before minutes are spent on measuring."""
    if path.suffix.lower() not in PLOT_FORMATS:
        raise ValueError(f"--plot takes a file whose name ends in {', '.join(PLOT_FORMATS)}")
    folder_is_writable = path.parent.is_dir() and os.access(path.parent, os.W_OK)
    if path.is_dir() or not folder_is_writable:
        raise ValueError(f"--plot cannot write {str(path)!r}; name a file in a folder that exists")
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib; install kvconn with the extra [plot]")


def draw_plot(rows: Sequence[SweepRow], hardware: str, path: Path) -> None:
    """Draw bandwidth against size, with one panel for each shape."""
    from matplotlib import ticker
    from matplotlib.figure import Figure

    shapes = list(dict.fromkeys(row.shape for row in rows))
    figure = Figure((1.5 + 4 * len(shapes), 4), layout="constrained")
    panels = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
    for shape, panel in zip(shapes, panels, strict=True):
        curves = _curves([row for row in rows if row.shape == shape])
        for curve, gbps_by_mib in curves.items():
            sizes = sorted(gbps_by_mib)
            speeds = [gbps_by_mib[size] for size in sizes]
            panel.plot(sizes, speeds, curve.style, label=curve.label)
        panel.set_xscale("log", base=2)
        panel.set(title=shape, xlabel="MiB in one request", yscale="log")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        panel.grid(alpha=0.3, which="both")
    panels[0].set_ylabel("GB/s")
    panels[-1].legend()
    figure.suptitle(hardware, fontsize="medium")
    save_figure(figure, path)


def save_figure(figure: "Figure", path: Path) -> None:
    from matplotlib import rc_context

    try:
        # An SVG keeps its text as text, and its ids are the same from run to run.
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvconn"}):
            figure.savefig(path, format=path.suffix[1:].lower())
    except OSError as error:
        raise ValueError(f"--plot cannot write {str(path)!r}: {error.strerror}") from None


class _Curve(NamedTuple):
    label: str
    style: str  # A matplotlib format string.


def _curves(rows: Sequence[SweepRow]) -> dict[_Curve, dict[float, float]]:
    """Return the points of each curve, as GB/s by MiB."""
    curves: dict[_Curve, dict[float, float]] = defaultdict(dict)
    for row in rows:
        if row.measure not in PLOTTED_MEASURES:
            continue
        mib = row.bytes / MIB
        if row.backend.startswith("nixl"):
            label = row.backend.replace("nixl", "NIXL").replace("-", " ")
            curves[_Curve(label, "s--")][mib] = row.gbps
        else:
            name = row.backend.removeprefix("kvconn-")
            curves[_Curve(f"kvconn {name}", "o-")][mib] = row.gbps
            curves[_Curve(f"limit of {name}", ":")][mib] = row.limit_gbps
    return curves
