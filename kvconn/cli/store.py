"""`kvconn store`: counting, checking and emptying a store, while engines use it or not."""

import json
import mmap
import os
from contextlib import closing

from kvconn.config.options import Options
from kvconn.errors import StoreError
from kvconn.store import entry
from kvconn.store.backends import open_store
from kvconn.store.backends.base import StorageBackend, name_of
from kvconn.store.backends.file import FOLDER

ACTIONS = {
    "stats": "count the entries and their bytes",
    "verify": "read every entry, and name those that are damaged",
    "clear": "delete every entry, and nothing else",
}
KEYS_PER_CALL = 256


def run(action: str, options: Options, repair: bool, as_json: bool) -> int:
    """The exit status is 1 if `verify` leaves damage behind."""
    location = options.store
    if location and location.folder and not os.path.isdir(f"{location.folder}/{FOLDER}"):
        raise ValueError(f"{location.folder!r} holds no store; give the URL that the engines use")
    try:
        with closing(open_store(options)) as store:
            sizes = dict(store.entries())
            facts = {"entries": len(sizes), "bytes": sum(sizes.values())}
            if action == "verify":
                damaged, foreign = _verify(store, list(sizes), as_json)
                _delete(store, damaged if repair else [])
                facts |= {"damaged": len(damaged), "unknown_format": foreign}
                facts |= {"deleted": len(damaged) * repair}
            elif action == "clear":
                _delete(store, list(sizes))
                facts |= {"deleted": len(sizes)}
                store.release_storage()
    except StoreError as error:
        raise ValueError(f"cannot use {location}: {error}") from None
    if as_json:
        print(json.dumps({"store": str(location), **facts}))
    else:
        counts = (f"{count:,} {name.replace('_', ' ')}" for name, count in facts.items())
        print(f"{location}: {', '.join(counts)}")
    return int(bool(facts.get("damaged")) and not repair)


def _verify(store: StorageBackend, keys: list[bytes], quiet: bool) -> tuple[list[bytes], int]:
    buffer = memoryview(mmap.mmap(-1, entry.HEADER_BYTES + entry.MAX_PAYLOAD_BYTES))
    store.pin(buffer)
    damaged, foreign = [], 0
    for key in keys:
        (size,) = store.get([key], [buffer])
        try:
            if size is not None:  # else it has just been evicted
                entry.verify(buffer, size, key)
        except entry.Foreign:
            foreign += 1
        except entry.Damaged as error:
            damaged.append(key)
            if not quiet:
                print(f"{name_of(key)}: {error}")
    return damaged, foreign


def _delete(store: StorageBackend, keys: list[bytes]) -> None:
    for first in range(0, len(keys), KEYS_PER_CALL):
        store.delete(keys[first : first + KEYS_PER_CALL])
