"""A process that is out of threads, descriptors or memory fails a store's work, and lives on."""

import threading
from contextlib import closing, contextmanager

import numpy as np
import pytest

import kvconn
from kvconn import executor
from kvconn.config.options import Options
from kvconn.errors import Cause
from kvconn.store.backends.file import FileStore
from kvconn.store.host_pages import KeySpace, PageStore
from tests.helpers.limits import in_child, no_more_threads, spare_descriptors
from tests.helpers.peers import until
from tests.helpers.store.engines import MLA, Engine, prompt, warnings
from tests.helpers.store.places import place

TOKENS = prompt(512)
PAGES = KeySpace(bytes(32), {}, 4096)


def random_pages():
    return np.random.default_rng(0).integers(256, size=(2, 1, 4096), dtype=np.uint8)


def wait_for_idle_threads_to_end():
    def have_ended():
        names = {thread.name for thread in threading.enumerate()}
        return not names & {"kvconn-fetch", "kvconn-save", "kvconn-store"}

    until(have_ended)


def fail_and_recover(engine, limit, words):
    """Run a load and a save within the context `limit`, and then again without it."""
    engine.find(TOKENS)
    load = kvconn.Load("r", engine.prefixes.grant("r"), range(32))
    assert load.grant.tokens == 512
    fresh = prompt(256, words)
    engine.find(fresh)
    save = engine.prefixes.save("r", range(16), 256)
    with limit:
        engine.start(loads=[load], saves=[save])
        results = engine.finish("poll") + engine.finish("poll_saves")
    for result in results:
        assert result.cause == Cause.LOCAL_LIMIT
        assert words in result.error
    assert len(engine.prefixes.ended()) == 1
    assert engine.load(TOKENS) == 512
    engine.save(fresh)
    assert engine.load(fresh) == 256


def meet_real_limits(stores):
    executor.IDLE_SECONDS = 0.05
    for options in stores:
        with Engine([MLA], **options) as writer:
            writer.save(TOKENS)
        with Engine([MLA], **options) as engine:
            wait_for_idle_threads_to_end()
            fail_and_recover(engine, no_more_threads(), "cannot start a thread")
        with Engine([MLA], **options) as engine:
            wait_for_idle_threads_to_end()
            # Otherwise the calls could use a connection that is already open.
            backend = engine.ranks[0]._store.tiers.clients[0]._backend
            connections = getattr(backend, "_connections", 0)
            if connections:
                connections.drop_idle()
            fail_and_recover(engine, spare_descriptors(0), "out of file descriptors")

        source, dest = random_pages()
        with closing(PageStore(Options.parse(options))) as pages:
            assert pages.save(PAGES, ["page"], [[source]]) == [True]
            wait_for_idle_threads_to_end()
            with no_more_threads():
                assert pages.find(PAGES, ["page"], leading=True) == [False]
                assert pages.load(PAGES, ["page"], [[dest]]) == [False]
                assert pages.save(PAGES, ["other"], [[source]]) == [False]
            assert pages.load(PAGES, ["page"], [[dest]]) == [True]
        assert np.array_equal(source, dest)


@pytest.mark.slow
def test_no_threads_and_no_descriptors(tmp_path):
    with place("file", tmp_path) as (folder, _), place("redis", tmp_path) as (redis, _):
        in_child(meet_real_limits, [folder, redis])


def raising(error):
    def fail(*_):
        raise error

    return fail


@contextmanager
def no_memory_for_copies():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvconn.copy.host.run_on_host", raising(MemoryError()))
        yield


def test_no_memory(start):
    engine = start(MLA)
    engine.save(TOKENS)
    fail_and_recover(engine, no_memory_for_copies(), "out of memory")


@pytest.mark.parametrize("error", [MemoryError(), KeyError("a bug")], ids=repr)
def test_any_exception_is_a_miss_for_pages_and_the_store_comes_back(tmp_path, caplog, error):
    source, dest = random_pages()
    with closing(PageStore(Options.parse({"store": f"file://{tmp_path}"}))) as pages:
        assert pages.save(PAGES, ["page"], [[source]]) == [True]
        with pytest.MonkeyPatch.context() as patch:
            for method in ("find", "get", "get_split"):
                patch.setattr(FileStore, method, raising(error))
            assert pages.load(PAGES, ["page"], [[dest]]) == [False]
            assert pages.save(PAGES, ["other"], [[source]]) == [False]
            assert pages.find(PAGES, ["page"], leading=True) == [False]
        assert warnings(caplog)
        until(lambda: pages.load(PAGES, ["page"], [[dest]]) == [True])
    assert np.array_equal(source, dest)
