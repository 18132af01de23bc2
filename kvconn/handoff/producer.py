"""The prefiller's scheduler in a hand-off: give out tickets, and learn when blocks may be reused.

The rules are in protocol/leases.py and protocol/announcements.py. This module gives them a clock,
sockets and a lock.
"""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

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
from kvconn.handoff.protocol.announcements import Announcements
from kvconn.handoff.protocol.leases import Leases
from kvconn.handoff.protocol.messages import EngineDescription, LeaseReply, LeaseRequest
from kvconn.handoff.protocol.tickets import (
    FAMILY_NAME_BYTES,
    PrefillerAddress,
    Table,
    Ticket,
    prompt_digest,
)
from kvconn.net.wire import write_signed
from kvconn.rank import Endpoint
from kvconn.tracing import span


class Producer:
    """An engine's leases. `ranks` has the `endpoint` of every rank's Connector.

    Any thread may use it. The thread `kvconn-leases` answers decoders, so none waits for a step.

    `partial` and `has_own_timeout` serve the SGLang adapter, and are not public.
    `EngineDescription` explains them.
    """

    def __init__(
        self,
        model: Mapping[str, str],
        ranks: Sequence[Endpoint],
        parsed: Options | None = None,
        *,
        partial: bool = False,
        has_own_timeout: bool = False,
        **options: Any,
    ) -> None:
        settings = parsed or Options.parse(options)
        if settings.backend == STORE:
            raise ValueError("a hand-off through a store needs no Producer; use Prefixes.offer")
        if not ranks or not all(rank.addresses for rank in ranks):
            raise ValueError("a Producer needs the endpoints of Connectors made with serve=True")
        self._model = model_digest(model)
        # A block id must be valid on every rank, so it is checked against the smallest cache.
        self._cache = min((rank.cache for rank in ranks), key=lambda cache: cache.num_blocks)
        self._packers = _table_packers(self._cache)
        self._secret = settings.secret
        self._engine_id = os.urandom(16)
        self._lock = threading.Lock()
        self._closed = False

        self._lease_table = LeaseTable(self._secret, settings)
        description = EngineDescription(
            dict(model), tuple(ranks), self._lease_table.address, partial, has_own_timeout
        )
        self._leases = Leases(description, settings.lease, self._lease_table)
        self._announcements = Announcements(self._leases, settings.lease, has_own_timeout)
        try:
            self._server = ControlServer(self._secret, settings, self._handle)
        except BaseException:
            self._lease_table.close()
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
        call: int = 0,
        held_tokens: int = 0,
        first_token: bytes = b"",
        announced: bool = False,
    ) -> str:
        """Return a ticket for the KV of `tokens`. Keep `blocks` until `ended` names the request.

        No decoder reads before the work now on the current CUDA stream is done, unless `written`
        says that the KV is complete already. `context` is whatever else the KV depends on.
        Among requests with the same `family`, the ticket of any one serves for all their prompts.
        If several calls use one `family`, give each its own `call`, so that none releases another.

        The last three arguments serve the adapters, and are not part of the public interface.
        `Ticket` explains two of them. With `announced`, the offer finishes the lease that
        `announce` began. If that has ended, nothing is held and the ticket is empty.
        """
        if len(tokens) == 0:
            raise ValueError("there is nothing to offer: tokens is empty")
        tables = []
        for packer, block_table in zip(self._packers, BlockTables.of(blocks), strict=True):
            tables.append(packer.pack(block_table, max(len(tokens), held_tokens)))
        ticket = Ticket(
            address=self._server.address,
            engine=self._engine_id,
            lease=os.urandom(16),
            tokens=len(tokens),
            prompt=prompt_digest(tokens, context),
            model=self._model,
            tables=tuple(tables),
            family=_family_digest(family, call),
            held_tokens=held_tokens,
            first_token=first_token,
        )
        is_written: Callable[[], bool] = _already_written
        if not written and self._cache.device == "cuda":
            is_written = _watch_current_stream(self._cache.gpu)

        with span("offer", request_id), self._changing_leases() as now:
            if self._closed:
                raise RuntimeError("this Producer is closed")
            if announced and not self._announcements.has(request_id):
                return ""
            self._read_one_way()
            ticket = self._announcements.offer(ticket, request_id, is_written, now)
        return write_signed(self._secret, ticket)

    @property
    def expired_leases(self) -> int:
        """The number of leases so far that ended because no decoder released them in time."""
        return self._leases.expired

    def ended(self) -> list[str]:
        """Return the requests whose leases were released or have expired. Each is named once."""
        with self._lock:
            return self._leases.take_ended(self._note_step())

    # The next methods serve the adapters, and are not part of the public interface. They are for a
    # request whose decoder starts at the same time.

    def address(self, resets: int, weights: str) -> PrefillerAddress:
        """Return what decoders need for `Consumer.claim_early`."""
        return PrefillerAddress(self._server.address, self._engine_id, self._model, resets, weights)

    def sign(self, address: PrefillerAddress) -> str:
        """Return an address as text for a router."""
        return write_signed(self._secret, address)

    def announce(
        self,
        request_id: str,
        address: PrefillerAddress,
        call: str,
        tokens: Sequence[int],
        *,
        context: bytes = b"",
        held_tokens: int = 0,
    ) -> None:
        """Let decoders claim a prompt of `call` that has just arrived. They wait for its prefill.

        They give up if `ended` is not called for the time in the option `lease`, unless the engine
        has its own timeout.
        """
        ticket = address.unfinished_ticket(call, tokens, context)
        ticket = ticket._replace(lease=os.urandom(16), held_tokens=held_tokens)
        with self._changing_leases() as now:
            self._announcements.announce(ticket, request_id, now)

    def is_announced(self, request_id: str) -> bool:
        """Return whether a request still has its unfinished lease."""
        with self._lock:
            return self._announcements.has(request_id)

    def is_claimed(self, request_id: str) -> bool:
        """Return whether a decoder waits for a request's unfinished lease."""
        with self._lock:
            return self._announcements.is_claimed(request_id)

    def outcomes(self) -> dict[str, bool]:
        """Act as `ended`, and say of each request whether its lease expired."""
        with self._lock:
            return self._leases.take_outcomes(self._note_step())

    def begin(self, request_id: str) -> bytes | None:
        """Let decoders stream a request's KV. Return its unfinished lease, if it has one."""
        with self._changing_leases():
            return self._announcements.begin(request_id)

    def interrupt(self, request_id: str) -> None:
        """Disown what a request has streamed. This must come before its blocks are written anew."""
        with self._changing_leases():
            self._announcements.interrupt(request_id, os.urandom(16))

    def withdraw(self, request_id: str) -> None:
        """End a request's unfinished lease. This must come before its blocks are reused."""
        with self._changing_leases() as now:
            self._announcements.withdraw(request_id, now)

    def revoke(self, request_id: str) -> None:
        """End a request's lease, finished or not. Its blocks may be reused at once."""
        with self._changing_leases() as now:
            self._announcements.withdraw(request_id, now)
            self._leases.revoke(request_id)

    def close(self) -> None:
        """End every lease. No load is confirmed after this."""
        with self._changing_leases() as now:
            self._closed = True
            self._announcements.end_all(now)
            self._leases.end_all()
        self._server.close()
        self._lease_table.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _note_step(self) -> float:
        """Record that the engine still runs, and return the time. The caller holds the lock."""
        self._read_one_way()
        now = time.monotonic()
        self._announcements.stepped(now)
        return now

    def _handle(self, request: LeaseRequest, sender: bytes) -> LeaseReply | None:
        with self._changing_leases() as now:
            self._read_one_way()
            return self._announcements.handle(request, sender, now)

    @contextmanager
    def _changing_leases(self) -> Iterator[float]:
        """Hold the lock and give the time. Afterwards, tell the decoders what has changed."""
        with self._lock:
            yield time.monotonic()
            updates = self._announcements.take_updates()
        if updates:
            self._server.tell(updates)

    def _read_one_way(self) -> None:
        """Apply the claims and releases that decoders on this host have left; see lease_table.py.

        This must precede anything that can end a lease.
        """
        if len(self._leases) == 0:  # An idle engine's step then costs no system call.
            return
        for request in self._lease_table.take_one_way():
            self._leases.handle(request, time.monotonic(), one_way=True)


