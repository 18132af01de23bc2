"""A small engine on kvconn's public API, and ways to inspect and damage the folder it stores in."""

import hashlib
import random
import struct
import subprocess
import zlib
from contextlib import ExitStack, contextmanager, suppress

import pytest
import torch

import kvconn
from tests.helpers.caches import Geometry, cells
from tests.helpers.peers import MODEL
from tests.helpers.store.places import KINDS
from tests.helpers.transports import sharded

KV = Geometry(heads=4, widths=(16, 8), layers=("a", "b"), blocks=80)
MLA = Geometry("mla", heads=1, widths=(64, 8), layers=("a", "b"), blocks=80)

# Every kind of store, as test parameters. A Mooncake client takes seconds to start and to close.
STORE_KINDS = [
    pytest.param(kind, marks=[pytest.mark.slow] if kind == "mooncake" else []) for kind in KINDS
]

# Offsets in an entry's header, from docs/format.md.
CODEC_OFFSET = 10
CRC_OFFSET = 124


def tp(model, size):
    """Return the geometry of each rank when `model` is split over `size` tensor-parallel ranks."""
    return sharded(model, size, [model.layers])


def prompt(length, seed=0):
    return random.Random(seed).choices(range(50000), k=length)


def truth(tokens, name, head, width):
    """Return one head's KV as bytes [token, width]. Each row depends on all tokens up to it."""
    state = hashlib.shake_128(f"{name} {head}".encode())
    rows = bytearray()
    for token in tokens:
        state.update(b" %d" % token)
        rows += state.digest(width)
    return torch.frombuffer(rows, dtype=torch.uint8).view(len(tokens), width)


def write_truth(cache, blocks, tokens, start=0):
    """Write the KV of a prompt's tokens from `start` on into `blocks`, as a model would."""
    for name, layer in cache.layers.items():
        widths = [tensor.shape[3] * tensor.element_size() for tensor in layer.tensors]
        head_count = layer.tensors[0].shape[1]
        heads = range(layer.first_head, layer.first_head + head_count)
        rows = torch.stack([truth(tokens, name, head, sum(widths)) for head in heads], 1)
        for position in range(start, len(tokens)):
            fields = rows[position].split(widths, 1)
            for cell, field in zip(cells(cache, name, blocks, position), fields, strict=True):
                cell.copy_(field)


