"""What kvconn uses of each object that vLLM hands it.

mypy does not read vLLM, so it checks the adapter against these protocols, and a test checks these
against vLLM. They list only what every supported version has, and fields.py reads the rest.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

    from kvconn.loads import Result

# The engine's settings.


class VllmConfig(Protocol):
    model_config: ModelConfig
    cache_config: CacheConfig
    parallel_config: ParallelConfig
    scheduler_config: SchedulerConfig
    load_config: LoadConfig
    offload_config: OffloadConfig
    compilation_config: CompilationConfig
    profiler_config: ProfilerConfig
    kv_transfer_config: KVTransferConfig
    speculative_config: SpeculativeConfig | None
    lora_config: LoRAConfig | None
    weight_transfer_config: object | None
    structured_outputs_config: object
    reasoning_config: object | None
    watermark_config: object | None
    num_prefill_lookahead_tokens: int


class ModelConfig(Protocol):
    model: str
    model_weights: str
    architecture: str
    revision: str | None
    code_revision: str | None
    config_format: str
    trust_remote_code: bool
    hf_config_path: str | None
    hf_token: bool | str | None
    hf_overrides: dict[str, Any] | Callable[[Any], Any]
    dtype: torch.dtype
    quantization: str | None
    quantization_config: object | None
    seed: int
    runner_type: str
    max_model_len: int
    enable_sleep_mode: bool
    enable_cumem_allocator: bool
    disable_sliding_window: bool
    is_prefix_caching_supported: bool
    is_mm_prefix_lm: bool
    is_diffusion: bool
    hf_text_config: object
    uses_mrope: bool
    rswa_window: int | None  # A generated token attends to the prompt, and to this many tokens.
    multimodal_config: MultiModalConfig | None
    logprobs_mode: str
    use_fp64_gumbel: bool
    logits_processors: Sequence[object] | None
    return_sampling_mask: bool
    _hf_config_revision: str | None

    def get_vocab_size(self) -> int: ...
    def get_total_num_kv_heads(self) -> int: ...
    def using_transformers_backend(self) -> bool: ...
    def _apply_dict_overrides(self, config: object, overrides: dict[str, Any]) -> None: ...


class MultiModalConfig(Protocol):
    mm_processor_cache_gb: float
    mm_encoder_fp8_scale_path: str | None
    mm_processor_kwargs: dict[str, object] | None

    def is_multimodal_pruning_enabled(self) -> bool: ...


class CacheConfig(Protocol):
    cache_dtype: str
    enable_prefix_caching: bool
    kv_cache_layout: object | None

    def get_resolved_kv_cache_layout(self) -> CacheLayout: ...


class CacheLayout(Protocol):
    is_block_compact: bool
    is_block_outermost: bool


class ParallelConfig(Protocol):
    rank: int
    tensor_parallel_size: int
    data_parallel_size: int
    data_parallel_index: int
    enable_eplb: bool
    use_ubatching: bool
    decode_context_parallel_size: int
    prefill_context_parallel_size: int
    distributed_executor_backend: object


class SchedulerConfig(Protocol):
    max_num_batched_tokens: int


class LoadConfig(Protocol):
    load_format: str
    download_dir: str | None


class OffloadConfig(Protocol):
    prefetch: PrefetchOffloadConfig


class PrefetchOffloadConfig(Protocol):
    offload_group_size: int


class CompilationConfig(Protocol):
    static_forward_context: Mapping[str, AttentionLayer]


class ProfilerConfig(Protocol):
    profiler: str | None


class KVTransferConfig(Protocol):
    engine_id: str
    is_kv_producer: bool
    is_kv_consumer: bool
    kv_load_failure_policy: str
    kv_connector_extra_config: dict[str, Any]


class SpeculativeConfig(Protocol):
    method: str
    draft_model_config: ModelConfig | None


class LoRAConfig(Protocol):
    target_modules: list[str] | None


# The engine's parts.


class EngineCore(Protocol):
    model_executor: Executor
    scheduler: Scheduler

    def get_weight_version(self) -> str: ...
    def set_weight_version(self, weight_version: str) -> None: ...


class Executor(Protocol):
    is_sleeping: bool

    def collective_rpc(self, method: Callable[[Worker], Any]) -> list[Any]: ...


class Worker(Protocol):
    def get_model(self) -> torch.nn.Module: ...
    def get_draft_model(self) -> torch.nn.Module | None: ...


class Scheduler(Protocol):
    encoder_cache_manager: EncoderCache
    failed_recving_kv_req_ids: set[str]

    def schedule(self) -> SchedulerOutput: ...
    def reset_prefix_cache(self) -> bool: ...


class EncoderCache(Protocol):
    cached: Mapping[str, object]  # By the identifier of an image or other media.


# The cache.


class KVCacheConfig(Protocol):
    num_blocks: int
    kv_cache_groups: Sequence[object]  # groups.py reads these.


class AttentionSpec(Protocol):
    """The format of a layer that keeps K/V or an MLA latent. A "state" is one row of a page."""

    block_size: int
    dtype: torch.dtype
    num_heads: int
    num_kv_heads: int
    max_tp_shards: int | None
    head_size: int
    head_size_v: int
    num_states: int
    tokens_per_state: int
    state_content_size_bytes: int
    page_size_bytes: int
    uses_slot_mapping: bool
    kv_quant_mode: QuantMode


class QuantMode(Protocol):
    name: str
    is_per_token_head: bool


class MambaSpec(Protocol):
    """The format of a layer that keeps a recurrent state."""

    mamba_type: enum.Enum
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]
    tp_replicated: bool


class AttentionLayer(Protocol):
    def get_attn_backend(self) -> AttentionBackend: ...


class AttentionBackend(Protocol):
    def get_name(self) -> str: ...


BlockIds = Sequence[Sequence[int]]  # A request's block table in each group.
EventHash = bytes | int  # A block's hash in the form that KV events carry.


class Block(Protocol):
    block_id: int


class BlockPool(Protocol):
    blocks: Sequence[Block]
    null_block: Block
    hash_block_size: int
    enable_kv_cache_events: bool

    def touch(self, blocks: Sequence[Block]) -> None: ...
    def free_blocks(self, ordered_blocks: Iterable[Block]) -> None: ...
    def get_cached_block(self, block_hash: bytes, groups: list[int]) -> list[Block] | None: ...
    def evict_blocks(self, block_ids: set[int]) -> None: ...
    def get_usage(self) -> float: ...
    def _build_block_stored_event(self, request: Request, **fields: object) -> BlockStored: ...


class BlockStored(Protocol):
    medium: str | None


class AllocatedBlocks(Protocol):
    def get_block_ids(self) -> BlockIds: ...


# Requests and steps.


class FrontEndRequest(Protocol):
    request_id: str
    prompt_token_ids: list[int] | None
    sampling_params: object | None
    data_parallel_rank: int | None
    resumable: bool


class Request(Protocol):
    request_id: str
    status: enum.IntEnum
    kv_transfer_params: object  # A client sends this, so it may be anything.
    prompt_token_ids: list[int] | None
    prompt_embeds: torch.Tensor | None
    prompt_is_token_ids: list[bool] | None
    mm_features: Sequence[MultiModalItem] | None
    lora_request: LoRARequest | None
    cache_salt: str | None
    trace_headers: Mapping[str, str] | None
    sampling_params: SamplingParams | None
    pooling_params: object | None
    structured_output_request: StructuredOutput | None
    prefill_stats: PrefillStats | None
    spec_decode_metrics: object | None
    max_tokens: int
    resumable: bool  # Its prompt is streamed in, and grows while it runs.
    abort_immediately: bool  # It stands for a call that the front end has rejected.
    all_token_ids: Sequence[int]  # The prompt's, and then those that vLLM has accepted.
    num_tokens: int
    num_prompt_tokens: int
    num_computed_tokens: int
    num_in_flight_tokens: int
    num_preemptions: int
    num_output_tokens: int
    block_hashes: list[bytes]
    _all_token_ids: list[int]
    _prompt_embeds_per_block_hashes: dict[tuple[int, int], bytes]

    def update_block_hashes(self) -> None: ...


class SamplingParams(Protocol):
    __struct_fields__: tuple[str, ...]
    extra_args: dict[str, object] | None
    temperature: float
    seed: int | None
    max_tokens: int | None
    min_tokens: int
    num_logprobs: int | None
    eos_token_id: int | None
    all_stop_token_ids: Collection[int]  # These are the tokens that `min_tokens` forbids.
    thinking_token_budget: int | None
    trace_decode_token_ids: list[int] | None
    allowed_token_ids: list[int] | None
    logit_bias: dict[int, float] | None
    _bad_words_token_ids: list[list[int]] | None


class StructuredOutput(Protocol):
    reasoning_ended: bool | None
    reasoning_parser_kwargs: dict[str, object] | None


class PrefillStats(Protocol):
    num_cached_tokens: int
    num_local_cached_tokens: int
    num_cache_creation_tokens: int


class MultiModalItem(Protocol):
    identifier: str
    mm_position: PlaceholderRange


class PlaceholderRange(Protocol):
    offset: int
    length: int


class LoRARequest(Protocol):
    lora_int_id: int
    lora_path: str
    load_inplace: bool


class SchedulerOutput(Protocol):
    """The step that vLLM is planning. Requests do not yet count its tokens as computed."""

    num_scheduled_tokens: Mapping[str, int]
    total_num_scheduled_tokens: int
    scheduled_new_reqs: Sequence[NewRequest]
    preempted_req_ids: Collection[str] | None
    has_sync_kv_loads: bool
    # The GPU zeroes and copies these blocks before it runs the step's model.
    new_block_ids_to_zero: Sequence[int] | None
    kv_cache_block_copies: Sequence[object] | None
    kv_connector_block_state: StepBlocks


class NewRequest(Protocol):
    req_id: str


class StepBlocks(Protocol):
    """The block tables of a step's requests, which vLLM shows only while it plans that step."""

    # By request, the copies of recurrent state that the step leaves, as (group, block, position).
    boundary_state_offloads: Mapping[str, Sequence[tuple[int, int, int]]]

    def get_block_ids(self, req_id: str) -> BlockIds: ...


class ModelOutput(Protocol):
    """What a step has sampled. The lists are in the order of `req_ids`."""

    req_ids: Sequence[str]
    sampled_token_ids: Sequence[Sequence[int]] | None
    logprobs: Any
    kv_connector_output: ConnectorOutput | None


class ConnectorOutput(Protocol):
    """What all the workers reported after a step."""

    finished_recving: Collection[str] | None
    failed_recving: set[str]
    kv_connector_worker_meta: WorkerReport | None


class WorkerReport(Protocol):
    results: list[Result]
