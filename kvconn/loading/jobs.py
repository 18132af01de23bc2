"""A load as it is asked for, and as it ends."""

import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from kvconn.cache.plan import listed
from kvconn.cache.tracks import HOLE, Tables
from kvconn.copy.base import Fence
from kvconn.options import STORE
from kvconn.protocol.chains import Prefix
from kvconn.protocol.claims import Grant
from kvconn.protocol.tickets import Table, Ticket

STOPPED = "the connector is suspended or closed"


@dataclass(frozen=True)
class Load:
    """Fill positions `start` to `stop` (default: all) of `blocks`, a request's whole table."""

    request_id: str
    grant: Grant
    blocks: Sequence[int] | Tables
    start: int = 0
    stop: int | None = None


@dataclass(frozen=True)
class Result:
    """How a load or a save ended. After an `error` a load's positions hold nothing of use."""

    request_id: str
    error: str | None = None
    backend: str | None = None
    nbytes: int = 0
    seconds: float = 0.0
    _save: int = field(default=0, repr=False)
    _unusable: tuple[bytes, ...] = field(default=(), repr=False)


class Job:
    """A load in a bound step. It may write only after `fence`."""

    def __init__(self, load: Load, fence: Fence) -> None:
        self.request_id, self.fence = load.request_id, fence
        self.dest = Tables(map(listed, Tables.of(load.blocks)))
        tokens = load.grant.tokens
        self.start, self.stop = load.start, tokens if load.stop is None else load.stop
        if not 0 <= self.start <= self.stop <= tokens:
            raise ValueError(
                f"cannot load positions {self.start} to {self.stop} of {tokens} tokens"
            )
        self._began = time.perf_counter()

    def succeeded(self, backend: str, nbytes: int) -> Result:
        return Result(self.request_id, None, backend, nbytes, time.perf_counter() - self._began)

    def failed(self, cause: str) -> Result:
        return Result(self.request_id, cause, seconds=time.perf_counter() - self._began)


class PeerJob(Job):
    def __init__(self, load: Load, fence: Fence, ticket: Ticket) -> None:
        super().__init__(load, fence)
        self.ticket, self.source = ticket, Tables(map(_unpacked, ticket.tables))


class StoreJob(Job):
    def __init__(self, load: Load, fence: Fence, prefix: Prefix) -> None:
        super().__init__(load, fence)
        self.prefix = prefix

    def failed(self, cause: str) -> Result:
        return replace(super().failed(cause), backend=STORE)


def _unpacked(table: Table) -> list[int]:
    return [*[HOLE] * table.first, *struct.unpack(f"<{len(table.blocks) // 4}i", table.blocks)]


def make_job(load: Load, fence: Fence) -> PeerJob | StoreJob:
    if not isinstance(load.grant, Grant):
        raise ValueError("a Load needs the Grant that Consumer.grant or Prefixes.grant returned")
    if isinstance(source := load.grant._source, Prefix):
        return StoreJob(load, fence, source)
    return PeerJob(load, fence, source)
