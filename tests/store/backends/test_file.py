import fcntl
import os
import random
import shutil
import signal
import time

import pytest

from kvconn.cli.child import Child
from kvconn.errors import StoreError
from kvconn.store.backends.base import name_of
from tests.helpers.peers import until
from tests.helpers.store.contract import Client, Contract, random_entries
from tests.helpers.store.engines import entry_files, small_disk

SIZE = 64 << 10  # sixteen fill the store


class TestContract(Contract):
    @pytest.fixture
    def place(self, tmp_path):
        return {"store": f"file://{tmp_path}/a b/#?%25"}


@pytest.fixture
def options(tmp_path):
    return {"store": f"file://{tmp_path}", "store_size": "1MiB", "timeout": 0.5}


def chain(seed, count):
    return random_entries(seed, *[SIZE] * count)


def used(root):
    return sum(file.stat().st_size for file in (root / "kvconn-store").iterdir())


def test_the_least_recently_used_goes_first_and_tails_before_heads(options):
    client, other = Client(**options), Client(**options)
    a, b, c = chain("a", 8), chain("b", 8), chain("c", 3)
    client.put(a)
    other.put(b)
    assert client.find(list(a)[:6]) == [True] * 6
    client.put(c)
    assert client.find(a, stamp=1) == [True] * 6 + [False] * 2
    assert client.find(b, stamp=1) == [True] * 7 + [False]


def test_a_prompt_that_is_larger_than_the_store_keeps_its_head(options):
    client, entries, now = Client(**options), chain("long", 20), time.time_ns()
    with pytest.raises(StoreError, match="raise store_size"):
        for i, (key, value) in enumerate(entries.items()):
            client.put({key: value}, stamp=now - i)
    assert client.find(entries) == [True] * 16 + [False] * 4
    client.put(chain("next", 2))
    assert client.find(entries) == [True] * 14 + [False] * 6


@pytest.mark.parametrize("seed", range(4))
def test_under_any_use_the_limit_holds_and_the_store_stays_full(options, tmp_path, seed):
    rng, clients = random.Random(seed), [Client(**options) for _ in range(3)]
    chains = [chain(i, rng.randrange(1, 7)) for i in range(12)]
    for step in range(150):
        client, entries, now = rng.choice(clients), rng.choice(chains), time.time_ns()
        found = client.find(entries, now)
        assert found == sorted(found, reverse=True)  # no tail outlives its head
        client.put(entries, stamp=now)
        assert client.find(entries, now) == [True] * len(entries)
        assert len(entry_files(tmp_path)) == 16 if step > 30 else len(entry_files(tmp_path)) <= 16


def test_eviction_leaves_other_files_alone(options, tmp_path):
    client, folder = Client(**options), tmp_path / "kvconn-store"
    client.put(chain("first", 1))
    (ours,) = entry_files(tmp_path)
    names = "notes", "kvconn-" + "0" * 72, ours.name + ".bak", "x.part-1"
    foreign = [tmp_path / ours.name, *(folder / name for name in names)]
    for file in foreign:
        file.write_bytes(bytes(1 << 20))
        os.utime(file, (1, 1))
    (folder / name_of(bytes(32))).symlink_to(foreign[0])
    for i in range(5):
        Client(**options).put(chain(i, 8))
    assert not ours.exists() and len(list(client.store.entries())) == 16
    assert all(file.exists() for file in [*foreign, folder / name_of(bytes(32))])


@pytest.mark.parametrize("harm", ["folder", "entries", "tally", "garbage", "clock"])
def test_it_recovers_from_meddling(options, tmp_path, harm):
    client, folder = Client(**options), tmp_path / "kvconn-store"
    client.put(chain("before", 16))
    if harm == "folder":
        shutil.rmtree(folder)
    elif harm == "tally":
        (folder / "tally").unlink()
    elif harm == "garbage":
        (folder / "tally").write_bytes(b"\xff" * 99)
    for file in entry_files(tmp_path) if harm in ("entries", "clock") else ():
        file.unlink() if harm == "entries" else os.utime(file, (4e9, 4e9))
    client.put(entries := chain("after", 16))
    assert all(client.find(entries)) and len(entry_files(tmp_path)) == 16


def test_a_frozen_writer_costs_saves_but_not_loads(options, tmp_path):
    client, old, new = Client(**options), chain("old", 1), chain("new", 1)
    client.put(old)
    with open(tmp_path / "kvconn-store/tally") as tally:
        fcntl.flock(tally, fcntl.LOCK_EX)
        with pytest.raises(StoreError, match="may be frozen"):
            client.put(new)
        assert client.get([*old, *new]) == [*old.values(), None]
    client.put(new)
    assert used(tmp_path) == 2 * SIZE + 16


def test_a_full_disk_evicts_early_and_says_so_once(tmp_path, caplog):
    with small_disk(tmp_path / "disk", "1m") as disk:
        client = Client(store=f"file://{disk}", store_size="1GiB")
        for i in range(20):
            client.put(entries := chain(i, 3))
            assert client.get(entries) == list(entries.values())
        assert len(caplog.messages) == 1 and "is full" in caplog.text

        client.store.delete([key for key, _ in client.store.entries()])
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free))
        with pytest.raises(StoreError, match="its disk is full"):
            client.put(entries)
        assert used(disk) == 16
        (disk / "filler").unlink()
        client.put(entries)
        assert all(client.find(entries))


class Writer(Client):
    def __init__(self, options):
        super().__init__(**options)

    def write(self, seed, count):
        for i in range(count):
            key = random.Random(f"{seed} {i}").randbytes(32)
            self.put({key: key * 4096})


def test_two_processes_keep_to_one_limit_and_a_killed_one_leaves_nothing_torn(tmp_path):
    options = {"store": f"file://{tmp_path}", "store_size": "4MiB"}
    folder, client = tmp_path / "kvconn-store", Client(**options)
    with Child(Writer, options) as a, Child(Writer, options) as b:
        for writer in a, b:
            writer.call("write", "ready", 0)
        for seed, writer in enumerate((a, b)):
            writer.begin("write", seed, 400)
        a.result(), b.result()
        assert 24 <= len(entry_files(tmp_path)) <= 32
        a.begin("write", "killed", 10**9)
        until(lambda: stopped_in_mid_write(a.process.pid, folder))
        a.process.kill()
        a.process.join()
    for key, _ in client.store.entries():
        assert client.get([key]) == [key * 4096]
    client.put(chain("after", 1))
    assert not list(folder.glob("*.part-*")) and used(tmp_path) <= (4 << 20) + 16


def stopped_in_mid_write(pid, folder):
    os.kill(pid, signal.SIGSTOP)
    time.sleep(0.005)
    if any(draft.stat().st_size for draft in folder.glob("*.part-*")):
        return True
    os.kill(pid, signal.SIGCONT)
    return False
