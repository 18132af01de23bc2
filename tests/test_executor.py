"""The thread pool: order, errors, cancelling, and ending."""

import subprocess
import sys
import threading
from contextlib import closing

import pytest

from kvconn.executor import Executor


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
