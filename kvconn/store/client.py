"""Whether a store is worth waiting for, and the log's few lines about it."""

import logging
import math
import threading
import time

from kvconn.config.urls import Location
from kvconn.errors import StoreError
from kvconn.store.backends.base import KEY_BYTES, StorageBackend

log = logging.getLogger(__name__)

PROBE_SECONDS = 0.5
WARN_SECONDS = 600


class Health:
    """While the store is `down`, callers leave it alone and one thread asks until it is back."""

    def __init__(self, store: StorageBackend, location: Location | None) -> None:
        self._store, self._location = store, location
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._warned: dict[str, float] = {}
        self.down = False

    def warn(self, topic: str, cause: str) -> None:
        if (now := time.monotonic()) - self._warned.get(topic, -math.inf) > WARN_SECONDS:
            self._warned[topic] = now
            log.warning("kvconn: the store %s is costing hits: %s", self._location, cause)

    def lose(self, cause: str) -> None:
        self.warn("down", cause)
        with self._lock:
            if not self.down:
                self.down = True
                threading.Thread(target=self._probe, name="kvconn-probe", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self.down = True

    def _probe(self) -> None:
        while not self._closed.wait(PROBE_SECONDS):
            try:
                self._store.find([bytes(KEY_BYTES)], [0])
            except StoreError:
                continue
            self.down = self._closed.is_set()
            log.info("kvconn: the store %s answers again", self._location)
            return
