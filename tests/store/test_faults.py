"""A store that is damaged, evicting, slow or down costs a miss and one warning."""

import os
import shutil
import signal
import threading
import time
from contextlib import contextmanager

import pytest

import kvconn
from kvconn import cli
from kvconn.errors import Cause, StoreError
from kvconn.store.backends.file import FileStore
from tests.helpers.peers import until
from tests.helpers.store.engines import (
    KV,
    MLA,
    Engine,
    entry_files,
    flip,
    prompt,
    warnings,
    with_codec,
)
from tests.helpers.store.places import PASSWORD, place

TOKENS = prompt(768)

# Each function damages an entry's file, given another entry's. Its key is what kvconn then says.
DAMAGE = {
    "its header fails": lambda file, _: flip(file, 50),
    "its KV fails": lambda file, _: flip(file, -1),
    "it is cut short": lambda file, _: file.write_bytes(b""),
    "it has the wrong length": lambda file, _: os.truncate(file, 5000),
    "it belongs to another key": lambda file, other: shutil.copyfile(other, file),
}


def assert_damaged(failure, words="damaged"):
    assert words in failure.message
    assert failure.cause == Cause.DAMAGED


def delay(monkeypatch, method, wait):
    """Make every folder call `wait` before it runs one of its methods."""
    real_method = getattr(FileStore, method)

    def delayed(*args):
        wait()
        return real_method(*args)

    monkeypatch.setattr(FileStore, method, delayed)


@pytest.mark.parametrize("words", DAMAGE)
def test_a_damaged_entry_fails_one_load_and_is_then_replaced(
    start, device, words, tmp_path, caplog
):
    engine = start(MLA, device=device)
    engine.save(TOKENS)
    last, middle, _ = entry_files(tmp_path)
    DAMAGE[words](middle, last)
    assert_damaged(engine.failed_load(TOKENS), f"an entry is damaged: {words}")
    assert engine.load(TOKENS) == 256
    assert start(MLA).find(TOKENS) == 256
    (result,) = engine.save(TOKENS)
    assert result.nbytes == 256 * 288  # Only the deleted chunk is written again.
    assert engine.load(TOKENS) == 768
    (warning,) = warnings(caplog)
    assert str(tmp_path) in warning
    assert words in warning


def test_one_failed_load_clears_all_of_a_prompts_damage(start, device, tmp_path):
    engine = start(KV, device=device, ring_size="64KiB")
    engine.save(TOKENS)
    for number, file in enumerate(entry_files(tmp_path)):
        flip(file, 2000 * number)
    assert_damaged(engine.failed_load(TOKENS))
    assert entry_files(tmp_path) == []


def test_an_entry_of_a_later_release_is_left_alone_and_not_offered_again(start, tmp_path):
    engine = start(MLA)
    engine.save(TOKENS)
    with_codec(entry_files(tmp_path)[0], 7)
    assert_damaged(engine.failed_load(TOKENS), "codec 7; upgrade kvconn")
    assert engine.load(TOKENS) == 512
    assert len(entry_files(tmp_path)) == 3


def test_damage_that_cannot_be_deleted_is_not_offered_again(start, tmp_path):
    with place("redis", tmp_path) as (options, server):
        engine = start(MLA, **options)
        engine.save(TOKENS[:256])
        server.admin.setrange(server.admin.keys()[0], 200, b"damage")
        server.admin.replicaof("127.0.0.1", 1)  # A replica is read-only.
        assert_damaged(engine.failed_load(TOKENS))
        assert engine.find(TOKENS) == 0
        assert server.admin.dbsize() == 1


@pytest.fixture
def engine_with_damage(start, tmp_path, monkeypatch):
    """Return an engine that has met a damaged last chunk, and has failed to delete it."""

    def refuse(*_):
        raise StoreError("it is busy")

    def engine_with_damage(deny_seconds):
        monkeypatch.setattr("kvconn.store.client.DENY_SECONDS", deny_seconds, raising=False)
        engine = start(MLA)
        engine.save(TOKENS)
        flip(entry_files(tmp_path)[0], -1)
        with monkeypatch.context() as patch:
            patch.setattr(FileStore, "delete", refuse)
            assert_damaged(engine.failed_load(TOKENS))
        return engine

    return engine_with_damage


