"""Finding, loading and saving pages in one tier. Every fault is a miss, and every wait ends."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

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
    NamedPage,
    PageReader,
    PageWriter,
    Task,
    split_into_tasks,
    thread_count,
)
from kvconn.store.host_pages.keys import ENTRY_BYTES, KeySpace
from kvconn.store.sampling import find_by_sampling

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


class PageTier:
    """A tier's client, with threads for lookups, for loads and for saves. Any thread may call it.

    Once a call has returned, nothing reads or writes the pages that it was given.
    """

    def __init__(self, client: StoreClient, lookup_timeout: float) -> None:
        options = client.options
        self._options = options
        self._client = client
        self._samples_lookups = options.store is not None and options.store.request_per_key
        # Each thread has a slot, so `ring_size` limits their number.
        threads = max(1, min(options.ring_size // ENTRY_BYTES, thread_count()))
        self._lookups = client.add_threads(LOOKUP_THREADS, lookup_timeout)
        reader = PageReader(client, threads)
        self._loads = _Direction(client.add_threads(threads), reader.load, error_is_outage=True)
        # A store that refuses a save may only be full, and can then still be read.
        writer = PageWriter(client, threads, options.store_ttl)
        self._saves = _Direction(client.add_threads(threads), writer.save, error_is_outage=False)
        self._lookups.submit(client.probe)  # Connect before the first lookup.

    def find(
        self, key_space: KeySpace, pages: Sequence[NamedPage], *, leading: bool
    ) -> list[NamedPage]:
        """Return the pages that are whole here. With `leading`, it may stop at a miss."""
        entry_numbers = range(len(key_space.entry_sizes))
        pages_per_call = KEYS_PER_CALL // len(entry_numbers) + 1
        found = []
        with suppress(StoreError):
            # Most pages of a recurrent state are absent, so only first entries are asked for to
            # begin with. An absent page then costs one key, and not all of its keys.
            candidates = self._pages_with(key_space, entry_numbers[:1], pages, leading)
            for batch in in_batches(candidates, pages_per_call):
                found += self._pages_with(key_space, entry_numbers[1:], batch, leading)
        return found

    def load(self, key_space: KeySpace, pages: Sequence[NamedPage]) -> list[NamedPage]:
        """Return the pages that were loaded. The others may have been overwritten in part."""
        return self._move(self._loads, key_space, pages)

    def save(self, key_space: KeySpace, pages: Sequence[NamedPage]) -> list[NamedPage]:
        """Return the pages that are now in this tier, whether or not they were before."""
        return self._move(self._saves, key_space, pages)

    def clear(self, is_own: Callable[[bytes], bool]) -> bool:
        """Delete the chosen entries. Return False if the tier fails, or takes over `lease`."""
        listing = self._client.entries()
        deadline = Deadline.after(self._options.lease, "clearing")

        def next_keys() -> list[bytes]:
            return [key for key, _ in itertools.islice(listing, KEYS_PER_CALL)]

        try:
            while keys := self._ask(next_keys):
                own_keys = list(filter(is_own, keys))
                if own_keys:
                    self._ask(self._client.delete, own_keys)
                deadline.check()
        except StoreError:
            return False
        self._client.clear_deny_list()
        return True

    def _pages_with(
        self, key_space: KeySpace, numbers: range, pages: Sequence[NamedPage], leading: bool
    ) -> list[NamedPage]:
        """Return those of `pages` that have a usable entry for each of `numbers`."""
        keys = [key_space.key(page.name, number) for page in pages for number in numbers]
        if not keys:
            return list(pages)
        access_times = [page.access_time for page in pages for _ in numbers]
        find = partial(self._ask, self._client.find_usable)
        if leading and self._samples_lookups:
            usable = find_by_sampling(find, keys, access_times, shards=len(numbers))
        else:
            usable = find(keys, access_times)
        page_is_usable = map(all, in_batches(usable, len(numbers)))
        return list(itertools.compress(pages, page_is_usable))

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
        self, direction: _Direction, key_space: KeySpace, pages: Sequence[NamedPage]
    ) -> list[NamedPage]:
        if not pages or self._client.outage():
            return []
        threads = direction.threads
        deadline = Deadline.after(self._options.lease, "a batch")
        guard = CancellationGuard()
        calls: list[Call[Task]] = []
        moved_entries: Counter[int] = Counter()
        try:
            for task in split_into_tasks(key_space, pages):
                calls.append(threads.submit(direction.move, task, guard))
            for call in calls:
                deadline.check()
                for segment in threads.wait(call, deadline):
                    moved_entries[segment.page_number] += 1
            direction.failures_in_a_row = 0
        except Exception as error:  # An exception would end SGLang's storage thread for good.
            self._report(direction, Failure.of(as_store_error(error)))
        finally:
            for call in calls:
                call.give_up()
            guard.cancel()
        entries_per_page = len(key_space.entry_sizes)
        return [page for page in pages if moved_entries[page.number] == entries_per_page]

    def _report(self, direction: _Direction, failure: Failure) -> None:
        """Warn of a failed batch. It takes more than one for the store to count as down."""
        may_be_outage = direction.error_is_outage or failure.cause == Cause.TIMEOUT
        self._client.warn(failure, still_readable=not may_be_outage)
        if may_be_outage and failure.cause not in _NO_SIGN_OF_OUTAGE:
            direction.failures_in_a_row += 1
            if direction.failures_in_a_row >= FAILURES_OF_A_DEAD_STORE:
                self._client.mark_down(failure)


def in_batches(items: Sequence[T], length: int) -> Iterator[Sequence[T]]:
    return (items[first : first + length] for first in range(0, len(items), length))
