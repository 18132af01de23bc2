"""A cache of seeded random bytes that holds one request, and the timing of work on it.

Two processes that use the same seed get the same bytes, so a decoder can check what it loaded
without asking the prefiller.
"""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from kvconn import KVCache, Layer
from kvconn.cache.spec import ceil_div
from kvconn.cli.bench.shapes import Shape

MODEL = {"weights": "random"}
SOURCE_SEED = 1
DEST_SEED = 2
VALUE_BYTES = 2  # bf16
WARM_UP_RUNS = 2
QUICK_SECONDS = 0.005


class Timing(NamedTuple):
    """The median time of a transfer, and whether the right bytes arrived."""

    seconds: float
    exact: bool


class Sample:
    """A cache twice the size of one request, and the blocks that the request has in it.

    `memory` is the allocation. `pages` views it as [layer, block, value], and `layers` as
    [layer, block, head, token, width]. All three are int16, because random bf16 holds NaNs, which
    never compare equal.
    """

    def __init__(self, shape: Shape, tokens: int, device: str, seed: int) -> None:
        request_blocks = max(1, ceil_div(tokens, shape.shrink * shape.block_size))
        cache_blocks = 2 * request_blocks
        page_values = shape.block_size * shape.heads * shape.width
        self.shape = shape
        self.tokens = request_blocks * shape.block_size
        self.nbytes = request_blocks * shape.layers * page_values * VALUE_BYTES

        if shape.scattered:
            self.blocks = random.Random(seed).sample(range(cache_blocks), request_blocks)
        else:
            self.blocks = list(range(request_blocks))

        if shape.block_outermost:
            self.memory = random_bits((cache_blocks, shape.layers, page_values), device, seed)
            self.pages = self.memory.transpose(0, 1)
        else:
            self.memory = random_bits((shape.layers, cache_blocks, page_values), device, seed)
            self.pages = self.memory

        if shape.heads_first:
            self.layers = self.pages.unflatten(2, (shape.heads, shape.block_size, -1))
        else:
            tokens_first = self.pages.unflatten(2, (shape.block_size, shape.heads, -1))
            self.layers = tokens_first.transpose(2, 3)

        self.cache = _describe(self.layers.view(torch.bfloat16), shape)
        self.synchronize()

    def synchronize(self) -> None:
        if self.memory.is_cuda:
            torch.cuda.synchronize()

    def poison(self) -> None:
        """Overwrite the whole cache, so that an earlier load cannot pass for the next one."""
        self.memory.fill_(-1)
        self.synchronize()

    def contiguous(self) -> torch.Tensor:
        """Return one run of the cache's memory that is as large as the request."""
        return self.memory.view(-1)[: self.nbytes // VALUE_BYTES]

    def equals(self, source: "Sample") -> bool:
        """Tell whether this request's KV is that of the last heads of `source`'s request."""
        pairs = zip(self._request_kv(), source._request_kv(), strict=True)
        return all(torch.equal(ours, theirs[:, -self.shape.heads :]) for ours, theirs in pairs)

    def _request_kv(self) -> Iterator[torch.Tensor]:
        """Yield each layer of the request as [token, head, width]."""
        blocks = torch.tensor(self.blocks, device=self.memory.device)
        for layer in self.layers:
            yield layer.transpose(1, 2)[blocks].flatten(0, 1)


def random_bits(size: tuple[int, ...], device: str, seed: int) -> torch.Tensor:
    memory = torch.empty(size, dtype=torch.int16, device=device)
    generator = torch.Generator(device).manual_seed(seed)
    memory.view(torch.int64).random_(-(1 << 63), None, generator=generator)
    return memory


def _describe(tensors: torch.Tensor, shape: Shape) -> KVCache:
    total_heads = shape.heads * shape.tp
    first_head = total_heads - shape.heads
    layers = {}
    for index, tensor in enumerate(tensors):
        if shape.mla:
            layer = Layer.mla(tensor)
        else:
            layer = Layer.packed_kv(tensor, first_head=first_head, total_heads=total_heads)
        layers[str(index)] = layer
    return KVCache(layers)


def quick_runs(repeat: int) -> int:
    """Return how many times to run an action that takes under QUICK_SECONDS.

    It needs more than `repeat` runs, which would be over before the CPU has warmed up.
    """
    return min(10 * repeat, 200)


def time_in_turn(
    sample: Sample,
    repeat: int,
    *actions: Callable[[], object],
    before_each: Callable[[], object] = lambda: None,
) -> list[float]:
    """Return the median seconds of each action, including its work on the sample's GPU.

    The actions take turns, so that a drift in the machine's speed affects them all alike.
    `before_each` is not timed.
    """
    seconds: list[list[float]] = [[] for _ in actions]
    for _ in range(WARM_UP_RUNS + repeat):
        for action, runs in zip(actions, seconds, strict=True):
            before_each()
            began = time.perf_counter()
            action()
            sample.synchronize()
            runs.append(time.perf_counter() - began)
    return [statistics.median(runs[WARM_UP_RUNS:]) for runs in seconds]
