"""The two child processes between which the benchmark hands off, and the parent's view of them.

Whole hand-offs go through the harness, and so use only the public API. The decoder's process also
times the parts of a hand-off on their own, since it holds a copy of the prefiller's cache.
"""

import os
import socket
import statistics
import time
from array import array
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import torch

from kvconn.cache.plan import Route, plan
from kvconn.cache.sharding import assign
from kvconn.cli.bench import baselines
from kvconn.cli.bench.report import resident_bytes
from kvconn.cli.bench.sample import DEST_SEED, MODEL, SOURCE_SEED, Sample, Timing, time_in_turn
from kvconn.cli.bench.shapes import Shape
from kvconn.cli.child import Child, print_to_stderr
from kvconn.cli.harness import Decoder, Prefiller, new_request_id
from kvconn.config.options import Options
from kvconn.copy import make_copier
from kvconn.errors import Cause, TransferError
from kvconn.handoff.transports.nccl.bindings import unique_id
from kvconn.handoff.transports.nccl.transport import RECEIVER, SENDER
from kvconn.handoff.transports.shm.host_ring import create_memory, map_rings
from kvconn.net.sockets import LOOPBACK
from kvconn.rank import Rank

RELEASE_SECONDS = 10
LEASE = "1h"  # A whole series is offered before its first load, and no ticket may expire.


class RequestSize(NamedTuple):
    tokens: int  # Rounded up to whole blocks.
    nbytes: int


class OfferSeries(NamedTuple):
    tickets: list[str]
    median_seconds: float


class LoadSeries(NamedTuple):
    backend: str
    seconds: float  # The median.
    exact: bool


class KernelTimes(NamedTuple):
    nbytes: int
    limit_seconds: float  # Of a contiguous copy.
    kernel: Timing


class RingTimes(NamedTuple):
    """The seconds for each half of a transfer through a host ring, and for its limit."""

    fill: float
    copy_to_host: float
    drain: float
    copy_from_host: float
    exact: bool


class MemoryUse(NamedTuple):
    gpu_bytes: int  # Zero without a GPU.
    host_bytes: int


class BenchSide:
    """What both child processes have. `prepare` makes the cache, and `open` connects it."""

    sample: Sample

    def __init__(self, device: str) -> None:
        print_to_stderr()
        # NCCL accepts two ranks on one GPU only if they seem to be on two hosts.
        os.environ["NCCL_HOSTID"] = f"kvconn-bench-{os.getpid()}"
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        self.device = device

    def _make_sample(self, shape: Shape, tokens: int, seed: int) -> None:
        self.sample = Sample(shape, tokens, self.device, seed)
        self.prompt = array("i", range(self.sample.tokens))  # vLLM holds a prompt in this form.

    def host_memory(self) -> int:
        return resident_bytes(os.getpid())

    def time_plain_nccl(self, nccl_id: bytes, role: int, size: int, repeat: int) -> float:
        return baselines.time_plain_nccl(nccl_id, role, self.sample.memory, size, repeat)


class BenchPrefiller(BenchSide):
    """The prefiller's process, which offers the same request again and again."""

    def prepare(self, shape: Shape, tokens: int) -> None:
        self._make_sample(shape, tokens, SOURCE_SEED)

    def open(self, options: Options) -> None:
        self.prefiller = Prefiller(self.sample.cache, MODEL, options)

    def close(self) -> None:
        self.prefiller.close()

    def offer(self, count: int, pause: float = 0) -> OfferSeries:
        request_ids = [new_request_id() for _ in range(count)]
        tickets = []
        seconds = []
        for request_id in request_ids:
            _pause(pause)
            began = time.perf_counter()
            ticket = self.prefiller.offer(request_id, self.prompt, self.sample.blocks, written=True)
            seconds.append(time.perf_counter() - began)
            tickets.append(ticket)
        return OfferSeries(tickets, statistics.median(seconds))

    def collect(self, count: int) -> float:
        """Wait until `count` leases have ended. Return the mean seconds spent learning of one."""
        deadline = time.monotonic() + RELEASE_SECONDS
        seconds = 0.0
        remaining = count
        while remaining:
            began = time.perf_counter()
            remaining -= len(self.prefiller.producer.ended())
            seconds += time.perf_counter() - began
            if time.monotonic() > deadline:
                raise TransferError("a release never reached the prefiller", cause=Cause.TIMEOUT)
            if remaining:
                time.sleep(0.001)
        return seconds / count

    def listen(self) -> int:
        """Open a port for `serve_plain_sockets`."""
        self._server = socket.create_server((LOOPBACK, 0))
        return int(self._server.getsockname()[1])

    def serve_plain_sockets(self, sockets: int, size: int) -> None:
        baselines.serve_plain_sockets(self._server, sockets, size)

    def new_nccl_id(self) -> bytes:
        return unique_id()


