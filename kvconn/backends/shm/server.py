"""The prefiller's side: lend the cache to readers that hold the secret, or fill their rings."""

from contextlib import ExitStack
from functools import partial

from kvconn.backends.base import Rank
from kvconn.backends.link import Link
from kvconn.backends.listener import Listener
from kvconn.backends.ring import reads
from kvconn.backends.shm import mapping
from kvconn.backends.shm.messages import Drained, Export, Filled, Handle, Hello, WantRing
from kvconn.backends.shm.slots import create_memory, map_rings
from kvconn.copy.driver import CudaError


def serve(rank: Rank) -> Listener:
    return Listener(partial(_attend, rank), rank.secret, rank.options)


def _attend(rank: Rank, link: Link) -> None:
    if link.receive(Hello).map_gpu and rank.options.map_gpu:
        _export(rank, link)
    else:
        link.send(Export((), "the prefiller has map_gpu off"))
    if link.wait():
        with ExitStack() as stack:
            _fill_ring(rank, link, stack)


def _export(rank: Rank, link: Link) -> None:
    with rank.copier.active(), ExitStack() as stack:
        try:
            allocations, fds = mapping.export(rank.cache, stack)
        except CudaError as error:
            link.send(Export((), f"the prefiller cannot export its cache: {error}"))
            return
        link.send(Export(tuple(allocations)))
        for fd in fds:
            link.send(Handle(), fd)


def _fill_ring(rank: Rank, link: Link, stack: ExitStack) -> None:
    (legs,) = link.receive(WantRing)
    shape, fd = create_memory(rank, legs, stack)
    rings = map_rings(rank, legs, shape, fd, stack)
    link.send(shape, fd)
    for ring, blocks, start, stop in reads(link, rings):
        ring.fill(blocks, start, stop, lambda: link.receive(Drained), lambda _: link.send(Filled()))
