"""Keeping a folder's entries within a size limit that several processes share.

There is no index that could go wrong. The processes share only a small counter file, which holds
the bytes in use and serves as their lock. Each process also remembers which entries to evict next,
as candidates.py describes. The scans that find those correct the counter too. A lookup needs
neither a scan nor the lock.

A save waits for a scan only if the folder is small. In a large one it relies on the counter, and
goes a little over the limit if it must. The saves after the scan then evict the excess.
"""

import logging
import os
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from kvconn.errors import Cause, StoreError
from kvconn.store.backends.file.candidates import Candidate, Candidates
from kvconn.store.backends.file.files import Sharing, file_has_expired, share
from kvconn.store.backends.file.scan import Scan, folder_timeout, size_on_disk
from kvconn.store.backends.file.system_calls import Status, SystemCalls
from kvconn.store.backends.progress import note_progress

log = logging.getLogger(__name__)

COUNTER_FILE = "tally"
LOCK_POLL_SECONDS = 0.0005
EXCESS_DIVISOR = 16  # During a long scan, the limit may be exceeded by this part of it.
FULL_DISK_ENTRIES = 8  # On a full disk, evict room for this many, as several writes run at once.
MAX_PENDING_CLOSES = 32
MAX_FREED_INODES = 1 << 16

_COUNTER = struct.Struct("<qq")  # The fields `used` and `added` of _Usage.
_PLAUSIBLE_COUNTS = range(1 << 62)

# A rename or a link, which gives a finished file the path of its entry.
Place = Callable[[str, str], None]


class NewEntry(NamedTuple):
    """A finished file at `path` that is to become the entry `name`."""

    path: str
    name: str
    size: int
    access_time: int


@dataclass
class _Usage:
    """The counter file's content, which belongs to the thread that holds the file's lock."""

    used: int
    added: int  # The bytes ever added. A scan learns from it how much it may have missed.
    # Descriptors of evicted files. Closing one frees its pages, which is slow, so that is left
    # until the lock has been released.
    pending_close: list[int]


