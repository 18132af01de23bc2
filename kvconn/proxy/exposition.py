"""Merging several engines' pages of Prometheus metrics into one, in the text format.

That format wants all samples of a metric family together, under one TYPE line. Prometheus rejects
a whole page for one malformed line, so each engine's page is checked before any of it is merged.

The samples pass through as text. prometheus_client's parser would make an object of each, which
takes about ten times as long, on the event loop that also relays tokens.
"""

import asyncio
import io
import math
import re
from dataclasses import dataclass, field

MAX_FAMILIES = 1000
MAX_LINES = 100_000
MAX_LINE_BYTES = 16 << 10
# Other tasks get a turn whenever either of these amounts has been parsed.
SLICE_LINES = 200
SLICE_BYTES = 32 << 10

UNTYPED = "untyped"

_METRIC_NAME = r"[a-zA-Z_:][a-zA-Z0-9_:]*+"
_LABEL_NAME = r"[a-zA-Z_][a-zA-Z0-9_]*+"
_LABEL_VALUE = r'"(?:[^"\\]++|\\[\\"n])*+"'
_LABEL = re.compile(rf"({_LABEL_NAME})=({_LABEL_VALUE})")
_SAMPLE = re.compile(
    rf"""
    (?P<name> {_METRIC_NAME} )
    (?: \{{ (?P<labels> (?: {_LABEL_NAME}={_LABEL_VALUE} (?: ,[ ]? | (?=\}}) ) )*+ ) \}} )?
    [ \t]++
    (?P<value>
        (?: [-+]? (?: (?P<number> \d++ (?:\.\d*+)? (?:[eE][-+]?\d++)? ) | Inf ) | NaN )
        (?: [ ] \d{{1,18}} )?  # A timestamp.
    )
    """,
    re.ASCII | re.VERBOSE,
)
_HELP = re.compile(rf"# HELP ({_METRIC_NAME}) ((?:[^\\]++|\\[\\n])*+)")
_TYPE = re.compile(rf"# TYPE ({_METRIC_NAME}) (counter|gauge|histogram|summary|untyped)")
# The samples of a histogram or a summary have its name with one of these after it.
_SUFFIXES = {"histogram": ("_bucket", "_sum", "_count"), "summary": ("_sum", "_count")}


@dataclass
class Family:
    """One metric family: its type, its help text, and the lines of its samples."""

    type: str = UNTYPED
    help: str = ""
    samples: bytearray = field(default_factory=bytearray)

    def header(self, name: str) -> bytes:
        help_line = f"# HELP {name} {self.help}\n" if self.help else ""
        return f"{help_line}# TYPE {name} {self.type}\n".encode()


class Page:
    """Metric families by name. The task that fills the page owns it."""

    def __init__(self) -> None:
        self.families: dict[str, Family] = {}

    @property
    def size(self) -> int:
        """The bytes of the page's text."""
        return sum(map(len, self.parts()))

    def parts(self) -> list[bytes | bytearray]:
        """Return the page's text in pieces, since joining them would double its memory."""
        parts: list[bytes | bytearray] = []
        for name, family in self.families.items():
            if family.samples:
                parts += [family.header(name), family.samples]
        return parts

    def merge(self, other: "Page") -> None:
        """Add another page's samples. A family that has another type there becomes untyped."""
        for name, family in other.families.items():
            own = self.families.setdefault(name, Family(family.type, family.help))
            if own.type != family.type:
                own.type = UNTYPED
            own.samples += family.samples


async def parse(content: bytes, labels: dict[str, str]) -> Page:
    """Read an engine's page, and give every sample these labels, whose values need no escaping.

    This raises ValueError for a page that is malformed or too long. The message holds none of the
    page's text.
    """
    parser = _Parser(labels)
    lines = io.BytesIO(content)
    next_pause = 0
    number = 0
    while line := lines.readline(MAX_LINE_BYTES + 1):
        number += 1
        if number > MAX_LINES or len(parser.page.families) > MAX_FAMILIES:
            raise ValueError(f"its metrics have over {MAX_LINES} lines or {MAX_FAMILIES} names")
        try:
            if len(line) > MAX_LINE_BYTES:
                raise ValueError
            parser.read_line(line.decode().strip())
        except ValueError:
            raise ValueError(f"line {number} of its metrics is malformed or too long") from None
        if number % SLICE_LINES == 0 or lines.tell() >= next_pause:
            next_pause = lines.tell() + SLICE_BYTES
            await asyncio.sleep(0)
    return parser.page


class _Parser:
    """The page that one engine's lines are read into."""

    def __init__(self, labels: dict[str, str]) -> None:
        self.page = Page()
        self._added_names = labels.keys()
        self._added_labels = [f'{name}="{value}"' for name, value in labels.items()]
        self._family_names: dict[str, str] = {}  # For each sample's name that has a suffix.
        self._all_labels: dict[str, str] = {}  # By a sample's own labels, which most samples share.

    def read_line(self, line: str) -> None:
        """Take in one line, or raise ValueError. Other comments than these two are dropped."""
        if line and not line.startswith("#"):
            self._read_sample(line)
        elif match := _HELP.fullmatch(line):
            self._family(match[1]).help = match[2]
        elif match := _TYPE.fullmatch(line):
            name, metric_type = match.groups()
            self._family(name).type = metric_type
            for suffix in _SUFFIXES.get(metric_type, ()):
                self._family_names[name + suffix] = name

    def _read_sample(self, line: str) -> None:
        match = _SAMPLE.fullmatch(line)
        if not match:
            raise ValueError
        if match["number"] and math.isinf(float(match["number"])):
            raise ValueError  # Prometheus rejects a number that is too large for a float.
        name = match["name"]
        own_labels = match["labels"] or ""
        labels = self._all_labels.get(own_labels)
        if labels is None:
            labels = ",".join(self._added_labels + self._own_labels(own_labels))
            self._all_labels[own_labels] = labels
        family = self._family(self._family_names.get(name, name))
        family.samples += f"{name}{{{labels}}} {match['value']}\n".encode()

    def _own_labels(self, text: str) -> list[str]:
        """Return a sample's labels. One that clashes with ours is renamed, as Prometheus does."""
        labels: dict[str, str] = {}
        for name, value in _LABEL.findall(text):
            if name in self._added_names:
                name = f"exported_{name}"
            if name in labels or name == "__name__":
                raise ValueError
            labels[name] = f"{name}={value}"
        return list(labels.values())

    def _family(self, name: str) -> Family:
        if name not in self.page.families:
            self.page.families[name] = Family()
        return self.page.families[name]
