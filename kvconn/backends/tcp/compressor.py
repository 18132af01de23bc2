"""The memory in which a rank's sockets take turns to compress and expand their chunks."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from kvconn.backends.base import Rank
from kvconn.backends.ring import Ring, packed_slots
from kvconn.cache.plan import Plan
from kvconn.cache.shards import Share
from kvconn.copy.base import Span
from kvconn.copy.codec import make_codec

# A turn on a GPU costs the same at any size. On a CPU, this keeps it to milliseconds.
CHUNK_BYTES = {"cuda": 8 << 20, "cpu": 1 << 20}


class Compressor:
    """One for each rank, however many peers it has. No turn waits for a peer."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._lock = rank, threading.Lock()
        self.chunk_bytes = CHUNK_BYTES[rank.cache.device]
        row = sum(layer.heads * layer.head_bytes for layer in rank.cache.layers)
        with ExitStack() as stack:
            shuttle = rank.copier.shuttle(max(self.chunk_bytes, row), 1)
            self._shuttle = stack.enter_context(closing(shuttle))
            self._codec = stack.enter_context(closing(make_codec(shuttle)))
            self.close = stack.pop_all().close

    def ring(self, shares: tuple[Share, ...], rows: int) -> Ring:
        """Of one slot, for making the plans that `gather` and `scatter` take."""
        where = self._shuttle.device, self._shuttle.slots
        return Ring(self._rank, shares, packed_slots(self._rank.cache, shares, *where, rows))

    def gather(self, plan: Plan, span: Span) -> tuple[int, int]:
        """The checksum, and the bytes stored."""
        with self._turn():
            (total,), (stored,) = self._codec.gather(plan, [span])
        return total, stored

    def scatter(self, plan: Plan, span: Span, stored: int) -> int:
        """The checksum."""
        with self._turn():
            (total,) = self._codec.scatter(plan, [span], [stored])()
        return total

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock, self._rank.copier.active():
            try:
                yield
            except BaseException:
                self._shuttle.drain()
                raise
