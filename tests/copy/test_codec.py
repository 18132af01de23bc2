"""The codec on either device: exact, the same bytes on both, and safe on any stream."""

import itertools
import random
import shutil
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
from kvconn.copy.codec import cuda, make_codec
from kvconn.copy.codec import format as stream
from kvconn.copy.codec.format import TILE_BYTES
from tests.helpers import ROOT
from tests.helpers.exponents import documented_decode, tame

GUARD = 0xA5


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8)


def like_kv(size, seed=0):
    return tame(torch.from_numpy(noise(size + size % 2, seed))).numpy()[:size]


class Rig(ExitStack):
    """A cache with one token in each block, a slot for each, and guard bytes all around."""

    def __init__(self, device, size, count=1):
        super().__init__()
        self.size, self.places = size, range(count)
        self.memory = torch.full((count + 2, 1, size), GUARD, dtype=torch.uint8, device=device)
        cache = kvconn.KVCache({"a": kvconn.Layer.mla(self.memory[1:-1])}).spec
        self.copier = self.enter_context(closing(make_copier(self.memory.device)))
        self.bounce_buffer = self.enter_context(
            closing(self.copier.bounce_buffer(size + 4096, count))
        )
        self.codec = self.enter_context(closing(make_codec(self.bounce_buffer)))
        self.host = np.full((count, size + 4096), GUARD, np.uint8)
        self.enter_context(self.copier.pin(self.host.ctypes.data, self.host.nbytes))
        self.spans = [(row.ctypes.data, size) for row in self.host]
        shares = [HeadSlice("a", 0, 1)]
        slots = packed_slots(cache, shares, device, self.bounce_buffer.slots, 1)
        self.out, self.back = (
            plan(Route(*ends, shares), self.places, self.places, count)
            for ends in ((cache, slots), (slots, cache))
        )
        self.enter_context(self.copier.device_context())

    def encode(self, kvs):
        self._set(torch.from_numpy(np.stack(kvs))[:, None])
        sums, stored = self.codec.gather(self.out, self.spans)
        assert sums == [checksum.of_bytes(kv) for kv in kvs]
        assert (self.host[:, self.size :] == GUARD).all()
        return [row[:count].copy() for row, count in zip(self.host, stored, strict=True)]

    def decode(self, streams):
        """The checksums, and what the cache then holds."""
        self._set(torch.tensor(GUARD))
        self.host[:] = GUARD
        whole = [(row.ctypes.data, len(row)) for row in self.host]
        self.bounce_buffer.scatter(None, whole)()  # poisons the slots
        for row, data in zip(self.host, streams, strict=True):
            row[: len(data)] = data
        sums = self.codec.scatter(self.back, self.spans, [len(data) for data in streams])()
        self.bounce_buffer.gather(plan(self.out.route, (), (), 0), whole)
        memory = self.memory.cpu().numpy()
        assert (self.host[:, self.size :] == GUARD).all() and (memory[[0, -1]] == GUARD).all()
        return sums, memory[1:-1, 0]

    def round_trip(self, kvs):
        """The sizes stored. NumPy's streams are the reference, so devices are interchangeable."""
        streams = self.encode(kvs)
        for kv, data in zip(kvs, streams, strict=True):
            reference = stream.encode(kv)
            assert np.array_equal(data, kv if reference is None else reference)
        sums, found = self.decode(streams)
        assert np.array_equal(found, kvs) and sums == [checksum.of_bytes(kv) for kv in kvs]
        return [len(data) for data in streams]

    def _set(self, values):
        self.memory[1:-1] = values
        self.memory.cpu()  # waits for it


def test_every_bit_pattern_survives(device):
    kvs = [like_kv(1 << 20, seed).view(np.uint16) for seed in range(2)]
    kvs[0][::8] = np.arange(1 << 16)
    kvs[1][5000 : 5000 + (1 << 16)] = np.arange(1 << 16)  # whole tiles of rare exponents
    with Rig(device, 1 << 20, 2) as rig:
        assert max(rig.round_trip([kv.view(np.uint8) for kv in kvs])) < 0.9 * (1 << 20)


