"""The prefiller's side: lend the cache to readers that hold the secret, or fill their rings."""

from contextlib import ExitStack
from functools import partial

import numpy as np

from kvconn.backends.base import Rank
from kvconn.backends.shm import mapping
from kvconn.backends.shm.link import Link
from kvconn.backends.shm.listener import Listener
from kvconn.backends.shm.messages import Drained, Export, Filled, Handle, Hello, Read, WantRing
from kvconn.backends.shm.ring import Ring, create_memory
from kvconn.cache.plan import used_blocks
from kvconn.copy.driver import CudaError
from kvconn.errors import TransferError


def serve(rank: Rank, address: str | None = None) -> Listener:
    return Listener(partial(_attend, rank), rank.secret, rank.options.timeout, address)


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
    shares = link.receive(WantRing).shares
    if len({share.layer for share in shares}) < len(shares):
        raise TransferError("it asked for a layer twice")
    shape, fd = create_memory(rank, shares, stack)
    ring = Ring(rank, shares, shape, fd, stack)
    link.send(shape, fd)
    while link.wait():
        packed, start, stop = link.receive(Read)
        blocks = np.frombuffer(packed, "<u4")
        used_blocks(rank.cache, blocks, start, stop - start)
        ring.fill(blocks, start, stop, lambda: link.receive(Drained), lambda: link.send(Filled()))
