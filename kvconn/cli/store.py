"""`kvconn store`: counting, checking or emptying a store, which engines may be using meanwhile."""

import json
import mmap
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from kvconn.config.options import Options
from kvconn.errors import StoreError
from kvconn.store.backends import check_store, open_store
from kvconn.store.backends.base import StorageBackend, name_of
from kvconn.store.backends.file import FOLDER
from kvconn.store.header import expiry_of, has_expired

ACTIONS = {
    "stats": "count the entries and their bytes",
    "verify": "read every entry, and name those that are damaged",
    "clear": "delete every entry, and nothing else",
}
KEYS_PER_DELETE = 256

Counts = dict[str, int]  # What the command prints, by JSON key.
_Verify = Callable[[memoryview, int, bytes], object]  # It raises BadEntry.


class _Task(NamedTuple):
    """What to do in each tier."""

    action: str
    repair: bool
    quiet: bool
    secret: bytes | None  # With it, `verify` also opens sealed entries.


def run(action: str, options: Options, repair: bool, as_json: bool) -> int:
    """Run one of `ACTIONS` in each tier.

    Return the exit status, which is 1 if a tier cannot be used or `verify` leaves damage behind.
    """
    check_store(options)
    task = _Task(action, repair, quiet=as_json, secret=options.secret if options.encrypt else None)
    several = len(options.tiers) > 1
    outcomes: list[dict[str, object]] = []
    failed = False
    for tier in options.tiers:
        try:
            counts = _run_in_tier(task, tier)
        except ValueError as error:
            if not several:
                raise
            print(f"kvconn store: {error}", file=sys.stderr)
            outcomes.append({"store": str(tier.store), "error": str(error)})
            failed = True
            continue
        outcomes.append({"store": str(tier.store), **counts})
        if counts.get("damaged") and not repair:
            failed = True
        if not as_json:
            phrases = [f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items()]
            print(f"{tier.store}: {', '.join(phrases)}")
    if as_json:
        print(json.dumps({"tiers": outcomes} if several else outcomes[0]))
    return 1 if failed else 0


def _run_in_tier(task: _Task, options: Options) -> Counts:
    location = options.store
    # Opening a store makes its folder, which a mistyped URL should not do.
    if location and location.folder and not os.path.isdir(f"{location.folder}/{FOLDER}"):
        raise ValueError(f"{location.folder!r} holds no store; give the URL that the engines use")
    try:
        # Without `encrypt`, a store gives its entries as they lie there, whoever sealed them.
        with closing(open_store(replace(options, encrypt=False))) as store:
            sizes = dict(store.entries())
            counts = {"entries": len(sizes), "bytes": sum(sizes.values())}
            if task.action == "verify":
                counts |= _verify(store, list(sizes), task)
            elif task.action == "clear":
                counts |= _clear(store, list(sizes))
            return counts
    except StoreError as error:
        raise ValueError(f"cannot use {location}: {error}") from None


def _verify(store: StorageBackend, keys: Sequence[bytes], task: _Task) -> Counts:
    from kvconn.store import entry  # It imports NumPy, which `kvconn --help` must not load.

    verify: _Verify = entry.verify
    if task.secret:
        from kvconn.store.backends.sealed.cipher import Cipher

        verify = Cipher(task.secret).verify

    # The last page is room for the headers and the seal.
    buffer = memoryview(mmap.mmap(-1, entry.MAX_PAYLOAD_BYTES + mmap.PAGESIZE))
    store.pin(buffer)
    found: Counter[str] = Counter()
    for key in keys:
        (size,) = store.get([key], [buffer])
        if size is None:  # The entry has been evicted since it was listed.
            continue
        state = _state_of(verify, buffer, size, key, quiet=task.quiet)
        found[state] += 1
        # The delete comes at once, because an engine may soon save a fresh entry under this key.
        if task.repair and state in ("damaged", "expired"):
            store.delete([key])
            found["deleted"] += 1

    counts = {"damaged": found["damaged"], "unknown_format": found["unknown_format"]}
    for state in ("sealed", "expired"):  # These show only in a store that has such entries.
        if found[state]:
            counts[state] = found[state]
    return counts | {"deleted": found["deleted"]}


def _state_of(verify: _Verify, buffer: memoryview, size: int, key: bytes, *, quiet: bool) -> str:
    """Check one entry, and return the name under which it is counted."""
    from kvconn.store import entry

    if has_expired(expiry_of(buffer[:size])):  # This needs no secret.
        return "expired"
    try:
        verify(buffer, size, key)
    except entry.Expired:
        return "expired"
    except entry.Sealed:
        return "sealed"
    except entry.Foreign:
        return "unknown_format"
    except entry.Damaged as error:
        if not quiet:
            print(f"{name_of(key)}: {error}")
        return "damaged"
    return "intact"


def _clear(store: StorageBackend, keys: Sequence[bytes]) -> Counts:
    for start in range(0, len(keys), KEYS_PER_DELETE):
        store.delete(keys[start : start + KEYS_PER_DELETE])
    store.release_storage()
    return {"deleted": len(keys)}