@pytest.mark.parametrize(
    "size", [1, 8191, 8192, 8193, 3 * 8192 - 1, 33 * 8192 + 77, 257 * 8192 + 4098]
)
def test_any_size_beside_data_that_stays_raw(device, size):
    infinities = np.resize(np.array([0x7F80, 0xFFFF, 0xFF80], "<u2").view(np.uint8), size)
    kvs = [like_kv(size), noise(size), np.zeros(size, np.uint8), infinities]
    with Rig(device, size, len(kvs)) as rig:
        shrunk = [stored < size for stored in rig.round_trip(kvs)]
    assert shrunk == [size >= TILE_BYTES, False, size >= TILE_BYTES, size >= TILE_BYTES]


def test_data_on_either_side_of_being_worth_it(device):
    size, kvs = 8 * TILE_BYTES, []
    for wild in range(0, size // 2, size // 32):
        kvs.append(np.concatenate([noise(wild, wild), like_kv(size - wild, wild)]))
    with Rig(device, size, len(kvs)) as rig:
        stored = rig.round_trip(kvs)
    assert size in stored and 0.9 * size < max(set(stored) - {size}) <= size * 15 / 16


def test_a_bell_curve_shrinks_in_bf16_and_not_in_narrower_types():
    values = torch.randn(1 << 18, generator=torch.Generator().manual_seed(0))
    bf16, fp8 = (
        values.to(t).view(torch.uint8).numpy() for t in (torch.bfloat16, torch.float8_e4m3fn)
    )
    assert len(bf16) / len(stream.encode(bf16)) > 1.4 and stream.encode(fp8) is None


@pytest.mark.network
def test_a_real_model_s_kv_shrinks_in_both_orders(tmp_path):
    example = ROOT / "examples/capture_kv.py"
    subprocess.run([sys.executable, example, tmp_path / "kv.npy", "--tokens=64"], check=True)
    kv = np.load(tmp_path / "kv.npy")
    for values in kv, kv[:, :, 0]:  # as tcp sends it, and as an entry holds it
        data = values.flatten().view(np.uint8)
        assert len(data) / len(stream.encode(data)) > 1.38


def test_docs_format_md_is_enough_to_decode():
    kv = like_kv(3 * TILE_BYTES + 11)
    assert documented_decode(stream.encode(kv).tobytes(), len(kv)) == kv.tobytes()


def damaged(sound, size, rng):
    """Each section changed, wild offsets, and streams that are cut or too long."""
    tiles, end = size // TILE_BYTES, stream.fixed_bytes(size)
    planes, directory = 32 + 4096 * tiles, 32 + 5632 * tiles
    edges = [0, 22, 32, planes, directory, directory + 8 * tiles, end, len(sound) - 99, len(sound)]
    for first, stop in itertools.pairwise(edges):
        for _ in range(6):
            data = sound.copy()
            data[rng.randrange(first, stop)] ^= 1 << rng.randrange(8)
            yield data
        for filler in 0, 255, noise(stop - first, first):
            data = sound.copy()
            data[first:stop] = filler
            yield data
    for word in range(2 * tiles):
        for offset in 0, len(sound) - 1, len(sound), size + 4000, 1 << 31, (1 << 32) - 1:
            data = sound.copy()
            data[directory : directory + 8 * tiles].view("<u4")[word] = offset
            yield data
    for length in {*edges[:-1], end - 1, len(sound) - 1}:
        yield sound[:length]
    yield np.append(sound, noise(5))
    yield np.full(size - 1, 255, np.uint8)


def test_a_damaged_stream_fails_its_check_and_stays_in_bounds(device):
    kv = like_kv(3 * TILE_BYTES + 101)
    streams, failed = list(damaged(stream.encode(kv), len(kv), random.Random(0))), 0
    with Rig(device, len(kv)) as rig:
        for data in streams:
            (total,), (found,) = rig.decode([data])
            failed += total != checksum.of_bytes(kv)
            assert total != checksum.of_bytes(kv) or np.array_equal(found, kv)
    assert failed >= len(streams) - 10  # the head's padding, or what follows the end, is unused


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_kernels_compile(tmp_path):
    flags = ["-cubin", "-arch=sm_90", "-Werror=all-warnings", "-o", tmp_path / "codec.cubin"]
    subprocess.run(["nvcc", *cuda.OPTIONS, *flags, cuda.SOURCE], check=True)
    assert b"read_streams" in (tmp_path / "codec.cubin").read_bytes()
