"""Compressed entries. Every later release must open the sample store-format-1-compressed.

Never write that sample anew: it stands for the stores that users already have.
"""

import logging
import random
import shutil
import struct
import tempfile
import zlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from kvconn import cli
from kvconn.config.options import Options
from kvconn.copy.codec import cuda, host
from kvconn.errors import Cause
from kvconn.store import entry
from kvconn.store.backends import open_store
from tests.helpers import SAMPLES
from tests.helpers.caches import Geometry
from tests.helpers.exponents import documented_decode, tame
from tests.helpers.store import engines
from tests.helpers.store.engines import (
    CODEC_OFFSET,
    CRC_OFFSET,
    STORE_KINDS,
    contents,
    documented_checksum,
    entry_files,
    flip,
    key_in_name,
    prompt,
    truth,
)
from tests.helpers.store.places import place

SHAPE = Geometry(heads=2, widths=(48, 24), blocks=48)
TOKENS = prompt(608)
KV_BYTES = 608 * 3 * 2 * 144  # Tokens, layers, heads, and the bytes of a head.

SAMPLE = SAMPLES / "store-format-1-compressed"
SAMPLE_SHAPE = Geometry(heads=1, widths=(10, 8), layers=("a", "b"), blocks=20)
SAMPLE_TOKENS = [7 * i for i in range(272)]


@pytest.fixture(autouse=True)
def compressible_kv(monkeypatch):
    """Make the engines compute KV with few exponents, as a model does. Random KV never shrinks."""
    monkeypatch.setattr(engines, "truth", lambda *args: tame(truth(*args)))


def codecs(root):
    return {file.read_bytes()[CODEC_OFFSET] for file in entry_files(root)}


def verify(url):
    """Return the exit status of `kvconn store verify`."""
    return cli.main(["store", "verify", url])


@pytest.mark.parametrize("kind", STORE_KINDS)
def test_every_store_holds_less_and_any_reader_loads_it(kind, start, device, tmp_path):
    with (
        place(kind, tmp_path) as (options, _),
        start(SHAPE, device=device, compress=True, **options) as writer,
    ):
        (result,) = writer.save(TOKENS)
        assert result.error is None
        assert result.nbytes == KV_BYTES
        with closing(open_store(Options.parse(options))) as store:
            stored_bytes = sum(size for _, size in store.entries())
        assert 0.6 * KV_BYTES < stored_bytes < 0.8 * KV_BYTES
        other = replace(SHAPE, form="separate", block_size=24)
        for reader_device in {"cpu", device}:
            with start(other, device=reader_device, compress=False, **options) as reader:
                assert reader.load(TOKENS) == 608
                assert reader.load(TOKENS, 100, 300) == 608
        assert verify(options["store"]) == 0


def test_auto_is_on_for_a_gpu_and_says_so(start, device, tmp_path, caplog):
    caplog.set_level(logging.INFO, "kvconn")
    start(SHAPE, device=device, store_pin=False).save(TOKENS)
    on_gpu = device == "cuda"
    assert codecs(tmp_path) == {entry.EXPONENTS if on_gpu else entry.RAW}
    assert caplog.text.count("new entries are") == 1
    assert ("new entries are compressed" in caplog.text) == on_gpu


@pytest.mark.parametrize(("compress", "codec"), [("auto", entry.RAW), (True, entry.EXPONENTS)])
def test_a_pinned_folder_compresses_only_if_told_and_reads_both(start, device, compress, codec):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root:
        options = {"store": f"file://{root}", "store_size": "4MiB", "device": device}
        start(SHAPE, store_pin=True, compress=compress, **options).save(TOKENS)
        assert codecs(Path(root)) == {codec}
        start(SHAPE, store_pin=False, compress=True, **options).save(prompt(300, 1))
        pinned = start(SHAPE, store_pin=True, **options)
        unpinned = start(SHAPE, store_pin=False, **options)
        assert pinned.load(TOKENS) == unpinned.load(TOKENS) == 608
        assert pinned.load(prompt(300, 1)) == 288
        assert verify(options["store"]) == 0


def test_raw_and_compressed_entries_make_one_prompt(start, device, tmp_path):
    options = {"device": device, "store_pin": False, "ring_size": "8MiB"}
    start(SHAPE, compress=False, **options).save(TOKENS[:256])
    start(SHAPE, compress=True, **options).save(TOKENS)
    assert codecs(tmp_path) == {entry.RAW, entry.EXPONENTS}
    assert start(SHAPE, **options).load(TOKENS) == 608


