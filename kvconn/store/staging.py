"""The host memory that entries pass through between a store and a rank's cache.

    storage backend  <->  slots in pinned host memory  <->  bounce buffer  <->  cache

The store's calls touch only slots, so one that hangs can be given up without danger to the cache.
The bounce buffer is on the cache's device. There the KV gets its checksum, is compressed or
decompressed, and is copied to or from its blocks by a plan.

A folder on tmpfs can be pinned as a whole. Its files then take the place of the slots, as
pinning.py describes.
"""

import mmap
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Generic, NamedTuple, TypeVar

from kvconn.cache.slots import packed_slots
from kvconn.cache.spec import CacheSpec, ceil_div
from kvconn.copy.base import Span
from kvconn.copy.codec import Codec, make_codec
from kvconn.copy.memory import address_of
from kvconn.rank import Rank
from kvconn.store.calls import Call, Deadline, StoreThreads
from kvconn.store.client import StoreClient
from kvconn.store.entry import HEADER_BYTES, MAX_PAYLOAD_BYTES
from kvconn.store.keys import (
    CHUNK_TOKENS,
    EntryRef,
    HeadShard,
    Prefix,
    checkpoint_entries,
    chunk_entries,
    head_shards,
    rows_per_entry,
)

T = TypeVar("T")

MAX_SLOTS = 128
MAX_THREADS = 12
BOUNCE_BYTES = 32 << 20


class EntryBatch(NamedTuple):
    """Consecutive entries of one head shard, which one plan moves."""

    shard: HeadShard
    entries: Sequence[EntryRef]

    def keys(self) -> list[bytes]:
        return [ref.key for ref in self.entries]

    def access_times(self) -> list[int]:
        return [ref.access_time for ref in self.entries]

    def kv_sizes(self) -> list[int]:
        return [(ref.stop_row - ref.first_row) * self.shard.token_bytes for ref in self.entries]

    def kv_spans(self, addresses: Iterable[int]) -> list[Span]:
        """Return where the KV lies, if the entries begin at these addresses."""
        sizes = self.kv_sizes()
        return [(at + HEADER_BYTES, size) for at, size in zip(addresses, sizes, strict=True)]


class SlotCall(NamedTuple, Generic[T]):
    """A call to the store, and the slots that it may touch until it ends."""

    call: Call[T]
    slots: Sequence[int]


