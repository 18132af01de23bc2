"""A rank's use of a nearest tier that is a pinned folder on tmpfs.

The folder's files take the place of the slots of staging.py, so the CPU copies no KV in a load or
a save. backends/file/pinned.py keeps the files.
"""

import logging
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvconn.copy.driver import CudaError
from kvconn.errors import OutOfThreads
from kvconn.rank import Rank
from kvconn.store.backends.file import as_store_errors
from kvconn.store.backends.file.pinned import PinnedFiles, ReservedFile
from kvconn.store.client import StoreClient
from kvconn.store.entry import HEADER_BYTES
from kvconn.store.staging import slot_bytes

log = logging.getLogger(__name__)


class PinnedTier:
    """The pinned files, which saves and copies from other tiers take turns to fill."""

    def __init__(self, files: PinnedFiles) -> None:
        self.files = files
        self._lock = threading.Lock()

    @contextmanager
    def reserve(self, access_times: Sequence[int]) -> Iterator[list[ReservedFile]]:
        """Like `PinnedFiles.reserve`, but any thread may call it, and it raises StoreError."""
        with self._lock, as_store_errors(), self.files.reserve(access_times) as reserved:
            yield reserved

    def put(self, key: bytes, value: memoryview, access_time: int) -> bool:
        """Write a whole entry into a pinned file. Return False if none is free."""
        with self.reserve([access_time]) as reserved:
            if not reserved:
                return False
            os.pwrite(reserved[0].fd, value[HEADER_BYTES:], HEADER_BYTES)
            self.files.commit(reserved, [key], [bytes(value[:HEADER_BYTES])], [access_time])
            return True


def pin_store(rank: Rank, client: StoreClient) -> PinnedTier | None:
    """Pin the store's files if that is possible and wanted, and log which it is and why."""
    wanted = rank.options.store_pin  # None leaves the choice to kvconn.
    location = rank.options.store
    level = logging.INFO
    if rank.options.encrypt:
        reason = "its entries are sealed"
    elif not client.direct:
        reason = "only a folder on tmpfs can be pinned"
    elif wanted is False:
        reason = "store_pin is false"
    elif wanted is None and rank.cache.device != "cuda":
        reason = "the cache is not on a GPU"
    else:
        try:
            pinned = client.direct.pin_files(slot_bytes(rank.cache), rank.copier.pin)
        except (CudaError, OSError, OutOfThreads, ValueError) as error:
            level = logging.WARNING
            reason = f"it cannot be pinned: {error}"
        else:
            log.info("kvconn: %s is pinned, so the CPU copies none of its KV", location)
            return PinnedTier(pinned)
    if wanted:
        raise ValueError(f"kvconn option store_pin=true: {reason}")
    log.log(level, "kvconn: the CPU copies KV to and from %s, as %s", location, reason)
    return None
