"""Quoting a child's log to the user: how far its start has come, and why it ended.

This module matches the text of log lines, because vLLM offers nothing else. It answers no HTTP
request until it has started, it exits with status 1 whatever went wrong, and the real error is
often a traceback that another of its processes printed.

So nothing here may decide anything. The supervisor learns that a child is ready from /health, and
that it has ended from the kernel. If vLLM rewords a line, the user only gets a vaguer message,
which still names the log.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from kvconn.config.urls import without_passwords

TAIL_BYTES = 1 << 20
MAX_ERROR_CHARACTERS = 1000

# The stages of a start, in order, each with what vLLM logs when it gets there.
STAGES = {
    "loading the weights": "Starting to load model|Loading safetensors|Loading weights",
    "compiling": "Dynamo bytecode|for vLLM's torch.compile",
    "capturing graphs": "Capturing CUDA graphs",
}

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# As in "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] ". Either half may be missing.
_LINE_PREFIX = re.compile(r"(\(\w+ pid=\d+\) )*((?P<level>[A-Z]+) \d\d-\d\d [\d:]+ \[\S+\] ?)?")
_ERROR = re.compile(
    r"[\w.]*(Error|Exception|UnsupportedVllm)\b(: .*)?$"  # The last line of a traceback.
    r"|.*: error: "  # argparse's complaint.
    r"|kvconn \w+: "  # An error of the kvconn command, which runs the proxy.
)
# These errors only say that another of the engine's processes has failed.
_SECONDARY_ERROR = re.compile("initialization failed|EngineDeadError|See root cause")
# vLLM prints a traceback for this one, and goes on.
_HARMLESS_ERROR = re.compile("No module named 'torchcodec'")
_PYDANTIC_ERROR_LINES = 3  # pydantic counts its errors in one line, and names the first below it.


def startup_stage(log: Path, start: int = 0) -> str | None:
    """Return the last of STAGES that the log shows past byte `start`, if any."""
    text = _read_tail(log, start)
    for stage in reversed(STAGES):
        if re.search(STAGES[stage], text):
            return stage
    return None


def last_error(log: Path, start: int = 0) -> str:
    """Return the error past byte `start` that best explains an exit, or else the last line."""
    lines = _message_lines(_read_tail(log, start))
    error_lines: list[str] = []
    saw_secondary_error = False
    for index, line in enumerate(lines):
        if _SECONDARY_ERROR.search(line):
            saw_secondary_error = True
        elif _ERROR.match(line) and not _HARMLESS_ERROR.search(line):
            length = _PYDANTIC_ERROR_LINES if "validation error" in line else 1
            error_lines = lines[index : index + length]

    if error_lines:
        return _as_one_line(error_lines)
    if saw_secondary_error:
        return "its engine core died with no error of its own; is the host out of memory?"
    if lines:
        return _as_one_line(lines[-1:])
    return "it logged no cause"


def size(log: Path) -> int:
    try:
        return log.stat().st_size
    except OSError:
        return 0


def _message_lines(text: str) -> list[str]:
    """Return the lines that could report an error, without their colours and prefixes."""
    messages = []
    for line in _COLOUR.sub("", text).splitlines():
        prefix = _LINE_PREFIX.match(line)
        if prefix is None or prefix["level"] in ("WARNING", "DEBUG"):
            continue
        message = line[prefix.end() :]
        if message.strip():
            messages.append(message)
    return messages


def _as_one_line(lines: Sequence[str]) -> str:
    """Join the lines into a short one that is safe to print, without pydantic's link and input."""
    text = " ".join(line.strip() for line in lines if "errors.pydantic.dev" not in line)
    text, _, _ = text.partition(" [type=")
    text = without_passwords(text)[:MAX_ERROR_CHARACTERS]
    return "".join(character if character.isprintable() else "?" for character in text)


def _read_tail(log: Path, start: int = 0) -> str:
    try:
        with log.open("rb") as file:
            end = file.seek(0, os.SEEK_END)
            file.seek(max(end - TAIL_BYTES, start))
            return file.read().decode(errors="replace")
    except OSError:
        return ""