class BenchDecoder(BenchSide):
    """The decoder's process. `expected` has the same bytes as the prefiller's cache."""

    def prepare(self, shape: Shape, tokens: int) -> RequestSize:
        self._make_sample(shape, tokens, DEST_SEED)
        self.expected = Sample(shape, tokens, self.device, SOURCE_SEED)
        self.sample.poison()
        if self.sample.equals(self.expected):
            raise RuntimeError("the check of exactness passes on a poisoned cache")
        return RequestSize(self.sample.tokens, self.sample.nbytes)

    def open(self, options: Options) -> None:
        self.decoder = Decoder(self.sample.cache, MODEL, options, serve=True)

    def close(self) -> None:
        self.decoder.close()

    def load(self, tickets: Sequence[str], pause: float = 0) -> LoadSeries:
        """Load each ticket in turn into the same blocks, and check the cache at the end."""
        self.sample.poison()
        loads = []
        for ticket in tickets:
            _pause(pause)
            loads.append(self.decoder.load(ticket, self.prompt, self.sample.blocks))
        return LoadSeries(
            backend=str(loads[-1].result.backend),
            seconds=statistics.median(load.seconds for load in loads),
            exact=self.sample.equals(self.expected),
        )

    def load_and_check_each(self, tickets: Sequence[str]) -> bool:
        exact = [self.load([ticket]).exact for ticket in tickets]
        return all(exact)

    def time_plain_sockets(self, port: int, sockets: int, size: int, repeat: int) -> float:
        return baselines.time_plain_sockets(port, sockets, size, repeat)

    def time_contiguous_copy(self, repeat: int) -> float:
        return baselines.time_contiguous_copy(self.expected, self.sample, repeat)

    def time_kernel(self, repeat: int) -> Timing:
        return _time_kernel(self.expected, self.sample, repeat)

    def time_conversion(self, shape: Shape, repeat: int) -> KernelTimes:
        """Time the kernel and its limit, for a decoder whose cache has another shape."""
        dest = Sample(shape, self.expected.tokens, self.device, DEST_SEED)
        limit = baselines.time_contiguous_copy(self.expected, dest, repeat)
        return KernelTimes(dest.nbytes, limit, _time_kernel(self.expected, dest, repeat))

    def time_ring(self, repeat: int) -> RingTimes:
        return _time_ring(self.expected, self.sample, repeat)

    def gpu_memory(self) -> int:
        """Return the bytes in use on the whole GPU, which covers both processes and the driver."""
        if self.device != "cuda":
            return 0
        free, total = torch.cuda.mem_get_info()
        return total - free

    def hardware(self) -> str:
        return describe_hardware(self.device)


class BenchPair(NamedTuple):
    """The parent's handles on a BenchPrefiller and a BenchDecoder, and the timings of both."""

    prefiller: Child
    decoder: Child

    def prepare(self, shape: Shape, tokens: int) -> RequestSize:
        self.prefiller.call("prepare", shape, tokens)
        return self.decoder.call("prepare", shape, tokens)

    def open(self, options: Mapping[str, object]) -> None:
        parsed = Options.parse({"lease": LEASE, **options})
        self.prefiller.call("open", parsed)
        self.decoder.call("open", parsed)

    def close(self) -> None:
        self.decoder.call("close")
        self.prefiller.call("close")

    def warm_up(self, count: int) -> bool:
        """Run `count` hand-offs that are not timed. Tell whether every one was exact."""
        offers: OfferSeries = self.prefiller.call("offer", count)
        return self.decoder.call("load_and_check_each", offers.tickets)

    def hand_off(self, count: int, pause: float = 0) -> LoadSeries:
        """Run `count` hand-offs. The time is the median offer's plus the median load's."""
        offers: OfferSeries = self.prefiller.call("offer", count, pause)
        loads: LoadSeries = self.decoder.call("load", offers.tickets, pause)
        return loads._replace(seconds=offers.median_seconds + loads.seconds)

    def collect(self, count: int) -> float:
        return self.prefiller.call("collect", count)

    def memory_use(self) -> MemoryUse:
        host_bytes = self.prefiller.call("host_memory") + self.decoder.call("host_memory")
        return MemoryUse(self.decoder.call("gpu_memory"), host_bytes)

    def time_plain_sockets(self, size: int, repeat: int, relay: Child | None = None) -> float:
        """Time `size` bytes over as many plain sockets as the tcp transport uses."""
        sockets = Options().tcp_sockets
        port = self.prefiller.call("listen")
        self.prefiller.begin("serve_plain_sockets", sockets, size)
        if relay:
            port = relay.call("open", port)
        seconds: float = self.decoder.call("time_plain_sockets", port, sockets, size, repeat)
        self.prefiller.result()
        return seconds

    def time_plain_nccl(self, size: int, repeat: int) -> float:
        nccl_id = self.prefiller.call("new_nccl_id")
        self.prefiller.begin("time_plain_nccl", nccl_id, SENDER, size, repeat)
        seconds: float = self.decoder.call("time_plain_nccl", nccl_id, RECEIVER, size, repeat)
        self.prefiller.result()
        return seconds


