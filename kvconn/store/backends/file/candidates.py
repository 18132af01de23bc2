"""The entries of a folder that one process may evict, with the least recently used first.

A scan finds them. It is slow, and its thread competes with the engine's for the GIL. So a process
also notes the entries that it adds, and those that turn out to have been used again. While it is
the folder's only writer, it thus knows every entry and needs no further scan. Otherwise it evicts
only as far as its last scan reached, and then scans again.
"""

import heapq
import time
from collections.abc import Sequence
from typing import NamedTuple

MAX_CLOCK_SKEW_NS = 60 * 10**9
MANY_CANDIDATES = 1 << 16  # Beyond this many, only the older half of the entries is remembered.
# Only a scan finds files that were copied in. So after this long, even a folder's only writer
# evicts only as far as its last scan reached.
RESCAN_SECONDS = 60


class Candidate(NamedTuple):
    """An entry that may be evicted. Candidates sort in the order of their eviction."""

    age_order: int  # The access time, or 0 if that lies in the future.
    access_time: int  # As last seen. If the file's differs, the entry has been used since.
    name: str

    @classmethod
    def of(cls, name: str, access_time: int) -> "Candidate":
        # An entry from a clock that ran ahead would never be evicted, so it goes first.
        is_in_future = access_time >= time.time_ns() + MAX_CLOCK_SKEW_NS
        return cls(0 if is_in_future else access_time, access_time, name)


class Candidates:
    """One process's candidates. Only the thread that holds the counter's lock changes them."""

    def __init__(self) -> None:
        self._heap: list[Candidate] = []
        self._newest_scanned = 0  # No entry up to this age order is missing from the heap.
        self._has_all_until = 0.0  # Until this monotonic time, newer entries are all there too.

    def replace(self, entries: Sequence[Candidate], *, are_all: bool) -> None:
        """Take a scan's entries, in order. `are_all` says that none was added during the scan."""
        count = max(len(entries) // 2 + 1, MANY_CANDIDATES)
        self._heap = list(entries[:count])  # A sorted list is a heap.
        self._newest_scanned = self._heap[-1].age_order if entries else 0
        has_all = are_all and len(entries) <= count
        self._has_all_until = time.monotonic() + RESCAN_SECONDS if has_all else 0.0

    def clear(self) -> None:
        """Forget every candidate, so that nothing is evicted before the next scan."""
        self.replace([], are_all=False)

    def note_unseen_change(self) -> None:
        """Note that the folder has changed in a way that only a scan can find."""
        self._has_all_until = 0.0

    def add(self, candidate: Candidate) -> None:
        """Note a new or reused entry, unless a scan must come before its eviction anyway."""
        if len(self._heap) >= MANY_CANDIDATES:
            self.note_unseen_change()
        if self._knows_all_before(candidate):
            heapq.heappush(self._heap, candidate)

    def oldest(self) -> Candidate | None:
        """Return the next entry to evict, or None if it takes a scan to know which that is."""
        if self._heap and self._knows_all_before(self._heap[0]):
            return self._heap[0]
        return None

    def remove_oldest(self) -> None:
        heapq.heappop(self._heap)

    def _knows_all_before(self, candidate: Candidate) -> bool:
        return candidate.age_order <= self._newest_scanned or time.monotonic() < self._has_all_until
