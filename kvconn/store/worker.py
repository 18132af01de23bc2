"""A rank's work with its store: a thread for loads and one for saves, so neither waits."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from kvconn.config.options import STORE
from kvconn.copy.base import Fence
from kvconn.errors import Failure, TransferError
from kvconn.loads import STOPPED, Load, LoadJob, Result
from kvconn.rank import Rank
from kvconn.store.backends import open_store
from kvconn.store.backends.base import silent
from kvconn.store.keys import Prefix
from kvconn.store.load import ReadFailed, StoreReader
from kvconn.store.save import Save, StoreWriter
from kvconn.store.staging import pin_store
from kvconn.tracing import span

log = logging.getLogger(__name__)

Report = Callable[[Result], None]


class StoreJob(LoadJob):
    def __init__(self, load: Load, fence: Fence, prefix: Prefix) -> None:
        super().__init__(load, fence)
        self.prefix = prefix

    def failed(self, failure: Failure) -> Result:
        return replace(super().failed(failure), backend=STORE)


class StoreWork:
    """Reports every load and save exactly once, when it no longer touches the cache."""

    def __init__(self, rank: Rank, name: bytes) -> None:
        self._rank = rank
        with ExitStack() as stack:
            store = stack.enter_context(closing(open_store(rank.options, rank=True)))
            if pool := pin_store(rank, store):
                stack.callback(pool.close)
            self._writer = stack.enter_context(closing(StoreWriter(rank, store, pool, name)))
            self._reader = stack.enter_context(closing(StoreReader(rank, store, pool)))
            self._loads = stack.enter_context(closing(_Line("kvconn-fetch", rank.options.timeout)))
            self._saves = stack.enter_context(closing(_Line("kvconn-save", rank.options.timeout)))
            self._stack = stack.pop_all()
        self._failed_saves: deque[tuple[int, str]] = deque(maxlen=256)

    def load(self, job: StoreJob, report: Report) -> None:
        self._loads.submit(
            partial(self._load, job, time.monotonic()),
            lambda cause: job.failed(Failure(cause)),
            report,
        )

    def save(self, save: Save, fence: Fence, report: Report) -> None:
        def failed(cause: str) -> Result:
            self._failed_saves.append((save.number, cause))
            return unsaved(save, Failure(cause))

        self._saves.submit(partial(self._save, save, fence, time.monotonic()), failed, report)

    def settle(self) -> None:
        """Let the load and the save in flight end, and fail those that wait."""
        for line in self._loads, self._saves:
            line.settle()

    def close(self) -> None:
        self._stack.close()

    def _load(self, job: StoreJob, asked: float) -> Result:
        try:
            with span("copy", job.request_id):
                size = self._reader.read(
                    job.prefix, job.dest, job.start, job.stop, job.fence, asked
                )
        except ReadFailed as error:
            return replace(job.failed(Failure.of(error)), unusable_keys=error.unusable)
        return job.succeeded(STORE, size)

    def _save(self, save: Save, fence: Fence, asked: float) -> Result:
        for number, cause in self._failed_saves:
            if number == save.follows:
                raise TransferError(cause)
        began = time.monotonic()
        with span("wait", save.request_id), self._rank.copier.device_context():
            fence.synchronize()
        ready = time.monotonic()  # the wait for the model is not the store's
        with span("save", save.request_id):
            written = self._writer.write(save, asked + ready - began + save.seconds)
        return Result(
            save.request_id, None, STORE, written, time.monotonic() - ready, save_number=save.number
        )


def unsaved(save: Save, failure: Failure) -> Result:
    return Result(
        save.request_id, failure.message, STORE, cause=failure.cause, save_number=save.number
    )


class _Line:
    """Work that is done in turn."""

    def __init__(self, name: str, timeout: float) -> None:
        self._timeout = timeout
        self._queue: queue.Queue[
            tuple[Callable[[], Result], Callable[[str], Result], Report] | None
        ]
        self._queue = queue.Queue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def submit(
        self, work: Callable[[], Result], failed: Callable[[str], Result], report: Report
    ) -> None:
        self._queue.put((work, failed, report))

    def settle(self) -> None:
        self._fail_waiting(STOPPED.message)
        self._queue.join()

    def close(self) -> None:
        self.settle()
        self._queue.put(None)
        self._thread.join()

    def _work(self) -> None:
        while item := self._queue.get():
            work, failed, report = item
            try:
                report(work())
            except TimeoutError:  # each that waits would take as long again
                report(failed(silent(self._timeout)))
                self._fail_waiting(silent(self._timeout))
            except Exception as error:
                if not isinstance(error, TransferError | ValueError):
                    log.exception("kvconn: the store's work failed unexpectedly")
                report(failed(str(error) or repr(error)))
            self._queue.task_done()

    def _fail_waiting(self, cause: str) -> None:
        while True:
            try:
                item = self._queue.get_nowait()
            except queue.Empty:
                return
            if item:
                item[2](item[1](cause))
            self._queue.task_done()
