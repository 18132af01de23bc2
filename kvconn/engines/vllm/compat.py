"""Everything that depends on vLLM's version or on its private names. Start here to port kvconn.

There are three parts:

1. The check that the installed vLLM suits kvconn.
2. Functions that use a private name of vLLM's, or rely on behaviour that it does not document.
3. Protocols that list what kvconn uses of each object that vLLM hands it. mypy does not read
   vLLM, so it checks the adapter against these, and a test checks these against vLLM.

The other modules import vLLM's public names where they use them. `load_connector` imports all of
those modules, and so reports a name that is gone.

The plugin and `kvconn doctor` import this module, and must work with any vLLM or with none. So it
imports neither vLLM nor torch until a function is called.
"""

from __future__ import annotations

import enum
import functools
import inspect
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

    from kvconn.loads import Result

log = logging.getLogger("vllm.kvconn")  # kvconn's own loggers have no handler this early.


# Part 1: the installed version.

TESTED = "0.35"
FIX = f'Run: pip install "vllm=={TESTED}.*", or install a kvconn that supports this vLLM.'
WARNED = "_KVCONN_WARNED_OF_VLLM"  # The engine's other processes inherit this variable.


class UnsupportedVllm(RuntimeError):
    """The installed vLLM lacks a name or a hook that the connector needs."""


def installed() -> str:
    import vllm

    return str(vllm.__version__)


def untested() -> str | None:
    """Return a warning's text if kvconn has not been tested with the installed version."""
    if installed().startswith(f"{TESTED}."):
        return None
    return f"vLLM {installed()} is installed, and kvconn is tested only with {TESTED}.x"


def warn_if_untested() -> None:
    """Warn once for the whole engine, however many processes it has."""
    warning = untested()
    if warning and os.environ.get(WARNED) != installed():
        os.environ[WARNED] = installed()
        log.warning("kvconn: %s. %s", warning, FIX)


def load_connector() -> type:
    """Return the connector's class, if vLLM has all that it imports and every hook it overrides."""
    try:
        from kvconn.engines.vllm.connector import KVConnConnector
    except ImportError as error:
        package = (error.name or "").partition(".")[0]
        if package != "vllm":
            raise
        message_without_path = str(error).partition(" (/")[0]
        raise _unsupported(message_without_path) from None
    # An override that vLLM never calls would raise nothing, and could leak blocks or worse.
    hooks = [name for name in vars(KVConnConnector) if not name.startswith("_")]
    bases = KVConnConnector.__bases__
    missing = [name for name in hooks if not any(hasattr(base, name) for base in bases)]
    if missing:
        raise _unsupported(f"its connector interface has no {', '.join(missing)}")
    return KVConnConnector


def _unsupported(reason: str) -> UnsupportedVllm:
    return UnsupportedVllm(f"kvconn cannot work with vLLM {installed()}: {reason}. {FIX}")


# Part 2: private names and undocumented behaviour.

# vLLM makes a request's id from the id of its HTTP call.
_REQUEST_ID = re.compile(
    r"""
    (?:(?P<sample>\d+)_)?           # The sample's number, if the call asks for several.
    (?:
        (?P<completion>cmpl-.*?)-(?P<prompt>\d+)  # A completion numbers its prompts.
        | (?P<other>.*?)
    )
    (?:-[0-9a-f]{8})?               # A random ending, which differs from engine to engine.
    """,
    re.DOTALL | re.VERBOSE,
)

# These attention backends order a page's bytes in a way that the tensor's strides do not show.
_REORDERING_BACKENDS = ("CPU_ATTN", "AMX", "ROCM", "HPC_ATTN")
# A model's own attention class may write its pages in any way. These classes are vLLM's.
_STANDARD_LAYERS = {"Attention", "MLAAttention"}


def is_registered(name: str) -> bool:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    return name in KVConnectorFactory._registry


def register_connector(name: str, module: str) -> None:
    """Make vLLM look for the connector `name` as the attribute `name` of `module`."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector(name, module, name)


def block_pool(connector: Any) -> BlockPool:
    """Return the pool of the cache manager that vLLM has bound to a scheduler's connector."""
    return connector._kv_cache_manager.block_pool


