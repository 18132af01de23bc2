"""The codec is exact, writes the same bytes on both devices, and is safe on any stream."""

import itertools
import random
import subprocess
import sys
from contextlib import ExitStack, closing

import numpy as np
import pytest
import torch

import kvconn
from kvconn.cache.plan import Route, plan
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.slots import packed_slots
from kvconn.copy import checksum, make_copier
from kvconn.copy.codec import make_codec
from kvconn.copy.codec.format import TILE_BYTES, encode, fixed_bytes
from tests.helpers import ROOT
from tests.helpers.exponents import documented_decode, tame

GUARD = 0xA5
GUARD_BYTES = 4096


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8)


def compressible(size, seed=0):
    whole_values = noise(size + size % 2, seed)
    return tame(torch.from_numpy(whole_values)).numpy()[:size]


def checksums(kvs):
    return [checksum.of_bytes(kv) for kv in kvs]


class GuardedCodec(ExitStack):
    """A codec between a cache and host memory, with guard bytes around every buffer.

    The cache has `count` blocks of one token of `size` bytes, and each block has its own slot.
    """

    def __init__(self, device, size, count=1):
        super().__init__()
        self.size = size
        self.memory = torch.full((count + 2, 1, size), GUARD, dtype=torch.uint8, device=device)
        cache = kvconn.KVCache({"a": kvconn.Layer.mla(self.memory[1:-1])}).spec

        copier = self.enter_context(closing(make_copier(self.memory.device)))
        self.bounce_buffer = copier.bounce_buffer(size + GUARD_BYTES, count)
        self.callback(self.bounce_buffer.close)
        self.codec = self.enter_context(closing(make_codec(self.bounce_buffer)))

        self.host = np.full((count, size + GUARD_BYTES), GUARD, np.uint8)
        self.enter_context(copier.pin(self.host.ctypes.data, self.host.nbytes))
        self.spans = [(row.ctypes.data, size) for row in self.host]

        slices = [HeadSlice("a", 0, 1)]
        slots = packed_slots(cache, slices, device, self.bounce_buffer.slots, 1)
        blocks = range(count)
        self.into_slots = plan(Route(cache, slots, slices), blocks, blocks, count)
        self.into_cache = plan(Route(slots, cache, slices), blocks, blocks, count)
        self.enter_context(copier.device_context())

    def encode(self, kvs):
        """Return the bytes that are stored of each KV."""
        self._fill_cache(torch.from_numpy(np.stack(kvs))[:, None])
        sums, stored = self.codec.gather(self.into_slots, self.spans)
        assert sums == checksums(kvs)
        assert (self.host[:, self.size :] == GUARD).all()
        return [row[:length].copy() for row, length in zip(self.host, stored, strict=True)]

    def decode(self, streams):
        """Return the checksums, and what the cache then holds."""
        self._fill_cache(torch.tensor(GUARD))
        self.host[:] = GUARD
        spans_with_guards = [(row.ctypes.data, len(row)) for row in self.host]
        self.bounce_buffer.scatter(None, spans_with_guards)()  # Fill the slots with guard bytes.

        for row, stream in zip(self.host, streams, strict=True):
            row[: len(stream)] = stream
        stored = [len(stream) for stream in streams]
        sums = self.codec.scatter(self.into_cache, self.spans, stored)()

        empty_plan = plan(self.into_slots.route, (), (), 0)
        self.bounce_buffer.gather(empty_plan, spans_with_guards)()  # Read the guards back.
        memory = self.memory.cpu().numpy()
        assert (self.host[:, self.size :] == GUARD).all()
        assert (memory[[0, -1]] == GUARD).all()
        return sums, memory[1:-1, 0]

    def round_trip(self, kvs):
        """Check both directions, and return the number of bytes stored of each KV.

        NumPy's streams are the reference, which shows that the devices are interchangeable.
        """
        streams = self.encode(kvs)
        for kv, stream in zip(kvs, streams, strict=True):
            reference = encode(kv)
            assert np.array_equal(stream, kv if reference is None else reference)
        sums, decoded = self.decode(streams)
        assert np.array_equal(decoded, kvs)
        assert sums == checksums(kvs)
        return [len(stream) for stream in streams]

    def _fill_cache(self, values):
        self.memory[1:-1] = values
        self.memory.cpu()  # This waits for the write.


def test_every_bit_pattern_survives(device):
    size = 1 << 20
    patterns = np.arange(1 << 16)
    scattered = compressible(size, seed=0)
    scattered.view(np.uint16)[::8] = patterns
    clustered = compressible(size, seed=1)  # This one gets whole tiles of rare exponents.
    clustered.view(np.uint16)[5000 : 5000 + len(patterns)] = patterns
    with GuardedCodec(device, size, count=2) as codec:
        assert max(codec.round_trip([scattered, clustered])) < 0.9 * size