class LruQuota:
    """A folder's size limit, and this process's candidates for eviction. Any thread may use it.

    No method evicts an entry that was used later than the `access_time` of the entry that needs
    the room. Otherwise the tail of a long prompt would push out the prompt's own head.
    """

    def __init__(
        self, folder: str, limit: int, timeout: float, sharing: Sharing | None, system: SystemCalls
    ) -> None:
        self.limit = limit
        self.sharing = sharing
        self.system = system
        # Inodes of evicted entries that have another link. PinnedFiles reuses those files.
        self.freed_inodes: deque[int] = deque(maxlen=MAX_FREED_INODES)
        self._folder = folder
        self._timeout = timeout
        self._counter_lock = threading.Lock()
        self._scan_lock = threading.Lock()  # It lets only one scan start.
        self._latest_scan: Scan | None = None
        self._candidates = Candidates()
        # The counter's fields, as this process last left them.
        self._last_used = 0
        self._last_added = 0
        self._has_scanned = False
        self._warned_of_full_disk = False

    def admit(self, entries: Iterable[NewEntry], place: Place) -> None:
        """Make room for each entry in turn, and `place` it unless a live entry has its name."""
        waiting = deque(entries)
        scanned_for_this_entry = False
        if not self._has_scanned:
            self._scan(even_if_long=False)
        while True:
            is_scanning = self._latest_scan is not None and self._latest_scan.is_long
            excess = self.limit // EXCESS_DIVISOR if is_scanning else 0
            with self._locked_usage() as usage:
                while waiting and self._try_admit(usage, waiting[0], place, excess):
                    waiting.popleft()
                    scanned_for_this_entry = False
                if not waiting:
                    return
                never_fits = size_on_disk(waiting[0].size) > self.limit
                only_newer_left = scanned_for_this_entry and self._candidates.oldest() is not None
                if never_fits or only_newer_left:
                    raise StoreError(
                        "it is full of more recent entries; raise store_size", cause=Cause.NO_ROOM
                    )
            # Once the excess has been used up, the save must wait for the scan to end.
            scanned_for_this_entry = self._scan(even_if_long=is_scanning)

    def used_bytes(self) -> int:
        if not self._has_scanned:
            self._scan(even_if_long=False)
        with self._locked_usage() as usage:
            return usage.used

    def evict_bytes(self, size: int, access_time: int) -> None:
        """Evict up to `size` bytes. If the candidates yield nothing, scan and try once more."""
        if not self._try_evict_bytes(size, access_time):
            self._scan(even_if_long=True)
            self._try_evict_bytes(size, access_time)

    def evict_for_full_disk(self, entry_size: int, access_time: int) -> None:
        """Make room on a disk that has filled up below the limit, by evicting at most half."""
        with self._locked_usage():
            has_candidate = self._candidates.oldest() is not None
        if not has_candidate:
            self._scan(even_if_long=True)
        with self._locked_usage() as usage:
            before = usage.used
            target = max(before - FULL_DISK_ENTRIES * entry_size, before // 2)
            self._evict_down_to(usage, target, access_time)
        if usage.used < before and not self._warned_of_full_disk:
            self._warned_of_full_disk = True
            log.warning("kvconn: the disk of %r is full, so it is evicting early", self._folder)

    def remove(self, names: Sequence[str]) -> None:
        """Delete entries by name. This works even while a frozen process holds the lock."""
        freed = 0
        for name in names:
            note_progress()
            path = self._folder + name
            with suppress(FileNotFoundError):
                size = os.lstat(path).st_size
                os.unlink(path)
                freed += size_on_disk(size)
        # A damaged entry may have been cut short, and the lock may not be had. Both leave the
        # counter too high, which is safe, and the next scan corrects it.
        if freed:
            with suppress(OSError, StoreError), self._locked_usage() as usage:
                usage.used = max(usage.used - freed, 0)

    def remove_if_expired(self, name: str) -> None:
        """Delete an expired entry. Under the lock, no writer can replace it after the check."""
        note_progress()
        with self._locked_usage() as usage:
            self._evict_if_expired(usage, name)

    def _try_admit(self, usage: _Usage, entry: NewEntry, place: Place, excess: int) -> bool:
        """Return False if the candidates do not free enough room for the entry."""
        path = self._folder + entry.name
        if self.system.status(path) and not self._evict_if_expired(usage, entry.name):
            return True
        size = size_on_disk(entry.size)
        self._evict_down_to(usage, self.limit - size, entry.access_time)
        if usage.used + size > self.limit + excess:
            return False
        place(entry.path, path)
        usage.used += size
        usage.added += size
        self._candidates.add(Candidate.of(entry.name, entry.access_time))
        return True

    def _try_evict_bytes(self, size: int, access_time: int) -> bool:
        """Return False if nothing was evicted although something should have been."""
        with self._locked_usage() as usage:
            before = usage.used
            reached = self._evict_down_to(usage, before - size, access_time)
            return reached or usage.used < before

    def _evict_down_to(self, usage: _Usage, target: int, access_time: int) -> bool:
        """Evict candidates until at most `target` bytes are used. Return whether that is so."""
        while usage.used > target:
            candidate = self._candidates.oldest()
            if candidate is None or candidate.age_order > access_time:
                return False
            self._candidates.remove_oldest()
            path = self._folder + candidate.name
            status = self.system.status(path)
            if status is None:  # If it was deleted by hand, the counter is too high.
                self._candidates.note_unseen_change()
            elif status.modified_ns != candidate.access_time:
                self._candidates.add(Candidate.of(candidate.name, status.modified_ns))
            else:
                self._evict(usage, path, status)
            note_progress()
        return True

    def _evict_if_expired(self, usage: _Usage, name: str) -> bool:
        path = self._folder + name
        is_expired = file_has_expired(path, self.system)
        if is_expired and (status := self.system.status(path)):
            self._evict(usage, path, status)
        return is_expired

    def _evict(self, usage: _Usage, path: str, status: Status) -> None:
        has_other_link = status.links > 1
        try:
            if not has_other_link:  # Only the removal of a file's last link frees its pages.
                if len(usage.pending_close) >= MAX_PENDING_CLOSES:
                    os.close(usage.pending_close.pop())
                usage.pending_close.append(self.system.open(path, os.O_PATH))
            self.system.unlink(path)
        except FileNotFoundError:  # `remove` deletes files without the lock.
            return
        usage.used -= size_on_disk(status.size)
        if has_other_link:
            self.freed_inodes.append(status.inode)

    def _scan(self, *, even_if_long: bool) -> bool:
        """Start a scan unless one is running, and wait for it. Return whether it has ended."""
        with self._scan_lock:
            scan = self._latest_scan
            if scan is None or scan.has_ended:
                scan = Scan(self._folder, self._recount)
                self._latest_scan = scan
        scan.wait(self._timeout, even_if_long=even_if_long)
        return scan.has_ended

    def _recount(self, scan: Scan) -> None:
        """Correct the counter and choose new candidates. This runs on the scan's thread."""
        with self._locked_usage() as usage:
            used_before = usage.used
            added_before = usage.added
        # Listing is slow, so it runs without the counter's lock, and others go on writing.
        entries, listed = scan.list_folder()
        with self._locked_usage() as usage:
            added = max(usage.added - added_before, 0)
            removed = max(used_before + added - usage.used, 0)
            # The listing may or may not have seen what came and went meanwhile. So the counter is
            # corrected only as far as it is certainly wrong.
            usage.used = min(max(usage.used, listed - removed), listed + added)
            self._candidates.replace(entries, are_all=usage.added == added_before)
            self._has_scanned = True

    @contextmanager
    def _locked_usage(self) -> Iterator[_Usage]:
        """Lock the counter against other threads and processes, and write it back afterwards."""
        pending_close: list[int] = []
        try:
            with self._locked_counter() as fd:
                usage = self._read_usage(fd, pending_close)
                try:
                    yield usage
                finally:
                    self._write_usage(fd, usage)
        finally:
            for evicted_fd in pending_close:  # Both locks have been released by now.
                os.close(evicted_fd)

    @contextmanager
    def _locked_counter(self) -> Iterator[int]:
        """Yield the counter file's descriptor, with the thread's lock and the file's both held."""
        if not self._counter_lock.acquire(timeout=self._timeout):
            raise folder_timeout(self._timeout)
        try:
            fd = self._open_counter()
            try:
                self._lock_file(fd)
                yield fd
            finally:
                self.system.close(fd)
        finally:
            self._counter_lock.release()

    def _open_counter(self) -> int:
        path = self._folder + COUNTER_FILE
        try:
            return self.system.open(path, os.O_RDWR)
        except FileNotFoundError:
            pass
        except PermissionError:
            # Another user made it before the folder was shared, or with the first release.
            with suppress(FileNotFoundError):
                os.unlink(path)
        fd = self.system.open(path, os.O_RDWR | os.O_CREAT)
        share(fd, self.sharing)
        return fd

    def _read_usage(self, fd: int, pending_close: list[int]) -> _Usage:
        data = self.system.read_start(fd, _COUNTER.size)
        if len(data) == _COUNTER.size:
            used, added = _COUNTER.unpack(data)
            if used in _PLAUSIBLE_COUNTS and added in _PLAUSIBLE_COUNTS:
                if added != self._last_added:  # Another process has added entries.
                    self._candidates.note_unseen_change()
                # Such a jump may be damage. Unless a scan checks it, it would empty the store.
                if used > self._last_used + self.limit:
                    self._candidates.clear()
                return _Usage(used, added, pending_close)
        # The counter is new or damaged. A full store without candidates forces a scan.
        self._candidates.clear()
        return _Usage(used=self.limit, added=0, pending_close=pending_close)

    def _write_usage(self, fd: int, usage: _Usage) -> None:
        self._last_used = max(usage.used, 0)
        self._last_added = usage.added
        self.system.write_start(fd, _COUNTER.pack(self._last_used, self._last_added))

    def _lock_file(self, fd: int) -> None:
        """Poll for the file's lock, because a blocking flock has no timeout."""
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            if self.system.try_lock(fd):
                return
            time.sleep(LOCK_POLL_SECONDS)
        raise StoreError("another process holds its lock, and may be frozen")
