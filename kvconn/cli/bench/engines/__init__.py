"""`kvconn bench --engines`: kvconn and its peers inside real vLLM servers."""

import json
from collections.abc import Callable

from kvconn.cli.bench.engines import handoff, store
from kvconn.cli.bench.engines.site import LLAMA_8B, Site

PARTS = {"handoff": handoff, "store": store}


def run(part: str, repeat: int, as_json: bool, progress: Callable[[str], None]) -> int:
    with Site(LLAMA_8B) as site:
        rows = PARTS[part].measure(site, repeat, progress)
    print(json.dumps([row._asdict() for row in rows]) if as_json else PARTS[part].table(rows))
    return 0
