"""An object in a child process, for the commands that need two processes."""

import contextlib
import multiprocessing
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self

from kvconn.errors import TransferError


class ChildError(RuntimeError):
    pass


class Child:
    """Builds `factory(*args)` in a new process, without waiting for it."""

    def __init__(self, factory: Callable[..., Any], *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, factory, args), daemon=True)
        self.process.start()
        theirs.close()

    def call(self, method: str, *args: Any, timeout: float = 3600) -> Any:
        self.begin(method, *args)
        return self.result(timeout)

    def begin(self, method: str, *args: Any) -> None:
        with contextlib.suppress(OSError):  # `result` finds the child dead
            self._pipe.send((method, args))

    def result(self, timeout: float = 3600) -> Any:
        try:
            if not self._pipe.poll(timeout):
                raise ChildError(f"a child process did not answer within {timeout:g} s")
            value, error = self._pipe.recv()
        except (EOFError, OSError):
            self.process.join(1)
            raise ChildError(f"a child process died with status {self.process.exitcode}") from None
        if error:
            raise ChildError(error)
        return value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._pipe.close()
        self.process.join(0 if failure else 10)
        self.process.kill()
        self.process.join()


def _serve(pipe: Connection, factory: Callable[..., Any], args: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its children
    target, failure = _attempt(factory, args)
    with contextlib.suppress(EOFError, OSError):
        while True:
            method, args = pipe.recv()
            pipe.send((None, failure) if failure else _attempt(getattr(target, method), args))


def _attempt(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, str | None]:
    try:
        return function(*args), None
    except (ImportError, OSError, TransferError, ValueError) as error:
        return None, str(error) or repr(error)
    except Exception:
        return None, traceback.format_exc()
