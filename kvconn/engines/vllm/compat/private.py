"""Functions that use a private name of vLLM's, or rely on behaviour that it does not document."""

from __future__ import annotations

import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from kvconn.engines.vllm.compat.protocols import (
    AttentionLayer,
    BlockPool,
    BlockStored,
    EngineCore,
    EventHash,
    FrontEndRequest,
    ModelConfig,
    Request,
    Scheduler,
    Worker,
)
from kvconn.engines.vllm.compat.version import older_than, unsupported

if TYPE_CHECKING:
    import torch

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
    raise unsupported("the handshake did not come from an EngineCore")


def has_own_process(engine_core: EngineCore) -> bool:
    """Return whether a core steps by itself while it has work, and not only when it is called."""
    from vllm.v1.engine import core

    return isinstance(engine_core, core.EngineCoreProc)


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
    del request.block_hashes[max(tokens - lookahead, 0) // hash_block_size :]
    request._prompt_embeds_per_block_hashes.clear()


def force_token(request: Request, token: int) -> None:
    """Make a request that is about to run sample `token`, by lifting all that could forbid it.

    Call this only once the request has blocks. Until then, a thread may be compiling its grammar.
    """
    params = copy.copy(request.sampling_params)  # The samples of one call may share the original.
    assert params is not None
    params.allowed_token_ids = [token]
    params.min_tokens = 0
    params.logit_bias = None
    params.thinking_token_budget = None
    params.trace_decode_token_ids = None
    params._bad_words_token_ids = None
    request.sampling_params = params
    request.structured_output_request = None


def change_salt(request: Request, salt: str) -> None:
    """Make vLLM cache a request's further blocks under another salt, even if it is running."""
    request.cache_salt = salt
    request.block_hashes.clear()
    request.update_block_hashes()


def recount_queued(scheduler: Any, request: Request) -> None:
    """Bring vLLM's statistics of its queues up to date, after a change to a waiting request."""
    if not older_than("0.35"):
        scheduler._refresh_queued_workload(request)


def discard_load(scheduler: Scheduler, request: Request) -> None:
    """Make vLLM start a prompt anew once its load has ended, whatever the policy for failures."""
    request.num_computed_tokens = 0
    recount_queued(scheduler, request)
    scheduler.failed_recving_kv_req_ids.add(request.request_id)


def plain_tensors(name: str, parameter: torch.Tensor) -> Iterable[tuple[str, torch.Tensor]]:
    """Return the tensors that hold a parameter's bytes. A quantized one may wrap several."""
    from vllm.model_executor.model_loader.weight_checksum import _tensors

    return _tensors(name, parameter)


def weights_are_unmapped(worker: Worker) -> bool:
    """Return, in a worker's process, whether a sleep has taken its weights' GPU memory away.

    A trainer can put the workers to sleep without the executor's knowing, so this asks the
    allocator. To read such weights would crash the worker.
    """
    module = sys.modules.get("vllm.device_allocator.cumem")  # Importing it needs a GPU's driver.
    allocator = module.CuMemAllocator.instance if module else None
    if allocator is None:
        return False
    allocations = list(allocator.pointer_to_data.values())
    return any(memory.is_asleep and memory.tag == "weights" for memory in allocations)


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


def cache_access(exports: bool) -> object:
    """Return the answer of the hook `kv_cache_access`. Only a VMM cache can be exported."""
    if older_than("0.34"):
        return None
    from vllm.config.kv_transfer import KVCacheAccess

    return KVCacheAccess.EXPORTS_FD if exports else KVCacheAccess.IN_PROCESS


def why_gpu_cannot_export() -> str | None:
    """Probe whether this GPU can export a VMM cache. Call this only if the engine has one."""
    from vllm.utils import vmm_driver

    return vmm_driver.vmm_unavailable_reason(vmm_driver.MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)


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
    extra_keys_of = _event_extra_keys(pool)
    extra_keys = []
    next_image = 0
    for position in range(start, stop, block_size):
        keys, next_image = extra_keys_of(request, position, position + block_size, next_image)
        extra_keys.append(keys)
    lookahead = {} if older_than("0.33") else {"lookahead_token_ids": None}
    return pool._build_block_stored_event(
        request,
        block_hashes=hashes,
        parent_block_hash=parent_hash,
        start_token_idx=start,
        end_token_idx=stop,
        block_size=block_size,
        kv_cache_group_id=0,
        extra_keys_list=extra_keys,
        **lookahead,
    )


def _event_extra_keys(pool: Any) -> Callable[[Request, int, int, int], tuple[object, int]]:
    """Return vLLM's function for what a block's hash covers beside its tokens."""
    if older_than("0.34"):
        from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

        return generate_block_hash_extra_keys
    return pool.generate_event_extra_keys
