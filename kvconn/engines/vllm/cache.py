"""vLLM's cache in kvconn's terms: its groups, a worker's tensors and a scheduler's block tables.

A layer's kind comes from vLLM's cache spec, never from a model's name. Whatever is not known here
is refused at start-up, by name.
"""

import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import torch
from vllm.distributed.parallel_state import get_tensor_model_parallel_rank
from vllm.platforms import current_platform
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import KVQuantMode, MambaSpec

from kvconn.cache.groups import NULL_BLOCK, BlockTables
from kvconn.cache.spec import Group, ceil_div
from kvconn.cache.tensors import GroupedCache, KVCache, Layer, Pages
from kvconn.copy import kernel
from kvconn.engines.vllm import compat
from kvconn.engines.vllm.identity import has_drafter

log = logging.getLogger(__name__)


def check_platform() -> None:
    """Raise unless kvconn can copy a cache on the device that vLLM has found."""
    device = current_platform.device_type
    if device == "cuda":  # vLLM calls ROCm's GPUs this too.
        kernel.check_gpu_support()
    elif device not in ("cpu", ""):  # A process that only routes requests may find no device.
        raise _unsupported(f"a cache on the device {device!r}")


def check_parallelism(config: compat.VllmConfig) -> None:
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise _unsupported("a cache under context parallelism")


def is_exportable(settings: compat.CacheConfig) -> bool:
    """Return whether vLLM will allocate a VMM cache, in a layout and on a GPU that can export."""
    if not (compat.has_vmm_cache(settings) and settings.kv_cache_layout):
        return False
    layout = settings.get_resolved_kv_cache_layout()
    if not (layout.is_block_compact or layout.is_block_outermost):
        return False
    # A process that has not started CUDA allocates no cache, and a probe would cost it a context.
    return not torch.cuda.is_initialized() or _gpu_can_export()


@functools.cache
def _gpu_can_export() -> bool:
    """Probe the GPU, since vLLM's own probe came before kvconn asked for export."""
    reason = compat.why_gpu_cannot_export()
    if reason:
        log.warning(
            "kvconn: this GPU cannot export a VMM cache (%s), so decoders on this host will copy "
            "through host memory; --no-enable-extensible-kv-cache may let them read it in place",
            reason,
        )
    return not reason


def _unsupported(what: str) -> ValueError:
    return ValueError(f"kvconn cannot move {what}. Serve this model without kvconn.")


# Groups.


def describe_groups(cache_config: compat.KVCacheConfig) -> list[Group]:
    """Say for each of vLLM's cache groups which KV it needs in order to continue a prompt."""
    return [_describe_group(group) for group in compat.cache_groups(cache_config)]


def _describe_group(vllm_group: compat.CacheGroup) -> Group:
    # Classes are compared exactly, because a subclass could keep its blocks by other rules.
    manager = vllm_group.manager
    group = Group(vllm_group.block_size, stored=vllm_group.prefix_cacheable)
    if manager in compat.window_managers():
        group = group._replace(window=max(vllm_group.window_reach, 1))
    elif manager is managers.ChunkedLocalAttentionManager:
        group = group._replace(chunk=vllm_group.params.attention_chunk_size)
    elif manager in (managers.MambaManager, managers.CircularBufferManager):
        group = group._replace(state=True)
    elif manager not in (managers.FullAttentionManager, managers.RSWAManager):
        kind = manager.__name__.strip("_").removesuffix("Manager")
        raise _unsupported(f"a {kind} cache")
    if not vllm_group.is_transferable:
        raise _unsupported("a HiSparse cache")
    for name, spec in vllm_group.specs.items():
        if not compat.is_known_spec(spec):
            raise _unsupported(f"a {type(spec).__name__} cache (layer {name})")
    return group


# A worker's tensors.


def describe_cache(
    config: compat.VllmConfig,
    cache_config: compat.KVCacheConfig,
    tensors: Mapping[str, torch.Tensor],
) -> KVCache:
    """Describe this rank's cache. vLLM gives each layer as a view [page, head, row, content]."""
    describer = _LayerDescriber(config, cache_config)
    described = []
    for vllm_group in compat.cache_groups(cache_config):
        group = _describe_group(vllm_group)
        layers = {}
        # Layers that share another's KV are in `tensors`, but own no memory and have no spec.
        for name, spec in vllm_group.specs.items():
            layers[name] = describer.describe(name, spec, tensors[name], group)
        if group.state:  # A state is one page, however many tokens it stands for.
            group = group._replace(block_size=1)
        described.append((group, layers))
    return GroupedCache(described)


