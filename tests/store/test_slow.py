"""A store that is slow but moving is waited for, and one load's trouble stays its own."""

import os
import subprocess
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest

import kvconn
from kvconn.cli.child import Child
from kvconn.config.options import Options
from kvconn.errors import Cause
from kvconn.store.backends.base import name_of
from kvconn.store.backends.file import FileStore
from kvconn.store.backends.file.system_calls import SystemCalls
from kvconn.store.host_pages import KeySpace, PageStore
from tests.helpers.hosts import ip, two_hosts
from tests.helpers.limits import in_child
from tests.helpers.peers import until
from tests.helpers.store.contract import Client
from tests.helpers.store.engines import MLA, Engine, entry_files, prompt, warnings
from tests.helpers.store.places import place

TIMEOUT = 0.6
WIDE = replace(MLA, widths=(4032, 64), blocks=16)  # One chunk is one entry of 4 MiB.
CHUNK = prompt(256)
PAGE_BYTES = 4 << 20
PAGES = KeySpace(bytes(32), {}, PAGE_BYTES)


class Contributor(Client):
    """A client for a child process, whose memory holds a Mooncake store's entries."""

    def __init__(self, options):
        super().__init__(**options)

    def connect(self):
        self.find([bytes(32)])


@contextmanager
def slow_server(kind, folder):
    """Yield the options of a store on a host of its own, and a function that sets its speed."""
    with ExitStack() as stack:
        host, _ = stack.enter_context(two_hosts())
        ip("-n", host.name, "link", "set", "lo", "mtu", "1500")
        stack.enter_context(host.entered())  # Threads that start from here on are on that host too.
        options, _ = stack.enter_context(place(kind, folder))
        if kind == "mooncake":
            stack.enter_context(Child(Contributor, options)).call("connect")
            options = options | {"store_size": 0}

        def set_rate(rate):
            command = f"tc qdisc replace dev lo root tbf rate {rate} burst 16kb latency 50ms"
            subprocess.run(command.split(), check=True)

        yield options, set_rate


@contextmanager
def slow_folder(folder, monkeypatch):
    """Yield the same for a folder. Its disk has no cache, and moves 20 Mbit/s once it is slow."""
    real_read = os.preadv
    real_write = os.write

    def read(fd, buffers, offset, flags=0):
        if flags & os.RWF_NOWAIT:
            raise BlockingIOError
        return paced(real_read(fd, buffers, offset))

    def paced(count):
        time.sleep(count * 8 / 20e6)
        return count

    def slow_down(_):
        monkeypatch.setattr(os, "preadv", read)
        monkeypatch.setattr(os, "write", lambda fd, data: paced(real_write(fd, data)))

    monkeypatch.setattr("kvconn.store.backends.file._is_tmpfs", lambda _: False)
    yield {"store": f"file://{folder}"}, slow_down


@pytest.fixture(params=["file", "redis", "mooncake"])
def slow_store(request, tmp_path, monkeypatch):
    """Return the options of a store in which an entry of 4 MiB takes nearly three timeouts."""
    if request.param == "file":
        store = slow_folder(tmp_path, monkeypatch)
    else:
        store = slow_server(request.param, tmp_path)
    with store as (options, set_rate):
        set_rate("20mbit")
        yield options | {"timeout": TIMEOUT, "ring_size": "8MiB"}


def save_and_load_slowly(options):
    with Engine([WIDE], **options) as engine:
        (saved,) = until(lambda: engine.save(CHUNK, hand_off=True), 30)
        assert saved.error is None
        assert saved.seconds > 2 * TIMEOUT
        assert until(lambda: engine.load(CHUNK), 30) == 256


@pytest.mark.slow
def test_a_save_and_a_load_that_keep_moving_may_outlast_the_timeout(slow_store):
    if slow_store["store"].startswith("mooncake"):
        # Mooncake's threads last as long as their process, and stay on the host where they began.
        in_child(save_and_load_slowly, slow_store)
    else:
        save_and_load_slowly(slow_store)


@pytest.mark.slow
@pytest.mark.parametrize("slow_store", ["redis"], indirect=True)
def test_pages_that_keep_moving_may_outlast_the_timeout(slow_store, caplog):
    rng = np.random.default_rng(0)
    source, dest = rng.integers(256, size=(2, 1, PAGE_BYTES), dtype=np.uint8)
    with closing(PageStore(Options.parse(slow_store))) as store:
        assert store.save(PAGES, ["page"], [[source]]) == [True]
        assert store.load(PAGES, ["page"], [[dest]]) == [True]
    assert np.array_equal(source, dest)
    assert not warnings(caplog)


@pytest.mark.slow
def test_a_trickle_ends_with_the_lease_and_gives_the_link_back(tmp_path):
    with (
        slow_server("redis", tmp_path) as (options, set_rate),
        Engine([WIDE], timeout=TIMEOUT, lease=1, ring_size="8MiB", **options) as engine,
    ):
        engine.save(CHUNK)
        set_rate("2mbit")  # The chunk would take 17 s.
        assert engine.failed_load(CHUNK).cause == Cause.STORE_SLOW

        def is_link_idle():
            sockets = subprocess.run(["ss", "-Htn"], capture_output=True, text=True).stdout
            return all(line.split()[2] == "0" for line in sockets.splitlines())

        until(is_link_idle, 8)


