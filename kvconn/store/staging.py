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
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Generic, NamedTuple, TypeVar

from kvconn.cache.plan import Route
from kvconn.cache.slots import slot_for_each_head
from kvconn.cache.spec import CacheSpec, ceil_div
from kvconn.copy.base import BounceBuffer
from kvconn.copy.codec import Codec, make_codec
from kvconn.copy.memory import address_of
from kvconn.rank import Rank
from kvconn.store.batches import Batching, EntryBatch
from kvconn.store.calls import Call, Deadline, StoreThreads
from kvconn.store.client import StoreClient
from kvconn.store.entry import HEADER_BYTES, MAX_PAYLOAD_BYTES
from kvconn.store.keys import head_shards, rows_per_entry

T = TypeVar("T")

MAX_SLOTS = 128
MAX_THREADS = 12
# A Redis server sends large values at half its speed if a dozen connections read at once.
MAX_REDIS_THREADS = 4
BOUNCE_BYTES = 32 << 20


class SlotCall(NamedTuple, Generic[T]):
    """A call to the store, and the slots that it may touch until it ends."""

    call: Call[T]
    slots: Sequence[int]


class _RouteKey(NamedTuple):
    first_shard: bytes
    heads: int
    first_slot: int
    to_cache: bool


class StagingBuffers:
    """The slots, bounce buffers, codec and store threads of a rank's loads, or of its saves.

    The thread that loads or saves owns it, but any thread may release slots. A slot is known by its
    index in `views` and `addresses`. The threads are those of `client`, but calls to the `others`
    may use the slots too. The codec works in the first bounce buffer.
    """

    def __init__(
        self,
        rank: Rank,
        client: StoreClient,
        others: Sequence[StoreClient] = (),
        *,
        with_codec: bool,
        bounce_buffers: int = 1,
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
            self.bounce_buffers = [
                stack.enter_context(closing(rank.copier.bounce_buffer(kv_bytes, batch_entries)))
                for _ in range(bounce_buffers)
            ]
            if with_codec:
                self.codec = make_codec(self.bounce_buffers[0])
                stack.callback(self.codec.close)
            self.threads = self.add_threads(client)
            self._stack = stack.pop_all()
        self.batching = Batching(self.shards, len(self.bounce_buffers[0].slots))
        self._routes: dict[_RouteKey, Route] = {}

    def close(self) -> None:
        self._stack.close()

    def add_threads(self, client: StoreClient) -> StoreThreads:
        """Return as many threads for calls to `client` as the slots and the store can use."""
        location = client.options.store
        most = MAX_REDIS_THREADS if location and location.is_redis else MAX_THREADS
        return client.add_threads(min(most, len(self.views)))

    def route(self, batch: EntryBatch, buffer: BounceBuffer, *, to_cache: bool) -> Route:
        """Return the route between the cache and a bounce buffer that holds a batch."""
        shard = batch.shards[0]
        heads = len(batch.shards)
        key = _RouteKey(shard.digest, heads, buffer.slots.start, to_cache)
        if key not in self._routes:
            slices = [head_slice._replace(heads=heads) for head_slice in shard.slices]
            rows = rows_per_entry(shard)
            cache = shard.uniform_group.cache
            slots = slot_for_each_head(cache, slices, buffer.device, buffer.slots, rows)
            ends = (slots, cache) if to_cache else (cache, slots)
            self._routes[key] = Route(*ends, slices)
        return self._routes[key]

    def drain(self) -> None:
        """Wait until no bounce buffer has a copy in flight."""
        for buffer in self.bounce_buffers:
            buffer.drain()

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
