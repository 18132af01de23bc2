"""A barrier with heartbeats, at which both ends of a connection wait for something slow.

Setting NCCL up, or waiting for another transfer to end, can take longer than a connection's
timeout. The two ends therefore exchange heartbeats while they wait. A peer that falls silent still
fails within the timeout, and a peer that keeps answering is given MAX_WAIT_SECONDS.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from kvconn.copy.free_memory import OutOfGpuMemory
from kvconn.errors import Cause, TransferError
from kvconn.net import wire
from kvconn.net.connection import Connection

HEARTBEAT_SECONDS = 0.03  # This is well within the shortest timeout.
MAX_WAIT_SECONDS = 20

# A condition waits for at most the given seconds, and returns whether it holds. Once it has held it
# is not called again, so it may acquire something.
Condition = Callable[[float], bool]


@wire.message("Round")
class Heartbeat(NamedTuple):
    """Says whether one end's condition has held, or why it never will."""

    ready: bool
    error: str = ""
    out_of_gpu_memory: bool = False  # Whether the error is that the sender's GPU is full.


def barrier(connection: Connection, what: str, condition: Condition | None = None) -> None:
    """Return once the conditions of both ends have held. `what` names the wait in an error.

    In every round each end sends one heartbeat and receives one, so both leave in the same round.
    If a condition raises TransferError or takes too long, both ends raise.
    """
    began = time.monotonic()
    ready = condition is None
    while True:
        if condition is not None and not ready:
            try:
                ready = _check(condition, what, began)
            except TransferError as error:
                out_of_memory = isinstance(error, OutOfGpuMemory)
                _exchange(connection, Heartbeat(False, str(error), out_of_memory))
                raise
        theirs = _exchange(connection, Heartbeat(ready))
        if theirs.out_of_gpu_memory:
            raise OutOfGpuMemory(f"at the peer: {theirs.error}", cause=Cause.PEER_LIMIT)
        if theirs.error:
            raise _peer_error(theirs.error, began)
        if ready and theirs.ready:
            return


def acquire_in_order(connection: Connection, what: str, first: bool, acquire: Condition) -> None:
    """Acquire something scarce at both ends, starting with the end for which `first` is True.

    All ranks derive `first` from one total order, so no cycle of waiting ranks can form.
    """
    if first:
        barrier(connection, what, acquire)
        barrier(connection, what)
    else:
        barrier(connection, what)
        barrier(connection, what, acquire)


def _check(condition: Condition, what: str, began: float) -> bool:
    if condition(HEARTBEAT_SECONDS):
        return True
    if time.monotonic() - began > MAX_WAIT_SECONDS:
        raise TransferError(f"waited {MAX_WAIT_SECONDS} s for {what}", cause=Cause.TIMEOUT)
    return False


def _exchange(connection: Connection, ours: Heartbeat) -> Heartbeat:
    connection.send(ours)
    return connection.receive(Heartbeat)


def _peer_error(message: str, began: float) -> TransferError:
    # A heartbeat carries no cause. The two ends enter a barrier at about the same time, so an error
    # that comes this late is taken for the peer's deadline.
    late = time.monotonic() - began > MAX_WAIT_SECONDS / 2
    cause = Cause.TIMEOUT if late else Cause.OTHER
    return TransferError(f"at the peer: {message}", cause=cause)
