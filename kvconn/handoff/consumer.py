"""The decoder's scheduler side: turn a ticket into a grant, or into a miss with its cause."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self, overload

from kvconn.config.options import Options
from kvconn.errors import TransferError
from kvconn.handoff.control import ControlClient
from kvconn.handoff.lease_table import LeaseTableView
from kvconn.handoff.protocol.claims import Claims
from kvconn.handoff.protocol.messages import LeaseReply
from kvconn.handoff.protocol.tickets import Ticket, prompt_digest
from kvconn.handoff.transports import shm
from kvconn.loads import Grant
from kvconn.net.wire import is_store_ticket, read_signed
from kvconn.rank import Endpoint
from kvconn.tracing import span

TICK_SECONDS = 0.2
LOCKED_WAIT_SECONDS = 0.001
BOARD_MARGIN_SECONDS = 1  # a lease nearer its end than this could lapse before the claim arrives


class Consumer:
    """One for each engine. `ranks` has the `endpoint` of every rank's Connector. Thread-safe."""

    def __init__(
        self,
        model: Mapping[str, str],
        ranks: Sequence[Endpoint],
        parsed: Options | None = None,
        **options: Any,
    ) -> None:
        settings = parsed or Options.parse(options)
        self._claims = Claims(model, ranks, settings.timeout)
        self._secret = settings.secret
        self._client = ControlClient(self._secret)
        self._timeout = settings.timeout
        self._maps = settings.map_gpu and _mappable(ranks)
        self._boards: dict[bytes, LeaseTableView] = {}
        self._boards_wanted: dict[bytes, str] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="kvconn-claims", daemon=True)
        self._thread.start()

    def claim(
        self, request_id: str, ticket: str, tokens: Sequence[int], *, context: bytes = b""
    ) -> None:
        """Start claiming `ticket` for this prompt. The lease is kept alive until `release`."""
        prompt, nonce = prompt_digest(tokens, context), os.urandom(16)
        with span("claim", request_id), self._lock:
            if self._closed.is_set():
                raise RuntimeError("this Consumer is closed")
            try:
                if is_store_ticket(ticket):
                    raise TransferError("the hand-off goes through a store; set the option store")
                decoded = read_signed(self._secret, Ticket, ticket)
            except TransferError as error:
                self._claims.refuse(request_id, nonce, str(error))
            else:
                board, now = self._boards.get(decoded.engine), time.monotonic()
                posted = bool(board and board.holds(decoded.lease, now + BOARD_MARGIN_SECONDS))
                self._claims.open(request_id, nonce, decoded, prompt, len(tokens), posted, now)
                self._send()

    @overload
    def grant(self, request_id: str, timeout: None = None) -> Grant: ...
    @overload
    def grant(self, request_id: str, timeout: float) -> Grant | None: ...
    def grant(self, request_id: str, timeout: float | None = None) -> Grant | None:
        """The grant, or None if the prefiller's answer takes longer than `timeout`.

        Raises TransferError for a miss. With no `timeout` it waits for one or the other.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        asked = False
        while True:
            with self._lock:
                claim = self._claims.get(request_id)
                if claim is None:
                    raise ValueError(f"request {request_id!r} has no claim; call claim first")
                if claim.miss:
                    raise TransferError(claim.miss)
                left = deadline - time.monotonic()
                if claim.grant or (asked and left <= 0):
                    return claim.grant
                self._exchange(min(left, LOCKED_WAIT_SECONDS))
                asked = True

    def release(self, request_id: str) -> None:
        """Let the prefiller have its blocks back. Harmless if there is no claim."""
        with self._lock:
            if self._claims.get(request_id):
                with span("release", request_id):
                    self._claims.close(request_id)
                    self._send()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._claims.close_all()
            self._send()
            self._client.close()
        self._thread.join()
        while self._boards:
            self._boards.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _exchange(self, wait: float) -> None:
        replies = self._client.receive(wait)
        while replies:
            for reply in replies:
                self._receive(reply)
            replies = self._client.receive(0)
        # Only after the replies, or a pause of this process would pass for the peer's silence.
        self._claims.tick(time.monotonic())
        self._send()

    def _receive(self, reply: LeaseReply) -> None:
        ticket, engine = self._claims.receive(reply, time.monotonic()), reply.engine
        # A ring needs the prefiller awake, which only an answer shows. A mapping does not.
        if ticket and engine and self._maps and _mappable(engine.ranks):
            self._boards_wanted[ticket.engine] = engine.lease_table

    def _send(self) -> None:
        for ticket, request in self._claims.take_notes():
            board = self._boards.get(ticket.engine)
            if not (board and board.tell(request)):
                self._claims.sent_as_message(request)
                self._client.send(ticket.address, request)
        for address, request in self._claims.take_messages():
            self._client.send(address, request)

    def _renew(self) -> None:
        while not self._closed.wait(TICK_SECONDS):
            with self._lock:
                if not self._closed.is_set():
                    self._exchange(0)
                    self._client.drop_idle()
                for engine in [key for key, board in self._boards.items() if not board.alive()]:
                    self._boards.pop(engine).close()
                wanted, self._boards_wanted = self._boards_wanted, {}
            for engine in wanted.keys() - self._boards.keys():
                # Without its board, every claim asks.
                with contextlib.suppress(OSError, ValueError, TransferError):
                    self._boards[engine] = LeaseTableView(
                        wanted[engine], self._secret, self._timeout
                    )


def _mappable(ranks: Sequence[Endpoint]) -> bool:
    return all(rank.cache.device == "cuda" and shm.NAME not in rank.absent for rank in ranks)
