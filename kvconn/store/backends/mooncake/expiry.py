"""Expiry in Mooncake, which has no time to live of its own and no cheap way to list its keys.

Each process remembers the entries that it has written with an expiry time, and removes them when
that time has come. Those of a process that has ended stay until someone asks for them, or until
Mooncake evicts them.
"""

import threading
from collections.abc import Callable, Sequence

from kvconn.bounded import BoundedDict
from kvconn.store.backends.sweeper import Sweeper
from kvconn.store.header import NEVER, expiry_of, has_expired

MAX_REMEMBERED_ENTRIES = 1 << 17
KEYS_PER_CALL = 256


class WrittenEntries:
    """The expiry times of what this process has written, and its sweeper. Any thread may use it.

    `remove_expired` reads the headers of the entries that it is given, and deletes those that have
    expired. The others have been evicted and saved again since this process wrote them.
    """

    def __init__(self, remove_expired: Callable[[Sequence[bytes]], object]) -> None:
        self._remove_expired = remove_expired
        self._sweeper = Sweeper(self._sweep)
        self._lock = threading.Lock()
        # It forgets the oldest entries, which are the likeliest to have been evicted.
        self._expiry_times: BoundedDict[bytes, int] = BoundedDict(MAX_REMEMBERED_ENTRIES)

    def note(self, keys: Sequence[bytes], values: Sequence[memoryview]) -> None:
        with self._lock:
            for key, value in zip(keys, values, strict=True):
                expires_at = expiry_of(value)
                if expires_at != NEVER:
                    self._expiry_times[key] = expires_at
            if self._expiry_times:
                self._sweeper.start()

    def close(self) -> None:
        self._sweeper.close()

    def _sweep(self) -> None:
        with self._lock:
            expiry_times = dict(self._expiry_times)
        due = [key for key, expires_at in expiry_times.items() if has_expired(expires_at)]
        for first in range(0, len(due), KEYS_PER_CALL):
            keys = due[first : first + KEYS_PER_CALL]
            self._remove_expired(keys)
            with self._lock:
                for key in keys:
                    if self._expiry_times.get(key) == expiry_times[key]:
                        del self._expiry_times[key]
