"""Moving values over a socket with a timeout for a pause, and none for the whole transfer."""

import fcntl
import io
import socket
import sys
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kvconn.store.backends.progress import CHECKS_PER_TIMEOUT, note_progress


class MovingStream(io.RawIOBase):
    """A connected socket as a stream that notes its progress. One thread uses it.

    The kernel takes megabytes to send at once. On a slow link the socket is then neither writable
    nor readable for seconds, although bytes are moving. So a wait also watches that queue shrink.
    Closing the stream leaves the socket open, with `timeout` as its timeout.
    """

    def __init__(self, sock: socket.socket, timeout: float) -> None:
        self._socket = sock
        self._timeout = timeout
        sock.settimeout(timeout / CHECKS_PER_TIMEOUT)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._move(self._socket.recv_into, buffer)

    def write(self, data: Any) -> int:
        """Send all of `data`."""
        view = memoryview(data)
        sent = 0
        while sent < len(view):
            sent += self._move(self._socket.send, view[sent:])
        return sent

    def close(self) -> None:
        with suppress(OSError):
            self._socket.settimeout(self._timeout)
        super().close()

    def _move(self, operation: Callable[[memoryview], int], view: memoryview) -> int:
        moved_at = time.monotonic()
        queued = 0
        while True:
            try:
                count = operation(view)
            except TimeoutError as error:
                if error.errno:  # The kernel has given the connection up.
                    raise
                queued_before = queued
                queued = self._queued_bytes()
                if queued < queued_before:
                    moved_at = time.monotonic()
                    note_progress()
                elif time.monotonic() - moved_at >= self._timeout:
                    raise
            else:
                note_progress()
                return count

    def _queued_bytes(self) -> int:
        """Return the bytes that the server has not yet acknowledged, or 0 if that is unknown."""
        try:
            answer = fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))
        except OSError:
            return 0
        return int.from_bytes(answer, sys.byteorder)
