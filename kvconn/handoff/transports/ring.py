"""Rings: a few slots of memory, through which a load of any length streams.

The decoder sends a ReadRequest for some rows, and both ends cut those rows into the same chunks.
The prefiller gathers each chunk from its cache into a slot, which is called filling it. The
decoder scatters the slot into its own cache, which is called draining it. How a slot's bytes get
from one end to the other, and how each end learns of it, is up to the transport.

A row is one token of every head that the decoder reads from one group pair. A chunk here is as many
rows as fit a slot, and has nothing to do with the store's chunks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from kvconn.cache.groups import SlicesByPair, uniform_group_of
from kvconn.cache.plan import Blocks, Checksum, Plan, Route, plan, used_blocks
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.slots import packed_slots, slot_rows, token_bytes
from kvconn.cache.spec import CacheSpec
from kvconn.copy.base import Copier
from kvconn.copy.driver import CudaError
from kvconn.errors import Cause, Failure, TransferError
from kvconn.handoff.transports.base import RowRange
from kvconn.net import wire
from kvconn.net.connection import Connection
from kvconn.rank import Rank

# A trial of speed reads one block over and over, so it may ask for more rows than a cache has.
MAX_TRIAL_ROWS = 1 << 16

CHECKSUM_DIFFERS = Failure("the bytes were damaged on the way: a checksum differs", Cause.DAMAGED)

_BLOCK_ID = "<i4"


class Chunk(NamedTuple):
    """The rows that pass through one slot at one time."""

    slot: int
    first: int  # The position of its first row in the request.
    tokens: int
    size: int  # In bytes.


# Returns where the copy of a chunk is to add up its checksum, or None if it is not to.
BeginChecksum = Callable[[Chunk], Checksum | None]


def _no_checksum(chunk: Chunk) -> None:
    return None


class Ring:
    """One end's view of the slots, for one group pair. One thread uses it at a time.

    The slots are described as a cache that has one block for each slot, so ordinary plans fill and
    drain them. The rings of a connection's group pairs all lie over the same memory.
    """

    def __init__(
        self,
        rank: Rank,
        slices: Sequence[HeadSlice],
        slots: CacheSpec,
        begin_checksum: BeginChecksum = _no_checksum,
    ) -> None:
        self._copier = rank.copier
        self._begin_checksum = begin_checksum
        self.cache = uniform_group_of(rank.cache, slices).cache
        self.slots = slots.num_blocks
        self.slot_tokens = slots.block_size
        self._gather_route = Route(self.cache, slots, slices)
        self._scatter_route = Route(slots, self.cache, slices)
        self.token_bytes = self._gather_route.token_bytes

    def chunks(self, start: int, stop: int) -> list[Chunk]:
        """Cut rows `start` to `stop` into chunks, which take the slots in rotation."""
        chunks = []
        for index, first in enumerate(range(start, stop, self.slot_tokens)):
            slot = index % self.slots
            tokens = min(self.slot_tokens, stop - first)
            chunks.append(Chunk(slot, first, tokens, size=tokens * self.token_bytes))
        return chunks

    def gather(self, blocks: Blocks, chunk: Chunk) -> Plan:
        """Return the plan that copies a chunk from the cache to its slot."""
        return plan(
            self._gather_route, blocks, [chunk.slot], chunk.tokens, source_start=chunk.first
        )

    def scatter(self, blocks: Blocks | None, chunk: Chunk) -> Plan:
        """Return the plan that copies a chunk from its slot to the cache, if there are `blocks`."""
        if blocks is None:
            return plan(self._scatter_route, (), (), tokens=0)
        return plan(self._scatter_route, [chunk.slot], blocks, chunk.tokens, dest_start=chunk.first)

    def fill(
        self,
        blocks: Blocks,
        start: int,
        stop: int,
        wait_drained: Callable[[], object],
        filled: Callable[[Chunk], object],
    ) -> None:
        """Gather rows `start` to `stop` slot by slot, and return once the ring is empty again.

        `filled` is called when a chunk is in its slot. `wait_drained` must wait until the oldest
        full slot may be used again. Each is called once for every chunk.
        """
        chunks = self.chunks(start, stop)
        second_lap = start + self.slots * self.slot_tokens

        def wait_free(chunk: Chunk) -> None:
            if chunk.first >= second_lap:
                wait_drained()

        self.fill_chunks(blocks, chunks, wait_free, filled)
        still_full = min(len(chunks), self.slots)
        for _ in range(still_full):
            wait_drained()

    def fill_chunks(
        self,
        blocks: Blocks,
        chunks: Sequence[Chunk],
        wait_free: Callable[[Chunk], object],
        filled: Callable[[Chunk], object],
    ) -> None:
        """Gather each chunk once `wait_free` has returned for it, and then call `filled`.

        Either may raise. A later call can then go on from the first chunk that was not `filled`.
        """

        def plans() -> Iterator[Plan]:
            for chunk in chunks:
                wait_free(chunk)
                gather = self.gather(blocks, chunk)
                yield gather._replace(checksum=self._begin_checksum(chunk))

        unfinished = iter(chunks)
        self._copier.run(plans(), lambda: filled(next(unfinished)))

    def drain(
        self,
        blocks: Blocks | None,
        start: int,
        stop: int,
        wait_filled: Callable[[Chunk], object],
        drained: Callable[[Chunk], object],
    ) -> None:
        """Scatter rows `start` to `stop` as their slots fill. With no `blocks`, drop the bytes.

        `wait_filled` must wait until a chunk is in its slot. `drained` is called when a chunk is in
        the cache. Each is called once for every chunk.
        """
        chunks = self.chunks(start, stop)

        def plans() -> Iterator[Plan]:
            for chunk in chunks:
                scatter = self.scatter(blocks, chunk)  # Planning overlaps the chunk's journey.
                wait_filled(chunk)
                yield scatter._replace(checksum=self._begin_checksum(chunk))

        unfinished = iter(chunks)
        self._copier.run(plans(), lambda: drained(next(unfinished)))


def packed_rings(
    rank: Rank,
    pairs: SlicesByPair,
    device: str,
    slots: range,
    slot_bytes: int,
    begin_checksum: BeginChecksum = _no_checksum,
) -> list[Ring]:
    """Return a ring for each group pair, in which every chunk is one unbroken range of bytes.

    `slots` holds the addresses of the slots on `device`. A chunk has at most `slot_bytes`, except
    that it never has less than one row.
    """
    rings = []
    for slices, rows in zip(pairs, slot_rows(rank.cache, pairs, slot_bytes), strict=True):
        layout = packed_slots(rank.cache, slices, device, slots, rows)
        rings.append(Ring(rank, slices, layout, begin_checksum))
    return rings


def tokens_fit(rank: Rank, pairs: SlicesByPair, slot_bytes: int) -> bool:
    """Return whether a slot holds at least one row of each group pair."""
    return all(token_bytes(rank.cache, slices) <= slot_bytes for slices in pairs)


def pin(copier: Copier, address: int, size: int, stack: ExitStack) -> int:
    """Pin host memory until `stack` closes, and return the address for plans to use."""
    try:
        return stack.enter_context(copier.pin(address, size))
    except CudaError as error:
        if not error.out_of_memory:
            raise
        raise TransferError(
            f"this process cannot pin {size} more bytes; raise its memory limit or lower ring_size",
            cause=Cause.LOCAL_LIMIT,
        ) from error


@wire.message("Read")
class ReadRequest(NamedTuple):
    """Asks the prefiller to send rows `start` to `stop` of one group pair through its ring."""

    pair: int
    blocks: bytes  # The prefiller's block table, as little-endian int32.
    start: int
    stop: int
    compress: bool = False  # Only tcp heeds this.

    @classmethod
    def of(cls, rows: RowRange) -> "ReadRequest":
        blocks = np.asarray(rows.source, _BLOCK_ID).tobytes()
        return cls(rows.pair, blocks, rows.start, rows.stop)


class CheckedRead(NamedTuple):
    """A ReadRequest whose rows are known to lie within the prefiller's cache."""

    pair: int
    blocks: Blocks
    start: int
    stop: int
    compress: bool


def receive_read(connection: Connection, caches: Sequence[CacheSpec]) -> CheckedRead:
    """Return the read that a decoder asks for. `caches` has the source of each group pair."""
    request = connection.receive(ReadRequest)
    if not 0 <= request.pair < len(caches):
        raise TransferError("the decoder asked for a group pair that it had not named")
    cache = caches[request.pair]
    blocks = np.frombuffer(request.blocks, _BLOCK_ID)
    rows = request.stop - request.start
    if rows > max(cache.num_blocks * cache.block_size, MAX_TRIAL_ROWS):
        raise TransferError("the decoder asked for more than the whole cache")
    used_blocks(cache, blocks, request.start, rows)  # This raises if a block is outside the cache.
    return CheckedRead(request.pair, blocks, request.start, request.stop, request.compress)
