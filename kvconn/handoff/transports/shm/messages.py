"""A link's messages, in the order in which they are sent."""

from typing import NamedTuple

from kvconn.cache.groups import SlicesByPair
from kvconn.net import wire


@wire.message("Hello")
class Hello(NamedTuple):
    map_gpu: bool


class Allocation(NamedTuple):
    address: int
    size: int
    ipc_handle: bytes  # empty for VMM memory, whose descriptor comes with a Handle


@wire.message("Export")
class Export(NamedTuple):
    allocations: tuple[Allocation, ...]
    refusal: str = ""


@wire.message("Handle")
class Descriptor(NamedTuple):
    """Carries the descriptor of one VMM allocation, or asks for or carries the board's two."""


# A reader that has mapped the cache says no more. Any other goes on:


@wire.message("WantRing")
class RingRequest(NamedTuple):
    pairs: SlicesByPair


@wire.message("RingShape")
class RingShape(NamedTuple):
    """Carries the ring's descriptor."""

    slots: int
    slot_bytes: int


@wire.message("Filled")
class Filled(NamedTuple):
    """In answer to a Read: the next slot is ready."""


@wire.message("Drained")
class Drained(NamedTuple):
    """The oldest slot may be filled again."""
