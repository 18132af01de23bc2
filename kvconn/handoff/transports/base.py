"""The contract between a transport and the rest of kvconn.

A transport only moves bytes. Whether they were the right ones is settled by the lease, which the
session confirms afterwards. Three kinds of object take part, from the longest lived to the
shortest:

    Transport   One for each rank. It serves decoders, and opens readers.
    Reader      One for each prefiller rank that a decoder's rank reads from.
    Transfer    One for each load that is submitted to a reader.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import ClassVar, NamedTuple, Protocol

from kvconn.cache.groups import SlicesByPair
from kvconn.cache.plan import Blocks
from kvconn.copy.base import Copier, Fence
from kvconn.errors import Cause, TransferError
from kvconn.net import wire
from kvconn.net.connection import Connection, HungUp
from kvconn.net.serving import ServedConnection, Serving
from kvconn.rank import Endpoint, Rank

PROGRESS = "progress"  # A Handshake names this in place of a transport, in order to follow streams.


class RowRange(NamedTuple):
    """Rows `start` to `stop` of one group pair, to be copied between two block tables."""

    pair: int  # An index into the group pairs for which the reader was opened.
    source: Blocks
    dest: Blocks | None  # With None the bytes are dropped, as in a trial of speed.
    start: int
    stop: int


class Transfer(Protocol):
    """A copy that was submitted to a reader. The thread that submitted it polls it."""

    def poll(self) -> bool:
        """Advance the copy, and return whether it has ended.

        Once this has returned True or raised, nothing more is written and it is not called again.
        """


class Reader(Protocol):
    """Reads fixed group pairs of one prefiller rank's cache into this rank's cache.

    A one-sided reader needs nothing from the prefiller, so its `submit` and `poll` never wait and
    the model's thread may call them. Any other reader moves bytes inside `poll`, where each wait
    for the prefiller has a deadline. One thread at a time calls it, for one transfer at a time.
    """

    transport: str  # The value of `backend` in results and metrics.
    explanation: str  # How the bytes travel, for the log.
    one_sided: bool

    def submit(self, ranges: Sequence[RowRange], after: Fence) -> Transfer:
        """Start a copy that writes only after the fence. If this raises, nothing is in flight.

        After an error from a reader that is not one-sided, the caller may only close it.
        """

    def alive(self) -> bool:
        """Return at once whether the prefiller still serves the memory that it did at first."""

    def close(self) -> None:
        """Wait for any copy on the device, and free what the reader holds."""


@wire.message("Open")
class Handshake(NamedTuple):
    """A decoder's first message on a rank's TCP port."""

    backend: str  # The name of the transport that is to serve this connection.
    pairs: SlicesByPair
    slot_bytes: int  # The largest chunk that the decoder accepts.
    codec_bytes: int = 0  # The largest compressed chunk, or 0 if the decoder accepts none.
    device: str = ""  # Where the decoder's cache is.
    optional: bool = False  # The decoder has another socket, so a busy prefiller may refuse this.


@wire.message("Welcome")
class HandshakeReply(NamedTuple):
    """The terms on which the prefiller serves a connection."""

    slot_bytes: int = 0  # The size of a chunk, or 0 if the prefiller refuses.
    refusal: str = ""
    codec_bytes: int = 0  # The size of a chunk that is to be compressed, or 0 if none may be.
    codec_device: str = ""  # Where the prefiller would compress.
    force_compression: bool = False
    xxh3: bool = False  # Uncompressed chunks carry an XXH3 hash in place of kvconn's checksum.
    busy: bool = False  # The prefiller would refuse a further socket just now.


class Unusable(Exception):
    """A rank cannot use a transport at all. The message says why."""


class FailedTrial(TransferError):
    """A transport connected and then did not deliver, so `auto` should not try that peer again."""


class Transport(ABC):
    """One way of moving bytes, with whatever one rank shares among all of its peers.

    The constructor raises Unusable if the rank cannot use the transport. The connector's thread
    makes, pauses and closes it. Several threads may be connecting or serving at once.

    A transport derives from LocalTransport or NetworkTransport, which say how it is served.
    """

    name: ClassVar[str]  # The value of the option `backend` that selects it.

    # Whether it may connect and yet be slow. If so, `auto` keeps it only if it wins a trial of
    # speed against the next transport that connects and needs none.
    needs_trial: ClassVar[bool] = False

    def __init__(self, rank: Rank) -> None:
        self._rank = rank

    def prepare(self, serve: bool) -> None:  # noqa: B027
        """Take what depends on whether the rank serves. If this raises Unusable, hold nothing."""

    @abstractmethod
    def connect(self, peer: Endpoint, pairs: SlicesByPair) -> Reader:
        """Open a reader of the given heads of a prefiller's rank.

        TimeoutError means that the peer is silent, so that no other transport is worth trying.
        The search also ends if either end is out of threads, descriptors or host memory. After any
        other TransferError, CudaError or OSError, the next transport is tried.
        """

    def objection(self, ours: Endpoint, peer: Endpoint) -> str | None:
        """Return a reason not even to try this peer. It is asked only if there is a fallback."""
        return None

    def is_slow(self, reader: Reader) -> bool:
        """Return whether one of its readers is so much slower than usual as to merit a warning."""
        return False

    def pause(self) -> None:  # noqa: B027
        """Wait for any work that outlasts a connection. Every connection is closed by now."""

    def close(self) -> None:  # noqa: B027
        """Free what the transport holds. Every connection is closed by now."""


class LocalTransport(Transport):
    """A transport for one host. It is served on a Unix socket of its own."""

    @abstractmethod
    def serve(self, connection: ServedConnection) -> Serving:
        """Serve one decoder until it hangs up, in turns as net/serving.py describes."""


class NetworkTransport(Transport):
    """A transport that can reach other hosts. All of these share the rank's one TCP port.

    Its reader opens each connection with `open_connection`.
    """

    # Whether all of its bytes cross those connections, which the option `encrypt` protects.
    can_encrypt: ClassVar[bool] = False

    @abstractmethod
    def serve(self, connection: ServedConnection, handshake: Handshake) -> Serving:
        """Answer a handshake, and serve the decoder until it hangs up, as LocalTransport does."""


def open_connection(
    rank: Rank, address: str, handshake: Handshake, stack: ExitStack
) -> tuple[Connection, HandshakeReply]:
    """Connect to a rank's TCP port, and check the prefiller's terms. `stack` will disconnect."""
    try:
        connection, terms = _shake_hands(rank, address, handshake)
    except HungUp:  # A prefiller that is out of descriptors drops a newcomer that is slow to speak.
        connection, terms = _shake_hands(rank, address, handshake)
    stack.callback(connection.close)
    if terms.slot_bytes < 1:
        raise TransferError(f"the prefiller refused: {terms.refusal}", cause=Cause.CONNECTION)
    max_codec_bytes = min(handshake.codec_bytes, terms.slot_bytes)
    if terms.slot_bytes > handshake.slot_bytes or not 0 <= terms.codec_bytes <= max_codec_bytes:
        raise TransferError("the prefiller would send larger chunks than were asked for")
    if terms.xxh3 and handshake.device != "cpu":
        raise TransferError("the prefiller would send a hash that a GPU cannot check")
    return connection, terms


def _shake_hands(
    rank: Rank, address: str, handshake: Handshake
) -> tuple[Connection, HandshakeReply]:
    connection = rank.dial(address)
    try:
        connection.send(handshake)
        return connection, connection.receive(HandshakeReply)
    except BaseException:
        connection.close()
        raise


class TwoSidedReader(ABC):
    """The base of every reader that needs the prefiller to send. A subclass supplies `read`."""

    transport: str
    explanation: str
    one_sided = False

    def __init__(self, copier: Copier) -> None:
        self._copier = copier

    def submit(self, ranges: Sequence[RowRange], after: Fence) -> Transfer:
        return StepwiseTransfer(self._copier, self.read, ranges, after)

    @abstractmethod
    def read(self, rows: RowRange) -> None:
        """Copy one range. Once this has returned or raised, nothing more is written."""


class StepwiseTransfer:
    """A transfer that waits for its fence, and then reads one range in each poll."""

    def __init__(
        self,
        copier: Copier,
        read: Callable[[RowRange], None],
        ranges: Sequence[RowRange],
        after: Fence,
    ) -> None:
        self._copier = copier
        self._read = read
        self._ranges = deque(ranges)
        self._fence: Fence | None = after  # This is None once the fence has passed.

    def poll(self) -> bool:
        if self._fence is not None:
            with self._copier.device_context():
                self._fence.synchronize()
            self._fence = None
        if self._ranges:
            self._read(self._ranges.popleft())
        return not self._ranges
