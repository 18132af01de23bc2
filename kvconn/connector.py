"""The base connector: one rank's cache, served to decoders, filled from prefillers, and stored."""

import math
import os
import queue
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from threading import TIMEOUT_MAX
from typing import Any, Self

from kvconn.cache.tensors import KVCache
from kvconn.config.options import Options
from kvconn.copy import make_copier
from kvconn.errors import Failure
from kvconn.handoff.session import PeerJob, Source
from kvconn.handoff.transports.registry import Transports
from kvconn.loader import Loader, make_job
from kvconn.loads import STOPPED, Load, Result
from kvconn.rank import Rank
from kvconn.store.save import Save
from kvconn.store.worker import StoreJob, StoreWork, unsaved
from kvconn.tracing import span


@dataclass(frozen=True)
class Step:
    """What a scheduler asks of its ranks in one step."""

    loads: Sequence[Load] = ()
    saves: Sequence[Save] = ()


class Connector:
    """One for each rank, called from the thread that runs the model.

    A step is `bind`, `start_loads`, `start_saves`, the polls, `clear`. With no step bound, as in
    graph capture, the others start nothing, allocate nothing on the GPU and raise nothing.
    """

    def __init__(
        self,
        cache: KVCache,
        parsed: Options | None = None,
        *,
        rank: int = 0,
        serve: bool = True,
        **options: Any,
    ):
        settings = parsed or Options.parse(options)
        secret = settings.secret
        self.cache = cache
        self._rank = Rank(cache.spec, make_copier(cache.device), secret, settings, cache)
        self._store, name = None, os.urandom(16) if settings.store else b""
        with ExitStack() as stack:
            stack.callback(self._rank.copier.close)
            self._backends = stack.enter_context(closing(Transports(self._rank, serve)))
            if settings.store:
                self._store = stack.enter_context(closing(StoreWork(self._rank, name)))
            self._stack = stack.pop_all()
        connect = partial(Source, self._rank, self._backends, rank)
        self._loader = Loader(self._rank, connect, self._store)
        self._jobs: list[PeerJob | StoreJob] | None = None
        self._saves: list[Save] = []
        self._saved: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self._closed = False
        self.endpoint = self._backends.endpoint._replace(store_name=name)

    @property
    def bound(self) -> bool:
        return self._jobs is not None

    def bind(self, step: Step) -> None:
        """Begin a step. Its loads write only after all that is now on the current stream."""
        if self.bound:
            raise RuntimeError("a step is already bound; call clear first")
        if (step.loads or step.saves) and self._closed:
            raise RuntimeError("this Connector is closed")
        if step.saves and not (self._store and all(isinstance(s, Save) for s in step.saves)):
            raise ValueError("saves come from Prefixes.save, and need the option store")
        if step.loads:
            fence = self._rank.copier.fence()
            self._jobs = [make_job(load, fence) for load in step.loads]
        else:
            self._jobs = []
        self._saves = list(step.saves)

    def start_loads(self) -> None:
        """Start the bound step's loads. It waits for neither the GPU nor a peer."""
        while self._jobs:
            self._loader.submit(self._jobs.pop(0))

    def poll(self, timeout: float | None = 0) -> list[Result]:
        """The loads that have ended, after waiting up to `timeout` for one. Each comes once."""
        if timeout == 0:
            return self._loader.poll(0)
        with span("wait"):
            return self._loader.poll(_seconds(timeout))

    def start_saves(self) -> None:
        """Start the bound step's saves. They read after all that is now on the current stream."""
        if self._saves and self._store and self._loader.running:
            fence = self._rank.copier.fence()
            while self._saves:
                self._store.save(self._saves.pop(0), fence, self._saved.put)

    def poll_saves(self, timeout: float | None = 0) -> list[Result]:
        """The saves that have ended, as `poll` gives the loads."""
        results = []
        if self._saved.empty() and (seconds := _seconds(timeout)) > 0:
            with suppress(queue.Empty):
                results.append(self._saved.get(timeout=seconds))
        while not self._saved.empty():
            results.append(self._saved.get())
        return results

    def clear(self) -> None:
        """End the step. So that none goes unreported, loads that wait start, and saves fail."""
        self.start_loads()
        while self._saves:  # their KV may never have been computed
            cause = (
                Failure("a step ended before its saves began") if self._loader.running else STOPPED
            )
            self._saved.put(unsaved(self._saves.pop(0), cause))
        self._jobs = None

    def synchronize(self) -> None:
        """Wait until the device has done the work that is now on the current stream."""
        self._rank.copier.fence().synchronize()

    def suspend(self) -> None:
        """Stop touching and lending the cache. Call this before its memory is remapped."""
        if self._loader.running:
            self._loader.stop()
            self._backends.pause()

    def resume(self) -> None:
        """Undo `suspend`, once the cache is back at the same addresses.

        Leases outlive a suspension. If their blocks' content did not, close the Producer first.
        """
        if self._closed:
            raise RuntimeError("this Connector is closed")
        self._backends.resume()
        self._loader.running = True

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.suspend()
            self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _seconds(timeout: float | None) -> float:
    return min(math.inf if timeout is None else timeout, TIMEOUT_MAX / 2)
