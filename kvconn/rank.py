"""A rank is one worker process of an engine, which holds one cache on one device."""

from typing import NamedTuple

from kvconn.cache.spec import CacheSpec
from kvconn.config.options import Options
from kvconn.copy.base import Copier
from kvconn.net.connection import Connection


class Rank(NamedTuple):
    """What a transfer needs to know of its own rank. It never changes, and threads share it."""

    cache: CacheSpec
    copier: Copier
    secret: bytes
    options: Options
    tensors: object = None  # Threads know only addresses, so this keeps the memory alive.

    def dial(self, address: str) -> Connection:
        """Connect to a listener of another rank. This raises as `Connection.dial` does."""
        options = self.options
        return Connection.dial(address, self.secret, options.timeout, options.encrypt)


class Endpoint(NamedTuple):
    """A rank as other processes know it. It goes on the wire, so fields may only be appended."""

    cache: CacheSpec
    addresses: dict[str, str]  # The address of each transport that the rank serves.
    absent: dict[str, str]  # The reason for each transport that the rank cannot use.
    machine: str = ""
    rdma: bool = False
    store_name: bytes = b""  # Tells apart ranks that hold the same heads. Empty with no store.
    streams: bool = False  # Whether the rank can serve and load KV while its prefill runs.
    progress_address: str = ""  # Where it tells decoders how far its prefills have come.
    layer_groups: tuple[tuple[str, ...], ...] = ()  # The layers that it reports on together.
    encrypts: bool = False  # Whether the option `encrypt` is set.
