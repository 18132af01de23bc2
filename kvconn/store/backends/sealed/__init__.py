"""The wrapper that seals a backend's entries, for the option `encrypt`.

Callers use it as they use any backend, with their own keys and plain values. The backend inside
sees only the stored keys and sealed values that cipher.py makes.

Those values lie in the wrapper's own buffers. A sealed value is longer than the caller's buffer,
and a caller may need its plain value again after a `put`, so nothing is sealed in place.
"""

from collections.abc import Iterator, Sequence

from kvconn.store.backends.base import DirectAccess, StorageBackend
from kvconn.store.backends.buffers import BufferPool
from kvconn.store.backends.sealed.cipher import OVERHEAD_BYTES, Cipher, erase
from kvconn.store.entry import BadEntry

UNUSABLE = 0  # The size that `get` gives an entry that does not open. Callers take it as damage.


class StoredKey(bytes):
    """A key as the store has it. A listing yields these, since an HMAC cannot be reversed."""


class SealedStore:
    """A backend, the cipher, and buffers for sealed values. Any thread may use it."""

    direct: DirectAccess | None = None  # Every byte has to pass through the cipher.

    def __init__(self, backend: StorageBackend, secret: bytes) -> None:
        self.batched = backend.batched
        self._backend = backend
        self._cipher = Cipher(secret)
        self._buffers = BufferPool(backend.pin)

    def find(self, keys: Sequence[bytes], access_times: Sequence[int]) -> list[bool]:
        return self._backend.find(self._stored_keys(keys), access_times)

    def get(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[int | None]:
        stored_keys = self._stored_keys(keys)
        with self._buffers.take(_sealed_sizes(buffers)) as sealed_buffers:
            sizes = self._backend.get(stored_keys, sealed_buffers)
            fetched = zip(stored_keys, sealed_buffers, sizes, buffers, strict=True)
            return [self._open(*arguments) for arguments in fetched]

    def put(
        self, keys: Sequence[bytes], values: Sequence[memoryview], access_times: Sequence[int]
    ) -> None:
        stored_keys = self._stored_keys(keys)
        with self._buffers.take(_sealed_sizes(values)) as sealed_values:
            for stored_key, value, sealed in zip(stored_keys, values, sealed_values, strict=True):
                self._cipher.seal(stored_key, value, sealed)
            self._backend.put(stored_keys, sealed_values, access_times)

    def delete(self, keys: Sequence[bytes]) -> None:
        self._backend.delete(self._stored_keys(keys))

    def entries(self) -> Iterator[tuple[bytes, int]]:
        """Yield every entry, whoever wrote it, with a key that the other calls accept."""
        for key, size in self._backend.entries():
            yield StoredKey(key), size

    def pin(self, memory: memoryview) -> None:
        """Do nothing, because the backend never touches a caller's memory."""

    def release_storage(self) -> None:
        self._backend.release_storage()

    def close(self) -> None:
        self._backend.close()
        self._buffers.close()

    def _stored_keys(self, keys: Sequence[bytes]) -> list[bytes]:
        return [key if isinstance(key, StoredKey) else self._cipher.stored_key(key) for key in keys]

    def _open(
        self, stored_key: bytes, sealed: memoryview, size: int | None, buffer: memoryview
    ) -> int | None:
        """Open a fetched entry into `buffer`, and return what `get` returns for it."""
        if size is None:
            return None
        if size > len(sealed):
            erase(buffer)  # A caller would take what is there for the start of a padded entry.
            return size - OVERHEAD_BYTES
        try:
            return self._cipher.open(stored_key, sealed[:size], buffer)
        except BadEntry:
            # Only this secret gives this stored key, so the entry is nobody else's to keep.
            return UNUSABLE


def _sealed_sizes(values: Sequence[memoryview]) -> list[int]:
    return [len(value) + OVERHEAD_BYTES for value in values]
