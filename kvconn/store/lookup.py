"""The search for each prompt's longest stored prefix, on a thread of its own.

A search first counts the leading chunks for which every full-attention shard has an entry. If the
model also has windows or recurrent states, it then finds the last checkpoint within those chunks.

    State     Event                                                   Next state
    queued    the thread searches once                                done
    queued    the same, but a prefiller is still storing the prompt   waiting
    waiting   a later search finds the whole prompt                   done
    any       `timeout` passes with no new entry found                done
    any       the store has an outage, or the request is released     done
"""

import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kvconn.errors import Failure
from kvconn.executor import start_thread
from kvconn.store.calls import as_store_error
from kvconn.store.client import KEYS_PER_CALL, StoreClient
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
from kvconn.tracing import span

POLL_SECONDS = 0.002

# After searching again for the waiting lookups, the thread rests this many times as long as that
# took. It shares the GIL with the engine, and many lookups may be waiting.
REST_FACTOR = 4

# A search for a checkpoint tries this many of the last positions, and before those only the ends
# of chunks.
NEAR_CHECKPOINTS = 512


@dataclass
class Lookup:
    """One prompt's search. The lookup thread fills it in, and either thread may set `done`."""

    chain: HashChain
    deadline: float  # It is extended whenever more of the prompt is found.
    hand_off: bool  # A prefiller is storing the whole prompt, so the search waits for it.
    checkpoint_step: int  # Checkpoints lie at its multiples.
    chunk_tokens: int = 0  # The tokens whose full-attention KV is stored.
    hit_tokens: int = 0  # The tokens that can be loaded, which may have to end at a checkpoint.
    found_keys: set[bytes] = field(default_factory=set)  # It is kept only for a hand-off.
    done: threading.Event = field(default_factory=threading.Event)


class LookupThread:
    """The thread `kvconn-lookup` and its queue. The scheduler's thread submits to it.

    It is a loop and not an Executor, because it must wake both for a new lookup and when the
    waiting ones are due to be searched again.
    """

    def __init__(self, client: StoreClient, shards: Sequence[HeadShard], timeout: float) -> None:
        self._client = client
        self._search = _Search(client, shards, timeout)
        self._queue: queue.SimpleQueue[Lookup | None] = queue.SimpleQueue()  # None ends the thread.
        start_thread("kvconn-lookup", self._run)

    def submit(self, lookup: Lookup) -> None:
        if self._client.outage():
            lookup.done.set()
        else:
            self._queue.put(lookup)

    def close(self) -> None:
        self._queue.put(None)

    def _run(self) -> None:
        self._attempt(self._connect)
        waiting: list[Lookup] = []
        poll_at = math.inf
        while True:
            began = time.monotonic()
            if began >= poll_at:
                waiting = [lookup for lookup in waiting if not self._advance(lookup)]
                now = time.monotonic()
                rest = max(POLL_SECONDS, REST_FACTOR * (now - began))
                poll_at = now + rest if waiting else math.inf
            timeout = max(poll_at - time.monotonic(), 0) if waiting else None
            try:
                lookup = self._queue.get(timeout=timeout)
            except queue.Empty:
                continue
            if lookup is None:
                return
            if not self._advance(lookup):
                waiting.append(lookup)
                poll_at = min(poll_at, time.monotonic() + POLL_SECONDS)

    def _connect(self) -> None:
        with self._client.watch():
            self._client.probe()

    def _advance(self, lookup: Lookup) -> bool:
        """Search once more, and return whether the lookup is done."""
        if not lookup.done.is_set() and not self._client.outage():
            with span("lookup"):
                self._attempt(lambda: self._search.run(lookup))
        more_to_come = lookup.hand_off and lookup.hit_tokens < lookup.chain.tokens
        if not more_to_come or self._client.outage() or time.monotonic() > lookup.deadline:
            lookup.done.set()
        return lookup.done.is_set()

    def _attempt(self, action: Callable[[], None]) -> None:
        """Run `action`, and treat any failure as an outage so that the thread lives on."""
        try:
            action()
        except Exception as error:
            self._client.mark_down(Failure.of(as_store_error(error)))


