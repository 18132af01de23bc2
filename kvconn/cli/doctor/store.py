"""A check of the store: one small entry is written, read and deleted."""

import mmap
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from kvconn.cli.doctor.findings import FAIL, OK, WARN, Finding
from kvconn.cli.doctor.settings import Settings
from kvconn.config.urls import PASSWORD_VARIABLE
from kvconn.copy import checksum
from kvconn.errors import StoreError
from kvconn.store import entry
from kvconn.store.backends import open_store
from kvconn.store.backends.base import KEY_BYTES, StorageBackend
from kvconn.store.backends.file import FOLDER

ENTRY_BYTES = 1024
# With no limit and the oldest of stamps, a full folder evicts nothing for this entry.
NO_LIMIT, STAMP = 1 << 50, 0
REDIS_FIX = f"Check the address, the password ({PASSWORD_VARIABLE}) and the user's ACL."
FIXES = {
    "file": "Choose a folder with room, in which the engines' user may write.",
    "mooncake": "Check that mooncake_master runs at that address, and the option host.",
}


def check_store(settings: Settings) -> Iterator[Finding]:
    options = settings.options
    if not (location := options.store):
        return
    remark = ""
    try:
        with ExitStack() as stack:
            if location.folder:
                folder = location.folder
                if not os.path.lexists(Path(folder, FOLDER)):
                    # A store made now would be private to this user, who may not be the engines'.
                    parent = next(p for p in Path(folder, FOLDER).parents if p.exists())
                    folder = stack.enter_context(tempfile.TemporaryDirectory(dir=parent))
                    remark = "; no engine has used it yet"
                options = replace(
                    options, store=replace(location, folder=folder), store_size=NO_LIMIT
                )
            seconds = _round_trip(stack.enter_context(closing(open_store(options))))
    except ImportError as error:
        yield Finding("store", FAIL, str(error), "Install that in the engines' environment.")
    except (OSError, StoreError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        if "nobody lends" in cause:  # what others put into memory lent from here would be lost
            text = f"{location} answers, but is full or has no memory lent to it"
            yield Finding("store", WARN, text, "Run this again once an engine is up.")
        else:
            fix = FIXES.get(location.scheme, REDIS_FIX)
            yield Finding("store", FAIL, f"cannot use {location}: {cause}", fix)
    else:
        text = f"{location}: wrote, read and deleted an entry in {seconds * 1e3:.1f} ms{remark}"
        yield Finding("store", OK, text)


def _round_trip(store: StorageBackend) -> float:
    """The entry is a sound one, in case `kvconn store verify` meets it."""
    key, payload = os.urandom(KEY_BYTES), os.urandom(ENTRY_BYTES - entry.HEADER_BYTES)
    total = checksum.of_bytes(np.frombuffer(payload, np.uint8))
    memory = memoryview(mmap.mmap(-1, 2 * mmap.PAGESIZE))
    written, read = memory[:ENTRY_BYTES], memory[mmap.PAGESIZE :]
    header = entry.Header(1, key, len(payload), len(payload), total)
    written[:] = entry.pack_header(header) + payload
    store.pin(memory)
    store.find([key], [STAMP])  # connecting is not timed
    began = time.perf_counter()
    store.put([key], [written], [STAMP])
    try:
        sizes = store.get([key], [read])
    finally:
        store.delete([key])
    seconds = time.perf_counter() - began
    if sizes != [ENTRY_BYTES] or read[:ENTRY_BYTES] != written:
        raise StoreError("an entry did not come back as it was written")
    if store.find([key], [STAMP]) != [False]:
        raise StoreError("an entry is still there after it was deleted")
    return seconds
