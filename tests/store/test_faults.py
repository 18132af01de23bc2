"""A store that is damaged, evicting, slow or down costs a miss and one warning."""

import os
import shutil
import signal
import time
from contextlib import contextmanager

import pytest

import kvconn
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


DAMAGE = {
    "its header fails": lambda file, _: flip(file, 50),
    "its KV fails": lambda file, _: flip(file, -1),
    "it is cut short": lambda file, _: file.write_bytes(b""),
    "it has the wrong length": lambda file, _: os.truncate(file, 5000),
    "it belongs to another key": lambda file, other: shutil.copyfile(other, file),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_entry_fails_one_load_and_is_then_replaced(
    start, device, cause, tmp_path, caplog
):
    engine = start(MLA, device=device)
    engine.save(TOKENS)
    last, middle, _ = entry_files(tmp_path)
    DAMAGE[cause](middle, last)
    assert f"an entry is damaged: {cause}" in engine.load(TOKENS)
    assert engine.load(TOKENS) == start(MLA).find(TOKENS) == 256
    assert engine.save(TOKENS)[0].nbytes == 256 * 288
    assert engine.load(TOKENS) == 768
    (warning,) = warnings(caplog)
    assert str(tmp_path) in warning and cause in warning


def test_one_failed_load_clears_all_of_a_prompts_damage(start, device, tmp_path):
    engine = start(KV, device=device, ring_size="64KiB")
    engine.save(TOKENS)
    for number, file in enumerate(entry_files(tmp_path)):
        flip(file, 2000 * number)
    assert "damaged" in engine.load(TOKENS)
    assert entry_files(tmp_path) == []


def test_an_entry_of_a_later_release_is_left_alone_and_not_offered_again(start, tmp_path):
    engine = start(MLA)
    engine.save(TOKENS)
    with_codec(entry_files(tmp_path)[0], 7)
    assert "codec 7; upgrade kvconn" in engine.load(TOKENS)
    assert engine.load(TOKENS) == 512 and len(entry_files(tmp_path)) == 3


def test_damage_that_cannot_be_deleted_is_not_offered_again(start, tmp_path):
    with place("redis", tmp_path) as (options, server):
        engine = start(MLA, **options)
        engine.save(TOKENS[:256])
        server.admin.setrange(server.admin.keys()[0], 200, b"damage")
        server.admin.replicaof("127.0.0.1", 1)  # which makes it read-only
        assert "damaged" in engine.load(TOKENS)
        assert engine.find(TOKENS) == 0 and server.admin.dbsize() == 1


def test_an_eviction_between_lookup_and_load_fails_the_load(start, device, tmp_path):
    engine = start(KV, device=device)
    engine.save(TOKENS)
    assert engine.find(TOKENS) == 768
    entry_files(tmp_path)[0].unlink()
    engine.start(loads=[kvconn.Load("r", engine.prefixes.grant("r"), range(48))])
    assert "evicted" in engine.finish("poll")[0].error
    assert engine.load(TOKENS) == 512


@contextmanager
def frozen(server):
    os.kill(server.process.pid, signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)  # until every thread has stopped
    try:
        yield
    finally:
        os.kill(server.process.pid, signal.SIGCONT)


@contextmanager
def killed(server):
    server.stop()
    yield
    server.start()


@pytest.mark.parametrize("outage", [frozen, killed])
@pytest.mark.parametrize("kind", ["redis", "mooncake"])
def test_service_resumes_after_an_outage(kind, outage, tmp_path, caplog):
    with (
        place(kind, tmp_path) as (options, server),
        Engine([MLA], timeout=1, **options) as engine,
    ):
        until(lambda: engine.save(TOKENS) == [] and engine.find(TOKENS) == 768)
        grant = engine.prefixes.grant("r")
        caplog.clear()
        with outage(server):
            assert engine.find(TOKENS) == 0
            for _ in range(20):  # and now without waiting
                engine.prefixes.look_up("r", TOKENS)
                assert engine.prefixes.grant("r", 0).tokens == 0
            assert engine.save(prompt(64, "down")) == []
            engine.start(loads=[kvconn.Load(str(i), grant, range(48)) for i in range(9)])
            assert all(result.error for result in engine.finish("poll", 9))
        (warning,) = warnings(caplog)
        assert f":{server.port} " in warning and PASSWORD not in caplog.text
        fresh = prompt(300, "up")
        until(lambda: engine.save(fresh) == [] and engine.find(fresh) == 288, 60)
        assert engine.load(fresh) == 288


@pytest.fixture
def slow(monkeypatch):
    put = FileStore.put
    monkeypatch.setattr(FileStore, "put", lambda *args: time.sleep(0.15) or put(*args))


def test_a_slow_store_drops_saves_and_holds_a_bounded_share_of_the_cache(start, slow, caplog):
    engine, saves = start(MLA), []
    for i in range(20):
        engine.prefixes.look_up(str(i), prompt(64, i))
        saves.append(engine.prefixes.save(str(i), range(4), 64))
    assert [bool(save) for save in saves] == [True] * 5 + [False] * 15  # a quarter of 80 blocks
    engine.start(saves=saves[:5])
    assert not any(result.error for result in engine.finish("poll_saves", 5))
    assert engine.prefixes.save("19", range(4), 64)
    (warning,) = warnings(caplog)
    assert "saves are being dropped" in warning


def test_a_save_that_takes_too_long_leaves_a_usable_head(start, slow):
    engine, tokens = start(KV, timeout=0.4, ring_size="64KiB"), prompt(1280)
    assert "dropped" in engine.save(tokens)[0].error
    assert 256 <= engine.load(tokens) < 1280


def test_a_load_that_waits_behind_slow_ones_is_given_up(start, monkeypatch):
    engine, get = start(MLA, lease=1), FileStore.get
    engine.save(tokens := prompt(64))
    monkeypatch.setattr(FileStore, "get", lambda *args: time.sleep(0.4) or get(*args))
    engine.prefixes.look_up("r", tokens)
    engine.start(
        loads=[kvconn.Load(str(i), engine.prefixes.grant("r"), range(4)) for i in range(8)]
    )
    errors = [result.error for result in engine.finish("poll", 8)]
    assert errors[0] is None and all("too slow" in error for error in errors[3:])


def test_an_entry_that_cannot_be_read_is_passed_over(start, tmp_path):
    engine = start(MLA)
    engine.save(TOKENS)
    (last := entry_files(tmp_path)[0]).unlink()
    last.mkdir()
    assert "damaged" in engine.load(TOKENS)
    assert engine.load(TOKENS) == 512


def test_every_save_is_reported_once_when_it_cannot_run(start):
    engine = start(KV)
    (rank,) = engine.ranks

    def save(seed):
        engine.prefixes.look_up("r", prompt(32, seed))
        return kvconn.Step(saves=[engine.prefixes.save("r", range(2), 32)])

    rank.bind(save("cut short"))
    rank.clear()
    assert "ended before" in engine.finish("poll_saves")[0].error
    rank.suspend()
    engine.start(saves=save("suspended").saves)
    assert "suspended" in engine.finish("poll_saves")[0].error
    rank.resume()
    assert engine.find(prompt(32, "cut short")) == engine.find(prompt(32, "suspended")) == 0
    assert len(engine.prefixes.ended()) == 2 and rank.poll_saves() == []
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
