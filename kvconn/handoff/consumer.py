"""The decoder's scheduler in a hand-off: turn a ticket into a grant, or into a miss with its cause.

The rules are in protocol/claims.py. This module gives them a clock, sockets and a lock.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self, overload

from kvconn.bounded import BoundedDict
from kvconn.config.options import Options
from kvconn.errors import Cause, Failure, TransferError
from kvconn.executor import Executor, start_thread
from kvconn.handoff.control import ControlClient
from kvconn.handoff.lease_table import LeaseTableView
from kvconn.handoff.limits import descriptor_budget
from kvconn.handoff.protocol.claims import Claims
from kvconn.handoff.protocol.compatibility import can_map
from kvconn.handoff.protocol.messages import LeaseReply, LeaseRequest
from kvconn.handoff.protocol.tickets import PrefillerAddress, Ticket, prompt_digest
from kvconn.loads import Grant
from kvconn.net.wire import is_store_ticket, read_signed
from kvconn.rank import Endpoint
from kvconn.tracing import span

log = logging.getLogger(__name__)

TICK_SECONDS = 0.2  # How often the Consumer's thread looks for claims to renew.
LOCKED_WAIT_SECONDS = 0.001  # How long `grant` may wait for a reply while it holds the lock.
LEASE_MARGIN_SECONDS = 1  # A lease nearer its end could expire before a one-way claim is read.
TABLE_THREADS = 4
TABLES_PER_DESCRIPTOR = 1 / 48  # A table holds three, so all take a 16th of `ulimit -n`.
MAX_TABLE_ADDRESSES = 1024


class Consumer:
    """An engine's claims. `ranks` has the `endpoint` of every rank's Connector.

    Any thread may use it. The thread `kvconn-claims` renews the claims, however long a step takes.
    It never waits for a prefiller, so the `kvconn-tables` threads open the lease tables.
    """

    def __init__(
        self,
        model: Mapping[str, str],
        ranks: Sequence[Endpoint],
        parsed: Options | None = None,
        **options: Any,
    ) -> None:
        settings = parsed or Options.parse(options)
        self._claims = Claims(model, ranks, settings.timeout, settings.map_gpu)
        self._secret = settings.secret
        self._timeout = settings.timeout
        self._client = ControlClient(self._secret, needed=self._claims.addresses)
        self._reads_in_place = settings.map_gpu and can_map(ranks)
        # These three go by the engine id in tickets, and have the oldest entry first.
        self._lease_tables: dict[bytes, LeaseTableView] = {}
        # A table that is neither open nor being opened is opened at its engine's next grant.
        self._table_addresses = BoundedDict[bytes, str](MAX_TABLE_ADDRESSES)
        self._tables_to_open: dict[bytes, str] = {}
        self._opener = Executor("kvconn-tables", TABLE_THREADS)
        self._has_news = False  # Whether a reply has come since `receive` last returned.
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = start_thread("kvconn-claims", self._renew)

    def claim(
        self, request_id: str, ticket: str, tokens: Sequence[int], *, context: bytes = b""
    ) -> None:
        """Start claiming `ticket` for this prompt. The lease is kept alive until `release`."""
        prompt = prompt_digest(tokens, context)
        nonce = os.urandom(16)
        with span("claim", request_id), self._lock:
            if self._closed.is_set():
                raise RuntimeError("this Consumer is closed")
            try:
                decoded = self._decode(ticket)
            except TransferError as error:
                self._claims.refuse(request_id, nonce, Failure.of(error))
                return
            now = time.monotonic()
            self._claims.open(
                request_id,
                decoded,
                nonce=nonce,
                prompt=prompt,
                tokens=len(tokens),
                in_lease_table=self._in_lease_table(decoded, now),
                now=now,
            )
            self._send()

    @overload
    def grant(self, request_id: str, timeout: None = None) -> Grant: ...

    @overload
    def grant(self, request_id: str, timeout: float) -> Grant | None: ...

    def grant(self, request_id: str, timeout: float | None = None) -> Grant | None:
        """Return the grant, or None if the prefiller's answer takes longer than `timeout`.

        A miss raises TransferError. With no `timeout`, this waits for a grant or a miss.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        exchanged = False  # Replies that have already come are read even if no time is left.
        while True:
            with self._lock:
                grant = self._current_grant(request_id)
                if grant:
                    return grant
                left = deadline - time.monotonic()
                if exchanged and left <= 0:
                    return None
                self._exchange(min(left, LOCKED_WAIT_SECONDS))
                exchanged = True

    # The next methods serve the adapters, and are not part of the public interface.

    def read_address(self, text: object) -> PrefillerAddress:
        """Check and decode what `Producer.sign` returned. A bad one raises TransferError."""
        return read_signed(self._secret, PrefillerAddress, text)

    def claim_early(
        self,
        request_id: str,
        prefiller: PrefillerAddress,
        call: str,
        tokens: Sequence[int],
        *,
        context: bytes = b"",
        arrival_seconds: float | None = None,
    ) -> None:
        """Act as `claim`, for a prompt of `call` that the prefiller may not even have got yet.

        Where streaming pays, `grant` returns a grant as soon as the prefill has begun. Once the
        prefill has ended, it returns a grant for the finished KV. The prefiller must get the prompt
        within `arrival_seconds`, or else within the option `timeout`.
        """
        ticket = prefiller.unfinished_ticket(call, tokens, context)
        with span("claim", request_id), self._lock:
            if self._closed.is_set():
                raise RuntimeError("this Consumer is closed")
            self._claims.open(
                request_id,
                ticket,
                nonce=os.urandom(16),
                prompt=ticket.prompt,
                tokens=len(tokens),
                in_lease_table=False,
                now=time.monotonic(),
                arrival_seconds=arrival_seconds,
            )
            self._send()

    def release_call(self, prefiller: PrefillerAddress, call: str) -> None:
        """Let the prefiller give up all unclaimed prompts of `call`, whatever they are."""
        ticket = prefiller.unfinished_ticket(call, tokens=(), context=b"")
        with self._lock:
            if not self._closed.is_set():
                self._claims.release_call(ticket, os.urandom(16))
                self._send()

    def receive(self, timeout: float) -> bool:
        """Take the prefillers' replies, and return whether any has come since the last call.

        If none has, this waits up to `timeout` for one.
        """
        with self._lock:
            if not self._closed.is_set():
                self._exchange(0 if self._has_news else timeout)
            has_news = self._has_news
            self._has_news = False
            return has_news

    def current_grant(self, request_id: str) -> Grant | None:
        """Act as `grant`, by the replies that have been taken so far. This makes no system call."""
        with self._lock:
            return self._current_grant(request_id)

    def is_unfinished(self, request_id: str) -> bool:
        """Return whether an early claim is still waiting for the end of its prefill."""
        with self._lock:
            claim = self._claims.get(request_id)
            return bool(claim and claim.ticket and claim.ticket.unfinished and not claim.miss)

    def tokens_in(self, ticket: str) -> int | None:
        """Return the number of tokens that a ticket was offered for, or None if it is bad."""
        try:
            return self._decode(ticket).tokens
        except TransferError:
            return None

    def is_for(self, ticket: str, tokens: Sequence[int], context: bytes) -> bool:
        """Return whether a ticket that `tokens_in` could read was offered for this very prompt."""
        return self._decode(ticket).prompt == prompt_digest(tokens, context)

    def first_token(self, request_id: str) -> bytes | None:
        """Return the `first_token` of a granted claim's ticket, or None if it is yet to come."""
        with self._lock:
            claim = self._claims.get(request_id)
            if claim is None or claim.grant is None or claim.ticket is None:
                return b""
            return None if claim.ticket.unfinished else claim.ticket.first_token

    def check_media(self, request_id: str) -> None:
        """Raise TransferError if the prefiller behind a grant processes media in another way."""
        with self._lock:
            mismatch = self._claims.media_mismatch(request_id)
        if mismatch:
            raise mismatch.as_error()

    def release(self, request_id: str) -> None:
        """Let the prefiller have its blocks back. This does nothing if there is no claim."""
        with self._lock:
            if self._claims.get(request_id) is None:
                return
            with span("release", request_id):
                self._claims.close(request_id)
                self._send()

    def close(self) -> None:
        """Release every claim, and wait briefly for those messages to leave."""
        with self._lock:
            self._closed.set()
            self._claims.close_all()
            self._send()
            self._client.close()
        self._thread.join()
        self._opener.cancel_waiting()
        self._opener.close()
        self._opener.join()
        while self._lease_tables:
            _, table = self._lease_tables.popitem()
            table.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _current_grant(self, request_id: str) -> Grant | None:
        claim = self._claims.get(request_id)
        if claim is None:
            raise ValueError(f"request {request_id!r} has no claim; call claim first")
        if claim.miss:
            raise claim.miss.as_error()
        return claim.grant

    def _decode(self, ticket: str) -> Ticket:
        if is_store_ticket(ticket):
            message = "the hand-off goes through a store; set the option store"
            raise TransferError(message, cause=Cause.ROLE)
        return read_signed(self._secret, Ticket, ticket)

    def _in_lease_table(self, ticket: Ticket, now: float) -> bool:
        table = self._lease_tables.pop(ticket.engine, None)
        if table is None:
            return False
        self._lease_tables[ticket.engine] = table  # It is now the most recently used.
        return table.holds(ticket.lease, now + LEASE_MARGIN_SECONDS)

    def _exchange(self, wait: float) -> None:
        """Take all replies, after waiting up to `wait` for the first, and send what is due."""
        replies = self._client.receive(wait)
        while replies:
            self._has_news = True
            for reply in replies:
                self._receive(reply)
            replies = self._client.receive(0)
        # Deadlines come after replies, or a pause of this process would look like a silent peer.
        self._claims.tick(time.monotonic())
        self._send()

    def _receive(self, reply: LeaseReply) -> None:
        engine = self._claims.engine_of(reply)
        granted = self._claims.receive(reply, time.monotonic())
        if engine is None or not self._reads_in_place:
            return
        # A lease table lists leases even while its prefiller is frozen. A copy in place still
        # works then, but any other copy would time out. So only a decoder that can copy in place
        # claims through the table.
        if reply.engine and can_map(reply.engine.ranks):
            self._table_addresses[engine] = reply.engine.lease_table
        # An early claim can get the description several replies before its grant.
        if granted and engine in self._table_addresses:
            self._tables_to_open[engine] = self._table_addresses.pop(engine)

    def _send(self) -> None:
        for ticket, request in self._claims.take_one_way():
            table = self._lease_tables.get(ticket.engine)
            if table is None or not table.send_one_way(request):
                self._claims.sent_as_message(request)
                self._send_message(ticket, request)
        for ticket, request in self._claims.take_messages():
            self._send_message(ticket, request)

    def _send_message(self, ticket: Ticket, request: LeaseRequest) -> None:
        try:
            self._client.send(ticket.address, request)
        except (TransferError, MemoryError) as error:
            self._claims.not_sent(request, Failure.of(error))

    def _renew(self) -> None:
        while not self._closed.wait(TICK_SECONDS):
            try:
                with self._lock:
                    if self._closed.is_set():
                        return
                    self._exchange(0)
                    self._client.drop_idle()
                    self._close_unused_tables()
                    self._start_opening_tables()
            except Exception:  # The process may be out of memory for a while.
                log.exception("kvconn: could not renew the claims on prefillers")

    def _close_unused_tables(self) -> None:
        """Close the tables that were hung up on, and the least recently used beyond the limit."""
        for engine, table in list(self._lease_tables.items()):
            if not table.alive():  # Its prefiller has ended, or was short of descriptors.
                self._close_table(engine)
        while len(self._lease_tables) > descriptor_budget() * TABLES_PER_DESCRIPTOR:
            self._close_table(next(iter(self._lease_tables)))

    def _close_table(self, engine: bytes) -> None:
        table = self._lease_tables.pop(engine)
        table.close()
        self._table_addresses[engine] = table.address

    def _start_opening_tables(self) -> None:
        while self._tables_to_open:
            engine, address = self._tables_to_open.popitem()
            opening = self._opener.submit(self._open_table, engine, address)
            if opening.done() and opening.exception():  # No thread could start.
                self._table_addresses[engine] = address

    def _open_table(self, engine: bytes, address: str) -> None:
        """Open a lease table. Without it, every claim on its prefiller waits for a reply."""
        try:
            table = LeaseTableView.open(address, self._secret, self._timeout)
        except ValueError:
            return  # The address makes no sense.
        except (OSError, MemoryError, TransferError):
            with self._lock:
                self._table_addresses[engine] = address
            return
        with self._lock:
            if table and self._lease_tables.setdefault(engine, table) is not table:
                table.close()
