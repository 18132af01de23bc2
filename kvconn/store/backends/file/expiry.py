"""Noticing that a folder's entries can expire, and sweeping out those that have.

An entry's expiry time is only in its header, and reading that makes a lookup slower. So whoever
writes an entry that expires also makes the file `expiry`, and only a folder with that file has its
headers read and is swept. The file holds the time at which the next sweep is due, and serves as the
lock that lets one of the folder's processes sweep for all of them.
"""

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress

from kvconn.store.backends import sweeper
from kvconn.store.backends.base import name_of
from kvconn.store.backends.file.files import Sharing, file_has_expired, opened, share
from kvconn.store.backends.file.scan import list_entries
from kvconn.store.backends.file.system_calls import SystemCalls

EXPIRY_FILE = "expiry"

# The pause after a sweep is at least this many times the CPU time that it took to read the folder.
REST_FACTOR = 100
MAX_REST_NS = 3600 * 10**9
_TIME_BYTES = 8


class FolderExpiry:
    """A folder's file `expiry`, and this process's sweeper. Any thread may use it.

    `remove` deletes the named entry if it has expired, and `after_sweep` runs after each sweep.
    """

    def __init__(
        self,
        folder: str,
        sharing: Sharing | None,
        system: SystemCalls,
        remove: Callable[[str], None],
        after_sweep: Callable[[], None],
    ) -> None:
        self._folder = folder
        self._path = folder + EXPIRY_FILE
        self._sharing = sharing
        self._system = system
        self._remove = remove
        self._after_sweep = after_sweep
        self._sweeper = sweeper.Sweeper(self._sweep_if_due)

    def is_in_use(self) -> bool:
        """Return whether any of the folder's entries may have an expiry time."""
        file_exists = self._system.status(self._path) is not None
        if file_exists:
            self._sweeper.start()
        return file_exists

    def announce(self) -> None:
        """Tell the folder's processes that this one is writing an entry that expires."""
        if self.is_in_use():
            return
        with suppress(FileExistsError), opened(self._path, os.O_CREAT | os.O_EXCL) as fd:
            share(fd, self._sharing)
        self._sweeper.start()

    def forget(self) -> None:
        """Delete the file, once the folder has been cleared."""
        with suppress(FileNotFoundError):
            os.unlink(self._path)

    def close(self) -> None:
        self._sweeper.close()

    def _sweep_if_due(self) -> None:
        with suppress(BlockingIOError, FileNotFoundError), opened(self._path, os.O_RDWR) as fd:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # This raises while another sweeps.
            try:
                if _is_due(fd):
                    rest_ns = min(self._sweep(), MAX_REST_NS)
                    due_at = time.time_ns() + rest_ns
                    os.pwrite(fd, due_at.to_bytes(_TIME_BYTES, "little"), 0)
            finally:
                # Closing would not release the lock if the process has forked meanwhile.
                fcntl.flock(fd, fcntl.LOCK_UN)

    def _sweep(self) -> int:
        """Remove the expired entries, and return the nanoseconds until the next sweep is due."""
        began = time.thread_time_ns()
        names = (name_of(key) for key, _ in list_entries(self._folder))
        expired = [name for name in names if file_has_expired(self._folder + name, self._system)]
        reading_ns = time.thread_time_ns() - began
        for name in expired:
            self._remove(name)
        self._after_sweep()
        return max(round(sweeper.SWEEP_SECONDS * 1e9), REST_FACTOR * reading_ns)


def _is_due(fd: int) -> bool:
    due_at = int.from_bytes(os.pread(fd, _TIME_BYTES, 0), "little")
    wait_ns = due_at - time.time_ns()
    # A time that is too far off comes from damage, or from a clock that was set back.
    return wait_ns <= 0 or wait_ns > MAX_REST_NS
