"""Bandwidth against size, as a picture."""

import importlib.util
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from kvconn.cli.bench.report import Row

FORMATS = ".svg", ".png", ".pdf"
WHOLE = "hand-off", "load", "read"  # the measures that are drawn


def check(path: Path) -> None:
    """Before the minutes of measuring."""
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"--plot takes a file whose name ends in {', '.join(FORMATS)}")
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(f"--plot cannot write {str(path)!r}; name a file in a folder that exists")
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib; install kvconn with the extra [plot]")


def draw(rows: Sequence[Row], hardware: str, path: Path) -> None:
    """A panel for each shape."""
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    shapes = list(dict.fromkeys(row.shape for row in rows))
    figure = Figure((1.5 + 4 * len(shapes), 4), layout="constrained")
    panels = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
    for shape, panel in zip(shapes, panels, strict=True):
        for label, points in _lines([row for row in rows if row.shape == shape]).items():
            style = ":" if label.startswith("limit") else "o-" if "kvconn" in label else "s--"
            panel.plot(*zip(*sorted(points.items()), strict=True), style, label=label)
        panel.set_xscale("log", base=2)
        panel.set(title=shape, xlabel="MiB in one request", yscale="log")
        for axis in panel.xaxis, panel.yaxis:
            axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        panel.grid(alpha=0.3, which="both")
    panels[0].set_ylabel("GB/s")
    panels[-1].legend()
    figure.suptitle(hardware, fontsize="medium")
    try:
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvconn"}):
            figure.savefig(path, format=path.suffix[1:].lower())
    except OSError as error:
        raise ValueError(f"--plot cannot write {str(path)!r}: {error.strerror}") from None


def _lines(rows: Sequence[Row]) -> dict[str, dict[float, float]]:
    lines: dict[str, dict[float, float]] = defaultdict(dict)
    for row in (row for row in rows if row.measure in WHOLE):
        if row.backend.startswith("nixl"):
            lines["NIXL" + row.backend[4:].replace("-", " ")][row.bytes / 2**20] = row.gbps
        else:
            lines[f"kvconn {row.backend}"][row.bytes / 2**20] = row.gbps
            lines[f"limit of {row.backend}"][row.bytes / 2**20] = row.limit_gbps
    return lines
