"""The thread pool on which kvconn runs calls that may block or hang.

The standard ThreadPoolExecutor joins its threads when the interpreter exits, so one hung store or
peer would keep an engine from ending. These threads are daemons, and a caller chooses whether to
wait for them.
"""

import ctypes
import mmap
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from kvconn.errors import Cause, OutOfThreads, TransferError

IDLE_SECONDS = 5.0  # A thread ends once it has had no call for this long.
SPARE_BYTES = 16 << 20  # This is room for a thread's stack, and as much again.

T = TypeVar("T")


class _Call(NamedTuple):
    future: Future[Any]
    function: Callable[..., Any]
    args: tuple[Any, ...]


def require_memory() -> None:
    """Raise OSError if the process has almost reached its limit on memory. This touches none."""
    mmap.mmap(-1, SPARE_BYTES, mmap.MAP_PRIVATE).close()


def return_freed_memory() -> None:
    """Give the system the memory that threads have freed, which glibc would keep for each one."""
    with suppress(AttributeError):  # Other C libraries lack the function.
        ctypes.CDLL(None).malloc_trim(0)


def start_thread(name: str, function: Callable[..., object], *args: Any) -> threading.Thread:
    """Run `function` on a new daemon thread, or raise OutOfThreads."""
    try:
        require_memory()  # `start` never returns if the new thread runs out of memory at once.
        thread = threading.Thread(target=function, args=args, name=name, daemon=True)
        thread.start()
    except (RuntimeError, MemoryError, OSError) as error:
        raise OutOfThreads from error
    return thread


class Executor:
    """A queue of calls and the threads that run them. Any thread may use it.

    A thread starts when a call finds none free, up to `threads` of them, and ends when it has been
    idle. Calls start in the order in which they were submitted, so one thread runs them in turn.
    """

    def __init__(self, name: str, threads: int = 1) -> None:
        self._name = name
        self._limit = threads
        # A store makes one call for each entry, and a queue.Queue would double the cost of each.
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()  # None ends one thread.
        self._unfinished: dict[Future[Any], None] = {}  # An ordered set, with the oldest first.
        self._lock = threading.Lock()  # It keeps a thread from ending just as a call is queued.
        self._threads: set[threading.Thread] = set()
        self._closed = False

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        """Queue a call. This never raises, so check the future even if the call cannot fail.

        If no further thread can start, the call waits for those that exist. If there are none, the
        future that is returned has already failed with OutOfThreads.
        """
        future: Future[T] = Future()
        with self._lock:
            try:
                self._provide_thread()
            except TransferError as error:
                future.set_exception(error)
            else:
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
        with self._lock:
            self._closed = True
            for _ in self._threads:
                self._calls.put(None)

    def join(self) -> None:
        """Wait for the threads to end, after `close`."""
        for thread in self._threads.copy():
            thread.join()

    def _provide_thread(self) -> None:
        """Start a thread if one more call needs it. Raise if no thread would ever run that call."""
        if self._closed:
            raise TransferError("kvconn is closing", cause=Cause.CONNECTION)
        running = len(self._threads)
        if running > len(self._unfinished) or running >= self._limit:
            return
        try:
            self._threads.add(start_thread(self._name, self._work))
        except OutOfThreads:
            if not running:
                raise

    def _work(self) -> None:
        while call := self._next_call():
            _run(call)
            del self._unfinished[call.future]
            del call  # An idle thread must not keep the last call's buffers alive.

    def _next_call(self) -> _Call | None:
        """Wait for a call. Return None if this thread should end."""
        while True:
            try:
                return self._calls.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._calls.empty():
                        self._threads.remove(threading.current_thread())
                        return None


def _run(call: _Call) -> None:
    if not call.future.set_running_or_notify_cancel():
        return
    try:
        result = call.function(*call.args)
    except BaseException as error:  # Even SystemExit must not end a thread that still counts.
        call.future.set_exception(error)
    else:
        call.future.set_result(result)
