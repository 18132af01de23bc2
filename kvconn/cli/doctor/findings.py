"""What a check found, and how that is printed."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kvconn.config.urls import without_passwords

OK, NOTE, WARN, FAIL = "ok", "note", "warn", "fail"


class Finding(NamedTuple):
    check: str
    level: str
    text: str
    fix: str = ""
    facts: Mapping[str, Any] = {}


def failure(check: str, error: object, fix: str) -> Finding:
    """kvconn's errors often end in a sentence that gives the fix. `fix` is for the others."""
    text, _, own = str(error).strip().partition(". ")
    if "\n" in text + own:  # a traceback, or a compiler's output
        return Finding(check, FAIL, str(error).strip(), fix)
    return Finding(check, FAIL, text, own or fix)


class Report:
    """Text appears as it is found, and JSON at the end."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._findings: list[Finding] = []

    def add(self, findings: Iterable[Finding]) -> None:
        for found in findings:
            text, fix = without_passwords(found.text), without_passwords(found.fix)
            self._findings.append(found._replace(text=text, fix=fix))
            if not self._as_json:
                lines = (text + f"\nFix: {fix}" * bool(fix)).replace("\n", "\n" + " " * 16)
                print(f"{found.level:<6}{found.check:<10}{lines}", flush=True)

    def failed(self) -> set[str]:
        return {found.check for found in self._findings if found.level == FAIL}

    def fact(self, name: str) -> Any:
        return next((found.facts[name] for found in self._findings if name in found.facts), None)

    def finish(self) -> int:
        """The exit status."""
        if self._as_json:
            findings = [found._asdict() for found in self._findings]
            print(json.dumps({"ok": not self.failed(), "findings": findings}), flush=True)
        return int(bool(self.failed()))
