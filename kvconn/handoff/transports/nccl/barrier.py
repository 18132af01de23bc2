"""Waiting at both ends of a link for something slow, while each shows that it is still there."""

import time
from collections.abc import Callable
from typing import NamedTuple

from kvconn.errors import TransferError
from kvconn.net import wire
from kvconn.net.connection import Connection

ROUND_SECONDS = 0.03  # well within the shortest timeout
PATIENCE_SECONDS = 20  # with a peer that keeps answering

Condition = Callable[[float], bool]  # waits at most that long; not asked again once it holds


@wire.message("Round")
class Heartbeat(NamedTuple):
    ready: bool
    error: str = ""


def barrier(link: Connection, what: str, condition: Condition | None = None) -> None:
    """Return once both ends' conditions have held. Each round, both speak and both listen."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    ours = Heartbeat(condition is None)
    while True:
        try:
            if condition and not ours.ready:
                ours = Heartbeat(condition(ROUND_SECONDS))
            if not ours.ready and time.monotonic() > deadline:
                raise TransferError(f"waited {PATIENCE_SECONDS} s for {what}")
        except TransferError as error:
            ours = Heartbeat(False, str(error))
        link.send(ours)
        theirs = link.receive(Heartbeat)
        if ours.error or theirs.error:
            raise TransferError(ours.error or f"at the peer: {theirs.error}")
        if ours.ready and theirs.ready:
            return


def take_in_order(link: Connection, what: str, first: bool, take: Condition) -> None:
    """Take something scarce at both ends. All ranks keep one order, so no cycle can form."""
    barrier(link, what, take if first else None)
    barrier(link, what, None if first else take)