def signalling_layers(
    config: compat.VllmConfig, cache_config: compat.KVCacheConfig
) -> frozenset[str]:
    """Return the layers whose hook `save_kv_layer` shows that a step's KV of them is all queued.

    A drafter's layers run several times in a step. With micro-batches, every layer does.
    """
    if config.parallel_config.use_ubatching or compat.uses_runner_v1(config):
        return frozenset()
    modules = config.compilation_config.static_forward_context
    names = [name for group in compat.cache_groups(cache_config) for name in group.specs]
    return frozenset(name for name in names if not getattr(modules[name], "is_draft_layer", False))


class _LayerDescriber:
    """Holds what all of a rank's layers have in common, while `describe_cache` runs.

    The `form` of Pages is compared between peers and is a part of store keys, so its text must
    not change.
    """

    def __init__(self, config: compat.VllmConfig, cache_config: compat.KVCacheConfig) -> None:
        self._modules = config.compilation_config.static_forward_context
        self._num_blocks = cache_config.num_blocks
        self._tp_size = config.parallel_config.tensor_parallel_size
        self._tp_rank = int(get_tensor_model_parallel_rank())
        # Ranks beyond the number of KV heads hold copies. The config gives only one number, which
        # may be wrong for a hybrid's other layers or a drafter's. Such models assume no copies.
        self._max_heads = self._tp_size
        if len(cache_config.kv_cache_groups) == 1 and not has_drafter(config):
            self._max_heads = config.model_config.get_total_num_kv_heads()

    def describe(
        self, name: str, spec: object, tensor: torch.Tensor, group: Group
    ) -> Layer | Pages:
        if isinstance(spec, MambaSpec):
            return self._recurrent_state(spec, tensor)
        return self._attention(self._modules[name], cast(compat.AttentionSpec, spec), tensor, group)

    def _recurrent_state(self, spec: compat.MambaSpec, tensor: torch.Tensor) -> Pages:
        shards = 1 if spec.tp_replicated else self._tp_size
        alignment = compat.state_alignment(spec)
        form = f"{spec.mamba_type.name} state {spec.shapes} {spec.dtypes} {alignment}"
        return Pages(
            tensor[: self._num_blocks],
            tokens=1,
            form=form,
            shard=self._first_of(shards),
            shards=shards,
        )

    def _attention(
        self,
        module: compat.AttentionLayer,
        spec: compat.AttentionSpec,
        tensor: torch.Tensor,
        group: Group,
    ) -> Layer | Pages:
        # An attention kernel may split each of the scheduler's blocks into several pages.
        pages_per_block = 1 if group.state else spec.num_states // tensor.shape[2]
        tensor = tensor[: self._num_blocks * pages_per_block]
        total_heads = self._total_heads(spec)
        scales = [] if spec.kv_quant_mode == KVQuantMode.NONE else compat.kv_scales(module)

        # vLLM zeroes no block of a group that it would rebuild, so a load must fill those whole.
        if group.state or not group.stored or not _is_addressable_by_token(spec, module):
            shards = max(total_heads // spec.num_kv_heads, 1)
            return Pages(
                tensor,
                tokens=1 if group.state else spec.block_size // pages_per_block,
                form=_page_form(module, spec, tensor, scales),
                shard=self._first_of(shards),
                shards=shards,
                size=spec.page_size_bytes // pages_per_block,  # A kernel may use the padding too.
            )
        if compat.is_latent(spec):
            return Layer.mla(tensor, scales=scales)
        return Layer.packed_kv(
            tensor,
            k_width=spec.head_size,
            first_head=self._first_of(total_heads),
            total_heads=total_heads,
            scales=scales,
        )

    def _total_heads(self, spec: compat.AttentionSpec) -> int:
        """Return how many different KV heads a layer has over all ranks."""
        if compat.is_latent(spec):
            return 1
        if spec.num_kv_heads == 1:  # Other ranks may hold copies of this head.
            return min(self._tp_size, spec.max_tp_shards or self._max_heads)
        return spec.num_kv_heads * self._tp_size

    def _first_of(self, total: int) -> int:
        """Return the first of `total` heads or shards that this rank holds."""
        return self._tp_rank * total // self._tp_size


def _is_addressable_by_token(spec: compat.AttentionSpec, module: compat.AttentionLayer) -> bool:
    """Return whether each token is known to have one row, where the tensor's strides say."""
    if not (compat.follows_strides(module) and spec.uses_slot_mapping):
        return False
    if spec.tokens_per_state != 1 or spec.num_heads != spec.num_kv_heads:
        return False
    if spec.kv_quant_mode.is_per_token_head:  # Each row has its own scales in it.
        return True
    if spec.kv_quant_mode not in (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR):
        return False
    dense_bytes = (spec.head_size + spec.head_size_v) * spec.dtype.itemsize
    return spec.state_content_size_bytes == dense_bytes


def _page_form(
    module: compat.AttentionLayer,
    spec: compat.AttentionSpec,
    tensor: torch.Tensor,
    scales: list[float],
) -> str:
    """Name everything that decides what the bytes of a page mean."""
    shape = tuple(tensor.shape[1:])
    dimension_order = [dim for dim in (1, 2) if tensor.shape[dim] > 1]
    dimension_order.sort(key=tensor.stride)
    encoding = f"{spec.dtype} {spec.kv_quant_mode.name}"
    return f"{compat.page_format(module)} {encoding} {shape} {dimension_order} {scales}"


# A scheduler's block tables.


class SchedulerBlocks:
    """Holds vLLM's block pool and the cache's groups. The scheduler's thread owns it."""

    def __init__(self, cache_config: compat.KVCacheConfig, pool: compat.BlockPool) -> None:
        self.pool = pool
        self.groups = describe_groups(cache_config)
        self.has_state = any(group.state for group in self.groups)
        self.needs_checkpoints = any(
            group.stored and not group.full_attention for group in self.groups
        )
        self.stored_states = [  # The groups whose recurrent states go into checkpoints.
            index for index, group in enumerate(self.groups) if group.stored and group.state
        ]
        # A token takes room in each group of full attention, and all groups share the pool.
        blocks_per_token = sum(
            1 / group.block_size for group in self.groups if group.full_attention
        )
        self.capacity_tokens = len(pool.blocks) / blocks_per_token if blocks_per_token else 0
        vllm_groups = compat.cache_groups(cache_config)
        self._scratch = [group.scratch_blocks for group in vllm_groups]
        # Every other manager frees some blocks while their request is still running.
        self.frees_only_at_end = all(
            group.manager is managers.FullAttentionManager for group in vllm_groups
        )

    def tables(self, block_ids: compat.BlockIds, stop: int) -> BlockTables:
        """Convert vLLM's tables for a request's first `stop` tokens.

        A state's table gets one block: the one that the latest step leaves the state in.
        """
        vllm_null = self.pool.null_block.block_id
        tables = []
        for group, scratch, table in zip(self.groups, self._scratch, block_ids, strict=True):
            if group.state:
                end = max(len(table) - scratch, 1)
                table = table[end - 1 : end]
            table = table[: ceil_div(stop, group.block_size)]
            # vLLM puts its null block in the place of those that have left a window.
            if not group.full_attention and vllm_null in table:
                gone = len(table) - table[::-1].index(vllm_null)
                table = [NULL_BLOCK] * gone + list(table[gone:])
            tables.append(table)
        return BlockTables(tables)

    def cached_states(self, request: compat.Request, position: int) -> BlockTables | None:
        """Return tables with only the request's states at `position`, if vLLM has them cached."""
        index = position // self.pool.hash_block_size - 1
        if index >= len(request.block_hashes):
            return None
        blocks = self.pool.get_cached_block(request.block_hashes[index], self.stored_states)
        if blocks is None:
            return None
        tables: list[list[int]] = [[] for _ in self.groups]
        for group, block in zip(self.stored_states, blocks, strict=True):
            tables[group].append(block.block_id)
        return BlockTables(tables)

    def can_resume(self, tables: BlockTables, stop: int, stored_only: bool = False) -> bool:
        """Return whether the tables have every block that is needed to go on from `stop`."""
        for group, table in zip(self.groups, tables, strict=True):
            if group.full_attention or (stored_only and not group.stored):
                continue
            first = 0 if group.state else group.first(stop) // group.block_size
            if NULL_BLOCK in table[first:]:
                return False
        return True

    def hold(self, block_ids: Iterable[int]) -> tuple[int, ...]:
        """Take a reference to each block, and return the ids that must be passed to `free`.

        vLLM can also be asked to delay freeing a finished request's blocks. That would protect
        them neither from a preemption nor from a window that moves on.
        """
        held = [block for block in block_ids if block != NULL_BLOCK]
        blocks = self.pool.blocks
        self.pool.touch([blocks[block] for block in held])
        return tuple(held)

    def free(self, held: Sequence[int]) -> None:
        # vLLM evicts blocks in the order in which they were freed, and a tail should go first.
        self.pool.free_blocks([self.pool.blocks[block] for block in reversed(held)])
