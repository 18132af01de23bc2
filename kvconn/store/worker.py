"""A rank's side of a store: it runs loads and saves, and reports each of them exactly once.

Loads run in turn on the thread `kvconn-fetch` and saves on `kvconn-save`, so that a load never
waits behind a save. Those two threads drive the GPU. They leave every call that may hang to the
`kvconn-store` threads, and wait for it with a deadline. Each load or save has these states:

    State     Event                                        Reported as
    waiting   its turn comes                               (it is now running)
    waiting   `settle` is called                           failed: the connector has stopped
    waiting   the running one gets no answer in time       failed: the store did not answer
    running   it ends, and no longer touches the cache     its own result
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kvconn.config.options import STORE
from kvconn.copy.base import Fence
from kvconn.errors import Failure, TransferError
from kvconn.executor import Executor
from kvconn.loads import STOPPED, Load, LoadJob, Result
from kvconn.rank import Rank
from kvconn.store.client import StoreClient, StoreTimeout
from kvconn.store.keys import Prefix
from kvconn.store.reader import BadEntries, StoreReader
from kvconn.store.save import Save
from kvconn.store.staging import pin_store
from kvconn.store.writer import StoreWriter
from kvconn.tracing import span

log = logging.getLogger(__name__)

REMEMBERED_FAILED_SAVES = 256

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


class _Task(NamedTuple):
    """A load or a save, reduced to what is needed to run it and to report it."""

    run: Callable[[], Result]
    failed: Callable[[Failure], Result]
    report: Report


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
        self._settling = False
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
            self._loads = _start_thread("kvconn-fetch", stack)
            self._saves = _start_thread("kvconn-save", stack)
            stack.callback(self.settle)
            self._stack = stack.pop_all()

    def load(self, job: StoreJob, report: Report) -> None:
        run = partial(self._load, job, time.monotonic())
        self._submit(self._loads, _Task(run, job.failed, report))

    def save(self, save: Save, fence: Fence, report: Report) -> None:
        """Start a save, which reads the cache only after `fence`."""
        run = partial(self._save, save, fence, time.monotonic())
        failed = partial(self._save_failed, save)
        self._submit(self._saves, _Task(run, failed, report))

    def settle(self) -> None:
        """Fail the loads and saves that are waiting, and return once the running ones end."""
        self._settling = True
        try:
            for executor in (self._loads, self._saves):
                executor.cancel_waiting()
                executor.wait_idle()
        finally:
            self._settling = False

    def close(self) -> None:
        self._stack.close()

    def _submit(self, executor: Executor, task: _Task) -> None:
        future = executor.submit(self._run, executor, task)
        future.add_done_callback(partial(self._report_if_cancelled, task))

    def _run(self, executor: Executor, task: _Task) -> None:
        try:
            result = task.run()
        except Exception as error:
            if not isinstance(error, TransferError | ValueError):
                log.exception("kvconn: the store's work failed unexpectedly")
            task.report(task.failed(Failure.of(error)))
            if isinstance(error, StoreTimeout):
                executor.cancel_waiting()  # Each waiting task would time out in turn.
        else:
            task.report(result)

    def _report_if_cancelled(self, task: _Task, future: Future[None]) -> None:
        if not future.cancelled():
            return
        timed_out = Failure.of(StoreTimeout(self._rank.options.timeout))
        task.report(task.failed(STOPPED if self._settling else timed_out))

    def _load(self, job: StoreJob, submitted_at: float) -> Result:
        deadline = submitted_at + self._rank.options.lease
        try:
            with span("copy", job.request_id):
                nbytes = self._reader.read(job, job.prefix, deadline)
        except BadEntries as error:
            return replace(job.failed(Failure.of(error)), unusable_keys=error.unusable_keys)
        return job.succeeded(STORE, nbytes)

    def _save(self, save: Save, fence: Fence, submitted_at: float) -> Result:
        for earlier in list(self._failed_saves):  # The model's thread may add one meanwhile.
            if earlier.number == save.follows:
                raise earlier.failure.as_error()
        began = time.monotonic()
        with span("wait", save.request_id), self._rank.copier.device_context():
            fence.synchronize()
        computed_at = time.monotonic()
        # The wait for the model to compute the KV does not count against the store.
        deadline = submitted_at + save.seconds + (computed_at - began)
        with span("save", save.request_id):
            nbytes = self._writer.write(save, deadline)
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


def _start_thread(name: str, stack: ExitStack) -> Executor:
    """Start an executor with one thread, which `stack` will end and wait for."""
    executor = Executor(name)
    stack.callback(executor.join)
    stack.callback(executor.close)
    return executor
