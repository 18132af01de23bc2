"""The messages on a connection of the shm transport.

    Decoder                         Prefiller
    Hello                   ->
                            <-      Export
                            <-      Descriptor, for each VMM allocation

If both have named their GPU, which the first release does not, and the cache was exported:

                            <-      Trial
                            <-      Descriptor, if the trial's memory is VMM
    TrialDone               ->

A decoder that has mapped the cache says no more, but stays connected so that it can tell when the
prefiller goes. A decoder that wants a ring goes on:

    RingRequest             ->
                            <-      RingShape
    ReadRequest             ->      (and from here again for each read)
                            <-      Filled, for each chunk
    Drained, for each chunk ->
"""

from typing import NamedTuple

from kvconn.cache.groups import SlicesByPair
from kvconn.net import wire

NAME = "shm"


@wire.message("Hello")
class Hello(NamedTuple):
    """Says whether the decoder wants to map the prefiller's GPU memory."""

    map_gpu: bool
    gpu: bytes = b""  # The UUID of the decoder's GPU, if it wants to map.


class Allocation(NamedTuple):
    """One allocation of GPU memory, at its address in the prefiller's process."""

    address: int
    size: int
    ipc_handle: bytes  # This is empty for VMM memory, which is shared by a file descriptor.


@wire.message("Export")
class Export(NamedTuple):
    """Lists the allocations that hold the prefiller's cache, or says why they cannot be mapped."""

    allocations: tuple[Allocation, ...]
    refusal: str = ""
    gpu: bytes = b""  # The UUID of the prefiller's GPU, if it has exported its cache.


@wire.message("Trial")
class Trial(NamedTuple):
    """Offers random bytes, in memory of the same kind as the cache's, for the decoder to read.

    It goes before one end of a pipe, which the decoder closes once it has unmapped everything.
    """

    address: int
    allocation: Allocation
    digest: bytes  # The SHA-256 of the bytes.


@wire.message("TrialDone", noun="end of a trial")
class TrialDone(NamedTuple):
    """Says that the prefiller may draw new bytes for the next trial."""


@wire.message("Handle")
class Descriptor(NamedTuple):
    """Goes before the file descriptor of one VMM allocation.

    The lease table uses it too, both to ask for its file descriptors and to send them.
    """


@wire.message("WantRing")
class RingRequest(NamedTuple):
    """Asks for a ring, and names the heads that will be read through it."""

    pairs: SlicesByPair
    slot_bytes: int = 0  # The largest slot that the decoder wants, or 0 for any.


@wire.message("RingShape")
class RingShape(NamedTuple):
    """Describes the ring, and goes before the file descriptor of its memory."""

    slots: int
    slot_bytes: int


@wire.message("Filled", noun="notice of a full slot")
class Filled(NamedTuple):
    """Says that the next chunk is in its slot."""


@wire.message("Drained", noun="notice of a free slot")
class Drained(NamedTuple):
    """Says that the oldest full slot may be filled again."""
