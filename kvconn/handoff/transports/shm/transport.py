"""The decoder's side: read a peer's cache in place if it can be mapped, else through a ring."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from kvconn.cache.groups import SlicesByPair, uniform_group_of
from kvconn.cache.plan import Blocks, Route, plan
from kvconn.cache.spec import CacheSpec
from kvconn.copy.base import Fence
from kvconn.copy.driver import CudaError
from kvconn.handoff.transports.base import Reader, RowRange, StepwiseTransfer, Transfer
from kvconn.handoff.transports.ring import ReadRequest, Ring, reads
from kvconn.handoff.transports.shm import cuda_ipc
from kvconn.handoff.transports.shm.host_ring import create_memory, map_rings
from kvconn.handoff.transports.shm.messages import (
    Descriptor,
    Drained,
    Export,
    Filled,
    Hello,
    RingRequest,
    RingShape,
)
from kvconn.net.connection import Connection
from kvconn.net.listener import Listener
from kvconn.rank import Rank


def connect(rank: Rank, address: str, source: CacheSpec, legs: SlicesByPair) -> Reader:
    with ExitStack() as stack:
        link = Connection.dial(address, rank.secret, rank.options.timeout)
        stack.callback(link.close)
        mapped = _map(rank, link, source, stack)
        if isinstance(mapped, CacheSpec):
            routes = [
                Route(uniform_group_of(mapped, s).cache, uniform_group_of(rank.cache, s).cache, s)
                for s in legs
            ]
            return MappedReader(rank, link, stack.pop_all(), routes)
        link.send(RingRequest(legs))
        shape, fd = link.receive(RingShape), link.receive_fd()
        stack.callback(os.close, fd)
        rings = map_rings(rank, legs, shape, fd, stack)
        return RingReader(rank, link, stack.pop_all(), rings, mapped)


def _map(rank: Rank, link: Connection, source: CacheSpec, stack: ExitStack) -> CacheSpec | str:
    """The peer's cache as mapped here until `stack` closes, or why it cannot be."""
    obstacle = None
    if "cpu" in (source.device, rank.cache.device):
        obstacle = "a cache is on a CPU"
    elif not rank.options.map_gpu:
        obstacle = "the decoder has map_gpu off"
    link.send(Hello(map_gpu=not obstacle))
    export = link.receive(Export)
    if obstacle or export.refusal:
        return obstacle or export.refusal
    with rank.copier.device_context(), ExitStack() as descriptors, ExitStack() as mappings:
        fds = []
        for allocation in export.allocations:
            if not allocation.ipc_handle:
                link.receive(Descriptor)
                fds.append(link.receive_fd())
                descriptors.callback(os.close, fds[-1])
        try:
            mapped = cuda_ipc.map_cache(source, export.allocations, fds, mappings)
        except CudaError as error:
            return f"this GPU cannot map the prefiller's cache: {error}"
        stack.push(mappings.pop_all())
    return mapped


class _Linked:
    def __init__(self, rank: Rank, link: Connection, stack: ExitStack) -> None:
        self._copier, self._link, self._stack = rank.copier, link, stack

    def alive(self) -> bool:
        return self._link.alive()

    def close(self) -> None:
        with self._copier.device_context():
            self._stack.close()


class MappedReader(_Linked):
    transport = "shm"
    one_sided = True
    explanation = "GPU to GPU, reading its cache in place"

    def __init__(self, rank: Rank, link: Connection, stack: ExitStack, routes: list[Route]) -> None:
        super().__init__(rank, link, stack)
        self._routes = routes

    def submit(self, ranges: Sequence[RowRange], after: Fence) -> Transfer:
        plans = [
            plan(self._routes[pair], source, dest, stop - start, start, start)
            for pair, source, dest, start, stop in ranges
            if dest is not None and start < stop
        ]
        return _QueuedTransfer(self._copier.start(plans, after))

    def close(self) -> None:
        self._copier.drain()
        super().close()


class _QueuedTransfer:
    def __init__(self, ended: Callable[[], bool]) -> None:
        self._ended = ended

    def poll(self) -> bool:
        return self._ended()


class RingReader(_Linked):
    transport = "shm-ring"
    one_sided = False

    def __init__(self, rank: Rank, link: Connection, stack: ExitStack, rings: list[Ring], why: str):
        super().__init__(rank, link, stack)
        self._rings = rings
        self.explanation = f"through host memory, because {why}"

    def submit(self, ranges: Sequence[RowRange], after: Fence) -> Transfer:
        return StepwiseTransfer(self._copier, lambda rows: self.read(*rows), ranges, after)

    def read(self, leg: int, source: Blocks, dest: Blocks | None, start: int, stop: int) -> None:
        link = self._link
        link.send(ReadRequest.of(leg, source, start, stop))
        self._rings[leg].drain(
            dest, start, stop, lambda _: link.receive(Filled), lambda _: link.send(Drained())
        )


def serve(rank: Rank) -> Listener:
    return Listener(partial(_serve_connection, rank), rank.secret, rank.options)


def _serve_connection(rank: Rank, link: Connection) -> None:
    if link.receive(Hello).map_gpu and rank.options.map_gpu:
        _export(rank, link)
    else:
        link.send(Export((), "the prefiller has map_gpu off"))
    if link.wait():
        with ExitStack() as stack:
            _fill_ring(rank, link, stack)


def _export(rank: Rank, link: Connection) -> None:
    with rank.copier.device_context(), ExitStack() as stack:
        try:
            allocations, fds = cuda_ipc.export(rank.cache, stack)
        except CudaError as error:
            link.send(Export((), f"the prefiller cannot export its cache: {error}"))
            return
        link.send(Export(tuple(allocations)))
        for fd in fds:
            link.send(Descriptor(), fd)


def _fill_ring(rank: Rank, link: Connection, stack: ExitStack) -> None:
    (legs,) = link.receive(RingRequest)
    shape, fd = create_memory(rank, legs, stack)
    rings = map_rings(rank, legs, shape, fd, stack)
    link.send(shape, fd)
    for ring, blocks, start, stop in reads(link, rings):
        ring.fill(blocks, start, stop, lambda: link.receive(Drained), lambda _: link.send(Filled()))