def test_kv_that_does_not_shrink_is_raw_and_seldom_tried(start, device, tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "truth", truth)
    codec_class = cuda.CudaCodec if device == "cuda" else host.HostCodec
    real_gather = codec_class.gather
    tries = 0

    def counting_gather(*args):
        nonlocal tries
        tries += 1
        return real_gather(*args)

    monkeypatch.setattr(codec_class, "gather", counting_gather)
    engine = start(SHAPE, device=device, compress=True, store_pin=False)
    for seed in range(10):
        engine.save(prompt(64, seed))
    assert tries == 3
    assert codecs(tmp_path) == {entry.RAW}
    assert engine.load(prompt(64)) == 64


@pytest.mark.parametrize("offset", [128, 5000, 128 + 32 + 13 * 5632 + 9, -1, None])
def test_a_damaged_entry_is_a_miss_and_is_deleted(start, device, tmp_path, offset):
    engine = start(SHAPE, device=device, compress=True, store_pin=False)
    engine.save(TOKENS)
    file = entry_files(tmp_path)[2]  # It belongs to the second chunk.
    if offset is None:
        file.write_bytes(file.read_bytes()[:-1])
    else:
        flip(file, offset)
    assert verify(f"file://{tmp_path}") == 1
    failure = engine.failed_load(TOKENS)
    assert "damaged" in failure.message
    assert failure.cause == Cause.DAMAGED
    assert not file.exists()
    assert engine.load(TOKENS) == 256


def test_the_sample_opens_whole(start, device, tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    assert codecs(tmp_path) == {entry.RAW, entry.EXPONENTS}
    assert verify(f"file://{tmp_path}") == 0
    assert start(SAMPLE_SHAPE, device=device, store_pin=False).load(SAMPLE_TOKENS) == 272


def test_this_release_writes_the_same_bytes(start, device, tmp_path):
    start(SAMPLE_SHAPE, device=device, compress=True, store_pin=False).save(SAMPLE_TOKENS)
    assert contents(tmp_path) == contents(SAMPLE)


def compressed_sample():
    """Return the key and the bytes of the sample's one compressed entry."""
    entries = contents(SAMPLE)
    (name,) = [name for name, data in entries.items() if data[CODEC_OFFSET] != entry.RAW]
    return key_in_name(name), entries[name]


def test_docs_format_md_is_enough_to_read_an_entry():
    _, data = compressed_sample()
    size, stored_size, checksum = struct.unpack_from("<QQQ", data, 48)
    kv = documented_decode(data[128:], size)
    rows = [tame(truth(SAMPLE_TOKENS, name, 0, 36)).numpy() for name in "ab"]
    assert kv == b"".join(layer[token].tobytes() for token in range(256) for layer in rows)
    assert stored_size == len(data) - 128
    assert checksum == documented_checksum(kv)


def test_no_change_to_an_entry_changes_its_kv_unnoticed():
    key, data = compressed_sample()
    rng = random.Random(0)
    unnoticed = 0
    kv = entry.verify(memoryview(data), len(data), key).tobytes()
    for position in {*range(200), *range(0, len(data), 17), *range(len(data) - 900, len(data))}:
        with pytest.raises(entry.Damaged):
            entry.verify(memoryview(data[:position]), position, key)
        changed = bytearray(data)
        changed[position] ^= 1 << rng.randrange(8)
        try:
            assert entry.verify(memoryview(changed), len(changed), key).tobytes() == kv
            unnoticed += 1
        except entry.Damaged:
            pass
    # Only padding can change: ten bytes after the table, and half a byte for each tile.
    assert unnoticed <= 12


@pytest.mark.parametrize(
    "sizes", [(1 << 60, 9000), (1 << 63, 1 << 62), (9000, 9000), (100, 50), (9000, 9001), (0, 0)]
)
def test_sizes_that_no_stream_can_have_are_refused(sizes):
    key, data = compressed_sample()
    fields = data[:48] + struct.pack("<QQ", *sizes) + data[64:CRC_OFFSET]
    forged = fields + struct.pack("<I", zlib.crc32(fields)) + data[128:]
    with pytest.raises(entry.Damaged, match="wrong length"):
        entry.read_header(memoryview(forged), len(forged), key)
