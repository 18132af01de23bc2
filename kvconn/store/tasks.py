"""A queue of loads or of saves, which runs them in turn and reports each exactly once.

State     Event                                        Reported as
waiting   its turn comes                               (it is now running)
waiting   a much longer load lets it go ahead          (it is now running)
waiting   `settle` is called                           failed: the connector has stopped
waiting   no thread can start for it                   failed: a local limit
waiting   two in a row before it get no answer         failed: the store did not answer
running   it ends, and no longer touches the cache     its own result
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from kvconn.errors import Cause, Failure
from kvconn.executor import Executor
from kvconn.loads import STOPPED, Result
from kvconn.store.calls import FAILURES_OF_A_DEAD_STORE, as_store_error

Report = Callable[[Result], None]


class Skipped(Exception):
    """A save has failed without calling the store, so it says nothing of the store's health."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(eq=False)
class Task:
    """A load or a save, reduced to what is needed to run it and to report it."""

    run: Callable[[], Result]
    failed: Callable[[Failure], Result]
    report: Report
    tokens: int
    yields_until: float = 0.0  # Until this time, tasks that do not yield go ahead of it.


class TaskQueue:
    """The waiting loads or saves, and the one thread that runs them. Any thread may use it.

    Whoever takes a task out of the queue must report it, and only one thread can take it.
    """

    def __init__(self, name: str) -> None:
        self._executor = Executor(name)
        self._waiting: dict[Task, bool] = {}  # An ordered set, with the oldest first.
        self._timeouts_in_a_row = 0

    def submit(self, task: Task) -> None:
        self._waiting[task] = True
        future = self._executor.submit(self._run_next)
        if future.done() and (error := future.exception()):
            self._fail(task, Failure.of(error))

    def waiting_within(self, tokens: int) -> list[Task]:
        """Return the waiting tasks that have at most this many tokens, with the oldest first."""
        return [task for task in self._waiting.copy() if 0 < task.tokens <= tokens]

    def run(self, task: Task) -> None:
        """Run and report a task, unless it has already left the queue. This does not raise."""
        if not self._take(task):
            return
        try:
            result = task.run()
        except Skipped as skipped:
            task.report(task.failed(skipped.failure))
            return
        except ValueError as error:
            result = task.failed(Failure.of(error))
        except Exception as error:
            result = task.failed(Failure.of(as_store_error(error)))
        task.report(result)
        failure = result.failure
        if failure and failure.cause == Cause.TIMEOUT:
            self._timeouts_in_a_row += 1
            if self._timeouts_in_a_row >= FAILURES_OF_A_DEAD_STORE:
                self._fail_waiting(failure)
        else:
            self._timeouts_in_a_row = 0

    def settle(self) -> None:
        self._fail_waiting(STOPPED)
        self._executor.wait_idle()

    def close(self) -> None:
        self._executor.close()
        self._executor.join()

    def _run_next(self) -> None:
        """Run the task whose turn it is. Each submitted task makes one call, so none is left."""
        waiting = self._waiting.copy()
        if waiting:
            now = time.monotonic()
            self.run(min(waiting, key=lambda task: task.yields_until > now))

    def _take(self, task: Task) -> bool:
        return self._waiting.pop(task, False)

    def _fail(self, task: Task, failure: Failure) -> None:
        if self._take(task):
            task.report(task.failed(failure))

    def _fail_waiting(self, failure: Failure) -> None:
        for task in self._waiting.copy():
            self._fail(task, failure)
