"""Finding, loading and saving pages across a store's tiers. Every fault is a miss.

Each call goes to the nearest tier first, and gives the next tier only the pages that are left. The
copier then brings the other tiers up to date in the background.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from kvconn.config.options import Options
from kvconn.store.client import KEYS_PER_CALL
from kvconn.store.copier import StoredEntry, TierCopier
from kvconn.store.host_pages.entries import SLOT_BYTES, NamedPage
from kvconn.store.host_pages.keys import KeySpace, key_prefix
from kvconn.store.host_pages.memory import Page
from kvconn.store.host_pages.tier import PageTier, in_batches
from kvconn.store.keys import ACCESS_STEP_NS
from kvconn.store.tiers import Tiers

# PageTier.load or PageTier.save.
_Move = Callable[[PageTier, KeySpace, Sequence[NamedPage]], list[NamedPage]]


class PageStore:
    """Each tier's pages, and the copier between the tiers. Any thread may call it.

    Once a call has returned, nothing reads or writes the pages that it was given.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        with ExitStack() as stack:
            tiers = Tiers(options, moves_kv=True)
            stack.callback(tiers.close)
            # A silent tier also holds up the hits of the others, so it gets less time.
            lookup_timeout = options.timeout / 4 if tiers.several else options.timeout
            self._tiers = [PageTier(client, lookup_timeout) for client in tiers.clients]
            self._copier = TierCopier(tiers, SLOT_BYTES)
            stack.callback(self._copier.close)
            self._stack = stack.pop_all()

    def find(self, key_space: KeySpace, names: Sequence[str], *, leading: bool) -> list[bool]:
        """Return which pages are whole in some tier. With `leading`, it may stop after a miss."""
        found = [False] * len(names)
        for missing in in_batches(_named(names, [()] * len(names)), KEYS_PER_CALL):
            for tier in self._tiers:
                for page in tier.find(key_space, missing, leading=leading):
                    found[page.number] = True
                missing = [page for page in missing if not found[page.number]]
            if leading and missing:
                break
        return found

    def load(self, key_space: KeySpace, names: Sequence[str], pages: Sequence[Page]) -> list[bool]:
        """Return which pages were loaded. The others may have been overwritten in part."""
        return self._move(PageTier.load, self._copier.loaded, key_space, _named(names, pages))

    def save(self, key_space: KeySpace, names: Sequence[str], pages: Sequence[Page]) -> list[bool]:
        """Return which pages are now in some tier, whether or not they were before."""
        return self._move(PageTier.save, self._copier.saved, key_space, _named(names, pages))

    def clear(self, root: bytes) -> bool:
        """Delete one model's entries. Return False if a tier fails, or takes over `lease`."""
        is_own = self._test_for_prefix(key_prefix(root))
        cleared = [tier.clear(is_own) for tier in self._tiers]
        return all(cleared)

    def close(self) -> None:
        self._stack.close()

    def _move(
        self,
        move: _Move,
        start_copies: Callable[[int, Sequence[StoredEntry]], None],
        key_space: KeySpace,
        pages: Sequence[NamedPage],
    ) -> list[bool]:
        is_moved = [False] * len(pages)
        for number, tier in enumerate(self._tiers):
            moved = move(tier, key_space, pages)
            for page in moved:
                is_moved[page.number] = True
            if len(self._tiers) > 1:
                start_copies(number, _entries_of(key_space, moved))
            pages = [page for page in pages if not is_moved[page.number]]
        return is_moved

    def _test_for_prefix(self, prefix: bytes) -> Callable[[bytes], bool]:
        """Return a function that tells whether a listed key stands for one that begins so."""
        if not self._options.encrypt:
            return lambda key: key.startswith(prefix)
        from kvconn.store.backends.sealed.cipher import Cipher  # Its library is optional.

        return partial(Cipher(self._options.secret).has_prefix, prefix=prefix)


def _named(names: Sequence[str], pages: Sequence[Page]) -> list[NamedPage]:
    """Give a prompt's pages falling access times, so that its tail is evicted before its head."""
    now = time.time_ns()
    return [
        NamedPage(number, name, now - number * ACCESS_STEP_NS, memory)
        for number, (name, memory) in enumerate(zip(names, pages, strict=True))
    ]


def _entries_of(key_space: KeySpace, pages: Sequence[NamedPage]) -> list[StoredEntry]:
    numbers = range(len(key_space.entry_sizes))
    return [
        StoredEntry(key_space.key(page.name, number), page.access_time)
        for page in pages
        for number in numbers
    ]
