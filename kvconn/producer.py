"""The prefiller's scheduler side: hand out tickets, and learn when blocks may be reused."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch

from kvconn.backends.shm import Board
from kvconn.cache.plan import used_blocks
from kvconn.control import ControlServer
from kvconn.copy.cuda import refuse_capture
from kvconn.copy.driver import on_device
from kvconn.options import STORE, Options
from kvconn.protocol.leases import Leases
from kvconn.protocol.messages import Endpoint, Engine, Reply, Request
from kvconn.protocol.tickets import Ticket, model_digest, prompt_digest, write_signed
from kvconn.secret import load_secret


class Producer:
    """One for each engine. `ranks` has the `endpoint` of every rank's Connector. Thread-safe."""

    def __init__(self, model: Mapping[str, str], ranks: Sequence[Endpoint], **options: Any) -> None:
        settings = Options.parse(options)
        if settings.backend == STORE:
            raise ValueError("a hand-off through a store needs no Producer; use Prefixes.offer")
        if not ranks or not all(rank.addresses for rank in ranks):
            raise ValueError("a Producer needs the endpoints of Connectors made with serve=True")
        self._model = model_digest(model)
        self._cache = min((rank.cache for rank in ranks), key=lambda cache: cache.num_blocks)
        self._secret = load_secret(settings.secret_file)
        self._engine = os.urandom(16)
        self._lock, self._closed = threading.Lock(), False
        self._board = Board(self._secret, settings)
        engine = Engine(dict(model), tuple(ranks), self._board.address)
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
        blocks: Sequence[int],
        *,
        context: bytes = b"",
        written: bool = False,
    ) -> str:
        """Return a ticket for the KV of `tokens`. Leave `blocks` alone until `ended` names it.

        No decoder reads before the work now on the current CUDA stream is done; `written=True`
        says that the KV is complete already. `context` is whatever else the KV depends on.
        """
        if not len(tokens):
            raise ValueError("there is nothing to offer: tokens is empty")
        held = used_blocks(self._cache, blocks, 0, len(tokens)).astype("<u4").tobytes()
        prompt, lease = prompt_digest(tokens, context), os.urandom(16)
        written = written or self._cache.device != "cuda"
        is_written = _yes if written else _stream_done(self._cache.gpu)
        with self._lock:
            if self._closed:
                raise RuntimeError("this Producer is closed")
            self._leases.grant(lease, request_id, is_written, time.monotonic())
        ticket = Ticket(
            self._server.address, self._engine, lease, len(tokens), prompt, self._model, held
        )
        return write_signed(self._secret, ticket)

    def ended(self) -> list[str]:
        """The requests whose leases were released or have expired. Each is named once."""
        with self._lock:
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

    def _handle(self, request: Request) -> Reply | None:
        with self._lock:
            return self._leases.handle(request, time.monotonic())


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
