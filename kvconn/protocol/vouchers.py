"""The ticket of a hand-off through a store. It holds no lease and names no address."""

from typing import NamedTuple

from kvconn.errors import TransferError
from kvconn.protocol import wire
from kvconn.protocol.tickets import read_signed, write_signed

PREFIX = "store."  # no other ticket has a dot


@wire.message("Voucher")
class Voucher(NamedTuple):
    model: bytes
    layout: bytes  # of the engine's parts
    resets: int
    epoch: bytes  # which each reset changes
    prompt: bytes


def is_voucher(text: object) -> bool:
    return isinstance(text, str) and text.startswith(PREFIX)


def write_voucher(secret: bytes, voucher: Voucher) -> str:
    return PREFIX + write_signed(secret, voucher)


def read_voucher(secret: bytes, text: str) -> Voucher:
    if not is_voucher(text):
        raise TransferError("the ticket is not for a hand-off through a store")
    return read_signed(secret, Voucher, text.removeprefix(PREFIX))


def unequal_resets(theirs: int, ours: int) -> str:
    return (
        f"the prefiller's cache was reset {theirs} times and this one {ours}, "
        "so their weights may differ"
    )


def check_voucher(theirs: Voucher, ours: Voucher) -> None:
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
