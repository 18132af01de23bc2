"""A load fills a request's blocks with KV, from a prefiller or from a store.

Both features describe one in the same way. The scheduler gets a Grant and sends every rank a Load.
Each rank runs it as a LoadJob, and reports a Result.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvconn.cache.groups import BlockTables
from kvconn.cache.plan import listed
from kvconn.copy.base import Fence
from kvconn.errors import Cause, Failure

STOPPED = Failure("the connector is suspended or closed", Cause.CONNECTION)


@dataclass(frozen=True)
class Grant:
    """Permission to load the KV of a prompt's first `tokens`. It is plain data, for every rank."""

    source: object = field(repr=False)  # A hand-off's Ticket, or a store's Prefix.
    tokens: int
    # The tier of each entry that is not in a store's nearest one, by its key.
    far_keys: Mapping[bytes, int] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True)
class Load:
    """An order to fill positions `start` to `stop` of `blocks`, a request's whole block table.

    Without a `stop`, the load goes on to the grant's last token.
    """

    request_id: str
    grant: Grant
    blocks: Sequence[int] | BlockTables
    start: int = 0
    stop: int | None = None


class TierWait(NamedTuple):
    """How long a load waited for one tier of a store, and that tier's share of its tokens."""

    tier: int
    tokens: int
    seconds: float


@dataclass(frozen=True)
class Result:
    """How a load or a save ended on one rank. A failed load's positions hold nothing of use."""

    request_id: str
    error: str | None = None
    backend: str | None = None
    nbytes: int = 0
    seconds: float = 0.0
    cause: Cause | None = None  # Set together with `error`.
    save_number: int = field(default=0, repr=False)  # The `number` of the Save, if it was one.
    unusable_keys: tuple[bytes, ...] = field(default=(), repr=False)  # Bad entries left in a store.
    streamed_bytes: int = 0  # The part of `nbytes` that was read while the prefill still ran.
    tier: int = field(default=0, repr=False)  # The tier of a store that `error` is about.
    tier_waits: tuple[TierWait, ...] = field(default=(), repr=False)

    @property
    def failure(self) -> Failure | None:
        return Failure(self.error, self.cause or Cause.OTHER) if self.error else None


class LoadJob:
    """One rank's run of a Load. The model's thread makes it, and one thread at a time runs it.

    The job may write to the cache only after `fence`, because an earlier step may still be using
    the same blocks.
    """

    def __init__(self, load: Load, fence: Fence) -> None:
        self.request_id = load.request_id
        self.fence = fence
        self.dest = BlockTables(map(listed, BlockTables.of(load.blocks)))
        granted = load.grant.tokens
        self.start = load.start
        self.stop = granted if load.stop is None else load.stop
        if not 0 <= self.start <= self.stop <= granted:
            raise ValueError(
                f"cannot load positions {self.start} to {self.stop} of {granted} tokens"
            )
        self._began = time.perf_counter()

    def succeeded(self, backend: str, nbytes: int) -> Result:
        seconds = time.perf_counter() - self._began
        return Result(self.request_id, backend=backend, nbytes=nbytes, seconds=seconds)

    def failed(self, failure: Failure) -> Result:
        seconds = time.perf_counter() - self._began
        return Result(self.request_id, failure.message, seconds=seconds, cause=failure.cause)
