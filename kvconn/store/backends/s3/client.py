"""botocore's client for one store: its settings, and the repeating of requests that failed."""

import logging
import os
import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import botocore.session
from botocore.config import Config
from botocore.exceptions import NoCredentialsError
from botocore.handlers import add_expect_header

from kvconn.config.urls import Location
from kvconn.errors import Cause, StoreError
from kvconn.store.backends.progress import note_progress
from kvconn.store.backends.s3.errors import explain, is_throttled, may_pass

MAX_IDLE_CONNECTIONS = 128
FIRST_PAUSE_SECONDS = 0.025
MAX_PAUSE_SECONDS = 0.5
MAX_TRIES = 3  # A request that is throttled gets as many as its time allows.

BotoClient = Any  # botocore makes the class at run time.
T = TypeVar("T")

# At the level DEBUG botocore logs each request's headers, which hold a session's token. So it must
# not inherit that level from an engine's log.
if logging.getLogger("botocore").level == logging.NOTSET:
    logging.getLogger("botocore").setLevel(logging.WARNING)


def make_boto_client(location: Location, timeout: float) -> BotoClient:
    """Make botocore's client. The search for credentials may wait for a server."""
    config = Config(
        connect_timeout=timeout,
        read_timeout=timeout,
        tcp_keepalive=True,
        max_pool_connections=MAX_IDLE_CONNECTIONS,
        # botocore would pause for seconds, and would not repeat a read that broke off.
        retries={"mode": "standard", "total_max_attempts": 1},
        # Entries check themselves, so any further checksum would only cost the engine's CPU.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},
        parameter_validation=False,
    )
    session = botocore.session.Session(profile=location.settings.get("profile"))
    # The header `Expect: 100-continue` would add a round trip to every write.
    session.unregister("before-call.s3", add_expect_header)
    # Parsing each reply's date, which nothing here reads, would add a tenth to a request's work.
    parsers = session.get_component("response_parser_factory")
    parsers.set_parser_defaults(timestamp_parser=lambda timestamp: timestamp)
    if session.get_credentials() is None:
        raise NoCredentialsError
    # botocore reads only AWS_DEFAULT_REGION, while Amazon's other tools put AWS_REGION first.
    region = location.settings.get("region") or os.environ.get("AWS_REGION")
    return session.create_client(
        "s3",
        region_name=region or None,
        endpoint_url=location.settings.get("endpoint"),
        config=config,
    )


class S3Client:
    """botocore's client, which is made at the first request. Any thread may use it."""

    def __init__(self, location: Location, timeout: float) -> None:
        self._location = location
        self._timeout = timeout
        self._lock = threading.Lock()  # It keeps threads from each making a client.
        self._boto: BotoClient | None = None
        self._closed = threading.Event()

    def run(self, request: Callable[[BotoClient], T]) -> T:
        """Make a request, and turn its failure into a StoreError.

        A failure that may pass is tried again after a growing pause, for up to half of the timeout.
        """
        retry_deadline = time.monotonic() + self._timeout / 2
        longest_pause = FIRST_PAUSE_SECONDS
        tries_left = MAX_TRIES
        while True:
            try:
                result = request(self._boto_client())
            except Exception as error:
                failure = explain(error, self._location, self._timeout)
                if not is_throttled(error):
                    tries_left -= 1
                if not (may_pass(error) and tries_left) or time.monotonic() > retry_deadline:
                    break
            else:
                note_progress()
                return result
            finally:
                if self._closed.is_set():
                    self.close()  # The request may have outlasted the first `close`.
            note_progress()
            # Chance keeps the requests that were refused together from coming back together.
            self._closed.wait(random.uniform(0, longest_pause))
            longest_pause = min(2 * longest_pause, MAX_PAUSE_SECONDS)
        # Inside the handler, the error would get a __context__ that may hold a credential.
        raise StoreError(failure.message, cause=failure.cause)

    def close(self) -> None:
        """Close the idle connections. One that is in use is closed when its request ends."""
        self._closed.set()
        if boto := self._boto:
            boto.close()

    def _boto_client(self) -> BotoClient:
        if self._closed.is_set():
            raise StoreError("it is closed")
        # Threads that queue here without credentials must not each wait for a whole search.
        if not self._lock.acquire(timeout=self._timeout):
            raise StoreError(
                f"the search for credentials has taken over {self._timeout:g} s; "
                "check the profile or the role",
                cause=Cause.TIMEOUT,
            )
        try:
            if self._boto is None:
                self._boto = make_boto_client(self._location, self._timeout)
                note_progress()
            return self._boto
        finally:
            self._lock.release()
