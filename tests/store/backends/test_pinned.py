"""A pinned folder, in which entries are links to a pool of files and the CPU copies no KV."""

import errno
import fcntl
import itertools
import os
import shutil
import tempfile
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import kvconn
from kvconn import cli
from kvconn.copy.host import HostBounceBuffer
from kvconn.store.backends.file import FileStore
from kvconn.store.backends.file.pinned import PinnedFiles
from kvconn.store.pinning import MAX_BATCHES_AHEAD
from tests.helpers.store.engines import KV, MLA, entry_files, flip, prompt, small_disk, tp, warnings
from tests.helpers.store.needs import need_redis_library

STORE_BYTES = 1 << 20
FILE_BYTES = 7 * 4096  # The pages for a header and 256 tokens of 96 bytes.
FILE_COUNT = STORE_BYTES // FILE_BYTES


@pytest.fixture
def root():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def plain(start, root):
    """Return a function that makes an engine with its store in `root`."""
    return partial(start, store=f"file://{root}", store_size="1MiB", ring_size="128KiB")


@pytest.fixture
def pinned(plain, device):
    """Return a function that makes an engine that pins the same store."""
    return partial(plain, device=device, store_pin=True)


@pytest.fixture
def no_copies(monkeypatch):
    """Make every load or save fail that would copy an entry through the CPU."""

    def refuse(*_):
        raise AssertionError("an entry was copied through the CPU")

    monkeypatch.setattr(FileStore, "get", refuse)
    monkeypatch.setattr(FileStore, "put", refuse)


def inodes(root):
    return {file.stat().st_ino for file in root.rglob("kvconn-*") if file.is_file()}


def stored_bytes(root):
    return sum(file.stat().st_size for file in entry_files(root))


def pool_folders(root):
    return list(root.glob("*/pool-*"))


def run_command(action, root):
    return cli.main(["store", action, f"file://{root}"])


@pytest.mark.slow
def test_ranks_and_restarts_reuse_the_same_files(pinned, root, no_copies):
    engines = [pinned(*tp(KV, 2)), pinned(replace(KV, block_size=24))]
    files = inodes(root)
    assert len(files) == FILE_COUNT
    assert not entry_files(root)

    for seed in range(12):  # This is several times what fits.
        writer = engines[seed % 2]
        reader = engines[1 - seed % 2]
        tokens = prompt(600, seed)
        assert not any(result.error for result in writer.save(tokens))
        assert reader.load(tokens, 37) == 592
    assert inodes(root) == files
    assert len(entry_files(root)) >= FILE_COUNT - 8
    assert engines[0].find(prompt(600, 0)) == 0

    for engine in engines:
        engine.close()
    assert pinned(KV).load(tokens) == 592
    assert inodes(root) == files


@pytest.mark.slow
def test_pinned_and_plain_engines_share_entries_and_one_limit(pinned, plain, root):
    engines = [pinned(KV), plain(KV)]
    for seed in range(12):
        writer = engines[seed % 2]
        reader = engines[1 - seed % 2]
        tokens = prompt(300 + seed % 3 * 256, seed)
        writer.save(tokens)
        assert reader.load(tokens) == len(tokens) - 12
        assert stored_bytes(root) <= STORE_BYTES
    assert run_command("verify", root) == 0


@pytest.mark.slow
def test_a_pinned_save_evicts_no_more_than_it_needs(pinned, plain, root):
    engine = pinned(KV)
    other = plain(KV)
    for seed in range(4):
        engine.save(prompt(768, seed))
    for seed in range(40):
        other.save(prompt(128, seed))
    before = stored_bytes(root)
    (result,) = engine.save(prompt(256, "last"))
    assert not result.error
    assert stored_bytes(root) >= before - 4 * FILE_BYTES


@pytest.mark.slow
def test_engines_that_evict_each_other_never_load_wrong_bytes(pinned, root, caplog):
    engines = [pinned(replace(KV, blocks=32)) for _ in range(5)]
    outcomes = []

    def save_and_load(engine):
        for seed in range(5):
            tokens = prompt(512, f"{id(engine)} {seed}")
            engine.save(tokens)
            outcomes.append(engine.load(tokens))  # `load` compares every byte.

    with ThreadPoolExecutor(5) as threads:
        list(threads.map(save_and_load, engines))
    assert 512 in outcomes
    assert "damaged" not in caplog.text
    assert run_command("verify", root) == 0


