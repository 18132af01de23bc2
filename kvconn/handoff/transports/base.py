"""The contract between a connector and a back end.

A back end only moves bytes. Whether they were the right ones is settled by the lease, which the
connector confirms afterwards.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple, Protocol

from kvconn.cache.groups import SlicesByPair
from kvconn.cache.plan import Blocks
from kvconn.copy.base import Copier, Fence
from kvconn.errors import TransferError
from kvconn.net import wire
from kvconn.net.connection import Connection
from kvconn.rank import Rank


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
    for the prefiller has a deadline. Only its session's thread calls it, one transfer at a time.
    """

    transport: str  # The name that results and metrics give as their back end.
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


class StepwiseTransfer:
    """A transfer that waits for its fence and then reads one range in each poll."""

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
        self._fence: Fence | None = after

    def poll(self) -> bool:
        if self._fence:
            with self._copier.device_context():
                self._fence.synchronize()
            self._fence = None
        if self._ranges:
            self._read(self._ranges.popleft())
        return not self._ranges


@wire.message("Open")
class Handshake(NamedTuple):
    backend: str
    pairs: SlicesByPair
    slot_bytes: int  # the most that the decoder takes in one chunk
    codec_bytes: int = 0  # the same for a compressed one, if it takes any
    device: str = ""


@wire.message("Welcome")
class HandshakeReply(NamedTuple):
    slot_bytes: int = 0
    refusal: str = ""
    codec_bytes: int = 0
    codec_device: str = ""
    insists: bool = False  # on compressing
    hashed: bool = False  # raw chunks have XXH3 in place of the checksum


def open_connection(
    rank: Rank, address: str, request: Handshake, stack: ExitStack
) -> tuple[Connection, HandshakeReply]:
    """A link that `stack` will close, and the prefiller's terms."""
    link = Connection.dial(address, rank.secret, rank.options.timeout)
    stack.callback(link.close)
    link.send(request)
    welcome = link.receive(HandshakeReply)
    if welcome.slot_bytes < 1:
        raise TransferError(f"the prefiller refused: {welcome.refusal}")
    most = min(request.codec_bytes, welcome.slot_bytes)
    if welcome.slot_bytes > request.slot_bytes or not 0 <= welcome.codec_bytes <= most:
        raise TransferError("the prefiller would send larger chunks than were asked for")
    if welcome.hashed and request.device != "cpu":
        raise TransferError("the prefiller would send a hash that a GPU cannot check")
    return link, welcome