class _Search:
    """Finds an engine's entries in few calls to the store. The lookup thread owns it."""

    def __init__(self, client: StoreClient, shards: Sequence[HeadShard], timeout: float) -> None:
        self._client = client
        self._timeout = timeout
        self._chunk_shards = [shard for shard in shards if shard.full_attention]
        self._checkpoint_shards = [shard for shard in shards if not shard.full_attention]
        self._lookup: Lookup | None = None  # The one that is being searched for.

    def run(self, lookup: Lookup) -> None:
        """Bring a lookup up to date, going on from the chunks that it has already found."""
        self._lookup = lookup
        self._find_chunks(lookup)
        if self._checkpoint_shards:
            lookup.hit_tokens = self._find_last_checkpoint(lookup)
        else:
            lookup.hit_tokens = lookup.chunk_tokens

    def _find_chunks(self, lookup: Lookup) -> None:
        chain = lookup.chain
        prompt = chain.prefix(chain.tokens)
        chunks_per_call = 1  # Most misses show in the first chunk, so it is asked for alone.
        while lookup.chunk_tokens < chain.tokens and not lookup.done.is_set():
            first = lookup.chunk_tokens // CHUNK_TOKENS
            chunks = range(first, min(first + chunks_per_call, len(prompt.hashes)))
            stored = self._chunks_stored([prompt] * len(chunks), chunks, self._chunk_shards)
            leading = len(stored) if all(stored) else stored.index(False)
            if leading:
                lookup.chunk_tokens = min((first + leading) * CHUNK_TOKENS, chain.tokens)
                lookup.deadline = time.monotonic() + self._timeout
            if leading < len(chunks):
                if not lookup.hand_off:
                    lookup.chunk_tokens = self._find_tail(chain, first + leading)
                return
            chunks_per_call = KEYS_PER_CALL // max(len(self._chunk_shards), 1) + 1

    def _find_tail(self, chain: HashChain, chunk: int) -> int:
        """Return where the stored prefix ends, given the first chunk that is not stored whole.

        The start of that chunk may still be stored, as the last chunk of a shorter prompt.
        """
        start = chunk * CHUNK_TOKENS
        stops = range(start + TAIL_STEP, min(start + CHUNK_TOKENS, chain.tokens), TAIL_STEP)
        candidates = [chain.prefix(stop) for stop in reversed(stops)]
        # One shard rules out most lengths, so only the rest cost a key for every shard.
        first_shard = self._chunk_shards[:1]
        other_shards = self._chunk_shards[1:]
        screened = self._chunks_stored(candidates, [chunk] * len(candidates), first_shard)
        for candidate in itertools.compress(candidates, screened):
            if all(self._chunks_stored([candidate], [chunk], other_shards)):
                return candidate.tokens
        return start

    def _chunks_stored(
        self, prefixes: Sequence[Prefix], chunks: Sequence[int], shards: Sequence[HeadShard]
    ) -> list[bool]:
        """For each prefix and its chunk, return whether all of `shards` have a usable entry."""
        keys: list[bytes] = []
        access_times: list[int] = []
        for prefix, chunk in zip(prefixes, chunks, strict=True):
            keys += [prefix.key(chunk, shard.digest) for shard in shards]
            access_times += [prefix.chunk_access_time(chunk)] * len(shards)
        usable = self._find(keys, access_times)
        count = len(shards)
        return [all(usable[index * count : (index + 1) * count]) for index in range(len(chunks))]

    def _find_last_checkpoint(self, lookup: Lookup) -> int:
        """Return the last position within the stored chunks that has a whole checkpoint, or 0."""
        positions = _checkpoint_positions(lookup)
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

    def _find(self, keys: Sequence[bytes], access_times: Sequence[int]) -> list[bool]:
        if not keys:
            return []
        with self._client.watch():
            usable = self._client.find_usable(keys, access_times)
        if self._lookup and self._lookup.hand_off:
            self._note_arrivals(self._lookup, set(itertools.compress(keys, usable)))
        return usable

    def _note_arrivals(self, lookup: Lookup, keys: set[bytes]) -> None:
        """Wait longer for a hand-off if any of these entries is new.

        A prefiller writes several chunks of one shard before it turns to the next shard. So it
        may write hundreds of megabytes before any chunk is whole.
        """
        if not keys <= lookup.found_keys:
            lookup.found_keys |= keys
            lookup.deadline = time.monotonic() + self._timeout


def _checkpoint_positions(lookup: Lookup) -> list[int]:
    """Return the positions at which a checkpoint is worth looking for, the last first."""
    stored = lookup.chunk_tokens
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
