"""The caches that the benchmark moves, filled with seeded random bytes."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

import kvconn
from kvconn.cli.bench.shapes import Shape

QUICK_SECONDS = 0.005


class Sample:
    """A cache twice the size of one request, and the blocks that the request has in it."""

    def __init__(self, shape: Shape, tokens: int, device: str, seed: int) -> None:
        count = -(-tokens // shape.shrink // shape.block_size) or 1
        self.shape, self.tokens = shape, count * shape.block_size
        ids = range(2 * count)
        self.blocks = random.Random(seed).sample(ids, count) if shape.scattered else [*ids[:count]]
        page = shape.block_size * shape.heads * shape.width
        self.nbytes = 2 * page * shape.layers * count
        outer = (len(ids), shape.layers) if shape.block_outermost else (shape.layers, len(ids))
        self.memory = torch.empty(*outer, page, dtype=torch.int16, device=device)
        generator = torch.Generator(device).manual_seed(seed)
        self.memory.view(torch.int64).random_(-(1 << 63), None, generator=generator)
        self.pages = self.memory.transpose(0, 1) if shape.block_outermost else self.memory
        if shape.heads_first:
            self.layers = self.pages.unflatten(2, (shape.heads, shape.block_size, -1))
        else:
            self.layers = self.pages.unflatten(2, (shape.block_size, shape.heads, -1)).transpose(
                2, 3
            )
        total = shape.heads * shape.tp
        packed = partial(kvconn.Layer.packed_kv, first_head=total - shape.heads, total_heads=total)
        layers = map(kvconn.Layer.mla if shape.mla else packed, self.layers.view(torch.bfloat16))
        self.cache = kvconn.KVCache({str(i): layer for i, layer in enumerate(layers)})
        self.settle()

    def settle(self) -> None:
        if self.memory.is_cuda:
            torch.cuda.synchronize()

    def poison(self) -> None:
        self.memory.fill_(-1)
        self.settle()

    def equals(self, other: "Sample") -> bool:
        pairs = zip(self._kv(), other._kv(), strict=True)
        return all(torch.equal(a, b[:, -self.shape.heads :]) for a, b in pairs)

    def _kv(self) -> Iterator[torch.Tensor]:
        """Each layer of the request, as [token, head, width]."""
        blocks = torch.tensor(self.blocks, device=self.memory.device)
        return (layer.transpose(1, 2)[blocks].flatten(0, 1) for layer in self.layers)


def quick_runs(repeat: int) -> int:
    """For what takes under QUICK_SECONDS, where a few runs would end before the core is warm."""
    return min(10 * repeat, 200)


def time_in_turn(sample: Sample, repeat: int, *actions: Callable[[], object]) -> list[float]:
    """The median seconds of each action, after two runs to warm up. They take turns, so that
    a drift in the machine's speed falls on all alike."""
    seconds: list[list[float]] = [[] for _ in actions]
    for _ in range(repeat + 2):
        for action, runs in zip(actions, seconds, strict=True):
            began = time.perf_counter()
            action()
            sample.settle()
            runs.append(time.perf_counter() - began)
    return [statistics.median(runs[2:]) for runs in seconds]