def test_a_lookup_that_keeps_moving_is_no_outage(start, monkeypatch):
    engine = start(replace(MLA, blocks=160), timeout=2)
    tokens = prompt(2560)
    engine.save(tokens)
    real_status = SystemCalls.status

    def slow_status(system, path):
        time.sleep(0.1)
        return real_status(system, path)

    monkeypatch.setattr(SystemCalls, "status", slow_status)
    assert engine.find(tokens) == 2560


# Loads that share a rank.


def load_of(engine, name, tokens):
    """Save a prompt, and return a load of it."""
    engine.save(tokens)
    assert engine.find(tokens) == len(tokens)
    return kvconn.Load(name, engine.prefixes.grant("r"), range(80))


@pytest.fixture
def before_get(monkeypatch):
    """Return a function that makes every folder call `action` before it reads one of `files`."""
    real_get = FileStore.get

    def before_get(files, action):
        names = {file.name for file in files}

        def get(store, keys, buffers):
            if name_of(keys[0]) in names:
                action()
            return real_get(store, keys, buffers)

        monkeypatch.setattr(FileStore, "get", get)

    return before_get


def causes_of(engine, loads):
    """Run loads in one step. Return each one's name and cause, in the order of their ends."""
    engine.start(loads=loads)
    return [(result.request_id, result.cause) for result in engine.finish("poll", len(loads))]


def test_a_load_that_hangs_does_not_fail_sound_ones_behind_it(start, tmp_path, before_get):
    engine = start(MLA, timeout=TIMEOUT)
    hung = load_of(engine, "hung", CHUNK)
    test_ended = threading.Event()
    before_get(entry_files(tmp_path), test_ended.wait)
    sound = [load_of(engine, name, prompt(256, name)) for name in "ab"]
    causes = causes_of(engine, [hung, *sound])
    test_ended.set()
    assert causes == [("hung", Cause.TIMEOUT), ("a", None), ("b", None)]


def test_a_prompt_whose_save_hangs_does_not_fail_the_save_of_another(start, monkeypatch):
    """The prompt's second save fails with its first, which is no second sign of a dead store."""
    engine = start(MLA, timeout=TIMEOUT)
    engine.find(prompt(512))
    saves = [engine.prefixes.save("r", range(32), stop, hand_off=True) for stop in (256, 512)]
    engine.find(prompt(256, "sound"))
    saves.append(engine.prefixes.save("r", range(32, 48), 256, hand_off=True))
    real_put = FileStore.put
    test_ended = threading.Event()

    def hang_once(*_):
        monkeypatch.setattr(FileStore, "put", real_put)
        test_ended.wait()

    monkeypatch.setattr(FileStore, "put", hang_once)
    engine.start(saves=saves)
    causes = [result.cause for result in engine.finish("poll_saves", 3)]
    test_ended.set()
    assert causes == [Cause.TIMEOUT, Cause.TIMEOUT, None]


def test_a_slow_load_does_not_use_up_the_time_of_those_behind_it(start, tmp_path, before_get):
    engine = start(MLA, lease=1, ring_size="64KiB")
    slow = load_of(engine, "slow", prompt(1280))
    before_get(entry_files(tmp_path), lambda: time.sleep(0.6))
    sound = load_of(engine, "sound", prompt(512, "sound"))
    assert causes_of(engine, [slow, sound]) == [("slow", Cause.STORE_SLOW), ("sound", None)]


def test_short_loads_go_ahead_of_a_long_one_but_cannot_starve_it(start, tmp_path, before_get):
    engine = start(MLA, ring_size="64KiB")
    tokens = prompt(1024)
    long = load_of(engine, "long", tokens)
    reading = threading.Event()
    queued = threading.Event()
    before_get(entry_files(tmp_path), lambda: (reading.set(), queued.wait()))
    short = replace(load_of(engine, "short", prompt(256, "short")), blocks=range(64, 80))
    expected = engine.memory_with(range(64), tokens)
    engine.start(loads=[long])
    assert reading.wait(10)
    engine.start(loads=[short] * 6)
    queued.set()
    results = engine.finish("poll", 7)
    assert [result.request_id for result in results] == ["short"] * 4 + ["long"] + ["short"] * 2
    assert not any(result.error for result in results)
    engine.assert_memory(engine.memory_with(range(64, 80), prompt(256, "short"), base=expected))


def test_a_batch_of_pages_that_hangs_does_not_fail_the_next(tmp_path, before_get):
    rng = np.random.default_rng(0)
    source, dest = rng.integers(256, size=(2, 1, 4096), dtype=np.uint8)
    pages = KeySpace(bytes(32), {}, 4096)
    test_ended = threading.Event()
    options = Options.parse({"store": f"file://{tmp_path}", "timeout": TIMEOUT})
    with closing(PageStore(options)) as store:
        store.save(pages, ["hung"], [[source]])
        before_get(entry_files(tmp_path), test_ended.wait)
        store.save(pages, ["sound"], [[source]])
        assert store.load(pages, ["hung"], [[dest]]) == [False]
        assert store.load(pages, ["sound"], [[dest]]) == [True]
    test_ended.set()
    assert np.array_equal(source, dest)
