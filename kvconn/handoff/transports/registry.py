"""The back ends that a rank has: serving them, and finding the fastest for each peer."""

import logging
import math
import os
import time
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

import numpy as np

from kvconn.cache.groups import SlicesByPair
from kvconn.cache.slots import token_bytes
from kvconn.config.options import TRANSPORTS
from kvconn.copy.driver import CudaError
from kvconn.copy.host import HostCopier
from kvconn.errors import TransferError
from kvconn.handoff.protocol.messages import lacking, no_backend
from kvconn.handoff.transports import nccl, shm, tcp
from kvconn.handoff.transports.base import Handshake, HandshakeReply, Reader, RowRange
from kvconn.handoff.transports.ring import MAX_PROBE_TOKENS
from kvconn.net.connection import Connection
from kvconn.net.listener import Listener
from kvconn.net.sockets import machine_id
from kvconn.rank import Endpoint, Rank

log = logging.getLogger(__name__)

RETRY_SECONDS = 600  # after NCCL has stalled on the way to a machine
PROBE_BYTES = 32 << 20


MAX_CHOICES = 64


class Choice(NamedTuple):
    """The transport that was chosen for one rank of a prefiller, and why."""

    peer: str
    transport: str
    explanation: str
    passed_over: dict[str, str]  # The reason against each transport that is usually faster.
    slow: bool  # The bytes pass through host memory, though the GPU's could have been mapped.

    def describe(self) -> str:
        passed_over = "".join(f"; not {name}: {why}" for name, why in self.passed_over.items())
        return f"{self.transport}: {self.explanation}{passed_over}"


