"""The store's format. Every later release must open the samples, plain and sealed.

Never write a sample anew: it stands for the stores that users already have.
"""

import hashlib
import hmac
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
from tests.helpers.store.engines import contents, documented_checksum, key_in_name, truth
from tests.helpers.store.needs import need_cryptography
from tests.helpers.store.sealing import SECRET, sealing, with_field

SAMPLE = SAMPLES / "store-format-1"
# It has the same entries, sealed with SECRET. Those of MLA expire at the start of the year 2200.
SEALED_SAMPLE = SAMPLES / "store-format-2-sealed"
YEAR_2200 = 7_258_118_400 * 10**9
WRITER = {"model": {"weights": "fixture", "dtype": "bfloat16"}, "store_namespace": "näme"}
TOKENS = [7 * i for i in range(291)]
INPUTS = {"context": b"salt", "marks": [(260, b"image")]}
KV = Geometry(heads=2, widths=(4, 2), layers=("b", "a"), blocks=20, scales=(0.5, 2.0))
MLA = Geometry("mla", heads=1, widths=(8, 2), layers=("b", "a"), blocks=20)


def test_the_sample_opens_whole(start, device, tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    assert cli.main(["store", "verify", f"file://{tmp_path}"]) == 0
    assert start(KV, device=device, **WRITER).load(TOKENS, **INPUTS) == 288
    assert start(MLA, device=device, **WRITER).load(TOKENS, **INPUTS) == 291


def test_this_release_writes_the_same_bytes(start, tmp_path):
    start(KV, **WRITER).save(TOKENS, **INPUTS)
    start(MLA, **WRITER).save(TOKENS, hand_off=True, **INPUTS)
    assert contents(tmp_path) == contents(SAMPLE)
    assert len(contents(SAMPLE)) == 6


def sha(*fields):
    return hashlib.sha256(b"".join(fields)).digest()


def test_docs_format_md_is_enough_to_write_an_entry():
    model = sha(msgpack.packb(sorted(WRITER["model"].items())))
    root = sha(b"kvconn store 1", sha(model), sha("näme".encode()), sha(b""), sha(b"salt"))
    first_chunk = sha(root, struct.pack("<I256i", 256, *TOKENS[:256]))
    second_chunk = sha(first_chunk, struct.pack("<I32iI", 32, *TOKENS[256:288], 260), sha(b"image"))
    layers = [[name, "kv", "bfloat16", [0.5, 2.0], [8, 4]] for name in "ab"]
    shard = sha(json.dumps([2, 1, layers]).encode())
    key = sha(second_chunk, shard)

    rows = [truth(TOKENS, name, 1, 12).numpy() for name in "ab"]
    kv = b"".join(layer[token].tobytes() for token in range(256, 288) for layer in rows)
    fields = b"KVCONN\r\n", 1, 0, 32, key, len(kv), len(kv), documented_checksum(kv)
    header = struct.pack("<8sHHI32sQQQ52x", *fields)
    expected = header + struct.pack("<I", zlib.crc32(header)) + kv
    assert contents(SAMPLE)[f"kvconn-{key.hex()}{zlib.crc32(key):08x}"] == expected


def test_no_change_to_an_entry_goes_unnoticed():
    rng = random.Random(0)
    name, data = min(contents(SAMPLE).items(), key=lambda item: len(item[1]))
    key = key_in_name(name)
    entry.verify(memoryview(data), len(data), key)
    for position in range(len(data)):
        changed = bytearray(data)
        changed[position] ^= 1 << rng.randrange(8)
        for damaged in changed, data[:position]:
            with pytest.raises(entry.Damaged):
                entry.verify(memoryview(damaged), len(damaged), key)


def test_the_sealed_sample_opens_whole(start, device, tmp_path):
    shutil.copytree(SEALED_SAMPLE, tmp_path, dirs_exist_ok=True)
    options = WRITER | sealing(tmp_path)
    assert start(KV, device=device, **options).load(TOKENS, **INPUTS) == 288
    assert start(MLA, device=device, **options).load(TOKENS, **INPUTS) == 291


def mac(key, *fields):
    return hmac.digest(key, b"".join(fields), "sha256")


def expand(key, info, length):
    """Compute HKDF-Expand of up to 64 bytes, as RFC 5869 defines it."""
    first = mac(key, info, b"\x01")
    return (first + mac(key, first, info, b"\x02"))[:length]


def documented_sealed_key(key):
    master = mac(b"kvconn sealed entries 1", SECRET)
    start = mac(expand(master, b"names", 32), key)[:24]
    return start + mac(expand(master, b"prefixes", 32), key[:8], start)[:8]


def documented_sealed_entry(stored_key, plain, salt):
    need_cryptography()
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    master = mac(b"kvconn sealed entries 1", SECRET)
    derived = expand(expand(master, b"entries", 32), salt, 48)
    fields = b"KVCONN\r\n", 2, stored_key, len(plain), derived[32:], plain[72:80], salt
    header = struct.pack("<8sH6x32sQ16s8s32s12x", *fields)
    header += struct.pack("<I", zlib.crc32(header))
    return header + AESGCM(derived[:32]).encrypt(bytes(12), plain, header)


def test_docs_format_md_is_enough_to_seal_an_entry():
    sample = {key_in_name(name): data for name, data in contents(SEALED_SAMPLE).items()}
    expiry_times = []
    for name, plain in contents(SAMPLE).items():
        stored_key = documented_sealed_key(key_in_name(name))
        sealed = sample.pop(stored_key)
        expiry_times += struct.unpack_from("<Q", sealed, 72)
        with_expiry = with_field(plain, 72, sealed[72:80])
        assert documented_sealed_entry(stored_key, with_expiry, salt=sealed[80:112]) == sealed
    assert not sample
    assert sorted(expiry_times) == [0] * 4 + [YEAR_2200] * 2
