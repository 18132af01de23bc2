"""Plans in host memory, where NumPy copies a run of all like strips in one call."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

from kvconn.cache.plan import DescriptorBatch, Operand, Plan
from kvconn.copy import checksum
from kvconn.copy.base import Span, Sums

# NumPy gathers into a temporary; this keeps it in the CPU's cache.
BATCH_BYTES = 512 << 10
# So much is worth a call of its own, which needs no temporary. Each call also gives up the GIL.
DIRECT_BYTES = 128 << 10

Slots = Sequence[tuple[int, int]]  # where each run begins, in the source and the destination


def run_on_host(plan: Plan) -> None:
    by_length = defaultdict(list)
    for source, dest, tokens in plan.runs.tolist():
        by_length[tokens].append((source, dest))
    for tokens, slots in by_length.items():
        for like in plan.route.batches:
            layers = len(like.addresses) if like.steps else 1
            if layers * tokens * like.strip.heads * like.strip.width >= DIRECT_BYTES:
                _copy_direct(like, layers, tokens, slots)
            else:
                _copy_indexed(like, tokens, slots)
    if plan.checksum:
        address, size, result = plan.checksum
        total = array_at(result, (8,), (1,)).view(np.uint64)
        total += np.uint64(checksum.of_bytes(array_at(address, (size,), (1,))))


def _copy_direct(like: DescriptorBatch, layers: int, tokens: int, slots: Slots) -> None:
    """A copy leaves the CPU's caches cold, where any other call of NumPy's costs 10 us."""
    strip, addresses, steps = like
    shape = layers, tokens, strip.heads, strip.width
    theirs, ours = (
        (step, side.token_stride, side.head_stride, 1)
        for step, side in zip(steps or (0, 0), strip[:2], strict=True)
    )
    firsts = addresses[::layers].tolist()
    for source_slot, dest_slot in slots:
        here, there = _offset(strip.source, source_slot), _offset(strip.dest, dest_slot)
        for source, dest in firsts:
            np.copyto(array_at(dest + there, shape, ours), array_at(source + here, shape, theirs))


def _offset(side: Operand, slot: Any) -> Any:
    """Of one slot, or of an array of them."""
    page, token = divmod(slot, side.page_tokens)
    return page * side.page_stride + token * side.token_stride


def _copy_indexed(like: DescriptorBatch, tokens: int, slots: Slots) -> None:
    """Through arrays in which a run begins at every byte, so that an offset is an index."""
    strip = like.strip
    sources, dests = (
        np.add.outer(_offset(side, column), addresses).ravel()
        for side, column, addresses in zip(
            strip[:2], np.array(slots, np.int64).T, like.addresses.T, strict=True
        )
    )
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


class HostBounceBuffer:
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

    def pin(self, address: int, size: int) -> AbstractContextManager[int]:
        return nullcontext(address)

    def bounce_buffer(self, size: int, batch: int) -> HostBounceBuffer:
        return HostBounceBuffer(size, batch)

    def device_context(self) -> AbstractContextManager[None]:
        return nullcontext()
