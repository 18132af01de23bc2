"""Running plans in host memory, with NumPy.

A call of NumPy is costly beside a short copy, so each call moves as much as it can: one run of a
whole batch of descriptors, or many short runs at once. Everything is done when a call returns.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import TypeVar

import numpy as np

from kvconn.cache.plan import Checksum, DescriptorBatch, Operand, Plan
from kvconn.copy import checksum
from kvconn.copy.base import Fence, Span, Sums

# An indexed copy goes through a temporary array. This size keeps that in the CPU's cache, and
# limits what glibc keeps for each thread afterwards.
BATCH_BYTES = 256 << 10

# A run of this size is worth a call of its own, which needs no temporary array. Smaller ones are
# not, partly because every call gives up the GIL.
DIRECT_BYTES = 128 << 10

FEW_RUNS = 128  # Up to about this many runs, Python sorts them by length faster than NumPy does.

# The source slot and the destination slot of each run.
RunStarts = Sequence[tuple[int, int]] | np.ndarray
SlotOrSlots = TypeVar("SlotOrSlots", int, np.ndarray)


def run_on_host(plan: Plan) -> None:
    for tokens, starts in _starts_by_length(plan.runs).items():
        for batch in plan.route.batches:
            # One strided array can cover all of a batch's layers only if they are evenly spaced.
            layers_per_call = len(batch.addresses) if batch.steps else 1
            call_bytes = layers_per_call * tokens * batch.descriptor.heads * batch.descriptor.width
            if call_bytes >= DIRECT_BYTES:
                _copy_direct(batch, layers_per_call, tokens, starts)
            else:
                _copy_indexed(batch, tokens, starts)
    if plan.checksum:
        _add_checksum(plan.checksum)


def _starts_by_length(runs: np.ndarray) -> Mapping[int, RunStarts]:
    if len(runs) > FEW_RUNS:
        lengths = runs[:, 2]
        return {tokens: runs[lengths == tokens, :2] for tokens in np.unique(lengths).tolist()}
    starts_by_length = defaultdict(list)
    for source_slot, dest_slot, tokens in runs.tolist():
        starts_by_length[tokens].append((source_slot, dest_slot))
    return starts_by_length


def _copy_direct(batch: DescriptorBatch, layers: int, tokens: int, starts: RunStarts) -> None:
    """Copy each run straight from one strided array to another.

    The offsets are computed in Python. A copy leaves the CPU's caches cold, and any other NumPy
    call then costs 10 us.
    """
    descriptor = batch.descriptor
    source = descriptor.source
    dest = descriptor.dest
    source_step, dest_step = batch.steps or (0, 0)
    shape = (layers, tokens, descriptor.heads, descriptor.width)
    source_strides = (source_step, source.token_stride, source.head_stride, 1)
    dest_strides = (dest_step, dest.token_stride, dest.head_stride, 1)
    addresses = batch.addresses[::layers].tolist()
    slot_pairs = starts.tolist() if isinstance(starts, np.ndarray) else starts
    for source_slot, dest_slot in slot_pairs:
        source_offset = _offset(source, source_slot)
        dest_offset = _offset(dest, dest_slot)
        for source_address, dest_address in addresses:
            np.copyto(
                array_at(dest_address + dest_offset, shape, dest_strides),
                array_at(source_address + source_offset, shape, source_strides),
            )


def _copy_indexed(batch: DescriptorBatch, tokens: int, starts: RunStarts) -> None:
    """Copy many short runs, of all of a batch's layers, with each indexed assignment."""
    descriptor = batch.descriptor
    source = descriptor.source
    dest = descriptor.dest
    heads = descriptor.heads
    run_bytes = tokens * heads * descriptor.width
    if heads == 1 and source.token_stride == dest.token_stride == descriptor.width:
        run_shape = (1, 1)  # A run has no gaps at either end, so it is a single item.
        item_bytes = run_bytes
    else:
        run_shape = (tokens, heads)
        item_bytes = descriptor.width

    source_slots, dest_slots = np.array(starts, np.int64).T
    source_layers, dest_layers = batch.addresses.T
    sources, source_indices = _index_runs(
        source, source_slots, source_layers, run_shape, item_bytes
    )
    dests, dest_indices = _index_runs(dest, dest_slots, dest_layers, run_shape, item_bytes)
    runs_per_call = BATCH_BYTES // run_bytes
    for first in range(0, len(source_indices), runs_per_call):
        stop = first + runs_per_call
        dests[dest_indices[first:stop]] = sources[source_indices[first:stop]]


