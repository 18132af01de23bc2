"""What a check found, and how the findings are printed."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from kvconn.config.urls import without_passwords

# The levels of a finding. Only FAIL changes the exit status.
OK = "ok"
NOTE = "note"
WARN = "warn"
FAIL = "fail"

# A check that takes longer has hung. A first import of vLLM from a slow disk can come close.
CHECK_SECONDS = 120

_LEVEL_WIDTH = 6
_CHECK_WIDTH = 10


class Finding(NamedTuple):
    """One line of the report. The field names are the keys in --json."""

    check: str
    level: str
    text: str
    fix: str = ""
    facts: Mapping[str, Any] = {}  # What a program may want to know, such as a failure's cause.


def from_error(check: str, error: Exception, default_fix: str = "") -> Finding:
    """Show an error as a failure.

    kvconn's errors state the problem in their first sentence, and often the fix after it, which
    then goes on the line for the fix. This is only layout, and nothing is decided by it.
    """
    message = str(error).strip()
    if "\n" in message:  # This is a traceback, or a compiler's output.
        return Finding(check, FAIL, message, default_fix)
    problem, _, own_fix = message.partition(". ")
    return Finding(check, FAIL, problem, own_fix or default_fix)


class Report:
    """The findings so far. Text is printed as it is found, and JSON at the end.

    At the end, `save` is called with the object that --json prints.
    """

    def __init__(self, as_json: bool, save: Callable[[dict[str, Any]], None] | None = None) -> None:
        self._as_json = as_json
        self._save = save
        self._findings: list[Finding] = []

    def add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            redacted = finding._replace(
                text=without_passwords(finding.text), fix=without_passwords(finding.fix)
            )
            self._findings.append(redacted)
            if not self._as_json:
                print(_format(redacted), flush=True)

    def failed(self) -> set[str]:
        """Return the names of the checks that have failed."""
        return {finding.check for finding in self._findings if finding.level == FAIL}

    def fact(self, name: str) -> Any:
        """Return the first fact of this name, or None."""
        for finding in self._findings:
            if name in finding.facts:
                return finding.facts[name]
        return None

    def finish(self) -> int:
        """Print the JSON if it was asked for, and return the exit status."""
        ok = not self.failed()
        outcome = {"ok": ok, "findings": [finding._asdict() for finding in self._findings]}
        if self._as_json:
            print(json.dumps(outcome), flush=True)
        if self._save:
            self._save(outcome)
        return 0 if ok else 1


def _format(finding: Finding) -> str:
    text = finding.text
    if finding.fix:
        text += f"\nFix: {finding.fix}"
    indent = " " * (_LEVEL_WIDTH + _CHECK_WIDTH)
    text = text.replace("\n", "\n" + indent)
    return f"{finding.level:<{_LEVEL_WIDTH}}{finding.check:<{_CHECK_WIDTH}}{text}"