def test_a_save_evicts_if_another_writer_has_reserved_the_free_files(pinned, root, no_copies):
    engine = pinned(KV)
    for seed in range(7):  # This fills 28 of the 36 files, so the store does not count as full.
        engine.save(prompt(256, seed))
    with ExitStack() as stack:
        for file in pool_folders(root)[0].iterdir():
            if file.stat().st_nlink == 1:
                fcntl.flock(stack.enter_context(file.open()), fcntl.LOCK_EX)
        (result,) = engine.save(prompt(256, "last"))
    assert result.error is None
    assert engine.load(prompt(256, "last")) == 256


@pytest.fixture
def late_copies(monkeypatch):
    """Have a CPU gather only when it is waited for, as a GPU may. List the copies in flight."""
    in_flight = []
    real_gather = HostBounceBuffer.gather

    def gather(*args):
        in_flight.append(args)

        def wait():
            return real_gather(*in_flight.pop(0))()

        return wait

    monkeypatch.setattr(HostBounceBuffer, "gather", gather)
    return in_flight


def test_a_save_stays_ahead_of_the_device(plain, root, late_copies, no_copies, monkeypatch):
    engine = plain(KV, store_pin=True)
    copies_at_commit = []
    real_commit = PinnedFiles.commit

    def commit(*args):
        copies_at_commit.append(len(late_copies))
        real_commit(*args)

    monkeypatch.setattr(PinnedFiles, "commit", commit)
    for seed in range(3):  # The later ones have to evict.
        (result,) = engine.save(prompt(1280, seed))
        assert result.error is None
        assert engine.load(prompt(1280, seed)) == 1280
    assert max(copies_at_commit) == MAX_BATCHES_AHEAD - 1


@pytest.mark.parametrize("failing", [(PinnedFiles, "commit"), (HostBounceBuffer, "gather")])
def test_a_failed_save_leaves_no_copy_in_flight_and_no_file_reserved(
    plain, root, late_copies, monkeypatch, failing
):
    engine = plain(KV, store_pin=True)
    real_method = getattr(*failing)
    calls = itertools.count()

    def fail_the_fourth_call(*args):
        if next(calls) == 3:
            raise OSError(errno.EIO, "planted")
        return real_method(*args)

    monkeypatch.setattr(*failing, fail_the_fourth_call)
    (result,) = engine.save(prompt(1280))

    assert "planted" in result.error
    assert not late_copies
    for file in pool_folders(root)[0].iterdir():
        with file.open() as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)  # This raises if it is reserved.
    assert engine.load(prompt(1280)) == 256


@pytest.fixture
def late_loads(monkeypatch):
    """Have a CPU scatter only when it is waited for. List each buffer's copies in flight."""
    queues = defaultdict(deque)
    real_scatter = HostBounceBuffer.scatter

    def finish_oldest(buffer):
        args, sums = queues[buffer].popleft()
        sums += real_scatter(buffer, *args)()

    def scatter(buffer, *args):
        sums = []
        queues[buffer].append((args, sums))

        def wait():
            while not sums:
                finish_oldest(buffer)
            return sums

        return wait

    def drain(buffer):
        while queues[buffer]:
            finish_oldest(buffer)

    monkeypatch.setattr(HostBounceBuffer, "scatter", scatter)
    monkeypatch.setattr(HostBounceBuffer, "drain", drain)
    return queues


def test_a_load_ends_with_no_copy_in_either_buffer(plain, late_loads, no_copies, monkeypatch):
    engine = plain(KV, store_pin=True)
    tokens = prompt(1280)
    engine.save(tokens)
    assert engine.load(tokens, 37) == 1280
    assert list(map(len, late_loads.values())) == [0, 0]

    real_locate = PinnedFiles.locate

    def fail_while_both_are_busy(*args):
        if all(late_loads.values()):
            raise OSError(errno.EIO, "planted")
        return real_locate(*args)

    monkeypatch.setattr(PinnedFiles, "locate", fail_while_both_are_busy)
    assert "planted" in engine.failed_load(tokens).message
    assert not any(late_loads.values())


