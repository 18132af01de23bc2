"""Whatever the store does is a miss: no wrong byte, no hang and no exception."""

import json
import os
import shutil
import signal
import threading
import time
import zlib

import pytest

from kvconn import cli
from tests.helpers import SAMPLES
from tests.helpers.sglang.pools import digests, fill, make, names, slots
from tests.helpers.store.places import PASSWORD, place
from tests.helpers.store.redis_servers import wait_until

KEYS, PAGES = names(3), [0, 1, 2]


def entries(folder):
    """Heads first."""
    return sorted(folder.glob("kvconn-store/kvconn-*"), key=lambda file: -file.stat().st_mtime_ns)


def store_threads_rest():
    """A call that was given up has no other sign of having ended."""
    time.sleep(0.5)


def flip(at):
    return lambda data, other: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [flip(20), flip(999), lambda data, _: data[:-1], lambda *_: b"", lambda _, other: other],
    ids=["header", "kv", "short", "empty", "swapped"],
)
@pytest.mark.parametrize("shape", ["mha", "mla"])  # by way of a slot, and in place
def test_a_damaged_entry_is_a_miss_and_is_saved_anew(attach, tmpfs, caplog, damage, shape):
    source, dest, folder = make(shape), make(shape), tmpfs / os.urandom(4).hex()
    writer, reader = (attach(pool, {"store": f"file://{folder}"}) for pool in (source, dest))
    before = digests(dest)
    writer.batch_set_v1(KEYS, slots(source, PAGES))
    first, second, _ = entries(folder)
    second.write_bytes(damage(second.read_bytes(), first.read_bytes()))
    assert reader.batch_get_v1(KEYS, slots(dest, PAGES)) == [True, False, True]
    assert digests(dest)[3:] == before[3:] and "damaged" in caplog.text
    assert not second.exists() and reader.batch_exists(KEYS) == 1
    writer.batch_set_v1(KEYS, slots(source, PAGES))
    assert all(reader.batch_get_v1(KEYS, slots(dest, PAGES)))
    assert digests(dest)[:3] == digests(source)[:3]


def test_an_entry_of_a_later_release_is_kept_and_passed_over(attach, tmp_path):
    backend = attach(pool := make("mha"))
    backend.batch_set_v1(KEYS, slots(pool, PAGES))
    file = entries(tmp_path)[1]
    data = flip(9)(file.read_bytes(), None)
    file.write_bytes(data[:124] + zlib.crc32(data[:124]).to_bytes(4, "little") + data[128:])
    assert backend.batch_get_v1(KEYS, slots(pool, PAGES)) == [True, False, True]
    assert file.exists() and backend.batch_exists(KEYS) == 1


@pytest.mark.parametrize("which", [0, 1])
def test_a_page_that_has_lost_one_entry_is_a_miss(attach, tmp_path, which):
    backend = attach(pool := make("deepseek-v3", pages=3))
    backend.batch_set_v1(KEYS, slots(pool, PAGES))
    sorted(entries(tmp_path)[2:4])[which].unlink()
    assert backend.batch_exists(KEYS) == 1
    assert backend.batch_get_v1(KEYS, slots(pool, PAGES)) == [True, False, True]


def test_a_full_folder_keeps_the_head_and_can_still_be_read(attach, caplog):
    pool, keys = make("deepseek-v3", pages=40, page_size=1), names(40)
    backend = attach(pool, {"store_size": "1MiB"})
    assert not all(backend.batch_set_v1(keys, slots(pool, range(40))))
    assert "full" in caplog.text and 10 < (count := backend.batch_exists(keys)) < 16
    assert all(backend.batch_get_v1(keys[:count], slots(pool, range(count))))


@pytest.mark.parametrize("call", ["batch_get_v1", "batch_set_v1"])
def test_a_call_that_was_given_up_never_touches_its_pages(attach, tmp_path, call):
    """The file store has no timeout of its own, so its call does come back."""
    pool, release = make("mha"), threading.Event()
    backend = attach(pool, {"timeout": "0.2s"})
    if call == "batch_get_v1":
        backend.batch_set_v1(KEYS, slots(pool, PAGES))
    store = backend._store._store
    for name in "get", "find":
        real = getattr(store, name)
        setattr(store, name, lambda *args, real=real: release.wait() and real(*args))
    stored = len(entries(tmp_path))
    assert getattr(backend, call)(KEYS, slots(pool, PAGES)) == [False] * 3
    reused = digests(fill(pool))
    release.set()
    store_threads_rest()
    assert digests(pool) == reused and len(entries(tmp_path)) == stored


