"""The memory that SGLang registers with a transfer backend.

SGLang lists buffers by address, size and the size of one item, in three kinds:

    KV          An item is a page. A request's pages go by position.
    states      Windows, recurrent states and indexers. A request lists the items that it needs.
    metadata    An item is one request's first token, its log probabilities and the like.

KV and states become one cache, against whose bounds every copy is checked. Metadata is small and in
host memory, so it travels in the ticket.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import KVArgs, StateType
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool

from kvconn.cache.spec import Group
from kvconn.cache.tensors import GroupedCache, KVCache, Layer, Pages
from kvconn.copy.host import bytes_at

Layers = dict[str, Layer | Pages]


class Shard(NamedTuple):
    """A rank's place among the ranks that share a request's attention."""

    rank: int
    size: int


_REPLICATED = Shard(0, 1)


class Pool(NamedTuple):
    """One of SGLang's device pools, and the number of KV heads in its whole model."""

    pool: Any
    total_heads: int = 0  # With 0, the pool's pages move only whole.


def describe_cache(
    args: KVArgs, target: Pool, draft: Pool | None, shard: Shard, device: torch.device
) -> KVCache:
    """Describe the KV as the first group of a cache, and each state as a further group."""
    buffers = _buffers(args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens, device)
    pages = min(len(buffer) for buffer in buffers.values())
    buffers = {index: buffer[:pages] for index, buffer in buffers.items()}
    first_draft = len(args.kv_data_ptrs) - args.num_draft_entries
    of_target = [buffer for index, buffer in buffers.items() if index < first_draft]
    of_draft = [buffer for index, buffer in buffers.items() if index >= first_draft]
    layers = _kv_layers("kv", of_target, target, shard, args)
    if draft:
        layers |= _kv_layers("draft", of_draft, draft, shard, args)

    groups = [(Group(args.page_size), layers)]
    for index in range(len(args.state_types)):
        groups.append(_state_group(args, index, shard, device))
    return GroupedCache(groups)


def state_tables(cache: KVCache, state_indices: Sequence[Any] | None) -> list[np.ndarray]:
    """Return a request's table for each state of `cache`, from the indices that SGLang gives."""
    states = cache.spec.groups[1:]
    used_groups = {layer.group for layer in cache.spec.layers}
    given = state_indices or [None] * len(states)
    tables = []
    for group, indices in zip(range(1, len(states) + 1), given, strict=True):
        is_empty = indices is None or group not in used_groups
        tables.append(np.asarray([] if is_empty else indices, np.int64).ravel())
    return tables


class Metadata:
    """SGLang's buffers of metadata, which have a row for each request. The scheduler owns it."""

    def __init__(self, args: KVArgs) -> None:
        buffers = zip(args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens, strict=True)
        self._buffers = [
            bytes_at(address, size).reshape(-1, width) for address, size, width in buffers if size
        ]
        self.widths = [buffer.shape[1] for buffer in self._buffers]

    def read(self, row: int) -> bytes:
        return b"".join(buffer[row].tobytes() for buffer in self._buffers)

    def write(self, row: int, data: bytes) -> None:
        """Fill a row with what a peer has read. Bytes of another size raise ValueError."""
        if len(data) != sum(self.widths):
            raise ValueError(f"the metadata has {len(data)} bytes, and not {sum(self.widths)}")
        parts = np.split(np.frombuffer(data, np.uint8), np.cumsum(self.widths[:-1]))
        for buffer, part in zip(self._buffers, parts, strict=True):
            buffer[row] = part


def _kv_layers(
    prefix: str, buffers: list[torch.Tensor], source: Pool, shard: Shard, args: KVArgs
) -> Layers:
    """Describe a pool's buffers by token and head if their layout is known, and else as pages."""
    pool = _attention_pool(source.pool)
    page_size = args.page_size
    if type(pool) is MLATokenToKVPool:
        latents = [buffer.view(len(buffer), page_size, -1) for buffer in buffers]
        return {f"{prefix}.{index}": Layer.mla(latent) for index, latent in enumerate(latents)}
    if source.total_heads and _has_plain_heads(pool, buffers, source.total_heads, shard):
        by_head = [
            buffer.view(len(buffer), page_size, pool.head_num, -1).transpose(1, 2)
            for buffer in buffers
        ]
        keys = by_head[: pool.layer_num]
        values = by_head[pool.layer_num :]
        first_head = shard.rank * source.total_heads // shard.size
        return {
            f"{prefix}.{index}": Layer.kv(
                k, v, first_head=first_head, total_heads=source.total_heads
            )
            for index, (k, v) in enumerate(zip(keys, values, strict=True))
        }
    if isinstance(pool, MLATokenToKVPool):
        shard = _REPLICATED
    layout = args.kv_layout or getattr(pool, "kv_cache_layout", "")
    form = f"{type(pool).__name__} {layout}".strip()
    return {
        f"{prefix}.{index}": Pages(buffer, page_size, form, shard.rank, shard.size)
        for index, buffer in enumerate(buffers)
    }


def _attention_pool(pool: Any) -> Any:
    """Return the pool of full attention, which a hybrid model's pool holds beside others."""
    return getattr(pool, "full_kv_pool", pool)


def _has_plain_heads(
    pool: Any, buffers: list[torch.Tensor], total_heads: int, shard: Shard
) -> bool:
    """Return whether the buffers are all K and then all V, each indexed [token, head, width]."""
    return (
        type(pool) is MHATokenToKVPool
        and pool.kv_cache_layout == "nhd"
        and len(buffers) == 2 * pool.layer_num
        and pool.head_num == max(total_heads // shard.size, 1)
    )


def _state_group(
    args: KVArgs, index: int, shard: Shard, device: torch.device
) -> tuple[Group, Layers]:
    state = StateType(args.state_types[index])
    buffers = _buffers(
        args.state_data_ptrs[index],
        args.state_data_lens[index],
        args.state_item_lens[index],
        device,
    )
    items = min((len(buffer) for buffer in buffers.values()), default=1)
    if state == StateType.DSA:
        shard = _REPLICATED
    form = f"{state.value} for pages of {args.page_size}"
    layers: Layers = {
        f"state{index}.{number}": Pages(buffer[:items], 1, form, shard.rank, shard.size)
        for number, buffer in buffers.items()
    }
    return Group(block_size=1, listed_blocks=items), layers


def _buffers(
    addresses: Sequence[int], sizes: Sequence[int], item_sizes: Sequence[int], device: torch.device
) -> dict[int, torch.Tensor]:
    """Return views indexed [item, byte], by their place in SGLang's list. Some there are empty."""
    views = {}
    listed = zip(addresses, sizes, item_sizes, strict=True)
    for index, (address, size, item_size) in enumerate(listed):
        if size and item_size:
            items = size // item_size
            views[index] = _view(address, items * item_size, device).view(items, item_size)
    return views


def _view(address: int, size: int, device: torch.device) -> torch.Tensor:
    """Return a tensor over memory that SGLang keeps alive. This allocates nothing."""
    if device.type == "cpu":
        return torch.from_numpy(bytes_at(address, size))
    interface = {"version": 2, "typestr": "|u1", "data": (address, False), "shape": (size,)}
    view = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    if view.data_ptr() != address:
        raise ValueError(f"SGLang has registered a buffer that is not on {device}")
    return view