def calling_engine_core() -> EngineCore:
    """Return the engine core that has called the current hook. vLLM gives a connector none."""
    from vllm.v1.engine import core

    frame = inspect.currentframe()
    while frame:
        caller: Any = frame.f_locals.get("self")
        if isinstance(caller, core.EngineCore):
            return caller
        frame = frame.f_back
    raise _unsupported("the handshake did not come from an EngineCore")


def call_id(request_id: str) -> str:
    """Return the part of a request's id that all requests of one HTTP call have in common."""
    parts = _REQUEST_ID.fullmatch(request_id)
    if parts is None:
        return ""
    return parts["completion"] or parts["other"]


def place_in_call(request_id: str) -> tuple[str, str]:
    """Return the numbers of a request's prompt and of its sample, within its HTTP call."""
    parts = _REQUEST_ID.fullmatch(request_id)
    if parts is None:
        return "0", "0"
    return parts["prompt"] or "0", parts["sample"] or "0"


def front_end_transfer_params(request: FrontEndRequest) -> Mapping[str, object]:
    """Return the `kv_transfer_params` of a request that has yet to reach a scheduler."""
    extra_args = getattr(request.sampling_params, "extra_args", None) or {}
    params = extra_args.get("kv_transfer_params")
    return params if isinstance(params, dict) else {}


ChooseRank = Callable[[int | None], int]  # vLLM's own choice, given the rank that is preferred.


def steer_data_parallel_requests(steer: Callable[[FrontEndRequest, ChooseRank], int]) -> None:
    """Put `steer` around the front end's choice of a data-parallel rank for each request."""
    from vllm.v1.engine.core_client import DPLBAsyncMPClient

    choose_engine = DPLBAsyncMPClient.get_core_engine_for_request

    def choose_steered_engine(client: Any, request: FrontEndRequest) -> object:
        engines = client.core_engines
        if request.data_parallel_rank is not None or request.resumable:
            return choose_engine(client, request)

        def choose(preferred: int | None) -> int:
            if preferred is not None and preferred < len(engines):  # Ranks can be removed.
                request.data_parallel_rank = preferred
            return engines.index(choose_engine(client, request))

        return engines[steer(request, choose)]

    DPLBAsyncMPClient.get_core_engine_for_request = choose_steered_engine


def truncate_prompt(request: Request, tokens: int, hash_block_size: int, lookahead: int) -> None:
    """Make a new request compute only its first `tokens`, and stop after one sampled token.

    The prompt's lists are replaced and not cut in place, so an earlier `copy.copy` keeps them.
    """
    if request.prompt_token_ids is not None:
        request.prompt_token_ids = request.prompt_token_ids[:tokens]
    if request.prompt_embeds is not None:
        request.prompt_embeds = request.prompt_embeds[:tokens]
    if request.prompt_is_token_ids is not None:
        request.prompt_is_token_ids = request.prompt_is_token_ids[:tokens]
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens = tokens
    request.max_tokens = 1
    request.truncate_block_hashes(hash_block_size, lookahead)


def change_salt(request: Request, salt: str) -> None:
    """Make vLLM cache a request's further blocks under another salt, even if it is running."""
    request.cache_salt = salt
    request.block_hashes.clear()
    request.update_block_hashes()


def discard_load(scheduler: Scheduler, request: Request) -> None:
    """Make vLLM start a prompt anew once its load has ended, whatever the policy for failures."""
    request.num_computed_tokens = 0
    scheduler._refresh_queued_workload(request)
    scheduler.failed_recving_kv_req_ids.add(request.request_id)


def plain_tensors(name: str, parameter: torch.Tensor) -> Iterable[tuple[str, torch.Tensor]]:
    """Return the tensors that hold a parameter's bytes. A quantized one may wrap several."""
    from vllm.model_executor.model_loader.weight_checksum import _tensors

    return _tensors(name, parameter)


def caches_and_attends_both_ways(module: Any) -> bool:
    """Return whether a module is a decoder's attention with the mask of an encoder's."""
    if not hasattr(module, "get_attn_backend") or getattr(module, "attn_type", "") != "decoder":
        return False
    backends = module.get_attn_backend().__mro__
    return any(backend.__name__.startswith("EncoderOnlyAttention") for backend in backends)


