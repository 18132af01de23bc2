"""Every later release must open the sample store-format-1. Never write it anew."""

import hashlib
import json
import random
import shutil
import struct
import zlib

import msgpack
import pytest

from kvconn import cli
from kvconn.store import entry
from tests.helpers import SAMPLES
from tests.helpers.caches import Geometry
from tests.helpers.store.engines import contents, documented_checksum, truth

FIXTURE = SAMPLES / "store-format-1"
SAVED = {"model": {"weights": "fixture", "dtype": "bfloat16"}, "store_namespace": "näme"}
TOKENS = [7 * i for i in range(291)]
INPUTS = {"context": b"salt", "marks": [(260, b"image")]}
KV = Geometry(heads=2, widths=(4, 2), layers=("b", "a"), blocks=20, scales=(0.5, 2.0))
MLA = Geometry("mla", heads=1, widths=(8, 2), layers=("b", "a"), blocks=20)


def write_fixture(start):
    start(KV, **SAVED).save(TOKENS, **INPUTS)
    start(MLA, **SAVED).save(TOKENS, hand_off=True, **INPUTS)


def test_the_fixture_opens_whole(start, device, tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    assert cli.main(["store", "verify", f"file://{tmp_path}"]) == 0
    assert start(KV, device=device, **SAVED).load(TOKENS, **INPUTS) == 288
    assert start(MLA, device=device, **SAVED).load(TOKENS, **INPUTS) == 291


def test_this_release_writes_the_same_bytes(start, tmp_path):
    write_fixture(start)
    assert contents(tmp_path) == contents(FIXTURE) and len(contents(FIXTURE)) == 6


def sha(*pieces):
    return hashlib.sha256(b"".join(pieces)).digest()


def test_docs_format_md_is_enough_to_write_an_entry():
    model = sha(msgpack.packb(sorted(SAVED["model"].items())))
    link = sha(b"kvconn store 1", *map(sha, [model, "näme".encode(), b"", b"salt"]))
    link = sha(link, struct.pack("<I256i", 256, *TOKENS[:256]))
    link = sha(link, struct.pack("<I32iI", 32, *TOKENS[256:288], 260), sha(b"image"))
    layers = [[name, "kv", "bfloat16", [0.5, 2.0], [8, 4]] for name in "ab"]
    key = sha(link, sha(json.dumps([2, 1, layers]).encode()))
    rows = [truth(TOKENS, name, 1, 12).numpy() for name in "ab"]
    kv = b"".join(layer[token].tobytes() for token in range(256, 288) for layer in rows)
    fields = b"KVCONN\r\n", 1, 0, 32, key, len(kv), len(kv), documented_checksum(kv)
    header = struct.pack("<8sHHI32sQQQ52x", *fields)
    expected = header + struct.pack("<I", zlib.crc32(header)) + kv
    assert contents(FIXTURE)[f"kvconn-{key.hex()}{zlib.crc32(key):08x}"] == expected


def test_no_change_to_an_entry_goes_unnoticed():
    rng = random.Random(0)
    name, data = min(contents(FIXTURE).items(), key=lambda item: len(item[1]))
    key = bytes.fromhex(name[7:71])
    entry.verify(memoryview(data), len(data), key)
    for position in range(len(data)):
        changed = bytearray(data)
        changed[position] ^= 1 << rng.randrange(8)
        for damaged in changed, data[:position]:
            with pytest.raises(entry.Damaged):
                entry.verify(memoryview(damaged), len(damaged), key)
