"""The first words on a TCP link, which say what it is for."""

from contextlib import ExitStack
from typing import NamedTuple

from kvconn.backends.base import Rank
from kvconn.backends.link import Link
from kvconn.backends.ring import token_bytes
from kvconn.cache.shards import Share
from kvconn.errors import TransferError


class Open(NamedTuple):
    backend: str
    shares: tuple[Share, ...]
    slot_bytes: int  # the most that the decoder takes in one chunk


class Welcome(NamedTuple):
    slot_tokens: int = 0
    refusal: str = ""


def open_link(rank: Rank, address: str, request: Open, stack: ExitStack) -> tuple[Link, int]:
    """A link that `stack` will close, and the number of tokens in a chunk."""
    link = Link.dial(address, rank.secret, rank.options.timeout)
    stack.callback(link.close)
    link.send(request)
    slot_tokens, refusal = link.receive(Welcome)
    if slot_tokens < 1:
        raise TransferError(f"the prefiller refused: {refusal}")
    if slot_tokens > max(1, request.slot_bytes // token_bytes(rank.cache, request.shares)):
        raise TransferError("the prefiller would send larger chunks than were asked for")
    return link, slot_tokens
