"""Every fault of the store is a miss: no wrong byte, no hang and no exception."""

import json
import os
import shutil
import threading
import time
import zlib
from contextlib import contextmanager

import pytest

from tests.helpers.sglang import NEEDS_SGLANG

pytest.importorskip("sglang", reason=NEEDS_SGLANG)

from kvconn import cli
from kvconn.store.backends.file import FileStore
from tests.helpers import SAMPLES
from tests.helpers.peers import until
from tests.helpers.sglang.pools import fill_randomly, make_pool, page_digests, page_keys, slots
from tests.helpers.store.places import PASSWORD, frozen, place

KEYS = page_keys(3)
PAGES = [0, 1, 2]


def entries_from_head(root):
    files = root.glob("kvconn-store/kvconn-*")
    return sorted(files, key=lambda file: file.stat().st_mtime_ns, reverse=True)


def save(backend, pool):
    return backend.batch_set_v1(KEYS, slots(pool, PAGES))


def load(backend, pool):
    return backend.batch_get_v1(KEYS, slots(pool, PAGES))


def delay(monkeypatch, method_name, wait):
    """Make one method of the folder backend call `wait` before it does its work."""
    method = getattr(FileStore, method_name)

    def delayed(*args):
        wait()
        return method(*args)

    monkeypatch.setattr(FileStore, method_name, delayed)


def wait_for_abandoned_calls():
    """Sleep, because a call that was given up shows no sign of having ended."""
    time.sleep(0.5)


def with_flipped_bit(data, offset):
    changed = bytearray(data)
    changed[offset] ^= 1
    return bytes(changed)


