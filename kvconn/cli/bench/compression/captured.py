"""The benchmark's two child processes, with KV captured from a real model in their caches.

examples/capture_kv.py writes the file. The decoder's process also times the codec on its own.
"""

import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
import torch

from kvconn.cache.plan import Plan, Route, plan
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.slots import packed_slots, token_bytes
from kvconn.cli.bench import relay
from kvconn.cli.bench.sample import Sample
from kvconn.cli.bench.shapes import Shape
from kvconn.cli.bench.sides import BenchDecoder, BenchPrefiller
from kvconn.copy import make_copier
from kvconn.copy.base import Copier
from kvconn.copy.codec import make_codec
from kvconn.copy.codec.cuda import SLOTS
from kvconn.handoff.transports.tcp.bounce import CHUNK_BYTES
from kvconn.store.keys import CHUNK_TOKENS, head_shards

BLOCK_SIZE = 64


class CodecRun(NamedTuple):
    """One request's way from a cache to compressed bytes, and back into another cache."""

    encoded_bytes: int
    encode_seconds: float
    decode_seconds: float
    exact: bool


class _CodecBatch(NamedTuple):
    """As many chunks as one codec has slots for, and the copies into and out of those slots."""

    codec: Any  # The GPU's codec has methods that the CPU's lacks.
    gather: Plan
    scatter: Plan
    sizes: list[int]  # The bytes of each chunk before compression.


def read_kv(path: str) -> np.ndarray:
    """Read bf16 bits as uint16 [token, layer, head, K then V]."""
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
    _, layers, heads, width = kv.shape
    return Shape(layers, heads, width, BLOCK_SIZE)


def fill_request(sample: Sample, kv: np.ndarray) -> None:
    """Fill the sample's request with `kv`, repeated as often as it takes.

    The repetition does not flatter the codec, which does not look for repeated sequences.
    """
    captured = torch.from_numpy(kv.view(np.int16)).to(sample.memory.device)
    positions = torch.arange(sample.tokens) % len(captured)
    for layer, pages in enumerate(sample.pages):
        pages[sample.blocks] = captured[positions, layer].reshape(len(sample.blocks), -1)
    sample.synchronize()


class CapturedPrefiller(BenchPrefiller):
    """The prefiller's process, whose request holds captured KV."""

    def fill(self, path: str) -> None:
        fill_request(self.sample, read_kv(path))

    def tcp_port(self) -> int:
        return relay.tcp_port(self.prefiller.connector.endpoint)


class CapturedDecoder(BenchDecoder):
    """The decoder's process, which expects captured KV."""

    def fill(self, path: str) -> None:
        fill_request(self.expected, read_kv(path))

    def dial_through(self, relay_port: int | None) -> None:
        relay.dial_through(relay_port)

    def time_codec(self, as_entries: bool, repeat: int) -> CodecRun:
        """Time the codec on the request, cut as a store's entries or else as tcp's chunks."""
        run_once = _run_on_gpu if self.device == "cuda" else _run_on_cpu
        self.sample.poison()
        with ExitStack() as stack:
            copier = stack.enter_context(closing(make_copier(self.sample.memory.device)))
            batches = self._make_batches(as_entries, copier, stack)
            with copier.device_context():
                run_once(batches)  # This one warms up.
                runs = [run_once(batches) for _ in range(repeat)]
        return CodecRun(
            encoded_bytes=runs[0].encoded_bytes,
            encode_seconds=statistics.median(run.encode_seconds for run in runs),
            decode_seconds=statistics.median(run.decode_seconds for run in runs),
            exact=all(run.exact for run in runs) and self.sample.equals(self.expected),
        )

    def _make_batches(
        self, as_entries: bool, copier: Copier, stack: ExitStack
    ) -> list[_CodecBatch]:
        spec = self.sample.cache.spec
        shards: list[Sequence[HeadSlice]]
        if as_entries:
            shards = [shard.slices for shard in head_shards(spec)]
        else:
            shards = [[HeadSlice(each.name, each.first_head, each.heads) for each in spec.layers]]
        row_bytes = token_bytes(spec, shards[0])
        chunk_tokens = CHUNK_TOKENS if as_entries else max(1, CHUNK_BYTES[self.device] // row_bytes)

        batches = []
        for slices in shards:
            for start in range(0, self.sample.tokens, SLOTS * chunk_tokens):
                buffer = copier.bounce_buffer(chunk_tokens * row_bytes, SLOTS)
                stack.callback(buffer.close)
                codec = stack.enter_context(closing(make_codec(buffer)))
                batches.append(self._plan_batch(codec, slices, buffer.slots, chunk_tokens, start))
        return batches

    def _plan_batch(
        self, codec: Any, slices: Sequence[HeadSlice], slots: range, chunk_tokens: int, start: int
    ) -> _CodecBatch:
        """Plan the chunks from token `start` on, one for each of the addresses in `slots`."""
        source = self.expected
        dest = self.sample
        slot_cache = packed_slots(dest.cache.spec, slices, self.device, slots, chunk_tokens)
        to_slots = Route(source.cache.spec, slot_cache, slices)
        from_slots = Route(slot_cache, dest.cache.spec, slices)
        tokens = min(len(slots) * chunk_tokens, dest.tokens - start)
        sizes = [
            min(chunk_tokens, tokens - offset) * to_slots.token_bytes
            for offset in range(0, tokens, chunk_tokens)
        ]
        used_slots = range(len(sizes))
        gather = plan(to_slots, source.blocks, used_slots, tokens, start)
        scatter = plan(from_slots, used_slots, dest.blocks, tokens, 0, start)
        return _CodecBatch(codec, gather, scatter, sizes)


def _run_on_gpu(batches: Sequence[_CodecBatch]) -> CodecRun:
    """Queue every batch before waiting for any.

    The compressed bytes stay on the GPU, or this would measure PCIe.
    """
    began = time.perf_counter()
    waits = [batch.codec.encode(batch.gather, batch.sizes) for batch in batches]
    checksums = []
    encoded_sizes = []
    for wait in waits:
        batch_checksums, batch_sizes = wait()
        checksums.append(batch_checksums)
        encoded_sizes.append(batch_sizes)
    between = time.perf_counter()
    waits = [
        batch.codec.decode(batch.scatter, batch.sizes, encoded)
        for batch, encoded in zip(batches, encoded_sizes, strict=True)
    ]
    decoded_checksums = [wait() for wait in waits]
    ended = time.perf_counter()
    return CodecRun(
        encoded_bytes=sum(map(sum, encoded_sizes)),
        encode_seconds=between - began,
        decode_seconds=ended - between,
        exact=decoded_checksums == checksums,
    )


def _run_on_cpu(batches: Sequence[_CodecBatch]) -> CodecRun:
    encoded_bytes = 0
    encode_seconds = 0.0
    decode_seconds = 0.0
    exact = True
    for batch in batches:
        # Filling the buffers with ones makes their pages exist before the clock starts.
        buffers = [np.ones(size, np.uint8) for size in batch.sizes]
        spans = [(buffer.ctypes.data, len(buffer)) for buffer in buffers]
        began = time.perf_counter()
        checksums, encoded_sizes = batch.codec.gather(batch.gather, spans)
        between = time.perf_counter()
        wait = batch.codec.scatter(batch.scatter, spans, encoded_sizes)
        exact &= wait() == checksums
        decode_seconds += time.perf_counter() - between
        encode_seconds += between - began
        encoded_bytes += sum(encoded_sizes)
    return CodecRun(encoded_bytes, encode_seconds, decode_seconds, exact)
