"""The list of transports, which a rank serves and from which it chooses one for each peer."""

import logging
import os
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvconn.bounded import BoundedDict
from kvconn.cache.groups import SlicesByPair
from kvconn.cache.slots import token_bytes
from kvconn.copy.driver import CudaError
from kvconn.copy.free_memory import OutOfGpuMemory
from kvconn.errors import LIMIT_CAUSES, Cause, Failure, TransferError, cause_of
from kvconn.handoff.progress import ProgressServer
from kvconn.handoff.protocol.messages import lacking, no_transport
from kvconn.handoff.transports.base import (
    PROGRESS,
    FailedTrial,
    Handshake,
    HandshakeReply,
    LocalTransport,
    NetworkTransport,
    Reader,
    RowRange,
    Transport,
    Unusable,
)
from kvconn.handoff.transports.nccl import NcclTransport
from kvconn.handoff.transports.nixl import AllSlotsAbandoned, NixlTransport
from kvconn.handoff.transports.ring import MAX_TRIAL_ROWS
from kvconn.handoff.transports.shm import ShmTransport
from kvconn.handoff.transports.tcp import TcpTransport
from kvconn.net.listener import Listener
from kvconn.net.serving import ServedConnection, Serving
from kvconn.net.sockets import machine_id
from kvconn.rank import Endpoint, Rank

log = logging.getLogger(__name__)

# These are tried in order, so the fastest comes first. `config.options.TRANSPORTS` repeats their
# names, since options are parsed in processes that must not import a transport.
TRANSPORT_CLASSES: tuple[type[Transport], ...] = (
    ShmTransport,
    NixlTransport,
    NcclTransport,
    TcpTransport,
)

TRIAL_BYTES = 32 << 20
MAX_CHOICES = 64
MAX_KNOWN_PEERS = 4096

_TRANSPORT_ERRORS = (CudaError, OSError, TransferError)


class Choice(NamedTuple):
    """The transport that was chosen for one rank of a prefiller, and why."""

    peer: str
    transport: str
    explanation: str
    passed_over: dict[str, str]  # The reason against each transport that is usually faster.
    slow: bool  # The path is much slower than this rank's options should give.

    def describe(self) -> str:
        passed_over = "".join(f"; not {name}: {why}" for name, why in self.passed_over.items())
        return f"{self.transport}: {self.explanation}{passed_over}"


@dataclass
class _History:
    """What a rank remembers of a peer, since it connects again whenever it has been idle."""

    transport: str = ""  # The latest choice.
    lost_trials: dict[str, Failure] = field(default_factory=dict)


class _Candidates:
    """The readers that one call of `connect` opens to a peer, each only once it is needed."""

    def __init__(
        self,
        transports: dict[str, Transport],
        peer: Endpoint,
        pairs: SlicesByPair,
        rejected: dict[str, Failure],
        history: _History,
    ) -> None:
        self._transports = transports
        self._peer = peer
        self._pairs = pairs
        self._rejected = rejected
        self._history = history
        self._readers: dict[str, Reader] = {}

    def open(self, name: str) -> Reader | None:
        """Return a transport's reader. If it cannot connect, add the reason to `rejected`."""
        if name not in self._readers and name not in self._rejected:
            try:
                self._readers[name] = self._transports[name].connect(self._peer, self._pairs)
            except TimeoutError:
                raise
            except _TRANSPORT_ERRORS as error:
                _raise_if_limit(error)
                self._rejected[name] = Failure.of(error)
                if isinstance(error, FailedTrial):
                    self._history.lost_trials[name] = self._rejected[name]
        return self._readers.get(name)

    def open_fallback(self) -> Reader | None:
        """Return the reader of the first transport that connects and needs no trial."""
        for name, transport in self._transports.items():
            if not transport.needs_trial and (reader := self.open(name)):
                return reader
        return None

    def keep(self, name: str) -> Reader:
        """Return a reader that `close` will leave open."""
        return self._readers.pop(name)

    def close(self) -> None:
        with ExitStack() as stack:  # All are closed, even if one raises.
            for reader in self._readers.values():
                stack.callback(reader.close)


