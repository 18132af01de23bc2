"""Keeping what is costly to make between uses, and giving it back once nobody has wanted it."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Generic, Protocol, TypeVar

from kvconn.errors import OutOfThreads
from kvconn.executor import start_thread

log = logging.getLogger(__name__)

KEEP_SECONDS = 30.0


class Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T", bound=Closable)


class Spares(Generic[T]):
    """Up to `limit` things that are not in use, such as buffers or sockets. Any thread may use it.

    The newest spare is taken first, so that those which a lighter load does not need grow old. A
    "kvconn-expire" thread closes each after KEEP_SECONDS, and ends when none is left.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._changed = threading.Condition()
        self._spares: dict[T, float] = {}  # When each was last used, with the oldest first.
        self._thread: threading.Thread | None = None
        self._closed = False

    def take(self, suits: Callable[[T], bool]) -> T | None:
        """Return a spare that suits, which the caller then owns, or None."""
        with self._changed:
            for spare in reversed(self._spares):
                if suits(spare):
                    del self._spares[spare]
                    return spare
        return None

    def put(self, spare: T) -> None:
        """Keep something for later. If there are too many, close the oldest."""
        with self._changed:
            self._spares[spare] = time.monotonic()
            excess = []
            if self._closed or len(self._spares) > self._limit:
                excess.append(self._pop_oldest())
            if self._spares and self._thread is None:
                with suppress(OutOfThreads):  # The next `put` tries again.
                    self._thread = start_thread("kvconn-expire", self._expire)
        _close_all(excess)

    def discard(self, unwanted: Callable[[T], bool]) -> None:
        """Close some of the spares now."""
        with self._changed:
            chosen = [spare for spare in self._spares if unwanted(spare)]
            for spare in chosen:
                del self._spares[spare]
        _close_all(chosen)

    def close(self) -> None:
        """Close every spare, and any that is put later."""
        with self._changed:
            self._closed = True
            self._changed.notify()
            thread = self._thread
        if thread:
            thread.join()
        self.discard(lambda spare: True)

    def _pop_oldest(self) -> T:
        oldest = next(iter(self._spares))
        del self._spares[oldest]
        return oldest

    def _expire(self) -> None:
        while expired := self._wait_for_expiry():
            _close_all([expired])

    def _wait_for_expiry(self) -> T | None:
        """Return the next spare to expire, or None if the thread should end."""
        with self._changed:
            while self._spares and not self._closed:
                last_used = next(iter(self._spares.values()))
                remaining = last_used + KEEP_SECONDS - time.monotonic()
                if remaining <= 0:
                    return self._pop_oldest()
                self._changed.wait(remaining)
            self._thread = None
            return None


def _close_all(spares: Iterable[Closable]) -> None:
    for spare in spares:
        try:
            spare.close()
        except Exception:
            log.exception("kvconn: could not free an idle buffer or socket")
