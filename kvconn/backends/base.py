"""The contract between a connector and a back end.

A back end only moves bytes. Whether they were the right ones is settled by the lease, which the
connector confirms afterwards.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from kvconn.cache.plan import Blocks, Route
from kvconn.cache.shards import Share
from kvconn.cache.spec import CacheSpec
from kvconn.copy import Copier
from kvconn.options import Options

Legs = tuple[tuple[Share, ...], ...]  # the shares of each lie in one track at either end


class Rank(NamedTuple):
    """This process's side of every transfer."""

    cache: CacheSpec
    copier: Copier
    secret: bytes
    options: Options
    tensors: object = None  # threads know only addresses, so they must keep the memory alive


class Reader(Protocol):
    """Reads fixed legs of one peer rank's cache into this rank's. Used by one thread."""

    backend: str
    explanation: str  # for the log: how the bytes travel
    in_place: Sequence[Route] | None  # set if plans on a leg's route do all that `read` does

    def read(self, leg: int, source: Blocks, dest: Blocks | None, start: int, stop: int) -> None:
        """Copy a leg's rows `start` to `stop` between two block lists, or raise.

        Every wait on the peer has a deadline. Once this returns or raises, nothing more is
        written. After an error the reader is only closed. With no `dest`, the bytes are dropped.
        """

    def alive(self) -> bool:
        """Whether the peer still serves the memory that it did at first. Never blocks."""

    def close(self) -> None: ...
