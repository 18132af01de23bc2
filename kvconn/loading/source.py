"""One prefiller as a rank sees it: the readers that together cover this rank's cache."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress

from kvconn.backends import nccl, shm
from kvconn.backends.base import Rank, Reader
from kvconn.backends.choice import Backends
from kvconn.backends.ring import token_bytes
from kvconn.cache.plan import Blocks, plan, used_blocks
from kvconn.cache.shards import assign
from kvconn.cache.tracks import Leg, legs
from kvconn.errors import TransferError
from kvconn.loading.jobs import PeerJob, Result
from kvconn.protocol.messages import Engine
from kvconn.spans import span


class Source:
    """One thread makes it, reads and closes it. The model's thread may call `start` and `holds`."""

    def __init__(
        self, rank: Rank, backends: Backends, index: int, engine: Engine, name: str
    ) -> None:
        self._rank, self._readers = rank, []
        self._lock, self._open = threading.Lock(), True
        self._legs: list[tuple[Reader, int, Leg, int]] = []  # with its index there, and row size
        self._board: shm.BoardView | None = None
        with ExitStack() as stack:
            caches = [endpoint.cache for endpoint in engine.ranks]
            wanted = assign(caches, rank.cache, index)
            if rank.options.backend == nccl.NAME and len(wanted) > rank.options.nccl_peers:
                raise TransferError(f"this rank reads {len(wanted)} others; raise nccl_peers")
            for peer, shares in wanted.items():
                its = legs(caches[peer], rank.cache, shares)
                asked = tuple(leg.shares for leg in its)
                reader = backends.connect(engine.ranks[peer], asked, f"rank {peer} of {name}")
                self._readers.append(stack.enter_context(closing(reader)))
                for i, leg in enumerate(its):
                    self._legs.append((reader, i, leg, token_bytes(rank.cache, leg.shares)))
            if all(reader.backend.startswith(shm.NAME) for reader in self._readers):
                with suppress(TransferError):  # its scheduler may be on another host
                    board = shm.BoardView(engine.board, rank.secret, rank.options.timeout)
                    self._board = stack.enter_context(closing(board))
            self._stack = stack.pop_all()
        self._routes = [reader.in_place[i] for reader, i, *_ in self._legs if reader.in_place]
        self.mapped = bool(self._routes)
        self._backend = "+".join(sorted({reader.backend for reader in self._readers}))

    def start(self, job: PeerJob) -> Callable[[], bool] | None:
        """Queue the copy, if it needs nothing of the peer. The result says when it has ended."""
        with self._lock:
            if not (self._open and self._board) or len(self._routes) < len(self._legs):
                return None
            plans = [
                plan(route, source, dest, stop - start, start, start)
                for route, (source, dest, start, stop) in zip(
                    self._routes, self._spans(job), strict=True
                )
                if start < stop
            ]
            with span("copy", job.request_id):
                return self._rank.copier.start(plans, job.fence)

    def read(self, job: PeerJob) -> None:
        work = list(zip(self._legs, self._spans(job), strict=True))
        for (_, _, leg, _), (source, dest, start, stop) in work:
            used_blocks(leg.dest.cache, dest, start, stop - start, distinct=True)
            used_blocks(leg.source.cache, source, start, stop - start)
        with span("wait", job.request_id), self._rank.copier.active():
            job.fence.synchronize()
        with span("copy", job.request_id):
            for (reader, index, *_), rows in work:
                reader.read(index, *rows)

    def holds(self, job: PeerJob) -> bool:
        """Whether the board confirms a copy that has ended."""
        with span("confirm", job.request_id), self._lock:
            if not (self._open and self._board):
                return False
            return self._board.holds(job.ticket.lease) and self._readers_alive()

    def alive(self) -> bool:
        with self._lock:
            return self._open and (not self._board or self._board.alive()) and self._readers_alive()

    def result(self, job: PeerJob) -> Result:
        rows = ((leg.dest.rows(job.start, job.stop), size) for _, _, leg, size in self._legs)
        return job.succeeded(self._backend, sum((b - a) * size for (a, b), size in rows))

    def close(self) -> None:
        with self._lock:
            self._open = False
        if self.mapped:
            self._rank.copier.drain()
        self._stack.close()

    def _spans(self, job: PeerJob) -> Iterator[tuple[Blocks, Blocks, int, int]]:
        for _, _, leg, _ in self._legs:
            if leg.dest.group.state and job.stop != job.ticket.tokens:
                raise ValueError("a recurrent state cannot be loaded for part of its prompt")
            tables = job.source[leg.source.table], job.dest[leg.dest.table]
            yield *tables, *leg.dest.rows(job.start, job.stop)

    def _readers_alive(self) -> bool:
        # A mapping outlives its owner's use of the memory, so a finished copy proves nothing.
        return all(reader.alive() for reader in self._readers)