def describe_hardware(device: str) -> str:
    gpu = torch.cuda.get_device_name() if device == "cuda" else "no GPU"
    return f"{gpu}, {os.cpu_count()} CPU cores, torch {torch.__version__}"


def _time_kernel(source: Sample, dest: Sample, repeat: int) -> Timing:
    """Time the upload and the run of a plan that has already been made."""
    source_spec = source.cache.spec
    dest_spec = dest.cache.spec
    slices = assign([source_spec], dest_spec)[0]
    route = Route(source_spec, dest_spec, slices)
    burst = [plan(route, source.blocks, dest.blocks, dest.tokens)] * baselines.BURST
    dest.poison()
    with closing(make_copier(dest.cache.device)) as copier:
        (seconds,) = time_in_turn(dest, repeat, lambda: copier.run(burst))
    return Timing(seconds / baselines.BURST, dest.equals(source))


def _time_ring(source: Sample, dest: Sample, repeat: int) -> RingTimes:
    """Time the filling and the draining of a host ring, neither of which waits for the other."""
    source_bytes = source.contiguous()
    dest_bytes = dest.contiguous()
    pinned = torch.empty_like(source_bytes, device="cpu", pin_memory=source_bytes.is_cuda)
    with ExitStack() as stack:
        copier = stack.enter_context(closing(make_copier(dest.cache.device)))
        source_rank = Rank(source.cache.spec, copier, secret=b"", options=Options())
        dest_rank = Rank(dest.cache.spec, copier, secret=b"", options=Options())
        slices = (tuple(assign([source_rank.cache], dest_rank.cache)[0]),)
        ring_shape, fd = create_memory(source_rank, slices, stack)
        sender = map_rings(source_rank, slices, ring_shape, fd, stack)[0]
        receiver = map_rings(dest_rank, slices, ring_shape, fd, stack)[0]

        def fill(start: int = 0, stop: int = dest.tokens) -> None:
            sender.fill(source.blocks, start, stop, _ignore, _ignore)

        def drain(start: int = 0, stop: int = dest.tokens) -> None:
            receiver.drain(dest.blocks, start, stop, _ignore, _ignore)

        def copy_to_host() -> None:
            pinned.copy_(source_bytes)

        def copy_from_host() -> None:
            dest_bytes.copy_(pinned)

        seconds = time_in_turn(dest, repeat, fill, copy_to_host, drain, copy_from_host)
        filling, to_host, draining, from_host = seconds

        # The timed fills overwrote slots that had not been drained. For the check, the two halves
        # take turns, with no more than the ring holds.
        dest.poison()
        ring_tokens = ring_shape.slots * sender.slot_tokens
        for start in range(0, dest.tokens, ring_tokens):
            stop = min(start + ring_tokens, dest.tokens)
            fill(start, stop)
            drain(start, stop)
        return RingTimes(filling, to_host, draining, from_host, exact=dest.equals(source))


def _ignore(*_: object) -> None:
    """Stand in for the callbacks with which a ring waits for its peer and signals it."""


def _pause(seconds: float) -> None:
    if seconds:  # Even a sleep of zero gives up the core.
        time.sleep(seconds)
