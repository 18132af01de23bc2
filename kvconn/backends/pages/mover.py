"""Finding, loading and saving pages. Every fault is a miss, and every wait has a deadline."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kvconn.backends.pages.crew import SLOT_BYTES, Crew, Gate
from kvconn.backends.pages.health import Health
from kvconn.backends.pages.keys import ENTRY_BYTES, MARK_BYTES, Shelf
from kvconn.backends.pages.memory import Page, gather, scatter
from kvconn.backends.store.calls import Calls
from kvconn.copy import checksum
from kvconn.errors import StoreError
from kvconn.options import Options
from kvconn.protocol.chains import STAMP_STEP_NS
from kvconn.stores import entry, open_store
from kvconn.stores.base import KEY_BYTES, silent

T = TypeVar("T")

KEYS_PER_CALL = 256
ALIGNMENT = 64
MAX_SHUNNED = 1 << 16


class _Piece(NamedTuple):
    """One entry's share of a page."""

    number: int  # of the page, in its call
    key: bytes
    stamp: int
    page: Page
    start: int
    size: int


_Task = list[_Piece]


class Mover:
    """Thread-safe. Once a call has returned, nothing reads or writes its pages."""

    def __init__(self, options: Options) -> None:
        self._options, self._store = options, open_store(options, rank=True)
        self._health = Health(self._store, options.store)
        # Apart, so that neither a lookup nor a load waits behind saves.
        self._lookups = Calls(2)
        self._loads, self._saves = (Crew(self._store, options.ring_size) for _ in range(2))
        self._shunned: set[bytes] = set()  # entries of no use, which cannot be deleted
        self._lookups.submit(self._store.find, [bytes(KEY_BYTES)], [0])  # connect now

    def find(self, shelf: Shelf, names: Sequence[str], *, leading: bool) -> list[bool]:
        """Which pages are whole in the store. With `leading`, it may stop at the first miss."""
        found, now = [False] * len(names), time.time_ns()

        def having(pages: Sequence[int], numbers: range) -> list[int]:
            keys = [shelf.key(names[page], number) for page in pages for number in numbers]
            stamps = [now - page * STAMP_STEP_NS for page in pages for _ in numbers]
            there = self._ask(self._store.find, keys, stamps) if keys else []
            usable = (
                is_there and k not in self._shunned for k, is_there in zip(keys, there, strict=True)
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

    def load(self, shelf: Shelf, names: Sequence[str], pages: Sequence[Page]) -> list[bool]:
        """A page that is not loaded may have been written in part."""
        return self._move(self._loads, self._load, shelf, names, pages)

    def save(self, shelf: Shelf, names: Sequence[str], pages: Sequence[Page]) -> list[bool]:
        return self._move(self._saves, self._save, shelf, names, pages)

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
            self._shunned.clear()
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
        work: Callable[[_Task, Gate], Sequence[_Piece]],
        shelf: Shelf,
        names: Sequence[str],
        pages: Sequence[Page],
    ) -> list[bool]:
        """`work` gives back the pieces that it has done."""
        if self._health.down:
            return [False] * len(names)
        gate, done, lease = Gate(), [0] * len(names), self._options.lease
        deadline, futures = time.monotonic() + lease, []
        try:
            for task in _tasks(shelf, names, pages):
                futures.append(crew.submit(work, task, gate))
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

    def _load(self, task: _Task, gate: Gate) -> _Task:
        with self._loads.slot() as slot:
            views, sound, damaged = _places(slot, task), [], []
            sizes = self._store.get([piece.key for piece in task], views)
            for piece, view, size in zip(task, views, sizes, strict=True):
                try:
                    if size is not None:
                        sound.append((piece, _checked(piece, view, size)))
                except entry.Damaged as error:
                    self._health.warn("damaged", f"an entry is damaged: {error}")
                    damaged.append(piece.key)
                except entry.Foreign as error:
                    self._health.warn("foreign", f"an entry is from a later release: {error}")
                    self._shun([piece.key])
            with gate:
                for piece, kv in sound:
                    scatter(piece.page, piece.start, kv)
        try:
            if damaged:
                self._store.delete(damaged)
        except StoreError:
            self._shun(damaged)
        return [piece for piece, _ in sound]

    def _save(self, task: _Task, gate: Gate) -> _Task:
        there = self._store.find([p.key for p in task], [p.stamp for p in task])
        if new := [piece for piece, is_there in zip(task, there, strict=True) if not is_there]:
            with self._saves.slot() as slot:
                views = _places(slot, new)
                for piece, view in zip(new, views, strict=True):
                    kv = np.frombuffer(view[entry.HEADER_BYTES :], np.uint8)
                    with gate:
                        gather(piece.page, piece.start, kv)
                    header = entry.Header(1, piece.key, len(kv), len(kv), checksum.of_bytes(kv))
                    view[: entry.HEADER_BYTES] = entry.pack_header(header)
                self._store.put([p.key for p in new], views, [p.stamp for p in new])
        return task

    def _shun(self, keys: Sequence[bytes]) -> None:
        if len(self._shunned) > MAX_SHUNNED:
            self._shunned.clear()
        self._shunned.update(keys)


def _runs(items: Sequence[T], length: int) -> Iterator[Sequence[T]]:
    return (items[first : first + length] for first in range(0, len(items), length))


def _tasks(shelf: Shelf, names: Sequence[str], pages: Sequence[Page]) -> Iterator[_Task]:
    """Small entries share a slot, and so a thread's wake-up and a round trip."""
    task: _Task = []
    used, now = 0, time.time_ns()
    for index, (name, page) in enumerate(zip(names, pages, strict=True)):
        stamp = now - index * STAMP_STEP_NS  # a page is of no use without those before it
        for number, size in enumerate(shelf.sizes):
            if task and (used + _room(size) > SLOT_BYTES or len(task) == KEYS_PER_CALL):
                yield task
                task, used = [], 0
            key = shelf.key(name, number)
            task.append(_Piece(index, key, stamp, page, number * ENTRY_BYTES, size))
            used += _room(size)
    if task:
        yield task


def _room(size: int) -> int:
    return -(-(entry.HEADER_BYTES + size) // ALIGNMENT) * ALIGNMENT


def _places(slot: memoryview, task: _Task) -> list[memoryview]:
    starts = itertools.accumulate((_room(piece.size) for piece in task), initial=0)
    return [
        slot[at : at + entry.HEADER_BYTES + p.size] for at, p in zip(starts, task, strict=False)
    ]


def _checked(piece: _Piece, view: memoryview, size: int) -> np.ndarray:
    header = entry.read_header(view, size, piece.key)
    if header.size != piece.size:
        raise entry.Damaged("it has the wrong length")
    kv = np.frombuffer(view[entry.HEADER_BYTES :], np.uint8)
    entry.check_sum(header, checksum.of_bytes(kv))
    return kv