class Transports:
    """The transports that one rank can use, and the listeners on which it serves them.

    The connector's thread makes, pauses, resumes and closes it. Any thread may call `connect`.
    The listeners also serve `progress`, so that streams need no further port.
    """

    def __init__(self, rank: Rank, serve: bool) -> None:
        self._rank = rank
        self._usable: dict[str, Transport] = {}  # By name, fastest first.
        self._absent: dict[str, str] = {}  # The reason for each of the others.
        self._listeners: list[Listener] = []
        self.choices: list[Choice] = []  # The latest few, oldest first.
        self._lock = threading.Lock()
        self._histories = BoundedDict[tuple[str, ...], _History](MAX_KNOWN_PEERS)
        with ExitStack() as stack:
            for transport_class in TRANSPORT_CLASSES:
                self._add(transport_class, serve, stack)
            self.progress = stack.enter_context(closing(ProgressServer(rank)))
            addresses, progress_address = self._listen(stack) if serve else ({}, "")
            self._stack = stack.pop_all()
        # A decoder of the first release fails on a transport that is in neither of these two lists.
        self.endpoint = Endpoint(
            cache=rank.cache,
            addresses=addresses,
            absent=self._absent,
            machine=machine_id(),
            rdma=os.path.isdir("/dev/infiniband"),
            streams=True,
            encrypts=rank.options.encrypt,
            progress_address=progress_address,
            layer_groups=self.progress.layer_groups if progress_address else (),
        )

    def connect(self, peer: Endpoint, pairs: SlicesByPair, name: str) -> Reader:
        """Return a reader over the fastest transport that works. `name` is the peer's in the log.

        This raises TransferError if none works. A silent peer ends the search with TimeoutError.
        """
        history = self._history_of(peer)
        rejected = self._rule_out(peer, history)
        with closing(_Candidates(self._usable, peer, pairs, rejected, history)) as candidates:
            chosen = self._choose(candidates, pairs, history)
            if chosen is None:
                raise _no_transport_error(rejected)
            reader = candidates.keep(chosen)
        choice = self._record_choice(name, chosen, reader, history.lost_trials | rejected)
        level = logging.WARNING if choice.slow else logging.INFO
        if choice.transport == history.transport:
            level = logging.DEBUG
        history.transport = choice.transport
        log.log(level, "kvconn: loading from %s over %s", name, choice.describe())
        return reader

    def pause(self) -> None:
        """Hang up on every decoder, and return once nothing reads the cache for one."""
        for listener in self._listeners:
            listener.pause()
        for transport in self._usable.values():
            transport.pause()

    def resume(self) -> None:
        for listener in self._listeners:
            listener.resume()

    def close(self) -> None:
        self._stack.close()

    def _add(self, transport_class: type[Transport], serve: bool, stack: ExitStack) -> None:
        """Make a transport, or note why it is absent. One that the options force must be usable."""
        name = transport_class.name
        backend = self._rank.options.backend
        if backend not in (name, "auto"):
            self._absent[name] = f"backend is {backend}"
            return
        try:
            if self._rank.options.encrypt and _leaves_host_in_the_clear(transport_class):
                raise Unusable("it cannot encrypt, and the option encrypt is set")
            transport = transport_class(self._rank)
            transport.prepare(serve)
        except Unusable as error:
            if backend == name:
                raise ValueError(f"kvconn option backend={name!r}: {error}") from None
            self._absent[name] = str(error)
            return
        stack.callback(transport.close)
        self._usable[name] = transport

    def _listen(self, stack: ExitStack) -> tuple[dict[str, str], str]:
        """Start to serve. Return the address of each usable transport, and that of progress."""
        secret = self._rank.secret
        options = self._rank.options

        def keep(listener: Listener) -> str:
            self._listeners.append(listener)
            stack.callback(listener.close)
            return listener.address

        addresses = {}
        port_address = None
        for name, transport in self._usable.items():
            if isinstance(transport, LocalTransport):
                addresses[name] = keep(Listener(transport.serve, secret, options))
                continue
            if port_address is None:
                port_address = keep(Listener(self._serve_port, secret, options, tcp=True))
            addresses[name] = port_address
        if addresses and port_address is None:  # A rank with only local transports opens no port.
            port_address = keep(Listener(self._serve_port, secret, options))
        return addresses, port_address or ""

    def _serve_port(self, connection: ServedConnection) -> Serving:
        """Pass a connection on the TCP port to the transport that its handshake names."""
        handshake = connection.receive(Handshake)
        transport = self._usable.get(handshake.backend)
        if handshake.backend == PROGRESS:
            yield from self.progress.serve(connection)
        elif isinstance(transport, NetworkTransport):
            yield from transport.serve(connection, handshake)
        else:
            connection.send(HandshakeReply(refusal=f"it does not serve {handshake.backend!r}"))

    def _history_of(self, peer: Endpoint) -> _History:
        key = tuple(peer.addresses.values())  # These are new whenever a prefiller starts.
        with self._lock:
            history = self._histories.get(key) or _History()
            self._histories[key] = history
        return history

    def _rule_out(self, peer: Endpoint, history: _History) -> dict[str, Failure]:
        """Return the transports that are not worth trying with a peer, each with its reason."""
        rejected = {name: Failure(why) for name, why in lacking(peer, self.endpoint).items()}
        for name in self._usable.keys() - peer.addresses.keys():
            rejected.setdefault(name, Failure("the prefiller does not serve it"))
        shared = [name for name in self._usable if name not in rejected]
        for name in shared[:-1]:  # The last has no fallback, so it is tried in any case.
            if name in history.lost_trials:
                rejected[name] = history.lost_trials[name]
            elif objection := self._usable[name].objection(self.endpoint, peer):
                rejected[name] = Failure(objection)
        return rejected

    def _choose(
        self, candidates: _Candidates, pairs: SlicesByPair, history: _History
    ) -> str | None:
        """Return the first transport that connects, and that wins its trial if it needs one."""
        for name, transport in self._usable.items():
            reader = candidates.open(name)
            if reader is None:
                continue
            has_won_before = name == history.transport
            if has_won_before or not transport.needs_trial:
                return name
            fallback = candidates.open_fallback()
            if fallback is None:
                return name
            why_not = _run_trial(reader, fallback, token_bytes(self._rank.cache, pairs[0]))
            if why_not is None:
                return name
            history.lost_trials[name] = Failure(why_not)
        return None

    def _record_choice(
        self, peer: str, chosen: str, reader: Reader, rejected: dict[str, Failure]
    ) -> Choice:
        transport = self._usable[chosen]
        faster = TRANSPORT_CLASSES[: TRANSPORT_CLASSES.index(type(transport))]
        choice = Choice(
            peer=peer,
            transport=reader.transport,
            explanation=reader.explanation,
            passed_over={other.name: rejected[other.name].message for other in faster},
            slow=transport.is_slow(reader),
        )
        self.choices.append(choice)
        del self.choices[:-MAX_CHOICES]
        return choice