def rescales_by_length(module: Any) -> bool:
    """Return whether a module is a RoPE of transformers' that follows the longest sequence.

    vLLM's own RoPE is fixed at start-up, and vLLM fixes that of transformers too where it can.
    """
    if not hasattr(module, "max_seq_len_cached"):
        return False
    rope_types = str(getattr(module, "rope_type", ""))  # There may be one for each kind of layer.
    return "dynamic" in rope_types or "longrope" in rope_types


def config_as_given(model: ModelConfig) -> dict[str, Any]:
    """Read the model's Hugging Face config anew, and apply the user's overrides as vLLM does.

    Some models edit `model.hf_config` while they load. The scheduler sees those edits only if it
    shares a process with its worker, so engines of different TP would not match.
    """
    from vllm.transformers_utils.config import get_config

    override_function = None
    flat_overrides = {}
    nested_overrides = {}
    if callable(model.hf_overrides):
        override_function = model.hf_overrides
    else:
        for key, value in model.hf_overrides.items():
            if isinstance(value, dict):
                nested_overrides[key] = value
            else:
                flat_overrides[key] = value
    config = get_config(
        model.hf_config_path or model.model,
        trust_remote_code=model.trust_remote_code,
        revision=model._hf_config_revision or model.revision,
        code_revision=model.code_revision,
        config_format=model.config_format,
        hf_overrides_kw=flat_overrides,
        hf_overrides_fn=override_function,
        token=model.hf_token,
    )
    model._apply_dict_overrides(config, nested_overrides)
    return config.to_dict()


def kv_scales(layer: AttentionLayer) -> list[float]:
    """Return a layer's K scales and then its V scales, which vLLM keeps outside the cache."""
    scales = []
    for name in ("_k_scale", "_v_scale"):
        tensor = getattr(layer, name, None)
        if tensor is not None:
            scales += tensor.flatten().tolist()
    return scales


def follows_strides(layer: AttentionLayer) -> bool:
    """Return whether a layer is known to put its bytes where its tensor's strides say."""
    class_names = {base.__name__ for base in type(layer).__mro__}
    if not class_names & _STANDARD_LAYERS:
        return False
    return not layer.get_attn_backend().get_name().startswith(_REORDERING_BACKENDS)


def page_format(layer: AttentionLayer) -> str:
    """Name the order of the bytes in a layer's pages. On a CPU, the instruction set decides it."""
    backend = layer.get_attn_backend().get_name()
    return f"{backend} {getattr(layer, 'isa', 'pages')}"


def scratch_blocks(group: CacheGroup) -> int:
    """Return how many blocks at the end of a state's table hold states of draft tokens."""
    return getattr(group.manager_config.params, "num_speculative_blocks", 0)


def block_stored_event(
    pool: BlockPool,
    request: Request,
    *,
    hashes: list[EventHash],
    parent_hash: EventHash | None,
    first_block: int,
    block_size: int,
) -> BlockStored:
    """Build the event that vLLM itself would publish for these blocks of its first group."""
    start = first_block * block_size
    stop = start + len(hashes) * block_size
    extra_keys = []
    next_image = 0
    for position in range(start, stop, block_size):
        keys, next_image = pool.generate_event_extra_keys(
            request, position, position + block_size, next_image
        )
        extra_keys.append(keys)
    return pool._build_block_stored_event(
        request,
        block_hashes=hashes,
        parent_block_hash=parent_hash,
        start_token_idx=start,
        end_token_idx=stop,
        block_size=block_size,
        kv_cache_group_id=0,
        extra_keys_list=extra_keys,
        lookahead_token_ids=None,
    )


@functools.cache
def profile_all_threads() -> None:
    """Make vLLM's torch profiler record every thread.

    By default torch records only the thread that started it, and vLLM has no flag to change that.
    """
    try:
        from torch._C._profiler import _ExperimentalConfig
        from vllm.profiler.wrapper import TorchProfilerWrapper

        defaults = {"experimental_config": _ExperimentalConfig(profile_all_threads=True)}
        set_kwargs = TorchProfilerWrapper.set_profiler_kwargs
    except (AttributeError, ImportError, TypeError) as error:
        log.warning("kvconn: profiles will lack its background threads: %s", error)
        return

    def set_kwargs_with_defaults(profiler: object, given: dict[str, Any] | None) -> None:
        set_kwargs(profiler, defaults | (given or {}))

    TorchProfilerWrapper.set_profiler_kwargs = set_kwargs_with_defaults


