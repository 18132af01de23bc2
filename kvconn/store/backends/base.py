"""The contract of a storage backend, and the names under which every backend keeps its entries.

A backend only keeps bytes under keys. It may lose or damage them, because entries check themselves.
"""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from kvconn.store.backends.file.pinned import Pin, PinnedFiles

KEY_BYTES = 32
NAME_PREFIX = "kvconn-"

_NAME = re.compile(NAME_PREFIX + "([0-9a-f]{64})[0-9a-f]{8}")


class DirectAccess(Protocol):
    """The extra calls of a store whose entries lie in this host's memory. None of them can hang."""

    def get_split(self, key: bytes, head: memoryview, rest: memoryview) -> int | None:
        """Read one entry as `get` does, but into two buffers. `head` is filled first."""

    def put_with(
        self, key: bytes, fill: Callable[[int], None], size: int, access_time: int, expires_at: int
    ) -> None:
        """Store one entry that `fill` writes to a descriptor. `fill` may be called twice.

        `expires_at` is the time that the entry's header gives.
        """

    def pin_files(self, size: int, pin: "Pin") -> "PinnedFiles":
        """Keep entries of up to `size` bytes in files that a GPU can read and write by DMA."""


class StorageBackend(Protocol):
    """A store's client. Any thread may call it, and other processes use the same store.

    Making a backend waits for no server. A call that fails raises StoreError, and later calls work
    again once the store does. A call may hang, so callers keep their own deadlines. A call that
    can take long shows that it is moving, as progress.py describes. Once a call has ended, it no
    longer touches its buffers.

    An access time says when an entry was last wanted, in nanoseconds of the wall clock. A backend
    that does its own eviction removes the entry with the earliest access time first. Callers give a
    prompt's keys in order and with falling access times, so its tail is evicted before its head.

    A value may begin with a header that gives an expiry time, which header.py reads. From that time
    on, `find` does not report the entry, a `put` after that `find` replaces it, and the backend
    removes it as well as its store allows; docs/sealing.md has each one's limits. `get` may still
    return the entry, so readers check the time too.
    """

    batched: bool  # Whether one call for many entries is faster than a thread for each entry.
    direct: DirectAccess | None  # Set if the entries lie in this host's memory.

    def find(self, keys: Sequence[bytes], access_times: Sequence[int]) -> list[bool]:
        """Return which keys are in the store, and count those as used."""

    def get(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[int | None]:
        """Read each entry into its buffer. Return the sizes, with None for an absent entry.

        A size that is larger than the buffer means that the entry did not fit.
        """

    def put(
        self, keys: Sequence[bytes], values: Sequence[memoryview], access_times: Sequence[int]
    ) -> None:
        """Store each entry whole or not at all. A key that is written twice keeps either value."""

    def delete(self, keys: Sequence[bytes]) -> None:
        """Remove the entries. An absent key is not an error."""

    def entries(self) -> Iterator[tuple[bytes, int]]:
        """Yield the key and size of every entry that kvconn has stored, and of nothing else."""

    def pin(self, memory: memoryview) -> None:
        """Announce memory in which buffers and values will lie until `close`.

        This waits for no server.
        """

    def release_storage(self) -> None:
        """Free whatever the store takes beyond its entries. `kvconn store clear` calls this."""

    def close(self) -> None:
        """Release the connections. This returns promptly, even while another call hangs."""


def timeout_message(seconds: float) -> str:
    """Return the message for a store that has timed out."""
    return f"it did not answer within {seconds:g} s"


def name_of(key: bytes) -> str:
    """Return the name of an entry's file, or of its key in a server. See docs/format.md.

    The name ends in a CRC, so that kvconn never takes someone else's data for an entry.
    """
    return f"{NAME_PREFIX}{key.hex()}{zlib.crc32(key):08x}"


def key_of(name: str) -> bytes | None:
    """Return the key that `name_of` turns into `name`, or None if there is no such key."""
    match = _NAME.fullmatch(name)
    if not match:
        return None
    key = bytes.fromhex(match[1])
    return key if name_of(key) == name else None
