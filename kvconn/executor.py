"""The thread pool on which kvconn runs calls that may block or hang.

The standard ThreadPoolExecutor joins its threads when the interpreter exits, so one hung store or
peer would keep an engine from ending. These threads are daemons, and a caller chooses whether to
wait for them.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class _Call(NamedTuple):
    future: Future[Any]
    function: Callable[..., Any]
    args: tuple[Any, ...]


class Executor:
    """A queue of calls and the threads that run them. Any thread may use it.

    Calls start in the order in which they were submitted, so one thread runs them in turn.
    """

    def __init__(self, name: str, threads: int = 1) -> None:
        # A store makes one call for each entry, and a queue.Queue would double the cost of each.
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()  # None ends one thread.
        self._unfinished: dict[Future[Any], None] = {}  # An ordered set, with the oldest first.
        self._threads: list[threading.Thread] = []
        try:
            for _ in range(threads):
                thread = threading.Thread(target=self._work, name=name, daemon=True)
                thread.start()
                self._threads.append(thread)
        except RuntimeError:  # The process is out of threads.
            self.close()
            raise

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = Future()
        self._unfinished[future] = None
        self._calls.put(_Call(future, function, args))
        return future

    def cancel_waiting(self) -> None:
        """Cancel the calls that have not started. Their futures' callbacks run on this thread."""
        for future in self._unfinished.copy():
            future.cancel()  # This does nothing to a call that is running.

    def wait_idle(self) -> None:
        """Return once every call submitted so far has ended or was cancelled."""
        wait(self._unfinished.copy())

    def close(self) -> None:
        """Let the threads end after the calls submitted so far. This does not wait for them."""
        for _ in self._threads:
            self._calls.put(None)

    def join(self) -> None:
        """Wait for the threads to end, after `close`."""
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while call := self._calls.get():
            _run(call)
            del self._unfinished[call.future]
            del call  # An idle thread must not keep the last call's buffers alive.


def _run(call: _Call) -> None:
    if not call.future.set_running_or_notify_cancel():
        return
    try:
        result = call.function(*call.args)
    except Exception as error:
        call.future.set_exception(error)
    else:
        call.future.set_result(result)
