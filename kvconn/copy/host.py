"""Plans in host memory, where NumPy copies a run of all like strips in one call."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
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
DIRECT_BYTES = 32 << 10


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
    source, dest = (
        _Runs(strip, strip.source, tokens, sources),
        _Runs(strip, strip.dest, tokens, dests),
    )
    if size >= DIRECT_BYTES:
        deque(map(np.copyto, dest.each(), source.each()), 0)
        return
    theirs, ours, batch = source.by_offset(), dest.by_offset(), BATCH_BYTES // size
    for first in range(0, len(sources), batch):
        some = slice(first, first + batch)
        ours[dest.offsets[some]] = theirs[source.offsets[some]]


class _Runs:
    """Runs of one length, at the given addresses."""

    def __init__(self, strip: Strip, side: Side, tokens: int, addresses: np.ndarray) -> None:
        self._shape, self._width = (tokens, strip.heads), strip.width
        self._strides = side.token_stride, side.head_stride
        self.offsets = addresses - (base := int(addresses.min()))
        self._count = int(self.offsets.max()) + 1
        reach = (tokens - 1) * side.token_stride + (strip.heads - 1) * side.head_stride
        self._memory = _array(base, (self._count + reach + strip.width - 1,), (1,))

    def each(self) -> Iterator[np.ndarray]:
        shape, strides = (*self._shape, self._width), (*self._strides, 1)
        return (np.ndarray(shape, "u1", self._memory, o, strides) for o in self.offsets.tolist())

    def by_offset(self) -> np.ndarray:
        """As if a run began at every byte."""
        shape, strides = (self._count, *self._shape), (1, *self._strides)
        return np.ndarray(shape, f"V{self._width}", self._memory, 0, strides)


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
