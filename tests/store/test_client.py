"""The store client's health, deadlines, warnings and deny-list."""

import logging
import threading
from contextlib import ExitStack, closing

import pytest

from kvconn.config.options import Options
from kvconn.errors import Cause, Failure, StoreError
from kvconn.store import client as client_module
from kvconn.store.backends.file import FileStore
from kvconn.store.backends.progress import note_progress
from kvconn.store.calls import Deadline, StoreTimeout
from kvconn.store.client import StoreClient
from tests.helpers.peers import until
from tests.helpers.store.engines import warnings

REFUSED = Failure("it refuses connections", Cause.CONNECTION)


@pytest.fixture
def open_client(tmp_path, monkeypatch):
    monkeypatch.setattr(client_module, "PROBE_SECONDS", 0.01)
    options = Options.parse({"store": f"file://{tmp_path}", "timeout": 0.2})
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(closing(StoreClient(options, **settings)))


def test_a_store_is_down_until_it_answers_a_probe(open_client, monkeypatch):
    def fail(*_):
        raise StoreError("it is still starting")

    client = open_client()
    assert client.outage() is None
    with monkeypatch.context() as patch:
        patch.setattr(FileStore, "find", fail)
        client.mark_down(REFUSED)
        until(lambda: client.outage() == Failure("it is still starting"))
    until(lambda: client.outage() is None)


def test_a_probe_outlives_an_unexpected_exception(open_client, monkeypatch):
    client = open_client()
    with monkeypatch.context() as patch:
        patch.setattr(FileStore, "find", lambda *_: 1 / 0)
        client.mark_down(REFUSED)
        until(lambda: client.outage() == Failure("division by zero"))
    until(lambda: client.outage() is None)


def test_a_watched_call_that_trickles_is_an_outage_after_the_timeout(open_client):
    client = open_client()

    def is_too_slow():
        note_progress()
        outage = client.outage()
        return outage and outage.cause == Cause.STORE_SLOW

    with client.watch():
        until(is_too_slow)


def test_a_watched_call_that_hangs_is_an_outage_until_it_ends(open_client):
    client = open_client()
    with client.watch():
        assert until(client.outage) == Failure("it did not answer within 0.05 s", Cause.TIMEOUT)
    assert client.outage() is None


def test_a_closed_client_stays_unusable(open_client):
    client = open_client()
    client.close()
    assert client.outage()


def test_a_call_that_was_given_up_before_it_began_never_runs(open_client):
    threads = open_client().add_threads(1)
    deadline = Deadline.after(30, "the test")
    unblock = threading.Event()
    ran = threading.Event()
    threads.submit(unblock.wait)
    with pytest.raises(StoreTimeout) as raised:
        threads.call(deadline, ran.set)
    unblock.set()
    threads.call(deadline, unblock.wait)  # The one thread has now passed the call.
    assert raised.value.cause == Cause.TIMEOUT
    assert not ran.is_set()


def test_a_refused_save_does_not_hide_the_warning_of_an_outage(open_client, caplog):
    client = open_client()
    for _ in range(2):
        client.warn(Failure("it is read-only"), still_readable=True)
        client.warn(REFUSED)
    assert len(warnings(caplog)) == 2


def test_warnings_go_by_cause_and_not_by_words(open_client, caplog):
    client = open_client()
    causes = [Cause.DAMAGED, Cause.EVICTED, Cause.NO_ROOM, Cause.STORE_SLOW, Cause.TIMEOUT]
    for cause in causes:
        client.warn(Failure("the same words", cause))
    assert len(warnings(caplog)) == len(causes)
    # These two are further signs of the outage that the timeout showed.
    for cause in [*causes, Cause.CONNECTION, Cause.OTHER]:
        client.warn(Failure(f"other words for {cause}", cause))
    assert len(warnings(caplog)) == len(causes)


@pytest.mark.parametrize(("warn_each_outage", "expected"), [(False, 1), (True, 2)])
def test_a_second_outage_has_a_warning_only_if_asked(
    open_client, caplog, warn_each_outage, expected
):
    caplog.set_level(logging.INFO, "kvconn")
    client = open_client(warn_each_outage=warn_each_outage)
    client.warn(REFUSED)
    client.mark_down(REFUSED)
    until(lambda: "is back" in caplog.text)
    client.warn(REFUSED)
    assert len(warnings(caplog)) == expected


def test_the_deny_list_hides_entries_and_forgets_the_oldest(open_client, monkeypatch):
    monkeypatch.setattr(client_module, "MAX_DENIED_KEYS", 2)
    client = open_client()
    keys = [bytes([number]) * 32 for number in range(3)]
    access_times = [3, 2, 1]
    client.put(keys, [memoryview(b"value")] * 3, access_times)
    client.deny(keys)
    assert client.find(keys, access_times) == [True, True, True]
    assert client.find_usable(keys, access_times) == [True, False, False]
    client.clear_deny_list()
    assert client.find_usable(keys, access_times) == [True, True, True]
