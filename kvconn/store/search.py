"""The search for one prompt's longest stored prefix, in few calls to the store.

A search first counts the leading chunks for which every full-attention shard has an entry. If the
model also has windows or recurrent states, it then finds the last checkpoint within those chunks.

An entry counts if any of the search's tiers has it, and the nearest such tier is remembered. More
tiers may be added between runs, and a tier is then not asked again for what it has answered.
"""

import itertools
import math
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvconn.cache.spec import ceil_div
from kvconn.errors import Failure
from kvconn.store.backends.base import KEY_BYTES
from kvconn.store.calls import Deadline, as_store_error
from kvconn.store.client import KEYS_PER_CALL
from kvconn.store.keys import (
    CHUNK_TOKENS,
    TAIL_STEP,
    Checkpoint,
    EntryRef,
    HashChain,
    HeadShard,
    Prefix,
    checkpoint_entries,
)
from kvconn.store.sampling import find_by_sampling
from kvconn.store.tiers import Series, Tiers

# This many lookups at once may wait for a tier whose round trips are long.
CONCURRENT_LOOKUPS = 8

# A search for a checkpoint tries this many of the last positions, and before those only the ends
# of chunks.
NEAR_CHECKPOINTS = 512


class Hit(NamedTuple):
    """What a search has found. It never changes, so threads may share it."""

    tokens: int = 0  # The tokens that can be loaded, which may have to end at a checkpoint.
    chunk_tokens: int = 0  # The tokens whose full-attention KV is stored.
    far_keys: Mapping[bytes, int] = {}  # The tier of each entry that is not in the nearest one.


@dataclass
class Lookup:
    """What is wanted for one prompt, and the best hit so far. Any thread may set `done`."""

    chain: HashChain
    deadline: float  # It is extended whenever more of the prompt is found.
    hand_off: bool  # A prefiller is storing the whole prompt, so the lookup waits for it.
    checkpoint_step: int  # Checkpoints lie at its multiples.
    exact: bool = False  # Whether every key is asked for, even where each costs a request.
    hit: Hit = field(default_factory=Hit)
    passed_over: bool = False  # Whether some tier was not asked, because it is slow.
    done: threading.Event = field(default_factory=threading.Event)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def record(self, hit: Hit) -> None:
        """Keep a hit if it is the best so far. Several searches for a hand-off run at once."""
        with self._lock:
            is_better = (hit.tokens, hit.chunk_tokens) > (self.hit.tokens, self.hit.chunk_tokens)
            if is_better and not self.done.is_set():
                self.hit = hit


class TierFinder:
    """Asks one tier which keys it has. A tier that fails is marked down, and has none.

    Any thread may call it, unless the tier is the only one, and is neither `distant` nor `direct`.
    """

    def __init__(self, tiers: Tiers, tier: int) -> None:
        self.tier = tier
        self.client = tiers.clients[tier]
        self._tiers = tiers
        self._timeout = tiers.options.timeout
        location = self.client.options.store
        self.request_per_key = location is not None and location.request_per_key
        # Round trips to a distant tier take long enough to be worth saving and overlapping.
        self.distant = tier > 0 or self.request_per_key
        self._threads = None
        # A lookup thread that serves other tiers or other lookups must not hang in this tier.
        if (tiers.several or self.distant) and not self.client.direct:
            # A hit saves only a prefill, so a request should not wait a whole timeout for one.
            self._threads = self.client.add_threads(CONCURRENT_LOOKUPS, self._timeout / 4)

    def connect(self) -> None:
        self.find([bytes(KEY_BYTES)], [0])

    def find(self, keys: Sequence[bytes], access_times: Sequence[int]) -> list[bool]:
        if not self.client.outage():
            try:
                return self._call(keys, access_times)
            except Exception as error:
                failure = Failure.of(as_store_error(error))
                self._tiers.count(Series("failures", self.tier, failure.cause))
                self.client.mark_down(failure)
        return [False] * len(keys)

    def _call(self, keys: Sequence[bytes], access_times: Sequence[int]) -> list[bool]:
        find = self.client.find_usable
        if self._threads:
            deadline = Deadline.after(self._timeout, "a lookup")
            return self._threads.call(deadline, find, keys, access_times)
        if self.client.direct:  # The tier is in this host's memory, and cannot hang.
            return find(keys, access_times)
        with self.client.watch():
            return find(keys, access_times)


