"""The first words on a TCP link, which say what it is for."""

from contextlib import ExitStack
from typing import NamedTuple

from kvconn.backends.base import Legs, Rank
from kvconn.backends.link import Link
from kvconn.errors import TransferError
from kvconn.protocol import wire


@wire.message("Open")
class Open(NamedTuple):
    backend: str
    legs: Legs
    slot_bytes: int  # the most that the decoder takes in one chunk
    codec_bytes: int = 0  # the same for a compressed one, if it takes any
    device: str = ""


@wire.message("Welcome")
class Welcome(NamedTuple):
    slot_bytes: int = 0
    refusal: str = ""
    codec_bytes: int = 0
    codec_device: str = ""
    insists: bool = False  # on compressing
    hashed: bool = False  # raw chunks have XXH3 in place of the checksum


def open_link(rank: Rank, address: str, request: Open, stack: ExitStack) -> tuple[Link, Welcome]:
    """A link that `stack` will close, and the prefiller's terms."""
    link = Link.dial(address, rank.secret, rank.options.timeout)
    stack.callback(link.close)
    link.send(request)
    welcome = link.receive(Welcome)
    if welcome.slot_bytes < 1:
        raise TransferError(f"the prefiller refused: {welcome.refusal}")
    most = min(request.codec_bytes, welcome.slot_bytes)
    if welcome.slot_bytes > request.slot_bytes or not 0 <= welcome.codec_bytes <= most:
        raise TransferError("the prefiller would send larger chunks than were asked for")
    if welcome.hashed and request.device != "cpu":
        raise TransferError("the prefiller would send a hash that a GPU cannot check")
    return link, welcome
