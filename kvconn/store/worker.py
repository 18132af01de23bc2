"""A rank's side of a store: it runs loads and saves, and reports each of them exactly once.

Loads run in turn on the thread `kvconn-fetch` and saves on `kvconn-save`, so that a load never
waits behind a save. Those two threads drive the GPU. They leave every call that may hang to the
`kvconn-store` threads, and wait for it as calls.py describes. Each load or save has these states:

    State     Event                                        Reported as
    waiting   its turn comes                               (it is now running)
    waiting   a much longer load lets it go ahead          (it is now running)
    waiting   `settle` is called                           failed: the connector has stopped
    waiting   no thread can start for it                   failed: a local limit
    waiting   two in a row before it get no answer         failed: the store did not answer
    running   it ends, and no longer touches the cache     its own result
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from kvconn.config.options import STORE
from kvconn.copy.base import Fence
from kvconn.errors import Cause, Failure
from kvconn.executor import Executor
from kvconn.loads import STOPPED, Load, LoadJob, Result
from kvconn.rank import Rank
from kvconn.store.calls import FAILURES_OF_A_DEAD_STORE, Deadline, as_store_error
from kvconn.store.client import StoreClient
from kvconn.store.keys import Prefix
from kvconn.store.reader import BadEntries, LoadPipeline, StoreReader
from kvconn.store.save import Save
from kvconn.store.staging import pin_store
from kvconn.store.writer import StoreWriter
from kvconn.tracing import span

REMEMBERED_FAILED_SAVES = 256
# A load lets those go ahead that are at least this many times shorter.
SHORTER_FACTOR = 4
# A load has `lease` from its start, so that a slow one ahead of it does not use up its time. With
# its wait in the queue it has this many times as long.
LEASES_WITH_WAITING = 2

Report = Callable[[Result], None]


class StoreJob(LoadJob):
    """A load of a stored prefix."""

    def __init__(self, load: Load, fence: Fence, prefix: Prefix) -> None:
        super().__init__(load, fence)
        self.prefix = prefix

    def failed(self, failure: Failure) -> Result:
        # Prefixes.report knows a store's results by their backend, even if they are failures.
        return replace(super().failed(failure), backend=STORE)


def unsaved(save: Save, failure: Failure) -> Result:
    """Return the result of a save that failed, or that never began."""
    return Result(
        save.request_id,
        error=failure.message,
        backend=STORE,
        cause=failure.cause,
        save_number=save.number,
    )


class _Skipped(Exception):
    """A save has failed without calling the store, so it says nothing of the store's health."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(eq=False)
class _Task:
    """A load or a save, reduced to what is needed to run it and to report it."""

    run: Callable[[], Result]
    failed: Callable[[Failure], Result]
    report: Report
    tokens: int


class _TaskQueue:
    """The waiting loads or saves, and the one thread that runs them. Any thread may use it.

    Whoever takes a task out of the queue must report it, and only one thread can take it.
    """

    def __init__(self, name: str) -> None:
        self._executor = Executor(name)
        self._waiting: dict[_Task, bool] = {}  # An ordered set, with the oldest first.
        self._timeouts_in_a_row = 0

    def submit(self, task: _Task) -> None:
        self._waiting[task] = True
        future = self._executor.submit(self.run, task)
        if future.done() and (error := future.exception()):
            self._fail(task, Failure.of(error))

    def waiting_within(self, tokens: int) -> list[_Task]:
        """Return the waiting tasks that have at most this many tokens, with the oldest first."""
        return [task for task in self._waiting.copy() if 0 < task.tokens <= tokens]

    def run(self, task: _Task) -> None:
        """Run and report a task, unless it has already left the queue. This does not raise."""
        if not self._take(task):
            return
        try:
            result = task.run()
        except _Skipped as skipped:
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

    def _take(self, task: _Task) -> bool:
        return self._waiting.pop(task, False)

    def _fail(self, task: _Task, failure: Failure) -> None:
        if self._take(task):
            task.report(task.failed(failure))

    def _fail_waiting(self, failure: Failure) -> None:
        for task in self._waiting.copy():
            self._fail(task, failure)