class StagingBuffers:
    """The slots, bounce buffer, codec and store threads of a rank's loads, or of its saves.

    The thread that loads or saves owns it, but any thread may release slots. A slot is known by its
    index in `views` and `addresses`. The threads are those of `client`, but calls to the `others`
    may use the slots too.
    """

    def __init__(
        self,
        rank: Rank,
        client: StoreClient,
        others: Sequence[StoreClient] = (),
        *,
        with_codec: bool,
    ) -> None:
        self._rank = rank
        self.shards = head_shards(rank.cache)
        kv_bytes = _largest_kv_bytes(rank.cache)
        slot_size = slot_bytes(rank.cache)
        slot_count = max(2, min(rank.options.ring_size // kv_bytes, MAX_SLOTS))
        # A batch takes at most half of the slots, so that the store and the device work at once.
        batch_entries = max(1, min(BOUNCE_BYTES // kv_bytes, slot_count // 2))

        self.views = client.allocate_slots(slot_count, slot_size, others)
        base = address_of(self.views[0])
        self.addresses = range(base, base + slot_count * slot_size, slot_size)
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        self.release(range(slot_count))

        self.codec: Codec | None = None
        with ExitStack() as stack:
            stack.enter_context(rank.copier.pin(base, slot_count * slot_size))
            self.bounce_buffer = rank.copier.bounce_buffer(kv_bytes, batch_entries)
            stack.callback(self.bounce_buffer.close)
            if with_codec:
                self.codec = make_codec(self.bounce_buffer)
                stack.callback(self.codec.close)
            self.threads = self.add_threads(client)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def add_threads(self, client: StoreClient) -> StoreThreads:
        """Return as many threads for calls to `client` as the slots can keep busy."""
        return client.add_threads(min(MAX_THREADS, len(self.views)))

    def bounce_cache(self, shard: HeadShard) -> CacheSpec:
        """Describe the bounce buffer as a cache with a block for each entry, for use in plans."""
        buffer = self.bounce_buffer
        rows = rows_per_entry(shard)
        return packed_slots(self._rank.cache, shard.slices, buffer.device, buffer.slots, rows)

    def rounds(self, prefix: Prefix, start: int, stop: int) -> Iterator[list[EntryBatch]]:
        """Yield the entries for positions `start` to `stop`, in batches that fit the bounce buffer.

        Each round has the same few chunks of every full-attention shard, so a transfer that stops
        between rounds leaves whole chunks. A checkpoint follows, with a round for each shard.
        """
        batch_entries = len(self.bounce_buffer.slots)
        if start < stop:
            shards = [shard for shard in self.shards if shard.full_attention]
            all_chunks = range(start // CHUNK_TOKENS, ceil_div(stop, CHUNK_TOKENS))
            for first in range(0, len(all_chunks), batch_entries):
                chunks = all_chunks[first : first + batch_entries]
                yield [EntryBatch(shard, chunk_entries(prefix, shard, chunks)) for shard in shards]
        if prefix.checkpoint is None:
            return
        for shard in self.shards:
            if not shard.full_attention:
                entries = checkpoint_entries(prefix.checkpoint, shard)
                yield [
                    EntryBatch(shard, entries[first : first + batch_entries])
                    for first in range(0, len(entries), batch_entries)
                ]

    def free_slots(self) -> int:
        return self._free.qsize()

    def acquire(self, count: int, deadline: Deadline) -> list[int]:
        """Take `count` slots, waiting for the calls that hold them as one waits for any call."""
        slots: list[int] = []

        def has_enough(seconds: float) -> bool:
            with suppress(queue.Empty):
                while len(slots) < count:
                    slots.append(self._free.get(timeout=seconds))
            return len(slots) == count

        try:
            self.threads.wait_until(has_enough, deadline)
        except BaseException:
            self.release(slots)
            raise
        return slots

    def release(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._free.put(slot)

    def release_after(self, started: SlotCall[T]) -> None:
        """Release a call's slots once it has ended or is cancelled, however late that is."""
        started.call.future.add_done_callback(lambda _: self.release(started.slots))

    def start_calls(
        self,
        threads: StoreThreads,
        function: Callable[..., T],
        slots: Sequence[int],
        *arguments: Sequence[object],
        batched: bool,
    ) -> list[SlotCall[T]]:
        """Start one call for all the slots if the store is `batched`, or else one for each.

        Each of `arguments` has an item for each slot, and a call gets the items of its own slots.
        """
        slots_per_call = len(slots) if batched else 1
        calls = []
        for first in range(0, len(slots), slots_per_call):
            own = slice(first, first + slots_per_call)
            call = threads.submit(function, *(items[own] for items in arguments))
            calls.append(SlotCall(call, slots[own]))
        return calls


def _largest_kv_bytes(cache: CacheSpec) -> int:
    """Return the bytes of KV in the largest entry that a cache can have."""
    size = max(rows_per_entry(shard) * shard.token_bytes for shard in head_shards(cache))
    if size > MAX_PAYLOAD_BYTES:
        raise ValueError("a store takes at most 1 MiB for one head of one token, over all layers")
    return size


def slot_bytes(cache: CacheSpec) -> int:
    """Return the size of a slot or a pinned file: the largest entry, in whole memory pages."""
    return ceil_div(HEADER_BYTES + _largest_kv_bytes(cache), mmap.PAGESIZE) * mmap.PAGESIZE
