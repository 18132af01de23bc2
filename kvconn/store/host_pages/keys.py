"""The keys of a page's entries.

Stored data depends on every hash in this file. docs/format.md specifies them.
"""

import hashlib
import json
from collections.abc import Mapping

from kvconn.cache.identity import model_digest
from kvconn.store.keys import root_hash

# A larger page is cut into several entries, which bounds the slots and spreads the work.
ENTRY_BYTES = 4 << 20

# All of a model's keys begin with the same bytes, so that it can delete its own entries.
KEY_PREFIX_BYTES = 8


def model_root(model: Mapping[str, str], namespace: str) -> bytes:
    """Hash everything that all of a model's pages depend on."""
    return root_hash(model_digest(model), namespace, epoch=b"", context=b"pages")


def key_prefix(root: bytes) -> bytes:
    """Return the bytes with which every key of a model begins."""
    return root[:KEY_PREFIX_BYTES]


class KeySpace:
    """The keys of one kind of page of one model. It never changes, so threads may share it.

    `form` is whatever the pages' bytes depend on besides the model, such as their layout and rank.
    """

    def __init__(self, root: bytes, form: Mapping[str, object], page_bytes: int) -> None:
        description = json.dumps([form, page_bytes], sort_keys=True).encode()
        self._prefix = key_prefix(root)
        self._seed = root + hashlib.sha256(description).digest()
        self.page_bytes = page_bytes
        starts = range(0, page_bytes or 1, ENTRY_BYTES)  # An empty page still has one entry.
        self.entry_sizes = [min(ENTRY_BYTES, page_bytes - start) for start in starts]

    def key(self, name: str, number: int) -> bytes:
        """Return the key of entry `number` of the page that the engine calls `name`."""
        hashed = self._seed + number.to_bytes(4, "little") + name.encode(errors="surrogatepass")
        return self._prefix + hashlib.sha256(hashed).digest()[KEY_PREFIX_BYTES:]
