"""The prefiller's end of a connection, which gathers chunks into slots for the decoder to read.

An answer keeps one of the listener's threads, and holds slots only while it does. It ends early if
other decoders need either, so a decoder that is slow or frozen starves nobody.
"""

import select
import time
from collections import deque

from kvconn.errors import TransferError
from kvconn.handoff.transports.base import Handshake, HandshakeReply
from kvconn.handoff.transports.nixl.messages import Acceptance, ChunkNotice, SlotRead, StagingOffer
from kvconn.handoff.transports.nixl.staging import Staging
from kvconn.handoff.transports.ring import CheckedRead, Ring, receive_read, tokens_fit
from kvconn.net.connection import TURN_CHECK_SECONDS
from kvconn.net.serving import (
    ATTACHED,
    TIMEOUTS_PER_STALL,
    TURN_SECONDS,
    ServedConnection,
    Serving,
    Wait,
)
from kvconn.rank import Rank

MAX_SLOTS_PER_ANSWER = 3
# These are shares of the option `timeout`.
READ_SHARE = 1 / 8  # While others wait, a decoder has this long to read a slot.
SLOT_SHARE = 1 / 2  # An answer waits this long for a slot, so the decoder hears of it in time.


def serve(
    rank: Rank, staging: Staging, connection: ServedConnection, handshake: Handshake
) -> Serving:
    """Answer a handshake, and then reads until the decoder hangs up."""
    timeout = rank.options.timeout
    stalled = Wait(select.POLLIN, TIMEOUTS_PER_STALL * timeout)
    pairs = handshake.pairs
    slot_bytes = min(handshake.slot_bytes, staging.slot_bytes)
    if not tokens_fit(rank, pairs, slot_bytes):
        connection.send(HandshakeReply(refusal="a token is too large for nixl_staging"))
        return
    connection.send(HandshakeReply(slot_bytes))
    metadata = staging.agent.metadata()
    connection.send(StagingOffer(metadata, staging.slots, staging.known, staging.seed))
    yield stalled
    acceptance = connection.receive(Acceptance)
    if acceptance.slot_bytes > slot_bytes:
        raise TransferError("the decoder asked for larger chunks than were offered")
    rings = staging.rings(pairs, acceptance.slot_bytes)
    caches = [ring.cache for ring in rings]
    while True:
        yield ATTACHED
        read = receive_read(connection, caches)
        unread = _Answer(staging, connection, timeout).run(rings[read.pair], read)
        for _ in range(unread):
            yield stalled
            connection.receive(SlotRead)


class _Answer:
    """The answer to one ReadRequest, which takes one turn of one thread."""

    def __init__(self, staging: Staging, connection: ServedConnection, timeout: float) -> None:
        self._staging = staging
        self._pool = staging.pool
        self._connection = connection
        self._timeout = timeout
        self._held: deque[int] = deque()  # The slots that the decoder has yet to read, in order.
        self._confirmed = 0
        self._too_slow = False

    def run(self, ring: Ring, read: CheckedRead) -> int:
        """Send the notices. Return how many slots were taken back before they had been read."""
        try:
            self._send_chunks(ring, read)
            while self._held and not self._too_slow:
                self._await_oldest()
        finally:
            for slot in self._held:
                self._pool.give_back(slot)
        self._connection.send(ChunkNotice(slot=None, confirmed=self._confirmed))
        return len(self._held)

    def _send_chunks(self, ring: Ring, read: CheckedRead) -> None:
        for chunk in ring.chunks(read.start, read.stop):
            slot = self._take_slot()
            if slot is None:
                return
            self._held.append(slot)
            chunk = chunk._replace(slot=slot)
            checksum = self._staging.copy(ring.gather(read.blocks, chunk), chunk)
            self._connection.send(ChunkNotice(slot, checksum))
            if self._turn_is_over():
                return

    def _take_slot(self) -> int | None:
        """Return a slot for the next chunk, or None if the answer must end."""
        while self._held:
            if len(self._held) < MAX_SLOTS_PER_ANSWER:
                slot = self._pool.take_further()
                if slot is not None:
                    return slot
            self._await_oldest()
            if self._too_slow:
                return None
        return self._pool.take(SLOT_SHARE * self._timeout)

    def _await_oldest(self) -> None:
        """Confirm the oldest chunk once the decoder has read it, or find the decoder too slow."""
        began = time.monotonic()
        while not self._connection.ready(select.POLLIN, TURN_CHECK_SECONDS):
            others_wait = self._pool.is_wanted() or self._connection.others_wait()
            allowed = READ_SHARE * self._timeout if others_wait else self._timeout
            if time.monotonic() - began > allowed:
                self._too_slow = True
                return
        self._connection.receive(SlotRead)
        self._confirmed += 1
        self._pool.give_back(self._held.popleft())

    def _turn_is_over(self) -> bool:
        connection = self._connection
        return connection.others_wait() and time.monotonic() - connection.turn_began > TURN_SECONDS
