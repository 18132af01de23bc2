"""The ticket of a hand-off through a store. It holds no lease and names no address."""

from typing import NamedTuple

from kvconn.errors import TransferError
from kvconn.net import wire
from kvconn.net.wire import STORE_TICKET_PREFIX, is_store_ticket, read_signed, write_signed


@wire.message("Voucher")
class StoreTicket(NamedTuple):
    model: bytes
    layout: bytes  # of the engine's parts
    resets: int
    epoch: bytes  # which each reset changes
    prompt: bytes


def write_store_ticket(secret: bytes, voucher: StoreTicket) -> str:
    return STORE_TICKET_PREFIX + write_signed(secret, voucher)


def read_store_ticket(secret: bytes, text: str) -> StoreTicket:
    if not is_store_ticket(text):
        raise TransferError("the ticket is not for a hand-off through a store")
    return read_signed(secret, StoreTicket, text.removeprefix(STORE_TICKET_PREFIX))


def unequal_resets(theirs: int, ours: int) -> str:
    return (
        f"the prefiller's cache was reset {theirs} times and this one {ours}, "
        "so their weights may differ"
    )


def check_store_ticket(theirs: StoreTicket, ours: StoreTicket) -> None:
    if theirs.model != ours.model:
        raise TransferError("the prefiller has other weights, or another config, dtype or version")
    if theirs.layout != ours.layout:
        raise TransferError("the prefiller's cache has another format, other scales or another PP")
    if theirs.resets != ours.resets:
        raise TransferError(unequal_resets(theirs.resets, ours.resets))
    if theirs.prompt != ours.prompt:
        raise TransferError(
            "the ticket is for another prompt, adapter, image, salt or store_namespace"
        )
