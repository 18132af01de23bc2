"""A pinned folder: entries are links to files that stay, and the CPU copies no KV."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import kvconn
from kvconn import cli
from kvconn.store.backends.file import FileStore
from kvconn.store.backends.file.pinned import PinnedFiles
from tests.helpers.store.engines import KV, MLA, entry_files, flip, prompt, small_disk, tp, warnings

SLOT = 7 * 4096  # a header, and 256 tokens of 96 bytes
FILES = (1 << 20) // SLOT


@pytest.fixture
def root():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def plain(start, root):
    return partial(start, store=f"file://{root}", store_size="1MiB", ring_size="128KiB")


@pytest.fixture
def pinned(plain, device):
    return partial(plain, device=device, store_pin=True)


@pytest.fixture
def no_copies(monkeypatch):
    for name in "get", "put":
        monkeypatch.setattr(FileStore, name, lambda *_: 1 / 0)


def inodes(root):
    return {file.stat().st_ino for file in root.rglob("kvconn-*") if file.is_file()}


def test_ranks_and_restarts_reuse_the_same_files(pinned, root, no_copies):
    writer, reader = pinned(*tp(KV, 2)), pinned(replace(KV, block_size=24))
    files = inodes(root)
    assert len(files) == FILES and not entry_files(root)
    for seed in range(12):  # several times what fits
        tokens = prompt(600, seed)
        assert not any(result.error for result in writer.save(tokens))
        assert reader.load(tokens, 37) == 592
        writer, reader = reader, writer
    assert inodes(root) == files and len(entry_files(root)) >= FILES - 8
    assert writer.find(prompt(600, 0)) == 0
    writer.close(), reader.close()
    assert pinned(KV).load(tokens) == 592 and inodes(root) == files


def test_pinned_and_plain_engines_share_entries_and_one_limit(pinned, plain, root):
    engines = pinned(KV), plain(KV)
    for seed in range(12):
        engines[seed % 2].save(tokens := prompt(300 + seed % 3 * 256, seed))
        assert engines[1 - seed % 2].load(tokens) == len(tokens) - 12
        assert sum(file.stat().st_size for file in entry_files(root)) <= 1 << 20
    assert cli.main(["store", "verify", f"file://{root}"]) == 0


def test_a_pinned_save_evicts_no_more_than_it_needs(pinned, plain, root):
    engine, other = pinned(KV), plain(KV)
    for seed in range(4):
        engine.save(prompt(768, seed))
    for seed in range(40):
        other.save(prompt(128, seed))
    before = sum(file.stat().st_size for file in entry_files(root))
    assert not engine.save(prompt(256, "last"))[0].error
    assert sum(file.stat().st_size for file in entry_files(root)) >= before - 4 * SLOT


def test_engines_that_evict_each_other_never_load_wrong_bytes(pinned, root, caplog):
    engines = [pinned(replace(KV, blocks=32)) for _ in range(5)]

    def work(engine):
        outcomes = []
        for seed in range(5):
            engine.save(tokens := prompt(512, f"{id(engine)} {seed}"))
            outcomes.append(engine.load(tokens))
        return outcomes

    with ThreadPoolExecutor(5) as threads:
        outcomes = [outcome for some in threads.map(work, engines) for outcome in some]
    assert 512 in outcomes and "damaged" not in caplog.text
    assert cli.main(["store", "verify", f"file://{root}"]) == 0


def test_a_file_that_is_reused_under_a_load_is_an_eviction(pinned, monkeypatch):
    reader, writer, tokens, locate = pinned(KV), pinned(KV), prompt(256), PinnedFiles.locate
    writer.save(tokens)

    def overtaken(*args):
        place = locate(*args)
        monkeypatch.undo()
        for seed in 1, 2, 3:
            writer.save(prompt(1280, seed))
        return place

    monkeypatch.setattr(PinnedFiles, "locate", overtaken)
    assert "evicted" in reader.load(tokens)


@pytest.mark.parametrize("harm", [lambda file: flip(file, 999), lambda file: os.truncate(file, 99)])
def test_damage_is_found_and_replaced(pinned, root, harm):
    engine, tokens = pinned(KV), prompt(512)
    engine.save(tokens)
    harm(entry_files(root)[0])
    assert "damaged" in engine.load(tokens)
    assert engine.load(tokens) == 256
    engine.save(tokens)
    assert engine.load(tokens) == 512


def test_clear_frees_the_memory_once_no_engine_has_it(pinned, root, no_copies, monkeypatch):
    monkeypatch.setattr("kvconn.store.backends.file.pinned.SCAN_SECONDS", 0)
    engine, clear = pinned(KV), ["store", "clear", f"file://{root}"]
    for seed in range(3):
        engine.save(prompt(1280, seed))
    assert cli.main(clear) == 0 and len(inodes(root)) == FILES
    engine.save(tokens := prompt(1280))
    assert engine.load(tokens) == 1280
    engine.close()
    (note := next(root.glob("*/pool-*")) / "note").touch()
    assert cli.main(clear) == 0 and not inodes(root) and note.exists()


def test_an_engine_outlives_the_removal_of_its_folder(pinned, root):
    engine, tokens = pinned(KV), prompt(512)
    engine.save(tokens)
    shutil.rmtree(root / "kvconn-store")
    assert engine.find(tokens) == 0
    assert not engine.save(tokens)[0].error and engine.load(tokens) == 512


def test_a_folder_is_pinned_for_one_model_at_a_time(pinned, root):
    first = pinned(KV)
    first.save(prompt(256))
    with pytest.raises(ValueError, match="another model has pinned this folder"):
        pinned(MLA)
    assert len(list(root.glob("*/pool-*"))) == 1
    first.close()
    pinned(MLA)
    assert len(list(root.glob("*/pool-*"))) == 1 and len(entry_files(root)) == 4


def test_what_cannot_be_pinned_is_named(pinned, tmp_path):
    with small_disk(tmp_path / "small", "512k") as disk:
        with pytest.raises(ValueError, match="needs 1,032,192 more bytes, and 524,288 are free"):
            pinned(KV, store=f"file://{disk}")
        assert shutil.disk_usage(disk).used == 0
    pytest.importorskip("redis")
    with pytest.raises(ValueError, match="only a folder on tmpfs"):
        pinned(KV, store="redis://127.0.0.1:1", store_size=None)


@pytest.mark.gpu
def test_a_gpu_pins_by_default_and_warns_if_it_cannot(plain, root, caplog):
    plain(KV, device="cuda")
    assert len(inodes(root)) == FILES
    other = plain(MLA, device="cuda")
    (warning,) = warnings(caplog)
    assert "the CPU copies KV" in warning and "another model" in warning
    other.save(prompt(256))
    assert other.load(prompt(256)) == 256


def test_a_cpu_does_not_pin_by_default(root):
    kvconn.Connector(KV.build(0)[0], store=f"file://{root}").close()
    assert not inodes(root)
