"""The contract between kvconn and a store.

A store only keeps bytes under keys. It may lose or damage them: entries check themselves.
"""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from kvconn.store.backends.file.pinned import Pin, PinnedFiles

KEY_BYTES = 32


class DirectAccess(Protocol):
    """The extra calls of a store whose entries lie in this host's memory. None of them can hang."""

    def get_split(self, key: bytes, head: memoryview, rest: memoryview) -> int | None:
        """Read one entry as `get` does, with its first bytes into `head`."""

    def put_with(self, key: bytes, fill: Callable[[int], None], size: int, stamp: int) -> None:
        """Store one entry that `fill` writes to a descriptor. `fill` may be called twice."""

    def pin_files(self, size: int, pin: "Pin") -> "PinnedFiles":
        """Keep entries of up to `size` bytes in files that a GPU can read and write by DMA."""


class StorageBackend(Protocol):
    """Thread-safe, and shared with other processes. Making one waits for no server.

    A call that fails raises StoreError, and later calls work again once the store does. A call
    may hang, so callers keep their own deadlines; it touches no buffer once it has ended.

    A stamp says when an entry was wanted, in nanoseconds of the wall clock. A store that chooses
    what to evict takes the lowest stamp first. Keys come with falling stamps, heads before tails.
    """

    batched: bool  # whether one call for many entries beats a thread for each

    direct: DirectAccess | None  # Set if the entries lie in this host's memory.

    def find(self, keys: Sequence[bytes], stamps: Sequence[int]) -> list[bool]:
        """Which keys are there. Those count as used."""

    def get(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[int | None]:
        """Read each entry into its buffer, and give its size, or None if it is not there.

        A size beyond the buffer's means that it did not fit.
        """

    def put(
        self, keys: Sequence[bytes], values: Sequence[memoryview], stamps: Sequence[int]
    ) -> None:
        """Each entry appears whole or not at all. A key that is taken keeps one of its values."""

    def delete(self, keys: Sequence[bytes]) -> None:
        """Keys that are not there are passed over."""

    def entries(self) -> Iterator[tuple[bytes, int]]:
        """The key and size of all that kvconn has put there, and of nothing else."""

    def pin(self, memory: memoryview) -> None:
        """Say where buffers and values will lie, until `close`. It waits for no server."""

    def release_storage(self) -> None:
        """Free whatever the store takes beyond its entries. `kvconn store clear` calls this."""

    def close(self) -> None:
        """Returns promptly, even while a call hangs."""


def silent(seconds: float) -> str:
    return f"it did not answer within {seconds:g} s"


PREFIX = "kvconn-"

_NAME = re.compile(PREFIX + "([0-9a-f]{64})[0-9a-f]{8}")


def name_of(key: bytes) -> str:
    return f"{PREFIX}{key.hex()}{zlib.crc32(key):08x}"


def key_of(name: str) -> bytes | None:
    match = _NAME.fullmatch(name)
    key = bytes.fromhex(match[1]) if match else None
    return key if key and name_of(key) == name else None
