"""The check of the store: in each tier, one small entry is written, read and deleted.

Engines may be using the store, so the check takes care to leave it as it was.
"""

import mmap
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from kvconn.cli.doctor.report import FAIL, NOTE, OK, WARN, Finding
from kvconn.cli.doctor.settings import Settings
from kvconn.config.options import Options
from kvconn.config.urls import PASSWORD_VARIABLE, Location
from kvconn.copy import checksum
from kvconn.errors import Cause, StoreError, cause_of
from kvconn.store import entry
from kvconn.store.backends import open_store
from kvconn.store.backends.base import KEY_BYTES, StorageBackend
from kvconn.store.backends.file import FOLDER

ENTRY_BYTES = 1024
# With no limit on its size and the oldest last-access time, a full folder evicts nothing for us.
UNLIMITED_BYTES = 1 << 50
OLDEST_ACCESS_TIME = 0

REDIS_FIX = f"Check the address, the password ({PASSWORD_VARIABLE}) and the user's ACL."
FIXES = {
    "file": "Choose a folder with room, in which the engines' user may write.",
    "mooncake": "Check that mooncake_master runs at that address, and the option host.",
    "s3": "Check the URL, and run this with the engines' AWS_ variables, profile or role.",
}


def check_store(settings: Settings) -> Iterator[Finding]:
    try:
        tiers = settings.options.tiers
    except ValueError:  # A sealed store has no secret, which that check has reported.
        yield Finding("store", NOTE, "not tried: with encrypt, it needs the secret check to pass")
        return
    for options in tiers:
        if options.store:
            yield _check_tier(options, options.store)


def _check_tier(options: Options, location: Location) -> Finding:
    remark = ""
    try:
        with ExitStack() as stack:
            if location.folder:
                options = options.changed(store_size=UNLIMITED_BYTES)
                store_folder = Path(location.folder, FOLDER)
                if not os.path.lexists(store_folder):
                    # A store made now would be private to this user, who may not be the engines'.
                    trial_folder = stack.enter_context(_temporary_folder_above(store_folder))
                    options = options.changed(store=replace(location, folder=trial_folder))
                    remark = "; no engine has used it yet"
            store = stack.enter_context(closing(open_store(options)))
            seconds = _time_round_trip(store)
    except ImportError as error:
        return Finding("store", FAIL, str(error), "Install that in the engines' environment.")
    except (OSError, StoreError, ValueError) as error:
        return _describe_failure(location, error)
    text = f"{location}: wrote, read and deleted an entry in {seconds * 1e3:.1f} ms{remark}"
    return Finding("store", OK, text)


def _temporary_folder_above(path: Path) -> tempfile.TemporaryDirectory[str]:
    nearest = next(parent for parent in path.parents if parent.exists())
    return tempfile.TemporaryDirectory(dir=nearest)


def _describe_failure(location: Location, error: Exception) -> Finding:
    if location.scheme == "mooncake" and cause_of(error) == Cause.NO_ROOM:
        # Mooncake's memory comes from its clients. The doctor contributes none, because the
        # entries that engines put there would be lost when it exits.
        text = f"{location} answers, but is full, or no engine contributes memory to it"
        return Finding("store", WARN, text, "Run this again once an engine is up.")
    reason = getattr(error, "strerror", None) or str(error)
    fix = FIXES.get(location.scheme, REDIS_FIX)
    return Finding("store", FAIL, f"cannot use {location}: {reason}", fix)


def _time_round_trip(store: StorageBackend) -> float:
    key = os.urandom(KEY_BYTES)
    buffer = memoryview(mmap.mmap(-1, 2 * mmap.PAGESIZE))
    written = buffer[:ENTRY_BYTES]
    read = buffer[mmap.PAGESIZE :]
    written[:] = _random_entry(key)
    store.pin(buffer)
    store.find([key], [OLDEST_ACCESS_TIME])  # This connects, which is not timed.

    began = time.perf_counter()
    store.put([key], [written], [OLDEST_ACCESS_TIME])
    try:
        sizes = store.get([key], [read])
    finally:
        store.delete([key])
    seconds = time.perf_counter() - began

    if sizes != [ENTRY_BYTES] or read[:ENTRY_BYTES] != written:
        raise StoreError("an entry did not come back as it was written", cause=Cause.DAMAGED)
    if store.find([key], [OLDEST_ACCESS_TIME]) != [False]:
        raise StoreError("an entry is still there after it was deleted")
    return seconds


def _random_entry(key: bytes) -> bytes:
    """Make a valid entry, so that a `kvconn store verify` that meets it reports no damage."""
    payload = os.urandom(ENTRY_BYTES - entry.HEADER_BYTES)
    payload_checksum = checksum.of_bytes(np.frombuffer(payload, np.uint8))
    header = entry.Header(1, key, len(payload), len(payload), payload_checksum)
    return entry.pack_header(header) + payload
