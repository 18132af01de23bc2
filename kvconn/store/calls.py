"""Calling a store on other threads, and waiting for as long as a call keeps moving.

Every wait for a store follows one rule:

    The call                                    The wait
    ends                                        returns its result, or raises StoreError
    has not moved for `timeout`                 raises StoreTimeout
    is still moving at the caller's deadline    raises StoreError, with the cause STORE_SLOW

A call that is still queued counts as moving while the calls ahead of it move.
"""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from kvconn.errors import Cause, Failure, StoreError, TransferError
from kvconn.executor import Executor
from kvconn.store.backends.base import timeout_message
from kvconn.store.backends.progress import CHECKS_PER_TIMEOUT, Progress

log = logging.getLogger(__name__)

T = TypeVar("T")

# One silent load may have met one bad entry or node. This many in a row show that the store is
# dead, and the loads behind them then fail without each waiting out a timeout of its own.
FAILURES_OF_A_DEAD_STORE = 2


class StoreTimeout(StoreError):
    """The caller gave up waiting for a silent store. The call may still be running."""

    def __init__(self, seconds: float) -> None:
        super().__init__(timeout_message(seconds), cause=Cause.TIMEOUT)


class Deadline(NamedTuple):
    """The time at which a caller gives up even on a store that is moving, and what it then says."""

    at: float
    message: str

    @classmethod
    def after(cls, seconds: float, subject: str) -> "Deadline":
        message = f"it is too slow: {subject} took over {seconds:g} s"
        return cls(time.monotonic() + seconds, message)

    def has_passed(self) -> bool:
        return time.monotonic() > self.at

    def check(self) -> None:
        if self.has_passed():
            raise StoreError(self.message, cause=Cause.STORE_SLOW)


class Call(NamedTuple, Generic[T]):
    """A call to the store that has been submitted."""

    future: Future[T]
    progress: Progress

    def give_up(self) -> None:
        """Keep the call from starting, or else end it at its next step, which frees its link."""
        self.future.cancel()
        self.progress.given_up = True


class StoreThreads:
    """The threads `kvconn-store` for one kind of work, and their running calls.

    Any thread may use it.
    """

    def __init__(self, threads: int, timeout: float) -> None:
        self._executor = Executor("kvconn-store", threads)
        self._timeout = timeout
        self._running: set[Progress] = set()

    def submit(self, function: Callable[..., T], *args: object) -> Call[T]:
        progress = Progress()
        return Call(self._executor.submit(self._run, progress, function, args), progress)

    def wait(self, call: Call[T], deadline: Deadline) -> T:
        """Return a call's result. Whatever goes wrong, raise nothing but StoreError."""
        future = call.future
        if not future.done():
            self._wait(partial(_has_ended, future), partial(self._reading_of, call), deadline)
        if error := future.exception():
            raise as_store_error(error)
        return future.result()

    def call(self, deadline: Deadline, function: Callable[..., T], *args: object) -> T:
        """Submit one call and wait for it. If the wait fails, the call is given up."""
        call = self.submit(function, *args)
        try:
            return self.wait(call, deadline)
        finally:
            call.give_up()

    def wait_until(self, is_ready: Callable[[float], bool], deadline: Deadline) -> None:
        """Wait for something that the running calls hold. `is_ready` may block for its argument."""
        self._wait(is_ready, self._reading_of_all, deadline)

    def close(self) -> None:
        self._executor.close()

    def _run(self, progress: Progress, function: Callable[..., T], args: tuple[object, ...]) -> T:
        self._running.add(progress)
        try:
            with progress.tracking():
                return function(*args)
        finally:
            self._running.remove(progress)

    def _wait(
        self, is_ready: Callable[[float], bool], read: Callable[[], object], deadline: Deadline
    ) -> None:
        interval = self._timeout / CHECKS_PER_TIMEOUT
        last_reading = None
        moved_at = math.inf
        while not is_ready(interval):
            reading = read()
            now = time.monotonic()
            if reading != last_reading:
                last_reading = reading
                moved_at = now
            elif now - moved_at >= self._timeout:
                raise StoreTimeout(self._timeout)
            deadline.check()

    def _reading_of(self, call: Call[T]) -> object:
        if call.progress in self._running:
            return call.progress.reading()
        return self._reading_of_all()

    def _reading_of_all(self) -> object:
        return {progress: progress.reading() for progress in self._running.copy()}


def as_store_error(error: BaseException) -> StoreError:
    """Turn any exception into a StoreError. One that looks like a bug is logged."""
    if isinstance(error, StoreError):
        return error
    failure = Failure.of(error)
    if not isinstance(error, TransferError) and failure.cause != Cause.LOCAL_LIMIT:
        log.error("kvconn: the store's work failed unexpectedly", exc_info=error)
    return StoreError(failure.message, cause=failure.cause)


def _has_ended(future: Future[T], seconds: float) -> bool:
    try:
        future.exception(seconds)
    except TimeoutError:
        return False
    return True