class Transports:
    def __init__(self, rank: Rank, serve: bool) -> None:
        self._rank, chosen = rank, rank.options.backend
        absent = {n: f"backend is {chosen}" for n in TRANSPORTS if chosen not in (n, "auto")}
        self.choices: list[Choice] = []  # The latest, oldest first.
        self._listeners: list[Listener] = []
        self._stalls: dict[str, tuple[float, str]] = {}
        addresses: dict[str, str] = {}
        with ExitStack() as stack:
            if nccl.NAME not in absent:
                try:
                    self._hub = self._make_hub()
                    stack.callback(self._hub.close)
                except ValueError as error:
                    if chosen == nccl.NAME:
                        raise ValueError(f"kvconn option backend='nccl': {error}") from None
                    absent[nccl.NAME] = str(error)
            self._absent, self._compressor = absent, None
            if tcp.NAME not in absent and rank.options.compress is not False:
                self._compressor = stack.enter_context(closing(tcp.Compressor(rank)))
            local = partial(shm.serve, rank)
            remote = partial(Listener, self._attend, rank.secret, rank.options, tcp=True)
            for names, listen in ([shm.NAME], local), ([nccl.NAME, tcp.NAME], remote):
                if serve and (served := [name for name in names if name not in absent]):
                    self._listeners.append(listen())
                    stack.callback(self._listeners[-1].close)
                    addresses |= dict.fromkeys(served, self._listeners[-1].address)
            self._stack = stack.pop_all()
        self.endpoint = Endpoint(rank.cache, addresses, absent, machine_id(), _has_rdma())

    def connect(self, peer: Endpoint, legs: SlicesByPair, name: str) -> Reader:
        """A reader over the fastest back end that works. A silent peer ends the search."""
        reasons, readers, timeout = lacking(peer, self.endpoint), [], self._rank.options.timeout
        if not reasons.keys() & {nccl.NAME, tcp.NAME} and (why := self._against_nccl(peer)):
            reasons[nccl.NAME] = why
        with ExitStack() as failure:
            for backend in (name for name in TRANSPORTS if name not in reasons):
                began = time.monotonic()
                try:
                    readers.append(self._connect(backend, peer, legs))
                except TimeoutError:
                    raise
                except (CudaError, OSError, TransferError) as error:
                    reasons[backend] = str(error)
                    if backend == nccl.NAME and time.monotonic() - began > timeout:
                        self._stalls[peer.machine] = time.monotonic(), str(error)
                    continue
                failure.callback(readers[-1].close)
                if backend != nccl.NAME:  # NCCL may have fallen back to its own, slow sockets
                    break
            width = token_bytes(self._rank.cache, legs[0])
            if len(readers) == 2 and (why := _slower(readers[0], readers[1], width)):
                reasons[nccl.NAME] = why
                readers.reverse()
            failure.pop_all()
        if not readers:
            raise TransferError(no_backend(reasons))
        for reader in readers[1:]:
            reader.close()
        self._log(readers[0], name, reasons)
        return readers[0]

    def pause(self) -> None:
        for listener in self._listeners:
            listener.pause()
        if nccl.NAME not in self._absent:
            self._hub.settle()

    def resume(self) -> None:
        for listener in self._listeners:
            listener.resume()

    def close(self) -> None:
        self._stack.close()

    def _make_hub(self) -> nccl.NcclContext:
        options = self._rank.options
        if options.backend == "auto" and self._rank.cache.device == "cuda":
            # NCCL listens beyond loopback, on ports of its own choosing.
            if not options.host:
                raise ValueError("host is not set")
            if options.ports:
                raise ValueError("ports is set, and NCCL cannot keep to them")
        elif options.ports and options.backend == nccl.NAME:
            log.warning("kvconn: NCCL opens ports of its own choosing, beyond the option ports")
        return nccl.NcclContext(self._rank)

    def _attend(self, link: Connection) -> None:
        request = link.receive(Handshake)
        if request.backend in self._absent or request.backend not in (nccl.NAME, tcp.NAME):
            link.send(HandshakeReply(refusal=f"it does not serve {request.backend!r}"))
        elif request.backend == nccl.NAME:
            nccl.attend(self._hub, link, request)
        else:
            tcp.attend(self._rank, self._compressor, link, request)

    def _against_nccl(self, peer: Endpoint) -> str | None:
        """Setting NCCL up takes seconds, which is a waste where the outcome is known."""
        if peer.machine != self.endpoint.machine and not (peer.rdma and self.endpoint.rdma):
            return "without RDMA at both ends it would use sockets, more slowly than tcp"
        when, why = self._stalls.get(peer.machine, (-math.inf, None))
        return why if time.monotonic() - when < RETRY_SECONDS else None

    def _connect(self, backend: str, peer: Endpoint, legs: SlicesByPair) -> Reader:
        address = peer.addresses[backend]
        if backend == shm.NAME:
            return shm.connect(self._rank, address, peer.cache, legs)
        if backend == nccl.NAME:
            return nccl.NcclReader(self._hub, address, legs)
        return tcp.TcpReader(self._rank, self._compressor, address, legs)

    def _log(self, reader: Reader, name: str, reasons: dict[str, str]) -> None:
        options = self._rank.options
        faster = TRANSPORTS[: TRANSPORTS.index(reader.transport.removesuffix("-ring"))]
        slow = reader.transport == "shm-ring" and self._rank.cache.device == "cuda"
        choice = Choice(
            peer=name,
            transport=reader.transport,
            explanation=reader.explanation,
            passed_over={backend: reasons[backend] for backend in faster},
            slow=slow and options.map_gpu,
        )
        self.choices.append(choice)
        del self.choices[:-MAX_CHOICES]
        level = logging.WARNING if choice.slow else logging.INFO
        log.log(level, "kvconn: loading from %s over %s", name, choice.describe())


def _slower(reader: Reader, other: Reader, width: int) -> str | None:
    """Why `reader` loses a race against `other`, if it does."""
    to_beat = _speed(other, width)
    try:
        speed = _speed(reader, width)
    except (CudaError, OSError, TransferError) as error:
        return f"it failed a trial: {error!r}"
    return None if speed > to_beat else f"it moved {speed:.1f} GB/s against {to_beat:.1f}"


def _speed(reader: Reader, width: int) -> float:
    """In GB/s, once warm: the peer sends its first block over and over, and it is dropped."""
    tokens = min(PROBE_BYTES // width + 1, MAX_PROBE_TOKENS)
    for _ in range(2):
        began = time.perf_counter()
        transfer = reader.submit(
            [RowRange(0, np.zeros(tokens, np.uint32), None, 0, tokens)], HostCopier()
        )
        while not transfer.poll():
            pass
    return tokens * width / (time.perf_counter() - began) / 1e9


def _has_rdma() -> bool:
    return os.path.isdir("/dev/infiniband")
