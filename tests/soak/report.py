"""The table that a soak ends with."""

from collections import Counter

from tests.soak import faults, loads
from tests.soak.calls import HANG_SECONDS
from tests.soak.engines import DECODER, KEPT
from tests.soak.resources import MEMORY_SLACK


def table(soak):
    rows = list(_rows(soak))
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:{width}}  {value}" for name, value in rows)


def _rows(soak):
    gaps = soak.judge.gaps()
    happened = soak.faults()
    seconds = soak.router.seconds.values()
    yield "requests", f"{len(soak.happened)} of {soak.settings.requests} in {soak.seconds:.0f} s"
    worst = f"worst shortfall {max(gaps, default=0):.2g}, limit {soak.judge.tolerance:g}"
    yield "answers judged", f"{len(gaps)} ({worst})"
    for kind in faults.KINDS:
        yield kind.replace("_", " "), happened[kind]
    yield "preemptions", soak.total("preemptions")
    yield "first tokens from prefillers", soak.total("first tokens")
    yield "streamed during prefills", f"{soak.total('streamed') / 1e6:.1f} MB"
    for bug, requests in soak.caught.items():
        yield f"planted: {bug}", f"caught in {requests} requests"
    yield "failures at a limit", soak.total("at limit")
    yield "slowest call", f"{max(map(max, seconds)):.1f} s (limit {HANG_SECONDS} s)"
    yield from _loaded(soak)
    yield "held", f"blocks, descriptors, threads, memory (slack {MEMORY_SLACK:.0%})"
    for engine in soak.engines.at(KEPT):
        held = (found.get(engine, "not measured") for found in (soak.before, soak.after))
        yield f"  {engine.name}", " -> ".join(map(str, held))


def _loaded(soak):
    answered = soak.router.answered
    counts = Counter()
    loaded = set()
    failed = set()
    for engine in soak.engines.all:
        if engine.role == DECODER:
            good, bad = loads.outcomes(engine)
            loaded |= good
            failed |= bad
            counts.update(engine.counts)
    share = len(loaded & answered.keys()) / max(len(answered), 1)
    yield "answers that loaded", f"{share:.1%} ({len(failed)} loads failed)"
    # vLLM may count a load that then fails, so each of those costs its whole prompt here.
    tokens = counts["loaded"] - sum(answered.get(call, 0) for call in failed)
    total = max(counts["prompt"], 1)
    cached = f"{counts['cached'] / total:.1%} were in the decoder's cache"
    yield "prompt tokens loaded", f"{max(tokens, 0) / total:.1%} ({cached})"
