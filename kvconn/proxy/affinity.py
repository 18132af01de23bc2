"""Which prefixes a prefiller was sent lately. It is a guess at its cache, with no tokenizer."""

from collections import OrderedDict
from collections.abc import Hashable

SMALLEST_STEP = 64
MAX_BYTES = 1 << 20
MAX_MARKS = 1 << 15
LEAST_SHARE = 0.25  # below this, such as a short system prompt, spreading the work is worth more

Marks = list[tuple[int, float]]  # a prefix's hash, and its share of the prompt


def marks(scope: Hashable, prompt: bytes) -> Marks:
    """Each prefix is an eighth longer than the last, so that a long prompt has few."""
    found, chain, start, size = [], hash(scope), 0, min(len(prompt), MAX_BYTES)
    while (stop := start + max(SMALLEST_STEP, start // 8)) <= size:
        chain, start = hash((chain, prompt[start:stop])), stop
        found.append((chain, stop / size))
    return found


class Seen:
    def __init__(self) -> None:
        self._hashes: OrderedDict[int, None] = OrderedDict()

    def share(self, prompt: Marks) -> float:
        for mark, share in reversed(prompt):
            if share < LEAST_SHARE:
                break
            if mark in self._hashes:
                return share
        return 0

    def add(self, prompt: Marks) -> None:
        for mark, _ in prompt:
            self._hashes[mark] = None
            self._hashes.move_to_end(mark)
        while len(self._hashes) > MAX_MARKS:
            self._hashes.popitem(last=False)
