"""An object that lives in a child process and is called through a pipe.

A hand-off needs two processes, so the commands that run one put each side in a Child.
"""

import contextlib
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self

from kvconn.errors import TransferError

CALL_SECONDS = 3600
EXIT_SECONDS = 10
CONTEXT = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.


class ChildError(RuntimeError):
    """A call raised in a child process, or the child died or did not answer in time."""


class _Reply(NamedTuple):
    value: object = None
    error: str | None = None


class Child:
    """A process that holds the object `factory(*args)`. One thread at a time may call it.

    The constructor does not wait for the object. If the factory raises, every call reports that.
    """

    def __init__(self, factory: Callable[..., object], *args: object) -> None:
        self._pipe, child_end = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=_serve, args=(child_end, factory, args), daemon=True)
        self.process.start()
        child_end.close()

    def call(self, method: str, *args: object, timeout: float = CALL_SECONDS) -> Any:
        """Call a method of the object, and return its result."""
        self.begin(method, *args)
        return self.result(timeout)

    def begin(self, method: str, *args: object) -> None:
        """Start a call without waiting for it. `result` collects it."""
        with contextlib.suppress(OSError):  # If the child is dead, `result` says so.
            self._pipe.send((method, args))

    def result(self, timeout: float = CALL_SECONDS) -> Any:
        """Wait for the oldest call that has not been collected, and return its result."""
        try:
            if not self._pipe.poll(timeout):
                raise ChildError(f"a child process did not answer within {timeout:g} s")
            reply: _Reply = self._pipe.recv()
        except (EOFError, OSError):
            self.process.join(1)
            raise ChildError(f"a child process died with status {self.process.exitcode}") from None
        if reply.error:
            raise ChildError(reply.error)
        return reply.value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._pipe.close()  # An idle child then exits by itself.
        self.process.join(0 if error_type else EXIT_SECONDS)
        self.process.kill()
        self.process.join()


def print_to_stderr() -> None:
    """Send all that this process prints to standard error. A child calls this.

    Native libraries print to standard output, which the parent keeps for its results.
    """
    os.dup2(2, 1)


def _serve(pipe: Connection, factory: Callable[..., object], args: tuple[object, ...]) -> None:
    """Build the object and answer calls until the parent closes the pipe."""
    # Ctrl-C reaches the whole process group, but it is the parent that ends its children.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    built = _attempt(factory, args)
    with contextlib.suppress(EOFError, OSError):
        while True:
            method, args = pipe.recv()
            if built.error:
                pipe.send(built)
            else:
                pipe.send(_attempt(getattr(built.value, method), args))


def _attempt(function: Callable[..., object], args: tuple[object, ...]) -> _Reply:
    """Call a function. Only an error that suggests a bug is reported with its traceback."""
    try:
        return _Reply(function(*args))
    except (ImportError, OSError, TransferError, ValueError) as error:
        return _Reply(error=str(error) or repr(error))
    except Exception:
        return _Reply(error=traceback.format_exc())