class _TablePacker(NamedTuple):
    """Checks one cache group's block tables, and packs them for tickets."""

    group: Group
    cache: CacheSpec  # With the group's block size.

    def pack(self, blocks: Blocks, tokens: int) -> Table:
        if self.group.listed_blocks:
            return Table.pack(0, used_blocks(self.cache, blocks, 0, len(blocks)))
        dropped = 0
        if not self.group.full_attention:
            dropped = int(np.count_nonzero(np.equal(blocks, NULL_BLOCK)))
        start = dropped * self.group.block_size
        # A recurrent state takes one block, however long its prompt is.
        stop = self.group.block_size if self.group.state else tokens
        used = used_blocks(self.cache, blocks, start, max(stop - start, 0))
        return Table.pack(dropped, used)


def _table_packers(cache: CacheSpec) -> list[_TablePacker]:
    packers = []
    for group in cache.table_groups:
        num_blocks = group.listed_blocks or cache.num_blocks
        of_group = cache._replace(num_blocks=num_blocks, block_size=group.block_size)
        packers.append(_TablePacker(group, of_group))
    return packers


def _family_digest(family: str, call: int) -> bytes:
    if not family:
        return b""
    # A client may choose the name, so it can have any length and need not be valid Unicode.
    name = hashlib.sha256(family.encode(errors="surrogatepass")).digest()[:FAMILY_NAME_BYTES]
    return name + b"%d" % call if call else name


def _already_written() -> bool:
    return True


def _watch_current_stream(gpu: int) -> Callable[[], bool]:
    """Return a function that tells any thread whether the work now on the stream is done."""
    refuse_capture()
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(gpu))

    def is_done() -> bool:
        with on_device(gpu):
            return event.query()

    return is_done
