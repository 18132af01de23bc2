"""The folder backend: its order of eviction, its size limit, and what a crash leaves behind."""

import fcntl
import os
import random
import shutil
import signal
import stat
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from kvconn.cli.child import Child
from kvconn.errors import Cause, StoreError
from kvconn.store.backends.base import name_of
from kvconn.store.backends.file import candidates
from kvconn.store.backends.file.scan import Scan
from tests.helpers.peers import until
from tests.helpers.store.contract import Client, Contract, raises_store_error, random_entries
from tests.helpers.store.engines import entry_files, small_disk

ENTRY_BYTES = 64 << 10
CAPACITY = 16  # The entries that fit into the store of the fixture `options`.
COUNTER_BYTES = 16
LONG_AGO = 1  # A lookup with this access time leaves the order of eviction as it is.


class TestContract(Contract):
    @pytest.fixture
    def place(self, tmp_path):
        return {"store": f"file://{tmp_path}/a b/#?%25"}


@pytest.fixture
def options(tmp_path):
    return {"store": f"file://{tmp_path}", "store_size": "1MiB", "timeout": 0.5}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kvconn-store"


def prompt_entries(seed, count):
    """Return the entries of one prompt, from its head to its tail."""
    return random_entries(seed, [ENTRY_BYTES] * count)


def used_bytes(root):
    return sum(file.stat().st_size for file in (root / "kvconn-store").iterdir())


def test_the_least_recently_used_goes_first_and_tails_before_heads(options):
    client = Client(**options)
    first = prompt_entries("a", 8)
    second = prompt_entries("b", 8)
    client.put(first)
    Client(**options).put(second)
    assert client.find(list(first)[:6]) == [True] * 6
    client.put(prompt_entries("c", 3))
    assert client.find(first, LONG_AGO) == [True] * 6 + [False] * 2
    assert client.find(second, LONG_AGO) == [True] * 7 + [False]


@pytest.fixture
def scans(monkeypatch):
    """Return a list that gets an item for each scan of a folder."""
    scans = []
    list_folder = Scan.list_folder

    def note_and_list(scan):
        scans.append(scan)
        return list_folder(scan)

    monkeypatch.setattr(Scan, "list_folder", note_and_list)
    return scans


@pytest.mark.parametrize(("writers", "remembered"), [(1, 100), (1, 4), (3, 100), (3, 4)])
def test_eviction_follows_the_order_of_use_and_a_lone_writer_scans_once(
    options, monkeypatch, scans, writers, remembered
):
    monkeypatch.setattr(candidates, "MANY_CANDIDATES", remembered)
    clients = [Client(**options) for _ in range(writers)]
    reader = Client(**options)
    choices = random.Random(0)
    expected = []  # The least recently used key comes first.
    for number in range(200):
        if expected and choices.random() < 0.4:
            key = choices.choice(expected)
            assert reader.find([key]) == [True]
            expected.remove(key)
        else:
            entries = prompt_entries(number, 1)
            choices.choice(clients).put(entries)
            (key,) = entries
        expected = [*expected, key][-CAPACITY:]
        assert reader.sizes().keys() == set(expected)
    assert (len(scans) == 1) == (writers == 1 and remembered > CAPACITY)


def test_a_lone_writer_finds_files_that_were_copied_in(options, folder, monkeypatch):
    monkeypatch.setattr(candidates, "RESCAN_SECONDS", 0)
    client = Client(**options)
    client.put(prompt_entries("first", CAPACITY))
    for key, value in prompt_entries("copied", 8).items():
        (folder / name_of(key)).write_bytes(value)
    client.put(prompt_entries("later", 1), access_time=time.time_ns() + 10**9)
    assert len(client.sizes()) == CAPACITY


def test_a_counter_that_is_far_too_high_does_not_empty_the_store(options, folder):
    client = Client(**options)
    client.put(prompt_entries("first", CAPACITY))
    with open(folder / "tally", "r+b") as counter:
        counter.write((1 << 40).to_bytes(8, "little"))
    later = prompt_entries("later", 1)
    client.put(later)
    assert client.find(later) == [True]
    assert len(client.sizes()) == CAPACITY


