"""The keys of a page's entries. Stored data depends on every hash here: see docs/format.md."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from kvconn.cache.identity import model_digest
from kvconn.store.keys import root_hash

ENTRY_BYTES = 4 << 20  # larger pages are cut, which bounds the slots and spreads the work
MARK_BYTES = 8  # a model's keys all begin alike, so that it can delete its own


def model_root(model: Mapping[str, str], namespace: str) -> bytes:
    return root_hash(model_digest(model), namespace, b"", b"pages")


class KeySpace:
    """The pages of one model that have one `form`, which is whatever else their bytes depend on."""

    def __init__(self, root: bytes, form: Mapping[str, Any], page_bytes: int) -> None:
        text = json.dumps([form, page_bytes], sort_keys=True).encode()
        self._mark, self._seed = root[:MARK_BYTES], root + hashlib.sha256(text).digest()
        self.page_bytes = page_bytes
        starts = range(0, page_bytes or 1, ENTRY_BYTES)  # an empty page still has an entry
        self.sizes = [min(ENTRY_BYTES, page_bytes - start) for start in starts]

    def key(self, name: str, number: int) -> bytes:
        text = self._seed + number.to_bytes(4, "little") + name.encode(errors="surrogatepass")
        return self._mark + hashlib.sha256(text).digest()[MARK_BYTES:]
