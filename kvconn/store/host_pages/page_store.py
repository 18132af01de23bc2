"""Finding, loading and saving pages. Every fault is a miss, and every wait has a deadline."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from kvconn.config.options import Options
from kvconn.errors import Cause, Failure, StoreError
from kvconn.store.calls import (
    FAILURES_OF_A_DEAD_STORE,
    Call,
    Deadline,
    StoreThreads,
    as_store_error,
)
from kvconn.store.client import KEYS_PER_CALL, StoreClient
from kvconn.store.host_pages.entries import (
    CancellationGuard,
    PageReader,
    PageWriter,
    Task,
    split_into_tasks,
    thread_count,
)
from kvconn.store.host_pages.keys import ENTRY_BYTES, KeySpace, key_prefix
from kvconn.store.host_pages.memory import Page
from kvconn.store.keys import ACCESS_STEP_NS

T = TypeVar("T")

LOOKUP_THREADS = 2

# These failures say nothing against the store's other calls.
_NO_SIGN_OF_OUTAGE = (Cause.LOCAL_LIMIT, Cause.STORE_SLOW)


@dataclass
class _Direction:
    """What differs between loading and saving."""

    threads: StoreThreads
    move: Callable[[Task, CancellationGuard], Task]  # It returns the segments that it has moved.
    error_is_outage: bool
    failures_in_a_row: int = 0


class PageStore:
    """A store client, with threads for lookups, for loads and for saves. Any thread may call it.

    Once a call has returned, nothing reads or writes the pages that it was given.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        client = StoreClient(options, moves_kv=True)
        self._client = client
        # Each thread has a slot, so `ring_size` limits their number.
        threads = max(1, min(options.ring_size // ENTRY_BYTES, thread_count()))
        self._lookups = client.add_threads(LOOKUP_THREADS)
        reader = PageReader(client, threads)
        self._loads = _Direction(client.add_threads(threads), reader.load, error_is_outage=True)
        # A store that refuses a save may only be full, and can then still be read.
        writer = PageWriter(client, threads, options.store_ttl)
        self._saves = _Direction(client.add_threads(threads), writer.save, error_is_outage=False)
        self._lookups.submit(client.probe)  # Connect before the first lookup.

    def find(self, key_space: KeySpace, names: Sequence[str], *, leading: bool) -> list[bool]:
        """Return which pages are whole in the store. With `leading`, it may stop after a miss."""
        found = [False] * len(names)
        now = time.time_ns()
        entries_per_page = len(key_space.entry_sizes)
        pages_per_call = KEYS_PER_CALL // entries_per_page + 1

        def pages_with(numbers: range, pages: Sequence[int]) -> list[int]:
            """Return those of `pages` that have a usable entry for each of `numbers`."""
            keys = [key_space.key(names[page], number) for page in pages for number in numbers]
            if not keys:
                return list(pages)
            access_times = [now - page * ACCESS_STEP_NS for page in pages for _ in numbers]
            usable = self._ask(self._client.find_usable, keys, access_times)
            page_is_usable = map(all, _in_batches(usable, len(numbers)))
            return list(itertools.compress(pages, page_is_usable))

        with suppress(StoreError):
            for pages in _in_batches(range(len(names)), KEYS_PER_CALL):
                # Most pages of a recurrent state are absent, so only first entries are asked for
                # to begin with. An absent page then costs one key, and not all of its keys.
                candidates = pages_with(range(1), pages)
                for batch in _in_batches(candidates, pages_per_call):
                    for page in pages_with(range(1, entries_per_page), batch):
                        found[page] = True
                if leading and not all(found[page] for page in pages):
                    break
        return found

    def load(self, key_space: KeySpace, names: Sequence[str], pages: Sequence[Page]) -> list[bool]:
        """Return which pages were loaded. The others may have been overwritten in part."""
        return self._move(self._loads, key_space, names, pages)

    def save(self, key_space: KeySpace, names: Sequence[str], pages: Sequence[Page]) -> list[bool]:
        """Return which pages are now in the store, whether or not they were before."""
        return self._move(self._saves, key_space, names, pages)

    def clear(self, root: bytes) -> bool:
        """Delete one model's entries. Return False if the store fails, or takes over `lease`."""
        listing = self._client.entries()
        deadline = Deadline.after(self._options.lease, "clearing")
        own_prefix = key_prefix(root)

        def next_keys() -> list[bytes]:
            return [key for key, _ in itertools.islice(listing, KEYS_PER_CALL)]

        try:
            while keys := self._ask(next_keys):
                own_keys = [key for key in keys if key.startswith(own_prefix)]
                if own_keys:
                    self._ask(self._client.delete, own_keys)
                deadline.check()
        except StoreError:
            return False
        self._client.clear_deny_list()
        return True

    def close(self) -> None:
        self._client.close()

    def _ask(self, function: Callable[..., T], *args: object) -> T:
        """Make a call that touches no page, on a lookup thread. Its failure is an outage."""
        if outage := self._client.outage():
            raise StoreError(outage.message, cause=outage.cause)
        try:
            return self._lookups.call(
                Deadline.after(self._options.lease, "a lookup"), function, *args
            )
        except StoreError as error:
            failure = Failure.of(error)
            self._client.warn(failure)
            if failure.cause != Cause.LOCAL_LIMIT:
                self._client.mark_down(failure)
            raise

    def _move(
        self,
        direction: _Direction,
        key_space: KeySpace,
        names: Sequence[str],
        pages: Sequence[Page],
    ) -> list[bool]:
        if self._client.outage():
            return [False] * len(names)
        threads = direction.threads
        deadline = Deadline.after(self._options.lease, "a batch")
        guard = CancellationGuard()
        calls: list[Call[Task]] = []
        moved_entries = [0] * len(names)
        try:
            for task in split_into_tasks(key_space, names, pages):
                calls.append(threads.submit(direction.move, task, guard))
            for call in calls:
                deadline.check()
                for segment in threads.wait(call, deadline):
                    moved_entries[segment.page_index] += 1
            direction.failures_in_a_row = 0
        except Exception as error:  # An exception would end SGLang's storage thread for good.
            self._report(direction, Failure.of(as_store_error(error)))
        finally:
            for call in calls:
                call.give_up()
            guard.cancel()
        return [count == len(key_space.entry_sizes) for count in moved_entries]

    def _report(self, direction: _Direction, failure: Failure) -> None:
        """Warn of a failed batch. It takes more than one for the store to count as down."""
        may_be_outage = direction.error_is_outage or failure.cause == Cause.TIMEOUT
        self._client.warn(failure, still_readable=not may_be_outage)
        if may_be_outage and failure.cause not in _NO_SIGN_OF_OUTAGE:
            direction.failures_in_a_row += 1
            if direction.failures_in_a_row >= FAILURES_OF_A_DEAD_STORE:
                self._client.mark_down(failure)


def _in_batches(items: Sequence[T], length: int) -> Iterator[Sequence[T]]:
    return (items[first : first + length] for first in range(0, len(items), length))