def test_a_prompt_that_is_larger_than_the_store_keeps_its_head(options):
    client = Client(**options)
    entries = prompt_entries("long", 20)
    now = time.time_ns()
    with raises_store_error("raise store_size", Cause.NO_ROOM):
        for position, (key, value) in enumerate(entries.items()):
            client.put({key: value}, access_time=now - position)
    assert client.find(entries) == [True] * 16 + [False] * 4
    client.put(prompt_entries("next", 2))
    assert client.find(entries) == [True] * 14 + [False] * 6


@pytest.mark.parametrize("seed", range(4))
def test_under_any_use_the_limit_holds_and_the_store_stays_full(options, tmp_path, seed):
    rng = random.Random(seed)
    clients = [Client(**options) for _ in range(3)]
    prompts = [prompt_entries(number, rng.randrange(1, 7)) for number in range(12)]
    for step in range(150):
        client = rng.choice(clients)
        entries = rng.choice(prompts)
        now = time.time_ns()
        found = client.find(entries, now)
        assert found == sorted(found, reverse=True)  # No tail outlives its head.
        client.put(entries, access_time=now)
        assert client.find(entries, now) == [True] * len(entries)
        stored = len(entry_files(tmp_path))
        assert stored <= CAPACITY
        if step > 30:
            assert stored == CAPACITY


def test_eviction_leaves_other_files_alone(options, tmp_path, folder):
    client = Client(**options)
    client.put(prompt_entries("first", 1))
    (ours,) = entry_files(tmp_path)
    others = [
        tmp_path / ours.name,
        folder / "notes",
        folder / ("kvconn-" + "0" * 72),
        folder / (ours.name + ".bak"),
        folder / "x.part-1",
    ]
    for file in others:
        file.write_bytes(bytes(1 << 20))
        os.utime(file, (LONG_AGO, LONG_AGO))
    symlink = folder / name_of(bytes(32))
    symlink.symlink_to(others[0])

    for seed in range(5):
        Client(**options).put(prompt_entries(seed, 8))
    assert not ours.exists()
    assert len(client.sizes()) == CAPACITY
    assert all(file.exists() for file in [*others, symlink])


def remove_the_folder(folder):
    shutil.rmtree(folder)


def remove_the_entries(folder):
    for file in entry_files(folder.parent):
        file.unlink()


def remove_the_counter(folder):
    (folder / "tally").unlink()


def damage_the_counter(folder):
    (folder / "tally").write_bytes(b"\xff" * 99)


def date_the_entries_in_the_future(folder):
    for file in entry_files(folder.parent):
        os.utime(file, (4e9, 4e9))


@pytest.mark.parametrize(
    "change",
    [
        remove_the_folder,
        remove_the_entries,
        remove_the_counter,
        damage_the_counter,
        date_the_entries_in_the_future,
    ],
)
def test_it_recovers_from_outside_changes(options, tmp_path, folder, change):
    client = Client(**options)
    client.put(prompt_entries("before", CAPACITY))
    change(folder)
    entries = prompt_entries("after", CAPACITY)
    client.put(entries)
    assert all(client.find(entries))
    assert len(entry_files(tmp_path)) == CAPACITY


def test_a_frozen_writer_blocks_saves_but_not_loads(options, tmp_path, folder):
    client = Client(**options)
    old = prompt_entries("old", 1)
    new = prompt_entries("new", 1)
    client.put(old)
    with open(folder / "tally") as counter:
        fcntl.flock(counter, fcntl.LOCK_EX)
        with raises_store_error("may be frozen", Cause.OTHER):
            client.put(new)
        assert client.get([*old, *new]) == [*old.values(), None]
    client.put(new)
    assert used_bytes(tmp_path) == 2 * ENTRY_BYTES + COUNTER_BYTES


