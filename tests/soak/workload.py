"""The requests of a seed, and the fault that each one brings."""

import random
from dataclasses import dataclass

from tests.helpers.models import random_prompt
from tests.soak import faults
from tests.soak.engines import BLOCK, LONGEST

MAX_OUTPUT = 32
MAX_PROMPT = LONGEST - MAX_OUTPUT
PREFIXES = 6


@dataclass
class Request:
    prompt: list
    tokens: int
    rng: random.Random


def make_request(name, seed):
    rng = random.Random(f"{seed} {name}")
    blocks = rng.choice([1, 2, 2, 3, 4, 4, 6, 8, 12, 20])
    # Near a block's end, the output needs another block, and that is what preempts.
    length = blocks * BLOCK - rng.choice([rng.randint(-2, 8), rng.randrange(BLOCK)])
    length = min(length, MAX_PROMPT)
    shared = rng.choice([0, 0, 0, rng.randint(0, length), rng.randint(0, length), length])
    prefix = random_prompt(MAX_PROMPT, f"{seed} prefix {rng.randrange(PREFIXES)}")[:shared]
    prompt = prefix + random_prompt(length - shared, f"{seed} {name}")
    return Request(prompt, rng.randint(1, MAX_OUTPUT), rng)


def plan(settings):
    """Return each request's fault. With enough requests, every kind comes at least once."""
    count = settings.requests
    rng = random.Random(settings.seed)
    found = [faults.none] * count
    kills = settings.spares or max(2, count // 400)
    placed = [(faults.kill_prefiller, faults.kill_decoder)[i % 2] for i in range(kills)]
    # Early enough that traffic meets the replacement, and evenly, so that none waits for another.
    for i, fault in enumerate(placed):
        found[count * (2 * i + 1) // (2 * kills + 2)] = fault
    rates = faults.EVERY
    if settings.backend != "store":
        rates = rates | faults.EVERY_AT_ONCE
    if settings.backend in ("auto", "shm", "tcp") and settings.model != "gemma3_text":
        rates = rates | faults.EVERY_WITH_VISITORS
    others = [f for f, every in rates.items() for _ in range(max(1, count // every))]
    free = [i for i, fault in enumerate(found) if fault is faults.none]
    for i, fault in zip(rng.sample(free, len(free)), others, strict=False):
        found[i] = fault
    return found
