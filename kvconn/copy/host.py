"""Plans in host memory: one indexed NumPy copy for each strip."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

from kvconn.cache.plan import Plan, Side, Strip
from kvconn.cache.spec import CacheSpec
from kvconn.copy import checksum
from kvconn.copy.base import Span, Sums

# NumPy gathers into a temporary; this keeps it in the CPU's cache.
BATCH_BYTES = 1 << 20


def run_on_host(plan: Plan) -> None:
    route, runs = plan.route, plan.runs.astype(np.int64)
    counts = runs[:, 2]
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    source_slots, dest_slots = (np.repeat(runs[:, i], counts) + within for i in (0, 1))
    views = [(_view(route.source, s.source, s), _view(route.dest, s.dest, s)) for s in route.strips]
    batch = max(1, BATCH_BYTES // route.widest)
    for first in range(0, len(within), batch):
        sources = {n: _index(source_slots[first : first + batch], n) for n in route.source_pages}
        dests = {n: _index(dest_slots[first : first + batch], n) for n in route.dest_pages}
        for source, dest in views:
            dest[dests[dest.shape[1]]] = source[sources[source.shape[1]]]
    if plan.checksum:
        address, size, result = plan.checksum
        total = _array(result, (8,), (1,)).view(np.uint64)
        total += np.uint64(checksum.of_bytes(_array(address, (size,), (1,))))


def _index(slots: np.ndarray, page_tokens: int) -> tuple[Any, Any]:
    """A slice where the tokens are consecutive in one page, since a slice needs no temporary."""
    pages, tokens = np.divmod(slots, page_tokens)
    if (pages == pages[0]).all() and (np.diff(tokens) == 1).all():
        return pages[0], slice(tokens[0], tokens[-1] + 1)
    return pages, tokens


def _view(cache: CacheSpec, side: Side, strip: Strip) -> np.ndarray:
    pages = cache.num_blocks * cache.block_size // side.page_tokens
    shape = pages, side.page_tokens, strip.heads, strip.width
    return _array(side.address, shape, (side.page_stride, side.token_stride, side.head_stride, 1))


def _array(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    interface = {"version": 3, "typestr": "|u1", "data": (address, False)}
    interface |= {"shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class HostShuttle:
    device = "cpu"

    def __init__(self, size: int, batch: int) -> None:
        self._bounce = np.empty((batch, size), np.uint8)
        self.slots = range(self._bounce.ctypes.data, self._bounce.ctypes.data + batch * size, size)

    def gather(self, plan: Plan, spans: Sequence[Span]) -> list[int]:
        run_on_host(plan)
        for slot, (address, size) in zip(self._bounce, spans, strict=False):
            _array(address, (size,), (1,))[:] = slot[:size]
        return self._sums(spans)

    def scatter(self, plan: Plan | None, spans: Sequence[Span]) -> Sums:
        for slot, (address, size) in zip(self._bounce, spans, strict=False):
            slot[:size] = _array(address, (size,), (1,))
        if plan:
            run_on_host(plan)
        return self._sums(spans).copy

    def _sums(self, spans: Sequence[Span]) -> list[int]:
        return [checksum.of_bytes(self._bounce[i, :size]) for i, (_, size) in enumerate(spans)]

    def drain(self) -> None:
        """Nothing is ever in flight."""

    close = drain


class HostCopier:
    def run(self, plans: Iterable[Plan], done: Callable[[], object] | None = None) -> None:
        for plan in plans:
            run_on_host(plan)
            if done:
                done()

    def fence(self) -> "HostCopier":
        return self

    def start(self, plans: Iterable[Plan], after: Any) -> Callable[[], bool]:
        self.run(plans)
        return lambda: True

    def drain(self) -> None:
        """Work on a CPU is over when its call returns, so nothing is ever waited for or held."""

    synchronize = close = drain

    def reach(self, address: int, size: int) -> AbstractContextManager[int]:
        return nullcontext(address)

    def shuttle(self, size: int, batch: int) -> HostShuttle:
        return HostShuttle(size, batch)

    def active(self) -> AbstractContextManager[None]:
        return nullcontext()
