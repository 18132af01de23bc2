"""The base connector: one rank's cache, served to decoders and filled from prefillers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from threading import TIMEOUT_MAX
from typing import Any, Self

from kvconn.backends.base import Rank
from kvconn.backends.choice import Backends
from kvconn.cache.tensors import KVCache
from kvconn.copy import make_copier
from kvconn.loading import Job, Load, Loader, Result, Source
from kvconn.options import Options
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
        self._rank = Rank(cache._spec, make_copier(cache.device), secret, settings, cache)
        try:
            self._backends = Backends(self._rank, serve)
        except BaseException:
            self._rank.copier.close()
            raise
        self._loader = Loader(self._rank, partial(Source, self._rank, self._backends, rank))
        self._jobs: list[Job] | None = None
        self._closed = False
        self.endpoint = self._backends.endpoint

    @property
    def bound(self) -> bool:
        return self._jobs is not None

    def bind(self, step: Step) -> None:
        """Begin a step. Its loads write only after all that is now on the current stream."""
        if self.bound:
            raise RuntimeError("a step is already bound; call clear first")
        if step.loads and self._closed:
            raise RuntimeError("this Connector is closed")
        if step.loads:
            fence = self._rank.copier.fence()
            self._jobs = [Job(load, fence) for load in step.loads]
        else:
            self._jobs = []

    def start_loads(self) -> None:
        """Start the bound step's loads. It waits for neither the GPU nor a peer."""
        while self._jobs:
            self._loader.submit(self._jobs.pop(0))

    def poll(self, timeout: float | None = 0) -> list[Result]:
        """The loads that have ended, after waiting up to `timeout` for one. Each comes once."""
        return self._loader.poll(min(math.inf if timeout is None else timeout, TIMEOUT_MAX / 2))

    def clear(self) -> None:
        """End the step. Loads that were not started start now, so that none goes unreported."""
        self.start_loads()
        self._jobs = None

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
            self._backends.close()
            self._rank.copier.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
