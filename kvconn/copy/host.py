"""Plans in host memory, where NumPy copies a run of all like strips in one call."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

from kvconn.cache.plan import Alike, Plan, Side, Strip
from kvconn.copy import checksum
from kvconn.copy.base import Span, Sums

# NumPy gathers into a temporary; this keeps it in the CPU's cache.
BATCH_BYTES = 512 << 10
# So much is worth a call of its own, which needs no temporary. Each call also gives up the GIL.
DIRECT_BYTES = 128 << 10


def run_on_host(plan: Plan) -> None:
    for tokens in set(plan.runs[:, 2].tolist()):
        runs = plan.runs[plan.runs[:, 2] == tokens].astype(np.int64)
        for like in plan.route.alike:
            _copy(like, tokens, runs)
    if plan.checksum:
        address, size, result = plan.checksum
        total = array_at(result, (8,), (1,)).view(np.uint64)
        total += np.uint64(checksum.of_bytes(array_at(address, (size,), (1,))))


def _copy(like: Alike, tokens: int, runs: np.ndarray) -> None:
    strip, addresses, steps = like
    size, layers = tokens * strip.heads * strip.width, len(addresses) if steps else 1
    direct = size * layers >= DIRECT_BYTES
    firsts = addresses[:: layers if direct else 1]
    sources = _locate(strip.source, firsts[:, 0], runs[:, 0])
    dests = _locate(strip.dest, firsts[:, 1], runs[:, 1])
    if not direct:
        _copy_indexed(strip, tokens, sources, dests)
        return
    shape = layers, tokens, strip.heads, strip.width
    theirs, ours = (
        (step, side.token_stride, side.head_stride, 1)
        for step, side in zip(steps or (0, 0), strip[:2], strict=True)
    )
    for source, dest in zip(sources.tolist(), dests.tolist(), strict=True):
        np.copyto(array_at(dest, shape, ours), array_at(source, shape, theirs))


def _locate(side: Side, addresses: np.ndarray, slots: np.ndarray) -> np.ndarray:
    pages, tokens = np.divmod(slots, side.page_tokens)
    return np.add.outer(pages * side.page_stride + tokens * side.token_stride, addresses).ravel()


def _copy_indexed(strip: Strip, tokens: int, sources: np.ndarray, dests: np.ndarray) -> None:
    """Through arrays in which a run begins at every byte, so that an offset is an index."""
    size, views = tokens * strip.heads * strip.width, []
    dense = strip.heads == 1 and strip.source.token_stride == strip.dest.token_stride == strip.width
    for addresses, side in (sources, strip.source), (dests, strip.dest):
        addresses -= (base := int(addresses.min()))
        shape = int(addresses.max()) + 1, 1 if dense else tokens, strip.heads
        strides = 1, side.token_stride, side.head_stride
        views.append(array_at(base, shape, strides, f"|V{size if dense else strip.width}"))
    (source, dest), batch = views, BATCH_BYTES // size
    for first in range(0, len(sources), batch):
        dest[dests[first : first + batch]] = source[sources[first : first + batch]]


def array_at(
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
            array_at(address, (size,), (1,))[:] = slot[:size]
        return self._sums(spans)

    def scatter(self, plan: Plan | None, spans: Sequence[Span]) -> Sums:
        for slot, (address, size) in zip(self._bounce, spans, strict=False):
            slot[:size] = array_at(address, (size,), (1,))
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
