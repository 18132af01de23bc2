"""A load as it is asked for, and as it ends."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvconn.copy.base import Fence
from kvconn.protocol.claims import Grant


@dataclass(frozen=True)
class Load:
    """Fill positions `start` to `stop` (default: all) of `blocks`, a request's whole table."""

    request_id: str
    grant: Grant
    blocks: Sequence[int]
    start: int = 0
    stop: int | None = None


@dataclass(frozen=True)
class Result:
    """How a load ended. After an `error` its positions hold nothing of use."""

    request_id: str
    error: str | None = None
    backend: str | None = None
    nbytes: int = 0
    seconds: float = 0.0


class Job:
    """A load in a bound step. It may write only after `fence`."""

    def __init__(self, load: Load, fence: Fence) -> None:
        if not isinstance(load.grant, Grant):
            raise ValueError("a Load needs the Grant that Consumer.grant returned")
        self.request_id, self.ticket, self.fence = load.request_id, load.grant._ticket, fence
        self.source, self.dest = np.frombuffer(self.ticket.blocks, "<u4"), np.array(load.blocks)
        self.start, self.stop = load.start, self.ticket.tokens if load.stop is None else load.stop
        if not 0 <= self.start <= self.stop <= self.ticket.tokens:
            raise ValueError(
                f"cannot load positions {self.start} to {self.stop} of {self.ticket.tokens} tokens"
            )
        self._began = time.perf_counter()

    def succeeded(self, backend: str, token_bytes: int) -> Result:
        nbytes = (self.stop - self.start) * token_bytes
        return Result(self.request_id, None, backend, nbytes, time.perf_counter() - self._began)

    def failed(self, cause: str) -> Result:
        return Result(self.request_id, cause, seconds=time.perf_counter() - self._began)