def test_damage_that_was_not_deleted_hits_again_once_it_is_repaired(engine_with_damage, tmp_path):
    engine = engine_with_damage(deny_seconds=600)
    assert engine.load(TOKENS) == 512
    assert cli.main(["store", "verify", "--repair", f"file://{tmp_path}"]) == 0
    engine.save(TOKENS)
    assert engine.load(TOKENS) == 768


def test_a_delete_that_failed_is_tried_again(engine_with_damage):
    engine = engine_with_damage(deny_seconds=0.1)
    until(lambda: engine.find(TOKENS) == 768)
    assert_damaged(engine.failed_load(TOKENS))
    engine.save(TOKENS)
    assert engine.load(TOKENS) == 768


def test_an_entry_that_cannot_be_read_is_passed_over(start, tmp_path):
    engine = start(MLA)
    engine.save(TOKENS)
    last = entry_files(tmp_path)[0]
    last.unlink()
    last.mkdir()
    assert_damaged(engine.failed_load(TOKENS))
    assert engine.load(TOKENS) == 512


def test_an_eviction_between_lookup_and_load_fails_the_load(start, device, tmp_path):
    engine = start(KV, device=device)
    engine.save(TOKENS)
    assert engine.find(TOKENS) == 768
    entry_files(tmp_path)[0].unlink()
    engine.start(loads=[kvconn.Load("r", engine.prefixes.grant("r"), range(48))])
    (result,) = engine.finish("poll")
    assert "evicted" in result.error
    assert result.cause == Cause.EVICTED
    assert engine.load(TOKENS) == 512


@contextmanager
def frozen(server):
    os.kill(server.process.pid, signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)  # This returns once every thread has stopped.
    try:
        yield
    finally:
        os.kill(server.process.pid, signal.SIGCONT)


@contextmanager
def killed(server):
    server.stop()
    yield
    server.start()


def is_stored(engine, tokens, expected):
    """Try to save a prompt, and return whether the store already had `expected` tokens of it."""
    return engine.save(tokens) == [] and engine.find(tokens) == expected


@pytest.mark.parametrize("outage", [pytest.param(frozen, marks=pytest.mark.slow), killed])
@pytest.mark.parametrize("kind", ["redis", pytest.param("mooncake", marks=pytest.mark.slow)])
def test_service_resumes_after_an_outage(kind, outage, tmp_path, caplog):
    with (
        place(kind, tmp_path) as (options, server),
        Engine([MLA], timeout=1, **options) as engine,
    ):
        until(lambda: is_stored(engine, TOKENS, 768))
        grant = engine.prefixes.grant("r")
        # On a busy host, a slow first lookup has already used up the one warning.
        engine.prefixes.tiers.clients[0]._warned_at.clear()
        caplog.clear()
        with outage(server):
            assert engine.find(TOKENS) == 0
            for _ in range(20):  # Now that the outage is known, no lookup waits.
                engine.prefixes.look_up("r", TOKENS)
                assert engine.prefixes.grant("r", 0).tokens == 0
            assert engine.save(prompt(64, "down")) == []
            engine.start(loads=[kvconn.Load(str(i), grant, range(48)) for i in range(9)])
            assert all(result.error for result in engine.finish("poll", 9))
        (warning,) = warnings(caplog)
        assert f":{server.port} " in warning
        assert PASSWORD not in caplog.text
        fresh = prompt(300, "up")
        until(lambda: is_stored(engine, fresh, 288), 60)
        assert engine.load(fresh) == 288


@pytest.fixture
def hang(monkeypatch):
    """Return a function that makes a method of every folder hang until the test ends."""
    test_ended = threading.Event()
    yield lambda method: delay(monkeypatch, method, test_ended.wait)
    test_ended.set()


def test_a_lookup_that_hangs_is_an_outage_by_timeout(start, hang):
    engine = start(MLA, timeout=0.4)
    hang("find")
    assert engine.find(TOKENS) == 0
    assert engine.prefixes.outage().cause == Cause.TIMEOUT


def test_loads_from_a_store_that_hangs_do_not_each_wait_for_a_timeout(start, hang):
    engine = start(MLA, timeout=0.4)
    until(lambda: is_stored(engine, TOKENS, 768))
    grant = engine.prefixes.grant("r")
    hang("get")
    began = time.monotonic()
    engine.start(loads=[kvconn.Load(str(i), grant, range(48)) for i in range(20)])
    results = engine.finish("poll", 20)
    assert time.monotonic() - began < 4  # A timeout for each would take 8 s.
    assert [result.request_id for result in results] == [str(i) for i in range(20)]
    assert {result.cause for result in results} == {Cause.TIMEOUT}


