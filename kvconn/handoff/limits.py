"""The limits that the system sets this process, and checks that there is still room under them.

ZeroMQ aborts the process if it cannot start a thread, make a poller or allocate memory. With no
descriptor for a connection it retries in silence, which looks like a frozen prefiller. So kvconn
takes each of those itself and gives it back, just before ZeroMQ needs it.
"""

import os
import threading
import time
from contextlib import ExitStack

from kvconn.errors import Failure
from kvconn.executor import require_memory, start_thread
from kvconn.net import sockets

# Tables that follow `ulimit -n` stop growing here, since each descriptor stands for memory too.
MAX_DESCRIPTORS = 16384
EXIT_POLL_SECONDS = 0.001


def descriptor_budget() -> int:
    """Return the number of descriptors from which each of kvconn's tables takes its share."""
    return min(sockets.descriptor_limit(), MAX_DESCRIPTORS)


def require_room(descriptors: int, threads: int = 0) -> None:
    """Raise TransferError with Cause.LOCAL_LIMIT unless these, and some memory, can be had now."""
    try:
        require_memory()
        with ExitStack() as stack:
            for _ in range(descriptors):
                stack.callback(os.close, os.eventfd(0))
    except (OSError, MemoryError) as error:
        raise Failure.of(error).as_error() from None
    if threads:
        _require_threads(threads)


def _require_threads(count: int) -> None:
    may_end = threading.Event()
    started = []
    try:
        for _ in range(count):
            started.append(start_thread("kvconn-check", may_end.wait))
    finally:
        may_end.set()
        for thread in started:
            thread.join()
            # The kernel goes on counting a thread for a moment after `join` has returned.
            while os.path.exists(f"/proc/self/task/{thread.native_id}"):
                time.sleep(EXIT_POLL_SECONDS)
