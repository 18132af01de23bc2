"""`kvconn store`: counting, checking or emptying a store, which engines may be using meanwhile."""

import json
import mmap
import os
from collections.abc import Sequence
from contextlib import closing

from kvconn.config.options import Options
from kvconn.errors import StoreError
from kvconn.store.backends import open_store
from kvconn.store.backends.base import StorageBackend, name_of
from kvconn.store.backends.file import FOLDER

ACTIONS = {
    "stats": "count the entries and their bytes",
    "verify": "read every entry, and name those that are damaged",
    "clear": "delete every entry, and nothing else",
}
KEYS_PER_DELETE = 256

Counts = dict[str, int]  # What the command prints, by JSON key.


def run(action: str, options: Options, repair: bool, as_json: bool) -> int:
    """Run one of `ACTIONS`. Return the exit status, which is 1 if `verify` leaves damage behind."""
    location = options.store
    # Opening a store makes its folder, which a mistyped URL should not do.
    if location and location.folder and not os.path.isdir(f"{location.folder}/{FOLDER}"):
        raise ValueError(f"{location.folder!r} holds no store; give the URL that the engines use")
    try:
        with closing(open_store(options)) as store:
            sizes = dict(store.entries())
            counts = {"entries": len(sizes), "bytes": sum(sizes.values())}
            if action == "verify":
                counts |= _verify(store, list(sizes), repair=repair, quiet=as_json)
            elif action == "clear":
                counts |= _clear(store, list(sizes))
    except StoreError as error:
        raise ValueError(f"cannot use {location}: {error}") from None

    if as_json:
        print(json.dumps({"store": str(location), **counts}))
    else:
        phrases = [f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items()]
        print(f"{location}: {', '.join(phrases)}")
    damage_remains = counts.get("damaged") and not repair
    return 1 if damage_remains else 0


def _verify(store: StorageBackend, keys: Sequence[bytes], *, repair: bool, quiet: bool) -> Counts:
    from kvconn.store import entry  # It imports NumPy, which `kvconn --help` must not load.

    buffer = memoryview(mmap.mmap(-1, entry.HEADER_BYTES + entry.MAX_PAYLOAD_BYTES))
    store.pin(buffer)
    damaged = []
    unknown_format = 0
    for key in keys:
        (size,) = store.get([key], [buffer])
        if size is None:  # The entry has been evicted since it was listed.
            continue
        try:
            entry.verify(buffer, size, key)
        except entry.Foreign:
            unknown_format += 1
        except entry.Damaged as error:
            damaged.append(key)
            if not quiet:
                print(f"{name_of(key)}: {error}")
    to_delete = damaged if repair else []
    _delete(store, to_delete)
    return {"damaged": len(damaged), "unknown_format": unknown_format, "deleted": len(to_delete)}


def _clear(store: StorageBackend, keys: Sequence[bytes]) -> Counts:
    _delete(store, keys)
    store.release_storage()
    return {"deleted": len(keys)}


def _delete(store: StorageBackend, keys: Sequence[bytes]) -> None:
    for start in range(0, len(keys), KEYS_PER_DELETE):
        store.delete(keys[start : start + KEYS_PER_DELETE])