# Part 3: what kvconn uses of vLLM's objects. First, the engine's settings.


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
    num_prefill_lookahead_tokens: int
    num_hash_lookahead_tokens: int


class ModelConfig(Protocol):
    model: str
    model_weights: str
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
    disable_sliding_window: bool
    is_prefix_caching_supported: bool
    is_mm_prefix_lm: bool
    is_diffusion: bool
    hf_text_config: object
    uses_mrope: bool
    multimodal_config: MultiModalConfig | None
    _hf_config_revision: str | None

    def get_total_num_kv_heads(self) -> int: ...
    def using_transformers_backend(self) -> bool: ...
    def _apply_dict_overrides(self, config: object, overrides: dict[str, Any]) -> None: ...


class MultiModalConfig(Protocol):
    mm_processor_cache_gb: float
    mm_encoder_fp8_scale_path: str | None
    mm_processor_kwargs: dict[str, object] | None
    media_io_kwargs: dict[str, object]

    def is_multimodal_pruning_enabled(self) -> bool: ...


class CacheConfig(Protocol):
    cache_dtype: str
    enable_prefix_caching: bool
    enable_extensible_kv_cache: bool | None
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
    def has_unfinished_requests(self) -> bool: ...
    def reset_prefix_cache(self) -> bool: ...
    def _refresh_queued_workload(self, request: Request) -> None: ...


class EncoderCache(Protocol):
    cached: Mapping[str, object]  # By the identifier of an image or other media.


# The cache.


class KVCacheConfig(Protocol):
    num_blocks: int
    kv_cache_groups: Sequence[CacheGroup]


class CacheGroup(Protocol):
    """The layers that share a block table. The manager's class says which blocks they keep."""

    block_size: int
    kv_cache_specs: Mapping[str, object]  # By layer. Each is an AttentionSpec or a MambaSpec.
    manager_cls: type
    manager_config: ManagerConfig
    sliding_window_reach: int
    prefix_cacheable: bool
    host_resident: bool
    enable_kv_transfer: bool


class ManagerConfig(Protocol):
    params: Any  # Each class of manager has its own fields.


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
    state_alignment: object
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
    def evict_blocks(self, block_ids: set[int]) -> None: ...
    def get_usage(self) -> float: ...
    def generate_event_extra_keys(
        self, request: Request, start: int, end: int, start_mm_idx: int
    ) -> tuple[object, int]: ...
    def _build_block_stored_event(self, request: Request, **fields: object) -> BlockStored: ...


class BlockStored(Protocol):
    medium: str | None


class AllocatedBlocks(Protocol):
    def get_block_ids(self) -> BlockIds: ...


# Requests and steps.


class FrontEndRequest(Protocol):
    request_id: str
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
    sampling_params: SamplingParams | None
    pooling_params: object | None
    max_tokens: int
    resumable: bool  # Its prompt is streamed in, and grows while it runs.
    abort_immediately: bool  # It stands for a call that the front end has rejected.
    skip_reading_external_kv: bool
    num_prompt_tokens: int
    num_computed_tokens: int
    num_in_flight_tokens: int
    num_preemptions: int
    num_output_tokens: int
    block_hashes: list[bytes]
    _all_token_ids: list[int]

    def update_block_hashes(self) -> None: ...
    def truncate_block_hashes(self, hash_block_size: int, lookahead: int, /) -> None: ...


class SamplingParams(Protocol):
    extra_args: dict[str, object] | None


class MultiModalItem(Protocol):
    identifier: str
    mm_hash: str | None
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
    kv_connector_block_state: StepBlocks


class NewRequest(Protocol):
    req_id: str


class StepBlocks(Protocol):
    """The block tables of a step's requests, which vLLM shows only while it plans that step."""

    # By request, the copies of recurrent state that the step leaves, as (group, block, position).
    boundary_state_offloads: Mapping[str, Sequence[tuple[int, int, int]]]

    def get_block_ids(self, req_id: str) -> BlockIds: ...


class ConnectorOutput(Protocol):
    """What all the workers reported after a step."""

    finished_recving: Collection[str] | None
    kv_connector_worker_meta: WorkerReport | None


class WorkerReport(Protocol):
    results: list[Result]
