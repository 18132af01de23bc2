"""The benchmark's two processes and its store, with a model's own KV in their caches."""

import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import torch

from kvconn.cache.plan import Plan, Route, plan
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.slots import packed_slots, token_bytes
from kvconn.cli.bench.compression.relay import LOOPBACK
from kvconn.cli.bench.sample import Sample
from kvconn.cli.bench.shapes import Shape
from kvconn.cli.bench.sides import Decoder, Prefiller
from kvconn.cli.bench.store import StoreSide
from kvconn.copy import make_copier
from kvconn.copy.codec import make_codec
from kvconn.copy.codec.cuda import SLOTS
from kvconn.handoff.transports.tcp.compression import CHUNK_BYTES
from kvconn.net import sockets
from kvconn.store.keys import CHUNK_TOKENS, head_shards

BLOCK_SIZE = 64
DIAL = sockets.dial

Batch = tuple[Any, Plan, Plan, list[int]]  # a codec, plans to and from its slots, and their sizes
Trip = tuple[int, float, float, bool]  # the bytes stored, the seconds each way, and exactness


def read_kv(path: str) -> np.ndarray:
    hint = "examples/capture_kv.py writes such a file"
    try:
        with open(path, "rb") as file:
            kv: np.ndarray = np.lib.format.read_array(file)
    except (MemoryError, OSError, ValueError) as error:
        raise ValueError(f"cannot read KV from {path!r}: {error}; {hint}") from None
    if kv.dtype != np.uint16 or kv.ndim != 4 or not kv.size or kv.shape[3] % 2:
        raise ValueError(f"{path!r} must hold uint16 [token, layer, head, K then V]; {hint}")
    return kv


def shape_of(kv: np.ndarray) -> Shape:
    return Shape(kv.shape[1], kv.shape[2], kv.shape[3], BLOCK_SIZE)


def _fill(sample: Sample, path: str) -> None:
    """Repeated to the request's length. The codec finds no repeats, so that gains it nothing."""
    kv = torch.from_numpy(read_kv(path).view(np.int16)).to(sample.memory.device)
    for layer, pages in enumerate(sample.pages):
        rows = kv[torch.arange(sample.tokens) % len(kv), layer]
        pages[sample.blocks] = rows.reshape(len(sample.blocks), -1)
    sample.settle()


class CapturedStore(StoreSide):
    """A folder that is not pinned."""

    def __init__(self, path: str, tokens: int, device: str, setting: str) -> None:
        super().__init__(shape_of(read_kv(path)), tokens, device, pinned=False)
        _fill(self.source, path)
        self._small["compress"], self._counts = setting, ()


class CapturedPrefiller(Prefiller):
    def fill(self, path: str) -> None:
        _fill(self.sample, path)

    def port(self) -> int:
        return int(self.connector.endpoint.addresses["tcp"].rpartition(":")[2])


class CapturedDecoder(Decoder):
    def fill(self, path: str) -> None:
        _fill(self.expected, path)

    def detour(self, port: int | None) -> None:
        """Reach the prefiller's rank through this port. Its address is signed, so cannot change."""
        through = f"{LOOPBACK}:{port}"
        sockets.dial = (lambda _, timeout: DIAL(through, timeout)) if port else DIAL  # type: ignore

    def codec(self, entries: bool, repeat: int) -> Trip:
        """From the cache to streams and back, cut as a store's entries or as tcp's chunks."""
        cache = self.sample.cache.spec
        whole = [HeadSlice(layer.name, layer.first_head, layer.heads) for layer in cache.layers]
        groups: list[Sequence[HeadSlice]] = (
            [p.slices for p in head_shards(cache)] if entries else [whole]
        )
        width = token_bytes(cache, groups[0])
        rows = CHUNK_TOKENS if entries else max(1, CHUNK_BYTES[self.device] // width)
        self.sample.poison()
        with ExitStack() as stack:
            copier = stack.enter_context(closing(make_copier(self.sample.memory.device)))
            batches = []
            for shares in groups:
                for first in range(0, self.sample.tokens, SLOTS * rows):
                    shuttle = stack.enter_context(
                        closing(copier.bounce_buffer(rows * width, SLOTS))
                    )
                    codec = stack.enter_context(closing(make_codec(shuttle)))
                    batches.append((codec, *self._plans(shares, shuttle.slots, rows, first)))
            trip = _on_gpu if self.device == "cuda" else _on_cpu
            with copier.device_context():
                runs = [trip(batches) for _ in range(repeat + 1)]
        stored, encode, decode, right = zip(*runs[1:], strict=True)
        exact = all(right) and self.sample.equals(self.expected)
        return stored[0], statistics.median(encode), statistics.median(decode), exact

    def _plans(
        self, shares: Sequence[HeadSlice], places: range, rows: int, first: int
    ) -> tuple[Plan, Plan, list[int]]:
        source, dest = self.expected, self.sample
        slots = packed_slots(dest.cache.spec, shares, self.device, places, rows)
        out, back = Route(source.cache.spec, slots, shares), Route(slots, dest.cache.spec, shares)
        count = min(len(places) * rows, dest.tokens - first)
        sizes = [min(rows, count - row) * out.token_bytes for row in range(0, count, rows)]
        return (
            plan(out, source.blocks, range(len(sizes)), count, first),
            plan(back, range(len(sizes)), dest.blocks, count, 0, first),
            sizes,
        )


def _on_gpu(batches: Sequence[Batch]) -> Trip:
    """The streams stay on the GPU, or this would time PCIe. All is queued before any wait."""
    began = time.perf_counter()
    waits = [codec.encode(out, sizes) for codec, out, _, sizes in batches]
    sums, stored = zip(*(wait() for wait in waits), strict=True)
    between, pairs = time.perf_counter(), zip(batches, stored, strict=True)
    waits = [codec.decode(back, sizes, counts) for (codec, _, back, sizes), counts in pairs]
    found = tuple(wait() for wait in waits)
    return sum(map(sum, stored)), between - began, time.perf_counter() - between, found == sums


def _on_cpu(batches: Sequence[Batch]) -> Trip:
    total, encode, decode, right = 0, 0.0, 0.0, True
    for codec, out, back, sizes in batches:
        rooms = [np.ones(size, np.uint8) for size in sizes]
        spans, began = [(room.ctypes.data, len(room)) for room in rooms], time.perf_counter()
        sums, stored = codec.gather(out, spans)
        between = time.perf_counter()
        right &= codec.scatter(back, spans, stored)() == sums
        encode, decode = encode + between - began, decode + time.perf_counter() - between
        total += sum(stored)
    return total, encode, decode, right