@pytest.mark.parametrize(
    "size", [1, 8191, 8192, 8193, 3 * 8192 - 1, 33 * 8192 + 77, 257 * 8192 + 4098]
)
def test_any_size_beside_data_that_stays_raw(device, size):
    infinities = np.resize(np.array([0x7F80, 0xFFFF, 0xFF80], "<u2").view(np.uint8), size)
    kvs = [compressible(size), noise(size), np.zeros(size, np.uint8), infinities]
    with GuardedCodec(device, size, len(kvs)) as codec:
        shrunk = [stored < size for stored in codec.round_trip(kvs)]
    has_a_tile = size >= TILE_BYTES
    assert shrunk == [has_a_tile, False, has_a_tile, has_a_tile]


def test_data_on_either_side_of_being_worth_compressing(device):
    size = 8 * TILE_BYTES
    kvs = []
    for noisy in range(0, size // 2, size // 32):
        parts = [noise(noisy, seed=noisy), compressible(size - noisy, seed=noisy)]
        kvs.append(np.concatenate(parts))
    with GuardedCodec(device, size, len(kvs)) as codec:
        stored = codec.round_trip(kvs)
    assert size in stored
    longest_stream = max(set(stored) - {size})
    assert 0.9 * size < longest_stream <= size * 15 / 16


def test_a_bell_curve_shrinks_in_bf16_and_not_in_narrower_types():
    values = torch.randn(1 << 18, generator=torch.Generator().manual_seed(0))
    bf16 = values.to(torch.bfloat16).view(torch.uint8).numpy()
    fp8 = values.to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    assert len(bf16) / len(encode(bf16)) > 1.4
    assert encode(fp8) is None


@pytest.mark.network
def test_the_kv_of_a_real_model_shrinks_in_both_orders(tmp_path):
    example = ROOT / "examples/capture_kv.py"
    subprocess.run([sys.executable, example, tmp_path / "kv.npy", "--tokens=64"], check=True)
    as_tcp_sends_it = np.load(tmp_path / "kv.npy")
    as_an_entry_holds_it = as_tcp_sends_it[:, :, 0]
    for values in (as_tcp_sends_it, as_an_entry_holds_it):
        data = values.flatten().view(np.uint8)
        assert len(data) / len(encode(data)) > 1.38


def test_the_documented_format_is_enough_to_decode():
    kv = compressible(3 * TILE_BYTES + 11)
    assert documented_decode(encode(kv).tobytes(), len(kv)) == kv.tobytes()


def damaged_copies(stream, size, rng):
    """Yield `stream` with each section changed, with wild offsets, and at wrong lengths."""
    tiles = size // TILE_BYTES
    length = len(stream)
    planes = 32 + 4096 * tiles
    offsets = 32 + 5632 * tiles
    tail = offsets + 8 * tiles
    nibbles = fixed_bytes(size)
    edges = [0, 22, 32, planes, offsets, tail, nibbles, length - 99, length]

    for start, stop in itertools.pairwise(edges):
        for _ in range(6):
            damaged = stream.copy()
            damaged[rng.randrange(start, stop)] ^= 1 << rng.randrange(8)
            yield damaged
        for filler in (0, 255, noise(stop - start, seed=start)):
            damaged = stream.copy()
            damaged[start:stop] = filler
            yield damaged

    for word in range(2 * tiles):
        for wild_offset in (0, length - 1, length, size + 4000, 1 << 31, (1 << 32) - 1):
            damaged = stream.copy()
            damaged[offsets:tail].view("<u4")[word] = wild_offset
            yield damaged

    for cut in {*edges[:-1], nibbles - 1, length - 1}:
        yield stream[:cut]
    yield np.append(stream, noise(5))
    yield np.full(size - 1, 255, np.uint8)


def test_a_damaged_stream_fails_its_check_and_stays_in_bounds(device):
    kv = compressible(3 * TILE_BYTES + 101)
    streams = list(damaged_copies(encode(kv), len(kv), random.Random(0)))
    failed = 0
    with GuardedCodec(device, len(kv)) as codec:
        for stream in streams:
            sums, decoded = codec.decode([stream])
            if sums == checksums([kv]):
                assert np.array_equal(decoded, [kv])
            else:
                failed += 1
    # Damage to the table's padding, or after the stream's end, changes nothing.
    assert failed >= len(streams) - 10
