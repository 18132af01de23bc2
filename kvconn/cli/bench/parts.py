"""The hardware's limits, and the parts of a hand-off on their own, all in one process."""

import ctypes
from contextlib import ExitStack, closing

import torch

from kvconn.cache.plan import Route, plan
from kvconn.cache.sharding import assign
from kvconn.cli.bench.sample import Sample, time_in_turn
from kvconn.config.options import Options
from kvconn.copy import make_copier
from kvconn.handoff.transports.shm.host_ring import create_memory, map_rings
from kvconn.rank import Rank

# Copies on one device are timed back to back, or launching would weigh as much as copying.
BURST = 10


def copy_limit(source: Sample, dest: Sample, repeat: int) -> float:
    """Seconds for a contiguous copy of as many bytes as the request has. On a CPU, by one core."""
    b = _contiguous(dest)
    a = _contiguous(source)[: len(b)]
    if not a.is_cuda:
        return time_in_turn(
            dest, repeat, lambda: ctypes.memmove(b.data_ptr(), a.data_ptr(), b.nbytes)
        )[0]
    return time_in_turn(dest, repeat, lambda: [b.copy_(a) for _ in range(BURST)])[0] / BURST


def kernel(source: Sample, dest: Sample, repeat: int) -> tuple[float, bool]:
    """Seconds to upload and run a plan, and whether it was exact."""
    specs = source.cache.spec, dest.cache.spec
    route = Route(*specs, assign(specs[:1], specs[1])[0])
    copy = plan(route, source.blocks, dest.blocks, dest.tokens)
    dest.poison()
    with closing(make_copier(dest.cache.device)) as copier:
        seconds = time_in_turn(dest, repeat, lambda: copier.run([copy] * BURST))[0] / BURST
    return seconds, dest.equals(source)


def legs(source: Sample, dest: Sample, repeat: int) -> tuple[list[float], bool]:
    """Seconds to fill a ring, to copy to pinned memory, to drain the ring and to copy back.

    Neither leg waits for the other. The second result is whether the two together are exact.
    """
    a, b = _contiguous(source), _contiguous(dest)
    pinned = torch.empty_like(a, device="cpu", pin_memory=a.is_cuda)
    with ExitStack() as stack:
        copier = stack.enter_context(closing(make_copier(dest.cache.device)))
        ranks = [Rank(sample.cache.spec, copier, b"", Options()) for sample in (source, dest)]
        shares = assign([ranks[0].cache], ranks[1].cache)[0]
        shape, fd = create_memory(ranks[0], legs := (tuple(shares),), stack)
        sender, receiver = (map_rings(rank, legs, shape, fd, stack)[0] for rank in ranks)

        def fill(start: int = 0, stop: int = dest.tokens) -> None:
            sender.fill(source.blocks, start, stop, lambda: None, lambda _: None)

        def drain(start: int = 0, stop: int = dest.tokens) -> None:
            receiver.drain(dest.blocks, start, stop, lambda _: None, lambda _: None)

        seconds = time_in_turn(
            dest, repeat, fill, lambda: pinned.copy_(a), drain, lambda: b.copy_(pinned)
        )
        dest.poison()
        lap = shape.slots * sender.slot_tokens
        for start in range(0, dest.tokens, lap):
            fill(start, min(start + lap, dest.tokens))
            drain(start, min(start + lap, dest.tokens))
        return seconds, dest.equals(source)


def _contiguous(sample: Sample) -> torch.Tensor:
    return sample.memory.view(-1)[: sample.nbytes // 2]
