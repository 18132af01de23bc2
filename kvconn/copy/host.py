"""Plans in host memory, where NumPy copies a run of all like strips in one call."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import repeat
from types import SimpleNamespace
from typing import Any

import numpy as np

from kvconn.cache.plan import Plan, Side, Strip
from kvconn.copy import checksum
from kvconn.copy.base import Span, Sums

# NumPy gathers into a temporary; this keeps it in the CPU's cache.
BATCH_BYTES = 512 << 10
# A stretch this long is worth a call of its own, which needs no temporary.
DIRECT_BYTES = 16 << 10


def run_on_host(plan: Plan) -> None:
    for tokens in set(plan.runs[:, 2].tolist()):
        runs = plan.runs[plan.runs[:, 2] == tokens].astype(np.int64)
        for strip, addresses in plan.route.alike:
            sources = _locate(strip.source, addresses[:, 0], runs[:, 0])
            _copy(strip, tokens, sources, _locate(strip.dest, addresses[:, 1], runs[:, 1]))
    if plan.checksum:
        address, size, result = plan.checksum
        total = _array(result, (8,), (1,)).view(np.uint64)
        total += np.uint64(checksum.of_bytes(_array(address, (size,), (1,))))


def _locate(side: Side, addresses: np.ndarray, slots: np.ndarray) -> np.ndarray:
    pages, tokens = np.divmod(slots, side.page_tokens)
    return np.add.outer(pages * side.page_stride + tokens * side.token_stride, addresses).ravel()


def _copy(strip: Strip, tokens: int, sources: np.ndarray, dests: np.ndarray) -> None:
    size = tokens * strip.heads * strip.width
    if strip.heads == 1 and strip.source.token_stride == strip.dest.token_stride == strip.width:
        if size >= DIRECT_BYTES:
            deque(map(ctypes.memmove, dests.tolist(), sources.tolist(), repeat(size)), 0)
            return
        strip, tokens = strip._replace(width=size), 1
    if size > BATCH_BYTES // 2:
        for ours, theirs in zip(dests.tolist(), sources.tolist(), strict=True):
            source = _runs(theirs, 1, strip.source, strip, tokens)
            _runs(ours, 1, strip.dest, strip, tokens)[:] = source
        return
    views = []
    for addresses, side in (sources, strip.source), (dests, strip.dest):
        addresses -= (base := int(addresses.min()))
        views.append(_runs(base, int(addresses.max()) + 1, side, strip, tokens))
    (source, dest), batch = views, BATCH_BYTES // size
    for first in range(0, len(sources), batch):
        dest[dests[first : first + batch]] = source[sources[first : first + batch]]


def _runs(address: int, count: int, side: Side, strip: Strip, tokens: int) -> np.ndarray:
    """The runs that would begin at each of `count` bytes, so that an offset is an index."""
    strides = 1, side.token_stride, side.head_stride
    return _array(address, (count, tokens, strip.heads), strides, f"|V{strip.width}")


def _array(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], item: str = "|u1"
) -> np.ndarray:
    interface = {"version": 3, "typestr": item, "data": (address, False)}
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