class _LoadTurn:
    """One load's time limit, and the shorter loads that it lets go ahead. `kvconn-fetch` owns it.

    Together those have no more tokens than the load itself, so they cannot starve it.
    """

    def __init__(self, loads: _TaskQueue, tokens: int, submitted_at: float, lease: float) -> None:
        self._loads = loads
        self._short_tokens = tokens // SHORTER_FACTOR
        self._spare_tokens = tokens
        self._own = Deadline.after(lease, "a load")
        seconds = LEASES_WITH_WAITING * lease
        message = f"it is too slow: a load and those ahead of it took over {seconds:g} s"
        self._overall = Deadline(submitted_at + seconds, message)

    def deadline(self) -> Deadline:
        return min(self._own, self._overall)

    def let_short_loads_go(self, pipeline: LoadPipeline) -> None:
        for task in self._loads.waiting_within(self._short_tokens):
            if task.tokens > self._spare_tokens:
                return
            self._spare_tokens -= task.tokens
            pipeline.drain()
            began = time.monotonic()
            self._loads.run(task)
            self._own = self._own._replace(at=self._own.at + time.monotonic() - began)
            pipeline.deadline = self.deadline()


class _FailedSave(NamedTuple):
    number: int
    failure: Failure


class StoreWork:
    """A rank's store client, reader, writer and two threads. The model's thread calls it.

    `name` is the rank's `Endpoint.store_name`. A `report` function may be called on any thread.
    """

    def __init__(self, rank: Rank, name: bytes) -> None:
        self._rank = rank
        self._failed_saves: deque[_FailedSave] = deque(maxlen=REMEMBERED_FAILED_SAVES)
        with ExitStack() as stack:
            client = StoreClient(rank.options, moves_kv=True)
            stack.callback(client.close)
            pinned = pin_store(rank, client)
            if pinned:
                stack.callback(pinned.close)
            self._writer = StoreWriter(rank, client, pinned, name)
            stack.callback(self._writer.close)
            self._reader = StoreReader(rank, client, pinned)
            stack.callback(self._reader.close)
            self._loads = stack.enter_context(closing(_TaskQueue("kvconn-fetch")))
            self._saves = stack.enter_context(closing(_TaskQueue("kvconn-save")))
            stack.callback(self.settle)
            self._stack = stack.pop_all()

    def load(self, job: StoreJob, report: Report) -> None:
        run = partial(self._load, job, time.monotonic())
        self._loads.submit(_Task(run, job.failed, report, job.stop - job.start))

    def save(self, save: Save, fence: Fence, report: Report) -> None:
        """Start a save, which reads the cache only after `fence`."""
        run = partial(self._save, save, fence, time.monotonic())
        failed = partial(self._save_failed, save)
        self._saves.submit(_Task(run, failed, report, save.stop - save.start))

    def settle(self) -> None:
        """Fail the loads and saves that are waiting, and return once the running ones end."""
        self._loads.settle()
        self._saves.settle()

    def close(self) -> None:
        self._stack.close()

    def _load(self, job: StoreJob, submitted_at: float) -> Result:
        turn = _LoadTurn(self._loads, job.stop - job.start, submitted_at, self._rank.options.lease)
        try:
            with span("copy", job.request_id):
                nbytes = self._reader.read(
                    job, job.prefix, turn.deadline(), turn.let_short_loads_go
                )
        except BadEntries as error:
            return replace(job.failed(Failure.of(error)), unusable_keys=error.unusable_keys)
        return job.succeeded(STORE, nbytes)

    def _save(self, save: Save, fence: Fence, submitted_at: float) -> Result:
        for earlier in list(self._failed_saves):  # The model's thread may add one meanwhile.
            if earlier.number == save.follows:
                raise _Skipped(earlier.failure)
        began = time.monotonic()
        with span("wait", save.request_id), self._rank.copier.device_context():
            fence.synchronize()
        computed_at = time.monotonic()
        # The wait for the model to compute the KV does not count against the store.
        drop_at = submitted_at + save.seconds + (computed_at - began)
        with span("save", save.request_id):
            nbytes = self._writer.write(save, drop_at)
        return Result(
            save.request_id,
            backend=STORE,
            nbytes=nbytes,
            seconds=time.monotonic() - computed_at,
            save_number=save.number,
        )

    def _save_failed(self, save: Save, failure: Failure) -> Result:
        """Remember a failure, so that the prompt's later saves fail for the same reason."""
        self._failed_saves.append(_FailedSave(save.number, failure))
        return unsaved(save, failure)
