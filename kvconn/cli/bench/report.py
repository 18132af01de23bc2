"""The benchmark's results, as rows and as a table."""

from collections.abc import Sequence
from typing import NamedTuple

HEADINGS = "shape|back end|measure|MiB|ms|GB/s|limit|share|exact|GPU MiB|host MiB"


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
    # What the two processes together took on, from before they connected to after the last run.
    gpu_mib: float | None = None
    host_mib: float | None = None


def table(rows: Sequence[Row], hardware: str) -> str:
    line = "{:<22}{:<10}{:<10}{:>6}{:>10}{:>9}{:>9}{:>7}{:>7}{:>9}{:>10}".format
    lines = [hardware, "", line(*HEADINGS.split("|"))]
    for row in rows:
        figures = f"{row.bytes / 2**20:.0f}", f"{row.ms:.3f}", f"{row.gbps:.2f}"
        limit = f"{row.limit_gbps:.2f}", f"{row.gbps / (row.limit_gbps or 1):.0%}"
        if not row.bytes:  # a lookup
            figures, limit = ("", figures[1], ""), ("", "")
        memory = ("" if mib is None else f"{mib:.0f}" for mib in (row.gpu_mib, row.host_mib))
        exact = "yes" if row.exact else "NO"
        lines.append(line(*row[:3], *figures, *limit, exact, *memory).rstrip())
    return "\n".join(lines)
