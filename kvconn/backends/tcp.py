"""Several sockets side by side, each with a thread and two pinned slots at either end.

While one slot is on the wire, the GPU fills or empties the other. The copy that reads the
prefiller's cache and the one that writes the decoder's each work out the chunk's checksum.
"""

import contextlib
import mmap
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from kvconn.backends.base import Legs, Rank
from kvconn.backends.link import Link
from kvconn.backends.opening import Open, Welcome, open_link
from kvconn.backends.ring import Chunk, Read, Ring, packed_slots, reads, slot_rows, token_bytes
from kvconn.cache.plan import Blocks, Checksum, Route
from kvconn.copy.checksum import RESULT_BYTES
from kvconn.errors import TransferError

NAME = "tcp"
SLOTS = 2
MIN_SOCKET_BYTES = 1 << 20  # less is not worth waking another thread for


class Sent(NamedTuple):
    """Follows the bytes of each chunk."""

    checksum: int


class Stream:
    """One end of one socket. Its memory stays pinned until `stack` closes."""

    def __init__(self, rank: Rank, link: Link, legs: Legs, slot_bytes: int, stack: ExitStack):
        self.link = link
        shapes = list(zip(legs, slot_rows(rank.cache, legs, slot_bytes), strict=True))
        stride = max(rows * token_bytes(rank.cache, s) for s, rows in shapes) + RESULT_BYTES
        stride += -stride % mmap.PAGESIZE
        self._memory = _private_memory(SLOTS * stride).reshape(SLOTS, stride)
        self._results = self._memory[:, -RESULT_BYTES:].view(np.uint64)
        stack.callback(self._free)  # only after it is unpinned
        base = stack.enter_context(rank.copier.reach(self._memory.ctypes.data, SLOTS * stride))
        self._slots = range(base, base + SLOTS * stride, stride)
        self.rings = [
            Ring(rank, s, packed_slots(rank.cache, s, "cpu", self._slots, rows), self._begin_sum)
            for s, rows in shapes
        ]

    def send(self, ring: Ring, blocks: Blocks, start: int, stop: int) -> None:
        def filled(chunk: Chunk) -> None:
            self.link.write(self._bytes(chunk))
            self.link.send(Sent(self._checksum(chunk)))

        ring.fill(blocks, start, stop, lambda: None, filled)

    def fetch(self, leg: int, source: Blocks, dest: Blocks | None, start: int, stop: int) -> None:
        expected = {}

        def wait_filled(chunk: Chunk) -> None:
            self.link.read_into(self._bytes(chunk))
            expected[chunk] = self.link.receive(Sent).checksum

        def drained(chunk: Chunk) -> None:
            if dest is not None and expected.pop(chunk) != self._checksum(chunk):
                raise TransferError("the bytes were damaged on the way: a checksum differs")

        self.link.send(Read.of(leg, source, start, stop))
        self.rings[leg].drain(dest, start, stop, wait_filled, drained)

    def _free(self) -> None:
        del self._memory, self._results

    def _bytes(self, chunk: Chunk) -> np.ndarray:
        return self._memory[chunk.slot, : chunk.size]

    def _begin_sum(self, chunk: Chunk) -> Checksum:
        self._results[chunk.slot] = 0
        address = self._slots[chunk.slot]
        result = address + self._slots.step - RESULT_BYTES
        return Checksum(address, chunk.size, result)

    def _checksum(self, chunk: Chunk) -> int:
        return int(self._results[chunk.slot].sum())


def attend(rank: Rank, link: Link, request: Open) -> None:
    """The prefiller's side of one socket."""
    slot_bytes = min(request.slot_bytes, _slot_bytes(rank))
    link.send(Welcome(slot_bytes))
    with ExitStack() as stack:
        stream = Stream(rank, link, request.legs, slot_bytes, stack)
        for read in reads(link, stream.rings):
            stream.send(*read)


class TcpReader:
    backend = NAME
    in_place: Sequence[Route] | None = None

    def __init__(self, rank: Rank, address: str, legs: Legs) -> None:
        request, sockets = Open(NAME, legs, _slot_bytes(rank)), rank.options.tcp_sockets
        self._streams = []
        with ExitStack() as stack:
            for _ in range(sockets):
                link, slot_bytes = open_link(rank, address, request, stack)
                self._streams.append(Stream(rank, link, legs, slot_bytes, stack))
            self._threads = stack.enter_context(ThreadPoolExecutor(sockets, "kvconn-tcp"))
            self._stack = stack.pop_all()
        self.explanation = f"{sockets} socket{'s' * (sockets > 1)} to {address.partition('@')[2]}"

    def read(self, leg: int, source: Blocks, dest: Blocks | None, start: int, stop: int) -> None:
        tokens, width = stop - start, self._streams[0].rings[leg].token_bytes
        count = min(len(self._streams), tokens, tokens * width // MIN_SOCKET_BYTES)
        if count <= 1:
            self._streams[0].fetch(leg, source, dest, start, stop)
            return
        cuts = [start + tokens * i // count for i in range(count + 1)]
        parts = []
        try:
            for stream, first, last in zip(self._streams, cuts, cuts[1:], strict=False):
                parts.append(self._threads.submit(stream.fetch, leg, source, dest, first, last))
            for part in wait(parts, return_when=FIRST_EXCEPTION).done:
                part.result()
        except BaseException:
            for stream in self._streams:
                stream.link.hang_up()
            self._threads.shutdown()
            raise

    def alive(self) -> bool:
        return all(stream.link.alive() for stream in self._streams)

    def close(self) -> None:
        self._stack.close()


def _slot_bytes(rank: Rank) -> int:
    return rank.options.ring_size // rank.options.tcp_sockets // SLOTS


def _private_memory(size: int) -> np.ndarray:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    for advice in mmap.MADV_DONTFORK, mmap.MADV_HUGEPAGE:
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    array = np.frombuffer(memory, np.uint8)
    array[:: mmap.PAGESIZE] = 0
    return array
