"""A CUDA stream, and the table that its launches take turns with."""

import threading
from collections.abc import Iterable
from typing import Any

from kvconn.cache.plan import Plan
from kvconn.copy import driver, kernel


class CopyStream:
    def __init__(self, functions: Any) -> None:
        self._lock = threading.Lock()
        self._table = driver.get("cuMemAlloc_v2", kernel.TABLE_BYTES)
        self.stream = driver.create_stream()
        self._launcher = kernel.Launcher(functions, self.stream, self._table)

    def queue(self, plan: Plan) -> None:
        """For a lane that only one thread uses."""
        self._launcher.queue(plan)

    def launch(self, plans: Iterable[Plan]) -> int:
        """Queue the plans, and return a new event that follows them."""
        with self._lock:
            for plan in plans:
                self._launcher.queue(plan)
            return driver.record_event(self.stream)

    def drain(self) -> None:
        driver.call("cuStreamSynchronize", self.stream)

    def close(self) -> None:
        driver.call("cuStreamDestroy_v2", self.stream)
        driver.call("cuMemFree_v2", self._table)
