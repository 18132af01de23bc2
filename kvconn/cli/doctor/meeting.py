"""The messages between two doctors. `remote` explains their order."""

from typing import NamedTuple

from kvconn.net import wire


@wire.message("Welcome")
class Welcome(NamedTuple):
    """The listener's first message."""

    network: str  # The listener's `_network_id`.
    addresses: tuple[str, ...]  # Every `ip:port` that a decoder must be able to reach.
    digest: bytes  # Of the KV that the prefiller offers.


@wire.message("WantTicket")
class WantTicket(NamedTuple):
    pass


@wire.message("Offer")
class Offer(NamedTuple):
    ticket: str
