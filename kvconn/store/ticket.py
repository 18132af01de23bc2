"""The ticket of a hand-off through a store.

It holds no lease and names no address. It tells the decoder under which keys the prompt is being
stored, and lets the decoder see at once if it could never find them.
"""

from typing import NamedTuple

from kvconn.errors import Cause, TransferError
from kvconn.net import wire
from kvconn.net.wire import STORE_TICKET_PREFIX, is_store_ticket, read_signed, write_signed


@wire.message("Voucher")
class StoreTicket(NamedTuple):
    """What the prefiller's keys depend on. It goes on the wire, so its fields keep their order."""

    model: bytes  # The digest of the model's identity.
    layout: bytes  # The digest of all the engine's head shards.
    resets: int  # How often the engine's cache has been reset.
    epoch: bytes  # Empty at first, and random after each reset. It is part of every key.
    prompt: bytes  # The hash of the prompt's last chunk, which is keyed if the store is sealed.
    sealed: bool = False  # Whether the option `encrypt` is set.


def write_store_ticket(secret: bytes, ticket: StoreTicket) -> str:
    return STORE_TICKET_PREFIX + write_signed(secret, ticket)


def read_store_ticket(secret: bytes, text: str) -> StoreTicket:
    if not is_store_ticket(text):
        raise TransferError(
            "the ticket is not for a hand-off through a store", cause=Cause.BAD_TICKET
        )
    return read_signed(secret, StoreTicket, text.removeprefix(STORE_TICKET_PREFIX))


def check_store_ticket(theirs: StoreTicket, ours: StoreTicket) -> None:
    """Raise TransferError unless the prefiller's ticket fits this engine and this prompt."""
    if theirs.model != ours.model:
        raise TransferError(
            "the prefiller has other weights, or another config, dtype or version",
            cause=Cause.OTHER_MODEL,
        )
    if theirs.layout != ours.layout:
        raise TransferError(
            "the prefiller's cache has another format, other scales or another PP",
            cause=Cause.OTHER_CACHE,
        )
    if theirs.resets != ours.resets:
        raise TransferError(unequal_resets(theirs.resets, ours.resets), cause=Cause.OTHER_MODEL)
    if theirs.sealed != ours.sealed:
        raise TransferError(
            "only one of the two engines has the option encrypt, so they share no entries; "
            "set it on both",
            cause=Cause.NO_TRANSPORT,
        )
    if theirs.prompt != ours.prompt:
        raise TransferError(
            "the ticket is for another prompt, adapter, image, salt or store_namespace",
            cause=Cause.OTHER_PROMPT,
        )


def unequal_resets(theirs: int, ours: int) -> str:
    """Explain why engines that were reset a different number of times cannot hand off."""
    return (
        f"the prefiller's cache was reset {theirs} times and this one {ours}, "
        "so their weights may differ"
    )