def test_a_file_that_is_reused_under_a_load_is_an_eviction(pinned, monkeypatch):
    reader = pinned(KV)
    writer = pinned(KV)
    tokens = prompt(256)
    writer.save(tokens)
    real_locate = PinnedFiles.locate

    def locate_and_then_overwrite(*args):
        located = real_locate(*args)
        monkeypatch.undo()
        for seed in (1, 2, 3):
            writer.save(prompt(1280, seed))
        return located

    monkeypatch.setattr(PinnedFiles, "locate", locate_and_then_overwrite)
    assert "evicted" in reader.load(tokens)


@pytest.mark.parametrize(
    "damage",
    [lambda file: flip(file, 999), lambda file: os.truncate(file, 99)],
    ids=["flipped", "truncated"],
)
def test_damage_is_found_and_replaced(pinned, root, damage):
    engine = pinned(KV)
    tokens = prompt(512)
    engine.save(tokens)
    damage(entry_files(root)[0])
    assert "damaged" in engine.load(tokens)
    assert engine.load(tokens) == 256
    engine.save(tokens)
    assert engine.load(tokens) == 512


def test_clear_frees_the_memory_once_no_engine_has_it(pinned, root, no_copies):
    engine = pinned(KV)
    for seed in range(3):
        engine.save(prompt(1280, seed))
    assert run_command("clear", root) == 0
    assert len(inodes(root)) == FILE_COUNT
    tokens = prompt(1280)
    engine.save(tokens)
    assert engine.load(tokens) == 1280

    engine.close()
    other_file = pool_folders(root)[0] / "note"
    other_file.touch()
    assert run_command("clear", root) == 0
    assert not inodes(root)
    assert other_file.exists()


def test_an_engine_outlives_the_removal_of_its_folder(pinned, root):
    engine = pinned(KV)
    tokens = prompt(512)
    engine.save(tokens)
    shutil.rmtree(root / "kvconn-store")
    assert engine.find(tokens) == 0
    (result,) = engine.save(tokens)
    assert not result.error
    assert engine.load(tokens) == 512


def test_a_folder_is_pinned_for_one_model_at_a_time(pinned, root):
    first = pinned(KV)
    first.save(prompt(256))
    with pytest.raises(ValueError, match="another model has pinned this folder"):
        pinned(MLA)
    assert len(pool_folders(root)) == 1
    first.close()
    pinned(MLA)
    assert len(pool_folders(root)) == 1
    assert len(entry_files(root)) == 4


def test_a_smaller_store_size_frees_the_surplus_files(pinned, root):
    pinned(KV, store_size="2MiB").close()
    assert len(inodes(root)) > FILE_COUNT
    pinned(KV)
    assert len(inodes(root)) == FILE_COUNT


def test_a_disk_that_is_too_small_is_named_and_left_empty(pinned, tmp_path):
    with small_disk(tmp_path / "small", "512k") as disk:
        with pytest.raises(ValueError, match="needs 1,032,192 more bytes, and 524,288 are free"):
            pinned(KV, store=f"file://{disk}")
        assert shutil.disk_usage(disk).used == 0


def test_a_server_cannot_be_pinned(pinned):
    need_redis_library()
    with pytest.raises(ValueError, match="only a folder on tmpfs"):
        pinned(KV, store="redis://127.0.0.1:1", store_size=None)


@pytest.mark.gpu
def test_a_gpu_pins_by_default_and_warns_if_it_cannot(plain, root, caplog):
    plain(KV, device="cuda")
    assert len(inodes(root)) == FILE_COUNT
    other = plain(MLA, device="cuda")
    (warning,) = warnings(caplog)
    assert "the CPU copies KV" in warning
    assert "another model" in warning
    other.save(prompt(256))
    assert other.load(prompt(256)) == 256


def test_a_cpu_does_not_pin_by_default(root):
    cache, _ = KV.build(0)
    kvconn.Connector(cache, store=f"file://{root}").close()
    assert not inodes(root)
