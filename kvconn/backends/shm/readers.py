"""The decoder's side: read a peer's cache in place if it can be mapped, else through a ring."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

from kvconn.backends.base import Legs, Rank, Reader
from kvconn.backends.link import Link
from kvconn.backends.ring import Read, Ring
from kvconn.backends.shm import mapping
from kvconn.backends.shm.messages import Drained, Export, Filled, Handle, Hello, RingShape, WantRing
from kvconn.backends.shm.slots import map_rings
from kvconn.cache.plan import Blocks, Route, plan
from kvconn.cache.spec import CacheSpec
from kvconn.cache.tracks import track_of
from kvconn.copy.driver import CudaError


def connect(rank: Rank, address: str, source: CacheSpec, legs: Legs) -> Reader:
    with ExitStack() as stack:
        link = Link.dial(address, rank.secret, rank.options.timeout)
        stack.callback(link.close)
        mapped = _map(rank, link, source, stack)
        if isinstance(mapped, CacheSpec):
            routes = [
                Route(track_of(mapped, s).cache, track_of(rank.cache, s).cache, s) for s in legs
            ]
            return MappedReader(rank, link, stack.pop_all(), routes)
        link.send(WantRing(legs))
        shape, fd = link.receive(RingShape), link.receive_fd()
        stack.callback(os.close, fd)
        rings = map_rings(rank, legs, shape, fd, stack)
        return RingReader(rank, link, stack.pop_all(), rings, mapped)


def _map(rank: Rank, link: Link, source: CacheSpec, stack: ExitStack) -> CacheSpec | str:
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
    with rank.copier.active(), ExitStack() as descriptors, ExitStack() as mappings:
        fds = []
        for allocation in export.allocations:
            if not allocation.ipc_handle:
                link.receive(Handle)
                fds.append(link.receive_fd())
                descriptors.callback(os.close, fds[-1])
        try:
            mapped = mapping.map_cache(source, export.allocations, fds, mappings)
        except CudaError as error:
            return f"this GPU cannot map the prefiller's cache: {error}"
        stack.push(mappings.pop_all())
    return mapped


class _Linked:
    def __init__(self, rank: Rank, link: Link, stack: ExitStack) -> None:
        self._copier, self._link, self._stack = rank.copier, link, stack

    def alive(self) -> bool:
        return self._link.alive()

    def close(self) -> None:
        with self._copier.active():
            self._stack.close()


class MappedReader(_Linked):
    backend = "shm"
    explanation = "GPU to GPU, reading its cache in place"

    def __init__(self, rank: Rank, link: Link, stack: ExitStack, routes: list[Route]) -> None:
        super().__init__(rank, link, stack)
        self._routes = routes
        self.in_place: Sequence[Route] | None = routes

    def read(self, leg: int, source: Blocks, dest: Blocks | None, start: int, stop: int) -> None:
        if dest is not None:
            self._copier.run([plan(self._routes[leg], source, dest, stop - start, start, start)])


class RingReader(_Linked):
    backend = "shm-ring"
    in_place: Sequence[Route] | None = None

    def __init__(self, rank: Rank, link: Link, stack: ExitStack, rings: list[Ring], why: str):
        super().__init__(rank, link, stack)
        self._rings = rings
        self.explanation = f"through host memory, because {why}"

    def read(self, leg: int, source: Blocks, dest: Blocks | None, start: int, stop: int) -> None:
        link = self._link
        link.send(Read.of(leg, source, start, stop))
        self._rings[leg].drain(
            dest, start, stop, lambda _: link.receive(Filled), lambda _: link.send(Drained())
        )
