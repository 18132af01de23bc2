"""What an idle engine holds, and how much more it may hold at the end."""

from contextlib import suppress
from typing import NamedTuple

import psutil

from tests.helpers.vllm.servers import GPU

MEMORY_SLACK = 0.1 if GPU else 0.05  # CUDA loads each kernel at its first use


class Held(NamedTuple):
    cache: float  # the share of its blocks
    descriptors: int
    threads: int
    memory: int

    def __str__(self):
        return f"{self.cache:.0%}, {self.descriptors}, {self.threads}, {self.memory >> 20} MiB"


def measure(engine):
    """Measure all but the HTTP server, which runs no connector and grows with the traffic."""
    descriptors = threads = memory = 0
    for process in psutil.Process(engine.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            descriptors += process.num_fds()
            threads += process.num_threads()
            memory += process.memory_info().rss
    return Held(engine.metric("kv_cache_usage_perc"), descriptors, threads, memory)


def excess(before, after):
    """Return the names of the resources that have leaked."""
    memory = before.memory * (1 + MEMORY_SLACK)
    limits = Held(0, before.descriptors, before.threads, memory)
    return [name for name, a, b in zip(Held._fields, after, limits, strict=True) if a > b]
