"""The first words on a TCP link, which say what it is for."""

from contextlib import ExitStack
from typing import NamedTuple

from kvconn.backends.base import Legs, Rank
from kvconn.backends.link import Link
from kvconn.errors import TransferError


class Open(NamedTuple):
    backend: str
    legs: Legs
    slot_bytes: int  # the most that the decoder takes in one chunk


class Welcome(NamedTuple):
    slot_bytes: int = 0
    refusal: str = ""


def open_link(rank: Rank, address: str, request: Open, stack: ExitStack) -> tuple[Link, int]:
    """A link that `stack` will close, and the most bytes in a chunk."""
    link = Link.dial(address, rank.secret, rank.options.timeout)
    stack.callback(link.close)
    link.send(request)
    slot_bytes, refusal = link.receive(Welcome)
    if slot_bytes < 1:
        raise TransferError(f"the prefiller refused: {refusal}")
    if slot_bytes > request.slot_bytes:
        raise TransferError("the prefiller would send larger chunks than were asked for")
    return link, slot_bytes
