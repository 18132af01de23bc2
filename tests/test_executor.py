"""The thread pool: order, errors, cancelling, and ending."""

import subprocess
import sys
import threading
from contextlib import closing

import pytest

from kvconn.errors import Cause, cause_of
from kvconn.executor import Executor
from tests.helpers.limits import in_child, no_more_threads
from tests.helpers.peers import until


@pytest.fixture
def executor():
    with closing(Executor("test")) as executor:
        yield executor
    executor.join()


def test_one_thread_runs_calls_in_order_and_outlives_an_error(executor):
    seen = []
    executor.submit(seen.append, 1)
    failed = executor.submit(int, "no number")
    executor.submit(seen.append, 2)
    executor.wait_idle()
    assert seen == [1, 2]
    assert isinstance(failed.exception(0), ValueError)


def test_a_call_that_exits_does_not_end_its_thread(executor):
    assert isinstance(executor.submit(sys.exit).exception(10), SystemExit)
    assert executor.submit(int, "1").result(10) == 1


def test_cancelling_spares_the_running_call_and_waiting_awaits_it(executor):
    started = threading.Event()
    may_end = threading.Event()

    def block():
        started.set()
        return may_end.wait(10)

    running = executor.submit(block)
    waiting = executor.submit(int)
    assert started.wait(10)
    executor.cancel_waiting()
    assert waiting.cancelled()
    assert not running.done()

    threading.Timer(0.05, may_end.set).start()
    executor.wait_idle()
    assert running.result(0) is True


def test_a_call_that_hangs_does_not_keep_the_process_alive():
    code = "import time, kvconn.executor as e; e.Executor('test').submit(time.sleep, 600)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=30)


def count_threads(name):
    return sum(thread.name == name for thread in threading.enumerate())


def test_threads_start_on_demand_up_to_the_limit_and_end_when_idle(monkeypatch):
    monkeypatch.setattr("kvconn.executor.IDLE_SECONDS", 0.05)
    may_end = threading.Event()
    with closing(Executor("on-demand", threads=3)) as executor:
        counts = [count_threads("on-demand")]
        for _ in range(4):
            executor.submit(may_end.wait, 10)
            counts.append(count_threads("on-demand"))
        assert counts == [0, 1, 2, 3, 3]
        may_end.set()
        until(lambda: count_threads("on-demand") == 0)
        assert executor.submit(int, "7").result(10) == 7


def test_no_call_is_lost_to_a_thread_that_is_ending(monkeypatch):
    monkeypatch.setattr("kvconn.executor.IDLE_SECONDS", 0)
    with closing(Executor("test", threads=2)) as executor:
        for number in range(300):
            assert executor.submit(int, number).result(10) == number


def test_a_call_after_closing_fails_at_once(executor):
    executor.close()
    assert cause_of(executor.submit(int).exception(0)) == Cause.CONNECTION


def submit_without_threads():
    may_end = threading.Event()
    busy = Executor("test", threads=2)
    busy.submit(may_end.wait, 10)
    fresh = Executor("test")
    with no_more_threads():
        assert cause_of(fresh.submit(int).exception(0)) == Cause.LOCAL_LIMIT
        waiting = busy.submit(int, "1")
        assert not waiting.done()
        may_end.set()
        assert waiting.result(10) == 1
    assert fresh.submit(int, "2").result(10) == 2


@pytest.mark.slow
def test_a_call_fails_for_want_of_a_thread_only_if_there_is_none():
    in_child(submit_without_threads)