def test_a_read_in_place_ends_before_its_call_does(attach, tmpfs):
    backend = attach(pool := make("mla"), {"store": f"file://{tmpfs}", "timeout": "0.1s"})
    backend.batch_set_v1(KEYS, slots(pool, PAGES))
    real = backend._store._store.get_split
    backend._store._store.get_split = lambda *args: time.sleep(0.3) or real(*args)
    assert backend.batch_get_v1(KEYS, slots(pool, PAGES)) == [False] * 3
    reused = digests(fill(pool))
    store_threads_rest()
    assert digests(pool) == reused


def test_a_write_in_place_that_was_given_up_stores_nothing(attach, tmpfs):
    backend = attach(pool := make("mla"), {"store": f"file://{tmpfs}/late", "timeout": "0.1s"})
    real = backend._store._store.put_with
    backend._store._store.put_with = lambda *args: time.sleep(0.3) or real(*args)
    assert backend.batch_set_v1(KEYS, slots(pool, PAGES)) == [False] * 3
    store_threads_rest()
    assert not entries(tmpfs / "late")


@pytest.mark.parametrize("fault", ["frozen", "dead"])
@pytest.mark.parametrize("first", range(4))
def test_redis_costs_one_timeout_and_is_used_again(attach, tmp_path, caplog, fault, first):
    with place("redis", tmp_path) as (options, server):
        backend = attach(pool := make("mha"), options | {"timeout": "0.5s"})
        where = slots(pool, PAGES)
        assert all(backend.batch_set_v1(KEYS, where))
        server.stop() if fault == "dead" else os.kill(server.process.pid, signal.SIGSTOP)
        calls = [
            lambda: backend.batch_exists(KEYS),
            lambda: any(backend.batch_get_v1(KEYS, where)),
            lambda: any(backend.batch_set_v1(KEYS, where)),
            backend.clear,
        ]
        began = time.monotonic()
        assert not any(call() for call in calls[first:] + calls * 10)
        assert time.monotonic() - began < 5  # a timeout for each would be 20
        assert "costing hits" in caplog.text and PASSWORD not in caplog.text
        server.start() if fault == "dead" else os.kill(server.process.pid, signal.SIGCONT)
        wait_until(lambda: all(backend.batch_set_v1(KEYS, where)))
        assert backend.batch_exists(KEYS) == 3


def test_closing_ends_its_threads_and_leaves_only_misses(attach):
    before, pool = set(threading.enumerate()), make("mha")
    backend = attach(pool)
    backend.batch_set_v1(KEYS, slots(pool, PAGES))
    backend.close()
    wait_until(lambda: set(threading.enumerate()) <= before)
    assert not backend.exists(KEYS[0]) and not any(backend.batch_get_v1(KEYS, slots(pool, PAGES)))


@pytest.mark.parametrize("kind", ["file", "redis"])
def test_clear_spares_others_and_the_commands_see_all(attach, tmp_path, capsys, kind):
    def command(action):
        assert cli.main(["store", action, options["store"], "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    with place(kind, tmp_path) as (options, _):
        pool, keys = make("mha", pages=300), names(300)
        ranks = [attach(pool, options, tp_rank=rank, tp_size=2) for rank in range(2)]
        other = attach(pool, options, model_name="other")
        for backend in *ranks, other:
            assert all(backend.batch_set_v1(keys, slots(pool, range(300))))
        assert command("verify").items() >= {"entries": 900, "damaged": 0}.items()
        assert ranks[0].clear()
        assert command("stats")["entries"] == other.batch_exists(keys) == 300
        assert command("clear")["deleted"] == 300 and not other.exists(keys[0])


def test_clear_spares_vllms_entries(attach, tmp_path):
    shutil.copytree(SAMPLES / "store-format-1", tmp_path, dirs_exist_ok=True)
    theirs, backend = set(entries(tmp_path)), attach(pool := make("mha"))
    assert all(backend.batch_set_v1(KEYS, slots(pool, PAGES))) and backend.clear()
    assert set(entries(tmp_path)) == theirs != set()
