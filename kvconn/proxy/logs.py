"""The proxy's log on standard error, and the line that it has for each request."""

import concurrent.futures
import json
import logging
import os
import sys
import threading

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvconn.executor import Executor
from kvconn.proxy.record import RECORD

access_log = logging.getLogger("kvconn.proxy.access")

MAX_WAITING_LINES = 10_000
FLUSH_SECONDS = 1.0
MAX_TEXT = 200  # The characters of a client's path or id that are logged.
HUNG_UP_STATUS = 499  # As in nginx, it stands for a request that ended without a response.


def start_logging() -> None:
    logging.basicConfig(
        format="%(asctime)s kvconn proxy: %(message)s",
        datefmt="%F %T",
        handlers=[BackgroundHandler(sys.stderr.fileno())],
    )
    logging.getLogger("kvconn").setLevel(logging.INFO)
    logging.getLogger("aiohttp.server").addFilter(_is_worth_logging)


def log_request(request: web.Request, status: int, seconds: float) -> None:
    """Log a request that has ended. Its query and its body may be private, and are left out."""
    fields = [
        f"client={request.remote}",
        f"method={request.method}",
        f"path={_quoted(request.path)}",
        f"status={status}",
        f"seconds={seconds:.3f}",
    ]
    record = request.get(RECORD)
    if record:
        fields += [f"outcome={record.outcome}", f"id={_quoted(record.id)}"]
        if record.client_id is not None:
            fields.append(f"client_id={_quoted(record.client_id)}")
        if record.hand_off:
            fields.append(f"way={record.hand_off}")
        if record.first_event_seconds is not None:
            fields.append(f"first_event_seconds={record.first_event_seconds:.3f}")
    access_log.info(" ".join(fields))


class BackgroundHandler(logging.Handler):
    """Writes lines on a thread, so that a full pipe or a slow disk holds up no stream.

    Any thread may use it. Past MAX_WAITING_LINES it drops lines, and later says how many.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._writer = Executor("kvconn-log")
        self._room = threading.Semaphore(MAX_WAITING_LINES)
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if not self._room.acquire(blocking=False):
            self._dropped += 1
            return
        text = self.format(record) + "\n"
        if self._dropped:
            text = f"({self._dropped} lines were dropped, as the log was not read)\n{text}"
            self._dropped = 0
        data = text.encode(errors="backslashreplace")
        written = self._writer.submit(os.write, self._descriptor, data)
        written.add_done_callback(lambda _: self._room.release())

    def flush(self) -> None:
        """Wait a moment for the lines so far to be written. Python calls this when it exits."""
        caught_up = self._writer.submit(lambda: None)
        concurrent.futures.wait([caught_up], FLUSH_SECONDS)


def _quoted(text: str) -> str:
    """Make a client's text one field of one line, whatever it holds."""
    return json.dumps(text[:MAX_TEXT])


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop the traceback, with the client's bytes, that aiohttp logs for each malformed request."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError)
