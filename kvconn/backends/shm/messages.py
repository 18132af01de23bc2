"""A link's messages, in the order in which they are sent."""

from typing import NamedTuple

from kvconn.backends.base import Legs


class Hello(NamedTuple):
    map_gpu: bool


class Allocation(NamedTuple):
    address: int
    size: int
    ipc_handle: bytes  # empty for VMM memory, whose descriptor comes with a Handle


class Export(NamedTuple):
    allocations: tuple[Allocation, ...]
    refusal: str = ""


class Handle(NamedTuple):
    """Carries the descriptor of one VMM allocation, or asks for or carries the board's two."""


# A reader that has mapped the cache says no more. Any other goes on:


class WantRing(NamedTuple):
    legs: Legs


class RingShape(NamedTuple):
    """Carries the ring's descriptor."""

    slots: int
    slot_bytes: int


class Filled(NamedTuple):
    """In answer to a Read: the next slot is ready."""


class Drained(NamedTuple):
    """The oldest slot may be filled again."""
