"""A rank's use of a nearest tier that is a pinned folder on tmpfs.

The folder's files take the place of the slots of staging.py, so the CPU copies no KV in a load or
a save. backends/file/pinned.py keeps the files.
"""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from kvconn.copy.driver import CudaError
from kvconn.errors import OutOfThreads
from kvconn.rank import Rank
from kvconn.store.backends.file import as_store_errors
from kvconn.store.backends.file.pinned import PinnedFiles, ReservedFile
from kvconn.store.batches import EntryBatch
from kvconn.store.client import StoreClient
from kvconn.store.entry import HEADER_BYTES, Header, pack_header
from kvconn.store.staging import slot_bytes

log = logging.getLogger(__name__)

MAX_BATCHES_AHEAD = 6
MAX_RESERVED_FILES = 64  # A save starts no batch beyond this, since each file takes a descriptor.

# Call this once. It waits until a batch's KV has been gathered, and returns the entries' headers.
WaitForHeaders = Callable[[], list[Header]]


class PinnedTier:
    """The pinned files, which both saves and copies from other tiers fill. Any thread may use it.

    Its methods are those of PinnedFiles, but they take turns, and they raise StoreError.
    """

    def __init__(self, files: PinnedFiles) -> None:
        self.files = files
        self._lock = threading.Lock()

    def reserve(self, access_times: Sequence[int]) -> list[ReservedFile]:
        with self._lock, as_store_errors():
            return self.files.reserve(access_times)

    def commit(
        self,
        reserved: Sequence[ReservedFile],
        keys: Sequence[bytes],
        headers: Sequence[bytes],
        access_times: Sequence[int],
    ) -> None:
        with self._lock, as_store_errors():
            self.files.commit(reserved, keys, headers, access_times)

    def release(self, reserved: Sequence[ReservedFile]) -> None:
        with self._lock, as_store_errors():
            self.files.release(reserved)

    def put(self, key: bytes, value: memoryview, access_time: int) -> bool:
        """Write a whole entry into a pinned file. Return False if none is free."""
        reserved = self.reserve([access_time])
        if not reserved:
            return False
        try:
            with as_store_errors():
                os.pwrite(reserved[0].fd, value[HEADER_BYTES:], HEADER_BYTES)
            self.commit(reserved, [key], [bytes(value[:HEADER_BYTES])], [access_time])
        finally:
            self.release(reserved)
        return True


class _Write(NamedTuple):
    """A batch that the device is copying into reserved files."""

    batch: EntryBatch
    files: list[ReservedFile]
    wait_for_headers: WaitForHeaders


class PinnedWrites:
    """The batches that a save is writing into pinned files. `kvconn-save` owns it.

    It stays several batches ahead of the device, so that DMA goes on while the thread evicts old
    entries and names the new ones.
    """

    def __init__(self, tier: PinnedTier) -> None:
        self._tier = tier
        self._unfinished: deque[_Write] = deque()  # The oldest comes first.

    def start(self, batch: EntryBatch, start_gather: Callable[[list[int]], WaitForHeaders]) -> bool:
        """Have a batch gathered to its files' addresses. Return False if too few files are free."""
        while self._is_far_ahead():
            self._finish_oldest()
        files = self._tier.reserve(batch.access_times())
        if not files:
            self.finish()  # The caller may now wait for the store, and the head must come first.
            return False
        try:
            wait_for_headers = start_gather([file.mapped.address for file in files])
        except BaseException:
            self._tier.release(files)
            raise
        self._unfinished.append(_Write(batch, files, wait_for_headers))
        return True

    def finish(self) -> None:
        """Turn every batch into entries. Once this returns or raises, no copy is in flight."""
        with ExitStack() as stack:  # It makes all the calls, even if one of them raises.
            for _ in self._unfinished:
                stack.callback(self._finish_oldest)

    def _is_far_ahead(self) -> bool:
        reserved_files = sum(len(write.files) for write in self._unfinished)
        return len(self._unfinished) >= MAX_BATCHES_AHEAD or reserved_files >= MAX_RESERVED_FILES

    def _finish_oldest(self) -> None:
        batch, files, wait_for_headers = self._unfinished.popleft()
        try:
            headers = [pack_header(header) for header in wait_for_headers()]
            self._tier.commit(files, batch.keys(), headers, batch.access_times())
        finally:
            self._tier.release(files)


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
