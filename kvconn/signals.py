"""Undoing what native libraries do to a process's handling of signals."""

import ctypes
import signal
from collections.abc import Iterator
from contextlib import contextmanager

_SIGACTION_BYTES = 256  # This is more than `struct sigaction` has on any platform.


@contextmanager
def keeping_handlers(*numbers: signal.Signals) -> Iterator[None]:
    """Give these signals their handlers and flags back after the body of the `with`.

    Python's `signal` works only on the main thread, and does not see what C code has set.
    """
    sigaction = ctypes.CDLL(None).sigaction
    saved = {number: ctypes.create_string_buffer(_SIGACTION_BYTES) for number in numbers}
    for number, action in saved.items():
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in saved.items():
            sigaction(number, action, None)
