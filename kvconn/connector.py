"""The base connector: one rank's cache, served to decoders and filled from prefillers."""

import contextlib
import queue
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from kvconn.backends import shm
from kvconn.backends.base import Rank
from kvconn.cache.tensors import KVCache
from kvconn.copy import make_copier
from kvconn.loader import Job, Load, Loader, Result
from kvconn.options import Options
from kvconn.protocol.claims import Grant
from kvconn.protocol.messages import Endpoint
from kvconn.secret import load_secret


@dataclass(frozen=True)
class Step:
    """What a scheduler asks of its ranks in one step."""

    loads: Sequence[Load] = ()


class Connector:
    """One for each rank, called from the thread that runs the model.

    A step is `bind`, `start_loads`, `poll`, `clear`. With no step bound, as in graph capture,
    the last three start nothing, allocate nothing on the GPU and raise nothing.
    """

    def __init__(self, cache: KVCache, *, rank: int = 0, serve: bool = True, **options: Any):
        settings = Options.parse(options)
        secret = load_secret(settings.secret_file)
        self.cache = cache
        self._rank = Rank(cache._spec, make_copier(cache.device), secret, settings)
        self._index = rank
        self._results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self._loader: Loader | None = Loader(self._rank, rank, self._results.put)
        self._server = shm.Server(self._rank) if serve else None
        self._jobs: list[Job] | None = None
        self._closed = False
        self.endpoint = Endpoint(
            cache._spec, {shm.NAME: self._server.address} if self._server else {}
        )

    @property
    def bound(self) -> bool:
        return self._jobs is not None

    def bind(self, step: Step) -> None:
        """Begin a step. Its loads write only after all that is now on the current stream."""
        if self.bound:
            raise RuntimeError("a step is already bound; call clear first")
        if not all(isinstance(load.grant, Grant) for load in step.loads):
            raise ValueError("a Load needs the Grant that Consumer.grant returned")
        if step.loads:
            fence = self._rank.copier.fence()
            self._jobs = [Job(load, fence) for load in step.loads]
        else:
            self._jobs = []

    def start_loads(self) -> None:
        """Start the bound step's loads in the background."""
        while self._jobs:
            job = self._jobs.pop(0)
            if self._loader:
                self._loader.submit(job)
            else:
                self._results.put(Result(job.load.request_id, "the connector is not running"))

    def poll(self, timeout: float = 0) -> list[Result]:
        """The loads that have ended, after waiting up to `timeout` for one. Each comes once."""
        results = []
        with contextlib.suppress(queue.Empty):
            results.append(self._results.get(timeout > 0, timeout))
        while not self._results.empty():
            results.append(self._results.get())
        return results

    def clear(self) -> None:
        """End the step. Loads that were not started start now, so that none goes unreported."""
        self.start_loads()
        self._jobs = None

    def suspend(self) -> None:
        """Stop touching and lending the cache. Call this before its memory is remapped."""
        if self._loader:
            self._loader.close()
        if self._server:
            self._server.close()
        self._loader = self._server = None

    def resume(self) -> None:
        """Undo `suspend`, once the cache is back at the same addresses."""
        if self._closed:
            raise RuntimeError("this Connector is closed")
        if self._loader is None:
            self._loader = Loader(self._rank, self._index, self._results.put)
            if address := self.endpoint.addresses.get(shm.NAME):
                self._server = shm.Server(self._rank, address)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.suspend()
            self._rank.copier.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
