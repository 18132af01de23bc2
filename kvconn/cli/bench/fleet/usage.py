"""The threads, file descriptors and memory that a child process holds, as its parent sees them."""

import os
import threading
from concurrent.futures import Future
from contextlib import closing
from typing import NamedTuple, Self

from kvconn.cli.bench.report import resident_bytes
from kvconn.executor import Executor

SAMPLE_SECONDS = 0.01


class Usage(NamedTuple):
    threads: int
    descriptors: int
    memory: int  # Resident bytes, which include pinned ones.

    @classmethod
    def of(cls, pid: int) -> "Usage":
        threads = len(os.listdir(f"/proc/{pid}/task"))
        descriptors = len(os.listdir(f"/proc/{pid}/fd"))
        return cls(threads, descriptors, resident_bytes(pid))


class Peak:
    """Samples a process during a `with` block. `usage` is then the most that it held of each."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._done = threading.Event()
        self.usage = Usage.of(pid)

    def __enter__(self) -> Self:
        with closing(Executor("kvconn-bench")) as executor:
            self._sampling: Future[None] = executor.submit(self._sample)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._done.set()
        if error_type is None:
            self._sampling.result()

    def _sample(self) -> None:
        done = False
        while not done:
            done = self._done.wait(SAMPLE_SECONDS)
            self.usage = Usage(*map(max, self.usage, Usage.of(self._pid)))
