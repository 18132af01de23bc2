"""The prefiller's scheduler side: hand out tickets, and learn when blocks may be reused."""

import hashlib
import os
import struct
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from kvconn.cache.groups import NULL_BLOCK, BlockTables
from kvconn.cache.identity import model_digest
from kvconn.cache.plan import Blocks, used_blocks
from kvconn.cache.spec import CacheSpec, Group
from kvconn.config.options import STORE, Options
from kvconn.copy.cuda import refuse_capture
from kvconn.copy.driver import on_device
from kvconn.handoff.control import ControlServer
from kvconn.handoff.lease_table import LeaseTable
from kvconn.handoff.protocol.leases import Leases
from kvconn.handoff.protocol.messages import EngineDescription, LeaseReply, LeaseRequest
from kvconn.handoff.protocol.tickets import Table, Ticket, prompt_digest
from kvconn.net.wire import write_signed
from kvconn.rank import Endpoint
from kvconn.tracing import span


class Producer:
    """One for each engine. `ranks` has the `endpoint` of every rank's Connector. Thread-safe."""

    def __init__(
        self,
        model: Mapping[str, str],
        ranks: Sequence[Endpoint],
        parsed: Options | None = None,
        **options: Any,
    ) -> None:
        settings = parsed or Options.parse(options)
        if settings.backend == STORE:
            raise ValueError("a hand-off through a store needs no Producer; use Prefixes.offer")
        if not ranks or not all(rank.addresses for rank in ranks):
            raise ValueError("a Producer needs the endpoints of Connectors made with serve=True")
        self._model = model_digest(model)
        self._cache = min((rank.cache for rank in ranks), key=lambda cache: cache.num_blocks)
        groups = self._cache.groups or [Group(self._cache.block_size)]
        self._groups = [(g, self._cache._replace(block_size=g.block_size)) for g in groups]
        self._secret = settings.secret
        self._engine = os.urandom(16)
        self._lock, self._closed = threading.Lock(), False
        self._board = LeaseTable(self._secret, settings)
        engine = EngineDescription(dict(model), tuple(ranks), self._board.address)
        self._leases = Leases(engine, settings.lease, self._board)
        try:
            self._server = ControlServer(self._secret, settings, self._handle)
        except BaseException:
            self._board.close()
            raise

    def offer(
        self,
        request_id: str,
        tokens: Sequence[int],
        blocks: Sequence[int] | BlockTables,
        *,
        context: bytes = b"",
        written: bool = False,
        family: str = "",
    ) -> str:
        """Return a ticket for the KV of `tokens`. Leave `blocks` alone until `ended` names it.

        No decoder reads before the work now on the current CUDA stream is done; `written=True`
        says that the KV is complete already. `context` is whatever else the KV depends on.
        Any ticket of a `family` serves for all of its prompts.
        """
        if not len(tokens):
            raise ValueError("there is nothing to offer: tokens is empty")
        groups = zip(self._groups, BlockTables.of(blocks), strict=True)
        tables = tuple([_table(*group, table, len(tokens)) for group, table in groups])
        kin = family and hashlib.sha256(family.encode(errors="surrogatepass")).digest()[:16]
        ticket = Ticket(
            *(self._server.address, self._engine, os.urandom(16), len(tokens)),
            *(prompt_digest(tokens, context), self._model, tables, kin or b""),
        )
        written = written or self._cache.device != "cuda"
        is_written = _yes if written else _stream_done(self._cache.gpu)
        with span("offer", request_id), self._lock:
            if self._closed:
                raise RuntimeError("this Producer is closed")
            self._read_notes()
            ticket = self._leases.grant(ticket, request_id, is_written, time.monotonic())
        return write_signed(self._secret, ticket)

    @property
    def expired_leases(self) -> int:
        """The number of leases so far that no decoder released."""
        return self._leases.expired

    def ended(self) -> list[str]:
        """The requests whose leases were released or have expired. Each is named once."""
        with self._lock:
            self._read_notes()
            return self._leases.take_ended(time.monotonic())

    def close(self) -> None:
        """End every lease: no load is confirmed after this."""
        with self._lock:
            self._closed = True
            self._leases.end_all()
        self._server.close()
        self._board.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _handle(self, request: LeaseRequest) -> LeaseReply | None:
        with self._lock:
            self._read_notes()
            return self._leases.handle(request, time.monotonic())

    def _read_notes(self) -> None:
        for note in self._board.take_notes() if len(self._leases) else ():
            self._leases.handle(note, time.monotonic(), noted=True)


def _table(group: Group, cache: CacheSpec, blocks: Blocks, tokens: int) -> Table:
    first = 0 if group.full_attention else int(np.count_nonzero(np.equal(blocks, NULL_BLOCK)))
    size = group.block_size
    stop = size if group.state else tokens
    used = used_blocks(cache, blocks, first * size, max(stop - first * size, 0))
    return Table(first, struct.pack(f"<{len(used)}i", *used))


def _yes() -> bool:
    return True


def _stream_done(index: int) -> Callable[[], bool]:
    refuse_capture()
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(index))

    def query() -> bool:
        with on_device(index):
            return event.query()

    return query
