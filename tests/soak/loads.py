"""How each call's loads ended, by its decoder's log."""

import re

_RESULT = re.compile(r"kvconn: Result\(request_id='cmpl-(\w+)-[^']*', error=(None)?")


def outcomes(engine):
    """Return the ids of the calls with a load that succeeded, and of those with one that failed."""
    found = _RESULT.findall(engine.log.read_text(errors="replace"))
    return {call for call, good in found if good}, {call for call, good in found if not good}
