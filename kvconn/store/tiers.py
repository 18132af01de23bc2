"""The tiers of a store, and the counts from which an engine makes each tier's metrics.

A tier is one URL of the option `store`, and is known by its number in that list. Tier 0 is the
nearest, and most stores have no other. Each tier has a StoreClient of its own, so its health, its
deny-list, its warnings and its threads are independent of every other tier's.
"""

import threading
from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple

from kvconn.config.options import Options
from kvconn.errors import Cause, Failure
from kvconn.store.client import StoreClient

# A tier that fails a call with one of these is gone. With any other, it may only be full or busy.
_OUTAGE_CAUSES = (Cause.CONNECTION, Cause.TIMEOUT)
# A load that fails with one of these says nothing against its tier's other entries.
_NOT_THE_TIERS_FAULT = (Cause.DAMAGED, Cause.EVICTED, Cause.LOCAL_LIMIT)


class Series(NamedTuple):
    """One thing that is counted: a metric's name, the tier, and its other label if it has one."""

    name: str
    tier: int
    label: str = ""


class Tiers:
    """A client for each tier, with the nearest first. Any thread may use it.

    The keyword arguments are those of StoreClient.
    """

    def __init__(
        self, options: Options, *, moves_kv: bool = False, warn_each_outage: bool = False
    ) -> None:
        self.options = options
        self.clients: list[StoreClient] = []
        with ExitStack() as stack:
            for tier in options.tiers or [options]:  # Without a store, the client says what to set.
                client = StoreClient(tier, moves_kv=moves_kv, warn_each_outage=warn_each_outage)
                stack.callback(client.close)
                self.clients.append(client)
            self._stack = stack.pop_all()
        self.several = len(self.clients) > 1
        self._lock = threading.Lock()
        self._counts: Counter[Series] = Counter()

    def __str__(self) -> str:
        return ", ".join(str(client.options.store) for client in self.clients)

    def close(self) -> None:
        self._stack.close()

    def outages(self) -> dict[int, Failure]:
        """Return why each tier that cannot be used just now cannot."""
        outages = {}
        for tier, client in enumerate(self.clients):
            if outage := client.outage():
                outages[tier] = outage
        return outages

    def outage(self) -> Failure | None:
        """Return the nearest tier's outage if every tier has one, and otherwise None."""
        outages = self.outages()
        return outages[0] if len(outages) == len(self.clients) else None

    def report(self, tier: int, failure: Failure, *, of_load: bool) -> None:
        """Log and count a load or a save that has failed."""
        client = self.clients[tier]
        client.warn(failure)
        self.count(Series("failures", tier, failure.cause))
        # The tier may still answer lookups. The request's next one must look in the others.
        if self.several and of_load and failure.cause not in _NOT_THE_TIERS_FAULT:
            client.mark_down(failure)

    def work_around(self, tier: int, failure: Failure) -> None:
        """Log and count a failure that no Result reports, and leave the tier alone if gone."""
        client = self.clients[tier]
        is_gone = failure.cause in _OUTAGE_CAUSES
        client.warn(failure, still_readable=not is_gone)
        self.count(Series("failures", tier, failure.cause))
        if is_gone:
            client.mark_down(failure)

    def count(self, series: Series, amount: int = 1) -> None:
        with self._lock:
            self._counts[series] += amount

    def take_counts(self) -> dict[Series, int]:
        """Return what has been counted since the last call."""
        if not self._counts:  # An engine asks in every step.
            return {}
        with self._lock:
            counts = self._counts
            self._counts = Counter()
        return counts
