"""kvconn's errors, and the causes by which code and metrics tell them apart.

A bad argument raises ValueError. Whatever a peer, a ticket or a store causes raises TransferError.
A message is for people and may be reworded, so no code may branch on its text.
"""

import enum
import errno
from typing import NamedTuple


class Cause(enum.StrEnum):
    """Why a transfer failed. The values are labels in metrics, so they never change."""

    OTHER_MODEL = "other_model"
    OTHER_CACHE = "other_cache"
    OTHER_PROMPT = "other_prompt"
    NO_TICKET = "no_ticket"
    BAD_TICKET = "bad_ticket"
    SECRET = "secret"
    ROLE = "role"
    LEASE_OVER = "lease_over"
    NO_TRANSPORT = "no_backend"
    CONNECTION = "connection"
    TIMEOUT = "timeout"
    DAMAGED = "damaged"
    EVICTED = "evicted"
    STORE_SLOW = "store_slow"
    NO_ROOM = "no_room"
    LOCAL_LIMIT = "local_limit"  # This process is out of threads, descriptors or memory.
    PEER_LIMIT = "peer_limit"  # The prefiller is out of threads, descriptors or memory.
    OTHER = "other"


LIMIT_CAUSES = (Cause.LOCAL_LIMIT, Cause.PEER_LIMIT)  # A later try may succeed after these.

_LIMIT_BY_ERRNO = {
    errno.EMFILE: "this process is out of file descriptors; raise its ulimit -n",
    errno.ENFILE: "this host is out of file descriptors; raise fs.file-max",
    errno.ENOMEM: "this process is out of memory; raise its memory limit",
    errno.ENOBUFS: "this host is out of memory for sockets; raise its memory limit",
}

_CAUSE_BY_ERRNO = {
    **dict.fromkeys(_LIMIT_BY_ERRNO, Cause.LOCAL_LIMIT),
    errno.ENOSPC: Cause.NO_ROOM,
    errno.EDQUOT: Cause.NO_ROOM,
    errno.ENOTCONN: Cause.CONNECTION,  # A network mount whose server has died gives this.
}


class TransferError(RuntimeError):
    """A hand-off cannot happen, or did not. `cause` classifies what the message explains."""

    def __init__(self, *args: object, cause: Cause = Cause.OTHER) -> None:
        super().__init__(*args)
        self.cause = cause


class StoreError(TransferError):
    """A store is unreachable, is full, or refuses a call. The message never holds a password."""


class OutOfThreads(TransferError):
    """A thread could not start. Python reports that as a bare RuntimeError."""

    def __init__(self) -> None:
        super().__init__(
            "this process cannot start a thread; raise its ulimit -u, pids limit or memory limit",
            cause=Cause.LOCAL_LIMIT,
        )


class Failure(NamedTuple):
    """A failure as plain data, for code that records or reports it and does not raise it."""

    message: str
    cause: Cause = Cause.OTHER

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Describe any exception, taking its cause from its type."""
        if isinstance(error, MemoryError):
            return cls(_LIMIT_BY_ERRNO[errno.ENOMEM], Cause.LOCAL_LIMIT)
        if isinstance(error, OSError) and error.errno in _LIMIT_BY_ERRNO:
            return cls(_LIMIT_BY_ERRNO[error.errno], Cause.LOCAL_LIMIT)
        return cls(str(error) or repr(error), cause_of(error))

    def as_error(self) -> TransferError:
        return TransferError(self.message, cause=self.cause)


def cause_of(error: BaseException) -> Cause:
    """Classify any exception by its type or its error number."""
    if isinstance(error, TransferError):
        return error.cause
    if isinstance(error, TimeoutError):
        return Cause.TIMEOUT
    if isinstance(error, ConnectionError):
        return Cause.CONNECTION
    if isinstance(error, MemoryError):
        return Cause.LOCAL_LIMIT
    if isinstance(error, OSError) and error.errno in _CAUSE_BY_ERRNO:
        return _CAUSE_BY_ERRNO[error.errno]
    return Cause.OTHER