def test_a_full_disk_evicts_early_and_says_so_once(tmp_path, caplog):
    with small_disk(tmp_path / "disk", "1m") as disk:
        client = Client(store=f"file://{disk}", store_size="1GiB")
        for seed in range(20):
            entries = prompt_entries(seed, 3)
            client.put(entries)
            assert client.get(entries) == list(entries.values())
        (warning,) = caplog.messages
        assert "is full" in warning

        client.delete_all()
        filler = disk / "filler"
        filler.write_bytes(bytes(shutil.disk_usage(disk).free))
        with raises_store_error("its disk is full", Cause.NO_ROOM):
            client.put(entries)
        assert used_bytes(disk) == COUNTER_BYTES
        filler.unlink()
        client.put(entries)
        assert all(client.find(entries))


@contextmanager
def as_user(uid, umask, groups=()):
    """Act as another user, whose group is that number too."""
    old_umask = os.umask(umask)
    old_groups = os.getgroups()
    os.setgroups(groups)
    os.setegid(uid)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(old_groups)
        os.umask(old_umask)


@pytest.fixture
def public_root():
    """Return a folder that every user can reach, which `tmp_path` is not."""
    if os.geteuid():
        pytest.skip("needs root, to act as two users")
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o777)
        yield Path(root)


@pytest.mark.parametrize("umask", [0o022, 0o077], ids=oct)
@pytest.mark.parametrize("old_counter", [False, True])
def test_two_users_share_a_folder(public_root, umask, old_counter):
    folder = public_root / "kvconn-store"
    folder.mkdir()
    folder.chmod(0o2777)
    options = {"store": f"file://{public_root}", "store_size": "1MiB"}
    used, unused, new = (prompt_entries(name, 8) for name in ("used", "unused", "new"))
    Client(**options)  # This imports the backend, while its files can still be read.
    with as_user(54321, umask):
        first = Client(**options)
        first.put(used)
        first.put(unused)
    if old_counter:  # The first release left it so.
        (folder / "tally").chmod(0o644)
    time.sleep(0.02)  # The kernel stamps a file by a clock that lags by up to 10 ms.
    with as_user(54322, umask):
        second = Client(**options)
        assert all(second.find(used))
        assert second.get(used) == list(used.values())
        second.put(new)
    with as_user(54321, umask):
        assert first.get(new) == list(new.values())
        assert set(first.sizes()) == {*used, *new}
        first.put(unused)


@pytest.mark.parametrize(
    ("folder_mode", "umask", "file_mode"),
    [
        (0o755, 0o077, 0o600),
        (0o750, 0o077, 0o600),
        (0o2775, 0o077, 0o660),
        (0o2775, 0o022, 0o664),
    ],
    ids=oct,
)
def test_only_those_who_may_write_to_the_folder_get_more_than_the_umask_gives(
    public_root, folder_mode, umask, file_mode
):
    folder = public_root / "kvconn-store"
    folder.mkdir()
    folder.chmod(folder_mode)
    with as_user(0, umask):
        Client(store=f"file://{public_root}").put(prompt_entries("private", 1))
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {file_mode}


@pytest.mark.parametrize("is_member", [True, False])
def test_files_are_shared_with_the_group_of_the_folder_and_no_other(public_root, is_member):
    """Without the setgid bit on the folder, a new file has the group of the user who made it."""
    user = 54321
    team = 54330
    folder = public_root / "kvconn-store"
    folder.mkdir()
    os.chown(folder, user, team)
    folder.chmod(0o775)
    client = Client(store=f"file://{public_root}")
    with as_user(user, 0o077, groups=[team] if is_member else []):
        client.put(prompt_entries("shared", 1))
    access = {(file.stat().st_gid, stat.S_IMODE(file.stat().st_mode)) for file in folder.iterdir()}
    assert access == {(team, 0o660) if is_member else (user, 0o600)}


def test_a_folder_that_kvconn_made_is_private_and_says_how_to_share_it(public_root):
    entries = prompt_entries("private", 1)
    Client(store=f"file://{public_root}").put(entries)
    with as_user(54322, 0o022), raises_store_error("the mode 2770", Cause.OTHER):
        Client(store=f"file://{public_root}").get(entries)


