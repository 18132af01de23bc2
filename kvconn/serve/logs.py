"""Reading a child's log: how far it has come, and why it ended."""

import os
import re
from pathlib import Path

from kvconn.locations import without_passwords

TAIL_BYTES = 1 << 20
STAGES = {
    "loading the weights": "Starting to load model|Loading safetensors|Loading weights",
    "compiling": "Dynamo bytecode|for vLLM's torch.compile",
    "capturing graphs": "Capturing CUDA graphs",
}
_PREFIX = re.compile(r"(\(\w+ pid=\d+\) )*((?P<level>[A-Z]+) \d\d-\d\d [\d:]+ \[\S+\] ?)?")
_ERROR = re.compile(r"[\w.]*(Error|Exception|UnsupportedVllm)\b(: .*)?$|.*: error: |kvconn \w+: ")
# These only say that another process failed.
_ECHO = re.compile("initialization failed|EngineDeadError|See root cause|KeyboardInterrupt")


def stage(log: Path) -> str | None:
    text = _tail(log)
    return next((name for name in reversed(STAGES) if re.search(STAGES[name], text)), None)


def cause(log: Path) -> str:
    """The last error that is a cause, or else the last line."""
    lines, errors = [], []
    for raw in re.sub(r"\x1b\[[\d;]*m", "", _tail(log)).splitlines():
        prefix = _PREFIX.match(raw)
        if prefix and prefix["level"] not in ("WARNING", "DEBUG") and raw[prefix.end() :].strip():
            lines.append(raw[prefix.end() :])
    for index, line in enumerate(lines):
        if _ERROR.match(line) and not _ECHO.search(line):
            # pydantic counts its errors first, and names them below.
            errors.append(lines[index : index + (3 if "validation error" in line else 1)])
    chosen = (errors or [lines[-1:] or ["its log is empty"]])[-1]
    text = " ".join(line.strip() for line in chosen if "errors.pydantic.dev" not in line)
    text = without_passwords(text.partition(" [type=")[0])[:1000]
    return "".join(c if c.isprintable() else "?" for c in text)


def _tail(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
            return file.read().decode(errors="replace")
    except OSError:
        return ""
