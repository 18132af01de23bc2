"""The thread with which a backend removes expired entries that nobody asks for again."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from kvconn.errors import OutOfThreads, StoreError
from kvconn.executor import start_thread
from kvconn.store.backends.progress import Progress

log = logging.getLogger(__name__)

SWEEP_SECONDS = 30.0


class Sweeper:
    """The thread `kvconn-sweep`, which calls `sweep` at once and then again and again.

    Any thread may use it. A store whose entries never expire does not start it.
    """

    def __init__(self, sweep: Callable[[], None]) -> None:
        self._sweep = sweep
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._closed = threading.Event()
        self._progress = Progress()

    def start(self) -> None:
        """Start the thread unless it has been started. If that fails, a later call tries again."""
        with self._lock, suppress(OutOfThreads):
            if self._thread is None:
                self._thread = start_thread("kvconn-sweep", self._run)

    def close(self) -> None:
        """End the thread at the sweep's next step, without waiting for that."""
        self._closed.set()
        self._progress.given_up = True

    def _run(self) -> None:
        with self._progress.tracking():
            while not self._closed.is_set():
                try:
                    self._sweep()
                except (OSError, StoreError) as error:
                    # Lookups, loads and saves already warn of a store that fails.
                    log.debug("kvconn: a sweep for expired entries failed: %s", error)
                self._closed.wait(SWEEP_SECONDS)