# Each takes an entry's bytes and those of another entry, and returns the damaged entry.
DAMAGE = {
    "header": lambda data, other: with_flipped_bit(data, 20),
    "kv": lambda data, other: with_flipped_bit(data, 999),
    "short": lambda data, other: data[:-1],
    "empty": lambda data, other: b"",
    "swapped": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("shape", ["mha", "mla"], ids=["through a slot", "in place"])
def test_a_damaged_entry_is_a_miss_and_is_saved_anew(attach, tmpfs, caplog, damage, shape):
    root = tmpfs / os.urandom(4).hex()
    source = make_pool(shape)
    dest = make_pool(shape)
    writer = attach(source, {"store": f"file://{root}"})
    reader = attach(dest, {"store": f"file://{root}"})
    before = page_digests(dest)
    save(writer, source)
    first, second, _ = entries_from_head(root)
    second.write_bytes(DAMAGE[damage](second.read_bytes(), first.read_bytes()))

    assert load(reader, dest) == [True, False, True]
    assert page_digests(dest)[3:] == before[3:]
    assert "damaged" in caplog.text
    assert not second.exists()
    assert reader.batch_exists(KEYS) == 1

    save(writer, source)
    assert all(load(reader, dest))
    assert page_digests(dest)[:3] == page_digests(source)[:3]


def test_an_entry_of_a_later_release_is_kept_and_passed_over(attach, pool, tmp_path):
    backend = attach(pool)
    save(backend, pool)
    file = entries_from_head(tmp_path)[1]
    data = with_flipped_bit(file.read_bytes(), 9)  # This changes the format's version.
    header_fields = data[:124]
    header_crc = zlib.crc32(header_fields).to_bytes(4, "little")
    file.write_bytes(header_fields + header_crc + data[128:])
    assert load(backend, pool) == [True, False, True]
    assert file.exists()
    assert backend.batch_exists(KEYS) == 1


@pytest.mark.parametrize("lost", [0, 1])
def test_a_page_that_has_lost_one_entry_is_a_miss(attach, tmp_path, lost):
    pool = make_pool("deepseek-v3", pages=3)
    backend = attach(pool)
    save(backend, pool)
    entries_of_second_page = sorted(entries_from_head(tmp_path)[2:4])
    entries_of_second_page[lost].unlink()
    assert backend.batch_exists(KEYS) == 1
    assert load(backend, pool) == [True, False, True]


def test_a_full_folder_keeps_the_head_and_can_still_be_read(attach, caplog):
    pool = make_pool("deepseek-v3", pages=40, page_size=1)
    keys = page_keys(40)
    backend = attach(pool, {"store_size": "1MiB"})
    assert not all(backend.batch_set_v1(keys, slots(pool, range(40))))
    assert "full" in caplog.text
    stored = backend.batch_exists(keys)
    assert 10 < stored < 16
    assert all(backend.batch_get_v1(keys[:stored], slots(pool, range(stored))))


@pytest.mark.parametrize("call", [load, save])
def test_a_call_that_was_given_up_never_touches_its_pages(
    attach, pool, tmp_path, monkeypatch, call
):
    """A folder has no timeout of its own, so a call that hangs there goes on once it can."""
    backend = attach(pool, {"timeout": "0.2s"})
    if call is load:
        save(backend, pool)
    stored = len(entries_from_head(tmp_path))
    may_go_on = threading.Event()
    delay(monkeypatch, "get", may_go_on.wait)
    delay(monkeypatch, "find", may_go_on.wait)
    assert call(backend, pool) == [False] * 3

    fill_randomly(pool)  # SGLang reuses the pages.
    reused = page_digests(pool)
    may_go_on.set()
    wait_for_abandoned_calls()
    assert page_digests(pool) == reused
    assert len(entries_from_head(tmp_path)) == stored


def test_a_read_in_place_ends_before_its_call_does(attach, tmpfs, monkeypatch):
    pool = make_pool("mla")
    backend = attach(pool, {"store": f"file://{tmpfs}", "timeout": "0.1s"})
    save(backend, pool)
    delay(monkeypatch, "get_split", lambda: time.sleep(0.3))
    assert load(backend, pool) == [False] * 3

    fill_randomly(pool)
    reused = page_digests(pool)
    wait_for_abandoned_calls()
    assert page_digests(pool) == reused


def test_a_write_in_place_that_was_given_up_stores_nothing(attach, tmpfs, monkeypatch):
    pool = make_pool("mla")
    backend = attach(pool, {"store": f"file://{tmpfs}/late", "timeout": "0.1s"})
    delay(monkeypatch, "put_with", lambda: time.sleep(0.3))
    assert save(backend, pool) == [False] * 3
    wait_for_abandoned_calls()
    assert not entries_from_head(tmpfs / "late")


@contextmanager
def frozen_server(server):
    with frozen(server.process):
        yield


@contextmanager
def dead_server(server):
    server.stop()
    yield
    server.start()


@pytest.mark.slow
@pytest.mark.parametrize("outage", [frozen_server, dead_server])
@pytest.mark.parametrize("first_call", range(4))
def test_redis_costs_one_timeout_and_is_used_again(
    attach, pool, tmp_path, caplog, outage, first_call
):
    with place("redis", tmp_path) as (options, server):
        backend = attach(pool, options | {"timeout": "0.5s"})
        assert all(save(backend, pool))
        calls = [
            lambda: backend.batch_exists(KEYS),
            lambda: any(load(backend, pool)),
            lambda: any(save(backend, pool)),
            backend.clear,
        ]
        with outage(server):
            began = time.monotonic()
            for call in calls[first_call:] + calls * 10:
                assert not call()
            assert time.monotonic() - began < 5  # A timeout for each call would make it 20.
            assert "is degraded" in caplog.text
            assert PASSWORD not in caplog.text
        until(lambda: all(save(backend, pool)), seconds=30)
        assert backend.batch_exists(KEYS) == 3


def test_closing_ends_its_threads_and_leaves_only_misses(attach, pool):
    threads_before = set(threading.enumerate())
    backend = attach(pool)
    save(backend, pool)
    backend.close()
    until(lambda: set(threading.enumerate()) <= threads_before, seconds=30)
    assert not backend.exists(KEYS[0])
    assert not any(load(backend, pool))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["file", "redis"])
def test_clear_spares_other_models_and_the_commands_see_all(attach, tmp_path, capsys, kind):
    def run_command(action):
        assert cli.main(["store", action, options["store"], "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    pool = make_pool("mha", pages=300)
    keys = page_keys(300)
    with place(kind, tmp_path) as (options, _):
        ranks = [attach(pool, options, tp_rank=rank, tp_size=2) for rank in range(2)]
        other_model = attach(pool, options, model_name="other")
        for backend in [*ranks, other_model]:
            assert all(backend.batch_set_v1(keys, slots(pool, range(300))))
        verified = run_command("verify")
        assert verified["entries"] == 900
        assert verified["damaged"] == 0

        assert ranks[0].clear()
        assert run_command("stats")["entries"] == 300
        assert other_model.batch_exists(keys) == 300
        assert run_command("clear")["deleted"] == 300
        assert not other_model.exists(keys[0])


def test_clear_spares_vllms_entries(attach, pool, tmp_path):
    shutil.copytree(SAMPLES / "store-format-1", tmp_path, dirs_exist_ok=True)
    vllm_entries = set(entries_from_head(tmp_path))
    assert vllm_entries
    backend = attach(pool)
    assert all(save(backend, pool))
    assert backend.clear()
    assert set(entries_from_head(tmp_path)) == vllm_entries
