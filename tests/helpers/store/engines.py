"""An engine on the public API, with all its ranks in this process, and places for it to store."""

import hashlib
import random
import struct
import subprocess
import zlib
from contextlib import ExitStack, contextmanager

import pytest
import torch

import kvconn
from tests.helpers.caches import Geometry, cells
from tests.helpers.peers import MODEL
from tests.helpers.transports import sharded


def truth(tokens, name, head, width):
    """The bytes [token, width] that a model would compute: each depends on all tokens before."""
    state, rows = hashlib.shake_128(f"{name} {head}".encode()), []
    for token in tokens:
        state.update(b" %d" % token)
        rows.append(state.digest(width))
    return torch.frombuffer(bytearray(b"".join(rows)), dtype=torch.uint8).view(len(tokens), width)


def write_truth(cache, blocks, tokens, start=0):
    for name, layer in cache.layers.items():
        widths = [tensor.shape[3] * tensor.element_size() for tensor in layer.tensors]
        heads = range(layer.first_head, layer.first_head + layer.tensors[0].shape[1])
        rows = torch.stack([truth(tokens, name, head, sum(widths)) for head in heads], 1)
        for position in range(start, len(tokens)):
            fields = rows[position].split(widths, 1)
            for cell, field in zip(cells(cache, name, blocks, position), fields, strict=True):
                cell.copy_(field)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(50000), k=length)


class Engine(ExitStack):
    """Its memory starts out random, and is compared whole after every load."""

    def __init__(self, geometries, device="cpu", model=MODEL, **options):
        super().__init__()
        self.geometries, self._random = geometries, random.Random(1)
        built = [geometry.build(seed, device) for seed, geometry in enumerate(geometries)]
        self.raws = [raw for _, raw in built]
        self.ranks = [self.enter_context(kvconn.Connector(c, **options)) for c, _ in built]
        endpoints = [rank.endpoint for rank in self.ranks]
        self.prefixes = self.enter_context(kvconn.Prefixes(model, endpoints, **options))

    def find(self, tokens, **inputs):
        self.prefixes.look_up("r", tokens, **inputs)
        return self.prefixes.grant("r").tokens

    def compute(self, tokens):
        """The blocks that now hold the prompt's KV."""
        blocks = self._blocks()
        for raw, expected in zip(self.raws, self._after(blocks, tokens, 0), strict=True):
            raw.copy_(expected)
        return blocks

    def start(self, **step):
        for rank in self.ranks:
            rank.bind(kvconn.Step(**step))
            rank.start_loads()
            rank.start_saves()
            rank.clear()

    def finish(self, poll, count=1):
        results = []
        for rank in self.ranks:
            wanted = len(results) + count
            while len(results) < wanted:
                new = getattr(rank, poll)(30)
                assert new, "it was never reported"
                results += new
        for result in results:
            self.prefixes.report(result)
        return results

    def save(self, tokens, hand_off=False, **inputs):
        """Each rank's result, or none if there was nothing to save."""
        self.find(tokens, **inputs)
        save = self.prefixes.save("r", self.compute(tokens), len(tokens), hand_off=hand_off)
        if not save:
            return []
        self.start(saves=[save])
        results = self.finish("poll_saves")
        assert [ended for ended, _ in self.prefixes.ended()] == [save]
        return results

    def load(self, tokens, start=0, stop=None, **inputs):
        """How many tokens were found and are now exactly in place, or else the error."""
        found, blocks = self.find(tokens, **inputs), self._blocks()
        expected = self._after(blocks, tokens[: stop or found], start)
        self.start(loads=[kvconn.Load("r", self.prefixes.grant("r"), blocks, start, stop)])
        if errors := [result.error for result in self.finish("poll") if result.error]:
            return errors[0]
        assert all(torch.equal(a.cpu(), b) for a, b in zip(self.raws, expected, strict=True))
        return found

    def _blocks(self):
        return self._random.sample(range(self.geometries[0].blocks), self.geometries[0].blocks)

    def _after(self, blocks, tokens, start):
        copies = [raw.cpu().clone() for raw in self.raws]
        for geometry, raw in zip(self.geometries, copies, strict=True):
            if tokens:
                write_truth(geometry.over(raw), blocks, tokens, start)
        return copies


def entry_files(root):
    """Oldest first, which within a prompt is from its tail to its head."""
    files = (file for file in (root / "kvconn-store").glob("kvconn-*") if not file.suffix)
    return sorted(files, key=lambda file: file.stat().st_mtime_ns)


def flip(file, offset):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    with file.open("r+b") as stream:
        stream.write(data)


@contextmanager
def small_disk(folder, size):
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


def with_codec(file, codec):
    data = bytearray(file.read_bytes())
    struct.pack_into("<H", data, 10, codec)
    struct.pack_into("<I", data, 124, zlib.crc32(data[:124]))
    file.write_bytes(data)


def contents(root):
    return {file.name: file.read_bytes() for file in entry_files(root)}


def documented_checksum(data):
    def key(index):
        x = (index + 1) * 0x9E3779B97F4A7C15 % 2**64
        x = (x ^ x >> 32) * 0xD6E8FEB86659FD93 % 2**64
        return x ^ x >> 32 | 1

    words = enumerate(struct.unpack(f"<{len(data) // 4}I", data))
    return sum(word * key(i % 1024) * key(1024 + i // 1024) for i, word in words) % 2**64


KV = Geometry(heads=4, widths=(16, 8), layers=("a", "b"), blocks=80)
MLA = Geometry("mla", heads=1, widths=(64, 8), layers=("a", "b"), blocks=80)


def tp(model, size):
    return sharded(model, size, [model.layers])
