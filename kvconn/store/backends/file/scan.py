"""Listing a folder: the bytes that its entries take, and the order in which to evict them.

A scan of half a million entries takes ten seconds, so it has a thread of its own. It also removes
the temporary files of writers that were killed.
"""

import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from kvconn.cache.spec import ceil_div
from kvconn.errors import Cause, StoreError
from kvconn.executor import start_thread
from kvconn.store.backends.base import key_of
from kvconn.store.backends.file.candidates import Candidate
from kvconn.store.backends.file.files import opened
from kvconn.store.backends.progress import CHECKS_PER_TIMEOUT, note_progress

TEMP_INFIX = ".part-"
EMPTY_TEMP_SECONDS = 60  # How long a new temporary file may wait for its writer's lock.
PAGE_BYTES = 4096
MANY_FILES = 4096  # A scan of fewer is short enough for a save to wait for it.


class Scan:
    """One run of `work` on the thread `kvconn-scan`. Any thread may wait for it.

    `work` gets the scan, and must call its `list_folder`.
    """

    def __init__(self, folder: str, work: Callable[["Scan"], None]) -> None:
        self.has_ended = False
        self._folder = folder
        self._files_seen = 0
        self._error: Exception | None = None
        self._changed = threading.Condition()
        start_thread("kvconn-scan", self._run, work)

    @property
    def is_long(self) -> bool:
        """Whether the scan is still running, and has found the folder to be large."""
        return not self.has_ended and self._files_seen >= MANY_FILES

    def wait(self, timeout: float, *, even_if_long: bool) -> None:
        """Wait for the scan and raise its error, or raise StoreError if it stops moving."""

        def may_go_on() -> bool:
            return self.has_ended or (self.is_long and not even_if_long)

        files_seen = 0
        moved_at = time.monotonic()
        with self._changed:
            while not self._changed.wait_for(may_go_on, timeout / CHECKS_PER_TIMEOUT):
                if self._files_seen > files_seen:
                    files_seen = self._files_seen
                    moved_at = time.monotonic()
                    note_progress()
                elif time.monotonic() - moved_at > 2 * timeout:  # Its own timeouts come first.
                    raise folder_timeout(timeout)
        if self._error:
            raise self._error

    def list_folder(self) -> tuple[list[Candidate], int]:
        """Return all entries in the order of their eviction, and the bytes that they take."""
        entries = []
        used = 0
        for file in _files_in(self._folder):
            self._count_file()
            if status := _entry_status(file):
                entries.append(Candidate.of(file.name, status.st_mtime_ns))
                used += size_on_disk(status.st_size)
            else:
                _remove_if_abandoned(file)
        entries.sort()
        return entries, used

    def _count_file(self) -> None:
        self._files_seen += 1
        if self._files_seen == MANY_FILES:
            with self._changed:
                self._changed.notify_all()

    def _run(self, work: Callable[["Scan"], None]) -> None:
        try:
            work(self)
        except Exception as error:
            self._error = error
        with self._changed:
            self.has_ended = True
            self._changed.notify_all()


def list_entries(folder: str) -> Iterator[tuple[bytes, int]]:
    """Yield each entry's key and size. The folder and its files may vanish meanwhile."""
    for file in _files_in(folder):
        note_progress()
        key = key_of(file.name)
        if key and (status := _entry_status(file)):
            yield key, status.st_size


def remove_abandoned_files(folder: str) -> None:
    """Remove the temporary files of writers that were killed."""
    for file in _files_in(folder):
        note_progress()
        _remove_if_abandoned(file)


def size_on_disk(size: int) -> int:
    return ceil_div(size, PAGE_BYTES) * PAGE_BYTES


def folder_timeout(seconds: float) -> StoreError:
    return StoreError(f"its folder did not answer within {seconds:g} s", cause=Cause.TIMEOUT)


def _files_in(folder: str) -> Iterator[os.DirEntry[str]]:
    with suppress(FileNotFoundError), os.scandir(folder) as files:
        yield from files


def _entry_status(file: os.DirEntry[str]) -> os.stat_result | None:
    """Return a file's status, or None if it is gone or is not an entry."""
    if not key_of(file.name) or not file.is_file(follow_symlinks=False):
        return None
    try:
        return file.stat()
    except FileNotFoundError:
        return None


def _remove_if_abandoned(file: os.DirEntry[str]) -> None:
    entry_name, infix, _ = file.name.partition(TEMP_INFIX)
    if not (infix and key_of(entry_name)):
        return
    with suppress(OSError), opened(file.path, os.O_RDONLY) as fd:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)  # This raises while the writer lives.
        status = os.fstat(fd)
        # A writer makes its file before it locks it, so a new and empty file may be in use.
        if status.st_size or time.time() - status.st_ctime > EMPTY_TEMP_SECONDS:
            os.unlink(file.path)
