"""Checks run in a child, since a broken driver or library can crash or hang its process."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping

from kvconn.cli.child import Child, ChildError
from kvconn.cli.doctor.findings import FAIL, Finding
from kvconn.cli.doctor.settings import Settings

SECONDS = 120  # a first import of vLLM, from a slow disk
CRASH_FIX = "Mend what it names, or what was printed above; engines would meet the same."

Check = Callable[[Settings], Iterable[Finding]]


class Runner:
    def __init__(self) -> None:
        os.dup2(2, 1)  # libraries print, and standard output is for the findings
        logging.disable(logging.ERROR)  # vLLM logs tracebacks for the extras that it lacks

    def run(self, check: Check, settings: Settings) -> list[Finding]:
        return list(check(settings))


def run_checks(checks: Mapping[str, Check], settings: Settings) -> Iterator[Finding]:
    """One child serves until a check breaks it, as each takes seconds to start."""
    waiting = list(checks)
    while waiting:
        try:
            with Child(Runner) as child:
                while waiting:
                    name = waiting.pop(0)
                    yield from child.call("run", checks[name], settings, timeout=SECONDS)
        except ChildError as error:
            yield Finding(name, FAIL, f"the check did not finish: {str(error).strip()}", CRASH_FIX)
