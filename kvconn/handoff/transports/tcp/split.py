"""A large read, divided among as many sockets as happen to be free for it."""

import threading
from collections import deque
from collections.abc import Sequence

from kvconn.cache.spec import ceil_div
from kvconn.errors import LIMIT_CAUSES, Cause, cause_of
from kvconn.handoff.transports.tcp.stream import Fetch, Receiver
from kvconn.net.connection import TransferProgress

# If a further socket fails in one of these ways, the first may still be sound.
_LOSS_OF_ONE_SOCKET = (Cause.CONNECTION, *LIMIT_CAUSES)


Part = Sequence[Fetch]  # What one socket reads, in order.


def split(fetches: Sequence[Fetch], count: int) -> list[Part]:
    """Divide a read's bytes evenly among at most `count` parts, cutting only between rows."""
    total = sum(fetch.size for fetch in fetches)
    parts: list[list[Fetch]] = [[] for _ in range(count)]
    offset = 0  # The bytes of the read that come before the next row.
    for fetch in fetches:
        request = fetch.request
        start = request.start
        while start < request.stop:
            index = offset * count // total
            part_end = ceil_div(total * (index + 1), count)
            stop = min(request.stop, start + ceil_div(part_end - offset, fetch.row_bytes))
            parts[index].append(fetch.with_request(start=start, stop=stop))
            offset += (stop - start) * fetch.row_bytes
            start = stop
    return [part for part in parts if part]


class SplitRead:
    """The parts of one read, which each socket takes one after another until none is left.

    The reader's thread calls `run` with the first socket. Other threads may call `assist` with
    further ones. The read never waits for a thread that has not begun a part, so a busy pool or a
    slow dial costs only speed.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        self._progress = TransferProgress()
        self._changed = threading.Condition()  # It guards the following.
        self._parts = deque(parts)
        # This goes by thread, because a socket can pass to another before the first has left.
        self._working: dict[threading.Thread, Receiver] = {}
        self._received = 0
        self._error: BaseException | None = None

    def has_parts(self) -> bool:
        return bool(self._parts)

    def run(self, first: Receiver) -> int:
        """Return how many bytes crossed the wire. Return or raise only once no part is writing."""
        while True:
            try:
                self._fetch_parts(first, is_first=True)
            finally:
                self.leave()
            with self._changed:
                self._changed.wait_for(lambda: self._parts or not self._working)
                if self._parts:
                    continue
                if self._error is not None:
                    raise self._error
                return self._received

    def assist(self, further: Receiver) -> bool:
        """Fetch parts, and return whether the socket is still sound. Call `leave` afterwards."""
        return self._fetch_parts(further, is_first=False)

    def leave(self) -> None:
        """Note that the calling thread has finished with the read."""
        with self._changed:
            self._working.pop(threading.current_thread(), None)
            self._changed.notify()

    def _fetch_parts(self, receiver: Receiver, is_first: bool) -> bool:
        while part := self._take_part(receiver):
            receiver.connection.shared_progress = self._progress
            try:
                received = receiver.fetch(part)
            except BaseException as error:
                self._fail(part, error, is_first)
                return False
            finally:
                receiver.connection.shared_progress = None
            with self._changed:
                self._received += received
        return True

    def _take_part(self, receiver: Receiver) -> Part | None:
        with self._changed:
            if not self._parts:
                return None
            self._working[threading.current_thread()] = receiver
            return self._parts.popleft()

    def _fail(self, part: Part, error: BaseException, is_first: bool) -> None:
        with self._changed:
            if self._error is not None:
                return
            if not is_first and cause_of(error) in _LOSS_OF_ONE_SOCKET:
                self._parts.append(part)
                return
            self._error = error
            self._parts.clear()
            for receiver in self._working.values():  # The other parts then fail at once.
                receiver.connection.hang_up()
