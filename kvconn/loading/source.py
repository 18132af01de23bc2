"""One prefiller as a rank sees it: the readers that together cover this rank's cache."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from kvconn.backends import nccl, shm
from kvconn.backends.base import Rank
from kvconn.backends.choice import Backends
from kvconn.cache.plan import plan, used_blocks
from kvconn.cache.shards import assign
from kvconn.errors import TransferError
from kvconn.loading.jobs import PeerJob, Result
from kvconn.protocol.messages import Engine


class Source:
    """One thread makes it, reads and closes it. The model's thread may call `start` and `holds`."""

    def __init__(
        self, rank: Rank, backends: Backends, index: int, engine: Engine, name: str
    ) -> None:
        self._rank, self._readers = rank, []
        self._lock, self._open = threading.Lock(), True
        self._board: shm.BoardView | None = None
        with ExitStack() as stack:
            caches = [endpoint.cache for endpoint in engine.ranks]
            wanted = assign(caches, rank.cache, index)
            if rank.options.backend == nccl.NAME and len(wanted) > rank.options.nccl_peers:
                raise TransferError(f"this rank reads {len(wanted)} others; raise nccl_peers")
            for peer, shares in wanted.items():
                reader = backends.connect(engine.ranks[peer], shares, f"rank {peer} of {name}")
                self._readers.append(stack.enter_context(closing(reader)))
            if all(reader.backend.startswith(shm.NAME) for reader in self._readers):
                with suppress(TransferError):  # its scheduler may be on another host
                    board = shm.BoardView(engine.board, rank.secret, rank.options.timeout)
                    self._board = stack.enter_context(closing(board))
            self._stack = stack.pop_all()
        self._routes = [reader.in_place for reader in self._readers if reader.in_place]
        self.mapped = bool(self._routes)
        self._backend = "+".join(sorted({reader.backend for reader in self._readers}))
        self._token_bytes = sum(reader.token_bytes for reader in self._readers)

    def start(self, job: PeerJob) -> Callable[[], bool] | None:
        """Queue the copy, if it needs nothing of the peer. The result says when it has ended."""
        with self._lock:
            if not (self._open and self._board) or len(self._routes) < len(self._readers):
                return None
            span = job.stop - job.start, job.start, job.start
            plans = [plan(route, job.source, job.dest, *span) for route in self._routes]
            return self._rank.copier.start(plans, job.fence)

    def read(self, job: PeerJob) -> None:
        used_blocks(self._rank.cache, job.dest, job.start, job.stop - job.start, distinct=True)
        with self._rank.copier.active():
            job.fence.synchronize()
        for reader in self._readers:
            reader.read(job.source, job.dest, job.start, job.stop)

    def holds(self, job: PeerJob) -> bool:
        """Whether the board confirms a copy that has ended."""
        with self._lock:
            if not (self._open and self._board):
                return False
            return self._board.holds(job.ticket.lease) and self._readers_alive()

    def alive(self) -> bool:
        with self._lock:
            return self._open and (not self._board or self._board.alive()) and self._readers_alive()

    def result(self, job: PeerJob) -> Result:
        return job.succeeded(self._backend, self._token_bytes)

    def close(self) -> None:
        with self._lock:
            self._open = False
        if self.mapped:
            self._rank.copier.drain()
        self._stack.close()

    def _readers_alive(self) -> bool:
        # A mapping outlives its owner's use of the memory, so a finished copy proves nothing.
        return all(reader.alive() for reader in self._readers)