@pytest.fixture
def pause_listings(monkeypatch):
    """Return a function that stops each listing after some files, until its event is set."""
    real_scandir = os.scandir
    go_on = threading.Event()

    def pause_listings(count):
        @contextmanager
        def scandir(path):
            def listing():
                for number, file in enumerate(files):
                    if number == count:
                        go_on.wait(10)
                    yield file

            with real_scandir(path) as files:
                yield listing()

        monkeypatch.setattr(os, "scandir", scandir)
        return go_on

    yield pause_listings
    go_on.set()


@pytest.mark.parametrize("limit", [5000 * 4096, 1 << 30], ids=["full", "not full"])
def test_a_save_does_not_wait_for_the_scan_of_a_large_folder(
    tmp_path, folder, pause_listings, limit
):
    client = Client(store=f"file://{tmp_path}", store_size=limit)
    for key in random_entries("old", [0] * 5000):
        (folder / name_of(key)).write_bytes(b"old")
    go_on = pause_listings(4500)
    entries = prompt_entries("new", 4)
    began = time.monotonic()
    client.put(entries)
    assert time.monotonic() - began < 10  # The listing has not gone on.
    assert client.get(entries) == list(entries.values())

    go_on.set()
    until(lambda: "kvconn-scan" not in {thread.name for thread in threading.enumerate()})
    client.put(prompt_entries("after", 1))
    assert all(client.find(entries))
    on_disk = sum(max(size, 4096) for size in client.sizes().values())
    assert on_disk == min(limit, 5000 * 4096 + 5 * ENTRY_BYTES)


def test_what_others_save_during_a_scan_is_not_counted_twice(options, tmp_path, monkeypatch):
    busy = Client(**options)
    busy.put(prompt_entries("first", CAPACITY))
    real_scandir = os.scandir

    def save_and_then_list(path):
        monkeypatch.undo()
        busy.put(prompt_entries("meanwhile", 8), access_time=time.time_ns() + 10**9)
        return real_scandir(path)

    monkeypatch.setattr(os, "scandir", save_and_then_list)
    Client(**options).put(prompt_entries("last", 1))
    assert len(entry_files(tmp_path)) == CAPACITY


class Writer(Client):
    """A client for a child process. Each of its entries is its own key, repeated."""

    def __init__(self, options):
        super().__init__(**options)

    def write(self, seed, count):
        for number in range(count):
            key = random.Random(f"{seed} {number}").randbytes(32)
            try:
                self.put({key: key * 4096})
            except StoreError as error:
                # The other writer fills the whole store in a few milliseconds. If this one is held
                # up for that long, its entry is the oldest of all and is rightly refused.
                assert error.cause == Cause.NO_ROOM


def stop_if_in_mid_write(pid, folder):
    """Leave a writer stopped, and return True, if it has a temporary file with data in it."""
    os.kill(pid, signal.SIGSTOP)
    time.sleep(0.005)
    if any(temp_file.stat().st_size for temp_file in folder.glob("*.part-*")):
        return True
    os.kill(pid, signal.SIGCONT)
    return False


@pytest.mark.slow
def test_two_processes_keep_to_one_limit_and_a_killed_one_leaves_nothing_torn(tmp_path, folder):
    options = {"store": f"file://{tmp_path}", "store_size": "4MiB"}
    client = Client(**options)
    with Child(Writer, options) as first, Child(Writer, options) as second:
        writers = [first, second]
        for writer in writers:
            writer.call("write", "ready", 0)
        for seed, writer in enumerate(writers):
            writer.begin("write", seed, 400)
        for writer in writers:
            writer.result()
        assert 24 <= len(entry_files(tmp_path)) <= 32

        first.begin("write", "killed", 10**9)
        until(lambda: stop_if_in_mid_write(first.process.pid, folder))
        first.process.kill()
        first.process.join()
    for key in client.sizes():
        assert client.get([key]) == [key * 4096]
    client.put(prompt_entries("after", 1))
    assert not list(folder.glob("*.part-*"))
    assert used_bytes(tmp_path) <= (4 << 20) + COUNTER_BYTES
