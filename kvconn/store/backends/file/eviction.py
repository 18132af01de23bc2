"""Keeping a folder's entries within a size limit, together with other processes.

There is no index to go wrong. A tally file counts the bytes, and a listing of the folder both
corrects it and yields the older half of the entries, so a listing is rare and a lookup needs none.
"""

import fcntl
import heapq
import logging
import os
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from kvconn.errors import StoreError
from kvconn.store.backends.base import key_of, name_of

log = logging.getLogger(__name__)

TALLY = "tally"
PAGE = 4096
FUTURE_NS = 60 * 10**9
SHRINK_WRITES = 8  # when a disk fills, room is made for this many, as several run at once
MAX_DOOMED, MAX_FREED = 32, 1 << 16
_TALLY = struct.Struct("<qq")


def listing(folder: str) -> Iterator[tuple[bytes, os.stat_result]]:
    with suppress(FileNotFoundError), os.scandir(folder) as files:
        for file in files:
            if (key := key_of(file.name)) and file.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    yield key, file.stat()


class Draft(NamedTuple):
    path: str
    name: str
    size: int
    stamp: int


@dataclass
class _Tally:
    used: int
    added: int  # only grows, which shows what a listing may have missed
    doomed: list[int]  # open files: freeing their pages is slow, so it waits until the lock is free


class Space:
    def __init__(self, folder: str, limit: int, timeout: float) -> None:
        self._folder, self.limit, self._timeout = folder, limit, timeout
        self.freed: deque[int] = deque(maxlen=MAX_FREED)  # inodes that lost a link to a pool
        self._lock, self._listing_lock = threading.Lock(), threading.Lock()
        self._oldest: list[tuple[int, int, str]] = []  # a heap of (rank, stamp, name)
        self._horizon = 0
        self._counted = self._warned = False

    def admit(self, drafts: deque[Draft], place: Callable[[str, str], None]) -> None:
        """Make room for finished drafts, and `place` each under its name unless that is taken."""
        listed = False
        while drafts:
            if self._counted:
                with self._tally() as tally:
                    while drafts and self._admit(tally, drafts[0], place):
                        drafts.popleft()
                        listed = False
                    if not drafts:
                        return
                    if _pages(drafts[0].size) > self.limit or (listed and self._oldest):
                        raise StoreError("it is full of more recent entries; raise store_size")
                    listed = True
            self._list()

    def used(self) -> int:
        if not self._counted:
            self._list()
        with self._tally() as tally:
            return tally.used

    def vacate(self, size: int, stamp: int) -> None:
        """Evict up to `size` bytes. Those that were in a pool show in `freed`."""
        for attempt in range(2):
            if attempt:
                self._list()
            with self._tally() as tally:
                before = tally.used
                if self._evict(tally, before - size, stamp) or tally.used < before:
                    return

    def shrink(self, size: int, stamp: int) -> None:
        """The disk is full before the limit is reached: make room anyway."""
        if not self._oldest:
            self._list()
        with self._tally() as tally:
            before = tally.used
            self._evict(tally, max(before - SHRINK_WRITES * size, before // 2), stamp)
        if tally.used < before and not self._warned:
            self._warned = True
            log.warning("kvconn: the disk of %r is full, so it is evicting early", self._folder)

    def remove(self, names: Sequence[str]) -> None:
        freed = 0
        for name in names:
            with suppress(FileNotFoundError):
                size = os.lstat(self._folder + name).st_size
                os.unlink(self._folder + name)
                freed += _pages(size)
        # The size may be part of the damage. Too high a tally is safe, and a listing corrects it.
        if freed:
            with suppress(OSError, StoreError), self._tally() as tally:
                tally.used = max(tally.used - freed, 0)

    def _admit(self, tally: _Tally, draft: Draft, place: Callable[[str, str], None]) -> bool:
        size, path = _pages(draft.size), self._folder + draft.name
        if not os.access(path, os.F_OK):
            if not self._evict(tally, self.limit - size, draft.stamp):
                return False
            place(draft.path, path)
            tally.used += size
            tally.added += size
            if draft.stamp <= self._horizon:
                heapq.heappush(self._oldest, (draft.stamp, draft.stamp, draft.name))
        return True

    def _evict(self, tally: _Tally, target: int, stamp: int) -> bool:
        """Never for an older entry, or a long prompt's tail would push out its own head."""
        while tally.used > target and self._oldest and self._oldest[0][0] <= stamp:
            _, listed_stamp, name = heapq.heappop(self._oldest)
            with suppress(FileNotFoundError):
                fd = os.open(self._folder + name, os.O_PATH | os.O_NOFOLLOW)
                tally.doomed.append(fd)
                status = os.fstat(fd)
                if status.st_mtime_ns == listed_stamp:  # else it has been used since
                    os.unlink(self._folder + name)
                    tally.used -= _pages(status.st_size)
                    if status.st_nlink > 1:
                        self.freed.append(status.st_ino)
            if len(tally.doomed) > MAX_DOOMED:
                os.close(tally.doomed.pop())
        return tally.used <= target

    def _list(self) -> None:
        """Other processes go on meanwhile. Threads that come while it runs share its result."""
        if not self._listing_lock.acquire(blocking=False):
            with self._held(self._listing_lock):
                return
        try:
            with self._tally() as tally:
                added = tally.added
            # A stamp from a clock that was wrong would never be evicted.
            future, used, found = time.time_ns() + FUTURE_NS, 0, []
            for key, status in listing(self._folder):
                stamp = status.st_mtime_ns
                found.append((stamp if stamp < future else 0, stamp, name_of(key)))
                used += _pages(status.st_size)
            found.sort()
            with self._tally() as tally:
                tally.used = used + max(tally.added - added, 0)
                self._oldest = found[: len(found) // 2 + 1]
                self._horizon = self._oldest[-1][0] if found else 0
                self._counted = True
        finally:
            self._listing_lock.release()

    @contextmanager
    def _tally(self) -> Iterator[_Tally]:
        doomed: list[int] = []
        with ExitStack() as stack:
            stack.callback(_close, doomed)
            stack.enter_context(self._held(self._lock))
            fd = os.open(self._folder + TALLY, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                self._lock_file(fd)
                data = os.pread(fd, _TALLY.size, 0)
                used, added = _TALLY.unpack(data) if len(data) == _TALLY.size else (-1, 0)
                if not (0 <= used < 1 << 62 and 0 <= added < 1 << 62):
                    used, added, self._oldest = self.limit, 0, []  # which forces a listing
                tally = _Tally(used, added, doomed)
                try:
                    yield tally
                finally:
                    os.pwrite(fd, _TALLY.pack(max(tally.used, 0), tally.added), 0)
            finally:
                os.close(fd)

    def _lock_file(self, fd: int) -> None:
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.0005)
        raise StoreError("another process holds its lock, and may be frozen")

    @contextmanager
    def _held(self, lock: threading.Lock) -> Iterator[None]:
        if not lock.acquire(timeout=self._timeout):
            raise StoreError(f"its folder did not answer within {self._timeout:g} s")
        try:
            yield
        finally:
            lock.release()


def _close(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)


def _pages(size: int) -> int:
    return -(-size // PAGE) * PAGE
