"""Both ends of the shm transport.

The decoder maps the prefiller's GPU memory if it can, and its copy kernel then reads that cache in
place. Otherwise, and whenever a cache is on a CPU, the bytes pass through a ring in shared host
memory. messages.py shows the exchange.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from kvconn.cache.groups import SlicesByPair, uniform_group_of
from kvconn.cache.plan import Route, plan
from kvconn.cache.spec import CacheSpec
from kvconn.copy.base import Copier, Fence
from kvconn.copy.driver import CudaError
from kvconn.handoff.transports.base import (
    LocalTransport,
    Reader,
    RowRange,
    Transfer,
)
from kvconn.handoff.transports.shm import cuda_ipc
from kvconn.handoff.transports.shm.host_ring import RingReader, request_rings, serve_ring
from kvconn.handoff.transports.shm.messages import (
    Descriptor,
    Export,
    Hello,
)
from kvconn.net.connection import Connection
from kvconn.rank import Endpoint, Rank

NAME = "shm"


class ShmTransport(LocalTransport):
    """The shm transport of one rank. It holds no memory, since each connection has its own."""

    name = NAME

    def connect(self, peer: Endpoint, pairs: SlicesByPair) -> Reader:
        rank = self._rank
        with ExitStack() as stack:
            connection = Connection.dial(peer.addresses[NAME], rank.secret, rank.options.timeout)
            stack.callback(connection.close)
            mapped = _map(rank, connection, peer.cache, stack)
            if isinstance(mapped, CacheSpec):
                routes = _routes(mapped, rank.cache, pairs)
                return MappedReader(rank.copier, connection, routes, stack.pop_all())
            rings = request_rings(rank, connection, pairs, stack)
            return RingReader(rank.copier, connection, rings, stack.pop_all(), why_unmapped=mapped)

    def is_slow(self, reader: Reader) -> bool:
        wanted_mapping = self._rank.cache.device == "cuda" and self._rank.options.map_gpu
        return wanted_mapping and isinstance(reader, RingReader)

    def serve(self, connection: Connection) -> None:
        hello = connection.receive(Hello)
        if hello.map_gpu and self._rank.options.map_gpu:
            self._export_cache(connection)
        else:
            connection.send(Export((), refusal="the prefiller has map_gpu off"))
        if connection.wait():  # Only a decoder that did not map the cache sends anything more.
            serve_ring(self._rank, connection)

    def _export_cache(self, connection: Connection) -> None:
        with self._rank.copier.device_context(), ExitStack() as stack:
            try:
                allocations, fds = cuda_ipc.export(self._rank.cache, stack)
            except CudaError as error:
                refusal = f"the prefiller cannot export its cache: {error}"
                connection.send(Export((), refusal))
                return
            connection.send(Export(tuple(allocations)))
            for fd in fds:
                connection.send(Descriptor(), fd)


def _map(
    rank: Rank, connection: Connection, source: CacheSpec, stack: ExitStack
) -> CacheSpec | str:
    """Map the prefiller's cache until `stack` closes. Return it, or why it cannot be mapped."""
    obstacle = None
    if "cpu" in (source.device, rank.cache.device):
        obstacle = "a cache is on a CPU"
    elif not rank.options.map_gpu:
        obstacle = "the decoder has map_gpu off"
    connection.send(Hello(map_gpu=obstacle is None))
    export = connection.receive(Export)
    if obstacle:
        return obstacle
    if export.refusal:
        return export.refusal
    # The file descriptors are closed in any case. The mappings are kept only if all succeed.
    with rank.copier.device_context(), ExitStack() as descriptors, ExitStack() as mappings:
        fds = _receive_fds(connection, export, descriptors)
        try:
            mapped = cuda_ipc.map_cache(source, export.allocations, fds, mappings)
        except CudaError as error:
            return f"this GPU cannot map the prefiller's cache: {error}"
        stack.push(mappings.pop_all())
    return mapped


def _receive_fds(connection: Connection, export: Export, stack: ExitStack) -> list[int]:
    """Return the file descriptor of each VMM allocation. `stack` will close them."""
    fds = []
    for allocation in export.allocations:
        if not allocation.ipc_handle:
            connection.receive(Descriptor)
            fd = connection.receive_fd()
            stack.callback(os.close, fd)
            fds.append(fd)
    return fds


def _routes(source: CacheSpec, dest: CacheSpec, pairs: SlicesByPair) -> list[Route]:
    routes = []
    for slices in pairs:
        source_group = uniform_group_of(source, slices)
        dest_group = uniform_group_of(dest, slices)
        routes.append(Route(source_group.cache, dest_group.cache, slices))
    return routes


class MappedReader:
    """Reads a prefiller's cache in place, with one kernel launch for each transfer.

    It holds the mapping and a route for each group pair. Its connection carries nothing, and only
    shows that the prefiller still serves that memory. The model's thread or the session's calls it.
    """

    transport = NAME
    explanation = "GPU to GPU, reading its cache in place"
    one_sided = True

    def __init__(
        self, copier: Copier, connection: Connection, routes: list[Route], stack: ExitStack
    ) -> None:
        self._copier = copier
        self._connection = connection
        self._routes = routes
        self._stack = stack

    def submit(self, ranges: Sequence[RowRange], after: Fence) -> Transfer:
        plans = []
        for pair, source, dest, start, stop in ranges:
            if dest is not None and start < stop:
                route = self._routes[pair]
                plans.append(
                    plan(route, source, dest, stop - start, source_start=start, dest_start=start)
                )
        return _QueuedTransfer(self._copier.start(plans, after))

    def alive(self) -> bool:
        return self._connection.alive()

    def close(self) -> None:
        self._copier.drain()  # A queued copy must not outlive the mapping that it reads.
        with self._copier.device_context():
            self._stack.close()


class _QueuedTransfer:
    """A copy that is queued on the device."""

    def __init__(self, has_ended: Callable[[], bool]) -> None:
        self._has_ended = has_ended

    def poll(self) -> bool:
        return self._has_ended()
