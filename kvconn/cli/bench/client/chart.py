"""The chart of what a client sees: bars for the first and the second token, by prompt size."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kvconn.cli.bench.client import paths
from kvconn.cli.bench.client.results import Row, SetupRow, TimeRow, flaw, of_kind
from kvconn.cli.bench.client.settings import SHM, TOKENS
from kvconn.cli.bench.report import save_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = {paths.PLAIN: "#5f6b76", paths.NIXL: "#d9822b", paths.AT_ONCE: "#1f6fc4"}
SECOND_TOKEN_OPACITY = 0.3
MODEL_NAMES = {"llama": "Llama-3-8B", "deepseek": "DeepSeek-V2-Lite"}


class _Bar(NamedTuple):
    path: str
    link: str

    @property
    def label(self) -> str:
        if self.path == paths.PLAIN:
            return "One plain engine"
        if self.path == paths.NIXL:
            return "NixlConnector, one host"
        return "kvconn, one host" if self.link == SHM.name else f"kvconn, {self.link}"


def draw(rows: Sequence[Row], path: Path) -> None:
    """Draw the first model of `rows`, with one panel for each size."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    times = [row for row in of_kind(rows, TimeRow) if row.part == TOKENS and not flaw(row)]
    if not times:
        raise ValueError("--plot needs the rows of --part tokens")
    model = times[0].model
    by_size = _bars_by_size([row for row in times if row.model == model])
    bars = list(dict.fromkeys(bar for panel in by_size.values() for bar in panel))
    bars.sort(key=lambda bar: list(COLOURS).index(bar.path))

    figure = Figure((2 + 2.9 * len(by_size), 1.5 + 0.36 * len(bars)), layout="constrained")
    panels = figure.subplots(1, len(by_size), sharey=True, squeeze=False)[0]
    for tokens, panel in zip(sorted(by_size), panels, strict=True):
        panel.set_title(f"A prompt of {tokens:,} tokens", fontsize="medium", loc="left")
        _draw_panel(panel, bars, by_size[tokens])
    panels[0].set_yticks(range(len(bars)), [bar.label for bar in bars])
    panels[0].invert_yaxis()

    grey = COLOURS[paths.PLAIN]
    legend = [
        Patch(color=grey, label="First token"),
        Patch(color=grey, alpha=SECOND_TOKEN_OPACITY, linewidth=0, label="Second token"),
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=2, frameon=False)
    title = f"Milliseconds to the first / second token: {MODEL_NAMES.get(model, model)}'s shape"
    for setup in of_kind(rows, SetupRow)[:1]:
        title += f" on {setup.hardware.partition(',')[0]}"
    figure.suptitle(title, fontsize="large")
    save_figure(figure, path)


def _bars_by_size(rows: Sequence[TimeRow]) -> dict[int, dict[_Bar, TimeRow]]:
    """The plain engine was timed beside every link, and its bar shows the first of those rows."""
    by_size: dict[int, dict[_Bar, TimeRow]] = {}
    for row in rows:
        if row.path in COLOURS:
            bar = _Bar(row.path, "" if row.path == paths.PLAIN else row.link)
            by_size.setdefault(row.tokens, {}).setdefault(bar, row)
    return by_size


def _draw_panel(panel: "Axes", bars: Sequence[_Bar], rows: Mapping[_Bar, TimeRow]) -> None:
    for place, bar in enumerate(bars):
        row = rows.get(bar)
        if not row:
            continue
        colour = COLOURS[bar.path]
        panel.barh(place, row.first_ms, 0.68, color=colour)
        whole = panel.barh(place, row.second_ms, 0.68, color=colour, alpha=SECOND_TOKEN_OPACITY)
        figures = f"{row.first_ms:,.0f} / {row.second_ms:,.0f}"
        panel.bar_label(whole, [figures], padding=4, fontsize="small")
        if bar.path == paths.PLAIN:
            panel.axvline(row.first_ms, color="black", linewidth=0.8, linestyle=":")
    longest = max(row.second_ms for row in rows.values())
    panel.set(xlim=(0, 1.5 * longest), xticks=[])  # The labels need the room, and give the scale.
    panel.tick_params(left=False)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
