"""All that is measured of kvconn on one shape."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

from kvconn.cli.bench.report import Row
from kvconn.cli.bench.sample import quick_runs
from kvconn.cli.bench.shapes import CONVERSIONS, SHAPES
from kvconn.cli.bench.store import StoreSide
from kvconn.cli.child import Child
from kvconn.config.options import STORE, Options
from kvconn.handoff.transports.nccl.transport import RECEIVER, SENDER

CONNECT_SECONDS = 0.3
IDLE_SECONDS = 0.02  # long enough for a core to sleep and lose its caches
MAX_LIMIT_BYTES = 512 << 20  # a link is no faster for more
MAX_NCCL_RUNS = 5


def plain_sockets(
    prefiller: Child, decoder: Child, size: int, repeat: int, relay: Child | None = None
) -> float:
    """The median seconds for `size` bytes over as many sockets as `tcp` has."""
    work, port = (Options().tcp_sockets, size), prefiller.call("listen")
    prefiller.begin("send_sockets", *work)
    port = relay.call("open", port) if relay else port
    seconds: float = decoder.call("receive_sockets", port, *work, repeat)
    prefiller.result()
    return seconds


class Trial:
    def __init__(self, prefiller: Child, decoder: Child, name: str, tokens: int, repeat: int):
        self._prefiller, self._decoder, self._name, self._repeat = prefiller, decoder, name, repeat
        self._asked = tokens
        prefiller.call("prepare", SHAPES[name], tokens)
        self._tokens, self._size = decoder.call("prepare", SHAPES[name], tokens)
        self._limit_size = min(self._size, MAX_LIMIT_BYTES)

    def shm(self, gpu: bool) -> Row:
        copy = self._decoder.call("copy_limit", self._repeat)
        return self._hand_off("hand-off", copy, quick_runs(self._repeat) if gpu else self._repeat)

    def parts(self) -> Iterator[Row]:
        """The rest of `shm` on a GPU."""
        decoder, repeat = self._decoder, self._repeat
        copy = decoder.call("copy_limit", repeat)
        yield self._row("shm", "kernel", copy, *decoder.call("kernel", repeat))
        for change, shape in CONVERSIONS.items() if self._name == "llama-8b" else ():
            size, *figures = decoder.call("convert", shape, repeat)
            yield self._row("shm", change, *figures, size=size)
        yield self._hand_off("from idle", copy, repeat, IDLE_SECONDS)
        (fill, to_host, drain, from_host), exact = decoder.call("legs", repeat)
        yield self._hand_off("hand-off", max(to_host, from_host), repeat, map_gpu=False)
        yield self._row("shm-ring", "to host", to_host, fill, exact)
        yield self._row("shm-ring", "from host", from_host, drain, exact)

    def tcp(self) -> Row:
        seconds = plain_sockets(self._prefiller, self._decoder, self._limit_size, self._repeat)
        limit = seconds * self._size / self._limit_size
        return self._hand_off("hand-off", limit, self._repeat, backend="tcp")

    def nccl(self) -> Row:
        name, repeat = self._prefiller.call("nccl_name"), min(self._repeat, MAX_NCCL_RUNS)
        self._prefiller.begin("move_nccl", name, SENDER, self._limit_size, repeat)
        seconds = self._decoder.call("move_nccl", name, RECEIVER, self._limit_size, repeat)
        self._prefiller.result()
        limit = seconds * self._size / self._limit_size
        return self._hand_off("hand-off", limit, repeat, backend="nccl")

    def store(self, device: str) -> Iterator[Row]:
        for pinned in (True, False) if device == "cuda" else (False,):
            side = StoreSide(SHAPES[self._name], self._asked, device, pinned)
            for measure, seconds, limit, exact in side.measure(self._repeat):
                row = self._row(STORE + "-pin" * pinned, measure, limit or seconds, seconds, exact)
                yield row if limit else row._replace(bytes=0, gbps=0, limit_gbps=0)

    def _hand_off(
        self, measure: str, limit: float, repeat: int, pause: float = 0, **options: Any
    ) -> Row:
        """The median seconds from the offer until the prefiller has its blocks back."""
        before, exact = self._memory(), True
        for side in self._prefiller, self._decoder:
            side.call("open", options)
        # First contact, which leaves the two connected a moment later, and then a warm-up.
        for count, rest in (1, CONNECT_SECONDS), (1 + repeat // 6, 0):
            exact &= self._decoder.call("check", self._prefiller.call("offer", count, 0)[0])
            self._prefiller.call("collect", count)
            time.sleep(rest)
        tickets, offering = self._prefiller.call("offer", repeat, pause)
        backend, loading, right = self._decoder.call("load", tickets, pause)
        collecting = self._prefiller.call("collect", repeat)
        taken = [
            round((now - then) / 2**20, 1) if then else None
            for now, then in zip(self._memory(), before, strict=True)
        ]
        for side in self._decoder, self._prefiller:
            side.call("close")
        seconds = statistics.median(offering) + statistics.median(loading) + collecting
        return self._row(backend, measure, limit, seconds, exact and right, *taken)

    def _memory(self) -> tuple[int, int]:
        host = self._prefiller.call("host_memory") + self._decoder.call("host_memory")
        return self._decoder.call("gpu_memory"), host

    def _row(
        self, backend: str, measure: str, limit: float, seconds: float, *rest: Any, size: int = 0
    ) -> Row:
        size = size or self._size
        gbps, limit_gbps = (round(size / s / 1e9, 3) for s in (seconds, limit))
        what = self._name, backend, measure, self._tokens, size
        return Row(*what, round(seconds * 1e3, 4), gbps, limit_gbps, *rest)