class Search:
    """One search for a lookup's prompt, and the answers so far. One thread at a time runs it."""

    def __init__(self, lookup: Lookup, shards: Sequence[HeadShard], timeout: float) -> None:
        self.lookup = lookup
        self.finders: list[TierFinder] = []  # The tiers to ask, with the nearest first.
        self._timeout = timeout
        self._chunk_shards = [shard for shard in shards if shard.full_attention]
        self._checkpoint_shards = [shard for shard in shards if not shard.full_attention]
        self._chunk_tokens = 0
        self._found: dict[bytes, int] = {}  # The nearest tier that has each key.
        self._absent: dict[int, set[bytes]] = {}  # The keys that each tier lacks.

    def run(self) -> None:
        """Bring the lookup up to date, going on from the chunks that are already found."""
        if self.lookup.hand_off:  # Its entries are still arriving.
            self._absent.clear()
        self._find_chunks()
        tokens = self._find_last_checkpoint() if self._checkpoint_shards else self._chunk_tokens
        self.lookup.record(Hit(tokens, self._chunk_tokens, self._far_keys(tokens)))

    def is_short(self) -> bool:
        """Return whether the chunks' entries and the possible checkpoints fit into one call."""
        tokens = self.lookup.chain.tokens
        keys = ceil_div(tokens, CHUNK_TOKENS) * len(self._chunk_shards)
        if self._checkpoint_shards:
            keys += tokens // self.lookup.checkpoint_step
        return keys <= KEYS_PER_CALL

    def missing_tokens(self) -> int:
        """Return how many more of the prompt's tokens a store could have than have been found."""
        lookup = self.lookup
        wanted = lookup.chain.tokens
        if not lookup.hand_off:
            wanted -= wanted % (lookup.checkpoint_step if self._checkpoint_shards else TAIL_STEP)
        return max(wanted - lookup.hit.tokens, 0)

    def _find_chunks(self) -> None:
        lookup = self.lookup
        chain = lookup.chain
        prompt = chain.prefix(chain.tokens)
        if self.finders[-1].distant and not lookup.hand_off:
            self._ask_ahead(prompt)
        may_sample = not lookup.exact and any(finder.request_per_key for finder in self.finders)
        chunks_per_call = 1  # Most misses show in the first chunk, so it is asked for alone.
        while self._chunk_tokens < chain.tokens and not lookup.done.is_set():
            first = self._chunk_tokens // CHUNK_TOKENS
            chunks = range(first, min(first + chunks_per_call, len(prompt.hashes)))
            prefixes = [prompt] * len(chunks)
            stored = self._chunks_stored(prefixes, chunks, self._chunk_shards, may_sample)
            leading = len(stored) if all(stored) else stored.index(False)
            if leading:
                self._chunk_tokens = min((first + leading) * CHUNK_TOKENS, chain.tokens)
                lookup.deadline = time.monotonic() + self._timeout
            if leading < len(chunks):
                if not lookup.hand_off:
                    self._chunk_tokens = self._find_tail(first + leading)
                return
            chunks_per_call = KEYS_PER_CALL // max(len(self._chunk_shards), 1) + 1
            if may_sample:
                chunks_per_call = len(prompt.hashes)

    def _ask_ahead(self, prompt: Prefix) -> None:
        """Ask for the next chunk and for its tails at once, so that a miss takes one round trip."""
        if self._chunk_tokens >= prompt.tokens:
            return
        chunk = self._chunk_tokens // CHUNK_TOKENS
        keys = [prompt.key(chunk, shard.digest) for shard in self._chunk_shards]
        for shard in self._chunk_shards[:1]:
            keys += [tail.key(chunk, shard.digest) for tail in self._tails(chunk)]
        self._find(keys, [prompt.chunk_access_time(chunk)] * len(keys))

    def _tails(self, chunk: int) -> list[Prefix]:
        """Return the shorter prompts that end inside a chunk, with the longest first."""
        chain = self.lookup.chain
        start = chunk * CHUNK_TOKENS
        stops = range(start + TAIL_STEP, min(start + CHUNK_TOKENS, chain.tokens), TAIL_STEP)
        return [chain.prefix(stop) for stop in reversed(stops)]

    def _find_tail(self, chunk: int) -> int:
        """Return where the stored prefix ends, given the first chunk that is not stored whole.

        The start of that chunk may still be stored, as the last chunk of a shorter prompt.
        """
        candidates = self._tails(chunk)
        # One shard rules out most lengths, so only the rest cost a key for every shard.
        first_shard = self._chunk_shards[:1]
        other_shards = self._chunk_shards[1:]
        screened = self._chunks_stored(candidates, [chunk] * len(candidates), first_shard)
        for candidate in itertools.compress(candidates, screened):
            if all(self._chunks_stored([candidate], [chunk], other_shards)):
                return candidate.tokens
        return chunk * CHUNK_TOKENS

    def _chunks_stored(
        self,
        prefixes: Sequence[Prefix],
        chunks: Sequence[int],
        shards: Sequence[HeadShard],
        may_sample: bool = False,
    ) -> list[bool]:
        """For each prefix and its chunk, return whether all of `shards` have a usable entry."""
        keys: list[bytes] = []
        access_times: list[int] = []
        for prefix, chunk in zip(prefixes, chunks, strict=True):
            keys += [prefix.key(chunk, shard.digest) for shard in shards]
            access_times += [prefix.chunk_access_time(chunk)] * len(shards)
        usable = self._find(keys, access_times, may_sample)
        count = len(shards)
        return [all(usable[index * count : (index + 1) * count]) for index in range(len(chunks))]

    def _find_last_checkpoint(self) -> int:
        """Return the last position within the stored chunks that has a whole checkpoint, or 0."""
        lookup = self.lookup
        positions = _checkpoint_positions(lookup, self._chunk_tokens)
        # The last position is the usual answer, so it is asked for alone.
        bounds = [0, *range(1, len(positions), KEYS_PER_CALL), len(positions)]
        for first, stop in itertools.pairwise(bounds):
            candidates = [lookup.chain.checkpoint(position) for position in positions[first:stop]]
            for checkpoint in self._screen_checkpoints(candidates):
                if self._checkpoint_stored(checkpoint):
                    return checkpoint.position
        return 0

    def _screen_checkpoints(self, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        """Drop the checkpoints whose first entry is absent, at the cost of one key for each."""
        shard = self._checkpoint_shards[0]
        # A sample is empty where chunked attention needs no earlier token.
        samples = [checkpoint_entries(checkpoint, shard, limit=1) for checkpoint in checkpoints]
        usable = iter(self._entries_usable([sample[0] for sample in samples if sample]))
        kept = []
        for checkpoint, sample in zip(checkpoints, samples, strict=True):
            if not sample or next(usable):
                kept.append(checkpoint)
        return kept

    def _checkpoint_stored(self, checkpoint: Checkpoint) -> bool:
        entries = []
        for shard in self._checkpoint_shards:
            entries += checkpoint_entries(checkpoint, shard)
        return all(self._entries_usable(entries))

    def _entries_usable(self, entries: Sequence[EntryRef]) -> list[bool]:
        return self._find([ref.key for ref in entries], [ref.access_time for ref in entries])

    def _find(
        self, keys: Sequence[bytes], access_times: Sequence[int], may_sample: bool = False
    ) -> list[bool]:
        """Return which keys some tier has. Each is asked only for those that nearer ones lack.

        With `may_sample`, the keys are those of consecutive chunks. See sampling.py.
        """
        found = self._found
        found_before = len(found)
        for finder in self.finders:
            absent = self._absent.setdefault(finder.tier, set())
            unknown = [key not in found and key not in absent for key in keys]
            if not any(unknown):
                continue
            asked = list(itertools.compress(keys, unknown))
            times = list(itertools.compress(access_times, unknown))
            if may_sample and finder.request_per_key:
                answers = find_by_sampling(finder.find, asked, times, len(self._chunk_shards))
            else:
                answers = finder.find(asked, times)
            found.update(dict.fromkeys(itertools.compress(asked, answers), finder.tier))
            absent.update(key for key in asked if key not in found)
        # A prefiller may write hundreds of megabytes before any chunk is whole, so any new entry
        # counts as a sign that it is at work.
        if self.lookup.hand_off and len(found) > found_before:
            self.lookup.deadline = time.monotonic() + self._timeout
        return [key in found for key in keys]

    def _far_keys(self, tokens: int) -> dict[bytes, int]:
        """Return the tier of each entry that a load of `tokens` needs from beyond the nearest."""
        if not tokens or not any(self._found.values()):
            return {}
        chain = self.lookup.chain
        prefix = chain.prefix(self._chunk_tokens)
        keys = []
        for chunk in range(ceil_div(tokens, CHUNK_TOKENS)):
            keys += [prefix.key(chunk, shard.digest) for shard in self._chunk_shards]
        for shard in self._checkpoint_shards:
            keys += [ref.key for ref in checkpoint_entries(chain.checkpoint(tokens), shard)]
        return {key: tier for key in keys if (tier := self._found.get(key))}


def _checkpoint_positions(lookup: Lookup, stored: int) -> list[int]:
    """Return the positions at which a checkpoint is worth looking for, the last first."""
    step = lookup.checkpoint_step
    positions: set[int] = set()
    if stored > 0 and stored == lookup.chain.tokens:
        positions.add(stored)  # A hand-off leaves a checkpoint at the very end of its prompt.
    if not lookup.hand_off:
        near = range(stored - stored % step, 0, -step)
        positions.update(near[:NEAR_CHECKPOINTS])
        far_step = math.lcm(step, CHUNK_TOKENS)
        positions.update(range(far_step, stored + 1, far_step))
    return sorted(positions, reverse=True)
