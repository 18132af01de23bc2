"""How a storage backend shows that a long call is still moving.

A caller gives up on a call that has been silent for the option `timeout`, but a large entry on a
slow link can take longer than that. So a backend calls `note_progress` whenever it has moved some
bytes or handled a key. The note reaches whoever is waiting for the call on this thread.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from kvconn.errors import Cause, StoreError

# Whoever waits for a call looks at its progress this many times in each `timeout`.
CHECKS_PER_TIMEOUT = 8

_current: ContextVar["Progress | None"] = ContextVar("progress", default=None)


class Progress:
    """How far one call has come. The thread that runs the call writes it, and others read it."""

    def __init__(self) -> None:
        self.steps = 0
        self.meter: Callable[[], int] | None = None
        self.given_up = False  # A caller sets this, to end the call at its next step.

    def reading(self) -> tuple[int, int]:
        """Return a value that changes whenever the call moves."""
        return self.steps, self.meter() if self.meter else 0

    def step(self) -> None:
        if self.given_up:
            raise StoreError("the call was given up", cause=Cause.STORE_SLOW)
        self.steps += 1

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """Receive the notes that this thread makes while the context lasts."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def note_progress() -> None:
    """Say that this thread's call has moved. This raises StoreError if its caller has given up."""
    if progress := _current.get():
        progress.step()


def measure_progress_by(meter: Callable[[], int]) -> None:
    """Name a count that changes while this thread's call moves, for a call into native code.

    The waiting thread reads the count, and only once the call has turned out to be slow.
    """
    if progress := _current.get():
        progress.meter = meter