class Engine(ExitStack):
    """A Prefixes and a Connector for each rank, all in this process and on the test's thread.

    It works on one request, "r". Its memory starts out random and is compared whole after every
    load, so a stray write shows as well as a wrong one.
    """

    def __init__(self, geometries, device="cpu", model=MODEL, **options):
        super().__init__()
        self._geometries = geometries
        self._random = random.Random(1)
        self.raws = []  # All the memory of each rank's cache.
        self.ranks = []
        for seed, geometry in enumerate(geometries):
            cache, raw = geometry.build(seed, device)
            self.raws.append(raw)
            self.ranks.append(self.enter_context(kvconn.Connector(cache, **options)))
        endpoints = [rank.endpoint for rank in self.ranks]
        self.prefixes = self.enter_context(kvconn.Prefixes(model, endpoints, **options))

    def find(self, tokens, **inputs):
        """Look a prompt up, and return how many of its tokens are stored."""
        self.prefixes.look_up("r", tokens, **inputs)
        return self.prefixes.grant("r").tokens

    def compute(self, tokens):
        """Put a prompt's KV into the cache, and return the blocks that hold it."""
        blocks = self._shuffled_blocks()
        for raw, computed in zip(self.raws, self.memory_with(blocks, tokens, 0), strict=True):
            raw.copy_(computed)
        return blocks

    def start(self, **step):
        """Run one step on every rank, without waiting for its loads and saves."""
        for rank in self.ranks:
            rank.bind(kvconn.Step(**step))
            rank.start_loads()
            rank.start_saves()
            rank.clear()

    def finish(self, poll, count=1):
        """Collect `count` results from each rank by the method named `poll`, and report them."""
        results = []
        for rank in self.ranks:
            wanted = len(results) + count
            while len(results) < wanted:
                new_results = getattr(rank, poll)(30)
                assert new_results, "a load or a save was never reported"
                results += new_results
        for result in results:
            self.prefixes.report(result)
        return results

    def save(self, tokens, hand_off=False, **inputs):
        """Compute and save a prompt. Return each rank's result, or none if no save was made."""
        self.find(tokens, **inputs)
        save = self.prefixes.save("r", self.compute(tokens), len(tokens), hand_off=hand_off)
        if not save:
            return []
        self.start(saves=[save])
        results = self.finish("poll_saves")
        assert [ended for ended, _ in self.prefixes.ended()] == [save]
        return results

    def load(self, tokens, start=0, stop=None, **inputs):
        """Load a prompt. Return the tokens that were found, or the message if the load failed."""
        found, failure = self._load(tokens, start, stop, inputs)
        return failure.message if failure else found

    def failed_load(self, tokens):
        """Load a prompt that must fail to load, and return the Failure."""
        _, failure = self._load(tokens, 0, None, {})
        assert failure, "the load succeeded"
        return failure

    def _load(self, tokens, start, stop, inputs):
        found = self.find(tokens, **inputs)
        blocks = self._shuffled_blocks()
        expected = self.memory_with(blocks, tokens[: stop or found], start)
        self.start(loads=[kvconn.Load("r", self.prefixes.grant("r"), blocks, start, stop)])
        for result in self.finish("poll"):
            if result.failure:
                return found, result.failure
        self.assert_memory(expected)
        return found, None

    def _shuffled_blocks(self):
        count = self._geometries[0].blocks
        return self._random.sample(range(count), count)

    def assert_memory(self, expected):
        for raw, wanted in zip(self.raws, expected, strict=True):
            assert torch.equal(raw.cpu(), wanted)

    def memory_with(self, blocks, tokens, start=0, base=None):
        """Return a copy of each rank's memory, or of `base`, with the KV of `tokens` written in."""
        copies = [raw.cpu().clone() for raw in base or self.raws]
        if tokens:
            for geometry, raw in zip(self._geometries, copies, strict=True):
                write_truth(geometry.over(raw), blocks, tokens, start)
        return copies


def entry_files(root):
    """Return a folder's entries with the oldest first, which puts a prompt's tail first."""
    files = (file for file in (root / "kvconn-store").glob("kvconn-*") if not file.suffix)
    access_times = {}
    for file in files:
        with suppress(FileNotFoundError):  # An engine may be evicting or sweeping meanwhile.
            access_times[file] = file.stat().st_mtime_ns
    return sorted(access_times, key=access_times.get)


def contents(root):
    """Return the bytes of each entry in a folder, by its name."""
    return {file.name: file.read_bytes() for file in entry_files(root)}


def key_in_name(name):
    """Return the key of the entry that has this name, following docs/format.md."""
    return bytes.fromhex(name.removeprefix("kvconn-")[:64])


def flip(file, offset):
    """Flip one bit of a file without truncating it, since an engine may have it mapped."""
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    with file.open("r+b") as stream:
        stream.write(data)


def with_codec(file, codec):
    """Give an entry another codec number and a header that still passes its check."""
    data = bytearray(file.read_bytes())
    struct.pack_into("<H", data, CODEC_OFFSET, codec)
    struct.pack_into("<I", data, CRC_OFFSET, zlib.crc32(data[:CRC_OFFSET]))
    file.write_bytes(data)


def documented_checksum(data):
    """Compute an entry's checksum from the formula in docs/format.md."""

    def k(n):
        x = (n + 1) * 0x9E3779B97F4A7C15 % 2**64
        x = (x ^ x >> 32) * 0xD6E8FEB86659FD93 % 2**64
        return (x ^ x >> 32) | 1

    words = struct.unpack(f"<{len(data) // 4}I", data)
    return sum(word * k(i % 1024) * k(1024 + i // 1024) for i, word in enumerate(words)) % 2**64


@contextmanager
def small_disk(folder, size):
    """Mount a tmpfs of `size` on `folder`, or skip the test if that is not allowed."""
    folder.mkdir(exist_ok=True)
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size}", "none", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]
