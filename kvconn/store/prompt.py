"""What the scheduler remembers of one request's prompt: its lookups, and what has been saved."""

import math
from dataclasses import dataclass, field

from kvconn.cache.spec import CacheSpec
from kvconn.loads import Grant
from kvconn.store.keys import HashChain
from kvconn.store.save import PromptSaves
from kvconn.store.search import Hit, Lookup


@dataclass
class StoredPrompt:
    """A request's lookup, and the saves made for it since. The scheduler's thread owns it."""

    lookup: Lookup
    chain: HashChain  # That of the lookup, followed by any generated tokens that are to be saved.
    # This part of every key is empty for shared keys, and random for an engine's private keys.
    # For a prompt with media, the digest of the processor's files follows. With a store ticket,
    # the epoch is the prefiller's.
    epoch: bytes
    has_own_keys: bool  # Under a prefiller's other keys, this engine only loads.
    saves: PromptSaves
    # A prompt with media is also looked up without that digest, as the first release stored it and
    # as text is stored. Saves ignore this lookup, so they copy what it finds to the prompt's keys.
    fallback: Lookup | None = None
    load_failed: bool = False  # For this request, whether with this lookup or an earlier one.
    saved_tokens: int = 0  # Saves have been made up to here, though they may not have ended.
    saved_checkpoints: set[int] = field(default_factory=set)

    @property
    def lookups(self) -> list[Lookup]:
        return [self.lookup, self.fallback] if self.fallback else [self.lookup]

    def covered_tokens(self) -> int:
        """Return how many tokens' chunks are in the store or on their way to it."""
        return max(self.saved_tokens, self.lookup.hit.chunk_tokens)

    def has_checkpoint(self, position: int) -> bool:
        """Return whether the checkpoint at `position` is in the store or on its way to it."""
        return position == self.lookup.hit.tokens or position in self.saved_checkpoints

    def best_lookup(self) -> Lookup:
        return max(self.lookups, key=lambda lookup: lookup.hit.tokens)  # The first wins a tie.

    def grant(self, needs_checkpoint: bool) -> Grant:
        """Return permission to load what the lookups found."""
        lookup = self.best_lookup()
        chain = lookup.chain
        tokens, chunk_tokens, far_keys = lookup.hit
        if tokens and needs_checkpoint:
            # The checkpoint may lie inside a chunk, whose key depends on all of that chunk.
            prefix = chain.prefix(chunk_tokens)._replace(checkpoint=chain.checkpoint(tokens))
        else:
            prefix = chain.prefix(tokens)
        return Grant(prefix, tokens, far_keys)

    def note_failed_load(self) -> None:
        """Forget what the lookups found. Some of it may be gone, so saves must not skip it."""
        self.load_failed = True
        for lookup in self.lookups:
            lookup.hit = Hit()


def load_alignment(cache: CacheSpec) -> int:
    """Return the number of tokens at whose multiples a load may end.

    The engine rebuilds any cache group that a store leaves out. It can do so only from a position
    that is a block boundary in every stored group.
    """
    if all(group.stored for group in cache.groups):
        return 1
    return math.lcm(*(group.block_size for group in cache.groups if group.stored))


def round_down(tokens: int, step: int) -> int:
    return tokens - tokens % step