def _leaves_host_in_the_clear(transport_class: type[Transport]) -> bool:
    return issubclass(transport_class, NetworkTransport) and not transport_class.can_encrypt


def _raise_if_limit(error: Exception) -> None:
    """Keep a passing shortage from leaving a peer on a slower transport for good.

    GPU memory and NIXL's abandoned slots are the exceptions, since they stay short and the slower
    transports need neither.
    """
    stays_short = isinstance(error, OutOfGpuMemory | AllSlotsAbandoned)
    if cause_of(error) in LIMIT_CAUSES and not stays_short:
        raise Failure.of(error).as_error() from error


def _no_transport_error(rejected: dict[str, Failure]) -> TransferError:
    message = no_transport({name: failure.message for name, failure in rejected.items()})
    causes = {failure.cause for failure in rejected.values()}
    # These tell an operator more than that no transport worked.
    for cause in (Cause.SECRET, Cause.TIMEOUT, *LIMIT_CAUSES):
        if cause in causes:
            return TransferError(message, cause=cause)
    return TransferError(message, cause=Cause.NO_TRANSPORT)


def _run_trial(challenger: Reader, fallback: Reader, row_bytes: int) -> str | None:
    """Time both readers. Return why the challenger loses, or None if it wins."""
    to_beat = _measure_speed(fallback, row_bytes)
    try:
        speed = _measure_speed(challenger, row_bytes)
    except _TRANSPORT_ERRORS as error:
        _raise_if_limit(error)
        return f"it failed a trial: {error!r}"
    if speed > to_beat:
        return None
    return f"it moved {speed:.3g} GB/s against {to_beat:.3g}"


def _measure_speed(reader: Reader, row_bytes: int) -> float:
    """Return GB/s. The prefiller sends its first block over and over, and the bytes are dropped."""
    rows = min(TRIAL_BYTES // row_bytes + 1, MAX_TRIAL_ROWS)
    trial = RowRange(pair=0, source=np.zeros(rows, np.uint32), dest=None, start=0, stop=rows)
    _time_transfer(reader, trial)  # The first transfer only warms the path up.
    seconds = _time_transfer(reader, trial)
    return rows * row_bytes / seconds / 1e9


def _time_transfer(reader: Reader, rows: RowRange) -> float:
    began = time.perf_counter()
    transfer = reader.submit([rows], after=_PassedFence())
    while not transfer.poll():
        pass
    return time.perf_counter() - began


class _PassedFence:
    """A fence that waits for nothing. A trial writes no block, so it need not follow the engine."""

    def synchronize(self) -> None:
        pass

    def passed(self) -> bool:
        return True
