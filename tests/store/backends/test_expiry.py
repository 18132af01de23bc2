"""Each backend's part in expiry: it hides, replaces and removes entries, sealed or not."""

import fcntl
import os
import threading
import time
from contextlib import ExitStack, closing

import pytest

from kvconn.store import header
from kvconn.store.backends import sweeper
from kvconn.store.backends.base import name_of
from kvconn.store.backends.file import expiry, files
from tests.helpers.peers import until
from tests.helpers.store.contract import Client, random_keys
from tests.helpers.store.engines import entry_files
from tests.helpers.store.places import place
from tests.helpers.store.sealing import (
    EXPIRY_OFFSET,
    HOUR,
    VERSION_OFFSET,
    Clock,
    expiring_value,
    sealing,
    with_field,
    with_flipped_bit,
)

SOON, LATE, NEVER = KEYS = random_keys("expiry", 3)


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def quick_sweeps(monkeypatch):
    monkeypatch.setattr(sweeper, "SWEEP_SECONDS", 0.02)
    monkeypatch.setattr(expiry, "REST_FACTOR", 0)


@pytest.fixture
def no_sweeps(monkeypatch):
    monkeypatch.setattr(sweeper.Sweeper, "start", lambda _: None)


@pytest.fixture
def connect(tmp_path):
    """Return a function that makes clients, of a folder unless the options name another store."""
    with ExitStack() as stack:

        def connect(**options):
            options = {"store": f"file://{tmp_path}"} | options
            return stack.enter_context(closing(Client(**options)))

        yield connect


@pytest.fixture(params=["plain", "sealed"])
def seal(request, tmp_path):
    return sealing(tmp_path) if request.param == "sealed" else {}


def three_entries():
    return {SOON: expiring_value(HOUR), LATE: expiring_value(9 * HOUR), NEVER: expiring_value(None)}


def sweep_threads():
    return {thread for thread in threading.enumerate() if thread.name == "kvconn-sweep"}


def test_only_an_intact_header_of_a_known_version_has_an_expiry_time():
    value = expiring_value(HOUR)
    assert abs(header.expiry_of(value[:128]) - time.time_ns() - HOUR * 10**9) < 60 * 10**9
    later_version = with_field(value, VERSION_OFFSET, b"\x03")
    for other in b"", value[:127], with_flipped_bit(value, EXPIRY_OFFSET), later_version:
        assert header.expiry_of(other) == header.NEVER


def test_a_folder_hides_an_expired_entry_and_lets_it_be_replaced(connect, seal, clock, no_sweeps):
    other = connect(**seal)  # It has no store_ttl, and was there before anything could expire.
    assert other.find(KEYS) == [False, False, False]
    connect(**seal).put(three_entries())
    assert other.find(KEYS) == [True, True, True]
    clock.advance(2 * HOUR)
    assert other.find(KEYS) == [False, True, True]
    fresh = expiring_value(HOUR, b"fresh")
    other.put({SOON: fresh})
    assert other.find([SOON]) == [True]
    assert other.get([SOON]) == [fresh]


def test_a_folder_without_expiry_has_no_header_read_and_no_thread(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "file_has_expired", lambda *_: pytest.fail("it read a header"))
    before = sweep_threads()
    client = connect()
    client.put({NEVER: expiring_value(None)})
    assert client.find([NEVER]) == [True]
    assert sweep_threads() <= before
    assert not (tmp_path / "kvconn-store/expiry").exists()


def test_a_folder_is_swept_though_nobody_asks(connect, seal, clock, quick_sweeps, tmp_path):
    before = sweep_threads()
    client = connect(**seal)
    client.put(three_entries())
    (thread,) = sweep_threads() - before
    clock.advance(2 * HOUR)
    until(lambda: len(entry_files(tmp_path)) == 2)
    assert client.find(KEYS) == [False, True, True]
    tally = tmp_path / "kvconn-store/tally"
    until(lambda: int.from_bytes(tally.read_bytes()[:8], "little") == 2 * 4096)
    client.close()
    until(lambda: not thread.is_alive())


def test_one_process_sweeps_for_all_and_only_when_it_is_due(connect, clock, no_sweeps, tmp_path):
    def entries_after_a_turn():
        client.store._expiry._sweep_if_due()
        return len(entry_files(tmp_path))

    client = connect()
    client.put(three_entries())
    clock.advance(2 * HOUR)
    expiry_file = tmp_path / "kvconn-store/expiry"
    with expiry_file.open() as other_sweeper:
        fcntl.flock(other_sweeper, fcntl.LOCK_EX)
        assert entries_after_a_turn() == 3
    assert entries_after_a_turn() == 2
    clock.advance(9 * HOUR)
    assert entries_after_a_turn() == 2
    expiry_file.write_bytes(b"\xff" * 8)  # A damaged time must not put sweeps off for good.
    assert entries_after_a_turn() == 1


def test_a_sweep_deletes_only_entries(connect, clock, quick_sweeps, tmp_path):
    connect().put(three_entries())
    folder = tmp_path / "kvconn-store"
    outside = tmp_path / "outside"
    outside.write_bytes(expiring_value(HOUR))
    strangers = [folder / "notes", folder / name_of(bytes(32)), folder / name_of(b"1" * 32)]
    strangers[0].write_bytes(expiring_value(HOUR))
    strangers[1].symlink_to(outside)
    os.mkfifo(strangers[2])
    clock.advance(10 * HOUR)
    until(lambda: not (folder / name_of(LATE)).exists() and not (folder / name_of(SOON)).exists())
    assert all(file.exists() for file in strangers)


def test_redis_expires_entries_itself(connect, seal, tmp_path):
    with place("redis", tmp_path) as (options, server):
        client = connect(**options, **seal)
        large = expiring_value(HOUR, bytes(500_000))
        client.put({SOON: expiring_value(-1), LATE: large, NEVER: expiring_value(None)})
        until(lambda: server.call("DBSIZE") == 2)
        assert client.find(KEYS) == [False, True, True]
        assert client.get([LATE]) == [large]
        lasting, limited = sorted(server.call("TTL", name) for name in server.call("KEYS", "*"))
        assert lasting == -1
        assert HOUR - 60 < limited <= HOUR


@pytest.mark.slow
def test_mooncake_hides_replaces_and_removes_expired_entries(clock, quick_sweeps, tmp_path):
    many = random_keys("many", 15)  # They take more than one batch.
    with place("mooncake", tmp_path) as (options, _), ExitStack() as stack:
        options |= sealing(tmp_path)
        holder = stack.enter_context(closing(Client(**options, store_ttl="1h")))
        holder.find(KEYS)  # It contributes its memory once it has connected.
        options["store_size"] = "0"
        with closing(Client(**options)) as ended_writer:
            ended_writer.put(three_entries())
            ended_writer.put(dict.fromkeys(many, expiring_value(HOUR)))
        assert all(holder.find([*KEYS, *many]))
        clock.advance(2 * HOUR)
        assert holder.find([*many, *KEYS]) == [False] * 16 + [True, True]

        fresh = expiring_value(HOUR, b"fresh")
        holder.put({SOON: fresh})
        assert holder.get([SOON]) == [fresh]
        clock.advance(2 * HOUR)
        until(lambda: holder.get([SOON]) == [None])  # A `get` deletes nothing.
        assert len(holder.sizes()) == 2