def _index_runs(
    operand: Operand,
    slots: np.ndarray,
    layer_addresses: np.ndarray,
    run_shape: tuple[int, int],
    item_bytes: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return an array in which a run begins at every byte, and the indices of the real runs."""
    indices = np.add.outer(_offset(operand, slots), layer_addresses).ravel()
    lowest_address = int(indices.min())
    indices -= lowest_address
    shape = (int(indices.max()) + 1, *run_shape)
    strides = (1, operand.token_stride, operand.head_stride)
    return array_at(lowest_address, shape, strides, f"|V{item_bytes}"), indices


def _offset(operand: Operand, slot: SlotOrSlots) -> SlotOrSlots:
    """Return how many bytes after the operand's address a slot begins."""
    page, token = divmod(slot, operand.page_tokens)
    return page * operand.page_stride + token * operand.token_stride


def _add_checksum(order: Checksum) -> None:
    first_word = bytes_at(order.result, 8).view(np.uint64)
    first_word += np.uint64(checksum.of_bytes(bytes_at(order.address, order.size)))


def array_at(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], item: str = "|u1"
) -> np.ndarray:
    """Return a writable view of the memory at `address`. The caller keeps that memory alive."""
    interface = {
        "version": 3,
        "typestr": item,
        "data": (address, False),
        "shape": shape,
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def bytes_at(address: int, size: int) -> np.ndarray:
    return array_at(address, (size,), (1,))


class HostCopier:
    """The Copier for a cache in host memory. It holds nothing, and any thread may use it.

    Work on a CPU is over when its call returns, so there is never anything to wait for, and the
    copier serves as its own Fence.
    """

    def run(
        self, plans: Iterable[Plan], done: Callable[[], object] | None = None, max_blocks: int = 0
    ) -> None:
        for plan in plans:
            run_on_host(plan)
            if done:
                done()

    def fence(self) -> Fence:
        return self

    def synchronize(self) -> None:
        pass

    def passed(self) -> bool:
        return True

    def start(self, plans: Iterable[Plan], after: Fence, max_blocks: int = 0) -> Callable[[], bool]:
        self.run(plans)
        return lambda: True

    def drain(self) -> None:
        pass

    def pin(self, address: int, size: int) -> AbstractContextManager[int]:
        return nullcontext(address)

    @contextmanager
    def allocate(self, size: int, vmm: bool = False) -> Iterator[int]:
        memory = np.empty(size, np.uint8)
        yield memory.ctypes.data

    def write(self, address: int, data: np.ndarray) -> None:
        bytes_at(address, len(data))[:] = data

    def read(self, address: int, size: int) -> np.ndarray:
        return bytes_at(address, size).copy()

    def bounce_buffer(self, size: int, batch: int) -> "HostBounceBuffer":
        return HostBounceBuffer(size, batch)

    def device_context(self) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self) -> None:
        pass


class HostBounceBuffer:
    """A BounceBuffer whose slots are the rows of one array. One thread uses it."""

    device = "cpu"

    def __init__(self, size: int, batch: int) -> None:
        self._memory = np.empty((batch, size), np.uint8)
        first_slot = self._memory.ctypes.data
        self.slots = range(first_slot, first_slot + batch * size, size)

    def gather(self, plan: Plan, spans: Sequence[Span]) -> Sums:
        run_on_host(plan)
        for slot, (address, size) in zip(self._memory, spans, strict=False):
            bytes_at(address, size)[:] = slot[:size]
        sums = self._checksums(spans)
        return lambda: sums

    def scatter(self, plan: Plan | None, spans: Sequence[Span]) -> Sums:
        for slot, (address, size) in zip(self._memory, spans, strict=False):
            slot[:size] = bytes_at(address, size)
        if plan:
            run_on_host(plan)
        sums = self._checksums(spans)
        return lambda: sums

    def copy_out(self, plan: Plan, span: Span) -> None:
        address, size = span
        run_on_host(plan)
        bytes_at(address, size)[:] = self._memory[0, :size]

    def copy_in(self, plan: Plan, span: Span) -> None:
        address, size = span
        self._memory[0, :size] = bytes_at(address, size)
        run_on_host(plan)

    def drain(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _checksums(self, spans: Sequence[Span]) -> list[int]:
        return [
            checksum.of_bytes(self._memory[index, :size]) for index, (_, size) in enumerate(spans)
        ]
