"""Reading a child's log: how far it has come, and why it ended."""

import os
import re
from pathlib import Path

from kvconn.config.urls import without_passwords

TAIL_BYTES = 1 << 20
STAGES = {
    "loading the weights": "Starting to load model|Loading safetensors|Loading weights",
    "compiling": "Dynamo bytecode|for vLLM's torch.compile",
    "capturing graphs": "Capturing CUDA graphs",
}
_PREFIX = re.compile(r"(\(\w+ pid=\d+\) )*((?P<level>[A-Z]+) \d\d-\d\d [\d:]+ \[\S+\] ?)?")
_ERROR = re.compile(r"[\w.]*(Error|Exception|UnsupportedVllm)\b(: .*)?$|.*: error: |kvconn \w+: ")
# These only say that another process failed.
_ECHO = re.compile("initialization failed|EngineDeadError|See root cause")
_HARMLESS = re.compile("No module named 'torchcodec'")  # vLLM prints its traceback and goes on


def stage(log: Path) -> str | None:
    text = _tail(log)
    return next((name for name in reversed(STAGES) if re.search(STAGES[name], text)), None)


def cause(log: Path, start: int = 0) -> str:
    """The last error past byte `start` that is a cause, or else the last line."""
    lines: list[str] = []
    errors, echoed = [], False
    for raw in re.sub(r"\x1b\[[\d;]*m", "", _tail(log, start)).splitlines():
        prefix = _PREFIX.match(raw)
        if prefix and prefix["level"] not in ("WARNING", "DEBUG") and raw[prefix.end() :].strip():
            lines.append(raw[prefix.end() :])
    for index, line in enumerate(lines):
        if _ECHO.search(line):
            echoed = True
        elif _ERROR.match(line) and not _HARMLESS.search(line):
            # pydantic counts its errors first, and names them below.
            errors.append(lines[index : index + (3 if "validation error" in line else 1)])
    if echoed and not errors:
        return "its engine core died with no error of its own; is the host out of memory?"
    chosen = errors[-1] if errors else lines[-1:] or ["it logged no cause"]
    text = " ".join(line.strip() for line in chosen if "errors.pydantic.dev" not in line)
    text = without_passwords(text.partition(" [type=")[0])[:1000]
    return "".join(c if c.isprintable() else "?" for c in text)


def _tail(log: Path, start: int = 0) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, start))
            return file.read().decode(errors="replace")
    except OSError:
        return ""
