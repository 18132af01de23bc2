"""Finding, loading and saving pages. Every fault is a miss, and every wait has a deadline."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from kvconn.config.options import Options
from kvconn.errors import StoreError
from kvconn.executor import Executor
from kvconn.store.backends import open_store
from kvconn.store.backends.base import KEY_BYTES, silent
from kvconn.store.client import Health
from kvconn.store.host_pages.entries import (
    KEYS_PER_CALL,
    CancellationGuard,
    Crew,
    Entries,
    Task,
    tasks,
)
from kvconn.store.host_pages.keys import MARK_BYTES, KeySpace
from kvconn.store.host_pages.memory import Page
from kvconn.store.keys import STAMP_STEP_NS

T = TypeVar("T")


class PageStore:
    """Thread-safe. Once a call has returned, nothing reads or writes its pages."""

    def __init__(self, options: Options) -> None:
        self._options, self._store = options, open_store(options, rank=True)
        self._health = Health(self._store, options.store)
        # Apart, so that neither a lookup nor a load waits behind saves.
        self._lookups = Executor("kvconn-store", 2)
        self._loads, self._saves = (Crew(self._store, options.ring_size) for _ in range(2))
        self._entries = Entries(self._store, self._health)
        self._lookups.submit(self._store.find, [bytes(KEY_BYTES)], [0])  # connect now

    def find(self, shelf: KeySpace, names: Sequence[str], *, leading: bool) -> list[bool]:
        """Which pages are whole in the store. With `leading`, it may stop at the first miss."""
        found, now = [False] * len(names), time.time_ns()

        def having(pages: Sequence[int], numbers: range) -> list[int]:
            keys = [shelf.key(names[page], number) for page in pages for number in numbers]
            stamps = [now - page * STAMP_STEP_NS for page in pages for _ in numbers]
            there = self._ask(self._store.find, keys, stamps) if keys else []
            usable = (
                is_there and k not in self._entries.shunned
                for k, is_there in zip(keys, there, strict=True)
            )
            return [page for page in pages if all(list(itertools.islice(usable, len(numbers))))]

        rest = range(1, len(shelf.sizes))
        with suppress(StoreError):
            for pages in _runs(range(len(names)), KEYS_PER_CALL):
                # Most pages of a state are absent, so those cost one key and not all of theirs.
                for begun in _runs(having(pages, range(1)), KEYS_PER_CALL // len(shelf.sizes) + 1):
                    for page in having(begun, rest):
                        found[page] = True
                if leading and not all(found[page] for page in pages):
                    break
        return found

    def load(self, shelf: KeySpace, names: Sequence[str], pages: Sequence[Page]) -> list[bool]:
        """A page that is not loaded may have been written in part."""
        return self._move(self._loads, self._entries.load, shelf, names, pages)

    def save(self, shelf: KeySpace, names: Sequence[str], pages: Sequence[Page]) -> list[bool]:
        return self._move(self._saves, self._entries.save, shelf, names, pages)

    def clear(self, root: bytes) -> bool:
        """Delete one model's entries. False if the store failed, or `lease` was not enough."""
        listing, deadline = self._store.entries(), time.monotonic() + self._options.lease
        with suppress(StoreError):
            while some := self._ask(lambda: list(itertools.islice(listing, KEYS_PER_CALL))):
                own = [key for key, _ in some if key[:MARK_BYTES] == root[:MARK_BYTES]]
                if own:
                    self._ask(self._store.delete, own)
                if time.monotonic() > deadline:
                    return False
            self._entries.shunned.clear()
            return True
        return False

    def close(self) -> None:
        for part in self._health, self._lookups, self._loads, self._saves, self._store:
            part.close()

    def _ask(self, function: Callable[..., T], *args: Any) -> T:
        if self._health.down:
            raise StoreError("it is down")
        future = self._lookups.submit(function, *args)
        try:
            return self._result(future, refusal_is_outage=True)
        finally:
            future.cancel()

    def _result(self, future: Future[T], refusal_is_outage: bool) -> T:
        try:
            return future.result(self._options.timeout)
        except TimeoutError:
            self._health.lose(cause := silent(self._options.timeout))
            raise StoreError(cause) from None
        except StoreError as error:
            if refusal_is_outage:
                self._health.lose(str(error))
            else:  # a store that is full can still be read
                self._health.warn("save", str(error))
            raise

    def _move(
        self,
        crew: Crew,
        work: Callable[[Task, Crew, CancellationGuard], Task],
        shelf: KeySpace,
        names: Sequence[str],
        pages: Sequence[Page],
    ) -> list[bool]:
        """`work` gives back the pieces that it has done."""
        if self._health.down:
            return [False] * len(names)
        gate, done, lease = CancellationGuard(), [0] * len(names), self._options.lease
        deadline, futures = time.monotonic() + lease, []
        try:
            for task in tasks(shelf, names, pages):
                futures.append(crew.submit(work, task, crew, gate))
            for future in futures:
                if time.monotonic() > deadline:
                    self._health.warn("slow", f"it is too slow: a batch took over {lease:g} s")
                    break
                for piece in self._result(future, refusal_is_outage=crew is self._loads):
                    done[piece.number] += 1
        except StoreError:
            pass  # it is in the log
        finally:
            for future in futures:
                future.cancel()
            gate.shut()
        return [count == len(shelf.sizes) for count in done]


def _runs(items: Sequence[T], length: int) -> Iterator[Sequence[T]]:
    return (items[first : first + length] for first in range(0, len(items), length))
