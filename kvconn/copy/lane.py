"""A CUDA stream, and the table that its launches take turns with."""

import threading
from collections.abc import Iterable
from typing import Any

from kvconn.cache.plan import Plan
from kvconn.copy import driver, kernel


class Lane:
    def __init__(self, functions: Any) -> None:
        self._functions, self._lock = functions, threading.Lock()
        self._table = driver.get("cuMemAlloc_v2", kernel.TABLE_BYTES)
        self.stream = driver.create_stream()

    def queue(self, plan: Plan) -> None:
        """For a lane that only one thread uses."""
        kernel.launch(self._functions, plan, self.stream, self._table)

    def launch(self, plans: Iterable[Plan]) -> int:
        """Queue the plans, and return a new event that follows them."""
        with self._lock:
            for plan in plans:
                self.queue(plan)
            return driver.record_event(self.stream)

    def drain(self) -> None:
        driver.call("cuStreamSynchronize", self.stream)

    def close(self) -> None:
        driver.call("cuStreamDestroy_v2", self.stream)
        driver.call("cuMemFree_v2", self._table)