@pytest.fixture
def slow_puts(monkeypatch):
    delay(monkeypatch, "put", lambda: time.sleep(0.15))


def open_small_saves(engine, count):
    """Make a save of four blocks for each of `count` prompts. Some may be None."""
    saves = []
    for index in range(count):
        engine.prefixes.look_up(str(index), prompt(64, index))
        saves.append(engine.prefixes.save(str(index), range(4), 64))
    return saves


def test_a_slow_store_drops_saves_and_holds_a_bounded_share_of_the_cache(start, slow_puts, caplog):
    engine = start(MLA)
    saves = open_small_saves(engine, 20)
    # Five saves hold a quarter of the 80 blocks.
    assert [bool(save) for save in saves] == [True] * 5 + [False] * 15
    engine.start(saves=saves[:5])
    assert not any(result.error for result in engine.finish("poll_saves", 5))
    assert engine.prefixes.save("19", range(4), 64)
    (warning,) = warnings(caplog)
    assert "saves are being dropped" in warning


def test_a_save_that_takes_too_long_leaves_a_usable_head(start, slow_puts):
    engine = start(KV, timeout=0.4, ring_size="64KiB")
    tokens = prompt(1280)
    (result,) = engine.save(tokens)
    assert "dropped" in result.error
    assert result.cause == Cause.STORE_SLOW
    assert 256 <= engine.load(tokens) < 1280


@pytest.mark.slow
def test_a_load_that_waits_behind_slow_ones_is_given_up(start, monkeypatch):
    engine = start(MLA, lease=1)
    tokens = prompt(64)
    engine.save(tokens)
    delay(monkeypatch, "get", lambda: time.sleep(0.4))
    engine.prefixes.look_up("r", tokens)
    grant = engine.prefixes.grant("r")
    engine.start(loads=[kvconn.Load(str(i), grant, range(4)) for i in range(8)])
    results = engine.finish("poll", 8)
    assert results[0].error is None
    for result in results[5:]:
        assert "too slow" in result.error
        assert result.cause == Cause.STORE_SLOW


def test_suspending_lets_the_running_save_end_and_fails_those_that_wait(start, monkeypatch):
    engine = start(MLA)
    (rank,) = engine.ranks
    putting = threading.Event()

    def announce_and_sleep():
        putting.set()
        time.sleep(0.5)

    delay(monkeypatch, "put", announce_and_sleep)
    engine.start(saves=open_small_saves(engine, 3))
    assert putting.wait(10)
    rank.suspend()
    results = sorted(rank.poll_saves(), key=lambda result: result.request_id)
    assert [result.cause for result in results] == [None, Cause.CONNECTION, Cause.CONNECTION]


def test_every_save_is_reported_once_when_it_cannot_run(start):
    engine = start(KV)
    (rank,) = engine.ranks

    def open_save(seed):
        engine.prefixes.look_up("r", prompt(32, seed))
        return engine.prefixes.save("r", range(2), 32)

    rank.bind(kvconn.Step(saves=[open_save("cut short")]))
    rank.clear()
    assert "ended before" in engine.finish("poll_saves")[0].error
    rank.suspend()
    engine.start(saves=[open_save("suspended")])
    assert "suspended" in engine.finish("poll_saves")[0].error
    rank.resume()
    assert engine.find(prompt(32, "cut short")) == 0
    assert engine.find(prompt(32, "suspended")) == 0
    assert len(engine.prefixes.ended()) == 2
    assert rank.poll_saves() == []
    assert not engine.save(TOKENS)[0].error


def test_bad_arguments_are_named(start, tmp_path):
    engine = start(KV)
    with pytest.raises(ValueError, match="mark lies outside"):
        engine.find(TOKENS, marks=[(768, b"")])
    engine.find(TOKENS)
    with pytest.raises(ValueError, match="need 48 blocks"):
        engine.prefixes.save("r", range(47), 768)
    with pytest.raises(ValueError, match="needs no Producer"):
        kvconn.Producer({"a": "b"}, [], backend="store", store=f"file://{tmp_path}")
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="cannot keep a store in"):
        start(KV, store=f"file://{tmp_path}/file")
